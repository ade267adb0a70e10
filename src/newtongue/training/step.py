"""One optimizer step, whose update is the same however the batch is divided among ranks, threads or micro-batches."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from newtongue.backends import map_parallel
from newtongue.distributed import get_rank, get_world_size
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.lora import MoeLoraLayer, Routing, compute_balance_loss
from newtongue.training.data.example import Example
from newtongue.training.optim import Optimizer
from newtongue.training.parallel import all_reduce_sum
from newtongue.training.tasks import Step, Task

logger = logging.getLogger(__name__)

# Threads share the GIL, so further cores go to each shard's matrix products.
MAX_THREAD_SHARDS = 4


@dataclass
class StepRunner:
    """`micro_batch_count` doubles whenever the GPU runs out of memory."""

    model: MultilingualCtcModel
    task: Task
    optimizer: Optimizer
    balance_loss_weight: float
    micro_batch_count: int = 1

    def __call__(self, step: Step) -> bool:
        """Return whether the update was finite, and therefore applied."""
        torch.manual_seed(step.seed)
        self.set_training(True)
        if (shard_count := min(self._max_thread_shards, len(step.batch))) > 1:
            return self.optimizer.step(self._backward_in_threads(step, shard_count), step.learning_rate_scale)
        examples = self._split_evenly(step.batch, get_world_size())[get_rank()]
        while True:
            try:
                batches = self._split_evenly(examples, min(self.micro_batch_count, len(examples) or 1))
                loss = torch.stack([self._backward(step, batch, len(batches)) for batch in batches]).sum()
                return self.optimizer.step(all_reduce_sum(loss), step.learning_rate_scale)
            except torch.OutOfMemoryError:
                if self.micro_batch_count >= len(examples) or get_world_size() > 1:
                    raise
            self.optimizer.zero_grad()
            self.micro_batch_count *= 2
            logger.warning("the GPU ran out of memory, so each batch is now %d micro-batches", self.micro_batch_count)

    def set_training(self, is_training: bool) -> None:
        for part in self.model.parts.values():
            part.train(is_training).requires_grad_(False)
        for parameter in self.optimizer.parameters:
            parameter.requires_grad_(is_training)

    def _split_evenly(self, examples: Sequence[Example], count: int) -> list[list[Example]]:
        """Assign each example, largest first, to the smallest of `count` shards."""
        get_size = self.task.count_targets
        shards: list[list[Example]] = [[] for _ in range(count)]
        for example in sorted(examples, key=get_size, reverse=True):
            min(shards, key=lambda shard: sum(map(get_size, shard))).append(example)
        return shards

    def _backward_in_threads(self, step: Step, shard_count: int) -> Tensor:
        """Run a pass per shard concurrently, and return the loss.

        Much of a pass can use only one core. Independent passes also never wait for each other inside an operator,
        which is what makes one pass on all cores several times slower beside another busy process.
        """
        parameters = self.optimizer.parameters

        def compute_gradients(examples: list[Example]) -> tuple[Tensor, Sequence[Tensor | None]]:
            loss = self._compute_loss(step, examples, shard_count)
            return loss.detach(), torch.autograd.grad(loss, parameters, allow_unused=True)

        shards = self._split_evenly(step.batch, shard_count)
        losses, gradients = zip(*map_parallel(compute_gradients, shards), strict=True)
        for parameter, *shard_gradients in zip(parameters, *gradients, strict=True):
            if used := [gradient for gradient in shard_gradients if gradient is not None]:
                parameter.grad = sum(used[1:], used[0]).contiguous()
        return torch.stack(losses).sum()

    def _backward(self, step: Step, examples: Sequence[Example], shard_count: int) -> Tensor:
        loss = self._synchronized_parameters(partial(self._compute_loss, step, examples, shard_count))
        # DistributedDataParallel averages the ranks' gradients, and the update needs their sum.
        (loss * get_world_size()).backward()
        return loss.detach()

    def _compute_loss(self, step: Step, examples: Sequence[Example], shard_count: int) -> Tensor:
        routings: list[Routing] = []
        if examples:
            loss = self.task.compute_loss(examples, routings, step) / sum(map(self.task.count_targets, step.batch))
        else:
            # A rank with no example must still take part in the backward pass.
            loss = 0 * self.task.compute_loss(step.batch[:1], [], step)
        if not self._uses_balance_loss:
            return loss
        balance_loss = compute_balance_loss(routings, self.model.backbone.num_layers, all_reduce_sum)
        return loss + self.balance_loss_weight / shard_count * balance_loss

    @cached_property
    def _uses_balance_loss(self) -> bool:
        """Whether a router with more than one expert is trained."""
        modules = (module for experts in self.model.experts.values() for module in experts.modules())
        routers = {module.router for module in modules if isinstance(module, MoeLoraLayer) and len(module.router) > 1}
        return self.balance_loss_weight > 0 and not routers.isdisjoint(self.optimizer.parameters)

    @cached_property
    def _max_thread_shards(self) -> int:
        """One if the batch cannot be divided among threads. The balance loss needs it whole."""
        is_divided = get_world_size() > 1 or self.micro_batch_count > 1
        if not self.model.backbone.backend.is_cpu or is_divided or self._uses_balance_loss:
            return 1
        return min(torch.get_num_threads(), MAX_THREAD_SHARDS)

    @cached_property
    def _synchronized_parameters(self) -> nn.Module:
        module = _ParameterModule(self.optimizer.parameters)
        if get_world_size() == 1:
            return module
        # A language's own parameters are unused on a rank that has none of its examples.
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)


class _ParameterModule(nn.Module):
    """Presents parameters and a loss function as the one module that DistributedDataParallel requires."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()
