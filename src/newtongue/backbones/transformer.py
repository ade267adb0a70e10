"""The Transformer encoder that the Whisper and wav2vec 2.0 families share, and convolutions as matmuls."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from newtongue.backbones.base import Backbone, FeedForward
from newtongue.backends import Backend
from newtongue.modules.linear import FrozenLinear, FrozenNorm
from newtongue.modules.packing import PackedBatch

if TYPE_CHECKING:
    from newtongue.backbones.loading import Checkpoint


@dataclass(frozen=True)
class TransformerConfig:
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    pre_norm: bool
    layer_norm_eps: float


class TransformerLayer(nn.Module):
    def __init__(self, checkpoint: Checkpoint, index: int, config: TransformerConfig, backend: Backend) -> None:
        super().__init__()
        self.config, self.backend = config, backend

        def load_affine(name: str) -> tuple[Tensor, Tensor]:
            return checkpoint.load_affine(f"layers.{index}.{name}")

        weights, biases = zip(*(load_affine(f"attention.{name}_proj") for name in "qkv"), strict=True)
        self.qkv_proj = FrozenLinear(torch.cat(weights), torch.cat(biases), backend)
        self.out_proj = FrozenLinear(*load_affine("attention.out_proj"), backend)
        self.fc1 = FrozenLinear(*load_affine("fc1"), backend, activation="gelu")
        self.fc2 = FrozenLinear(*load_affine("fc2"), backend)
        self.attention_norm = FrozenNorm(*load_affine("layer_norm"), backend, config.layer_norm_eps)
        self.feed_forward_norm = FrozenNorm(*load_affine("final_layer_norm"), backend, config.layer_norm_eps)

    def forward(self, batch: PackedBatch, feed_forward: FeedForward | None = None) -> PackedBatch:
        def apply_attention(hidden_states: Tensor) -> Tensor:
            qkv = self.qkv_proj(hidden_states)
            return self.out_proj(self.backend.attention(qkv, batch.cu_seqlens, self.config.num_heads))

        def apply_feed_forward(hidden_states: Tensor) -> Tensor:
            return feed_forward(batch.with_data(hidden_states)) if feed_forward else self.fc2(self.fc1(hidden_states))

        hidden_states = batch.data
        if self.config.pre_norm:
            hidden_states = hidden_states + apply_attention(self.attention_norm(hidden_states))
            hidden_states = hidden_states + apply_feed_forward(self.feed_forward_norm(hidden_states))
        else:
            hidden_states = self.attention_norm(hidden_states + apply_attention(hidden_states))
            hidden_states = self.feed_forward_norm(hidden_states + apply_feed_forward(hidden_states))
        return batch.with_data(hidden_states)


class TransformerBackbone(Backbone):
    """A stack of `TransformerLayer`s. Subclasses supply the config, the front end and the positional encoding."""

    lora_targets = ("fc1", "fc2")

    def __init__(self, checkpoint: Checkpoint, config: TransformerConfig, backend: Backend) -> None:
        super().__init__(checkpoint, backend)
        self.config = config
        self.hidden_size, self.intermediate_size = config.hidden_size, config.intermediate_size
        self.num_layers = config.num_layers
        # Applied after the last layer of a pre-norm encoder, and before the first layer of a post-norm encoder.
        self.norm = FrozenNorm(*checkpoint.load_affine("layer_norm"), backend, config.layer_norm_eps)

    @abstractmethod
    def add_positions(self, batch: PackedBatch) -> PackedBatch:
        """Return `batch` plus the positional encoding, packed with `gap == 0`."""

    def embed_features(self, batch: PackedBatch) -> PackedBatch:
        batch = self.add_positions(batch)
        return batch if self.config.pre_norm else batch.map_frames(self.norm)

    def create_layer(self, index: int) -> TransformerLayer:
        return TransformerLayer(self.checkpoint, index, self.config, self.backend)

    def apply_final_norm(self, hidden_states: Tensor) -> Tensor:
        return self.norm(hidden_states) if self.config.pre_norm else hidden_states


def unfold_frames(frames: Tensor, kernel_size: int, stride: int) -> Tensor:
    """Unfold `(num_frames, channels)` into convolution patches of shape `(num_steps, kernel_size * channels)`."""
    if torch.compiler.is_exporting():
        # `unfold` is exported with one index per element; this gather has one index per frame.
        starts = torch.arange(0, frames.shape[0] - kernel_size + 1, stride)
        return frames[starts[:, None] + torch.arange(kernel_size)].flatten(1)
    return frames.flatten().unfold(0, kernel_size * frames.shape[1], stride * frames.shape[1])


def convert_conv_to_linear(
    weight: Tensor, bias: Tensor, backend: Backend, activation: str | None = None
) -> FrozenLinear:
    """Return the linear layer that computes a 1-D convolution on the output of `unfold_frames`."""
    return FrozenLinear(weight.transpose(1, 2).flatten(1), bias, backend, activation)
