"""Voice activity detection, and splitting of long audio at pauses. A frame is 20 ms."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from newtongue.audio.io import SAMPLE_RATE, Waveform
from newtongue.audio.silero import HOP_SAMPLES, compute_speech_probabilities

FRAME_SAMPLES = SAMPLE_RATE // 50
PAUSE_FRAMES = 15
SMOOTHING_FRAMES = 5
MIN_FRAMES = SMOOTHING_FRAMES + 2
# A 1.5 s window whose power stays within 4 dB is non-speech, except for a 0.5 s margin next to speech.
STATIONARY_FRAMES = 75
STATIONARY_POWER_RATIO = 2.5
MARGIN_FRAMES = 25
# Noise fluctuates more in a narrow band, so the limit there is 7 dB.
FORMANT_BAND_HZ, STATIONARY_BAND_POWER_RATIO = (250, 2000), 5.0
# A run of frames above the first probability is speech if `MIN_CONFIDENT_FRAMES` of them are above the second.
SPEECH_CONTINUATION_PROBABILITY, SPEECH_PROBABILITY, MIN_CONFIDENT_FRAMES = 0.15, 0.8, 3
# The detector depends on the level, so its input is scaled to this peak amplitude.
DETECTOR_PEAK = 0.5

FrameMask = NDArray[np.bool_]


def split_at_pauses(blocks: Iterable[Waveform], max_seconds: float) -> Iterator[tuple[int, Waveform]]:
    """Yield `(sample_offset, chunk)` pairs that partition the stream into chunks of at most `max_seconds`."""
    max_samples = int(max_seconds * SAMPLE_RATE)
    offset, buffer = 0, np.zeros(0, np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block])
        while len(buffer) > max_samples:
            split_index = _find_pause(buffer[:max_samples])
            yield offset, buffer[:split_index]
            offset, buffer = offset + split_index, buffer[split_index:]
    if len(buffer):
        yield offset, buffer


def find_speech_regions(offset: int, waveform: Waveform) -> Iterator[tuple[int, Waveform]]:
    """Yield `(sample_offset, region)` for each region that may contain speech. `waveform` starts at `offset`.

    A CTC model hallucinates tokens on long silence. The power of speech fluctuates at any level, whereas
    silence, hiss and hum are stationary, so the criterion is dynamic range instead of an absolute threshold.
    """
    # The first difference is a high-pass filter. It removes rumble, which is not stationary.
    frame_power = _compute_frame_power(np.diff(waveform))
    if len(frame_power) < MIN_FRAMES:
        return
    is_stationary = _find_stationary_windows(frame_power, STATIONARY_POWER_RATIO)
    # That filter also amplifies hiss, which can then mask speech that is plain in the band of its formants.
    band_power = _compute_band_power(waveform)[: len(frame_power)]
    is_stationary &= _find_stationary_windows(band_power, STATIONARY_BAND_POWER_RATIO)
    is_active = np.convolve(is_stationary, np.ones(min(STATIONARY_FRAMES, len(frame_power)))) == 0
    is_speech = dilate_mask(is_active, MARGIN_FRAMES)
    for start_frame, end_frame in find_runs(is_speech):
        start = start_frame * FRAME_SAMPLES
        end = end_frame * FRAME_SAMPLES if end_frame < len(is_speech) else None
        yield offset + start, waveform[start:end]


def find_audible_regions(offset: int, waveform: Waveform) -> Iterator[tuple[int, Waveform]]:
    """Yield all of `waveform`, unless it is digital silence or too short. Speech in loud, steady noise is kept."""
    if len(waveform) > MIN_FRAMES * FRAME_SAMPLES and np.ptp(waveform):
        yield offset, waveform


def detect_speech(waveform: Waveform) -> FrameMask:
    """Return whether each frame is speech, as opposed to music, noise or silence. The last frame may be incomplete."""
    if not waveform.any():
        return np.zeros(-(-len(waveform) // FRAME_SAMPLES), bool)
    probabilities = compute_speech_probabilities(waveform / np.abs(waveform).max() * DETECTOR_PEAK)
    centers = np.minimum(np.arange(0, len(waveform), FRAME_SAMPLES) + FRAME_SAMPLES // 2, len(waveform) - 1)
    probabilities = probabilities[centers // HOP_SAMPLES]
    is_speech = probabilities > SPEECH_CONTINUATION_PROBABILITY
    for start, end in find_runs(is_speech):
        is_speech[start:end] = (probabilities[start:end] > SPEECH_PROBABILITY).sum() >= MIN_CONFIDENT_FRAMES
    return is_speech


def measure_dynamic_range(waveform: Waveform) -> float:
    """Return the decibels between the 10th and 90th percentiles of the power in `FORMANT_BAND_HZ`.

    For speech, this estimates the signal-to-noise ratio. `waveform` must have at least one complete frame.
    """
    power = np.convolve(_compute_band_power(waveform), np.ones(3), "same")
    floor, peak = np.percentile(10 * np.log10(power + 1e-20), (10, 90))
    return float(peak - floor)


def find_runs(mask: FrameMask) -> list[tuple[int, int]]:
    """Return the `(start, end)` indices of each run of true values. `end` is exclusive."""
    boundaries = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(boundaries[::2], boundaries[1::2], strict=True))


def dilate_mask(mask: FrameMask, radius: int) -> FrameMask:
    """Return whether each element is within `radius` elements of a true one."""
    return np.convolve(mask, np.ones(2 * radius + 1))[radius : radius + len(mask)] > 0


def _find_pause(waveform: Waveform) -> int:
    """Return the sample index at the center of the 0.3 s window of minimum power, after the first quarter."""
    power = np.convolve(_compute_frame_power(waveform), np.ones(PAUSE_FRAMES), "valid")
    first_frame = len(power) // 4
    return (first_frame + int(power[first_frame:].argmin()) + PAUSE_FRAMES // 2) * FRAME_SAMPLES


def _compute_frame_power(waveform: Waveform) -> Waveform:
    """Return the variance of each complete frame, with shape (frames,)."""
    return waveform[: len(waveform) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES).var(axis=1)


def _compute_band_power(waveform: Waveform) -> Waveform:
    """Return the power of each complete frame within `FORMANT_BAND_HZ`, with shape (frames,)."""
    frames = waveform[: len(waveform) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    low, high = (frequency * FRAME_SAMPLES // SAMPLE_RATE for frequency in FORMANT_BAND_HZ)
    spectra = np.fft.rfft(frames * np.hanning(FRAME_SAMPLES), norm="forward")[:, low:high]
    return np.square(np.abs(spectra)).sum(1, dtype=np.float32)


def _find_stationary_windows(frame_power: Waveform, max_ratio: float) -> NDArray[np.bool_]:
    """Return, for each window of `STATIONARY_FRAMES`, whether its smoothed power stays within `max_ratio`."""
    power = np.convolve(np.pad(frame_power, SMOOTHING_FRAMES // 2, "reflect"), np.ones(SMOOTHING_FRAMES), "valid")
    windows = sliding_window_view(power, min(STATIONARY_FRAMES, len(power)))
    return windows.max(1) < max_ratio * windows.min(1) + 1e-10
