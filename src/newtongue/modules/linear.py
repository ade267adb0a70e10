"""Layers with frozen weights."""

from typing import Any

import torch
from torch import Tensor, nn

from newtongue.backends import Backend, LinearKernel, apply_activation
from newtongue.backends.base import ACTIVATIONS


class FrozenLinear(nn.Module):
    """A linear layer and an optional activation (`gelu`, `relu` or `silu`), differentiable in its inputs only.

    The weight exists only in the kernel's packed form. `state_dict` unpacks it, with any quantization error.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, backend: Backend, activation: str | None = None) -> None:
        super().__init__()
        if activation is not None and activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")
        self.activation, self.dtype = activation, backend.dtype
        self.out_features, self.in_features = weight.shape
        self.kernel = backend.linear(weight, torch.zeros(len(weight)) if bias is None else bias)

    def forward(self, hidden_states: Tensor, residual: Tensor | None = None) -> Tensor:
        """Map `(frames, inputs)` to `(frames, outputs)`.

        `residual` is added before the activation, and may be overwritten.
        """
        hidden_states = hidden_states.to(self.dtype)
        if residual is not None:
            residual = residual.to(self.dtype)
        if hidden_states.requires_grad or (residual is not None and residual.requires_grad):
            return apply_activation(_LinearFunction.apply(hidden_states, self.kernel), self.activation, residual)
        return self.kernel(hidden_states, self.activation, residual)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.kernel.unpack_weight().detach()
        destination[f"{prefix}bias"] = self.kernel.bias.detach()


class FrozenNorm(nn.Module):
    """A LayerNorm whose output has the backend's dtype, also under autocast."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, backend: Backend, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.register_buffer("weight", backend.to_device(weight))
        self.register_buffer("bias", backend.to_device(bias))

    def forward(self, hidden_states: Tensor) -> Tensor:
        normalized = nn.functional.layer_norm(hidden_states, self.weight.shape, self.weight, self.bias, self.eps)
        return normalized.to(self.weight.dtype)


class _LinearFunction(torch.autograd.Function):
    """Supplies the input gradient, which operators on prepacked weights lack."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, kernel: LinearKernel) -> Tensor:
        ctx.kernel = kernel
        return kernel(hidden_states)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return ctx.kernel.transposed(grad_outputs[0]), None


def count_weights(module: nn.Module) -> int:
    """Return the number of elements in the parameters, buffers and `FrozenLinear` layers of `module`."""
    layers = [layer for layer in module.modules() if isinstance(layer, FrozenLinear)]
    packed_count = sum(layer.out_features * (layer.in_features + 1) for layer in layers)
    return packed_count + sum(tensor.numel() for tensor in (*module.buffers(), *module.parameters()))
