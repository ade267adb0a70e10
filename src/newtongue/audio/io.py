"""Streaming decoding of audio of any format, sample rate and duration to mono 16 kHz float32 blocks."""

import io
import logging
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from newtongue.audio.file_objects import BinaryFile, SharedFile
from newtongue.audio.headers import HeaderInfo, inspect_header, is_truncated
from newtongue.errors import AudioError

if TYPE_CHECKING:
    from newtongue.audio.container import Container, Frame

logger = logging.getLogger(__name__)

SAMPLE_RATE = 16_000
BLOCK_SECONDS = 10
SUFFIXES = (
    *(".aac", ".aif", ".aifc", ".aiff", ".amr", ".au", ".caf", ".flac", ".m4a", ".m4b", ".mka", ".mp2", ".mp3"),
    *(".oga", ".ogg", ".opus", ".rf64", ".sph", ".w64", ".wav", ".wave", ".wma", ".wv"),
    *(".3gp", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".webm", ".wmv"),
)
CACHED_FILE_COUNT = 256
# A channel whose correlation with the first channel is below this value is inverted before downmixing.
ANTIPHASE_CORRELATION = -0.3
# The time constant of that correlation, which would flip at random if measured on a live stream's short blocks.
CORRELATION_SECONDS = 1.0

Waveform = NDArray[np.float32]
# Arrays of shape (samples, channels), each with its sample rate.
RawBlocks = Iterator[tuple[Waveform, int]]
# Receives each of the `RawBlocks`, before downmixing and resampling.
RawBlockHandler = Callable[[Waveform, int], object] | None


@dataclass(frozen=True)
class EmbeddedAudio:
    """An audio file stored inside another file, such as a Parquet table. `read` returns the encoded bytes."""

    name: str
    read: Callable[[], bytes] = field(compare=False, repr=False)


@dataclass(frozen=True)
class AudioInfo:
    """The duration of a file. `truncated` means that the header declares more audio than the file contains."""

    seconds: float
    truncated: bool = False


