"""Decoding, `align`, `check` and `serve`, for a model of one language and a corpus directory in that language."""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import openai
import soundfile
from harness import format_percent, print_header, print_row, run_newtongue
from rapidfuzz.distance import Levenshtein

from newtongue import Model
from newtongue.audio import SAMPLE_RATE
from newtongue.data import read_utterances

CLIENT_COUNTS = (1, 16)
ROW_COUNTS = (1000, 100_000)
ALIGNMENT_TOLERANCE_SECONDS = 0.1


def measure_decoding(arguments, utterances, work_dir):
    """A word is an error unless it is a match in the minimum-edit alignment with the reference."""
    model, table = Model.open(arguments.model), arguments.corpus / "test.tsv"
    normalize = model.get_orthography(model.languages[0]).normalize
    model.transcribe(utterances[0].audio)
    print_header("decoder", "seconds", "errors in the least confident tenth", "in the most confident half")
    for decoder in ("greedy", "n-gram"):
        start_time = time.monotonic()
        transcripts = list(model.transcribe_all(table, greedy=decoder == "greedy"))
        seconds, outcomes = time.monotonic() - start_time, []
        for utterance, transcript in zip(utterances, transcripts, strict=True):
            words = [word for segment in transcript.segments for word in segment.words]
            opcodes = Levenshtein.opcodes([word.word for word in words], normalize(utterance.text).split())
            matches = (range(opcode.src_start, opcode.src_end) for opcode in opcodes if opcode.tag == "equal")
            correct_indices = set(itertools.chain.from_iterable(matches))
            outcomes += [(word.confidence, index not in correct_indices) for index, word in enumerate(words)]
        errors = [is_error for _, is_error in sorted(outcomes, key=itemgetter(0))]
        error_rates = fmean(errors[: len(errors) // 10]), fmean(errors[len(errors) // 2 :])
        print_row(decoder, f"{seconds:.1f}", *map(format_percent, error_rates))


def measure_alignment(arguments, utterances, work_dir):
    print_header("aligned", "seconds", "peak MB", "words inside their clip")
    waveforms = [utterance.audio.load() for utterance in utterances]
    for minutes in (6, 60):
        spans, lines = [], []
        with soundfile.SoundFile(work_dir / "joined.wav", "w", SAMPLE_RATE, 1) as file:
            for utterance, waveform in itertools.cycle(zip(utterances, waveforms, strict=True)):
                if file.frames >= minutes * 60 * SAMPLE_RATE:
                    break
                spans.append((file.frames / SAMPLE_RATE, (file.frames + len(waveform)) / SAMPLE_RATE))
                lines.append(utterance.text)
                file.write(waveform)
        (work_dir / "joined.txt").write_text("\n".join(lines), encoding="utf-8")
        result = run_newtongue("align", arguments.model, work_dir / "joined.wav", work_dir / "joined.txt")
        accuracy = fmean(
            start - ALIGNMENT_TOLERANCE_SECONDS <= word["start"] and word["end"] <= end + ALIGNMENT_TOLERANCE_SECONDS
            for segment, (start, end) in zip(result.json["segments"], spans, strict=True)
            for word in segment["words"]
        )
        print_row(f"{minutes} min", f"{result.seconds:.1f}", f"{result.megabytes:.0f}", f"{100 * accuracy:.2f}")


def measure_checking(arguments, utterances, work_dir):
    """Each row names a different file, which is a symbolic link to one of the clips."""
    print_header("rows checked", "seconds", "peak MB", "hours", "clips not decoded")
    rows = []
    for index, utterance in zip(range(max(ROW_COUNTS)), itertools.cycle(utterances)):
        (work_dir / f"{index}.opus").symlink_to(utterance.audio.path.resolve())
        rows.append(f"{index}.opus\t{utterance.text}\ts{index % 500}\n")
    for row_count in ROW_COUNTS:
        (work_dir / "rows.tsv").write_text("path\ttext\tspeaker\n" + "".join(rows[:row_count]), encoding="utf-8")
        result = run_newtongue("check", work_dir / "rows.tsv", "--json")
        report = result.json
        cells = f"{result.seconds:.1f}", f"{result.megabytes:.0f}", f"{report['seconds'] / 3600:.1f}"
        print_row(f"{row_count:,}", *cells, report["unheard"])


def measure_serving(arguments, utterances, work_dir):
    print_header("the test set through", "seconds", "same text as the command")
    result = run_newtongue("transcribe", arguments.model, arguments.corpus / "test.tsv", "--format", "jsonl")
    expected_texts = [json.loads(line)["text"] for line in result.output.splitlines()]
    print_row("the command", f"{result.seconds:.1f}", "")
    command = [sys.executable, "-m", "newtongue", "serve", arguments.model, "--port", "0", "--desk", work_dir]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            assert server.stderr
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
            client = openai.OpenAI(base_url=f"{url}v1", api_key="none", max_retries=0)

            def request_transcript(utterance):
                return client.audio.transcriptions.create(model="newtongue", file=utterance.audio.path).text

            request_transcript(utterances[0])
            for client_count in CLIENT_COUNTS:
                start_time = time.monotonic()
                with ThreadPoolExecutor(client_count) as executor:
                    texts = list(executor.map(request_transcript, utterances))
                seconds = time.monotonic() - start_time
                match_count = sum(text == expected for text, expected in zip(texts, expected_texts, strict=True))
                print_row(f"HTTP, {client_count} concurrent", f"{seconds:.1f}", f"{match_count} of {len(texts)}")
        finally:
            server.terminate()


BENCHMARKS = {
    "decoding": measure_decoding,
    "aligning": measure_alignment,
    "checking": measure_checking,
    "serving": measure_serving,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path, help="a directory with a test.tsv of Opus clips")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as work_dir:
            BENCHMARKS[name](arguments, read_utterances(arguments.corpus / "test.tsv"), Path(work_dir))


if __name__ == "__main__":
    main()
