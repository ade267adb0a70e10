"""Streaming inference: recordings are split into chunks and batched across files, with bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from newtongue.audio import SAMPLE_RATE, AudioArray, Recording, Waveform
from newtongue.audio.vad import FRAME_SAMPLES, FrameMask, detect_speech, find_speech_regions, split_at_pauses
from newtongue.backbones import MAX_CLIP_SECONDS, Backbone
from newtongue.backends import map_batches
from newtongue.errors import AudioError
from newtongue.modules.packing import PackedBatch, batch_by_size

# The audio that a chunk repeats from the previous one if the cut between them is not in a pause.
OVERLAP_SECONDS = 2

AudioSource = Recording | AudioArray
# Called in input order for each recording that cannot be decoded, after which processing continues. `None` raises.
ErrorHandler = Callable[[AudioError], object] | None
# Selects the `(sample_offset, region)` parts of a chunk that the model is run on.
RegionFinder = Callable[[int, Waveform], Iterable[tuple[int, Waveform]]]


@dataclass(frozen=True)
class AudioChunk:
    """`start` is in seconds from the start of the file. The first `overlap_seconds` are also in the previous chunk."""

    start: float
    waveform: Waveform
    overlap_seconds: float = 0.0

    @property
    def has_speech(self) -> bool:
        return bool(self._is_speech.any())

    def get_speech_frames(self, frame_count: int, frame_seconds: float) -> FrameMask:
        """Return `detect_speech` at a model's frame rate. Frames beyond the waveform are not speech."""
        indices = ((np.arange(frame_count) + 0.5) * frame_seconds * SAMPLE_RATE / FRAME_SAMPLES).astype(int)
        return np.append(self._is_speech, False).take(indices, mode="clip")

    @cached_property
    def _is_speech(self) -> FrameMask:
        return detect_speech(self.waveform)


@dataclass(frozen=True)
class EndOfRecording:
    """The marker after a recording's chunks. `end_seconds` is the time of the recording's last sample."""

    name: str
    end_seconds: float


@dataclass(frozen=True)
class RecordingResults[Result]:
    """One result per chunk of a recording."""

    name: str
    end_seconds: float
    results: list[Result]


type StreamItem[Result] = Result | EndOfRecording | AudioError


def iter_chunks(
    source: AudioSource, chunk_seconds: float, find_regions: RegionFinder = find_speech_regions, overlap: bool = False
) -> Iterator[AudioChunk | EndOfRecording]:
    """Yield the speech in `source` as chunks of at most `chunk_seconds`, and then an `EndOfRecording`.

    With `overlap`, a chunk that begins during speech is extended backwards by up to `OVERLAP_SECONDS`.
    """
    num_samples, previous_end, previous_speech = 0, -1, np.zeros(0, np.float32)
    for offset, waveform in split_at_pauses(source.iter_blocks(), chunk_seconds):
        num_samples = offset + len(waveform)
        for speech_offset, speech in find_regions(offset, waveform):
            is_contiguous = overlap and speech_offset == previous_end
            prefix = _select_overlap(previous_speech, len(speech)) if is_contiguous else speech[:0]
            start = source.start + (speech_offset - len(prefix)) / SAMPLE_RATE
            yield AudioChunk(start, np.concatenate([prefix, speech]), len(prefix) / SAMPLE_RATE)
            previous_end, previous_speech = speech_offset + len(speech), speech
    yield EndOfRecording(str(source), round(source.start + num_samples / SAMPLE_RATE, 3))


def iter_source_chunks(
    sources: Iterable[AudioSource],
    chunk_seconds: float,
    find_regions: RegionFinder = find_speech_regions,
    overlap: bool = False,
) -> Iterator[StreamItem[AudioChunk]]:
    """Yield `iter_chunks` of each source. One that cannot be decoded ends with its `AudioError`."""
    for source in sources:
        try:
            yield from iter_chunks(source, chunk_seconds, find_regions, overlap)
        except AudioError as error:
            yield error


def _select_overlap(previous: Waveform, next_sample_count: int) -> Waveform:
    """Return the end of `previous` that the next chunk repeats, which is empty if `previous` ends in a pause."""
    max_samples = min(OVERLAP_SECONDS * SAMPLE_RATE, int(MAX_CLIP_SECONDS * SAMPLE_RATE) - next_sample_count)
    tail = previous[max(0, len(previous) - max_samples // FRAME_SAMPLES * FRAME_SAMPLES) :]
    return tail if detect_speech(tail)[-1:].any() else tail[:0]


def map_chunks[Result](
    sources: Iterable[AudioSource],
    chunk_seconds: float,
    backbone: Backbone,
    function: Callable[[list[AudioChunk], PackedBatch], Iterable[Result]],
    find_regions: RegionFinder = find_speech_regions,
    overlap: bool = False,
) -> Iterator[StreamItem[Result]]:
    """Yield each chunk's result in input order, with an `EndOfRecording` or an `AudioError` after each source.

    `function(chunks, batch)` returns one result per chunk. `batch` has the chunks' front-end features.
    `find_regions` and `overlap` are as in `iter_chunks`.
    """

    def count_frames(item: StreamItem[AudioChunk]) -> int:
        return len(item.waveform) // backbone.hop_length if isinstance(item, AudioChunk) else 1

    def process_batch(items: list[StreamItem[AudioChunk]]) -> list[StreamItem[Result]]:
        chunks = [item for item in items if isinstance(item, AudioChunk)]
        waveforms = [chunk.waveform for chunk in chunks]
        results = iter(function(chunks, backbone.extract_features(waveforms)) if chunks else ())
        return [next(results) if isinstance(item, AudioChunk) else item for item in items]

    backend, items = backbone.backend, iter_source_chunks(sources, chunk_seconds, find_regions, overlap)
    return map_batches(process_batch, batch_by_size(items, count_frames, backend.batch_frames), backend)


def iter_results[Result](items: Iterable[StreamItem[Result]]) -> Iterator[Result]:
    """Yield the chunks' results from the output of `map_chunks`, and raise any `AudioError`."""
    for item in items:
        if isinstance(item, AudioError):
            raise item
        if not isinstance(item, EndOfRecording):
            yield item


def group_by_recording[Result](
    items: Iterable[StreamItem[Result]], on_error: ErrorHandler
) -> Iterator[RecordingResults[Result]]:
    """Group the output of `map_chunks`. The partial results of a recording that fails to decode are discarded."""
    results: list[Result] = []
    for item in items:
        if isinstance(item, EndOfRecording):
            yield RecordingResults(item.name, item.end_seconds, results)
            results = []
        elif isinstance(item, AudioError):
            if on_error is None:
                raise item
            on_error(item)
            results = []
        else:
            results.append(item)
