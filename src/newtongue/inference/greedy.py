"""Greedy CTC decoding, and the conversion of a CTC path to timed words."""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from newtongue.text.units import is_unit_boundary
from newtongue.transcript import Word


def decode_greedy(logits: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each frame's most probable label and its probability, for `logits` of shape `(frames, labels)`."""
    confidences, path = (values.cpu().numpy() for values in logits.float().softmax(-1).max(-1))
    return path, confidences


def convert_path_to_words(
    path: NDArray[Any],
    confidences: NDArray[Any],
    letters: Sequence[str],
    start: float = 0.0,
    frame_seconds: float = 0.02,
) -> tuple[str, list[Word]]:
    """Return the text and the words of a CTC `path` that begins at `start` seconds.

    `letters` maps each label to its text, and the blank to "". A word's confidence is the minimum over its frames.
    """
    boundaries = [0, *(np.flatnonzero(np.diff(path)) + 1).tolist(), len(path)]
    letter_spans = [(letter, begin, end) for begin, end in pairwise(boundaries) if (letter := letters[path[begin]])]

    word_spans: list[tuple[str, int, int]] = []
    previous = " "
    for letter, begin, end in letter_spans:
        if letter != " ":
            if previous == " " or is_unit_boundary(previous, letter):
                word_spans.append(("", begin, end))
            word_spans[-1] = (word_spans[-1][0] + letter, word_spans[-1][1], end)
        previous = letter

    def to_seconds(frame: int) -> float:
        return round(start + frame * frame_seconds, 3)

    words = [
        Word(_to_nfc(word), to_seconds(begin), to_seconds(end), round(float(confidences[begin:end].min()), 3))
        for word, begin, end in word_spans
    ]
    return _to_nfc(" ".join("".join(letter for letter, _, _ in letter_spans).split())), words


def _to_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
