"""Excel and OpenDocument workbooks."""

import datetime
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from newtongue.data.manifest import ReadError, SourceLocation, Utterance
from newtongue.data.readers.columns import TIME_FIELDS, find_missing_fields, match_columns
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.rows import MAX_HEADER_LINE, Row, find_header_index, iter_grid_rows, parse_rows
from newtongue.data.readers.splits import SPLIT_ALIASES

logger = logging.getLogger(__name__)


def read_spreadsheet(path: Path, options: ReadOptions) -> list[Utterance]:
    """Read every visible sheet that has the required columns. A sheet named `train` or `test` is that split."""
    sheets = _load_sheets(path)
    indices = {name: find_header_index(cells[:MAX_HEADER_LINE], options) for name, cells in sheets.items()}
    # Without any table, the first sheet is read so that the error names its missing columns.
    names = [
        name for name, index in indices.items() if not find_missing_fields(match_columns(sheets[name][index]), options)
    ] or list(sheets)[:1]
    if skipped_names := [name for name in sheets if name not in names]:
        logger.info("%s: skipped the sheets without the required columns: %s", path, ", ".join(skipped_names))

    def iter_rows() -> Iterator[Row]:
        for name in names:
            cells, index = sheets[name], indices[name]
            location = SourceLocation(path / name if len(sheets) > 1 else path, index + 1, "row")
            rows = list(iter_grid_rows(location, cells[index], enumerate(cells[index + 1 :], index + 2), options))
            _reject_ambiguous_times(rows)
            for row in rows:
                row.cells.setdefault("split", SPLIT_ALIASES.get(name.strip().lower(), ""))
                yield row

    return parse_rows(path, iter_rows(), options)


def _load_sheets(path: Path) -> dict[str, list[tuple[str, ...]]]:
    """Return the rows of each visible, non-empty worksheet, by sheet name."""
    try:
        # A file object is identified by its contents, so the suffix may have any letter case.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = {
                sheet.name: workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for sheet in workbook.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
            }
    except CalamineError as error:
        raise ReadError(path, f"cannot be read as a workbook ({error}); save it as .xlsx with no password") from error
    return {name: [tuple(map(_format_value, row)) for row in rows] for name, rows in sheets.items() if rows}


def _format_value(value: Any) -> str:
    """Return a cell as a CSV export would write it: `7` for the float 7.0, and a time as `h:mm:ss`."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:02g}"
    return str(value).strip()


def _reject_ambiguous_times(rows: list[Row]) -> None:
    """Raise `ReadError` if every time is a whole minute: a spreadsheet stores a typed `1:23` as 1 h 23 min."""
    times = [(row, value) for row in rows for field in TIME_FIELDS if (value := row.cells.get(field, "")).strip("0:")]
    if times and all(value.count(":") == 2 and value.endswith(":00") for _, value in times):
        row, value = times[0]
        raise ReadError(
            row.location,
            f"the time {value} is ambiguous, as a spreadsheet reads m:ss as h:mm; use seconds (83.5) or 0:01:23.5",
        )
