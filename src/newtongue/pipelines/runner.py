"""The one sequence from data to commit: plan, encode, train, accept, finalize and commit."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import torch

from newtongue.errors import DataError, TimeLimitError
from newtongue.pipelines.finalization import (
    Artifacts,
    FinalizationResult,
    commit_update,
    finalize_update,
    save_replay_sets,
)
from newtongue.pipelines.identification import compute_acoustic_profiles, create_profiling_extractor
from newtongue.pipelines.job import Job, ModelUpdate, TrainingResult
from newtongue.progress import AudioEncoded, format_duration
from newtongue.training.checkpoint import JobState
from newtongue.training.data.example import Example
from newtongue.training.data.loader import Extractor
from newtongue.training.monitor import PlanMonitor
from newtongue.training.postprocess.language_model import build_language_models
from newtongue.training.regression import RegressionGuard
from newtongue.training.tasks import Scores
from newtongue.training.throughput import measure_device, measure_encoding
from newtongue.training.trainer import Trainer, TrainingContext

logger = logging.getLogger(__name__)

# While encoding, the throughput is measured and the plan revised after this many batches per concurrent batch.
BATCHES_PER_REVISION = 3


@dataclass(frozen=True)
class PipelineResult:
    """`update` and `finalization` are `None` if the job committed nothing."""

    training: TrainingResult
    update: ModelUpdate | None = None
    finalization: FinalizationResult | None = None


def run_pipeline(job: Job) -> PipelineResult:
    """Run `job` from the state in the run's checkpoint. Only the last step writes to the model directory."""
    state = job.run.checkpoint.state.jobs.setdefault(job.name, JobState())
    monitor = _create_monitor(job, state)
    validation_fraction = (state.plan or monitor.plan).validation_fraction
    _select_validation_sets(job, validation_fraction)
    state.layer = state.layer or job.layer or job.probe_layer(monitor.plan.probe_frames)
    part_names = job.add_modules(state.layer)
    language_models = {
        language: build_language_models(job.datasets[language], job.model.languages[language], texts)
        for language, texts in job.texts.items()
    }
    guard = job.create_guard()
    plan = monitor.revise(needs_probe=False)
    state.example_count = _encode_examples(job, create_profiling_extractor(job, plan), monitor, state)
    state.plan = state.plan or replace(monitor.plan, validation_fraction=validation_fraction)
    job.initialize()
    artifacts = Artifacts(language_models, compute_acoustic_profiles(job, plan), save_replay_sets(job))
    result = _run_stages(job, monitor, part_names, guard)
    if (update := job.accept(result)) is None:
        return PipelineResult(result)
    finalization = finalize_update(job, monitor, result, update, artifacts)
    commit_update(job, artifacts, finalization)
    return PipelineResult(result, finalization.update, finalization)


def _create_monitor(job: Job, state: JobState) -> PlanMonitor:
    """Measure the device, and report the first plan."""
    run, backbone = job.run, job.model.backbone
    if run.fixed_plan and len(run.fixed_plan.stages) != len(job.stages):
        names = ", ".join(stage.name for stage in job.stages)
        raise DataError(f"plan has {len(run.fixed_plan.stages)} stages, and this run has {len(job.stages)}: {names}")
    device = measure_device(backbone, state.layer or job.layer or backbone.default_layer, run.head_config)
    workload = job.describe_workload()
    workload = replace(workload, needs_probe=workload.needs_probe and state.layer is None)
    if state.plan:
        workload = replace(
            workload,
            validation_frames=round(state.plan.validation_fraction * workload.validation_frames),
            is_validation_encoded=True,
            encoded_frames=state.plan.expected_frames,
            is_encoding_complete=True,
            completed_stages=_count_completed_stages(state),
        )
    hyperparameters = run.hyperparameters
    if job.recipe.batch_size:
        frames = math.ceil(job.recipe.batch_size * job.estimate_clip_frames())
        hyperparameters = replace(
            hyperparameters, batch_frames=frames, backbone_batch_frames=frames, batch_divisors=(1,)
        )
    monitor = PlanMonitor(
        run.budget,
        job.reserved_seconds,
        device,
        workload,
        hyperparameters,
        run.loader.frame_seconds,
        run.progress,
        run.fixed_plan,
    )
    _apply_default_limit(job, monitor)
    if not state.plan:
        _require_feasible_plan(job, monitor)
    monitor.report_plan()
    return monitor


def _apply_default_limit(job: Job, monitor: PlanMonitor) -> None:
    """Limit a run with no limit to `job.default_seconds`, or on a very slow machine to the time that it needs."""
    budget = job.run.budget
    if budget.is_limited or job.steps or budget.elapsed_seconds + monitor.plan.expected_seconds <= job.default_seconds:
        return
    required_seconds = monitor.find_required_seconds()
    budget.limit_seconds = max(job.default_seconds, budget.elapsed_seconds + required_seconds)
    logger.info("training for up to %s; --time sets another limit", format_duration(budget.limit_seconds))
    monitor.revise()


def _require_feasible_plan(job: Job, monitor: PlanMonitor) -> None:
    if monitor.plan.is_feasible:
        return
    budget = job.run.budget
    job_seconds = monitor.find_required_seconds()
    if (run_seconds := job.convert_required_seconds(job_seconds)) is None:
        return
    required_seconds = 10 * math.ceil((budget.elapsed_seconds + run_seconds) / 10)
    raise TimeLimitError(
        f"--time {format_duration(budget.limit_seconds)} is too short to train a usable model on this machine; "
        f"use --time {format_duration(required_seconds)} or more",
        required_seconds,
    )


