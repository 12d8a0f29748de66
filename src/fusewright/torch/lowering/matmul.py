"""Matmuls and convolutions. partition/library.py decides when PyTorch's library runs them instead."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.nn.functional import ScalingType

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.nodes import SCALE_BLOCK, MatmulSpec
from fusewright.ops import casts, convolution, linalg, views
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array
from fusewright.torch.lowering.registry import Op, Result, Unsupported, lowers


def _require_nonzero_k(a: Array) -> None:
    if 0 in a.extents[-1:]:
        raise Unsupported("with K = 0, eager ignores the matmul and its scales.")


@lowers("mm", "bmm", "mv", "dot", "_int_mm")
def _mm(op: Op, a: Array, b: Array, _dtype: Any = None) -> Result:
    """Eager's outer products are exact even if TF32 is allowed. RoPE's angles are one, and need all their bits."""
    is_outer = 1 in a.extents[-1:]
    return linalg.matmul(a, b, dtype=dt.accumulator_dtype(a.dtype), tf32=op.tf32 and not is_outer)


@lowers("addmm", "baddbmm", "addmv")
def _addmm(op: Op, start: Array, a: Array, b: Array, _dtype: Any = None, *, beta: Any, alpha: Any) -> Result:
    """With a beta of 0, even a NaN in `start` is ignored."""
    if op.dtype.kind != "f" and (alpha, beta) != (1, 1):
        raise Unsupported("eager has rules of its own for an integer matmul's alpha and beta.")
    if alpha == 0:
        raise Unsupported("with an alpha of 0, eager may not read the operands.")
    _require_nonzero_k(a)
    total = _mm(op, a, b) if alpha == 1 else _mm(op, a, b) * alpha
    return total if beta == 0 else total + (casts.widen(start) if beta == 1 else casts.widen(start) * beta)


def _scaled(op: Op, a: Array, b: Array, scales: Sequence[Array], bias: Any, is_fast: bool) -> Result:
    if op.dtype.bits == 8 or any(scale.dtype is not dt.float32 for scale in scales):
        raise Unsupported("it has an 8-bit result, or scales that are not float32.")
    _require_nonzero_k(a)
    total = linalg.scaled_matmul(a, b, scales[0], scales[1], MatmulSpec(fast_accumulation=is_fast))
    return total if bias is None else total + casts.widen(bias)


@lowers("_scaled_mm")
def _scaled_mm(
    op: Op, a: Array, b: Array, of_a: Array, of_b: Array, bias: Any, of_result: Any, _dtype: Any, is_fast: bool
) -> Result:
    if of_result is not None:
        raise Unsupported("it has a scale for its result.")
    return _scaled(op, a, b, (of_a, of_b), bias, is_fast)


def _by_recipe(x: Array, scales: Sequence[Array], recipes: Sequence[int], is_b: bool) -> Array:
    """The scale of an operand in `_scaled_mm`'s layout. A recipe for blocks may store it transposed, and pad K."""
    recipe = ScalingType(recipes[0]).name if len(scales) == len(recipes) == 1 else None
    if recipe in ("TensorWise", "RowWise"):
        return scales[0]
    if recipe == "BlockWise1x128":
        return scales[0].mT if is_b else scales[0]
    if recipe == "BlockWise128x128":
        used = views.sliced(scales[0], 0, 0, ix.ceil_div(x.extents[0 if is_b else 1], SCALE_BLOCK))
        return used if is_b else used.mT
    raise Unsupported("its scales are those of MXFP8 or NVFP4.")


@lowers("_scaled_mm_v2")
def _scaled_mm_v2(op: Op, a: Array, b: Array, *rest: Any) -> Result:
    of_a, recipes_a, swizzles_a, of_b, recipes_b, swizzles_b, bias, _dtype, contracted, is_fast = rest
    if contracted or any((*swizzles_a, *swizzles_b)):
        raise Unsupported("its scales are swizzled, or it names the axes to contract.")
    scales = _by_recipe(a, of_a, recipes_a, False), _by_recipe(b, of_b, recipes_b, True)
    return _scaled(op, a, b, scales, bias, is_fast)


@lowers("_grouped_mm")
def _grouped_mm(op: Op, a: Array, b: Array, offsets: Array | None, bias: Any, _dtype: Any) -> Result:
    """The offsets cut the rows of a 2-D a, the columns of a 2-D b, or K if both are 2-D."""
    if bias is not None:
        raise Unsupported("it has a bias.")
    if offsets is None:
        return _mm(op, a, b)
    if a.ndim == 3:
        return _grouped_mm(op, b.mT, a.mT, offsets, None, None).mT
    return linalg.grouped_matmul(a, b, offsets, dtype=dt.accumulator_dtype(a.dtype), tf32=op.tf32)


class _Geometry(NamedTuple):
    """The arguments that a convolution and its backward op share. A list of one number is for all axes."""

    stride: Sequence[Any]
    padding: Sequence[Any]
    dilation: Sequence[Any]
    transposed: bool
    output_padding: Sequence[Any]
    groups: Any

    def options(self, op: Op, x: Array) -> dict[str, Any]:
        if x.dtype.kind != "f" and x.dtype is not dt.int64:
            raise Unsupported("its tensors are integers of fewer than 64 bits.")
        given = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        each = {name: tuple(items) if len(items) > 1 else items[0] for name, items in given.items()}
        return each | {"groups": self.groups, "tf32": op.tf32}


@lowers("convolution")
def _convolution(op: Op, x: Array, w: Array, bias: Any, *rest: Any) -> Result:
    geometry, count = _Geometry(*rest), x.ndim - 2
    options = geometry.options(op, x)
    options["dtype"] = dt.compute_dtype(x.dtype)
    if geometry.transposed:
        lists = geometry.stride, geometry.padding, geometry.dilation, geometry.output_padding
        axes = zip(x.shape[2:], w.shape[2:], *(list(items) * (count // len(items)) for items in lists), strict=True)
        lengths = [(n - 1) * step - 2 * side + gap * (taps - 1) + more + 1 for n, taps, step, side, gap, more in axes]
        total = convolution.conv_data_gradient(x, w, (x.shape[0], w.shape[1] * geometry.groups, *lengths), **options)
    else:
        total = convolution.conv(x, w, **options)
    if bias is None:
        return total
    total = casts.widen(casts.convert(total, x.dtype)) if op.on_gpu else total  # eager rounds first on a GPU
    return total + views.reshaped(casts.widen(bias), (*bias.extents, *[1] * count))


@lowers("convolution_backward")
def _convolution_backward(op: Op, g: Array, x: Array, w: Array, _bias: Any, *rest: Any) -> Result:
    geometry = _Geometry(*rest[:-1])  # the last argument says which gradients are wanted
    options, transposed = geometry.options(op, x), geometry.transposed
    of_x = convolution.conv(g, w, **options) if transposed else convolution.conv_data_gradient(g, w, x.shape, **options)
    of_w = convolution.conv_weight_gradient(*((x, g) if transposed else (g, x)), w.shape, **options)
    return of_x, of_w, reduce.sum(casts.widen(g), (0, *range(2, g.ndim)))
