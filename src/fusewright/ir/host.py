"""Host expressions: the integers, floats and conditions that the host computes for each call of a plan.

A `Value` is a constant, an `Index` without loop variables, a float's symbol, or an operator applied to other values.
Operators have Python's semantics, so integers do not wrap and `//` rounds down. Calling one builds an expression:

    host.logical_or(host.equal(stride, 1), host.less(rows * columns, 64))
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix

Value: TypeAlias = "int | float | ix.Expr | FloatSymbol | Apply"
#: Python's precedences, from the loosest.
_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _POWER, _ATOM = range(8)
#: Every operator, by its code.
OPERATORS: dict[int, Operator] = {}


@dataclass(frozen=True)
class FloatSymbol:
    """A float64 that is fixed for one call. An integer's symbol is an `ix.symbol`."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """`code` identifies it in saved files, so it never changes. An operator without a `sign` prints as a call."""

    code: int
    name: str
    function: Callable[..., Any]
    takes: tuple[type, ...]  # `float` also accepts an int
    gives: type | None  # None gives a float if any operand is one, and otherwise an int
    sign: str = ""
    precedence: int = _ATOM

    def __post_init__(self) -> None:
        OPERATORS[self.code] = self

    def __call__(self, *args: Value) -> Apply:
        return Apply(self, args) if float in map(type, args) else _cached(self, *args)  # 0.0 equals -0.0 as a key

    def __reduce__(self) -> tuple[Any, ...]:
        return _operator_with_code, (self.code,)


class Apply:
    """An operator with its operands. Two are equal if they print alike, which tells 1 from 1.0 and 0.0 from -0.0."""

    __slots__ = ("_text", "args", "kind", "operator", "symbols")

    def __init__(self, operator: Operator, args: tuple[Value, ...]) -> None:
        kinds = tuple(map(kind, args))
        pairs = zip(kinds, operator.takes, strict=True)
        if not all(given is taken or (given, taken) == (int, float) for given, taken in pairs):
            raise TypeError(f"the host operator {operator.name} cannot take {args}")
        self.operator, self.args = operator, args
        self.kind: type = operator.gives or (float if float in kinds else int)
        self.symbols: frozenset[str] = symbols(*args)
        self._text = _applied(self, [str(arg) for arg in args])

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Apply) and self._text == other._text

    def __repr__(self) -> str:
        return self._text


@functools.lru_cache(maxsize=4096, typed=True)
def _cached(operator: Operator, *args: Value) -> Apply:
    """A function that is traced on every call makes the same guards each time."""
    return Apply(operator, args)


class Define(NamedTuple):
    """A step of the host program that gives a symbol its value."""

    name: str
    value: Value


class Check(NamedTuple):
    """A step of the host program that rejects the call unless `value` is true."""

    value: Value


def _operator_with_code(code: int) -> Operator:
    return OPERATORS[code]


def _infix(code: int, sign: str, function: Callable[..., Any], precedence: int, gives: type | None = None) -> Operator:
    operand = bool if precedence < _NOT else float
    return Operator(code, function.__name__, function, (operand, operand), gives, sign, precedence)


def _round_to(dtype: dt.DType, value: float) -> float:
    with np.errstate(over="ignore"):
        return float(dtype.numpy.type(value))


def _are_identical(a: float, b: float) -> bool:
    return a.hex() == b.hex()


add = _infix(8, "+", operator.add, _SUM)
subtract = _infix(9, "-", operator.sub, _SUM)
multiply = _infix(10, "*", operator.mul, _PRODUCT)
divide = _infix(11, "/", operator.truediv, _PRODUCT, float)
floor_divide = _infix(12, "//", operator.floordiv, _PRODUCT)
remainder = _infix(13, "%", operator.mod, _PRODUCT)
#: With two integers, the exponent must not be negative.
power = _infix(14, "**", operator.pow, _POWER)
minimum = Operator(15, "min", min, (int, int), int)
maximum = Operator(16, "max", max, (int, int), int)
absolute = Operator(17, "abs", abs, (int,), int)
bit_length = Operator(18, "bit_length", int.bit_length, (int,), int)
less = _infix(24, "<", operator.lt, _COMPARISON, bool)
less_equal = _infix(25, "<=", operator.le, _COMPARISON, bool)
greater = _infix(26, ">", operator.gt, _COMPARISON, bool)
greater_equal = _infix(27, ">=", operator.ge, _COMPARISON, bool)
equal = _infix(28, "==", operator.eq, _COMPARISON, bool)
not_equal = _infix(29, "!=", operator.ne, _COMPARISON, bool)
#: Equality of floats that tells -0.0 from 0.0, and under which NaN equals NaN.
identical = Operator(30, "identical", _are_identical, (float, float), bool)
logical_not = Operator(32, "not ", operator.not_, (bool,), bool, precedence=_NOT)
logical_and = _infix(33, "and", operator.and_, _AND, bool)
logical_or = _infix(34, "or", operator.or_, _OR, bool)
#: For each narrower float, the operator that rounds to it and gives the result as a float64.
ROUND_TO = {
    dtype: Operator(code, f"to_{dtype}", functools.partial(_round_to, dtype), (float,), float)
    for code, dtype in enumerate((dt.float32, dt.float16, dt.bfloat16, dt.float8_e4m3fn, dt.float8_e5m2), 40)
}
#: All the names that `python` prints besides those of symbols.
NAMESPACE: dict[str, Any] = {"__builtins__": {}, "inf": math.inf, "nan": math.nan}
NAMESPACE |= {x.name: x.function for x in OPERATORS.values() if x.precedence == _ATOM}


