"""The search index: an SQLite file of compressed posteriors for each set of candidate languages.

An index reveals what was said, so it is in `private/`, or in a private cache directory if the model is not writable.
Its file name is a digest of the weights. A recording is identified by the digest of its bytes, which is recomputed
only when the file's size or timestamps change, so moving or copying a file does not encode it again.
"""

import hashlib
import json
import logging
import os
import sqlite3
import stat
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from newtongue.audio import Recording
from newtongue.errors import ModelError, WriteError
from newtongue.filesystem import expand_path
from newtongue.models.config import SHARED_PART
from newtongue.storage.schema import ModelState, get_profile_part_name

logger = logging.getLogger(__name__)

# Part of every file name. Increase it with any change to `SCHEMA` or to `inference/keyword_frames.py`.
INDEX_VERSION = 1
BUSY_TIMEOUT_SECONDS = 60
SCHEMA = """
PRAGMA page_size = 16384;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS languages (label TEXT PRIMARY KEY, tokens TEXT);
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, signature TEXT, digest TEXT);
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, digest TEXT, selection TEXT, resume_seconds REAL, UNIQUE (digest, selection)
);
CREATE TABLE IF NOT EXISTS blocks (
    entry_id INTEGER REFERENCES entries ON DELETE CASCADE, language TEXT, times BLOB, frames BLOB
);
CREATE INDEX IF NOT EXISTS blocks_by_entry ON blocks (entry_id);
"""

# Each language's output tokens, by label.
type TokenTable = Mapping[str, Sequence[str]]


class Block(NamedTuple):
    """Consecutive frames of one recording in one language, as the bytes of their arrays."""

    language: str
    times: bytes
    frames: bytes


class Entry(NamedTuple):
    """An interval and channel of a file. Indexing continues at `resume_seconds`, which is `None` once it is done."""

    id: int
    resume_seconds: float | None


def compute_index_name(identity: object) -> str:
    """Return the file name of the index for a JSON-serializable description of the weights."""
    return f"{hashlib.sha256(json.dumps([INDEX_VERSION, identity]).encode()).hexdigest()[:24]}.sqlite"


def describe_weights(state: ModelState, labels: Collection[str]) -> list[object]:
    """Return what the posteriors and transcripts of `labels` depend on. Other languages do not affect it."""
    labels, description = sorted(labels), list[object]()
    for label in labels:
        config, backbone = state.languages[label], state.get_backbone(state.backbone_names[label])
        parts = [label, config.experts, "" if config.head else SHARED_PART]
        parts += map(get_profile_part_name, labels if len(labels) > 1 else ())
        weights = [state.weights.get(backbone.get_weights_key(part)) for part in parts]
        settings = [config.letters, config.layer, config.window_seconds, repr(config.fusion)]
        description.append([label, backbone.revision, weights, state.ngrams.get(label), settings])
    return description


def get_cache_directory(model_name: str | Path) -> Path:
    """Return the index directory of a model that is read-only, on the hub, or a checkpoint. It need not exist."""
    path = expand_path(model_name)
    key = hashlib.sha256(os.fsencode(path.resolve() if path.is_dir() else model_name)).hexdigest()[:24]
    return expand_path(os.getenv("XDG_CACHE_HOME") or "~/.cache") / "newtongue" / "search" / key


