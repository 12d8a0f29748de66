"""Type promotion and conversion. The array API standard rules; where it is silent, PyTorch does."""

import functools
from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError, DTypeError
from fusewright.ir.graph import constant
from fusewright.ir.nodes import Bitcast, Cast, Node, Scalar
from fusewright.ops import number
from fusewright.ops.array import OPS, Array, as_array
from fusewright.ops.trace import active_library, guards, operation

__all__ = ["astype", "finfo", "iinfo", "result_type"]

#: When kinds are mixed, the result has the one that is latest in this order.
KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def promote(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if "c" in (a.kind, b.kind):
        raise DTypeError(f"{a} and {b} have no common dtype. Convert with fw.astype first.")
    if any(dt.is_float8(dtype) for dtype in (a, b)):
        raise DTypeError(f"{a} and {b} have no common dtype: float8 never promotes. Convert with fw.astype first.")
    if KIND_ORDER[a.kind] != KIND_ORDER[b.kind]:
        return a if KIND_ORDER[a.kind] > KIND_ORDER[b.kind] else b
    if a.kind == b.kind:
        return dt.float32 if a.bits == b.bits else a if a.bits > b.bits else b  # float16 with bfloat16
    signed, unsigned = (a, b) if a.kind == "i" else (b, a)
    if unsigned is dt.uint64:
        raise DTypeError(f"{a} and {b} have no common dtype that holds both. Convert with fw.astype first.")
    return dt.DTYPES[f"int{max(signed.bits, 2 * unsigned.bits)}"]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arithmetic on these arrays, dtypes and Python numbers gives."""
    if library := active_library():
        return library.result_type(arrays_and_dtypes)
    sized: list[DType] = []
    zero_dimensional: list[DType] = []
    weak = dt.bool_
    for item in map(number.plain, arrays_and_dtypes):
        if isinstance(item, complex):
            dt.as_dtype(complex)
        elif number.is_number(item):
            own = dt.bool_ if isinstance(item, bool) else dt.int64 if number.is_integer(item) else dt.float32
            weak = promote(weak, own)
        elif dt.dtype_name(item) or isinstance(item, str):
            sized.append(dt.as_dtype(item))
        else:
            item = item if hasattr(item, "dtype") else as_array(item)
            (sized if item.ndim else zero_dimensional).append(dt.as_dtype(item.dtype))
    if sized and dt.is_narrow(functools.reduce(promote, sized)):
        zero_dimensional = []  # the standard has no narrow floats, and in PyTorch a 0-d array does not widen
    if not sized + zero_dimensional:
        return weak
    strong = functools.reduce(promote, sized + zero_dimensional)
    if strong.kind == "c" and weak.kind == "f" and dt.number_kind(strong) != "f":
        raise DTypeError(f"{strong} and a Python float have no common dtype. Convert with fw.astype first.")
    return weak if KIND_ORDER[weak.kind] > KIND_ORDER[strong.kind] else strong


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype, or of an array's."""
    dtype = result_type(type)
    if dt.number_kind(dtype) != "f":
        raise DTypeError(f"finfo takes a floating dtype, got {dtype}. Use iinfo for integers.")
    info = dt.finfo(dtype)
    return FloatInfo(dtype.width, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of an array's."""
    dtype = result_type(type)
    if dt.number_kind(dtype) not in "iu":
        raise DTypeError(f"iinfo takes an integer dtype, got {dtype}. Use finfo for floats.")
    least, greatest = dt.limits(dtype)
    return IntegerInfo(dtype.width, greatest, least, dtype)


def require_kind(value: Any, dtype: DType, what: str) -> None:
    """Refuses a conversion that would truncate floats to integers, or numbers to bools."""
    if KIND_ORDER[(own := result_type(value)).kind] > KIND_ORDER[dtype.kind]:
        raise DTypeError(f"{what} has dtype {own}, which {dtype} cannot hold. Convert one side with fw.astype first.")


def cast(node: Node, dtype: DType) -> Node:
    if node.dtype is dtype:
        return node
    if dt.float32 not in (node.dtype, dtype) and (dt.is_narrow(node.dtype) or dt.is_narrow(dtype)):
        node = cast(node, dt.float32)
    return Cast((node,), node.shape, dtype)


def _require_fit(value: Any, dtype: DType) -> None:
    least, greatest = dt.limits(dtype)
    if isinstance(value, number.Number) and guards().is_unknown(value.term):
        guards().decide(host.greater_equal(value.term, least), True)
        guards().decide(host.less_equal(value.term, greatest), True)
    elif not least <= value <= greatest:
        raise ArgumentError(
            f"the integer {number.hint(value)} does not fit {dtype}, which holds {least} to {greatest}. "
            "Convert the array to a wider dtype first."
        )


def _scalar(value: Any, dtype: DType) -> Node:
    symbolic = isinstance(value, number.Number)
    if dtype.kind == "f":
        if not symbolic:
            return cast(constant(float(value), dt.compute_dtype(dtype)), dtype)
        return cast(Scalar((), (), dt.float64, (value * 1.0 if number.is_integer(value) else value).term.name), dtype)
    if dtype.kind == "b":
        return constant(bool(value), dtype)
    if not number.is_integer(value):
        return cast(_scalar(value, dt.float64), dtype)
    _require_fit(value, dtype)
    if not symbolic:
        return constant(value, dtype)
    name = guards().define(value.term, number.hint(value))
    return cast(Scalar((), (), dt.uint64 if dtype is dt.uint64 else dt.int64, name), dtype)


def convert(value: Any, dtype: DType) -> Array:
    """An array or a Python number as a new array of `dtype`."""
    if number.is_number(value) and dtype.kind != "c":
        return Array(_scalar(number.plain(value), dtype))
    if number.is_number(value) and number.is_integer(value) and dt.number_kind(dtype) in "iu":
        _require_fit(number.plain(value), dtype)
    x = as_array(value)
    if x.node.dtype is not dtype and "c" in (x.node.dtype.kind, dtype.kind):
        return OPS["convert_codes"](x, dtype)
    return Array(cast(x.node, dtype))


def from_number(value: Any) -> Array:
    return convert(value, result_type(value))


def widen(x: Array) -> Array:
    return convert(x, dt.compute_dtype(x.dtype))


def bitcast(x: Array, dtype: DType) -> Array:
    """The same bits as a dtype of the same size."""
    node = x.node.args[0] if isinstance(x.node, Bitcast) and x.node.dtype.kind == "c" else x.node
    return Array(node if node.dtype is dtype else Bitcast((node,), node.shape, dtype))


@operation
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Array:
    """Convert. Floats saturate into integers (NaN gives 0), float8 and float4; integers wrap."""
    x, dtype = as_array(x), dt.as_dtype(dtype)
    return x if x.dtype is dtype and not copy else convert(x, dtype)
