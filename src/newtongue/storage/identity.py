"""A clip's identity: which stored clips hold the same audio, whatever its file is now called.

Two clips share audio if their fingerprints match, or if they are overlapping intervals of files with the same bytes.
The first test covers converted files and the samples of formats 1 to 3, and the second needs no decoding.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from newtongue.audio import Recording
from newtongue.audio.fingerprint import FingerprintIndex, Overlap, compute_fingerprint
from newtongue.backends import map_parallel
from newtongue.data.arrays import get_content_id
from newtongue.errors import AudioError
from newtongue.storage.replay import TRAIN_MANIFEST, ClipRecord, ClipSource, read_manifest

FILE_SAMPLE_COUNT, FILE_SAMPLE_BYTES = 32, 512
# Clips that share less than this fraction of the shorter one are neighbors in a recording.
MIN_SHARED_FRACTION = 0.5


def get_file_id(path: Path) -> str:
    """Return a digest of the size and of evenly spaced samples of the bytes, or `""` for an empty or missing file."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        if size := path.stat().st_size:
            samples = []
            for index in range(FILE_SAMPLE_COUNT):
                file.seek(size * index // FILE_SAMPLE_COUNT)
                samples.append(file.read(FILE_SAMPLE_BYTES))
            # Clips that are padded with silence to one length may differ only between the samples.
            if len(set(samples)) <= FILE_SAMPLE_COUNT // 2:
                file.seek(0)
                return hashlib.file_digest(file, "sha256").hexdigest()[:24]
            return hashlib.sha256(b"".join([str(size).encode(), *samples])).hexdigest()[:24]
    return ""


def read_fingerprint(recording: Recording) -> bytes:
    """Return the fingerprint of the streamed audio, which is empty if the audio cannot be decoded."""
    try:
        return compute_fingerprint(recording.iter_blocks())
    except AudioError:
        return b""


def fill_fingerprints(records: Sequence[ClipRecord]) -> list[ClipRecord]:
    """Return `records`, with the fingerprints that formats 1 to 3 lack computed from the FLAC copies."""
    paths = [record.path for record in records if record.path and not record.fingerprint]
    computed = dict(zip(paths, map_parallel(lambda path: read_fingerprint(Recording(Path(path))), paths), strict=True))
    return [replace(record, fingerprint=computed.get(record.path, record.fingerprint)) for record in records]


class SourceResolver:
    """Creates `ClipSource`s, reading each file once however many clips it has."""

    def __init__(self) -> None:
        self._get_file_id = cache(get_file_id)
        self._resolve_directory = cache(Path.resolve)

    def get_source(self, recording: Recording) -> ClipSource:
        path, file_id = (
            self._resolve_directory(recording.path.parent) / recording.path.name,
            self._get_file_id(recording.path),
        )
        if content_id := get_content_id(recording):
            path, file_id = recording.path / content_id, content_id
        elif recording.embedded:
            path, file_id = path / recording.embedded.name, file_id and f"{file_id}/{recording.embedded.name}"
        end = None if recording.end is None else float(recording.end)
        # JSON cannot hold the surrogates that stand for undecodable bytes in a file name.
        name = str(path).encode(errors="replace").decode()
        return ClipSource(name, file_id, float(recording.start), end, recording.channel)


class PieceResolver(SourceResolver):
    """Also traces a piece of a stored FLAC copy, which `adapt` cuts and stores again, to the user's file."""

    def __init__(self) -> None:
        super().__init__()
        self._stored_records: dict[Path, dict[str, ClipRecord]] = {}

    def create_record(self, recording: Recording) -> ClipRecord:
        if (directory := recording.path.parent) not in self._stored_records:
            records = read_manifest(directory / TRAIN_MANIFEST) if directory.parent.name == "samples" else []
            self._stored_records[directory] = {record.path: record for record in records}
        if not (stored := self._stored_records[directory].get(str(recording.path))):
            return ClipRecord(source=self.get_source(recording))
        if source := stored.source:
            end = source.end if recording.end is None else source.start + recording.end
            source = replace(source, start=source.start + recording.start, end=end)
        return ClipRecord(speaker=stored.speaker, source=source)


class ClipIndex:
    """Finds the `records` that hold the same audio as a query."""

    def __init__(self, records: Sequence[ClipRecord]) -> None:
        self._records = records
        self._sources: dict[str, list[tuple[int, ClipSource]]] = defaultdict(list)
        for index, record in enumerate(records):
            if record.source and record.source.file_id:
                self._sources[record.source.file_id].append((index, record.source))
        # Starts and ends, of shape (2, clips). A long recording has thousands of clips.
        self._intervals = {
            file_id: np.array([(source.start, source.end or math.inf) for _, source in sources]).T
            for file_id, sources in self._sources.items()
        }

    @cached_property
    def _fingerprint_index(self) -> FingerprintIndex:
        return FingerprintIndex([record.fingerprint for record in self._records])

    def find_matches(self, query: ClipRecord) -> list[Overlap]:
        """Return the overlaps that cover at least half of the query or of the record."""
        overlaps = {}
        if (source := query.source) and source.file_id in self._intervals:
            starts, ends = self._intervals[source.file_id]
            for position in np.flatnonzero((source.start < ends) & (starts < (source.end or math.inf))):
                index, other = self._sources[source.file_id][position]
                overlaps[index] = _measure_overlap(index, source, other)
        if query.fingerprint:
            overlaps |= {overlap.index: overlap for overlap in self._fingerprint_index.find_overlaps(query.fingerprint)}
        return [overlap for overlap in overlaps.values() if overlap.shorter_fraction >= MIN_SHARED_FRACTION]


def _measure_overlap(index: int, left: ClipSource, right: ClipSource) -> Overlap:
    """Measure two intersecting intervals of one file. An interval without an end has an infinite duration."""
    if left.channel and right.channel and left.channel != right.channel:
        return Overlap(index, 0, 0)
    if left.end is None and right.end is None:
        return Overlap(index, 1, float(left.start == right.start))
    left_end, right_end = left.end or math.inf, right.end or math.inf
    shorter_seconds, longer_seconds = sorted((left_end - left.start, right_end - right.start))
    seconds = min(left_end, right_end) - max(left.start, right.start)
    return Overlap(index, seconds / shorter_seconds, seconds / longer_seconds) if seconds > 0 else Overlap(index, 0, 0)
