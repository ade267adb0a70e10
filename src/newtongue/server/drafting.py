"""Background work on documents: peaks, drafts and realignment.

What remains to be done is recorded in the documents, so the work resumes after a restart.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace as replace_fields
from functools import partial
from itertools import islice

from msgspec.structs import replace

from newtongue.audio import SAMPLE_RATE, AudioArray, Recording, Waveform
from newtongue.audio.vad import split_at_pauses
from newtongue.errors import DataError, NewtongueError
from newtongue.server.editing import estimate_words
from newtongue.server.pauses import find_utterances
from newtongue.server.playback import encode_peaks, iter_peak_blocks
from newtongue.server.project import Project
from newtongue.storage.document_schema import Document, Line, add_margins
from newtongue.storage.documents import NotFoundError
from newtongue.transcript import UNDETERMINED, Word

logger = logging.getLogger(__name__)

# The first window is short, so that the first lines appear quickly.
FIRST_WINDOW_SECONDS = 15.0
WINDOW_SECONDS = 60.0
LINES_PER_STEP = 8
MAX_ALIGNED_SECONDS = 120.0
POLL_INTERVAL_SECONDS = 0.1

# Does a bounded amount of work on one document, and returns whether there was any.
type Step = Callable[[str, Document], bool]


class Drafter:
    """Each kind of work has a thread, which takes turns among the documents so that a long one delays no other."""

    def __init__(self, project: Project) -> None:
        self._project, self._documents, self._model = project, project.documents, project.model
        self._closed = threading.Event()
        steps = self._compute_peaks, self._segment_window, self._process_lines
        self._threads = [threading.Thread(target=self._repeat_step, args=(step,), daemon=True) for step in steps]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def align_pending_lines(self, key: str) -> Document:
        """Return the document once all of its corrected lines have been realigned."""
        document = self._documents.read_document(key)
        self._run_tasks(key, [line for line in document.lines if line.task == "align"])
        return self._documents.read_document(key)

    def _repeat_step(self, step: Step) -> None:
        idle_version = None
        failed_keys: set[str] = set()
        while not self._closed.is_set():
            if (version := self._documents.get_version()) == idle_version:
                self._closed.wait(POLL_INTERVAL_SECONDS)
                continue
            idle_version = version
            for key, document in self._documents.iter_documents():
                try:
                    if not self._closed.is_set() and key not in failed_keys and step(key, document):
                        idle_version = None
                except NotFoundError:
                    continue
                except Exception as error:  # Any exception stops the work on this document, and on no other.
                    failed_keys.add(key)
                    self._report_error(key, document, error)

    def _report_error(self, key: str, document: Document, error: Exception) -> None:
        if not isinstance(error, NewtongueError):
            logger.error("%s: processing failed", document.name, exc_info=error)
        message = str(error).replace(str(self._documents.directory / key / document.audio_filename), document.name)
        with suppress(NewtongueError):
            warning = f"{message}. Restart the server to try again."
            self._documents.update_document(key, lambda latest: replace(latest, warning=warning))

    def _compute_peaks(self, key: str, document: Document) -> bool:
        if self._documents.has_peaks(key):
            return False
        blocks = []
        for block in iter_peak_blocks(Recording(self._documents.get_audio_path(key))):
            if self._closed.is_set():
                return False
            blocks.append(block)
        self._documents.write_peaks(key, encode_peaks(blocks))
        return True

    def _segment_window(self, key: str, document: Document) -> bool:
        """Add the lines of the next window, which ends at a pause."""
        if (start := document.segmented_until) is None:
            return False
        blocks = Recording(self._documents.get_audio_path(key), start).iter_blocks()
        windows = list(islice(split_at_pauses(blocks, WINDOW_SECONDS if start else FIRST_WINDOW_SECONDS), 2))
        lines = self._create_lines(windows[0][1], start, document.language) if windows else []
        segmented_until = start + windows[1][0] / SAMPLE_RATE if len(windows) > 1 else None

        def add_lines(latest: Document) -> Document:
            if latest.segmented_until != start:
                return latest
            # A person may have added lines ahead of the drafts.
            existing = [line for line in latest.lines if line.end > start]
            added = (line for line in lines if not any(o.start < (line.start + line.end) / 2 < o.end for o in existing))
            return replace(latest, lines=(*latest.lines, *added), segmented_until=segmented_until)

        self._documents.update_document(key, add_lines)
        return True

    def _create_lines(self, waveform: Waveform, offset: float, language: str) -> list[Line]:
        if not self._project.can_transcribe(language):
            return [
                Line(start=round(offset + start, 3), end=round(offset + end, 3), language=language)
                for start, end in find_utterances(waveform)
            ]
        transcript = self._model.transcribe(AudioArray(waveform), language or None)
        return [
            Line(
                start=round(offset + start, 3),
                end=round(offset + end, 3),
                text=segment.text,
                draft=segment.text,
                language=language if segment.language == UNDETERMINED else segment.language,
                words=_convert_words(segment.words, offset),
            )
            for segment, start, end in add_margins(transcript.segments, 0.0, transcript.end)
        ]

    def _process_lines(self, key: str, document: Document) -> bool:
        # The most recent request comes first, as a person is waiting for it.
        lines = sorted((line for line in document.lines if line.task), key=lambda line: -line.revision)
        self._run_tasks(key, lines[:LINES_PER_STEP])
        return bool(lines)

    def _run_tasks(self, key: str, lines: Sequence[Line]) -> None:
        """Store each line's new draft or word times, unless the line has changed in the meantime."""
        if not lines:
            return
        path, results = self._documents.get_audio_path(key), {}
        for line in lines:
            run_task = self._draft_line if line.task == "draft" else self._align_line
            recording = Recording(path, line.start, line.end, line.channel)
            result = run_task(line, recording) if self._project.can_transcribe(line.language) else line
            results[line.id] = line, replace(result, task=None)
        self._documents.update_document(key, partial(_replace_unchanged_lines, results))

    def _draft_line(self, line: Line, recording: Recording) -> Line:
        if not line.is_replaceable:
            return line
        transcript = self._model.transcribe(recording, line.language or None)
        words = _convert_words(word for segment in transcript.segments for word in segment.words)
        language = transcript.language if words and transcript.language != UNDETERMINED else line.language
        return replace(line, text=transcript.text, draft=transcript.text, words=words, language=language)

    def _align_line(self, line: Line, recording: Recording) -> Line:
        """Words keep their confidence as drafts. If the text cannot be aligned, their times remain estimates."""
        estimates = estimate_words(line)
        with suppress(DataError):
            if line.end - line.start <= MAX_ALIGNED_SECONDS:
                transcript = self._model.align(recording, line.text, line.language or None, force=True)
                aligned = _convert_words(word for segment in transcript.segments for word in segment.words)
                clamped = (replace_fields(word, end=min(word.end, line.end)) for word in aligned)
                timed = estimate_words(replace(line, words=tuple(clamped)))
                pairs = zip(timed, estimates, strict=True)
                estimates = tuple(replace_fields(word, confidence=estimate.confidence) for word, estimate in pairs)
        return replace(line, words=estimates)


def _replace_unchanged_lines(results: dict[str, tuple[Line, Line]], document: Document) -> Document:
    lines = (result[1] if (result := results.get(line.id)) and result[0] == line else line for line in document.lines)
    return replace(document, lines=tuple(lines))


def _convert_words(words: Iterable[Word], offset: float = 0.0) -> tuple[Word, ...]:
    """Return plain `Word`s of Python floats, with `offset` seconds added to their times."""

    def shift_time(seconds: float) -> float:
        return round(float(offset + seconds), 3)

    return tuple(
        Word(word.word, shift_time(word.start), shift_time(word.end), float(word.confidence)) for word in words
    )
