"""A person's edits to a document's lines, with optimistic concurrency control."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace as replace_word
from difflib import SequenceMatcher
from itertools import accumulate, groupby, pairwise
from typing import Annotated

import msgspec
from msgspec.structs import asdict, replace

from newtongue.data import validate_label
from newtongue.errors import DataError
from newtongue.storage.document_schema import Document, Line
from newtongue.text.units import split_units
from newtongue.transcript import Word

MAX_TEXT_LENGTH = 5000
MAX_NAME_LENGTH = 200
MIN_LINE_SECONDS = 0.02
# Below this mean duration per word, new words take time from their neighbors.
MIN_WORD_SECONDS = 0.08

type Identifier = Annotated[str, msgspec.Meta(pattern=r"^[\w-]{1,40}$")]
type Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_LENGTH)]
type Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)]


class LineContent(msgspec.Struct):
    """The fields of a `Line` that a client sets. `words` are the last known ones, which may not match `text`."""

    start: Annotated[float, msgspec.Meta(ge=0)]
    end: float
    text: Text
    language: Name = ""
    speaker: Name = ""
    checked: bool = False
    draft: Text | None = ""
    words: tuple[Word, ...] = ()
    channel: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Edit(msgspec.Struct):
    """Sets the line `id` to `line`, or deletes it, if its version is in `bases`. `None` stands for an absent line.

    `bases` has several entries if the client does not know which of its earlier edits arrived.
    """

    id: Identifier
    version: Identifier
    bases: list[str | None]
    line: LineContent | None


class ConflictError(DataError):
    """Another client has changed some lines. `lines` maps their identifiers to their stored state."""

    def __init__(self, lines: dict[str, Line | None]) -> None:
        super().__init__("the line was changed in another tab")
        self.lines = lines


def apply_edits(document: Document, edits: Sequence[Edit]) -> Document:
    """Apply all of `edits`, or raise `ConflictError`. Repeating an edit has no effect."""
    lines = {line.id: line for line in document.lines}
    conflicts: dict[str, Line | None] = {}
    for edit in edits:
        previous = lines.get(edit.id)
        version = previous.version if previous else None
        if version == (edit.version if edit.line else None):
            continue
        if version not in edit.bases:
            conflicts[edit.id] = previous
        elif edit.line:
            lines[edit.id] = _create_line(edit, edit.line, previous, document.duration)
        else:
            del lines[edit.id]
    if conflicts:
        raise ConflictError(conflicts)
    return replace(document, lines=tuple(lines.values()))


def estimate_words(line: Line) -> tuple[Word, ...]:
    """Return a word of positive duration inside the line for each word of its text.

    Words that are in `line.words` keep their confidence and, where there is room, their times. The others get
    confidence 1, and share the time between their neighbors in proportion to their lengths.
    """
    texts = [unit for word in line.text.split() for unit in split_units(word)]
    known = [word for word in line.words if line.start <= word.start < word.end <= line.end]
    matches: list[Word | None] = [None] * len(texts)
    matcher = SequenceMatcher(None, [word.word for word in known], texts, autojunk=False)
    for old_index, new_index, size in matcher.get_matching_blocks():
        matches[new_index : new_index + size] = known[old_index : old_index + size]
    words = [match or Word(text, 0.0, 0.0, 1.0) for text, match in zip(texts, matches, strict=True)]
    runs = [list(run) for is_new, run in groupby(range(len(texts)), lambda index: not matches[index]) if is_new]
    for run in runs:
        first, stop = run[0], run[-1] + 1
        while True:
            # A neighbor that is itself new has no times yet, so the interval grows past it.
            while stop < len(words) and not words[stop].end:
                stop += 1
            start = words[first - 1].end if first else line.start
            end = words[stop].start if stop < len(words) else line.end
            if end - start >= MIN_WORD_SECONDS * (stop - first) or stop - first == len(words):
                break
            first, stop = max(0, first - 1), min(len(words), stop + 1)
        offsets = [0, *accumulate(len(word.word) + 1 for word in words[first:stop])]
        times = [round(start + (end - start) * offset / offsets[-1], 3) for offset in offsets]
        for index, (word_start, word_end) in enumerate(pairwise(times), first):
            words[index] = replace_word(words[index], start=word_start, end=word_end)
    return tuple(words)


def normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _create_line(edit: Edit, content: LineContent, previous: Line | None, duration: float) -> Line:
    start, end = round(content.start, 3), round(min(content.end, duration), 3)
    if end - start < MIN_LINE_SECONDS:
        raise DataError(f"a line from {content.start:g} s to {content.end:g} s is empty, or outside the recording")
    line = replace(
        Line(id=edit.id, version=edit.version, **asdict(content)),
        start=start,
        end=end,
        text=normalize_text(content.text),
        draft=content.draft and normalize_text(content.draft),
        speaker=normalize_text(content.speaker),
        language=content.language and validate_label(content.language),
    )
    if previous and (line.text, start, end) == (previous.text, previous.start, previous.end):
        return replace(line, words=previous.words, task=previous.task)
    return replace(line, words=estimate_words(line) if line.words else (), task="align" if line.text else None)
