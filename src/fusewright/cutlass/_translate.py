"""Each kind of plan as a function of traced arrays. Its checks run while it is traced, so a warm run skips them.

These are objects, not closures, since `fw.jit` would watch a closure's cells at every call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.cutlass._elements import DTYPES, Elements, loaded, magnitude, require, stored
from fusewright.cutlass.epilogue._visitor import Visitor
from fusewright.cutlass.library import ConvKind, DataType
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ShapeError
from fusewright.ir.index import Index
from fusewright.ops import casts, convolution, linalg, number, views
from fusewright.ops.array import Array, described
from fusewright.ops.trace import guards

_GRADIENTS = {ConvKind.Dgrad: convolution.conv_data_gradient, ConvKind.Wgrad: convolution.conv_weight_gradient}


def _may_overflow(A: Array, B: Array, reduction_size: Index) -> bool:
    """Whether an int32 accumulator could overflow, for operands of these integer dtypes."""
    longest = dt.limits(dt.int32)[1] // (magnitude(A.dtype) * magnitude(B.dtype))
    return not guards().at_most(reduction_size, longest)


def _accumulator(
    multiply: Callable[..., Array], elements: Elements, A: Array, B: Array, reduction_size: Index, **options: Any
) -> Array:
    """The unrounded accumulator, which is never narrower than the plan asks."""
    require("A", A, elements.A)
    require("B", B, elements.B)
    dtype = dt.float32 if "f" in (A.dtype.kind, B.dtype.kind) else dt.int32
    if dtype is dt.float32:
        needs_doubles = DataType.f64 in (elements.A, elements.B, elements.accumulator)
    else:
        needs_doubles = DTYPES[elements.accumulator].kind == "f" and _may_overflow(A, B, reduction_size)
    if needs_doubles:
        A, B, dtype = casts.convert(A, dt.float64), casts.convert(B, dt.float64), dt.float64
    try:
        return multiply(A, B, dtype=dtype, tf32=elements.A is elements.B is DataType.tf32, **options)
    except ShapeError as error:
        shapes = f"A has shape {described(A.extents)} and B {described(B.extents)}"
        raise ShapeError(f"{shapes}, which do not suit the plan: {error}") from None


def _matmul(elements: Elements, A: Array, B: Array) -> Array:
    for name, x in (("A", A), ("B", B)):
        if x.ndim < 2:
            raise ShapeError(f"{name} has shape {described(x.extents)}. Pass a matrix, or a batch of them.")
    return _accumulator(linalg.matmul, elements, A, B, A.extents[-1])


def _convolution(
    kind: ConvKind, elements: Elements, A: Array, B: Array, shape: Sequence[Any] | None, *geometry: Any
) -> Array:
    """The accumulator of a convolution or of its gradient. `shape` is the result's, which only a gradient needs."""
    for name, x in (("A", A), ("B", B)):
        if x.ndim != 4:
            raise ShapeError(f"{name} has shape {described(x.extents)}. A Conv2d takes arrays of four axes.")
    options = dict(zip(("stride", "padding", "dilation", "channels_last"), geometry, strict=True))
    if kind is ConvKind.Fprop:
        return _accumulator(convolution.conv, elements, A, B, ix.product(B.extents[1:]), **options)
    # A gradient sums over all axes but the channels: those of the filters, or those of the output's gradient.
    summed = B if kind is ConvKind.Dgrad else A
    size = ix.product(views.with_item(summed.extents, 3 if options["channels_last"] else 1, 1))
    return _accumulator(_GRADIENTS[kind], elements, A, B, size, shape=shape, **options)


def _broadcasts(own: Sequence[Index], whole: Sequence[Index], fixed: int) -> bool:
    """Whether one shape broadcasts to the other, with its last `fixed` axes as they are."""
    return fixed <= len(own) <= len(whole) and all(
        (axis < -fixed and own[axis] == 1) or views.same_extents([own[axis]], [whole[axis]])
        for axis in range(-len(own), 0)
    )


@dataclass(frozen=True)
class Linear:
    """activation(alpha * A @ B + beta * C), written to D, or returned if D is only a shape or None.

    A convolution takes the matmul's place if `kind` is set. An alpha of None leaves the accumulator as it is.
    """

    kind: ConvKind | None  # None for a matmul
    elements: Elements
    activation: Callable[..., Any]

    def __call__(
        self, A: Array, B: Array, C: Array | None, D: Any, alpha: Any, beta: Any, slopes: Any, *geometry: Any
    ) -> Array | None:
        is_written = isinstance(D, Array)
        if self.kind is None:
            result, fixed = _matmul(self.elements, A, B), 2
        else:
            result, fixed = _convolution(self.kind, self.elements, A, B, D.shape if is_written else D, *geometry), 4
        whole = D.extents if is_written else result.extents
        if not _broadcasts(result.extents, whole, fixed):
            raise ShapeError(
                f"D has shape {described(whole)}, but A and B give {described(result.extents)}. Pass a D of that shape."
            )
        doubles = result.dtype is dt.float64 or DataType.f64 in self.elements

        def scaled(x: Array, scale: Any) -> Array:
            x = loaded(x, doubles)
            if scale is None:
                return x
            is_whole = x.dtype.kind != "f" and number.is_integer(scale)
            product: Array = (casts.convert(x, dt.int64) if is_whole else x) * scale  # int32 could wrap
            return product

        result = scaled(result, alpha)
        if C is not None:
            require("C", C, self.elements.C)
            if not _broadcasts(C.extents, whole, fixed):
                raise ShapeError(f"C has shape {described(C.extents)}. Pass one of the result's, {described(whole)}.")
            result = result + scaled(C, beta)
        result = stored(self.activation(result, *slopes), self.elements.D)
        if not is_written:
            return result
        require("D", D, self.elements.D)
        D[...] = result
        return None


@dataclass(frozen=True)
class Visited:
    """A matmul with a traced epilogue."""

    elements: Elements
    visitor: Visitor

    def __call__(self, A: Array, B: Array, *values: Any) -> tuple[Array, ...] | None:
        return self.visitor._apply(_matmul(self.elements, A, B), values)
