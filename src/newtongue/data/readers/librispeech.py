"""LibriSpeech chapter transcripts."""

from pathlib import Path

from newtongue.audio import Recording
from newtongue.data.manifest import Utterance
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.paths import AudioPathResolver
from newtongue.data.readers.textfile import read_keyed_lines


def read_librispeech(path: Path, options: ReadOptions) -> list[Utterance]:
    """Read a `SPEAKER-CHAPTER.trans.txt` file. The audio is WAV, Opus or FLAC in the same directory."""
    lines, resolver = read_keyed_lines(path), AudioPathResolver(path.parent)

    def parse_utterance(key: str) -> list[Utterance]:
        location, text = lines[key]
        name = next((name for name in (f"{key}.wav", f"{key}.opus") if (path.parent / name).is_file()), f"{key}.flac")
        return [Utterance(Recording(resolver.resolve_path(name, location)), text, location, key.partition("-")[0])]

    return options.collect_utterances(lines, parse_utterance)
