"""Lamer-SSL's experiment: adapt on cmn, hau and amh with eng as replay, then train the same probe on each.

CORPORA contains those four directories and lid. Every variant has the same steps or, with --time, the same time.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from harness import format_percent, print_header, print_row
from plans import create_head_plan

from newtongue import Model
from newtongue.audio import SAMPLE_RATE
from newtongue.backbones import NO_ADAPTERS, Checkpoint, EncoderAdapters, load_backbone
from newtongue.data import read_utterances
from newtongue.inference.language_id import fit_discriminant
from newtongue.inference.language_profile import compute_acoustic_profile
from newtongue.inference.snapshot import ModelSnapshot
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.packing import batch_by_size
from newtongue.storage import ModelStore
from newtongue.text.normalizer import Orthography
from newtongue.training.data.example import Example
from newtongue.training.data.feature_cache import FeatureCache
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.planner import MIN_FINALIZATION_SCALE
from newtongue.training.tasks.ctc import validate_ctc

NEW_LANGUAGES, REPLAY_LANGUAGE = ("cmn", "hau", "amh"), "eng"
# The options of `adapt` for each row of the table.
VARIANTS: dict[str, dict[str, Any] | None] = {
    "not adapted": None,
    "Lamer": {},
    "Lamer, another seed": {"seed": 1},
    "plain LoRA of rank 24": {"experts": 1, "rank": 24},
    "uniform allocation": {"experts": 5},
    "no balance loss": {"balance": 0},
    "no replay": {"replay": ()},
}
PROBE_STEPS = 250
# Sampled at a constant stride from each test set.
TEST_SECONDS = 420


def load_ctc_model(model: Model) -> MultilingualCtcModel:
    assert model.directory
    return ModelSnapshot(ModelStore(model.directory), model.backend).ctc_model


def train_probe(model: Model, corpus, layers, loader: FeatureLoader, **options):
    """Train a head on each of `layers`. Return the test CER and the layer of the one with the best validation CER."""
    label, utterances, train_table = corpus.name, read_utterances(corpus / "test.tsv"), corpus / "train-10min.tsv"
    stride = max(1, round(sum(utterance.audio.read_info().seconds for utterance in utterances) / TEST_SECONDS))
    test_examples = [
        Example(utterance.audio, tuple(Orthography().tokenize(utterance.text)), label)
        for utterance in utterances[::stride]
    ]
    # No variant changes the front end, so its output is cached once for all of them.
    for example in [*test_examples, *(Example(clip.audio, (), label) for clip in read_utterances(train_table))]:
        loader.load_front_end([example])
    # A probe trains without augmentation, and its identification profile is not used.
    plan = create_head_plan(1, PROBE_STEPS, MIN_FINALIZATION_SCALE)
    results = []
    for layer in layers:
        addition = model.add(
            {label: train_table}, method="head", steps=PROBE_STEPS, layer=layer, replace=True, plan=plan, **options
        )
        ctc_model = load_ctc_model(model)
        score = validate_ctc(ctc_model, test_examples, loader, loader.create_model_extractor(ctc_model, [label]))
        results.append((addition.languages[label].cer, score.cer, layer))
    return min(results)[1:]


def measure_identification_accuracy(ctc_model: MultilingualCtcModel, corpus, loader: FeatureLoader):
    """Return the accuracy of newtongue's discriminant alone, on the mean frame of the last layer with experts."""
    backbone = ctc_model.backbone
    adapters = EncoderAdapters(experts=ctc_model.experts.get(ctc_model.latest_experts))

    @torch.no_grad()
    def iter_features(table_name):
        for utterance in read_utterances(corpus / table_name):
            batch = loader.load_front_end([Example(utterance.audio, (), "")])
            yield utterance.language, backbone.forward(batch, backbone.default_layer, adapters)[0]

    train_features = defaultdict(list)
    for label, features in iter_features("train.tsv"):
        train_features[label].append(features[None])
    labels = sorted(train_features)
    profiles = [compute_acoustic_profile(train_features[label], [""] * len(train_features[label])) for label in labels]
    weight, bias = fit_discriminant(profiles)
    return fmean(
        labels[int((features.float().mean(0).cpu() @ weight + bias).argmax())] == label
        for label, features in iter_features("test.tsv")
    )


