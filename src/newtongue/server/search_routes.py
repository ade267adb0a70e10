"""The route that searches the page's recordings. Indexing runs in the background, and the page polls for its hits."""

import logging
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, FastAPI, Response

from newtongue.audio import Recording
from newtongue.config import SEARCH_THRESHOLD
from newtongue.errors import AudioError, DataError, ModelError, NewtongueError
from newtongue.pipelines.search import Searcher, find_hits
from newtongue.server.project import Project
from newtongue.server.serialization import create_json_response, parse_body
from newtongue.storage.document_schema import Document

logger = logging.getLogger(__name__)

MAX_HIT_COUNT = 500


class SearchRequest(msgspec.Struct):
    """A request body, unlike a URL, stays out of access logs and the browser's history."""

    query: str
    threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] = SEARCH_THRESHOLD


class SearchResponse(msgspec.Struct):
    """`hits` has the best of `hit_count` hits. `pending_seconds` of the recordings remain to be indexed."""

    hits: list[dict[str, Any]] = []
    hit_count: int = 0
    pending_seconds: float = 0.0
    notes: list[str] = []


class BackgroundIndexer:
    """Runs one update of an index at a time. A recording that cannot be decoded is not tried again."""

    def __init__(self) -> None:
        self.failed_entries: set[tuple[str, int]] = set()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._error: NewtongueError | None = None

    def request_update(self, searcher: Searcher, recordings: Sequence[Recording]) -> None:
        """Start an update unless one is running, or raise the error that ended the previous one."""
        with self._lock:
            error, self._error = self._error, None
            if error:
                raise error
            if not self._thread or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._update_index, args=(searcher, recordings), daemon=True)
                self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()

    def _update_index(self, searcher: Searcher, recordings: Sequence[Recording]) -> None:
        def record_failure(entry_id: int, _: AudioError) -> None:
            self.failed_entries.add((searcher.index_name, entry_id))

        try:
            with searcher.open_index() as index:
                if index:
                    searcher.update_index(index, recordings, record_failure, self._closed.is_set)
        except NewtongueError as error:
            self._error = error
        except Exception as error:  # The page must stop polling after any exception.
            logger.exception("indexing failed")
            self._error = ModelError(f"indexing failed: {error}")


def create_router(project: Project) -> APIRouter:
    indexer = BackgroundIndexer()

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        indexer.close()

    router = APIRouter(prefix="/api", lifespan=manage_lifespan)

    def search_language(
        language: str, documents: Mapping[str, Document], request: SearchRequest, response: SearchResponse
    ) -> None:
        """Add to `response` the hits in what has been indexed of `documents`, and request indexing of the rest."""
        searcher, keys = project.model.create_searcher(language or None), list(documents)
        recordings = [Recording(project.documents.get_audio_path(key)) for key in keys]
        with searcher.open_index() as index:
            if not index:
                raise ModelError("no directory for the search index is writable; set XDG_CACHE_HOME and restart")
            query, entries = searcher.parse_query(request.query, index.tokens), index.resolve_entries(recordings)
            hits = find_hits(recordings, index.iter_blocks(entries), [query], index.tokens, request.threshold)
        response.notes += query.notes
        response.hits += (asdict(hit) | {"key": keys[row], "audio": documents[keys[row]].name} for row, hit in hits)
        pending = []
        for document, recording, entry in zip(documents.values(), recordings, entries, strict=True):
            if not entry or (searcher.index_name, entry.id) in indexer.failed_entries:
                response.notes.append(f"{document.name} could not be decoded to its end")
            elif entry.resume_seconds is not None:
                response.pending_seconds += max(document.duration - entry.resume_seconds, 1)
                pending.append(recording)
        if pending:
            indexer.request_update(searcher, pending)

    @router.post("/search")
    def search_recordings(body: Annotated[SearchRequest, parse_body(SearchRequest)]) -> Response:
        if not project.can_transcribe(""):
            raise DataError("the model has not been trained on any language yet")
        groups: dict[str, dict[str, Document]] = defaultdict(dict)
        for key, document in project.documents.iter_documents():
            groups[document.language][key] = document
        response, errors = SearchResponse(), []
        for language, documents in groups.items():
            try:
                if not project.can_transcribe(language):
                    raise DataError(f"recordings in {language} cannot be searched until the model is trained on it")
                search_language(language, documents, body, response)
            except DataError as error:
                errors.append(error)
        if errors and len(errors) == len(groups):
            raise errors[0]
        response.notes = list(dict.fromkeys([*response.notes, *map(str, errors)]))
        response.hit_count = len(response.hits)
        response.hits = sorted(response.hits, key=lambda hit: -hit["score"])[:MAX_HIT_COUNT]
        return create_json_response(response)

    return router
