"""What `construct` returns: a snapshot of a plan's settings, and the function of traced arrays that they stand for.

The function's checks run while it is traced, so a warm run skips them. It is an object, not a closure, since `fw.jit`
would watch a closure's cells at every call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.api.function import Function
from fusewright.cutlass import _arguments
from fusewright.cutlass._elements import DTYPES, Elements, loaded, magnitude, require, stored
from fusewright.cutlass.epilogue import identity
from fusewright.cutlass.epilogue._visitor import Visitor
from fusewright.cutlass.library import ConvKind, DataType
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ArgumentError, FusewrightError, ShapeError
from fusewright.ir.index import Index
from fusewright.ops import casts, convolution, linalg, number, views
from fusewright.ops.array import Array, described
from fusewright.ops.trace import guards
from fusewright.system.bounded import BoundedCache

#: The arguments of one call of the compiled function. The first is A.
Call = tuple[Any, ...]

#: How many of a grouped GEMM's problems are remembered as valid.
_MOST_VALIDATED = 4096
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


def _matmul(elements: Elements, A: Array, B: Array, ends: Array | None = None) -> Array:
    for name, x in (("A", A), ("B", B)):
        if x.ndim < 2:
            raise ShapeError(f"{name} has shape {described(x.extents)}. Pass a matrix, or a batch of them.")
    multiply = linalg.matmul if ends is None else lambda A, B, **options: linalg.grouped_matmul(A, B, ends, **options)
    return _accumulator(multiply, elements, A, B, A.extents[-1])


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
    `geometry` has a convolution's options, or a grouped matmul's ends.
    """

    kind: ConvKind | None  # None for a matmul
    elements: Elements
    activation: Callable[..., Any]

    def __call__(
        self, A: Array, B: Array, C: Array | None, D: Any, alpha: Any, beta: Any, slopes: Any, *geometry: Any
    ) -> Array | None:
        is_written = isinstance(D, Array)
        if self.kind is None:
            result, fixed = _matmul(self.elements, A, B, *geometry), 2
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


@functools.lru_cache(maxsize=256)
def _compiled(translation: Linear | Visited) -> Function:
    """Plans with equal settings share one function, and so its kernels."""
    return Function(translation)


@dataclass(frozen=True)
class Operation:
    _plan: str  # the name of its class
    _kind: ConvKind | None
    _elements: Elements
    _activation: Callable[..., Any] = identity
    _slopes: tuple[float, ...] = ()
    _visitor: Visitor | None = None

    @property
    def rt_module(self) -> Operation:
        return self

    def emit(self) -> str:
        """Python source that makes the plan again. There is no kernel source until the arrays are known."""
        arguments = [] if self._kind is None else [f"kind={self._kind.name.lower()!r}"]
        arguments += [f"element_{name}={element}" for name, element in self._elements._asdict().items()]
        lines = [f"from fusewright.cutlass import DataType, {self._plan}, Tensor, emit, epilogue", ""]
        lines += [f"plan = {self._plan}(", *(f"    {argument}," for argument in arguments), ")"]
        if self._visitor is not None:
            lines.append(f"plan.epilogue_visitor = {self._visitor!r}")
        elif self._activation is not identity:
            slopes = "".join(f" {x!r}" if math.isfinite(x) else f" float('{x}')" for x in self._slopes)
            lines.append(f"plan.activation = ({self._activation.__name__!r},{slopes})")
        return "\n".join(lines) + "\n"

    @functools.cached_property
    def _function(self) -> Function:
        if self._visitor is not None:
            return _compiled(Visited(self._elements, self._visitor))
        return _compiled(Linear(self._kind, self._elements, self._activation))

    @functools.cached_property
    def _is_integral(self) -> bool:
        return all(DTYPES[element].kind != "f" for element in (self._elements.A, self._elements.B, self._elements.D))

    def _linear(self, A: Any, B: Any, C: Any, D: Any, alpha: Any, beta: Any, *geometry: Any) -> Call:
        """The compiled function's arguments for a linear epilogue. D is not checked here, nor is C if beta is 0."""
        alpha, beta = float(_arguments.number("alpha", alpha)), float(_arguments.number("beta", beta))
        if self._is_integral and all(x.is_integer() and abs(x) < 2**31 for x in (alpha, beta)):
            alpha, beta = int(alpha), int(beta)  # so that sums beyond float32's 24 bits stay exact
            alpha = None if (alpha, beta) == (1, 0) else alpha
        if beta and self._elements.C is DataType.void:
            raise ArgumentError(f"beta is {beta}, but the plan's C is void. Pass beta=0, or give C an element type.")
        A, B, C = _arguments.array("A", A), _arguments.array("B", B), _arguments.array("C", C) if beta else None
        if geometry:
            orders = {_arguments.framework(x) != "PyTorch" for x in (A, B, C, D) if not isinstance(x, tuple | None)}
            if len(orders) > 1:
                raise ArgumentError("PyTorch's tensors have shapes NCHW, and other arrays NHWC. Pass one kind.")
            geometry += tuple(orders)
        return A, B, C, D, alpha, beta, self._slopes, *geometry

    @functools.cached_property
    def _validated(self) -> BoundedCache[object, None]:
        return BoundedCache(_MOST_VALIDATED)

    def _validate(self, calls: Sequence[Call]) -> None:
        """Plans every call, so that a bad one is refused before any writes. Planning is slow, so passes are cached."""
        for position, call in enumerate(calls):
            key = tuple(x if x is None else _arguments.identity(x) for x in call[:4])
            if key not in self._validated or any(map(_arguments.is_copied, call[:4])):
                try:
                    self._function.plan(*call)
                except FusewrightError as error:
                    raise type(error)(f"in problem {position}, {error}") from None
                self._validated.store(key, None)

    def _launch(self, calls: Sequence[Call], sync: bool, print_module: bool, stream: Any) -> _arguments.Arguments:
        for call in calls:
            if print_module:
                print(*(kernel.source for kernel in self._function.plan(*call).kernels), sep="\n")
            if stream is None:
                self._function(*call)
            else:
                with _arguments.on_stream(stream, call[0]):
                    self._function(*call)
        arguments = _arguments.Arguments(*(call[0] for call in calls))
        if sync:
            arguments.sync()
        return arguments

    def _grouped(self, A: Any, B: Any, C: Any, D: Any, alpha: Any, beta: Any) -> list[Call]:
        """The arguments of each problem of a grouped GEMM. C and D may be None."""
        lists = {"A": A, "B": B} | {name: items for name, items in (("C", C), ("D", D)) if items is not None}
        for name, items in lists.items():
            if not isinstance(items, list | tuple) or len(items) != len(A):
                raise ArgumentError(f"{name} must be a list with one array for each problem.")
        nothing = [None] * len(A)
        outputs = nothing if D is None else [_arguments.array("D", x) for x in D]
        return [self._linear(*arrays, alpha, beta) for arrays in zip(A, B, C or nothing, outputs, strict=True)]
