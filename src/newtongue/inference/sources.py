"""Conversion of the `audio` argument of the Python API to audio sources."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from os import PathLike
from typing import Any, Protocol, TypeIs

import numpy as np
import torch
from numpy.typing import NDArray

from newtongue.arguments import create_type_error
from newtongue.audio import SAMPLE_RATE, AudioArray, Recording, Waveform
from newtongue.audio.file_objects import BinaryFile, get_file_name
from newtongue.audio.io import convert_to_array
from newtongue.audio.live import PipeReader, convert_sample_blocks
from newtongue.data import PathSource, ReadOptions, read_recordings
from newtongue.errors import DataError
from newtongue.filesystem import expand_path
from newtongue.inference.batching import AudioSource


class Array(Protocol):
    """A NumPy array, a tensor, or another object that NumPy converts."""

    def __array__(self) -> Any: ...


class BlockIterable(Protocol):
    """Arrays of samples. As an `Iterable`, an endless stream would be read to its end by argument validation."""

    def __iter__(self) -> Iterator[Any]: ...


Audio = PathSource | bytes | bytearray | memoryview | BinaryFile | Array | list[float] | AudioSource
LiveAudio = BinaryFile | BlockIterable


def create_source(audio: Audio, rate: int, channel: int | None) -> AudioSource:
    """Return the source for one path, for the bytes or file object of one file, or for samples at `rate`."""
    if isinstance(audio, str | PathLike):
        return Recording(expand_path(audio), channel=channel)
    if isinstance(audio, Recording | AudioArray):
        return audio if channel is None else replace(audio, channel=channel)
    if isinstance(audio, bytes | bytearray | memoryview):
        return Recording.from_file(io.BytesIO(audio), "<bytes>", channel)
    if _is_file(audio):
        return Recording.from_file(audio, get_file_name(audio), channel)
    if (array := convert_to_array(audio)) is None:
        expected = "the path of one recording, its bytes, a binary file object, or one array of samples"
        raise create_type_error("audio", expected, audio)
    return AudioArray(array, rate, channel)


def create_sources(audio: Audio | Iterable[Audio], rate: int, channel: int | None) -> list[AudioSource]:
    """Return the sources for one or several files, directories, tables or arrays."""
    single_types = (str, PathLike, bytes, bytearray, memoryview, Recording, AudioArray, np.ndarray, torch.Tensor)
    is_single = isinstance(audio, single_types) or _is_file(audio)
    items: Iterable[Any] = [audio] if is_single else audio  # type: ignore[assignment]
    sources: list[AudioSource] = []
    for item in items:
        if isinstance(item, str | PathLike):
            sources += read_recordings(item, ReadOptions(channel=channel, empty_segments=True))
        else:
            sources.append(create_source(item, rate, channel))
    return sources


def create_live_source(audio: LiveAudio, rate: int, channel: int | None) -> Iterable[Waveform]:
    """Return mono 16 kHz blocks for blocks of samples at `rate`, or for a file object with an encoded stream."""
    if _is_file(audio):
        if rate != SAMPLE_RATE:
            raise DataError(f"rate={rate} does not apply to a file object, whose header has the rate; pass arrays")
        return PipeReader(audio, get_file_name(audio), channel)

    def convert_block(block: object) -> NDArray[Any]:
        if isinstance(block, bytes | bytearray | memoryview):
            raise create_type_error("each block", "an array, such as np.frombuffer(block, np.int16) for PCM", block)
        if (array := convert_to_array(block)) is None:
            raise create_type_error("audio", "an iterable of arrays of samples, or a binary file object", audio, block)
        return array

    return convert_sample_blocks(map(convert_block, audio), rate, channel)


def _is_file(audio: object) -> TypeIs[BinaryFile]:
    return hasattr(audio, "read")
