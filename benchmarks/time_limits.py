"""Test CER and elapsed time of `add --time` on a slower or busier machine, and int8 against float32.

python benchmarks/time_limits.py CORPORA/hau 1m 1m:avx2 3m:avx2,busy 3m:avx2,one-core
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from newtongue import Model
from newtongue.audio import SAMPLE_RATE
from newtongue.config import DEFAULT_BACKBONE
from newtongue.data import read_utterances

AVX2_VARIABLES = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
TIMED_CLIPS, TIMED_ROUNDS = 32, 4
CONDITIONS = ("avx2", "busy", "one-core")


@contextmanager
def run_busy_processes(count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_python(arguments, conditions):
    """Return the JSON that the command prints. Its progress passes through to standard error."""
    environment = os.environ | (AVX2_VARIABLES if "avx2" in conditions else {})
    prefix = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))] if "one-core" in conditions else []
    command = [*prefix, sys.executable, *map(str, arguments)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def measure_training(corpus, model_directory, limit, conditions):
    language = corpus.name
    add = ["-m", "newtongue", "add", model_directory, f"{language}={corpus / 'train.tsv'}", "--time", limit, "--json"]
    add += ["--backbone", DEFAULT_BACKBONE]
    with run_busy_processes(1 if "busy" in conditions else 0):
        start_time = time.monotonic()
        added = run_python(add, conditions)["languages"][language]
        seconds = time.monotonic() - start_time
    evaluate = ["-m", "newtongue", "evaluate", model_directory, f"{language}={corpus / 'test.tsv'}", "--json"]
    cer = run_python(evaluate, {"avx2"} & set(conditions))["languages"][language]["cer"]
    cells = [limit, ", ".join(conditions), f"{seconds:.1f}", f"{added['seconds'] / 60:.0f}", added["method"]]
    print("|", " | ".join(cells), f"| {100 * cer:.1f} |", flush=True)


def compare_precisions(corpus, model_directory):
    """Print the best speed of transcription over interleaved rounds: greedy, and with the n-gram."""
    models = {precision: Model.open(model_directory, precision=precision) for precision in ("int8", "float32")}
    waveforms = [utterance.audio.load() for utterance in read_utterances(corpus / "test.tsv")[:TIMED_CLIPS]]
    audio_seconds = sum(map(len, waveforms)) / SAMPLE_RATE
    speeds = {(precision, greedy): 0 for greedy in (True, False) for precision in models}
    for _ in range(TIMED_ROUNDS):
        for precision, greedy in speeds:
            start_time = time.monotonic()
            list(models[precision].transcribe_all(waveforms, greedy=greedy))
            speed = audio_seconds / (time.monotonic() - start_time)
            speeds[precision, greedy] = max(speeds[precision, greedy], speed)
    for precision in models:
        print(f"| {precision} | {speeds[precision, True]:.1f} | {speeds[precision, False]:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("runs", nargs="*", metavar="TIME[:CONDITION,...]", help=f"conditions: {', '.join(CONDITIONS)}")
    parser.add_argument("--output", type=Path, help="keep the models in this directory")
    parser.add_argument("--precisions", type=Path, metavar="MODEL", help="time this model in int8 and in float32")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        for run in arguments.runs:
            limit, *conditions = run.replace(":", ",").split(",")
            if not set(conditions) <= set(CONDITIONS):
                parser.error(f"{run}: unknown condition")
            model_directory = Path(arguments.output or scratch_directory, "-".join([limit, *conditions]))
            measure_training(arguments.corpus, model_directory, limit, conditions)
    if arguments.precisions:
        compare_precisions(arguments.corpus, arguments.precisions)


if __name__ == "__main__":
    main()
