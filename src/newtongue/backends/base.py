"""The backend interface, implemented in plain PyTorch. The other backends subclass it and fall back to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

# Maps one sequence's unscaled queries, `(num_heads, frames, head_dim)`, to a bias that is added to the scaled
# attention scores and broadcasts to `(num_heads, frames, frames)`. Relative position embeddings need the queries.
type PositionBias = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": nn.functional.gelu,
    "relu": nn.functional.relu,
    "silu": nn.functional.silu,
}


def apply_activation(inputs: Tensor, activation: str | None, residual: Tensor | None = None) -> Tensor:
    """Return `activation(inputs + residual)`, omitting whichever is `None`."""
    if residual is not None:
        inputs = inputs + residual
    return inputs if activation is None else ACTIVATIONS[activation](inputs)


class LinearKernel:
    """A frozen weight and bias, stored in the layout that the device multiplies fastest."""

    def __init__(self, weight: Tensor, bias: Tensor, backend: Backend) -> None:
        self.backend, self.bias = backend, backend.to_device(bias)
        self._weight = self._pack_weight(weight)

    def __call__(self, inputs: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        """Return `activation(inputs @ weight.T + bias + residual)`, of shape `(frames, out_features)`.

        `activation` is a key of `ACTIVATIONS`. `residual` may be overwritten. Subclasses are not differentiable.
        """
        return apply_activation(nn.functional.linear(inputs, self._weight, self.bias), activation, residual)

    def unpack_weight(self) -> Tensor:
        """Return the `(out_features, in_features)` weight, read from the storage that the kernel multiplies by."""
        return self._weight.to_dense()

    @cached_property
    def transposed(self) -> LinearKernel:
        """The kernel for `grad_output @ weight`, built by the first backward pass."""
        weight = self.unpack_weight().T
        return self.backend.linear(weight, torch.zeros(len(weight)))

    def _pack_weight(self, weight: Tensor) -> Tensor:
        return self.backend.to_device(weight).contiguous()


@dataclass(frozen=True)
class Backend:
    """A device, the dtype of activations, and the kernels to use there.

    A network built on a `portable` backend uses only operators that export to ONNX.
    """

    device: torch.device
    dtype: torch.dtype
    portable: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def int8(self) -> bool:
        """Whether large frozen linear layers are quantized. Everything else runs in `dtype`."""
        return False

    @property
    def precision(self) -> str:
        """The number formats in use, for cache keys: for example `float32`, `bf16` or `int7+float32`."""
        return "bf16" if self.dtype == torch.bfloat16 else str(self.dtype).removeprefix("torch.")

    @property
    def batch_frames(self) -> int:
        """The frames per inference batch: enough to saturate the device, and few enough to fit in memory."""
        return 1024 if self.is_cpu else 16_384

    def autocast(self) -> torch.autocast:
        """Return a context in which trainable float32 weights are multiplied in `dtype`."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on `device`, in `dtype`."""
        return tensor.to(self.device, self.dtype)

    def linear(self, weight: Tensor, bias: Tensor) -> LinearKernel:
        """Return the fastest kernel for a frozen `(out_features, in_features)` weight."""
        return LinearKernel(weight, bias, self)

    def attention(
        self, qkv: Tensor, cu_seqlens: Sequence[int], num_heads: int, position_bias: PositionBias | None = None
    ) -> Tensor:
        """Map packed `(frames, 3 * hidden_size)` to `(frames, hidden_size)`, attending within each sequence.

        Frames after `cu_seqlens[-1]` are padding. With no `cu_seqlens`, as in ONNX export, all form one sequence.
        """

        def attend(sequence: Tensor) -> Tensor:
            sequence = sequence.permute(1, 2, 0, 3)
            bias = None if position_bias is None else position_bias(sequence[0]).to(sequence.dtype)
            return self._attend_sequence(sequence, bias).transpose(0, 1).flatten(1)

        qkv = qkv.unflatten(1, (3, num_heads, -1))
        if not cu_seqlens:
            return attend(qkv)
        *sequences, padding = qkv.tensor_split(list(cu_seqlens[1:]))
        outputs = [attend(sequence) for sequence in sequences]
        return torch.cat([*outputs, outputs[0].new_zeros(len(padding), outputs[0].shape[1])])

    def _attend_sequence(self, qkv: Tensor, bias: Tensor | None) -> Tensor:
        """Map `(3, num_heads, frames, head_dim)` to `(num_heads, frames, head_dim)`."""
        query, key, value = qkv[:, None].unbind()
        # The fused CPU kernel takes masks of two or four dimensions only.
        mask = None if bias is None else bias.expand(*query.shape[:-1], query.shape[-2])
        return nn.functional.scaled_dot_product_attention(query, key, value, mask)[0]


PORTABLE_BACKEND = Backend(torch.device("cpu"), torch.float32, portable=True)
