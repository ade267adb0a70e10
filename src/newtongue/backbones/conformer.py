"""The Conformer layer of w2v-BERT 2.0, and the adapter that its CTC checkpoints add before the output layer."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from newtongue.backbones.base import FeedForward
from newtongue.backbones.transformer import convert_conv_to_linear, unfold_frames
from newtongue.backends import Backend
from newtongue.modules.linear import FrozenLinear, FrozenNorm
from newtongue.modules.packing import PackedBatch, convolve_frames

if TYPE_CHECKING:
    from newtongue.backbones.loading import Checkpoint


class FeedForwardBlock(nn.Module):
    """Two linear layers. `scale` is folded into the second."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, backend: Backend, activation: str, scale: float) -> None:
        super().__init__()
        self.fc1 = FrozenLinear(*checkpoint.load_affine(f"{prefix}.intermediate_dense"), backend, activation)
        weight, bias = checkpoint.load_affine(f"{prefix}.output_dense")
        self.fc2 = FrozenLinear(scale * weight, scale * bias, backend)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.fc2(self.fc1(hidden_states))


class SelfAttention(nn.Module):
    """Multi-head attention, with relative key embeddings (Shaw et al. 2018) if the checkpoint has them."""

    distance_embeddings: Tensor | None

    def __init__(self, checkpoint: Checkpoint, prefix: str, backend: Backend) -> None:
        super().__init__()
        self.backend, self.num_heads = backend, checkpoint.config["num_attention_heads"]
        self.max_left_distance = checkpoint.config["left_max_position_embeddings"]
        weights, biases = zip(*(checkpoint.load_affine(f"{prefix}.linear_{name}") for name in "qkv"), strict=True)
        self.qkv_proj = FrozenLinear(torch.cat(weights), torch.cat(biases), backend)
        self.out_proj = FrozenLinear(*checkpoint.load_affine(f"{prefix}.linear_out"), backend)
        embeddings = None
        if (name := f"{prefix}.distance_embedding.weight") in checkpoint:
            embeddings = checkpoint[name].float()
            embeddings = backend.to_device(embeddings.T * embeddings.shape[1] ** -0.5)
        self.register_buffer("distance_embeddings", embeddings)

    def forward(self, batch: PackedBatch) -> Tensor:
        position_bias = None if self.distance_embeddings is None else self._compute_position_bias
        qkv = self.qkv_proj(batch.data)
        return self.out_proj(self.backend.attention(qkv, batch.cu_seqlens, self.num_heads, position_bias))

    def _compute_position_bias(self, query: Tensor) -> Tensor:
        """Score each query against every clamped distance, then gather the score of each key's distance."""
        assert self.distance_embeddings is not None
        scores, positions = query @ self.distance_embeddings, torch.arange(query.shape[1], device=query.device)
        indices = (positions + self.max_left_distance - positions[:, None]).clamp(0, scores.shape[2] - 1)
        return scores.gather(2, indices.expand(self.num_heads, -1, -1))


class ConvolutionBlock(nn.Module):
    """A gated pointwise convolution, a causal depthwise convolution, and another pointwise convolution."""

    depthwise_weight: Tensor

    def __init__(self, checkpoint: Checkpoint, prefix: str, backend: Backend) -> None:
        super().__init__()
        self.pointwise1 = convert_conv_to_linear(*checkpoint.load_affine(f"{prefix}.pointwise_conv1"), backend)
        weight = backend.to_device(checkpoint[f"{prefix}.depthwise_conv.weight"])
        self.register_buffer("depthwise_weight", weight[:, :, None])
        self.depthwise_norm = _load_norm(checkpoint, f"{prefix}.depthwise_layer_norm", backend)
        self.pointwise2 = convert_conv_to_linear(*checkpoint.load_affine(f"{prefix}.pointwise_conv2"), backend)

    def forward(self, batch: PackedBatch) -> Tensor:
        channel_count, _, _, kernel_size = self.depthwise_weight.shape
        gated = batch.with_data(nn.functional.glu(self.pointwise1(batch.data)))
        # Only this convolution sees the gaps: the matmuls would spend a tenth of their time on them.
        padded = PackedBatch.from_sequences(gated, gap=kernel_size - 1)
        output = convolve_frames(padded.data, self.depthwise_weight, None, channel_count, is_causal=True)
        hidden_states = PackedBatch.from_sequences(padded.with_data(output)).data
        return self.pointwise2(nn.functional.silu(self.depthwise_norm(hidden_states)))


