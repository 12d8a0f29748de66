"""CUTLASS's element types, and the conversions of values that enter and leave an epilogue."""

from __future__ import annotations

from typing import Any, NamedTuple

from fusewright.cutlass.library import DataType
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import DTypeError
from fusewright.ops import casts, elementwise
from fusewright.ops.array import Array

DTYPES = {
    DataType.u8: dt.uint8,
    DataType.s8: dt.int8,
    DataType.s32: dt.int32,
    DataType.e4m3: dt.float8_e4m3fn,
    DataType.e5m2: dt.float8_e5m2,
    DataType.f16: dt.float16,
    DataType.bf16: dt.bfloat16,
    DataType.f32: dt.float32,
    DataType.tf32: dt.float32,
    DataType.f64: dt.float64,
}


class Elements(NamedTuple):
    A: DataType
    B: DataType
    C: DataType
    D: DataType
    accumulator: DataType


def as_element(spec: Any, what: str, void: bool = False) -> DataType:
    """The `DataType` for a `DataType` or for any framework's dtype."""
    if isinstance(spec, DataType) and (void or spec is not DataType.void):
        return spec
    name = dt.dtype_name(spec)
    for element, dtype in DTYPES.items():
        if dtype.name == name:
            return element
    known = ", ".join(element.name for element in DTYPES)
    raise DTypeError(f"{what} cannot be {name or repr(spec)}. Use one of these DataTypes, or its dtype: {known}.")


def require(name: str, x: Array, element: DataType, owner: str = "the plan") -> None:
    if x.dtype is not DTYPES[element]:
        raise DTypeError(f"{name} holds {x.dtype}, but {owner} says {DTYPES[element]}. Convert it, or change {owner}.")


def magnitude(dtype: dt.DType) -> int:
    """The greatest absolute value of an integer dtype."""
    return max(abs(int(limit)) for limit in dt.limits(dtype))


def loaded(x: Any, doubles: bool) -> Array:
    """Converts an array or a number to the dtype that an epilogue computes in. Integers become int32."""
    is_float = casts.result_type(x).kind == "f"
    return casts.convert(x, dt.float64 if doubles else dt.float32 if is_float else dt.int32)


def stored(x: Array, element: DataType) -> Array:
    """Converts a result as CUTLASS does: a conversion to an integer rounds to nearest, and saturates."""
    dtype = DTYPES[element]
    if dtype.kind != "f" and x.dtype is not dtype:
        x = elementwise.round(x) if x.dtype.kind == "f" else elementwise.clip(x, *dt.limits(dtype))
    return casts.convert(x, dtype)
