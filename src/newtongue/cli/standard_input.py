"""AUDIO arguments that are pipes: `-` for standard input, a named pipe, or a shell's `<(command)`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from newtongue.errors import DataError
from newtongue.filesystem import expand_path

STANDARD_INPUT_ARGUMENT = "-"
# Transcripts and output files are named after it.
STANDARD_INPUT_NAME = "stdin"


def open_audio_arguments(arguments: Sequence[str]) -> list[Any]:
    """Return `arguments` with each pipe replaced by a `Recording` of its contents."""
    from newtongue.audio import Recording

    if arguments.count(STANDARD_INPUT_ARGUMENT) > 1:
        raise DataError(f"standard input can be read only once; give {STANDARD_INPUT_ARGUMENT} once")
    return [
        Recording.from_file(*open_input(argument))
        if argument == STANDARD_INPUT_ARGUMENT or expand_path(argument).is_fifo()
        else argument
        for argument in arguments
    ]


def open_input(argument: str) -> tuple[BinaryIO, str]:
    """Return an AUDIO argument as a file object, with its name.

    The file is unbuffered, because Python aborts at exit if another thread is waiting in a buffered read.
    """
    if argument != STANDARD_INPUT_ARGUMENT:
        return expand_path(argument).open("rb", buffering=0), str(Path(argument))
    if sys.stdin is None or sys.stdin.isatty():
        raise DataError(f"standard input is a terminal or is closed; pipe audio to {STANDARD_INPUT_ARGUMENT}")
    return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer), STANDARD_INPUT_NAME
