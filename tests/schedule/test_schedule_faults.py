"""Faults that schedulers and compilers have had: layouts, expanded axes, writes in place, vectors."""

import re

import numpy as np
import pytest
import torch

import fusewright as fw
from tests.support import assert_close, assert_same, bfloat16, call, fusion_of, integers, normal, run, to_device

MATRIX = (None, None)


def flat_vectors(stage, width=4):
    stage.merge(0).split(0, width).split(0, 32)
    return stage.parallelize(0, "block.x").parallelize(1, "thread.x").parallelize(2, "vector")


def row_vectors(stage, width=4):
    stage.split(1, width).split(1, 32)
    return stage.parallelize(0, "block.x").parallelize(2, "thread.x").parallelize(3, "vector")


def test_every_call_honours_its_own_strides(device):
    s = fw.Schedule(fusion_of(lambda x: x * 3, MATRIX, dtype=np.int32))
    flat_vectors(s["out0"])
    compiled, x = s.compile(device), integers(16, 16, dtype=np.int32, high=1000)
    layouts = [
        x,
        np.broadcast_to(x[0], x.shape),
        np.broadcast_to(x[:, :1], x.shape),
        x.T,
        x[::-1],
        np.tile(x, 2)[:, :16],
    ]
    for given in layouts * 2:  # the second round finds each in the cache
        assert_same(call(device, compiled, given), given * 3)


def test_a_reduction_counts_every_element_of_an_expanded_axis(device):
    def sums(x):
        wide = fw.broadcast_to(x, (x.shape[0], 100))
        return fw.sum(wide, axis=1), fw.sum(fw.broadcast_to(x, (7, *x.shape)), axis=(0, 2))

    s = fw.Schedule(fusion_of(sums, (None, 1), dtype=np.int64))
    s["sum"].split(1, 32).parallelize(0, "block.x").parallelize(2, "thread.x")
    s["sum_2"].parallelize(1, "block.x").parallelize(0, "thread.y")
    s["in0.broadcast"].cache().parallelize(0, "block.x").split(1, 32)
    x = integers(9, 1)
    for got in (call(device, s.compile(device), x), run(device, sums, x)):
        assert_same(np.stack(got), np.stack([x[:, 0] * 100, x[:, 0] * 7]))
    s = fw.Schedule(fusion_of(lambda v: fw.sum(v, axis=1), MATRIX, dtype=np.int64))
    row_vectors(s["sum"])
    assert_same(call(device, s.compile(device), np.broadcast_to(x, (9, 100))), x[:, 0] * 100)


