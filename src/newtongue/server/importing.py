"""Conversion of dropped files to documents: recordings, annotation files, tables and sidecar transcripts."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from dataclasses import replace as replace_fields
from pathlib import Path

from msgspec.structs import replace

from newtongue.audio import SUFFIXES, Recording
from newtongue.data import ReadOptions, SourceLocation, Utterance, read_text, read_utterances, validate_label
from newtongue.data.manifest import ReadError
from newtongue.data.output_index import is_draft_file
from newtongue.data.readers.annotations import AnnotationFile, fold_name
from newtongue.data.readers.directory import SIDECAR_SUFFIXES
from newtongue.data.readers.dispatch import ANNOTATION_SUFFIXES, get_suffix, read_annotations
from newtongue.data.readers.media import find_linked_file, locate_media
from newtongue.data.readers.splits import infer_split, select_split
from newtongue.data.readers.tier_selection import TierError
from newtongue.data.readers.tier_utterances import create_utterances
from newtongue.errors import AudioError, DataError
from newtongue.server.editing import MAX_TEXT_LENGTH, MIN_LINE_SECONDS, normalize_text
from newtongue.server.project import Project
from newtongue.server.uploads import read_upload_info
from newtongue.storage.document_schema import Document, Line

MIN_RECORDING_SECONDS = 0.1
# A longer empty segment is an untranscribed part, not an utterance.
MAX_EMPTY_SEGMENT_SECONDS = 120
MAX_FILENAME_BYTES = 240
MAX_PATH_DEPTH = 16
MAX_LISTED_ERRORS = 3
# ELAN writes these beside each file.
IGNORED_SUFFIXES = (".pfsx", ".001")


@dataclass
class ImportProblem:
    """If `is_pending`, the file is kept for another attempt: with one of `tiers`, or once its audio has arrived."""

    file: str
    message: str
    is_pending: bool = False
    tiers: dict[str, str] = field(default_factory=dict)


@dataclass
class ImportResult:
    keys: list[str] = field(default_factory=list)
    problems: list[ImportProblem] = field(default_factory=list)


class _MissingAudioError(DataError):
    """A transcript refers to audio that has not been uploaded."""


def sanitize_path(name: str) -> Path:
    """Return a client's file name as a relative path that is valid on any system and cannot leave its directory."""
    parts = (re.sub(r'[\x00-\x1f<>:"|?*]', "_", part) for part in re.split(r"[/\\]", name) if part.strip(". "))
    path = Path(*parts)
    if not 0 < len(path.parts) <= MAX_PATH_DEPTH or any(len(part.encode()) > MAX_FILENAME_BYTES for part in path.parts):
        raise DataError(f"{name[:80]!r}: the file name is empty or too long; rename the file")
    return path


def create_document(path: Path, language: str) -> Document:
    """Return a document without lines for an audio file. Raise `AudioError` if the file is empty or is not audio."""
    info = read_upload_info(Recording(path))
    if info.seconds < MIN_RECORDING_SECONDS:
        raise AudioError(f"{path}: the file contains no audio; copy it from the recorder again")
    warning = f"The file is truncated after {info.seconds:.1f} s. Copy it from the recorder again."
    return Document(
        name=path.name,
        # With an audio suffix, the name cannot collide with the store's other files.
        audio_filename=path.name if path.suffix.lower() in SUFFIXES else f"{path.name}.audio",
        duration=round(info.seconds, 3),
        language=language,
        segmented_until=0.0,
        warning=warning if info.truncated else "",
    )