def symbol(name: str, is_float: bool) -> ix.Expr | FloatSymbol:
    """The symbol of a Python number, which may have any sign."""
    return FloatSymbol(name) if is_float else ix.symbol(name, None)


def is_exactly(x: Value, constant: float) -> Apply:
    """The condition that `x` has this very value."""
    is_special = isinstance(constant, float) and (constant == 0 or math.isnan(constant))
    return identical(x, constant) if is_special else equal(x, constant)


def magic_division(divisor: Value) -> tuple[Apply, Apply]:
    """The multiplier and the shift with which n // divisor == n * multiplier >> shift, for all 0 <= n < 2**31.

    Both fit a uint32 if 1 <= divisor <= 2**31. The product needs 64 bits.
    """
    shift = add(31, bit_length(subtract(divisor, 1)))
    return add(floor_divide(subtract(power(2, shift), 1), divisor), 1), shift


def folded(applied: Operator, args: Sequence[Value]) -> Value:
    """`applied(*args)`, as an `Index` if it is one. The result is for evaluating, and not for the algebra's proofs."""
    match args:
        case [int() | ix.Expr() as a, int() | ix.Expr() as b] if bool not in (type(a), type(b)):
            if applied in (add, subtract) or (applied is multiply and len(ix.terms(a)) * len(ix.terms(b)) <= 1):
                result: Value = applied.function(a, b)
                return result
            if applied in (floor_divide, remainder):
                return ix.of_atom(ix.Atom(applied.sign, "", (a, b), None, None))
    return applied(*args)


def kind(x: Value) -> type:
    """The Python type of its value: bool, int or float."""
    if isinstance(x, Apply):
        return x.kind
    if isinstance(x, ix.Expr | int | np.integer):
        return bool if type(x) is bool else int
    if isinstance(x, float | FloatSymbol):
        return float
    raise TypeError(f"a {type(x).__name__} is not a host expression")


def symbols(*xs: Value) -> frozenset[str]:
    """The names of the symbols that these expressions use."""
    found: frozenset[str] = frozenset()
    for x in xs:
        if isinstance(x, ix.Expr):
            found |= ix.names(x)
        elif isinstance(x, Apply):
            found |= x.symbols
        elif isinstance(x, FloatSymbol):
            found |= {x.name}
    return found


def evaluate(x: Value, values: Mapping[str, Any]) -> Any:
    """The symbols' values may be of any type that has Python's operators, such as a framework's symbolic integers."""

    def atom(factor: ix.Atom) -> Any:
        if not factor.args:
            return values[factor.name]
        return evaluate((remainder if factor.op == "%" else floor_divide)(*factor.args), values)

    if isinstance(x, ix.Expr):
        return sum(math.prod(map(atom, monomial), start=coefficient) for monomial, coefficient in x.terms)
    if isinstance(x, Apply):
        return x.operator.function(*[evaluate(arg, values) for arg in x.args])
    return values[x.name] if isinstance(x, FloatSymbol) else x


def python(x: Value, spell: Callable[[str], str]) -> str:
    """Python that computes `x` in `NAMESPACE`. A symbol's name reaches the text only as `spell` writes it."""

    def atom(factor: ix.Atom) -> str:
        if not factor.args:
            return spell(factor.name)
        dividend, divisor = (python(arg, spell) for arg in factor.args)
        return f"(({dividend}) {'%' if factor.op == '%' else '//'} ({divisor}))"

    if isinstance(x, ix.Expr):
        return ix.render(x, atom)
    if isinstance(x, Apply):
        return _applied(x, [python(arg, spell) for arg in x.args])
    return spell(x.name) if isinstance(x, FloatSymbol) else repr(kind(x)(x))


def _precedence(x: Value) -> int:
    if isinstance(x, Apply):
        return x.operator.precedence
    if isinstance(x, ix.Expr):
        (monomial, coefficient), *others = x.terms
        return _SUM if others or coefficient < 0 else _ATOM if len(monomial) == coefficient == 1 else _PRODUCT
    return _SUM if str(x).startswith("-") else _ATOM


def _applied(x: Apply, operands: Sequence[str]) -> str:
    sign, own = x.operator.sign, x.operator.precedence
    if not sign:
        return f"{x.operator.name}({', '.join(operands)})"
    least = own + (own == _POWER), own + 1  # ** groups from the right, and the others from the left
    parts = zip(operands, x.args, least, strict=True)
    return f" {sign} ".join([text if _precedence(arg) >= needed else f"({text})" for text, arg, needed in parts])
