"""This process's rank among those that `torchrun` started. Without `torchrun`, the world size is 1."""

import atexit
import os
import time
from collections.abc import Sequence
from datetime import timedelta

# Ranks wait while rank 0 reads a corpus, or while the last transcribes its shard. `torchrun` ends them if one dies.
TIMEOUT = timedelta(days=30)


def get_world_size() -> int:
    return _get_torchrun_variable("WORLD_SIZE", 1)


def get_rank() -> int:
    return _get_torchrun_variable("RANK", 0)


def get_local_rank() -> int:
    return _get_torchrun_variable("LOCAL_RANK", 0)


def shard_items[Item](items: Sequence[Item]) -> Sequence[Item]:
    return items[get_rank() :: get_world_size()]


def init_distributed(use_cuda: bool = False) -> None:
    """Create the default process group, unless there is one rank or the program has already done so."""
    from torch import distributed

    if get_world_size() > 1 and not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if use_cuda else "gloo", timeout=TIMEOUT)
        atexit.register(_destroy_process_group)


def barrier() -> None:
    """Block until every rank has called this."""
    if get_world_size() > 1:
        import torch

        init_distributed()
        torch.distributed.all_reduce(torch.zeros(1))


def _destroy_process_group() -> None:
    from torch import distributed

    # gloo's threads need the GIL to free their last tensors, and abort the process if the interpreter has exited.
    time.sleep(0.5)
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _get_torchrun_variable(name: str, default: int) -> int:
    return int(os.environ[name]) if "TORCHELASTIC_RUN_ID" in os.environ else default
