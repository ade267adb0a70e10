"""A stage's progress and learning rate."""

from dataclasses import dataclass

WARMUP_STEPS = 20
# The learning rate decays linearly to zero from this fraction of a stage.
DECAY_START = 0.3
# An open-ended stage starts its decay after this many validations without a relative improvement of this size.
MAX_STALE_VALIDATIONS, MIN_IMPROVEMENT = 3, 0.02


@dataclass
class Schedule:
    """`progress` reaches 1 after `max_steps` or at the deadline, whichever comes first."""

    max_steps: int
    is_open_ended: bool = False
    step: int = 0
    progress: float = 0.0
    decay_start: float = DECAY_START
    best_error_rate: float | None = None
    stale_count: int = 0

    @classmethod
    def create_open_ended(cls, max_steps: int) -> Schedule:
        """Hold the full rate until validation stalls, or for half of `max_steps`, then decay for as many steps."""
        return cls(max_steps, is_open_ended=True, decay_start=0.5)

    @property
    def learning_rate_scale(self) -> float:
        return min((self.step + 1) / WARMUP_STEPS, 1, (1 - self.progress) / (1 - self.decay_start))

    def estimate_total_steps(self, validation_interval: int, typical_steps: int) -> int:
        if not self.is_open_ended:
            return self.max_steps
        earliest_stall = self.step + (MAX_STALE_VALIDATIONS - self.stale_count) * validation_interval
        return min(self.max_steps, max(typical_steps, 2 * earliest_stall))

    def advance(self, time_fraction: float) -> None:
        """Count a step that used `time_fraction` of the time that remained before it."""
        self.step += 1
        time_progress = self.progress + (1 - self.progress) * time_fraction
        self.progress = min(1.0, max(time_progress, self.step / self.max_steps))

    def record_validation(self, error_rate: float) -> None:
        if not self.is_open_ended:
            return
        best = float("inf") if self.best_error_rate is None else self.best_error_rate
        self.stale_count = 0 if error_rate < (1 - MIN_IMPROVEMENT) * best else self.stale_count + 1
        self.best_error_rate = min(best, error_rate)
        if self.stale_count >= MAX_STALE_VALIDATIONS and self.progress < self.decay_start:
            self.is_open_ended, self.max_steps = False, min(self.max_steps, 2 * self.step)
            self.progress = self.decay_start = self.step / self.max_steps