def _select_validation_sets(job: Job, fraction: float) -> None:
    loader = job.run.loader
    for dataset in job.all_datasets.values():
        dataset.validation = loader.take_frames(dataset.held_out, fraction * loader.sum_frames(dataset.held_out))


def _encode_examples(job: Job, extractor: Extractor, monitor: PlanMonitor, state: JobState) -> int:
    """Fill the feature cache and the datasets for as long as the plan allows, revising it as throughput is observed.

    Return the number of training examples. A resumed run takes the examples that it took before.
    """
    loader, budget, datasets = job.run.loader, job.run.budget, job.all_datasets
    validation = list(chain.from_iterable(dataset.validation for dataset in datasets.values()))
    validation_frames = loader.sum_frames(loader.fill_cache(extractor, validation))
    monitor.revise(
        is_validation_encoded=True, validation_frames=validation_frames or monitor.workload.validation_frames
    )
    if not state.plan:
        # Building a large language model may have used up the time.
        _require_feasible_plan(job, monitor)

    def admit_examples() -> Iterator[Example]:
        admitted_frames = 0
        examples = job.iter_examples(lambda: (state.plan or monitor.plan).copy_count)
        for example in islice(examples, state.example_count):
            max_frames = None if state.plan else monitor.plan.max_frames
            if max_frames is not None and admitted_frames >= max_frames and job.can_start_training():
                return
            admitted_frames += loader.count_frames(example)
            datasets[example.language].train.append(example)
            yield example

    backend = loader.backbone.backend
    revision_frames = BATCHES_PER_REVISION * backend.batch_frames * (torch.get_num_threads() if backend.is_cpu else 1)
    encoded_frames = revised_at_frames = 0
    window_start_seconds, window_start_frames = budget.elapsed_seconds, loader.cache.miss_frames
    for example in loader.fill_cache(extractor, admit_examples()):
        encoded_frames += loader.count_frames(example)
        if encoded_frames - revised_at_frames >= revision_frames and not state.plan:
            revised_at_frames = encoded_frames
            if (computed_frames := loader.cache.miss_frames - window_start_frames) >= revision_frames / 2:
                monitor.observe_encoding((budget.elapsed_seconds - window_start_seconds) / computed_frames)
            window_start_seconds, window_start_frames = budget.elapsed_seconds, loader.cache.miss_frames
            monitor.revise(encoded_frames=encoded_frames, train_frames=job.estimate_train_frames())
        total_seconds = max(monitor.plan.expected_frames, encoded_frames) * loader.frame_seconds
        audio_seconds = encoded_frames * loader.frame_seconds
        monitor.emit(
            AudioEncoded(audio_seconds=audio_seconds, total_audio_seconds=total_seconds, **monitor.get_timing())
        )
    monitor.revise(encoded_frames=encoded_frames, is_encoding_complete=True)
    return sum(len(dataset.train) for dataset in datasets.values())


def _run_stages(job: Job, monitor: PlanMonitor, part_names: Sequence[str], guard: RegressionGuard) -> TrainingResult:
    """Run the stages that have no scores yet, revising the plan before each."""
    run, model = job.run, job.model
    context = TrainingContext(
        job.name,
        model,
        part_names,
        job.all_datasets,
        run.loader,
        guard,
        monitor,
        run.checkpoint,
        run.options,
        run.hyperparameters,
        job.recipe,
    )
    state, baseline = context.state, context.get_slot("baseline")
    model.load_weights(context.get_slot("current"))
    for index, stage in islice(enumerate(job.stages), len(state.stage_scores), None):
        if stage.runs_backbone and index and run.budget.is_limited and monitor.plan.stages[index]:
            assert state.layer
            monitor.update_encoding_speed(measure_encoding(model.backbone, state.layer))
        stage_plan = monitor.revise(completed_stages=_count_completed_stages(state)).stages[index]
        if (stage.replay_fraction or stage.runs_backbone) and not baseline:
            baseline.update(model.get_weights(part_names))
        if stage_plan:
            scores = Trainer(context, stage, stage_plan, job.create_task(stage)).train()
        else:
            scores = {}
            if not stage.is_optional:
                logger.warning("--time is too short to train through the backbone, so %s is skipped", stage.name)
        state.stage_scores.append(scores)
        state.current_stage = None
        run.checkpoint.save()
    baseline_count = next((index for index, stage in enumerate(job.stages) if stage.replay_fraction), len(job.stages))
    return TrainingResult(
        part_names,
        _merge_scores(state.stage_scores),
        guard,
        _merge_scores(state.stage_scores[:baseline_count]),
        baseline,
        state.step_count,
        any(stage.runs_backbone and scores for stage, scores in zip(job.stages, state.stage_scores, strict=True)),
    )


def _count_completed_stages(state: JobState) -> float:
    # A stage that was saved at its last step has still to be closed.
    return len(state.stage_scores) + (min(state.current_stage.schedule.progress, 0.999) if state.current_stage else 0)


def _merge_scores(stage_scores: Sequence[Scores]) -> Scores:
    return {language: score for scores in stage_scores for language, score in scores.items()}
