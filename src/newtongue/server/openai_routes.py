"""The routes under `/v1`, which implement OpenAI's transcription API."""

import json
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Form, Response, UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.sse import EventSourceResponse, format_sse_event

from newtongue.data.writers import render
from newtongue.data.writers.plain import serialize_segment
from newtongue.errors import DataError, NewtongueError
from newtongue.server.batcher import RequestBatcher
from newtongue.server.middleware import create_error_body
from newtongue.server.uploads import save_upload
from newtongue.text.normalizer import join_words
from newtongue.transcript import Transcript

# These statistics of Whisper's decoder have no CTC equivalent, but clients require the keys.
PLACEHOLDER_FIELDS = {"seek": 0, "tokens": [], "temperature": 0.0, "compression_ratio": 1.0, "no_speech_prob": 0.0}


def create_router(batcher: RequestBatcher, upload_directory: Path) -> APIRouter:
    router = APIRouter(prefix="/v1")

    async def generate_events(file: UploadFile, language: str | None) -> AsyncGenerator[dict[str, Any]]:
        previous_text, deltas = "", []
        async with (
            save_upload(file, upload_directory) as recording,
            aclosing(batcher.iter_segments(recording, language)) as segments,
        ):
            async for segment in segments:
                if segment.text:
                    deltas.append(join_words([previous_text, segment.text]).removeprefix(previous_text))
                    previous_text = segment.text
                    yield {"type": "transcript.text.delta", "delta": deltas[-1], "segment": serialize_segment(segment)}
        yield {"type": "transcript.text.done", "text": "".join(deltas)}

    @router.post("/audio/transcriptions")
    async def create_transcription(
        file: UploadFile,
        exit_stack: Annotated[AsyncExitStack, Depends(_open_exit_stack)],
        language: Annotated[str | None, Form()] = None,
        response_format: Annotated[Literal["json", "text", "srt", "vtt", "verbose_json"], Form()] = "json",
        stream: Annotated[bool, Form()] = False,
    ) -> Response:
        if stream:
            if response_format not in ("json", "text"):
                raise DataError(f"stream=true needs the response_format json or text, not {response_format}")
            events = await exit_stack.enter_async_context(aclosing(generate_events(file, language)))
            # The response starts after the first event, so that an invalid file or language gets status 400.
            return EventSourceResponse(_encode_events(await anext(events), events))
        async with save_upload(file, upload_directory) as recording:
            transcript = await batcher.transcribe(recording, language)
        if response_format == "json":
            return JSONResponse({"text": transcript.text})
        if response_format == "verbose_json":
            return JSONResponse(_create_verbose_json(transcript))
        return PlainTextResponse(render(transcript, "txt" if response_format == "text" else response_format))

    @router.get("/models")
    def list_models() -> dict[str, Any]:
        model = {"id": "newtongue", "object": "model", "created": 0, "owned_by": "newtongue"}
        return {"object": "list", "data": [model]}

    return router


async def _open_exit_stack() -> AsyncIterator[AsyncExitStack]:
    """Yield a stack that is closed after the response is sent, or after the client disconnects."""
    async with AsyncExitStack() as stack:
        yield stack


async def _encode_events(first_event: dict[str, Any], events: AsyncIterator[dict[str, Any]]) -> AsyncIterator[bytes]:
    """Yield server-sent events. An error becomes the last event, which OpenAI's clients raise."""

    def encode_event(event: dict[str, Any]) -> bytes:
        return format_sse_event(data_str=json.dumps(event))

    yield encode_event(first_event)
    try:
        async for event in events:
            yield encode_event(event)
    except NewtongueError as error:
        yield encode_event(create_error_body(400, str(error)))


def _create_verbose_json(transcript: Transcript) -> dict[str, Any]:
    segments = [
        {
            "id": index,
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "language": segment.language,
            **PLACEHOLDER_FIELDS,
            "avg_logprob": fmean(math.log(max(word.confidence, 0.001)) for word in segment.words),
        }
        for index, segment in enumerate(transcript.segments)
    ]
    return {
        "task": "transcribe",
        "language": transcript.language,
        "duration": transcript.end,
        "text": transcript.text,
        "segments": segments,
        "words": [asdict(word) for segment in transcript.segments for word in segment.words],
    }
