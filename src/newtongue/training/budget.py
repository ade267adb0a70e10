"""The time limit of a training run."""

import math
import time
from dataclasses import dataclass


@dataclass
class TimeBudget:
    """`limit_seconds` from `start_time` on the monotonic clock. An infinite limit means that there is none."""

    limit_seconds: float
    start_time: float

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        return self.limit_seconds - self.elapsed_seconds

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.limit_seconds)
