"""The meaning of a scatter with a reduction, and of a segmented reduction."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusewright.ir.graph import constant_value
from fusewright.ir.scatter import ScatterReduce, SegmentReduce, identity
from fusewright.ops.pointwise import PRIMITIVES

Values: TypeAlias = NDArray[Any]


def _combined_at(mode: str, old: Values, keys: Values, values: Values) -> Values:
    """Combines each value with the element at its flat position. Those of one position are combined pairwise."""
    combine, order, result = PRIMITIVES[mode].reference, np.argsort(keys, kind="stable"), old.astype(values.dtype)
    keys, values, result = keys[order], values[order], result.flatten()
    ranks = np.arange(len(keys)) - np.searchsorted(keys, keys)
    while ranks.any():
        is_left = ranks % 2 == 0
        right = np.flatnonzero(~is_left)
        values[right - 1] = combine(values[right - 1], values[right])
        keys, values, ranks = keys[is_left], values[is_left], ranks[is_left] // 2
    result[keys] = combine(result[keys], values)
    return result.reshape(old.shape)


def data_count(node: ScatterReduce | SegmentReduce) -> int:
    """How many of the node's first arguments are combined. The others say where."""
    return 2 if isinstance(node, ScatterReduce) else 1


def combined(node: ScatterReduce | SegmentReduce, args: Sequence[Values], mode: str) -> Values:
    """The node's result in this mode, in the dtype of its values."""
    if isinstance(node, ScatterReduce):
        old, values, mask, *coordinates = args
        keys = np.broadcast_to(np.ravel_multi_index(coordinates, old.shape) if coordinates else 0, mask.shape)
        return _combined_at(mode, old, keys[mask], values[mask])
    values, starts, ends = args
    outer, rows, inner = np.broadcast_arrays(*np.indices(values.shape, sparse=True))
    segments = np.maximum(np.searchsorted(starts, rows, side="right") - 1, 0)
    mask = (starts[segments] <= rows) & (rows < ends[segments])
    old = np.full((len(values), len(starts), values.shape[2]), constant_value(identity(mode, node.dtype)))
    return _combined_at(mode, old, np.ravel_multi_index((outer, segments, inner), old.shape)[mask], values[mask])
