"""What only large problems get on Hopper: above all the single-pass backward kernel, which adds to dQ in order."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.backends.cuda import driver
from fusewright.backends.cuda.targets import cuda_target
from fusewright.templates.attention import scheduler
from tests.support import bfloat16, call, check, compiled, emulating, map_leaves, normal, to_device
from tests.templates.attention_support import Case, assert_accurate

CASES = {
    "several layers reuse the sums": Case(heads=(3, 3, 3), queries=130, keys=300, sizes=(64, 64)),
    "causal grouped heads": Case(batch=4, heads=(4, 2, 2), causal=True, queries=140, keys=140, sizes=(24, 72)),
    "masks and dropout": Case(queries=300, keys=400, sizes=(40, 24), mask_mod="stripes", dropout=0.2),
    "a window and a cap": Case(queries=400, keys=300, sizes=(80, 80), window=70, score_mod="cap", dtype=np.float16),
    "keys that no query sees": Case(queries=100, keys=400, causal=True),
    "queries that see no key": Case(queries=400, keys=260, causal=True, align="bottom_right"),
    "a bias's gradient": Case(heads=(2, 1, 1), queries=150, keys=200, bias=(0, 1, 2, 3), causal=True),
    "a shared bias's gradient": Case(batch=2, queries=150, keys=133, bias=(1, 2, 3), layout="column"),
}


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request, monkeypatch):
    """A GPU with four SMs and a tiny cache, on which small problems take the paths of large ones."""
    if request.param == "cuda":
        own = driver.target(0)
        if not own.has_async_mma:
            pytest.skip("this GPU has no wgmma")
        monkeypatch.setattr(driver, "target", lambda _: dataclasses.replace(own, sm_count=4))
    monkeypatch.setattr(scheduler, "_CACHED_BYTES", 1)
    with emulating(cuda_target(90, sm_count=4)):
        yield request.param


def kernels_of(device, function, *args):
    return compiled(function).plan(*map_leaves(lambda x: to_device(x, device), args)).kernels


def single_passes(*args):
    return [kernel for kernel in kernels_of(*args) if "single-pass" in kernel._pattern]


def gradients(q, k, v, cotangent, **options):
    return fw.vjp(functools.partial(fw.attention, **options), q, k, v)[1](cotangent)


def exact_gradients(q, k, v, cotangent, **options):
    *args, cotangent = (torch.tensor(x.astype(np.float64), requires_grad=True) for x in (q, k, v, cotangent))
    return [x.numpy() for x in torch.autograd.grad(F.scaled_dot_product_attention(*args, **options), args, cotangent)]


def assert_near(got, want):
    assert np.linalg.norm(got.astype(np.float64) - want) < 2**-7 * np.linalg.norm(want)


@pytest.mark.parametrize("name", CASES)
def test_the_single_pass_kernel_takes_each_feature(hopper, name, thorough):
    if hopper != "cuda" and not thorough and list(CASES).index(name) % 2:
        pytest.skip("--thorough takes it")
    case = CASES[name]
    assert single_passes(hopper, case.function, *case.arguments)
    assert_accurate(case, hopper)


def test_with_lengths_dq_has_a_kernel_of_its_own(hopper):
    case = Case(batch=4, heads=(4, 2, 2), queries=40, keys=70, kv_lengths=(70, 3, 0, 65), causal=True)
    assert not single_passes(hopper, case.function, *case.arguments)
    assert_accurate(case, hopper)


@pytest.mark.parametrize(("heads", "queries", "keys", "pattern"), [(8, 197, 197, "256x80"), (4, 380, 250, "192x128")])
def test_the_forward_pass_takes_more_warpgroups_where_they_pad_little(hopper, heads, queries, keys, pattern):
    case = Case(heads=(heads, 2, 2), queries=queries, keys=keys, backward=False)
    assert kernels_of(hopper, case.function, *case.arguments)[0]._pattern == f"{pattern} attention"
    assert_accurate(case, hopper)


def test_masked_tiles_may_hold_nan(hopper):
    """The tile of keys on the diagonal takes a step for its tile of dQ even then."""
    q, k, v, g = (normal(1, 1, 384, 16, dtype=bfloat16, seed=seed) for seed in range(4))
    want = exact_gradients(q[:, :, 128:], k[:, :, :128], v[:, :, :128], g[:, :, 128:])
    k[:, :, 128:] = v[:, :, 128:] = q[:, :, :128] = np.nan
    is_padding = np.arange(384) < 128

    def function(is_padding, *args):
        return gradients(*args, mask_mod=lambda b, h, i, j: (j < 128) & ~is_padding[i])

    assert single_passes(hopper, function, is_padding, q, k, v, g)
    dq, dk, dv = call(hopper, function, is_padding, q, k, v, g)
    for got, exact in zip((dq[:, :, 128:], dk[:, :, :128], dv[:, :, :128]), want, strict=True):
        assert_near(got, exact)
    assert not any(x.any() for x in (dq[:, :, :128], dk[:, :, 128:], dv[:, :, 128:]))


def test_the_rows_after_the_last_key_add_nothing_to_dq(hopper):
    """Their scores are 0, which is far above all the real ones, so that their weights overflow."""
    q, k, v, g = (normal(1, 2, n, 16, dtype=bfloat16, seed=at) for at, n in enumerate((128, 130, 130, 128)))
    q[..., 0], k[..., 0] = 32, -32
    assert single_passes(hopper, gradients, q, k, v, g)
    assert_near(call(hopper, gradients, q, k, v, g)[0][..., 1:], exact_gradients(q, k, v, g)[0][..., 1:])


@pytest.mark.parametrize(("order", "is_fused"), [((0, 1, 2), True), ((2, 0, 2), False), ((1, 3, 0), False)])
def test_the_kernel_concatenates_its_own_results(hopper, order, is_fused):
    def joined(*args):
        parts = (*gradients(*args), args[3])
        merged = [fw.reshape(fw.permute_dims(parts[at], (0, 2, 1, 3)), (1, 130, 32)) for at in order]
        return fw.concat(merged, axis=2) * 2

    args = [normal(1, 2, 130, 16, dtype=bfloat16, seed=seed) for seed in range(4)]
    parts = (*exact_gradients(*args), args[3].astype(np.float64))
    want = 2 * np.dstack([parts[at].swapaxes(1, 2).reshape(1, 130, 32) for at in order])
    assert_near(call(hopper, joined, *args), want)
    assert ("attention" in kernels_of(hopper, joined, *args)[-1]._pattern) is is_fused


def test_sizes_may_change_between_calls_and_dv_may_go_unused(hopper):
    function = fw.jit(lambda *args: gradients(*args, causal=True)[:2])
    for batch, queries, keys in ((2, 130, 140), (3, 40, 30), (2, 270, 260)):
        args = [normal(batch, 1, n, 16, dtype=bfloat16, seed=at) for at, n in enumerate((queries, keys, keys, queries))]
        assert single_passes(hopper, function, *args)
        for got, want in zip(call(hopper, function, *args), exact_gradients(*args, is_causal=True)[:2], strict=True):
            assert_near(got, want)


def test_the_single_pass_kernel_agrees_with_the_reference(hopper):
    args = [normal(1, 2, 130, 16, dtype=bfloat16, seed=seed) for seed in range(4)]
    assert single_passes(hopper, gradients, *args)
    check(hopper, gradients, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("window", [None, 300])
def test_a_busy_gpu_gives_the_same_bits_each_time(size, window):
    q, k, v, g = (torch.randn(3, heads, 3000, size, device="cuda").bfloat16() for heads in (16, 8, 8, 16))
    function = fw.jit(functools.partial(gradients, causal=True, window=window))
    first, places = function(q, k, v, g), torch.arange(3000, device="cuda")
    mask = (places <= places[:, None]) & (places[:, None] - places < (window or 3000))
    wide = [x[2:].float().requires_grad_() for x in (q, k, v)]
    want = torch.autograd.grad(F.scaled_dot_product_attention(*wide, mask, enable_gqa=True), wide, g[2:].float())
    assert all((ours[2:] - exact).norm() < 2**-7 * exact.norm() for ours, exact in zip(first, want, strict=True))
    for _ in range(20):
        assert all(map(torch.equal, first, function(q, k, v, g)))
