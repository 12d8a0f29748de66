"""Scatters with a reduction, segments, histograms and embedding bags, against NumPy and PyTorch."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.support import (
    FLOATS,
    HAS_NVRTC,
    INTEGERS,
    assert_close,
    assert_same,
    bfloat16,
    call,
    check,
    compile_for_cuda,
    cuda_plan,
    fuzz_seeds,
    integers,
    name_of,
    normal,
    plan,
)

UFUNCS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def drawn(rng, kind, targets, shape):
    """Indices that are spread evenly, skewed, all equal, or in order."""
    found = rng.integers(0, targets, shape)
    if kind == "zipf":
        found = np.minimum(rng.zipf(1.3, shape) - 1, targets - 1)
    elif kind == "equal":
        found[...] = rng.integers(targets)
    return np.sort(found, axis=None).reshape(shape) if kind == "sorted" else found


def expected(x, indices, values, reduce, axis=0, include_self=True):
    """In float64 or int64. Indices that are out of range are dropped."""
    wide = np.int64 if x.dtype.kind in "iub" else np.float64
    shape = list(x.shape)
    shape[axis] = np.broadcast_shapes(indices.shape, values.shape)[axis]
    indices, values = np.broadcast_to(indices, shape), np.broadcast_to(values, shape).astype(wide)
    kept = (indices >= -x.shape[axis]) & (indices < x.shape[axis])
    places = tuple((indices if at == axis else own)[kept] for at, own in enumerate(np.indices(shape)))
    result, counts = x.astype(wide), np.zeros(x.shape, np.int64)
    np.add.at(counts, places, 1)
    if not include_self:
        result[places] = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, values[kept])
    with np.errstate(all="ignore"):
        UFUNCS[reduce].at(result, places, values[kept])
    if reduce == "mean":
        divisor = np.maximum(counts + include_self, 1)
        result = result / divisor if wide is np.float64 else result.astype(x.dtype) // divisor
    return result


#: The shapes of x and of the indices, and the axis. Together they take each method, on a GPU and on the CPU.
SHAPES = {
    "few values": ((40, 50), (40, 3), 1),
    "bins": ((300,), (70_000,), 0),
    "bins for each row": ((9, 700), (9, 333), 1),
    "bins for narrow rows": ((1000, 3), (1500, 1), 0),
    "many targets": ((9000,), (5000,), 0),
    "sparse": ((30_000, 2), (700, 2), 0),
    "rows": ((90, 40), (2100, 1), 0),
    "odd rows": ((200, 131), (700, 1), 0),
    "two levels of partial results": ((40, 8), (9000, 1), 0),
    "a middle axis": ((3, 50, 24), (3, 600, 1), 1),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SHAPES)
def test_each_method_adds_every_value_once(name, machine):
    """Small integers sum exactly in any order."""
    shape, index_shape, axis = SHAPES[name]
    rng, function = np.random.default_rng(0), fw.jit(lambda *args: fw.scatter_add(*args, axis=axis, mode="drop"))
    x = integers(*shape, dtype=np.float32)
    values = integers(*shape[:axis], index_shape[axis], *shape[axis + 1 :], dtype=np.float32, seed=1)
    for kind in ("uniform", "zipf", "equal"):
        indices = drawn(rng, kind, shape[axis], index_shape)
        indices.flat[:: rng.integers(20, 90)] = shape[axis]
        want = expected(x, indices, values, "sum", axis)
        assert_same(call(machine, function, x, indices, values), want.astype(np.float32), note=kind)


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", SHAPES)
def test_no_kernel_spills_or_has_a_float_atomic(name):
    shape, index_shape, axis = SHAPES[name]
    values = normal(*shape[:axis], index_shape[axis], *shape[axis + 1 :], dtype=bfloat16)
    args = normal(*shape, dtype=bfloat16), np.zeros(index_shape, np.int64), values
    for result in compile_for_cuda(lambda *args: fw.scatter_add(*args, axis=axis), *args, both=False):
        assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", result.ptx)


def test_random_scatters(device, request):
    """Ties, NaN, empty targets, dropped indices, and lengths about the edges of warps, batches and chunks."""
    edges = [1, 2, 7, 8, 9, 31, 32, 33, 63, 64, 65, 255, 256, 257, 511, 512, 513, 575, 576, 1025, 4097, 8193]
    for seed in fuzz_seeds(request, request.config.getoption("examples") // 8):
        rng = np.random.default_rng([seed, device == "cpu"])
        dtype = [*FLOATS[2:], np.float32, np.int8, np.int32, np.int64, np.uint16][rng.integers(9)]
        reduce, include_self = str(rng.choice(list(UFUNCS))), bool(rng.integers(2))
        before, after = ([], [2], [5])[rng.integers(3)], ([], [3], [16], [33], [2, 8], [132])[rng.integers(6)]
        targets, count = (int(rng.choice(edges[: 15 if after == [132] else None])) for _ in range(2))
        shape, axis = (*before, count, *after), len(before)
        index_shape = [n if at == axis or rng.random() < 0.25 else 1 for at, n in enumerate(shape)]
        indices = drawn(rng, rng.choice(["uniform", "zipf", "equal", "sorted"]), targets, index_shape)
        indices = np.where(rng.random(index_shape) < 0.03, rng.choice([-1, targets, -targets - 1, 2**40]), indices)
        x, values = (rng.integers(-3, 4, s).astype(dtype) for s in ((*before, targets, *after), shape))
        values = np.where(values > 0, 1, -1).astype(dtype) if reduce == "prod" else values
        if dtype in FLOATS:
            values.flat[rng.integers(values.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf, -0.0], 2)
        if rng.random() < 0.3:
            x, values = np.asfortranarray(x), np.asfortranarray(values)
        want, in_place = expected(x, indices, values, reduce, axis, include_self), rng.random() < 0.3

        def function(x, *args, reduce=reduce, axis=axis, include_self=include_self, in_place=in_place):
            result = fw.scatter_reduce(x, *args, reduce, axis=axis, include_self=include_self, mode="drop")
            if in_place:
                x[...] = result
            return None if in_place else result

        note = f"seed {seed}: {reduce} of {name_of(dtype)}{shape} by {index_shape} into {targets}"
        got = call(device, function, x, indices, values)
        if dtype in FLOATS:
            assert_close(x if in_place else got, want, ulps=1, note=note)
        else:
            assert_same(x if in_place else got, want.astype(dtype), note=note)


@pytest.mark.shared
@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [np.bool_, *INTEGERS, *FLOATS], ids=name_of)
def test_every_dtype(dtype, device):
    data, ids = integers(600, 20, low=0, high=3).astype(dtype), integers(600, low=-1, high=100)
    total, greatest = call(device, lambda *args: (fw.segment_sum(*args, 99), fw.segment_max(*args, 99)), data, ids)
    groups = [data[ids == target].astype(np.float64) for target in range(99)]
    assert_same(total, np.stack([group.sum(0) for group in groups]).astype(np.int64 if dtype is np.bool_ else dtype))
    filled = [target for target, group in enumerate(groups) if len(group)]
    assert_same(greatest[filled], np.stack([groups[target].max(0) for target in filled]).astype(dtype))


@pytest.mark.shared
@pytest.mark.parametrize("reduce", UFUNCS)
def test_results_lie_within_the_reference_s_bounds(reduce, device):
    def function(x, indices, values):
        return fw.scatter_reduce(x, indices, fw.exp(values / 50), reduce, include_self=reduce != "max") * 2

    indices = drawn(np.random.default_rng(0), "zipf", 60, (1200, 1))
    assert check(device, function, normal(60, 24, dtype=bfloat16), indices, normal(1200, 24, dtype=bfloat16))


def test_an_element_without_values_keeps_its_bits(device):
    x, indices = np.full((70, 32), -0.0, np.float32), integers(600, 1, low=0, high=30)
    got = call(device, fw.scatter_add, x, indices, np.ones((600, 32), np.float32))
    assert np.signbit(got[30:]).all() and not got[30:].any()


def test_empty_arrays(device):
    nothing = np.zeros(0, np.int64)
    assert_same(call(device, lambda x, i: fw.segment_prod(x, i, 3), normal(0, 2), nothing), np.ones((3, 2), np.float32))
    assert_same(call(device, lambda i: fw.bincount(i, length=2), nothing), np.zeros(2, np.int64))
    assert call(device, lambda i: fw.bincount(i, length=0), integers(5)).shape == (0,)
    assert_same(call(device, fw.embedding_bag, normal(4, 3), nothing, np.zeros(2, int)), np.zeros((2, 3), np.float32))


@pytest.mark.parametrize("width", [1, 32])
def test_a_bad_index_is_an_error(width):
    x, indices = normal(50, width), integers(900, 1, low=0, high=50)
    indices[700] = 50
    with pytest.raises(fw.OutOfRangeError, match="out of range"):
        fw.jit(fw.scatter_add)(x, indices, normal(900, width))


@pytest.mark.parametrize("offsets", [[1, 3], [0, 5, 4], [0, 10], [0, -1]])
def test_bad_offsets_are_an_error(offsets):
    with pytest.raises(fw.OutOfRangeError, match="offsets"):
        fw.jit(fw.embedding_bag)(normal(5, 4), integers(9, low=0, high=5), np.array(offsets))


def test_a_gather_and_the_consumers_fuse_and_one_sort_serves_all():
    def function(x, y, sources, targets):
        count = fw.maximum(fw.segment_sum(fw.ones_like(sources), targets, 9000), 1)
        mean = fw.segment_sum(x[sources], targets, 9000) / fw.astype(count[:, None], x.dtype)
        return fw.astype(fw.relu(mean), fw.bfloat16), fw.segment_max(y[sources], targets, 9000)

    def one(x, _, sources, targets):
        return fw.segment_sum(x[sources], targets, 9000)

    args = normal(9000, 64), normal(9000, 32), *integers(2, 200_000, low=0, high=9000)
    both, alone = (cuda_plan(f, *args) for f in (function, one))
    others = [[kernel for kernel in found.kernels if "segmented" not in kernel._pattern] for found in (both, alone)]
    assert len(others[0]) == len(others[1])
    buffers = [buffer for kernel in both.kernels for buffer in kernel._code.written]
    assert max(both._executable.guards.value(buffer.size) for buffer in buffers) == 9000 * 64


def test_an_update_in_place_visits_only_its_targets(device):
    def update(table, indices, values):
        table[...] = fw.scatter_add(table, indices, values)

    table, indices, values = integers(9000, 32, dtype=np.float32), integers(600, 1), integers(600, 32, dtype=np.float32)
    want = expected(table, indices, values, "sum")
    assert sum(kernel.bytes_moved for kernel in plan(device, update, table, indices, values).kernels) < 3 * table.nbytes
    call(device, update, table, indices, values)
    assert_same(table, want.astype(np.float32))


def test_batch_invariance_holds_for_a_bag_and_for_a_target(device):
    def function(table, indices, ids):
        return fw.embedding_bag(table, indices), fw.segment_sum(table[indices, 0], ids, 9)

    jitted, table, indices = fw.jit(function, batch_invariant=True), normal(50, 8), integers(9, 150, low=0, high=50)
    ids = np.broadcast_to(np.arange(9)[:, None], indices.shape)
    whole, alone = (call(device, jitted, table, indices[rows], ids[rows]) for rows in (slice(None), slice(7, 8)))
    assert_same(whole[0][7], alone[0][0])
    assert_same(whole[1][7], alone[1][7])


@pytest.mark.parametrize("shape", [(3000, 32), (300, 1)], ids=["rows", "bins"])
def test_the_number_of_threads_changes_no_bit(shape):
    args = normal(*shape), integers(200_000 // shape[1], 1, low=0, high=300), normal(200_000 // shape[1], shape[1])
    function, threads = fw.jit(fw.scatter_add), torch.get_num_threads()
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(function(*args))
    assert_same(results[0], results[1])
    np.testing.assert_allclose(results[1], expected(*args, "sum"), atol=1e-3)


def test_other_lengths_share_a_function(device):
    function, rng = fw.jit(lambda x, indices, values: fw.scatter_add(x, indices, values)), np.random.default_rng(0)
    for targets, count in ((50, 700), (61, 900), (70, 1400), (33, 1111)):
        args = integers(targets, 32), drawn(rng, "zipf", targets, (count, 1)), integers(count, 32)
        assert_same(call(device, function, *args), expected(*args, "sum"))


def test_bincount_and_histogram(device):
    ids, weights = integers(5000, low=-2, high=40), integers(5000, dtype=np.float32, seed=1)
    x = np.concatenate([normal(5000), np.linspace(-2, 1.5, 36, dtype=np.float32), [np.nan, np.inf]], dtype=np.float32)

    def function(ids, weights, x):
        return fw.bincount(ids, length=37), fw.bincount(ids, weights, length=37), fw.histogram(x, 35, (-2, 1.5))

    counts, sums, histogram = call(device, function, ids, weights, x)
    kept = (ids >= 0) & (ids < 37)
    assert_same(counts, np.bincount(ids[kept]))
    assert_same(sums, np.bincount(ids[kept], weights[kept]).astype(np.float32))
    assert_same(histogram, np.histogram(x, 35, (-2, 1.5))[0])


def gradients(device, function, *args):
    """The result, and the gradients of the float arguments for a random cotangent, which comes last."""

    def both(*args):
        floats = [x for x in args[:-1] if x.dtype == fw.float64]
        result, pull = fw.vjp(lambda *new: function(*new, *args[len(floats) : -1]), *floats)
        return result, *pull(args[-1])

    return call(device, both, *args)


def torch_gradients(function, *args):
    *tensors, cotangent = (torch.from_numpy(x) for x in args)
    floats = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    result = function(*tensors)
    return [x.detach().numpy() for x in (result, *torch.autograd.grad(result, floats, cotangent))]


@pytest.mark.shared
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", UFUNCS)
def test_gradients_with_ties_and_zeros(reduce, include_self, device):
    x, values = integers(30, 5, dtype=float, low=-2, high=3) + 0.0, integers(70, 5, dtype=float, low=-2, high=3, seed=1)
    x = x if include_self else x + 0.5  # PyTorch lets an old value that it leaves out share in a tie
    args = x, values, integers(70, 5, low=0, high=28), normal(30, 5, dtype=float)
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    got = gradients(device, lambda x, v, i: fw.scatter_reduce(x, i, v, reduce, include_self=include_self), *args)
    want = torch_gradients(lambda x, v, i: x.scatter_reduce(0, i, v, name, include_self=include_self), *args)
    for mine, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-12)


@pytest.mark.shared
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 3])
def test_embedding_bags_and_their_gradients(reduce, padding, device):
    """One bag is empty, one has only padding, and one is long enough to be split."""
    indices, offsets = integers(900, low=0, high=50), np.array([0, 4, 4, 6, 40, 830, 899])
    indices[4:6] = 3
    floats = normal(50, 20, dtype=float), *([normal(900, dtype=float)] if reduce == "sum" else [])

    def ours(table, *rest):
        weights = rest[0] if reduce == "sum" else None
        return fw.embedding_bag(table, *rest[-2:], reduce=reduce, weights=weights, padding=padding)

    def theirs(table, *rest):
        weights = rest[0] if reduce == "sum" else None
        return F.embedding_bag(rest[-2], table, rest[-1], mode=reduce, per_sample_weights=weights, padding_idx=padding)

    args = *floats, indices, offsets, normal(7, 20, dtype=float)
    for mine, wanted in zip(gradients(device, ours, *args), torch_gradients(theirs, *args), strict=True):
        np.testing.assert_allclose(mine, wanted, rtol=1e-11, atol=1e-12)


def test_a_saved_function_with_scatters(tmp_path):
    def function(table, indices):
        return fw.segment_max(fw.embedding_bag(table, indices), indices[:, 0], 9)

    table, indices, jitted = normal(9, 20), integers(30, 4, low=0, high=9), fw.jit(function)
    want = jitted(table, indices)
    jitted.plan(table, indices).save(tmp_path / "bags.fw")
    assert_same(fw.load(tmp_path / "bags.fw")(table, indices), want)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8])
def test_narrow_weights_are_summed_without_wrapping(dtype):
    ids, weights = integers(3000, low=0, high=3), integers(3000, low=0, high=100, seed=1).astype(dtype)
    np.testing.assert_array_equal(fw.bincount(ids, weights, length=3), np.bincount(ids, weights))
    np.testing.assert_array_equal(fw.segment_sum(weights > 0, ids, 3), np.bincount(ids, weights > 0))
    np.testing.assert_array_equal(fw.bincount(ids > 0, length=2), np.bincount(ids > 0))


def test_floats_are_not_truncated_into_integers():
    with pytest.raises(fw.DTypeError, match="a scattered value has dtype float64"):
        fw.scatter_add(np.array([0]), np.array([0, 0]), np.array([0.6, 0.6]))
    with pytest.raises(fw.DTypeError, match="a result of the scan's function"):
        fw.associative_scan(fw.hypot, np.array([1, 2, 3]))


@pytest.mark.parametrize(("bins", "edges"), [(3, None), (3, (1, 0)), (0, (0, 1)), (np.arange(3.0), (0, 1))])
def test_a_histogram_names_its_bad_argument(bins, edges):
    with pytest.raises(fw.ArgumentError, match="histogram's"):
        fw.histogram(normal(9), bins, edges)


def test_no_tokens_give_gradients_of_zero():
    x, w = torch.zeros(0, 4, requires_grad=True), torch.randn(2, 4, 3, requires_grad=True)
    layer = fw.jit(lambda x, w, ends, ids: fw.segment_sum(fw.grouped_matmul(x, w, ends), ids, 5))
    layer(x, w, torch.zeros(2, dtype=torch.int32), torch.zeros(0, dtype=torch.int64)).sum().backward()
    assert x.grad.shape == x.shape and torch.equal(w.grad, torch.zeros_like(w))


def _scattered_into_itself(xp, x):
    indices, values = x % x.shape[0], x[::-1] * 3
    if xp is fw:
        return fw.scatter_add(x, indices, values)
    result = x.copy()
    np.add.at(result, (indices, np.arange(x.shape[1])), values)
    return result


def _few_rows_into_itself(xp, x):
    indices, values = x[:9, 0] % 9, x[:9] * 3
    if xp is fw:
        return fw.scatter_add(x, indices[:, None], values)
    result = x.copy()
    np.add.at(result, indices, values)
    return result


@pytest.mark.parametrize(
    "update",
    [
        _scattered_into_itself,
        _few_rows_into_itself,
        lambda xp, x: xp.cumulative_sum(x[::-1], axis=0) + x,
        lambda xp, x: xp.sort(x[::-1], axis=1) + x[:, ::-1],
    ],
    ids=["scatter", "sparse scatter", "scan", "sort"],
)
def test_an_array_may_be_overwritten_with_a_result_of_itself(update, device):
    def in_place(x):
        x[...] = update(fw, x)

    x = integers(300, 20, low=0, high=1000)
    want = update(np, x)
    call(device, in_place, x)
    assert_same(x, want)
