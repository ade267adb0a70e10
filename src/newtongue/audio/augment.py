"""Waveform augmentation: speed perturbation, equalization, reverberation, noise and gain.

The output is a pure function of the waveform and the seed, so an augmented copy is recomputed instead of stored.
"""

import math
import random
from typing import Any

import numpy as np
import soxr
from numpy.fft import irfft, rfft

from newtongue.audio.io import SAMPLE_RATE, Waveform

# Resampling scales pitch and formants as well as duration, which simulates another vocal tract length.
MAX_SPEED_FACTOR = 1.185
ACOUSTICS_PROBABILITY = 0.6
REVERB_PROBABILITY = 0.5
# Uniform ranges. RT60 is the time in which reverberation decays by 60 dB; DRR is the direct-to-reverberant ratio.
RT60_SECONDS = (0.15, 0.6)
DRR_DB = (3, 15)
SNR_DB = (8, 35)
GAIN_DB = (-10, 6)
# A random equalizer simulates a microphone's frequency response.
EQ_BAND_COUNT = 8
EQ_STD_DB = 5


def get_speed_factor(seed: str) -> float:
    """Return the factor by which `augment_waveform` divides the duration for `seed`."""
    return MAX_SPEED_FACTOR ** random.Random(seed).uniform(-1, 1)


def augment_waveform(waveform: Waveform, seed: str) -> Waveform:
    """Return an augmented copy of a mono 16 kHz `waveform`. `seed` is a hexadecimal string."""
    rng = np.random.default_rng(int(seed, 16))
    waveform = soxr.resample(waveform, SAMPLE_RATE * get_speed_factor(seed), SAMPLE_RATE)
    return _simulate_acoustics(waveform, rng) if rng.random() < ACOUSTICS_PROBABILITY else waveform


def _simulate_acoustics(waveform: Waveform, rng: np.random.Generator) -> Waveform:
    """Return `waveform` with random equalization, optional reverberation, noise and gain, at the same length."""
    impulse_times = np.arange(SAMPLE_RATE // 2, dtype=np.float32) / SAMPLE_RATE
    fft_size = 2 ** math.ceil(math.log2(len(waveform) + len(impulse_times)))
    frequencies = np.linspace(0, 1, fft_size // 2 + 1, dtype=np.float32)
    band_gains = _db_to_amplitude(rng.normal(0, EQ_STD_DB, EQ_BAND_COUNT))
    response = np.interp(frequencies**0.5, np.linspace(0, 1, EQ_BAND_COUNT), band_gains)
    spectrum = rfft(waveform, fft_size) * response.astype(np.float32)
    if rng.random() < REVERB_PROBABILITY:
        impulse = rng.standard_normal(len(impulse_times), np.float32)
        impulse = impulse * _db_to_amplitude(-60 * impulse_times / rng.uniform(*RT60_SECONDS))
        spectrum *= 1 + rfft(impulse / np.linalg.norm(impulse) * _db_to_amplitude(-rng.uniform(*DRR_DB)), fft_size)
    # The exponent ranges from white noise (0) to brown noise (-1).
    noise_spectrum = rfft(rng.standard_normal(fft_size, np.float32)) * (frequencies + 0.01) ** -rng.random()
    signals = irfft(spectrum)[: len(waveform)], irfft(noise_spectrum)[: len(waveform)]
    speech, noise = (signal / (signal.std() + 1e-12) for signal in signals)
    mixture = speech + noise * _db_to_amplitude(-rng.uniform(*SNR_DB))
    return (mixture * waveform.std() * _db_to_amplitude(rng.uniform(*GAIN_DB))).astype(np.float32)


def _db_to_amplitude(decibels: Any) -> Any:
    return 10 ** (decibels / 20)
