"""A chunk's CTC path, and the assembly of a recording's paths into segments that do not split words."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from newtongue.audio.vad import FrameMask, find_runs
from newtongue.inference.greedy import convert_path_to_words
from newtongue.text.vocabulary import Vocabulary
from newtongue.transcript import UNDETERMINED, Segment, Transcript, Word

logger = logging.getLogger(__name__)

# Speech of this duration that decodes to no words is reported.
MIN_REPORTED_SPEECH_SECONDS = 1.0


@dataclass(frozen=True)
class SpeechSpan:
    """The frames of a chunk from `start` to before `end`, which become one segment.

    `speech_seconds` is the duration that the voice activity detector accepts.
    """

    start: int
    end: int
    speech_seconds: float
    language: str
    probability: float | None


@dataclass(frozen=True)
class DecodedChunk:
    """`path` and `confidences` have the shape `(frames,)`. Labels outside `spans` are not speech.

    `start` is in seconds from the start of the file. The first `overlap_seconds` are also in the previous chunk.
    """

    start: float
    overlap_seconds: float
    frame_seconds: float
    vocabulary: Vocabulary
    path: NDArray[Any]
    confidences: NDArray[Any]
    spans: tuple[SpeechSpan, ...]

    def create_segments(self) -> Iterator[Segment]:
        """Yield a segment for each span that has words."""
        for span in self.spans:
            text, words = self.convert_frames(span.start, span.end)
            if words:
                yield Segment(words[0].start, words[-1].end, text, span.language, tuple(words), span.probability)

    def convert_frames(self, start: int, end: int) -> tuple[str, list[Word]]:
        """Return the text and the words of a non-empty range of frames."""
        frames, start_seconds = slice(start, end), self.start + start * self.frame_seconds
        tokens = self.vocabulary.tokens
        return convert_path_to_words(
            self.path[frames], self.confidences[frames], tokens, start_seconds, self.frame_seconds
        )

    def find_word_frames(self, times: NDArray[np.float64]) -> FrameMask:
        """Return whether each of `times`, in seconds from the start of the file, is inside a word."""
        is_in_word = np.zeros(len(times), bool)
        for segment in self.create_segments():
            for word in segment.words:
                is_in_word |= (word.start <= times) & (times < word.end)
        return is_in_word

    def crop(self, start_seconds: float, end_seconds: float) -> DecodedChunk:
        """Return a copy with blanks outside these times, which may be infinite."""
        times = self.start + (np.arange(len(self.path)) + 0.5) * self.frame_seconds
        is_inside = (start_seconds <= times) & (times < end_seconds)
        spans = tuple(
            replace(span, speech_seconds=span.speech_seconds * float(is_inside[span.start : span.end].mean()))
            for span in self.spans
        )
        return replace(self, path=np.where(is_inside, self.path, self.vocabulary.blank_id), spans=spans)

    def count_removed_words(self) -> int:
        is_removed = np.ones(len(self.path), bool)
        for span in self.spans:
            is_removed[span.start : span.end] = False
        return sum(len(self.convert_frames(start, end)[1]) for start, end in find_runs(is_removed))

    def find_untranscribed_speech(self) -> Iterator[tuple[float, float]]:
        """Yield the start time and the speech duration, in seconds, of each span that has speech and no words."""
        for span in self.spans:
            if span.speech_seconds >= MIN_REPORTED_SPEECH_SECONDS and not self.convert_frames(span.start, span.end)[1]:
                yield self.start + span.start * self.frame_seconds, span.speech_seconds


def remove_overlaps(chunks: Iterable[DecodedChunk]) -> Iterator[DecodedChunk]:
    """Crop consecutive chunks of one recording so that each word is in only one. Each is yielded one chunk late."""
    previous = None
    for chunk in chunks:
        if previous and chunk.overlap_seconds:
            boundary = _find_word_boundary(previous, chunk)
            previous, chunk = previous.crop(-np.inf, boundary), chunk.crop(boundary, np.inf)
        if previous:
            yield previous
        previous = chunk
    if previous:
        yield previous


def iter_segments(chunks: Iterable[DecodedChunk]) -> Iterator[Segment]:
    """Yield the segments of one recording's chunks."""
    for chunk in remove_overlaps(chunks):
        yield from chunk.create_segments()


def create_transcript(name: str, chunks: Iterable[DecodedChunk], end: float, default_language: str) -> Transcript:
    """Return the transcript of a recording's chunks, and log what it omits or marks as an unknown language."""
    cropped = list(remove_overlaps(chunks))
    segments = [segment for chunk in cropped for segment in chunk.create_segments()]
    if removed_count := sum(chunk.count_removed_words() for chunk in cropped):
        logger.info("%s: omitted %d words over music or noise; --keep-nonspeech keeps them", name, removed_count)
    unknown = [(segment.start, segment.end - segment.start) for segment in segments if segment.language == UNDETERMINED]
    # A checkpoint that does not name its language has this label throughout.
    if default_language != UNDETERMINED:
        _warn_of_speech(name, unknown, f"seem to be in a language that the model lacks, and are marked {UNDETERMINED}")
    untranscribed = [interval for chunk in cropped for interval in chunk.find_untranscribed_speech()]
    _warn_of_speech(name, untranscribed, "gave no words")
    return Transcript.from_segments(name, segments, end, default_language)


def _warn_of_speech(name: str, intervals: Sequence[tuple[float, float]], predicate: str) -> None:
    """`intervals` has `(start, duration)` pairs in seconds."""
    if intervals:
        seconds = sum(duration for _, duration in intervals)
        logger.warning("%s: %.1f s of speech %s (first at %.1f s)", name, seconds, predicate, intervals[0][0])


def _find_word_boundary(previous: DecodedChunk, chunk: DecodedChunk) -> float:
    """Return the center, in seconds, of the overlap's longest interval in which neither chunk has a word.

    If there is none, return the center of the overlap.
    """
    frame_count = round(chunk.overlap_seconds / chunk.frame_seconds)
    times = chunk.start + (np.arange(frame_count) + 0.5) * chunk.frame_seconds
    gaps = find_runs(~previous.find_word_frames(times) & ~chunk.find_word_frames(times))
    start, end = max(gaps, key=lambda gap: gap[1] - gap[0], default=(0, frame_count))
    return chunk.start + (start + end) // 2 * chunk.frame_seconds
