"""Grouped matmuls against NumPy in float64, with gathers in their loads and gates and scatters in their epilogues."""

import itertools
import random

import numpy as np
import pytest
import scipy.special

import fusewright as fw
from fusewright.templates.matmul import cost
from tests.support import bfloat16, call, compiled, e4m3, integers, name_of, normal, plan, to_device
from tests.templates.matmul_support import assert_matmul, laid_out, multiplied, operand, wide

half = np.float16
#: Two groups are empty, and rows 141 to 149 are in none.
ENDS = np.array([0, 70, 70, 75, 141], np.int32)


def runs(ends):
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))


def grouped(x, w, ends):
    """In float64."""
    result = np.zeros((len(x), w.shape[-1]))
    for run, matrix in zip(runs(ends), w, strict=True):
        result[run] = wide(x[run]) @ wide(matrix)
    return result


def assert_grouped(got, x, w, ends):
    for run, matrix in zip(runs(ends), w, strict=True):
        assert_matmul(got[run], x[run], matrix)
    assert not got[ends[-1] :].any()


def assert_near(got, want):
    """For values that were rounded to float16 a few times."""
    np.testing.assert_allclose(wide(got), want, rtol=4e-3, atol=4e-3 * np.abs(want).max())


def large_kernels(device, function, *args):
    """The kernels that touch more than the ends and the indices do."""
    return [kernel for kernel in plan(device, function, *args).kernels if kernel.bytes_moved > 5000]


def assert_one_matmul(device, function, *args):
    kernels = large_kernels(device, function, *args)
    assert ["matmul" in kernel._pattern for kernel in kernels] == [True], str(plan(device, function, *args))


@pytest.mark.parametrize("dtype", [half, np.int8], ids=name_of)
def test_groups_of_rows(machine, dtype):
    x, w = operand(150, 48, dtype=dtype), operand(5, 40, 48, dtype=dtype).mT
    got = multiplied(machine, lambda x, w, ends: -fw.grouped_matmul(x, w, ends), x, w, ENDS, kernels=2, compiles=True)
    assert_grouped(-got, x, w, ENDS)


def test_gradients(machine):
    x, w, g = normal(150, 48, dtype=half), normal(5, 48, 40, dtype=half), normal(150, 40, dtype=half)
    g[141:] = x[141:] = np.nan  # of rows that belong to no group
    g[72] = x[72] = np.nan  # and of one group, which must not reach its neighbours
    dx, dw, _ = multiplied(machine, lambda g, *args: fw.vjp(fw.grouped_matmul, *args)[1](g), g, x, w, ENDS)
    for group in (0, 1, 2, 4):
        run = runs(ENDS)[group]
        assert_matmul(dx[run], g[run], w[group].T)
        assert_matmul(dw[group], x[run].T, g[run])
    assert not dx[141:].any() and np.isnan(dw[3]).all()


def test_gradients_of_groups_along_k(hardware):
    a, b, g = normal(9, 150), normal(150, 7), normal(5, 9, 7)
    da, db, _ = call(hardware, lambda g, *args: fw.vjp(fw.grouped_matmul, *args)[1](g), g, a, b, ENDS)
    assert_grouped(da.T, b, g.mT, ENDS)
    assert_grouped(db, a.T, g, ENDS)


def test_gathered_rows_and_a_gate_from_halves(machine):
    @fw.jit
    def gated(x, tokens, is_dropped, w, ends):
        both = fw.grouped_matmul(fw.where(is_dropped[:, None], 0, x[tokens]), w, ends)
        return both, fw.silu(both[:, :40]) * both[:, 40:]

    x, w = normal(60, 136, dtype=half, scale=0.2), normal(5, 80, 136, dtype=half).mT
    tokens, is_dropped = integers(150, low=-60, high=60), integers(150, seed=1) > 6
    args = x, tokens, is_dropped, w, ENDS
    assert_one_matmul(machine, gated, *args)
    both, got = multiplied(machine, gated, *args, compiles=True)
    assert_grouped(both, np.where(is_dropped[:, None], 0, x[tokens]), w, ENDS)
    gate, up = np.split(wide(both), 2, axis=1)
    assert_near(got, gate * scipy.special.expit(gate) * up)


