"""Schedules by hand: each primitive gives NumPy's answer on every device."""

import copy
import re

import numpy as np
import pytest
import scipy.special

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from tests.support import (
    HAS_NVRTC,
    assert_close,
    assert_same,
    bfloat16,
    call,
    fusion_of,
    integers,
    normal,
    to_device,
    to_host,
)

MATRIX = (None, None)


def divide_by_sum(broadcast):
    """A sum, its broadcast and a division, each with a block for each row."""
    fusion = fw.Fusion()
    x = fusion.input((None, None, None), fw.float32)
    y = fusion.input((None, None, None), fw.float32)
    total = fw.sum(x, axis=2)
    spread = fw.expand_dims(total, axis=2)
    spread = fw.broadcast_to(spread, y.shape) if "expanded" in broadcast else spread
    out = y / spread
    fusion.output(out)

    s = fw.Schedule(fusion)
    s[total].split(-1, 32)
    partial = s[total].rfactor([-2])
    bound = [partial, s[total], s[out]]
    if "split" in broadcast:
        bound.append(s[spread].split(-1, 32))
    if "before" in broadcast:
        s[spread].compute_at(s[out], -1)
    s[out].split(-1, 32)
    if "after" in broadcast:
        s[spread].compute_at(s[out], -1)
    for stage in bound:
        stage.parallelize(0, "block.x").parallelize(1, "block.y").parallelize(-1, "thread.x")
    return s, spread


@pytest.mark.parametrize(
    "broadcast", ["split", "computed before", "computed after", "expanded split", "expanded after"]
)
def test_a_broadcast_takes_one_element_however_it_is_scheduled(device, broadcast):
    s, spread = divide_by_sum(broadcast)
    assert s[spread].storage == ("registers", 1)
    run = s.compile(device=device)
    sources = {kernel.source for kernel in run.kernels}
    many = 100 if device == "emulator" else 70_000  # a grid's own y ends at 65,535
    for shape in [(3, 5, 1), (32, 32, 128), (7, 3, 33), (2, 2, 1000), (1, 1, 1), (2, many, 2)]:
        x, y = normal(*shape, mean=4), normal(*shape, seed=1)
        assert_close(call(device, run, x, y), y / x.sum(2, np.float64, keepdims=True), ulps=8)
        (kernel,) = run.plan(to_device(x, device), to_device(y, device)).kernels
        sources.add(kernel.source)
    assert len(sources) == 1  # binaries go by their source


def rows_over_blocks(stage):
    return stage.parallelize(0, "block.x")


def threads_and_vectors(stage, threads=32, width=4):
    return stage.split(-1, width).split(-2, threads).parallelize(-2, "thread.x").parallelize(-1, "vector")


def row_in_registers(s):
    for name in ("in0", "exp"):
        s[name].cache("registers")
    threads_and_vectors(rows_over_blocks(s["out0"]).bound(1, 1024), 64).parallelize(1, "unroll").propagate()
    assert s["exp"].storage == ("registers", 16)


def row_in_shared_memory(s):
    threads_and_vectors(rows_over_blocks(s["in0"].cache("shared")).bound(1, 20_000))  # over 48 kB
    for stage in (*s.reductions, *s.outputs):
        rows_over_blocks(stage).split(1, 96).parallelize(2, "thread.x")
    assert s["in0"].storage == ("shared", 20_096)


def row_over_a_cluster(s):
    s["exp"].cache()
    out = rows_over_blocks(s["out0"]).bound(1, 1024).split(1, 4, inner=False).parallelize(1, "cluster")
    threads_and_vectors(out, 64).propagate()


def rows_in_turn(s):
    """Each step of the serial loop reuses the shared memory of the one before."""
    s["out0"].split(0, 3, inner=False).parallelize(0, "block.y").bound(2, 1024).split(2, 128).parallelize(3, "thread.x")
    s["in0"].cache("shared")
    s["out0"].propagate()
    s["in0"].compute_at("out0", 1)
    assert s["in0"].storage == ("shared", 1024) and s["sum"].storage == ("registers", 1)


def two_rows_at_a_time(s):
    """In the last step half of the threads have no row, and must still come to the same barriers."""
    s["out0"].split(1, 48).split(0, 2).parallelize(1, "thread.y").parallelize(3, "thread.x").propagate()
    s["max"].compute_at("out0", 0)


