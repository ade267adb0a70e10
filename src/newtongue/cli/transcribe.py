"""`newtongue transcribe` and `newtongue identify`, which both continue after a recording that cannot be decoded."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from functools import partial

from newtongue.cli import common, streaming
from newtongue.cli.cue_options import add_cue_options, read_cue_options
from newtongue.cli.formatting import print_result
from newtongue.cli.standard_input import open_audio_arguments
from newtongue.data.writers import FORMATS
from newtongue.distributed import get_world_size
from newtongue.errors import AudioError, DataError

logger = logging.getLogger(__name__)


class ErrorReporter:
    """An `on_error` callback that logs each error immediately, and makes the command fail at its end."""

    def __init__(self) -> None:
        self.exit_status = 0

    def __call__(self, error: AudioError) -> None:
        logger.error("newtongue: %s", error)
        self.exit_status = common.EXIT_ERROR


def register_transcribe(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "transcribe", run_transcribe, "transcribe recordings of any length")
    common.add_model_argument(parser, allow_checkpoint=True)
    common.add_decoding_options(parser)
    parser.add_argument(
        "--speakers",
        metavar="N|auto",
        type=lambda value: int(value) if value.isdecimal() else value,
        help="cut at changes of speaker and label each segment; N is the number of speakers in a recording",
    )
    add_input_arguments(parser)
    common.add_output_options(parser, format_help="default: txt, or the format of an ELAN or Praat file to fill")
    add_cue_options(parser)
    streaming.add_stream_options(parser)


def run_transcribe(arguments: Namespace) -> int:
    from newtongue.data import ReadOptions, outputs
    from newtongue.data.output_index import stamp_draft_stream

    if arguments.stream or arguments.rate is not None:
        return streaming.run_stream(arguments)
    cue_options = read_cue_options(arguments)
    model, reporter = common.open_model(arguments), ErrorReporter()
    arguments.audio = open_audio_arguments(arguments.audio)
    read_options = ReadOptions(channel=arguments.channel, tiers=arguments.tier, empty_segments=True)
    decoding_options = common.read_decoding_options(arguments) | {"speakers": arguments.speakers}
    transcribe = partial(model.transcribe_all, language=arguments.language, on_error=reporter, **decoding_options)
    output_format = arguments.format or outputs.get_annotation_format(arguments.audio[0]) or FORMATS[0]
    if arguments.output:
        paths = outputs.save_transcripts(
            transcribe, arguments.audio, read_options, arguments.output, output_format, arguments.overwrite, cue_options
        )
        logger.info("wrote %d files in %s", len(paths), arguments.output)
    elif get_world_size() > 1:
        raise DataError("several ranks cannot share standard output; add --output DIR")
    else:
        texts = []
        for text in outputs.render_transcripts(transcribe, arguments.audio, read_options, output_format, cue_options):
            print(text, end="", flush=True)
            texts.append(text)
        if output_format in ("txt", "srt"):
            stamp_draft_stream(sys.stdout, "".join(texts))
    return reporter.exit_status


def register_identify(subparsers: common.Subparsers) -> None:
    parser = common.add_command(subparsers, "identify", run_identify, "identify the language of recordings")
    common.add_model_argument(parser)
    common.add_json_option(parser)
    add_input_arguments(parser)


def run_identify(arguments: Namespace) -> int:
    from newtongue.data import ReadOptions, read_recordings

    model, reporter = common.open_model(arguments), ErrorReporter()
    arguments.audio = open_audio_arguments(arguments.audio)
    recordings = read_recordings(arguments.audio, ReadOptions(channel=arguments.channel, tiers=arguments.tier))
    for result in model.identify_all(recordings, arguments.language, on_error=reporter):
        print_result(result, arguments.json)
    return reporter.exit_status


def add_input_arguments(parser: ArgumentParser) -> None:
    common.add_audio_argument(parser)
    common.add_language_option(parser)
    common.add_tier_option(parser)
    common.add_channel_option(parser)
    common.add_device_options(parser)
