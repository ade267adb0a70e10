"""`newtongue report` and `newtongue export`."""

import logging
import sys
from argparse import Namespace

from newtongue.cli import common
from newtongue.config import EXPORT_FORMATS
from newtongue.errors import DataError
from newtongue.filesystem import expand_path, translate_write_errors

logger = logging.getLogger(__name__)


def register_report(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "report", run_report, "write an HTML report on a model's training")
    common.add_model_argument(parser)
    common.add_device_options(parser)
    parser.add_argument("--output", metavar="FILE", type=expand_path, help="default: standard output")


def run_report(arguments: Namespace) -> None:
    model = common.open_model(arguments)
    if arguments.output:
        with translate_write_errors(arguments.output):
            arguments.output.write_text(model.report(), encoding="utf-8")
        logger.info("wrote %s", arguments.output)
    elif sys.stdout.isatty():
        raise DataError("the report is an HTML page; add --output report.html")
    else:
        print(model.report(), end="")


def register_export(subparsers: common.Subparsers) -> None:
    parser = common.add_command(
        subparsers, "export", run_export, "write a copy to share, without recordings or transcripts"
    )
    common.add_model_argument(parser)
    parser.add_argument("output", metavar="OUTPUT", help="a new directory")
    parser.add_argument(
        "--format",
        choices=EXPORT_FORMATS,
        default=EXPORT_FORMATS[0],
        help="default: %(default)s; arpa writes only the n-grams",
    )
    parser.add_argument("--ngram", action="store_true", help="include the n-grams, which reveal their training text")


def run_export(arguments: Namespace) -> None:
    common.open_model(arguments).export(arguments.output, arguments.format, ngram=arguments.ngram)
    logger.info("wrote %s", arguments.output)
