"""Acoustic fingerprints, which identify audio by its content.

A fingerprint is the level of four frequency bands over time. Unlike a checksum of the samples, it tolerates
requantization, gain and resampling, and it shows where two clips of one recording overlap. Candidates are retrieved
by the sign bits of Haitsma and Kalker, "A Highly Robust Audio Fingerprinting System" (2002), and are then verified on
the levels themselves.

Fingerprints are stored in model directories, so `compute_fingerprint` must not change without a migration.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from newtongue.audio.io import SAMPLE_RATE, Waveform

WINDOW_LENGTH, HOP_LENGTH = 1024, 256
# Each band is a triangle between its neighbors' centers. Resamplers agree below 3.6 kHz, even at a rate of 8 kHz.
BAND_EDGES_HZ = (50, 300, 750, 1400, 2400, 3600)
BAND_COUNT = len(BAND_EDGES_HZ) - 2
# The floor is above the quantization noise of 16-bit audio.
FLOOR_DB, STEP_DB = -96.0, 0.4

# A key has one bit per band for each of `KEY_STEPS` changes over `KEY_LAG` frames.
KEY_STEPS, KEY_LAG = 8, 2
# A smaller rise may be noise, and would make the key unstable.
MIN_RISE_DB = 2.1
INDEX_STRIDE = 2
# A more frequent key, such as that of digital silence, identifies nothing.
MAX_KEY_COUNT = 200
# Candidates per query, besides one for every `MIN_OVERLAP_FRAMES` of it.
MAX_CANDIDATES = 24
MIN_OVERLAP_FRAMES = 16
DYNAMIC_RANGE_DB, GAIN_RANGE_DB = 65.0, 30.0
# Two segments of one stationary noise exceed the tolerance in more than half of their levels.
TOLERANCE_DB, MAX_OUTLIER_FRACTION = 0.5, 0.15
MAX_UNALIGNED_ERROR_DB = 4.0
# Bounds the mean error of any `LOCAL_FRAMES` consecutive frames, so that one different sound is a mismatch.
MAX_LOCAL_ERROR_DB, LOCAL_FRAMES = 2.0, 6

_WINDOW = np.hanning(WINDOW_LENGTH).astype(np.float32)
_FREQUENCIES = np.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE)[: BAND_EDGES_HZ[-1] * WINDOW_LENGTH // SAMPLE_RATE]
# Shape (frequencies, bands), scaled to give the mean square of the samples.
_FILTERBANK = np.stack(
    [np.interp(_FREQUENCIES, BAND_EDGES_HZ[band : band + 3], (0, 1, 0)) for band in range(BAND_COUNT)], axis=1
).astype(np.float32) * np.float32(2 / (WINDOW_LENGTH * (_WINDOW**2).sum()))

# Decibels above `FLOOR_DB`, of shape (frames, bands).
type Levels = NDArray[np.float32]


@dataclass(frozen=True)
class Overlap:
    """Audio that a query shares with the clip at `index`, as fractions of the shorter and the longer of the two."""

    index: int
    shorter_fraction: float
    longer_fraction: float


def compute_fingerprint(blocks: Iterable[Waveform]) -> bytes:
    """Return 250 bytes per second of the concatenated `blocks`. Audio shorter than a window gives none."""
    parts, samples = [], np.zeros(0, np.float32)
    for block in blocks:
        samples = np.concatenate([samples, block])
        if len(samples) >= WINDOW_LENGTH:
            frames = torch.from_numpy(samples).unfold(0, WINDOW_LENGTH, HOP_LENGTH)
            # PyTorch's FFT is several times faster than NumPy's.
            spectrum = torch.fft.rfft(frames * torch.from_numpy(_WINDOW)).numpy()[:, : len(_FREQUENCIES)]
            power = (spectrum.real**2 + spectrum.imag**2) @ _FILTERBANK
            steps = (10 * np.log10(power + 1e-20) - FLOOR_DB) / STEP_DB
            parts.append(steps.round().clip(0, 255).astype(np.uint8).tobytes())
            samples = samples[len(frames) * HOP_LENGTH :]
    return b"".join(parts)


class FingerprintIndex:
    """Finds the indexed clips that share audio with a query. An empty fingerprint matches nothing."""

    def __init__(self, fingerprints: Sequence[bytes]) -> None:
        self._fingerprints = fingerprints
        keys = [_compute_keys(_decode_levels(fingerprint))[::INDEX_STRIDE] for fingerprint in fingerprints]
        self._clip_starts = np.cumsum([0, *map(len, keys)])
        all_keys = np.concatenate([np.zeros(0, np.uint32), *keys])
        self._positions = all_keys.argsort()
        self._sorted_keys = all_keys[self._positions]

    def find_overlaps(self, fingerprint: bytes) -> list[Overlap]:
        """Return the clips that, at some time offset, equal the query throughout their intersection with it."""
        query, overlaps = _decode_levels(fingerprint), {}
        for index, offset in self._iter_candidates(query):
            if index not in overlaps:
                clip = _decode_levels(self._fingerprints[index])
                if frame_count := _count_shared_frames(query, clip, offset):
                    shorter_count, longer_count = sorted((len(query), len(clip)))
                    overlaps[index] = Overlap(index, frame_count / shorter_count, frame_count / longer_count)
        return list(overlaps.values())

    def _iter_candidates(self, query: Levels) -> Iterator[tuple[int, int]]:
        """Return `(clip index, the query's frame at which the clip starts)`, those with the most equal keys first."""
        # Two clips of one recording are rarely a whole number of frames apart.
        key_groups = [_compute_keys(levels) for levels in (query, (query[:-1] + query[1:]) / 2)]
        keys, frames = np.concatenate(key_groups), np.concatenate([np.arange(len(group)) for group in key_groups])
        starts = self._sorted_keys.searchsorted(keys)
        counts = self._sorted_keys.searchsorted(keys, "right") - starts
        counts[(counts > MAX_KEY_COUNT) | (keys == 0)] = 0
        positions = self._positions[np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())]
        indices = self._clip_starts.searchsorted(positions, "right") - 1
        offsets = np.repeat(frames, counts) - INDEX_STRIDE * (positions - self._clip_starts[indices])
        _, first_hits, votes = np.unique(
            offsets * len(self._fingerprints) + indices, return_index=True, return_counts=True
        )
        max_count = MAX_CANDIDATES + len(query) // MIN_OVERLAP_FRAMES
        hits = first_hits[np.argsort(-votes, kind="stable")[:max_count]]
        return zip(indices[hits].tolist(), offsets[hits].tolist(), strict=True)


def _decode_levels(fingerprint: bytes) -> Levels:
    return np.frombuffer(fingerprint, np.uint8).reshape(-1, BAND_COUNT) * np.float32(STEP_DB)


def _compute_keys(levels: Levels) -> NDArray[np.uint32]:
    """Return a 32-bit key for each frame that has enough frames after it, and at least one for non-empty `levels`."""
    span = KEY_STEPS * KEY_LAG
    if not len(levels):
        return np.zeros(0, np.uint32)
    if len(levels) <= span:
        levels = np.pad(levels, ((0, span + 1 - len(levels)), (0, 0)), "edge")
    # The bands' levels are correlated, and their differences much less so.
    channels = np.diff(levels, axis=1, prepend=0)
    is_rising = channels[KEY_LAG:] - channels[:-KEY_LAG] > MIN_RISE_DB
    bits = is_rising @ (1 << np.arange(BAND_COUNT, dtype=np.uint32))
    keys = np.zeros(len(levels) - span, np.uint32)
    for step in range(KEY_STEPS):
        keys = keys << BAND_COUNT | bits[step * KEY_LAG :][: len(keys)]
    return keys


def _count_shared_frames(query: Levels, clip: Levels, offset: int) -> int:
    """Return the length of the intersection if `clip` matches from within a frame of `query[offset]`, or else 0."""
    frames = np.arange(max(offset, 0), min(offset + len(clip), len(query)))
    if len(frames) < min(MIN_OVERLAP_FRAMES, len(query), len(clip)):
        return 0
    expected = clip[frames - offset]
    is_loud = expected > max(float(expected.max()) - GAIN_RANGE_DB, 0)
    if (expected > 0).any(1).sum() < min(MIN_OVERLAP_FRAMES, len(frames) / 2):
        return 0
    residuals = (expected - query[frames])[is_loud]
    residuals -= residuals.mean()
    if abs(residuals).mean() > MAX_UNALIGNED_ERROR_DB:
        return 0
    # The query's levels at frames -2 to 2 around each shared frame, of shape (5, frames, bands).
    neighbors = query[(frames + np.arange(-2, 3)[:, None]).clip(0, len(query) - 1)]
    curvature = abs(np.diff(neighbors, 2, axis=0)).max(0)
    for slopes in neighbors[[1, 3]] - neighbors[2]:
        # The least-squares fraction of a frame by which the clip is shifted toward this neighbor.
        shift = float(np.clip(residuals @ slopes[is_loud] / ((slopes[is_loud] ** 2).sum() + 1e-6), 0, 1))
        # The error of linear interpolation is proportional to the curvature, and is zero at a whole frame.
        tolerance = TOLERANCE_DB + shift * (1 - shift) * curvature
        if _are_levels_equal(neighbors[2] + shift * slopes, expected, is_loud, tolerance):
            return len(frames)
    return 0


def _are_levels_equal(actual: Levels, expected: Levels, is_loud: NDArray[np.bool], tolerance: Levels) -> bool:
    """Compare the levels that are above the noise floor, after equalizing the gain on those in `is_loud`."""
    gain = float(np.median((actual - expected)[is_loud]))
    floor = max(float(expected.max()) - DYNAMIC_RANGE_DB, -gain, 0)
    actual, expected = np.maximum(actual - gain, floor), np.maximum(expected, floor)
    errors = abs(actual - expected) - tolerance
    if (errors > 0).sum() > MAX_OUTLIER_FRACTION * (expected > floor).sum():
        return False
    return bool(np.convolve(errors.clip(0).mean(1), np.ones(LOCAL_FRAMES) / LOCAL_FRAMES).max() <= MAX_LOCAL_ERROR_DB)
