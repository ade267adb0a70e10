"""Kaldi data directories. The commands in `wav.scp` are parsed and never executed."""

import re
import shlex
from itertools import groupby, pairwise
from pathlib import Path

from newtongue.audio import SUFFIXES, Recording
from newtongue.data.manifest import ReadError, SourceLocation, Utterance, parse_seconds
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.paths import AudioPathResolver
from newtongue.data.readers.textfile import read_keyed_lines

# Programs that decode or resample, each with a pattern of the arguments that would modify the audio.
DECODER_EFFECT_PATTERNS = {
    "sox": "speed|tempo|stretch|pitch|trim|pad|silence|vad|reverse|repeat|delay|synth|splice|-m|-M|--combine",
    "ffmpeg": "-ss|-sseof|-t|-to|-af|-filter.*|-map.*|-itsoffset",
    "sph2pipe": "-t|-s",
    "flac": "--skip.*|--until.*|--cue.*",
    "mpg123": "-k|-n|-d|-h",
    "lame": "",
    "opusdec": "",
    "oggdec": "",
    "cat": "",
}
CHANNEL_OPTIONS = {"sph2pipe": "-c", "sox": "remix"}


def read_kaldi(scp_path: Path, options: ReadOptions) -> list[Utterance]:
    """Read `wav.scp` with the `text`, `segments`, `utt2spk` and `utt2lang` files of its directory."""
    directory, resolver = scp_path.parent, AudioPathResolver.for_recipe(scp_path)
    if options.transcribed and not (directory / "text").is_file():
        raise ReadError(directory, "contains wav.scp, but no transcript file named text")
    sources, texts, speakers, languages, segments = (
        read_keyed_lines(directory / name) if (directory / name).is_file() else {}
        for name in (scp_path.name, "text", "utt2spk", "utt2lang", "segments")
    )

    def parse_utterance(key: str) -> list[Utterance]:
        location = (segments.get(key) or sources.get(key) or texts[key]).location
        # Without a segment, the utterance is the whole recording of the same key. An end of -1 means the file's end.
        segment = segments[key].text if key in segments else f"{key} 0 -1"
        recording_id, start, end = [*segment.split(), "", "", ""][:3]
        if recording_id not in sources or not end:
            raise ReadError(location, f"{key} has no recording in wav.scp, or no start and end in segments")
        path, channel = resolve_audio_source(sources[recording_id].text, sources[recording_id].location, resolver)
        start_seconds = parse_seconds(start, "start", location)
        end_seconds = None if end.startswith("-1") else parse_seconds(end, "end", location)
        text, speaker, language = (table[key].text if key in table else "" for table in (texts, speakers, languages))
        recording = Recording(path, start_seconds, end_seconds, channel)
        return [Utterance(recording, text, texts[key].location if key in texts else location, speaker, language)]

    return options.collect_utterances((segments or sources) | texts, parse_utterance)


def resolve_audio_source(source: str, location: SourceLocation, resolver: AudioPathResolver) -> tuple[Path, int | None]:
    """Return `(path, channel)` for a `wav.scp` value: a path, or a pipeline that only decodes one file."""
    if not source.endswith("|"):
        if re.search(r"\.ark:\d+$", source):
            raise ReadError(location, "the audio is in a Kaldi archive; list the original files in wav.scp")
        return resolver.resolve_path(source, location), None

    def create_error(reason: str) -> ReadError:
        return ReadError(location, f"commands are never executed, and this command {reason}")

    lexer = shlex.shlex(source, posix=True, punctuation_chars="|")
    lexer.whitespace_split = True
    try:
        commands = [list(tokens) for is_pipe, tokens in groupby(lexer, "|".__eq__) if not is_pipe]
    except ValueError:
        raise create_error("has an unclosed quote") from None
    audio_names, channel = [], None
    for executable, *arguments in commands:
        program = Path(executable).name
        if program not in DECODER_EFFECT_PATTERNS or re.search(r"[;&`$]", source):
            raise create_error(f"is not a plain call of {', '.join(DECODER_EFFECT_PATTERNS)}; list the audio file")
        for argument in filter(None, arguments):
            if re.fullmatch(DECODER_EFFECT_PATTERNS[program], argument):
                raise create_error(f"generates or modifies audio ({program} {argument}); save and list its output")
            if Path(argument).suffix.lower() in (*SUFFIXES, ".wv1", ".wv2"):
                audio_names.append(argument)
        value = next((value for option, value in pairwise(arguments) if option == CHANNEL_OPTIONS.get(program)), "")
        if value.isdecimal():
            channel = int(value)
    if len(audio_names) != 1:
        raise create_error(f"has {len(audio_names)} audio files, expected 1; list the audio file")
    return resolver.resolve_path(audio_names[0], location), channel
