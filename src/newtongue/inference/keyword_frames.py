"""The form in which the search index stores posteriors: a row of small integers per frame.

A cost is a label's log-probability below that of the frame's best label. A row has the best labels with their costs,
and the transcript's label with its cost and its n-gram cost. A run of blank frames is reduced to one row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from newtongue.text.ngram import FloatArray
from newtongue.text.vocabulary import BLANK_TOKEN

KEPT_LABEL_COUNT = 6
# The columns, after the labels and their costs.
PATH_LABEL, PATH_COST, NGRAM_COST, COLUMN_COUNT = range(2 * KEPT_LABEL_COUNT, 2 * KEPT_LABEL_COUNT + 4)
BLANK_LABEL, SPACE_LABEL = 0, 1
COST_UNITS_PER_NAT, MAX_COST = 8, 255
# The word n-gram can make a letter's cost negative.
NGRAM_UNITS_PER_NAT, NGRAM_COST_OFFSET = 4, 128
# In nats. A frame is blank if every other label costs more.
MIN_BLANK_MARGIN = 5.0


class FrameBlock(NamedTuple):
    """`times` has each row's start in milliseconds, and `frames` has the shape `(rows, COLUMN_COUNT)`."""

    times: NDArray[np.uint32]
    frames: NDArray[Any]


class Alphabet:
    """The labels of the index: the blank, the space, and then the other distinct `model_tokens`."""

    def __init__(self, model_tokens: Sequence[str]) -> None:
        self.tokens = list(dict.fromkeys([BLANK_TOKEN, " ", *model_tokens]))
        self.labels = {token: label for label, token in enumerate(self.tokens)}
        self.has_spaces = " " in model_tokens
        self.dtype = np.dtype(np.uint8 if len(self.tokens) <= 2**8 else np.uint16)
        self._model_labels = np.array([self.labels[token] for token in model_tokens])

    def read_frames(self, data: bytes) -> NDArray[Any]:
        return np.frombuffer(data, self.dtype).reshape(-1, COLUMN_COUNT)

    def compress_frames(
        self, log_probs: FloatArray, path: NDArray[Any], ngram_costs: FloatArray, times: NDArray[np.float64]
    ) -> FrameBlock:
        """Return the rows of one audio chunk, between two rows that stand for word boundaries.

        `log_probs` has the shape `(frames, model_tokens)`. For each frame, `path` has the transcript's model label,
        `ngram_costs` its negative log-probability under the n-gram, and `times` its start in seconds.
        """
        costs = log_probs.max(1, keepdims=True) - log_probs
        is_blank = self._model_labels[path] == BLANK_LABEL
        is_blank &= costs[:, self._model_labels != BLANK_LABEL].min(1) > MIN_BLANK_MARGIN
        kept = np.flatnonzero(~(is_blank & np.r_[False, is_blank[:-1]]))
        costs, path = costs[kept], path[kept]
        # The last label repeats if the vocabulary is smaller than a row.
        labels = costs.argsort(1).take(np.arange(KEPT_LABEL_COUNT), 1, mode="clip")
        labels[:, -1] = np.where((labels == path[:, None]).any(1), labels[:, -1], path)
        columns = [
            self._model_labels[labels],
            (COST_UNITS_PER_NAT * np.take_along_axis(costs, labels, 1)).clip(0, MAX_COST),
            self._model_labels[path],
            (COST_UNITS_PER_NAT * costs[np.arange(len(path)), path]).clip(0, MAX_COST),
            (NGRAM_UNITS_PER_NAT * ngram_costs[kept] + NGRAM_COST_OFFSET).clip(0, MAX_COST),
        ]
        unused = KEPT_LABEL_COUNT - 2
        boundary = [BLANK_LABEL, SPACE_LABEL, *[BLANK_LABEL] * unused, 0, 0, *[MAX_COST] * unused]
        boundary += [SPACE_LABEL, 0, NGRAM_COST_OFFSET]
        frames = np.vstack([boundary, np.column_stack(columns).round(), boundary]).astype(self.dtype)
        return FrameBlock((1000 * times[np.r_[0, kept, -1]]).round().astype(np.uint32), frames)
