"""Training noise. A sequence's noise depends on the step's seed and the sequence length, and not on the batch."""

import functools

import torch
from torch import Tensor

NUM_MASKS = 4096
BABBLE_STREAM = -1


def create_generator(num_frames: int, stream: int) -> torch.Generator:
    """Return a generator seeded by `torch.initial_seed()`, `num_frames` and `stream`, which separates its uses."""
    return torch.Generator().manual_seed(hash((torch.initial_seed(), num_frames, stream)) % 2**32)


def add_babble(features: Tensor, max_gain: float) -> Tensor:
    """Add a time-shifted, zero-mean copy of `(num_frames, hidden_size)` features, with a gain in `[0, max_gain)`."""
    gain, shift = torch.rand(2, generator=create_generator(len(features), BABBLE_STREAM)).tolist()
    shifted = features.roll(round(len(features) * (0.25 + shift / 2)), 0)
    return features.add(shifted - shifted.mean(0), alpha=max_gain * gain)


def sample_mask_indices(num_frames: int, stream: int) -> Tensor:
    """Return `(num_frames,)` mask indices for `apply_dropout`."""
    return torch.randint(NUM_MASKS, (num_frames,), generator=create_generator(num_frames, stream))


def apply_dropout(hidden_states: Tensor, rate: float, mask_indices: Tensor) -> Tensor:
    """Multiply each frame by a precomputed mask: on a CPU, per-element sampling costs more than the matmuls."""
    masks = _create_masks(hidden_states.shape[1], rate, hidden_states.dtype, hidden_states.device)
    return hidden_states * masks.index_select(0, mask_indices.to(hidden_states.device))


@functools.lru_cache(maxsize=8)
def _create_masks(hidden_size: int, rate: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    keep_mask = torch.rand(NUM_MASKS, hidden_size, generator=torch.Generator().manual_seed(0)) >= rate
    return (keep_mask / (1 - rate)).to(device, dtype)
