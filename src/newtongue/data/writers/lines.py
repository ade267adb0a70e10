"""A transcript's segments with what every writer needs to know about them: the speaker, and who wrote the text."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from newtongue.data.drafts import has_same_characters
from newtongue.transcript import AlignedWord, Segment, Word

# Control characters, surrogates and noncharacters. XML 1.0 forbids them, and UTF-8 cannot encode a surrogate.
INVALID_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Line(NamedTuple):
    """`is_checked` means that a person wrote or confirmed the text. Otherwise it is a machine draft."""

    segment: Segment
    is_checked: bool = False
    speaker: str = ""


def create_lines(
    segments: Sequence[Segment], checked: Collection[int] = (), speakers: Sequence[str] | None = None
) -> list[Line]:
    """Return a line for each of `segments`, with valid single-line text. Aligned text is a person's.

    `speakers` replaces the segments' own speakers.
    """
    lines = []
    speakers = speakers or [segment.speaker or "" for segment in segments]
    for index, (segment, speaker) in enumerate(zip(segments, speakers, strict=True)):
        text = sanitize_text(segment.text)
        words = tuple(replace(word, word=sanitize_text(word.word)) for word in segment.words)
        is_checked = index in checked or any(isinstance(word, AlignedWord) for word in words)
        # The words of a corrected segment may still be those of its draft.
        if index in checked and not has_same_characters(text, (word.word for word in words)):
            words = ()
        lines.append(Line(replace(segment, text=text, words=words), is_checked, sanitize_text(speaker)))
    return lines


def sanitize_text(text: str) -> str:
    return " ".join(INVALID_CHARACTER_PATTERN.sub("", " ".join(text.split())).split())


def shift_segment(segment: Segment, offset: float) -> Segment:
    """Return `segment` with `offset` seconds subtracted from its times and those of its words."""

    def shift_times[T: (Segment, Word)](item: T) -> T:
        return replace(item, start=round(item.start - offset, 6), end=round(item.end - offset, 6))

    return replace(shift_times(segment), words=tuple(map(shift_times, segment.words)))
