"""`search`: updating the index of some recordings, and finding queries in it.

PyTorch takes longer to import than a query takes, so it is imported only if a recording has to be encoded.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from newtongue.audio import AudioArray, Recording
from newtongue.errors import AudioError, DataError, ModelError
from newtongue.filesystem import expand_path
from newtongue.inference.keyword_frames import Alphabet
from newtongue.inference.keyword_query import Query, parse_query
from newtongue.inference.keyword_search import FrameBatch
from newtongue.progress import LOG_INTERVAL_SECONDS, format_duration
from newtongue.results import SearchHit
from newtongue.storage import ModelState, ModelStore
from newtongue.storage.search_index import (
    Block,
    DamagedIndexError,
    Entry,
    SearchIndex,
    TokenTable,
    compute_index_name,
    describe_weights,
    get_cache_directory,
)
from newtongue.text.normalizer import Orthography

if TYPE_CHECKING:
    from newtongue.inference.batching import AudioSource, ErrorHandler
    from newtongue.inference.keyword_encoder import KeywordEncoder
    from newtongue.inference.snapshot import ModelSnapshot, PretrainedSnapshot

logger = logging.getLogger(__name__)

# A killed run loses the work of this interval.
COMMIT_INTERVAL_SECONDS = 5.0
# The frames that one kernel call searches. Memory does not grow with the number of recordings.
BATCH_BYTES = 4 * 2**20


@dataclass(frozen=True)
class ParsedQuery:
    """`by_language` lacks the languages in which `text` cannot be written. `notes` lists the substituted letters."""

    text: str
    by_language: dict[str, Query]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Searcher:
    """Searches with one version of the weights of some candidate languages. Any number of threads may share it.

    Attributes:
        store: The model directory that holds the index, or `None` to use the cache directory.
        load_tokens: Called only to create the index.
        load_encoder: Called only if a recording is not in the index.
    """

    model_name: str
    store: ModelStore | None
    index_name: str
    orthographies: Mapping[str, Orthography]
    load_tokens: Callable[[], TokenTable]
    load_encoder: Callable[[], KeywordEncoder]

    @classmethod
    def from_snapshot(
        cls, model_name: str, store: ModelStore, snapshot: ModelSnapshot | PretrainedSnapshot, labels: Sequence[str]
    ) -> Searcher:
        from newtongue.inference.keyword_encoder import KeywordEncoder
        from newtongue.inference.snapshot import ModelSnapshot

        def load_encoder() -> KeywordEncoder:
            recognizers = [snapshot.get_recognizer(label, False, ()) for label in labels]
            if isinstance(snapshot, ModelSnapshot) and len(labels) > 1:
                return KeywordEncoder(recognizers, snapshot.create_multilingual_recognizer(recognizers))
            return KeywordEncoder(recognizers)

        if isinstance(snapshot, ModelSnapshot):
            return cls._from_state(model_name, store if store.exists() else None, snapshot.state, labels, load_encoder)
        if len(labels) > 1:
            raise ModelError(f"{model_name} is a checkpoint, which cannot identify languages; pass one --language")
        index_name = compute_index_name([snapshot.ctc_model.checkpoint.revision, labels])
        orthographies = dict.fromkeys(labels, Orthography())
        return cls(model_name, None, index_name, orthographies, lambda: load_encoder().tokens, load_encoder)

    @classmethod
    def open(cls, model_name: str, language: str | None, create_searcher: Callable[[], Searcher]) -> Searcher:
        """Return the equivalent of `create_searcher()`. For a model directory, call that only to encode audio."""
        store = ModelStore(expand_path(model_name).absolute())
        state = store.read_state()
        labels = (language or "").replace(",", " ").split() or list(state.languages)
        if not labels or not set(labels) <= state.languages.keys():
            return create_searcher()

        def load_encoder() -> KeywordEncoder:
            if (current := create_searcher()).index_name != searcher.index_name:
                raise ModelError(f"{model_name} changed during the search; search again")
            return current.load_encoder()

        searcher = cls._from_state(model_name, store, state, list(dict.fromkeys(labels)), load_encoder)
        return searcher

    @classmethod
    def _from_state(
        cls,
        model_name: str,
        store: ModelStore | None,
        state: ModelState,
        labels: Sequence[str],
        load_encoder: Callable[[], KeywordEncoder],
    ) -> Searcher:
        orthographies = {label: state.languages[label].orthography for label in labels}
        tokens = {label: state.languages[label].letters for label in labels}
        index_name = compute_index_name(describe_weights(state, labels))
        return cls(model_name, store, index_name, orthographies, lambda: tokens, load_encoder)

    def search(
        self, sources: Sequence[AudioSource], texts: Sequence[str], threshold: float, on_error: ErrorHandler = None
    ) -> list[SearchHit]:
        """Return the hits in order of query, source and time. Files are indexed first; arrays are never stored."""
        if not 0 <= threshold <= 1:
            raise DataError(f"--threshold must be from 0 to 1; got {threshold}")
        if not texts:
            raise DataError("there is no query; pass at least one word or phrase")
        with self.open_index() as index:
            tokens = index.tokens if index else self.load_tokens()
            queries = [self.parse_query(text, tokens) for text in dict.fromkeys(texts)]
            for query in queries:
                for note in query.notes:
                    logger.warning("%s: %s", query.text, note)
            with closing(self._iter_blocks(index, sources, on_error or _raise_error)) as all_blocks:
                return [hit for _, hit in find_hits(sources, all_blocks, queries, tokens, threshold)]

    @contextmanager
    def open_index(self) -> Iterator[SearchIndex | None]:
        """Yield the index, or `None` if no directory is writable."""
        for directory in self._iter_directories():
            try:
                index = _open_or_rebuild(directory / self.index_name, self.load_tokens)
            except OSError:
                continue
            with closing(index):
                yield index
            return
        message = "%s is not writable, so no search index is kept; set XDG_CACHE_HOME to a directory that is"
        logger.warning(message, get_cache_directory(self.model_name))
        yield None

    def parse_query(self, text: str, tokens: TokenTable) -> ParsedQuery:
        """Raise `DataError` if `text` can be written in none of the languages."""
        queries, errors = {}, []
        for label, orthography in self.orthographies.items():
            try:
                queries[label] = parse_query(text, label, orthography, Alphabet(tokens[label]))
            except DataError as error:
                errors.append(error)
        if not queries:
            raise errors[0]
        # A query that one language spells as it is needs no remarks about the others.
        has_exact_spelling = not all(query.notes for query in queries.values())
        notes = () if has_exact_spelling else chain.from_iterable(query.notes for query in queries.values())
        return ParsedQuery(text, queries, tuple(dict.fromkeys(notes)))

    def update_index(
        self,
        index: SearchIndex,
        recordings: Sequence[Recording],
        on_error: Callable[[int, AudioError], object],
        is_canceled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Encode what `index` lacks of `recordings`. `on_error` receives the entry's identifier.

        Progress is stored also within a recording, and also if an exception ends the call.
        """
        with index.lock_for_indexing():
            pending: dict[int, AudioSource] = {
                entry.id: replace(recording, start=entry.resume_seconds)
                for recording, entry in zip(recordings, index.resolve_entries(recordings), strict=True)
                if entry and entry.resume_seconds is not None
            }
            updates: dict[int, tuple[Entry, list[Block]]] = {}
            commit_time = time.monotonic()

            def commit_updates() -> None:
                # Taken first, so that an interrupt after the commit cannot store the blocks twice.
                rows = [updates.pop(entry_id) for entry_id in list(updates)]
                index.append_blocks((entry, _join_blocks(blocks)) for entry, blocks in rows)

            try:
                for entry_id, block, resume_seconds in self._encode_sources(pending, on_error):
                    blocks = updates[entry_id][1] if entry_id in updates else []
                    updates[entry_id] = Entry(entry_id, resume_seconds), [*blocks, block] if block else blocks
                    if is_canceled():
                        return
                    if time.monotonic() - commit_time >= COMMIT_INTERVAL_SECONDS:
                        commit_updates()
                        commit_time = time.monotonic()
            finally:
                commit_updates()

    def _iter_blocks(
        self, index: SearchIndex | None, sources: Sequence[AudioSource], on_error: Callable[[AudioError], object]
    ) -> Generator[list[Block]]:
        """Encode what is missing, and then yield the blocks of each source. One that fails to decode has none."""
        files = {position: source for position, source in enumerate(sources) if _is_file(source)}
        resolved = index.resolve_entries(list(files.values())) if index else [None] * len(files)
        entries = {position: entry for position, entry in zip(files, resolved, strict=True) if entry}
        unstored = {position: source for position, source in enumerate(sources) if position not in entries}
        failed_ids: set[int] = set()
        unstored_blocks: dict[int, list[Block]] = defaultdict(list)

        def discard_entry(entry_id: int, error: AudioError) -> None:
            failed_ids.add(entry_id)
            on_error(error)

        def discard_blocks(position: int, error: AudioError) -> None:
            unstored_blocks.pop(position, None)
            on_error(error)

        for position, block, _ in self._encode_sources(unstored, discard_blocks):
            unstored_blocks[position] += [block] if block else []
        if not index:
            yield from (unstored_blocks[position] for position in unstored)
            return
        if pending := [files[position] for position, entry in entries.items() if entry.resume_seconds is not None]:
            self.update_index(index, pending, discard_entry)
            entries = {position: entry for position, entry in entries.items() if entry.id not in failed_ids}
        with closing(index.iter_blocks(map(entries.get, range(len(sources))))) as stored_blocks:
            yield from (blocks or unstored_blocks.get(position, []) for position, blocks in enumerate(stored_blocks))

    def _encode_sources(
        self, sources: Mapping[int, AudioSource], on_error: Callable[[int, AudioError], object]
    ) -> Iterator[tuple[int, Block | None, float | None]]:
        """Yield `(key, block, resume_seconds)` for each chunk, and `(key, None, None)` at the end of each source."""
        keys = list(sources)
        # A damaged file is never indexed, and must not make every later query load the backbone.
        while keys and (error := _find_decoding_error(sources[keys[0]])):
            on_error(keys.pop(0), error)
        if not keys:
            return
        from newtongue.inference.keyword_encoder import EncodedChunk

        logger.info("indexing %s", f"{len(keys)} recordings" if len(keys) > 1 else sources[keys[0]])
        position, log_time = 0, time.monotonic()
        previous: EncodedChunk | None = None
        with closing(self.load_encoder().encode_sources(sources[key] for key in keys)) as items:
            for item in items:
                key = keys[position]
                if isinstance(item, AudioError):
                    on_error(key, item)
                elif previous:
                    # A chunk is held until the next item, so that no entry resumes at the end of its audio.
                    yield key, previous.block, previous.end_seconds if isinstance(item, EncodedChunk) else None
                elif not isinstance(item, EncodedChunk):
                    yield key, None, None
                previous = item if isinstance(item, EncodedChunk) else None
                position += previous is None
                if previous and time.monotonic() - log_time >= LOG_INTERVAL_SECONDS:
                    log_time, reached = time.monotonic(), format_duration(previous.end_seconds)
                    logger.info("indexing %d of %d, %s, at %s", position + 1, len(keys), sources[key], reached)

    def _iter_directories(self) -> Iterator[Path]:
        """Create and yield each directory that may hold the index, in order of preference."""
        with suppress(OSError):
            if self.store:
                yield self.store.get_search_directory()
        with suppress(OSError):
            directory = get_cache_directory(self.model_name)
            directory.mkdir(0o700, parents=True, exist_ok=True)
            yield directory


