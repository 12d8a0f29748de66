"""The meaning of matmul and conv. Padding is zeros, which are multiplied like any other element."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.ir.nodes import Conv, Convolution, Matmul

Values = NDArray[Any]


def _grouped(by: str, a: Values, b: Values, ends: Values, shape: tuple[int, ...]) -> Values:
    result = np.zeros(shape, a.dtype)
    for group, run in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
        if by == "rows":
            result[run] = a[run] @ b[group]
        else:
            result[group] = a[:, run] @ b[run]
    return result


def _convolved(spec: Convolution, a: Values, b: Values, shape: tuple[int, ...]) -> Values:
    """Convolves one filter tap at a time, on an input with a wide border of zeros."""
    result = np.zeros(shape, a.dtype)
    x, w, y = {"output": (a, b, result), "input": (result, b, a), "weight": (b, result, a)}[spec.makes]
    reaches = [taps * dilation for taps, dilation in zip(w.shape[2:], spec.dilations, strict=True)]
    margins = reaches if spec.makes == "input" else [0] * len(reaches)  # every input meets every tap of its phase
    y = np.pad(y, [(0, 0), (0, 0), *((margin, margin) for margin in margins)])
    starts = [
        before + margin * stride for before, margin, stride in zip(spec.padding, margins, spec.strides, strict=True)
    ]
    afters = (places * stride + reach for places, stride, reach in zip(y.shape[2:], spec.strides, reaches, strict=True))
    inside: Any = (..., *(slice(start, start + length) for start, length in zip(starts, x.shape[2:], strict=True)))
    x = np.pad(x, [(0, 0), (0, 0), *zip(starts, afters, strict=True)])
    xs, ys = (item.reshape(len(item), spec.groups, -1, *item.shape[2:]) for item in (x, y))
    ws = w.reshape(spec.groups, -1, *w.shape[1:])
    flat = ys.reshape(*ys.shape[:3], -1)
    for tap in np.ndindex(*w.shape[2:]):
        runs = zip(tap, spec.dilations, spec.strides, y.shape[2:], strict=True)
        window: Any = (..., *(slice(at * gap, at * gap + places * stride, stride) for at, gap, stride, places in runs))
        met = xs[window]
        if spec.makes == "output":
            ys += (ws[(..., *tap)] @ met.reshape(*met.shape[:3], -1)).reshape(ys.shape)
        elif spec.makes == "input":
            met += (ws[(..., *tap)].mT @ flat).reshape(met.shape)
        else:
            ws[(..., *tap)] = (flat @ met.reshape(*met.shape[:3], -1).mT).sum(0)
    made = xs.reshape(x.shape)[inside] if spec.makes == "input" else ys if spec.makes == "output" else ws
    return made.reshape(shape)


def multiply(node: Matmul | Conv, args: Sequence[Values], shape: tuple[int, ...]) -> Values:
    """Floats must be float64. 8-bit integers use it too, which is exact and far faster than NumPy's integer loops."""
    are_bytes = args[0].dtype.itemsize == 1
    a, b = (np.ascontiguousarray(x, np.float64 if are_bytes else None) for x in args[:2])
    if isinstance(node, Conv):
        result = _convolved(node.spec, a, b, shape)
    else:
        result = _grouped(node.spec.grouped, a, b, args[2], shape) if node.spec.grouped else a @ b
    return result.astype(np.int64) if are_bytes else result


def terms(node: Matmul | Conv, a: Values, b: Values) -> int:
    """How many products one element sums, at most."""
    if isinstance(node, Matmul):
        return int(a.shape[-1])
    if node.spec.makes == "weight":
        return int(a.size // a.shape[1])
    return int(math.prod(b.shape[2:]) * a.shape[1] // node.spec.groups)
