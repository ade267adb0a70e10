"""What a command supplies to the pipeline: datasets, stages and an acceptance rule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import fmean

from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.pipelines.context import RunContext
from newtongue.training.checkpoint import PartWeights
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.example import Example
from newtongue.training.data.loader import Extractor
from newtongue.training.data.sampler import interleave
from newtongue.training.planner import Workload
from newtongue.training.postprocess.language_model import MAX_TUNING_FRAMES, NamedText
from newtongue.training.postprocess.profiles import CONFIDENCE_FRAMES, EVALUATION_FRAMES
from newtongue.training.recipe import create_recipe
from newtongue.training.regression import RegressionGuard
from newtongue.training.stage import Stage
from newtongue.training.tasks import Scores, Task
from newtongue.training.tasks.ctc import CtcTask


@dataclass(frozen=True)
class TrainingResult:
    """The latest `scores` of each language, and the scores and weights from before any shared change.

    `ran_backbone` says whether any stage trained through the backbone, which invalidates cached features.
    """

    part_names: Sequence[str]
    scores: Scores
    guard: RegressionGuard
    baseline_scores: Scores
    baseline_weights: PartWeights
    step_count: int
    ran_backbone: bool


@dataclass(frozen=True)
class ModelUpdate:
    """An accepted change. `scores` covers the languages whose weights have changed.

    `replay_directories` are moved into the model, besides those of the job's `texts`.
    """

    command: str
    part_names: Sequence[str]
    scores: Scores
    replay_directories: Mapping[str, Path] = field(default_factory=dict)


class Job(ABC):
    """One pass through the pipeline. The defaults describe CTC training on transcribed datasets.

    Attributes:
        name: Identifies the job's state in the checkpoint.
        model: The model to train.
        datasets: The languages to learn.
        earlier_datasets: The stored languages that the guard scores, and that are replayed if `uses_replay`.
        texts: Extra text for each language whose replay set, language model and profile are to be rebuilt.
        layer: The layer to read, or `None` to have `probe_layer` measure it.
        steps: The step limit, if any.
        recipe: The optimizer and the batch size.
        default_seconds: The run's time limit if it has no limit of either kind, and is expected to take longer.
        reserved_seconds: The end of the run's time limit, which is left for later jobs.
    """

    name: str
    stages: Sequence[Stage]
    layer: int | None

    def __init__(self, run: RunContext, model: MultilingualCtcModel, datasets: Mapping[str, LanguageDataset]) -> None:
        self.run, self.model, self.datasets = run, model, datasets
        self.earlier_datasets: Mapping[str, LanguageDataset] = {}
        self.texts: Mapping[str, Sequence[NamedText]] = {}
        self.uses_replay = True
        self.steps, self.recipe = run.options.steps, create_recipe(run.options)
        self.default_seconds, self.reserved_seconds = math.inf, 0.0

    @property
    def all_datasets(self) -> dict[str, LanguageDataset]:
        return {**self.datasets, **self.earlier_datasets}

    @property
    def replayed_datasets(self) -> Mapping[str, LanguageDataset]:
        return self.earlier_datasets if self.uses_replay else {}

    def describe_workload(self) -> Workload:
        loader = self.run.loader
        held_out_frames = {name: loader.sum_frames(dataset.held_out) for name, dataset in self.all_datasets.items()}
        tuning_frames = sum(min(held_out_frames[language], MAX_TUNING_FRAMES) for language in self.texts)
        # Reversed audio is never cached. After a stage through the backbone, neither is the validation audio.
        finalization_frames = sum(min(frames, CONFIDENCE_FRAMES) for frames in held_out_frames.values())
        if any(stage.runs_backbone and not stage.is_optional for stage in self.stages):
            finalization_frames += tuning_frames + CONFIDENCE_FRAMES * len(self.earlier_datasets)
        if len(languages := {*self.run.base.directory_state.languages, *self.datasets}) > 1:
            finalization_frames += len(languages) * EVALUATION_FRAMES * self._count_identification_passes()
        return Workload(
            stages=self.stages,
            language_count=len(self.datasets),
            train_frames=self.estimate_train_frames(),
            validation_frames=sum(held_out_frames.values()),
            replay_frames=sum(dataset.estimate_train_frames(loader) for dataset in self.replayed_datasets.values()),
            steps=self.steps,
            allows_copies=not all(stage.runs_backbone for stage in self.stages),
            needs_probe=self.layer is None,
            finalization_frames=finalization_frames,
            tuning_frames=tuning_frames,
        )

    def estimate_train_frames(self) -> int:
        return sum(dataset.estimate_train_frames(self.run.loader) for dataset in self.datasets.values())

    def estimate_clip_frames(self) -> float:
        """Return the mean length of a training example."""
        examples = (example for dataset in self.datasets.values() for example in dataset.held_out)
        return fmean(map(self.run.loader.count_frames, examples))

    def convert_required_seconds(self, seconds: float) -> float | None:
        """Return the run's remaining time that would give this job `seconds`, or `None` to run with what there is."""
        return seconds

    def probe_layer(self, frame_count: int) -> int:
        """Return the layer to read, measured on `frame_count` frames."""
        raise NotImplementedError

    @abstractmethod
    def add_modules(self, layer: int) -> list[str]:
        """Prepare `model`, and return the names of the parts that train."""

    def create_guard(self) -> RegressionGuard:
        return self.measure_guard(self.earlier_datasets)

    def measure_guard(self, datasets: Mapping[str, LanguageDataset]) -> RegressionGuard:
        """Return a guard of the stored model's CER on `datasets`. With `--no-guard`, it only reports."""
        run = self.run
        tolerance = run.hyperparameters.cer_tolerance if run.options.is_guarded else math.inf
        return RegressionGuard.measure(run.base.model, datasets, run.loader, tolerance)

    def create_extractor(self) -> Extractor:
        """Return the extractor whose features are cached before training."""
        return self.run.loader.create_model_extractor(self.model, self.all_datasets)

    def iter_examples(self, get_copy_count: Callable[[], int]) -> Iterator[Example]:
        """Yield examples to encode, the most useful first: new and replayed alternately, then augmented copies."""
        yield from interleave(map(self.iter_valid_examples, (self.datasets, self.replayed_datasets)))
        for copy_index in count(1):
            if copy_index > get_copy_count():
                return
            yield from interleave(
                dataset.iter_copies(copy_index, self.run.loader) for dataset in self.datasets.values()
            )

    def iter_valid_examples(self, datasets: Mapping[str, LanguageDataset]) -> Iterator[Example]:
        loader = self.run.loader
        return interleave(dataset.filter_valid_examples(dataset.split.train, loader) for dataset in datasets.values())

    def can_start_training(self) -> bool:
        """Return whether enough is encoded that encoding may stop."""
        return all(dataset.train for dataset in self.datasets.values())

    def initialize(self) -> None:  # noqa: B027
        """Do whatever needs the encoded examples, before training."""

    def create_task(self, stage: Stage) -> Task:
        run, datasets = self.run, self.all_datasets
        languages = list(datasets if stage.replay_fraction else stage.languages)
        replayed = [language for language in languages if language not in stage.languages and datasets[language].train]
        if run.options.uses_paper_recipe:
            # The paper replays with CTC alone.
            replayed = []
        ramp_steps = run.hyperparameters.babble_ramp_steps
        return CtcTask(self.model, run.base.model, run.loader, languages, replayed, stage.runs_backbone, ramp_steps)

    @abstractmethod
    def accept(self, result: TrainingResult) -> ModelUpdate | None:
        """Return the change to commit, or `None` if there is none. Raise `TrainingError` to reject the run.

        If the change harms identification, this is called again, with a guard that rejects the earlier languages.
        """

    def _count_identification_passes(self) -> int:
        """Return how often identification runs the backbone: once per set of experts or of a language's own modules."""
        model = self.model.without_loras()
        keys = [model.get_feature_key(language) for language in model.languages]
        own_count = sum(bool(key.language_digest) for key in keys)
        if any(stage.runs_backbone and not stage.is_optional for stage in self.stages):
            own_count += len(self.datasets.keys() - model.languages.keys())
        return len({"", *(key.experts_digest for key in keys)}) + own_count
