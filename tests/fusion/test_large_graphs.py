"""Long, deep and wide graphs. None may take exponential time, or pass a limit of Python or of a compiler."""

import numpy as np
import pytest
import scipy.special
import torch

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from fusewright.fusion import partition
from tests.support import HAS_NVRTC, assert_same, call, compile_for_cuda, cuda_plan, fusion_of, integers, normal, plan

SHAPES = [(6, 35), (10, 21), (14, 15)]


def repeated(step, count, xp):
    def function(x):
        for number in range(count):
            x = step(xp, x, number)
        return x

    return function


def regrouped(xp, x, number):
    return x.T.reshape(SHAPES[number % 3])


def assigned(xp, x, number):
    x[number % 8] = x[(number + 1) % 8] * 3 + 1
    return x


def assigned_and_read(xp, x, number):
    x = x * 3
    x[0] += 1
    old = x.copy()
    x[number % 2] = 1
    return x + old[::-1]


#: Each step, its input's shape, and how often it is taken by default (0 for never) and in a thorough run.
CHAINS = {
    "reshapes": (lambda xp, x, i: regrouped(xp, x, i) * 3, (6, 35), 0, 60),
    "tilings": (lambda xp, x, i: xp.tile(x, (2,))[1:33], (32,), 300, 1000),
    "flips": (lambda xp, x, i: x.T[::-1] * 3 + 1, (8, 8), 0, 1000),
    "concats": (lambda xp, x, i: xp.concatenate([x, x[:1] * 3]), (8,), 0, 80),
    "rolls": (lambda xp, x, i: xp.roll(x, 1) * 3 + 1, (40,), 0, 60),
    "reductions": (lambda xp, x, i: x * 3 - xp.max(x, axis=1, keepdims=True), (4, 8), 0, 60),
    "writes": (assigned, (8, 8), 0, 100),
    "writes of values still needed": (assigned_and_read, (8,), 12, 50),
    "diamonds of transposes": (lambda xp, x, i: x * 2 + x.T, (8, 8), 0, 1000),
    "diamonds of slices": (lambda xp, x, i: x[1:] * 2 + x[:-1], (1100,), 60, 200),
    "diamonds of rolls": (lambda xp, x, i: x * 2 + xp.roll(x, 1), (40,), 0, 20),
}


class Fusewright:
    """Its ops under NumPy's names."""

    concatenate, roll, tile, max = map(staticmethod, (fw.concat, fw.roll, fw.tile, fw.max))


def test_a_chain_of_20000_ops(thorough):
    def function(x, scale, shift):
        for _ in range(10_000):
            x = x * scale + shift
        return x

    args = normal(32), normal(32, seed=1, mean=1, scale=1e-4), normal(32, seed=2)  # so that no step is forgotten
    assert_same(fw.jit(function)(*args), function(*args))
    if thorough and HAS_NVRTC:
        assert len(compile_for_cuda(function, *args, both=False)) > 1


def test_a_deep_diamond(device, tmp_path):
    def step(xp, x, number):
        return (x >> 3) + x * 5

    x, function = integers(32, dtype=np.int32, low=-(2**31), high=2**31), fw.jit(repeated(step, 420, fw))
    assert_same(call(device, function, x), repeated(step, 420, np)(x))
    found = plan(device, function, x)
    assert str(found).count("fuses") == len(found.kernels) > 1
    assert all(kernel.schedule.startswith("def schedule(s):") for kernel in found.kernels)
    found.write_html(tmp_path / "plan.html")
    assert (tmp_path / "plan.html").read_text("utf-8").count('class="details"') == len(found.kernels)


def pytest_generate_tests(metafunc):
    if "chain" in metafunc.fixturenames:
        thorough = metafunc.config.getoption("thorough")
        counts = {name: case[2 + thorough] for name, case in CHAINS.items()}
        cases = {name: (*CHAINS[name][:2], count) for name, count in counts.items() if count}
        metafunc.parametrize("chain", cases.values(), ids=cases)


def test_chains_of_views_reductions_and_writes(chain, thorough):
    step, shape, count = chain
    x, function = integers(*shape, dtype=np.int32, low=-(2**31), high=2**31), repeated(step, count, Fusewright)
    for device in ("cpu", "emulator")[: 1 + thorough]:
        assert_same(call(device, function, x.copy()), repeated(step, count, np)(x.copy()))
    if thorough and HAS_NVRTC:
        assert compile_for_cuda(function, x, both=False)


def test_many_reshapes_before_and_after_a_matmul():
    def function(x, w):
        shuffled = repeated(regrouped, 19, None)
        return shuffled(shuffled(x) @ w)

    x, w = (integers(*shape).astype(np.float32) for shape in ((6, 35), (35, 35)))
    assert_same(fw.jit(function)(x, w), function(x, w))


