"""A recording's CTC scores, in a form that is compact enough to keep for hours of audio.

Scores are log-probabilities relative to the frame's best label, so a path that equals the greedy one scores 0.
Penalties are fractions of the mismatch cost: what a token drawn at random from the transcript would lose on a frame.
They therefore suit both a confident model and a weak one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from newtongue.text.ngram import FloatArray, IntArray

# A label outside a frame's best labels takes the score of the last of them.
KEPT_LABEL_COUNT = 32
# Bounds the cost of one frame, so that a wrong letter in the transcript cannot displace its neighbors.
MIN_SCORE = -12.0
# Pseudo-labels: a pause or untranscribed speech between sentences or between words, a blank inside a word, and a
# token outside the vocabulary.
SENTENCE_GAP, WORD_GAP, LETTER_GAP, UNKNOWN_TOKEN = -1, -2, -3, -4
# In nats per frame, so that a letter does not match a stray sound across a long pause.
WORD_GAP_FRAME_COST, LETTER_GAP_FRAME_COST = 0.01, 0.05
SENTENCE_GAP_PENALTY, WORD_GAP_PENALTY, UNKNOWN_TOKEN_PENALTY = 0.18, 0.35, 0.15


class Emissions(NamedTuple):
    """Each field has one row per frame.

    Attributes:
        times: The start of the frame in seconds.
        labels: The best labels, in descending order of score, with shape `(frames, KEPT_LABEL_COUNT)` or narrower.
        scores: The scores of `labels`.
        pseudo_scores: The scores of the pseudo-labels, which index its columns from the end.
        best_log_probs: The log-probability of the best label.
        mismatch_costs: The mismatch cost where the best label is a letter, and 0 elsewhere.
    """

    times: NDArray[np.float64]
    labels: NDArray[np.uint16]
    scores: NDArray[np.float16]
    pseudo_scores: FloatArray
    best_log_probs: FloatArray
    mismatch_costs: FloatArray

    @classmethod
    def from_logits(
        cls, logits: Tensor, times: NDArray[np.float64], letters: Sequence[str], frequencies: FloatArray
    ) -> Emissions:
        """`letters` has each label's text, and `frequencies` its relative frequency in the transcript."""
        log_probs = logits.float().log_softmax(1).cpu()
        top_log_probs, labels = log_probs.topk(min(KEPT_LABEL_COUNT, len(letters)))
        best_log_probs = top_log_probs[:, :1]
        scores = (log_probs.maximum(top_log_probs[:, -1:]) - best_log_probs).clamp(min=MIN_SCORE)
        is_letter = torch.tensor([bool(letter.strip()) for letter in letters])
        mismatch = scores @ torch.from_numpy(frequencies)
        pause, best_letter = scores[:, ~is_letter].amax(1), scores[:, is_letter].amax(1)
        pseudo_scores = [
            best_letter + UNKNOWN_TOKEN_PENALTY * mismatch * (best_letter > pause),
            scores[:, torch.tensor([not letter for letter in letters])].amax(1) - LETTER_GAP_FRAME_COST,
            pause.maximum(WORD_GAP_PENALTY * mismatch) - WORD_GAP_FRAME_COST,
            pause.maximum(SENTENCE_GAP_PENALTY * mismatch),
        ]
        return cls(
            times,
            labels.numpy().astype(np.uint16),
            scores.gather(1, labels).numpy().astype(np.float16),
            torch.stack(pseudo_scores, 1).numpy(),
            best_log_probs[:, 0].numpy().copy(),
            (-mismatch * is_letter[labels[:, 0]]).numpy(),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Emissions]) -> Emissions:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def frame_count(self) -> int:
        return len(self.times)

    def slice_frames(self, start: int, stop: int) -> Emissions:
        return Emissions._make(array[start:stop] for array in self)

    def gather_scores(self, labels: IntArray) -> FloatArray:
        """Return the `(frames, len(labels))` scores of `labels`, which are distinct and may be pseudo-labels."""
        is_pseudo = labels < 0
        # Every other label is written to an extra column.
        columns = np.full(2**16, len(labels), np.int32)
        columns[labels[~is_pseudo]] = np.flatnonzero(~is_pseudo)
        scores = np.repeat(self.scores[:, -1:].astype(np.float32), len(labels) + 1, 1)
        np.put_along_axis(scores, columns[self.labels], self.scores, 1)
        scores[:, np.flatnonzero(is_pseudo)] = self.pseudo_scores[:, labels[is_pseudo]]
        return np.ascontiguousarray(scores[:, :-1])
