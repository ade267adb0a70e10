"""Segmentation at pauses without a model, for typing the first transcripts of a language."""

from collections.abc import Iterator

import numpy as np

from newtongue.audio import SAMPLE_RATE, Waveform
from newtongue.audio.vad import FRAME_SAMPLES, find_speech_regions, split_at_pauses

FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE
MIN_PAUSE_SECONDS = 0.45
MIN_SPEECH_SECONDS = 0.12
MAX_LINE_SECONDS = 12.0
# Less than half of the shortest pause, so that lines do not overlap.
MARGIN_SECONDS = 0.2
# The threshold's position between the noise floor and the level of speech, in decibels.
THRESHOLD_FRACTION = 0.35
MAX_DYNAMIC_RANGE_DB = 50.0


def find_utterances(waveform: Waveform) -> Iterator[tuple[float, float]]:
    """Yield the `(start, end)` in seconds of each interval of sound between pauses."""
    for offset, region in find_speech_regions(0, waveform):
        frames = region[: len(region) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
        levels = 10 * np.log10(frames.var(axis=1) + 1e-12)
        floor, speech = np.percentile(levels, [5, 95])
        floor = max(floor, speech - MAX_DYNAMIC_RANGE_DB)
        active_times = np.flatnonzero(levels > floor + THRESHOLD_FRACTION * (speech - floor)) * FRAME_SECONDS
        for times in np.split(active_times, np.flatnonzero(np.diff(active_times) > MIN_PAUSE_SECONDS) + 1):
            if len(times) * FRAME_SECONDS < MIN_SPEECH_SECONDS:
                continue
            first = max(0, round((times[0] - MARGIN_SECONDS) * SAMPLE_RATE))
            last = round((times[-1] + FRAME_SECONDS + MARGIN_SECONDS) * SAMPLE_RATE)
            for chunk_offset, chunk in split_at_pauses([region[first:last]], MAX_LINE_SECONDS):
                start = (offset + first + chunk_offset) / SAMPLE_RATE
                yield start, start + len(chunk) / SAMPLE_RATE
