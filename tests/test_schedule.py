"""The index algebra, the scheduling primitives, and what the verifier refuses."""

import itertools

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import Node
from fusewright.ir.target import CPU, cuda_target
from fusewright.ops.array import Array
from fusewright.ops.trace import Trace
from fusewright.schedule import Fusion, Schedule, verify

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


def normalised_rows(in_place=False):
    """The stages of x / x.sum(1): the sum, then the store."""
    trace, shape = Trace(), (N, M)
    trace.guards.typical |= {"n": 10, "m": 100}
    with trace.active():
        x = Array(Node("input", (), shape, dt.float32, 0))
        source, result = x.node, (x / x.sum(1, keepdims=True)).node
    buffers = [Buffer(name, dt.float32, shape, dense_strides(shape)) for name in ("in", "in" if in_place else "out")]
    schedule = Schedule(Fusion({source: buffers[0]}, {result: buffers[1]}), trace.guards)
    return schedule, *schedule.stages


def block_for_each_row(stage, threads=32):
    return stage.split(1, threads).parallelize(0, "block.x").parallelize(-1, "thread.x")


def test_a_reduction_over_threads_needs_one_register():
    schedule, total, store = normalised_rows(in_place=True)
    for stage in (total, store):
        block_for_each_row(stage)
    verified = verify(schedule, cuda_target(90))
    assert verified.parallel == {"block.x": N, "thread.x": 32}
    assert verified.stages[0].dest.attr.source.size == 1


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (lambda total, store: total.merge(0), "only one of them is a reduction"),
        (lambda total, store: total.split(2, 4), "has no loop 2"),
        (lambda total, store: total.bound(1, 64), "it runs to 100"),
        (lambda total, store: total.rfactor([0]), "reduction loops only"),
        (lambda total, store: total.parallelize(0, "warp"), "Use one of"),
        (lambda total, store: block_for_each_row(total).split(0, 2), "a bound loop cannot change"),
        (lambda total, store: block_for_each_row(total).parallelize(1, "thread.x"), "cannot both be thread.x"),
        (lambda total, store: None, "needs a static size"),
        (lambda total, store: total.parallelize(1, "block.x").bound(0, 16), "blocks cannot wait"),
        (lambda total, store: total.parallelize(0, "block.x").parallelize(1, "thread.x"), "run-time extent"),
        (lambda total, store: total.bound(0, 16).parallelize(0, "vector"), "must be innermost"),
        (lambda total, store: (block_for_each_row(total), block_for_each_row(store, 64)), "Split both alike"),
        (lambda total, store: [block_for_each_row(stage, 2048) for stage in (total, store)], "2048 threads"),
        (lambda total, store: [block_for_each_row(stage, 48) for stage in (total, store)], "whole warps"),
        (lambda total, store: block_for_each_row(total), "another block.x makes"),
        (lambda total, store: [stage.bound(0, 16) for stage in (total, store)], "registers .* at run time"),
        (
            lambda total, store: [stage.bound(0, 512).parallelize(0, "unroll") for stage in (total, store)],
            "private memory",
        ),
    ],
)
def test_illegal_schedules_are_refused_with_the_reason(steps, words):
    schedule, total, store = normalised_rows()
    with pytest.raises(ScheduleError, match=words):
        steps(total, store)
        verify(schedule, cuda_target(90))


def test_an_overwrite_that_another_thread_could_see_is_refused():
    schedule, total, store = normalised_rows(in_place=True)
    total.parallelize(0, "block.x")  # every thread reads the whole row
    block_for_each_row(store)
    with pytest.raises(ScheduleError, match="may have overwritten"):
        verify(schedule, cuda_target(90))


def test_simd_lanes_cannot_share_an_accumulator():
    schedule, total, store = normalised_rows()
    for stage in (total, store):
        stage.split(1, 8).parallelize(0, "block.x").parallelize(-1, "vector")
    with pytest.raises(ScheduleError, match="rfactor"):
        verify(schedule, CPU)
