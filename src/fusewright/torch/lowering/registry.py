"""Declares and calls lowerings.

A lowering takes an `Op`, then the arguments in the order of ATen's schema, with traced arrays for tensors and with
defaults filled in. Its results are rounded to eager's dtypes afterwards, so it may return wider ones.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from fusewright.api.trees import leaves, map_leaves
from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import FusewrightError
from fusewright.ops import casts, number, quick
from fusewright.ops.array import Array, normalize_axes, normalize_axis
from fusewright.ops.elementwise import where

#: An array, or a sequence of them in which None stands for a result that was not asked for.
Result: TypeAlias = Any
F = TypeVar("F", bound=Callable[..., Any])

#: Arguments that a lowering does not get, since the result's metadata already reflects them.
_PLACEMENT = frozenset({"layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad", "implicit"})


class Unsupported(FusewrightError):
    """This use of an op is left to PyTorch. The message says why."""


class Op(NamedTuple):
    """What a lowering needs to know about one call, such as the dtypes of eager's results."""

    dtypes: tuple[DType | None, ...]
    on_gpu: bool
    tf32: bool = False
    is_recomputed: bool = False  # whether the forward and the backward pass both run it

    @property
    def dtype(self) -> DType:
        return next(dtype for dtype in self.dtypes if dtype)


#: The keys name one overload, as "aten.add.Tensor" does, or all of an op's overloads, as "aten.add" does.
_LOWERINGS: dict[str, Callable[..., Result]] = {}


def lowers(*names: str, widens: bool = False) -> Callable[[F], F]:
    """Registers a lowering for the named ops. With `widens`, narrow floats arrive as float32."""

    def register(function: F) -> F:
        def widening(op: Op, *args: Any, **kwargs: Any) -> Result:
            return function(op, *map_leaves(lambda x: casts.widen(x) if isinstance(x, Array) else x, args), **kwargs)

        for name in names:
            _LOWERINGS[name.replace("::", ".") if "::" in name else f"aten.{name}"] = widening if widens else function
        return function

    return register


def elementwise(*names: str) -> Callable[[F], F]:
    """Registers a function that takes no `Op`. Its tensors all arrive in the dtype that eager computes in."""

    def register(function: F) -> F:
        @lowers(*names)
        def promoting(op: Op, *args: Any, **kwargs: Any) -> Result:
            return function(*(operand(x, op.dtype) if isinstance(x, Array) else x for x in args), **kwargs)

        return function

    return register


def find(target: Any) -> Callable[..., Result] | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    return _LOWERINGS.get(str(target)) or _LOWERINGS.get(str(target.overloadpacket))


def lower(target: Any, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Array | None]:
    function = find(target)
    assert function is not None
    positional, named = [], {}
    for position, parameter in enumerate(target._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            positional.append(value)
        elif parameter.name not in _PLACEMENT and value is not None:
            named[parameter.name] = value
    found = function(op, *positional, **named)
    pairs = zip([found] if isinstance(found, Array) else found, op.dtypes, strict=True)
    results = [None if dtype is None else converted(value, dtype) for value, dtype in pairs]
    if not (op.is_recomputed and op.on_gpu):
        return results
    operands = {x.node for x in leaves((positional, named)) if isinstance(x, Array)}
    return [None if x is None else quick.pinned(x, operands) for x in results]


def converted(x: Any, dtype: DType) -> Array:
    """An array or a Python number, cast as eager casts it."""
    if isinstance(x, number.Number) and dtype.kind != "b":  # eager validated only the first call's value
        info = casts.finfo(dtype) if dtype.kind == "f" else casts.iinfo(dtype)
        if (x < info.min or x > info.max) and abs(x) != math.inf:
            raise Unsupported(f"a number does not fit {dtype}.")
    if number.is_number(x):
        x = casts.convert(x, dt.int64 if number.is_integer(x) else dt.float64)
    array: Array = x
    if dtype.kind == "c" and array.dtype is not dtype:
        raise Unsupported(f"eager has its own rules for converting to {dtype}.")
    if array.dtype.kind == "f" and dtype.kind in "iu" and dtype.bits < 32:  # these wrap instead of saturating
        array = casts.convert(array, dt.int64)
    result = casts.convert(array, dtype)
    if array.dtype is dtype or dtype.kind != "f" or dtype.bits != 8:
        return result
    # Our cast saturates. Whether eager's does depends on the format and on the version, so ask it.
    wide, info = casts.convert(array, dt.float32), casts.finfo(dtype)
    beyond = torch.tensor(2 * info.max, dtype=torch.float32, device="cpu").to(getattr(torch, dtype.name))
    halfway = info.max + info.eps * 2 ** (int(info.max).bit_length() - 2)
    overflows = abs(wide) > halfway if dtype is dt.float8_e4m3fn else abs(wide) >= halfway  # ties round to even
    if float(beyond) == info.max:
        return result
    if math.isnan(beyond):  # chosen before the cast, which a GPU then does for two lanes at once
        return casts.convert(where(overflows, math.nan, wide), dtype)
    bits = casts.bitcast(result, dt.uint8)
    return casts.bitcast(where(overflows, bits & 0x80 | int(beyond.view(torch.uint8)), bits), dtype)


def operand(x: Any, dtype: DType) -> Array:
    """A tensor or a Python number, rounded to `dtype` and ready for arithmetic."""
    if number.is_number(x) and not (dtype.kind in "iu" and dtype.bits < 64) and not dt.is_narrow(dtype):
        return casts.convert(x, dtype)  # a plain constant, whose value later ops can inspect
    return casts.widen(converted(x, dtype))


def axis_of(x: Array, dim: int) -> int:
    """The axis for a `dim`. PyTorch treats a 0-d tensor as having one axis of length 1."""
    return normalize_axis(dim, max(x.ndim, 1))


def axes_of(x: Array, dims: Any) -> tuple[int, ...]:
    """The axes to reduce; naming none means all."""
    return normalize_axes(None if not x.ndim or (isinstance(dims, list | tuple) and not dims) else dims, x.ndim)
