"""Incremental transcription of live audio, with a model that was trained on whole clips.

Each update runs the model on a sliding window. A frame's posteriors are averaged over the windows that covered it,
and the recent frames are decoded again. A word is final once `LOOKAHEAD_SECONDS` of audio follow it.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from newtongue.audio import SAMPLE_RATE, AudioArray, Waveform
from newtongue.audio.vad import find_runs
from newtongue.inference.batching import AudioChunk, map_chunks
from newtongue.inference.multilingual import MultilingualRecognizer
from newtongue.inference.recognizer import Recognizer
from newtongue.modules.packing import PackedBatch
from newtongue.text.normalizer import join_words
from newtongue.transcript import Segment, Word

logger = logging.getLogger(__name__)

MIN_STEP_SECONDS = 1.0
WINDOW_SECONDS = 4.0
# A long step lengthens the window, which keeps this much of the previous one.
MIN_OVERLAP_SECONDS = 2.0
LOOKAHEAD_SECONDS = 1.3
# A frame's weight rises from each edge of a window over this interval, as the model lacks context there.
TAPER_SECONDS = 1.0
# Final frames that are decoded again, as the context of the language model.
CONTEXT_SECONDS = 3.0
# A longer word is split. With no space in the vocabulary, twice this bounds the buffers.
MAX_WORD_SECONDS = 6.0
# The longest wait for audio between two updates. A backlog that grows beyond it is logged.
MAX_STEP_SECONDS = 30.0
# Outweighs every window's posteriors.
FORCED_SPACE_WEIGHT = 1e20
BLANK_TIEBREAK_WEIGHT = 1e-6


class StreamDecoder:
    """The state of one stream. Its output depends only on the waveforms passed to `update`."""

    def __init__(self, recognizer: Recognizer | MultilingualRecognizer) -> None:
        self._identifier = recognizer if isinstance(recognizer, MultilingualRecognizer) else None
        candidates = recognizer.recognizers if isinstance(recognizer, MultilingualRecognizer) else [recognizer]
        self._recognizers = {candidate.language: candidate for candidate in candidates}
        self._max_window_seconds = min(candidate.chunk_seconds for candidate in candidates)
        # Every backbone's frames start at a multiple of this sample count.
        self._alignment = math.lcm(*(candidate.model.backbone.hop_length for candidate in candidates))
        self._language_probability: float | None = None
        # `_waveform` and the frame buffers start at sample `_offset` of the stream.
        self._offset, self._waveform = 0, np.zeros(0, np.float32)
        self._final_seconds = 0.0
        self._set_recognizer(candidates[0])

    def update(self, waveform: Waveform) -> list[Segment]:
        """Append mono 16 kHz samples, and return the words that became final, in segments."""
        max_step_seconds = max(self._max_window_seconds - MIN_OVERLAP_SECONDS, MIN_STEP_SECONDS)
        step_count = math.ceil(len(waveform) / SAMPLE_RATE / max_step_seconds)
        steps = np.array_split(waveform, step_count) if step_count else []
        return [segment for step in steps for segment in self._process_step(step)]

    def finish(self) -> list[Segment]:
        """Return the words that are not final yet, at the end of the stream."""
        return self._commit_words(math.inf)

    def _process_step(self, step: Waveform) -> list[Segment]:
        self._waveform = np.concatenate([self._waveform, step])
        seconds = min(max(WINDOW_SECONDS, len(step) / SAMPLE_RATE + MIN_OVERLAP_SECONDS), self._max_window_seconds)
        start = math.ceil(max(0, len(self._waveform) - seconds * SAMPLE_RATE) / self._alignment) * self._alignment
        self._select_language(self._waveform[start:])
        self._accumulate_posteriors(start)
        end_seconds = (self._offset + len(self._waveform)) / SAMPLE_RATE
        segments = self._commit_words(end_seconds - LOOKAHEAD_SECONDS)
        self._discard_before(min(self._final_seconds - CONTEXT_SECONDS, end_seconds - WINDOW_SECONDS))
        return segments

    def _set_recognizer(self, recognizer: Recognizer) -> None:
        self._recognizer, self._hop_length = recognizer, recognizer.model.backbone.hop_length
        # Weighted sums over windows, `(frames, vocabulary_size)`. A row is zero where no window found speech.
        self._posteriors = torch.zeros(0, len(recognizer.model.vocabulary.tokens))

    def _select_language(self, window: Waveform) -> None:
        if self._identifier is None:
            return
        identification = next(self._identifier.identify([AudioArray(window)]))
        if (recognizer := self._recognizers.get(identification.language, self._recognizer)) is not self._recognizer:
            self._set_recognizer(recognizer)
        self._language_probability = identification.probabilities.get(recognizer.language)

    def _accumulate_posteriors(self, start: int) -> None:
        """Run the model on `_waveform[start:]`."""
        frame_count = math.ceil(len(self._waveform) / self._hop_length)
        self._posteriors = torch.nn.functional.pad(self._posteriors, (0, 0, 0, frame_count - len(self._posteriors)))
        window = self._posteriors[start // self._hop_length :]
        distances = torch.arange(1, len(window) + 1) * self._recognizer.frame_seconds
        weights = (distances.minimum(distances.flip(0)) / TAPER_SECONDS).clamp(max=1).square()
        for seconds, posteriors in compute_posteriors(self._recognizer, self._waveform[start:]):
            first = round(seconds / self._recognizer.frame_seconds)
            frames = slice(first, first + len(posteriors))
            window[frames] += weights[frames, None] * posteriors[: len(window) - first]

    def _commit_words(self, horizon_seconds: float) -> list[Segment]:
        """Return the new words that end by `horizon_seconds`, and advance `_final_seconds` past them."""
        segments = []
        for segment in self._decode_regions():
            new_words = [word for word in segment.words if word.start + word.end > 2 * self._final_seconds]
            words = list(takewhile(lambda word: word.end <= horizon_seconds, new_words))
            pending_words = new_words[len(words) :]
            if words:
                segments.append(_select_words(segment, len(segment.words) - len(new_words), len(words)))
                self._final_seconds = words[-1].end
                self._mark_boundary(words[-1], pending_words[0] if pending_words else None, horizon_seconds)
            if pending_words:
                if pending_words[0].start < horizon_seconds - MAX_WORD_SECONDS:
                    self._force_space(horizon_seconds - MIN_STEP_SECONDS, horizon_seconds)
                self._final_seconds = max(self._final_seconds, horizon_seconds - 2 * MAX_WORD_SECONDS)
                return segments
        # A later window may still find a word just before the horizon.
        self._final_seconds = max(self._final_seconds, horizon_seconds - MIN_OVERLAP_SECONDS)
        return segments

    def _decode_regions(self) -> Iterator[Segment]:
        """Decode each run of speech frames that is not entirely final."""
        totals = self._posteriors.sum(1, keepdim=True)
        for first, end in find_runs(totals[:, 0].numpy() > 0):
            if self._offset + end * self._hop_length <= self._final_seconds * SAMPLE_RATE:
                continue
            waveform = self._waveform[first * self._hop_length : end * self._hop_length]
            chunk = AudioChunk((self._offset + first * self._hop_length) / SAMPLE_RATE, waveform)
            logits = (self._posteriors[first:end] / totals[first:end]).clamp(min=torch.finfo().tiny).log()
            if segment := self._recognizer.decode_chunk(chunk, logits, self._language_probability):
                yield segment

    def _mark_boundary(self, word: Word, next_word: Word | None, horizon_seconds: float) -> None:
        """Force a space after `word`. A later decoding could otherwise join it to the next word, and lose that."""
        if " " in join_words([word.word, (next_word or word).word]):
            self._force_space(word.end, next_word.start if next_word else min(horizon_seconds, word.end + 1))

    def _force_space(self, start_seconds: float, end_seconds: float) -> None:
        """Make one frame of the interval a space: the likeliest space, which avoids two, or else a blank."""
        vocabulary, first = self._recognizer.model.vocabulary, self._get_frame_index(start_seconds)
        frames = self._posteriors[first : max(self._get_frame_index(end_seconds), first + 1)]
        if " " in vocabulary.tokens and len(frames):
            space_id = vocabulary.tokens.index(" ")
            scores = frames[:, space_id] + BLANK_TIEBREAK_WEIGHT * frames[:, vocabulary.blank_id]
            frames[(scores / frames.sum(1).clamp(min=torch.finfo().tiny)).argmax(), space_id] = FORCED_SPACE_WEIGHT

    def _get_frame_index(self, seconds: float) -> int:
        return max(0, round((seconds * SAMPLE_RATE - self._offset) / self._hop_length))

    def _discard_before(self, seconds: float) -> None:
        sample_count = max(0, int(seconds * SAMPLE_RATE) - self._offset) // self._alignment * self._alignment
        self._offset, self._waveform = self._offset + sample_count, self._waveform[sample_count:]
        self._posteriors = self._posteriors[sample_count // self._hop_length :]


def transcribe_blocks(
    decoder: StreamDecoder, blocks: Iterable[Waveform], clock: Callable[[], float] = time.monotonic
) -> Iterator[Segment]:
    """Yield the final words of mono 16 kHz `blocks`.

    An update waits for as much audio as a live source has produced during the previous one. A slower machine thus
    takes longer steps, which cost less per second of audio, until it keeps up.
    """
    pending: list[Waveform] = []
    sample_count, lag_seconds, has_warned = 0, 0.0, False
    for block in blocks:
        pending.append(block)
        sample_count += len(block)
        if (seconds := sample_count / SAMPLE_RATE) < max(MIN_STEP_SECONDS, min(lag_seconds, MAX_STEP_SECONDS)):
            continue
        start_time = clock()
        yield from decoder.update(np.concatenate(pending))
        pending, sample_count = [], 0
        previous_lag_seconds, lag_seconds = lag_seconds, max(0.0, lag_seconds - seconds) + clock() - start_time
        if lag_seconds > previous_lag_seconds > seconds + MAX_STEP_SECONDS and not has_warned:
            has_warned = True
            logger.warning(
                "transcription is slower than real time, and %.0f s behind; use a faster device", lag_seconds
            )
    if pending:
        yield from decoder.update(np.concatenate(pending))
    yield from decoder.finish()


def compute_posteriors(recognizer: Recognizer, waveform: Waveform) -> list[tuple[float, Tensor]]:
    """Return the start in seconds and the `(frames, vocabulary_size)` posteriors of each speech region."""

    def process_batch(chunks: list[AudioChunk], batch: PackedBatch) -> Iterator[tuple[float, Tensor]]:
        for chunk, logits in zip(chunks, recognizer.model.compute_logits(batch), strict=True):
            yield chunk.start, logits.float().softmax(1).cpu()

    items = map_chunks([AudioArray(waveform)], recognizer.chunk_seconds, recognizer.model.backbone, process_batch)
    return [item for item in items if isinstance(item, tuple)]


def _select_words(segment: Segment, first: int, count: int) -> Segment:
    """Return the part of `segment` with `count` words from index `first`. The text keeps the spaces between them."""
    words = segment.words[first : first + count]
    start = end = 0
    for index, word in enumerate(segment.words[: first + count]):
        position = segment.text.index(word.word, end)
        start, end = position if index == first else start, position + len(word.word)
    return replace(segment, start=words[0].start, end=words[-1].end, text=segment.text[start:end], words=words)
