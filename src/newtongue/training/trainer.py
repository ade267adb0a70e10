"""The training loop, which runs one stage of any method."""

import logging
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, chain, islice
from statistics import fmean

from newtongue.config import Hyperparameters, RunOptions
from newtongue.distributed import get_world_size
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.progress import StepCompleted, ValidationCompleted
from newtongue.training.checkpoint import CheckpointManager, JobState, PartWeights, TrainState
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.example import Example
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.data.sampler import compute_sampling_weights, sample_batches
from newtongue.training.hashing import derive_seed, hash_values
from newtongue.training.monitor import PlanMonitor
from newtongue.training.optim import Optimizer
from newtongue.training.parallel import ReplicatedFunction
from newtongue.training.planner import BACKBONE_STEP_COST, StagePlan, compute_step_limit
from newtongue.training.recipe import Recipe
from newtongue.training.regression import RegressionGuard
from newtongue.training.schedule import Schedule
from newtongue.training.stage import Stage
from newtongue.training.step import StepRunner
from newtongue.training.tasks import Scores, Step, Task

logger = logging.getLogger(__name__)

MIN_VALIDATION_INTERVAL = 100
# A longer flat start memorizes its wrong alignment.
FLAT_START_STEPS = 20
# A model with a higher CER may be emitting the most frequent tokens at random.
PLATEAU_CER = 0.8
# Applied in sequence, these leave 80%, 60%, 40% and 20% of the update from the baseline.
INTERPOLATION_WEIGHTS = (1 / 5, 1 / 4, 1 / 3, 1 / 2)
# The time constant of the moving average of weights, as a fraction of a stage.
AVERAGING_HORIZON = 0.2
# The weight of the latest step in the moving average of step times.
STEP_TIME_SMOOTHING = 0.2


@dataclass(frozen=True)
class TrainingContext:
    """What the stages of one job share. `part_names` are the parts of `model` that any of them trains."""

    job_name: str
    model: MultilingualCtcModel
    part_names: Sequence[str]
    datasets: Mapping[str, LanguageDataset]
    loader: FeatureLoader
    guard: RegressionGuard
    monitor: PlanMonitor
    checkpoint: CheckpointManager
    options: RunOptions
    hyperparameters: Hyperparameters
    recipe: Recipe

    @property
    def state(self) -> JobState:
        return self.checkpoint.state.jobs[self.job_name]

    def get_slot(self, slot: str) -> PartWeights:
        """Return the checkpoint's mutable weights in `slot`."""
        return self.checkpoint.weights.setdefault((self.job_name, slot), {})


