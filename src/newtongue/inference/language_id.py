"""Language identification among the languages of a model.

Two scores are combined. A linear discriminant on the mean frame of the unadapted backbone is accurate, but overfits
to the speakers if there are few. The confidence of each language's CTC head is higher on that language than on
others, for any speaker. Both scores are normalized by the languages' profiles, so they have one scale on any backbone.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from newtongue.audio.vad import FrameMask
from newtongue.backbones import NO_ADAPTERS, Backbone
from newtongue.errors import ModelError
from newtongue.inference.language_profile import Profile, ProfileTable, get_profile_layers
from newtongue.models.multilingual import FeatureKey, MultilingualCtcModel
from newtongue.modules.packing import PackedBatch

COVARIANCE_SHRINKAGE = 0.05
# The weights of the discriminant score and the two confidence scores, interpolated by the number of speakers.
SINGLE_SPEAKER_WEIGHTS = (3.0, 1.0, 5.0)
MULTI_SPEAKER_WEIGHTS = (9.0, 0.3, 2.2)
MIN_SPEAKERS_FOR_FULL_WEIGHT = 5
# Rejection of unknown languages. Normalized confidence is 0 on a language's speech, and -1 on that speech reversed.
UNKNOWN_CONFIDENCE_THRESHOLD, UNKNOWN_SIGMOID_SLOPE = -0.75, 6.0
# An unknown language also lies between the known ones, where every discriminant score is low.
UNKNOWN_DISCRIMINANT_THRESHOLD, UNKNOWN_DISCRIMINANT_WEIGHT = 0.15, 1.5


def select_frames(sequences: Iterable[Tensor], frame_masks: Sequence[FrameMask] | None) -> list[Tensor]:
    """Return the rows of each sequence that its mask selects, or all rows if `frame_masks` is `None`."""
    if frame_masks is None:
        return list(sequences)
    return [sequence[torch.from_numpy(mask)] for sequence, mask in zip(sequences, frame_masks, strict=True)]


class HeadEnsemble:
    """Runs the heads of several `(model, label)` pairs on one backbone, without their private LoRAs.

    Heads with the same experts and no private module in the encoder share one encoder pass.
    """

    def __init__(self, backbone: Backbone, heads: Sequence[tuple[MultilingualCtcModel, str]]) -> None:
        self.backbone = backbone
        self._heads = [(model.without_loras(), label) for model, label in heads]
        self._keys = [model.get_feature_key(label) for model, label in self._heads]

    def compute_outputs(
        self, batch: PackedBatch, frame_masks: Sequence[FrameMask] | None = None
    ) -> tuple[Tensor, list[list[Tensor]]]:
        """Map front-end features to the mean frames for the discriminant, and to each head's logits per sequence.

        The mean frames have the shape `(batch_size, num_profile_layers * hidden_size)`. `frame_masks` selects the
        frames of each sequence that are averaged, by default all.
        """
        means, logits = self._run_heads(batch, get_profile_layers(self.backbone), frame_masks)
        return torch.cat(means, 1), logits

    def compute_logits(self, batch: PackedBatch) -> list[list[Tensor]]:
        """Return only the logits of `compute_outputs`, which may take one pass fewer."""
        return self._run_heads(batch, ())[1]

    def _run_heads(
        self, batch: PackedBatch, mean_layers: Sequence[int], frame_masks: Sequence[FrameMask] | None = None
    ) -> tuple[list[Tensor], list[list[Tensor]]]:
        features: dict[FeatureKey, PackedBatch] = {}
        # The means are from the pass with no experts.
        adapters_by_digest = {"": NO_ADAPTERS} if mean_layers else {}
        for key, (model, label) in dict(zip(self._keys, self._heads, strict=True)).items():
            if key.language_digest:
                features[key] = model.encode(batch.with_languages([label] * len(batch)))
            else:
                adapters_by_digest[key.experts_digest] = model.get_common_adapters(label, key)
        means = []
        for digest, adapters in adapters_by_digest.items():
            keys = {key for key in self._keys if key.experts_digest == digest and not key.language_digest}
            profile_layers = () if digest else mean_layers
            num_layers = max([*profile_layers, *(key.layer for key in keys)])
            for layer, output in enumerate(self.backbone.iter_layers(batch, num_layers, adapters), 1):
                features |= {key: output for key in keys if key.layer == layer}
                if layer in profile_layers:
                    sequences = select_frames(output, frame_masks)
                    means.append(torch.stack([sequence.float().mean(0) for sequence in sequences]).cpu())
        logits = [
            model.apply_heads(features[key].with_languages([label] * len(batch)))
            for key, (model, label) in zip(self._keys, self._heads, strict=True)
        ]
        return means, logits


@dataclass(frozen=True)
class Evidence:
    """The classifier's inputs for some clips.

    Attributes:
        mean_features: The mean frames from `HeadEnsemble`, by backbone name.
        confidences: Each head's `compute_confidences`, `(num_clips, 2)`, by label.
    """

    mean_features: Mapping[str, Tensor]
    confidences: Mapping[str, Tensor]


class LanguageClassifier:
    """Selects among the languages of `backbone_names`, which maps each label to the name of its backbone."""

    def __init__(self, backbone_names: Mapping[str, str], profiles: ProfileTable) -> None:
        if missing := [label for label, name in backbone_names.items() if (name, label) not in profiles]:
            raise ModelError(
                f"{', '.join(missing)}: cannot be identified, because an earlier release stored no language profile "
                "and the recordings are missing from private/; select one language with --language"
            )
        self.labels = list(backbone_names)
        self._profiles = [profiles[name, label] for label, name in backbone_names.items()]
        self._discriminants = [
            (name, list(map(self.labels.index, group)), *fit_discriminant([profiles[name, label] for label in group]))
            for name, group in _group_by_discriminant(backbone_names, profiles).items()
        ]
        speaker_counts = torch.stack([profile["speakers"] for profile in self._profiles])
        self._reliability = ((speaker_counts - 1) / (MIN_SPEAKERS_FOR_FULL_WEIGHT - 1)).clamp(0, 1).mean().item()
        if len(self._discriminants) > 1:
            # Only the heads compare languages that share no discriminant.
            self._reliability = 0.0

    def compute_probabilities(self, evidence: Evidence) -> Tensor:
        """Return `(num_clips, len(labels))`. One minus a row's sum is the probability of an unknown language."""
        normalized = [
            (evidence.confidences[label] - profile["own"]) / profile["gap"]
            for label, profile in zip(self.labels, self._profiles, strict=True)
        ]
        confidences, reliability = torch.stack(normalized, 1).clamp(-2, 0.5), self._reliability
        discriminant_scores = torch.zeros(confidences.shape[:2])
        for backbone_name, indices, weight, bias in self._discriminants:
            scores = evidence.mean_features[backbone_name] @ weight + bias
            # Scores of separate discriminants are not comparable, so the best of each is set to zero.
            discriminant_scores[:, indices] = scores - scores.amax(1, keepdim=True) * (len(self._discriminants) > 1)
        score_weights = torch.tensor(SINGLE_SPEAKER_WEIGHTS).lerp(torch.tensor(MULTI_SPEAKER_WEIGHTS), reliability)
        closed_set = (torch.cat([discriminant_scores[:, :, None], confidences], 2) @ score_weights).softmax(1)
        margins = confidences.mean(2) - UNKNOWN_CONFIDENCE_THRESHOLD
        if len(self.labels) > 1:
            discriminant_margins = discriminant_scores - UNKNOWN_DISCRIMINANT_THRESHOLD
            margins += reliability * UNKNOWN_DISCRIMINANT_WEIGHT * discriminant_margins
        known_probabilities = (UNKNOWN_SIGMOID_SLOPE * margins).sigmoid()
        return closed_set * (closed_set * known_probabilities).sum(1, keepdim=True)


