"""Arguments that several commands share, and their conversion to library calls."""

import dataclasses
from argparse import SUPPRESS, ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from newtongue.config import DEFAULT_EXPERTS, DEFAULT_RANK, DEFAULT_TOP, PRECISIONS, RECIPES, AddOptions
from newtongue.data.writers import FORMATS
from newtongue.filesystem import expand_path

if TYPE_CHECKING:
    from newtongue.api import Model

type Subparsers = _SubParsersAction[ArgumentParser]
# Returns the exit status, or None for success.
type CommandHandler = Callable[[Namespace], int | None]

EXIT_ERROR = 2


def add_command(subparsers: Subparsers, name: str, handler: CommandHandler, summary: str) -> ArgumentParser:
    parser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(handler=handler)
    return parser


def add_model_argument(parser: ArgumentParser, *, allow_checkpoint: bool = False) -> None:
    description = "a model or a CTC checkpoint, by directory or hub name" if allow_checkpoint else "a model directory"
    parser.add_argument("model", metavar="MODEL", help=description)


def add_data_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="[LANG=]DATA",
        nargs="+",
        help="a table, an ELAN, TextGrid or subtitle file, or a directory of those, of recordings with .txt files, "
        "or of a corpus",
    )


def add_audio_argument(parser: ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", nargs="+", help="an audio or video file, a directory, or any DATA")


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_language_option(parser: ArgumentParser) -> None:
    parser.add_argument("--language", metavar="L[,L...]", help="one language, or candidates (default: identify it)")


def add_tier_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--tier",
        metavar="NAME",
        action="append",
        default=[],
        help="an ELAN or Praat tier, a pattern such as 'tx@*', or NAME=RECORDING to pair a tier with a file",
    )


def add_checked_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--checked", action="store_true", help="use unchanged machine drafts too: a person has checked them all"
    )


def add_channel_option(parser: ArgumentParser) -> None:
    parser.add_argument("--channel", type=int, metavar="N", help="use only this channel, counting from 1")


def add_device_options(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default=SUPPRESS, help="cpu, cuda, cuda:N or mps (default: the best available)")
    parser.add_argument("--precision", default=SUPPRESS, choices=PRECISIONS, help="default: the device's fastest")


def add_decoding_options(parser: ArgumentParser) -> None:
    parser.add_argument("--greedy", action="store_true", help="decode greedily, without the n-gram language model")
    parser.add_argument("--favour", metavar="FILE", type=expand_path, help="words or phrases to boost, one per line")
    parser.add_argument("--keep-nonspeech", action="store_true", help="keep words over music and noise, as for singing")


def add_output_options(parser: ArgumentParser, format_help: str) -> None:
    add_option = parser.add_argument
    add_option("--format", choices=FORMATS, type=str.lower, help=format_help)
    add_option("--output", metavar="DIR", type=expand_path, help="write one file per recording to this directory")
    add_option("--overwrite", action="store_true", help="replace existing files, except ELAN and Praat files")


def add_orthography_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--letters",
        metavar="'kʰ ts !'",
        default=AddOptions.letters,
        help="letters to keep as single tokens, separated by spaces or commas; ',' keeps commas",
    )
    parser.add_argument("--keep-case", action="store_true", help="treat capitals as distinct letters")
    parser.add_argument("--keep-markup", action="store_true", help="treat [laughs], xxx, ANA: and the like as speech")


def add_training_options(parser: ArgumentParser, layer_help: str) -> None:
    """Add the fields of `RunOptions`, except `channel`."""
    add_option = parser.add_argument
    add_option(
        "--backbone",
        metavar="NAME",
        help="hub name or directory of the encoder (default in add: the best for the time and the machine)",
    )
    add_option(
        "--time",
        metavar="10m",
        help="time limit of the whole command (default: until validation converges; in add, 30m at most)",
    )
    add_option("--steps", type=int, metavar="N", help="train for this many steps, reproducibly")
    add_option("--seed", type=int, metavar="N", help="default: %(default)s")
    add_option("--layer", type=int, metavar="N", help=layer_help)
    add_option("--restart", action="store_true", help="discard an interrupted run instead of resuming it")
    add_option("--cache", metavar="DIR", help="cache audio and features here, for later runs on the same recordings")
    add_option = parser.add_argument_group("for experiments").add_argument
    add_option("--recipe", choices=RECIPES, help="paper: the method's published architecture and training")
    add_option("--learning-rate", type=float, metavar="X", help="AdamW's peak rate; all other rates scale with it")
    add_option("--batch-size", type=int, metavar="N", help="clips per step (default: planned, by duration)")
    add_option("--no-guard", dest="guard", action="store_false", help="let the model's languages regress")
    add_option = parser.add_argument_group("Lamer's experts").add_argument
    allocation = ",".join(map(str, DEFAULT_EXPERTS))
    add_option("--experts", metavar="N[,N...]", help=f"counts, over equal groups of layers (default: {allocation})")
    add_option("--rank", type=int, metavar="N", help=f"LoRA rank of each expert (default: {DEFAULT_RANK})")
    add_option("--top", type=int, metavar="K", help=f"active experts per frame (default: {DEFAULT_TOP})")
    add_option("--balance", type=float, metavar="X", help="weight of the load balancing loss (default: %(default)s)")


def set_option_defaults(parser: ArgumentParser, options_class: type, *list_fields: str) -> None:
    """Copy the defaults of a dataclass to `parser`. Those of `list_fields` become lists, which argparse appends to."""
    defaults = dataclasses.asdict(options_class())
    parser.set_defaults(**defaults | {name: list(defaults[name]) for name in list_fields})


def get_option_values(arguments: Namespace, options_class: type) -> dict[str, Any]:
    return {field.name: getattr(arguments, field.name) for field in dataclasses.fields(options_class)}


def read_decoding_options(arguments: Namespace) -> dict[str, Any]:
    """Return the decoding options as keyword arguments of `Model.transcribe_all` and `Model.evaluate`."""
    from newtongue.data import read_text

    favour = read_text(arguments.favour).splitlines() if arguments.favour else ()
    return {"greedy": arguments.greedy, "favour": favour, "keep_nonspeech": arguments.keep_nonspeech}


def open_model(arguments: Namespace, path: Path | None = None) -> Model:
    """Open `path`, or else the MODEL argument, with `--device` and `--precision` if they were given."""
    from newtongue.api import Model

    options = {name: getattr(arguments, name) for name in ("device", "precision") if name in arguments}
    return Model.open(path or arguments.model, **options)
