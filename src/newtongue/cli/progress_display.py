"""Progress bars for `add` and `adapt`."""

import time
from dataclasses import dataclass

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from newtongue.progress import (
    AudioEncoded,
    FinalizationStarted,
    PlanCreated,
    ProgressEvent,
    StepCompleted,
    ValidationCompleted,
    format_duration,
)

BAR_WIDTH = 20
# Rendering holds the GIL, which the training loop also needs.
REFRESHES_PER_SECOND = 2


@dataclass
class _Bar:
    fraction: float = 0.0
    position: str = ""
    validation: str = ""


class ProgressDisplay:
    """A `ProgressCallback` that draws on stderr until `close`. Other writes to `sys.stderr` appear above the bars.

    An event only updates the state. A background thread renders it, so the cost per training step is negligible.
    """

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bars: dict[str, _Bar] = {}
        self._sample_lines: tuple[str, ...] = ()
        self._end_time: float | None = None
        self._is_finalizing = False
        self._live = Live(
            console=self.console,
            get_renderable=self._render_state,
            refresh_per_second=REFRESHES_PER_SECOND,
            redirect_stdout=False,
        )

    def __call__(self, event: ProgressEvent) -> None:
        self._end_time = time.monotonic() + event.remaining_seconds
        self._is_finalizing = isinstance(event, FinalizationStarted)
        match event:
            case PlanCreated():
                self.console.print(str(event))
            case AudioEncoded():
                encoded, total = map(format_duration, (event.audio_seconds, event.total_audio_seconds))
                fraction = event.audio_seconds / event.total_audio_seconds if event.total_audio_seconds else 1.0
                self._bars["encoding"] = _Bar(min(fraction, 1.0), f"{encoded} of {total} of audio")
            case StepCompleted():
                bar = self._bars.setdefault(event.stage, _Bar())
                bar.fraction, bar.position = event.stage_fraction, f"step {event.step}"
            case ValidationCompleted():
                rates = ", ".join(f"{language} {rate:.1%}" for language, rate in event.error_rates.items())
                self._bars.setdefault(event.stage, _Bar()).validation = f"{event.metric}: {rates}"
                if event.reference:
                    self._sample_lines = (f"  reference:  {event.reference}", f"  hypothesis: {event.hypothesis}")
        # Starting at the first event leaves the terminal to the hub client's download bars until then.
        if not self._live.is_started:
            self._live.start(refresh=True)

    def close(self) -> None:
        """Draw the final state without the time estimate, and restore the cursor and `sys.stderr`."""
        self._end_time = None
        self._live.stop()

    def _render_state(self) -> Group:
        table = Table.grid(padding=(0, 1), expand=True)
        table.add_column(no_wrap=True)
        table.add_column(width=BAR_WIDTH)
        table.add_column(width=len("100%"), justify="right")
        table.add_column(no_wrap=True, ratio=1)
        # The copy lets the training thread add a bar during rendering.
        for name, bar in self._bars.copy().items():
            details = ", ".join(filter(None, (bar.position, bar.validation)))
            table.add_row(Text(name), ProgressBar(1.0, bar.fraction), f"{bar.fraction:.0%}", Text(details))
        lines = list(self._sample_lines)
        if (end_time := self._end_time) is not None:
            prefix = "finalizing the model, " if self._is_finalizing else ""
            lines.append(f"{prefix}{format_duration(end_time - time.monotonic())} left")
        return Group(table, *(Text(line, no_wrap=True, overflow="ellipsis") for line in lines))
