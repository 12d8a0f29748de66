"""Weighted sums of a few neighbours along one axis, which are products with a banded matrix."""

import functools
from collections.abc import Callable
from typing import Any

from fusewright.fusion.layouts import KEEPS_ORDER
from fusewright.fusion.storage import STENCIL_OPERAND
from fusewright.ir import dtypes as dt
from fusewright.ir.nodes import Copy
from fusewright.ops import casts, indexing, views
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import add
from fusewright.torch.lowering.registry import Unsupported

#: Up to this many taps, a sum is unrolled and fuses as a pointwise op does. A longer one is a reduction.
MOST_UNROLLED = 8
_LONGEST = 2**30


def positions(length: Any) -> Array:
    """0, 1, 2, ... as int32, whose arithmetic is cheaper on a GPU."""
    if length > _LONGEST:
        raise Unsupported(f"one of its axes has more than {_LONGEST} elements.")
    return casts.convert(iota(views.as_extents(length), 0), dt.int32)


def as_position(whole: Array) -> Array:
    """Whole floats from 0 up to 2**23, as int32.

    Adding 2**23 puts them in the mantissa. A cast would saturate, and a GPU's compiler does that with branches, which
    keep it from sharing one position among several loads.
    """
    return casts.bitcast(casts.convert(whole, dt.float32) + 2**23, dt.int32) & (2**23 - 1)


def stored(x: Array) -> Array:
    """x, computed once by a kernel of its own."""
    return Array(Copy((x.node,), x.extents, x.dtype, STENCIL_OPERAND))


def spread(table: Array, axis: int, rank: int) -> Array:
    """Reshapes an array so that it broadcasts against one of this rank, with its first axis at `axis`."""
    return views.reshaped(table, (*[1] * axis, *table.extents, *[1] * (rank - axis - table.ndim)))


def picked(x: Array, axis: int, *places: Array) -> Array:
    """Gathers along the axes from `axis` on, one for each of the `places`, which are in range and of one shape.

    The axes of the places replace those.
    """
    given = views.broadcast_together(places, "a gather")
    rank, after = given[0].ndim, axis + len(given)
    shape = (*x.extents[:axis], *given[0].extents, *x.extents[after:])
    chosen = [views.expanded(spread(place, axis, len(shape)), shape) for place in given]
    if rank >= len(given):  # with axes of length 1 for the extra ones, x's order in memory can be the result's
        x = views.expand_dims(x, tuple(range(after, axis + rank)))
        x = Array(Copy((x.node,), x.extents, x.dtype, KEEPS_ORDER))
        chosen += [views.expanded(casts.convert(0, dt.int32), shape)] * (rank - len(given))
    own = [iota(shape, other) for other in range(len(shape))]
    return indexing.gather(x, [*own[:axis], *chosen, *own[axis + rank :]], shape)


def summed(count: Any, axis: int, term: Callable[[Any], Array]) -> Array:
    """The sum of `term(tap)` over `count` taps.

    A tap is an int, or else a column of all the taps. The term then has one more axis, at `axis`.
    """
    if count <= MOST_UNROLLED:
        return functools.reduce(add, map(term, range(count)))
    return reduce.sum(term(positions(count)[:, None]), axis)
