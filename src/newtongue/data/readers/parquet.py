"""Parquet files of Hugging Face datasets, with embedded audio or audio paths."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.parquet

from newtongue.audio import EmbeddedAudio
from newtongue.data.manifest import ReadError, SourceLocation, Utterance
from newtongue.data.readers.columns import match_columns, require_columns
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.rows import Row, parse_rows
from newtongue.filesystem import translate_write_errors

BATCH_SIZE = 64


class _AudioSpool:
    """An anonymous temporary file of encoded audio. Training needs random access, which Parquet does not offer."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append_audio(self, name: str, data: bytes) -> EmbeddedAudio:
        offset = self._file.seek(0, os.SEEK_END)
        with translate_write_errors(tempfile.gettempdir()):
            self._file.write(data)
            self._file.flush()
        return EmbeddedAudio(name, partial(self._read_bytes, offset, len(data)))

    def _read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


def read_parquet(path: Path, options: ReadOptions) -> list[Utterance]:
    try:
        return parse_rows(path, _iter_rows(path, options), options)
    except pyarrow.ArrowException as error:
        raise ReadError(path, f"the Parquet file is corrupt or truncated ({error})") from error


def _iter_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    spool = _AudioSpool()
    with pyarrow.parquet.ParquetFile(path) as file:
        columns = match_columns(header := tuple(file.schema_arrow.names))
        # The first column of embedded audio takes precedence over a path column, whatever its name.
        for column in file.schema_arrow:
            if pyarrow.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
                columns = {**columns, "audio": column.name}
                break
        require_columns(columns, SourceLocation(path), options)
        batches = file.iter_batches(BATCH_SIZE, columns=list(columns.values()))
        for row_number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            cells, embedded = {field: record[name] for field, name in columns.items()}, None
            if isinstance(cells["audio"], bytes):
                cells["audio"] = {"bytes": cells["audio"]}
            audio = cells["audio"]
            if isinstance(audio, dict) and audio.get("bytes"):
                embedded = spool.append_audio(f"{row_number}-{Path(audio.get('path') or 'audio').name}", audio["bytes"])
            yield Row(SourceLocation(path, row_number, "row"), header, cells, embedded)
