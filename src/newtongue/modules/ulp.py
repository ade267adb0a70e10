"""PUMA's Universal Language Projection (Oukid et al., Findings of ACL 2026).

Departures from the paper: the output projection is initialized to zero, so that training starts from the
pretrained model, and attention is restricted to each sequence.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from newtongue.backends import Backend
from newtongue.modules.config import UlpConfig
from newtongue.modules.packing import PackedBatch


class UlpBlock(nn.Module):
    """Pre-norm self-attention and SwiGLU, with no biases and no positional encoding."""

    def __init__(self, config: UlpConfig) -> None:
        super().__init__()
        self.num_heads = config.heads
        self.attention_norm = nn.RMSNorm(config.width, eps=1e-6)
        self.qkv_proj = nn.Linear(config.width, 3 * config.width, bias=False)
        self.out_proj = nn.Linear(config.width, config.width, bias=False)
        self.feed_forward_norm = nn.RMSNorm(config.width, eps=1e-6)
        self.gate_up_proj = nn.Linear(config.width, 2 * config.inner, bias=False)
        self.down_proj = nn.Linear(config.inner, config.width, bias=False)

    def forward(self, hidden_states: Tensor, cu_seqlens: Sequence[int], backend: Backend) -> Tensor:
        qkv = self.qkv_proj(self.attention_norm(hidden_states))
        hidden_states = hidden_states + self.out_proj(backend.attention(qkv, cu_seqlens, self.num_heads))
        gate, value = self.gate_up_proj(self.feed_forward_norm(hidden_states)).chunk(2, dim=1)
        return hidden_states + self.down_proj(nn.functional.silu(gate) * value)


class Ulp(nn.Module):
    def __init__(self, hidden_size: int, config: UlpConfig) -> None:
        super().__init__()
        self.input_proj = nn.Linear(hidden_size, config.width, bias=False)
        self.blocks = nn.ModuleList(UlpBlock(config) for _ in range(config.blocks))
        self.norm = nn.RMSNorm(config.width, eps=1e-6)
        self.output_proj = nn.Linear(config.width, hidden_size, bias=False)
        nn.init.zeros_(self.output_proj.weight)

    @property
    def is_trained(self) -> bool:
        """Whether the ULP differs from the identity."""
        return bool(self.output_proj.weight.any())

    def forward(self, batch: PackedBatch, tokens: Sequence[Tensor], backend: Backend) -> PackedBatch:
        """Return the paper's `h + u` for the front-end features `h` in `batch`.

        `tokens` has one language token per sequence, of shape `(1, hidden_size)`, or `(0, hidden_size)` if disabled.
        """
        prefixed = PackedBatch.from_sequences(
            [torch.cat([token.to(features.dtype), features]) for token, features in zip(tokens, batch, strict=True)]
        )
        hidden_states = self.input_proj(prefixed.data).float()
        for block in self.blocks:
            hidden_states = block(hidden_states, prefixed.cu_seqlens, backend)
        outputs = prefixed.with_data(self.output_proj(self.norm(hidden_states)))
        # The token's position covers no audio, so keeping that frame would shift every timestamp.
        updates = [output[len(token) :] for token, output in zip(tokens, outputs, strict=True)]
        return batch.with_data(batch.data + PackedBatch.from_sequences(updates, gap=batch.gap).data)
