"""Selection between progress bars and log lines."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

from newtongue.distributed import get_rank
from newtongue.progress import ProgressCallback


@contextmanager
def show_progress(quiet: bool) -> Iterator[ProgressCallback | None]:
    """Yield the `progress` argument of `Model.add` or `Model.adapt`, and restore the terminal on exit.

    The value is None, which makes the library log plain lines, unless this is rank 0 on an interactive terminal.
    """
    if not quiet and get_rank() == 0 and sys.stderr.isatty():
        from newtongue.cli.progress_display import ProgressDisplay

        with closing(ProgressDisplay()) as display:
            yield display if display.console.is_interactive else None
    else:
        yield None