@pytest.mark.parametrize("declared", [(None, None, None), (None, 1, None)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_a_variance_over_an_axis_of_one_is_eagers(device, declared, keepdims):
    def variances(x):
        options = {"axis": (1, 2), "correction": 1, "keepdims": keepdims}
        return fw.var(x, **options), *fw.var_mean(x, **options)

    s = fw.Schedule(fusion_of(variances, declared))
    s["welford"].merge(1).split(1, 32).parallelize(0, "block.x").parallelize(2, "thread.x").propagate()
    x = normal(5, 1, 70, mean=2)
    variance, mean = torch.var_mean(torch.from_numpy(x).double(), (1, 2), keepdim=keepdims)
    for results in (call(device, s.compile(device), x), run(device, variances, x)):
        for got, want in zip(results, (variance, variance, mean), strict=True):
            assert_close(got, want.numpy(), ulps=8)


def first_column_added(steps):
    """Overwrites x, of which one column is also read through a broadcast."""
    fusion = fw.Fusion()
    x = fusion.input(MATRIX, fw.int32)
    fusion.output(column := x[:, :1] * 2)
    fusion.output(x + column, into=x)
    steps(s := fw.Schedule(fusion), s["in0.new"])
    return s


@pytest.mark.parametrize(
    "steps",
    [
        lambda s, new: s["multiply"].cache().compute_at(row_vectors(new), 0),  # a barrier comes between
        lambda s, new: s["multiply"].compute_at(new, 0),
        lambda s, new: (s["multiply"].parallelize(0, "block.x"), flat_vectors(new)),  # an earlier kernel
        lambda s, new: s["multiply"].compute_at(
            new.split(1, 2, inner=False).parallelize(0, "block.x").parallelize(1, "cluster"), 0
        ),
    ],
)
def test_readers_of_an_overwritten_input_see_the_old_value(device, steps):
    compiled = first_column_added(steps).compile(device)
    for shape in [(3, 5), (40, 1000), (1, 1)]:
        x = integers(*shape, dtype=np.int32, low=1)
        old = x.copy()
        column, _ = call(device, compiled, x)
        assert_same(column, old[:, :1] * 2)
        assert_same(x, old + old[:, :1] * 2)


@pytest.mark.parametrize(
    "steps",
    [
        lambda s, new: None,
        lambda s, new: row_vectors(new),
        lambda s, new: flat_vectors(new),
        lambda s, new: s["multiply"].compute_at(new.parallelize(0, "block.x").parallelize(1, "block.y"), 0),
    ],
)
def test_or_else_the_schedule_is_refused(device, steps):
    with pytest.raises(fw.ScheduleError, match=r'"in0\.new".*may have overwritten'):
        first_column_added(steps).compile(device)


@pytest.mark.parametrize("shape", [(3, 5), (300, 700)])
def test_automatic_schedules_read_the_old_value_too(device, shape):
    def update(x):
        x += x[:, :1] + x[:1]

    x = integers(*shape, dtype=np.int32)
    want = x + x[:, :1] + x[:1]
    run(device, update, x)
    assert_same(x, want)


@pytest.mark.parametrize("shape", [MATRIX, (4, 6), (None, 6)])
@pytest.mark.parametrize("value", [lambda x: x.T, lambda x: x[:1], lambda x: x.reshape(-1), lambda x: x.sum(1)])
def test_an_output_of_another_shape_cannot_overwrite_an_input(shape, value):
    fusion = fw.Fusion()
    x = fusion.input(shape, fw.float32)
    with pytest.raises(fw.ShapeError, match="shapes must be the same"):
        fusion.output(value(x), into=x)


def test_a_square_is_transposed_in_place_only_through_a_cache(device):
    fusion = fw.Fusion()
    x = fusion.input((16, 16), fw.int32)
    fusion.output(x.T, into=x)
    s = fw.Schedule(fusion)
    s["in0.new"].parallelize(0, "thread.y").parallelize(1, "thread.x")
    with pytest.raises(fw.ScheduleError, match="may have overwritten"):
        s.compile(device)
    s[x].parallelize(0, "thread.y").parallelize(1, "thread.x")
    x = integers(16, 16, dtype=np.int32, high=1000)
    want = x.T.copy()
    call(device, s.compile(device), x)
    assert_same(x, want)


@pytest.mark.parametrize("steps", [flat_vectors, row_vectors])
def test_vectors_narrow_to_what_the_arrays_allow(device, steps):
    s = fw.Schedule(fusion_of(lambda x, y: x + y, MATRIX, MATRIX, dtype=bfloat16))
    steps(s["out0"], 8)
    compiled, memory = s.compile(device), normal(4000, dtype=bfloat16)

    def matrix(rows, columns, start=0):
        start += -memory.ctypes.data % 16 // 2
        return memory[start : start + rows * columns].reshape(rows, columns)

    cases = {
        "aligned": (matrix(24, 40), {"16"}),
        "odd": (matrix(23, 41), {"16"} if steps is flat_vectors else set()),
        "8 bytes off": (matrix(24, 40, 4), {"8", "16"}),
        "2 bytes off": (matrix(24, 40, 1), {"16"}),
        "transposed": (matrix(40, 24).T, {"16"}),
    }
    for name, (y, widths) in cases.items():
        x = matrix(*y.shape, start=2000)
        assert_same(call(device, compiled, x, y), x + y, note=name)
        (kernel,) = compiled.plan(to_device(x, device), to_device(y, device)).kernels
        assert set(re.findall(r"fw_load<(\d+)>", kernel.source)) == (widths if device != "cpu" else set()), name


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
@pytest.mark.parametrize("binding", ["thread.y", "unroll", "vector"])
def test_a_few_integer_totals_side_by_side_add_up(device, dtype, binding):
    """g++ 12.2 gets these wrong if it may vectorise the loop around them."""
    s = fw.Schedule(fusion_of(lambda x: fw.sum(x, dtype=dtype), (128, 2), dtype=dtype))
    s["sum"].parallelize(1, binding).rfactor([0])
    x = integers(128, 2, dtype=dtype)
    assert_same(call(device, s.compile(device), x), x.sum(dtype=dtype))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
@pytest.mark.parametrize(("op", "oracle"), [(fw.floor_divide, np.floor_divide), (fw.fmod, np.fmod)])
def test_a_kept_divisor_is_not_there_for_the_other_part_of_a_concat(device, dtype, op, oracle):
    """Those steps still divide, by the 0 that a masked read gives, and discard the result."""
    s = fw.Schedule(fusion_of(lambda x, y: fw.concat([op(x, y), x]), (9,), (9,), dtype=dtype))
    s["where"].cache()
    x, y = integers(9, dtype=dtype, low=0, high=99), integers(9, dtype=dtype, low=1)
    assert_same(call(device, s.compile(device), x, y), np.concat([oracle(x, y), x]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_vector_of_welford_totals_goes_through_shared_memory(device, dtype):
    """One total is wider than any access."""
    s = fw.Schedule(fusion_of(lambda x: fw.var_mean(x, axis=0), (50, 8), dtype=dtype))
    s["welford"].cache("shared").split(1, 4).parallelize(1, "thread.x").parallelize(2, "vector")
    x = normal(50, 8, dtype=dtype)
    for got, oracle in zip(call(device, s.compile(device), x), (np.var, np.mean), strict=True):
        assert_close(got, np.float64(oracle(x.astype(np.longdouble), axis=0)), ulps=16, floor=1)


@pytest.mark.parametrize("length", [47, 48])
@pytest.mark.parametrize("binding", ["serial", "unroll", "vector"])
def test_a_ragged_last_step_does_not_end_the_loops_around_it(device, length, binding):
    s = fw.Schedule(fusion_of(lambda x: x * 3, (length,), dtype=np.int32))
    s["out0"].split(0, 16).split(1, 5).parallelize(2, binding)
    x = integers(length, dtype=np.int32, high=1000)
    assert_same(call(device, s.compile(device), x), x * 3)


def test_masked_lanes_find_what_was_kept(device):
    def shifted(x, centre):
        return x - centre

    s = fw.Schedule(fusion_of(shifted, (8, 24), (8, 1)))
    s["subtract"].cache()
    s["out0"].split(1, 320).split(1, 2).parallelize(0, "block.x").parallelize(2, "cluster").propagate()
    s["subtract"].parallelize(3, "thread.x")
    s["out0"].align(3, 4).parallelize(3, "thread.x")
    x, centre = normal(8, 24), normal(8, 1, seed=1)
    assert_same(call(device, s.compile(device), x, centre), x - centre)
