"""newtongue against `transformers` on a CUDA GPU, on a table's clips and on their concatenation."""

import argparse
import tempfile
from pathlib import Path

from runtime import CHECKPOINT
from speed import compare_systems, write_inputs

from newtongue.data import read_utterances

BATCH_SIZES = ("8", "32", "128")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seconds", type=int, default=3600, help="the duration of the audio")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_dir:
        inputs = write_inputs(read_utterances(arguments.table), arguments.seconds, Path(work_dir))
        systems = [*(("transformers, bf16", [batch_size]) for batch_size in BATCH_SIZES), (CHECKPOINT, ["auto"])]
        compare_systems(CHECKPOINT, systems, inputs, Path(work_dir))


if __name__ == "__main__":
    main()
