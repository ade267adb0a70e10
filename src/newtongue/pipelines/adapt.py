"""`adapt`: training experts on untranscribed recordings, and then refitting the model's languages to them."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched

from newtongue.audio import SAMPLE_RATE, Recording
from newtongue.audio.vad import find_speech_regions, split_at_pauses
from newtongue.backbones import Backbone, Checkpoint, EncoderAdapters, load_backbone
from newtongue.config import DEFAULT_BACKBONE, AdaptOptions
from newtongue.errors import AudioError, DataError, ModelError
from newtongue.models.multilingual import FeatureKey
from newtongue.pipelines.context import RunContext, RunRequest, load_base_model, open_run
from newtongue.pipelines.job import Job, ModelUpdate, TrainingResult
from newtongue.pipelines.refit import RefitJob, load_refittable_groups
from newtongue.pipelines.runner import run_pipeline
from newtongue.progress import format_duration
from newtongue.results import Adaptation
from newtongue.storage import UNTRANSCRIBED_KEY, ModelState
from newtongue.storage.replay import load_replay_recordings
from newtongue.training.backbone_planner import BACKBONE_SPECS
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.example import Example, get_audio_id
from newtongue.training.data.loader import Extractor, FeatureLoader
from newtongue.training.data.sampler import interleave
from newtongue.training.data.split import Split
from newtongue.training.methods.base import list_parameters
from newtongue.training.methods.lamer import ADAPT_REPLAY_FRACTION, EXPERT_LEARNING_RATE_SCALE, create_expert_config
from newtongue.training.planner import REFIT_FRACTION, Workload
from newtongue.training.postprocess.replay import save_replay_set
from newtongue.training.regression import RegressionGuard
from newtongue.training.stage import ParameterGroup, Stage
from newtongue.training.tasks import Task
from newtongue.training.tasks.masked_prediction import (
    DEFAULT_OBJECTIVE,
    NEW_AUDIO,
    PAPER_OBJECTIVE,
    REPLAYED_AUDIO,
    MaskedPredictionTask,
    UnitPredictor,
)

logger = logging.getLogger(__name__)

MIN_PIECE_SECONDS, MAX_PIECE_SECONDS = 0.5, 12.0
MAX_VALIDATION_PIECES = 16
KMEANS_FRAMES, CALIBRATION_FRAMES = 60_000, 3000
# This many recordings are read alternately, so that a short run does not use only the start of the first.
OPEN_RECORDINGS = 16
PREDICTOR_PART, PREDICTOR_LEARNING_RATE_SCALE = "(predictor)", 0.5


def adapt_backbone(
    request: RunRequest, recordings: Sequence[Recording], replay: Sequence[Recording], options: AdaptOptions
) -> Adaptation:
    with request.store.lock_for_writing():
        if not options.backbone:
            _require_unambiguous_backbone(request.store.read_state())
        base = load_base_model(request, options)
        teacher = base.model.backbone
        # The default teacher knows less than the planner's other backbone, which therefore teaches itself.
        default_name = teacher.checkpoint.name if teacher.checkpoint.name in BACKBONE_SPECS else DEFAULT_BACKBONE
        if (teacher_name := Checkpoint.resolve_name(str(options.teacher or default_name))) != teacher.checkpoint.name:
            teacher = load_backbone(Checkpoint(teacher_name), request.backend)
            request = replace(request, start_time=request.start_time + teacher.checkpoint.download_seconds)
        if options.teacher_layer and options.teacher_layer > teacher.num_layers:
            raise DataError(f"--teacher-layer {options.teacher_layer}: the teacher has {teacher.num_layers} layers")
        if teacher.hop_length != base.model.backbone.hop_length:
            raise ModelError(f"{teacher.checkpoint.name}: its frame rate differs from the backbone's")

        groups, datasets = load_refittable_groups(base)
        transcribed = [example.audio for dataset in datasets.values() for example in dataset.split.train]
        replay = [*replay, *transcribed]
        if UNTRANSCRIBED_KEY in base.state.samples:
            replay += load_replay_recordings(base.store.get_replay_directory(base.state, UNTRANSCRIBED_KEY))
        sources = {NEW_AUDIO: recordings, REPLAYED_AUDIO: [] if options.replay is False else replay}
        inputs = [list(map(get_audio_id, group)) for group in sources.values()], base.state.weights
        with open_run(request, base, options, UNTRANSCRIBED_KEY, inputs) as run:
            job = PretrainingJob(run, options, teacher, sources, transcribed, has_refit=bool(datasets))
            unit_error = run_pipeline(job).training.scores[NEW_AUDIO].cer
            checks, moved, identified = {}, set[str](), {}
            if datasets:
                refit = run_pipeline(RefitJob(run, job.model, groups, datasets, job.create_update()))
                assert refit.update and refit.finalization
                identified = refit.finalization.identification_rates
                checks, moved = refit.training.guard.summarize(refit.training.scores), set(refit.update.scores)
            seconds = {name: round(job.sum_seconds(name), 2) for name in sources}
            return Adaptation(
                layer=job.layer,
                audio_seconds=seconds[NEW_AUDIO],
                replayed_seconds=seconds[REPLAYED_AUDIO],
                unit_error=unit_error,
                skipped=tuple(skipped for dataset in job.all_datasets.values() for skipped in dataset.skipped.values()),
                guard=checks,
                stayed=tuple(language for language in base.state.languages if language not in moved),
                seconds=run.budget.elapsed_seconds,
                identified=identified,
            )


class PretrainingJob(Job):
    """Masked prediction on pieces of `sources`. If a refit follows, that job commits the experts."""

    name = "pretraining"
    layer: int

    def __init__(
        self,
        run: RunContext,
        options: AdaptOptions,
        teacher: Backbone,
        sources: Mapping[str, Sequence[Recording]],
        transcribed: Sequence[Recording],
        has_refit: bool,
    ) -> None:
        new, replayed = (LanguageDataset(name, Split([], []), len(group)) for name, group in sources.items())
        super().__init__(run, model := run.base.model.clone(), {NEW_AUDIO: new})
        self.earlier_datasets = {REPLAYED_AUDIO: replayed}
        self.options, self.teacher, self.sources, self.has_refit = options, teacher, sources, has_refit
        self.stored_paths = {recording.path for recording in transcribed}
        if has_refit and run.budget.is_limited:
            self.reserved_seconds = REFIT_FRACTION * run.budget.limit_seconds

        base_experts = run.base.model.experts.get(model.latest_experts)
        backbone = model.backbone
        layer_count = options.layer or (backbone.num_layers if options.uses_paper_recipe else backbone.default_layer)
        config = create_expert_config(options, layer_count, base_experts.config if base_experts else None)
        self.layer = len(config.allocation)
        if options.layer not in (None, self.layer):
            raise DataError("the model's first experts fixed --layer; omit it")
        base_key = model.get_common_feature_key(self.layer, model.latest_experts)
        self.base_extractor = run.loader.create_layer_extractor(base_key, EncoderAdapters(experts=base_experts))
        teacher_key = FeatureKey(options.teacher_layer or teacher.default_layer)
        self.teacher_extractor = run.loader.with_backbone(teacher).create_layer_extractor(teacher_key)
        self.experts_name = model.add_experts(config, copy_from=model.latest_experts)
        objective = PAPER_OBJECTIVE if options.uses_paper_recipe else DEFAULT_OBJECTIVE
        self.predictor = UnitPredictor(backbone.hidden_size, teacher.hidden_size, options.units, objective)
        self.predictor.to(backbone.backend.device)
        self.estimated_frames = {name: _estimate_frames(group, run.loader) for name, group in sources.items()}

        def get_parameter_groups() -> list[ParameterGroup]:
            return [
                ParameterGroup(list_parameters(model.experts[self.experts_name]), EXPERT_LEARNING_RATE_SCALE),
                ParameterGroup(list_parameters(self.predictor), PREDICTOR_LEARNING_RATE_SCALE),
            ]

        self.stages = [
            Stage(
                "units", [NEW_AUDIO], get_parameter_groups, 1, runs_backbone=True, replay_fraction=ADAPT_REPLAY_FRACTION
            )
        ]

    def describe_workload(self) -> Workload:
        frames = self.estimate_train_frames()
        validation_frames = min(
            frames // 10, round(MAX_VALIDATION_PIECES * MAX_PIECE_SECONDS / self.run.loader.frame_seconds)
        )
        return Workload(
            self.stages, 1, frames, validation_frames, steps=self.steps, allows_copies=False, is_validation_encoded=True
        )

    def estimate_train_frames(self) -> int:
        new_frames, replayed_frames = self.estimated_frames.values()
        return min(new_frames + replayed_frames, round(new_frames / (1 - ADAPT_REPLAY_FRACTION)))

    def estimate_clip_frames(self) -> float:
        recording_frames = self.estimated_frames[NEW_AUDIO] / len(self.sources[NEW_AUDIO])
        return min(max(recording_frames, 1), MAX_PIECE_SECONDS / self.run.loader.frame_seconds)

    def convert_required_seconds(self, seconds: float) -> float:
        elapsed_seconds = self.run.budget.elapsed_seconds
        return (elapsed_seconds + seconds) / (1 - REFIT_FRACTION) - elapsed_seconds if self.has_refit else seconds

    def add_modules(self, layer: int) -> list[str]:
        self.model.auxiliary[PREDICTOR_PART] = self.predictor
        return [self.experts_name, PREDICTOR_PART]

    def create_guard(self) -> RegressionGuard:
        return RegressionGuard()

    def create_extractor(self) -> Extractor:
        return self.teacher_extractor

    def iter_examples(self, get_copy_count: Callable[[], int]) -> Iterator[Example]:
        """Yield new and replayed pieces in the proportion of a batch, until the new audio ends."""
        streams = {name: self._iter_pieces(name) for name in self.sources}
        fractions = {NEW_AUDIO: 1 - ADAPT_REPLAY_FRACTION, REPLAYED_AUDIO: ADAPT_REPLAY_FRACTION}
        frames = dict.fromkeys(streams, 0)
        while NEW_AUDIO in streams:
            name = min(streams, key=lambda name: frames[name] / fractions[name])
            if (example := next(streams[name], None)) is None:
                del streams[name]
            else:
                frames[name] += self.run.loader.count_frames(example)
                yield example

    def can_start_training(self) -> bool:
        return len(self.datasets[NEW_AUDIO].train) >= 2

    def initialize(self) -> None:
        """Hold out validation pieces, store a replay set, and fit the units."""
        run, loader = self.run, self.run.loader
        for dataset in self.all_datasets.values():
            dataset.log_skipped()
            random.Random(0).shuffle(dataset.train)
            count = min(MAX_VALIDATION_PIECES, math.ceil(len(dataset.train) / 10))
            dataset.validation, dataset.train = dataset.train[:count], dataset.train[count:]
        if not self.datasets[NEW_AUDIO].train:
            raise DataError("too little to adapt on: the recordings contain fewer than two regions of speech")
        seconds = (format_duration(self.sum_seconds(name)) for name in self.sources)
        logger.info("adapting on %s of speech, and replaying %s", *seconds)
        pieces = list(interleave(dataset.train for dataset in self.all_datasets.values()))
        unstored = [piece for piece in pieces if piece.audio.path not in self.stored_paths]
        save_replay_set(run.workspace / "replay", unstored, [], loader, run.hyperparameters.replay_seconds)
        shuffled = random.Random(self.options.seed).sample(pieces, len(pieces))
        self.predictor.fit_centroids(self.teacher_extractor(loader.take_frames(shuffled, KMEANS_FRAMES)))
        self.predictor.calibrate(self.base_extractor(loader.take_frames(shuffled, CALIBRATION_FRAMES)))

    def create_task(self, stage: Stage) -> Task:
        experts = self.model.experts[self.experts_name]
        return MaskedPredictionTask(
            self.run.loader, experts, self.predictor, self.teacher_extractor, self.base_extractor
        )

    def accept(self, result: TrainingResult) -> ModelUpdate | None:
        del self.model.auxiliary[PREDICTOR_PART]
        return None if self.has_refit else self.create_update()

    def create_update(self) -> ModelUpdate:
        return ModelUpdate("adapt", [self.experts_name], {}, {UNTRANSCRIBED_KEY: self.run.workspace / "replay"})

    def sum_seconds(self, name: str) -> float:
        dataset = self.all_datasets[name]
        return self.run.loader.sum_seconds(dataset.train + dataset.validation)

    def _iter_pieces(self, name: str) -> Iterator[Example]:
        recordings = self.sources[name]
        for group in batched(random.Random(0).sample(recordings, len(recordings)), OPEN_RECORDINGS, strict=False):
            yield from interleave(self._cut_recording(recording, name) for recording in group)

    def _cut_recording(self, recording: Recording, name: str) -> Iterator[Example]:
        """Yield the recording's speech regions, with their samples cached."""
        try:
            for chunk in split_at_pauses(recording.iter_blocks(), MAX_PIECE_SECONDS):
                for position, waveform in find_speech_regions(*chunk):
                    if len(waveform) >= MIN_PIECE_SECONDS * SAMPLE_RATE:
                        start = recording.start + position / SAMPLE_RATE
                        audio = replace(recording, start=start, end=start + len(waveform) / SAMPLE_RATE)
                        self.run.loader.store_waveform(example := Example(audio, (), name), waveform)
                        yield example
        except AudioError as error:
            self.all_datasets[name].skip(str(recording), str(error))


def _require_unambiguous_backbone(state: ModelState) -> None:
    """The latest backbone is the default, unless it is only one of several that have languages."""
    choices = [f"{backbone.name} ({', '.join(backbone.labels)})" for backbone in state.backbones if backbone.labels]
    if len(choices) > 1 and state.latest_backbone.labels:
        raise DataError(f"the model has languages on {' and '.join(choices)}; choose one to adapt with --backbone")


def _estimate_frames(recordings: Sequence[Recording], loader: FeatureLoader) -> int:
    """Return the total frames, extrapolated from the headers of a few recordings."""
    sample, seconds = random.Random(0).sample(recordings, min(OPEN_RECORDINGS, len(recordings))), 0.0
    for recording in sample:
        with suppress(AudioError):
            seconds += (recording.end or recording.read_info().seconds) - recording.start
    return round(seconds * len(recordings) / max(len(sample), 1) / loader.frame_seconds)
