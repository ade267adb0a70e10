"""Overlap queries on time intervals."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import Protocol


class Interval(Protocol):
    @property
    def start(self) -> float: ...

    @property
    def end(self) -> float: ...


class IntervalIndex[T: Interval]:
    """Finds the items that overlap an interval, by binary search."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = sorted(items, key=lambda item: item.start)
        self._max_ends = list(accumulate((item.end for item in self._items), max))

    def find_overlapping(self, interval: Interval) -> list[T]:
        """Return the items that share any time with `interval`, ordered by start."""
        first = bisect_left(self._max_ends, interval.start)
        last = bisect_left(self._items, interval.end, key=lambda item: item.start)
        return [item for item in self._items[first:last] if item.end > interval.start]

    def find_matching(self, interval: Interval) -> list[T]:
        """Return the items whose overlap with `interval` is more than half of the shorter of the two."""
        return [
            item
            for item in self.find_overlapping(interval)
            if 2 * (min(item.end, interval.end) - max(item.start, interval.start))
            > min(item.end - item.start, interval.end - interval.start)
        ]


def has_same_times(first: Interval, second: Interval) -> bool:
    """Return whether two intervals are equal at ELAN's resolution of 1 ms."""
    return abs(first.start - second.start) < 0.0015 and abs(first.end - second.end) < 0.0015
