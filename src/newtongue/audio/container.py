"""Decoding with PyAV, of the formats that libsndfile lacks and of files that are damaged or have a wrong header."""

import logging
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from newtongue.audio.headers import TAG_SIGNATURES
from newtongue.errors import AudioError

logger = logging.getLogger(__name__)

PLAYLIST_FORMATS = {"concat", "dash", "hls", "imf"}
# A playlist with an audio suffix must not make FFmpeg open URLs or other files.
OPEN_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": ",".join(av.formats_available - PLAYLIST_FORMATS)}
# By default, FFmpeg reads several seconds of a stream before it decodes any. A live WAV header has no true length.
PIPE_OPTIONS = {"analyzeduration": "100000", "max_probe_packets": "1", "ignore_length": "1"}
# Formats without timestamps. FFmpeg counts their frames, so it misses those that were overwritten.
UNTIMED_FORMATS = ("mp3", "aac")
# Lossy decoders need pre-roll. The longer ones are for containers whose seeks can land late.
PRE_ROLL_SECONDS = (1, 5, 30)
# A smaller difference between two timestamps, or between two durations, is rounding or encoder delay.
TIMESTAMP_TOLERANCE_SECONDS = 0.1
MIN_TRUNCATED_SECONDS = 1.0
# The first packets of a chained stream configure the decoder, so they are decoded even if they precede the interval.
HEADER_PACKET_COUNT = 4


class Frame(NamedTuple):
    """`samples` has shape (samples, channels). `follows_damage` means that the previous packet was undecodable."""

    samples: NDArray[np.float32]
    sample_rate: int
    seconds: float
    follows_damage: bool


class Timeline(NamedTuple):
    """A track's duration. `is_seekable` means that the container's timestamps are the times of the audio."""

    seconds: float
    is_truncated: bool = False
    is_seekable: bool = True


class TimedPacket(NamedTuple):
    """`correction` is the number of seconds that were added to the container's timestamp to give `start`."""

    packet: Any
    start: float
    end: float
    correction: float


@dataclass
class Container:
    """The default audio track of a file. `is_chained` means that its timestamps may restart."""

    name: str
    get_source: Callable[[], BinaryIO | str]
    is_chained: bool = False
    ignore_length: bool = False
    _reported_seconds: set[float] = field(default_factory=set)

    @cached_property
    def timeline(self) -> Timeline:
        """The header is checked against the last packets. Only if they disagree is every packet read."""
        with self._open_stream() as stream:
            container = stream.container
            # Without a Xing header, which also gives MP3 a start time, an untimed format's duration is an estimate.
            is_estimate = container.format.name in UNTIMED_FORMATS and not container.start_time
            if is_estimate or self.is_chained or not container.duration:
                return self._scan_timeline(stream, has_lost_frames=is_estimate)
            declared_seconds = container.duration / av.time_base
            last_packets = _seek_packets(stream, declared_seconds - PRE_ROLL_SECONDS[0])
            if seconds := max((packet.end for packet in last_packets), default=0.0):
                # The header of a video has the duration of its longest track.
                if any(
                    av.stream.Disposition.attached_pic not in video.disposition for video in container.streams.video
                ):
                    return Timeline(seconds)
                if abs(seconds - declared_seconds) <= TIMESTAMP_TOLERANCE_SECONDS:
                    return Timeline(declared_seconds)
        with self._open_stream() as stream:
            timeline = self._scan_timeline(stream, has_lost_frames=seconds < declared_seconds)
        return timeline._replace(is_truncated=timeline.seconds < declared_seconds - MIN_TRUNCATED_SECONDS)

    def iter_frames(self, start: float) -> Generator[Frame]:
        """Yield frames from before `start` seconds, all with the sample rate and channels of the first."""
        for pre_roll in PRE_ROLL_SECONDS:
            if start <= pre_roll or not self.timeline.is_seekable:
                break
            with self._open_stream() as stream:
                packets = _seek_packets(stream, start - pre_roll)
                if (first := next(packets, None)) and first.start <= start - PRE_ROLL_SECONDS[0] / 2:
                    yield from self._decode_packets(chain([first], packets), start)
                    return
        with self._open_stream() as stream:
            packets = _iter_packets(stream, lambda: not self.timeline.is_seekable)
            yield from self._decode_packets(packets, start)

    def _open_stream(self) -> AbstractContextManager[Any]:
        options = {"ignore_length": "1"} if self.ignore_length else {}
        return _open_audio_stream(self.get_source(), self.name, options)

    def _scan_timeline(self, stream: Any, has_lost_frames: bool) -> Timeline:
        seconds, is_seekable = 0.0, not self.is_chained
        for packet in _iter_packets(stream, lambda: has_lost_frames):
            seconds, is_seekable = packet.end, is_seekable and not packet.correction
        return Timeline(seconds, is_seekable=is_seekable)

    def _decode_packets(self, packets: Iterator[TimedPacket], start: float) -> Iterator[Frame]:
        """Yield the frames of `packets`, and log the undecodable ones at or after `start` seconds."""
        converter, damaged_times, has_frames, follows_damage = _FrameConverter(), [], False, False
        previous_end, previous_correction, header_count = math.inf, None, 0
        try:
            for packet, packet_start, packet_end, correction in packets:
                header_count = HEADER_PACKET_COUNT if correction != previous_correction else header_count - 1
                if not follows_damage and packet_start - max(previous_end, start) > TIMESTAMP_TOLERANCE_SECONDS:
                    damaged_times.append(previous_end)
                previous_end, previous_correction = packet_end, correction
                if header_count <= 0 and packet_end < start - PRE_ROLL_SECONDS[0]:
                    continue
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    follows_damage = True
                    if packet_end > start:
                        damaged_times.append(packet_start)
                    continue
                for frame in frames:
                    seconds = (
                        packet_start if frame.time is None else frame.time - _get_origin(packet.stream) + correction
                    )
                    for samples, sample_rate in converter.convert_frame(frame):
                        yield Frame(samples, sample_rate, seconds, follows_damage)
                        has_frames, follows_damage = True, False
        finally:
            # A caller closes the generator at the end of its interval. Training decodes a clip many times.
            if has_frames and not self._reported_seconds.issuperset(damaged_times):
                self._reported_seconds.update(damaged_times)
                message = "%s: damaged packets or gaps replaced with silence: %d, the first at %.1f s"
                logger.warning(message, self.name, len(damaged_times), damaged_times[0])
        if damaged_times and not has_frames:
            raise AudioError(f"{self.name}: cannot be decoded as audio (all {len(damaged_times)} packets are damaged)")


