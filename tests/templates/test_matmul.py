"""Matrix products against NumPy in float64 or int64, on each path."""

import itertools

import numpy as np
import pytest
import scipy.special
import torch

import fusewright as fw
from fusewright.templates.matmul import cost
from tests.support import assert_same, bfloat16, call, check, cuda_plan, e4m3, e5m2, integers, name_of, normal, plan
from tests.templates.matmul_support import WITH_TMA, assert_matmul, assert_product, laid_out, multiplied, operand, wide

half = np.float16
#: The factors' dtypes, and the result's.
DTYPES = [
    (half, half, half),
    (np.int8, np.int8, np.int32),
    (bfloat16, bfloat16, bfloat16),
    (np.float32, np.float32, np.float32),
    (np.float64, np.float64, np.float64),
    (e4m3, e5m2, np.float32),
    (np.uint8, np.int8, np.int32),
    (e4m3, e4m3, np.float32),
]
LAYOUTS = ["row padded", "column padded", "row", "column", "row shifted", "column gapped"]


def into(a, b, out):
    out[...] = a @ b


def combinations():
    """A GPU takes all. Elsewhere each dtype has one, in turn, and the tiles' tests add the rest."""
    every = list(itertools.product(LAYOUTS[:2], LAYOUTS[:2], LAYOUTS[:2]))
    return every + [
        (a, b, c)
        for a, b, c in zip(LAYOUTS[2:], LAYOUTS[:1:-1], ["row", "column", "column", "row shifted"], strict=True)
    ]


@pytest.mark.parametrize("dtypes", DTYPES, ids=lambda dtypes: "-".join(map(name_of, dtypes[:2])))
@pytest.mark.sampled(3)
def test_every_dtype_and_layout(machine, dtypes, thorough):
    a, b = operand(77, 275, dtype=dtypes[0]), operand(275, 43, dtype=dtypes[1])
    every, number = combinations(), DTYPES.index(dtypes)
    for layouts in every if thorough or machine == "cuda" else [every[number * 5 % 12]]:
        out = laid_out(np.zeros((77, 43), dtypes[2]), layouts[2])
        out[...] = -1 if out.dtype.kind == "i" else np.nan
        multiplied(machine, into, laid_out(a, layouts[0]), laid_out(b, layouts[1]), out, compiles=number < 6)
        assert_matmul(out, a, b, coarse=dtypes[0] is e4m3)


