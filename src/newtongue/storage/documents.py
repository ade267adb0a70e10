"""The page's recordings and corrections on disk.

Each document is a subdirectory, named by its key, with the uploaded audio, its waveform peaks, the JSON and any
imported annotation file. Several processes may share a store: every change is made under one file lock.
"""

import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import msgspec
import numpy as np
import soundfile
from msgspec.structs import replace

from newtongue.audio import SAMPLE_RATE, Recording
from newtongue.errors import DataError
from newtongue.filesystem import translate_write_errors, write_atomically
from newtongue.storage.document_schema import DOCUMENT_FORMAT, Document, LanguageSettings, Line, decode_v1_document
from newtongue.storage.scratch import clear_scratch_directories

DOCUMENT_FILENAME = "document.json"
V1_DOCUMENT_FILENAME = "sheet.json"
PEAKS_FILENAME = "peaks"
LANGUAGES_FILENAME = "languages.json"
# Lists the stores that `serve --desk` has used with the same model.
LINKS_FILENAME = "other-desks.json"
KEY_PATTERN = re.compile("[0-9a-f]{22}")


class NotFoundError(DataError):
    """The requested document or line does not exist."""


@dataclass(frozen=True)
class DocumentErasure:
    """`recording_count` documents were deleted. `line_count` lines were erased, including those documents'."""

    recording_count: int = 0
    line_count: int = 0


class DocumentStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._file_lock = filelock.FileLock(directory / ".lock")
        # By key: the file's identity when it was decoded, and the result.
        self._cache: dict[str, tuple[object, Document]] = {}

    def list_keys(self) -> list[str]:
        """Return the keys in order of creation."""
        keys = {path.name for path in self.directory.glob("*") if self._find_json(path.name)}
        # Another process may have erased a document, whose text must not stay in memory.
        for key in set(self._cache) - keys:
            self._cache.pop(key, None)
        return sorted(keys)

    def iter_documents(self, on_error: Callable[[DataError], object] | None = None) -> Iterator[tuple[str, Document]]:
        """Yield `(key, document)` in order of creation. A damaged document is passed to `on_error` and skipped."""
        for key in self.list_keys():
            try:
                yield key, self.read_document(key)
            except DataError as error:
                if on_error and not isinstance(error, NotFoundError):
                    on_error(error)

    def get_version(self) -> str:
        """Return a value that changes with every change to the store, by any process."""
        path = self.directory / ".version"
        return path.read_text() if path.is_file() else ""

    def read_document(self, key: str) -> Document:
        try:
            if not (path := self._find_json(key)):
                raise FileNotFoundError
            identity = _get_file_identity(path)
            if (cached := self._cache.get(key)) and cached[0] == identity:
                return cached[1]
            data = path.read_bytes()
            is_v1 = path.name == V1_DOCUMENT_FILENAME
            document = decode_v1_document(data) if is_v1 else msgspec.json.decode(data, type=Document)
        except FileNotFoundError:
            raise NotFoundError(f"no recording has the key {key!r}; it may have been deleted") from None
        except msgspec.DecodeError as error:
            raise DataError(f"{path}: invalid document: {error}") from error
        if document.format > DOCUMENT_FORMAT:
            raise DataError(f"{path}: written by a later version; upgrade newtongue")
        self._cache[key] = identity, document
        return document

    def add_document(self, document: Document, audio_path: Path, annotation_path: Path | None = None) -> str:
        """Store `document` with hard links to, or copies of, its files. Return its key."""
        key = f"{time.time_ns() // 1000:014x}{secrets.token_hex(4)}"
        with self._lock_for_writing():
            # The rename is the commit. `clear_leftovers` deletes the directory if the process is killed before it.
            directory = Path(tempfile.mkdtemp(".partial", ".", self.directory))
            try:
                (directory / document.audio_filename).hardlink_to(audio_path)
            except OSError:
                shutil.copyfile(audio_path, directory / document.audio_filename)
            if annotation_path:
                shutil.copyfile(annotation_path, directory / _get_annotation_filename(document))
            write_atomically(directory / DOCUMENT_FILENAME, _encode_json(document))
            directory.rename(self.directory / key)
        return key

    def update_document(self, key: str, update: Callable[[Document], Document]) -> Document:
        """Apply `update` atomically and return the result. The lines that it changes get the new revision."""
        with self._lock_for_writing():
            previous = self.read_document(key)
            if (document := update(previous)) == previous:
                return previous
            revision, previous_lines = previous.revision + 1, {line.id: line for line in previous.lines}
            lines = (
                line if previous_lines.get(line.id) == line else replace(line, revision=revision)
                for line in document.lines
            )
            document = replace(
                document, revision=revision, lines=tuple(sorted(lines, key=lambda line: (line.start, line.end)))
            )
            write_atomically(self.directory / key / DOCUMENT_FILENAME, _encode_json(document))
            (self.directory / key / V1_DOCUMENT_FILENAME).unlink(missing_ok=True)
            self._cache[key] = _get_file_identity(self.directory / key / DOCUMENT_FILENAME), document
            return document

    def delete_document(self, key: str) -> None:
        with self._lock_for_writing():
            if not self._find_json(key):
                raise NotFoundError(f"no recording has the key {key!r}")
            self._cache.pop(key, None)
            shutil.rmtree((self.directory / key).rename(self.directory / f".{key}.partial"))

    def get_audio_path(self, key: str) -> Path:
        return self.directory / key / self.read_document(key).audio_filename

    def get_annotation_path(self, key: str) -> Path | None:
        document = self.read_document(key)
        return self.directory / key / _get_annotation_filename(document) if document.annotation_name else None

    def has_peaks(self, key: str) -> bool:
        return (self.directory / key / PEAKS_FILENAME).is_file()

    def read_peaks(self, key: str) -> bytes:
        """Return the waveform peaks, which are empty until they have been computed."""
        self.read_document(key)
        return (self.directory / key / PEAKS_FILENAME).read_bytes() if self.has_peaks(key) else b""

    def write_peaks(self, key: str, peaks: bytes) -> None:
        with self._lock_for_writing():
            self.read_document(key)
            write_atomically(self.directory / key / PEAKS_FILENAME, peaks)

    def read_languages(self) -> dict[str, LanguageSettings]:
        path = self.directory / LANGUAGES_FILENAME
        return msgspec.json.decode(path.read_bytes(), type=dict[str, LanguageSettings]) if path.is_file() else {}

    def update_language(self, label: str, update: Callable[[LanguageSettings], LanguageSettings]) -> None:
        with self._lock_for_writing():
            languages = self.read_languages()
            languages[label] = update(languages.get(label, LanguageSettings()))
            write_atomically(self.directory / LANGUAGES_FILENAME, _encode_json(languages))

    def list_linked_directories(self) -> list[Path]:
        path = self.directory / LINKS_FILENAME
        return list(map(Path, msgspec.json.decode(path.read_bytes(), type=list[str]))) if path.is_file() else []

    def link_directory(self, directory: Path) -> None:
        """Record another store of the same model, so that `erase_documents` reaches it."""
        with self._lock_for_writing():
            directories = {*self.list_linked_directories(), directory} - {self.directory}
            write_atomically(self.directory / LINKS_FILENAME, _encode_json(sorted(map(str, directories))))

    def clear_leftovers(self) -> None:
        """Delete the uploads and incomplete documents of processes that were killed."""
        if not self.directory.is_dir():
            return
        clear_scratch_directories(self.directory)
        with self._file_lock:
            # Version 0.5.0 kept an upload as `tmp*/audio.*`, and a running job's table as `corrections.jsonl`.
            v1_uploads = {path.parent for path in self.directory.glob("tmp????????/audio*")}
            for path in (*self.directory.glob(".*.partial"), *v1_uploads):
                if path.is_dir() and (path not in v1_uploads or len(list(path.iterdir())) == 1):
                    shutil.rmtree(path)
            (self.directory / "corrections.jsonl").unlink(missing_ok=True)

    def erase_lines(self, key: str, is_erased: Callable[[Line], bool]) -> None:
        """Delete some lines, the imported annotation file that repeats them, and their intervals of the audio."""
        with self._lock_for_writing():
            document, directory = self.read_document(key), self.directory / key
            filename = f"audio-{document.revision + 1}.flac"
            _write_silenced_audio(self.get_audio_path(key), directory / filename, [*filter(is_erased, document.lines)])
            lines = tuple(replace(line, channel=None) for line in document.lines if not is_erased(line))
            self.update_document(
                key, lambda _: replace(document, lines=lines, audio_filename=filename, annotation_name="")
            )
            for path in directory.iterdir():
                if path.name not in (filename, DOCUMENT_FILENAME):
                    path.unlink()

    @contextmanager
    def _lock_for_writing(self) -> Iterator[None]:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        with self._file_lock:
            yield
            with translate_write_errors(self.directory):
                (self.directory / ".version").write_text(secrets.token_hex(8))

    def _find_json(self, key: str) -> Path | None:
        names = (DOCUMENT_FILENAME, V1_DOCUMENT_FILENAME) if KEY_PATTERN.fullmatch(key) else ()
        return next((path for name in names if (path := self.directory / key / name).is_file()), None)


