"""Private temporary directories that the next process deletes if their owner was killed."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import filelock

PREFIX = ".newtongue-uploads-"
LOCK_FILENAME = ".lock"


class ScratchDirectory:
    """A directory under `parent`, by default the system's temporary directory, that is locked until `close`."""

    def __init__(self, parent: Path | None = None) -> None:
        parent = parent or Path(tempfile.gettempdir())
        parent.mkdir(0o700, parents=True, exist_ok=True)
        clear_scratch_directories(parent)
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        self._lock = filelock.FileLock(self.path / LOCK_FILENAME, thread_local=False)
        self._lock.acquire()

    def close(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)


def clear_scratch_directories(parent: Path) -> None:
    """Delete this user's scratch directories under `parent` whose lock the operating system has released."""
    for path in parent.glob(f"{PREFIX}*"):
        # `Timeout` is an `OSError`. An empty directory is one whose owner is about to take the lock.
        with suppress(OSError):
            is_owned = not hasattr(os, "getuid") or path.lstat().st_uid == os.getuid()
            if is_owned and not path.is_symlink() and any(path.iterdir()):
                with filelock.FileLock(path / LOCK_FILENAME, timeout=0):
                    pass
                shutil.rmtree(path)
