"""Language identification and transcription, chunk by chunk, for recordings in an unspecified language."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from newtongue.audio import SAMPLE_RATE
from newtongue.audio.vad import FrameMask
from newtongue.inference.batching import (
    AudioChunk,
    AudioSource,
    ErrorHandler,
    RecordingResults,
    StreamItem,
    group_by_recording,
    iter_results,
    map_chunks,
)
from newtongue.inference.decoded_chunk import DecodedChunk, create_transcript, iter_segments
from newtongue.inference.language_id import Evidence, HeadEnsemble, LanguageClassifier, select_frames
from newtongue.inference.language_profile import compute_confidences
from newtongue.inference.nonspeech import extend_speech
from newtongue.inference.recognizer import Recognizer
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.packing import PackedBatch, map_groups
from newtongue.results import Identification
from newtongue.transcript import UNDETERMINED, Segment, Transcript

# Shorter intervals without speech count towards identification, as the clips of a profile include them too.
MIN_IGNORED_SECONDS = 2.0


@dataclass(frozen=True)
class _ChunkResult:
    num_frames: int
    has_speech: bool
    probabilities: Tensor
    decoded: DecodedChunk | None


class LanguageIdentifier:
    """Scores audio with the head of each of `classifier.labels`. `models` has their models, by backbone name."""

    def __init__(self, models: Mapping[str, MultilingualCtcModel], classifier: LanguageClassifier) -> None:
        self.models, self.classifier = models, classifier
        self._labels = {
            name: [label for label in classifier.labels if label in model.languages] for name, model in models.items()
        }
        self._ensembles = {
            name: HeadEnsemble(model.backbone, [(model, label) for label in self._labels[name]])
            for name, model in models.items()
        }

    def classify(
        self, batches: Mapping[str, PackedBatch], chunks: Sequence[AudioChunk]
    ) -> tuple[Tensor, dict[str, list[Tensor]]]:
        """Map each backbone's features of `chunks` to probabilities, and to the logits that transcription can reuse."""
        mean_features, confidences, reusable_logits = {}, {}, {}
        for name, batch in batches.items():
            frame_seconds = self.models[name].backbone.hop_length / SAMPLE_RATE
            masks = [_find_identified_frames(*pair, frame_seconds) for pair in zip(chunks, batch.lengths, strict=True)]
            mean_features[name], all_logits = self._ensembles[name].compute_outputs(batch, masks)
            for label, logits in zip(self._labels[name], all_logits, strict=True):
                confidences[label] = compute_confidences(select_frames(logits, masks))
                if not self.models[name].languages[label].has_lora:
                    reusable_logits[label] = logits
        return self.classifier.compute_probabilities(Evidence(mean_features, confidences)), reusable_logits


def _find_identified_frames(chunk: AudioChunk, frame_count: int, frame_seconds: float) -> FrameMask:
    """Return the frames that are evidence of a chunk's language: its speech, or all if it has none."""
    is_speech = chunk.get_speech_frames(frame_count, frame_seconds)
    return extend_speech(is_speech, frame_seconds, MIN_IGNORED_SECONDS) if is_speech.any() else ~is_speech


@dataclass(frozen=True)
class MultilingualRecognizer:
    """Selects among the languages of `recognizers`, which are in the order of the identifier's labels."""

    recognizers: Sequence[Recognizer]
    identifier: LanguageIdentifier

    def transcribe(self, sources: Iterable[AudioSource], on_error: ErrorHandler = None) -> Iterator[Transcript]:
        """Yield one transcript per source, with each segment decoded in its most probable language.

        The transcript's own language is the one that `identify` returns, unless most of its speech is in none.
        """
        for recording in group_by_recording(self._process_sources(sources, decode=True), on_error):
            language = self._identify_recording(recording).language
            chunks = (result.decoded for result in recording.results if result.decoded)
            transcript = create_transcript(recording.name, chunks, recording.end_seconds, language)
            yield transcript if transcript.language == UNDETERMINED else replace(transcript, language=language)

    def iter_segments(self, source: AudioSource) -> Iterator[Segment]:
        """Yield the segments of `transcribe` for one source, without waiting for its end."""
        results = iter_results(self._process_sources([source], decode=True))
        return iter_segments(result.decoded for result in results if result.decoded)

    def identify(self, sources: Iterable[AudioSource], on_error: ErrorHandler = None) -> Iterator[Identification]:
        """Yield each source's language probabilities: the mean over its chunks of speech, weighted by length."""
        return map(self._identify_recording, group_by_recording(self._process_sources(sources, decode=False), on_error))

    def _identify_recording(self, recording: RecordingResults[_ChunkResult]) -> Identification:
        labels = self.identifier.classifier.labels
        results = [result for result in recording.results if result.has_speech] or recording.results
        total_frames = sum(result.num_frames for result in results)
        terms = (result.probabilities * result.num_frames / total_frames for result in results)
        mean = sum(terms, torch.zeros(len(labels)))
        probabilities = {label: round(value, 4) for label, value in zip(labels, mean.tolist(), strict=True)}
        label = labels[mean.argmax()] if total_frames else UNDETERMINED
        return Identification(recording.name, label, probabilities.get(label, 0.0), probabilities)

    def _process_sources(self, sources: Iterable[AudioSource], decode: bool) -> Iterator[StreamItem[_ChunkResult]]:
        chunk_seconds = min(recognizer.chunk_seconds for recognizer in self.recognizers)
        backbone = next(iter(self.identifier.models.values())).backbone
        return map_chunks(sources, chunk_seconds, backbone, partial(self._process_batch, decode=decode), overlap=True)

    def _process_batch(self, chunks: list[AudioChunk], batch: PackedBatch, decode: bool) -> Iterator[_ChunkResult]:
        """`batch` is from the front end of the identifier's first backbone."""
        waveforms = [chunk.waveform for chunk in chunks]
        batches = {
            name: model.backbone.extract_features(waveforms) if index else batch
            for index, (name, model) in enumerate(self.identifier.models.items())
        }
        probabilities, reusable_logits = self.identifier.classify(batches, chunks)

        def decode_group(language_index: int, indices: list[int]) -> Iterator[DecodedChunk]:
            recognizer = self.recognizers[language_index]
            logits: Sequence[Tensor]
            if cached_logits := reusable_logits.get(recognizer.language):
                logits = [cached_logits[index] for index in indices]
            else:
                name = next(name for name in batches if recognizer.language in self.identifier.models[name].languages)
                logits = recognizer.model.compute_logits(batches[name].select(indices))
            for index, chunk_logits in zip(indices, logits, strict=True):
                yield recognizer.decode_path(chunks[index], chunk_logits, round(probabilities[index].max().item(), 4))

        decoded = map_groups(probabilities.argmax(1).tolist(), decode_group) if decode else [None] * len(batch)
        has_speech = (chunk.has_speech for chunk in chunks)
        return map(_ChunkResult, batch.lengths, has_speech, probabilities, decoded, strict=True)
