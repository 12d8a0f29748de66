"""NumPy's rules, and CuPy's and JAX's where they differ. No value loses range or digits that the library keeps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError
from fusewright.ops import casts, number, reductions
from fusewright.ops.array import Array, Storage, as_array
from fusewright.ops.libraries.base import WRITES, ArrayApi, Op, is_weak, leaves, mapped

#: These give a 0-d array where the other ops give a scalar.
_GIVE_ARRAYS = {"asarray", "full", "zeros", "ones", "full_like", "zeros_like", "ones_like", "where", "broadcast_to"}
#: These give a scalar only for a scalar.
_KEEP_KIND = {"astype", "reshape", "squeeze", "permute_dims", "moveaxis", "broadcast_arrays"}
_MATMULS = {"matmul", "grouped_matmul", "conv", "conv_data_gradient", "conv_weight_gradient"}


def _least_float(dtype: DType) -> DType:
    """NumPy takes the narrowest float that holds all of an integer dtype's values, or float64 if none does."""
    return dt.float16 if dtype.bits == 8 else dt.float32 if dtype.bits == 16 else dt.float64


def _promote(a: DType, b: DType) -> DType:
    dtype = casts.promote(a, b)
    other = b if dtype is a else a
    if dtype.kind == "f" and other.kind in "iu" and other.bits > 8:
        return casts.promote(dtype, _least_float(other))
    return dtype


def _statistic(op: Op) -> Callable[..., Array]:
    def method(x: Array, axis: Any = None, *, ddof: Any = None, dtype: Any = None, **options: Any) -> Any:
        if dtype is not None or x.node.dtype.kind != "f":
            x = casts.astype(x, dt.float64 if dtype is None else dtype)
        return op(x, axis, **options) if ddof is None else op(x, axis, correction=ddof, **options)

    return method


class CuPy(ArrayApi):
    """NumPy's dtypes, without its scalars: an element of a vector is a 0-d view.

    What is made with no dtype is float32 in a program that has floats, all of them narrower than float64.
    """

    clip_promotes = True
    methods: ClassVar = {op.__name__: _statistic(op) for op in (reductions.mean, reductions.var, reductions.std)}

    def __init__(self, array_type: type) -> None:
        super().__init__(array_type)
        self.floats: set[DType] = set()  # the program's, so far
        self._assumed_float32 = False
        self._byte_matmuls: set[Storage] = set()  # int32 here, but bytes in NumPy, which float32 holds

    def dtype(self, dtype: DType) -> Any:
        return dtype.numpy

    def observe(self, dtype: DType | None) -> None:
        if dtype and dtype.kind == "f":
            self.floats.add(dtype)
            self.assumed_wrongly |= self._assumed_float32 and dtype is dt.float64

    def default_float(self) -> DType:
        if self.floats and dt.float64 not in self.floats:
            self._assumed_float32 = True
            return dt.float32
        return dt.float64

    def float_dtype(self, op: str, dtype: DType) -> DType:
        return dt.float64 if op == "divide" else casts.promote(_least_float(dtype), dt.float32)

    def common_dtype(self, operands: Sequence[Any]) -> DType:
        weak = [x for x in operands if is_weak(x)]
        strong = [x if isinstance(x, DType) else number.dtype_of(x) or x.dtype for x in operands if not is_weak(x)]
        if not strong:
            dtype = casts.result_type(*weak)
            return self.default_float() if dtype.kind == "f" else dtype
        if any(dt.is_float8(dtype) for dtype in strong):  # only a scalar may widen float8
            scalars = [dtype for dtype in map(number.dtype_of, operands) if dtype and dtype.kind == "f"]
            own = casts.result_type(*operands)
            return max([own, *scalars], key=lambda dtype: dtype.bits)
        if any(dtype.kind == "f" for dtype in strong):
            is_matmul = [isinstance(x, Array) and x.storage in self._byte_matmuls for x in operands if not is_weak(x)]
            strong = [dt.int8 if is_one else dtype for dtype, is_one in zip(strong, is_matmul, strict=True)]
        dtype = functools.reduce(_promote, strong)
        mixed = casts.result_type(dtype, *weak)
        return dt.float64 if mixed.kind == "f" and dtype.kind != "f" else mixed

    def run(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        for x in leaves([args, result]):
            self.observe(x.dtype if isinstance(x, Array) else None)
        if op.__name__ in _MATMULS and result.dtype is dt.int32 and all(as_array(x).dtype.bits == 8 for x in args[:2]):
            self._byte_matmuls.add(result.storage)
        return result


class NumPy(CuPy):
    """Adds NumPy's scalars, which are immutable copies, to the rules that it shares with CuPy."""

    def class_of(self, x: Array) -> type:
        return x.node.dtype.numpy.type if x.is_scalar else np.ndarray

    def is_immutable(self, x: Array) -> bool:
        return x.is_scalar

    def gives_view(self, index: Array) -> bool:
        return index.is_scalar

    def run(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name, is_scalar = op.__name__, bool(args) and isinstance(args[0], Array) and args[0].is_scalar
        if name in WRITES:
            if is_scalar:
                raise ArgumentError("a NumPy scalar cannot be assigned to. Make an array of it with fw.asarray.")
            return super().run(op, args, kwargs)
        if is_scalar:
            args[0] = args[0].copy()  # so that no view of it can be written through
        result = super().run(op, args, kwargs)
        keeps_array = name == "getitem" and any(item is ... for item in leaves(args[1]))
        if keeps_array or name in _GIVE_ARRAYS or (name in _KEEP_KIND and not is_scalar):
            return result
        return mapped(_as_scalar, result)


def _as_scalar(x: Any) -> Any:
    if not isinstance(x, Array) or x.ndim:
        return x
    scalar = x.copy()
    scalar.is_scalar = True
    return scalar


class Jax(ArrayApi):
    """JAX promotes as we do. A float64 array shows that its 64-bit mode is on."""

    _has_float64 = False

    def dtype(self, dtype: DType) -> Any:
        return dtype.numpy

    def is_immutable(self, x: Array) -> bool:
        return True

    def observe(self, dtype: DType | None) -> None:
        self._has_float64 |= dtype is dt.float64

    def default_float(self) -> DType:
        return dt.float64 if self._has_float64 else dt.float32

    def float_dtype(self, op: str, dtype: DType) -> DType:
        return dt.float64 if dtype.bits == 64 else dt.float32
