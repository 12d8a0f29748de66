"""Sums of broadcast products become matmuls, and agree with NumPy in float64."""

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.passes import contractions
from tests.support import bfloat16, call, check, fuzz_seeds, name_of, normal, plan

DTYPES = [np.float32, bfloat16, np.float16, np.float64]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(contractions, "_is_worthwhile", lambda *_: True)


def has_matmul(found):
    return any("matmul" in kernel._pattern or "GEMV" in kernel._pattern for kernel in found.kernels)


def assert_sum_of_products(got, a, b, axes):
    products = a.astype(np.float64) * b.astype(np.float64)
    want, size = products.sum(axes), np.abs(products).sum(axes)
    rounding, accumulating = float(fw.finfo(got.dtype).eps), float(np.finfo(np.result_type(got.dtype, "f4")).eps)
    roundings = max(16, products.size // want.size / 2)  # a serial sum's bound, which repeated terms come near
    assert got.shape == want.shape and got.dtype == a.dtype
    assert np.all(
        np.abs(got.astype(np.float64) - want) <= rounding * np.abs(want) + roundings * accumulating * size + 1e-7
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.sampled(2)
def test_a_large_sum_of_products_is_a_matmul(machine, dtype):
    def scores(q, k):
        return fw.sum(q[:, :, None] * k[:, None], axis=-1)

    q, k = normal(3, 130, 72, dtype=dtype), normal(3, 90, 72, dtype=dtype, seed=1)
    assert has_matmul(plan(machine, scores, q, k))
    assert_sum_of_products(call(machine, scores, q, k), q[:, :, None], k[:, None], -1)
    check(machine, scores, q, k)


def random_contraction(rng):
    """The shapes of two operands that broadcast, and the axes to sum over."""
    # Along each axis, "a", "b", both or neither of the operands vary.
    axes = [("a", False), ("b", False), ("ab", True)]
    axes += [(rng.choice(["a", "b", "ab", ""]), rng.random() < 0.3) for _ in range(rng.integers(4))]
    axes = [axes[i] for i in rng.permutation(len(axes))]
    shape = [int(rng.choice([2, 3, 5, 8, 17] if len(axes) > 3 else [2, 31, 32, 65])) for _ in axes]
    shapes = [[n if name in varies else 1 for n, (varies, _) in zip(shape, axes, strict=True)] for name in "ab"]
    return shape, shapes, tuple(axis for axis, (_, is_summed) in enumerate(axes) if is_summed)


def test_random_contractions(machine, any_size, request):
    for seed in fuzz_seeds(request, request.config.getoption("examples") // 4):
        rng = np.random.default_rng(seed)
        shape, shapes, axes = random_contraction(rng)
        dtype, is_computed_late = DTYPES[rng.integers(len(DTYPES))], rng.random() < 0.3
        orders = [rng.permutation(len(shape)) for _ in shapes]
        a, b = (
            normal(*np.take(own, order), dtype=dtype, seed=seed + i).transpose(np.argsort(order))
            for i, (own, order) in enumerate(zip(shapes, orders, strict=True))
        )

        def total(a, b, shape=shape, axes=axes, is_computed_late=is_computed_late):
            a = fw.broadcast_to(a, shape)
            return fw.sum((-a if is_computed_late else a) * b, axis=axes)

        assert has_matmul(plan(machine, total, a, b)), seed
        whole = np.broadcast_to(-a if is_computed_late else a, shape)
        assert_sum_of_products(call(machine, total, a, b), whole, b, axes)


def test_infinities_and_nans_are_those_of_the_sum(machine, any_size):
    a, b = normal(9, 1, 13), normal(1, 11, 13, seed=1)
    a[0, 0, 0], a[1, 0, 12], a[2, 0, :2], a[3], b[0, 4, 0] = np.inf, np.nan, (np.inf, -np.inf), -0.0, 0.0
    got = call(machine, lambda a, b: fw.sum(a * b, axis=-1), a, b)
    with np.errstate(invalid="ignore"):
        want = (a * b).sum(-1)
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert not np.signbit(got[3]).any()


def test_an_operand_that_is_computed_after_its_broadcast_is_stored_without_repeats(device):
    def total(a, b):
        return fw.sum(fw.exp(fw.broadcast_to(a, (200, 300, 64))) * b, axis=-1)

    a, b = normal(200, 1, 64), normal(1, 300, 64)
    found = plan(device, total, a, b)
    assert has_matmul(found) and sum(kernel.bytes_moved for kernel in found.kernels) < 200 * 300 * 64


@pytest.mark.parametrize(
    "function, options",
    [
        (lambda a, b: (fw.sum(a * b, axis=-1), a * b), {}),  # the products are wanted too
        (lambda a, b: fw.sum(a[:3] * b, axis=-1), {}),  # few rows
        (lambda a, b: fw.max(a * b, axis=-1), {}),
        (lambda a, b: fw.sum(a * b, axis=-1), {"batch_invariant": True}),
    ],
)
def test_other_reductions_stay_as_they_are(function, options):
    assert not has_matmul(fw.jit(function, **options).plan(normal(200, 1, 64), normal(1, 300, 64)))


def test_linear_attention_trains_with_matmuls_and_stores_no_products():
    def attend(q, k, v):
        state = (k[..., :, None] * v[..., None, :]).sum(1)
        return (q[..., :, None] * state[:, None]).sum(-2)

    tensors = [torch.randn(4, 160, 64, requires_grad=True) for _ in range(3)]
    gradient, saved = torch.randn(4, 160, 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        got = torch.compile(attend, backend="fusewright")(*tensors)
    want = attend(*(x.double() for x in tensors))
    torch.testing.assert_close(got, want.float(), atol=2e-3, rtol=1e-5)
    for ours, theirs in zip(*(torch.autograd.grad(y, tensors, gradient.to(y.dtype)) for y in (got, want)), strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-5)
    assert max(saved) <= gradient.numel()
