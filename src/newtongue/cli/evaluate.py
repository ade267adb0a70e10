"""`newtongue evaluate`."""

from argparse import Namespace

from newtongue.cli import common
from newtongue.cli.formatting import print_result


def register_evaluate(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "evaluate", run_evaluate, "score a model against reference transcripts")
    common.add_model_argument(parser, allow_checkpoint=True)
    common.add_data_argument(parser)
    common.add_json_option(parser)
    parser.add_argument("--include-trained", action="store_true", help="also score clips that the model trained on")
    parser.add_argument("--hypotheses", metavar="FILE", help="write each clip's reference and hypothesis as JSON lines")
    common.add_checked_option(parser)
    common.add_decoding_options(parser)
    common.add_tier_option(parser)
    common.add_channel_option(parser)
    common.add_device_options(parser)


def run_evaluate(arguments: Namespace) -> None:
    model, decoding_options = common.open_model(arguments), common.read_decoding_options(arguments)
    result = model.evaluate(
        arguments.data,
        channel=arguments.channel,
        tier=arguments.tier,
        checked=arguments.checked,
        include_trained=arguments.include_trained,
        hypotheses=arguments.hypotheses,
        **decoding_options,
    )
    print_result(result, arguments.json)
