"""`add --more`: training a stored language further, on new clips and its replay set."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import batched

from newtongue.config import AddOptions
from newtongue.data import Utterance
from newtongue.errors import DataError, ModelError, TrainingError
from newtongue.models.config import SHARED_PART, LanguageConfig
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.config import HeadConfig
from newtongue.pipelines.add import describe_corpora, log_dataset, summarize_addition
from newtongue.pipelines.context import BaseModel, RunContext, RunRequest, load_base_model, open_run
from newtongue.pipelines.job import Job, ModelUpdate, TrainingResult
from newtongue.pipelines.more_text import add_text
from newtongue.pipelines.runner import run_pipeline
from newtongue.pipelines.segmentation import segment_long_utterances
from newtongue.results import Addition
from newtongue.storage.identity import SourceResolver
from newtongue.storage.inheritance import Inheritance
from newtongue.storage.replay import ClipRecord, read_replay_set
from newtongue.training.checkpoint import JobState
from newtongue.training.data.corrections import ClipMerger, remove_sentences
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.example import Example
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.data.sampler import interleave
from newtongue.training.data.split import Split
from newtongue.training.methods import HeadMethod
from newtongue.training.methods.base import REPLAY_FRACTION, list_head_parameters, list_puma_output_parameters
from newtongue.training.postprocess.language_model import NamedText, read_language_texts
from newtongue.training.postprocess.replay import create_records
from newtongue.training.regression import RegressionGuard
from newtongue.training.stage import ParameterGroup, Stage

logger = logging.getLogger(__name__)

# The validation set cannot show gains on new speakers and words, so its CER may rise by this factor.
MAX_CER_RATIO = 1.1
LEARNING_RATE_SCALE = 0.3
# The fraction of the time limit for decoding new clips and comparing them with the stored ones, in groups.
READING_FRACTION, READING_GROUP_SIZE = 0.15, 64
MERGE_JOB_NAME = "merge"


def train_further(request: RunRequest, corpora: Mapping[str, Sequence[Utterance]], options: AddOptions) -> Addition:
    """A language with no utterances gets only `options.text`."""
    if len(corpora) > 1:
        raise DataError("--more trains one language at a time")
    ((language, utterances),) = corpora.items()
    with request.store.lock_for_writing():
        base = load_base_model(request, options, continued_language=language)
        HeadMethod(base.model, [language], options, HeadConfig()).check_options()
        if language not in base.state.languages:
            raise ModelError(f"the model does not have {language} yet; omit --more")
        stored = _load_stored_dataset(base, language)
        if not utterances and not stored.held_out:
            raise ModelError(
                f"{language}: the model keeps no validation recordings on which to check the n-gram; give --text "
                f"together with a few minutes of recordings, as {language}=DATA"
            )
        stored_texts = read_replay_set(base.store.get_replay_directory(base.state, language)).read_texts()
        texts = read_language_texts(options.text, [language], tiers=options.tier, checked=options.checked)[language]
        inputs = describe_corpora(corpora), texts, base.state.weights, base.state.samples[language]
        with open_run(request, base, options, [language], inputs) as run:
            if not utterances:
                return add_text(run, stored, stored_texts, texts)
            orthography = base.state.languages[language].orthography
            segments = segment_long_utterances(run, language, utterances, orthography)
            job = FurtherTrainingJob(run, segments, stored, stored_texts, texts)
            job.datasets[language].report_normalization(utterances, orthography)
            return summarize_addition(job, run_pipeline(job), job.is_frozen)


def _load_stored_dataset(base: BaseModel, language: str) -> LanguageDataset:
    """Return the kept clips. A language with no record of any, as in an export, gets an `Inheritance`."""
    if dataset := base.load_dataset(language):
        return dataset
    config = base.state.languages[language]
    replay_set = read_replay_set(base.store.get_replay_directory(base.state, language))
    dataset = LanguageDataset.from_replay_set(language, replay_set, config.orthography)
    if dataset.inheritance:
        return dataset
    if replay_set.records:
        raise ModelError(
            "--more needs the training and validation recordings in private/, and some were deleted or erased; "
            "use --replace, with all the data or with only the label to train on those that remain"
        )
    # After `erase` has taken every clip, the texts that remain give the whole n-gram again.
    ngram = None if replay_set.directory.exists() else base.store.load_ngram(base.state, language)
    return replace(dataset, inheritance=Inheritance(config.seconds, ngram))


class FurtherTrainingJob(Job):
    """The validation set changes only by corrections, and is scored with the weights from before and after.

    A language that keeps no validation clips takes them from the new ones. `is_frozen` means that it shares its head
    with a language that cannot be replayed or scored, so only its own output rows train.
    """

    name = "more"

    def __init__(
        self,
        run: RunContext,
        utterances: Sequence[Utterance],
        stored: LanguageDataset,
        stored_texts: Sequence[NamedText],
        texts: Sequence[NamedText],
    ) -> None:
        self.language = language = stored.language
        model = run.base.model.clone()
        dataset = LanguageDataset.from_utterances(
            language, utterances, model.languages[language].orthography, stored.held_out
        )
        super().__init__(run, model, {language: dataset})
        others = [name for name in model.puma_languages if name != language and language in model.puma_languages]
        earlier_datasets = {name: earlier for name in others if (earlier := run.base.load_dataset(name))}
        self.is_frozen = len(earlier_datasets) < len(others)
        self.earlier_datasets, self.layer = {} if self.is_frozen else earlier_datasets, model.languages[language].layer
        self.default_seconds = run.hyperparameters.default_seconds
        superseded = self._merge_stored_examples(dataset, stored)
        stored_texts = remove_sentences(stored_texts, superseded, model.languages[language].orthography)
        self.texts = {language: [dataset.archived_text, *stored_texts, *texts]}

        def get_parameter_groups() -> list[ParameterGroup]:
            # At the full rate, a run with time to encode only a few clips would overfit them and forget the others.
            encoded_fraction = len(dataset.originals) / len(dataset.split.train)
            if dataset.inheritance:
                encoded_fraction *= 1 - dataset.inheritance.seconds / model.languages[language].seconds
            list_parameters = list_puma_output_parameters if self.is_frozen else list_head_parameters
            return [ParameterGroup(list_parameters(model, [language]), LEARNING_RATE_SCALE * encoded_fraction**0.75)]

        self.stages = [Stage("head", [language], get_parameter_groups, 1, replay_fraction=REPLAY_FRACTION)]

    def add_modules(self, layer: int) -> list[str]:
        if self.is_frozen:
            _add_own_rows(self.model, self.language)
        self.model.extend_vocabulary(self.language, self.datasets[self.language].vocabulary)
        return [self.language, SHARED_PART] if self.language in self.model.puma_languages else [self.language]

    def create_guard(self) -> RegressionGuard:
        """The language's own initial CER is measured too, but `accept` applies another rule to it."""
        run = self.run
        guard = RegressionGuard.measure(
            run.base.model, self.all_datasets, run.loader, run.hyperparameters.cer_tolerance
        )
        return replace(guard, best_cers={language: guard.best_cers[language] for language in self.earlier_datasets})

    def initialize(self) -> None:
        dataset = self.datasets[self.language]
        log_dataset(dataset, self.run.loader.sum_seconds(dataset.originals))

    def accept(self, result: TrainingResult) -> ModelUpdate:
        if regressions := result.guard.find_regressions(result.scores):
            raise TrainingError(f"{', '.join(regressions)} would get worse, so the model is unchanged")
        before, after = result.guard.initial_cers[self.language], result.scores[self.language].cer
        if after > MAX_CER_RATIO * before + result.guard.tolerance:
            raise TrainingError(
                f"{self.language}: the validation CER would rise from {before:.1%} to {after:.1%}, so the model is "
                "unchanged; check the new transcripts, or give more --time"
            )
        return ModelUpdate("add", result.part_names, result.scores)

    def _merge_stored_examples(self, dataset: LanguageDataset, stored: LanguageDataset) -> set[str]:
        """Combine the stored clips with the new ones in `dataset`, and return the transcripts that are superseded."""
        loader, config = self.run.loader, self.model.languages[self.language]
        if not stored.held_out:
            dataset.verify_split(loader)
        train, validation = (_attach_records(split, loader) for split in (stored.split.train, dataset.held_out))
        merger = ClipMerger(train, validation, stored.archived_records)
        unread_records = self._read_new_examples(dataset, merger)
        merged = merger.finish()
        if not merged.new_train and merged.validation == validation:
            dataset.log_skipped()
            raise DataError(f"{self.language}: none of the clips is usable, or all repeat validation sentences")
        if not merged.new_train and not merged.stored_train:
            raise DataError(f"{self.language}: the corrections leave no training clip; use --replace with all the data")

        dataset.split = Split(list(interleave([merged.new_train, merged.stored_train])), merged.validation)
        dataset.held_out, dataset.archived_records = merged.validation, merged.archived_records + unread_records
        retained_count = sum(example.is_stored for example in merged.validation)
        dataset.utterance_count += len(merged.stored_train) + retained_count
        if merged.superseded:
            message = "%s: replacing %d stored clips that have the same audio, %d of them in the validation set"
            logger.info(message, self.language, len(merged.superseded), len(set(validation) - set(merged.validation)))
        has_same_references = [clip.text for clip in merged.validation] == [clip.text for clip in stored.held_out]
        added_seconds = loader.sum_seconds(merged.added)
        if stored.inheritance:
            dataset.inheritance = stored.inheritance
            dataset.profile_weight = added_seconds / (config.seconds + added_seconds)
        self.model.languages[self.language] = replace(
            config,
            seconds=round(config.seconds + added_seconds, 2),
            utterances=config.utterances + len(merged.added),
            best_cer=config.best_cer if has_same_references else LanguageConfig.best_cer,
        )
        return {record.text for record in merged.superseded}

    def _read_new_examples(self, dataset: LanguageDataset, merger: ClipMerger) -> list[ClipRecord]:
        """Add the valid examples of `dataset` to `merger`, and return records of those that there was no time to read.

        Clips of files that the model already knows are always read, as they are probably corrections.
        """
        run, resolver = self.run, SourceResolver()
        records = {
            example: example.create_record(resolver.get_source(example.audio)) for example in dataset.split.train
        }
        known = {example for example, record in records.items() if merger.index.find_matches(record)}
        examples = sorted(records, key=lambda example: example not in known)
        # A resumed run must read the same examples.
        state = run.checkpoint.state.jobs.setdefault(MERGE_JOB_NAME, JobState())
        deadline_seconds = run.budget.elapsed_seconds + READING_FRACTION * run.budget.remaining_seconds
        read_count = 0
        for group in batched(examples[: state.example_count], READING_GROUP_SIZE, strict=False):
            is_late = state.example_count is None and run.budget.elapsed_seconds > deadline_seconds
            if is_late and read_count and group[0] not in known:
                break
            for example in _attach_records(list(dataset.filter_valid_examples(group, run.loader)), run.loader):
                merger.add_example(example)
            read_count += len(group)
        state.example_count = read_count
        if unread := examples[read_count:]:
            message = "%s: --time is too short to read %d more clips, so only their transcripts are used"
            logger.warning(message, self.language, len(unread))
        return [records[example] for example in unread]


def _add_own_rows(model: MultilingualCtcModel, language: str) -> None:
    """Give a PUMA language a private output layer if it has none. Its zero weights change no logit."""
    weights = model.parts[language].state_dict()
    model.add_language(language, replace(model.languages[language], own_rows=True))
    model.parts[language].load_state_dict(weights, strict=False)


def _attach_records(examples: Sequence[Example], loader: FeatureLoader) -> list[Example]:
    records = create_records(examples, loader)
    return [replace(example, record=record) for example, record in zip(examples, records, strict=True)]
