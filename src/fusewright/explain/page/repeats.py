"""Finds the stretches of a list that repeat, as a model's layers do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
_LONGEST = 256


def _count(items: Sequence[T], start: int, period: int) -> int:
    end = start + period
    while end < len(items) and items[end] == items[end - period]:
        end += 1
    return (end - start) // period


def folded(items: Sequence[T]) -> Iterator[tuple[Sequence[T], int]]:
    """The list as stretches, each with its count of repeats. At each place, it takes the one that folds most items."""
    start = 0
    while start < len(items):
        periods = range(1, max(1, min(_LONGEST, (len(items) - start) // 2)) + 1)
        counts = {period: _count(items, start, period) for period in periods}
        period = max(counts, key=lambda period: period * (counts[period] - 1))
        yield items[start : start + period], counts[period]
        start += period * counts[period]