def more_threads_than_statistics(s):
    """The threads past the last row must not read a statistic for it."""
    for stage in s.reductions:
        stage.bound(0, 13).parallelize(0, "thread.x")
    s["out0"].bound(0, 16).parallelize(0, "thread.y")


def odd_thread_counts(s):
    s["out0"].split(1, 6).split(2, 3).split(0, 5)
    for loop, binding in enumerate(["block.z", "thread.z", "serial", "thread.y", "thread.x"]):
        s["out0"].parallelize(loop, binding)
    s["out0"].propagate()


def other_widths_in_each_stage(s):
    for stage, threads in zip((*s.reductions, *s.outputs), (32, 160, 48), strict=True):
        rows_over_blocks(stage).split(1, threads).parallelize(2, "thread.x")


def one_thread_makes_each_row_for_all(s):
    for stage in s.reductions:
        stage.split(0, 4).parallelize(0, "block.x").parallelize(1, "thread.x")
    s["out0"].split(0, 4).parallelize(0, "block.x").split(2, 32).parallelize(3, "thread.x")
    assert s["sum"].storage == ("shared", 4) == s["max"].storage


def factored_twice(s):
    s["sum"].split(1, 5).split(2, 2).split(1, 32).parallelize(2, "thread.x")
    partial = rows_over_blocks(s["sum"]).rfactor([1, 3, 4])
    partial.propagate(to=["max", "out0"])
    partial.rfactor([-1]).compute_at(partial, 1)


def statistics_in_an_earlier_kernel(s):
    for stage in s.reductions:
        threads_and_vectors(rows_over_blocks(stage))
    threads_and_vectors(s["out0"].merge(0)).parallelize(0, "block.x")
    assert s["sum"].storage.memory == "global"


def no_threads(s):
    s["max"].compute_at(s["out0"].split(1, 8).parallelize(2, "vector"), 0)


SOFTMAXES = [
    row_in_registers,
    row_in_shared_memory,
    row_over_a_cluster,
    rows_in_turn,
    two_rows_at_a_time,
    more_threads_than_statistics,
    odd_thread_counts,
    other_widths_in_each_stage,
    one_thread_makes_each_row_for_all,
    factored_twice,
    statistics_in_an_earlier_kernel,
    no_threads,
]


@pytest.mark.parametrize("steps", SOFTMAXES)
@pytest.mark.sampled(3)
def test_many_schedules_give_one_softmax(device, steps):
    steps(s := fw.Schedule(fusion_of(fw.softmax, MATRIX)))
    run = s.compile(device)
    assert len(run.kernels) == 1 + (steps is statistics_in_an_earlier_kernel)
    for shape in [(7, 1000), (13, 37)]:
        x = normal(*shape, mean=100, scale=3)
        assert_close(call(device, run, x), scipy.special.softmax(x.astype(np.float64), -1), ulps=32)


def test_a_transpose_goes_through_shared_memory(device):
    s = fw.Schedule(fusion_of(lambda x: x.T * 2, MATRIX, dtype=np.int32))
    for stage, blocks in ((s["in0"], ("block.x", "block.y")), (s["out0"], ("block.y", "block.x"))):
        stage.split(1, 32).split(0, 32).reorder([0, 2, 1, 3]).split(2, 8)
        for loop, binding in enumerate([*blocks, "unroll", "thread.y", "thread.x"]):
            stage.parallelize(loop, binding)
    assert s["in0"].storage == ("shared", 32 * 32)
    x = integers(70, 45, dtype=np.int32, high=1000)
    assert_same(call(device, s.compile(device), x), x.T * 2)


def test_a_block_reads_its_neighbours_in_a_cluster(device):
    s = fw.Schedule(fusion_of(lambda x: fw.flip(x, axis=1) + x, (None, 256), dtype=np.int16))
    s["in0"].cache()
    rows_over_blocks(s["out0"]).split(1, 64).parallelize(1, "cluster").parallelize(2, "thread.x").propagate()
    assert s["in0"].storage == ("cluster", 64)
    x = integers(5, 256, dtype=np.int16, high=1000)
    assert_same(call(device, s.compile(device), x), x[:, ::-1] + x)


