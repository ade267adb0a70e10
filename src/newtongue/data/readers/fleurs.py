"""FLEURS manifests: TSV files without a header."""

import re
from pathlib import Path

from newtongue.audio import Recording
from newtongue.data.manifest import ReadError, Utterance
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.paths import AudioPathResolver
from newtongue.data.readers.textfile import Line, iter_lines

# Columns: sentence ID, file name, raw transcript, normalized transcript, characters, sample count, gender.
ROW_PATTERN = re.compile(r"\d+\t(?P<name>[^\t\n]+\.wav)\t(?P<text>[^\t\n]*)\t[^\t\n]*\t[^\t\n]*\t\d+\t\w+(?:\s|\Z)")


def is_fleurs(text: str) -> bool:
    return ROW_PATTERN.match(text.lstrip()) is not None


def read_fleurs(path: Path, text: str, options: ReadOptions) -> list[Utterance]:
    """Return the utterances with their raw transcripts. `text` is the contents of `path`."""
    audio_directory = path.parent / "audio" / path.stem
    if not audio_directory.is_dir() and (archive := audio_directory.with_suffix(".tar.gz")).is_file():
        raise ReadError(archive, f"extract this archive so that the recordings are in {audio_directory}")
    resolver = AudioPathResolver(audio_directory, path.parent / path.stem, path.parent)

    def parse_line(line: Line) -> list[Utterance]:
        if not (match := ROW_PATTERN.match(line.text)):
            raise ReadError(line.location, "not a FLEURS row: expected 7 tab-separated columns")
        return [Utterance(Recording(resolver.resolve_path(match["name"], line.location)), match["text"], line.location)]

    return options.collect_utterances(iter_lines(path, text), parse_line)
