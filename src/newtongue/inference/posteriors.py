"""Frame posteriors of a recording, for applications."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from newtongue.audio.vad import find_audible_regions
from newtongue.inference.batching import AudioChunk, AudioSource, group_by_recording, map_chunks
from newtongue.inference.recognizer import Recognizer
from newtongue.modules.packing import PackedBatch
from newtongue.text.ngram import FloatArray


@dataclass(frozen=True, eq=False)
class Posteriors:
    """The CTC output for one recording, without the n-gram. Silence has no frames.

    Attributes:
        tokens: The text of each column. That of the blank, and of a checkpoint's other special tokens, is `""`.
        log_probs: Natural logarithms, with the shape `(frames, len(tokens))`.
        times: The start of each frame, in seconds from the start of the file.
    """

    audio: str
    language: str
    tokens: tuple[str, ...]
    blank_id: int
    log_probs: FloatArray
    times: NDArray[np.float64]
    frame_seconds: float


def compute_posteriors(recognizer: Recognizer, source: AudioSource) -> Posteriors:
    model = recognizer.model

    def score_batch(chunks: list[AudioChunk], batch: PackedBatch) -> Iterator[tuple[FloatArray, NDArray[np.float64]]]:
        for chunk, logits in zip(chunks, model.compute_logits(batch), strict=True):
            yield convert_logits(recognizer, chunk, logits)

    items = map_chunks([source], recognizer.chunk_seconds, model.backbone, score_batch, find_audible_regions)
    (recording,) = group_by_recording(items, None)
    tokens, blank_id = model.vocabulary.tokens, model.vocabulary.blank_id
    empty = np.zeros((0, len(tokens)), np.float32), np.zeros(0)
    log_probs, times = map(np.concatenate, zip(empty, *recording.results, strict=True))
    return Posteriors(recording.name, recognizer.language, tokens, blank_id, log_probs, times, recognizer.frame_seconds)


def convert_logits(recognizer: Recognizer, chunk: AudioChunk, logits: Tensor) -> tuple[FloatArray, NDArray[np.float64]]:
    """Return the log-probabilities of a chunk's `(frames, labels)` logits, and each frame's start in seconds."""
    return logits.float().log_softmax(1).cpu().numpy(), chunk.start + recognizer.frame_seconds * np.arange(len(logits))
