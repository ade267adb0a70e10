"""`newtongue serve`."""

import os
import sys
from argparse import Namespace

from newtongue.cli import common
from newtongue.config import ServeOptions
from newtongue.errors import create_missing_extra_error


def register_serve(subparsers: common.Subparsers) -> None:
    parser = common.add_command(
        subparsers, "serve", run_serve, "serve a transcript editor and an OpenAI-compatible transcription API"
    )
    common.add_model_argument(parser, allow_checkpoint=True)
    common.add_device_options(parser)
    add_option = parser.add_argument
    add_option("--host", metavar="ADDRESS", help="a non-loopback address requires a token (default: %(default)s)")
    add_option("--port", type=int, metavar="N", help="default: %(default)s")
    add_option("--token", help="the clients' bearer token; NEWTONGUE_TOKEN keeps it out of the process list")
    add_option(
        "--allow-origin",
        metavar="ORIGIN",
        action="append",
        help="let pages of this origin, such as http://localhost:5173, call the /v1 routes (repeatable)",
    )
    add_option("--upload-limit", type=float, metavar="MB", help="default: %(default)s")
    add_option("--queue", type=int, metavar="N", help="maximum number of pending uploads (default: %(default)s)")
    add_option("--desk", metavar="DIR", help="where the editor stores recordings (default: the model's private/desk)")
    add_option("--backbone", metavar="NAME", help="the encoder of a new model, as in `add`")
    common.set_option_defaults(parser, ServeOptions, "allow_origin")


def run_serve(arguments: Namespace) -> None:
    try:
        from newtongue.server.app import run_server
    except ModuleNotFoundError as error:
        raise create_missing_extra_error("serve", error, "serve") from error
    arguments.token = arguments.token or os.getenv("NEWTONGUE_TOKEN")
    options = ServeOptions(**common.get_option_values(arguments, ServeOptions))
    run_server(common.open_model(arguments), options, _print_url)


def _print_url(url: str) -> None:
    # The URL contains the token, so it must not pass through logging handlers.
    print(f"listening on {url} (press Ctrl-C to stop)", file=sys.stderr, flush=True)
