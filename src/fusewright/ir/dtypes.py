"""The element types."""

from __future__ import annotations

import contextlib
import functools
import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.ir.errors import DTypeError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. `kind` is "b" (bool), "i" (signed), "u" (unsigned), "f" (floating) or "c" (a code)."""

    name: str
    kind: str
    bits: int
    _field: DType | None = None
    _width: int = 0

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        """Also equal to its name, and to the same dtype of any framework, such as `np.float32` or `xp.float32`."""
        if isinstance(other, DType):
            return self is other
        return (dtype_name(other) or str(other).rpartition(".")[2]) == self.name

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        """There is one object for each dtype."""
        return (_triple, (self._field,)) if self._field else (as_dtype, (self.name,))

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def width(self) -> int:
        """The bits that an element takes when it is packed. Otherwise even an int4 has a byte to itself."""
        return self._width or self.bits

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self._field:
            return np.dtype([("", self._field.numpy)] * 3)
        found: np.dtype[Any] = np.dtype(np.uint8 if self is float4_e2m1fn_x2 else getattr(self._home, self.name))
        return found

    @property
    def _home(self) -> Any:
        """ml_dtypes takes longer to import than all of fusewright, so it waits until one of its own is needed."""
        is_extra = self.kind == "c" or self.name.startswith(("bfloat", "float8"))
        return importlib.import_module("ml_dtypes") if is_extra else np


bool_ = DType("bool", "b", 8)
int8 = DType("int8", "i", 8)
int16 = DType("int16", "i", 16)
int32 = DType("int32", "i", 32)
int64 = DType("int64", "i", 64)
uint8 = DType("uint8", "u", 8)
uint16 = DType("uint16", "u", 16)
uint32 = DType("uint32", "u", 32)
uint64 = DType("uint64", "u", 64)
float8_e4m3fn = DType("float8_e4m3fn", "f", 8)
float8_e5m2 = DType("float8_e5m2", "f", 8)
float16 = DType("float16", "f", 16)
bfloat16 = DType("bfloat16", "f", 16)
float32 = DType("float32", "f", 32)
float64 = DType("float64", "f", 64)

DTYPES = {dtype.name: dtype for dtype in list(globals().values()) if isinstance(dtype, DType)}

int2 = DType("int2", "c", 8, _width=2)
uint2 = DType("uint2", "c", 8, _width=2)
int4 = DType("int4", "c", 8, _width=4)
uint4 = DType("uint4", "c", 8, _width=4)
float4_e2m1fn = DType("float4_e2m1fn", "c", 8, _width=4)
float4_e2m1fn_x2 = DType("float4_e2m1fn_x2", "c", 8)
float8_e8m0fnu = DType("float8_e8m0fnu", "c", 8)

#: Codes have no arithmetic. Kernels move them as bytes, and ops/codes.py converts them.
CODES = {x.name: x for x in (int2, uint2, int4, uint4, float4_e2m1fn, float4_e2m1fn_x2, float8_e8m0fnu)}
#: Three floats as one element, for a reduction that carries several numbers. No user's array has such a dtype.
TRIPLES = {dtype: DType(f"{dtype}x3", "t", 3 * dtype.bits, dtype) for dtype in (float32, float64)}


def _triple(field: DType) -> DType:
    return TRIPLES[field]


def dtype_name(spec: Any) -> str | None:
    """The name of a dtype of any framework, supported or not; None for what is no dtype."""
    if isinstance(spec, DType | np.dtype):
        return spec.name
    if type(spec).__module__ == "torch" and type(spec).__name__ == "dtype":
        return str(spec).removeprefix("torch.")
    if isinstance(spec, type):
        is_scalar_type = spec in (bool, int, float) or issubclass(spec, np.generic | complex)
        if is_scalar_type or isinstance(getattr(spec, "dtype", None), np.dtype):
            with contextlib.suppress(TypeError):  # an abstract type, such as np.floating
                return np.dtype(spec).name
    return None


#: NumPy's short names, such as "f4".
_TYPE_CODES = {
    f"{x.kind}{x.itemsize}": x for x in DTYPES.values() if x.kind in "iu" or x in (float16, float32, float64)
}


def as_dtype(spec: Any) -> DType:
    """Our dtype for a name or for a NumPy, PyTorch, CuPy or JAX dtype."""
    name = spec if isinstance(spec, str) else dtype_name(spec) or repr(spec)
    if name in DTYPES or name in CODES:
        return DTYPES.get(name) or CODES[name]
    if isinstance(spec, str) and spec in _TYPE_CODES:
        return _TYPE_CODES[spec]
    if "complex" in name:
        raise DTypeError(
            f"{name} is not supported: fusewright has no complex dtypes. "
            "Pass the real and imaginary parts as separate arrays."
        )
    raise DTypeError(f"dtype {name} is not supported. Convert to one of: {', '.join(DTYPES)}.")


def is_float8(dtype: DType) -> bool:
    return dtype.kind == "f" and dtype.bits == 8


def is_narrow(dtype: DType) -> bool:
    """Narrow floats are only stored, selected, and cast to and from float32."""
    return dtype.kind == "f" and dtype.bits < 32


def compute_dtype(dtype: DType) -> DType:
    return float32 if is_narrow(dtype) else dtype


def accumulator_dtype(operand: DType) -> DType:
    """The dtype in which a matmul of such operands accumulates."""
    return int32 if operand.kind != "f" and operand.bits == 8 else compute_dtype(operand)


def field_of(dtype: DType) -> DType | None:
    """The dtype of a triple's fields."""
    return dtype._field


def unsigned(bits: int) -> DType:
    return DTYPES[f"uint{bits}"]


def number_kind(dtype: DType) -> str:
    """The dtype's kind, or for a code that of the one number that it stands for."""
    return dtype.name[0] if dtype.kind == "c" and dtype is not float4_e2m1fn_x2 else dtype.kind


def finfo(dtype: DType) -> Any:
    return dtype._home.finfo(dtype.numpy)


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value; infinite for floats."""
    if number_kind(dtype) == "f":
        return -np.inf, np.inf
    if dtype.kind == "b":
        return False, True
    info = dtype._home.iinfo(dtype.numpy)
    return info.min, info.max
