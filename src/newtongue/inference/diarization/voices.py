"""Clustering of words by voice, with Gaussian models that are estimated from the recording alone.

K-means over windows of about 1 s gives too many clusters. Then two steps alternate: Viterbi decoding reassigns the
words, and the two most similar clusters merge. Time and memory are linear in the duration.
"""

import numpy as np

from newtongue.audio import Waveform
from newtongue.inference.diarization.clustering import (
    Floats,
    Labels,
    average_by_label,
    cluster_kmeans,
    compact_labels,
    decode_speakers,
    sum_by_label,
)
from newtongue.inference.diarization.word_features import WordFeatures

MAX_SPEAKERS = 64
# A window ends after this many loud frames, or after half as many at a pause.
WINDOW_FRAMES, WINDOW_PAUSE_SECONDS = 50, 0.2
# The initial cluster count grows with the duration, as a long recording may have more speakers.
BASE_CLUSTER_COUNT, WINDOWS_PER_EXTRA_CLUSTER, MIN_WINDOWS_PER_CLUSTER = 12, 60, 3
# Frames within a syllable are correlated, so the variance of a mean is estimated from sums over this many frames.
SYLLABLE_FRAMES, FRAME_COVARIANCE_WEIGHT = 10, 0.2
RIDGE = 1e-3
# In the units of a log-likelihood.
TRANSITION_COST = 25.0
RESEGMENTATION_PASSES = 2
# A cluster's covariance is interpolated with the recording's, which counts as this many frames.
COVARIANCE_PRIOR_FRAMES = 200
# The mean also moves with the microphone's position and the noise, so its term saturates. The covariance does not.
MAX_MEAN_DISTANCE, COVARIANCE_WEIGHT = 3.0, 0.5
PITCH_WEIGHT_PER_SEMITONE, MAX_PITCH_SEMITONES = 0.3, 8.0
# Sampling error inflates a distance by `ERROR_FRAMES / (frames + ERROR_OFFSET_FRAMES)` of itself for each cluster.
# More than `MAX_EFFECTIVE_FRAMES` do not reduce the error, as a voice itself varies over a long recording.
ERROR_FRAMES, ERROR_OFFSET_FRAMES, MAX_EFFECTIVE_FRAMES = 250, 100, 2000
# Clusters that are closer are not different speakers, unless the speaker count is given.
MIN_SPEAKER_DISTANCE = 2.55
# Nor is a cluster of fewer frames, which is about 3 s of speech. It is usually a few words around a change of speaker.
MIN_SPEAKER_FRAMES = 75


def cluster_voices(features: WordFeatures, speaker_count: int | None) -> Labels:
    """Return a label for each word, of at most `speaker_count` speakers. With None, the count is estimated."""
    if speaker_count == 1 or len(features.cepstra) < 2 * WINDOW_FRAMES:
        return np.zeros(features.word_count, np.intp)
    model = _VoiceModel(features)
    labels = model.create_initial_labels(speaker_count or 1)
    while True:
        for _ in range(RESEGMENTATION_PASSES):
            labels = model.reassign_words(labels)
        if labels.max() < (speaker_count or 1):
            return labels
        distances = model.compute_distances(labels)
        first, second = np.unravel_index(distances.argmin(), distances.shape)
        if speaker_count is None and distances.min() > MIN_SPEAKER_DISTANCE:
            frame_counts = np.bincount(labels[features.word_indices], minlength=len(distances))
            if frame_counts.min() >= MIN_SPEAKER_FRAMES:
                return labels
            second = frame_counts.argmin()
            first = distances[second].argmin()
        labels = compact_labels(np.where(labels == second, first, labels))


