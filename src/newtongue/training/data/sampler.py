"""Sampling multilingual batches."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

from newtongue.modules.packing import batch_by_size
from newtongue.training.data.example import Example


def compute_sampling_weights(frame_counts: Mapping[str, int], total: float = 1.0) -> dict[str, float]:
    """Return each language's fraction of the sampled frames. The square root upsamples small languages."""
    roots = {language: count**0.5 for language, count in frame_counts.items()}
    return {language: total * root / sum(roots.values()) for language, root in roots.items()}


def sample_batches(
    pools: Mapping[str, Sequence[Example]],
    weights: Mapping[str, float],
    count_frames: Callable[[Example], int],
    batch_frames: int,
    seed: str,
    group_size: int = 1,
) -> Iterator[list[Example]]:
    """Yield batches without end, always drawing from the language that is furthest below its weight.

    Examples are drawn `group_size` at a time with similar lengths, so that a batch divides evenly into shards.
    """
    generator = random.Random(seed)

    def count_group_frames(group: list[Example]) -> int:
        return sum(map(count_frames, group))

    def create_epoch(pool: Sequence[Example]) -> list[list[Example]]:
        examples = sorted(generator.sample(pool, len(pool)), key=count_frames)
        groups = [examples[start : start + group_size] for start in range(0, len(examples), group_size)]
        return generator.sample(groups, len(groups))

    def iter_groups() -> Iterator[list[Example]]:
        sampled_frames = dict.fromkeys(pools, 0)
        queues: dict[str, list[list[Example]]] = {language: [] for language in pools}
        while True:
            language = min(sampled_frames, key=lambda language: sampled_frames[language] / weights[language])
            queues[language] = queues[language] or create_epoch(pools[language])
            group = queues[language].pop()
            sampled_frames[language] += count_group_frames(group)
            yield group

    return (list(chain(*batch)) for batch in batch_by_size(iter_groups(), count_group_frames, batch_frames))


def interleave[Item](iterables: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """Yield round-robin, so that any prefix covers all of `iterables`."""
    iterators = list(map(iter, iterables))
    while items := [item for iterator in iterators for item in islice(iterator, 1)]:
        yield from items
