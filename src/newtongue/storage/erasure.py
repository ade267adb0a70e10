"""Finding the stored clips and the page's documents that hold some recordings or speakers."""

import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from pathlib import Path

from newtongue.audio import SUFFIXES, Recording
from newtongue.audio.fingerprint import compute_fingerprint
from newtongue.data import PathSource, read_recordings
from newtongue.data.speakers import get_speaker_key
from newtongue.errors import AudioError, DataError
from newtongue.filesystem import expand_path
from newtongue.storage.document_schema import Document
from newtongue.storage.documents import DocumentStore
from newtongue.storage.identity import ClipIndex, SourceResolver, read_fingerprint
from newtongue.storage.replay import ClipRecord

MAX_LISTED_PATHS = 5


@dataclass
class ErasureSelection:
    """What is to be erased.

    Attributes:
        record_indices: The clips, as indices into the finder's records.
        recording_paths: The page's audio files that are copies of the named recordings.
        speaker_paths: Those that hold a named speaker's clips, and have no speaker names by which to erase a part.
        not_found: The recordings and speakers that match nothing.
        unidentified_indices: The other clips that lack what would show whether they match.
    """

    record_indices: set[int] = field(default_factory=set)
    recording_paths: set[Path] = field(default_factory=set)
    speaker_paths: set[Path] = field(default_factory=set)
    not_found: list[str] = field(default_factory=list)
    unidentified_indices: set[int] = field(default_factory=set)


