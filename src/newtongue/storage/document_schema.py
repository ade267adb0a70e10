"""The JSON of the page's documents: a recording with its lines. Times are in seconds from the start of the file."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from newtongue.transcript import Segment, Transcript, Word

DOCUMENT_FORMAT = 2
# A word's timestamps are those of its first and last letter, and its audio extends slightly beyond them.
MARGIN_SECONDS = 0.3


class Line(msgspec.Struct, frozen=True, kw_only=True):
    """An interval of a recording, with its text.

    Attributes:
        draft: What the model wrote. `None` if `text` may mix a draft with corrections, so that the line is neither
            trained on nor drafted again.
        channel: The 1-based channel of the speaker, or `None` for the downmix.
        task: What the model has still to do for this line.
        version: The identifier of the last edit by a person. An edit that is based on another version is a conflict.
        revision: The document's revision at the last change, whether by a person or by the model.
    """

    id: str = msgspec.field(default_factory=lambda: secrets.token_hex(6))
    start: float
    end: float
    text: str = ""
    language: str = ""
    speaker: str = ""
    checked: bool = False
    draft: str | None = ""
    words: tuple[Word, ...] = ()
    channel: int | None = None
    task: Literal["draft", "align"] | None = None
    version: str = ""
    revision: int = 0

    @property
    def is_draft(self) -> bool:
        """Whether no person has changed the text or marked it as checked."""
        return not self.checked and self.draft in (None, self.text)

    @property
    def is_replaceable(self) -> bool:
        """Whether a new draft would overwrite nothing that a person wrote or checked."""
        return not self.checked and self.draft == self.text


class Document(msgspec.Struct, frozen=True, kw_only=True):
    """A recording with its lines, which are sorted by time.

    Attributes:
        name: The name of the uploaded file.
        language: The language of new lines. Empty to identify it for each line.
        collection: The name shared by the clips of one table, or of one list of sentences.
        annotation_name: The name of the imported ELAN or Praat file, if any.
        upload_id: The client's identifier of a microphone take, which makes a repeated upload idempotent.
        segmented_until: The time up to which lines have been created, or `None` once the end is reached.
        warning: A problem with the audio, or the error that stopped drafting.
    """

    name: str
    audio_filename: str
    duration: float
    language: str = ""
    lines: tuple[Line, ...] = ()
    collection: str = ""
    annotation_name: str = ""
    annotation_offset: float = 0.0
    upload_id: str = ""
    segmented_until: float | None = None
    warning: str = ""
    revision: int = 0
    format: int = DOCUMENT_FORMAT


class LanguageSettings(msgspec.Struct, frozen=True):
    """A language that was named on the page. `sentences` are those that remain to be recorded.

    `cers` maps the name of the language's weights after a training job to its validation CER with the final decoder.
    """

    letters: tuple[str, ...] = ()
    keep_case: bool = False
    sentences: tuple[str, ...] = ()
    cers: dict[str, float] = {}


class _DocumentV1(msgspec.Struct):
    name: str
    file: str
    transcript: Transcript
    checked: frozenset[int] = frozenset()


def decode_v1_document(data: bytes) -> Document:
    """Migrate the `sheet.json` of version 0.5.0."""
    stored = msgspec.json.decode(data, type=_DocumentV1)
    transcript = stored.transcript
    lines = tuple(
        Line(
            id=str(index),
            start=start,
            end=end,
            text=segment.text,
            language=segment.language,
            checked=index in stored.checked,
            # The only trace of a correction in this format is a word with confidence 1.
            draft=None if any(word.confidence == 1 for word in segment.words) else segment.text,
            words=segment.words,
            task="align" if any(word.start == word.end for word in segment.words) else None,
        )
        for index, (segment, start, end) in enumerate(add_margins(transcript.segments, 0.0, transcript.end))
    )
    return Document(
        name=stored.name, audio_filename=stored.file, duration=transcript.end, language=transcript.language, lines=lines
    )


def add_margins(segments: Sequence[Segment], start: float, end: float) -> Iterator[tuple[Segment, float, float]]:
    """Yield each segment with its interval, extended within `[start, end]` and at most halfway to its neighbors."""
    for index, segment in enumerate(segments):
        min_start = (segments[index - 1].end + segment.start) / 2 if index > 0 else start
        max_end = (segment.end + segments[index + 1].start) / 2 if index + 1 < len(segments) else end
        interval = max(min_start, segment.start - MARGIN_SECONDS), min(max_end, segment.end + MARGIN_SECONDS)
        yield segment, round(float(interval[0]), 3), round(float(interval[1]), 3)
