"""Synthetic music, noise and clicks at 16 kHz. Each generator maps `(rng, sample_count)` to a waveform."""

import numpy as np

SAMPLE_RATE = 16_000
SCALES = ((0, 2, 4, 5, 7, 9, 11), (0, 2, 3, 5, 7, 8, 10), (0, 3, 5, 7, 10))


def set_level(waveform, decibels):
    """Return `waveform` with an RMS of `decibels` relative to full scale."""
    return (waveform * 10 ** (decibels / 20) / (waveform.std() + 1e-9)).astype(np.float32)


def synthesize_melody(rng, sample_count):
    """One instrument with a random spectrum, envelope and vibrato, in the pitch range of a voice."""
    waveform, scale = np.zeros(sample_count), SCALES[rng.integers(len(SCALES))]
    root, beat_seconds, decay = rng.uniform(90, 400), rng.uniform(0.12, 0.35), rng.choice([0.5, 3, 9])
    amplitudes = rng.uniform(0.1, 1, 10) * np.arange(1, 11) ** -rng.uniform(0.3, 2)
    vibrato_depth, start = rng.choice([0, 0.005, 0.015]), 0
    while start < sample_count:
        time = np.arange(min(sample_count - start, int(beat_seconds * rng.choice([1, 1, 2, 4]) * SAMPLE_RATE)))
        time, frequency = time / SAMPLE_RATE, root * 2 ** (rng.choice(scale) / 12)
        phase = 2 * np.pi * frequency * np.cumsum(1 + vibrato_depth * np.sin(2 * np.pi * 5.5 * time)) / SAMPLE_RATE
        envelope = np.exp(-decay * time) * np.minimum(1, 60 * np.minimum(time, time[::-1]))
        note = sum(amplitude * np.sin(harmonic * phase) for harmonic, amplitude in enumerate(amplitudes, 1))
        waveform[start : start + len(time)] = envelope * note * (rng.random() > 0.1)
        start += len(time)
    return waveform


def synthesize_drums(rng, sample_count):
    time = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    kick = np.sin(2 * np.pi * rng.uniform(3, 8) * (1 - np.exp(-25 * time))) * np.exp(-12 * time)
    snare, hat = (rng.standard_normal(len(time)) * np.exp(-decay * time) * 0.3 for decay in (25, 90))
    waveform, pattern = np.zeros(sample_count + len(time)), rng.integers(3, size=8)
    for index, start in enumerate(range(0, sample_count, int(rng.uniform(0.12, 0.3) * SAMPLE_RATE))):
        waveform[start : start + len(time)] += (kick, snare, hat)[pattern[index % len(pattern)]]
    return waveform[:sample_count]


def synthesize_band(rng, sample_count):
    parts = (synthesize_melody, synthesize_melody, synthesize_melody, synthesize_drums)
    return sum(set_level(synthesize(rng, sample_count), rng.uniform(-30, -20)) for synthesize in parts)


def synthesize_noise(rng, sample_count):
    """White to brown noise with one resonance, whose level varies by up to 30 dB at 0.5 to 6 Hz."""
    frequencies = np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE) + 20
    resonance = 1 + 5 * np.exp(-(((frequencies - rng.uniform(200, 3000)) / 200) ** 2))
    spectrum = np.fft.rfft(rng.standard_normal(sample_count)) * frequencies ** -rng.uniform(0, 1) * resonance
    knots = np.arange(0, sample_count + SAMPLE_RATE, SAMPLE_RATE / rng.uniform(0.5, 6))
    decibels = np.interp(np.arange(sample_count), knots, rng.uniform(-30, 0, len(knots)))
    return np.fft.irfft(spectrum, sample_count) * 10 ** (decibels / 20)


def synthesize_clicks(rng, sample_count):
    """Regular or random damped impulses over faint hiss."""
    waveform, time = 1e-3 * rng.standard_normal(sample_count + 800), np.arange(800) / SAMPLE_RATE
    interval, jitter, start = rng.uniform(0.08, 0.9), rng.choice([0, 0.9]), 0
    frequency, decay = rng.uniform(300, 4000), rng.uniform(80, 1500)
    while start < sample_count:
        click = (np.sin(2 * np.pi * frequency * time) + 0.5 * rng.standard_normal(800)) * np.exp(-decay * time)
        waveform[start : start + 800] += rng.uniform(0.3, 1) * click
        start += int(interval * (1 + jitter * rng.uniform(-1, 1)) * SAMPLE_RATE)
    return waveform[:sample_count]


GENERATORS = {
    "music": (synthesize_melody, synthesize_band, synthesize_drums, synthesize_band),
    "noise": (synthesize_noise,),
    "clicks": (synthesize_clicks,),
}


def synthesize_sounds(kind, clip_count, seconds, seed):
    """Return `clip_count` clips of one of `GENERATORS`, at levels from -40 to -20 dB."""
    rng, generators = np.random.default_rng([seed, *kind.encode()]), GENERATORS[kind]
    return [
        set_level(generators[index % len(generators)](rng, int(seconds * SAMPLE_RATE)), rng.uniform(-40, -20))
        for index in range(clip_count)
    ]
