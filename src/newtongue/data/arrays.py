"""Clips that the caller holds in memory, as `(audio, text)` or `(audio, text, speaker)`.

Each array becomes the bytes of a lossless audio file in memory, so that it is decoded, cut and identified by the code
that handles files. Nothing is written to disk.
"""

import hashlib
import io
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from newtongue.arguments import create_type_error
from newtongue.audio import EmbeddedAudio, Recording
from newtongue.audio.io import convert_to_array, scale_samples
from newtongue.config import MAX_RATE, MIN_RATE
from newtongue.data.manifest import SourceLocation, Utterance
from newtongue.errors import AudioError, DataError
from newtongue.filesystem import expand_path

# The `path` of a recording in memory. The name of its `embedded` audio is a digest of its bytes.
MEMORY_PATH = Path("<memory>")
MAX_CHANNEL_COUNT = 64
# Decoders and filters overshoot [-1, 1] slightly. A peak above this is integer PCM that was cast without scaling.
MAX_FLOAT_PEAK = 16.0
CLIP_DESCRIPTION = "a path, or a tuple (audio, text) or (audio, text, speaker)"

# `Iterator` precedes `Iterable`, so that argument validation does not read a generator ahead into a list.
type CorpusItems = str | PathLike[str] | Iterator[Any] | Iterable[str | PathLike[str] | Sequence[Any]]
# `DataSources`, with clips allowed in place of paths.
type CorpusSources = CorpusItems | Mapping[str, CorpusItems]


@dataclass(frozen=True, eq=False)
class MemoryTable:
    """Consecutive clips in memory. It is path-like, so it is valid in `DataSources` wherever a table is."""

    utterances: list[Utterance]

    def __fspath__(self) -> str:
        return str(MEMORY_PATH)

    def __str__(self) -> str:
        return str(MEMORY_PATH)


def load_clips(data: CorpusSources, rate: int) -> list[str | PathLike[str]] | dict[str, list[str | PathLike[str]]]:
    """Return `data` with its clips, whose arrays are at `rate` Hz, in `MemoryTable`s.

    A generator is read once, and each clip is copied before the next is requested, so it may reuse one buffer.
    """
    if not MIN_RATE <= rate <= MAX_RATE:
        raise DataError(f"rate must be from {MIN_RATE} to {MAX_RATE} Hz; got {rate}")
    if isinstance(data, Mapping):
        return {label: _load_items(items, rate, f"data[{label!r}]") for label, items in data.items()}
    return _load_items(data, rate, "data")


def get_content_id(recording: Recording) -> str:
    """Return the digest of a recording that `load_clips` holds in memory, or `""` for one in a file."""
    return recording.embedded.name if recording.embedded and recording.path == MEMORY_PATH else ""


def _load_items(items: CorpusItems, rate: int, name: str) -> list[str | PathLike[str]]:
    if isinstance(items, str | PathLike):
        return [items]
    sources: list[str | PathLike[str]] = []
    for index, item in enumerate(items):
        if isinstance(item, str | PathLike):
            sources.append(item)
            continue
        utterance = _create_utterance(item, rate, index, f"{name}[{index}]")
        if sources and isinstance(table := sources[-1], MemoryTable):
            table.utterances.append(utterance)
        else:
            sources.append(MemoryTable([utterance]))
    # An empty list selects the clips that the model keeps, which an exhausted generator must not do.
    if not sources and isinstance(items, Iterator):
        raise DataError(f"{name}: the iterator is empty; a generator can be read only once, so create it again")
    return sources


def _create_utterance(clip: object, rate: int, index: int, origin: str) -> Utterance:
    if not isinstance(clip, tuple | list) or len(clip) not in (2, 3):
        raise create_type_error(origin, CLIP_DESCRIPTION, clip)
    audio, text, speaker = (*clip, None)[:3]
    if not isinstance(text, str):
        raise create_type_error(f"the text of {origin}", "a string", text)
    if not isinstance(speaker, str | numbers.Integral | None):
        raise create_type_error(f"the speaker of {origin}", "a string, an integer or None", speaker)
    location = SourceLocation(MEMORY_PATH, index + 1, "entry")
    speaker_name = "" if speaker is None else str(speaker).strip()
    return Utterance(_create_recording(audio, rate, origin), text.strip(), location, speaker_name, origin=origin)


def _create_recording(audio: Any, rate: int, origin: str) -> Recording:
    """`audio` is an array of samples, the bytes of an audio file, or its path."""
    if isinstance(audio, str | PathLike):
        if not (path := expand_path(audio)).is_file():
            raise DataError(f"{origin}: {path}: no such file")
        return Recording(path)
    data = bytes(audio) if isinstance(audio, bytes | bytearray) else _encode_samples(audio, rate, origin)
    return Recording(MEMORY_PATH, embedded=EmbeddedAudio(hashlib.sha256(data).hexdigest()[:24], partial(bytes, data)))


def _encode_samples(audio: Any, rate: int, origin: str) -> bytes:
    """Return an AU file. Unlike WAV, that has no size limit and no timestamp, which would change the digest."""
    samples = _require_samples(audio, origin)
    if samples.ndim == 2 and 0 < samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.ndim == 2 and not 1 <= samples.shape[1] <= MAX_CHANNEL_COUNT:
        raise AudioError(f"{origin}: expected 1 to {MAX_CHANNEL_COUNT} channels, got shape {samples.shape}")
    if samples.dtype.kind == "f":
        if not (peak := np.abs(samples).max(initial=0)) <= MAX_FLOAT_PEAK:
            raise AudioError(f"{origin}: float samples must be finite and from -1 to 1, got a peak of {peak:g}")
        samples = samples.astype(np.float32, copy=False)
    elif samples.dtype != np.int16:
        samples = scale_samples(samples)
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, "PCM_16" if samples.dtype == np.int16 else "FLOAT", format="AU")
    return buffer.getvalue()


def _require_samples(audio: Any, origin: str) -> NDArray[Any]:
    samples = convert_to_array(audio)
    # The scale of 64-bit integers, such as a list of Python's, is unknown.
    if samples is None or samples.ndim > 2 or samples.dtype.kind not in "fi" or samples.dtype == np.int64:
        expected = "a 1-D or 2-D array of floats, int16 or int32, or an audio file's bytes or path"
        raise create_type_error(f"the audio of {origin}", expected, audio)
    return samples
