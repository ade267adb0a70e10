"""The subtitle cues of a transcript, in either format."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from newtongue.data.writers.cue_breaks import split_cues, wrap_lines
from newtongue.data.writers.cue_options import CueOptions
from newtongue.data.writers.cue_timing import Speech, schedule_cues
from newtongue.data.writers.cue_units import Unit, apply_display_words, list_units
from newtongue.data.writers.lines import Line, sanitize_text
from newtongue.text.marks import is_wide_mark
from newtongue.text.normalizer import join_words
from newtongue.text.scripts import is_unspaced
from newtongue.text.width import count_columns


class Cue(NamedTuple):
    """Times are in seconds. `speaker` may be empty. Unless `is_checked`, the cue is a machine draft."""

    start: float
    end: float
    lines: list[str]
    speaker: str
    is_checked: bool

    @property
    def text(self) -> str:
        """The lines as the reader joins them."""
        return join_words(self.lines)


class _Turn(NamedTuple):
    """Consecutive segments that may share a cue. `segment_starts` has the index of each one's first unit."""

    speaker: str
    is_checked: bool
    units: list[Unit]
    segment_starts: set[int]


def create_cues(lines: Sequence[Line], end_seconds: float, options: CueOptions) -> list[Cue]:
    """Return cues in order of time, which never overlap. `end_seconds` is the end of the recording, or 0 if unknown."""
    turns = list(_iter_turns(lines, options.line_width))
    if end_seconds < max((turn.units[-1].end for turn in turns), default=0):
        end_seconds = max(turn.units[-1].end for turn in turns) if end_seconds else math.inf
    cues: list[Cue] = []
    for index, turn in enumerate(turns):
        free_start = turns[index - 1].units[-1].end if index else 0.0
        free_end = turns[index + 1].units[0].start if index + 1 < len(turns) else end_seconds
        interval = free_start, max(free_end, turn.units[-1].end)
        cues += (
            Cue(units[0].start, units[-1].end, wrap_lines(units, options.line_width), turn.speaker, turn.is_checked)
            for units in split_cues(turn.units, turn.segment_starts, interval, options)
        )
    cues.sort(key=lambda cue: cue.start)
    speeches = [Speech(cue.start, cue.end, count_columns(cue.text)) for cue in cues]
    intervals = schedule_cues(speeches, end_seconds, options)
    return [cue._replace(start=start, end=end) for cue, (start, end) in zip(cues, intervals, strict=True)]


def _iter_turns(lines: Sequence[Line], line_width: int) -> Iterator[_Turn]:
    turn: _Turn | None = None
    for line in sorted(lines, key=lambda line: line.segment.start):
        if not (units := list_units(apply_display_words(line.segment), line_width)):
            continue
        speaker = line.speaker or sanitize_text(line.segment.speaker or "")
        if (
            turn
            and (turn.speaker, turn.is_checked) == (speaker, line.is_checked)
            and turn.units[-1].end <= units[0].start
        ):
            left, right = turn.units[-1].text[-1], units[0].text[0]
            is_joined = is_wide_mark(left) or (is_unspaced(left) and is_unspaced(right))
            turn.segment_starts.add(len(turn.units))
            turn.units.extend([units[0]._replace(separator="" if is_joined else " "), *units[1:]])
            continue
        if turn:
            yield turn
        turn = _Turn(speaker, line.is_checked, units, {0})
    if turn:
        yield turn
