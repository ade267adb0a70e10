"""The limits of subtitle cues, with their defaults."""

from dataclasses import dataclass

from newtongue.arguments import validate_fields
from newtongue.errors import DataError

# The least and the greatest value of each option. A line must hold a wide character, and a cue must have a duration.
OPTION_RANGES = {
    "line_width": (2, 500),
    "max_lines": (1, 10),
    "min_duration": (0, 60),
    "max_duration": (0.1, 60),
    "reading_rate": (1, 1000),
    "max_pause": (0, 60),
}


@validate_fields
@dataclass(frozen=True)
class CueOptions:
    """See docs/subtitles.md. Durations are in seconds.

    Attributes:
        line_width: In display columns.
        reading_rate: The most columns per second of display.
        max_pause: A longer pause in the speech always ends a cue.
    """

    line_width: int = 42
    max_lines: int = 2
    min_duration: float = 1.0
    max_duration: float = 7.0
    reading_rate: float = 17.0
    max_pause: float = 1.0

    def __post_init__(self) -> None:
        for name, (low, high) in OPTION_RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise DataError(f"--{name.replace('_', '-')} must be from {low} to {high}; got {value}")
        if self.min_duration > self.max_duration:
            raise DataError(
                f"--min-duration {self.min_duration:g} exceeds --max-duration {self.max_duration:g}; change one of them"
            )

    def compute_reading_seconds(self, column_count: int) -> float:
        """Return the duration that a cue of `column_count` columns needs."""
        return min(max(column_count / self.reading_rate, self.min_duration), self.max_duration)


DEFAULT_CUE_OPTIONS = CueOptions()
