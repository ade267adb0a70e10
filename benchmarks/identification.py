"""Language identification on CORPORA/lid/test.tsv, by a model of its six languages and by one with few speakers."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from harness import format_percent, print_header, print_row
from plans import create_head_plan

from newtongue import Model
from newtongue.data import read_utterances

BIN_COUNT = 10
STEPS_PER_LANGUAGE, LAYER = 200, 8


def compute_calibration_error(outcomes):
    """Return the expected calibration error of `(probability, is_correct)` pairs, over bins of probability."""
    bin_errors: defaultdict[int, float] = defaultdict(float)
    for probability, is_correct in outcomes:
        bin_errors[min(int(probability * BIN_COUNT), BIN_COUNT - 1)] += probability - int(is_correct)
    return sum(map(abs, bin_errors.values())) / len(outcomes)


def print_scores(name, model: Model, utterances):
    outcomes, unknown_probabilities = [], defaultdict(list)
    predictions = model.identify_all(utterance.audio for utterance in utterances)
    for utterance, prediction in zip(utterances, predictions, strict=True):
        if utterance.language in model.languages:
            outcomes.append((prediction.probability, prediction.language == utterance.language))
        else:
            unknown_probabilities[utterance.language].append(prediction.probability)
    mean_probability, accuracy = map(fmean, zip(*outcomes, strict=True))
    rates = accuracy, mean_probability, compute_calibration_error(outcomes)
    unknown = (f"{label} {format_percent(fmean(values))}" for label, values in sorted(unknown_probabilities.items()))
    print_row(name, len(outcomes), *map(format_percent, rates), ", ".join(unknown))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--cache", help="a directory that caches features between runs")
    parser.add_argument("--keep", type=Path, help="an output directory for the models")
    arguments = parser.parse_args()
    corpora = arguments.corpora
    training_sets = {
        "lid's six languages": (6, corpora / "lid" / "train.tsv"),
        "eng, cmn and lug": (3, {label: corpora / label / "train-10min.tsv" for label in ("eng", "cmn", "lug")}),
    }
    print_header("trained on", "clips", "accuracy", "mean probability", "calibration error", "probability if unknown")
    with tempfile.TemporaryDirectory() as temporary_dir:
        for name, (language_count, data) in training_sets.items():
            model = Model.open(Path(arguments.keep or temporary_dir) / f"{language_count}-languages")
            # Augmented copies would multiply the time, and identification does not use them.
            plan, steps = create_head_plan(language_count, STEPS_PER_LANGUAGE), language_count * STEPS_PER_LANGUAGE
            model.add(data, method="head", steps=steps, layer=LAYER, cache=arguments.cache, plan=plan)
            print_scores(name, model, read_utterances(corpora / "lid" / "test.tsv"))


if __name__ == "__main__":
    main()
