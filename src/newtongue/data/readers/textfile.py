"""Decoding of text files, and line-based parsing that records source locations."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from newtongue.data.manifest import ReadError, SourceLocation

MAX_FILE_BYTES = 10**9
BLOCK_BYTES = 2**16


class Line(NamedTuple):
    location: SourceLocation
    text: str


class JsonRecord(NamedTuple):
    location: SourceLocation
    fields: dict[str, Any]


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Return the contents of a file in UTF-8, or in UTF-16 with a byte order mark. A `.gz` file is decompressed.

    Other encodings are rejected, because a wrong guess would silently corrupt letters. `max_bytes` limits the
    decompressed size.
    """
    data = bytearray()
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                data += block
                if len(data) > max_bytes:
                    raise ReadError(path, f"contains more than {max_bytes / 10**6:g} MB of text; pass a part of it")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        location = SourceLocation(path, data.count(b"\n", 0, error.start) + 1)
        raise ReadError(location, "the file is not UTF-8; save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ReadError(path, f"the gzip data is corrupt ({error})") from error
    if "\0" in text:
        raise ReadError(path, "the file is not UTF-8 text, as it contains null bytes; save it as UTF-8")
    return text


def iter_lines(path: Path, text: str) -> Iterator[Line]:
    """Yield the non-blank lines of `text`, the contents of `path`, without surrounding whitespace."""
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield Line(SourceLocation(path, line_number), line.strip())


def read_keyed_lines(path: Path) -> dict[str, Line]:
    """Return a mapping from the first word of each line to the rest of that line."""
    lines: dict[str, Line] = {}
    for location, text in iter_lines(path, read_text(path)):
        key, value = [*text.split(maxsplit=1), ""][:2]
        if lines.setdefault(key, Line(location, value)).text != value:
            raise ReadError(location, f"duplicate key {key} with a different value")
    return lines


def parse_json_records(path: Path, text: str) -> list[JsonRecord]:
    """Return the records of JSON Lines or of one JSON array. A value that is not an object has no fields."""
    if text.lstrip().startswith("["):
        entries = enumerate(_parse_json(text, SourceLocation(path)), 1)
        values = [(SourceLocation(path, number, "entry"), value) for number, value in entries]
    else:
        values = [(location, _parse_json(line, location)) for location, line in iter_lines(path, text)]
    return [JsonRecord(location, value if isinstance(value, dict) else {}) for location, value in values]


def _parse_json(text: str, location: SourceLocation) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ReadError(location, "not JSON Lines; write one complete object per line") from error