def test_a_hand_written_schedule_of_too_many_reshapes_is_refused():
    s = fw.Schedule(fusion_of(repeated(regrouped, 40, fw), (6, 35)))
    with pytest.raises(fw.ScheduleError, match="too many reshapes"):
        s.compile("cpu")


def test_many_slices_of_a_long_chain_of_views():
    def function(x):
        x = repeated(lambda xp, x, i: x.T[::-1], 41, None)(x)
        return sum(x[row, ::2] for row in range(60))

    x = integers(64, 64)
    assert_same(fw.jit(function)(x), function(x))


def test_the_gradient_of_a_deep_diamond():
    def step(xp, x, number):
        return xp.maximum(x, 0.5 * x) * 1.01 - 0.01 * x

    def gradient(x, cotangent):
        return fw.vjp(repeated(step, count, fw), x)[1](cotangent)[0]

    count, x, cotangent = 40, normal(40, dtype=np.float64), normal(40, dtype=np.float64, seed=1)
    want = cotangent * np.where(x > 0, 1.01 - 0.01, 0.505 - 0.01) ** count  # no step changes a sign
    np.testing.assert_allclose(fw.jit(gradient)(x, cotangent), want, rtol=1e-12)


def test_a_deep_diamond_in_a_score_function(thorough):
    def step(xp, x, number):
        return abs(x) * 0.001 + x * 0.999

    q, k, v = (normal(1, 1, 40, 16, seed=seed) for seed in range(3))
    mod = repeated(step, 300, None)
    want = scipy.special.softmax(mod(q.astype(np.float64) @ k.swapaxes(2, 3) / 4), axis=3) @ v

    def function(q, k, v):
        return fw.attention(q, k, v, score_mod=lambda score, *_: mod(score))

    for device in ("cpu", "emulator")[: 1 + thorough]:
        np.testing.assert_allclose(call(device, function, q, k, v), want, atol=1e-4)  # 900 roundings of each score


@pytest.mark.sampled(2)
def test_the_gradient_of_a_deep_diamond_in_a_score_function(machine):
    """Unrolled, it would take NVRTC years."""
    mod = repeated(lambda xp, x, number: abs(x) * 0.001 + x * 0.999, 50, None)
    q, k, v, g = (normal(1, 2, 150, 32, dtype=np.float16, seed=seed) for seed in range(4))

    def function(q, k, v, g):
        return fw.vjp(lambda *qkv: fw.attention(*qkv, score_mod=lambda score, *_: mod(score)), q, k, v)[1](g)

    leaves = [torch.tensor(x).double().requires_grad_() for x in (q, k, v)]
    (mod(leaves[0] @ leaves[1].mT / 32**0.5).softmax(3) @ leaves[2]).backward(torch.tensor(g).double())
    for got, leaf in zip(call(machine, function, q, k, v, g), leaves, strict=True):
        np.testing.assert_allclose(got, leaf.grad, atol=2e-3)  # two units of float16, at 1
    if HAS_NVRTC and machine == "cpu":
        assert all(nvrtc.build(kernel._code) for kernel in cuda_plan(function, q, k, v, g).kernels)


def test_many_inputs_and_outputs(thorough):
    def function(xs):
        total = sum(xs)
        return [total * number for number in range(len(xs) // 8)]

    xs = [integers(32, seed=seed) for seed in range(1000 if thorough else 60)]
    for got, want in zip(fw.jit(function)(xs), function(xs), strict=True):
        assert_same(got, want)


def test_a_group_that_was_trusted_in_vain_is_merged_again(monkeypatch):
    """All outlines look alike here, and no kernel may have more than six results."""

    def schedule(fusion, *rest):
        if len(fusion.writes) > 6:
            raise fw.ScheduleError("it has too many results.")
        return real(fusion, *rest)

    def function(x):
        return [x * number for number in range(2, 10)]

    real, x = partition.schedule, integers(32)
    monkeypatch.setattr(partition, "schedule", schedule)
    monkeypatch.setattr(partition, "_outline", lambda _: "alike")
    jitted = fw.jit(function)
    assert len(jitted.plan(x).kernels) == 2
    for got, want in zip(jitted(x), function(x), strict=True):
        assert_same(got, want)


def test_a_plan_names_the_op_that_a_matmul_would_recompute():
    found = fw.jit(lambda x, w: fw.rms_norm(x) @ w).plan(normal(64, 256), normal(256, 512))
    assert "not fused into kernel 0: each tile of the matmul would recompute `rms_norm`." in str(found)
