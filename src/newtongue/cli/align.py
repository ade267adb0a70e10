"""`newtongue align`."""

import logging
import os
import re
from argparse import Namespace
from dataclasses import asdict

from newtongue.cli import common
from newtongue.cli.cue_options import add_cue_options, read_cue_options
from newtongue.cli.standard_input import open_audio_arguments
from newtongue.data.writers import render
from newtongue.filesystem import expand_path

logger = logging.getLogger(__name__)

DEFAULT_FORMAT = "jsonl"
# TEXT that matches is a path even if it does not exist, so that a mistyped filename is reported and not aligned.
FILENAME_PATTERN = r"(?i)\S+\.\w{2,8}|.*\.(txt|lab|eaf|textgrid|srt|vtt)"


def register_align(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "align", run_align, "align the words and letters of a transcript to audio")
    common.add_model_argument(parser, allow_checkpoint=True)
    parser.add_argument("audio", metavar="AUDIO", help="an audio or video file, or - for standard input")
    parser.add_argument(
        "text", metavar="TEXT", help="a text, ELAN, TextGrid or subtitle file, or the transcript itself"
    )
    common.add_language_option(parser)
    common.add_tier_option(parser)
    parser.add_argument("--force", action="store_true", help="align every line, even if it does not match the speech")
    common.add_channel_option(parser)
    common.add_device_options(parser)
    common.add_output_options(parser, format_help="default: %(default)s")
    add_cue_options(parser)
    parser.set_defaults(format=DEFAULT_FORMAT)


def run_align(arguments: Namespace) -> None:
    from newtongue.data import outputs
    from newtongue.data.readers.known_transcript import read_known_transcript

    cue_options = read_cue_options(arguments)
    model, text = common.open_model(arguments), arguments.text
    # Unlike `Path.exists`, this does not raise for a transcript that exceeds the maximum filename length.
    if os.path.exists(text) or re.fullmatch(FILENAME_PATTERN, text):  # noqa: PTH110
        text = read_known_transcript(expand_path(text), arguments.tier)
    (audio,) = open_audio_arguments([arguments.audio])
    transcript = model.align(audio, text, arguments.language, channel=arguments.channel, force=arguments.force)
    if arguments.output:
        for path in outputs.save_transcript(
            transcript, arguments.output, arguments.format, arguments.overwrite, arguments.channel, cue_options
        ):
            logger.info("wrote %s", path)
    else:
        print(render(transcript, arguments.format, **asdict(cue_options)), end="")
