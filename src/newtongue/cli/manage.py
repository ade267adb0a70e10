"""`newtongue info`, `newtongue remove`, `newtongue erase` and `newtongue undo`."""

import logging
from argparse import Namespace
from functools import partial

from newtongue.cli import common
from newtongue.cli.formatting import print_result

logger = logging.getLogger(__name__)


def register_info(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "info", run_info, "show a model's backbone, languages and parameter counts")
    common.add_model_argument(parser, allow_checkpoint=True)
    common.add_json_option(parser)


def run_info(arguments: Namespace) -> None:
    print_result(common.open_model(arguments).info(), arguments.json)


def register_remove(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "remove", run_remove, "remove a language from a model")
    common.add_model_argument(parser)
    parser.add_argument("language", metavar="LANG")


def run_remove(arguments: Namespace) -> None:
    common.open_model(arguments).remove(arguments.language)
    logger.info("removed %s; its recordings remain in private/ until the next change, for `undo`", arguments.language)


def register_erase(subparsers: common.Subparsers) -> None:
    summary = "erase recordings or speakers from all that a model stores, except its trained weights"
    parser = common.add_command(subparsers, "erase", run_erase, summary)
    common.add_model_argument(parser)
    add_names = partial(parser.add_argument, nargs="+", action="extend", default=[])
    add_names("--recording", metavar="FILE", help="an audio file, directory or DATA, or the name of a deleted file")
    add_names("--speaker", metavar="NAME", help="a speaker's name in the training data")
    parser.add_argument("--dry-run", action="store_true", help="only report what would be erased")
    common.add_json_option(parser)


def run_erase(arguments: Namespace) -> int | None:
    result = common.open_model(arguments).erase(arguments.recording, arguments.speaker, dry_run=arguments.dry_run)
    print_result(result, arguments.json)
    return common.EXIT_ERROR if result.not_found else None


def register_undo(subparsers: common.Subparsers) -> None:
    common.add_model_argument(common.add_command(subparsers, "undo", run_undo, "revert a model's last change"))


def run_undo(arguments: Namespace) -> None:
    model = common.open_model(arguments)
    model.undo()
    logger.info("the model now knows %s; a second `undo` reverts this", ", ".join(model.languages) or "no language")
