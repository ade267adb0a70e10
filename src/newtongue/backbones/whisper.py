"""Whisper's encoder, run at each clip's length with no padding to 30 seconds."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from newtongue.audio import SAMPLE_RATE
from newtongue.backbones.transformer import (
    TransformerBackbone,
    TransformerConfig,
    convert_conv_to_linear,
    unfold_frames,
)
from newtongue.backends import Backend
from newtongue.errors import ModelError
from newtongue.modules.packing import PackedBatch

if TYPE_CHECKING:
    from newtongue.backbones.loading import Checkpoint

N_FFT = 400
STFT_HOP_LENGTH = 160


class WhisperBackbone(TransformerBackbone):
    """The front end is a log-mel spectrogram followed by two convolutions, with strides 1 and 2."""

    tensor_renames = (
        (r"^model\.", ""),
        (r"^encoder\.", ""),
        (r"self_attn_layer_norm", "layer_norm"),
        (r"self_attn", "attention"),
    )
    supports_ctc = False

    position_embeddings: Tensor
    mel_filters: Tensor
    window: Tensor
    dft_matrix: Tensor

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        super().__init__(checkpoint, _parse_config(checkpoint), backend)
        self.hop_length = 2 * STFT_HOP_LENGTH
        self.conv1 = convert_conv_to_linear(*checkpoint.load_affine("conv1"), backend, activation="gelu")
        self.conv2 = convert_conv_to_linear(*checkpoint.load_affine("conv2"), backend, activation="gelu")
        self.register_buffer("position_embeddings", backend.to_device(checkpoint["embed_positions.weight"]))
        self.register_buffer("mel_filters", _create_mel_filters(checkpoint.config["num_mel_bins"]))
        self.register_buffer("window", torch.hann_window(N_FFT))
        if backend.portable:
            self.register_buffer("dft_matrix", torch.view_as_real(torch.fft.rfft(self.window.diag())).flatten(1))

    def count_frames(self, num_samples: int) -> int:
        return (num_samples // STFT_HOP_LENGTH + 1) // 2 if num_samples >= N_FFT else 0

    def apply_front_end(self, waveforms: Sequence[Tensor]) -> PackedBatch:
        def convolve(sequences: Sequence[Tensor], conv: nn.Module, stride: int) -> PackedBatch:
            patches = [unfold_frames(nn.functional.pad(frames, (0, 0, 1, 1)), 3, stride) for frames in sequences]
            return PackedBatch.from_sequences(patches).map_frames(conv)

        spectrograms = [self.backend.to_device(self._compute_log_mel(waveform)) for waveform in waveforms]
        return convolve(convolve(spectrograms, self.conv1, stride=1), self.conv2, stride=2)

    def add_positions(self, batch: PackedBatch) -> PackedBatch:
        sequences = [features + self.position_embeddings[: features.shape[0]] for features in batch]
        return PackedBatch.from_sequences(sequences, batch.languages)

    def _compute_log_mel(self, waveform: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            log_mel = (self._compute_power_spectrum(waveform)[:-1] @ self.mel_filters).clamp(min=1e-10).log10()
        return (log_mel.maximum(log_mel.max() - 8) + 4) / 4

    def _compute_power_spectrum(self, waveform: Tensor) -> Tensor:
        """Return `(num_frames, N_FFT // 2 + 1)`."""
        if not self.backend.portable:
            spectrum = torch.stft(waveform, N_FFT, STFT_HOP_LENGTH, window=self.window, return_complex=True).T
            return spectrum.real**2 + spectrum.imag**2
        # A matmul, because ONNX runtimes are slow at an FFT whose size is not a power of two.
        padded = nn.functional.pad(waveform[None], (N_FFT // 2,) * 2, "reflect")
        spectrum = unfold_frames(padded.T, N_FFT, STFT_HOP_LENGTH) @ self.dft_matrix
        return spectrum.square().unflatten(1, (-1, 2)).sum(2)


def _parse_config(checkpoint: Checkpoint) -> TransformerConfig:
    config = checkpoint.config
    if (activation := config.get("activation_function", "gelu")) != "gelu":
        raise ModelError(f"{checkpoint.name}: activation_function={activation!r} is not supported, only 'gelu'")
    return TransformerConfig(
        hidden_size=config["d_model"],
        intermediate_size=config["encoder_ffn_dim"],
        num_layers=config["encoder_layers"],
        num_heads=config["encoder_attention_heads"],
        pre_norm=True,
        layer_norm_eps=1e-5,
    )


def _create_mel_filters(num_mel_bins: int) -> Tensor:
    """Return `(N_FFT // 2 + 1, num_mel_bins)` equal-area triangles on Slaney's scale, which is linear below 1 kHz."""
    log_step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(SAMPLE_RATE / 2000) / log_step, num_mel_bins + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * torch.exp((mels - 15) * log_step))
    low, center, high = edges[:-2], edges[1:-1], edges[2:]
    frequencies = torch.linspace(0, SAMPLE_RATE / 2, N_FFT // 2 + 1, dtype=torch.float64)[:, None]
    triangles = torch.minimum((frequencies - low) / (center - low), (high - frequencies) / (high - center))
    return (triangles.clamp(min=0) * 2 / (high - low)).float()
