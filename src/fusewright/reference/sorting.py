"""The meaning of the sort and search primitives, in NumPy. Floats arrive as float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.ir.sorting import Search, Sort


def sorting_indices(node: Sort, x: NDArray[Any]) -> NDArray[Any]:
    if not node.order.descending:
        return np.argsort(x, kind="stable")
    backwards = np.argsort(x[..., ::-1], kind="stable")  # equal elements are reversed twice, and so keep their order
    return np.asarray(x.shape[-1] - 1 - backwards)[..., ::-1]


def search(node: Search, rows: NDArray[Any], queries: NDArray[Any]) -> NDArray[Any]:
    length = rows.shape[-1]
    low, high = np.zeros(queries.shape, np.int64), np.full(queries.shape, length)
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        probe = np.take_along_axis(rows, np.minimum(middle, length - 1), -1)
        goes_left = (probe > queries if node.right else probe >= queries) | (low == high)
        low, high = np.where(goes_left, low, middle + 1), np.where(goes_left, middle, high)
    return low
