"""`newtongue transcribe --stream`."""

import json
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from newtongue.cli import common
from newtongue.cli.standard_input import open_input
from newtongue.config import MAX_RATE, MIN_RATE
from newtongue.data.writers.plain import serialize_segment
from newtongue.errors import DataError
from newtongue.transcript import Segment

STREAM_FORMATS = ("txt", "jsonl")
# On a terminal, a pause this long starts a new line.
LINE_PAUSE_SECONDS = 1.0


def add_stream_options(parser: ArgumentParser) -> None:
    add_option = parser.add_argument_group("live audio").add_argument
    add_option("--stream", action="store_true", help="print words as they are spoken; AUDIO is - or another pipe")
    add_option("--rate", type=int, metavar="HZ", help="the stream is headerless mono 16-bit PCM at this sample rate")


def run_stream(arguments: Namespace) -> int:
    from newtongue.audio.live import PipeReader
    from newtongue.data.output_index import stamp_draft_stream

    _validate_options(arguments)
    # Reading starts first, so that the recorder is not blocked while the model loads.
    reader = PipeReader(*open_input(arguments.audio[0]), arguments.channel, arguments.rate)
    model = common.open_model(arguments)
    segments = model.transcribe_stream(reader, arguments.language, **common.read_decoding_options(arguments))
    # Only a regular file can be stamped as a draft, so the text of an endless stream to a pipe is not kept.
    is_stamped, texts = arguments.format != "jsonl" and sys.stdout.seekable() and not sys.stdout.isatty(), []
    try:
        with _defer_interrupt(reader.stop):
            for text in _format_segments(segments, arguments.format, sys.stdout.isatty()):
                print(text, end="", flush=True)
                if is_stamped:
                    texts.append(text)
    finally:
        if is_stamped:
            stamp_draft_stream(sys.stdout, "".join(texts))
    return 0


def _validate_options(arguments: Namespace) -> None:
    if not arguments.stream:
        raise DataError("--rate describes a live stream; add --stream")
    if len(arguments.audio) > 1:
        raise DataError(f"--stream reads one AUDIO, got {len(arguments.audio)}")
    if arguments.format not in (None, *STREAM_FORMATS):
        raise DataError(f"--stream prints {' or '.join(STREAM_FORMATS)}, not --format {arguments.format}")
    for name in ("output", "tier", "speakers"):
        if getattr(arguments, name, None):
            raise DataError(f"--{name} does not apply to --stream; omit one of them")
    if arguments.rate is not None and not MIN_RATE <= arguments.rate <= MAX_RATE:
        raise DataError(f"--rate must be from {MIN_RATE} to {MAX_RATE} Hz, got {arguments.rate}")


def _format_segments(segments: Iterable[Segment], output_format: str | None, is_terminal: bool) -> Iterator[str]:
    """Yield a line for each segment, as programs expect, or running text for a terminal."""
    from newtongue.text.normalizer import join_words

    previous = None
    for segment in segments:
        if output_format == "jsonl":
            yield json.dumps(serialize_segment(segment), ensure_ascii=False) + "\n"
        elif not is_terminal:
            yield segment.text + "\n"
        else:
            if previous and segment.start - previous.end < LINE_PAUSE_SECONDS:
                yield join_words([previous.text, segment.text]).removeprefix(previous.text)
            else:
                yield ("\n" if previous else "") + segment.text
            previous = segment
    if previous:
        yield "\n"


@contextmanager
def _defer_interrupt(on_interrupt: Callable[[], None]) -> Iterator[None]:
    """Make the first Ctrl-C call `on_interrupt`, and raise `KeyboardInterrupt` only at the end of the block."""
    is_interrupted = False

    def handle_signal(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        signal.signal(signal.SIGINT, previous_handler)
        on_interrupt()

    previous_handler = signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if is_interrupted:
        raise KeyboardInterrupt
