"""Whether a matmul or convolution is quicker in PyTorch's library, with its epilogue apart, or in our kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fusewright.backends.cpu import compiler
from fusewright.fusion.materialize import MOST_NODES
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.runtime.memory import Device
from fusewright.torch import custom_ops
from fusewright.torch.fx_utils import packet
from fusewright.torch.lowering import registry
from fusewright.torch.metadata import TensorMetadata
from fusewright.torch.partition import matmul_cost

aten = torch.ops.aten
#: The position of each one's first factor.
MATMULS = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten.dot: 0, aten._int_mm: 0, aten._scaled_mm: 0}
MATMULS |= {aten.addmm: 1, aten.baddbmm: 1, aten.addmv: 1}
CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
_ATTENTIONS = (custom_ops.ATTENTION, custom_ops.ATTENTION_BACKWARD)
#: Views that an epilogue can follow.
_FOLLOWED = (aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze)
#: These need whole rows. So does a reduction whose result, within so many ops, meets the rows again.
_BY_ROWS = {aten._softmax, aten._safe_softmax, aten._log_softmax, aten.native_layer_norm, aten._fused_rms_norm}
_BY_ROWS |= {aten._softmax_backward_data, aten.native_layer_norm_backward, aten._fused_rms_norm_backward}
_REDUCTIONS, _STEPS_TO_A_SCALE = (aten.sum, aten.mean, aten.amax, aten.var, aten.var_mean), 8
_LAUNCH_MICROSECONDS = 1.5
#: A result up to this size stays in the cache, where another pass takes half the time.
_CACHED_BYTES, _BYTES_A_MICROSECOND = 25e6, 3e6
#: The library may be quicker by some microseconds, and by a share of our time. docs/performance.md has measurements.
_LEADS = {"large": (2.5, 0.03), "small": (2.5, 0.12), "windows": (0, 0.2), "other dtypes": (2.5, 0.5)}
_LARGE_MICROSECONDS, _LARGE_ROWS = 60, 1024
#: From here on, the library's kernels for rows that are not aligned are several times slower than ours.
_UNALIGNED_MICROSECONDS, _UNALIGNED_ROWS = 20, 64
#: The same holds for a convolution of an image's colours.
_FEW_CHANNELS = 4
#: With so few rows and so many terms both sum in parts, and only our second kernel has the epilogue.
_SKINNY_ROWS, _SKINNY_TERMS = 256, 3072
#: On the CPU, the library is the quicker if any side is shorter, or the columns are not so many times the terms.
_PANEL_LENGTH, _WIDE = 96, 4


def allows_tf32(target: Any) -> bool:
    """As PyTorch's settings are while the graph is compiled."""
    kind = getattr(target, "overloadpacket", None)
    if kind not in MATMULS and kind not in CONVOLUTIONS:
        return False
    return bool((torch.backends.cuda.matmul if kind in MATMULS else torch.backends.cudnn.conv).fp32_precision == "tf32")


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if packet(user) in _FOLLOWED else [user]


