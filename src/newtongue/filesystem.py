"""Users' paths, and file writes that survive a crash or a full disk."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from newtongue.errors import WriteError

# Only writes fail with these, so `translate_write_errors` may enclose code that also reads.
WRITE_ERRNOS = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS})


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading `~` expanded. Unlike `Path.expanduser`, accept a name such as `~draft.wav`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def translate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Raise a `WriteError` for `path` if the disk is full or read-only. A failed `write` names no file by itself."""
    try:
        yield
    except OSError as error:
        if isinstance(error, WriteError) or error.errno not in WRITE_ERRNOS:
            raise
        raise WriteError(error.errno, error.strerror, os.fspath(path)) from error


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to a temporary file and rename it, so that `path` never has partial contents."""
    temporary_path = path.with_name(f"{path.name}.partial")
    try:
        with translate_write_errors(path):
            with temporary_path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
    except OSError:
        with suppress(OSError):
            temporary_path.unlink()
        raise
