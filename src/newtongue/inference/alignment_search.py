"""The search for a transcript's path through a recording, past untranscribed speech and lines that were not spoken."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from newtongue.inference.anchors import find_cuts
from newtongue.inference.emissions import MIN_SCORE, SENTENCE_GAP, UNKNOWN_TOKEN, Emissions
from newtongue.inference.search_kernels import NO_JUMPS, Jumps, build_ctc_states, find_viterbi_path
from newtongue.text.ngram import FloatArray, IntArray

# The cost per token of leaving a line out, as a fraction of the recording's mean mismatch cost.
SKIP_PENALTY = 0.22


@dataclass(frozen=True)
class LineLabels:
    """A line's labels, and the pseudo-label of the blank state before each."""

    labels: IntArray
    blank_labels: IntArray


@dataclass(frozen=True)
class LinePath:
    """The alignment of one line.

    Attributes:
        starts: Per token, the time of its first frame.
        last_starts: Per token, the time of its last frame.
        log_probs: Per token, its best log-probability on any of its frames.
        gain: How much better the path scores with the line than without it. It is negative for a mismatch.
    """

    starts: NDArray[np.float64]
    last_starts: NDArray[np.float64]
    log_probs: NDArray[np.float64]
    gain: float


def compute_skip_cost(emissions: Emissions) -> float:
    """Return the cost per token of leaving a line out."""
    costs = emissions.mismatch_costs[emissions.mismatch_costs > 0]
    return SKIP_PENALTY * float(costs.mean()) if len(costs) else 0.0


def search_lines(
    emissions: Emissions, lines: Sequence[LineLabels], skip_cost: float, can_skip_lines: bool
) -> list[LinePath | None]:
    """Return the path of each of `lines`, which are in order, or None if it was left out or had too few frames."""
    labels = np.concatenate([line.labels for line in lines])
    line_bounds = np.cumsum([0, *(len(line.labels) for line in lines)])
    state_labels, can_skip = build_ctc_states(labels)
    state_labels[::2] = np.concatenate([*(line.blank_labels for line in lines), [SENTENCE_GAP]])
    # Adjacent unknown tokens may be different letters, which need no blank between them.
    can_skip[3::2] |= labels[1:] == UNKNOWN_TOKEN
    states, scores = np.full(emissions.frame_count, -1), np.zeros(emissions.frame_count, np.float32)
    for start, stop in pairwise(find_cuts(*_encode_for_anchors(emissions, labels), emissions.frame_count)):
        jumps = NO_JUMPS
        if can_skip_lines:
            bounds = line_bounds[(line_bounds >= start.token) & (line_bounds <= stop.token)] - start.token
            jumps = Jumps((2 * bounds).astype(np.int32), (skip_cost * np.diff(bounds)).astype(np.float32))
        piece = slice(2 * start.token, 2 * stop.token + 1)
        path, path_scores = _search_piece(
            emissions.slice_frames(start.frame, stop.frame), state_labels[piece], can_skip[piece], jumps
        )
        frames = slice(start.frame, start.frame + len(path))
        states[frames], scores[frames] = piece.start + path, path_scores

    frames_of_tokens = np.flatnonzero((states > 0) & (states % 2 == 1))
    tokens = states[frames_of_tokens] // 2
    first_frames, last_frames = np.full(len(labels), len(states)), np.full(len(labels), -1)
    log_probs = np.full(len(labels), MIN_SCORE)
    np.minimum.at(first_frames, tokens, frames_of_tokens)
    np.maximum.at(last_frames, tokens, frames_of_tokens)
    np.maximum.at(log_probs, tokens, (scores + emissions.best_log_probs)[frames_of_tokens])
    frame_gains = scores - emissions.pseudo_scores[:, SENTENCE_GAP]

    def create_path(start: int, stop: int) -> LinePath | None:
        first, last = first_frames[start:stop], last_frames[start:stop]
        if last.min() < 0:
            return None
        gain = float(frame_gains[first[0] : last[-1] + 1].sum()) + skip_cost * (stop - start)
        return LinePath(emissions.times[first], emissions.times[last], log_probs[start:stop], gain)

    return [create_path(start, stop) for start, stop in pairwise(line_bounds.tolist())]


def _search_piece(
    emissions: Emissions, state_labels: IntArray, can_skip: NDArray[np.bool_], jumps: Jumps
) -> tuple[IntArray, FloatArray]:
    """Return each frame's state and score, or empty arrays if there are too few frames."""
    labels, inverse = np.unique(state_labels, return_inverse=True)
    scores, columns = emissions.gather_scores(labels), inverse.astype(np.int32)
    path = find_viterbi_path(scores, columns, can_skip, True, jumps)
    return path, scores[np.arange(len(path)), columns[path]]


def _encode_for_anchors(emissions: Emissions, labels: IntArray) -> tuple[str, str, list[int]]:
    """Return the transcript and the greedy decoding with one character per token, and each decoded token's frame."""
    best_labels = emissions.labels[:, 0].astype(np.int32)
    is_token = (emissions.mismatch_costs > 0) | np.isin(best_labels, labels)
    frames = np.flatnonzero(is_token & (np.diff(best_labels, prepend=-1) != 0))
    transcript, hypothesis = ("".join(map(chr, array - UNKNOWN_TOKEN)) for array in (labels, best_labels[frames]))
    return transcript, hypothesis, frames.tolist()
