"""`newtongue adapt`."""

from argparse import Namespace

from newtongue.cli import common
from newtongue.cli.formatting import print_result
from newtongue.cli.progress import show_progress
from newtongue.config import AdaptOptions
from newtongue.distributed import get_rank


def register_adapt(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "adapt", run_adapt, "adapt the encoder to untranscribed recordings")
    common.add_model_argument(parser)
    common.add_audio_argument(parser)
    common.add_json_option(parser)
    common.add_channel_option(parser)
    common.add_device_options(parser)
    add_option = parser.add_mutually_exclusive_group().add_argument
    add_option("--replay", metavar="AUDIO", action="extend", nargs="+", help="speech to replay against forgetting")
    add_option("--no-replay", dest="replay", action="store_false", help="ablation: replay nothing")
    add_option = parser.add_argument
    add_option(
        "--teacher",
        metavar="NAME",
        help="the encoder whose units are predicted (default: whisper-small; w2v-BERT for itself)",
    )
    add_option("--teacher-layer", type=int, metavar="N", help="default: at about two thirds of the depth")
    add_option("--units", type=int, metavar="N", help="number of k-means units (default: %(default)s)")
    common.add_training_options(parser, layer_help="the last layer with experts (default: at two thirds of the depth)")
    common.set_option_defaults(parser, AdaptOptions, "replay")


def run_adapt(arguments: Namespace) -> None:
    model, options = common.open_model(arguments), common.get_option_values(arguments, AdaptOptions)
    with show_progress(arguments.quiet) as progress:
        result = model.adapt(arguments.audio, started=arguments.start_time, progress=progress, **options)
    if get_rank() == 0:
        print_result(result, arguments.json)
