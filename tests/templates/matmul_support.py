"""Operands in every layout, and what their products should be."""

import ml_dtypes
import numpy as np
import pytest

from fusewright.backends.cuda import nvrtc
from tests.support import HAS_GPU, HAS_NVRTC, call, compiled, integers, normal, to_device

#: The values of the `machine` fixture that have TMA and async MMAs.
WITH_TMA = ["emulator sm_90", *([pytest.param("cuda sm_90", marks=pytest.mark.gpu)] if HAS_GPU else [])]


def operand(*shape, dtype, seed=0):
    if np.dtype(dtype).kind in "iu":
        info = np.iinfo(dtype)
        return integers(*shape, dtype=dtype, seed=seed, low=max(info.min, -128), high=min(info.max, 255) + 1)
    return normal(*shape, dtype=dtype, seed=seed)


def laid_out(x, layout):
    """The same values. What lies between and around them is NaN, or for integers all ones."""
    if layout.startswith("column"):
        return laid_out(x.mT, layout.replace("column", "row")).mT
    aligned = -x.shape[-1] % 16 + 16
    before, after, step = {
        "row": (0, 0, 1),
        "row padded": (0, aligned, 1),
        "row shifted": (1, 2, 1),
        "row gapped": (0, 0, 2),
    }[layout]
    memory = np.full((*x.shape[:-1], (before + x.shape[-1] * step + after) * x.itemsize), 255, np.uint8).view(x.dtype)
    view = memory[..., before : before + x.shape[-1] * step : step]
    view[...] = x
    return view


def wide(x):
    return np.asarray(x).astype(np.int64 if x.dtype.kind in "iu" else np.float64)


def assert_product(got, want, sizes, coarse=False):
    """Integers are exact. Floats are rounded once, after sums that err by a little of their terms' total `sizes`."""
    assert got.shape == want.shape
    if got.dtype.kind in "iu":
        np.testing.assert_array_equal(got, want)
        return
    summing = 2.0**-11 if coarse else 4 * np.finfo(np.float64 if got.dtype == np.float64 else np.float32).eps
    info = ml_dtypes.finfo(got.dtype)
    allowed = (float(info.eps) * np.abs(want) + float(info.smallest_subnormal)) / 2 + summing * sizes
    wrong = ~(np.abs(wide(got) - want) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[0]}"


def assert_matmul(got, a, b, coarse=False):
    assert_product(got, wide(a) @ wide(b), np.abs(wide(a)) @ np.abs(wide(b)), coarse)


def multiplied(device, function, *args, kernels=None, compiles=False):
    """The results, and the plan's patterns. With `compiles` and no GPU, NVRTC must still take the matmuls."""
    function = compiled(function)
    plan = function.plan(*(to_device(x, device) for x in args))
    assert kernels in (None, len(plan.kernels)), str(plan)
    if compiles and device == "emulator" and HAS_NVRTC and not HAS_GPU:
        for kernel in (x for x in plan.kernels if "matmul" in x._pattern and x._code.target.kind == "cuda"):
            built = nvrtc.compile_source(kernel._code)
            assert not built.spills and "Performance Loss" not in built.log, built.log
    return call(device, function, *args)
