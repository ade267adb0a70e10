"""Startup time, and time, memory and word timing as one recording grows from ten minutes to three hours."""

import argparse
import itertools
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import soundfile
import soxr
from harness import print_header, print_row, run_newtongue

from newtongue.audio import SAMPLE_RATE
from newtongue.data import read_utterances

# Different from the model's sample rate, to expose any drift in resampling.
FILE_SAMPLE_RATE = 22_050


def write_recording(path, waveforms, minutes):
    """Write `minutes` of repeated clips, a pause and the first clip again. Return the last clip's start in seconds."""
    with soundfile.SoundFile(path, "w", FILE_SAMPLE_RATE, 1) as file:
        for waveform in itertools.cycle(waveforms):
            if file.frames >= minutes * 60 * FILE_SAMPLE_RATE:
                break
            file.write(waveform)
        file.write(np.zeros(2 * FILE_SAMPLE_RATE))
        start_seconds = file.frames / FILE_SAMPLE_RATE
        file.write(waveforms[0])
    return start_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model with one language")
    parser.add_argument("corpus", type=Path, help="a directory with test.tsv")
    arguments = parser.parse_args()
    utterances = read_utterances(arguments.corpus / "test.tsv")
    waveforms = [soxr.resample(utterance.audio.load(), SAMPLE_RATE, FILE_SAMPLE_RATE) for utterance in utterances]
    print_header("input", "seconds", "× real time", "peak MB", "drift of the last word's end (s)")
    print_row("--help", f"{median(run_newtongue('--help').seconds for _ in range(5)):.2f}", "", "", "")
    with tempfile.TemporaryDirectory() as work_dir:
        path, end_offsets = Path(work_dir) / "joined.wav", []
        for minutes in (0, 10, 180):
            start_seconds = write_recording(path, waveforms, minutes)
            result = run_newtongue("transcribe", arguments.model, path, "--format", "jsonl")
            end_offsets.append(result.json["segments"][-1]["words"][-1]["end"] - start_seconds)
            print_row(
                f"{minutes} min" if minutes else "one clip",
                f"{result.seconds:.1f}",
                f"{soundfile.info(path).duration / result.seconds:.0f}",
                f"{result.megabytes:.0f}",
                f"{abs(end_offsets[-1] - end_offsets[0]):.3f}",
            )


if __name__ == "__main__":
    main()
