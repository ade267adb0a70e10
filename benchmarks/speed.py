"""newtongue against general inference runtimes, on the clips of an English table and on their concatenation.

Each runtime's fastest setting is selected on the first clips, and then timed on both inputs. Requires Linux.
"""

import argparse
import tempfile
import timeit
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from harness import print_header, print_row, run_python
from runtime import CHECKPOINT, PARALLEL_SETTING, RUNTIMES

from newtongue.audio import SAMPLE_RATE
from newtongue.backends import select_backend
from newtongue.backends.onednn import Int8Kernel
from newtongue.data import read_utterances
from newtongue.metrics import compute_score
from newtongue.text.normalizer import Orthography

RUNTIME_SCRIPT = Path(__file__).with_name("runtime.py")
SETTINGS = ("1", "4", PARALLEL_SETTING)
TRIAL_CLIP_COUNT = 8
# The operations in wav2vec2-base's products with its weights.
OPERATIONS_PER_AUDIO_SECOND = 13.9e9


def measure_speed_limit():
    """Return the multiple of real time if the model were only large int8 products at this CPU's peak rate."""
    frame_count, in_features, out_features = 1024, 768, 3072
    kernel = select_backend("cpu", "int8").linear(torch.randn(out_features, in_features), torch.zeros(out_features))
    assert isinstance(kernel, Int8Kernel)
    inputs = torch.randint(256, (frame_count, in_features), dtype=torch.uint8)
    seconds = min(timeit.repeat(lambda: kernel.multiply(inputs), number=1, repeat=200))
    return 2 * frame_count * in_features * out_features / seconds / OPERATIONS_PER_AUDIO_SECOND


def run_system(name, setting, input_name, work_dir):
    return run_python(RUNTIME_SCRIPT, name, setting, work_dir / f"{input_name}.npz", work_dir)


def select_fastest_setting(name, settings, work_dir):
    if len(settings) == 1:
        return settings[0]
    return min(settings, key=lambda setting: run_system(name, setting, "trial", work_dir).json["seconds"])


def compare_systems(title, systems, inputs, work_dir):
    """Print a row for each `(name, settings)` in `systems`. `inputs` is the result of `write_inputs`."""
    columns = (f"{input_name}: {metric}" for input_name in inputs for metric in ("× real time", "WER"))
    print_header(title, "setting", *columns, "peak MB")
    normalize = Orthography().normalize
    for name, settings in systems:
        setting, cells, peak_megabytes = select_fastest_setting(name, settings, work_dir), [], 0
        for input_name, (references, audio_seconds) in inputs.items():
            result = run_system(name, setting, input_name, work_dir)
            wer = compute_score(zip(map(normalize, references), map(normalize, result.json["texts"]), strict=True)).wer
            cells += [f"{audio_seconds / result.json['seconds']:.1f}", f"{100 * wer:.2f}"]
            peak_megabytes = max(peak_megabytes, result.megabytes)
        print_row(name, setting, *cells, f"{peak_megabytes:.0f}")


def write_inputs(utterances, max_seconds, work_dir):
    """Write the .npz inputs of runtime.py. Return `(references, audio_seconds)` by name, for those that are timed."""
    waveforms = [utterance.audio.load() for utterance in utterances]
    clip_count = sum(total <= max_seconds * SAMPLE_RATE for total in accumulate(map(len, waveforms)))
    waveforms, references = waveforms[:clip_count], [utterance.text for utterance in utterances[:clip_count]]
    np.savez(work_dir / "trial.npz", *waveforms[:TRIAL_CLIP_COUNT])
    np.savez(work_dir / "clips.npz", *waveforms)
    np.savez(work_dir / "long.npz", np.concatenate(waveforms))
    audio_seconds = sum(map(len, waveforms)) / SAMPLE_RATE
    return {"clips": (references, audio_seconds), "long": ([" ".join(references)], audio_seconds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("model", help="a model of any one language, trained with the default options")
    parser.add_argument("--seconds", type=int, default=300, help="the duration of the audio")
    parser.add_argument("--keep", type=Path, help="a directory that caches the converted models between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_dir:
        work_dir = arguments.keep or Path(temporary_dir)
        run_python(RUNTIME_SCRIPT, "convert", work_dir)
        inputs = write_inputs(read_utterances(arguments.table), arguments.seconds, work_dir)
        peers = [(name, SETTINGS) for name in RUNTIMES if "whisper" not in name]
        compare_systems(CHECKPOINT, [*peers, (CHECKPOINT, ["bf16"]), (CHECKPOINT, ["auto"])], inputs, work_dir)
        print(f"\nThe processor's limit is {measure_speed_limit():.0f} × real time.")
        whisper_systems = [("faster-whisper, int8", SETTINGS), (arguments.model, ["auto"])]
        compare_systems("whisper-small", whisper_systems, inputs, work_dir)


if __name__ == "__main__":
    main()