class Trainer:
    """Runs `stage` on `task` within `plan`, from the checkpoint's `TrainState` if it has one."""

    def __init__(self, context: TrainingContext, stage: Stage, plan: StagePlan, task: Task) -> None:
        self.context, self.stage, self.plan, self.task = context, stage, plan, task
        self.model, self.loader, self.budget = context.model, context.loader, context.monitor.budget
        self.deadline_seconds = self.budget.elapsed_seconds + (
            math.inf if plan.max_seconds is None else plan.max_seconds
        )
        languages = context.datasets if stage.replay_fraction else stage.languages
        self.datasets = {
            name: context.datasets[name]
            for name in languages
            if context.datasets[name].train or context.datasets[name].held_out
        }
        self.pools = {language: self._list_examples(language) for language in (*stage.languages, *self.datasets)}
        self.pools = {language: pool for language, pool in self.pools.items() if pool}
        backend, groups = self.model.backbone.backend, stage.get_parameter_groups()
        self.optimizer = Optimizer(self.model.parts.values(), groups, backend, context.recipe.optimizer)
        # Only the trained parts are copied, or a run with many languages would copy all of them for each.
        trained = set(self.optimizer.parameters)
        self.part_names = [
            name for name in context.part_names if not trained.isdisjoint(self.model.parts[name].parameters())
        ]
        if context.state.current_stage:
            self.state = context.state.current_stage
            self.optimizer.load_state(context.get_slot("optimizer").get("", {}))
        else:
            self.state = context.state.current_stage = self._create_state()
            context.get_slot("best").update(self.model.get_weights(self.part_names))
        validation_frames = sum(self.loader.sum_frames(dataset.validation) for dataset in self.datasets.values())
        self.validation_batches = validation_frames / self.state.batch_frames
        self.validation_interval = max(MIN_VALIDATION_INTERVAL, int(4 * self.validation_batches))
        self.step_runner = StepRunner(self.model, task, self.optimizer, context.options.balance)
        if context.recipe.batch_size and backend.is_cpu and get_world_size() == 1:
            # A CPU does not report that it is out of memory, so a large batch is divided in advance.
            max_frames = context.hyperparameters.batch_frames
            self.step_runner.micro_batch_count = math.ceil(self.state.batch_frames / max_frames)
        self.step_seconds = plan.expected_seconds / max(plan.expected_steps, 1)

    def train(self) -> Scores:
        """Leave the best weights in the model and in the checkpoint's `current` slot, and return their scores."""
        context, state, schedule = self.context, self.state, self.state.schedule
        run_step = ReplicatedFunction(self.step_runner)
        if self.stage.keeps_initial_weights and not state.best_scores:
            state.best_scores = self._validate(is_initial=True)
        batches = islice(self._sample_batches(), schedule.step, None)
        previous_end = self.budget.elapsed_seconds
        while schedule.progress < 1:
            start = self.budget.elapsed_seconds
            if not run_step(self._create_step(next(batches))):
                logger.warning("step %d was not applied: its gradient was not finite", schedule.step)
            end = self.budget.elapsed_seconds
            self.step_seconds += STEP_TIME_SMOOTHING * (end - start - self.step_seconds)
            # The last validation must also fit before the deadline.
            last_step_end = self.deadline_seconds - self.step_seconds * self.validation_batches / BACKBONE_STEP_COST
            previous_progress = schedule.progress
            schedule.advance((end - previous_end) / max(last_step_end - previous_end, 1e-9))
            if self.stage.flat_start:
                self._update_average(schedule.progress - previous_progress)
            previous_end = end
            context.state.step_count += 1
            self._report_step()
            if schedule.progress >= 1 or schedule.step % self.validation_interval == 0:
                self._select_weights()
            if context.checkpoint.unsaved_seconds >= context.hyperparameters.checkpoint_interval_seconds:
                context.get_slot("optimizer")[""] = self.optimizer.state
                context.get_slot("current").update(self.model.get_weights(self.part_names))
                context.checkpoint.save()
        self.step_runner.set_training(False)
        self.model.load_weights(best_weights := context.get_slot("best"))
        context.get_slot("current").update(best_weights)
        context.get_slot("optimizer").clear()
        context.get_slot("average").clear()
        best_weights.clear()
        return state.best_scores

    def _update_average(self, progress_increment: float) -> None:
        """Update the exponential moving average of the weights. A long enough stage ends with that average."""
        average, schedule = self.context.get_slot("average"), self.state.schedule
        weights = self.model.get_weights(self.part_names)
        _interpolate_weights(weights, average, max(0.0, 1 - progress_increment / AVERAGING_HORIZON))
        average.update(weights)
        if schedule.progress >= 1 and schedule.step >= self.context.hyperparameters.min_averaging_steps:
            self.model.load_weights(average)

    def _list_examples(self, language: str) -> list[Example]:
        dataset = self.datasets[language]
        indices = self.stage.copy_indices if language in self.stage.languages else ()
        return [copy for index in indices for copy in dataset.iter_copies(index, self.loader)] or dataset.train

    def _create_state(self) -> TrainState:
        plan, stage = self.plan, self.stage
        pool_frames = sum(map(self.loader.sum_frames, self.pools.values()))
        max_steps = plan.max_steps or compute_step_limit(pool_frames, plan.batch_frames, self.context.hyperparameters)
        is_limited = plan.max_steps is not None or plan.max_seconds is not None
        schedule = Schedule(max_steps) if is_limited else Schedule.create_open_ended(max_steps)
        flat_start_steps = round(min(FLAT_START_STEPS * len(stage.languages) ** 0.5, 0.4 * max_steps))
        return TrainState(schedule, plan.batch_frames, flat_start_steps if stage.flat_start else 0)

    def _sample_batches(self) -> Iterator[list[Example]]:
        stage = self.stage
        replayed = {language: self.loader.sum_frames(self.datasets[language].originals) for language in self.pools}
        new = {language: replayed.pop(language) for language in stage.languages}
        weights = compute_sampling_weights(new, 1 - stage.replay_fraction)
        weights |= compute_sampling_weights(replayed, stage.replay_fraction)
        seed = hash_values(self.context.options.seed, stage.name, stage.languages, ())
        if batch_size := self.context.recipe.batch_size:
            examples = chain.from_iterable(sample_batches(self.pools, weights, self.loader.count_frames, 1, seed))
            return map(list, batched(examples, batch_size, strict=False))
        # A backbone batch has so few examples that they must come in pairs to divide evenly.
        group_size = 2 if stage.runs_backbone and not stage.replay_fraction else 1
        return sample_batches(self.pools, weights, self.loader.count_frames, self.state.batch_frames, seed, group_size)

    def _create_step(self, batch: list[Example]) -> Step:
        schedule = self.state.schedule
        return Step(
            batch=batch,
            index=schedule.step,
            seed=derive_seed(self.context.options.seed, self.stage.name, self.stage.languages, (schedule.step,)),
            progress=schedule.progress,
            learning_rate_scale=schedule.learning_rate_scale,
            is_flat_start=schedule.step < self.state.flat_start_end and schedule.progress < 0.75,
        )

    def _validate(self, is_initial: bool = False) -> Scores:
        self.step_runner.set_training(False)
        return {
            language: self.task.validate(dataset.validation, is_initial) for language, dataset in self.datasets.items()
        }

    def _select_weights(self) -> None:
        """Validate, keep the weights if they are the best so far, and realign if the model is on the plateau."""
        context, stage, state, schedule = self.context, self.stage, self.state, self.state.schedule
        is_last = schedule.progress >= 1
        scores = self._validate()
        if is_last and stage.replay_fraction and not stage.runs_backbone:
            scores = self._interpolate_to_baseline(scores)
        self._report_validation(scores)
        # The last weights have learned more than validation shows, so they win a tie unless the initial ones compete.
        is_better = operator.le if is_last and not stage.keeps_initial_weights else operator.lt
        margin = context.hyperparameters.last_weights_margin if is_last else 1
        if not state.best_scores or is_better(self._rank_scores(scores), self._rank_scores(state.best_scores, margin)):
            state.best_scores = scores
            context.get_slot("best").update(self.model.get_weights(self.part_names))

        # Hard data can also have a high CER, so that alone causes only one realignment.
        is_on_plateau = any(
            scores[language].is_blank_collapsed or (scores[language].cer > PLATEAU_CER and not state.has_realigned)
            for language in stage.languages
        )
        can_realign = not stage.runs_backbone and schedule.progress < 0.6
        if is_on_plateau and can_realign and schedule.step >= state.flat_start_end + MIN_VALIDATION_INTERVAL:
            logger.info("the model is not learning; repeating the flat start")
            state.flat_start_end, state.has_realigned = schedule.step + 3 * FLAT_START_STEPS, True
        elif schedule.step > state.flat_start_end:
            schedule.record_validation(fmean(score.cer for score in scores.values()))

    def _interpolate_to_baseline(self, scores: Scores) -> Scores:
        """Scale down the update from the `baseline` slot until the guard finds no regression, and return the scores."""
        for weight in INTERPOLATION_WEIGHTS:
            if not self.context.guard.find_regressions(scores):
                break
            baseline = self.context.get_slot("baseline")
            weights = self.model.get_weights(baseline)
            _interpolate_weights(weights, baseline, weight)
            self.model.load_weights(weights)
            scores = self._validate()
        return scores

    def _rank_scores(self, scores: Scores, margin: float = 1) -> tuple[bool, bool, float]:
        """Return a sort key: weights that emit tokens first, then those that pass the guard, then by mean CER."""
        is_collapsed = any(score.is_blank_collapsed for score in scores.values())
        has_regressed = bool(self.context.guard.find_regressions(scores))
        return is_collapsed, has_regressed, margin * fmean(score.cer for score in scores.values())

    def _estimate_remaining_seconds(self) -> float:
        schedule = self.state.schedule
        steps = schedule.estimate_total_steps(self.validation_interval, self.plan.expected_steps) - schedule.step
        return max(0.0, min(steps * self.step_seconds, self.deadline_seconds - self.budget.elapsed_seconds))

    def _report_step(self) -> None:
        schedule, monitor = self.state.schedule, self.context.monitor
        total_steps = schedule.estimate_total_steps(self.validation_interval, self.plan.expected_steps)
        fraction = max(schedule.progress, schedule.step / total_steps)
        timing = monitor.get_timing(self._estimate_remaining_seconds())
        monitor.emit(StepCompleted(stage=self.stage.name, step=schedule.step, stage_fraction=fraction, **timing))

    def _report_validation(self, scores: Scores) -> None:
        stage, step, monitor = self.stage, self.state.schedule.step, self.context.monitor
        error_rates = {language: score.cer for language, score in scores.items()}
        self.context.checkpoint.state.curves += [(stage.name, name, step, rate) for name, rate in error_rates.items()]
        sample = scores[stage.languages[step // self.validation_interval % len(stage.languages)]]
        event = ValidationCompleted(
            stage=stage.name,
            step=step,
            metric=self.task.metric,
            error_rates=error_rates,
            reference=sample.reference,
            hypothesis=sample.hypothesis,
            **monitor.get_timing(self._estimate_remaining_seconds()),
        )
        monitor.emit(event)


def _interpolate_weights(weights: PartWeights, targets: PartWeights, fraction: float) -> None:
    """Move `weights` in place, by `fraction` of the way to each of `targets`."""
    for part, tensors in targets.items():
        for name, target in tensors.items():
            weights[part][name].lerp_(target.to(weights[part][name].device), fraction)