@pytest.mark.sampled(2)
def test_a_gate_from_two_weights(machine):
    @fw.jit
    def gated(x, tokens, gate, up, ends):
        return fw.relu(fw.grouped_matmul(x[tokens], gate, ends)) * fw.grouped_matmul(x[tokens], up, ends)

    x, tokens = normal(60, 48, dtype=half), integers(150, low=0, high=60)
    gate, up = (normal(5, 48, 64, dtype=half, seed=seed) for seed in (0, 1))
    assert_one_matmul(machine, gated, x, tokens, gate, up, ENDS)
    got = multiplied(machine, gated, x, tokens, gate, up, ENDS)
    assert_near(got, np.maximum(grouped(x[tokens], gate, ENDS), 0) * grouped(x[tokens], up, ENDS))


def test_a_gates_gradient_is_stored_as_two_halves(machine):
    @fw.jit
    def joined(g, w, ends, both):
        h = fw.grouped_matmul(g, w, ends)
        return -fw.concat([h * both[:, 40:], h * both[:, :40]], axis=1)

    g, w, both = normal(150, 48, dtype=half), normal(5, 48, 40, dtype=half), normal(150, 80, dtype=half)
    assert_one_matmul(machine, joined, g, w, ENDS, both)
    got = multiplied(machine, joined, g, w, ENDS, both, compiles=True)
    assert_near(got, -np.tile(grouped(g, w, ENDS), 2) * np.roll(both, 40, axis=1))


def test_a_weight_gradient_gathers_its_tokens(machine):
    @fw.jit
    def gradient(g, x, tokens, is_kept, ends):
        return fw.grouped_matmul(g.T, fw.where(is_kept[:, None], x[tokens], 0), ends)

    g, x = normal(150, 40, dtype=half), normal(60, 136, dtype=half)
    tokens, is_kept = integers(150, low=0, high=60), integers(150, seed=1) < 6
    assert_one_matmul(machine, gradient, g, x, tokens, is_kept, ENDS)
    got = multiplied(machine, gradient, g, x, tokens, is_kept, ENDS, compiles=True)
    for run, matrix in zip(runs(ENDS), got, strict=True):
        assert_matmul(matrix, g[run].T, np.where(is_kept[:, None], x[tokens], 0)[run])


@pytest.mark.sampled(2)
def test_routing_weights_and_the_unsort_are_in_the_epilogue(machine):
    @fw.jit
    def unsorted(x, w, ends, weights, order, out):
        out[order] = fw.grouped_matmul(x, w, ends) * weights[order][:, None]

    x, w, weights = normal(150, 48, dtype=half), normal(5, 48, 64, dtype=half), normal(150, dtype=half)
    order, out = np.random.default_rng(0).permutation(150), np.zeros((150, 64), half)
    assert_one_matmul(machine, unsorted, x, w, ENDS, weights, order, out)
    multiplied(machine, unsorted, x, w, ENDS, weights, order, out, compiles=True)
    assert_near(out[order], grouped(x, w, ENDS) * weights[order, None])


@pytest.mark.parametrize("gathers", [False, True], ids=["in order", "gathered"])
@pytest.mark.parametrize("rank", range(13))
@pytest.mark.sampled(80)
def test_every_tile_in_both_passes(machine, rank, gathers, monkeypatch):
    ranked = cost.ranked
    monkeypatch.setattr(cost, "ranked", lambda *args: [(tiles := sorted(ranked(*args)))[rank % len(tiles)]])

    def both(x, tokens, w, g, ends):
        rows = x[tokens] if gathers else x
        return fw.grouped_matmul(rows, w, ends), fw.grouped_matmul(g.T, rows, ends)

    x, w, g = normal(420, 136, dtype=half), normal(4, 136, 264, dtype=half), normal(420, 72, dtype=half)
    tokens, ends = integers(420, low=0, high=420), np.array([30, 30, 330, 400])
    y, gradient = multiplied(machine, both, x, tokens, w, g, ends, compiles=True)
    rows = x[tokens] if gathers else x
    assert_grouped(y, rows, w, ends)
    for run, matrix in zip(runs(ends), gradient, strict=True):
        assert_matmul(matrix, g[run].T, rows[run])