class Importer:
    """Adds the files under `directory` to the project, and deletes all but those that are pending.

    A file that cannot be read affects no other. `tiers` maps a file's relative path to the names of its tiers to read.
    """

    def __init__(self, project: Project, directory: Path, language: str, tiers: Mapping[str, Sequence[str]]) -> None:
        self._project, self._directory, self._language, self._tiers = project, directory, language, tiers
        self._result = ImportResult()
        self._paths = sorted(path for path in directory.rglob("*") if path.is_file())
        self._audio_paths = {path for path in self._paths if path.suffix.lower() in SUFFIXES}
        self._paths_by_name = defaultdict(list)
        for path in self._audio_paths:
            self._paths_by_name[fold_name(path.name)].append(path)
        self._used_paths: set[Path] = set()
        self._pending_paths: set[Path] = set()
        self._held_out_paths: set[Path] = set()

    def import_files(self) -> ImportResult:
        audio_by_stem = {fold_name(str(path.with_suffix(""))): path for path in self._audio_paths}
        sources = [path for path in self._paths if path not in self._audio_paths and not _is_ignored(path)]
        # An annotation file takes precedence over other transcripts of its recording.
        for path in sorted(sources, key=lambda path: _get_priority(path)):
            stem = str(path.with_suffix("")).removesuffix(".draft")
            audio_path = audio_by_stem.get(fold_name(stem)) if path.suffix.lower() in SIDECAR_SUFFIXES else None
            with self._record_errors(path):
                if get_suffix(path) in ANNOTATION_SUFFIXES:
                    self._import_annotations(path)
                elif audio_path:
                    self._import_sidecar(path, audio_path)
                else:
                    self._import_table(path)
        for path in sorted(self._audio_paths - self._used_paths - self._pending_paths - self._held_out_paths):
            if not _is_ignored(path):
                with self._record_errors(path):
                    self._add_document(create_document(path, self._language), path)
        for path in set(self._paths) - self._pending_paths:
            path.unlink(missing_ok=True)
        return self._result

    def _import_annotations(self, path: Path) -> None:
        annotations = read_annotations(path)
        links = [
            replace_fields(
                link,
                paths=[path.with_name(linked.name) if self._is_outside(linked) else linked for linked in link.paths],
            )
            for link in annotations.links
        ]
        annotations = replace_fields(annotations, links=links)
        try:
            media = locate_media(annotations, links)
        except ReadError as error:
            raise _MissingAudioError(str(error)) from error
        media_path = self._find_upload(media.path)
        try:
            utterances = _read_segments(annotations, self._tiers.get(self._get_name(path), ()))
        except TierError as error:
            linked_paths = filter(None, (find_linked_file(path, link) for link in links))
            self._pending_paths |= {path, media_path, *map(self._find_upload, linked_paths)}
            message = self._hide_paths(str(error)).partition("; pass --tier")[0]
            self._result.problems.append(ImportProblem(self._get_name(path), message, True, error.samples))
            return
        for audio_path, group in (self._group_by_audio(utterances) or {media_path: []}).items():
            if audio_path in self._used_paths:
                raise DataError(f"{path}: not used, because {audio_path.name} has another transcript")
            document = self._create_transcribed_document(path, audio_path, group)
            offset = round(group[-1].audio.start - group[-1].location.seconds, 6) if group else media.start
            self._add_document(replace(document, annotation_name=path.name, annotation_offset=offset), audio_path, path)

    def _import_sidecar(self, path: Path, audio_path: Path) -> None:
        if audio_path in self._used_paths | self._pending_paths:
            raise DataError(f"{path}: not used, because {audio_path.name} has another transcript")
        text = read_text(path)
        utterance = Utterance(Recording(audio_path), text, SourceLocation(path), is_draft=is_draft_file(path, text))
        self._add_document(self._create_transcribed_document(path, audio_path, [utterance]), audio_path)

    def _import_table(self, path: Path) -> None:
        errors: list[ReadError] = []
        utterances = read_utterances(path, ReadOptions(errors=errors))
        groups: dict[Path, list[Utterance]] = {}
        messages = list(map(str, errors))
        training = self._select_training_rows(path, utterances)
        if held_out_count := len(utterances) - len(training):
            self._held_out_paths |= {Path(os.path.normpath(utterance.audio.path)) for utterance in utterances}
            message = f"{path.name}: {held_out_count} rows were left out, as they are not in the training split"
            self._result.problems.append(ImportProblem(self._get_name(path), message))
            if not (utterances := training):
                return
        is_multilingual = len({utterance.language for utterance in utterances} - {""}) > 1
        for utterance in utterances:
            try:
                groups.setdefault(self._extract_audio(utterance.audio), []).append(utterance)
            except _MissingAudioError as error:
                messages.append(f"{utterance.origin}: {error}")
        if not groups:
            raise _MissingAudioError(messages[0]) if utterances else DataError(messages[0])
        for audio_path, group in groups.items():
            if audio_path in self._used_paths:
                messages += [f"{audio_path.name} has another transcript"] * len(group)
                continue
            with self._record_errors(audio_path):
                self._used_paths.add(audio_path)
                document = self._create_transcribed_document(path, audio_path, group, is_multilingual)
                self._add_document(replace(document, collection=path.name if len(groups) > 1 else ""), audio_path)
        if messages:
            raise DataError(
                f"{path}: {len(messages)} rows were left out. {'. '.join(dict.fromkeys(messages[:MAX_LISTED_ERRORS]))}"
            )

    def _select_training_rows(self, path: Path, utterances: list[Utterance]) -> list[Utterance]:
        """As in `add`, a corpus with several splits contributes its training split."""
        table_splits = {infer_split(other.name) for other in self._paths if other.suffix == path.suffix}
        if "train" in table_splits and infer_split(path.name) != "train":
            return []
        has_splits = len({utterance.split for utterance in utterances}) > 1
        return select_split(utterances, "train", path) if has_splits else utterances

    def _create_transcribed_document(
        self, path: Path, audio_path: Path, utterances: Sequence[Utterance], is_multilingual: bool = False
    ) -> Document:
        document, lines = create_document(audio_path, self._language), []
        # A whole recording without text is segmented like any other.
        utterances = [
            utterance for utterance in utterances if utterance.text.strip() or utterance.audio.end is not None
        ]
        for utterance in utterances:
            audio, text = utterance.audio, normalize_text(utterance.text)
            start, end = audio.start, min(document.duration if audio.end is None else audio.end, document.duration)
            if end - start < MIN_LINE_SECONDS or len(text) > MAX_TEXT_LENGTH:
                continue
            lines.append(
                Line(
                    start=round(start, 3),
                    end=round(end, 3),
                    text=text,
                    draft=text if utterance.is_draft else "",
                    checked=bool(text) and not utterance.is_draft,
                    language=self._choose_language(utterance, is_multilingual),
                    speaker=utterance.speaker,
                    channel=audio.channel,
                    task=None if text else "draft",
                )
            )
        if omitted_count := len(utterances) - len(lines):
            message = (
                f"{path.name}: {omitted_count} segments were left out: they have no duration, lie beyond the end of "
                f"{audio_path.name}, or have over {MAX_TEXT_LENGTH} characters"
            )
            self._result.problems.append(ImportProblem(self._get_name(path), message))
        lines.sort(key=lambda line: (line.start, line.end))
        return replace(document, lines=tuple(lines), segmented_until=None if lines else 0.0)

    def _choose_language(self, utterance: Utterance, is_multilingual: bool) -> str:
        """As in `add`, the chosen language overrides the source's own label unless the source has several."""
        label = self._language if self._language and not is_multilingual else utterance.language
        return label and validate_label(label)

    def _add_document(self, document: Document, audio_path: Path, annotation_path: Path | None = None) -> None:
        self._result.keys.append(self._project.documents.add_document(document, audio_path, annotation_path))
        self._used_paths.add(audio_path)
        if document.warning:
            self._result.problems.append(ImportProblem(document.name, f"{document.name}: {document.warning}"))

    def _group_by_audio(self, utterances: Sequence[Utterance]) -> dict[Path, list[Utterance]]:
        groups = defaultdict(list)
        for utterance in utterances:
            groups[self._find_upload(utterance.audio.path)].append(utterance)
        return groups

    def _extract_audio(self, recording: Recording) -> Path:
        """Return the uploaded file of `recording`, after writing it out if it is embedded in a table."""
        if not recording.embedded:
            return self._find_upload(recording.path)
        path = self._directory / ".embedded" / str(len(self._paths)) / sanitize_path(recording.embedded.name).name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(recording.embedded.read())
        self._paths.append(path)
        return path

    def _find_upload(self, path: Path) -> Path:
        """Only uploaded audio is used, so that a link in a file cannot expose the server's other files."""
        if (normalized := Path(os.path.normpath(path))) in self._audio_paths:
            return normalized
        # Files that are dropped one by one lose their directories.
        if len(matches := self._paths_by_name.get(fold_name(path.name), [])) == 1:
            return matches[0]
        raise _MissingAudioError(f"its recording {path.name} was not among the files")

    @contextmanager
    def _record_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            name, message = self._get_name(path), self._hide_paths(str(error))
            message = message if path.name in message else f"{name}: {message}"
            if is_pending := isinstance(error, _MissingAudioError):
                self._pending_paths.add(path)
                message = f"{message.partition('; put it')[0]}. Add the audio now, and the import will continue."
            self._result.problems.append(ImportProblem(name, message, is_pending))

    def _is_outside(self, path: Path) -> bool:
        return not Path(os.path.normpath(path)).is_relative_to(self._directory)

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self._directory).as_posix()

    def _hide_paths(self, message: str) -> str:
        return message.replace(f"{self._directory}{os.sep}", "")


