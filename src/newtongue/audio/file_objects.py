"""Encoded audio in bytes or in a binary file object, for decoders that open their input several times."""

import io
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Protocol

from newtongue.errors import AudioError

# A longer copy of an unseekable file moves to a temporary file, which has no name and so cannot outlive the process.
MAX_MEMORY_BYTES = 256 * 2**20


class BinaryFile(Protocol):
    def read(self, size: int = ..., /) -> bytes: ...


def get_file_name(file: object) -> str:
    """Return the name of a file object for transcripts and messages."""
    name = getattr(file, "name", None)
    return os.fspath(name) if name and isinstance(name, str | os.PathLike) else "<file>"


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Raise `AudioError` for any exception of a caller's file object, whose classes depend on its library."""
    try:
        yield
    except AudioError:
        raise
    except Exception as error:
        raise AudioError(f"{name}: cannot be read ({error})") from error


def check_binary_file(file: BinaryFile, name: str) -> None:
    """Raise `AudioError` unless `file` is open for reading bytes."""
    with translate_read_errors(name):
        if not isinstance(file.read(0), bytes):
            raise AudioError(f"{name}: read() does not return bytes; open the file in mode 'rb'")


class SharedFile:
    """Gives any number of readers, on any threads, their own position in one file.

    A seekable file is read in place, from its start, and keeps its position. Any other is copied to its end at once.
    """

    def __init__(self, file: BinaryFile, name: str) -> None:
        self.name, self._lock = name, threading.Lock()
        self._file: Any = file
        self._error: Exception | None = None
        check_binary_file(file, name)
        with translate_read_errors(name):
            if not getattr(file, "seekable", lambda: False)():
                self._file = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                shutil.copyfileobj(file, self._file)
            with self._preserve_position():
                self._file.seek(0, os.SEEK_END)
                self.size: int = self._file.tell()

    def open_reader(self) -> BinaryIO:
        return io.BufferedReader(_Reader(self))

    def read_bytes(self, position: int, size: int) -> bytes:
        """Return no bytes after an error, which `defer_errors` raises: libsndfile's callbacks cannot raise."""
        try:
            with self._preserve_position():
                self._file.seek(position)
                return self._file.read(size)
        except Exception as error:
            self._error = error
            return b""

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        """Raise `AudioError` on exit if a read has failed, in place of whatever the decoder made of the short read."""
        try:
            yield
        except AudioError:
            if self._error is None:
                raise
        if self._error is not None:
            with translate_read_errors(self.name):
                raise self._error

    @contextmanager
    def _preserve_position(self) -> Iterator[None]:
        with self._lock:
            position = self._file.tell()
            yield
            self._file.seek(position)


class _Reader(io.RawIOBase):
    def __init__(self, file: SharedFile) -> None:
        # FFmpeg uses the suffix of `name` to detect formats that have no signature.
        self._file, self._position, self.name = file, 0, file.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Buffer, /) -> int:
        view = memoryview(buffer)
        data = self._file.read_bytes(self._position, len(view)) if self._position < self._file.size else b""
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
