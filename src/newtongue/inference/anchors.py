"""Anchors: points where a transcript and the greedy decoding of its recording agree (after Moreno et al. 1998).

The Viterbi search needs time and memory for every pair of a frame and a token. Anchors divide a long recording
into independent pieces of bounded size, however much of it is untranscribed.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

# The limit on the product of a piece's frame count and token count.
MAX_PIECE_SIZE = 15_000_000
# The text around a long untranscribed stretch has no anchor, and is searched whole however long the stretch is.
MAX_UNDIVIDED_TOKENS = 250
# Exact matches of each length are sought only in the pieces that longer matches left too large.
MATCH_LENGTHS = (12, 7, 4)
# A match is an anchor if this many tokens on each side of it are similar too. Unrelated texts score about 0.25.
CONTEXT_LENGTH, MIN_CONTEXT_SIMILARITY = 40, 0.45
MAX_MATCH_COUNT = 1_000_000


class Cut(NamedTuple):
    """A boundary between pieces, as an index of the transcript's tokens and an index of the frames."""

    token: int
    frame: int


def find_cuts(transcript: str, hypothesis: str, hypothesis_frames: Sequence[int], frame_count: int) -> list[Cut]:
    """Return the boundaries of the pieces, including both ends.

    Each character of `transcript` and `hypothesis` is one token. `hypothesis_frames` has each token's first frame.
    """

    def divide_piece(start: Cut, stop: Cut, match_lengths: Sequence[int]) -> Iterator[Cut]:
        if _get_piece_size(start, stop) <= MAX_PIECE_SIZE or stop.token - start.token <= MAX_UNDIVIDED_TOKENS:
            yield stop
            return
        first, last = (bisect_left(hypothesis_frames, cut.frame) for cut in (start, stop))
        if match_lengths:
            matches = _find_anchors(transcript[start.token : stop.token], hypothesis[first:last], match_lengths[0])
            anchors = [Cut(start.token + token, hypothesis_frames[first + index]) for token, index in matches]
        else:
            # The decoding resembles the transcript nowhere in this piece, so a constant speaking rate is assumed.
            middle_frame = hypothesis_frames[(first + last) // 2] if last > first else (start.frame + stop.frame) // 2
            anchors = [Cut((start.token + stop.token) // 2, middle_frame)]
        # An anchor is used only where the piece would otherwise be too large.
        for anchor, following in pairwise([*anchors, stop]):
            if _get_piece_size(start, following) > MAX_PIECE_SIZE:
                yield from divide_piece(start, anchor, match_lengths[1:])
                start = anchor
        yield from divide_piece(start, stop, match_lengths[1:])

    return [Cut(0, 0), *divide_piece(Cut(0, 0), Cut(len(transcript), frame_count), MATCH_LENGTHS)]


def _get_piece_size(start: Cut, stop: Cut) -> int:
    return (stop.token - start.token) * (stop.frame - start.frame)


def _find_anchors(transcript: str, hypothesis: str, length: int) -> list[tuple[int, int]]:
    """Return increasing `(transcript_index, hypothesis_index)` pairs, each the middle of a match of `length`."""
    occurrences: dict[str, list[int]] = {}
    for index in reversed(range(len(hypothesis) - length + 1)):
        occurrences.setdefault(hypothesis[index : index + length], []).append(index)
    candidates = [occurrences.get(transcript[index : index + length], ()) for index in range(len(transcript))]
    stride = 1 + sum(map(len, candidates)) // MAX_MATCH_COUNT
    matches = [
        (token + length // 2, index + length // 2)
        for token in range(0, len(transcript), stride)
        for index in candidates[token]
        if _has_similar_context(transcript, token, hypothesis, index, length)
    ]
    return _find_increasing_chain(matches)


def _has_similar_context(transcript: str, token: int, hypothesis: str, index: int, length: int) -> bool:
    """Both sides must be similar, as a repeated sentence or the edge of a gap resembles the transcript on one."""
    before = transcript[max(0, token - CONTEXT_LENGTH) : token], hypothesis[max(0, index - CONTEXT_LENGTH) : index]
    token, index = token + length, index + length
    after = transcript[token : token + CONTEXT_LENGTH], hypothesis[index : index + CONTEXT_LENGTH]
    return all(Levenshtein.normalized_similarity(*pair) >= MIN_CONTEXT_SIMILARITY for pair in (before, after))


def _find_increasing_chain(matches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the longest subsequence whose second elements increase. Equal first elements have descending seconds."""
    tail_values: list[int] = []
    tail_indices, predecessors = [-1], []
    for match_index, (_, value) in enumerate(matches):
        position = bisect_left(tail_values, value)
        predecessors.append(tail_indices[position])
        tail_values[position : position + 1], tail_indices[position + 1 : position + 2] = [value], [match_index]
    chain, match_index = [], tail_indices[-1]
    while match_index >= 0:
        chain.append(matches[match_index])
        match_index = predecessors[match_index]
    return chain[::-1]