def iter_pipe_frames(pipe: Any, name: str, pcm_rate: int | None) -> Iterator[tuple[NDArray[np.float32], int]]:
    """Yield each (samples, channels) frame and its sample rate as soon as `pipe.read` has returned it.

    With `pcm_rate`, the input is headerless mono 16-bit little-endian samples. Undecodable packets are dropped.
    """
    options = PIPE_OPTIONS | ({} if pcm_rate is None else {"sample_rate": str(pcm_rate)})
    converter, has_frames, has_damage = _FrameConverter(), False, False
    with _open_audio_stream(pipe, name, options, None if pcm_rate is None else "s16le") as stream:
        for packet in stream.container.demux(stream):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                if not has_damage:
                    logger.warning("%s: dropping damaged packets, so later times may be early", name)
                frames, has_damage = [], True
            for frame in frames:
                has_frames = True
                yield from converter.convert_frame(frame)
    if not has_frames and pcm_rate is None:
        raise AudioError(f"{name}: the stream has no decodable audio; MP4 and M4A files usually cannot be streamed")


@contextmanager
def _open_audio_stream(source: Any, name: str, options: dict[str, str], format: str | None = None) -> Iterator[Any]:
    try:
        with av.open(source, "r", format=format, options=OPEN_OPTIONS | options) as container:
            if not (streams := container.streams.audio):
                raise AudioError(f"{name}: the file has no audio track")
            yield max(streams, key=lambda stream: av.stream.Disposition.default in stream.disposition)
    except (av.FFmpegError, ValueError) as error:
        raise AudioError(f"{name}: cannot be decoded as audio ({getattr(error, 'strerror', error)})") from error


class _FrameConverter:
    """Converts frames to float32, with the sample rate and channel layout of the first frame."""

    def __init__(self) -> None:
        self._input_format: tuple[str, str, int] | None = None
        self._output_format: tuple[Any, int] | None = None
        self._resampler: Any = None

    def convert_frame(self, frame: Any) -> Iterator[tuple[NDArray[np.float32], int]]:
        if (input_format := (frame.format.name, frame.layout.name, frame.rate)) != self._input_format:
            self._input_format, self._output_format = input_format, self._output_format or (frame.layout, frame.rate)
            self._resampler = av.AudioResampler("fltp", *self._output_format)
        for converted in self._resampler.resample(frame):
            yield np.asarray(converted.to_ndarray().T, np.float32), converted.rate


def _get_origin(stream: Any) -> float:
    """Return the timestamp, in seconds, at which the file's first stream begins."""
    return (stream.container.start_time or 0) / av.time_base


def _seek_packets(stream: Any, seconds: float) -> Iterator[TimedPacket]:
    """Yield the packets from about `seconds`, or none if the seek fails."""
    try:
        if seconds > 0:
            stream.container.seek(int((_get_origin(stream) + seconds) * av.time_base))
    except av.FFmpegError:
        return
    yield from _iter_packets(stream, lambda: False)


def _iter_packets(stream: Any, has_lost_frames: Callable[[], bool]) -> Iterator[TimedPacket]:
    """Yield the packets on a timeline that never restarts. The last one is empty, and flushes the decoder.

    Bytes between the frames of an MP3 file last as long as at the average bit rate, if they are not a tag
    and `has_lost_frames` confirms that they replaced audio.
    """
    origin, time_base = _get_origin(stream), float(stream.time_base)
    is_mp3 = stream.container.format.name == "mp3"
    end, correction, lost_seconds, byte_count, byte_seconds = None, 0.0, 0.0, 0, 0.0
    for packet in stream.container.demux(stream):
        size, timestamp, duration = packet.size, packet.pts, (packet.duration or 0) * time_base
        start = (end or 0.0) if timestamp is None else timestamp * time_base - origin + correction
        shift = lost_seconds if size else 0.0
        if end is not None and start < end - TIMESTAMP_TOLERANCE_SECONDS:
            shift += end - start
        start, correction, lost_seconds = start + shift, correction + shift, 0.0
        end = start + duration
        if is_mp3 and size:
            if not _is_junk(packet):
                byte_count, byte_seconds = byte_count + size, byte_seconds + duration
            elif byte_count and not any(map(bytes(packet).__contains__, TAG_SIGNATURES)) and has_lost_frames():
                lost_seconds = max(0.0, size * byte_seconds / byte_count - duration)
        yield TimedPacket(packet, start, end, correction)


def _is_junk(packet: Any) -> bool:
    """Return whether an MP3 packet begins with something other than a frame's sync word."""
    return int.from_bytes(memoryview(packet)[:2]) < 0xFFE0
