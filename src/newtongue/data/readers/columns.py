"""Recognition of a table's columns by name, and of the unit of its time columns."""

import re
from collections.abc import Mapping
from functools import lru_cache

from newtongue.data.manifest import ReadError, SourceLocation, parse_seconds
from newtongue.data.readers.options import ReadOptions

# The column names of each field in order of priority, in lowercase and without separators.
COLUMN_ALIASES = {
    "audio": "path audio audiopath audiofilepath audiofile filename filepath file wav wavfilename wavpath recording",
    "text": "text sentence transcript transcription normalizedtext rawtext rawtranscript rawtranscription",
    "speaker": "speaker speakerid clientid speakername spk participant",
    "language": "language lang locale languagecode",
    "start": "start begin onset tmin xmin offset",
    "end": "end stop tmax xmax",
    "duration": "duration dur",
    "split": "split",
}
TIME_FIELDS = ("start", "end", "duration")
# ELAN exports `Begin Time - hh:mm:ss.ms`, `Begin Time - ss.msec` and `Begin Time - msec`.
TIME_COLUMN_PATTERN = re.compile(
    r"(?:segment|seg|utterance|utt|clip|audio)?(?:time|t)??"
    rf"(?P<alias>{'|'.join(alias for field in TIME_FIELDS for alias in COLUMN_ALIASES[field].split())})"
    r"(?:timestamp|time|offset)?(?:in)?"
    r"(?:s|secs?|seconds?|ssmsec|h*m+ss(?:ms)?"
    r"|(?P<milliseconds>ms|msecs?|millis|millisecs?|milliseconds?)|(?P<count>samples?|frames?))?"
)


@lru_cache(maxsize=64)
def match_columns(column_names: tuple[str, ...]) -> Mapping[str, str]:
    """Return the column name for each field of `COLUMN_ALIASES` that the table has."""
    names_by_alias: dict[str, str] = {}
    for name in sorted(column_names, key=_rank_column_name):
        match = _match_time_column(name)
        names_by_alias.setdefault(match["alias"] if match else _fold_column_name(name), name)
    matches = {
        field: [names_by_alias[alias] for alias in aliases.split() if alias in names_by_alias]
        for field, aliases in COLUMN_ALIASES.items()
    }
    # `offset` is the start in NeMo's manifests, but the end next to an `onset`.
    if "onset" in names_by_alias and "offset" in names_by_alias:
        matches["end"].append(names_by_alias["offset"])
    return {field: names[0] for field, names in matches.items() if names}


def find_missing_fields(columns: Mapping[str, str], options: ReadOptions) -> list[str]:
    required = ("audio", "text") if options.transcribed else ("audio",)
    return [field for field in required if field not in columns]


def require_columns(columns: Mapping[str, str], location: SourceLocation, options: ReadOptions) -> None:
    """Raise `ReadError` if `columns` lacks a required field."""
    if missing := find_missing_fields(columns, options):
        expected = " and ".join(
            f"for the {field} ({', '.join(COLUMN_ALIASES[field].split()[:4])})" for field in missing
        )
        raise ReadError(location, f"no column names found {expected}")


def parse_time_cell(value: str, field: str, column_name: str, location: SourceLocation) -> float:
    """Return `value` in seconds. A plain number has the unit that `column_name` states, by default seconds."""
    match = _match_time_column(column_name)
    assert match
    if match["count"]:
        raise ReadError(location, f"the column {column_name!r} counts {match['count']}; give the {field} in seconds")
    if not match["milliseconds"] or ":" in value:
        return parse_seconds(value, field, location)
    if re.fullmatch(r"\d{1,3},\d{3}", value):
        raise ReadError(location, f"the {field} {value!r} is ambiguous; write milliseconds without a comma")
    return parse_seconds(value, field, location) / 1000


def _fold_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache(maxsize=256)
def _match_time_column(name: str) -> re.Match[str] | None:
    return TIME_COLUMN_PATTERN.fullmatch(_fold_column_name(name))


def _rank_column_name(name: str) -> tuple[bool, int]:
    """Among the columns of one alias, a time precedes a sample count, and `start` precedes `segment_start`."""
    match = _match_time_column(name)
    return bool(match and match["count"]), len(name)
