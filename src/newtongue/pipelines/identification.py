"""The pipeline's work on language identification: new and refreshed profiles, and the guard on them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from newtongue.errors import TrainingError
from newtongue.inference.language_profile import Profile, ProfileTable, get_profile_layers
from newtongue.models.multilingual import FeatureKey
from newtongue.pipelines.job import Job, ModelUpdate, TrainingResult
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.loader import Extractor
from newtongue.training.identification_guard import (
    IdentificationChange,
    IdentificationSample,
    Outcomes,
    PairedComparison,
)
from newtongue.training.planner import TrainingPlan
from newtongue.training.postprocess.profiles import (
    ACOUSTIC_FRAMES,
    CONFIDENCE_FRAMES,
    EVALUATION_FRAMES,
    add_profile_layers,
    correct_confidence_profile,
    measure_acoustic_profile,
    measure_confidence_profiles,
    merge_acoustic_profiles,
)

logger = logging.getLogger(__name__)

# The fraction of each language's clips that are identified: before the run, or `None` for a new one, and after it.
type IdentificationRates = dict[str, tuple[float | None, float]]


@dataclass(frozen=True)
class IdentificationResult:
    """What an update does to identification.

    Attributes:
        profiles: The profiles that are new or have changed.
        changed_labels: The earlier languages whose heads give other outputs.
        faults: Why the update must not be committed, by language.
        notices: What the user should know if it is.
    """

    profiles: ProfileTable
    changed_labels: Sequence[str]
    rates: IdentificationRates = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def create_profiling_extractor(job: Job, plan: TrainingPlan) -> Extractor:
    """Return the job's extractor, which also caches what the acoustic profiles need, where that is the same pass."""
    loader, layers = job.run.loader, {}
    for language in filter(partial(_reads_plain_backbone, job), job.texts):
        dataset = job.datasets[language]
        examples = dataset.filter_valid_examples(dataset.split.train, loader)
        for example in loader.take_frames(examples, _count_profile_frames(job, language, plan)) + dataset.validation:
            layers[example.audio_id] = job.model.languages[language].layer
    return add_profile_layers(job.create_extractor(), loader, layers)


def compute_acoustic_profiles(job: Job, plan: TrainingPlan) -> ProfileTable:
    """Return the acoustic profiles of the languages of `job.texts`, and those that a new backbone lacks.

    Each language is profiled on its own backbone and on those that are no wider.
    """
    if not job.texts:
        return {}
    base, profiles = job.run.base, {}
    stored_profiles, backbone_names = base.profiles, _get_backbone_names(job)
    for name, model in base.fast_models.items():
        loader = job.run.loader.with_backbone(model.backbone)
        for label, own_name in backbone_names.items():
            stored, frame_count = stored_profiles.get((name, label)), plan.finalization_scale * ACOUSTIC_FRAMES
            if base.get_hidden_size(own_name) < model.backbone.hidden_size:
                continue
            if label in job.texts:
                dataset = job.datasets[label]
                frame_count = _count_profile_frames(job, label, plan) if name == own_name else frame_count
                # A small corpus needs its validation clips too, which may have its only other speakers.
                examples = loader.take_frames(dataset.originals + dataset.validation, frame_count)
                profiles[name, label] = profile = measure_acoustic_profile(examples, loader)
                if stored:
                    # A short run reads only a few clips, which must not replace all that the stored profile describes.
                    full_count = dataset.estimate_train_frames(loader) + loader.sum_frames(dataset.held_out)
                    fraction = min(1.0, loader.sum_frames(examples) / min(full_count, ACOUSTIC_FRAMES))
                    profiles[name, label] = merge_acoustic_profiles(stored, profile, fraction * dataset.profile_weight)
            elif not stored and name != own_name and (replayed := base.load_dataset(label)):
                examples = loader.take_frames(replayed.split.train + replayed.held_out, frame_count)
                profiles[name, label] = measure_acoustic_profile(examples, loader)
    return profiles


