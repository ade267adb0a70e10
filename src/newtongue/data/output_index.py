"""Provenance of the output files whose format has no room for it: plain text and SRT.

Two marks complement each other. A hidden index in the output directory survives edits and copies of the directory.
A checksum in the fractional second of the modification time follows an unedited file that is moved or renamed alone.
"""

import json
import os
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec

from newtongue.data.drafts import Draft, compute_fingerprint, format_drafts, parse_drafts
from newtongue.data.manifest import ReadError
from newtongue.data.readers.textfile import iter_lines, read_text

INDEX_NAME = ".newtongue-drafts"
# The resolution of NTFS, which is coarser than that of ext4 and APFS.
TICK_NS = 100
TICKS_PER_SECOND = 10**9 // TICK_NS


class IndexEntry(NamedTuple):
    """`drafts` is the result of `format_drafts`. `channel` is the channel that was transcribed, if only one was."""

    file: str
    channel: int | None
    drafts: str


def append_index_entry(path: Path, channel: int | None, drafts: Sequence[Draft]) -> None:
    """Record the provenance of the output file at `path`. An entry supersedes earlier ones for the same name."""
    index_path = path.with_name(INDEX_NAME)
    if drafts or channel is not None or index_path.exists():
        # One unbuffered append per entry, as several ranks may share the directory.
        with index_path.open("ab", buffering=0) as file:
            file.write(f"{json.dumps(IndexEntry(path.name, channel, format_drafts(drafts)))}\n".encode())


def get_output_channel(path: Path) -> int | None:
    """Return the channel that the output file at `path` was transcribed from, or None for the downmix."""
    entry = _load_index(path.parent).get(path.name)
    return entry.channel if entry else None


def find_indexed_drafts(path: Path, lines: Sequence[Draft] = ()) -> list[Draft]:
    """Return the drafts of the output file at `path`. A renamed file is identified by one of its timed `lines`."""
    index = _load_index(path.parent)
    if path.name in index:
        return parse_drafts(index[path.name].drafts)
    keys = set(format_drafts(lines).split())
    matches = (entry for entry in index.values() if keys and not keys.isdisjoint(entry.drafts.split()))
    return parse_drafts(" ".join(entry.drafts for entry in matches))


def stamp_draft_file(file: Path | int, text: str) -> None:
    """Store the checksum of `text` in the modification time of a path or descriptor, at most 1 s in the past."""
    now_ns = time.time_ns()
    # Some network file systems do not permit setting times.
    with suppress(OSError):
        os.utime(file, ns=(now_ns, now_ns - (now_ns - _compute_stamp_ns(text)) % 10**9))


def stamp_draft_stream(stream: TextIO, text: str) -> None:
    """Stamp the file to which `text` was just written, if `stream` is redirected to a file that can be stamped."""
    with suppress(OSError):
        if os.utime in os.supports_fd and stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            stamp_draft_file(stream.fileno(), text)


def is_draft_file(path: Path, text: str) -> bool:
    """Return whether all of `text`, the contents of the plain text or SRT file at `path`, is an unchanged draft."""
    if path.stem.lower().endswith(".draft") or path.stat().st_mtime_ns % 10**9 == _compute_stamp_ns(text):
        return True
    return compute_fingerprint(text) in (draft.fingerprint for draft in find_indexed_drafts(path))


def _compute_stamp_ns(text: str) -> int:
    # Never 0, which is the fraction of every file on a file system with whole seconds.
    return TICK_NS * (1 + int(compute_fingerprint(text).partition(":")[2], 16) % (TICKS_PER_SECOND - 1))


def _load_index(directory: Path) -> dict[str, IndexEntry]:
    path = directory.absolute() / INDEX_NAME
    if not path.is_file():
        return {}
    status = path.stat()
    return _read_index(path, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=16)
def _read_index(path: Path, _version: tuple[int, int]) -> dict[str, IndexEntry]:
    """Return the last entry of each file name. `_version` only invalidates the cache."""
    entries = {}
    for location, line in iter_lines(path, read_text(path)):
        try:
            entry = msgspec.json.decode(line, type=IndexEntry)
        except msgspec.DecodeError as error:
            raise ReadError(location, f"the entry is corrupt ({error}); delete this line") from error
        entries[entry.file] = entry
    return entries
