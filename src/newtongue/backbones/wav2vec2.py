"""The wav2vec 2.0 family: wav2vec 2.0, XLS-R, MMS, HuBERT and Omnilingual ASR."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from newtongue.backbones.transformer import (
    TransformerBackbone,
    TransformerConfig,
    convert_conv_to_linear,
    unfold_frames,
)
from newtongue.backends import Backend
from newtongue.errors import ModelError
from newtongue.modules.linear import FrozenLinear, FrozenNorm
from newtongue.modules.packing import PackedBatch, convolve_frames

if TYPE_CHECKING:
    from newtongue.backbones.loading import Checkpoint

# On a CPU, the front end processes this many output frames at a time, so that its activations stay in the cache.
CHUNK_FRAMES = 64
# Waveforms are padded to a multiple of this many frames, to limit the number of distinct kernel shapes.
FRAME_MULTIPLE = 8


class Wav2Vec2Backbone(TransformerBackbone):
    """The front end is a stack of strided convolutions over the waveform, computed as matmuls."""

    tensor_renames = (
        (r"^(wav2vec2|hubert|model)\.", ""),
        (r"^(encoder|audio_tower)\.", ""),
        (r"^(feature_extractor|subsampling)\.conv_layers", "convs"),
        (r"^(feature_projection|subsampling)\.", "projection."),
        (r"^(pos_conv_embed|encode_positions)\.conv", "position_conv"),
        (r"parametrizations\.weight\.original0", "weight_g"),
        (r"parametrizations\.weight\.original1", "weight_v"),
        (r"self_attn_layer_norm", "layer_norm"),
        (r"self_attn", "attention"),
        (r"feed_forward\.intermediate_dense", "fc1"),
        (r"feed_forward\.output_dense", "fc2"),
        (r"^ctc_head", "lm_head"),
    )
    supports_ctc = True
    # The value of `do_stable_layer_norm` for a config that omits the key.
    default_pre_norm = False
    waveform_norm_eps = 1e-7

    position_weight: Tensor
    position_bias: Tensor

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        super().__init__(checkpoint, _parse_config(checkpoint, self.default_pre_norm), backend)
        config = checkpoint.config
        self.kernel_sizes: list[int] = config["conv_kernel"]
        self.strides: list[int] = config["conv_stride"]
        self.hop_length = math.prod(self.strides)
        self.receptive_field = 1 + sum(
            (kernel_size - 1) * math.prod(self.strides[:index]) for index, kernel_size in enumerate(self.kernel_sizes)
        )
        processor = checkpoint.read_json("preprocessor_config.json") or checkpoint.read_json("processor_config.json")
        self.do_normalize = processor.get("feature_extractor", processor).get("do_normalize", True)

        # With group normalization, the first convolution is built per waveform by `_fuse_group_norm`.
        self.group_norm_tensors: list[Tensor] = []
        self.convs = nn.ModuleList()
        for index in range(len(self.strides)):
            weight, bias = checkpoint.load_affine(f"convs.{index}.conv")
            norm_name = f"convs.{index}.layer_norm"
            if config.get("feat_extract_norm") != "group":
                norm = FrozenNorm(*checkpoint.load_affine(norm_name), backend)
                self.convs.append(nn.Sequential(convert_conv_to_linear(weight, bias, backend), norm, nn.GELU()))
            elif index == 0:
                tensors = (weight[:, 0], *checkpoint.load_affine(norm_name))
                self.group_norm_tensors = [tensor.double() for tensor in tensors]
            else:
                self.convs.append(convert_conv_to_linear(weight, bias, backend, activation="gelu"))
        self.projection = nn.Sequential(FrozenLinear(*checkpoint.load_affine("projection.projection"), backend))
        if "projection.layer_norm.weight" in checkpoint:
            norm = FrozenNorm(*checkpoint.load_affine("projection.layer_norm"), backend, self.config.layer_norm_eps)
            self.projection.insert(0, norm)

        weight = backend.to_device(_load_position_weight(checkpoint))
        self.register_buffer("position_weight", weight[:, :, None].contiguous(memory_format=torch.channels_last))
        self.register_buffer("position_bias", backend.to_device(checkpoint["position_conv.bias"]))

    def count_frames(self, num_samples: int) -> int:
        return max(0, (num_samples - self.receptive_field) // self.hop_length + 1)

    def apply_front_end(self, waveforms: Sequence[Tensor]) -> PackedBatch:
        batch = PackedBatch.from_sequences([self._convolve_waveform(waveform) for waveform in waveforms])
        return batch.map_frames(self.projection)

    def add_positions(self, batch: PackedBatch) -> PackedBatch:
        out_channels, group_channels, _, kernel_size = self.position_weight.shape
        padded = PackedBatch.from_sequences(batch, gap=kernel_size // 2)
        output = convolve_frames(padded.data, self.position_weight, self.position_bias, out_channels // group_channels)
        return PackedBatch.from_sequences(padded.with_data(padded.data + nn.functional.gelu(output)), batch.languages)

    def _convolve_waveform(self, waveform: Tensor) -> Tensor:
        """Map `(num_samples,)` to `(num_frames, conv_channels)`."""
        if self.do_normalize:
            waveform = (waveform - waveform.mean()) / (waveform.var(correction=0) + self.waveform_norm_eps).sqrt()
        convs = [self._fuse_group_norm(waveform), *self.convs] if self.group_norm_tensors else list(self.convs)

        def apply_convs(frames: Tensor) -> Tensor:
            for conv, kernel_size, stride in zip(convs, self.kernel_sizes, self.strides, strict=True):
                frames = conv(unfold_frames(frames, kernel_size, stride))
            return frames

        def count_samples(num_frames: int) -> int:
            return (num_frames - 1) * self.hop_length + self.receptive_field

        if self.backend.portable:
            return apply_convs(waveform[:, None])
        num_frames = self.count_frames(len(waveform))
        padded_frames = num_frames + -num_frames % FRAME_MULTIPLE
        padded = self.backend.to_device(nn.functional.pad(waveform, (0, count_samples(padded_frames) - len(waveform))))
        chunk_frames = CHUNK_FRAMES if self.backend.is_cpu else padded_frames
        starts = range(0, padded_frames * self.hop_length, chunk_frames * self.hop_length)
        chunks = [apply_convs(padded[start : start + count_samples(chunk_frames), None]) for start in starts]
        return torch.cat(chunks)[:num_frames]

    def _fuse_group_norm(self, waveform: Tensor) -> nn.Module:
        """Return the first convolution with the group normalization of `waveform` folded into its weights.

        The normalization needs each channel's mean and variance over the whole waveform. The convolution is linear,
        so both follow from the covariance of its input patches, and its large output is never materialized.
        """
        weight, gamma, beta = self.group_norm_tensors
        patches = waveform.double().unfold(0, self.kernel_sizes[0], self.strides[0])
        mean = patches.mean(0)
        variance = ((weight @ (patches.T @ patches / patches.shape[0] - mean.outer(mean))) * weight).sum(1)
        weight = weight * (gamma / (variance + 1e-5).sqrt())[:, None]
        return FrozenLinear(weight.float(), (beta - weight @ mean).float(), self.backend, activation="gelu")


class OmniAsrBackbone(Wav2Vec2Backbone):
    default_pre_norm = True
    waveform_norm_eps = 1e-5


def _parse_config(checkpoint: Checkpoint, default_pre_norm: bool) -> TransformerConfig:
    config = checkpoint.config
    unsupported = [key for key in ("hidden_act", "feat_extract_activation") if config.get(key, "gelu") != "gelu"]
    unsupported += [key for key in ("add_adapter", "conv_pos_batch_norm") if config.get(key)]
    if unsupported:
        settings = ", ".join(f"{key}={config[key]!r}" for key in unsupported)
        raise ModelError(f"{checkpoint.name}: backbones with {settings} are not supported")
    return TransformerConfig(
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        pre_norm=config.get("do_stable_layer_norm", default_pre_norm),
        layer_norm_eps=config.get("layer_norm_eps", 1e-5),
    )


def _load_position_weight(checkpoint: Checkpoint) -> Tensor:
    """Return the positional convolution's kernel, with any weight normalization applied."""
    if "position_conv.weight_v" not in checkpoint:
        return checkpoint["position_conv.weight"]
    direction = checkpoint["position_conv.weight_v"].float()
    return direction * (checkpoint["position_conv.weight_g"] / direction.square().sum((0, 1)).sqrt())
