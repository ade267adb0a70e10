"""The optimizer: Muon (Jordan et al. 2024) for the hidden matrices of small networks, and AdamW for the rest.

`torch.optim.Muon` always iterates in bf16, which is very slow where it is emulated, and constructing any
`torch.optim.Optimizer` imports TorchDynamo, which takes seconds. So both updates are applied as functions.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from newtongue.backends import Backend, map_parallel
from newtongue.modules.ctc_head import CtcHead
from newtongue.modules.lora import Lora
from newtongue.modules.ulp import Ulp
from newtongue.training.stage import ParameterGroup

# Adam moves every element at the full rate, so a group with a wide hidden matrix divides it by this.
WIDE_MATRIX_DIVISOR = 5
# Muon's learning rate over AdamW's.
MUON_RATE_RATIO = 10 / 3
MUON_MOMENTUM = 0.9
# On a CPU, orthogonalizing the update of a wider matrix costs more than the step that produced it.
MAX_CPU_MUON_WIDTH = 256
# The odd quintic that moves small singular values toward one in the fewest iterations.
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.775, 2.0315), 5
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class OptimizerConfig:
    """`learning_rate` is AdamW's peak. With `is_plain_adamw`, all parameters get it, whatever their group's scale."""

    learning_rate: float = 6e-3
    betas: tuple[float, float] = (0.9, 0.98)
    weight_decay: float = 0.1
    is_plain_adamw: bool = False


DEFAULT_CONFIG = OptimizerConfig()


class Optimizer:
    """Updates `groups`, whose parameters belong to `modules`. `state` maps `"index.name"` to a tensor."""

    def __init__(
        self,
        modules: Iterable[nn.Module],
        groups: Sequence[ParameterGroup],
        backend: Backend,
        config: OptimizerConfig = DEFAULT_CONFIG,
    ) -> None:
        hidden_matrices = {
            parameter
            for root in modules
            for module in root.modules()
            if isinstance(module, CtcHead | Ulp | Lora)
            for parameter in module.parameters()
            if parameter.ndim == 2 and not config.is_plain_adamw
        }
        self.parameters: list[nn.Parameter] = []
        self.state: dict[str, Tensor] = {}
        self._config, self._dtype, self._is_cpu = config, backend.dtype, backend.is_cpu
        self._muon_rates: dict[int, float] = {}
        self._adam_groups: list[tuple[list[int], float]] = []
        for group in groups:
            adam_indices = []
            rate = config.learning_rate * (1 if config.is_plain_adamw else group.learning_rate_scale)
            for parameter in filter(Tensor.numel, group.parameters):
                if parameter in hidden_matrices and (min(parameter.shape) <= MAX_CPU_MUON_WIDTH or not backend.is_cpu):
                    self._muon_rates[len(self.parameters)] = MUON_RATE_RATIO * rate
                else:
                    adam_indices.append(len(self.parameters))
                self.parameters.append(parameter)
            is_wide = any(self.parameters[index] in hidden_matrices for index in adam_indices)
            self._adam_groups.append((adam_indices, rate / (WIDE_MATRIX_DIVISOR if is_wide else 1)))

    def step(self, loss: Tensor, learning_rate_scale: float) -> bool:
        """Apply and clear the gradients. Return `False`, and change nothing, if they or `loss` are not finite."""
        is_finite = bool((nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM) + loss).isfinite())
        if is_finite:
            rates = [(index, rate * learning_rate_scale) for index, rate in self._muon_rates.items()]
            if self._is_cpu and rates:
                map_parallel(self._apply_muon, rates)
            else:
                list(map(self._apply_muon, rates))
            for indices, rate in self._adam_groups:
                self._apply_adamw(indices, rate * learning_rate_scale)
        self.zero_grad()
        return is_finite

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.state = {key: tensor.to(self.parameters[0].device, copy=True) for key, tensor in state.items()}

    def _get_state(self, index: int, name: str) -> Tensor:
        if (key := f"{index}.{name}") not in self.state:
            parameter = self.parameters[index]
            self.state[key] = parameter.new_zeros(()) if name == "step" else torch.zeros_like(parameter)
        return self.state[key]

    @torch.no_grad()
    def _apply_muon(self, index_and_rate: tuple[int, float]) -> None:
        index, rate = index_and_rate
        if (gradient := (matrix := self.parameters[index]).grad) is None:
            return
        momentum = self._get_state(index, "momentum").lerp_(gradient, 1 - MUON_MOMENTUM)
        update = _orthogonalize(gradient.lerp(momentum, MUON_MOMENTUM).to(self._dtype))
        matrix.mul_(1 - rate * self._config.weight_decay)
        matrix.add_(update, alpha=-rate * max(1, len(matrix) / matrix.shape[1]) ** 0.5)

    @torch.no_grad()
    def _apply_adamw(self, indices: Sequence[int], rate: float) -> None:
        gradients = {index: gradient for index in indices if (gradient := self.parameters[index].grad) is not None}
        means, variances, steps = (
            [self._get_state(index, name) for index in gradients] for name in ("mean", "variance", "step")
        )
        parameters: list[Tensor] = [self.parameters[index] for index in gradients]
        adamw(
            parameters,
            list(gradients.values()),
            means,
            variances,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            lr=rate,
            weight_decay=self._config.weight_decay,
            eps=1e-8,
            maximize=False,
        )


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved close to one, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    if matrix.dtype == torch.float32 and matrix.shape[1] >= 2 * len(matrix):
        return _compute_orthogonalizer(matrix @ matrix.T) @ matrix
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def _compute_orthogonalizer(gram: Tensor) -> Tensor:
    """Return the product of the Newton-Schulz factors for a matrix with this Gram matrix.

    This needs no product with the wide matrix, but squares its condition number, which bf16 cannot afford.
    """
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    factors: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic))
        factors[-1].diagonal().add_(linear)
    return reduce(torch.mm, factors)
