"""Generated source grows in proportion to a program's ops, however it rolls, joins, tiles and regroups its arrays."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright as fw
from fusewright.ir.nodes import Pad
from tests.fusion import movements
from tests.fusion.movements import SHAPE, Fusewright, NumPy, Torch, count_ops, program, random_steps
from tests.support import assert_same, call, cuda_plan, integers
from tests.torch.support import compiled

#: In bytes. Each kernel carries about 4 kB of helpers, and an assignment takes two kernels.
FIXED, PER_OP = 10_000, 7_000
#: No step has more than 50 ops, and a kernel takes further steps only if they repeat little.
LARGEST_KERNEL = 150_000


def assert_in_proportion(kernels, ops):
    sizes = [len(kernel.source) for kernel in kernels]
    assert sum(sizes) <= FIXED + PER_OP * ops
    assert max(sizes) <= LARGEST_KERNEL


def plans(function, *args):
    return fw.jit(function).plan(*args), cuda_plan(function, *args)


def gradient_of(function):
    return lambda x, cotangent: fw.vjp(function, x)[1](cotangent)[0]


def pytest_generate_tests(metafunc):
    """A thorough run takes eight times as many seeds."""
    count = getattr(metafunc.function, "seeds", 0) * (8 if metafunc.config.getoption("thorough") else 1)
    if count:
        first = metafunc.config.getoption("fuzz_seed") * 1000
        metafunc.parametrize("seed", range(first, first + count))


def seeds(count):
    def mark(test):
        test.seeds = count
        return test

    return mark


@seeds(10)
def test_random_programs_have_source_in_proportion_to_their_ops(seed):
    steps = random_steps(seed, 12)
    for plan in plans(program(Fusewright, steps, seed), integers(*SHAPE, dtype=np.float32)):
        assert_in_proportion(plan.kernels, count_ops(steps, seed))


@seeds(3)
def test_random_programs_give_numpys_values(device, seed):
    seed = seed * 3 + ("cpu", "emulator", "cuda").index(device)
    steps, x = random_steps(seed, 5), integers(*SHAPE, dtype=np.int32, seed=seed, low=-(2**31), high=2**31)
    function = fw.jit(program(Fusewright, steps, seed))
    assert_in_proportion(function.plan(x).kernels, count_ops(steps, seed))
    assert_same(call(device, function, x), program(NumPy, steps, seed)(x))


@seeds(1)
def test_their_gradients_are_pytorchs(seed):
    steps, x = random_steps(seed + 6, 4), integers(*SHAPE, dtype=np.float64)
    result = program(Torch, steps, seed)(leaf := torch.tensor(x, requires_grad=True))
    cotangent = integers(*result.shape, dtype=np.float64, seed=seed)
    result.backward(torch.tensor(cotangent))
    gradient = gradient_of(program(Fusewright, steps, seed))
    for plan in plans(gradient, x, cotangent):
        assert_in_proportion(plan.kernels, count_ops(steps, seed))
    assert_same(fw.jit(gradient)(x, cotangent), leaf.grad.numpy(), signed_zeros=False)


@seeds(1)
def test_under_torch_compile(fresh_torch, hardware, seed):
    steps = [movements.rolls, movements.jacobi, *random_steps(seed + 7, 3), movements.rolls]
    function, x = program(Torch, steps, seed), torch.randint(-(2**31), 2**31, SHAPE, dtype=torch.int32, device=hardware)
    ours, explanation = compiled(make_fx(function)(x), fullgraph=True)  # Dynamo cannot trace the random draws
    assert torch.equal(ours(x), function(x))
    assert_in_proportion(explanation.kernels, count_ops(steps, seed))


@pytest.mark.parametrize("count", [4, 16])
def test_a_periodic_stencil_repeats_a_few_small_kernels(count):
    def function(x, xp=Fusewright):
        for _ in range(count):
            x = (xp.roll(x, 1) + xp.roll(x, -1)) * 0.5
        return x

    x = integers(*SHAPE, dtype=np.float32)
    for plan in plans(function, x):
        assert sum(map(len, {kernel.source for kernel in plan.kernels})) < 30_000
    assert_same(fw.jit(function)(x), function(x, NumPy))


def test_a_scan_of_joined_slices():
    def function(x):
        for gap in (2**step for step in range(8)):
            x = fw.concat([x[:gap], x[gap:] + x[:-gap]])
        return x

    x = integers(256)
    for plan in plans(function, x):
        assert sum(len(kernel.source) for kernel in plan.kernels) < 80_000
    assert_same(fw.jit(function)(x), np.cumsum(x))


def test_the_gradient_of_a_join_is_a_slice_for_each_piece():
    pieces = [integers(length, dtype=np.float32) for length in range(2, 14)]
    cotangent = integers(sum(map(len, pieces)), dtype=np.float32)
    gradient = fw.jit(lambda pieces, cotangent: fw.vjp(lambda *xs: fw.concat(xs), *pieces)[1](cotangent))
    for kernel in gradient.plan(pieces, cotangent).kernels:
        assert not any(isinstance(node, Pad) for computed in kernel._computed for node in computed.nodes)
    for got, want in zip(gradient(pieces, cotangent), np.split(cotangent, np.cumsum(range(2, 13))), strict=True):
        assert_same(got, want)
