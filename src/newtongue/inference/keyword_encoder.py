"""Encoding of recordings as blocks of the search index."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import tee
from typing import NamedTuple

import numpy as np
from torch import Tensor

from newtongue.audio import SAMPLE_RATE, AudioArray
from newtongue.backends import map_batches
from newtongue.errors import AudioError
from newtongue.inference.batching import AudioChunk, AudioSource, EndOfRecording, StreamItem, iter_source_chunks
from newtongue.inference.greedy import decode_greedy
from newtongue.inference.keyword_frames import Alphabet
from newtongue.inference.multilingual import MultilingualRecognizer
from newtongue.inference.posteriors import convert_logits
from newtongue.inference.recognizer import Recognizer
from newtongue.inference.search_kernels import compute_ngram_costs
from newtongue.modules.packing import batch_by_size, map_groups
from newtongue.storage.search_index import Block, TokenTable

# Without an n-gram, a token costs this fraction of what it would under a uniform distribution.
UNIFORM_COST_FRACTION = 0.5


class EncodedChunk(NamedTuple):
    """`end_seconds` is the time in the file up to which the recording has been encoded."""

    block: Block
    end_seconds: float


class _LabeledItem(NamedTuple):
    item: StreamItem[AudioChunk]
    language: str = ""


class KeywordEncoder:
    """With several `recognizers`, `identifier` selects one for each audio chunk."""

    def __init__(self, recognizers: Sequence[Recognizer], identifier: MultilingualRecognizer | None = None) -> None:
        self._recognizers, self._identifier = {item.language: item for item in recognizers}, identifier
        self.tokens: TokenTable = {item.language: item.model.vocabulary.tokens for item in recognizers}
        self._alphabets = {label: Alphabet(tokens) for label, tokens in self.tokens.items()}

    def encode_sources(self, sources: Iterable[AudioSource]) -> Generator[StreamItem[EncodedChunk]]:
        """Yield the chunks of each source in order, and then an `EndOfRecording` or an `AudioError`."""
        backbone = next(iter(self._recognizers.values())).model.backbone

        def count_frames(labeled: _LabeledItem) -> int:
            return len(labeled.item.waveform) // backbone.hop_length if isinstance(labeled.item, AudioChunk) else 1

        chunk_seconds = min(recognizer.chunk_seconds for recognizer in self._recognizers.values())
        items = self._assign_languages(iter_source_chunks(sources, chunk_seconds))
        batches = batch_by_size(items, count_frames, backbone.backend.batch_frames)
        yield from map_batches(self._encode_batch, batches, backbone.backend)

    def encode_logits(self, language: str, chunk: AudioChunk, logits: Tensor) -> EncodedChunk:
        recognizer = self._recognizers[language]
        log_probs, times = convert_logits(recognizer, chunk, logits)
        if decoder := recognizer.decoder:
            path, model = decoder.decode(logits)[0], decoder.language_model
            automata = (model.letters, model.lexicon, model.words)
            ngram_costs = compute_ngram_costs(path, automata, float(decoder.fusion.words), decoder.space_id)
        else:
            path = decode_greedy(logits)[0]
            is_onset = (np.diff(path, prepend=-1) != 0) & (path != recognizer.model.vocabulary.blank_id)
            ngram_costs = is_onset * np.float32(UNIFORM_COST_FRACTION * math.log(log_probs.shape[1]))
        # Music and noise become certain blanks.
        is_dropped, blank_id = ~recognizer.find_kept_frames(chunk, logits), recognizer.model.vocabulary.blank_id
        log_probs[is_dropped] = np.where(np.arange(log_probs.shape[1]) == blank_id, 0, -np.inf)
        path[is_dropped], ngram_costs[is_dropped] = blank_id, 0
        rows = self._alphabets[language].compress_frames(log_probs, path, ngram_costs, times)
        block = Block(language, rows.times.tobytes(), rows.frames.tobytes())
        return EncodedChunk(block, chunk.start + len(chunk.waveform) / SAMPLE_RATE)

    def _assign_languages(self, items: Iterator[StreamItem[AudioChunk]]) -> Iterator[_LabeledItem]:
        if not self._identifier:
            (language,) = self._recognizers
            yield from (_LabeledItem(item, language) for item in items)
            return
        items, lookahead = tee(items)
        results = self._identifier.identify(
            AudioArray(item.waveform) for item in lookahead if isinstance(item, AudioChunk)
        )
        for item in items:
            probabilities = next(results).probabilities if isinstance(item, AudioChunk) else {}
            yield _LabeledItem(item, max(probabilities, key=probabilities.__getitem__, default=""))

    def _encode_batch(self, items: list[_LabeledItem]) -> list[StreamItem[EncodedChunk]]:
        labeled = [(item, language) for item, language in items if isinstance(item, AudioChunk)]

        def encode_group(language: str, indices: list[int]) -> Iterator[EncodedChunk]:
            model, chunks = self._recognizers[language].model, [labeled[index][0] for index in indices]
            all_logits = model.compute_logits(model.backbone.extract_features([chunk.waveform for chunk in chunks]))
            for chunk, logits in zip(chunks, all_logits, strict=True):
                yield self.encode_logits(language, chunk, logits)

        results = iter(map_groups([language for _, language in labeled], encode_group))
        return [item if isinstance(item, EndOfRecording | AudioError) else next(results) for item, _ in items]