class ConformerLayer(nn.Module):
    def __init__(self, checkpoint: Checkpoint, prefix: str, backend: Backend) -> None:
        super().__init__()
        self.feed_forward1 = FeedForwardBlock(checkpoint, f"{prefix}.ffn1", backend, "silu", 0.5)
        self.attention = SelfAttention(checkpoint, f"{prefix}.self_attn", backend)
        self.convolution = ConvolutionBlock(checkpoint, f"{prefix}.conv_module", backend)
        self.feed_forward2 = FeedForwardBlock(checkpoint, f"{prefix}.ffn2", backend, "silu", 0.5)
        names = ("ffn1_", "self_attn_", "conv_module.", "ffn2_", "final_")
        self.norms = nn.ModuleList(_load_norm(checkpoint, f"{prefix}.{name}layer_norm", backend) for name in names)

    def forward(self, batch: PackedBatch, feed_forward: FeedForward | None = None) -> PackedBatch:
        """`feed_forward` replaces the second feed-forward block."""
        hidden_states = batch.data
        hidden_states = hidden_states + self.feed_forward1(self.norms[0](hidden_states))
        hidden_states = hidden_states + self.attention(batch.with_data(self.norms[1](hidden_states)))
        hidden_states = hidden_states + self.convolution(batch.with_data(self.norms[2](hidden_states)))
        normalized = self.norms[3](hidden_states)
        update = feed_forward(batch.with_data(normalized)) if feed_forward else self.feed_forward2(normalized)
        return batch.with_data(self.norms[4](hidden_states + update))


class CtcAdapterLayer(nn.Module):
    """A Transformer layer whose attention input and residual are each subsampled by a gated convolution."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, backend: Backend) -> None:
        super().__init__()
        self.kernel_size, self.stride = checkpoint.config["adapter_kernel_size"], checkpoint.config["adapter_stride"]
        names = ("residual", "self_attn", "ffn")
        self.norms = nn.ModuleList(_load_norm(checkpoint, f"{prefix}.{name}_layer_norm", backend) for name in names)
        self.convs = nn.ModuleList(
            convert_conv_to_linear(*checkpoint.load_affine(f"{prefix}.{name}_conv"), backend) for name in names[:2]
        )
        self.attention = SelfAttention(checkpoint, f"{prefix}.self_attn", backend)
        self.feed_forward = FeedForwardBlock(checkpoint, f"{prefix}.ffn", backend, "relu", 1.0)

    def forward(self, batch: PackedBatch) -> PackedBatch:
        hidden_states = self._subsample(batch, 0).data + self.attention(subsampled := self._subsample(batch, 1))
        return subsampled.with_data(hidden_states + self.feed_forward(self.norms[2](hidden_states)))

    def _subsample(self, batch: PackedBatch, index: int) -> PackedBatch:
        padding = self.stride // 2
        padded = (
            nn.functional.pad(frames, (0, 0, padding, max(padding, self.kernel_size - padding - len(frames))))
            for frames in batch.map_frames(self.norms[index])
        )
        patches = [unfold_frames(frames, self.kernel_size, self.stride) for frames in padded]
        return PackedBatch.from_sequences(patches).map_frames(self.convs[index]).map_frames(nn.functional.glu)


class CtcAdapter(nn.Module):
    """Whatever a checkpoint has between its last layer and its output layer, which may be nothing.

    Subsampled frames are repeated up to the backbone's frame rate. CTC collapses repeats, so the text is the same.
    """

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        super().__init__()
        config = checkpoint.config
        self.feed_forward, self.projection = None, nn.Sequential()
        if config.get("use_intermediate_ffn_before_adapter"):
            self.feed_forward = FeedForwardBlock(checkpoint, "intermediate_ffn", backend, "relu", 0.5)
        if "adapter.proj.weight" in checkpoint:
            self.projection.append(FrozenLinear(*checkpoint.load_affine("adapter.proj"), backend))
            self.projection.append(_load_norm(checkpoint, "adapter.proj_layer_norm", backend))
        num_layers = config["num_adapter_layers"] if config.get("add_adapter") else 0
        self.layers = nn.Sequential(
            *(CtcAdapterLayer(checkpoint, f"adapter.layers.{index}", backend) for index in range(num_layers))
        )
        self.stride = config["adapter_stride"] ** num_layers

    def forward(self, batch: PackedBatch) -> PackedBatch:
        if self.feed_forward:
            batch = batch.with_data(batch.data + self.feed_forward(batch.data))
        outputs = self.layers(batch.map_frames(self.projection))
        sequences = [
            frames[(torch.arange(length) // self.stride).clamp(max=len(frames) - 1)]
            for frames, length in zip(outputs, batch.lengths, strict=True)
        ]
        return PackedBatch.from_sequences(sequences)


def _load_norm(checkpoint: Checkpoint, prefix: str, backend: Backend) -> FrozenNorm:
    return FrozenNorm(*checkpoint.load_affine(prefix), backend, checkpoint.config["layer_norm_eps"])
