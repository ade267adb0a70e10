"""Detection of simultaneous speech."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from newtongue.audio import Recording
from newtongue.data.intervals import IntervalIndex
from newtongue.data.manifest import Utterance


class _Turn(NamedTuple):
    start: float
    end: float
    voice: str
    utterance_index: int


def measure_overlap(utterances: Sequence[Utterance], voices: Sequence[str]) -> list[Utterance]:
    """Return `utterances` with `overlap_seconds` set. `voices` identifies each speaker, or is empty if unknown."""
    turns_by_source: dict[Recording, list[_Turn]] = defaultdict(list)
    for index, (utterance, voice) in enumerate(zip(utterances, voices, strict=True)):
        if voice and (audio := utterance.audio).end is not None:
            turns_by_source[replace(audio, start=0.0, end=None)].append(_Turn(audio.start, audio.end, voice, index))
    result = list(utterances)
    for turns in turns_by_source.values():
        turn_index = IntervalIndex(turns)
        for turn in turns:
            seconds, cursor = 0.0, turn.start
            for other in turn_index.find_overlapping(turn):
                if other.voice != turn.voice and (end := min(other.end, turn.end)) > cursor:
                    seconds += end - max(other.start, cursor)
                    cursor = end
            if seconds:
                result[turn.utterance_index] = replace(result[turn.utterance_index], overlap_seconds=round(seconds, 3))
    return result