def find_hits(
    sources: Sequence[AudioSource],
    all_blocks: Iterable[Sequence[Block]],
    queries: Sequence[ParsedQuery],
    tokens: TokenTable,
    threshold: float,
) -> list[tuple[int, SearchHit]]:
    """Return each hit with the position of its source. `all_blocks` has the blocks of each of `sources`."""
    alphabets = {label: Alphabet(items) for label, items in tokens.items()}
    results: list[tuple[int, int, SearchHit]] = []
    for language, recordings in _batch_blocks(all_blocks):
        batch, positions = FrameBatch(list(recordings.values()), alphabets[language]), list(recordings)
        for query_index, query in enumerate(queries):
            if language in query.by_language:
                for match in batch.find_matches(query.by_language[language], threshold):
                    position = positions[match.recording]
                    results.append((query_index, position, SearchHit(query.text, str(sources[position]), *match[1:])))
    results.sort(key=lambda result: (result[0], result[1], result[2].start))
    return [(position, hit) for _, position, hit in results]


def _batch_blocks(all_blocks: Iterable[Sequence[Block]]) -> Iterator[tuple[str, dict[int, list[Block]]]]:
    """Yield a language with its blocks by the position of their source, about `BATCH_BYTES` at a time."""
    batches: dict[str, dict[int, list[Block]]] = defaultdict(lambda: defaultdict(list))
    byte_count = 0
    for position, blocks in enumerate(all_blocks):
        for block in blocks:
            batches[block.language][position].append(block)
            byte_count += len(block.frames)
        if byte_count >= BATCH_BYTES:
            yield from batches.items()
            batches.clear()
            byte_count = 0
    yield from batches.items()


def _join_blocks(blocks: Sequence[Block]) -> list[Block]:
    """Return one block per language, as fewer rows are faster to read."""
    groups = {label: [block for block in blocks if block.language == label] for label, _, _ in blocks}
    return [
        Block(label, b"".join(block.times for block in group), b"".join(block.frames for block in group))
        for label, group in groups.items()
    ]


def _open_or_rebuild(path: Path, load_tokens: Callable[[], TokenTable]) -> SearchIndex:
    try:
        return SearchIndex(path, load_tokens)
    except DamagedIndexError:
        logger.warning("%s: the search index was damaged, so it is rebuilt", path)
        return SearchIndex(path, load_tokens)


def _raise_error(error: AudioError) -> None:
    raise error


def _is_file(source: AudioSource) -> TypeGuard[Recording]:
    """Return whether the audio is determined by a path and a selection within that file."""
    if isinstance(source, AudioArray):
        return False
    return source == Recording(source.path, source.start, source.end, source.channel, source.embedded)


def _find_decoding_error(source: AudioSource) -> AudioError | None:
    try:
        if _is_file(source):
            next(source.iter_blocks(), None)
    except AudioError as error:
        return error
    return None