@pytest.mark.parametrize("dtype", [half, np.int8, np.float32, np.float64, e4m3], ids=name_of)
@pytest.mark.sampled(3)
def test_every_tile(machine, dtype, thorough, monkeypatch):
    if machine == "cpu":
        return test_cpu_tiles(dtype)
    seen, ranked = [], cost.ranked
    monkeypatch.setattr(cost, "split_k_for", lambda *_: 1)
    a, b = operand(300, 160, dtype=dtype), operand(160, 272, dtype=dtype)
    c = operand(300, 272, dtype=np.int32 if dtype is np.int8 else np.float64 if dtype is np.float64 else np.float32)

    def forced(work, target):
        seen.append(ranked(work, target))
        found = sorted(seen[-1])
        return [found[number % len(found)]]

    monkeypatch.setattr(cost, "ranked", forced)
    everything = thorough or machine == "cuda"
    for number in range(96) if everything else {half: [9, -1], np.int8: [-2]}.get(dtype, []):
        layouts = LAYOUTS[number % 2], LAYOUTS[number // 2 % 2] if everything else "column"
        function = fw.jit(lambda a, b, c: fw.matmul(a, b, dtype=c.dtype) + c)
        got = multiplied(machine, function, laid_out(a, layouts[0]), laid_out(b, layouts[1]), c, compiles=True)
        assert_product(got, wide(a) @ wide(b) + c, np.abs(wide(a)) @ np.abs(wide(b)) + np.abs(c), dtype is e4m3)
        if number >= len(seen[-1]):
            break


@pytest.mark.parametrize("machine", WITH_TMA, indirect=True)
@pytest.mark.parametrize("matmuls", [1, 2])
def test_every_tile_with_column_sums(machine, matmuls, thorough, monkeypatch):
    """Without a GPU, it takes a few tiles of those that have clusters, three consumers or part of a line."""
    seen, ranked = [], cost.ranked
    monkeypatch.setattr(cost, "split_k_for", lambda *_: 1)
    monkeypatch.setattr(cost, "ranked", lambda *args: seen.append(sorted(ranked(*args))) or [seen[-1][number]])
    shapes = (330, 128), (128, 320), (128, 320)
    a, b, c = (integers(*shape, dtype=half, seed=seed, low=-1, high=2) for seed, shape in enumerate(shapes))

    def function(a, b, c):
        y = a @ b if matmuls == 1 else a @ b - a @ c
        return y, fw.astype(y, fw.float32).sum(0)

    number, want = 0 if thorough or machine == "cuda" else 7, wide(a) @ (wide(b) - wide(c) * (matmuls - 1))
    while not seen or number < len(seen[-1]):
        y, sums = multiplied(machine, fw.jit(lambda *args: function(*args)), a, b, c, compiles=thorough)
        np.testing.assert_array_equal(y, want, err_msg=str(seen[-1][number]))
        np.testing.assert_array_equal(sums, want.sum(0), err_msg=str(seen[-1][number]))
        number += 1 if thorough or machine == "cuda" else 19


def test_cpu_tiles(dtype=np.float32):
    a, b = operand(2, 531, 300, dtype=dtype), operand(2, 300, 333, dtype=dtype)
    assert_matmul(call("cpu", fw.matmul, a, b), a, b)


def test_integer_sums_are_exact_above_two_to_the_24(machine):
    a, b = integers(19, 4112, dtype=np.int8, low=100, high=128), integers(4112, 48, dtype=np.int8, low=-128, high=-99)
    got = multiplied(machine, fw.matmul, a, b)
    assert np.abs(got).min() > 2**24
    assert_matmul(got, a, b)


def test_tf32_is_only_on_request(machine):
    a, b = normal(70, 132), normal(40, 132).T
    assert_matmul(multiplied(machine, lambda a, b: fw.matmul(a, b, tf32=True), a, b, compiles=True), a, b, coarse=True)
    assert [
        "tf32" in cuda_plan(f, a, b).kernels[0].source for f in (fw.matmul, lambda a, b: fw.matmul(a, b, tf32=True))
    ] == [False, True]


def test_batches_broadcast(machine):
    """Fault 8: the first two axes are not the matrix."""
    a, b = normal(2, 1, 33, 40, dtype=half), normal(3, 40, 24, dtype=half)
    assert_matmul(multiplied(machine, fw.matmul, a, b, kernels=1), a, b)


@pytest.mark.parametrize(
    "shapes",
    [
        ((40,), (40,)),
        ((40,), (3, 40, 5)),
        ((3, 5, 40), (40,)),
        ((5, 1), (1, 7)),
        ((5, 0), (0, 7)),
        ((0, 4), (4, 7)),
        ((2, 3, 9), (9, 4)),
    ],
    ids=str,
)
def test_vectors_and_empty_arrays(hardware, shapes):
    a, b = (normal(*shape) for shape in shapes)
    assert_matmul(call(hardware, lambda a, b: a @ b, a, b), a, b)


def test_factors_that_are_made_of_numbers_or_looked_up(machine):
    table, rows = normal(50, 264, dtype=half), integers(20, low=0, high=50)
    got = multiplied(machine, lambda table, rows: table[rows] @ fw.tril(fw.ones((264, 16), dtype=half)), table, rows)
    assert_matmul(got, table[rows], np.tril(np.ones((264, 16), half)))
    assert_matmul(multiplied(machine, lambda x: fw.ones((3, 50), dtype=half) @ x, table), np.ones((3, 50), half), table)


@pytest.mark.gpu
@pytest.mark.huge
def test_a_result_beyond_32_bit_indices():
    a, b = (torch.randint(-9, 9, (rows, 32), device="cuda").half() for rows in (70000, 32008))
    assert torch.equal(fw.matmul(a, b.T)[-3000:], a[-3000:] @ b.T)


def test_wide_integers_wrap(hardware):
    a, b = integers(9, 50, dtype=np.int32, low=-(2**30), high=2**30), integers(50, 7, dtype=np.int32, high=2**20)
    assert_same(call(hardware, fw.matmul, a, b), a @ b)


def test_float8_with_scales(machine):
    a, b, rows, columns = normal(50, 144, dtype=e4m3), normal(40, 144, dtype=e4m3).T, normal(50, 1), normal(40)
    function = lambda a, b, rows, columns: fw.matmul(a, b, scale_a=rows, scale_b=columns, dtype=fw.bfloat16)  # noqa: E731
    got = multiplied(machine, function, a, b, rows, columns, kernels=1)
    assert_product(got, wide(a) @ wide(b) * rows * columns, np.abs(wide(a) * rows) @ np.abs(wide(b) * columns), True)


def test_long_sums_are_split_and_repeat_bit_for_bit(machine):
    a, b, bias = normal(24, 5000, dtype=half), normal(32, 5000, dtype=half).T, normal(32)
    function = fw.jit(lambda a, b, bias: fw.matmul(a, b, dtype=fw.float32) + bias)
    got = multiplied(machine, function, a, b, bias, kernels=1 if machine == "cpu" else 2)
    assert_product(got, wide(a) @ wide(b) + bias, np.abs(wide(a)) @ np.abs(wide(b)))
    assert_same(call(machine, function, a, b, bias), got)


def test_a_row_has_the_same_bits_in_any_batch(machine):
    a, b = normal(140, 1100, dtype=bfloat16), normal(1100, 40, dtype=bfloat16)
    function = fw.jit(lambda a, b: fw.matmul(a, b, dtype=fw.float32), batch_invariant=True)
    whole = call(machine, function, a, b)
    assert_same(call(machine, function, a[70:71].copy(), np.asfortranarray(b)), whole[70:71])


def test_nan_and_infinity_reach_only_their_own_rows_and_columns(machine):
    a, b = normal(33, 70, dtype=half), normal(70, 41, dtype=half)
    a[3, 69], b[0, 40], a[32, 0] = np.nan, np.inf, -np.inf
    got, want = multiplied(machine, fw.matmul, a, b), np.einsum("ik,kj->ij", wide(a), wide(b))
    assert_same(np.where(np.isfinite(got), 0, wide(got)), np.where(np.isfinite(want), 0, want))


# Epilogues


def test_an_epilogue_takes_every_kind_of_operand(machine):
    """Fault 6: rows and columns differ in number, so a swapped stride would show."""
    a, b = integers(72, 48, dtype=half, low=-3, high=4), integers(48, 104, dtype=half, low=-3, high=4)
    others = (
        integers(104, dtype=half),
        integers(72, 1, dtype=half),
        integers(72, 104, dtype=half),
        integers(104, 72, dtype=np.int8),
    )

    def function(a, b, row, column, full, transposed, scale):
        inner = (a @ b) * scale + row - column
        return inner > 0, np.maximum(inner, full) + transposed.T

    got = multiplied(machine, function, a, b, *others, 0.5, kernels=1, compiles=True)
    for found, want in zip(got, function(a, b, *others, 0.5), strict=True):
        assert_same(found, want, signed_zeros=False)


@pytest.mark.parametrize("layout", ["row", "column"])
def test_fractions_survive_an_integer_product(machine, layout):
    """Faults 7 and 9."""
    a, b, scale = operand(40, 64, dtype=np.int8), operand(64, 48, dtype=np.int8), normal(48)
    got = multiplied(machine, lambda a, b, scale: fw.relu((a @ b) * scale), a, laid_out(b, layout), scale)
    assert_same(got, np.maximum((wide(a) @ wide(b)).astype(np.float32) * scale, 0), signed_zeros=False)


@pytest.mark.parametrize("shares", ["left", "right"])
def test_swiglu_is_one_kernel(machine, shares):
    x, gate, up = normal(2, 35, 72, dtype=half), *(normal(88, 72, dtype=half, seed=seed, scale=0.2) for seed in (1, 2))
    if shares == "left":
        got = multiplied(machine, lambda x, g, u: fw.silu(x @ g.T) * (x @ u.T), x, gate, up, kernels=1, compiles=True)
    else:
        got = multiplied(
            machine, lambda x, g, u: fw.silu(g @ x.T) * (u @ x.T), x.reshape(70, 72), gate, up, kernels=1
        ).T
    first, second = (wide(x) @ wide(w).T for w in (gate, up))
    np.testing.assert_allclose(
        wide(got).reshape(first.shape), first * scipy.special.expit(first) * second, rtol=1e-2, atol=1e-5
    )


def test_reductions_begin_in_the_epilogue(machine):
    a, b = integers(2, 45, 32, dtype=half, low=-2, high=3), integers(2, 32, 72, dtype=half, low=-2, high=3)

    def function(a, b):
        y = fw.matmul(a, b, dtype=fw.float32)
        return y.sum(-1), y.max((0, 1)), (y * y).sum(), (y > -40).all(1)

    got, y = multiplied(machine, function, a, b, compiles=True), wide(a) @ wide(b)
    for found, want in zip(got, (y.sum(-1), y.max((0, 1)), (y * y).sum(), (y > -40).all(1)), strict=True):
        np.testing.assert_array_equal(found, want)
    a, b = np.empty((4096, 512), half), np.empty((512, 4096), half)
    assert sum(kernel.bytes_moved for kernel in cuda_plan(lambda a, b: (a @ b).sum(0), a, b).kernels) < 4096 * 4096 * 2


@pytest.mark.parametrize("machine", [*WITH_TMA, "emulator sm_80", "emulator made-up"], indirect=True)
@pytest.mark.parametrize(("dtype", "columns"), [(half, 72), (np.float32, 34)], ids=["vectors of 8", "vectors of 2"])
def test_a_batch_norm_s_sums_begin_in_the_epilogue(machine, dtype, columns):
    """The mean is far above the spread, the last rows are ragged, and one column has an infinity."""
    a, b = integers(2070, 16, dtype=half, low=-2, high=3), integers(16, columns, dtype=half, low=-2, high=3)
    bias, g = np.full(columns, 1500, np.float32), normal(2070, columns, dtype=half)
    bias[5] = np.inf

    def function(a, b, bias, g):
        y = fw.astype(fw.matmul(a, b, dtype=fw.float32) + bias, dtype)
        x = fw.astype(y, fw.float32)
        return y, x.mean(0), x.var(0), (x * g).sum(0), x - x.max(0)

    (_, *got), y = multiplied(machine, function, a, b, bias, g, compiles=dtype is half), wide(a) @ wide(b) + bias
    with np.errstate(invalid="ignore"):
        wanted = y.mean(0), y.var(0), (y * g).sum(0), y - y.max(0)
    for found, want, least in zip(got, wanted, (0, 0, 1.0, 0), strict=True):
        np.testing.assert_allclose(found, want, rtol=2e-5, atol=least)
    kernels = cuda_plan(function, a, b, bias, g).kernels
    assert {"var", "sum", "max"} <= set(kernels[0].ops), kernels[0].ops


def test_a_gate_over_the_halves_of_one_result_fuses_in_both_passes(machine):
    x, w, bias = (integers(*shape, dtype=half, low=-2, high=3) for shape in ((2, 35, 16), (16, 80), (80,)))
    g, down = integers(2, 35, 8, dtype=half, low=-1, high=2), integers(8, 40, dtype=half, low=-1, high=2)

    def forward(x, w, bias):
        both = (x.reshape(70, 16) @ w + bias).reshape(2, 35, 80)
        return both, both[..., :40] * fw.relu(both[..., 40:])

    def backward(g, down, both):
        own = g @ down
        joined = fw.concat([own * both[..., 40:], own - both[..., :40]], axis=-1)
        return joined, fw.astype(joined, fw.float32).sum((0, 1))

    both, gated = multiplied(machine, forward, x, w, bias, kernels=1)
    np.testing.assert_array_equal(both, wide(x) @ wide(w) + bias)
    np.testing.assert_array_equal(gated, wide(both[..., :40]) * np.maximum(both[..., 40:], 0))
    joined, sums = multiplied(machine, backward, g, down, both, kernels=2)
    own = wide(g) @ wide(down)
    np.testing.assert_array_equal(joined, np.concatenate([own * both[..., 40:], own - both[..., :40]], -1))
    np.testing.assert_array_equal(sums, wide(joined).sum((0, 1)))


def test_views_and_writes_fuse(machine):
    x, w, cache = integers(2, 20, 32, dtype=half), integers(32, 48, dtype=half), integers(2, 64, 16, dtype=half)

    def function(x, w, cache, at):
        y = x @ w
        cache[:, at : at + 20] = y[..., 32:]
        return y[..., :32].reshape(2, 20, 2, 16) * 2, -y[0].T

    want_cache = cache.copy()
    for found, want in zip(multiplied(machine, function, x, w, cache, 7), function(x, w, want_cache, 7), strict=True):
        assert_same(found, want, signed_zeros=False)
    assert_same(cache, want_cache, signed_zeros=False)


def test_a_factor_that_is_overwritten_is_read_first(machine):
    x, w, total = (
        integers(150, 72, dtype=np.float32),
        integers(72, 72, dtype=np.float32),
        integers(150, 72, dtype=np.float32),
    )

    def accumulate(x, w, total):
        total += x @ w

    def replace(x, w):
        x @= w

    want = total + x @ w, x @ w
    multiplied(machine, accumulate, x, w, total, kernels=1)
    multiplied(machine, replace, x, w, kernels=2)
    assert_same(total, want[0], signed_zeros=False)
    assert_same(x, want[1], signed_zeros=False)


def test_a_check_sees_only_real_totals():
    a, b = integers(33, 16, dtype=np.int8, low=1), integers(16, 40, dtype=np.int8, low=1)
    for device in ("cpu", "emulator"):
        assert_same(
            multiplied(device, lambda a, b: 10**6 // (a @ b), a, b, kernels=1), 10**6 // (a.astype(np.int32) @ b)
        )
        with pytest.raises(fw.DivisionError):
            call(device, lambda a, b: 10**6 // (a @ b), a * 0, b)


def test_weights_are_dequantised_as_they_load(machine):
    x, w, scales = (
        normal(8, 512, dtype=half),
        operand(136, 512, dtype=np.int8),
        normal(136, 8, 1, dtype=half, scale=0.01),
    )
    function = lambda x, w, scales: x @ (w.reshape(136, 8, 64).astype(x.dtype) * scales).reshape(136, 512).T  # noqa: E731
    got = multiplied(machine, fw.jit(function, batch_invariant=True), x, w, scales, kernels=1, compiles=True)
    assert_matmul(got, x, (w.reshape(136, 8, 64).astype(half) * scales).reshape(136, 512).T)


def test_a_transformer_s_feed_forward_block(machine):
    def block(x, up, down, weight):
        hidden = fw.gelu(fw.rms_norm(x, weight) @ up)
        return fw.layer_norm(x + hidden @ down, weight)

    args = (
        normal(2, 20, 48, dtype=half),
        normal(48, 96, dtype=half, scale=0.2),
        normal(96, 48, dtype=half, scale=0.2),
        normal(48, dtype=half),
    )
    assert check(machine, block, *args).error < 2e-3
    kernels = plan(machine, block, *args).kernels
    assert len(kernels) == 4 and {"matmul", "gelu"} <= set(kernels[1].ops) and {"matmul", "add"} <= set(kernels[2].ops)
    assert kernels[-1].bytes_moved < 2.1 * args[0].nbytes  # what passes between them is not the float32 totals


def test_gradients(hardware):
    a, b, g = normal(2, 1, 9, 12), normal(3, 12, 7), normal(2, 3, 9, 7)
    da, db = call(hardware, lambda a, b, g: fw.vjp(fw.matmul, a, b)[1](g), a, b, g)
    np.testing.assert_allclose(da, (wide(g) @ wide(b).mT).sum(1, keepdims=True), atol=1e-5)
    np.testing.assert_allclose(db, (wide(a).mT @ wide(g)).sum(0), atol=1e-5)


# Plans and refusals


def test_new_sizes_reuse_the_binary():
    sources = {
        cuda_plan(fw.matmul, np.empty((m, k), half), np.empty((k, 8192), half)).kernels[0].source
        for m, k in [(8192, 4096), (8100, 2048)]
    }
    assert len(sources) == 1


def test_a_factor_that_cannot_load_quickly_is_copied_first():
    a, b = np.empty((4096, 1024), np.int8), np.empty((1024, 4096), np.int8)
    assert [len(cuda_plan(fw.matmul, a, x).kernels) for x in (b, np.asfortranarray(b))] == [2, 1]
    a, b = np.empty((4096, 1001), half), np.empty((1001, 4096), half)
    copy, product = cuda_plan(fw.matmul, a, b).kernels
    assert copy.bytes_moved == 2 * a.nbytes and len({found.buffer for found in product._code.maps}) == 2


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x @ x, fw.ShapeError, r"\(3, 4\) and \(3, 4\)"),
        (lambda x: x[0, 0] @ x, fw.ShapeError, "cannot multiply"),
        (lambda x: fw.stack([x, x]) @ fw.stack([x.T] * 3), fw.ShapeError, "matmul's batch"),
        (lambda x: (x > 0) @ (x.T > 0), fw.DTypeError, "bool"),
        (lambda x: x.astype(e4m3) @ x.T, fw.DTypeError, "float8 never promotes"),
        (lambda x: fw.matmul(x, x.T, scale_a=x[:, 0]), fw.ShapeError, "one for each row"),
        (lambda x: fw.matmul(x, x.T, tf32=1), fw.ArgumentError, "True or False"),
        (lambda x: fw.grouped_matmul(x[None], x.T, fw.asarray([3])), fw.ShapeError, r"\[G, K, N\]"),
        (lambda x: fw.grouped_matmul(x, x.T[None], fw.asarray([3.0])), fw.DTypeError, "integer ends"),
    ],
)
def test_refusals(function, error, words):
    with pytest.raises(error, match=words):
        fw.jit(function)(normal(3, 4))


def test_a_template_takes_no_schedule():
    x = normal(8, 8)
    assert "takes no scheduling steps" in fw.jit(fw.matmul).plan(x, x).kernels[0].schedule
    for schedule in (lambda s: None, {0: lambda s: None}):
        with pytest.raises(fw.ScheduleError, match="has a template"):
            fw.jit(fw.matmul, schedule=schedule)(x, x)
