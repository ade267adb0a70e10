"""`newtongue check`."""

from argparse import Namespace

from newtongue.cli import common
from newtongue.cli.formatting import print_result
from newtongue.config import AddOptions
from newtongue.text.normalizer import Orthography


def register_check(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "check", run_check, "validate a corpus before training on it")
    common.add_data_argument(parser)
    common.add_json_option(parser)
    common.add_tier_option(parser)
    common.add_checked_option(parser)
    common.add_channel_option(parser)
    common.add_device_options(parser)
    parser.add_argument("--model", help="also list the transcripts that differ most from this model's output")
    parser.add_argument("--thorough", action="store_true", help="decode every clip of a large corpus, not a sample")
    common.add_orthography_options(parser)


def run_check(arguments: Namespace) -> None:
    from newtongue.data.checks import check

    model = common.open_model(arguments) if arguments.model else None
    letters = AddOptions(letters=arguments.letters).declared_letters
    declared = Orthography(letters, arguments.keep_case, arguments.keep_markup)
    orthography = None if declared == Orthography() else declared
    options = {name: getattr(arguments, name) for name in ("tier", "channel", "checked", "thorough")}
    print_result(check(arguments.data, model, orthography=orthography, **options), arguments.json)
