"""The interface that every backbone family implements."""

import copy
import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from newtongue.audio import Waveform
from newtongue.backends import Backend
from newtongue.modules.adapter import load_pretrained_adapters
from newtongue.modules.linear import count_weights
from newtongue.modules.lora import MoeLora, Routing
from newtongue.modules.packing import PackedBatch

if TYPE_CHECKING:
    from newtongue.backbones.loading import Checkpoint

# Whisper's position embeddings cover 30 s, and attention's cost is quadratic in the length.
MAX_CLIP_SECONDS = 30

TensorLoaders = Mapping[str, Callable[[], Tensor]]
FeedForward = Callable[[PackedBatch], Tensor]


@dataclass(frozen=True)
class EncoderAdapters:
    """Trainable modules inside the encoder, indexed by layer. Each expert layer appends to `routings`, if given."""

    adapters: Sequence[nn.Module] = ()
    experts: MoeLora | None = None
    routings: list[Routing] | None = None


NO_ADAPTERS = EncoderAdapters()


class Backbone(nn.Module, ABC):
    """A frozen encoder over packed batches. A sequence's output does not depend on the rest of its batch.

    Layers are read from the checkpoint on first use, so the layers above `num_layers` of a call cost nothing.
    To add a family, implement the abstract methods and register the subclass in `loading.BACKBONE_CLASSES`.
    """

    # `(pattern, replacement)` pairs, applied in order to the checkpoint's tensor names.
    tensor_renames: ClassVar[Sequence[tuple[str, str]]]
    # Whether the family's checkpoints can have a CTC output layer, named `lm_head` after `tensor_renames`.
    supports_ctc: ClassVar[bool]
    # The submodules of each layer that LoRA adapts: the first and second linear layer of a feed-forward block.
    lora_targets: ClassVar[tuple[str, str]]
    # Whether a backward pass on a CPU recomputes each layer's activations, which would otherwise take gigabytes.
    recomputes_activations: ClassVar[bool] = False

    hidden_size: int
    intermediate_size: int
    num_layers: int
    # Samples per output frame.
    hop_length: int

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        super().__init__()
        self.checkpoint, self.backend = checkpoint, backend
        self.layers = nn.ModuleList()
        self.pretrained_adapters = load_pretrained_adapters(checkpoint.tensor_loaders).to(backend.device)
        self._load_lock = threading.Lock()

    @abstractmethod
    def count_frames(self, num_samples: int) -> int:
        """Return the number of output frames for a waveform of `num_samples`."""

    @abstractmethod
    def apply_front_end(self, waveforms: Sequence[Tensor]) -> PackedBatch:
        """Implement `extract_features` for CPU tensors. With a portable backend, the code must be exportable."""

    @abstractmethod
    def create_layer(self, index: int) -> nn.Module:
        """Load a layer, which is called as `layer(batch, feed_forward) -> PackedBatch`.

        `feed_forward` is `None`, or a `FeedForward` that replaces the block made of `lora_targets`.
        """

    def embed_features(self, batch: PackedBatch) -> PackedBatch:
        """Return the first layer's input: front-end features with any positions, packed as the layers require."""
        return batch

    def apply_final_norm(self, hidden_states: Tensor) -> Tensor:
        """Map the last layer's output to the encoder's output."""
        return hidden_states

    def apply_ctc_adapter(self, batch: PackedBatch) -> PackedBatch:
        """Map the encoder's output to the input of the checkpoint's CTC output layer, at the same frame rate."""
        return batch

    @property
    def default_layer(self) -> int:
        """The layer that usually transfers best: lower ones encode the speaker, higher ones the pretraining task.

        Stored identification profiles depend on it.
        """
        return math.ceil(2 * self.num_layers / 3)

    def extract_features(self, waveforms: Sequence[Waveform]) -> PackedBatch:
        """Return the front end's output, without gradients. Each waveform must be long enough for one frame."""
        with torch.no_grad():
            return self.apply_front_end([torch.from_numpy(waveform) for waveform in waveforms])

    def forward(self, batch: PackedBatch, num_layers: int, adapters: EncoderAdapters = NO_ADAPTERS) -> PackedBatch:
        """Return the hidden states after the first `num_layers` layers, for front-end features in `batch`."""
        return deque(self.iter_layers(batch, num_layers, adapters), maxlen=1)[0]

    def iter_layers(
        self, batch: PackedBatch, num_layers: int, adapters: EncoderAdapters = NO_ADAPTERS
    ) -> Iterator[PackedBatch]:
        """Yield the hidden states after each of the first `num_layers` layers."""
        self.load_layers(num_layers)
        batch = self.embed_features(batch)
        adapter_stacks = [stack for stack in (list(self.pretrained_adapters), adapters.adapters) if stack]
        expert_layers = list(adapters.experts.layers) if adapters.experts else []
        for index in range(num_layers):
            experts = expert_layers[index] if index < len(expert_layers) else None
            apply_layer = partial(self._apply_layer, self.layers[index], experts, adapters.routings is not None, batch)
            with self.backend.autocast():
                if self.recomputes_activations and self.backend.is_cpu and batch.data.requires_grad:
                    batch, routings = torch.utils.checkpoint.checkpoint(apply_layer, use_reentrant=False)
                else:
                    batch, routings = apply_layer()
                if adapters.routings is not None:
                    adapters.routings.extend(routings)
                for stack in adapter_stacks:
                    batch = batch.map_frames(stack[index])
            yield batch.map_frames(self.apply_final_norm) if index + 1 == self.num_layers else batch

    def _apply_layer(
        self, layer: nn.Module, experts: nn.Module | None, records_routing: bool, batch: PackedBatch
    ) -> tuple[PackedBatch, list[Routing]]:
        """Return the routings instead of appending them: a recomputation's would keep its whole graph alive."""
        routings: list[Routing] = []
        targets = map(layer.get_submodule, self.lora_targets)
        feed_forward = partial(experts, *targets, routings=routings if records_routing else None) if experts else None
        return layer(batch, feed_forward), routings

    def load_layers(self, num_layers: int) -> None:
        """Load any of the first `num_layers` layers that are not loaded yet. Thread-safe."""
        with self._load_lock:
            self.layers.extend(self.create_layer(index) for index in range(len(self.layers), num_layers))

    def count_parameters(self, num_layers: int) -> int:
        """Return the number of frozen weights in the front end and the first `num_layers` layers."""
        self.load_layers(num_layers)
        with self._load_lock:
            unused = (self.layers[num_layers:], self.pretrained_adapters[num_layers:])
            return count_weights(self) - sum(map(count_weights, unused))

    def with_pretrained_adapters(self, loaders: TensorLoaders) -> Self:
        """Return a view that shares the layers and has other adapters. Swapping in place would not be thread-safe."""
        view = copy.copy(self)
        view._modules = dict(self._modules)
        view.pretrained_adapters = load_pretrained_adapters(loaders).to(self.backend.device)
        return view
