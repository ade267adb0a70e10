"""TSV, CSV and JSON Lines tables with one row per utterance."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from newtongue.audio import SUFFIXES
from newtongue.data.manifest import ReadError, SourceLocation, Utterance
from newtongue.data.readers.columns import match_columns, require_columns
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.rows import MAX_HEADER_LINE, Row, find_header_index, iter_grid_rows, parse_rows
from newtongue.data.readers.textfile import JsonRecord

QUOTED_CELL_PATTERN = re.compile(r' *"((?:[^"]|"")*+)" *(?:\t|\n|\Z)')
UNQUOTED_CELL_PATTERN = re.compile(r"([^\t\n]*)[\t\n]?")


def read_delimited_table(path: Path, text: str, options: ReadOptions) -> list[Utterance]:
    """Read a TSV or CSV table. `text` is the contents of `path`."""
    lines = list(io.StringIO(text, newline=None)) or [""]
    delimiters = [max("\t,;|", key=line.count) for line in lines[:MAX_HEADER_LINE]]
    candidates = [
        [cell.strip().strip('"').strip() for cell in line.split(delimiter)]
        for line, delimiter in zip(lines, delimiters, strict=False)
    ]
    index = find_header_index(candidates, options)
    header_line, delimiter = index + 1, delimiters[index]
    body = _parse_tsv(lines, header_line) if delimiter == "\t" else _parse_csv(path, lines, header_line, delimiter)
    rows = iter_grid_rows(SourceLocation(path, header_line), candidates[index], body, options, delimiter)
    return parse_rows(path, rows, options)


def read_json_table(path: Path, records: Iterable[JsonRecord], options: ReadOptions) -> list[Utterance]:
    """Read a JSON table. Each record may use different column names."""

    def iter_rows() -> Iterator[Row]:
        for location, fields in records:
            columns = match_columns(header := tuple(fields))
            require_columns(columns, location, options)
            yield Row(location, header, {field: fields[name] for field, name in columns.items()})

    return parse_rows(path, iter_rows(), options)


def _parse_tsv(lines: list[str], header_line: int) -> Iterator[tuple[int, list[str]]]:
    """Yield `(line_number, cells)` for each row after the header.

    Common Voice does not quote cells, so with the `csv` module one unclosed `"` would consume the following rows.
    Spreadsheets do quote cells, which may then contain tabs and newlines. A cell is therefore parsed as quoted
    only if the quote is closed and does not span another row.
    """
    text, position, line_number = "".join(lines[header_line:]), 0, header_line + 1
    cells: list[str] = []
    while position < len(text) or cells:
        quoted = QUOTED_CELL_PATTERN.match(text, position)
        match = quoted if quoted and not _spans_rows(quoted[1]) else UNQUOTED_CELL_PATTERN.match(text, position)
        assert match
        cells.append(match[1].replace('""', '"') if match is quoted else match[1])
        position = match.end()
        if not match[0].endswith("\t"):
            yield line_number, cells
            line_number += 1 + sum(cell.count("\n") for cell in cells)
            cells = []


def _parse_csv(path: Path, lines: list[str], header_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield `(line_number, cells)` for each row after the header."""
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    line_number = header_line + 1
    try:
        for cells in reader:
            if any(map(_spans_rows, cells)):
                raise csv.Error
            yield line_number, cells
            line_number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise ReadError(SourceLocation(path, line_number), 'a " is never closed; close or remove it') from error


def _spans_rows(cell: str) -> bool:
    """Return whether a quoted cell has a tab or an audio file name after a newline, a sign of an unclosed quote."""
    continuation = cell.partition("\n")[2].lower()
    return "\t" in continuation or any(suffix in continuation for suffix in SUFFIXES)
