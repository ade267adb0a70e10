"""newtongue and its peers, side by side, on corpus directories that contain train.tsv and test.tsv."""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path

from harness import format_percent, print_header, print_row, run_newtongue, run_peer

from newtongue import Model
from newtongue.audio import SAMPLE_RATE
from newtongue.data import read_utterances
from newtongue.metrics import compute_score
from newtongue.text.normalizer import Orthography

CHECKPOINT = "facebook/wav2vec2-base-960h"
PEERS = {
    "finetune": "transformers, wav2vec2-base-960h",
    "lora": "PEFT LoRA, whisper-small",
    "w2v-bert": "transformers, w2v-bert-2.0",
}
# The planner's own choice of backbone.
AUTOMATIC = "auto"
DECODERS = ("n-gram", "greedy")
# Whisper does not support Luganda. Swahili is its closest language.
WHISPER_CODES = {"hau": "ha", "lug": "sw", "yor": "yo", "amh": "am", "cmn": "zh"}


def compare_training(arguments):
    print_header("corpus", "table", "system", "time limit (min)", "seconds", "peak MB", "CER", "WER")
    for corpus, minutes in itertools.product(arguments.corpora, arguments.minutes):
        label = corpus.resolve().name
        for system, result, score in train_systems(arguments, corpus, label, minutes):
            cells = label, arguments.table, system, f"{minutes:g}", f"{result.seconds:.0f}", f"{result.megabytes:.0f}"
            print_row(*cells, format_percent(score["cer"]), format_percent(score["wer"]))


def train_systems(arguments, corpus, label, minutes):
    """Yield each system's name, the `ProcessResult` of its training, and its test score."""
    train_table, test_table = corpus / arguments.table, corpus / "test.tsv"
    text_options = [f"--text={path}" for path in corpus.glob("text.txt")]
    for backbone, seed in itertools.product(arguments.backbones, range(arguments.seeds)):
        with tempfile.TemporaryDirectory() as temporary_dir:
            name = f"{label}-{train_table.stem}-{minutes:g}m-{Path(backbone).name}-{seed}"
            model_dir = Path(arguments.keep or temporary_dir) / name
            options = ["--time", f"{minutes}m", "--seed", seed, *text_options, "--json"]
            options += [] if backbone == AUTOMATIC else ["--backbone", backbone]
            result = run_newtongue("add", model_dir, f"{label}={train_table}", *options)
            print(result.json["languages"][label], file=sys.stderr)
            for decoder in arguments.decoders:
                flags = ["--json", "--greedy"] if decoder == "greedy" else ["--json"]
                evaluation = run_newtongue("evaluate", model_dir, f"{label}={test_table}", *flags)
                print(f"evaluate: {evaluation.seconds:.0f} s, {evaluation.megabytes:.0f} MB", file=sys.stderr)
                yield f"newtongue, {Path(backbone).name}, {decoder}", result, evaluation.json["languages"][label]
    for name in arguments.peers:
        language_arguments = [WHISPER_CODES.get(label, "sw")] if name == "lora" else []
        result = run_peer(name, train_table, test_table, 60 * minutes, *language_arguments)
        yield PEERS[name], result, result.json


def compare_transcription(arguments):
    """All systems run the same English checkpoint, so the WER is meaningful only on an English corpus."""
    print_header("corpus", "system", "seconds", "× real time", "peak MB", "WER")
    normalize = Orthography().normalize
    for corpus in arguments.corpora:
        utterances = read_utterances(corpus / "test.tsv")
        audio_seconds = sum(len(utterance.audio.load()) for utterance in utterances) / SAMPLE_RATE
        references = [normalize(utterance.text) for utterance in utterances]
        for system, lines, seconds, megabytes in transcribe_with_systems(corpus / "test.tsv", utterances[0].audio):
            hypotheses = (normalize(line.split("\t")[-1]) for line in lines)
            wer = compute_score(zip(references, hypotheses, strict=True)).wer
            cells = f"{seconds:.1f}", f"{audio_seconds / seconds:.1f}", megabytes, f"{100 * wer:.2f}"
            print_row(corpus.resolve().name, system, *cells)


def transcribe_with_systems(table, warmup_audio):
    """Yield each system's name, output lines, seconds and formatted peak memory."""
    for system, run_system, arguments in (
        ("newtongue, command", run_newtongue, (CHECKPOINT, table)),
        ("transformers, default", run_peer, (table,)),
        ("transformers, bf16", run_peer, (table, "bf16")),
    ):
        result = run_system("transcribe", *arguments)
        yield system, result.output.splitlines(), result.seconds, f"{result.megabytes:.0f}"
    model = Model.open(CHECKPOINT)
    model.transcribe(warmup_audio)
    start_time = time.monotonic()
    lines = [transcript.text for transcript in model.transcribe_all(table)]
    yield "newtongue, Python, loaded", lines, time.monotonic() - start_time, ""


BENCHMARKS = {"training": compare_training, "transcription": compare_transcription}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument("--only", choices=BENCHMARKS)
    parser.add_argument("--minutes", type=float, nargs="+", default=[10], help="time limits, one run for each")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--backbones", nargs="*", default=[AUTOMATIC], help="one run for each")
    parser.add_argument("--decoders", nargs="+", choices=DECODERS, default=DECODERS)
    parser.add_argument("--table", default="train.tsv")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--keep", help="an output directory for the models")
    arguments = parser.parse_args()
    for name, run_benchmark in BENCHMARKS.items():
        if arguments.only in (None, name):
            run_benchmark(arguments)


if __name__ == "__main__":
    main()