def measure_expert_overhead(ctc_model: MultilingualCtcModel, corpus):
    """Return the relative increase in inference time from the experts, comparing the fastest of alternating runs."""
    backbone = ctc_model.backbone
    all_waveforms = (utterance.audio.load() for utterance in read_utterances(corpus / "test.tsv"))
    waveforms = next(batch_by_size(all_waveforms, len, 20 * SAMPLE_RATE))

    @torch.no_grad()
    def measure_seconds(adapters: EncoderAdapters):
        start_time = time.monotonic()
        batch = backbone.forward(backbone.extract_features(waveforms), backbone.default_layer, adapters)
        ctc_model.apply_heads(batch.with_languages([corpus.name] * len(batch)))
        return time.monotonic() - start_time

    experts = EncoderAdapters(experts=ctc_model.experts[ctc_model.latest_experts])
    timings = [(measure_seconds(experts), measure_seconds(NO_ADAPTERS)) for _ in range(12)]
    expert_seconds, baseline_seconds = map(min, zip(*timings, strict=True))
    return expert_seconds / baseline_seconds - 1


def evaluate_variant(name, arguments, work_dir):
    corpora, adapt_options, model = arguments.corpora, VARIANTS[name], Model.open(work_dir / name)
    common_options = {"backbone": arguments.backbone, "cache": arguments.cache or work_dir / "cache"}
    cache = FeatureCache(Path(common_options["cache"]), model.hyperparameters.max_cache_bytes)
    loader = FeatureLoader(cache, load_backbone(Checkpoint(arguments.backbone), model.backend))
    layers = arguments.layers
    if adapt_options is not None:
        limit = {"time": arguments.time} if arguments.time else {"steps": arguments.steps}
        options = common_options | limit | {"replay": corpora / REPLAY_LANGUAGE / "train.tsv"} | adapt_options
        model.adapt([corpora / label / "train.tsv" for label in NEW_LANGUAGES], **options)
        layers = [loader.backbone.default_layer]
    probe_layers = dict.fromkeys(NEW_LANGUAGES, layers) | {REPLAY_LANGUAGE: [arguments.english_layer]}
    seed = (adapt_options or {}).get("seed", 0)
    results = [
        train_probe(model, corpora / label, candidates, loader, seed=seed, **common_options)
        for label, candidates in probe_layers.items()
    ]
    ctc_model, parameters = load_ctc_model(model), model.info().parameters
    print_row(
        name,
        *(f"{format_percent(cer)} ({layer})" for cer, layer in results),
        format_percent(fmean(cer for cer, _ in results[:-1])),
        format_percent(measure_identification_accuracy(ctc_model, corpora / "lid", loader)),
        f"{parameters.experts:,}",
        f"{parameters.active_experts:,}",
        "" if adapt_options is None else f"{measure_expert_overhead(ctc_model, corpora / 'hau'):+.0%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--backbone", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--time")
    parser.add_argument("--layers", type=int, nargs="+", default=[5, 6, 7], help="to probe in the unadapted backbone")
    parser.add_argument("--english-layer", type=int, default=10)
    parser.add_argument("--rows", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--cache", help="a directory that caches features between runs")
    parser.add_argument("--keep", type=Path, help="an output directory for the models")
    arguments = parser.parse_args()
    cer_columns = (f"{label} CER (layer)" for label in (*NEW_LANGUAGES, REPLAY_LANGUAGE))
    print_header("encoder", *cer_columns, "mean of new", "identified", "trained", "active", "time")
    with tempfile.TemporaryDirectory() as temporary_dir:
        for name in arguments.rows:
            evaluate_variant(name, arguments, arguments.keep or Path(temporary_dir))


if __name__ == "__main__":
    main()
