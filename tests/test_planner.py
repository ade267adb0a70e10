"""Properties of `create_plan`, on devices from a tenth to a hundred times the speed of two AVX2 cores."""

import math
import time
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from newtongue.config import Hyperparameters
from newtongue.progress import PlanCreated
from newtongue.training.budget import TimeBudget
from newtongue.training.monitor import PlanMonitor
from newtongue.training.planner import (
    MIN_TRAIN_FRAMES,
    MIN_TUNING_FRACTION,
    DeviceProfile,
    Workload,
    create_plan,
    find_required_seconds,
)
from newtongue.training.stage import MIN_SCRATCH_STEPS, Stage

DEFAULTS = Hyperparameters()
LAPTOP = DeviceProfile(
    encode_frame_seconds=8e-4, head_frame_seconds=1.2e-4, update_seconds=0.07, search_frame_seconds=1e-5
)
HOUR_FRAMES = 180_000


def create_workload(frames=HOUR_FRAMES, language_count=1, backbone_stage="optional"):
    languages = list("abc"[:language_count])
    stages = [Stage("head", [name], list, 0.6, MIN_SCRATCH_STEPS, flat_start=True) for name in languages]
    if backbone_stage:
        is_optional = backbone_stage == "optional"
        lora = Stage("LoRA", [], list, 1.6, 250 if is_optional else 15, is_optional, runs_backbone=True)
        stages += [replace(lora, languages=[name], copy_indices=range(8)) for name in languages]
    validation_frames = min(frames // 16, 40_000)
    return Workload(
        stages,
        language_count,
        frames * language_count,
        validation_frames * language_count,
        needs_probe=True,
        finalization_frames=3000 * language_count,
        tuning_frames=min(validation_frames, 20_000) * language_count,
    )


def sample_logarithmically(low, high):
    return st.floats(math.log(low), math.log(high)).map(math.exp)


def compute_cost_seconds(plan, device, workload):
    """Return the cost of the planned encoding and steps, independently of the plan's own estimates."""
    frames = plan.expected_frames + plan.validation_fraction * workload.validation_frames
    return frames * device.encode_frame_seconds + sum(
        stage_plan.expected_steps * device.estimate_step_seconds(stage_plan.batch_frames, stage.runs_backbone)
        for stage, stage_plan in zip(workload.stages, plan.stages, strict=True)
        if stage_plan
    )


def count_trained_frames(plan):
    return sum(stage.expected_steps * stage.batch_frames for stage in plan.stages if stage)


devices = sample_logarithmically(0.1, 100).map(lambda speed: LAPTOP.scale(1 / speed))
limits = sample_logarithmically(5, 7200)
workloads = st.builds(
    create_workload,
    sample_logarithmically(3000, 100 * HOUR_FRAMES).map(int),
    st.integers(1, 3),
    st.sampled_from([None, "optional", "required"]),
)


@given(limits, devices, workloads)
def test_a_feasible_plan_fits_the_limit_and_starves_no_stage(seconds, device, workload):
    plan = create_plan(seconds, device, workload, DEFAULTS)
    assume(plan.is_feasible)
    assert compute_cost_seconds(plan, device, workload) + plan.finalization_seconds <= 1.01 * seconds
    assert plan.expected_frames >= min(workload.train_frames, MIN_TRAIN_FRAMES * workload.language_count)
    for stage, stage_plan in zip(workload.stages, plan.stages, strict=True):
        assert stage_plan.expected_steps >= stage.min_steps if stage_plan else stage.runs_backbone


@given(limits, devices, workloads)
def test_more_time_keeps_a_plan_feasible_and_never_shrinks_finalization(seconds, device, workload):
    short, long = (create_plan(limit, device, workload, DEFAULTS) for limit in (seconds, 2 * seconds))
    assert long.is_feasible >= short.is_feasible
    assert (
        long.finalization_scale >= 0.999 * short.finalization_scale
        or long.validation_fraction > short.validation_fraction
    )


@given(limits, devices, workloads)
def test_only_the_product_of_time_and_speed_matters(seconds, device, workload):
    plan = create_plan(seconds, device, workload, DEFAULTS)
    slow_plan = create_plan(4 * seconds, device.scale(4), workload, DEFAULTS)
    assert (slow_plan.is_feasible, slow_plan.expected_frames) == (plan.is_feasible, plan.expected_frames)
    assert count_trained_frames(slow_plan) == count_trained_frames(plan)


@given(devices, workloads)
def test_the_required_time_is_enough_and_not_excessive(device, workload):
    seconds = find_required_seconds(device, workload, DEFAULTS)
    assert create_plan(seconds, device, workload, DEFAULTS).is_feasible
    assert not create_plan(seconds / 2, device, workload, DEFAULTS).is_feasible


@given(devices, workloads, st.integers(1, 5000))
def test_a_step_limit_gives_the_same_work_on_any_device(device, workload, steps):
    def describe_work(device):
        plan = create_plan(math.inf, device, replace(workload, steps=steps), DEFAULTS)
        stages = [(stage.max_steps, stage.batch_frames) if stage else None for stage in plan.stages]
        return stages, plan.max_frames, plan.copy_count, plan.probe_frames, plan.validation_fraction

    assert describe_work(device) == describe_work(LAPTOP)


def test_finalization_shrinks_before_the_steps_do():
    workload = create_workload()
    plan = create_plan(0.8 * find_required_seconds(LAPTOP, workload, DEFAULTS), LAPTOP, workload, DEFAULTS)
    assert plan.finalization_scale < 1 and plan.validation_fraction < 1 and plan.probe_frames == 0
    assert plan.stages[0].expected_steps >= MIN_SCRATCH_STEPS


@pytest.mark.parametrize(("seconds", "has_lora"), [(180, False), (7200, True), (math.inf, True)])
def test_an_optional_stage_runs_only_with_time_to_spare(seconds, has_lora):
    assert (create_plan(seconds, LAPTOP, create_workload(), DEFAULTS).stages[1] is not None) == has_lora


def test_a_slowdown_shortens_the_encoding_and_is_reported(monkeypatch):
    monkeypatch.setattr(TimeBudget, "elapsed_seconds", 0.0)
    events = []
    monitor = PlanMonitor(TimeBudget(180, 0), 0, LAPTOP, create_workload(), DEFAULTS, 0.02, events.append)
    monitor.report_plan()
    initial_plan = monitor.plan
    for factor in (1, 3, 3, 3, 3):
        monitor.observe_encoding(factor * LAPTOP.encode_frame_seconds)
        plan = monitor.revise()
    assert plan.expected_frames < initial_plan.expected_frames / 2
    assert plan.stages[0].expected_steps >= MIN_SCRATCH_STEPS
    assert all(isinstance(event, PlanCreated) for event in events)
    assert [event.is_revision for event in events[:2]] == [False, True]


def test_tuning_has_time_after_an_overrun():
    budget = TimeBudget(600, time.monotonic() - 601)
    monitor = PlanMonitor(budget, 0, LAPTOP, create_workload(), DEFAULTS, 0.02, lambda event: None)
    has_time = monitor.create_deadline(1)
    assert has_time()
    budget.start_time -= 601 * MIN_TUNING_FRACTION
    assert not has_time()
