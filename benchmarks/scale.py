"""Every command's time and peak memory at a typical size and at ten times that, in audio, languages and text.

CORPUS contains train.tsv and text.txt. Larger inputs repeat its clips, and sample the words of its text.
"""

import argparse
import itertools
import random
import tempfile
from pathlib import Path

import soundfile
from harness import print_header, print_row, run_newtongue

from newtongue.audio import SAMPLE_RATE
from newtongue.data import read_utterances

BASE_MINUTES, BASE_LANGUAGE_COUNT, BASE_LINE_COUNT = 10, 2, 10_000
SCALE_FACTORS = (1, 10)
LAYER_OPTIONS = ("--layer", 8)


def write_corpus(directory, source_corpus, minutes):
    """Write a table of clips, and the same speech as joined.wav and joined.txt. Return the table's path."""
    directory.mkdir()
    rows, texts = [], []
    with soundfile.SoundFile(directory / "joined.wav", "w", SAMPLE_RATE, 1) as file:
        for index, utterance in enumerate(itertools.cycle(read_utterances(source_corpus / "train.tsv"))):
            if file.frames >= minutes * 60 * SAMPLE_RATE:
                break
            file.write(waveform := utterance.audio.load())
            soundfile.write(directory / f"{index}.flac", waveform, SAMPLE_RATE)
            rows.append(f"{index}.flac\t{utterance.text}\n")
            texts.append(utterance.text)
    (directory / "clips.tsv").write_text("path\ttext\n" + "".join(rows), encoding="utf-8")
    (directory / "joined.txt").write_text("\n".join(texts), encoding="utf-8")
    return directory / "clips.tsv"


def iter_audio_commands(corpus, work_dir, minutes):
    table = write_corpus(work_dir / "audio", corpus, minutes)
    model_dir, recording = work_dir / "model", table.with_name("joined.wav")
    yield "check", ("check", table)
    yield "add --steps 150", ("add", model_dir, f"x={table}", *LAYER_OPTIONS, "--steps", 150)
    yield "evaluate", ("evaluate", model_dir, table, "--include-trained")
    yield "transcribe", ("transcribe", model_dir, recording)
    yield "identify", ("identify", model_dir, recording)
    yield "align", ("align", model_dir, recording, recording.with_suffix(".txt"))
    yield "adapt --time 30s", ("adapt", work_dir / "adapted", recording, "--time", "30s")


def iter_language_commands(corpus, work_dir, language_count):
    table = write_corpus(work_dir / "audio", corpus, 2)
    model_dir, recording = work_dir / "model", table.with_name("joined.wav")
    sources, steps = [f"l{index}={table}" for index in range(language_count)], 60 * language_count
    yield "add all, 2 min and 60 steps each", ("add", model_dir, *sources, *LAYER_OPTIONS, "--steps", steps)
    yield "add one again", ("add", model_dir, sources[0], *LAYER_OPTIONS, "--steps", 60, "--replace")
    yield "transcribe 2 min, language named", ("transcribe", model_dir, recording, "--language", "l0")
    yield "transcribe 2 min, language identified", ("transcribe", model_dir, recording)
    yield "identify 2 min", ("identify", model_dir, recording)
    yield "info", ("info", model_dir)
    yield "report", ("report", model_dir)
    yield "export", ("export", model_dir, work_dir / "shared")
    yield "export --format onnx", ("export", model_dir, work_dir / "onnx", "--format", "onnx")
    yield "remove", ("remove", model_dir, "l0")
    yield "undo", ("undo", model_dir)


def iter_text_commands(corpus, work_dir, line_count):
    table = write_corpus(work_dir / "audio", corpus, 2)
    model_dir, text_path = work_dir / "model", work_dir / "text.txt"
    words, generator = (corpus / "text.txt").read_text(encoding="utf-8").split(), random.Random(0)
    lines = (" ".join(generator.choices(words, k=8)) for _ in range(line_count))
    text_path.write_text("\n".join(lines), encoding="utf-8")
    yield "add --text, 2 min", ("add", model_dir, f"x={table}", "--text", text_path, *LAYER_OPTIONS, "--steps", 60)
    yield "transcribe 2 min", ("transcribe", model_dir, table.with_name("joined.wav"))
    yield "export --format arpa", ("export", model_dir, work_dir / "arpa", "--format", "arpa")


# A generator of `(title, arguments)` for each command, the base size, and the unit of that size.
DIMENSIONS = {
    "audio": (iter_audio_commands, BASE_MINUTES, "min"),
    "languages": (iter_language_commands, BASE_LANGUAGE_COUNT, "languages"),
    "text": (iter_text_commands, BASE_LINE_COUNT, "lines"),
}


def measure_dimension(name, corpus, output_dir):
    iter_commands, base_size, unit = DIMENSIONS[name]
    columns, command_sequences = [], []
    for factor in SCALE_FACTORS:
        (work_dir := output_dir / f"{name}-{factor}").mkdir(parents=True)
        columns += [f"{factor * base_size:,} {unit}: {metric}" for metric in ("s", "MB")]
        command_sequences.append(iter_commands(corpus, work_dir, factor * base_size))
    print_header(name, *columns)
    for commands in zip(*command_sequences, strict=True):
        cells = []
        for _, arguments in commands:
            result = run_newtongue(*arguments)
            cells += [f"{result.seconds:.1f}", f"{result.megabytes:.0f}"]
        print_row(commands[0][0], *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=DIMENSIONS, default=list(DIMENSIONS))
    parser.add_argument("--keep", type=Path, help="a new output directory for the inputs and models")
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as temporary_dir:
            measure_dimension(name, arguments.corpus, arguments.keep or Path(temporary_dir))


if __name__ == "__main__":
    main()
