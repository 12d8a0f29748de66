"""The index algebra."""

import itertools

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from fusewright.ir import index as ix

N, M = ix.symbol("n"), ix.symbol("m")
LEAVES = {"i": ix.variable("i", N), "j": ix.variable("j", 4), "k": ix.variable("k", 2 * M), "n": N, "m": M}
FACTORS = st.sampled_from(["1", "2", "4", "8", "3", "n", "m", "2 * m", "4 * n", "n * m"])
FORMULAS = st.recursive(
    st.sampled_from([*LEAVES, "1", "5", "(n - 1 - i)", "(i * 4 + j)", "(i * 2 * m + k)"]),
    lambda inner: st.one_of(
        st.builds("({} + {})".format, inner, inner),
        st.builds("({} {} ({}))".format, inner, st.sampled_from(["*", "//", "%"]), FACTORS),
        st.builds("({0} // ({1}) * ({1}) + {0} % ({1}))".format, inner, FACTORS),
    ),
    max_leaves=6,
)


@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(FORMULAS, FORMULAS)
def test_the_index_algebra_agrees_with_python(left, right):
    a, b = (ix.recombine(eval(formula, dict(LEAVES))) for formula in (left, right))
    below = ix.conditions([a - b])
    for n, m in itertools.product((1, 2, 5), (1, 3)):
        for i, j, k in itertools.product(range(n), range(4), range(2 * m)):
            values = {"n": n, "m": m, "i": i, "j": j, "k": k}
            x, y = eval(left, dict(values)), eval(right, dict(values))
            assert ix.evaluate(a, values) == x == ix.substitute(a, values)
            assert all(ix.evaluate(condition, values) < 0 for condition in below) == (x < y)


def test_merged_axes_become_one_flat_address():
    flat = ix.variable("f", N * M * 8)
    assert ix.dot((flat // 8 // M, flat // 8 % M, flat % 8), (8 * M, 8, 1)) == flat