class SearchIndex:
    """One thread's connection to an index. `load_tokens` is called only to create the index."""

    def __init__(self, path: Path, load_tokens: Callable[[], TokenTable]) -> None:
        self.path = path
        # SQLite gives its journal the mode of this file.
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._connection = _connect(path)
        try:
            with self._run_transaction() as connection:
                if not (tokens := _read_tokens(connection)):
                    tokens = load_tokens()
                    connection.executescript(SCHEMA)
                    rows = [(label, json.dumps(items)) for label, items in tokens.items()]
                    connection.executemany("INSERT OR REPLACE INTO languages VALUES (?, ?)", rows)
        except BaseException:
            self.close()
            raise
        self.tokens = tokens

    def close(self) -> None:
        self._connection.close()

    def resolve_entries(self, recordings: Sequence[Recording]) -> list[Entry | None]:
        """Return the entry of each recording, or `None` if its file cannot be read. New entries are empty.

        The entries of files that have changed are deleted.
        """
        with self._run_transaction() as connection:
            files = {row[0]: row[1:] for row in connection.execute("SELECT path, signature, digest FROM files")}
            changed_files, keys = {}, list[tuple[str, str] | None]()
            working_directory = os.fsencode(Path.cwd())
            for recording in recordings:
                # `pathlib` would take most of the time of a query over many files.
                path = os.path.join(working_directory, os.fsencode(recording.path))  # noqa: PTH118
                try:
                    signature = _read_signature(path)
                    if path not in files or files[path][0] != signature:
                        with recording.path.open("rb") as file:
                            digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
                        files[path] = changed_files[path] = signature, digest
                    keys.append((files[path][1], _describe_selection(recording)))
                except OSError:
                    keys.append(None)
            if changed_files:
                # A file in a missing directory may be on a drive that is not mounted.
                deleted = [(path,) for path in files if _is_deleted(Path(os.fsdecode(path)))]
                rows = [(path, *fields) for path, fields in changed_files.items()]
                connection.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", rows)
                _delete_files(connection, deleted)
            entries = _read_entries(connection)
            if new_rows := [
                (*key, recording.start)
                for key, recording in zip(keys, recordings, strict=True)
                if key and key not in entries
            ]:
                connection.executemany("INSERT OR IGNORE INTO entries VALUES (NULL, ?, ?, ?)", new_rows)
                entries = _read_entries(connection)
        return [entries[key] if key else None for key in keys]

    def append_blocks(self, updates: Iterable[tuple[Entry, Sequence[Block]]]) -> None:
        """Store each entry's further blocks and new `resume_seconds`, atomically. A deleted entry is skipped."""
        with self._run_transaction() as connection:
            for entry, blocks in updates:
                update = "UPDATE entries SET resume_seconds = ? WHERE id = ?"
                if connection.execute(update, (entry.resume_seconds, entry.id)).rowcount:
                    rows = [(entry.id, *block) for block in blocks]
                    connection.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", rows)

    def iter_blocks(self, entries: Iterable[Entry | None]) -> Generator[list[Block]]:
        """Yield the blocks of each entry in order of time, and none for `None`."""
        query = "SELECT language, times, frames FROM blocks WHERE entry_id = ? ORDER BY rowid"
        with self._run_transaction() as connection:
            # Without a transaction, each statement would lock the file again.
            connection.execute("BEGIN")
            for entry in entries:
                yield list(map(Block._make, connection.execute(query, (entry.id,)))) if entry else []

    @contextmanager
    def lock_for_indexing(self) -> Iterator[None]:
        """Wait for any other process or thread that is appending blocks. Readers are not excluded."""
        lock = filelock.FileLock(self.path.with_name(".lock"))
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            logger.info("waiting for another search with this model to finish indexing")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _run_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection:
                yield self._connection
        except sqlite3.DatabaseError as error:
            code = error.sqlite_errorcode & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                self.close()
                _delete_index(self.path)
                raise DamagedIndexError(f"{self.path}: the search index was damaged; search again") from error
            if not self.path.exists():
                raise ModelError("the search index was deleted by a change to the model; search again") from error
            raise WriteError(None, str(error), str(self.path)) from error


class DamagedIndexError(ModelError):
    """The index was unreadable, and has been deleted."""


def list_indexed_paths(directories: Iterable[Path]) -> set[Path]:
    """Return the audio files that any index in `directories` holds."""
    paths: set[Path] = set()
    for index_path in _list_indexes(directories):
        with suppress(sqlite3.DatabaseError), closing(_connect(index_path)) as connection:
            paths |= {Path(os.fsdecode(path)) for (path,) in connection.execute("SELECT path FROM files")}
    return paths


def delete_indexes(directories: Iterable[Path]) -> None:
    for path in _list_indexes(directories):
        _delete_index(path)


def delete_stale_indexes(directories: Iterable[Path], state: ModelState) -> None:
    """Delete each index of a language that `state` lacks, or for which it has other weights."""
    for path in _list_indexes(directories):
        labels: Collection[str] = ()
        with suppress(sqlite3.DatabaseError), closing(_connect(path)) as connection:
            labels = _read_tokens(connection)
        is_known = all(label in state.languages for label in labels)
        if not is_known or path.name != compute_index_name(describe_weights(state, labels)):
            _delete_index(path)


def delete_indexed_files(directories: Iterable[Path], audio_paths: Sequence[Path]) -> None:
    """Overwrite what the indexes in `directories` hold of the absolute `audio_paths`, unless they index a copy."""
    for path in _list_indexes(directories):
        try:
            with closing(_connect(path)) as connection, connection:
                _delete_files(connection, [(os.fsencode(audio_path),) for audio_path in audio_paths])
        except sqlite3.DatabaseError:
            _delete_index(path)


def _list_indexes(directories: Iterable[Path]) -> list[Path]:
    return [path for directory in directories for path in directory.glob("*.sqlite")]


def _delete_index(path: Path) -> None:
    # The journal of a killed transaction holds pages of the index.
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)
    connection.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;")
    return connection


def _read_tokens(connection: sqlite3.Connection) -> TokenTable:
    if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        return {}
    return {label: json.loads(tokens) for label, tokens in connection.execute("SELECT label, tokens FROM languages")}


def _read_entries(connection: sqlite3.Connection) -> dict[tuple[str, str], Entry]:
    rows = connection.execute("SELECT digest, selection, id, resume_seconds FROM entries")
    return {row[:2]: Entry(row[2], row[3]) for row in rows}


def _delete_files(connection: sqlite3.Connection, paths: Iterable[tuple[bytes]]) -> None:
    """Also delete the entries that no file refers to."""
    connection.executemany("DELETE FROM files WHERE path = ?", paths)
    connection.execute("DELETE FROM entries WHERE digest NOT IN (SELECT digest FROM files)")


def _read_signature(path: bytes) -> str:
    """The change time reveals a copy that preserved the size and the modification time."""
    status = os.stat(path)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):
        raise OSError("not a regular file")
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _describe_selection(recording: Recording) -> str:
    end, name = recording.end, recording.embedded and recording.embedded.name
    return repr((float(recording.start), end if end is None else float(end), recording.channel, name))


def _is_deleted(path: Path) -> bool:
    return not path.exists() and path.parent.exists()
