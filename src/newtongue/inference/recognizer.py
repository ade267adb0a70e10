"""Transcription in one language."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from newtongue.audio import SAMPLE_RATE
from newtongue.audio.vad import FrameMask, find_runs, measure_dynamic_range
from newtongue.inference.batching import (
    AudioChunk,
    AudioSource,
    ErrorHandler,
    StreamItem,
    group_by_recording,
    iter_results,
    map_chunks,
)
from newtongue.inference.decoded_chunk import DecodedChunk, SpeechSpan, create_transcript, iter_segments
from newtongue.inference.greedy import decode_greedy
from newtongue.inference.language_profile import Profile
from newtongue.inference.nonspeech import find_kept_frames
from newtongue.inference.unknown_language import compute_known_probability
from newtongue.models.base import CtcModel
from newtongue.modules.packing import PackedBatch
from newtongue.text.normalizer import Orthography, join_words
from newtongue.transcript import UNDETERMINED, Segment, Transcript

if TYPE_CHECKING:
    from newtongue.inference.beam_search import BeamSearchDecoder

# Below these probabilities of the recognizer's language, confidences are multiplied by it, and a segment is marked.
MIN_PROBABILITY_FOR_FULL_CONFIDENCE, MIN_KNOWN_PROBABILITY = 0.9, 0.5


@dataclass(frozen=True)
class Recognizer:
    """Stateless, and therefore thread-safe.

    Attributes:
        decoder: With `None`, decoding is greedy.
        profile: The language's profile. With `None`, speech in other languages is not detected.
        keep_nonspeech: Whether to keep the words that are decoded over music, noise and clicks.
        force_language: Whether speech that seems to be in another language still gets `language`, and not `und`.
    """

    model: CtcModel
    language: str
    orthography: Orthography
    chunk_seconds: float
    decoder: BeamSearchDecoder | None = None
    profile: Profile | None = None
    keep_nonspeech: bool = False
    force_language: bool = False

    @property
    def frame_seconds(self) -> float:
        return self.model.backbone.hop_length / SAMPLE_RATE

    def transcribe(self, sources: Iterable[AudioSource], on_error: ErrorHandler = None) -> Iterator[Transcript]:
        """Yield one transcript per source, in input order."""
        for recording in group_by_recording(self._decode_sources(sources), on_error):
            yield create_transcript(recording.name, recording.results, recording.end_seconds, self.language)

    def iter_segments(self, source: AudioSource) -> Iterator[Segment]:
        """Yield the segments of `transcribe` for one source, without waiting for its end."""
        return iter_segments(iter_results(self._decode_sources([source])))

    def decode_chunk(
        self, chunk: AudioChunk, logits: Tensor, language_probability: float | None = None
    ) -> Segment | None:
        """Return all the speech of `(num_frames, vocabulary_size)` logits as one segment, or `None` if it has no words.

        The segment has the language of its longest part.
        """
        if not (segments := list(self.decode_path(chunk, logits, language_probability).create_segments())):
            return None
        return replace(
            max(segments, key=lambda segment: segment.end - segment.start),
            start=segments[0].start,
            end=segments[-1].end,
            text=join_words(segment.text for segment in segments),
            words=tuple(word for segment in segments for word in segment.words),
        )

    def decode_path(self, chunk: AudioChunk, logits: Tensor, language_probability: float | None = None) -> DecodedChunk:
        """Decode `(num_frames, vocabulary_size)` logits, and find the spans that are speech and their languages."""
        path, confidences = self.decoder.decode(logits) if self.decoder else decode_greedy(logits)
        is_speech, spans = chunk.get_speech_frames(len(logits), self.frame_seconds), []
        for start, end in find_runs(self.find_kept_frames(chunk, logits)):
            speech_seconds = int(is_speech[start:end].sum()) * self.frame_seconds
            span = SpeechSpan(start, end, speech_seconds, self.language, language_probability)
            probability = self._compute_known_probability(chunk, logits, start, end)
            if probability < MIN_PROBABILITY_FOR_FULL_CONFIDENCE:
                confidences[start:end] *= probability
            if probability < MIN_KNOWN_PROBABILITY and not self.force_language:
                span = replace(span, language=UNDETERMINED, probability=round(1 - probability, 4))
            spans.append(span)
        vocabulary = self.model.vocabulary
        return DecodedChunk(
            chunk.start, chunk.overlap_seconds, self.frame_seconds, vocabulary, path, confidences, tuple(spans)
        )

    def find_kept_frames(self, chunk: AudioChunk, logits: Tensor) -> FrameMask:
        """Return, for each frame of `logits`, whether its label is kept. The others are music, noise or silence."""
        if self.keep_nonspeech:
            return np.ones(len(logits), bool)
        is_speech = chunk.get_speech_frames(len(logits), self.frame_seconds)
        return find_kept_frames(is_speech, logits, self.model.vocabulary.blank_id, self.frame_seconds, self.profile)

    def _decode_sources(self, sources: Iterable[AudioSource]) -> Iterator[StreamItem[DecodedChunk]]:
        def decode_batch(chunks: list[AudioChunk], batch: PackedBatch) -> Iterable[DecodedChunk]:
            return map(self.decode_path, chunks, self.model.compute_logits(batch), strict=True)

        return map_chunks(sources, self.chunk_seconds, self.model.backbone, decode_batch, overlap=True)

    def _compute_known_probability(self, chunk: AudioChunk, logits: Tensor, start: int, end: int) -> float:
        """Score the speech in the frames from `start` to before `end`. Return 1 if there is no evidence."""
        is_speech = chunk.get_speech_frames(len(logits), self.frame_seconds)[start:end]
        if self.profile is None or not is_speech.any():
            return 1.0
        hop_length = self.model.backbone.hop_length
        dynamic_range_db = measure_dynamic_range(chunk.waveform[start * hop_length : end * hop_length])
        return compute_known_probability(logits[start:end][torch.from_numpy(is_speech)], self.profile, dynamic_range_db)
