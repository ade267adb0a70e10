"""K-means and Viterbi decoding, which clustering by voice and by channel share."""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Labels = NDArray[np.intp]

KMEANS_RESTARTS, KMEANS_ITERATIONS = 3, 10
# The cost of a change of speaker decays with the pause before it, from 1 without a pause to this fraction.
MIN_TRANSITION_FRACTION = 0.35
WORD_GAP_SECONDS, PAUSE_DECAY_SECONDS = 0.06, 0.15


def cluster_kmeans(points: Floats, cluster_count: int) -> Labels:
    """Return consecutive labels of at most `cluster_count` clusters of `(count, size)` points, deterministically."""
    rng = np.random.default_rng(0)
    return min((_run_kmeans(points, cluster_count, rng) for _ in range(KMEANS_RESTARTS)), key=lambda run: run[0])[1]


def decode_speakers(scores: Floats, pause_seconds: Floats, transition_cost: float) -> Labels:
    """Return the best speaker sequence for `(words, speakers)` scores, given the pause before each word."""
    decays = np.exp(-np.maximum(pause_seconds - WORD_GAP_SECONDS, 0) / PAUSE_DECAY_SECONDS)
    costs = (transition_cost * (MIN_TRANSITION_FRACTION + (1 - MIN_TRANSITION_FRACTION) * decays)).tolist()
    totals = scores.copy()
    for previous, current, cost in zip(totals, totals[1:], costs[1:], strict=False):
        current += np.maximum(previous, previous.max() - cost)
    labels, maxima = totals.argmax(1), totals.max(1)
    for index in range(len(labels) - 1, 0, -1):
        if totals[index - 1, labels[index]] >= maxima[index - 1] - costs[index]:
            labels[index - 1] = labels[index]
    return labels


def sum_by_label(values: NDArray[np.floating], labels: Labels, label_count: int) -> Floats:
    """Return the `(label_count, size)` sums of `(count, size)` values."""
    return np.stack([np.bincount(labels, column, label_count) for column in values.T], 1, dtype=np.float64)


def average_by_label(values: NDArray[np.floating], labels: Labels) -> Floats:
    """Return the `(labels.max() + 1, size)` means of `(count, size)` values. An unused label has zeros."""
    counts = np.bincount(labels)
    return sum_by_label(values, labels, len(counts)) / np.maximum(counts, 1)[:, None]


def compact_labels(labels: Labels) -> Labels:
    """Return `labels` renumbered from 0 without gaps."""
    return np.unique(labels, return_inverse=True)[1]


def _run_kmeans(points: Floats, cluster_count: int, rng: np.random.Generator) -> tuple[float, Labels]:
    """Return the sum of squared distances and the labels, from a k-means++ initialization."""
    seeds = [points[rng.integers(len(points))]]
    distances = np.square(points - seeds[0]).sum(1)
    while len(seeds) < cluster_count and distances.any():
        seeds.append(points[rng.choice(len(points), p=distances / distances.sum())])
        distances = np.minimum(distances, np.square(points - seeds[-1]).sum(1))
    centroids = np.array(seeds)
    for _ in range(KMEANS_ITERATIONS):
        labels = compact_labels((points @ centroids.T - np.square(centroids).sum(1) / 2).argmax(1))
        centroids = average_by_label(points, labels)
    return float(np.square(points - centroids[labels]).sum()), labels
