"""The timed units of a segment's text, between which a line or a cue may break."""

import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse, pairwise
from typing import NamedTuple

from newtongue.data.drafts import has_same_characters
from newtongue.text.marks import get_trailing_punctuation, is_opening_mark, is_punctuation, is_wide_mark
from newtongue.text.units import split_units
from newtongue.text.width import count_columns
from newtongue.transcript import Segment


class Unit(NamedTuple):
    """A word with its punctuation, or a part of one. `separator` precedes it, unless it starts a line."""

    text: str
    separator: str
    width: int
    start: float
    end: float


def apply_display_words(segment: Segment) -> Segment:
    """Return `segment` with `display_words` as its words and text, unless either was changed after recognition."""
    words, forms = segment.words, segment.display_words
    if len(forms) != len(words) or not has_same_characters(segment.text, (word.word for word in words)):
        return segment
    parts, position = list[str](), 0
    for word, form in zip(words, forms, strict=True):
        if (index := segment.text.find(word.word, position)) < 0 or not _is_form_of(form, word.word):
            return segment
        parts.append(form if parts and is_wide_mark(parts[-1][-1]) else segment.text[position:index] + form)
        position = index + len(word.word)
    displayed = tuple(replace(word, word=form) for word, form in zip(words, forms, strict=True))
    return replace(segment, text="".join(parts), words=displayed)


def list_units(segment: Segment, line_width: int) -> list[Unit]:
    """Return units of at most `line_width` columns that cover the text, in order of time.

    Text outside `segment.words` gets times in proportion to its length.
    """
    text, position = segment.text, 0
    starts: dict[int, float] = {}
    ends: dict[int, float] = {}
    for word in segment.words:
        if word.word and (index := text.find(word.word, position)) >= 0:
            position = index + len(word.word)
            starts[index], ends[position] = word.start, word.end
    anchors = sorted(({0: segment.start, len(text): segment.end} | ends | starts).items())

    units, previous_stop, time = [], 0, 0.0
    for first, stop in _iter_spans(text, line_width):
        start = next((starts[index] for index in range(first, stop) if index in starts), None)
        end = next((ends[index] for index in range(stop, first, -1) if index in ends), None)
        start = max(time, _interpolate_time(anchors, first) if start is None else start)
        time = max(start, _interpolate_time(anchors, stop) if end is None else end)
        units.append(Unit(text[first:stop], text[previous_stop:first], count_columns(text[first:stop]), start, time))
        previous_stop = stop
    return units


def _is_form_of(form: str, word: str) -> bool:
    """Return whether `form` differs from `word` only by added capitals and punctuation."""

    def fold_letters(text: str) -> str:
        # Upper case unifies `ı` with `i`, and decomposition separates the dot of `İ`.
        return "".join(filterfalse(is_punctuation, unicodedata.normalize("NFD", text.upper()).replace("\u0307", "")))

    keeps_style = all(char in form for char in word if char.isupper() or is_punctuation(char))
    return bool(form) and keeps_style and fold_letters(form) == fold_letters(word)


def _interpolate_time(anchors: Sequence[tuple[int, float]], offset: int) -> float:
    """`anchors` are sorted `(offset, time)` pairs, which include both ends of the text."""
    index = min(bisect_right(anchors, offset, key=lambda anchor: anchor[0]), len(anchors) - 1)
    (left, left_time), (right, right_time) = anchors[index - 1], anchors[index]
    return left_time + (right_time - left_time) * (offset - left) / (right - left)


def _iter_spans(text: str, line_width: int) -> Iterator[tuple[int, int]]:
    """Yield the range of each unit. No line starts with a closing mark or ends with an opening one."""
    offsets, position, is_open = list[int](), 0, False
    for token in text.split():
        position = text.index(token, position)
        for index, part in enumerate(split_units(token)):
            is_mark = get_trailing_punctuation(part) == part
            if not offsets or not (is_open or (is_mark and not is_opening_mark(part[0]))):
                offsets.append(position)
            elif is_mark and index and not is_open and is_opening_mark(part[-1]):
                # As in `。「`.
                offsets.append(position + len(part) - 1)
            is_open = is_mark and is_opening_mark(part[-1])
            position += len(part)
    for first, stop in pairwise([*offsets, len(text)]):
        yield from _split_span(text, first, stop, line_width)


def _split_span(text: str, first: int, stop: int, line_width: int) -> Iterator[tuple[int, int]]:
    """Split a range that is wider than a line, but never before a combining mark. Outer spaces are left out."""
    offsets, width, cluster_start = [first], 0, first
    for index in range(first, stop):
        character_width = count_columns(text[index])
        if character_width and unicodedata.category(text[index])[0] != "M":
            cluster_start = index
        if (width := width + character_width) > line_width and cluster_start > offsets[-1]:
            offsets.append(cluster_start)
            width = count_columns(text[cluster_start : index + 1])
    for start, end in pairwise([*offsets, stop]):
        if stripped := text[start:end].strip():
            start = text.index(stripped, start)
            yield start, start + len(stripped)
