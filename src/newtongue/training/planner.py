"""All time policy: dividing a time limit between encoding audio, training steps and finalization.

Everything here is a pure function of measured throughput. Constants are ratios between computations, or fractions
of the limit; none is a speed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from newtongue.config import Hyperparameters
from newtongue.training.stage import Stage

# Costs, in encoded frames per frame: a step through the backbone, and the layer probe's extra layers and solves.
BACKBONE_STEP_COST, PROBE_COST = 3.5, 2.0
# Finalization encodes so few batches that they do not keep every core busy.
FINALIZATION_COST = 1.5
# Single-core costs, in searched frames: tuning on one frame, storing one frame for replay, and commit with exit.
TUNING_COST, REPLAY_COST, COMMIT_COST = 30.0, 1.0, 100_000

# The largest fractions of the time for work other than encoding training audio and training on it.
PROBE_FRACTION, VALIDATION_FRACTION, FINALIZATION_FRACTION = 0.04, 0.07, 0.08
# The fractions for cutting long clips before `add`, and for refitting existing languages after `adapt`.
SEGMENTATION_FRACTION, REFIT_FRACTION = 0.5, 0.3
# An untuned n-gram can be worse than none, so tuning gets this fraction of the limit even if the run is then late.
MIN_TUNING_FRACTION = 0.01
# A profile is stored for good, and one from a single clip would identify its language badly.
MIN_FINALIZATION_SCALE = 0.2

# The frame rate of all backbones.
FRAMES_PER_SECOND = 50
# The last two are per language.
MIN_PROBE_FRAMES, MAX_PROBE_FRAMES = 3000, 10_000
MIN_VALIDATION_FRAMES, MIN_TRAIN_FRAMES = 1000, 6000

MAX_COPIES = 3
# Augmented copies are made for less than six hours of audio and, with a step limit, from eight epochs.
MAX_COPIED_FRAMES, MIN_COPIED_EPOCHS = 6 * 3600 * FRAMES_PER_SECOND, 8
AUDIO_GRID_RATIO = 1.15
# Where a stage with no limit typically ends. These only serve the estimate that is shown.
TYPICAL_CACHED_STEPS, TYPICAL_BACKBONE_STEPS = 2400, 800
# Applied to the time that an error suggests, since the next run measures the machine again.
REQUIRED_TIME_MARGIN = 1.4


@dataclass(frozen=True)
class DeviceProfile:
    """Measured seconds per unit of work, with all cores in use but for the search.

    Attributes:
        encode_frame_seconds: Decoding one frame's audio and running the backbone on it.
        head_frame_seconds: The head's forward and backward pass on one frame.
        update_seconds: One optimizer update of the head.
        search_frame_seconds: A narrow beam search over one frame, on one core.
    """

    encode_frame_seconds: float
    head_frame_seconds: float
    update_seconds: float
    search_frame_seconds: float

    @property
    def commit_seconds(self) -> float:
        return COMMIT_COST * self.search_frame_seconds

    def scale(self, factor: float) -> DeviceProfile:
        """Return the profile of a device that takes `factor` times as long."""
        return DeviceProfile(*(factor * seconds for seconds in vars(self).values()))

    def estimate_step_seconds(self, batch_frames: int, runs_backbone: bool) -> float:
        backbone_seconds = BACKBONE_STEP_COST * self.encode_frame_seconds if runs_backbone else 0.0
        return self.update_seconds + batch_frames * (self.head_frame_seconds + backbone_seconds)


@dataclass(frozen=True)
class Workload:
    """The work to plan, in frames summed over the languages, and how much of it is complete.

    Attributes:
        train_frames: The original audio of the `language_count` languages to learn.
        replay_frames: The stored audio of earlier languages, which is encoded alternately with it.
        max_frames: A bound on the training audio to encode, copies included.
        steps: The user's step limit.
        finalization_frames: What finalization encodes at full size.
        tuning_frames: What language model tuning searches at full size.
        segmentation_frames: What cutting long clips encodes before the job. Only the choice of backbone reads it.
        completed_stages: The stages that are done, with the fraction of the current one.
    """

    stages: Sequence[Stage]
    language_count: int
    train_frames: int
    validation_frames: int
    replay_frames: int = 0
    max_frames: int | None = None
    steps: int | None = None
    allows_copies: bool = True
    needs_probe: bool = False
    finalization_frames: int = 0
    tuning_frames: int = 0
    segmentation_frames: int = 0
    is_validation_encoded: bool = False
    encoded_frames: int = 0
    is_encoding_complete: bool = False
    completed_stages: float = 0.0

    @property
    def has_cached_stage(self) -> bool:
        return not all(stage.runs_backbone for stage in self.stages)


@dataclass(frozen=True)
class StagePlan:
    """A stage ends at `max_steps` or `max_seconds`, or with neither, when validation stops improving."""

    batch_frames: int
    max_steps: int | None = None
    max_seconds: float | None = None
    expected_steps: int = 0
    expected_seconds: float = 0.0


@dataclass(frozen=True)
class TrainingPlan:
    """The remaining work. The defaults describe a run with no limits.

    Attributes:
        stages: One per stage of the workload; `None` for a stage that is skipped or complete.
        probe_frames: The audio for the layer probe; 0 selects the backbone's default layer.
        validation_fraction: The fraction of each language's validation audio to score.
        max_frames: The training audio to encode, in the order originals, then up to `copy_count` copies.
        finalization_scale: The fraction of its full size at which finalization runs.
        is_feasible: Whether every required stage gets its `min_steps`, on enough audio.
    """

    stages: tuple[StagePlan | None, ...]
    probe_frames: int = MAX_PROBE_FRAMES
    validation_fraction: float = 1.0
    max_frames: int | None = None
    copy_count: int = MAX_COPIES
    finalization_scale: float = 1.0
    is_feasible: bool = True
    expected_frames: int = 0
    preparation_seconds: float = 0.0
    finalization_seconds: float = 0.0

    @property
    def expected_seconds(self) -> float:
        training_seconds = sum(stage.expected_seconds for stage in self.stages if stage)
        return self.preparation_seconds + training_seconds + self.finalization_seconds


def create_plan(
    seconds: float, device: DeviceProfile, workload: Workload, hyperparameters: Hyperparameters
) -> TrainingPlan:
    """Return the plan with the lowest expected CER that fits in `seconds`, which may be infinite.

    Overhead is sized first, and shrinks with the time. The rest is searched over the amount of audio, the batch size
    and whether the backbone stages run.
    """
    seconds = max(seconds, 0.0)
    base = _plan_overhead(seconds, device, workload)
    # A step limit fixes the batch size, so that the weights do not depend on the machine's speed.
    divisors = hyperparameters.batch_divisors if math.isfinite(seconds) and not workload.steps else (1,)
    candidates = []
    audio_options = _list_audio_options(seconds, workload, base, hyperparameters)
    backbone_options = (True, False) if workload.has_cached_stage else (True,)
    for audio, divisor, runs_backbone in product(audio_options, divisors, backbone_options):
        pending_frames = max(0, audio.expected_frames - workload.encoded_frames)
        frame_seconds = device.encode_frame_seconds + REPLAY_COST * device.search_frame_seconds
        plan = replace(audio, preparation_seconds=base.preparation_seconds + pending_frames * frame_seconds)
        stage_hyperparameters = replace(hyperparameters, batch_frames=hyperparameters.batch_frames // divisor)
        plan = _plan_stages(plan, seconds, device, workload, stage_hyperparameters, runs_backbone)
        candidates.append(
            plan if _has_enough_audio(plan, workload, hyperparameters) else replace(plan, is_feasible=False)
        )
    return min(candidates, key=lambda plan: rank_plan(plan, workload, hyperparameters, seconds))


def find_required_seconds(device: DeviceProfile, workload: Workload, hyperparameters: Hyperparameters) -> float:
    """Return a time for which `create_plan` is feasible, with a margin."""
    seconds = device.commit_seconds + device.update_seconds
    while not create_plan(seconds, device, workload, hyperparameters).is_feasible:
        seconds *= 1.2
    return REQUIRED_TIME_MARGIN * seconds


def estimate_relative_cer(original_frames: float, copy_frames: float, steps: float, batch_frames: int) -> float:
    """Return a head's expected CER up to a constant factor. The frames and steps are those of one language.

    The constants are fitted to held-out Hausa; docs/benchmarks.md has the runs. The first 25 steps go to the flat
    start and the warm-up.
    """
    audio_minutes = (1 + min(original_frames + 0.15 * copy_frames, steps * batch_frames)) / 3000
    effective_steps = max(steps - 25, steps / 25, 1e-3) * (batch_frames / 2000) ** 0.8
    return 1 + 1.75 * audio_minutes**-0.4 + 4.5 * effective_steps**-0.7


def estimate_backbone_gain(steps: float) -> float:
    """Return the fraction of a head's errors that `steps` through the backbone are expected to remove."""
    return 0.08 * steps / (steps + 500)


