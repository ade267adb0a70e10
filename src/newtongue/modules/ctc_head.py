"""The convolutional network between the encoder's features and the output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from newtongue.modules.config import HeadConfig
from newtongue.modules.dropout import apply_dropout, sample_mask_indices
from newtongue.modules.packing import PackedBatch, convolve_frames

INPUT_DROPOUT = 0.2
BLOCK_DROPOUT = 0.2
# The weight of the corpus mean, in frames. A sequence's mean mostly reflects the speaker and the microphone, unless
# the sequence is as short as a word.
PRIOR_FRAMES = 50


class CtcHead(nn.Module):
    """Standardization, a projection, and residual convolutions. With `config.blocks == 0`, only standardization."""

    mean: Tensor
    scale: Tensor

    def __init__(self, input_size: int, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        width, num_blocks = config.width, config.blocks
        self.output_size = width if num_blocks else input_size
        self.register_buffer("mean", torch.zeros(input_size))
        self.register_buffer("scale", torch.ones(input_size))
        self.projection = nn.Linear(input_size, width) if num_blocks else nn.Identity()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(num_blocks))
        # Convolution kernels are stored as matrices, because Muon updates matrices.
        self.convs = nn.ModuleList(nn.Linear(config.kernel * width, width) for _ in range(num_blocks))
        self.norm = nn.LayerNorm(width) if num_blocks else nn.Identity()

    def calibrate(self, sequences: Sequence[Tensor]) -> None:
        """Set `mean` and `scale` from encoder features of shape `(num_frames, input_size)`."""
        frames = torch.cat(list(sequences)).float()
        self.mean.copy_(frames.mean(0))
        variance = frames.var(0, correction=0)
        # Before a linear head, a per-channel scale would amplify the noise in a top layer's near-constant channels.
        self.scale.copy_(((variance if self.config.blocks else variance.mean()) + 1e-6).rsqrt())

    def standardize(self, features: Tensor) -> Tensor:
        """Center and scale one `(num_frames, input_size)` sequence, and apply input dropout in training mode."""
        mean, num_frames = self.mean, features.shape[0]
        if self.config.blocks:
            mean = mean.lerp(features.mean(0).float(), num_frames / (num_frames + PRIOR_FRAMES))
        features = (features - mean.to(features.dtype)) * self.scale.to(features.dtype)
        if self.training and self.config.blocks:
            features = apply_dropout(features, INPUT_DROPOUT, sample_mask_indices(num_frames, 0))
        return features

    def forward(self, sequences: Sequence[Tensor], shifts: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Map standardized sequences to `(num_frames, output_size)` each.

        `shifts` is empty, or has one `(output_size,)` language embedding per sequence, added after the projection.
        """
        if not self.config.blocks:
            return sequences
        width, kernel_size = self.config.width, self.config.kernel
        gap = kernel_size // 2
        batch = PackedBatch.from_sequences(sequences, gap=gap).map_frames(self.projection)
        hidden_states = batch.data
        if shifts:
            pairs = zip(shifts, batch.lengths, strict=True)
            expanded = [shift.to(hidden_states.dtype).expand(length, -1) for shift, length in pairs]
            hidden_states = hidden_states + PackedBatch.from_sequences(expanded, gap=gap).data
        mask = batch.create_mask()
        for stream, (norm, conv) in enumerate(zip(self.norms, self.convs, strict=True), 1):
            assert isinstance(conv, nn.Linear)
            kernel = conv.weight.view(width, 1, kernel_size, width).permute(0, 3, 1, 2)
            update = nn.functional.gelu(convolve_frames(norm(hidden_states) * mask, kernel, conv.bias))
            if self.training:
                mask_indices = [sample_mask_indices(length, stream) for length in batch.lengths]
                update = apply_dropout(update, BLOCK_DROPOUT, PackedBatch.from_sequences(mask_indices, gap=gap).data)
            hidden_states = hidden_states + update
        return batch.with_data(self.norm(hidden_states))
