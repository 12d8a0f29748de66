"""Python numbers whose value comes with each call: numeric arguments, and the lengths of axes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError
from fusewright.ir.index import Index
from fusewright.ops.trace import ACTIVE, active_library, current, guards, refused, resuming

_POLYNOMIAL = (host.add, host.subtract, host.multiply)
_Apply = Callable[[host.Operator, Any, Any], Any]


def _method(apply: _Apply, op: host.Operator, swap: bool = False) -> Callable[..., Any]:
    @resuming
    def method(self: Number, other: Any) -> Any:
        with current().in_users_code(False):
            if not is_number(other):
                return NotImplemented
            a, b = (other, self) if swap else (self, other)
            return _as_numpy_does(apply, op, a, b) if dtype_of(a) or dtype_of(b) else apply(op, a, b)

    return method


def _both_ways(op: host.Operator) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _method(_arithmetic, op), _method(_arithmetic, op, swap=True)


def _fixing(function: Callable[..., Any], swap: bool = False) -> Callable[..., Any]:
    """A method that needs the actual value, and so specialises the plan to it."""
    return lambda self, *rest: function(*rest, self.fixed()) if swap else function(self.fixed(), *rest)


def _arithmetic(op: host.Operator, a: Any, b: Any) -> Any:
    left, right = expression(a), expression(b)
    if is_integer(a) and is_integer(b):
        x, y = as_index(a), as_index(b)
        if op in _POLYNOMIAL:
            return wrap(op.function(x, y))
        if op in (host.floor_divide, host.remainder) and guards().at_most(1, y):
            quotient = guards().quotient(x, y)
            return wrap(quotient if op is host.floor_divide else x - quotient * y)
        if op is host.power and not guards().at_most(0, y):  # a negative exponent gives a float
            left = host.multiply(left, 1.0)
    value = op.function(hint(a), hint(b))
    if isinstance(value, complex):
        raise ArgumentError(f"{hint(a)} ** {hint(b)} is complex, and fusewright has no complex numbers.")
    return named(guards().define(op(left, right), value))


def _compare(op: host.Operator, a: Any, b: Any) -> bool:
    if op is host.equal and is_integer(a) and is_integer(b):
        return guards().equal(as_index(a), as_index(b), needed=False)
    return guards().decide(op(expression(a), expression(b)), op.function(hint(a), hint(b)))


def _as_numpy_does(apply: _Apply, op: host.Operator, a: Any, b: Any) -> Any:
    """Arithmetic or a comparison in which a NumPy scalar takes part. NumPy itself says what the dtypes are."""
    samples = [(dtype.numpy.type if (dtype := dtype_of(x)) else type(hint(x)))(1) for x in (a, b)]
    common = dt.as_dtype((samples[0] + samples[1]).dtype)
    operands = [plain(x) if dtype_of(x) or common.kind != "f" else _rounded(x, common) for x in (a, b)]
    value = apply(op, *operands)
    if op.gives is bool:
        return np.bool_(value)
    dtype = dt.as_dtype(op.function(*samples).dtype)
    if dtype.kind == "f":
        return typed(_rounded(value, dtype), dtype)
    if not is_integer(value):
        raise ArgumentError(f"a NumPy {dtype} cannot be raised to a negative integer power. Convert it to a float.")
    least, greatest = dt.limits(dtype)
    return typed(value if least <= value <= greatest else (value - least) % 2**dtype.bits + least, dtype)


def _rounded(value: Any, dtype: DType) -> Any:
    if dtype is dt.float64:
        return float(value) if not isinstance(value, Number) else value * 1.0 if is_integer(value) else value
    op = host.ROUND_TO[dtype]
    rounded = op.function(hint(value))
    return named(guards().define(op(value.term), rounded)) if isinstance(value, Number) else rounded


class Number:
    """An int or float that the host computes for each call.

    Arithmetic stays symbolic. A comparison guards the plan on its outcome, and anything that needs the
    actual value (`range(n)`, `math.sqrt(x)`) guards the plan on that value.
    """

    __slots__ = ("_term", "_trace")
    __array_priority__ = 100

    def __init__(self, term: ix.Expr | host.FloatSymbol) -> None:
        self._term, self._trace = term, current()

    @property
    def term(self) -> ix.Expr | host.FloatSymbol:
        """A polynomial for an int, and a symbol for a float. It has a meaning only in its own trace."""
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
        value = hint(self)
        guards().require_known(self.term)
        guards().decide(host.is_exactly(self.term, value), True)
        return value

    __add__, __radd__ = _both_ways(host.add)
    __sub__, __rsub__ = _both_ways(host.subtract)
    __mul__, __rmul__ = _both_ways(host.multiply)
    __truediv__, __rtruediv__ = _both_ways(host.divide)
    __floordiv__, __rfloordiv__ = _both_ways(host.floor_divide)
    __mod__, __rmod__ = _both_ways(host.remainder)
    __pow__, __rpow__ = _both_ways(host.power)
    __lt__, __le__ = _method(_compare, host.less), _method(_compare, host.less_equal)
    __gt__, __ge__ = _method(_compare, host.greater), _method(_compare, host.greater_equal)
    __eq__ = _method(_compare, host.equal)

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
        return not _compare(host.equal, plain(self), 0)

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

    def __init__(self, term: ix.Expr | host.FloatSymbol, dtype: DType) -> None:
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
    """The number as a NumPy scalar of the dtype, which must hold it exactly."""
    return Scalar(value.term, dtype) if isinstance(value, Number) else dtype.numpy.type(value)


def dtype_of(value: Any) -> DType | None:
    """The dtype of a NumPy scalar, real or traced; None for anything else."""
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
    return Number(host.symbol(name, is_float=not isinstance(guards().hints[name], int)))


def as_index(value: Any, what: str = "a size or index") -> Index:
    if isinstance(value, Number) and isinstance(value.term, ix.Expr):
        return value.term
    if isinstance(value, ix.Expr):
        return value
    if not is_integer(value):
        raise ArgumentError(f"{what} must be an int, got {type(hint(value)).__name__}.")
    return int(value)


def expression(value: Any) -> host.Value:
    """A number, traced or not, as a host expression."""
    if isinstance(value, Number):
        return value.term
    return float(value) if isinstance(value, float) else int(value)


def hint(value: Any) -> Any:
    """A traced number's value in the call that is being traced. It leaves no guard."""
    return host.evaluate(value.term, guards().hints) if isinstance(value, Number) else value