def compute_step_limit(pool_frames: int, batch_frames: int, hyperparameters: Hyperparameters) -> int:
    """Return the steps after which a stage only overfits `pool_frames` of audio."""
    return max(hyperparameters.min_step_limit, hyperparameters.max_epochs * pool_frames // batch_frames)


def _plan_overhead(seconds: float, device: DeviceProfile, workload: Workload) -> TrainingPlan:
    """Return a plan with the probe, validation and finalization sized, and no stages."""
    encode_seconds = device.encode_frame_seconds
    probe_frames = int(min(MAX_PROBE_FRAMES, PROBE_FRACTION * seconds / (PROBE_COST * encode_seconds)))
    if not workload.needs_probe or probe_frames < MIN_PROBE_FRAMES:
        probe_frames = 0
    preparation_seconds = min(probe_frames, workload.train_frames) * PROBE_COST * encode_seconds

    validation_fraction = 1.0
    if not workload.is_validation_encoded:
        frames = max(VALIDATION_FRACTION * seconds / encode_seconds, MIN_VALIDATION_FRAMES * workload.language_count)
        validation_fraction = min(1.0, frames / max(workload.validation_frames, 1))
        preparation_seconds += validation_fraction * workload.validation_frames * encode_seconds

    tuning_seconds = TUNING_COST * device.search_frame_seconds * workload.tuning_frames * validation_fraction
    full_seconds = max(FINALIZATION_COST * workload.finalization_frames * encode_seconds + tuning_seconds, 1e-9)
    is_trained = workload.completed_stages >= len(workload.stages)
    allowed_seconds = seconds - device.commit_seconds if is_trained else FINALIZATION_FRACTION * seconds
    scale = min(1.0, max(allowed_seconds / full_seconds, MIN_FINALIZATION_SCALE))
    return TrainingPlan(
        stages=(),
        probe_frames=probe_frames,
        validation_fraction=validation_fraction,
        finalization_scale=scale,
        preparation_seconds=preparation_seconds,
        finalization_seconds=device.commit_seconds + scale * full_seconds,
    )


def _list_audio_options(
    seconds: float, workload: Workload, base: TrainingPlan, hyperparameters: Hyperparameters
) -> Iterator[TrainingPlan]:
    """Yield `base` with each amount of training audio that is worth considering."""
    if workload.is_encoding_complete:
        yield replace(base, max_frames=workload.encoded_frames, expected_frames=workload.encoded_frames)
        return
    max_frames = _get_frame_bound(workload, hyperparameters)
    frame_bound = math.inf if max_frames is None else max_frames
    needs_copies = (
        workload.train_frames < MAX_COPIED_FRAMES and frame_bound >= MIN_COPIED_EPOCHS * workload.train_frames
    )
    max_copies = MAX_COPIES if workload.allows_copies and needs_copies else 0

    def count_frames(copy_count: int) -> int:
        return int(min(frame_bound, workload.replay_frames + (1 + copy_count) * workload.train_frames))

    # Whole passes are not bounded by `train_frames`, which is only an estimate until the audio is decoded.
    for copy_count in range(max_copies + 1) if math.isfinite(seconds) else [max_copies]:
        if copy_count == max_copies or count_frames(copy_count) >= workload.encoded_frames:
            yield replace(base, max_frames=max_frames, copy_count=copy_count, expected_frames=count_frames(copy_count))
    frames = max(workload.encoded_frames, hyperparameters.batch_frames)
    while math.isfinite(seconds) and frames < count_frames(max_copies):
        yield replace(base, max_frames=frames, copy_count=max_copies, expected_frames=frames)
        frames = math.ceil(frames * AUDIO_GRID_RATIO)


def _plan_stages(
    plan: TrainingPlan,
    seconds: float,
    device: DeviceProfile,
    workload: Workload,
    hyperparameters: Hyperparameters,
    runs_backbone: bool,
) -> TrainingPlan:
    """Return `plan` with stages: each gets its minimum, and what is left of `seconds` is divided by weight."""
    # A stage that has started always finishes, since only its end validates its weights.
    enabled = {
        index: stage
        for index, stage in enumerate(workload.stages)
        if index < workload.completed_stages
        or ((runs_backbone or not stage.runs_backbone) and not (stage.is_optional and workload.steps))
    }
    total_weight = sum(stage.weight for stage in enabled.values())
    demands = {
        index: _estimate_demand(stage, fraction, stage.weight / total_weight, plan, device, workload, hyperparameters)
        for index, stage in enabled.items()
        if (fraction := min(1.0, index + 1 - workload.completed_stages)) > 0
    }
    available_seconds = max(seconds - plan.expected_seconds, 0.0)
    min_seconds = sum(demand.min_seconds for demand in demands.values())
    remaining_weight = sum(demand.weight for demand in demands.values())

    stage_plans = {}
    for index, demand in demands.items():
        if available_seconds >= min_seconds:
            allowed_seconds = demand.min_seconds + (available_seconds - min_seconds) * demand.weight / remaining_weight
        else:
            allowed_seconds = demand.min_seconds * available_seconds / min_seconds
        steps = min(demand.useful_steps, max(0.0, allowed_seconds - demand.validation_seconds) / demand.step_seconds)
        if math.isinf(seconds) and not demand.max_steps:
            steps = min(steps, TYPICAL_BACKBONE_STEPS if enabled[index].runs_backbone else TYPICAL_CACHED_STEPS)
        stage_plans[index] = StagePlan(
            batch_frames=demand.batch_frames,
            max_steps=demand.max_steps,
            max_seconds=allowed_seconds if math.isfinite(seconds) else None,
            expected_steps=round(steps),
            expected_seconds=steps * demand.step_seconds + demand.validation_seconds,
        )
    stages = tuple(map(stage_plans.get, range(len(workload.stages))))
    return replace(plan, stages=stages, is_feasible=available_seconds >= min_seconds)


class _Demand(NamedTuple):
    """What the remainder of one stage needs and can use."""

    weight: float
    batch_frames: int
    step_seconds: float
    validation_seconds: float
    min_seconds: float
    max_steps: int | None
    useful_steps: float


def _estimate_demand(
    stage: Stage,
    remaining_fraction: float,
    step_fraction: float,
    plan: TrainingPlan,
    device: DeviceProfile,
    workload: Workload,
    hyperparameters: Hyperparameters,
) -> _Demand:
    batch_frames = _get_batch_frames(hyperparameters, stage.runs_backbone)
    step_seconds = device.estimate_step_seconds(batch_frames, stage.runs_backbone)
    language_fraction = len(stage.languages) / workload.language_count
    scored_frames = plan.validation_fraction * workload.validation_frames
    scored_frames *= 1 if stage.replay_fraction else language_fraction
    forward_seconds = device.head_frame_seconds / 3 + (device.encode_frame_seconds if stage.runs_backbone else 0)
    validation_seconds = scored_frames * forward_seconds

    pool_frames = plan.expected_frames
    if stage.copy_indices:
        pool_frames = min(pool_frames, workload.train_frames) * len(stage.copy_indices)
    max_steps = max(1, round(workload.steps * step_fraction)) if workload.steps else None
    useful_steps = max_steps or compute_step_limit(int(pool_frames * language_fraction), batch_frames, hyperparameters)
    # Once earlier stages have ended, an optional stage no longer takes time from them.
    min_steps = stage.min_steps / 2 if stage.is_optional and workload.completed_stages >= 1 else stage.min_steps
    min_seconds = remaining_fraction * min(min_steps, useful_steps) * step_seconds + validation_seconds
    return _Demand(
        remaining_fraction * stage.weight,
        batch_frames,
        step_seconds,
        validation_seconds,
        min_seconds,
        max_steps,
        remaining_fraction * useful_steps,
    )


def _get_batch_frames(hyperparameters: Hyperparameters, runs_backbone: bool) -> int:
    return hyperparameters.backbone_batch_frames if runs_backbone else hyperparameters.batch_frames


def _get_frame_bound(workload: Workload, hyperparameters: Hyperparameters) -> int | None:
    """Return the most training audio that the job allows, or that its step limit can use."""
    if workload.max_frames is None and workload.steps:
        return workload.steps * _get_batch_frames(hyperparameters, not workload.has_cached_stage)
    return workload.max_frames


def _has_enough_audio(plan: TrainingPlan, workload: Workload, hyperparameters: Hyperparameters) -> bool:
    """Return whether training from scratch gets its minimum of audio, or all that the other limits allow."""
    if workload.is_encoding_complete or not any(stage.flat_start for stage in workload.stages):
        return True
    min_frames = min(MIN_TRAIN_FRAMES * workload.language_count, workload.train_frames)
    return plan.expected_frames >= min(min_frames, _get_frame_bound(workload, hyperparameters) or math.inf)


def rank_plan(
    plan: TrainingPlan, workload: Workload, hyperparameters: Hyperparameters, seconds: float
) -> tuple[bool, int, float]:
    """Return a sort key: feasible plans first, then those with the stages that the user chose, then by CER."""
    pairs = list(zip(workload.stages, plan.stages, strict=True))[int(workload.completed_stages) :]
    skipped_count = sum(
        not stage_plan and (math.isinf(seconds) or not stage.is_optional) for stage, stage_plan in pairs
    )
    cached = [stage_plan for stage, stage_plan in pairs if stage_plan and not stage.runs_backbone]
    backbone = [stage_plan for stage, stage_plan in pairs if stage_plan and stage.runs_backbone]
    # With no cached stage to run, as in `adapt`, the backbone stages decide how much audio is useful.
    primary = cached or backbone
    frames = plan.expected_frames
    new_frames = max(frames / 2, frames - workload.replay_frames)
    original_frames = min(new_frames, workload.train_frames)
    cer = estimate_relative_cer(
        original_frames / workload.language_count,
        (new_frames - original_frames) / workload.language_count,
        sum(stage_plan.expected_steps for stage_plan in primary) / workload.language_count,
        primary[0].batch_frames if primary else hyperparameters.batch_frames,
    )
    gain = estimate_backbone_gain(sum(stage_plan.expected_steps for stage_plan in backbone) / workload.language_count)
    return not plan.is_feasible, skipped_count if plan.is_feasible else -skipped_count, cer * (1 - gain)
