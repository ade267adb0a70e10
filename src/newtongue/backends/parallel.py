"""Data parallelism over a CPU's cores, and batch splitting when a GPU runs out of memory.

A worker with its own batch keeps the data in its core's cache and never waits at a barrier. Meanwhile the calling
thread can decode audio.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import chain, islice

import torch

from newtongue.backends.base import Backend

# Each worker holds a batch in memory and contends for the GIL. Further cores become the workers' intra-op threads.
MAX_BATCH_WORKERS = 8


def map_batches[Item, Result](
    function: Callable[[list[Item]], Iterable[Result]], batches: Iterable[list[Item]], backend: Backend
) -> Iterator[Result]:
    """Yield the results of `function`, which returns one per item of a batch, in order and without gradients.

    About two batches per worker are in flight. A batch that runs out of memory is halved until it fits.
    """

    def run_batch(batch: list[Item]) -> Sequence[Result]:
        try:
            with torch.no_grad():
                return list(function(batch))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        return [*run_batch(batch[: len(batch) // 2]), *run_batch(batch[len(batch) // 2 :])]

    core_count = torch.get_num_threads() if backend.is_cpu else 1
    worker_count = math.ceil(core_count / math.ceil(core_count / MAX_BATCH_WORKERS))
    batches = iter(batches)
    # Too few batches to keep the workers busy are faster in sequence, each on all cores.
    if len(first_batches := list(islice(batches, worker_count + 1))) <= worker_count:
        yield from chain.from_iterable(map(run_batch, first_batches))
        return
    pending: deque[Future[Sequence[Result]]] = deque()
    try:
        for index, batch in enumerate(chain(first_batches, batches)):
            pending.append(_submit_task(run_batch, batch, index, worker_count))
            while pending and (len(pending) > 2 * worker_count or pending[0].done()):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        _cancel_tasks(pending)


def map_parallel[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function(item)` for each item, computed by `min(cores, len(items))` workers that divide the cores."""
    worker_count = min(torch.get_num_threads(), len(items))
    futures = [_submit_task(function, item, index, worker_count) for index, item in enumerate(items)]
    try:
        return [future.result() for future in futures]
    finally:
        _cancel_tasks(futures)


def _submit_task[Item, Result](
    function: Callable[[Item], Result], item: Item, index: int, worker_count: int
) -> Future[Result]:
    try:
        schedule = _get_schedule(torch.get_num_threads(), worker_count, os.getpid())
        return schedule[index % len(schedule)].submit(function, item)
    except RuntimeError:
        # Executors shut down when the main thread exits, though the calling thread may continue.
        future = Future[Result]()
        future.set_result(function(item))
        return future


def _cancel_tasks[Result](futures: Iterable[Future[Result]]) -> None:
    """Cancel the queued tasks, and wait for the running ones."""
    wait([future for future in futures if not future.cancel()])


@cache
def _get_schedule(core_count: int, worker_count: int, process_id: int) -> list[ThreadPoolExecutor]:
    """Return the executors to submit to in rotation, with one entry per core.

    Leftover cores give some workers an extra thread. Those have a separate executor, so that a task's thread count,
    which can affect rounding, depends only on its index. `process_id` is a cache key: threads do not survive a fork.
    """
    thread_count, leftover = divmod(core_count, worker_count)
    regular = [_create_executor(worker_count - leftover, thread_count)] * (worker_count - leftover)
    larger = [_create_executor(leftover, thread_count + 1)] * leftover if leftover else []
    return (larger + regular) * thread_count + larger


def _create_executor(worker_count: int, thread_count: int) -> ThreadPoolExecutor:
    """Return an executor whose workers are running, each with `thread_count` intra-op threads."""
    executor, barrier = ThreadPoolExecutor(worker_count, "newtongue"), threading.Barrier(worker_count)
    default_thread_count = torch.get_num_threads()

    def initialize_worker(_: int) -> None:
        # A thread adopts the process-wide setting at its first PyTorch call, so that call must come first.
        torch.get_num_threads()
        torch.set_num_threads(thread_count)
        barrier.wait()

    list(executor.map(initialize_worker, range(worker_count)))
    # The workers also changed the process-wide setting that later threads adopt.
    torch.set_num_threads(default_thread_count)
    return executor