def test_a_table_in_shared_memory_is_gathered_from(device):
    fusion = fw.Fusion()
    table, ids = fusion.input((50,), fw.int32), fusion.input((None,), fw.int64)
    fusion.output((table * table)[ids])
    s = fw.Schedule(fusion)
    s["multiply"].parallelize(0, "thread.x")
    s["out0"].split(0, 64).parallelize(0, "block.x").parallelize(1, "thread.x")
    table, ids = integers(50, dtype=np.int32), integers(200, low=-50, high=50)
    assert s["multiply"].storage == ("shared", 50)
    assert_same(call(device, s.compile(device), table, ids), (table * table)[ids])


def test_a_sum_over_blocks_takes_two_kernels(device):
    s = fw.Schedule(fusion_of(fw.sum, MATRIX, dtype=np.int64))
    partial = threads_and_vectors(s["sum"].merge(0).split(0, 1024), 128, 2).rfactor([1, 2, 3])
    partial.parallelize(0, "block.x")
    s["sum"].split(0, 64).parallelize(1, "thread.x")
    run, x = s.compile(device), integers(301, 77, high=10**9)
    assert_same(call(device, run, x), x.sum())
    assert [kernel.bytes_moved for kernel in run.kernels] == [x.nbytes + 23 * 8, 23 * 8 + 8]


@pytest.mark.parametrize(
    "steps", [lambda total: total, rows_over_blocks, lambda total: total.reorder([1, 0]).bound(1, 16)]
)
def test_an_output_follows_its_reduction(device, steps):
    fusion = fw.Fusion()
    fusion.output(mean := fw.mean(fusion.input(MATRIX, bfloat16), axis=1, keepdims=True))
    s = fw.Schedule(fusion)
    assert s[mean] == s["sum"] == steps(s[mean])
    x = normal(11, 50, dtype=bfloat16, mean=3)
    assert_close(call(device, s.compile(device), x), x.astype(np.float64).mean(1, keepdims=True), ulps=1)


def test_an_output_that_another_needs_is_written_in_the_same_loop(device):
    fusion = fw.Fusion()
    x, bias = fusion.input(MATRIX, fw.int32), fusion.input((None,), fw.int32)
    fusion.output(shifted := x + (squared := bias * bias))
    fusion.output(out := shifted * shifted)
    s = fw.Schedule(fusion)
    s[out].merge(0).split(0, 32).split(0, 3).parallelize(0, "block.x").parallelize(2, "thread.x")
    s[shifted].cache().compute_at(s[out], 1)
    assert s["add"].storage == ("registers", 1) and s[squared].storage is None
    x, bias = integers(9, 50, dtype=np.int32), integers(50, dtype=np.int32)
    for _ in range(2):
        for got, want in zip(call(device, s.compile(device), x, bias), [x + bias**2, (x + bias**2) ** 2], strict=True):
            assert_same(got, want)
        s[squared].compute_at("add", 1)  # the merged loop also runs along an axis that the bias lacks


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_welford_and_other_reductions_share_a_kernel(device, dtype):
    fusion = fw.Fusion()
    x = fusion.input(MATRIX, dtype)
    variance, mean = fw.var_mean(x, axis=1, keepdims=True, correction=1)
    for value in ((x - mean) * fw.rsqrt(variance), variance, fw.max(x, axis=1)):
        fusion.output(value)
    s = fw.Schedule(fusion)
    assert s[mean] == s[variance] == s["welford"]
    threads_and_vectors(rows_over_blocks(s[mean]).split(1, 2, inner=False).parallelize(1, "cluster"), 64, 2).propagate()
    run, x = s.compile(device), normal(6, 1002, dtype=dtype, mean=1000)
    normed, variance, greatest = call(device, run, x)
    wide = x.astype(np.longdouble)
    want = wide.var(1, keepdims=True, ddof=1)
    assert len(run.kernels) == 1
    assert_same(greatest, x.max(1))
    assert_close(variance, np.float64(want), ulps=1000)  # the sum of squares less the squared sum would lose a million
    assert_close(normed, np.float64((wide - wide.mean(1, keepdims=True)) / np.sqrt(want)), ulps=4, floor=1000)


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
@pytest.mark.parametrize("steps", SOFTMAXES)
def test_they_compile_for_the_gpu_with_wide_accesses_where_they_ask(steps):
    steps(s := fw.Schedule(fusion_of(fw.softmax, MATRIX)))
    ptx = "".join(nvrtc.compile_source(kernel._code).ptx for kernel in s.compile("emulator").kernels)
    assert bool(re.search(r"ld.global(.nc)?.v4|cp.async.cg", ptx)) == ("vector" in str(s))


