"""Lamer-SSL's layer-aware mixture of LoRA experts (Xu et al. 2026, arXiv 2602.12746). One expert is plain LoRA.

Departures from the paper: a layer's two projections share one router, and `B` is initialized to zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from newtongue.config import MAX_COUNTS
from newtongue.modules.config import ExpertConfig
from newtongue.modules.linear import FrozenLinear
from newtongue.modules.packing import PackedBatch


@dataclass(frozen=True)
class Routing:
    """One layer's router softmax and top-K gate weights, both `(num_frames, num_experts)`."""

    probabilities: Tensor
    gates: Tensor
    layer_index: int = 0

    @property
    def expert_fractions(self) -> Tensor:
        """The fraction of frames routed to each expert. The fractions sum to K."""
        return (self.gates > 0).float().mean(0)


def compute_balance_loss(
    routings: Sequence[Routing], num_layers: int, all_reduce: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> Tensor:
    """Return the load-balancing loss, averaged over layers: K for uniform routing, `num_experts` at full collapse.

    If `routings` covers one shard of a batch, `all_reduce` must sum a tensor over the shards in place. The shards'
    losses then sum to the loss of the batch.
    """
    # Per layer: the frame count of each expert, and the total frame count in the last column.
    counts = torch.zeros(num_layers, MAX_COUNTS["experts"] + 1)
    for routing in routings:
        counts[routing.layer_index, : routing.gates.shape[1]] += (routing.gates > 0).sum(0).cpu()
        counts[routing.layer_index, -1] += len(routing.gates)
    total_frames = all_reduce(counts)[:, -1:]
    weights = counts / total_frames.square() / total_frames.count_nonzero()
    probability_sums = [(routing.layer_index, routing.probabilities.sum(0).cpu()) for routing in routings]
    return sum((len(sums) * sums @ weights[index, : len(sums)] for index, sums in probability_sums), torch.zeros(()))


class Lora(nn.Module):
    """All experts of one linear layer, fused into one pair of matrices. `total_rank` is `num_experts * rank`."""

    def __init__(self, in_features: int, out_features: int, total_rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(total_rank, in_features) * (3 * in_features) ** -0.5)
        self.up = nn.Parameter(torch.zeros(total_rank, out_features))

    def forward(self, hidden_states: Tensor, base_layer: FrozenLinear, gates: Tensor) -> Tensor:
        """Return the output of `base_layer` with the update applied. `gates` is `(total_frames, num_experts, 1)`."""
        low_rank = nn.functional.linear(hidden_states, self.down).unflatten(1, (gates.shape[1], -1))
        return base_layer(hidden_states, (low_rank * gates.to(low_rank.dtype)).flatten(1) @ self.up)


class MoeLoraLayer(nn.Module):
    """The router of one encoder layer, and the experts of that layer's two feed-forward projections."""

    def __init__(
        self, hidden_size: int, intermediate_size: int, num_experts: int, config: ExpertConfig, layer_index: int = 0
    ) -> None:
        super().__init__()
        self.top_k, self.layer_index = min(config.top, num_experts), layer_index
        self.router = nn.Parameter(torch.randn(num_experts, hidden_size) * (3 * hidden_size) ** -0.5)
        self.fc1 = Lora(hidden_size, intermediate_size, num_experts * config.rank)
        self.fc2 = Lora(intermediate_size, hidden_size, num_experts * config.rank)

    def compute_routing(self, hidden_states: Tensor) -> Routing:
        logits = nn.functional.linear(hidden_states, self.router).float()
        top_logits, top_indices = logits.topk(self.top_k, 1)
        return Routing(logits.softmax(1), torch.zeros_like(logits).scatter(1, top_indices, top_logits.softmax(1)))

    def forward(
        self, base_fc1: FrozenLinear, base_fc2: FrozenLinear, batch: PackedBatch, routings: list[Routing] | None = None
    ) -> Tensor:
        """Return the adapted feed-forward output, and append the routing of the non-padding frames to `routings`."""
        routing = self.compute_routing(batch.data)
        if routings is not None:
            probabilities, gates = (
                torch.cat(list(batch.with_data(tensor))) for tensor in (routing.probabilities, routing.gates)
            )
            routings.append(Routing(probabilities, gates, self.layer_index))
        gates = routing.gates[:, :, None]
        return self.fc2(self.fc1(batch.data, base_fc1, gates), base_fc2, gates)


class MoeLora(nn.Module):
    """One `MoeLoraLayer` for each of the first `len(config.allocation)` encoder layers."""

    def __init__(self, hidden_size: int, intermediate_size: int, config: ExpertConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(
            MoeLoraLayer(hidden_size, intermediate_size, num_experts, config, index)
            for index, num_experts in enumerate(config.allocation)
        )

    @property
    def is_trained(self) -> bool:
        """Whether any expert's update is nonzero."""
        return any(module.up.any() for module in self.modules() if isinstance(module, Lora))

    def count_active_parameters(self) -> int:
        """Return the number of parameters that one frame uses: the routers, and K experts per layer."""
        return sum(
            layer.router.numel()
            + 2 * layer.top_k * self.config.rank * (layer.fc1.down.shape[1] + layer.fc1.up.shape[1])
            for layer in self.layers
            if isinstance(layer, MoeLoraLayer)
        )