@dataclass(frozen=True)
class Recording:
    """An audio or video file, or its interval from `start` to `end` seconds. `channel` is 1-based.

    With `file`, the audio is read from there, and `path` is only its name.
    """

    path: Path
    start: float = 0.0
    end: float | None = None
    channel: int | None = None
    embedded: EmbeddedAudio | None = None
    # The speaker of the interval, if a table or an annotation file names one.
    speaker: str = field(default="", compare=False, repr=False)
    file: SharedFile | None = field(default=None, repr=False)

    @classmethod
    def from_file(cls, file: BinaryFile, name: str, channel: int | None = None) -> Recording:
        """Return the recording in a binary file object, which must stay open if it is seekable."""
        return cls(Path(name), channel=channel, file=SharedFile(file, name))

    def __str__(self) -> str:
        return str(self.path / self.embedded.name if self.embedded else self.path)

    def read_info(self) -> AudioInfo:
        """Return the metadata of the whole file. A header that disagrees with the file is not trusted."""
        if (audio_file := self._get_file()) is None:
            return AudioInfo(0.0)
        with self._defer_read_errors():
            return audio_file.read_info()

    def iter_blocks(self, on_raw_block: RawBlockHandler = None) -> Iterator[Waveform]:
        """Yield the interval as mono 16 kHz blocks of about `BLOCK_SECONDS`."""
        sample_count = 0
        with self._defer_read_errors():
            for block in convert_blocks(self._decode_blocks(), self.channel, str(self), on_raw_block):
                sample_count += len(block)
                yield block
        if self.start and self.end != self.start and not sample_count:
            raise AudioError(f"{self.path}: the audio ends before the start time of {self.start:g} seconds")

    def load(self, max_seconds: float = math.inf) -> Waveform:
        """Return the interval as one mono 16 kHz array.

        Decoding stops at the first block that exceeds `max_seconds`, so a caller can reject a long clip cheaply.
        """
        blocks = [np.zeros(0, np.float32)]
        sample_count = 0
        for block in self.iter_blocks():
            blocks.append(block)
            sample_count += len(block)
            if sample_count > max_seconds * SAMPLE_RATE:
                break
        return np.concatenate(blocks)

    def _get_sample_range(self, sample_rate: int) -> tuple[int, int]:
        return round(self.start * sample_rate), 2**62 if self.end is None else round(self.end * sample_rate)

    def _defer_read_errors(self) -> AbstractContextManager[None]:
        return self.file.defer_errors() if self.file else nullcontext()

    def _get_file(self) -> _AudioFile | None:
        """Return None for a zero-byte file, which a recorder writes if it is stopped immediately."""
        if self.file:
            return _AudioFile(str(self), self.file.open_reader) if self.file.size else None
        if embedded := self.embedded:
            return _AudioFile(str(self), lambda: io.BytesIO(embedded.read()))
        if not self.path.is_file():
            raise AudioError(f"{self.path}: no such file")
        status = self.path.stat()
        version = (status.st_ino, status.st_mtime_ns, status.st_size)
        return _get_cached_file(str(self), str(self.path.absolute()), version) if status.st_size else None

    def _decode_blocks(self) -> RawBlocks:
        audio_file, start = self._get_file(), self.start
        if audio_file is None:
            return
        if (file := audio_file.open_soundfile()) is not None:
            with file:
                damage_seconds = yield from self._decode_with_soundfile(file)
            if damage_seconds is None:
                return
            start = damage_seconds
        with closing(audio_file.container.iter_frames(start)) as frames:
            yield from replace(self, start=start)._join_frames(frames)

    def _decode_with_soundfile(self, file: soundfile.SoundFile) -> Generator[tuple[Waveform, int], None, float | None]:
        """Yield blocks. At a damaged block, return its time in seconds, from which PyAV is to continue."""
        position, end_sample = self._get_sample_range(file.samplerate)
        if end_sample > file.frames and is_truncated(file):
            logger.warning("%s: the file is truncated after %.1f s", self, file.frames / file.samplerate)
        if position >= file.frames:
            return None
        try:
            if position:
                file.seek(position)
            while position < end_sample:
                block_size = min(BLOCK_SECONDS * file.samplerate, end_sample - position)
                block = file.read(block_size, dtype="float32", always_2d=True)
                # libsndfile omits damaged Ogg pages, which would shift all later times.
                if file.format == "OGG" and "reports a hole" in file.extra_info:
                    return position / file.samplerate
                if not len(block):
                    break
                position += len(block)
                yield block, file.samplerate
        except soundfile.LibsndfileError:
            return position / file.samplerate
        return None

    def _join_frames(self, frames: Iterator[Frame]) -> RawBlocks:
        """Join frames into blocks, trimmed to the interval.

        A timestamp gap of over 0.1 s, or after a damaged packet, is filled with silence, so that later samples
        keep their times.
        """
        buffer: list[Waveform] = []
        position = block_start = -1
        for samples, sample_rate, timestamp, follows_damage in frames:
            start_sample, end_sample = self._get_sample_range(sample_rate)
            frame_start = round(timestamp * sample_rate)
            if position < 0:
                position = block_start = max(0, min(frame_start, start_sample))
            gap = frame_start - position if frame_start - position > (0 if follows_damage else sample_rate // 10) else 0
            silence = np.broadcast_to(np.float32(0), (gap, samples.shape[1]))
            for chunk in [*(silence[i : i + sample_rate] for i in range(0, gap, sample_rate)), samples]:
                buffer.append(chunk[max(start_sample - position, 0) : max(end_sample - position, 0)])
                position += len(chunk)
                if position - block_start >= BLOCK_SECONDS * sample_rate or position >= end_sample:
                    yield np.concatenate(buffer), sample_rate
                    buffer, block_start = [], position
                if position >= end_sample:
                    return
        if buffer:
            yield np.concatenate(buffer), sample_rate


@dataclass(frozen=True, eq=False)
class AudioArray:
    """In-memory audio at `rate` Hz: floats in [-1, 1] or signed integer PCM, with channels on the shorter axis.

    `start` is the time of the first sample.
    """

    array: NDArray[np.generic] = field(repr=False)
    rate: int = SAMPLE_RATE
    channel: int | None = None
    start: float = 0.0

    def __str__(self) -> str:
        return "<array>"

    def iter_blocks(self, on_raw_block: RawBlockHandler = None) -> Iterator[Waveform]:
        """Yield the array as mono 16 kHz blocks of about `BLOCK_SECONDS`."""
        array = self.array
        validate_samples(array, self.rate)
        if array.ndim == 1:
            array = array[:, None]
        elif array.shape[0] < array.shape[1]:
            array = array.T
        block_size = BLOCK_SECONDS * self.rate
        blocks = (scale_samples(array[i : i + block_size]) for i in range(0, len(array), block_size))
        return convert_blocks(((block, self.rate) for block in blocks), self.channel, str(self), on_raw_block)


@dataclass
class _AudioFile:
    """Selects the decoder of a file, and keeps what was learned by scanning it."""

    name: str
    get_source: Callable[[], BinaryIO | str]

    @cached_property
    def header(self) -> HeaderInfo:
        source = self.get_source()
        try:
            with Path(source).open("rb") if isinstance(source, str) else source as file:
                return inspect_header(file)
        except OSError as error:
            raise AudioError(f"{self.name}: cannot be read ({error.strerror})") from error

    def read_info(self) -> AudioInfo:
        if (file := self.open_soundfile()) is not None:
            with file:
                if _can_seek_to_end(file):
                    return AudioInfo(file.frames / file.samplerate, is_truncated(file))
        timeline = self.container.timeline
        return AudioInfo(timeline.seconds, timeline.is_truncated)

    def open_soundfile(self) -> soundfile.SoundFile | None:
        """Open the file with libsndfile, or return None if it needs PyAV."""
        if any(self.header):
            return None
        try:
            file = soundfile.SoundFile(self.get_source())
        except soundfile.LibsndfileError, TypeError:
            return None
        if file.format == "MP3":
            file.close()
            return None
        return file

    @cached_property
    def container(self) -> Container:
        # PyAV is slow to import, and most corpora do not need it.
        from newtongue.audio.container import Container

        return Container(self.name, self.get_source, self.header.is_chained, self.header.has_undeclared_samples)


@lru_cache(maxsize=CACHED_FILE_COUNT)
def _get_cached_file(name: str, path: str, _version: tuple[int, ...]) -> _AudioFile:
    """Return the same object for every interval of a file. `_version` only invalidates the cache."""
    return _AudioFile(name, lambda: path)


def _can_seek_to_end(file: soundfile.SoundFile) -> bool:
    """Return False for a FLAC file that is truncated or has no length. libsndfile itself checks other formats."""
    try:
        return file.format != "FLAC" or file.seek(file.frames - 1) > 0
    except soundfile.LibsndfileError:
        return False


def convert_to_array(audio: Any) -> NDArray[Any] | None:
    """Return None unless `audio` is an array, tensor or list of numbers."""
    # A tensor is recognized by its methods, so that reading data does not import torch. NumPy has no bfloat16.
    if hasattr(audio, "is_floating_point"):
        audio = (audio.float() if audio.is_floating_point() else audio).detach().cpu().numpy()
    try:
        array = np.asarray(audio)
    except ValueError:  # The list is ragged.
        return None
    return array if array.ndim and np.issubdtype(array.dtype, np.number) else None


def validate_samples(array: NDArray[Any], rate: int) -> None:
    if array.ndim not in (1, 2) or array.dtype.kind not in "fi" or rate <= 0:
        raise AudioError(
            "audio must be a 1-D or 2-D array of floats or signed integers with a positive rate, "
            f"got {array.dtype} of shape {array.shape} at {rate} Hz"
        )


def scale_samples(array: NDArray[Any]) -> Waveform:
    """Return a float32 copy of `array`, with integer PCM scaled to [-1, 1]."""
    return array.astype(np.float32) * np.float32(2.0 ** (1 - 8 * array.itemsize) if array.dtype.kind == "i" else 1)


def convert_blocks(
    blocks: RawBlocks, channel: int | None, source_name: str, on_raw_block: RawBlockHandler = None
) -> Iterator[Waveform]:
    """Select `channel`, or downmix if it is None, and resample to `SAMPLE_RATE`."""
    resampler, downmixer = None, _Downmixer()
    for block, sample_rate in blocks:
        if not np.isfinite(block).all():
            raise AudioError(f"{source_name}: the audio contains NaN or infinite samples")
        if channel is not None and not 1 <= channel <= block.shape[1]:
            raise AudioError(f"{source_name}: there is no channel {channel}; the channel count is {block.shape[1]}")
        if on_raw_block:
            on_raw_block(block, sample_rate)
        mono = np.ascontiguousarray(
            downmixer.mix_block(block, sample_rate) if channel is None else block[:, channel - 1]
        )
        if sample_rate != SAMPLE_RATE:
            resampler = resampler or soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1)
            mono = resampler.resample_chunk(mono)
        yield mono
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


class _Downmixer:
    """Averages over channels, inverting those that would cancel the first channel."""

    def __init__(self) -> None:
        self._gram = np.zeros((0, 0), np.float32)

    def mix_block(self, block: Waveform, sample_rate: int) -> Waveform:
        """Map the next (samples, channels) block to (samples,)."""
        if block.shape[1] == 1:
            return block[:, 0]
        gram = np.einsum("sc,sd->cd", block, block)
        if gram.shape == self._gram.shape:
            gram += self._gram * math.exp(-len(block) / sample_rate / CORRELATION_SECONDS)
        self._gram = gram
        is_antiphase = gram[0] < ANTIPHASE_CORRELATION * np.sqrt(gram[0, 0] * gram.diagonal())
        return np.einsum("sc,c->s", block, np.where(is_antiphase, -1, 1).astype(np.float32) / block.shape[1])
