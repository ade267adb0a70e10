"""`newtongue demo`: train and evaluate two languages on synthetic speech."""

import logging
import math
import shlex
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from newtongue.cli import common
from newtongue.cli.formatting import print_result
from newtongue.cli.progress import show_progress
from newtongue.errors import DataError, TimeLimitError
from newtongue.filesystem import expand_path, translate_write_errors
from newtongue.progress import format_duration

if TYPE_CHECKING:
    from newtongue.api import Model

logger = logging.getLogger(__name__)

DEFAULT_DIRECTORY = Path("newtongue-demo")
# The backbone is less than half the download of the default one, and is sufficient for so small a vocabulary.
TRAINING_OPTIONS = {"backbone": "openai/whisper-base", "time": "1m"}
ESPEAK_CODES = {"swa": "sw", "spa": "es"}
TRAIN_CLIP_COUNT = 150
TEST_CLIP_COUNT = 20
SAMPLES_PER_LANGUAGE = 3
MARKER_FILENAME = "SYNTHETIC.txt"
# Each attempt measures the throughput again, so on a busy machine the second estimate can exceed the first.
MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class Sample:
    language: str
    audio_path: Path
    reference: str
    hypothesis: str


def register_demo(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "demo", run_demo, "train and evaluate two languages on synthetic speech")
    parser.add_argument(
        "directory", metavar="DIR", nargs="?", type=expand_path, default=DEFAULT_DIRECTORY, help="default: %(default)s"
    )


def run_demo(arguments: Namespace) -> None:
    model = common.open_model(arguments, arguments.directory / "model")
    with translate_write_errors(arguments.directory):
        train_tables, test_tables = synthesize_corpora(arguments.directory)
    train_model(model, train_tables, arguments.quiet, **TRAINING_OPTIONS)
    samples, evaluation = transcribe_samples(model, test_tables), model.evaluate(test_tables)
    print("Synthetic speech (eSpeak NG), in voices held out from training:\n")
    for sample in samples:
        print(f"{sample.language}  reference:  {sample.reference}\n     hypothesis: {sample.hypothesis}")
    print()
    print_result(evaluation)
    command = ["newtongue", "transcribe", model.name, str(samples[0].audio_path), "--language", samples[0].language]
    print(f"\nReal speech is harder than these 40 words per language. Try next:\n  {shlex.join(command)} --format srt")


def synthesize_corpora(directory: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return `(train_tables, test_tables)` by language. The test sets use two voices that the training sets omit."""
    from newtongue.data.synthetic import VOICES, write_corpus

    marker = directory / MARKER_FILENAME
    if directory.exists() and any(directory.iterdir()) and not marker.exists():
        raise DataError(f"{directory}: contains other files; specify a new or empty directory for the demo")
    directory.mkdir(parents=True, exist_ok=True)
    marker.write_text("The speech in this directory was synthesized by eSpeak NG for `newtongue demo`.\n")
    logger.info("synthesizing Swahili and Spanish speech with eSpeak NG in %s", directory)
    train_voices, test_voices = VOICES[1:-1], (VOICES[0], VOICES[-1])
    train_tables, test_tables = {}, {}
    for language, code in ESPEAK_CODES.items():
        train_tables[language] = write_corpus(directory / language / "train.tsv", code, TRAIN_CLIP_COUNT, train_voices)
        test_tables[language] = write_corpus(directory / language / "test.tsv", code, TEST_CLIP_COUNT, test_voices)
    return train_tables, test_tables


def train_model(model: Model, tables: dict[str, Path], quiet: bool = False, **options: Any) -> None:
    """Train all languages jointly with PUMA and `options`, extending `time` if it is too short for this machine."""
    for attempt in range(1, MAX_ATTEMPTS + 1):
        try:
            with show_progress(quiet) as progress:
                model.add(tables, method="puma", replace=True, restart=True, progress=progress, **options)
            return
        except TimeLimitError as error:
            if attempt == MAX_ATTEMPTS:
                raise
            previous_limit, options["time"] = options["time"], format_duration(math.ceil(error.required_seconds))
            logger.warning("%s is too short on this machine; training for %s instead", previous_limit, options["time"])


def transcribe_samples(model: Model, tables: dict[str, Path]) -> list[Sample]:
    from newtongue.data import read_utterances

    return [
        Sample(language, utterance.audio.path, utterance.text, model.transcribe(utterance.audio, language).text)
        for language, table in tables.items()
        for utterance in read_utterances(table)[:SAMPLES_PER_LANGUAGE]
    ]
