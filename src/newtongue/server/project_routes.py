"""The routes for the project as a whole: its state, its languages, and training."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Response
from msgspec.structs import asdict, replace

from newtongue.data import validate_label
from newtongue.server.corpus import check_language
from newtongue.server.editing import Text, normalize_text
from newtongue.server.jobs import TrainingJobManager
from newtongue.server.project import Project
from newtongue.server.serialization import create_json_response, parse_body
from newtongue.storage.document_schema import Document, LanguageSettings

# A script with more characters is typed with an input method, not from a palette.
MAX_PALETTE_SIZE = 400
MAX_SENTENCE_COUNT = 20_000

type Letter = Annotated[str, msgspec.Meta(min_length=1, max_length=16)]


class LanguageUpdate(msgspec.Struct):
    """`letters` and `keep_case` replace the stored values unless they are `None`."""

    letters: Annotated[list[Letter], msgspec.Meta(max_length=MAX_PALETTE_SIZE)] | None = None
    keep_case: bool | None = None
    added_sentences: Annotated[list[Text], msgspec.Meta(max_length=MAX_SENTENCE_COUNT)] = []
    removed_sentences: list[str] = []

    def apply_to(self, settings: LanguageSettings) -> LanguageSettings:
        letters = settings.letters if self.letters is None else map(normalize_text, self.letters)
        sentences = dict.fromkeys((*settings.sentences, *map(normalize_text, self.added_sentences)))
        for sentence in ("", *self.removed_sentences):
            sentences.pop(sentence, None)
        return replace(
            settings,
            letters=tuple(dict.fromkeys(filter(None, letters))),
            keep_case=settings.keep_case if self.keep_case is None else self.keep_case,
            sentences=tuple(sentences),
        )


class TrainingRequest(msgspec.Struct):
    language: str
    minutes: Annotated[float, msgspec.Meta(gt=0, le=600)]
    restart: bool = False


def create_router(project: Project, jobs: TrainingJobManager) -> APIRouter:
    router, documents = APIRouter(prefix="/api"), project.documents

    @router.get("/state")
    def get_state(version: str = "") -> Response:
        """Return the training status and, unless `version` is current, the languages and the list of recordings."""
        latest_version = f"{documents.get_version()}{project.store and project.store.get_version()}"
        state = {"version": latest_version, "training": jobs.status, "can_undo": jobs.can_undo}
        return create_json_response(state if version == latest_version else state | _describe_project(project, jobs))

    @router.patch("/languages/{label}", status_code=204)
    def update_language(label: str, body: Annotated[LanguageUpdate, parse_body(LanguageUpdate)]) -> None:
        documents.update_language(validate_label(label), body.apply_to)

    @router.get("/languages/{label}/check")
    def check_lines(label: str) -> Response:
        return create_json_response(check_language(project, label))

    @router.post("/languages/{label}/drafts")
    def draft_lines_again(label: str) -> dict[str, int]:
        """Request a new draft of each line that no person has changed or checked."""

        def request_drafts(document: Document) -> Document:
            lines = [
                replace(line, task="draft") if line.language == label and line.is_replaceable else line
                for line in document.lines
            ]
            return replace(document, lines=tuple(lines))

        updated = [documents.update_document(key, request_drafts) for key, _ in documents.iter_documents()]
        return {"count": sum(line.task == "draft" for document in updated for line in document.lines)}

    @router.post("/training", status_code=204)
    def start_training(body: Annotated[TrainingRequest, parse_body(TrainingRequest)]) -> None:
        jobs.start_job(validate_label(body.language), 60 * body.minutes, body.restart)

    @router.post("/training/cancel", status_code=204)
    def cancel_training() -> None:
        jobs.cancel_job()

    @router.post("/training/undo", status_code=204)
    def undo_training() -> None:
        jobs.undo_job()

    return router


def _describe_project(project: Project, jobs: TrainingJobManager) -> dict[str, Any]:
    errors: list[Exception] = []
    recordings = []
    seconds_by_language: Counter[str] = Counter()
    for key, document in project.documents.iter_documents(errors.append):
        recordings.append({"key": key, "has_peaks": project.documents.has_peaks(key), **_summarize_document(document)})
        for line in document.lines:
            if line.text and not line.is_draft:
                seconds_by_language[line.language] += round(1000 * (line.end - line.start))
    alphabets, settings = project.get_alphabets(), project.documents.read_languages()
    languages = {
        label: {
            **asdict(settings.get(label, LanguageSettings())),
            "is_trained": label in alphabets,
            "alphabet": _create_palette(alphabets.get(label, ())),
            "usable_seconds": seconds_by_language[label] / 1000,
            "cer": jobs.get_cer(label),
        }
        for label in (*alphabets, *settings, *filter(None, seconds_by_language))
    }
    return {
        # Browser storage is per origin, and one port may serve different projects in turn.
        "id": hashlib.sha256(bytes(project.documents.directory)).hexdigest()[:16],
        "name": Path(project.model.name).absolute().name,
        "is_trainable": project.store is not None,
        "upload_limit_bytes": project.options.upload_limit * 10**6,
        "languages": languages,
        "recordings": recordings,
        "errors": list(map(str, errors)),
    }


def _create_palette(alphabet: tuple[str, ...]) -> list[str]:
    letters = [letter for letter in alphabet if letter != " "]
    return letters if len(letters) <= MAX_PALETTE_SIZE else []


def _summarize_document(document: Document) -> dict[str, Any]:
    names = "name", "duration", "language", "collection", "annotation_name", "segmented_until", "warning", "revision"
    return {name: getattr(document, name) for name in names} | {
        "first_text": document.lines[0].text[:80] if document.lines else "",
        "line_count": len(document.lines),
        "checked_count": sum(line.checked for line in document.lines),
        "task_count": sum(line.task is not None for line in document.lines),
    }