def _fuses(user: fx.Node, node: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    is_cast = user.target is aten._to_copy.default and metadata(user).device == metadata(node).device
    is_pointwise = is_cast or (registry.find(user.target) is not None and torch.Tag.pointwise in user.target.tags)
    is_tensor = is_pointwise and isinstance(metadata(user), TensorMetadata)
    return is_tensor and math.prod(metadata(user).shape) == math.prod(metadata(node).shape)


def _epilogue(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> set[fx.Node]:
    found = [node]
    for reached in found:
        found += {user for user in _readers(reached) if user not in found and _fuses(user, node, metadata)}
        if len(found) > MOST_NODES:
            break
    return set(found)


def _passes_saved(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> int:
    """An epilogue need not read the product back. If nothing else does, it is not written either."""
    found = [_fuses(user, node, metadata) for user in _readers(node)]
    return any(found) + all(found) if found else 0


def _is_normalised(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """Whether a kernel takes the epilogue's values row by row anyway, as a norm's does, written out or not."""
    epilogue = _epilogue(node, metadata)
    others = {user for member in epilogue for user in _readers(member) if user not in epilogue}
    reached = {user for user in others if packet(user) in _REDUCTIONS}
    for _ in range(_STEPS_TO_A_SCALE):
        reached = {user for x in reached for user in x.users if not uses_template(user)}
        if not reached.isdisjoint(epilogue):
            return True
    return any(packet(user) in _BY_ROWS for user in others)


def uses_template(node: fx.Node) -> bool:
    kind = packet(node)
    return kind in MATMULS or kind in CONVOLUTIONS or node.target in _ATTENTIONS


def factors(product: fx.Node) -> list[fx.Node]:
    """The operands that its template loads by tiles."""
    kind = product.target.overloadpacket
    if product.target in _ATTENTIONS:
        return [x for x in product.args[:6] if isinstance(x, fx.Node)]
    return list(product.args[MATMULS.get(kind, 0) :][: 3 if kind is aten.convolution_backward else 2])


def left_source(product: fx.Node) -> fx.Node:
    """What its first factor is a view of."""
    left = factors(product)[0]
    while packet(left) in _FOLLOWED:
        left = left.args[0]
    return left


def stands_alone(product: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """Whether its kernel takes its factors from memory as they are, so that no earlier op could help it."""
    kind = product.target.overloadpacket
    if kind in CONVOLUTIONS:
        return all(x.strides[1] == 1 and _is_aligned(x) for x in map(metadata, factors(product)))
    is_narrow = kind in MATMULS and matmul_cost.may_have_prologue(metadata(product))
    return not is_narrow and all(_is_aligned(metadata(x)) for x in factors(product))


def _has_twin(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """Whether a matmul of the same shape shares its left factor and its epilogue."""
    others = (other for other in _readers(left_source(node)) if other is not node and other.target is node.target)
    alike = (other for other in others if metadata(other).shape == metadata(node).shape)
    return any(_epilogue(node, metadata) & _epilogue(other, metadata) for other in alike)


def _is_aligned(x: TensorMetadata) -> bool:
    steps = (stride for stride, length in zip(x.strides, x.shape, strict=True) if stride != 1 and length != 1)
    return all(step * x.dtype.itemsize % VECTOR_BYTES == 0 for step in (*steps, x.offset))


def _suits_our_panels(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """For a wide result, MKL is as quick on Intel's cores but for an epilogue, and slower on AMD's."""
    a, b = map(metadata, factors(node)[:2])
    is_large = len(a.shape) == len(b.shape) == 2 and min(*a.shape, b.shape[1]) >= _PANEL_LENGTH
    is_wide = is_large and b.shape[1] >= _WIDE * b.shape[0]
    if not is_wide or a.dtype != torch.float32 or not torch.backends.mkl.is_available() or not compiler.compiler():
        return False
    return compiler.is_amd() or _passes_saved(node, metadata) == 2


def why_library(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> str | None:
    """The reason to leave a node to the library; None for ours, and for all that is no product."""
    kind = node.target.overloadpacket
    if kind not in MATMULS and kind not in CONVOLUTIONS:
        return None
    a, b = map(metadata, factors(node)[:2])
    target = Device(a.device.type, a.device.index or 0).target
    if not target.is_gpu and _suits_our_panels(node, metadata):
        return None
    is_plain = kind in MATMULS or (kind is aten.convolution and not node.args[6] and node.args[8] == 1)
    if not target.has_async_mma or not is_plain or len(b.shape) < 2 or 0 in (*a.shape, *b.shape):
        return "its library call is the quicker for this kind of product and device."
    result, tf32 = metadata(node), allows_tf32(node.target)
    work = (
        matmul_cost.of_matmul(a, b, tf32, target)
        if kind in MATMULS
        else matmul_cost.of_convolution(b, result, tf32, target)
    )
    ours, is_half = work.microseconds, a.dtype.itemsize == 2 and kind in MATMULS
    shorter, is_aligned = min(work.m, work.n), all(map(_is_aligned, (a, b, result)))
    if is_half and not is_aligned and ours > _UNALIGNED_MICROSECONDS and shorter >= _UNALIGNED_ROWS:
        return None
    if (
        kind in CONVOLUTIONS
        and a.dtype.itemsize == 2
        and b.shape[1] <= _FEW_CHANNELS
        and ours > _UNALIGNED_MICROSECONDS
    ):
        return None
    if not (passes := _passes_saved(node, metadata)):
        return "its library call is as quick, since it has no epilogue to fuse."
    is_reduction = work.m == work.batch == 1 and b.strides[-2] == 1  # along rows, at the speed of memory
    is_skinny = work.split_k > 1 and work.m <= _SKINNY_ROWS and work.k >= _SKINNY_TERMS
    if is_half and (is_reduction or is_skinny or _has_twin(node, metadata)):
        return None
    if _is_normalised(node, metadata):
        return "its library call is as quick, since the kernel that takes its rows does the epilogue's work too."
    size = math.prod(result.shape) * result.dtype.itemsize
    saved = passes * size / _BYTES_A_MICROSECOND / (2 if size < _CACHED_BYTES else 1) + _LAUNCH_MICROSECONDS
    if a.dtype.itemsize > 2 or (a.dtype.itemsize == 1 and a.dtype.is_floating_point):
        sort = "other dtypes"
    elif kind in CONVOLUTIONS and math.prod(b.shape[2:]) > 1:
        sort = "windows"
    else:
        sort = "large" if ours > _LARGE_MICROSECONDS and shorter >= _LARGE_ROWS else "small"
    if saved > _LEADS[sort][0] + ours * _LEADS[sort][1]:
        return None
    return f"its library call is likely quicker: fusing would save only {saved:.1f} of about {ours:.0f} us."
