"""`add`: training new languages."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from newtongue.backbones import MAX_CLIP_SECONDS, EncoderAdapters
from newtongue.config import AddOptions
from newtongue.data import ReadOptions, Utterance, read_languages
from newtongue.errors import DataError, ModelError, TrainingError
from newtongue.models.config import SHARED_PART
from newtongue.modules.config import HeadConfig
from newtongue.pipelines.backbone_selection import save_selection, select_backbone
from newtongue.pipelines.context import RunContext, RunRequest, load_base_model, open_run
from newtongue.pipelines.job import Job, ModelUpdate, TrainingResult
from newtongue.pipelines.retrain import load_kept_corpus
from newtongue.pipelines.runner import PipelineResult, run_pipeline
from newtongue.pipelines.segmentation import segment_long_utterances
from newtongue.progress import format_duration
from newtongue.results import Addition, LanguageResult
from newtongue.text.normalizer import Orthography
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.example import get_audio_id
from newtongue.training.hashing import hash_values
from newtongue.training.layer_probe import select_layer
from newtongue.training.methods import METHOD_CLASSES, Method
from newtongue.training.postprocess.language_model import NamedText, read_language_texts
from newtongue.training.tasks import Scores

logger = logging.getLogger(__name__)

MIN_CHUNK_SECONDS = 8.0
# When the time limit allows fewer steps per language than this, a lower CER already shows that training was cut short.
SHORT_RUN_STEPS, SHORT_RUN_MAX_CER_RATIO = 300, 0.7


def add_languages(request: RunRequest, corpora: Mapping[str, Sequence[Utterance]], options: AddOptions) -> Addition:
    """A language with no utterances is retrained on the clips that the model keeps."""
    store, languages = request.store, list(corpora)
    with store.lock_for_writing():
        known = [language for language in languages if language in store.read_state().languages]
        if known and not options.replace:
            raise ModelError(
                f"{store.directory} already has {', '.join(known)}; add --more to train it further, or --replace"
            )
        texts = read_language_texts(options.text, languages, tiers=options.tier, checked=options.checked)
        validation = _read_validation_sets(corpora, options)
        kept = {language: load_kept_corpus(store, language, options) for language in languages if not corpora[language]}
        texts |= {language: corpus.texts + texts[language] for language, corpus in kept.items()}

        clips = {language: corpora[language] or kept[language].dataset.split.train for language in languages}
        selection = select_backbone(request, clips, options, store.get_workspace(hash_values(sorted(languages))))
        request = replace(request, start_time=request.start_time + selection.download_seconds)
        base = load_base_model(request, replace(options, backbone=selection.backbone), known)
        head_config = HeadConfig(width=request.hyperparameters.head_width)
        method = METHOD_CLASSES[options.method](base.model.clone(), languages, options, head_config)
        method.check_options()

        affected = [] if options.freeze else method.list_affected_languages()
        earlier = {language: dataset for language in affected if (dataset := base.load_dataset(language))}
        if missing := [language for language in affected if language not in earlier]:
            logger.warning(
                "%s: recordings are missing from private/, so the guard cannot score them", ", ".join(missing)
            )
            if options.is_guarded:
                method.is_frozen, earlier = True, {}

        shared = base.state.weights.get(SHARED_PART) if set(affected) & base.model.puma_languages.keys() else None
        described = describe_corpora(corpora) + describe_corpora(validation)
        described += [(corpus.version,) for corpus in kept.values()]
        inputs = described, texts, list(earlier), shared, base.state.shared
        with open_run(request, base, options, sorted(languages), inputs) as run:
            save_selection(selection, run.workspace)
            declared = Orthography(options.declared_letters, options.keep_case, options.keep_markup)
            datasets, orthographies = {}, {}
            for language, utterances in corpora.items():
                if corpus := kept.get(language):
                    datasets[language], orthographies[language] = corpus.dataset, corpus.orthography
                    corpus.dataset.verify_split(run.loader)
                    continue
                orthographies[language] = orthography = declared.fit(utterance.text for utterance in utterances)
                segments = segment_long_utterances(run, language, utterances, orthography)
                if held_out := validation.get(language):
                    dataset = LanguageDataset.from_splits(language, segments, held_out, orthography, run.loader)
                else:
                    dataset = LanguageDataset.from_utterances(language, segments, orthography)
                datasets[language] = dataset
                dataset.report_normalization(utterances, orthography)
                dataset.verify_split(run.loader)
            job = AddJob(run, method, orthographies, datasets, earlier, texts)
            job.layer = job.layer or selection.layer
            return summarize_addition(job, run_pipeline(job), method.is_frozen)


def _read_validation_sets(
    corpora: Mapping[str, Sequence[Utterance]], options: AddOptions
) -> dict[str, list[Utterance]]:
    """Return the utterances of `options.validation`. A corpus that has splits gives its development split."""
    if not options.validation:
        return {}
    read_options = ReadOptions(channel=options.channel, tiers=options.tier, split="dev", checked=options.checked)
    validation = read_languages(options.validation, read_options, next(iter(corpora)) if len(corpora) == 1 else "")
    if unknown := [language for language in validation if not corpora.get(language)]:
        raise DataError(f"--validation has {unknown[0]}, for which no DATA is given")
    return validation


class AddJob(Job):
    name = "add"

    def __init__(
        self,
        run: RunContext,
        method: Method,
        orthographies: Mapping[str, Orthography],
        datasets: Mapping[str, LanguageDataset],
        earlier_datasets: Mapping[str, LanguageDataset],
        texts: Mapping[str, Sequence[NamedText]],
    ) -> None:
        super().__init__(run, method.model, datasets)
        self.method, self.orthographies = method, orthographies
        self.earlier_datasets, self.texts, self.uses_replay = earlier_datasets, texts, method.options.replay
        self.stages, self.layer = method.create_stages(), method.get_fixed_layer()
        self.default_seconds = run.hyperparameters.default_seconds

    def probe_layer(self, frame_count: int) -> int:
        model, loader, experts = self.model, self.run.loader, self.method.base_experts
        examples = loader.take_frames(self.iter_valid_examples(self.datasets), frame_count)
        experts_digest = model.get_common_feature_key(0, experts).experts_digest
        adapters = EncoderAdapters(experts=model.experts[experts] if experts_digest else None)
        layer = select_layer(examples, loader, adapters, experts_digest)
        logger.info("reading layer %d of the backbone's %d", layer, model.backbone.num_layers)
        return layer

    def add_modules(self, layer: int) -> list[str]:
        vocabularies = {language: dataset.vocabulary for language, dataset in self.datasets.items()}
        return self.method.add_modules(vocabularies, self.orthographies, layer)

    def initialize(self) -> None:
        self.method.initialize_heads(self.datasets, self.run.loader)
        for language, dataset in self.datasets.items():
            durations = [self.run.loader.sum_seconds([example]) for example in dataset.originals]
            # The head knows chunks as long as its training clips, and attention is cheaper on shorter ones.
            chunk_seconds = float(np.clip(np.percentile(durations, 99) * 1.1, MIN_CHUNK_SECONDS, MAX_CLIP_SECONDS))
            self.model.languages[language] = replace(
                self.model.languages[language],
                seconds=round(sum(durations), 2),
                utterances=len(durations),
                window_seconds=round(chunk_seconds, 1),
            )
            log_dataset(dataset, sum(durations))

    def accept(self, result: TrainingResult) -> ModelUpdate:
        scores = result.scores
        if regressions := result.guard.find_regressions(scores):
            logger.warning("%s would get worse, so the shared weights stay unchanged", ", ".join(regressions))
            self.model.load_weights(result.baseline_weights)
            scores, self.method.is_frozen = result.baseline_scores, True
        self._require_learning(scores, result.step_count)
        self.method.prune_modules()
        return ModelUpdate("add", [name for name in result.part_names if name in self.model.parts], scores)

    def _require_learning(self, scores: Scores, step_count: int) -> None:
        run = self.run
        max_cer = run.hyperparameters.max_cer
        if run.budget.is_limited and not self.steps and step_count < SHORT_RUN_STEPS * len(self.datasets):
            max_cer *= SHORT_RUN_MAX_CER_RATIO
        for language in self.datasets:
            score = scores[language]
            if score.cer <= max_cer:
                continue
            run.checkpoint.reject_job(self.name)
            symptom = (
                "writes almost nothing" if score.is_blank_collapsed else f"has a validation CER of {score.cer:.0%}"
            )
            remedy = "check that each transcript belongs to its recording, or add recordings"
            if self.steps or run.budget.is_limited:
                limit = (
                    f"--steps {4 * self.steps}"
                    if self.steps
                    else f"--time {format_duration(4 * run.budget.limit_seconds)}"
                )
                remedy = f"repeat the command with {limit} to continue training; if that does not help, {remedy}"
            raise TrainingError(f"{language}: the model still {symptom}, so it was not saved; {remedy}")


def describe_corpora(corpora: Mapping[str, Sequence[Utterance]]) -> list[tuple[str, ...]]:
    """Return the values that identify the data in a checkpoint's fingerprint."""
    return [
        (language, get_audio_id(utterance.audio), utterance.text, utterance.speaker)
        for language, utterances in corpora.items()
        for utterance in utterances
    ]


