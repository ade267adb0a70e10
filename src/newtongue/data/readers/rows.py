"""Tables with one row per utterance, independent of the file format."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from newtongue.audio import EmbeddedAudio, Recording
from newtongue.data.manifest import ReadError, SourceLocation, Utterance
from newtongue.data.readers.columns import find_missing_fields, match_columns, parse_time_cell, require_columns
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.paths import AudioPathResolver
from newtongue.data.readers.splits import UNASSIGNED_SPLIT, parse_split_cell
from newtongue.errors import AudioError

logger = logging.getLogger(__name__)

MAX_HEADER_LINE = 20
# What pandas and spreadsheets write for a missing value. `nan`, `NA` and `null` are words in some languages.
MISSING_VALUES = frozenset(("NaN", "<NA>", "N/A", "#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!"))
# The table of a Common Voice Spontaneous Speech release.
SPONTANEOUS_SPEECH_PATTERN = re.compile(r"ss-corpus-(?P<language>[\w-]+)\.tsv")
DURATION_TOLERANCE_SECONDS = 0.1
# The most context that a dataset is expected to keep around an embedded clip.
MAX_PADDING_SECONDS = 2.0


class Row(NamedTuple):
    """One row of a table. `cells` is keyed by the fields of `COLUMN_ALIASES`, and `header` names every column."""

    location: SourceLocation
    header: tuple[str, ...]
    cells: dict[str, Any]
    embedded: EmbeddedAudio | None = None


def find_header_index(candidates: Sequence[Sequence[str]], options: ReadOptions) -> int:
    """Return the index of the first candidate row that lacks the fewest required columns.

    A title such as `Recording` is also a column name, so a candidate with several known names takes precedence.
    """

    def rank_candidate(index: int) -> tuple[int, bool]:
        columns = match_columns(tuple(candidates[index]))
        return len(find_missing_fields(columns, options)), len(columns) < 2

    return min(range(len(candidates)), key=rank_candidate)


def iter_grid_rows(
    header_location: SourceLocation,
    column_names: Sequence[str],
    body: Iterable[tuple[int, Sequence[str]]],
    options: ReadOptions,
    delimiter: str = "",
) -> Iterator[Row]:
    """Yield the `(line_number, cells)` rows of `body`, except empty rows and repetitions of the header.

    With a `delimiter`, a cell beyond the last named column is an error, as it comes from an unquoted delimiter.
    """
    header = tuple(column_names)
    while header and not header[-1]:
        header = header[:-1]
    columns = match_columns(header)
    require_columns(columns, SourceLocation(header_location.path), options)
    for name in columns.values():
        if header.count(name) > 1:
            raise ReadError(header_location, f"two columns are named {name!r}; rename one")
    indices = {field: header.index(name) for field, name in columns.items()}
    for line_number, raw_cells in body:
        cells = tuple(cell.strip() for cell in raw_cells)
        if not any(cells) or cells[: len(header)] == header:
            continue
        location = SourceLocation(header_location.path, line_number, header_location.unit)
        if delimiter and any(cells[len(header) :]):
            raise ReadError(
                location,
                f"{len(cells)} cells under {len(header)} column names; "
                f"enclose a transcript that contains {delimiter!r} in double quotes",
            )
        yield Row(location, header, {field: cells[i] if i < len(cells) else "" for field, i in indices.items()})


def parse_rows(path: Path, rows: Iterable[Row], options: ReadOptions) -> list[Utterance]:
    """Return the utterances of the table at `path`."""
    # Paths are relative to the table, to Common Voice's audio directories or to the working directory.
    resolver = AudioPathResolver(path.parent, path.parent / "clips", Path(), path.parent / "audios")
    rows = list(rows)
    utterances = options.collect_utterances(rows, lambda row: [_parse_row(row, resolver)])
    utterances = _resolve_intervals(utterances, rows[0].header if rows else (), options)
    if match := SPONTANEOUS_SPEECH_PATTERN.fullmatch(path.name):
        # Its language column has a display name, and some releases leave the split of an unassigned row empty.
        default_split = UNASSIGNED_SPLIT if any(utterance.split for utterance in utterances) else ""
        return [replace(item, language=match["language"], split=item.split or default_split) for item in utterances]
    # Passing a table with a single split selects that split explicitly, so its rows must not be filtered out.
    if len(splits := {utterance.split for utterance in utterances}) == 1 and splits.isdisjoint(("", UNASSIGNED_SPLIT)):
        return [replace(utterance, split="") for utterance in utterances]
    return utterances


def _format_cell(value: Any, field: str, location: SourceLocation) -> str:
    """Return a value of any table format as a string, which is empty for a missing value."""
    # Hugging Face datasets store audio as a struct of path and bytes.
    if field == "audio" and isinstance(value, dict):
        value = value.get("path")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if field == "text" and isinstance(value, bool | bytes | dict | list):
        raise ReadError(location, f"the text is a {type(value).__name__}; expected a string")
    text = str(value).strip()
    return "" if text in MISSING_VALUES else text


def _parse_row(row: Row, resolver: AudioPathResolver) -> Utterance:
    location, header, values, embedded = row
    cells = {field: _format_cell(value, field, location) for field, value in values.items()}
    if not embedded and not cells["audio"]:
        raise ReadError(location, "the row names no audio file")

    def parse_time(field: str) -> float:
        return parse_time_cell(cells[field], field, match_columns(header)[field], location)

    times = {field: parse_time(field) for field in ("start", "end") if cells.get(field)}
    # Defaulting to 0 would silently pair the transcript with all the audio before `end`.
    if "start" in cells and list(times) == ["end"]:
        raise ReadError(location, f"the start is empty but the end is {cells['end']}; use 0 for the start of the file")
    # A duration without a start describes the whole file, and is ignored.
    if list(times) == ["start"] and cells.get("duration"):
        times["end"] = times["start"] + parse_time("duration")
    path = location.path if embedded else resolver.resolve_path(cells["audio"], location)
    recording = Recording(path, times.get("start", 0.0), times.get("end"), embedded=embedded)
    text, speaker, language, split = (cells.get(field, "") for field in ("text", "speaker", "language", "split"))
    return Utterance(recording, text, location, speaker, language, parse_split_cell(split))


def _resolve_intervals(utterances: list[Utterance], header: tuple[str, ...], options: ReadOptions) -> list[Utterance]:
    """Drop the times of clips that are already cut, and reject rows that share a file without times to divide it."""
    groups: dict[tuple[Path, EmbeddedAudio | None], list[Utterance]] = {}
    for utterance in utterances:
        groups.setdefault((utterance.audio.path, utterance.audio.embedded), []).append(utterance)
    columns = match_columns(header)
    has_start = "start" in columns
    # If no column can hold times, the rows are alternative transcripts, which `check` can still inspect.
    keeps_alternatives = options.errors is not None and not has_start and "end" not in columns
    keeps_alternatives &= set(header) <= set(columns.values())

    def is_timed(audio: Recording) -> bool:
        return audio.end is not None and (has_start or audio.start > 0)

    def resolve_group(group: list[Utterance]) -> list[Utterance]:
        audio = group[0].audio
        if len(group) == 1:
            return [replace(group[0], audio=replace(audio, start=0.0, end=None))] if _is_precut(audio) else group
        untimed = [item for item in group if _fold_text(item.text) and not is_timed(item.audio)]
        if other := next((item for item in untimed if _fold_text(item.text) != _fold_text(untimed[0].text)), None):
            error = ReadError(
                other.location,
                f"{audio.path.name} has another transcript in {other.location.unit} {untimed[0].location.line}, and "
                f"no start and end were recognized (the columns are {', '.join(map(repr, header))}); "
                "give times in columns named start and end, or keep one row for the file",
            )
            if not keeps_alternatives:
                raise error
            logger.warning("%s. Until then, add and evaluate refuse this table", error)
        return group

    resolved = {item.location: item for item in options.collect_utterances(groups.values(), resolve_group)}
    return [resolved[utterance.location] for utterance in utterances if utterance.location in resolved]


def _fold_text(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", text).casefold()))


def _is_precut(audio: Recording) -> bool:
    """Return whether the file holds only its interval, whose times then refer to an original recording."""
    if audio.end is None:
        return audio.embedded is not None
    if audio.embedded is None and audio.start <= 2 * DURATION_TOLERANCE_SECONDS:
        return False
    try:
        file_seconds = audio.read_info().seconds
    except AudioError:
        # The error is reported, with the other undecodable clips, when the audio is used.
        return False
    extra_seconds = file_seconds - (audio.end - audio.start)
    if audio.embedded is None:
        return abs(extra_seconds) <= DURATION_TOLERANCE_SECONDS
    return extra_seconds <= MAX_PADDING_SECONDS or audio.end > file_seconds + DURATION_TOLERANCE_SECONDS
