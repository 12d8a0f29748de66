"""Makes up size hints for unbacked symbols: the sizes and numbers that depend on a tensor's values.

An estimate serves to check that an op lowers, to choose what is fast, and to make a first plan. No result depends on
it, since a region is traced again from the real tensors. It leaves nothing in PyTorch's shape environment.
"""

import weakref
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

#: The estimate for a length with no small upper bound. It has many divisors, as reshapes need.
_TYPICAL = 960


class _Estimates:
    """A value for each symbol of a shape environment, which meets its runtime assertions where that is easy."""

    def __init__(self, shapes: Any) -> None:
        self.version = _version(shapes)
        self._ranges = shapes.var_to_range
        backed = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
        self._settled = {**getattr(shapes, "var_to_hint_override", {}), **backed}
        self.values = {symbol: self._typical(symbol) for symbol in self._ranges} | self._settled
        conditions = [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
        for condition in sorted(conditions, key=lambda x: not isinstance(x, sympy.Eq)):
            if condition.is_Relational and not self._holds(condition, self.values):
                self._solve(condition)

    def _bounds(self, symbol: Any) -> tuple[Any, Any]:
        """The symbol's range, without 0 and 1 if it has more: those lengths say nothing of strides and broadcasts."""
        bounds = self._ranges[symbol]
        return max(bounds.lower, min(2, bounds.upper)), bounds.upper

    def _typical(self, symbol: Any) -> Any:
        least, most = self._bounds(symbol)
        if not symbol.is_integer:
            return sympy.Float(least)
        if self._ranges[symbol].lower < 0:  # it is no length, and a small number is a valid index
            return sympy.Integer(least)
        return sympy.Integer(max(least, _TYPICAL if most > 2 * _TYPICAL else int(most) // 2))

    @staticmethod
    def _holds(condition: Any, values: dict[Any, Any]) -> bool:
        return sympy.sympify(condition.xreplace(values)) is sympy.true

    def _solve(self, condition: Any) -> None:
        """Meets a linear condition, such as that counts add up to a length, with values that are about equal."""
        terms = sympy.sympify((condition.lhs - condition.rhs).xreplace(self._settled)).as_coefficients_dict()
        constant, symbols = terms.pop(sympy.S.One, 0), sorted(terms, key=str)
        if not symbols or not all(x.is_Symbol and x.is_integer for x in symbols):
            return
        total, last = sum(terms.values()), symbols[-1]
        common = -constant // total if total else min(map(self.values.__getitem__, symbols))
        rest = -(constant + total * common) // terms[last]
        for step in (0, -1, 1):  # a strict inequality needs one more or one less
            found = dict.fromkeys(symbols, common) | {last: common + rest + step}
            fits = all(self._bounds(x)[0] <= value <= self._bounds(x)[1] for x, value in found.items())
            if fits and self._holds(condition, self.values | found):
                self.values |= found
                self._settled |= found if isinstance(condition, sympy.Eq) else {}
                return


_known: weakref.WeakKeyDictionary[Any, _Estimates] = weakref.WeakKeyDictionary()


def _version(shapes: Any) -> tuple[int, int]:
    return len(shapes.var_to_range), sum(map(len, shapes.deferred_runtime_asserts.values()))


def is_unbacked(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and value.node.hint is None


def estimate(value: Any) -> Any:
    """A plausible Python number for an unbacked one, or None if its formula has no value there."""
    shapes = value.node.shape_env
    if shapes is None:
        return None
    if shapes not in _known or _known[shapes].version != _version(shapes):
        _known[shapes] = _Estimates(shapes)
    try:
        return value.node.pytype(value.node.expr.xreplace(_known[shapes].values))
    except (ArithmeticError, TypeError, ValueError, AssertionError):
        return None
