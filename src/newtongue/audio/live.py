"""Live audio, from blocks of samples or from a pipe, as mono 16 kHz blocks."""

import queue
import threading
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from newtongue.audio.file_objects import BinaryFile, check_binary_file, translate_read_errors
from newtongue.audio.io import Waveform, convert_blocks, scale_samples, validate_samples

# A two-dimensional block is (samples, channels), unless its second axis is the longer and exceeds this.
MAX_CHANNEL_COUNT = 32
# Decoded frames, typically of 20 to 100 ms. Beyond this backlog, the writer of the pipe is blocked.
MAX_QUEUED_FRAMES = 2048


def convert_sample_blocks(blocks: Iterable[NDArray[Any]], rate: int, channel: int | None) -> Iterator[Waveform]:
    """Convert blocks of any length at `rate` Hz. Each is copied at once, so the source may reuse its buffer."""

    def convert_block(block: NDArray[Any]) -> tuple[Waveform, int]:
        validate_samples(block, rate)
        if block.ndim == 1:
            block = block[:, None]
        elif block.shape[1] > max(block.shape[0], MAX_CHANNEL_COUNT):
            block = block.T
        return scale_samples(block), rate

    return convert_blocks((convert_block(block) for block in blocks if block.size), channel, "<stream>")


class PipeReader:
    """Decodes a pipe on a thread, because a recorder drops samples if its pipe fills up during inference.

    With `pcm_rate`, the pipe has headerless mono 16-bit little-endian samples at that rate.
    """

    def __init__(self, file: BinaryFile, name: str, channel: int | None = None, pcm_rate: int | None = None) -> None:
        check_binary_file(file, name)
        # None is the end of the stream. Unlike `Queue`, `SimpleQueue` may be used in a signal handler.
        self._queue: queue.SimpleQueue[Waveform | Exception | None] = queue.SimpleQueue()
        self._free_slots = threading.Semaphore(MAX_QUEUED_FRAMES)
        self._is_stopped = False
        threading.Thread(target=self._decode_file, args=(file, name, channel, pcm_rate), daemon=True).start()

    def __iter__(self) -> Iterator[Waveform]:
        """Yield all the audio that has arrived since the previous block, or else wait for some."""
        try:
            while True:
                items = [self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))]
                if frames := [item for item in items if isinstance(item, np.ndarray)]:
                    yield np.concatenate(frames)
                for item in items:
                    if item is None:
                        return
                    if isinstance(item, Exception):
                        raise item
                self._free_slots.release(len(items))
        finally:
            self.stop()
            self._free_slots.release()

    def stop(self) -> None:
        """End the stream after the audio that has already arrived."""
        self._is_stopped = True
        self._queue.put(None)

    def _decode_file(self, file: BinaryFile, name: str, channel: int | None, pcm_rate: int | None) -> None:
        try:
            with translate_read_errors(name):
                # PyAV is slow to import.
                from newtongue.audio.container import iter_pipe_frames

                # A buffered file's `read` would wait until FFmpeg's whole buffer is full.
                pipe = SimpleNamespace(read=getattr(file, "read1", file.read))
                for block in convert_blocks(iter_pipe_frames(pipe, name, pcm_rate), channel, name):
                    self._free_slots.acquire()
                    if self._is_stopped:
                        return
                    self._queue.put(block)
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)
