"""Scoring of a query's matches in indexed recordings.

A match competes with the transcript over the same frames. It scores higher if it costs little more acoustically, if
the n-gram found the transcript there improbable, and if the query is long. Logistic regression combines these.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from newtongue.inference.keyword_frames import COST_UNITS_PER_NAT, NGRAM_UNITS_PER_NAT, PATH_LABEL, Alphabet
from newtongue.inference.keyword_kernels import find_candidates
from newtongue.inference.keyword_query import Query
from newtongue.storage.search_index import Block

# For the columns of `compute_features`. `benchmarks/search.py fit` estimates them.
FEATURE_WEIGHTS = np.array([-0.99, 0.6, 1.94, 4.06, 2.66, -10.4])
# The weights were estimated on words of at least this many letters.
MIN_QUERY_LENGTH = 5
# A match that the transcript spells out is a hit at the default threshold.
MIN_TRANSCRIPT_SCORE = 0.5
# Blank frames cost nothing, so only this keeps a match from spanning a long silence.
MAX_SECONDS_BASE, MAX_SECONDS_PER_LETTER = 2.0, 0.3
LAST_FRAME_SECONDS = 0.02
CONTEXT_FRAMES, CONTEXT_CHARACTERS = 150, 30


class Match(NamedTuple):
    """`recording` is an index into the blocks that were searched. Times are in seconds."""

    recording: int
    start: float
    end: float
    score: float
    context: str


class FrameBatch:
    """The blocks of one language in several recordings, joined so that one kernel call searches them all."""

    def __init__(self, recordings: Sequence[Sequence[Block]], alphabet: Alphabet) -> None:
        self.alphabet = alphabet
        self.frames = alphabet.read_frames(b"".join(block.frames for blocks in recordings for block in blocks))
        self.times = np.frombuffer(b"".join(block.times for blocks in recordings for block in blocks), np.uint32)
        byte_counts = [sum(len(block.times) for block in blocks) for blocks in recordings]
        self.offsets = np.cumsum([0, *byte_counts], dtype=np.int64) // self.times.itemsize

    def find_matches(self, query: Query, threshold: float) -> Iterator[Match]:
        candidates = find_candidates(self.frames, self.offsets, query.pattern)
        scores = np.exp(-np.logaddexp(0, -(compute_features(candidates, query) * FEATURE_WEIGHTS).sum(1)))
        scores = np.maximum(scores, MIN_TRANSCRIPT_SCORE * candidates["is_in_transcript"]).round(3)
        starts, ends = self.times[candidates["start"]] / 1000, self.times[candidates["end"]] / 1000 + LAST_FRAME_SECONDS
        is_hit = (scores >= threshold) & (ends - starts <= MAX_SECONDS_BASE + MAX_SECONDS_PER_LETTER * query.length)
        columns = (candidates["recording"], candidates["start"], candidates["end"], starts, ends.round(3), scores)
        for recording, first, last, start, end, score in zip(*(item[is_hit].tolist() for item in columns), strict=True):
            yield Match(recording, start, end, score, self._get_context(recording, first, last + 1))

    def _get_context(self, recording: int, start: int, stop: int) -> str:
        """Return the transcript of the frames, with up to `CONTEXT_CHARACTERS` on either side, cut between words."""
        first_frame, end_frame = self.offsets[recording : recording + 2].tolist()
        before = self.decode_transcript(max(first_frame, start - CONTEXT_FRAMES), start)
        after = self.decode_transcript(stop, min(end_frame, stop + CONTEXT_FRAMES))
        before, after = before[-CONTEXT_CHARACTERS:], after[:CONTEXT_CHARACTERS]
        if self.alphabet.has_spaces:
            before, after = before[before.find(" ") + 1 :], after.rsplit(" ", 1)[0]
        return unicodedata.normalize("NFC", " ".join(f"{before}{self.decode_transcript(start, stop)}{after}".split()))

    def decode_transcript(self, start: int, stop: int) -> str:
        tokens = self.alphabet.tokens
        return "".join([tokens[label] for label, _ in groupby(self.frames[start:stop, PATH_LABEL].tolist())])


def compute_features(candidates: NDArray[Any], query: Query) -> NDArray[np.float64]:
    """Return a row of features for each of the output of `find_candidates`. The last column is constant."""
    cost_scale = COST_UNITS_PER_NAT * np.sqrt(query.length)
    columns = (
        candidates["cost"] / cost_scale,
        candidates["path_cost"] / cost_scale,
        np.log1p(candidates["ngram_cost"].clip(0) / NGRAM_UNITS_PER_NAT),
        np.log(max(query.length, MIN_QUERY_LENGTH)),
        candidates["is_in_transcript"],
        1,
    )
    return np.column_stack(np.broadcast_arrays(*columns))
