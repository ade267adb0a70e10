"""When cues are displayed. A cue covers its speech, and extends into the adjacent pauses if it needs more time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from newtongue.data.writers.cue_options import CueOptions

# For its reading rate, a cue may start this long before its speech.
MAX_LEAD_SECONDS = 0.5
# Where speakers overlap, a cue may start this long after its speech, while the previous cue is read.
MAX_DELAY_SECONDS = 2.0
# One video frame. Players and the readers reject a cue with no duration.
MIN_CUE_MILLISECONDS = 40


class Speech(NamedTuple):
    """The speech of one cue. Times are in seconds, and `width` is in columns."""

    start: float
    end: float
    width: int


def schedule_cues(speeches: Sequence[Speech], end_seconds: float, options: CueOptions) -> list[tuple[float, float]]:
    """Return disjoint `(start, end)` intervals for `speeches`, which are sorted by start, in whole milliseconds.

    No cue is extended beyond `end_seconds`, which may be infinite.
    """
    min_duration, max_duration = math.ceil(1000 * options.min_duration), math.floor(1000 * options.max_duration)
    # In milliseconds, so that rounding cannot create an overlap or break a limit.
    spoken = [(round(1000 * start), round(1000 * end)) for start, end, _ in speeches]
    durations = [min(math.ceil(1000 * options.compute_reading_seconds(width)), max_duration) for *_, width in speeches]
    starts = _delay_overlapping_starts(spoken, durations)
    limits = [*starts[1:], round(1000 * end_seconds) if math.isfinite(end_seconds) else math.inf]
    intervals: list[tuple[int, int]] = []
    for start, (_, speech_end), duration, limit in zip(starts, spoken, durations, limits, strict=False):
        end = int(
            min(max(speech_end, start + duration), start + max_duration, max(limit, start + MIN_CUE_MILLISECONDS))
        )
        earliest = min(start - round(1000 * MAX_LEAD_SECONDS), end - min_duration)
        intervals.append((min(start, max(end - duration, earliest, intervals[-1][1] if intervals else 0)), end))
    return [(start / 1000, end / 1000) for start, end in intervals]


def _delay_overlapping_starts(spoken: Sequence[tuple[int, int]], durations: Sequence[int]) -> list[int]:
    """Return increasing start times. A delay begins only where speech overlaps, and otherwise never grows."""
    starts = [max(0, start) for start, _ in spoken[:1]]
    for index, (start, _) in enumerate(spoken[1:]):
        previous_start, previous_end = spoken[index]
        max_delay = round(1000 * MAX_DELAY_SECONDS) if start < previous_end else starts[index] - previous_start
        read_time = starts[index] + durations[index]
        starts.append(max(start, min(read_time, start + max_delay), starts[index] + MIN_CUE_MILLISECONDS))
    return starts
