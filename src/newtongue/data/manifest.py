"""The records that every reader returns, and the error that it raises."""

import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from newtongue.audio import Recording
from newtongue.errors import DataError

# Boundaries in conversation often overlap slightly, so a clip is usable below both limits.
MAX_OVERLAP_SECONDS = 1.0
MAX_OVERLAP_FRACTION = 0.1
TIME_PATTERN = re.compile(r"(\d+:){0,2}(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?")


@dataclass(frozen=True)
class SourceLocation:
    """A file, or a position in it: a 1-based `line`, or a `tier` and a start time in `seconds`.

    `unit` is what `line` counts: text lines, Parquet rows or entries of a JSON array.
    """

    path: Path
    line: int | None = None
    unit: Literal["line", "row", "entry"] = "line"
    tier: str | None = None
    seconds: float = 0.0

    def __str__(self) -> str:
        if self.line is not None:
            return f"{self.path}, {self.unit} {self.line}"
        if self.tier is not None:
            return f"{self.path}, {self.tier} at {int(self.seconds // 60)}:{self.seconds % 60:06.3f}"
        return str(self.path)


class ReadError(DataError):
    """Invalid input at `location`. `reason` is the message without the location."""

    def __init__(self, location: SourceLocation | Path, reason: str) -> None:
        # Pickling rebuilds an exception from `args`, and distributed training sends errors between ranks.
        super().__init__(location, reason)
        self.location = SourceLocation(location) if isinstance(location, Path) else location
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.location}: {self.reason}"


@dataclass(frozen=True)
class Utterance:
    """A recording with its transcript and metadata.

    `origin` identifies the utterance in messages and results. It defaults to `str(location)`.
    `speaker` is normalized to NFC, so that two encodings of one name are one speaker.
    `is_draft` means that `text` is machine output that no person has changed or marked as checked.
    `overlap_seconds` is the time during which another speaker is annotated on the same channel.
    """

    audio: Recording
    text: str
    location: SourceLocation
    speaker: str = ""
    language: str = ""
    split: str = ""
    origin: str = ""
    is_draft: bool = False
    overlap_seconds: float = 0.0

    @property
    def is_overlapped(self) -> bool:
        """Whether there is too much overlap to train on the clip as one voice."""
        duration = (self.audio.end or math.inf) - self.audio.start
        return self.overlap_seconds > min(MAX_OVERLAP_SECONDS, MAX_OVERLAP_FRACTION * duration)

    def __post_init__(self) -> None:
        if not self.origin:
            object.__setattr__(self, "origin", str(self.location))
        object.__setattr__(self, "speaker", unicodedata.normalize("NFC", self.speaker))
        start, end = self.audio.start, self.audio.end
        if not math.isfinite(start + (end or 0)) or start < 0:
            raise ReadError(self.location, f"times must be finite and non-negative, got start={start:g}, end={end}")
        if end is not None and end < start:
            raise ReadError(self.location, f"the end ({end:g} s) is before the start ({start:g} s)")


def parse_seconds(value: str, field_name: str, location: SourceLocation) -> float:
    """Convert `[[hours:]minutes:]seconds`, with a decimal point or comma, to seconds."""
    if not TIME_PATTERN.fullmatch(value):
        raise ReadError(location, f"the {field_name} {value!r} is not a time; use seconds (83.5) or 0:01:23.5")
    return sum(float(part) * 60**power for power, part in enumerate(value.replace(",", ".").split(":")[::-1]))
