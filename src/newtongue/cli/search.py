"""`newtongue search`."""

import logging
from argparse import Namespace

from newtongue.cli import common
from newtongue.cli.formatting import print_result
from newtongue.cli.standard_input import open_audio_arguments
from newtongue.cli.transcribe import ErrorReporter, add_input_arguments
from newtongue.config import SEARCH_THRESHOLD

logger = logging.getLogger(__name__)


def register_search(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "search", run_search, "find where words or phrases are said in recordings")
    common.add_model_argument(parser, allow_checkpoint=True)
    parser.add_argument(
        "--query",
        metavar="TEXT",
        action="append",
        required=True,
        help="a word or phrase, with * at either end for part of a word; may be repeated",
    )
    parser.add_argument(
        "--threshold",
        metavar="P",
        type=float,
        default=SEARCH_THRESHOLD,
        help="the lowest score of a hit, from 0 to 1 (default: %(default)s)",
    )
    common.add_json_option(parser)
    add_input_arguments(parser)


def run_search(arguments: Namespace) -> int:
    from newtongue.data import ReadOptions, read_recordings
    from newtongue.pipelines.search import Searcher

    language, reporter = arguments.language, ErrorReporter()
    searcher = Searcher.open(arguments.model, language, lambda: common.open_model(arguments).create_searcher(language))
    read_options = ReadOptions(channel=arguments.channel, tiers=arguments.tier, empty_segments=True)
    recordings = read_recordings(open_audio_arguments(arguments.audio), read_options)
    hits = searcher.search(recordings, arguments.query, arguments.threshold, reporter)
    for hit in hits:
        print_result(hit, arguments.json)
    found_queries = {hit.query for hit in hits}
    for query in dict.fromkeys(arguments.query):
        if query not in found_queries:
            logger.info("%s: no hits; a lower --threshold shows less certain ones", query)
    return reporter.exit_status
