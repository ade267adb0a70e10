"""Keeping the plan current while a job runs, and timestamping its progress events."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypedDict

from newtongue.config import Hyperparameters
from newtongue.progress import PlanCreated, ProgressCallback, StageEstimate
from newtongue.training.budget import TimeBudget
from newtongue.training.planner import (
    MIN_TUNING_FRACTION,
    DeviceProfile,
    TrainingPlan,
    Workload,
    create_plan,
    find_required_seconds,
)

# A revised plan is reported if the throughput has changed by this factor, or a stage was added or dropped.
REPORTED_SPEED_CHANGE = 1.3


class Timing(TypedDict):
    elapsed_seconds: float
    remaining_seconds: float


class PlanMonitor:
    """Holds a job's current `plan`, which ends `reserved_seconds` before the run's time limit.

    A `fixed_plan` is never revised.
    """

    def __init__(
        self,
        budget: TimeBudget,
        reserved_seconds: float,
        device: DeviceProfile,
        workload: Workload,
        hyperparameters: Hyperparameters,
        frame_seconds: float,
        callback: ProgressCallback,
        fixed_plan: TrainingPlan | None = None,
    ) -> None:
        self.budget, self.device, self.workload, self.emit = budget, device, workload, callback
        self._reserved_seconds, self._hyperparameters = reserved_seconds, hyperparameters
        self._frame_seconds, self._fixed_plan = frame_seconds, fixed_plan
        self._has_observed_encoding = False
        self._reported: tuple[DeviceProfile, TrainingPlan] | None = None
        self.revise()

    @property
    def remaining_seconds(self) -> float:
        return self.budget.remaining_seconds - self._reserved_seconds

    def find_required_seconds(self) -> float:
        return find_required_seconds(self.device, self.workload, self._hyperparameters)

    def revise(self, **workload_changes: Any) -> TrainingPlan:
        """Plan the remaining work again, and report the plan if it differs materially from the last one reported."""
        self.workload = replace(self.workload, **workload_changes)
        self.plan = self._fixed_plan or create_plan(
            self.remaining_seconds, self.device, self.workload, self._hyperparameters
        )
        self._expected_end_seconds = self.budget.elapsed_seconds + self.plan.expected_seconds
        if self._reported and self._differs_from(*self._reported):
            self.report_plan()
        return self.plan

    def observe_encoding(self, frame_seconds: float) -> None:
        """Update the device profile from the seconds per frame of real encoding.

        The first observation corrects the synthetic estimate. A later change means that the machine's load has
        changed, which affects all work alike.
        """
        if self._has_observed_encoding:
            self.device = self.device.scale(math.sqrt(frame_seconds / self.device.encode_frame_seconds))
        else:
            self.device = replace(self.device, encode_frame_seconds=frame_seconds)
        self._has_observed_encoding = True

    def update_encoding_speed(self, frame_seconds: float) -> None:
        """Scale the device profile if a new synthetic measurement is materially slower than it."""
        if (factor := frame_seconds / self.device.encode_frame_seconds) > REPORTED_SPEED_CHANGE:
            self.device = self.device.scale(factor)

    def create_deadline(self, fraction: float) -> Callable[[], bool]:
        """Return a test of whether `fraction` of the time that remains before the commit is still unspent.

        That time is at least `MIN_TUNING_FRACTION` of the limit, even if earlier work has overrun.
        """
        seconds = max(
            self.remaining_seconds - self.device.commit_seconds, MIN_TUNING_FRACTION * self.budget.limit_seconds
        )
        deadline_seconds = self.budget.elapsed_seconds + fraction * seconds
        return lambda: self.budget.elapsed_seconds < deadline_seconds

    def get_timing(self, stage_seconds: float | None = None) -> Timing:
        """Return the fields of an event. `stage_seconds` is the estimated remainder of the current stage, if any."""
        elapsed_seconds = self.budget.elapsed_seconds
        remaining_seconds = self._expected_end_seconds - elapsed_seconds
        if stage_seconds is not None:
            later = self.plan.stages[int(self.workload.completed_stages) + 1 :]
            later_seconds = sum(stage.expected_seconds for stage in later if stage) + self.plan.finalization_seconds
            remaining_seconds = stage_seconds + later_seconds
        remaining_seconds = min(remaining_seconds + self._reserved_seconds, self.budget.remaining_seconds)
        return Timing(elapsed_seconds=elapsed_seconds, remaining_seconds=max(remaining_seconds, 0.0))

    def report_plan(self) -> None:
        plan, workload = self.plan, self.workload
        event = PlanCreated(
            is_revision=self._reported is not None,
            audio_seconds=max(0, plan.expected_frames - workload.encoded_frames) * self._frame_seconds,
            encode_speed=self._frame_seconds / self.device.encode_frame_seconds,
            stages=tuple(
                StageEstimate(stage.name, stage_plan.expected_steps, stage_plan.expected_seconds)
                for stage, stage_plan in zip(workload.stages, plan.stages, strict=True)
                if stage_plan
            ),
            finalize_seconds=plan.finalization_seconds,
            **self.get_timing(),
        )
        self._reported = self.device, plan
        self.emit(event)

    def _differs_from(self, device: DeviceProfile, plan: TrainingPlan) -> bool:
        speed_ratio = self.device.encode_frame_seconds / device.encode_frame_seconds
        pairs = list(zip(self.plan.stages, plan.stages, strict=True))[int(self.workload.completed_stages) :]
        has_other_stages = any((new is None) != (old is None) for new, old in pairs)
        return bool(pairs) and (has_other_stages or max(speed_ratio, 1 / speed_ratio) > REPORTED_SPEED_CHANGE)
