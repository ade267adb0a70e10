"""The data model shared by all annotation formats: tiers of timed text, linked to recordings."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from newtongue.data.drafts import Draft
from newtongue.data.tier_names import TierRole


class Span(NamedTuple):
    """One annotation. Times are in seconds from the annotation file's time origin."""

    start: float
    end: float
    text: str
    speaker: str = ""
    is_draft: bool = False


@dataclass(frozen=True)
class Tier:
    """A sequence of annotations.

    Attributes:
        spans: The annotations, including empty ones.
        kind: Equal for tiers that differ only in their speaker.
        parent: The name of ELAN's parent tier.
        role: What the tier holds if newtongue created it, and otherwise None.
        source: For an utterance tier of a filled copy, the name of the tier whose segments it transcribes.
    """

    name: str
    spans: list[Span]
    speaker: str = ""
    kind: str = ""
    parent: str = ""
    role: TierRole | None = None
    source: str = ""

    @property
    def first_text(self) -> str:
        return next((span.text for span in self.spans if span.text), "")

    @property
    def transcribed_spans(self) -> list[Span]:
        return [span for span in self.spans if span.text]

    @property
    def untranscribed_spans(self) -> list[Span]:
        return [span for span in self.spans if not span.text]

    @property
    def voice(self) -> str:
        """Identifies the speaker within the file, also if the tier names none."""
        return self.speaker or self.source or self.name

    def has_name_word(self, pattern: re.Pattern[str]) -> bool:
        """Return whether `pattern` matches a whole word of the tier name, ignoring the speaker."""
        words = split_words(self.name.partition("@")[0])
        # A speaker code such as FE or LIT may equal a Toolbox marker.
        speaker_words = [word for word in split_words(self.speaker) if len(word) <= 3]
        return any(pattern.fullmatch(word) for word in words if word not in speaker_words)


@dataclass(frozen=True)
class MediaLink:
    """The candidate paths of a linked recording. Annotation time 0 is `offset` seconds into the recording."""

    paths: Sequence[Path] = ()
    offset: float = 0.0
    is_video: bool = False


@dataclass(frozen=True)
class AnnotationFile:
    """The contents of an annotation file.

    Attributes:
        drafts: The file's record of machine drafts, or None if it has no record.
        time_domain: The start and end of a TextGrid, whose empty intervals include the gaps between annotations.
    """

    path: Path
    tiers: list[Tier]
    links: list[MediaLink] = field(default_factory=list)
    drafts: list[Draft] | None = None
    time_domain: tuple[float, float] | None = None

    def get_spans(self, tier_name: str) -> list[Span]:
        """Return the non-empty spans of a tier, or an empty list if there is no such tier."""
        return [span for tier in self.tiers if tier.name == tier_name for span in tier.transcribed_spans]


def fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def split_words(name: str) -> list[str]:
    """Return the folded runs of letters in a tier, speaker or file name."""
    return re.findall(r"[^\W\d_]+", fold_name(name))


def matches_glob(name: str, pattern: str) -> bool:
    # The equality test covers names that contain glob metacharacters.
    name, pattern = fold_name(name), fold_name(pattern)
    return name == pattern or fnmatchcase(name, pattern)
