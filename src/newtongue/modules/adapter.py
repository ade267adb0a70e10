"""The per-language adapter of MMS (Pratap et al. 2023), which follows every encoder layer."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

BOTTLENECK_SIZE = 16


class Adapter(nn.Module):
    """A residual bottleneck MLP, initialized to the identity. The attribute names are those of MMS checkpoints."""

    def __init__(self, hidden_size: int, bottleneck_size: int = BOTTLENECK_SIZE) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(hidden_size)
        self.linear_1 = nn.Linear(hidden_size, bottleneck_size)
        self.linear_2 = nn.Linear(bottleneck_size, hidden_size)
        nn.init.zeros_(self.linear_2.weight)
        nn.init.zeros_(self.linear_2.bias)

    @property
    def is_trained(self) -> bool:
        """Whether the adapter differs from the identity."""
        return any(parameter.any() for parameter in self.linear_2.parameters())

    def forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states + self.linear_2(self.linear_1(self.norm(hidden_states)).relu())


def load_pretrained_adapters(loaders: Mapping[str, Callable[[], Tensor]]) -> nn.ModuleList:
    """Return the frozen adapters in a checkpoint's tensors: one per layer for MMS, and none for other backbones."""
    adapters = nn.ModuleList()
    while (prefix := f"layers.{len(adapters)}.adapter_layer.") + "linear_1.weight" in loaders:
        adapter = Adapter(*loaders[prefix + "linear_2.weight"]().shape)
        adapter.load_state_dict({name: loaders[prefix + name]() for name in adapter.state_dict()})
        adapters.append(adapter)
    return adapters.requires_grad_(False)