@pytest.mark.parametrize("ends", [[5, 3], [3, 11], [-1, 4]])
@pytest.mark.parametrize("shapes", [((10, 4), (2, 4, 3)), ((4, 10), (10, 3))], ids=["rows", "K"])
def test_bad_ends_are_refused(shapes, ends):
    with pytest.raises(fw.OutOfRangeError, match="must not decrease"):
        fw.grouped_matmul(*(normal(*shape) for shape in shapes), np.array(ends))


def test_a_bad_token_is_refused():
    experts = fw.jit(lambda x, tokens, w, ends: fw.grouped_matmul(x[tokens], w, ends))
    with pytest.raises(fw.OutOfRangeError, match="index is out of range"):
        experts(normal(10, 4), np.array([1, 10, 2]), normal(2, 4, 3), np.array([1, 3]))


# The fuzzer

#: Most lie at the edge of some tile or step.
SIZES = [0, 0, 0, 1, 2, 15, 16, 63, 64, 65, 127, 128, 129, 257]
WIDTHS = [1, 8, 24, 33, 64, 72, 136]
LAYOUTS = ["row", "row", "row", "column", "column", "row padded", "row shifted", "column gapped"]


def random_ends(rng):
    """Sometimes there are more groups than a warp has lanes."""
    count = rng.choice([1, 2, 3, 5, 31, 32, 33, 70])
    sizes = [rng.choice(SIZES if rng.random() < 4 / count else SIZES[:5]) for _ in range(count)]
    return np.cumsum(sizes).astype(rng.choice([np.int32, np.int64]))


def program(seed):
    def function(x, tokens, is_dropped, w, g, ends, scales):
        rng = random.Random(seed)
        rows = rng.choice([x[: len(tokens)], x[tokens], fw.where(is_dropped[:, None], 0, x[tokens])])
        if rng.random() < 0.35:
            return fw.grouped_matmul(*rng.choice([(rows.T, g), (g.T, rows)]), ends)
        found = [fw.grouped_matmul(rows, w, ends)]
        for _ in range(rng.randrange(4)):
            y = found[-1].astype(rng.choice([fw.float16, fw.float32]))
            middle = y.shape[1] // 2
            steps = [
                lambda y=y: y * scales[tokens][:, None],
                lambda y=y: fw.where(is_dropped[:, None], 0, y),
                lambda y=y, n=middle: fw.tanh(y[:, :n]) * y[:, n : 2 * n],
                lambda y=y, n=middle: y[:, n : 2 * n] - y[:, :n],
                lambda y=y: fw.concat([y, -y], axis=1),
                lambda y=y: y[:, 1:],
                lambda y=y: fw.put(fw.zeros((len(x), y.shape[1]), dtype=y.dtype), tokens, y, axis=0)[: len(y)],
            ]
            found.append(rng.choice(steps)())
        return [found[-1], *rng.sample(found, rng.randrange(2))]

    return compiled(function)


def try_program(device, seed):
    rng = random.Random(seed)
    dtype = rng.choice([half, half, half, bfloat16, np.float32, np.float64, np.int8, e4m3])
    function, layouts = program(seed), [rng.choice(LAYOUTS) for _ in range(3)]
    ends, k, n = random_ends(rng), rng.choice(WIDTHS), 2 * rng.choice(WIDTHS)
    count = int(ends[-1]) + rng.choice([0, 0, 1, 70])
    shapes = (count + 3, k), (len(ends), k, n), (count, n)
    x, w, g = (laid_out(operand(*shape, dtype=dtype), layout) for shape, layout in zip(shapes, layouts, strict=True))
    tokens, is_dropped = integers(count, low=0, high=count + 3), integers(count, seed=1) > 6
    args = [to_device(item, device) for item in (x, tokens, is_dropped, w, g, ends, normal(count + 3, dtype=half))]
    fw.check(function, *args)


def test_fuzz_random_experts(machine, request):
    count, seed = (request.config.getoption(name) for name in ("examples", "fuzz_seed"))
    for number in range(count // (2 if machine == "cuda" else 24)):
        own = seed * 1_000_000 + machine.share * 100_000 + number
        try:
            try_program(machine, own)
        except Exception as error:
            error.add_note(f"in try_program({machine!r}, {own})")
            raise
