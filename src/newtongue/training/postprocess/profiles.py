"""Measuring the profiles by which languages are identified, and updating stored ones from a sample of clips."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from newtongue.inference.language_id import HeadEnsemble
from newtongue.inference.language_profile import (
    ACOUSTIC_PROFILE_SECONDS,
    CONFIDENCE_PROFILE_SECONDS,
    Profile,
    compute_acoustic_profile,
    compute_confidence_profile,
    get_profile_layers,
)
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.training.data.example import Example
from newtongue.training.data.loader import Extractor, FeatureLoader
from newtongue.training.tasks.ctc import iter_logits

# Frames of a language for each purpose, at full size.
ACOUSTIC_FRAMES, CONFIDENCE_FRAMES = 50 * ACOUSTIC_PROFILE_SECONDS, 50 * CONFIDENCE_PROFILE_SECONDS
EVALUATION_FRAMES = 3000


def add_profile_layers(extractor: Extractor, loader: FeatureLoader, layers_by_audio_id: Mapping[str, int]) -> Extractor:
    """Return `extractor`, extended to cache the profile's layers in the pass that encodes some original clips.

    `layers_by_audio_id` maps each such clip to the layer of the plain backbone that `extractor` reads.
    """
    return partial(_extract_with_profile_layers, extractor, loader, layers_by_audio_id)


def _extract_with_profile_layers(
    extractor: Extractor, loader: FeatureLoader, layers_by_audio_id: Mapping[str, int], examples: Sequence[Example]
) -> Sequence[Tensor]:
    originals = [example for example in examples if not example.copy_index]
    if selected := [example for example in originals if example.audio_id in layers_by_audio_id]:
        layers = {layers_by_audio_id[example.audio_id] for example in selected}
        loader.load_layers(selected, sorted({*get_profile_layers(loader.backbone), *layers}))
    return extractor(examples)


def measure_acoustic_profile(examples: Sequence[Example], loader: FeatureLoader) -> Profile:
    """Return the profile's part from the plain backbone."""
    layers = get_profile_layers(loader.backbone)
    features = loader.map_examples(lambda batch: map(torch.stack, loader.load_layers(batch, layers)), examples)
    return compute_acoustic_profile(features, [example.speaker for example in examples])


def merge_acoustic_profiles(stored: Profile, sampled: Profile, fraction: float) -> Profile:
    """Return the profile of a mixture of both profiles' audio, of which `sampled` describes `fraction`."""
    shift = sampled["mean"] - stored["mean"]
    covariance = stored["covariance"].float().lerp(sampled["covariance"].float(), fraction)
    covariance += fraction * (1 - fraction) * shift[:, :, None] * shift[:, None, :]
    return stored | {
        "mean": stored["mean"] + fraction * shift,
        "covariance": covariance.bfloat16(),
        "speakers": stored["speakers"].maximum(sampled["speakers"]),
    }


def measure_confidence_profiles(
    models: Sequence[MultilingualCtcModel], examples: Sequence[Example], loader: FeatureLoader
) -> list[Profile]:
    """Return the profile's part from the head of each of `models`, for validation `examples` of one language."""
    language = examples[0].language
    ensemble = HeadEnsemble(loader.backbone, [(model, language) for model in models])

    def compute_reversed_logits(batch: list[Example]) -> Iterator[tuple[Tensor, ...]]:
        features = loader.backbone.extract_features([loader.load_waveform(example)[::-1].copy() for example in batch])
        return zip(*ensemble.compute_logits(features), strict=True)

    profiles = []
    all_reversed_logits = zip(*loader.map_examples(compute_reversed_logits, examples), strict=True)
    for model, reversed_logits in zip(
        map(MultilingualCtcModel.without_loras, models), all_reversed_logits, strict=True
    ):
        logits = iter_logits(model, examples, loader, loader.create_model_extractor(model, [language]))
        profiles.append(compute_confidence_profile(logits, reversed_logits))
    return profiles


def correct_confidence_profile(sampled: Profile, sampled_before: Profile, stored: Profile, fraction: float) -> Profile:
    """Remove the sampling error from `sampled`, which was measured on only `fraction` of the usual clips.

    `sampled_before` is from the same clips, but with the head that `stored` describes, so those two differ by that
    error alone. An unchanged head thus keeps its profile, however few the clips.
    """
    return {
        "own": sampled["own"] + (1 - fraction) * (stored["own"] - sampled_before["own"]),
        "gap": sampled["gap"] * (stored["gap"] / sampled_before["gap"]) ** (1 - fraction),
    }
