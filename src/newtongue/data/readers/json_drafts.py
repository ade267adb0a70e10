"""Recognition of unchanged machine drafts in the JSON Lines that `transcribe` writes."""

from collections.abc import Mapping
from typing import Any

import msgspec

from newtongue.data.drafts import has_same_characters


class _Word(msgspec.Struct):
    word: str
    confidence: float
    # Only the words of an aligned transcript, which a person wrote, have letters.
    letters: list[Any] | None = None


class _Segment(msgspec.Struct):
    text: str
    words: list[_Word]
    checked: bool = False

    @property
    def is_draft(self) -> bool:
        is_edited = self.words and not has_same_characters(self.text, (word.word for word in self.words))
        return not (self.checked or is_edited or any(word.letters is not None for word in self.words))


class _Transcript(msgspec.Struct):
    text: str
    segments: list[_Segment]
    checked: bool = False


def is_draft_record(fields: Mapping[str, Any]) -> bool:
    """Return whether the `text` of a record includes a segment that is as the model wrote it.

    Such a record holds its text three times, so an edit shows as a difference between `text` and the words.
    """
    if "segments" not in fields:
        return False
    try:
        transcript = msgspec.convert(fields, _Transcript)
    except msgspec.ValidationError:
        return False
    if transcript.checked or not has_same_characters(transcript.text, (part.text for part in transcript.segments)):
        return False
    return any(segment.is_draft for segment in transcript.segments)