def _read_segments(annotations: AnnotationFile, tier_names: Sequence[str]) -> list[Utterance]:
    """Return the transcribed segments, and the empty ones on the same tiers."""
    utterances = create_utterances(annotations, ReadOptions(tiers=tier_names))
    # Between a TextGrid's transcribed intervals, the empty ones are pauses.
    if utterances and annotations.time_domain:
        return utterances
    try:
        segments = create_utterances(annotations, ReadOptions(transcribed=False, empty_segments=True, tiers=tier_names))
    except TierError:
        if not utterances:
            raise
        return utterances
    intervals = {(utterance.audio.start, utterance.audio.end) for utterance in utterances}
    return utterances + [
        segment
        for segment in segments
        if not segment.text
        and (segment.audio.start, segment.audio.end) not in intervals
        and (segment.audio.end or 0) - segment.audio.start <= MAX_EMPTY_SEGMENT_SECONDS
    ]


def _get_priority(path: Path) -> tuple[int, int]:
    """Order by format, and put a filled copy such as `talk.newtongue.eaf` before its original."""
    suffixes = (*ANNOTATION_SUFFIXES, get_suffix(path))
    return suffixes.index(get_suffix(path)), -len(path.name)


def _is_ignored(path: Path) -> bool:
    return path.name.startswith(".") or path.suffix.lower() in IGNORED_SUFFIXES
