"""The kernels that sort, against NumPy's stable sort, bit for bit. Each random function runs at several sizes."""

import random

import numpy as np
import pytest
import scipy.special

import fusewright as fw
from fusewright.ops import sorting
from fusewright.ops.trace import operation
from fusewright.passes import sorting as sort_passes
from tests.programs import laid_out
from tests.support import (
    FLOATS,
    INTEGERS,
    bfloat16,
    call,
    check,
    compile_for_cuda,
    cuda_plan,
    integers,
    normal,
    plan,
    to_device,
)

#: Lengths at which a vector, a thread's run, a warp, a block or a tile ends.
EDGES = [2, 4, 8, 16, 32, 48, 64, 128, 192, 256, 512, 1024, 2048, 4096, 4096, 5120, 8192, 12288]


def stable_order(x, descending):
    """Ranks stand for the elements, since negating an unsigned integer or a NaN does not reverse its order."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        _, ranks = np.unique(x if x.dtype.kind in "biu" else x.astype(np.float64), return_inverse=True)
    return np.argsort((-ranks if descending else ranks).reshape(x.shape), kind="stable")


def assert_first(got, x, k, descending, wanted=("values", "indices")):
    indices = stable_order(x, descending)[..., :k]
    want = {"values": np.take_along_axis(x, indices, -1), "indices": indices}
    for name, found in zip(wanted, got, strict=True):
        bits = f"u{want[name].itemsize}"
        np.testing.assert_array_equal(found.view(bits), want[name].view(bits), err_msg=name)


def elements(rng, shape, dtype):
    """Any bits at all, a few values with many ties, or rows that are already in order."""
    generator, size = np.random.default_rng(rng.randrange(2**32)), np.dtype(dtype).itemsize
    if dtype is np.bool_:
        return generator.random(shape) < 0.5
    x = generator.integers(0, 2 ** (8 * size), shape, dtype=f"u{size}")
    kind = rng.choice(["bits", "edges", "normal", "ordered"])
    if kind == "edges":  # both zeros, two NaNs and the extreme integers
        sign = 2 ** (8 * size - 1)
        edges = np.array([0, 1, sign - 1, sign, sign + 1, 2 * sign - 1], x.dtype)
        return generator.choice(edges[generator.integers(0, 6, 3)], shape).view(dtype)
    rounded = generator.normal(0, 20, shape).astype(np.int8)
    return x.view(dtype) if kind == "bits" else (np.sort(rounded) if kind == "ordered" else rounded).astype(dtype)


def try_sort(device, seed):
    rng = random.Random(seed)
    dtype, descending = rng.choice([*FLOATS, *INTEGERS, np.bool_, *[np.float32] * 6]), rng.random() < 0.5
    wanted = rng.choice([("values",), ("indices",), ("values", "indices")])
    edge, k = rng.choice(EDGES), rng.choice([None, None, 1, 2, 3, 8, 17, 64, 300, 1000])
    batch = [
        rng.choice([1, 2, 3, 33 if edge < 200 else 2])
        for _ in range(rng.choice([0, 1, 1, 2] if edge < 2000 else [0, 1]))
    ]

    @fw.jit
    def function(x):
        values, indices = fw.top_k(x, x.shape[-1] if k is None else min(k, x.shape[-1]), largest=descending)
        return [values if name == "values" else indices for name in wanted]

    layout = rng.randrange(100) if np.dtype(dtype).kind not in "ub" else 0
    for length in (edge + rng.choice([-1, 0, 0, 1]), rng.randint(edge // 2 + 1, edge + 1), edge):
        x = laid_out(elements(rng, (*batch, length), dtype), layout)
        assert_first(call(device, function, x), x, k, descending, wanted)


@pytest.fixture
def without_merges(monkeypatch):
    """Long rows take radix passes, as they otherwise do only in large arrays."""
    monkeypatch.setattr(sort_passes, "_SEARCHES_A_PASS", 0)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(3, 4097), (45000,)])
def test_radix_passes_keep_ties_in_order_across_tiles(machine, without_merges, shape):
    x = integers(*shape, low=-300, high=300).astype(np.float16) / -4
    assert_first(call(machine, lambda x: fw.top_k(x, x.shape[-1]), x), x, None, True)


def test_radix_passes_sort_columns(device, without_merges):
    x = integers(4100, 3, dtype=np.int8)
    values, indices = call(device, lambda x: (fw.sort(x, 0), fw.argsort(x, 0)), x)
    assert_first((values.T, indices.T), x.T, None, False)


@pytest.mark.shared
@pytest.mark.parametrize(("count", "bound"), [(700, 1), (5000, 50257), (5000, 4)])
def test_indices_are_sorted_by_the_bits_of_their_bound(device, count, bound):
    function = fw.jit(lambda x, table: operation(sorting.sort_by_index)(x, table.extents[0]))
    for length in (bound, 3 * bound):  # a greater bound needs more bits
        x = integers(count, low=0, high=length)
        values, indices = call(device, function, x, np.zeros(length, np.int8))
        assert_first((values, indices.astype(np.int64)), x, None, False)


@pytest.mark.shared
@pytest.mark.parametrize("length", [8192, 8191, 1500])
def test_top_k_finds_ties_in_one_group_and_in_the_elements_left_over(device, length):
    x = np.zeros((3, length), np.float32)
    x[0, -5:], x[1, 100:140], x[2] = 1, np.nan, -np.inf
    assert_first(call(device, lambda x: fw.top_k(x, 24), x), x, 24, True)


def router(logits):
    probabilities = fw.softmax(logits)
    weights, chosen = fw.top_k(probabilities, 6)
    return probabilities, weights / weights.sum(-1, keepdims=True), chosen


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(2, 35, 128), (5, 61), (3, 2500)])
def test_a_router_is_one_kernel_on_a_gpu(machine, shape):
    x = integers(*shape, low=-40, high=40).astype(np.float32) / 8
    function = fw.jit(router)
    probabilities, weights, chosen = call(machine, function, x)
    np.testing.assert_array_equal(chosen, stable_order(x, True)[..., :6])
    np.testing.assert_allclose(probabilities, scipy.special.softmax(x.astype(np.float64), -1), 1e-5)
    np.testing.assert_allclose(weights, scipy.special.softmax(np.take_along_axis(x, chosen, -1), -1), 1e-5)
    assert machine == "cpu" or len(plan(machine, function, x).kernels) == 1


def in_place(x, y):
    x[...] = fw.sort(x + y)


def inverse(x, y):
    y[0, fw.argsort(x[0])] = x[0]


NEIGHBOURS = {
    "pointwise": lambda x, y: fw.sort(x * y, descending=True).astype(fw.bfloat16) + y,
    "gather": lambda x, y: fw.take_along_axis(y, fw.top_k(x, 5)[1]) * 2,
    "columns": lambda x, y: fw.sort(x - x.max(0, keepdims=True), axis=0) - y.max(1, keepdims=True),
    "other axis": lambda x, y: (top := fw.top_k(x - x.max(0), 4)[0]) - top.max(0),
    "transposed statistic": lambda x, y: (rows := fw.sort(x - x.max(1))) - rows.min(1),
    "row statistics": lambda x, y: (most := x.max(1), (top := fw.top_k(x, 3)[0]).min(1), top - most[:, None]),
    "shifted": lambda x, y: (rows := fw.sort(x))[:, 1:] - rows[:, :-1],
    "first": lambda x, y: (rows := fw.sort(x)) - rows[:, :1],
    "sliced producer": lambda x, y: (z := x * y, fw.sort(z[:, :7]), fw.sort(fw.flip(z, axis=1))),
    "twice": lambda x, y: fw.argsort(fw.argsort(x)),
    "search": lambda x, y: fw.searchsorted(fw.sort(x), y * 2, side="right") + 1,
    "in place": in_place,
    "inverse": inverse,
}


@pytest.mark.shared
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_sorts_among_other_ops(device, name):
    check(device, NEIGHBOURS[name], normal(12, 12), normal(12, 12, seed=1))


def step(rng, y, pool):
    """One more op before or after a sort. All are exact on small integers, so that `fw.check` allows one answer."""
    axis = rng.choice([-1, -1, rng.randrange(y.ndim)]) % y.ndim
    other = pool[: y.size].reshape(y.shape)
    return rng.choice(
        [
            lambda: y + other,
            lambda: y - y.max(axis, keepdims=True),
            lambda: fw.maximum(y, y.astype(fw.int32).sum(axis, keepdims=True).astype(y.dtype)),
            lambda: fw.where((y > other).all(axis, keepdims=True), other, y),
            lambda: y.min(axis, keepdims=y.ndim == 1),
            lambda: fw.moveaxis(y, axis, -1),
            lambda: y.reshape(-1, y.shape[0]),
            lambda: y[(slice(None),) * axis + (slice(y.shape[axis] // 2, None),)],
            lambda: fw.flip(y, axis=axis),
            lambda: fw.concat([y, -y], axis=axis),
            lambda: fw.sort(y, axis, descending=True),
            lambda: fw.take_along_axis(other, fw.argsort(y, axis), axis=axis),
            lambda: sum(fw.top_k(y, min(y.shape[axis], rng.choice([1, 2, 4, 20])), axis=axis)).astype(y.dtype),
        ]
    )()


def try_fusion(device, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 4, 5]) for _ in range(rng.randrange(3))] + [rng.choice([4, 5, 32, 100, 300, 1100, 4200])]

    def function(x, pool):
        rng, values = random.Random(seed), [x * 2]
        for _ in range(rng.randrange(3)):
            values.append(step(rng, values[-1], pool))
        length = values[-1].shape[-1]
        top, indices = fw.top_k(values[-1], min(length, rng.choice([1, 4, 6, 40, length])))
        values.append(rng.choice([top, top, top + indices.astype(top.dtype)]))
        for _ in range(rng.randrange(4)):
            values.append(step(rng, values[-1], pool))
        return [value for value in values[:-1] if rng.random() < 0.3], values[-1]

    x = laid_out(integers(*shape, dtype=np.float32, low=-50, high=50), rng.randrange(100))
    fw.check(function, to_device(x, device), to_device(integers(32 * x.size, dtype=np.float32), device))


@pytest.mark.parametrize("attempt", [try_sort, try_fusion])
def test_random_sorts(machine, request, monkeypatch, attempt):
    count, seed = (request.config.getoption(name) for name in ("examples", "fuzz_seed"))
    for number in range(count // (4 if machine == "cuda" else 20)):
        own = seed * 1_000_000 + machine.share * 100_000 + number
        monkeypatch.setattr(sort_passes, "_SEARCHES_A_PASS", 2**19 * (own % 2))
        try:
            attempt(machine, own)
        except Exception as error:
            error.add_note(f"in {attempt.__name__}({machine!r}, {own})")
            raise


def test_indices_that_nothing_uses_are_not_moved():
    x = np.empty((64, 100_000), np.float32)
    values, both = (cuda_plan(function, x) for function in (fw.sort, lambda x: (fw.sort(x), fw.argsort(x))))
    assert len(values.kernels) == len(both.kernels) == 5
    assert values.kernels[2].bytes_moved < 0.6 * both.kernels[2].bytes_moved


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((4096, 4096), 4096, np.float64),
        ((500, 32768), 999, np.float32),
        ((500, 16384), 999, np.float64),
        ((10**7,), 10**7, np.int64),
        ((64, 50257), 50, bfloat16),
        ((9999, 999), 8, "f4"),
    ],
)
def test_the_largest_tiles_do_not_spill(shape, k, dtype):
    compile_for_cuda(lambda x: fw.top_k(x, k), np.empty(shape, dtype), both=False)
