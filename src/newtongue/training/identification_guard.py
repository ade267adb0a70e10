"""The guard on identification: a paired comparison of validation clips, before and after a change."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from newtongue.inference.language_id import Evidence, HeadEnsemble, LanguageClassifier
from newtongue.inference.language_profile import Profile, ProfileTable, compute_confidences
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.training.data.example import Example
from newtongue.training.data.loader import FeatureLoader

# A language's mean probability on its own clips may fall by this much.
PROBABILITY_TOLERANCE = 0.05
# A regression must exceed the tolerance by this many standard errors (one-sided, 95%), and lose this many clips.
CRITICAL_Z_SCORE, MIN_LOST_CLIPS = 1.645, 2
# The shifts of a head's normalized confidence that may repair a regression, in the order of preference.
CONFIDENCE_SHIFTS = (0.1, -0.1, 0.2, -0.2, 0.35, -0.35, 0.5, -0.5)
# The normalized confidence that is assumed for a head that is not run, on speech in another language.
ASSUMED_FOREIGN_CONFIDENCE = -0.6


class Outcomes(NamedTuple):
    """For each clip of a language: that language's probability, and whether it is the most probable."""

    probabilities: Tensor
    is_correct: Tensor

    @property
    def accuracy(self) -> float:
        return int(self.is_correct.sum()) / len(self.is_correct)


@dataclass(frozen=True)
class IdentificationChange:
    """One earlier language's clips, identified among the earlier languages only: a new one may rightly take some."""

    before: Outcomes
    after: Outcomes

    @property
    def lost_count(self) -> int:
        return int(self.before.is_correct.sum() - self.after.is_correct.sum())

    @property
    def is_worse(self) -> bool:
        """Whether the sample is worse, which may be by chance."""
        return self.lost_count > 0 and bool(self._probability_drops.mean() > PROBABILITY_TOLERANCE)

    @property
    def is_regression(self) -> bool:
        """Whether the sample is worse by more than chance explains."""
        if self.lost_count < MIN_LOST_CLIPS:
            return False
        drops = self._probability_drops
        return bool(drops.mean() - CRITICAL_Z_SCORE * drops.std() / len(drops) ** 0.5 > PROBABILITY_TOLERANCE)

    @property
    def _probability_drops(self) -> Tensor:
        return self.before.probabilities - self.after.probabilities


@dataclass(frozen=True)
class IdentificationSample:
    """The evidence on some validation clips, from which any profiles can be scored without the backbone.

    Attributes:
        true_labels: Each clip's language.
        backbone_names: The backbone by which each candidate language is scored.
        before: The evidence of the heads before the change.
        after: The evidence of the heads after it.
    """

    true_labels: Sequence[str]
    backbone_names: Mapping[str, str]
    before: Evidence
    after: Evidence

    @classmethod
    def measure(
        cls,
        examples: Sequence[Example],
        backbone_names: Mapping[str, str],
        models: Mapping[str, MultilingualCtcModel],
        previous_heads: Mapping[str, MultilingualCtcModel],
        loader: FeatureLoader,
    ) -> IdentificationSample:
        """Run `models`, which are keyed by backbone name, and the `previous_heads` of the labels that have changed.

        A candidate that is in none of `models` gets assumed confidences, which are already normalized.
        """
        mean_features, after, before = {}, dict[str, Tensor](), dict[str, Tensor]()
        for name, model in models.items():
            labels = [label for label in backbone_names if label in model.languages]
            changed = [label for label in labels if label in previous_heads]
            heads = [*((model, label) for label in labels), *((previous_heads[label], label) for label in changed)]
            ensemble = HeadEnsemble(model.backbone, heads)
            mean_features[name], *confidences = _score_examples(
                ensemble, examples, loader.with_backbone(model.backbone)
            )
            after |= zip(labels, confidences, strict=False)
            before |= zip(changed, confidences[len(labels) :], strict=True)
        true_labels = [example.language for example in examples]
        for label in backbone_names.keys() - after.keys():
            after[label] = torch.tensor([[ASSUMED_FOREIGN_CONFIDENCE * (label != true)] * 2 for true in true_labels])
        return cls(true_labels, backbone_names, Evidence(mean_features, after | before), Evidence(mean_features, after))

    def classify(self, evidence: Evidence, profiles: ProfileTable, labels: Sequence[str]) -> dict[str, Outcomes]:
        """Identify the clips among `labels`, and return the outcomes for each of those languages that has clips."""
        if not labels:
            return {}
        backbone_names = {label: self.backbone_names[label] for label in labels}
        unscaled = {"own": torch.zeros(2), "gap": torch.ones(2)}
        classifier = LanguageClassifier(backbone_names, {key: unscaled | profile for key, profile in profiles.items()})
        probabilities, outcomes = classifier.compute_probabilities(evidence), {}
        for index, label in enumerate(labels):
            if len(rows := probabilities[[true_label == label for true_label in self.true_labels]]):
                outcomes[label] = Outcomes(rows[:, index], rows.argmax(1) == index)
        return outcomes


class PairedComparison:
    """Compares candidate profiles for the heads after a change with `stored_profiles` for those before it."""

    def __init__(
        self, sample: IdentificationSample, stored_profiles: ProfileTable, earlier_labels: Sequence[str]
    ) -> None:
        self._sample, self._labels = sample, earlier_labels
        self._before = sample.classify(sample.before, stored_profiles, earlier_labels)

    def compare(self, profiles: ProfileTable) -> dict[str, IdentificationChange]:
        after = self._sample.classify(self._sample.after, profiles, self._labels)
        return {label: IdentificationChange(before, after[label]) for label, before in self._before.items()}

    def count_lost_clips(self, profiles: ProfileTable) -> int:
        """One language's gain does not offset another's loss."""
        return sum(max(change.lost_count, 0) for change in self.compare(profiles).values())

    def rebalance_profile(self, profiles: ProfileTable, key: tuple[str, str]) -> Profile | None:
        """Return `profiles[key]` with the confidence shift that loses the fewest clips.

        Return `None` if no shift helps, or if there is no regression, since a shift could then only fit noise.
        """
        if not any(change.is_regression for change in self.compare(profiles).values()):
            return None
        profile = profiles[key]
        shifted = (profile | {"own": profile["own"] + shift * profile["gap"]} for shift in CONFIDENCE_SHIFTS)
        best = min((profile, *shifted), key=lambda candidate: self.count_lost_clips(profiles | {key: candidate}))
        return None if best is profile else best


def _score_examples(ensemble: HeadEnsemble, examples: Sequence[Example], loader: FeatureLoader) -> list[Tensor]:
    """Return the mean frames and then each head's confidences, all with a row per example."""

    def score_batch(batch: list[Example]) -> Iterator[tuple[Tensor, ...]]:
        mean_features, logits = ensemble.compute_outputs(loader.load_front_end(batch, store=False))
        return zip(mean_features, *map(compute_confidences, logits), strict=True)

    return list(map(torch.stack, zip(*loader.map_examples(score_batch, examples), strict=True)))
