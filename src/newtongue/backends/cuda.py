"""The CUDA backend: variable-length attention, and batches sized by the free memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from newtongue.backends.base import Backend, PositionBias

# An upper bound on the inference memory per frame, set by the widest front ends.
BYTES_PER_FRAME = 2**19
MIN_BATCH_FRAMES = 1024
MAX_BATCH_FRAMES = 65_536


@dataclass(frozen=True)
class CudaBackend(Backend):
    @cached_property
    def batch_frames(self) -> int:
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return min(max(free_bytes // BYTES_PER_FRAME, MIN_BATCH_FRAMES), MAX_BATCH_FRAMES)

    def attention(
        self, qkv: Tensor, cu_seqlens: Sequence[int], num_heads: int, position_bias: PositionBias | None = None
    ) -> Tensor:
        head_dim = qkv.shape[1] // (3 * num_heads)
        # The variable-length kernel supports none of these.
        if qkv.dtype != torch.bfloat16 or head_dim % 8 != 0 or position_bias is not None:
            return super().attention(qkv, cu_seqlens, num_heads, position_bias)
        from torch.nn.attention.varlen import varlen_attn

        # The padding becomes one more sequence, so that every output frame is initialized.
        boundaries = sorted({0, *cu_seqlens, len(qkv)})
        max_length = max(end - start for start, end in pairwise(boundaries))
        offsets = torch.tensor(boundaries, dtype=torch.int32, device=qkv.device)
        query, key, value = qkv.unflatten(1, (3, num_heads, head_dim)).unbind(1)
        output = varlen_attn(query, key, value, offsets, offsets, max_length, max_length)
        assert isinstance(output, Tensor)
        return output.flatten(1)