def guard_identification(
    job: Job, result: TrainingResult, update: ModelUpdate, acoustic_profiles: ProfileTable, scale: float
) -> tuple[ModelUpdate, IdentificationResult]:
    """Return `update` or, if that harms identification, the job's update that leaves earlier languages unchanged.

    Raise `TrainingError` if the job has no such update, because its purpose is to change an earlier language.
    """
    identification = check_identification(job, update, acoustic_profiles, scale)
    faults = [f"{label}: {reason}" for label, reason in identification.faults.items()]
    is_rejected = bool(faults) and result.guard.is_enforced
    if is_rejected and job.texts.keys() & identification.changed_labels:
        raise TrainingError(
            f"{'; '.join(faults)}, so the model is unchanged; check that the new recordings are all in "
            f"{', '.join(job.texts)}, or use --replace with all the data"
        )
    for fault in faults:
        logger.warning("%s", fault)
    if is_rejected:
        guard = replace(result.guard, rejected_languages=identification.changed_labels)
        fallback = job.accept(replace(result, guard=guard))
        assert fallback
        update, identification = fallback, check_identification(job, fallback, acoustic_profiles, scale)
    for notice in identification.notices:
        logger.warning("%s", notice)
    return update, identification


def check_identification(
    job: Job, update: ModelUpdate, acoustic_profiles: ProfileTable, scale: float
) -> IdentificationResult:
    """Complete the profiles for `update`, and compare identification before and after it.

    The measurements have `scale` times their full size, and are repeated in full if they show a loss.
    """
    if not update.scores:
        return IdentificationResult({}, ())
    check = _IdentificationCheck(job, update, acoustic_profiles)
    if scale < 1 and (result := check.run(scale)):
        return result
    result = check.run(1)
    assert result
    return result


