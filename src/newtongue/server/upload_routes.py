"""The routes that add recordings: imports of dropped files, and microphone takes."""

import shutil
import tempfile
import threading
from pathlib import Path
from typing import Annotated

import fastapi
import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import replace
from starlette.concurrency import run_in_threadpool

from newtongue.data import validate_label
from newtongue.errors import AudioError
from newtongue.server.editing import MAX_NAME_LENGTH, MAX_TEXT_LENGTH, normalize_text
from newtongue.server.importing import Importer, create_document, sanitize_path
from newtongue.server.project import Project
from newtongue.server.serialization import create_json_response, parse_body
from newtongue.server.uploads import save_body
from newtongue.storage.document_schema import Document, Line

UploadId = Annotated[str, fastapi.Path(pattern="^[0-9a-f]{8,32}$")]


class ImportRequest(msgspec.Struct):
    language: str = ""
    tiers: dict[str, list[str]] = {}


def create_router(project: Project) -> APIRouter:
    router, documents, lock = APIRouter(prefix="/api"), project.documents, threading.Lock()

    @router.put("/uploads/imports/{import_id}", status_code=204)
    async def upload_file(request: Request, import_id: UploadId, name: str) -> None:
        await save_body(request, project.scratch.path / import_id / sanitize_path(name))

    @router.post("/imports/{import_id}")
    def import_files(import_id: UploadId, body: Annotated[ImportRequest, parse_body(ImportRequest)]) -> Response:
        language = body.language and validate_label(body.language)
        with lock:
            result = Importer(project, project.scratch.path / import_id, language, body.tiers).import_files()
        return create_json_response(result)

    @router.delete("/imports/{import_id}", status_code=204)
    def discard_import(import_id: UploadId) -> None:
        shutil.rmtree(project.scratch.path / import_id, ignore_errors=True)

    @router.put("/uploads/takes/{take_id}")
    async def upload_take(
        request: Request,
        take_id: UploadId,
        name: str,
        language: str = "",
        sentence: Annotated[str, Query(max_length=MAX_TEXT_LENGTH)] = "",
        speaker: Annotated[str, Query(max_length=MAX_NAME_LENGTH)] = "",
    ) -> dict[str, str]:
        """Store a take once, however often it is sent. With a `sentence`, the take is a reading of it."""
        with tempfile.TemporaryDirectory(dir=project.scratch.path) as directory:
            await save_body(request, path := Path(directory, sanitize_path(name).name))
            try:
                document = await run_in_threadpool(create_document, path, language and validate_label(language))
            except AudioError as error:
                raise AudioError(str(error).replace(str(path), path.name)) from error
            if sentence:
                text, speaker = normalize_text(sentence), normalize_text(speaker)
                line = Line(start=0, end=document.duration, text=text, language=language, speaker=speaker, checked=True)
                document = replace(document, lines=(line,), collection=f"Sentences in {language}", segmented_until=None)
            return {"key": await run_in_threadpool(add_take, replace(document, upload_id=take_id), path, sentence)}

    def add_take(document: Document, path: Path, sentence: str) -> str:
        with lock:
            keys = (key for key, other in documents.iter_documents() if other.upload_id == document.upload_id)
            key = next(keys, None) or documents.add_document(document, path)
        if sentence and document.language:
            documents.update_language(
                document.language,
                lambda settings: replace(settings, sentences=tuple(filter(sentence.__ne__, settings.sentences))),
            )
        return key

    return router
