"""Finds the problems of a grouped GEMM that are one grouped matmul, as a mixture of experts' are.

Their A, C and D are consecutive runs of one array's rows, and their B are evenly spaced matrices of one shape.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.cutlass import _arguments
from fusewright.runtime.memory import Layout
from fusewright.system.bounded import BoundedCache

#: The views of this many lists of problems are remembered, each with its ends on the device.
_MOST_REMEMBERED = 64


class _View(NamedTuple):
    """An array that begins where the list's array number `first` does."""

    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, arrays: Sequence[Any]) -> Any:
        x = arrays[self.first]
        if isinstance(x, np.ndarray):
            return np.lib.stride_tricks.as_strided(x, self.shape, [stride * x.itemsize for stride in self.strides])
        return x.as_strided(self.shape, self.strides)


_found: BoundedCache[object, tuple[list[_View], Any] | tuple[()]] = BoundedCache(_MOST_REMEMBERED)


def _is_at(array: Any, layout: Layout, address: int) -> bool:
    own = _arguments.layout(array)
    return own._replace(alignment=layout.alignment) == layout and _arguments.identity(array)[1] == address


def _as_rows(arrays: Sequence[Any], counts: Sequence[int]) -> _View | None:
    first = next(position for position, count in enumerate(counts) if count)
    layout, address = _arguments.layout(arrays[first]), _arguments.identity(arrays[first])[1]
    for array, count in zip(arrays, counts, strict=True):
        part = layout._replace(shape=(count, layout.shape[1]))
        if not (_is_at(array, part, address) if count else tuple(array.shape) == part.shape):
            return None
        address += count * layout.strides[0] * layout.dtype.itemsize
    return _View(first, (sum(counts), layout.shape[1]), layout.strides)


def _as_batch(arrays: Sequence[Any]) -> _View | None:
    layout, (first, second) = _arguments.layout(arrays[0]), (_arguments.identity(x)[1] for x in arrays[:2])
    stride, rest = divmod(second - first, layout.dtype.itemsize)
    is_even = all(_is_at(x, layout, first + at * (second - first)) for at, x in enumerate(arrays))
    return (
        _View(0, (len(arrays), *layout.shape), (stride, *layout.strides)) if is_even and stride >= 0 == rest else None
    )


def _views(A: Sequence[Any], B: Sequence[Any], *others: Sequence[Any]) -> tuple[list[_View], Any] | None:
    arrays = list(itertools.chain(A, B, *others))
    if {_arguments.framework(x) for x in arrays} not in ({"PyTorch"}, {"NumPy"}) or any(x.ndim != 2 for x in arrays):
        return None
    counts = [x.shape[0] for x in A]
    if len(counts) < 2 or not any(counts):
        return None
    views = [_as_rows(A, counts), _as_batch(B), *(_as_rows(x, counts) for x in others)]
    if None in views:
        return None
    ends = np.cumsum(counts)
    if not isinstance(A[0], np.ndarray):
        import torch

        ends = torch.from_numpy(ends).to(A[0].device)
    return list(filter(None, views)), ends


def joined(calls: Sequence[tuple[Any, ...]]) -> tuple[Any, ...] | None:
    """The one call that does the work of all of these, with the groups' ends as its last argument. Or else None."""
    if not calls or any(_arguments.is_copied(x) for call in calls for x in call[:4]):
        return None
    lists = {at: [call[at] for call in calls] for at in range(4) if calls[0][at] is not None}  # of A, B, C and D
    key = tuple(tuple(map(_arguments.identity, arrays)) for arrays in lists.values())
    found = _found.get(key)
    if found is None:
        found = _found.store(key, _views(*lists.values()) or ())
    if not found:
        return None
    views, ends = found
    try:
        whole = {at: view.of(arrays) for (at, arrays), view in zip(lists.items(), views, strict=True)}
    except RuntimeError:  # the tensors are neighbours in memory, but PyTorch allocated them separately
        return None
    return *(whole.get(at, argument) for at, argument in enumerate(calls[0])), ends
