"""Windows over an array's last axes, as pooling and resampling have them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ops import casts, indexing, views
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import add, clip, maximum, minimum

#: Up to this many elements, a window is unrolled, and pooling fuses as a pointwise op does.
_MOST_UNROLLED = 16
_REDUCTIONS: dict[Any, Callable[..., Array]] = {add: reduce.sum, maximum: reduce.max, minimum: reduce.min}


class Taps(NamedTuple):
    """The elements of each window: unrolled one by one, or laid along extra axes (`spare`), which are reduced."""

    shape: tuple[Any, ...]
    own: list[Array]  # the result's coordinates along the pooled axes
    offsets: list[Sequence[Any]]
    spare: tuple[int, ...]

    def read(self, x: Array, places: Sequence[Array]) -> Array:
        batch = x.ndim - len(places)
        safe = (
            views.expanded(clip(place, 0, n - 1), self.shape) for place, n in zip(places, x.shape[batch:], strict=True)
        )
        return indexing.gather(x, [*(iota(self.shape, axis) for axis in range(batch)), *safe], self.shape)

    def fold(self, combine: Callable[..., Array], values: Sequence[Array]) -> Array:
        if not self.spare:
            return views.expanded(functools.reduce(combine, values), self.shape)
        return _REDUCTIONS[combine](views.expanded(values[0], self.shape), self.spare, keepdims=True)

    def result(self, x: Array) -> Array:
        return views.squeeze(x, self.spare)


def taps_of(x: Array, lengths: Sequence[int], counts: Sequence[int]) -> Taps:
    unrolled, batch = math.prod(counts) <= _MOST_UNROLLED, x.ndim - len(lengths)
    shape = views.as_extents((*x.shape[:batch], *lengths, *(() if unrolled else counts)))
    places = [iota(views.with_item([1] * len(shape), axis, shape[axis]), axis) for axis in range(batch, len(shape))]
    if (math.prod(x.shape[batch:]) + max(counts)) * math.prod(lengths) < 2**30:  # every product of coordinates fits
        places = [casts.convert(place, dt.int32) for place in places]
    offsets: list[Any] = list(itertools.product(*map(range, counts))) if unrolled else [places[len(lengths) :]]
    return Taps(shape, places[: len(lengths)], offsets, tuple(range(x.ndim, len(shape))))
