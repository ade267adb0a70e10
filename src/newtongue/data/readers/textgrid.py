"""Praat TextGrid files, in the long and the short text format."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from newtongue.data.manifest import ReadError, SourceLocation
from newtongue.data.readers.annotations import AnnotationFile, Span, Tier
from newtongue.data.readers.textfile import read_text
from newtongue.data.readers.trigraphs import decode_trigraphs

INTERVAL_TIER = "IntervalTier"
# Praat reads only quoted strings and free-standing numbers. Everything else is a comment, as is a line after `!`.
# praatio's parser is not used, because it drops minus signs, rejects exponents and leaves some quotes doubled.
TOKEN_PATTERN = re.compile(
    r'"((?:[^"]|"")*+)"|([-+]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d{1,2})?)(?!\S)|!.*|\[[^\]\n]{0,20}\]|[^\s"=]+'
)


def parse_textgrid(path: Path) -> dict[str, Any]:
    """Return the file as the dictionary that praatio writes. Labels keep their trigraphs."""
    with path.open("rb") as file:
        is_binary = file.read(12) == b"ooBinaryFile"
    text = "" if is_binary else re.sub(r"\r\n?", "\n", read_text(path))
    tokens = _iter_tokens(text)

    def read_value[T](expected_type: type[T]) -> T:
        position, value = next(tokens, (len(text), None))
        if not isinstance(value, expected_type):
            location = SourceLocation(path, text.count("\n", 0, position) + 1)
            expected = "a number" if expected_type is float else "a quoted text"
            raise ReadError(location, f"the TextGrid is malformed or truncated: expected {expected}")
        return value

    if not re.search(r'"ooTextFile[^"]*"[^"]*"TextGrid"', text[:200]):
        raise ReadError(path, "not a TextGrid in text format; in Praat, use Save as text file")
    read_value(str), read_value(str)
    grid: dict[str, Any] = {"xmin": read_value(float), "xmax": read_value(float), "tiers": []}
    for _ in range(0 if "<absent>" in text[:300] else int(read_value(float))):
        tier: dict[str, Any] = {"class": read_value(str), "name": read_value(str)}
        tier |= {"xmin": read_value(float), "xmax": read_value(float)}
        types = (float, float, str) if tier["class"] == INTERVAL_TIER else (float, str)
        tier["entries"] = [tuple(map(read_value, types)) for _ in range(int(read_value(float)))]
        grid["tiers"].append(tier)
    if surplus := next(tokens, None):
        location = SourceLocation(path, text.count("\n", 0, surplus[0]) + 1)
        raise ReadError(location, "the TextGrid is malformed: it has more tiers or intervals than its sizes declare")
    return grid


def read_textgrid(path: Path) -> AnnotationFile:
    """Read the interval tiers. Point tiers are ignored."""
    grid, tiers = parse_textgrid(path), []
    for tier in grid["tiers"]:
        if tier["class"] == INTERVAL_TIER:
            # ELAN exports tier names as `tx@A`, and the Montreal Forced Aligner as `A - words`.
            kind, _, speaker = tier["name"].partition("@")
            if " - " in kind:
                speaker, _, kind = kind.partition(" - ")
            spans = [Span(start, end, decode_trigraphs(label).strip()) for start, end, label in tier["entries"]]
            tiers.append(Tier(tier["name"], spans, speaker, kind))
    return AnnotationFile(path, tiers, time_domain=(grid["xmin"], grid["xmax"]))


def _iter_tokens(text: str) -> Iterator[tuple[int, str | float]]:
    """Yield the position and value of each string and number."""
    for match in TOKEN_PATTERN.finditer(text):
        if match[1] is not None:
            yield match.start(), match[1].replace('""', '"')
        elif match[2]:
            yield match.start(), float(match[2])