def _group_by_discriminant(backbone_names: Mapping[str, str], profiles: ProfileTable) -> dict[str, list[str]]:
    """Return the labels that each backbone's discriminant separates.

    One of the languages' backbones has a profile of them all, unless recordings were missing from private/ when it
    was added. Each backbone then separates only its own languages.
    """
    names = dict.fromkeys(backbone_names.values())
    for name in names:
        if all((name, label) in profiles for label in backbone_names):
            return {name: list(backbone_names)}
    return {name: [label for label in backbone_names if backbone_names[label] == name] for name in names}


def fit_discriminant(profiles: Sequence[Profile]) -> tuple[Tensor, Tensor]:
    """Return `(weight, bias)` for mean frames: the average of one linear discriminant per layer.

    Each is scaled so that, on any backbone, a language's mean scores about 1 more than the other languages' means.
    """
    means = torch.stack([profile["mean"] for profile in profiles], 2).double()
    covariance = torch.stack([profile["covariance"] for profile in profiles]).mean(0, dtype=torch.float64)
    center = means.mean(2, keepdim=True)
    ridge = (COVARIANCE_SHRINKAGE * covariance.diagonal(dim1=1, dim2=2) + 1e-9).diag_embed()
    weights = torch.stack([torch.linalg.solve(*pair) for pair in zip(covariance + ridge, means - center, strict=True)])
    squared_distances = ((means - center) * weights).sum(1, keepdim=True)
    scale = max(len(profiles) - 1, 1) / (squared_distances.sum(2, keepdim=True) + 1e-9) / len(means)
    biases = -scale * (center.mT @ weights + squared_distances / 2)
    return (scale * weights).flatten(0, 1).float(), biases.sum((0, 1)).float()
