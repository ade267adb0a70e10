"""The levels of a recording's channels, and the test for whether each speaker has a microphone."""

import numpy as np
from numpy.typing import NDArray

from newtongue.audio.io import Waveform
from newtongue.audio.voice_features import FRAME_SECONDS

# A speaker's own microphone leads the next by this much, after equalizing gains. A stereo pair differs by less.
MIN_LEAD_DB = 5.0
# A source that is this far below a speaker's loudest has no microphone connected.
MAX_DEFICIT_DB = 15.0
NOISE_FLOOR_POWER = 1e-9


class ChannelMeter:
    """Collects the power of each channel in short frames, at the recording's own sample rate.

    Attributes:
        times: For each block, the `(frames,)` centers in seconds from the first sample.
        powers: For each block, the `(frames, channels)` variances. A mono block has no entry.
    """

    def __init__(self) -> None:
        self.times: list[NDArray[np.float64]] = []
        self.powers: list[Waveform] = []
        self._elapsed_seconds = 0.0

    def add_block(self, block: Waveform, sample_rate: int) -> None:
        """Measure the next `(samples, channels)` block."""
        frame_length, channel_count = max(1, round(FRAME_SECONDS * sample_rate)), block.shape[1]
        frame_count = len(block) // frame_length
        if channel_count > 1 and frame_count and (not self.powers or self.powers[0].shape[1] == channel_count):
            channels = np.ascontiguousarray(block[: frame_count * frame_length].T)
            self.powers.append(channels.reshape(channel_count, frame_count, frame_length).var(2).T)
            self.times.append(self._elapsed_seconds + (np.arange(frame_count) + 0.5) * frame_length / sample_rate)
        self._elapsed_seconds += len(block) / sample_rate


def find_own_microphones(levels: NDArray[np.float64], min_lead_db: float = MIN_LEAD_DB) -> list[int | None]:
    """Return the index of each speaker's own microphone, or None, for `(speakers, microphones)` levels in dB."""
    # Centering each microphone removes the differences in gain.
    relative_levels = levels - levels.max(axis=1, keepdims=True)
    contrasts = relative_levels - (relative_levels.max(axis=0) + relative_levels.min(axis=0)) / 2
    indices: list[int | None] = []
    for contrast, relative_level in zip(contrasts, relative_levels, strict=True):
        second, best = np.argsort(contrast)[-2:].tolist()
        is_own = contrast[best] - contrast[second] >= min_lead_db and relative_level[best] > -MAX_DEFICIT_DB
        indices.append(best if is_own else None)
    return indices
