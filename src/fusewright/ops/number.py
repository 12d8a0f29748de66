"""Python numbers whose value comes with each call: numeric arguments, and the lengths of axes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError
from fusewright.ir.guards import BUILTINS
from fusewright.ir.index import Index
from fusewright.ops.trace import ACTIVE, active_library, current, guards, refused, resuming

_POLYNOMIAL = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_ARITHMETIC = _POLYNOMIAL | {"/": operator.truediv, "//": operator.floordiv, "%": operator.mod, "**": operator.pow}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}


def _method(apply: Callable[[str, Any, Any], Any], sign: str, swap: bool = False) -> Callable[..., Any]:
    @resuming
    def method(self: Number, other: Any) -> Any:
        with current().in_users_code(False):
            if not is_number(other):
                return NotImplemented
            a, b = (other, self) if swap else (self, other)
            return _as_numpy_does(apply, sign, a, b) if dtype_of(a) or dtype_of(b) else apply(sign, a, b)

    return method


def _fixing(function: Callable[..., Any], swap: bool = False) -> Callable[..., Any]:
    """A method that needs the actual value."""
    return lambda self, *rest: function(*rest, self.fixed()) if swap else function(self.fixed(), *rest)


def _arithmetic(sign: str, a: Any, b: Any) -> Any:
    if is_integer(a) and is_integer(b):
        x, y = as_index(a), as_index(b)
        if sign in _POLYNOMIAL:
            return wrap(_POLYNOMIAL[sign](x, y))
        if sign in ("//", "%") and guards().at_most(1, y):
            quotient = guards().quotient(x, y)
            return wrap(quotient if sign == "//" else x - quotient * y)
        if sign == "**":
            guards().at_most(0, y)  # the exponent's sign decides between int and float
    value = _ARITHMETIC[sign](typical(a), typical(b))
    if isinstance(value, complex):
        raise ArgumentError(f"{typical(a)} ** {typical(b)} is complex, and fusewright has no complex numbers.")
    return defined(f"({source(a)}) {sign} ({source(b)})", value)


def _compare(sign: str, a: Any, b: Any) -> bool:
    if sign == "==" and is_integer(a) and is_integer(b):
        return guards().equal(as_index(a), as_index(b), needed=False)
    return guards().decide(f"{source(a)} {sign} {source(b)}", _COMPARISONS[sign](typical(a), typical(b)))


def _as_numpy_does(apply: Callable[[str, Any, Any], Any], sign: str, a: Any, b: Any) -> Any:
    """Arithmetic or a comparison in which a NumPy scalar takes part. NumPy itself says what the dtypes are."""
    samples = [(dtype.numpy.type if (dtype := dtype_of(x)) else type(typical(x)))(1) for x in (a, b)]
    common = dt.as_dtype((samples[0] + samples[1]).dtype)
    operands = [plain(x) if dtype_of(x) or common.kind != "f" else _rounded(x, common) for x in (a, b)]
    value = apply(sign, *operands)
    if sign in _COMPARISONS:
        return np.bool_(value)
    dtype = dt.as_dtype(_ARITHMETIC[sign](*samples).dtype)
    if dtype.kind == "f":
        return typed(_rounded(value, dtype), dtype)
    if not is_integer(value):
        raise ArgumentError(f"a NumPy {dtype} cannot be raised to a negative integer power. Convert it to a float.")
    least, greatest = dt.limits(dtype)
    return typed(value if least <= value <= greatest else (value - least) % 2**dtype.bits + least, dtype)


def _rounded(value: Any, dtype: DType) -> Any:
    if not isinstance(value, Number):
        return BUILTINS["rounded"](value, dtype.name)
    if dtype is dt.float64:
        return value * 1.0 if is_integer(value) else value
    return defined(f"rounded({source(value)}, {dtype.name!r})", _rounded(typical(value), dtype))


class Number:
    """An int or float that the host computes for each call.

    Arithmetic stays symbolic. A comparison guards the plan on its outcome, and anything that needs the
    actual value (`range(n)`, `math.sqrt(x)`) guards the plan on that value.
    """

    __slots__ = ("_term", "_trace")
    __array_priority__ = 100

    def __init__(self, term: ix.Expr | str) -> None:
        self._term, self._trace = term, current()

    @property
    def term(self) -> ix.Expr | str:
        """A polynomial for an int, a symbol's name for a float. In another trace it would mean something else."""
        trace = ACTIVE.get()
        if trace is not self._trace and trace is not None and self._trace not in trace.ancestors:
            raise refused("a number left over from an earlier trace, or of another fusion, was used. Store int(n).")
        return self._term

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(n, int)` takes the same branch in a trace as outside one."""
        dtype = dtype_of(self) if active_library() else None
        return dtype.numpy.type if dtype else int if isinstance(self._term, ix.Expr) else float

    @resuming
    def fixed(self) -> Any:
        if isinstance(self.term, ix.Expr):
            return guards().fix(self.term)
        value = typical(self)
        guards().require_known(self.term)
        guards().decide(f"{self.term}.hex() == {value.hex()!r}", True)  # tells -0.0 from 0.0, and matches NaN
        return value

    __add__, __radd__ = _method(_arithmetic, "+"), _method(_arithmetic, "+", swap=True)
    __sub__, __rsub__ = _method(_arithmetic, "-"), _method(_arithmetic, "-", swap=True)
    __mul__, __rmul__ = _method(_arithmetic, "*"), _method(_arithmetic, "*", swap=True)
    __truediv__, __rtruediv__ = _method(_arithmetic, "/"), _method(_arithmetic, "/", swap=True)
    __floordiv__, __rfloordiv__ = _method(_arithmetic, "//"), _method(_arithmetic, "//", swap=True)
    __mod__, __rmod__ = _method(_arithmetic, "%"), _method(_arithmetic, "%", swap=True)
    __pow__, __rpow__ = _method(_arithmetic, "**"), _method(_arithmetic, "**", swap=True)
    __lt__, __le__ = _method(_compare, "<"), _method(_compare, "<=")
    __gt__, __ge__ = _method(_compare, ">"), _method(_compare, ">=")
    __eq__ = _method(_compare, "==")

    __index__, __int__, __float__ = _fixing(operator.index), _fixing(int), _fixing(float)
    __hash__, __round__, __format__ = _fixing(hash), _fixing(round), _fixing(format)
    __trunc__, __invert__ = _fixing(int), _fixing(operator.invert)
    __and__ = __rand__ = _fixing(operator.and_)
    __or__ = __ror__ = _fixing(operator.or_)
    __xor__ = __rxor__ = _fixing(operator.xor)
    __lshift__, __rlshift__ = _fixing(operator.lshift), _fixing(operator.lshift, swap=True)
    __rshift__, __rrshift__ = _fixing(operator.rshift), _fixing(operator.rshift, swap=True)
    __divmod__, __rdivmod__ = _fixing(divmod), _fixing(divmod, swap=True)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed(), dtype)

    @resuming
    def __bool__(self) -> bool:
        return not _compare("==", plain(self), 0)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Number:
        return self

    def __abs__(self) -> Any:
        return (0 - self) if self <= 0 else self

    def __repr__(self) -> str:
        if self._trace.guards.is_unknown(self._term):
            return str(self._term)
        with self._trace.active():  # which may be over, if an exception holds the number
            return str(self.fixed())


class Scalar(Number):
    """A NumPy scalar that the host computes for each call. It keeps its dtype, and rounds and wraps to it."""

    __slots__ = ("_dtype",)
    shape, ndim, size = (), 0, 1

    def __init__(self, term: ix.Expr | str, dtype: DType) -> None:
        super().__init__(term)
        self._dtype = dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    def fixed(self) -> Any:
        return self.dtype.type(super().fixed())

    def item(self) -> Number:
        return Number(self.term)


def typed(value: Any, dtype: DType) -> Any:
    """A number that the dtype holds exactly, as a NumPy scalar."""
    return Scalar(value.term, dtype) if isinstance(value, Number) else dtype.numpy.type(value)


def dtype_of(value: Any) -> DType | None:
    """That of a NumPy scalar, real or traced; None for anything else."""
    if issubclass(type(value), np.generic):
        return dt.DTYPES.get(value.dtype.name)
    return value._dtype if type(value) is Scalar else None


def plain(value: Any) -> Any:
    """A NumPy scalar as the Python number it holds; anything else as it is."""
    kind = type(value)
    return value.item() if issubclass(kind, np.generic | Scalar) and not issubclass(kind, np.void) else value


def is_number(value: Any) -> bool:
    return issubclass(type(plain(value)), int | float | Number)


def is_integer(value: Any) -> bool:
    return isinstance(value.term, ix.Expr) if isinstance(value, Number) else isinstance(plain(value), int)


def wrap(x: Index) -> Any:
    x = guards().resolve(x)
    return x if isinstance(x, int) else Number(x)


def named(name: str) -> Number:
    return Number(ix.symbol(name, None) if isinstance(guards().typical[name], int) else name)


def defined(text: str, value: Any) -> Number:
    return named(guards().define(text, value))


def as_index(value: Any, what: str = "a size or index") -> Index:
    if isinstance(value, Number) and isinstance(value.term, ix.Expr):
        return value.term
    if isinstance(value, ix.Expr):
        return value
    if not is_integer(value):
        raise ArgumentError(f"{what} must be an int, got {type(typical(value)).__name__}.")
    return int(value)


def source(value: Any) -> str:
    """Python that computes the number from the call's symbols."""
    if isinstance(value, Number):
        return str(value.term)
    return repr(float(value) if isinstance(value, float) else int(value))


def typical(value: Any) -> Any:
    if not isinstance(value, Number):
        return value
    return guards().value(value.term) if isinstance(value.term, ix.Expr) else guards().typical[value.term]
