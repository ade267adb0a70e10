"""The pipeline's phases around training: replay sets, language models, profiles and the commit."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from newtongue.inference.language_profile import ProfileTable
from newtongue.models.config import FusionWeights
from newtongue.modules.output_layer import OutputLayer
from newtongue.pipelines.identification import IdentificationRates, guard_identification
from newtongue.pipelines.job import Job, ModelUpdate, TrainingResult
from newtongue.progress import FinalizationStarted
from newtongue.results import Score
from newtongue.storage import UNTRANSCRIBED_KEY, HistoryEntry, get_profile_part_name
from newtongue.training.hashing import hash_values
from newtongue.training.monitor import PlanMonitor
from newtongue.training.postprocess.language_model import (
    MAX_TUNING_FRAMES,
    LanguageModelPair,
    tune_fusion,
)
from newtongue.training.postprocess.replay import save_language_replay_set
from newtongue.training.tasks.ctc import iter_logits


@dataclass(frozen=True)
class Artifacts:
    """What does not depend on training. It is built first, so that the plan divides the time that really remains."""

    language_models: dict[str, LanguageModelPair]
    profiles: ProfileTable
    replay_directories: dict[str, Path]


@dataclass(frozen=True)
class FinalizationResult:
    """`update` is the one that the guard on identification allows. `fusion` has the languages whose n-gram helps."""

    update: ModelUpdate
    fusion: dict[str, tuple[FusionWeights, Score]]
    profiles: ProfileTable
    identification_rates: IdentificationRates


def save_replay_sets(job: Job) -> dict[str, Path]:
    """Write a replay set in the workspace for each language of `job.texts`, and return the directories."""
    run, directories = job.run, {}
    for language, texts in job.texts.items():
        directories[language] = directory = run.workspace / f"replay-{hash_values(language)}"
        dataset, max_seconds = job.datasets[language], run.hyperparameters.replay_seconds
        save_language_replay_set(directory, dataset, texts, run.loader, max_seconds)
    return directories


def finalize_update(
    job: Job, monitor: PlanMonitor, result: TrainingResult, update: ModelUpdate, artifacts: Artifacts
) -> FinalizationResult:
    """Measure the profiles and tune the language models, at the size that the remaining time allows."""
    model, loader, datasets = job.model, job.run.loader, job.all_datasets
    scale = monitor.revise(completed_stages=len(job.stages)).finalization_scale
    monitor.emit(FinalizationStarted(**monitor.get_timing()))
    update, identification = guard_identification(job, result, update, artifacts.profiles, scale)
    for module in chain.from_iterable(part.modules() for part in model.parts.values()):
        if isinstance(module, OutputLayer):
            module.fold_tied_weights()

    fusion = {}
    for index, (language, language_models) in enumerate(artifacts.language_models.items()):
        config = model.languages[language]
        frame_count = min(MAX_TUNING_FRAMES, loader.sum_frames(datasets[language].validation))
        examples = loader.take_frames(
            datasets[language].validation, frame_count * (scale if result.ran_backbone else 1)
        )
        logits = list(iter_logits(model, examples, loader, loader.create_model_extractor(model, [language])))
        has_time = monitor.create_deadline(1 / (len(artifacts.language_models) - index))
        if tuned := tune_fusion(language_models, config, logits, [example.text for example in examples], has_time):
            fusion[language] = tuned
    return FinalizationResult(update, fusion, identification.profiles, identification.rates)


def commit_update(job: Job, artifacts: Artifacts, finalization: FinalizationResult) -> None:
    base, model, update = job.run.base, job.model, finalization.update
    languages = dict(model.languages)
    for language, score in update.scores.items():
        config = languages[language]
        # The guard compares with the best CER on the whole validation set.
        best_cer = min(score.cer, config.best_cer) if job.all_datasets[language].is_fully_validated else config.best_cer
        languages[language] = replace(config, validation_cer=score.cer, best_cer=best_cer)
    for language in artifacts.language_models:
        tuned = finalization.fusion.get(language)
        languages[language] = replace(languages[language], fusion=tuned[0] if tuned else None)
    backbone = base.directory_state.get_backbone(base.state.backbone)
    backbone = replace(
        backbone,
        revision=base.state.revision,
        shared=model.puma_config,
        experts={name: experts.config for name, experts in model.experts.items()},
        is_adapted=backbone.is_adapted or UNTRANSCRIBED_KEY in update.replay_directories,
    )
    state = base.directory_state.merge_backbone(backbone, languages)
    cers = {language: config.validation_cer for language, config in state.languages.items()}
    entry = HistoryEntry.create(update.command, list(job.texts), cers, job.run.checkpoint.state.curves)
    parts = {backbone.get_weights_key(name): weights for name, weights in model.get_weights(update.part_names).items()}
    for (backbone_name, language), profile in (base.profiles | finalization.profiles).items():
        key = state.get_backbone(backbone_name).get_weights_key(get_profile_part_name(language))
        if (backbone_name, language) in finalization.profiles or key not in state.weights:
            parts[key] = profile
    ngrams = {language: models.full.to_tensors() for language, models in artifacts.language_models.items()}
    samples = {**artifacts.replay_directories, **update.replay_directories}
    base.store.commit(replace(state, history=(*state.history, entry)), parts, samples, ngrams)
