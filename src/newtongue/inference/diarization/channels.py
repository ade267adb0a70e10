"""Clustering of words by channel, for a recording with a microphone for each speaker."""

from typing import NamedTuple

import numpy as np

from newtongue.audio.microphones import MIN_LEAD_DB, NOISE_FLOOR_POWER, find_own_microphones
from newtongue.inference.diarization.clustering import (
    Floats,
    Labels,
    average_by_label,
    cluster_kmeans,
    compact_labels,
    decode_speakers,
)
from newtongue.inference.diarization.word_features import WordFeatures

# A channel that is further below the loudest has no crosstalk, and the difference only follows the speech level.
MAX_ATTENUATION_DB = 30.0
# With a microphone each, words lie near their speaker's levels. Splitting one broad cluster leaves under half there.
MAX_RELATIVE_RESIDUAL, MIN_INLIER_FRACTION = 0.25, 0.7
# Directional stereo microphones can give a lead above `MIN_LEAD_DB`, but not this much.
MIN_CERTAIN_LEAD_DB = 2 * MIN_LEAD_DB
# Relative to the score of one word that is clearly on one channel, so that a turn can be a single word.
TRANSITION_COST = 0.4


class ChannelClusters(NamedTuple):
    """`is_certain` is False if the levels could also be those of a stereo recording."""

    labels: Labels
    is_certain: bool


def cluster_channels(features: WordFeatures) -> ChannelClusters | None:
    """Return a label for each word, or None unless two or more speakers each lead in a channel of their own."""
    if (channel_count := features.channel_powers.shape[1]) < 2:
        return None
    levels = 10 * np.log10(features.channel_powers + NOISE_FLOOR_POWER)
    levels = np.maximum(levels - levels.max(1, keepdims=True), -MAX_ATTENUATION_DB)
    levels -= levels.mean(1, keepdims=True)
    # Some channels may be unused, or have the room's microphone.
    for speaker_count in range(channel_count, 1, -1):
        centroids = average_by_label(levels, cluster_kmeans(levels, speaker_count))
        if len(centroids) < 2 or not _has_own_microphones(centroids, MIN_LEAD_DB):
            continue
        separations = np.linalg.norm(centroids[:, None] - centroids, axis=2)
        np.fill_diagonal(separations, np.inf)
        distances = np.stack([np.linalg.norm(levels - centroid, axis=1) for centroid in centroids], 1)
        is_inlier = (distances < MAX_RELATIVE_RESIDUAL * separations.min(1)).any(1)
        if is_inlier.mean() >= MIN_INLIER_FRACTION:
            labels = decode_speakers(-distances / separations.min(), features.pause_seconds, TRANSITION_COST)
            return ChannelClusters(compact_labels(labels), _has_own_microphones(centroids, MIN_CERTAIN_LEAD_DB))
    return None


def _has_own_microphones(levels: Floats, min_lead_db: float) -> bool:
    return len(set(find_own_microphones(levels, min_lead_db)) - {None}) == len(levels)
