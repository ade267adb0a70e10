"""Features that distinguish voices: mel-frequency cepstral coefficients (MFCCs) and pitch. A frame is 20 ms."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from newtongue.audio.io import SAMPLE_RATE, Waveform

HOP_LENGTH = SAMPLE_RATE // 50
FRAME_SECONDS = HOP_LENGTH / SAMPLE_RATE
# The window holds two periods of the lowest pitch, and `N_FFT` leaves room for the autocorrelation's longest lag.
WINDOW_LENGTH, N_FFT = 2 * HOP_LENGTH, 1024
MEL_BIN_COUNT, CEPSTRUM_SIZE = 64, 28
MEL_RANGE_HZ = (60, 7600)
# The usual corner is at 700 Hz. A higher one keeps more of the upper formants, which vary more between speakers.
MEL_CORNER_HZ = 1500
PITCH_RANGE_HZ, PITCH_BAND_HZ = (62, 440), (62, 1560)
MIN_VOICED_CORRELATION = 0.7
# Multiples of the period correlate almost as well as the period itself.
LAG_PENALTY_PER_OCTAVE = 0.05
POWER_FLOOR = 1e-10


class VoiceFeatures(NamedTuple):
    """Frame `i` covers the time from `i * FRAME_SECONDS`.

    Attributes:
        cepstra: `(frames, CEPSTRUM_SIZE)`, without the zeroth coefficient, so that they do not depend on the gain.
        pitches: `(frames,)` in semitones above 1 Hz, and NaN for an unvoiced frame.
        levels: `(frames,)` in dB.
    """

    cepstra: Waveform
    pitches: Waveform
    levels: Waveform


def compute_voice_features(blocks: Iterable[Waveform]) -> VoiceFeatures:
    """Return the features of a mono 16 kHz stream. They take 22 MB per hour, and do not depend on the block sizes."""
    parts = [_analyze_windows(np.zeros((0, WINDOW_LENGTH), np.float32)), *map(_analyze_windows, _iter_windows(blocks))]
    return VoiceFeatures(*map(np.concatenate, zip(*parts, strict=True)))


def _iter_windows(blocks: Iterable[Waveform]) -> Iterator[Waveform]:
    """Yield `(frames, WINDOW_LENGTH)` arrays, with each window centered on its frame."""
    buffer = np.zeros((WINDOW_LENGTH - HOP_LENGTH) // 2, np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block])
        if len(buffer) >= WINDOW_LENGTH:
            windows = sliding_window_view(buffer, WINDOW_LENGTH)[::HOP_LENGTH]
            yield windows
            buffer = buffer[len(windows) * HOP_LENGTH :]


def _analyze_windows(windows: Waveform) -> VoiceFeatures:
    power = _compute_power_spectra(windows - windows.mean(1, keepdims=True))
    mel_power = power @ _create_mel_filters() + POWER_FLOOR
    angles = np.pi / MEL_BIN_COUNT * np.outer(np.arange(MEL_BIN_COUNT) + 0.5, np.arange(1, CEPSTRUM_SIZE + 1))
    cepstra = np.log(mel_power) @ np.cos(angles).astype(np.float32)
    # The two lowest bins hold mains hum and rumble.
    return VoiceFeatures(cepstra, _estimate_pitches(power), 10 * np.log10(mel_power[:, 2:].sum(1)))


def _compute_power_spectra(windows: Waveform) -> Waveform:
    spectra = np.fft.rfft(windows * np.hanning(WINDOW_LENGTH).astype(np.float32), N_FFT)
    return np.square(np.abs(spectra), dtype=np.float32)


def _estimate_pitches(power: Waveform) -> Waveform:
    """Return the pitch at the peak of each frame's autocorrelation, which is divided by that of the window."""
    low, high = (frequency * N_FFT // SAMPLE_RATE for frequency in PITCH_BAND_HZ)
    lags = np.arange(SAMPLE_RATE // PITCH_RANGE_HZ[1], SAMPLE_RATE // PITCH_RANGE_HZ[0])
    # The inverse DFT of a narrow band at few lags is cheaper as a matmul.
    cosines = np.cos(2 * np.pi / N_FFT * np.outer(np.arange(low, high), lags), dtype=np.float32)
    window_correlations = np.fft.irfft(_compute_power_spectra(np.ones(WINDOW_LENGTH, np.float32)))
    band = power[:, low:high]
    correlations = band @ cosines / (band.sum(1, keepdims=True) + POWER_FLOOR)
    correlations *= window_correlations[0] / window_correlations[lags]
    peak_lags = lags[(correlations - LAG_PENALTY_PER_OCTAVE * np.log2(lags, dtype=np.float32)).argmax(1)]
    is_voiced = correlations.max(1) > MIN_VOICED_CORRELATION
    return np.where(is_voiced, 12 * np.log2(SAMPLE_RATE / peak_lags), np.nan).astype(np.float32)


@cache
def _create_mel_filters() -> Waveform:
    """Return `(N_FFT // 2 + 1, MEL_BIN_COUNT)` triangular filters."""
    low, high = np.log1p(np.array(MEL_RANGE_HZ) / MEL_CORNER_HZ)
    mels = np.log1p(np.fft.rfftfreq(N_FFT, 1 / SAMPLE_RATE) / MEL_CORNER_HZ)
    positions = (mels - low) / (high - low) * (MEL_BIN_COUNT + 1)
    return np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(1, MEL_BIN_COUNT + 1))).astype(np.float32)
