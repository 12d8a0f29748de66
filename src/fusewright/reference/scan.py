"""A scan for the reference, by doubling: after each step, an element combines twice as many of those before it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusewright.ir.scan import ScanSpec

Arrays: TypeAlias = Sequence[NDArray[Any]]


def by_doubling(spec: ScanSpec, arrays: Arrays, combine: Callable[[Arrays, Arrays], Arrays]) -> Arrays:
    results = [x.copy() for x in arrays]
    in_order = [np.moveaxis(x, spec.axis, 0)[:: -1 if spec.reverse else 1] for x in results]
    for gap in (1 << bit for bit in range((len(in_order[0]) - 1).bit_length())):
        combined = [np.array(x) for x in combine([x[:-gap] for x in in_order], [x[gap:] for x in in_order])]
        for x, new in zip(in_order, combined, strict=True):
            x[gap:] = new
    return results
