"""Measuring a subprocess's time and memory, and printing Markdown tables. Requires Linux or macOS."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

# `ru_maxrss` is in bytes on macOS, and in kilobytes on Linux.
RSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


@dataclass(frozen=True)
class ProcessResult:
    """`seconds` is wall-clock time, and `megabytes` is the peak resident set size."""

    output: str
    seconds: float
    megabytes: float

    @property
    def json(self):
        return json.loads(self.output)


def run_python(*arguments) -> ProcessResult:
    start_time, command = time.monotonic(), [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"exit status {os.waitstatus_to_exitcode(status)}: {' '.join(command)}")
    return ProcessResult(output, time.monotonic() - start_time, usage.ru_maxrss / RSS_UNITS_PER_MEGABYTE)


def run_newtongue(*arguments) -> ProcessResult:
    return run_python("-m", "newtongue", *arguments)


def run_peer(*arguments) -> ProcessResult:
    return run_python(Path(__file__).with_name("peer.py"), *arguments)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    """Print and flush a row, so that a long benchmark shows partial results."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_percent(fraction):
    return f"{100 * fraction:.1f}"
