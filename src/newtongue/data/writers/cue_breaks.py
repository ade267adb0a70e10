"""Where cues and their lines break.

Cue breaks minimize a total cost by dynamic programming, as in Knuth and Plass (1981). The line width, the line count,
the maximum duration and the maximum pause are constraints. The other limits are costs, as fast speech cannot meet them.
"""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise, starmap

from newtongue.data.writers.cue_options import CueOptions
from newtongue.data.writers.cue_timing import MAX_LEAD_SECONDS
from newtongue.data.writers.cue_units import Unit
from newtongue.text.marks import get_trailing_punctuation, is_clause_mark, is_sentence_mark
from newtongue.text.scripts import is_ideograph

# Costs are relative to that of one more cue, which is 1.
# A break where the speech is continuous, and one that may be inside a word of a script without spaces.
BREAK_COST, UNSPACED_BREAK_COST = 3.0, 1.0
# The end of a sentence inside a cue, and each second by which a pause inside a cue exceeds `CLEAR_PAUSE_SECONDS`.
INNER_SENTENCE_COST, INNER_PAUSE_COST = 2.5, 5.0
# A cue that cannot be shown for `min_duration`, and each second of reading time that a cue lacks.
SHORT_CUE_COST, READING_COST = 8.0, 3.0
SEGMENT_CROSSING_COST = 6.0
# Times the square of the unused fraction of a cue, so that consecutive cues have similar lengths.
SLACK_COST = 1.0
# A pause this long is as good a break as the end of a sentence.
CLEAR_PAUSE_SECONDS = 0.5
CLAUSE_STRENGTH = 0.7
# A line may differ from an even split by this fraction of `line_width`, to end at a sentence end or a pause.
LINE_IMBALANCE_FRACTION = 0.25


def split_cues(
    units: Sequence[Unit], segment_starts: Collection[int], interval: tuple[float, float], options: CueOptions
) -> list[Sequence[Unit]]:
    """Partition one speaker's `units` into cues. `interval` is the time that the neighboring speakers leave free.

    `segment_starts` has the indices of the segments' first units. A cue continues into another segment only if
    that lets it reach `min_duration`.
    """
    pauses = [0.0, *(right.start - left.end for left, right in pairwise(units))]
    break_costs = [0.0, *starmap(_compute_break_cost, pairwise(units)), 0.0]
    inner_costs = [0.0, *starmap(_compute_inner_cost, pairwise(units))]
    for index in segment_starts:
        break_costs[index], inner_costs[index] = 0.0, SEGMENT_CROSSING_COST
    next_starts = [*(unit.start for unit in units[1:]), interval[1]]
    # A cue may start early, in a pause that it shares with the previous cue.
    leads = [
        min(MAX_LEAD_SECONDS, max(0.0, gap)) for gap in (units[0].start - interval[0], *(p / 2 for p in pauses[1:]))
    ]

    totals, previous = [0.0, *[math.inf] * len(units)], [0] * (len(units) + 1)
    for first, first_unit in enumerate(units):
        line_count, line_width, width = 1, first_unit.width, first_unit.width
        base_cost, spans_segments = totals[first] + break_costs[first] + 1, False
        for last in range(first, len(units)):
            unit = units[last]
            if last > first:
                width += len(unit.separator) + unit.width
                if (line_width := line_width + len(unit.separator) + unit.width) > options.line_width:
                    line_count, line_width = line_count + 1, unit.width
                is_too_long = unit.end - first_unit.start > options.max_duration
                if line_count > options.max_lines or is_too_long or pauses[last] > options.max_pause:
                    break
                base_cost += inner_costs[last]
                spans_segments |= last in segment_starts
            available_seconds = next_starts[last] - first_unit.start + leads[first]
            is_short = available_seconds < options.min_duration
            if spans_segments and is_short:
                continue
            cost = base_cost + SHORT_CUE_COST * is_short
            cost += READING_COST * max(0.0, options.compute_reading_seconds(width) - available_seconds)
            cost += SLACK_COST * (1 - width / (options.line_width * options.max_lines)) ** 2
            if cost < totals[last + 1]:
                totals[last + 1], previous[last + 1] = cost, first
    stops = [len(units)]
    while stops[-1]:
        stops.append(previous[stops[-1]])
    return [units[first:stop] for first, stop in pairwise(reversed(stops))]


def wrap_lines(units: Sequence[Unit], line_width: int) -> list[str]:
    """Return the fewest lines that hold `units`. They have similar widths, unless a better break is near."""
    offsets = [0, *accumulate(len(unit.separator) + unit.width for unit in units)]

    def measure_width(first: int, stop: int) -> int:
        return offsets[stop] - offsets[first] - len(units[first].separator)

    # Filling the lines from the end gives the earliest unit at which each line can start.
    earliest_starts = [len(units)]
    for index in range(len(units) - 1, 0, -1):
        if measure_width(index - 1, earliest_starts[-1]) > line_width:
            earliest_starts.append(index)
    stops = [0]
    for remaining_count in range(len(earliest_starts), 1, -1):
        first = stops[-1]
        even_width = measure_width(first, len(units)) / remaining_count
        earliest = max(first + 1, earliest_starts[remaining_count - 1])
        costs = {
            stop: abs(measure_width(first, stop) - even_width)
            + LINE_IMBALANCE_FRACTION * line_width * _compute_break_cost(units[stop - 1], units[stop]) / BREAK_COST
            for stop in range(earliest, len(units))
            if stop == earliest or measure_width(first, stop) <= line_width
        }
        stops.append(min(costs, key=costs.__getitem__))
    return [
        units[first].text + "".join(unit.separator + unit.text for unit in units[first + 1 : stop])
        for first, stop in pairwise([*stops, len(units)])
    ]


def _compute_break_cost(left: Unit, right: Unit) -> float:
    marks = get_trailing_punctuation(left.text)
    if any(map(is_sentence_mark, marks)):
        return 0.0
    strength = (right.start - left.end) / CLEAR_PAUSE_SECONDS + CLAUSE_STRENGTH * any(map(is_clause_mark, marks))
    may_split_word = not (right.separator or marks or is_ideograph(right.text))
    return (BREAK_COST + UNSPACED_BREAK_COST * may_split_word) * max(0.0, 1 - strength)


def _compute_inner_cost(left: Unit, right: Unit) -> float:
    ends_sentence = any(map(is_sentence_mark, get_trailing_punctuation(left.text)))
    excess_seconds = max(0.0, right.start - left.end - CLEAR_PAUSE_SECONDS)
    return INNER_SENTENCE_COST * ends_sentence + INNER_PAUSE_COST * excess_seconds