def log_dataset(dataset: LanguageDataset, seconds: float) -> None:
    dataset.log_skipped()
    logger.info(
        "%s: %d letters; training on %d clips (%s), validating on %d%s",
        dataset.language,
        len(dataset.vocabulary) - 1,
        used_count := len(dataset.originals),
        format_duration(seconds),
        len(dataset.validation),
        " by other speakers" if dataset.split.is_speaker_disjoint else "",
    )
    if (unread_count := sum(example.origin not in dataset.skipped for example in dataset.split.train) - used_count) > 0:
        logger.warning("%s: --time or --steps is too short to read %d more clips", dataset.language, unread_count)


def summarize_addition(job: Job, result: PipelineResult, is_frozen: bool) -> Addition:
    assert result.update and result.finalization
    languages = {}
    for language, dataset in job.datasets.items():
        config, score = job.model.languages[language], result.update.scores[language]
        tuned, originals = result.finalization.fusion.get(language), dataset.originals
        languages[language] = LanguageResult(
            method=config.method,
            backbone=job.model.backbone.checkpoint.name,
            layer=config.layer,
            cer=score.cer,
            wer=score.wer,
            utterances=len(originals),
            seconds=round(job.run.loader.sum_seconds(originals), 2),
            validation_utterances=len(dataset.validation),
            unheard_speakers=dataset.split.is_speaker_disjoint,
            unused=dataset.utterance_count - len(originals) - len(dataset.validation) - len(dataset.skipped),
            skipped=tuple(dataset.skipped.values()),
            removed=dict(dataset.removed.most_common()),
            markup=dict(dataset.markup.most_common()),
            beam=tuned[1] if tuned else None,
            cer_before=result.training.guard.initial_cers.get(language),
        )
    checks = result.training.guard.summarize(result.training.scores)
    elapsed_seconds = job.run.budget.elapsed_seconds
    return Addition(languages, checks, is_frozen, elapsed_seconds, result.finalization.identification_rates)
