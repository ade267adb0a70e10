"""The options of `transcribe` and `align` for subtitle cues."""

from argparse import ArgumentParser, Namespace

from newtongue.cli.common import get_option_values, set_option_defaults
from newtongue.data.writers.cue_options import CueOptions


def add_cue_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("subtitles, with --format srt or vtt")
    for name, value_type, metavar, description in (
        ("--line-width", int, "N", "maximum columns per line; a Han character has 2"),
        ("--max-lines", int, "N", "maximum lines per cue"),
        ("--min-duration", float, "SECONDS", "minimum duration of a cue"),
        ("--max-duration", float, "SECONDS", "maximum duration of a cue"),
        ("--reading-rate", float, "N", "maximum columns per second"),
        ("--max-pause", float, "SECONDS", "a longer pause always ends a cue"),
    ):
        group.add_argument(name, type=value_type, metavar=metavar, help=f"{description} (default: %(default)g)")
    set_option_defaults(parser, CueOptions)


def read_cue_options(arguments: Namespace) -> CueOptions:
    return CueOptions(**get_option_values(arguments, CueOptions))
