"""Waveforms and backbone features of examples, computed once and then read from a `FeatureCache`."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from newtongue.audio import SAMPLE_RATE, Waveform
from newtongue.audio.augment import augment_waveform
from newtongue.backbones import MAX_CLIP_SECONDS, NO_ADAPTERS, Backbone, EncoderAdapters
from newtongue.backends import map_batches
from newtongue.distributed import barrier, get_world_size, shard_items
from newtongue.errors import AudioError
from newtongue.models.multilingual import FeatureKey, MultilingualCtcModel
from newtongue.modules.packing import PackedBatch, batch_by_size, map_groups
from newtongue.training.data.example import Example
from newtongue.training.data.feature_cache import FeatureCache
from newtongue.training.hashing import hash_values
from newtongue.training.parallel import ReplicatedFunction

BATCHES_PER_RANK = 8
# The front end's output is cached as layer 0.
FRONT_END_KEY = FeatureKey(0)

# Returns `(frames, hidden_size)` features for each example.
type Extractor = Callable[[Sequence[Example]], Sequence[Tensor]]


class FeatureLoader:
    """Threads may share a loader."""

    def __init__(self, cache: FeatureCache, backbone: Backbone) -> None:
        self.cache, self.backbone = cache, backbone
        self.frame_seconds = backbone.hop_length / SAMPLE_RATE
        self._sample_counts: dict[str, int] = {}

    def with_backbone(self, backbone: Backbone) -> FeatureLoader:
        """Return a loader for a `backbone` with the same frame rate, which shares the cache."""
        loader = copy.copy(self)
        loader.backbone = backbone
        return loader

    def load_waveform(self, example: Example) -> Waveform:
        """Return the samples. Decoding of a clip that is too long stops soon after `MAX_CLIP_SECONDS`."""
        values = self.cache.read_values(hash_values("audio", example.audio_id))
        if values is None:
            waveform = self.store_waveform(example, example.audio.load(MAX_CLIP_SECONDS))
        else:
            waveform = values.view(np.float16).astype(np.float32)
        return augment_waveform(waveform, example.augmentation_seed) if example.copy_index else waveform

    def store_waveform(self, example: Example, waveform: Waveform) -> Waveform:
        """Cache decoded samples, and return them as the cache would."""
        rounded = waveform.astype(np.float16)
        self.cache.write_values(hash_values("audio", example.audio_id), rounded.view(np.int16))
        self._sample_counts[example.audio_id] = len(waveform)
        return rounded.astype(np.float32)

    def count_frames(self, example: Example) -> int:
        """Exact for an original, and within one frame for an augmented copy."""
        if example.audio_id not in self._sample_counts:
            self._sample_counts[example.audio_id] = len(self.load_waveform(replace(example, copy_index=0)))
        return self.backbone.count_frames(int(self._sample_counts[example.audio_id] / example.speed_factor))

    def sum_frames(self, examples: Iterable[Example]) -> int:
        return sum(map(self.count_frames, examples))

    def sum_seconds(self, examples: Iterable[Example]) -> float:
        return self.sum_frames(examples) * self.frame_seconds

    def take_frames(self, examples: Iterable[Example], frame_count: float) -> list[Example]:
        """Return the shortest prefix of `examples` that has `frame_count` frames, or all of them."""
        return next(batch_by_size(examples, self.count_frames, round(frame_count)), [])

    def prefetch_audio(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Yield `examples` in order, decoding ahead on all cores. Errors are raised when the audio is next used."""

        def decode_audio(example: Example) -> Example:
            with suppress(AudioError):
                self.count_frames(example)
            return example

        with ThreadPoolExecutor(thread_count := torch.get_num_threads()) as executor:
            yield from executor.map(decode_audio, examples, buffersize=2 * thread_count)

    def map_examples[Result](
        self, function: Callable[[list[Example]], Iterable[Result]], examples: Iterable[Example]
    ) -> Iterator[Result]:
        """Yield `function`'s result for each example, from batches that run concurrently and without gradients."""
        backend = self.backbone.backend
        return map_batches(function, batch_by_size(examples, self.count_frames, backend.batch_frames), backend)

    def fill_cache(self, extractor: Extractor, examples: Iterable[Example]) -> Iterator[Example]:
        """Yield each example once `extractor` has cached its features. All ranks share the work."""
        if get_world_size() == 1:
            yield from self._fill_locally(extractor, examples)
            return
        fill_shards = ReplicatedFunction(partial(self._fill_shard, extractor))
        group_frames = BATCHES_PER_RANK * get_world_size() * self.backbone.backend.batch_frames
        for group in batch_by_size(examples, self.count_frames, group_frames):
            initial_count = self.cache.miss_frames
            fill_shards(group)
            self.cache.miss_frames += (self.cache.miss_frames - initial_count) * (get_world_size() - 1)
            yield from group

    def create_model_extractor(self, model: MultilingualCtcModel, languages: Iterable[str]) -> Extractor:
        """Return an extractor for `languages`, which is valid until their modules inside the backbone are trained."""
        return partial(self._load_model_features, model, {name: model.get_feature_key(name) for name in languages})

    def create_layer_extractor(self, key: FeatureKey, adapters: EncoderAdapters = NO_ADAPTERS) -> Extractor:
        """Return an extractor that ignores the language. `key` must identify `adapters`."""
        return partial(self._load_layer, key, adapters)

    def load_layers(
        self,
        examples: Sequence[Example],
        layers: Sequence[int],
        adapters: EncoderAdapters = NO_ADAPTERS,
        experts_digest: str = "",
    ) -> list[list[Tensor]]:
        """Return each example's features at the ascending `layers`, from at most one pass through the backbone."""

        def compute_layers(missing: list[Example]) -> list[Sequence[Tensor]]:
            outputs = self.backbone.iter_layers(self.load_front_end(missing, store=False), layers[-1], adapters)
            return [batch for layer, batch in enumerate(outputs, 1) if layer in layers]

        return self._load_or_compute([FeatureKey(layer, experts_digest) for layer in layers], examples, compute_layers)

    def load_front_end(self, examples: Sequence[Example], store: bool = True) -> PackedBatch:
        """Return the input of the backbone's first layer. Without `store`, the cache is read but does not grow."""

        def compute_front_end(missing: list[Example]) -> list[Sequence[Tensor]]:
            return [self.backbone.extract_features([self.load_waveform(example) for example in missing])]

        features = self._load_or_compute([FRONT_END_KEY], examples, compute_front_end, store)
        return pack_features([tensor for (tensor,) in features], examples)

    def _fill_locally(self, extractor: Extractor, examples: Iterable[Example]) -> Iterator[Example]:
        def fill_batch(batch: list[Example]) -> list[Example]:
            extractor(batch)
            return batch

        return self.map_examples(fill_batch, examples)

    def _fill_shard(self, extractor: Extractor, examples: Sequence[Example]) -> None:
        deque(self._fill_locally(extractor, shard_items(examples)), maxlen=0)
        barrier()

    def _load_layer(self, key: FeatureKey, adapters: EncoderAdapters, examples: Sequence[Example]) -> list[Tensor]:
        return [tensor for (tensor,) in self.load_layers(examples, [key.layer], adapters, key.experts_digest)]

    def _load_model_features(
        self, model: MultilingualCtcModel, keys: Mapping[str, FeatureKey], examples: Sequence[Example]
    ) -> list[Tensor]:
        def encode(missing: list[Example]) -> list[Sequence[Tensor]]:
            return [model.encode(self.load_front_end(missing, store=False))]

        def load_group(key: FeatureKey, indices: list[int]) -> list[Tensor]:
            group = [examples[index] for index in indices]
            if key.language_digest:
                return [tensor for (tensor,) in self._load_or_compute([key], group, encode)]
            return self._load_layer(key, model.get_common_adapters(group[0].language, key), group)

        return map_groups([keys[example.language] for example in examples], load_group)

    def _load_or_compute(
        self,
        keys: Sequence[FeatureKey],
        examples: Sequence[Example],
        compute: Callable[[list[Example]], Sequence[Sequence[Tensor]]],
        store: bool = True,
    ) -> list[list[Tensor]]:
        """Return features by example and key. `compute` returns those of uncached examples by key and example."""
        backbone, backend = self.backbone, self.backbone.backend
        identity = backbone.checkpoint.revision, backend.precision
        cache_keys = {
            example: [hash_values(identity, tuple(key), example.augmentation_seed, example.audio_id) for key in keys]
            for example in examples
        }
        features: dict[Example, list[Tensor]] = {}
        for example, names in cache_keys.items():
            arrays = [array for name in names if (array := self.cache.read_values(name)) is not None]
            if len(arrays) == len(names):
                features[example] = [torch.from_numpy(array).view(torch.bfloat16) for array in arrays]
        if missing := [example for example in cache_keys if example not in features]:
            with torch.no_grad():
                computed = compute(missing)
            for example, *tensors in zip(missing, *computed, strict=True):
                # Rounding before first use makes the result independent of what the cache held.
                features[example] = [tensor.to("cpu", torch.bfloat16).flatten() for tensor in tensors]
                if store:
                    self.cache.miss_frames += len(tensors[0])
                    for name, tensor in zip(cache_keys[example], features[example], strict=True):
                        self.cache.write_values(name, tensor.view(torch.int16).numpy())
        return [
            [backend.to_device(tensor.view(-1, backbone.hidden_size)) for tensor in features[example]]
            for example in examples
        ]


def pack_features(features: Sequence[Tensor], examples: Sequence[Example]) -> PackedBatch:
    return PackedBatch.from_sequences(features, [example.language for example in examples])
