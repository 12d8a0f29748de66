"""Whether a matmul or convolution is quicker in PyTorch's library, with its epilogue apart, or in our kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.target import Target
from fusewright.products import tiles
from fusewright.runtime.memory import Device
from fusewright.torch.facts import Facts
from fusewright.torch.lowering import registry

aten = torch.ops.aten
#: The position of each one's first factor.
MATMULS = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten.dot: 0, aten._int_mm: 0, aten._scaled_mm: 0}
MATMULS |= {aten.addmm: 1, aten.baddbmm: 1, aten.addmv: 1}
CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
#: Views that an epilogue can follow.
_FOLLOWED = (aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze)
_LAUNCH_MICROSECONDS = 1.5
#: A result up to this size stays in the cache, where another pass takes half the time.
_CACHED_BYTES, _BYTES_A_MICROSECOND = 25e6, 3e6
#: The library may be quicker by this much, and by a share of our time. docs/performance.md has the measurements.
_LEAD_MICROSECONDS, _LEADS = 2.5, {"large": 0.03, "small": 0.12, "convolution": 0.25, "other": 0.5}
_LARGE_MICROSECONDS, _LARGE_ROWS = 60, 512


def allows_tf32(target: Any) -> bool:
    """As PyTorch's settings are while the graph is compiled."""
    kind = getattr(target, "overloadpacket", None)
    if kind not in MATMULS and kind not in CONVOLUTIONS:
        return False
    return bool((torch.backends.cuda.matmul if kind in MATMULS else torch.backends.cudnn.conv).fp32_precision == "tf32")


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if getattr(user.target, "overloadpacket", None) in _FOLLOWED else [user]


def _passes_saved(node: fx.Node, facts: Callable[[fx.Node], Any]) -> int:
    """An epilogue need not read the product back. If nothing else does, it is not written either."""
    size = math.prod(facts(node).shape)

    def fuses(user: fx.Node) -> bool:
        is_pointwise = registry.find(user.target) is not None and torch.Tag.pointwise in user.target.tags
        return is_pointwise and isinstance(facts(user), Facts) and math.prod(facts(user).shape) == size

    found = [fuses(user) for user in _readers(node)]
    return any(found) + all(found) if found else 0


def _is_aligned(x: Facts) -> bool:
    steps = (stride for stride, length in zip(x.strides, x.shape, strict=True) if stride != 1 and length != 1)
    return all(step * x.dtype.itemsize % VECTOR_BYTES == 0 for step in (*steps, x.offset))


def _work(node: fx.Node, a: Facts, b: Facts, result: Facts, target: Target) -> tiles.Work:
    dtype = dt.as_dtype(a.dtype)
    engine = tiles.engine_for(dtype, allows_tf32(node.target), target)
    if node.target.overloadpacket is aten.convolution:
        lengths = math.prod(result.shape) // b.shape[0], b.shape[0], math.prod(b.shape[1:])
        return tiles.Work(1, *lengths, dtype, engine, loaders=("copies", "boxes"))
    return tiles.Work(math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1], dtype, engine)


def why_library(node: fx.Node, facts: Callable[[fx.Node], Any]) -> str | None:
    """The reason to leave a node to the library; None for ours, and for all that is no product."""
    kind = node.target.overloadpacket
    if kind not in MATMULS and kind not in CONVOLUTIONS:
        return None
    a, b = map(facts, node.args[MATMULS.get(kind, 0) :][:2])
    target = Device(a.device.type, a.device.index or 0).target
    is_plain = kind in MATMULS or (kind is aten.convolution and not node.args[6] and node.args[8] == 1)
    if not target.has_warpgroups or not is_plain or len(b.shape) < 2 or 0 in (*a.shape, *b.shape):
        return "its library call is the quicker for this kind of product and device."
    result = facts(node)
    work = _work(node, a, b, result, target)
    ours = tiles.least_microseconds(work._replace(parts=tiles.parts_for(work, target)), target)
    is_large = ours > _LARGE_MICROSECONDS and min(work.rows, work.columns) >= _LARGE_ROWS
    is_half = a.dtype.itemsize == 2 and kind in MATMULS
    if is_large and is_half and not all(map(_is_aligned, (a, b, result))):
        return None  # the library has only slow kernels for rows that are not aligned
    if not (passes := _passes_saved(node, facts)):
        return "its library call is as quick, since it has no epilogue to fuse."
    if is_half and work.rows == work.batch == 1 and b.strides[-2] == 1:
        return None  # a reduction along rows, at the speed of memory
    size = math.prod(result.shape) * result.dtype.itemsize
    saved = passes * size / _BYTES_A_MICROSECOND / (2 if size < _CACHED_BYTES else 1) + _LAUNCH_MICROSECONDS
    sort = ("large" if is_large else "small") if kind in MATMULS else "convolution"
    if saved > _LEAD_MICROSECONDS + ours * _LEADS["other" if a.dtype.itemsize > 2 or work.is_float8 else sort]:
        return None
    return f"its library call is likely quicker: fusing would save only {saved:.1f} of about {ours:.0f} us."