class _VoiceModel:
    """The cepstra of a recording, whitened so that the variation within a speaker is equal in all directions."""

    def __init__(self, features: WordFeatures) -> None:
        self._features = features
        self._frame_counts = np.bincount(features.word_indices, minlength=features.word_count)
        self._word_windows = _group_into_windows(self._frame_counts, features.pause_seconds)
        frame_windows = self._word_windows[features.word_indices]
        # Nearly every window has one speaker, so the deviations from its mean are variation within a speaker.
        window_means = average_by_label(features.cepstra, frame_windows)
        residuals = features.cepstra - window_means.astype(np.float32)[frame_windows]
        transform = _compute_whitening_transform(residuals)
        self._frames = (features.cepstra - features.cepstra.mean(0)) @ transform.astype(np.float32)
        self._prior_covariance = transform.T @ _compute_scatter(residuals) @ transform
        self._word_sums = sum_by_label(self._frames, features.word_indices, features.word_count)

    def create_initial_labels(self, min_count: int) -> Labels:
        means = self._compute_means(self._word_windows)
        count = min(BASE_CLUSTER_COUNT + len(means) // WINDOWS_PER_EXTRA_CLUSTER, MAX_SPEAKERS)
        count = max(min(count, len(means) // MIN_WINDOWS_PER_CLUSTER), 2 * min_count)
        return cluster_kmeans(means, count)[self._word_windows]

    def reassign_words(self, labels: Labels) -> Labels:
        """Return the most probable labels under unit Gaussians at the means of the clusters in `labels`."""
        means = self._compute_means(labels)
        scores = self._word_sums @ means.T - np.outer(self._frame_counts, np.square(means).sum(1) / 2)
        return compact_labels(decode_speakers(scores, self._features.pause_seconds, TRANSITION_COST))

    def compute_distances(self, labels: Labels) -> Floats:
        """Return the `(clusters, clusters)` distances, reduced for small clusters. The diagonal is infinite."""
        means, counts = self._compute_means(labels), np.bincount(labels, self._frame_counts)
        frame_labels = labels[self._features.word_indices]
        groups = np.split(np.argsort(frame_labels, kind="stable"), np.cumsum(counts, dtype=np.intp)[:-1])

        mean_distances = np.square(means[:, None] - means).sum(2)
        distances = mean_distances / (1 + mean_distances / MAX_MEAN_DISTANCE)

        covariances = np.array([self._estimate_covariance(*pair) for pair in zip(groups, means, strict=True)])
        traces = np.einsum("aij,bij->ab", np.linalg.inv(covariances), covariances)
        # Twice the symmetric Kullback-Leibler divergence between the zero-mean Gaussians.
        distances += COVARIANCE_WEIGHT * (traces + traces.T - 2 * means.shape[1])

        pitches = np.array([_compute_median_pitch(self._features.pitches[group]) for group in groups])
        intervals = np.nan_to_num(np.abs(pitches[:, None] - pitches))
        distances += PITCH_WEIGHT_PER_SEMITONE * np.minimum(intervals, MAX_PITCH_SEMITONES)

        errors = ERROR_FRAMES / (np.minimum(counts, MAX_EFFECTIVE_FRAMES) + ERROR_OFFSET_FRAMES)
        distances /= 1 + errors[:, None] + errors
        np.fill_diagonal(distances, np.inf)
        return distances

    def _compute_means(self, labels: Labels) -> Floats:
        counts = np.bincount(labels, self._frame_counts)
        return sum_by_label(self._word_sums, labels, len(counts)) / np.maximum(counts, 1)[:, None]

    def _estimate_covariance(self, frame_indices: Labels, mean: Floats) -> Floats:
        deviations = self._frames[frame_indices] - mean.astype(np.float32)
        scatter = deviations.T @ deviations + COVARIANCE_PRIOR_FRAMES * self._prior_covariance
        return scatter / (len(deviations) + COVARIANCE_PRIOR_FRAMES)


def _group_into_windows(frame_counts: Labels, pause_seconds: Floats) -> Labels:
    """Return the index of each word's window."""
    indices, index, size = [], 0, 0
    for frame_count, pause in zip(frame_counts.tolist(), pause_seconds.tolist(), strict=True):
        if size >= (WINDOW_FRAMES / 2 if pause > WINDOW_PAUSE_SECONDS else WINDOW_FRAMES):
            index, size = index + 1, 0
        indices.append(index)
        size += frame_count
    return np.array(indices)


def _compute_whitening_transform(residuals: Waveform) -> Floats:
    """Return the `(size, size)` matrix that gives the mean of `n` consecutive residuals the covariance `I / n`."""
    totals = np.cumsum(residuals, 0)
    syllable_scatter = _compute_scatter(totals[SYLLABLE_FRAMES:] - totals[:-SYLLABLE_FRAMES]) / SYLLABLE_FRAMES
    frame_scatter = _compute_scatter(residuals)
    covariance = (1 - FRAME_COVARIANCE_WEIGHT) * syllable_scatter + FRAME_COVARIANCE_WEIGHT * frame_scatter
    return np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float64)


def _compute_scatter(vectors: Waveform) -> Floats:
    """Return the mean outer product of `vectors`, regularized to be positive definite."""
    scatter = (vectors.T @ vectors).astype(np.float64) / len(vectors)
    return scatter + RIDGE * (1 + scatter.diagonal().mean()) * np.eye(len(scatter))


def _compute_median_pitch(pitches: Waveform) -> float:
    voiced = pitches[~np.isnan(pitches)]
    return float(np.median(voiced)) if len(voiced) else np.nan
