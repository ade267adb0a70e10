"""Typed progress events of `add` and `adapt`, and the default consumer, which logs them."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class ProgressEvent:
    """Base class. `remaining_seconds` is the current estimate for the whole run. `str` gives one line of text."""

    elapsed_seconds: float
    remaining_seconds: float

    @property
    def run_fraction(self) -> float:
        """The estimated fraction of the whole run that is complete."""
        return self.elapsed_seconds / max(self.elapsed_seconds + self.remaining_seconds, 1e-9)


@dataclass(frozen=True)
class StageEstimate:
    name: str
    steps: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class PlanCreated(ProgressEvent):
    """The plan for the remaining work, at the start or, if `is_revision`, after the throughput has changed.

    `audio_seconds` includes augmented copies. `encode_speed` is in seconds of audio per second.
    """

    is_revision: bool
    audio_seconds: float
    encode_speed: float
    stages: tuple[StageEstimate, ...]
    finalize_seconds: float

    def __str__(self) -> str:
        parts = [f"{stage.name} {stage.steps} steps ({format_duration(stage.seconds)})" for stage in self.stages]
        if self.audio_seconds:
            audio, duration = map(format_duration, (self.audio_seconds, self.audio_seconds / self.encode_speed))
            parts.insert(0, f"encode {audio} of audio at {self.encode_speed:.0f}× real time ({duration})")
        parts.append(f"finalize ({format_duration(self.finalize_seconds)})")
        title = "revised plan" if self.is_revision else "plan"
        return f"{title}: {', '.join(parts)}; about {format_duration(self.remaining_seconds)} left"


@dataclass(frozen=True, kw_only=True)
class AudioEncoded(ProgressEvent):
    """`audio_seconds` of the planned `total_audio_seconds` are in the feature cache."""

    audio_seconds: float
    total_audio_seconds: float

    def __str__(self) -> str:
        encoded, total = map(format_duration, (self.audio_seconds, self.total_audio_seconds))
        return f"encoded {encoded} of {total} of audio, {format_duration(self.remaining_seconds)} left"


@dataclass(frozen=True, kw_only=True)
class StepCompleted(ProgressEvent):
    """An optimizer step. `stage_fraction` is 1 on a stage's last step."""

    stage: str
    step: int
    stage_fraction: float

    def __str__(self) -> str:
        remaining = format_duration(self.remaining_seconds)
        return f"{self.stage} {self.stage_fraction:.0%}, step {self.step}, {remaining} left"


@dataclass(frozen=True, kw_only=True)
class ValidationCompleted(ProgressEvent):
    """`error_rates` maps each language to its `metric`. The texts are one sample, and are empty in `adapt`."""

    stage: str
    step: int
    metric: str
    error_rates: dict[str, float]
    reference: str
    hypothesis: str

    def __str__(self) -> str:
        rates = ", ".join(f"{language} {rate:.1%}" for language, rate in self.error_rates.items())
        return f"{self.stage}, step {self.step}: validation {self.metric}: {rates}"


@dataclass(frozen=True, kw_only=True)
class FinalizationStarted(ProgressEvent):
    """Training has ended. Language model tuning, identification profiles and the commit remain."""

    def __str__(self) -> str:
        return f"finalizing the model, {format_duration(self.remaining_seconds)} left"


type ProgressCallback = Callable[[ProgressEvent], object]


class ProgressLogger:
    """A `ProgressCallback` that logs at level INFO, with frequent events limited to one per interval."""

    def __init__(self) -> None:
        self._last_seconds: dict[type[ProgressEvent], float] = {}

    def __call__(self, event: ProgressEvent) -> None:
        if isinstance(event, AudioEncoded | StepCompleted | ValidationCompleted):
            if event.elapsed_seconds - self._last_seconds.get(type(event), -math.inf) < LOG_INTERVAL_SECONDS:
                return
            self._last_seconds[type(event)] = event.elapsed_seconds
        logger.info("%s", event)
        if isinstance(event, ValidationCompleted) and event.reference:
            logger.info("  reference:  %.100s\n  hypothesis: %.100s", event.reference, event.hypothesis)


def format_duration(seconds: float) -> str:
    """Format as `2m05s` or `1h30m`, which `--time` also accepts."""
    minutes, remainder = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{remainder:02}s"