def erase_documents(
    directory: Path,
    matches_recording: Callable[[Path, str], bool] | None = None,
    matches_speaker: Callable[[str], bool] | None = None,
    dry_run: bool = False,
) -> DocumentErasure:
    """Erase recordings or speakers from the store in `directory`, which need not exist, and from those linked to it.

    `matches_recording` receives the path of each stored audio file and its name at upload. `matches_speaker` receives
    each non-empty speaker name. A recording in which no other speaker has text is deleted. In any other, the speaker's
    lines are deleted and their intervals are silenced. With `dry_run`, nothing changes.
    """

    def is_erased(line: Line) -> bool:
        return bool(matches_speaker and line.speaker and matches_speaker(line.speaker))

    recording_count = line_count = 0
    for store in map(DocumentStore, (directory, *DocumentStore(directory).list_linked_directories())):
        if not dry_run:
            store.clear_leftovers()
        for key in store.list_keys():
            document = store.read_document(key)
            erased_count = sum(map(is_erased, document.lines))
            has_other_text = any(line.text and not is_erased(line) for line in document.lines)
            is_match = matches_recording and matches_recording(store.get_audio_path(key), document.name)
            if is_match or (erased_count and not has_other_text):
                recording_count, line_count = recording_count + 1, line_count + len(document.lines)
                if not dry_run:
                    store.delete_document(key)
            elif erased_count:
                line_count += erased_count
                if not dry_run:
                    store.erase_lines(key, is_erased)
    return DocumentErasure(recording_count, line_count)


def _write_silenced_audio(source_path: Path, target_path: Path, lines: Sequence[Line]) -> None:
    """Write the audio as mono 16 kHz FLAC, with zeros in the intervals of `lines`."""
    intervals = np.array([(line.start, line.end) for line in lines]) * SAMPLE_RATE
    with soundfile.SoundFile(target_path, "w", SAMPLE_RATE, 1) as file:
        offset = 0
        for block in Recording(source_path).iter_blocks():
            samples = block.clip(-1, 1)
            for start, end in (intervals - offset).clip(0, len(samples)).round().astype(int):
                samples[start:end] = 0
            file.write(samples)
            offset += len(samples)


def _get_file_identity(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _get_annotation_filename(document: Document) -> str:
    return f"annotations{Path(document.annotation_name).suffix.lower()}"


def _encode_json(value: object) -> bytes:
    # msgspec does not encode NumPy scalars, which timestamps and confidences may be.
    return msgspec.json.encode(value, enc_hook=float)