def test_printing_shows_the_maths_and_the_nests():
    fusion = fusion_of(lambda x: x / (2 * fw.sum(x, axis=1, keepdims=True)), (None, 64))
    assert str(fusion).splitlines()[:2] == ["in0: float32[n0_0, 64]", "sum: float32[n0_0] = sum(in0, axes=(1,))"]
    assert "= multiply(2.0, sum.reshape)" in str(fusion) and str(fusion).endswith("out0 <- divide")
    s = fw.Schedule(fusion)
    assert re.search(r"for 1: serial\(64\), reduction.*not ready to compile: .*unknown size", str(s), re.S)
    rows_over_blocks(s["out0"]).parallelize(1, "thread.x").propagate()
    s["in0"].cache("shared").compute_at("out0", 0)
    assert str(s).splitlines() == [
        "kernel 0 (block.x = n0_0, thread.x = 64)",
        "  for 0: block.x(n0_0)",
        "    for 1: thread.x(64)",
        "      in0 = load  # shared, 64 elements of float32",
        "    for 1: thread.x(64), reduction",
        "      sum = sum(in0, axes=(1,))  # registers, 1 element of float32",
        "    for 1: thread.x(64)",
        "      out0 <- divide  # global, n0_0 * 64 elements of float32",
    ]


def test_later_steps_leave_a_copy_and_a_compiled_schedule_alone():
    s = fw.Schedule(fusion_of(lambda x: x * x.shape[0], (None,), dtype=np.int8))
    s["out0"].split(0, 2)
    run, twin, x = s.compile("cpu"), copy.deepcopy(s), integers(9, dtype=np.int8)
    s["out0"].bound(0, 4)
    assert twin["out0"].extents == (None, 2)
    for function in (run, twin.compile("cpu")):
        assert_same(function(x), x * 9)
    with pytest.raises(fw.ShapeError, match="<= 127"):
        run(integers(200, dtype=np.int8))


def test_a_fusion_takes_any_op_on_its_tensors_and_lengths(device):
    fusion, twice = fw.Fusion(), fw.jit(lambda v: v * 2)
    x = fusion.input(MATRIX, fw.int64)
    assert (x.ndim, repr(x.shape), x.dtype) == (2, "(n0_0, n0_1)", fw.int64)
    assert x.shape[0] and x.shape[0] != 1
    with fusion:
        three = fw.full((), 3)
    value = twice(x[::2] + fw.arange(x.shape[1])) * (x.shape[0] + 1) - three
    fusion.output(fw.concat([value, fw.roll(value, 1, axis=0)], axis=0).T)
    run = fw.Schedule(fusion).compile(device)
    for x in (integers(5, 7), integers(4, 1)):
        value = (x[::2] + np.arange(x.shape[1])) * 2 * (len(x) + 1) - 3
        assert_same(call(device, run, x), np.concatenate([value, np.roll(value, 1, 0)]).T)


def test_an_empty_batch_has_empty_results_and_an_empty_row_is_refused(device):
    s = fw.Schedule(fusion_of(lambda x: (fw.softmax(x), fw.sum(x, axis=1)), MATRIX))
    threads_and_vectors(rows_over_blocks(s["out0"])).propagate()
    run = s.compile(device)
    for rows in (0, 2, 0):
        x = normal(rows, 9)
        weights, total = call(device, run, x)
        assert_close(weights, scipy.special.softmax(x.astype(np.float64), -1), ulps=8)
        assert_close(total, x.sum(1, np.float64), ulps=4, floor=9)
    with pytest.raises(fw.ShapeError, match=r"needs in0.shape\[1\] >= 1"):
        call(device, run, normal(3, 0))


def test_a_schedule_with_only_empty_results_prints_no_kernel():
    s = fw.Schedule(fusion_of(lambda x: x + 1, (0, 4)))
    assert str(s) == ""
    assert s.compile("cpu")(normal(0, 4)).shape == (0, 4)


LONG_RUNS = {
    "untouched": lambda s: None,
    "threads": lambda s: threads_and_vectors(s.reductions[0], threads=2),
    "columns kept": lambda s: s.reductions[0].reorder([0]).parallelize(1, "vector"),
    "tiles cached": lambda s: s["in0"].compute_at(s.reductions[0].split(1, 8), 1),
}