class ErasureFinder:
    """`records` need their fingerprints. `documents_directory` need not exist.

    A recording among `indexed_paths`, the files of the search index, counts as found.
    """

    def __init__(
        self, records: Sequence[ClipRecord], documents_directory: Path, indexed_paths: Collection[Path] = ()
    ) -> None:
        self._indexed_paths = indexed_paths
        self._records, self._index, self._resolver = records, ClipIndex(records), SourceResolver()
        stores = map(
            DocumentStore, (documents_directory, *DocumentStore(documents_directory).list_linked_directories())
        )
        self._documents: dict[Path, Document] = {
            store.get_audio_path(key): document for store in stores for key, document in store.iter_documents()
        }
        self._document_records: dict[Path, list[ClipRecord]] = {}

    def select(self, recordings: Sequence[PathSource], speakers: Sequence[str]) -> ErasureSelection:
        selection = ErasureSelection()
        for name in recordings:
            indices, paths = self._find_recording(expand_path(name))
            selection.record_indices |= indices
            selection.recording_paths |= paths
            if not indices and not paths and not self._is_indexed(expand_path(name)):
                selection.not_found.append(str(name))
        document_speakers = {
            get_speaker_key(line.speaker) for document in self._documents.values() for line in document.lines
        }
        for name in speakers:
            indices, paths = self._find_speaker(get_speaker_key(name))
            selection.record_indices |= indices
            selection.speaker_paths |= paths
            if not indices and get_speaker_key(name) not in document_speakers:
                selection.not_found.append(name)
        has_all_audio = all(expand_path(name).exists() for name in recordings)
        selection.unidentified_indices = {
            index
            for index, record in enumerate(self._records)
            if (speakers and not record.speaker)
            or (recordings and not record.source and not (has_all_audio and record.fingerprint))
        } - selection.record_indices
        return selection

    def _is_indexed(self, path: Path) -> bool:
        """Return whether an indexed file is `path`, is under it, or has a path that ends with it."""
        resolved, parts = path.resolve(), _fold_path(path, ignores_case=True)
        return any(
            _fold_path(indexed, True)[-len(parts) :] == parts or indexed.resolve().is_relative_to(resolved)
            for indexed in self._indexed_paths
        )

    def _find_recording(self, path: Path) -> tuple[set[int], set[Path]]:
        """Return the clips and documents with the audio at `path`, or else with that name."""
        if path.exists():
            queries = [record for audio in _list_recordings(path) for record in self._read_channels(audio)]
            indices = self._find_by_path(path)
            paths = self._find_documents(queries)
        else:
            queries, indices = [], self._find_by_path(path) or self._find_by_name(path)
            name = _fold_name(path.name)
            paths = {audio for audio, document in self._documents.items() if _fold_name(document.name) == name}
            paths |= self._find_documents([self._records[index] for index in indices])
        for audio_path in paths:
            queries += self._read_document(audio_path)
            indices |= self._find_by_path(audio_path.parent)
        queries += (self._records[index] for index in indices)
        return self._add_same_files(indices | self._find_same_audio(queries)), paths

    def _find_speaker(self, key: str) -> tuple[set[int], set[Path]]:
        """Clips that name no speaker, such as those of `adapt`, match if they come from one of the speaker's files."""
        indices = {index for index, record in enumerate(self._records) if get_speaker_key(record.speaker) == key}
        records = [self._records[index] for index in indices]
        unnamed = {index for index in self._add_same_files(indices) if not self._records[index].speaker}
        paths = self._find_documents(records, skips_named=True)
        return indices | unnamed | self._find_same_audio(records), paths

    def _find_by_path(self, path: Path) -> set[int]:
        """Return the clips that were read from `path`, or from a file under it."""
        resolved = Path(self._resolver.get_source(Recording(path.absolute())).path)
        parts = _fold_path(resolved, ignores_case=False)
        return {
            index for index, source in self._iter_source_paths() if _fold_path(source, False)[: len(parts)] == parts
        }

    def _find_by_name(self, path: Path) -> set[int]:
        """Return the clips whose file's path ends with the relative `path`, unless that names different recordings."""
        parts = _fold_path(path, ignores_case=True)
        sources = {
            index: source
            for index, source in self._iter_source_paths()
            if _fold_path(source, True)[-len(parts) :] == parts
        }
        file_ids = {source.file_id for index in sources if (source := self._records[index].source)}
        if len(file_ids) > 1 and len(paths := sorted(set(map(str, sources.values())))) > 1:
            raise DataError(
                f"--recording {path}: {len(paths)} different recordings had this name, so nothing was erased; "
                f"give more of the path: {', '.join(paths[:MAX_LISTED_PATHS])}"
            )
        return set(sources)

    def _iter_source_paths(self) -> Iterator[tuple[int, str]]:
        return ((index, record.source.path) for index, record in enumerate(self._records) if record.source)

    def _find_same_audio(self, queries: Sequence[ClipRecord]) -> set[int]:
        return {match.index for query in queries for match in self._index.find_matches(query)}

    def _add_same_files(self, indices: set[int]) -> set[int]:
        """Return `indices` and all other clips of their files."""
        file_ids = [record.source.file_id if record.source else "" for record in self._records]
        selected_ids = {file_ids[index] for index in indices} - {""}
        return indices | {index for index, file_id in enumerate(file_ids) if file_id in selected_ids}

    def _find_documents(self, queries: Sequence[ClipRecord], skips_named: bool = False) -> set[Path]:
        index = ClipIndex(queries)
        return {
            path
            for path, document in self._documents.items()
            if queries
            and not (skips_named and any(line.speaker for line in document.lines))
            and any(map(index.find_matches, self._read_document(path)))
        }

    def _read_document(self, audio_path: Path) -> list[ClipRecord]:
        if audio_path not in self._document_records:
            self._document_records[audio_path] = self._read_channels(Recording(audio_path))
        return self._document_records[audio_path]

    def _read_channels(self, recording: Recording) -> list[ClipRecord]:
        """Return records of the whole file: its downmix and, if it has several channels, each of them."""
        source = self._resolver.get_source(recording)
        fingerprints = [read_fingerprint(recording)]
        try:
            for channel in count(2):
                if not (fingerprint := compute_fingerprint(replace(recording, channel=channel).iter_blocks())):
                    break
                fingerprints.append(fingerprint)
        except AudioError:
            # The file has no further channel.
            pass
        if len(fingerprints) > 1:
            fingerprints.append(read_fingerprint(replace(recording, channel=1)))
        return [ClipRecord(source=source, fingerprint=fingerprint) for fingerprint in fingerprints]


def _list_recordings(path: Path) -> list[Recording]:
    """Return the whole audio files that `path` is, contains or refers to."""
    recordings = [Recording(path)] if path.is_file() and path.suffix.lower() in SUFFIXES else read_recordings(path)
    return list(dict.fromkeys(Recording(audio.path, embedded=audio.embedded) for audio in recordings))


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=2**18)
def _fold_path(path: Path | str, ignores_case: bool) -> tuple[str, ...]:
    return Path(_fold_name(str(path)) if ignores_case else unicodedata.normalize("NFC", str(path))).parts
