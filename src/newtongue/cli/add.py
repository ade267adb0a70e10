"""`newtongue add`."""

from argparse import Namespace

from newtongue.cli import common
from newtongue.cli.formatting import print_result
from newtongue.cli.progress import show_progress
from newtongue.config import METHODS, PUMA_SIZES, AddOptions
from newtongue.distributed import get_rank


def register_add(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "add", run_add, "train a model on one or more languages")
    common.add_model_argument(parser)
    common.add_data_argument(parser)
    common.add_json_option(parser)
    common.add_tier_option(parser)
    common.add_checked_option(parser)
    common.add_channel_option(parser)
    common.add_device_options(parser)
    add_option = parser.add_argument
    add_option("--method", choices=METHODS, help="default: %(default)s, which is lora if time allows, or else head")
    add_option("--text", metavar="[LANG=]FILE", action="append", help="more text for the n-gram, or an ARPA file")
    add_option(
        "--validation", metavar="[LANG=]DATA", action="append", help="validate on these clips, not on a part of DATA"
    )
    add_option("--more", action="store_true", help="continue a language: on DATA or, given only LANG, on --text")
    add_option(
        "--replace",
        action="store_true",
        help="retrain a language from scratch: on DATA or, given only LANG, on its kept clips",
    )
    common.add_orthography_options(parser)
    common.add_training_options(parser, layer_help="the encoder layer to read (default: selected by probing)")
    add_option = parser.add_argument_group("with --method puma").add_argument
    add_option("--size", choices=PUMA_SIZES, help="of the shared module (default: small on a CPU, large on a GPU)")
    add_option("--freeze", action="store_true", help="train only the new language's token and output rows")
    add_option("--no-token", dest="token", action="store_false", help="ablation: omit the language token")
    add_option = parser.add_argument_group("with --method puma or lamer").add_argument
    add_option("--no-replay", dest="replay", action="store_false", help="ablation: do not replay earlier languages")
    common.set_option_defaults(parser, AddOptions, "text", "validation", "tier")


def run_add(arguments: Namespace) -> None:
    model, options = common.open_model(arguments), common.get_option_values(arguments, AddOptions)
    with show_progress(arguments.quiet) as progress:
        result = model.add(arguments.data, started=arguments.start_time, progress=progress, **options)
    if get_rank() == 0:
        print_result(result, arguments.json)
