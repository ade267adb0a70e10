"""Simulate correcting drafts in order of uncertainty, and in the order of recording.

A seed model is trained on the first minutes of CORPUS/train.tsv and drafts the following ones. A correction is the
reference transcript. For each order and budget, a model is trained on the seed and the corrected clips, and is scored
on CORPUS/test.tsv with its n-gram. The queue's order is by mean word confidence, lowest first.
"""

import argparse
import json
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from harness import format_percent, print_header, print_row

from newtongue import Model
from newtongue.data import read_utterances
from newtongue.inference.batching import AudioChunk
from newtongue.inference.snapshot import ModelSnapshot
from newtongue.metrics import count_edits
from newtongue.storage import ModelStore
from newtongue.training.planner import StagePlan, TrainingPlan

LANGUAGE = "simulated"
LAYER = 8
BATCH_FRAMES = 1000


def take_minutes(utterances, minutes):
    totals = accumulate(utterance.audio.read_info().seconds for utterance in utterances)
    return utterances[: next((index for index, total in enumerate(totals) if total > 60 * minutes), len(utterances))]


def train_model(directory, name, utterances, steps, seed):
    rows = (json.dumps({"path": str(item.audio.path.absolute()), "text": item.text}) + "\n" for item in utterances)
    (table_path := directory / f"{name}.jsonl").write_text("".join(rows))
    plan = TrainingPlan((StagePlan(BATCH_FRAMES, steps),), copy_count=0, finalization_scale=0.5)
    model = Model.open(directory / name)
    model.add({LANGUAGE: table_path}, method="head", layer=LAYER, cache=directory / "cache", plan=plan, seed=seed)
    return model


@torch.inference_mode()
def count_test_edits(model, utterances, feature_cache):
    """Return `(edits, characters)` per utterance. Every model has the same frozen encoder, so features are reused."""
    snapshot = ModelSnapshot(ModelStore(model.directory), model.backend)
    network, recognizer = snapshot.ctc_model, snapshot.get_recognizer(LANGUAGE, False, ())
    counts = []
    for utterance in utterances:
        if utterance.audio not in feature_cache:
            batch = network.backbone.extract_features([utterance.audio.load()])
            feature_cache[utterance.audio] = network.encode(batch.with_languages([LANGUAGE]))
        (logits,) = network.apply_heads(feature_cache[utterance.audio])
        segment = recognizer.decode_chunk(AudioChunk(0.0, utterance.audio.load()), logits)
        texts = map(recognizer.orthography.normalize, (utterance.text, segment.text if segment else ""))
        counts.append(count_edits(*texts)[:2])
    return np.array(counts)


def compute_cer(counts):
    return counts[..., 0].sum(-1) / counts[..., 1].sum(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--seed-minutes", type=float, default=2)
    parser.add_argument("--pool-minutes", type=float, default=18)
    parser.add_argument("--budgets", type=float, nargs="+", default=[2, 5], help="minutes of corrected audio")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train, test = (read_utterances(arguments.corpus / f"{split}.tsv") for split in ("train", "test"))
    initial = take_minutes(train, arguments.seed_minutes)
    pool = take_minutes(train[len(initial) :], arguments.pool_minutes)
    feature_cache = {}
    with tempfile.TemporaryDirectory() as directory:

        def train_on(name, corrected):
            return train_model(Path(directory), name, initial + corrected, arguments.steps, arguments.seed)

        model = train_on("seed", [])
        confidences = [
            fmean([word.confidence for segment in transcript.segments for word in segment.words] or [0])
            for transcript in model.transcribe_all([utterance.audio for utterance in pool], LANGUAGE)
        ]
        orders = {"recording": pool, "queue": [pool[index] for index in np.argsort(confidences, kind="stable")]}
        print_header("minutes corrected", "recording's order", "queue's order", "difference, 95% interval")
        print_row(0, *[format_percent(compute_cer(count_test_edits(model, test, feature_cache)))] * 2, "")
        resamples = np.random.default_rng(0).integers(len(test), size=(2000, len(test)))
        for minutes in arguments.budgets:
            recording, queue = (
                count_test_edits(train_on(f"{name}-{minutes}", take_minutes(order, minutes)), test, feature_cache)
                for name, order in orders.items()
            )
            interval = np.quantile(compute_cer(queue[resamples]) - compute_cer(recording[resamples]), [0.025, 0.975])
            cers = (format_percent(compute_cer(counts)) for counts in (recording, queue))
            print_row(f"{minutes:g}", *cers, " to ".join(map(format_percent, interval)))
    print(f"\n{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
