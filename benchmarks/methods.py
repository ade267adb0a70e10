"""Every method at equal time, on corpus directories that contain train.tsv, train-10min.tsv and test.tsv."""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

from harness import format_percent, print_header, print_row, run_newtongue

from newtongue.config import DEFAULT_BACKBONE

BACKBONE_OPTIONS = ("--backbone", DEFAULT_BACKBONE)
PUMA_OPTIONS = ("--method", "puma")
# The options of `add`, and whether the languages are added one at a time.
METHODS = {
    "head": (("--method", "head"), False),
    "adapter": (("--method", "adapter"), False),
    "joint": (PUMA_OPTIONS, False),
    "progressive": (PUMA_OPTIONS, True),
    "no-token": ((*PUMA_OPTIONS, "--no-token"), False),
    "no-replay": ((*PUMA_OPTIONS, "--no-replay", "--no-guard"), True),
}


def list_sources(corpora, table_name):
    return [f"{corpus.resolve().name}={corpus / table_name}" for corpus in corpora]


def evaluate_model(model_dir, corpora):
    """Return the test scores of greedy decoding, by label."""
    sources = list_sources(corpora, "test.tsv")
    return run_newtongue("evaluate", model_dir, *sources, "--greedy", "--json").json["languages"]


def compare_methods(arguments, work_dir):
    corpora, histories = arguments.corpora, {}
    labels = [corpus.resolve().name for corpus in corpora]
    score_columns = (f"{label} CER / WER" for label in labels)
    print_header("method", *score_columns, "mean CER", "shared", "per language", "seconds")
    for name in arguments.methods:
        (options, is_progressive), model_dir = METHODS[name], work_dir / name
        total_seconds, history = 0.0, []
        for group in [[corpus] for corpus in corpora] if is_progressive else [corpora]:
            if is_progressive and group == corpora[-1:]:
                shutil.copytree(model_dir, work_dir / f"{name}-before-last")
            sources, seconds = list_sources(group, arguments.table), arguments.seconds * len(group)
            result = run_newtongue("add", model_dir, *sources, *BACKBONE_OPTIONS, *options, "--time", seconds, "--json")
            total_seconds += result.seconds
            history.append((result.json, evaluate_model(model_dir, corpora[: corpora.index(group[-1]) + 1])))
        scores, parameters = history[-1][1], run_newtongue("info", model_dir, "--json").json["parameters"]
        print_row(
            name,
            *(f"{format_percent(score['cer'])} / {format_percent(score['wer'])}" for score in scores.values()),
            format_percent(fmean(score["cer"] for score in scores.values())),
            f"{parameters['shared']:,}",
            f"{fmean(parameters['per_language'].values()):,.0f}",
            f"{total_seconds:.0f}",
        )
        if is_progressive:
            histories[name] = history
    for name, history in histories.items():
        print_header(f"{name}: test CER after adding", *labels, "shared weights")
        for added_label, (addition, scores) in zip(labels, history, strict=True):
            cers = (f"{100 * scores[label]['cer']:.2f}" if label in scores else "" for label in labels)
            print_row(added_label, *cers, "frozen" if addition["frozen"] else "changed")


def measure_transfer(arguments, work_dir):
    """Train the last language on ten minutes of speech: alone, and added to a model of the other languages."""
    corpora = arguments.corpora[-1:]
    sources = list_sources(corpora, "train-10min.tsv")
    print_header("from train-10min.tsv", "CER", "WER", "shared weights")
    shutil.copytree(work_dir / "progressive-before-last", work_dir / "added")
    for name in ("alone", "added"):
        result = run_newtongue("add", work_dir / name, *sources, *PUMA_OPTIONS, "--time", arguments.seconds, "--json")
        (score,) = evaluate_model(work_dir / name, corpora).values()
        shared_status = "frozen" if result.json["frozen"] else "changed"
        print_row(name, format_percent(score["cer"]), format_percent(score["wer"]), shared_status)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument("--seconds", type=int, default=90, help="the time limit of `newtongue add` per language")
    parser.add_argument("--table", default="train.tsv")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--keep", type=Path, help="an output directory for the models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_dir:
        work_dir = arguments.keep or Path(temporary_dir)
        compare_methods(arguments, work_dir)
        if "progressive" in arguments.methods:
            measure_transfer(arguments, work_dir)


if __name__ == "__main__":
    main()
