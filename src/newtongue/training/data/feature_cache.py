"""Decoded audio and frozen features on disk, so that memory holds only a batch."""

import shutil
import uuid
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from newtongue.distributed import get_world_size
from newtongue.filesystem import translate_write_errors


class FeatureCache:
    """One file of 16-bit values per key. Writes stop at `max_bytes`, or at half of the free disk space.

    `miss_frames` counts the frames that had to be computed, from which throughput is measured.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        with translate_write_errors(directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory, self.miss_frames = directory, 0
        used_bytes = sum(path.stat().st_size for path in directory.glob("*.frames"))
        self._free_bytes = min(max_bytes - used_bytes, shutil.disk_usage(directory).free // 2) // get_world_size()

    def read_values(self, key: str) -> NDArray[np.int16] | None:
        path = self.directory / f"{key}.frames"
        return np.fromfile(path, np.int16) if path.exists() else None

    def write_values(self, key: str, values: NDArray[np.int16]) -> None:
        if 0 < values.nbytes <= self._free_bytes:
            self._free_bytes -= values.nbytes
            temporary_path = self.directory / f"{key}.{uuid.uuid4().hex}"
            with translate_write_errors(self.directory):
                try:
                    # `ndarray.tofile` loses the errno of a failed write.
                    temporary_path.write_bytes(values.tobytes())
                    temporary_path.replace(self.directory / f"{key}.frames")
                finally:
                    temporary_path.unlink(missing_ok=True)
