"""The results of transcription and alignment. Times are in seconds from the start of the file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from newtongue.text.normalizer import join_words

# The ISO 639 code for an undetermined language.
UNDETERMINED = "und"


@dataclass(frozen=True)
class Word:
    """A word, or one Han character or kana. `confidence` is in [0, 1]."""

    word: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class AlignedWord(Word):
    """A word from forced alignment, with the times of each letter."""

    letters: tuple[Word, ...]


@dataclass(frozen=True)
class Segment:
    """An interval of speech.

    `probability` is that of `language` if the language was detected. `speaker` is None if speakers were not labelled.
    `display_words` is empty, or has each of `words` with capitals and punctuation. Only subtitles use it.
    """

    start: float
    end: float
    text: str
    language: str
    words: tuple[Word, ...]
    probability: float | None = None
    speaker: str | None = None
    display_words: tuple[str, ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class Transcript:
    """The transcript of one recording. `audio` is the recording's name and `end` is its end time."""

    audio: str
    language: str
    text: str
    segments: tuple[Segment, ...]
    end: float = 0.0

    @classmethod
    def from_segments(cls, audio: str, segments: Iterable[Segment], end: float, default_language: str) -> Transcript:
        """Join `segments`. The language is the one with the longest total duration, or else `default_language`."""
        segments = tuple(segments)
        milliseconds: Counter[str] = Counter()
        for segment in segments:
            milliseconds[segment.language] += 1 + round(1000 * (segment.end - segment.start))
        language = max(milliseconds, key=milliseconds.__getitem__, default=default_language)
        return cls(audio, language, join_words(segment.text for segment in segments), segments, end)
