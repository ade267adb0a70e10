"""The entry point: argument parsing, logging, and the mapping from exceptions to exit statuses."""

import atexit
import gc
import io
import logging
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TextIO

from newtongue.cli import adapt, add, align, check, demo, evaluate, export, manage, search, serve, transcribe
from newtongue.cli.common import EXIT_ERROR
from newtongue.errors import NewtongueError, WriteError
from newtongue.filesystem import translate_write_errors
from newtongue.version import __version__

logger = logging.getLogger("newtongue")

EXIT_BROKEN_PIPE = 1
EXIT_INTERRUPTED = 130
STANDARD_OUTPUT = "standard output"


class _StderrHandler(logging.StreamHandler[TextIO]):
    """Looks up `sys.stderr` for each record, because the progress display replaces it to print above its bars."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def create_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="newtongue",
        description="Add a language to a frozen speech model in minutes, and keep its existing languages.",
        epilog="Start with: newtongue demo",
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=f"newtongue {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for register_command in (
        demo.register_demo,
        check.register_check,
        add.register_add,
        adapt.register_adapt,
        transcribe.register_transcribe,
        transcribe.register_identify,
        search.register_search,
        align.register_align,
        evaluate.register_evaluate,
        serve.register_serve,
        export.register_report,
        export.register_export,
        manage.register_info,
        manage.register_remove,
        manage.register_erase,
        manage.register_undo,
    ):
        register_command(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Without `argv`, also configure the process's garbage collector."""
    start_time = time.monotonic()
    if argv is None:
        _configure_garbage_collector()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = create_parser().parse_args(argv, Namespace(start_time=start_time))
    log_handler = _StderrHandler()
    logger.addHandler(log_handler)
    logger.setLevel(logging.WARNING if arguments.quiet else logging.INFO)
    try:
        return _run_command(arguments)
    finally:
        logger.removeHandler(log_handler)


def _configure_garbage_collector() -> None:
    # Traversing PyTorch's objects, at import and at exit, takes most of a second.
    gc.set_threshold(100_000)
    # Triton, which PyTorch's optimizers import, reports each uncollected object as a leak.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())


def _run_command(arguments: Namespace) -> int:
    try:
        # The library names each file that it fails to write, which leaves only what is printed.
        with translate_write_errors(STANDARD_OUTPUT):
            status = arguments.handler(arguments) or 0
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        _discard_standard_output()
        return EXIT_BROKEN_PIPE
    except (NewtongueError, OSError) as error:
        if isinstance(error, WriteError) and error.filename == STANDARD_OUTPUT:
            _discard_standard_output()
        print(f"newtongue: {error}", file=sys.stderr)
        return EXIT_ERROR
    except RuntimeError as error:
        import torch

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        print("newtongue: the GPU ran out of memory; free some, or add --device cpu", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        hint = "; run the same command to resume" if arguments.command in ("add", "adapt", "search") else ""
        print(f"newtongue: interrupted{hint}", file=sys.stderr)
        return EXIT_INTERRUPTED


def _discard_standard_output() -> None:
    """After a failed write, keep Python from raising again when it flushes stdout at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
