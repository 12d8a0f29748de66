"""Host expressions, against Python's own arithmetic."""

import math
import operator
import pickle
import random

import pytest

from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.guards import Guards

N, K, X = ix.symbol("n"), ix.symbol("k", None), host.FloatSymbol("x")
VALUES = {"n": 7, "k": -3, "x": -0.75}
LEAVES = [(N, 7), (K, -3), (X, -0.75), (-N, -7), (N * K - 2, -23), (3 * (N // 2), 9), (-2, -2), (5, 5), (-1.5, -1.5)]
ARITHMETIC = {
    host.add: operator.add,
    host.subtract: operator.sub,
    host.multiply: operator.mul,
    host.divide: operator.truediv,
    host.floor_divide: operator.floordiv,
    host.remainder: operator.mod,
}


def random_expression(rng, depth):
    """With its value."""
    if not depth or rng.random() < 0.2:
        return rng.choice(LEAVES)
    (a, x), (b, y) = (random_expression(rng, depth - 1) for _ in range(2))
    if y == 0 or rng.random() < 0.15:
        return host.power(a, 2), x**2
    applied, function = rng.choice(list(ARITHMETIC.items()))
    return host.folded(applied, (a, b)) if rng.random() < 0.5 else applied(a, b), function(x, y)


def test_the_evaluator_and_the_printed_python_agree_with_python():
    rng, renamed = random.Random(0), {f"the_{name}": value for name, value in VALUES.items()}
    for _ in range(2000):
        expression, want = random_expression(rng, 4)
        printed = eval(host.python(expression, "the_{}".format), host.NAMESPACE | renamed)
        used = {name: VALUES[name] for name in host.symbols(expression)}
        assert repr(host.evaluate(expression, used)) == repr(printed) == repr(want), expression
        assert host.kind(expression) is type(want)
        assert pickle.loads(pickle.dumps(expression)) == expression


def test_conditions_keep_their_grouping():
    yes, no = host.less(K, N), host.greater(K, N)
    for condition, want in [
        (host.logical_and(host.logical_or(yes, yes), no), False),
        (host.logical_or(host.logical_not(yes), yes), True),
        (host.logical_not(host.logical_or(no, yes)), False),
        (host.is_exactly(host.multiply(X, 0.0), 0.0), False),
        (host.is_exactly(host.multiply(X, 0.0), -0.0), True),
        (host.is_exactly(host.add(X, math.nan), math.nan), True),
    ]:
        assert host.evaluate(condition, VALUES) is eval(host.python(condition, str), host.NAMESPACE | VALUES) is want
    assert (
        len({host.add(X, 0.0), host.add(X, -0.0), host.add(X, 0), host.add(X, math.nan), host.add(X, -math.nan)}) == 4
    )


def test_operands_of_the_wrong_type_are_refused():
    for applied, args in [(host.minimum, (X, 1)), (host.logical_not, (N,)), (host.add, ("n", 1))]:
        with pytest.raises(TypeError):
            applied(*args)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 2**16, 2**16 + 1, 2**30 + 1, 2**31 - 1, 2**31])
def test_magic_division(divisor):
    multiplier, shift = (host.evaluate(x, {"n": divisor}) for x in host.magic_division(N))
    assert multiplier < 2**32
    top = (2**31 - 1) // divisor * divisor
    for n in (0, 1, divisor - 1, top, max(top - 1, 0), 2**31 - 1):
        assert n * multiplier >> shift == n // divisor


def test_extrema_from_two_trials_keep_their_own_values():
    guards = Guards()
    guards.hints = dict(VALUES)
    first, second = guards.trial(), guards.trial()
    blocks, larger = first.minimum(ix.ceil_div(N, 4), 132), second.maximum(K, N - 1)
    smaller = second.minimum(K, N)
    guards.adopt(first)
    guards.adopt(second)
    for n, k in [(1, -5), (1000, 2000), (9, 3)]:
        values, broken = guards.given({"n": n, "k": k})
        assert not broken
        assert list(map(values.value, (blocks, larger, smaller))) == [min(-(-n // 4), 132), max(k, n - 1), min(k, n)]
    assert ix.nonnegative(blocks - 1) and ix.nonnegative(larger)
    assert not ix.nonnegative(larger - 1) and not ix.nonnegative(smaller)
    assert guards.minimum(N, N + 1) == N and guards.maximum(3, 5) == 5