@pytest.mark.parametrize("steps", LONG_RUNS.values(), ids=LONG_RUNS)
@pytest.mark.parametrize("welford", [False, True])
@pytest.mark.sampled(3)
def test_a_long_serial_sum_does_not_drift(device, steps, welford):
    steps(s := fw.Schedule(fusion_of(lambda x: fw.var_mean(x, 1) if welford else (fw.sum(x, 1),) * 2, (2, None))))
    run = s.compile(device)
    for length in (100, 300_001):  # in one float32, the second would be thousands of ulps out
        x = np.float32(0.1) + normal(2, length, scale=1e-3 if welford else 1e-6)
        exact = x.astype(np.float64)
        spread, centre = call(device, run, x)
        assert_close(centre, exact.mean(1) if welford else exact.sum(1), ulps=32)
        if welford and length > 100:
            assert_close(spread, exact.var(1), ulps=32)


def test_welford_counts_past_the_integers_of_float32():
    x = np.repeat(np.float32([0, 1]), 2**24 + 8)
    assert_close(np.array(fw.Schedule(fusion_of(fw.var_mean, (None,))).compile("cpu")(x)), np.array([0.25, 0.5]), 2)


def sums_both_ways(rows=4):
    """Each block takes its rows in turn: their sums, a result made of those, and two sums down the columns."""
    fusion = fw.Fusion()
    x = fusion.input((None, 48), fw.int32)
    across = fw.sum(x, axis=1, keepdims=True, dtype=fw.int32)
    results = x - across, fw.max(x * across, axis=0), fw.sum(x, axis=0, dtype=fw.int32)
    for result in results:
        fusion.output(result)
    s = fw.Schedule(fusion)
    s[x].cache()
    s["out0"].split(0, rows).parallelize(2, "thread.x").propagate([x, *s.reductions])
    stages = [s[x], s[across], s["out0"], *(stage.rfactor([1]) for stage in s.reductions if stage != s[across])]
    return s, [stage.parallelize(0, "block.x") for stage in stages]


def test_stages_run_side_by_side_in_one_loop(device):
    s, (*others, last) = sums_both_ways()
    for stage in others:
        stage.compute_with(last, 1)
    assert others[0].storage == ("registers", 1)
    x, run = integers(23, 48, dtype=np.int32), s.compile(device)
    across = x.sum(1, keepdims=True, dtype=np.int32)
    wanted = x - across, (x * across).max(0), x.sum(0, dtype=np.int32)
    for got, want in zip(run(to_device(x, device)), wanted, strict=True):
        assert_same(to_host(got), want)


def test_compute_with_refuses_what_cannot_share_a_loop():
    s, (x, across, *_, last) = sums_both_ways()
    with pytest.raises(fw.ScheduleError, match=r"loop 0 is serial\(48\) in the one"):
        s["out1"].compute_with(last, 0)
    x.compute_with(across, 1)
    with pytest.raises(fw.ScheduleError, match="shares those loops already"):
        across.compute_with(x, 1)
    s = fw.Schedule(fusion_of(lambda x: x - fw.sum(x, axis=0), (5, 5)))
    s["sum"].compute_with("out0", 0)
    with pytest.raises(fw.ScheduleError, match="finished only after that loop"):
        s.compile("cpu")


def test_aligned_rows_are_whole_at_any_length(device):
    s = fw.Schedule(fusion_of(lambda x: (x * 3, fw.sum(x, axis=1, dtype=fw.int32)), MATRIX, dtype=np.int32))
    for stage in (s["out0"], s["sum"]):
        stage.align(1, 4).split(1, 4).split(1, 32)
        stage.parallelize(0, "block.x").parallelize(2, "thread.x").parallelize(3, "vector")
    run = s.compile(device)
    for length in (2, 127, 128, 1001):
        x = integers(7, length, dtype=np.int32, high=1000)
        tripled, total = call(device, run, x)
        assert_same(tripled, x * 3)
        assert_same(total, x.sum(1, dtype=np.int32))


@pytest.mark.parametrize("step", [lambda out: out.split(1, 2, inner=False), lambda out: out.merge(0)])
def test_an_aligned_loop_is_bounded_before_others_divide_by_it(device, step):
    s = fw.Schedule(fusion_of(lambda x: x * 3, MATRIX, dtype=np.int32))
    with pytest.raises(fw.ScheduleError, match="Bound it first"):
        step(s["out0"].align(1, 4))
    step(s["out0"].bound(1, 40))
    x = integers(5, 33, dtype=np.int32, high=1000)
    assert_same(call(device, s.compile(device), x), x * 3)
