"""Keeps `F.interpolate` as one op while AOTAutograd traces.

PyTorch's Python dispatcher would decompose it into gathers. Those lack the special cases of eager's kernels, such as
for an axis that keeps its length, so they give other values. Their backward pass is also slow.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten
_NEAREST = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_WEIGHTED = ["upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"]
_WEIGHTED += [f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic", "lanczos")]
_DECOMPOSING = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _with_output_size(op: Any, x: Any, size: Any, *rest: Any) -> Any:
    """The `vec` overload, whose C++ version takes only static sizes."""
    *align_corners, scales = rest
    size = upsample_compute_output_size(x.shape, size, scales)
    return op(x, size, *align_corners, *(scales or [None] * len(size)))


def _empty_gradient(grad: Any, _output_size: Any, input_size: Any, *_: Any, **__: Any) -> Any:
    """The backward op's meta kernel, whose C++ version takes only static sizes."""
    return torch.empty(input_size, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))


@contextlib.contextmanager
def _kernels(op: Any, new: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """A context in which the op has the `new` Python kernels, and none that decomposes it.

    PyTorch has no hook for this: `py_impl` cannot replace or remove a kernel, and these kernels run before AOTAutograd
    looks at its table of decompositions. `torch.export` patches `py_kernels` in the same way.
    """
    kept = {key: kernel for key, kernel in op.py_kernels.items() if key not in _DECOMPOSING}
    try:
        with mock.patch.dict(op.py_kernels, kept | new, clear=True):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in (name for name in (*_NEAREST, *_WEIGHTED) if hasattr(aten, name)):
            op = getattr(aten, name)
            sized = functools.partial(_with_output_size, op.default)
            stack.enter_context(_kernels(op.default, {}))
            stack.enter_context(_kernels(op.vec, dict.fromkeys(_DECOMPOSING, sized)))
            backward = getattr(aten, f"{name}_backward").default
            stack.enter_context(_kernels(backward, {DispatchKey.Meta: _empty_gradient}))
        yield
