"""Waveform peaks, and audio by byte ranges in a format that every browser plays."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from fastapi import HTTPException, Response
from fastapi.responses import FileResponse

from newtongue.audio import SAMPLE_RATE, Recording

SAMPLES_PER_PEAK = SAMPLE_RATE // 50
WAV_HEADER_BYTES = 44
# About 30 s. A browser requests the remainder of a range as it plays.
MAX_RANGE_BYTES = 10**6
NATIVE_MEDIA_TYPES = {"WAV": "audio/wav", "FLAC": "audio/flac"}


def iter_peak_blocks(recording: Recording) -> Iterator[np.ndarray]:
    """Yield arrays with the peak amplitude of each 20 ms."""
    remainder = np.zeros(0, np.float32)
    for block in recording.iter_blocks():
        samples = np.concatenate([remainder, block])
        samples, remainder = np.split(samples, [len(samples) - len(samples) % SAMPLES_PER_PEAK])
        yield np.abs(samples).reshape(-1, SAMPLES_PER_PEAK).max(1)


def encode_peaks(blocks: list[np.ndarray]) -> bytes:
    """Return one byte per peak, scaled so that the maximum is 255."""
    peaks = np.concatenate([np.zeros(0), *blocks])
    return (255 * peaks / peaks.max(initial=1e-6)).astype(np.uint8).tobytes()


def create_audio_response(path: Path, duration: float, range_header: str) -> Response:
    """Serve PCM WAV and FLAC as they are. Present any other file as a 16 kHz WAV, of which one range is decoded."""
    if media_type := _get_native_media_type(path):
        return FileResponse(path, media_type=media_type)
    data_bytes = 2 * round(duration * SAMPLE_RATE)
    total_bytes = WAV_HEADER_BYTES + data_bytes
    match = re.fullmatch(r"bytes=(\d{1,18})-(\d{0,18})", range_header or "bytes=0-")
    if not match or (start := int(match[1])) > (last := min(int(match[2] or total_bytes), total_bytes - 1)):
        raise HTTPException(416, f"the range must be one interval within {total_bytes} bytes")
    stop = min(last + 1, start + MAX_RANGE_BYTES)
    header = struct.pack(
        "<4sI8sIHHIIHH4sI",
        *(b"RIFF", total_bytes - 8, b"WAVEfmt ", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16, b"data", data_bytes),
    )
    data_start, data_stop = (max(0, offset - WAV_HEADER_BYTES) for offset in (start, stop))
    waveform = Recording(path, data_start // 2 / SAMPLE_RATE, (data_stop + 1) // 2 / SAMPLE_RATE).load()
    data = (waveform.clip(-1, 1) * 32767).astype("<i2").tobytes()[data_start % 2 :]
    content = (header[start:stop] + data).ljust(stop - start, b"\0")[: stop - start]
    headers = {"accept-ranges": "bytes", "content-range": f"bytes {start}-{stop - 1}/{total_bytes}"}
    return Response(content, 206, headers, "audio/wav")


def _get_native_media_type(path: Path) -> str | None:
    try:
        info = soundfile.info(path)
    except soundfile.LibsndfileError, TypeError:
        return None
    is_playable = (
        info.subtype in ("PCM_16", "PCM_24") and info.channels <= 2 and info.frames and info.samplerate >= 8000
    )
    return NATIVE_MEDIA_TYPES.get(info.format) if is_playable else None
