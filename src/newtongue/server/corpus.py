"""The training data of a language: the lines that a person wrote, changed or checked, as a table."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import soundfile

from newtongue.audio import SAMPLE_RATE, Recording
from newtongue.data import SourceLocation, Utterance
from newtongue.data.checks import check
from newtongue.data.overlap import measure_overlap
from newtongue.data.speakers import get_speaker_key
from newtongue.errors import DataError
from newtongue.server.project import Project
from newtongue.storage.document_schema import Document, LanguageSettings, Line
from newtongue.text.normalizer import Orthography

MAX_REPORTED_PROBLEMS = 200


@dataclass(frozen=True)
class TableRow:
    key: str
    document: Document
    line: Line

    def __str__(self) -> str:
        return f"{self.document.name} at {int(self.line.start // 60)}:{self.line.start % 60:04.1f}"


class TrainingTable:
    """A JSON Lines file at `path`, which is deleted on leaving the context. Its nth line is `rows[n - 1]`."""

    def __init__(self, project: Project, language: str) -> None:
        self._documents = project.documents
        self.rows: list[TableRow] = []
        self.draft_count = self.overlap_count = 0
        for key, document in project.documents.iter_documents():
            for line, is_overlapped in _mark_overlaps(document):
                if line.language != language or not line.text:
                    continue
                if line.is_draft:
                    self.draft_count += 1
                elif is_overlapped:
                    self.overlap_count += 1
                else:
                    self.rows.append(TableRow(key, document, line))
        if not self.rows:
            raise DataError(f"no line in {language} has been corrected or checked yet; type one and press Enter")
        self.path = Path(tempfile.mkdtemp(dir=project.scratch.path), "lines.jsonl")
        self.path.write_bytes(msgspec.json.Encoder().encode_lines([self._create_record(row) for row in self.rows]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)

    def translate_message(self, message: str) -> str:
        """Replace the paths of the table and of stored audio with the names and times that the page shows."""
        pattern = rf"{re.escape(str(self.path))}, line (\d+)"
        message = re.sub(pattern, lambda match: str(self.rows[int(match[1]) - 1]), message)
        message = re.sub(rf"{re.escape(str(self._documents.directory))}.[0-9a-f]+.", "", message)
        return message.replace(str(self.path), "the checked lines")

    def _create_record(self, row: TableRow) -> dict[str, Any]:
        line, path = row.line, self._documents.directory / row.key / row.document.audio_filename
        record = {"path": str(path), "start": line.start, "end": line.end, "text": line.text, "speaker": line.speaker}
        if line.channel is None:
            return record
        # A table has no column for the channel.
        clip_path = self.path.with_name(f"{row.key}-{line.id}.wav")
        soundfile.write(clip_path, Recording(path, line.start, line.end, line.channel).load(), SAMPLE_RATE, "FLOAT")
        return record | {"path": str(clip_path), "start": 0, "end": round(line.end - line.start, 3)}


def check_language(project: Project, language: str) -> dict[str, Any]:
    """Return what `newtongue check` finds in the language's training data, with the line of each problem."""
    if config := project.read_state().languages.get(language):
        orthography = config.orthography
    else:
        settings = project.documents.read_languages().get(language, LanguageSettings())
        orthography = Orthography(settings.letters, settings.keep_case)
    with TrainingTable(project, language) as table:
        report = check({language: table.path}, orthography=orthography)
    problems = []
    for problem in report.problems[:MAX_REPORTED_PROBLEMS]:
        row = table.rows[problem.line - 1] if problem.line else None
        location = {"key": row.key, "id": row.line.id, "origin": str(row)} if row else {}
        problems.append({"kind": problem.kind, "message": table.translate_message(problem.message), **location})
    return {
        "line_count": report.utterances,
        "seconds": report.seconds,
        "draft_count": table.draft_count,
        "overlap_count": table.overlap_count,
        "alphabet": list(report.alphabet),
        "removed": report.removed,
        "problem_count": len(report.problems),
        "problems": problems,
    }


def _mark_overlaps(document: Document) -> Iterator[tuple[Line, bool]]:
    """Return each line, and whether another speaker overlaps it too much for it to be trained on."""
    path, lines = Path(document.name), document.lines
    utterances = [
        Utterance(Recording(path, line.start, line.end, line.channel), "", SourceLocation(path)) for line in lines
    ]
    measured = measure_overlap(utterances, [get_speaker_key(line.speaker) for line in lines])
    return zip(lines, (utterance.is_overlapped for utterance in measured), strict=True)
