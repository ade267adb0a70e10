"""The acoustic evidence for each word of a recording, read in one pass over its audio."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from newtongue.audio import AudioArray, Recording, Waveform
from newtongue.audio.microphones import ChannelMeter
from newtongue.audio.voice_features import FRAME_SECONDS, VoiceFeatures, compute_voice_features
from newtongue.data.intervals import Interval
from newtongue.inference.diarization.clustering import Floats, Labels, sum_by_label

# A word's times are those of its first and last letter, which are a little inside the spoken word.
WORD_MARGIN_SECONDS = 0.08
# Only frames near the peak level of the surrounding second are used. Quieter ones describe the background noise.
PEAK_RADIUS_FRAMES, MAX_DB_BELOW_PEAK = 25, 15.0


@dataclass(frozen=True)
class WordFeatures:
    """The loud frames of some words.

    Attributes:
        cepstra: `(frames, size)`.
        pitches: `(frames,)` in semitones, and NaN for an unvoiced frame.
        word_indices: `(frames,)`, the word of each frame in ascending order. A word may have no frames.
        pause_seconds: `(words,)`, the pause before each word.
        channel_powers: `(words, channels)`, the mean power during each word. Mono audio has no columns.
    """

    cepstra: Waveform
    pitches: Waveform
    word_indices: Labels
    pause_seconds: Floats
    channel_powers: Floats

    @property
    def word_count(self) -> int:
        return len(self.pause_seconds)


def read_word_features(source: Recording | AudioArray, words: Sequence[Interval]) -> WordFeatures:
    """Return the features of at least one word. `words` are in time order, with times from the start of the file."""
    meter = ChannelMeter()
    features = compute_voice_features(source.iter_blocks(meter.add_block if source.channel is None else None))
    starts, ends = (np.array([(word.start, word.end) for word in words]) - source.start).T
    return select_word_frames(features, meter, starts, ends)


def select_word_frames(features: VoiceFeatures, meter: ChannelMeter, starts: Floats, ends: Floats) -> WordFeatures:
    """Return the features of the words from `starts` to `ends`, in seconds from the first sample."""
    word_indices, is_used = _find_words((np.arange(len(features.levels)) + 0.5) * FRAME_SECONDS, starts, ends)
    if is_used.any():
        padded_levels = np.pad(features.levels, PEAK_RADIUS_FRAMES, "edge")
        peaks = sliding_window_view(padded_levels, 2 * PEAK_RADIUS_FRAMES + 1).max(1)
        is_used &= features.levels > peaks - MAX_DB_BELOW_PEAK
    return WordFeatures(
        features.cepstra[is_used],
        features.pitches[is_used],
        word_indices[is_used],
        starts - np.append(-np.inf, ends[:-1]),
        _average_channel_powers(meter, starts, ends),
    )


def concatenate_word_features(parts: Sequence[WordFeatures]) -> WordFeatures:
    """Join the features of several intervals of one recording."""
    offsets = np.cumsum([0, *(part.word_count for part in parts[:-1])])
    channel_count = min(part.channel_powers.shape[1] for part in parts)
    return WordFeatures(
        np.concatenate([part.cepstra for part in parts]),
        np.concatenate([part.pitches for part in parts]),
        np.concatenate([part.word_indices + offset for part, offset in zip(parts, offsets, strict=True)]),
        np.concatenate([part.pause_seconds for part in parts]),
        np.concatenate([part.channel_powers[:, :channel_count] for part in parts]),
    )


def _average_channel_powers(meter: ChannelMeter, starts: Floats, ends: Floats) -> Floats:
    if not meter.powers:
        return np.zeros((len(starts), 0))
    word_indices, is_in_word = _find_words(np.concatenate(meter.times), starts, ends)
    sums = sum_by_label(np.concatenate(meter.powers)[is_in_word], word_indices[is_in_word], len(starts))
    return sums / np.maximum(np.bincount(word_indices[is_in_word], minlength=len(starts)), 1)[:, None]


def _find_words(times: NDArray[np.floating], starts: Floats, ends: Floats) -> tuple[Labels, NDArray[np.bool_]]:
    """Return the index of the word nearest to each of `times`, and whether the time is within its margin."""
    indices = np.searchsorted(np.maximum.accumulate((starts[1:] + ends[:-1]) / 2), times)
    return indices, (times > starts[indices] - WORD_MARGIN_SECONDS) & (times < ends[indices] + WORD_MARGIN_SECONDS)