class _IdentificationCheck:
    def __init__(self, job: Job, update: ModelUpdate, acoustic_profiles: ProfileTable) -> None:
        self.job, self.base, self.loader = job, job.run.base, job.run.loader
        self.acoustic_profiles = acoustic_profiles
        # A profile on a new backbone describes an unchanged language, so it also serves as the state before.
        self.stored_profiles = acoustic_profiles | self.base.profiles
        self.backbone_name = self.base.state.backbone
        previous, current = self.base.model.without_loras(), job.model.without_loras()
        # A language with a LoRA is identified on the shared experts, so it can change without being scored.
        self.changed_labels = [
            label
            for label in previous.languages
            if label in update.scores or previous.get_feature_key(label) != current.get_feature_key(label)
        ]
        self.new_labels = [label for label in current.languages if label not in previous.languages]
        # A language on a wider backbone takes part through its acoustic profile on this one.
        names = {
            label: name if name in self.base.fast_models else self.backbone_name
            for label, name in _get_backbone_names(job).items()
        }
        self.backbone_names = {label: name for label, name in names.items() if (name, label) in self.stored_profiles}
        self.labels = list(self.backbone_names)
        self.earlier_labels = [label for label in self.labels if label not in self.new_labels]
        self.datasets = {
            label: dataset
            for label in self.backbone_names
            if (dataset := job.all_datasets.get(label) or self.base.load_dataset(label))
        }

    def run(self, scale: float) -> IdentificationResult | None:
        """Return `None` if `scale` is below 1 and the sample shows a loss."""
        confidence_profiles, faults = {}, {}
        for label in filter(self.backbone_names.__contains__, (*self.changed_labels, *self.new_labels)):
            if label in self.datasets:
                confidence_profiles[self.backbone_name, label] = self._measure_confidence(self.datasets[label], scale)
            else:
                faults[label] = "its profile cannot be refreshed, as its recordings are missing from private/"
        profiles = _update_profiles(self.stored_profiles | self.acoustic_profiles, confidence_profiles)
        result = IdentificationResult({}, self.changed_labels, faults=faults)
        if len(self.backbone_names) > 1 and confidence_profiles:
            sample = self._measure_sample(scale)
            comparison = PairedComparison(sample, self.stored_profiles, self.earlier_labels)
            if any(change.is_worse for change in comparison.compare(profiles).values()):
                if scale < 1:
                    return None
                profiles = self._repair_profiles(profiles, confidence_profiles, comparison, result.notices)
            self._report_changes(
                comparison.compare(profiles), sample.classify(sample.after, profiles, self.labels), result
            )
        return replace(result, profiles={key: profiles[key] for key in self.acoustic_profiles | confidence_profiles})

    def _repair_profiles(
        self,
        profiles: ProfileTable,
        confidence_profiles: ProfileTable,
        comparison: PairedComparison,
        notices: list[str],
    ) -> ProfileTable:
        """Return profiles that lose fewer clips, if there are any, and append to `notices` what was changed."""
        with_stored_acoustics = _update_profiles(self.stored_profiles, confidence_profiles)
        if comparison.count_lost_clips(with_stored_acoustics) < comparison.count_lost_clips(profiles):
            profiles = with_stored_acoustics
            notices.append("the new recordings are left out of the acoustic profile, as they would harm identification")
        for label in self.changed_labels:
            key = self.backbone_name, label
            if key in confidence_profiles and (rebalanced := comparison.rebalance_profile(profiles, key)):
                profiles = profiles | {key: rebalanced}
                notices.append(f"{label}: its profile is rebalanced, as the change would harm identification")
        return profiles

    def _report_changes(
        self,
        changes: Mapping[str, IdentificationChange],
        outcomes: Mapping[str, Outcomes],
        result: IdentificationResult,
    ) -> None:
        """Fill in `result`. `outcomes` are among all languages, the new ones included."""
        for label, final in outcomes.items():
            change, clip_count = changes.get(label), len(final.is_correct)
            result.rates[label] = (change.before.accuracy if change else None, final.accuracy)
            if change and change.is_regression:
                result.faults[label] = (
                    f"its identification would fall from {change.before.accuracy:.0%} to "
                    f"{change.after.accuracy:.0%} of {clip_count} validation clips"
                )
            if change and (taken_count := int((change.after.is_correct & ~final.is_correct).sum())):
                result.notices.append(
                    f"{label}: with {', '.join(self.new_labels)} in the model, {taken_count} more of its {clip_count} "
                    "validation clips are misidentified; --language avoids that"
                )

    def _measure_confidence(self, dataset: LanguageDataset, scale: float) -> Profile:
        loader, model = self.loader, self.job.model
        is_new = dataset.language in self.new_labels
        # The features of `dataset.validation` are cached, which matters when there is no stored profile to correct.
        examples = loader.take_frames(dataset.validation if is_new else dataset.held_out, scale * CONFIDENCE_FRAMES)
        fraction = loader.sum_frames(examples) / loader.sum_frames(
            loader.take_frames(dataset.held_out, CONFIDENCE_FRAMES)
        )
        fraction *= dataset.profile_weight
        if is_new or fraction >= 1:
            return measure_confidence_profiles([model], examples, loader)[0]
        sampled, sampled_before = measure_confidence_profiles([model, self.base.model], examples, loader)
        stored = self.stored_profiles[self.backbone_name, dataset.language]
        return correct_confidence_profile(sampled, sampled_before, stored, fraction)

    def _measure_sample(self, scale: float) -> IdentificationSample:
        examples = [
            example
            for dataset in self.datasets.values()
            for example in self.loader.take_frames(dataset.held_out, scale * EVALUATION_FRAMES)
        ]
        models = self.base.fast_models | {self.backbone_name: self.job.model}
        previous_heads = dict.fromkeys(self.changed_labels, self.base.model)
        return IdentificationSample.measure(examples, self.backbone_names, models, previous_heads, self.loader)


def _update_profiles(profiles: ProfileTable, updates: ProfileTable) -> ProfileTable:
    return {key: profile | updates.get(key, {}) for key, profile in profiles.items()}


def _get_backbone_names(job: Job) -> dict[str, str]:
    """Return the backbone of every language that the model will have."""
    base = job.run.base
    return base.directory_state.backbone_names | dict.fromkeys(job.model.languages, base.state.backbone)


def _reads_plain_backbone(job: Job, language: str) -> bool:
    return job.model.get_feature_key(language) == FeatureKey(job.model.languages[language].layer)


def _count_profile_frames(job: Job, language: str, plan: TrainingPlan) -> float:
    """The profile shrinks with the rest of finalization, unless the pass for training already computes its layers."""
    is_deep_enough = job.model.languages[language].layer >= get_profile_layers(job.model.backbone)[-1]
    return ACOUSTIC_FRAMES * (1 if is_deep_enough and _reads_plain_backbone(job, language) else plan.finalization_scale)
