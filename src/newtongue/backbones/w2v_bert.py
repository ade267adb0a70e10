"""w2v-BERT 2.0 (Seamless Communication 2023, arXiv 2312.05187): Conformer layers over stacked filter banks."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from newtongue.audio import SAMPLE_RATE
from newtongue.backbones.base import Backbone
from newtongue.backbones.conformer import ConformerLayer, CtcAdapter
from newtongue.backbones.transformer import unfold_frames
from newtongue.backends import Backend
from newtongue.errors import ModelError
from newtongue.modules.linear import FrozenLinear, FrozenNorm
from newtongue.modules.packing import PackedBatch

if TYPE_CHECKING:
    from newtongue.backbones.loading import Checkpoint

WINDOW_LENGTH, FBANK_HOP_LENGTH, N_FFT = 400, 160, 512
STACKED_FRAMES = 2
PRE_EMPHASIS = 0.97
MIN_FREQUENCY = 20
# Kaldi computes filter banks on 16-bit integers, and floors them at float32's epsilon.
SAMPLE_SCALE, MEL_FLOOR = 2**15, 2**-23
SUPPORTED_SETTINGS = {
    "hidden_act": ("swish", "silu"),
    "position_embeddings_type": ("relative_key",),
    "adapter_act": ("relu",),
}


class W2vBertBackbone(Backbone):
    """The front end is Kaldi's filter banks, standardized over the clip, stacked in pairs and projected."""

    tensor_renames = ((r"^wav2vec2_bert\.", ""), (r"^encoder\.", ""))
    supports_ctc = True
    lora_targets = ("feed_forward2.fc1", "feed_forward2.fc2")
    recomputes_activations = True

    spectrum_matrix: Tensor
    mel_filters: Tensor

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        super().__init__(checkpoint, backend)
        config = checkpoint.config
        for key, values in SUPPORTED_SETTINGS.items():
            if config.get(key, values[0]) not in values:
                raise ModelError(f"{checkpoint.name}: backbones with {key}={config[key]!r} are not supported")
        self.hidden_size, self.intermediate_size = config["hidden_size"], config["intermediate_size"]
        self.num_layers, self.hop_length = config["num_hidden_layers"], STACKED_FRAMES * FBANK_HOP_LENGTH
        self.projection = nn.Sequential(
            FrozenNorm(*checkpoint.load_affine("feature_projection.layer_norm"), backend, config["layer_norm_eps"]),
            FrozenLinear(*checkpoint.load_affine("feature_projection.projection"), backend),
        )
        self.register_buffer("spectrum_matrix", _create_spectrum_matrix())
        self.register_buffer(
            "mel_filters", _create_mel_filters(config["feature_projection_input_dim"] // STACKED_FRAMES)
        )

    @property
    def default_layer(self) -> int:
        return math.ceil(14 * self.num_layers / 24)

    def count_frames(self, num_samples: int) -> int:
        return max(0, (num_samples - WINDOW_LENGTH) // FBANK_HOP_LENGTH + 1) // STACKED_FRAMES

    def apply_front_end(self, waveforms: Sequence[Tensor]) -> PackedBatch:
        features = [self.backend.to_device(self._compute_filter_banks(waveform)) for waveform in waveforms]
        return PackedBatch.from_sequences(features).map_frames(self.projection)

    def create_layer(self, index: int) -> ConformerLayer:
        return ConformerLayer(self.checkpoint, f"layers.{index}", self.backend)

    def apply_ctc_adapter(self, batch: PackedBatch) -> PackedBatch:
        return self._ctc_adapter(batch)

    @cached_property
    def _ctc_adapter(self) -> CtcAdapter:
        return CtcAdapter(self.checkpoint, self.backend)

    def _compute_filter_banks(self, waveform: Tensor) -> Tensor:
        """Map `(num_samples,)` to `(num_frames, STACKED_FRAMES * num_mel_bins)`."""
        with torch.autocast("cpu", enabled=False):
            spectrum = unfold_frames(waveform[:, None], WINDOW_LENGTH, FBANK_HOP_LENGTH) @ self.spectrum_matrix
            real, imaginary = spectrum.square().chunk(2, 1)
            log_mel = ((real + imaginary) @ self.mel_filters).clamp(min=MEL_FLOOR).log()
        # Subtracting a frame first makes the mean of digital silence exact, so that rounding is not amplified.
        log_mel = log_mel - log_mel[0]
        log_mel = (log_mel - log_mel.mean(0)) / (log_mel.var(0) + 1e-7).sqrt()
        return unfold_frames(log_mel, STACKED_FRAMES, STACKED_FRAMES)


def _create_spectrum_matrix() -> Tensor:
    """Return the map from a window of samples to its spectrum's real parts, then its imaginary parts.

    DC removal, pre-emphasis, Povey's window and the DFT are all linear, so one matmul computes them.
    """
    frames = SAMPLE_SCALE * (torch.eye(WINDOW_LENGTH, dtype=torch.float64) - 1 / WINDOW_LENGTH)
    frames = frames - PRE_EMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], 1)
    spectrum = torch.fft.rfft(frames * torch.hann_window(WINDOW_LENGTH, False, dtype=torch.float64) ** 0.85, N_FFT)
    return torch.cat([spectrum.real, spectrum.imag], 1).float()


def _create_mel_filters(num_mel_bins: int) -> Tensor:
    """Return `(N_FFT // 2 + 1, num_mel_bins)` triangles that are equally spaced on Kaldi's mel scale."""
    frequencies = torch.linspace(0, SAMPLE_RATE / 2, N_FFT // 2 + 1, dtype=torch.float64)
    low, mels = (torch.as_tensor(hertz / 700).double().log1p() for hertz in (MIN_FREQUENCY, frequencies))
    positions = (mels - low) / (mels[-1] - low) * (num_mel_bins + 1)
    return (1 - (positions[:, None] - torch.arange(1, num_mel_bins + 1)).abs()).clamp(min=0).float()
