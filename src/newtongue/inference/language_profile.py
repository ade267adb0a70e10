"""The statistics by which a language is identified, which are independent of the other languages.

The acoustic part describes the language's frames on one unadapted backbone. A language has it on its own backbone and
on each narrower one in the model, so that one discriminant can compare languages of different backbones. The
confidence part describes the language's head, and is stored with the acoustic part of its own backbone.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from newtongue.audio import SAMPLE_RATE, Waveform
from newtongue.backbones import MAX_CLIP_SECONDS, Backbone
from newtongue.backends import map_batches
from newtongue.data import Utterance
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.packing import PackedBatch, batch_by_size
from newtongue.storage import ModelState, Weights, get_profile_part_name
from newtongue.storage.replay import ReplaySet
from newtongue.text.vocabulary import DEFAULT_BLANK_ID

# The audio duration that each part of a profile is estimated from, if that much is available.
ACOUSTIC_PROFILE_SECONDS = 360
CONFIDENCE_PROFILE_SECONDS = 60
# Half a second. Means over this window vary with the phonetic content, and are numerous enough for a covariance.
POOLING_FRAMES = 25

# The keys are stored tensor names.
Profile = dict[str, Tensor]
# The keys are `(backbone_name, label)`.
ProfileTable = dict[tuple[str, str], Profile]


def select_profiles(state: ModelState, weights: Mapping[str, Weights]) -> ProfileTable:
    """Return the profiles among `weights`, which has the keys of `state.weights`."""
    return {
        (backbone.name, label): weights[key]
        for backbone in state.backbones
        for label in state.languages
        if (key := backbone.get_weights_key(get_profile_part_name(label))) in weights
    }


def get_profile_layers(backbone: Backbone) -> range:
    """Return the numbers, counted from 1, of the layers that the discriminant reads."""
    return range(max(1, backbone.default_layer - 2), backbone.default_layer + 1)


def extract_profile_features(backbone: Backbone, batch: PackedBatch) -> list[Tensor]:
    """Map front-end features to `(num_profile_layers, num_frames, hidden_size)` per sequence, with no adapters."""
    layers = get_profile_layers(backbone)
    outputs = islice(backbone.iter_layers(batch, layers[-1]), layers[0] - 1, None)
    return [torch.stack(sequences) for sequences in zip(*outputs, strict=True)]


def compute_acoustic_profile(layer_features: Iterable[Tensor], speakers: Sequence[str]) -> Profile:
    """Return each layer's `mean` and `covariance`, and the number of `speakers`.

    `layer_features` has one `(num_profile_layers, num_frames, hidden_size)` tensor per element of `speakers`.
    """
    pooled = [
        nn.functional.avg_pool1d(features.float().mT, POOLING_FRAMES, ceil_mode=True).mT.cpu()
        for features in layer_features
    ]
    clip_counts = Counter(speakers)
    # Down-weight speakers with many clips, so that one speaker does not dominate the language's mean.
    weights = torch.tensor([clip_counts[speaker] ** -0.5 for speaker in speakers])
    mean = torch.stack([windows.mean(1) for windows in pooled], 2) @ (weights / weights.sum())
    deviations = torch.cat(pooled, 1) - mean[:, None]
    covariance = (deviations.mT @ deviations / deviations.shape[1]).bfloat16()
    return {"mean": mean, "covariance": covariance, "speakers": torch.tensor(len(clip_counts))}


def compute_confidence_profile(forward_logits: Iterable[Tensor], reversed_logits: Iterable[Tensor]) -> Profile:
    """Return the offset (`own`) and the scale (`gap`) that normalize a head's confidence scores.

    The arguments are the logits, without any LoRA, of validation clips and of the same clips time-reversed. Reversed
    audio is the negative example: it has the same speaker and microphone, and is in no language.
    """
    positive, negative = compute_confidences(forward_logits), compute_confidences(reversed_logits)
    std = (positive.var(0, correction=0) + negative.var(0, correction=0) + 1e-6).sqrt()
    return {"own": positive.mean(0), "gap": (positive.mean(0) - negative.mean(0)).maximum(1.5 * std)}


def compute_replay_profile(model: MultilingualCtcModel, label: str, replay_set: ReplaySet) -> Profile:
    """Return a complete profile from a language's replay set. Format 1 model directories store no profiles."""
    backbone, backend = model.backbone, model.backbone.backend
    bound_model = model.without_loras().bind_language(label)

    def iter_batches(waveforms: Iterable[Waveform]) -> Iterator[list[Waveform]]:
        return batch_by_size(waveforms, len, backend.batch_frames * backbone.hop_length)

    def compute_features(waveforms: list[Waveform]) -> list[Tensor]:
        return extract_profile_features(backbone, backbone.extract_features(waveforms))

    def compute_logits(waveforms: list[Waveform]) -> Sequence[Tensor]:
        return bound_model.compute_logits(backbone.extract_features(waveforms))

    utterances = replay_set.train + replay_set.validation
    waveforms = _load_waveforms(utterances, ACOUSTIC_PROFILE_SECONDS)
    speakers = [utterance.speaker for utterance in utterances[: len(waveforms)]]
    profile = compute_acoustic_profile(map_batches(compute_features, iter_batches(waveforms), backend), speakers)
    waveforms = _load_waveforms(replay_set.validation, CONFIDENCE_PROFILE_SECONDS)
    return profile | compute_confidence_profile(
        map_batches(compute_logits, iter_batches(waveforms), backend),
        map_batches(compute_logits, iter_batches(waveform[::-1].copy() for waveform in waveforms), backend),
    )


def _load_waveforms(utterances: Iterable[Utterance], seconds: int) -> list[Waveform]:
    """Load utterances in order until their total duration reaches `seconds`."""
    waveforms = (utterance.audio.load(MAX_CLIP_SECONDS) for utterance in utterances)
    return next(batch_by_size(waveforms, len, seconds * SAMPLE_RATE))


def compute_confidences(sequences: Iterable[Tensor]) -> Tensor:
    """Map logits to `(num_sequences, 2)`: the negative entropy and the log-sum-exp, per expected non-blank frame."""
    confidences = []
    for logits in sequences:
        energies, log_probs = logits.float().logsumexp(1), logits.float().log_softmax(1)
        non_blank = 1 - log_probs[:, DEFAULT_BLANK_ID].exp()
        totals = torch.stack([(log_probs.exp() * log_probs).sum(), energies @ non_blank])
        confidences.append(totals / (non_blank.sum() + 1))
    return torch.stack(confidences).cpu()
