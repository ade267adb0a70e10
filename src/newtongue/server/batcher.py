"""Dynamic batching of transcription requests."""

import asyncio
import queue
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from newtongue.api import Model
from newtongue.audio import Recording
from newtongue.transcript import Segment, Transcript


@dataclass(frozen=True)
class _Request:
    recording: Recording
    language: str | None
    future: Future[Transcript] = field(default_factory=Future)


@dataclass(frozen=True)
class _Call:
    function: Callable[[], Any]
    future: Future[Any] = field(default_factory=Future)

    def run(self) -> None:
        try:
            self.future.set_result(self.function())
        except Exception as error:  # An exception must not end the thread.
            self.future.set_exception(error)


class RequestBatcher:
    """Runs all inference on one thread, which batches the pending requests of each language."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # None is the shutdown sentinel.
        self._queue: queue.SimpleQueue[_Request | _Call | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_queue, daemon=True)
        self._thread.start()

    async def transcribe(self, recording: Recording, language: str | None) -> Transcript:
        return await asyncio.wrap_future(self._submit_request(_Request(recording, language or None)))

    async def iter_segments(self, recording: Recording, language: str | None) -> AsyncGenerator[Segment]:
        """Yield each segment once it is decoded. Other requests run in between, and closing stops the inference."""

        def generate_segments() -> Generator[Segment]:
            self.model.refresh()
            yield from self.model.transcribe_segments(recording, language or None)

        segments = generate_segments()
        try:
            while segment := await asyncio.wrap_future(self._submit_request(_Call(lambda: next(segments, None)))):
                yield segment
        finally:
            self._submit_request(_Call(segments.close))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _submit_request(self, request: _Request | _Call) -> Future[Any]:
        # A queued request must not be canceled, because its file has to exist until inference has read it.
        request.future.set_running_or_notify_cancel()
        self._queue.put(request)
        return request.future

    def _process_queue(self) -> None:
        while True:
            requests = [self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))]
            batches = defaultdict(list)
            for request in requests:
                if isinstance(request, _Call):
                    request.run()
                elif request:
                    batches[request.language].append(request)
            for language, batch in batches.items():
                self._process_batch(batch, language)
            if None in requests:
                return

    def _process_batch(self, requests: list[_Request], language: str | None) -> None:
        # `transcribe_all` produces one transcript or one error per recording, in order.
        futures = (request.future for request in requests)
        try:
            self.model.refresh()
            recordings = [request.recording for request in requests]
            for transcript in self.model.transcribe_all(
                recordings, language, on_error=lambda error: next(futures).set_exception(error)
            ):
                next(futures).set_result(transcript)
        except Exception as error:  # Any exception fails the remaining requests, and must not end the thread.
            for future in futures:
                future.set_exception(error)
