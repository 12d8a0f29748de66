"""Scans and their gradients, and the random bits of dropout."""

import collections

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.ops.random import random_bits
from tests.support import (
    assert_close,
    assert_same,
    bfloat16,
    call,
    check,
    integers,
    normal,
    plan,
    run,
    to_device,
    to_host,
)


@pytest.mark.parametrize(
    ("shape", "axis"), [((1,), 0), ((8,), 0), ((3, 9), 1), ((257, 5), 0), ((2, 1000), -1), ((8200,), 0), ((0, 3), 0)]
)
@pytest.mark.shared
@pytest.mark.sampled(2)
def test_sums_along_any_axis(shape, axis, device):
    x, whole = normal(*shape), integers(*shape, dtype=np.int8, low=-128, high=128)

    def function(x, whole):
        wrapped = fw.cumulative_sum(whole, axis, dtype=fw.int8, include_initial=True)
        return fw.cumulative_sum(x, axis), fw.cumulative_sum(whole, axis), wrapped

    floats, wide, wrapped = run(device, function, x, whole)
    assert_close(floats, x.cumsum(axis, np.float64), ulps=8, floor=shape[axis] ** 0.5)
    assert_same(wide, whole.cumsum(axis))
    assert_same(wrapped, np.cumulative_sum(whole, axis=axis, dtype=np.int8, include_initial=True))


def test_what_is_not_finite_reaches_only_later_elements(device):
    x = normal(3, 70, dtype=bfloat16)
    x[0, 20], x[1, 9], x[1, 50], x[2, 69] = np.nan, np.inf, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        assert_close(run(device, lambda x: fw.cumulative_sum(x, 1), x), x.astype(np.float64).cumsum(1), 1, floor=1e-3)


def test_products_do_not_overflow_on_the_way(device):
    x = np.ones(40, np.float32) + normal(40, scale=0.1)
    x[[0, 8, 9, 30]] = 1e-35, 1e30, 1e30, 0
    assert_close(run(device, fw.cumulative_prod, x), x.cumprod(dtype=np.float64), ulps=1)


def test_an_axis_is_needed_among_several():
    with pytest.raises(fw.ShapeError, match="axis="):
        fw.cumulative_sum(normal(2, 3))


def serial(combine, members, axis, reverse=False):
    """The scan of a tuple of tensors, one step at a time."""
    steps = list(zip(*(x.unbind(axis) for x in members), strict=True))[:: -1 if reverse else 1]
    for at in range(1, len(steps)):
        steps[at] = combine(steps[at - 1], steps[at])
    return tuple(torch.stack(parts, axis) for parts in zip(*steps[:: -1 if reverse else 1], strict=True))


def affine(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def complex_affine(left, right):
    (a, b, c, d), (e, f, g, h) = left, right
    return a * e - b * f, a * f + b * e, e * c - f * d + g, e * d + f * c + h


def matrix_product(left, right):
    (a, b, c, d), (e, f, g, h) = left, right
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


def both(combine, axis, reverse):
    return (lambda *x: fw.associative_scan(combine, x, reverse, axis)), lambda *x: serial(combine, x, axis, reverse)


DIFFERENTIABLE = {
    "sum": (1, lambda x: (fw.cumulative_sum(x, 1, include_initial=True)[:, 1:],), lambda x: (x.cumsum(1),)),
    "prod": (1, lambda x: (fw.cumulative_prod(x * 2, 0),), lambda x: ((x * 2).cumprod(0),)),
    "max": (1, lambda x: (fw.cumulative_max(x, 1),), lambda x: (x.cummax(1).values,)),
    "min": (1, lambda x: (fw.cumulative_min(x, 0),), lambda x: (x.cummin(0).values,)),
    "logsumexp": (1, lambda x: (fw.cumulative_logsumexp(x * 900, 1),), lambda x: ((x * 900).logcumsumexp(1),)),
    "recurrence": (
        2,
        lambda a, b: (fw.linear_recurrence(a[0], b, 0, reverse=True),),
        lambda a, b: serial(affine, (a[0].expand_as(b), b), 0, True)[1:],
    ),
    "complex": (4, *both(complex_affine, 1, False)),
    "matrices": (4, *both(matrix_product, 0, True)),
}


@pytest.mark.shared
@pytest.mark.parametrize("shape", [(19, 44), (3, 5)])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(name, shape, device):
    count, ours, theirs = DIFFERENTIABLE[name]
    members = [normal(*shape, dtype=np.float64, seed=seed, scale=0.5).round(1) for seed in range(count)]  # ties, zeros
    tensors = [torch.tensor(x, requires_grad=True) for x in members]
    wanted = theirs(*tensors)
    cotangents = tuple(normal(*shape, dtype=np.float64, seed=9 + at) for at in range(len(wanted)))
    wanted += torch.autograd.grad(wanted, tensors, list(map(torch.tensor, cotangents)))

    def function(members, cotangents):
        results, pullback = fw.vjp(ours, *members)
        return *results, *pullback(cotangents)

    for got, want in zip(call(device, function, members, cotangents), wanted, strict=True):
        np.testing.assert_allclose(got, want.detach(), rtol=1e-9, atol=1e-9)


def test_a_value_from_outside_the_function_gets_its_gradient():
    def combine(a, b):
        return a + b + rate * a * b

    x, rate = torch.rand(30, dtype=torch.float64, requires_grad=True), torch.tensor(0.1).double().requires_grad_()
    ours = fw.jit(lambda x: fw.associative_scan(combine, x))(x)
    theirs = ((1 + rate * x).cumprod(0) - 1) / rate
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, rate)) for y in (ours, theirs)))


def test_autograd_has_second_derivatives():
    a, b = (torch.tensor(normal(11, dtype=np.float64, seed=seed), requires_grad=True) for seed in range(2))
    assert torch.autograd.gradgradcheck(fw.jit(lambda a, b: fw.linear_recurrence(a, b)), (a, b))


def test_extremes_and_logsumexp_at_the_edges(device):
    x = normal(5, 70)
    x[0, 20], x[1, :30], x[2, [9, 40]], x[3, :2], x[3, 2:], x[4, 0], x[4, 1:] = np.nan, -np.inf, np.inf, -0.0, 0, 0, -30
    functions = fw.cumulative_max, fw.cumulative_min, fw.cumulative_logsumexp
    greatest, least, total = run(device, lambda x: [function(x, 1) for function in functions], x)
    assert_same(greatest, np.maximum.accumulate(x, 1), signed_zeros=False)
    assert_same(least, np.minimum.accumulate(x, 1), signed_zeros=False)
    assert np.signbit(least[3]).all() and not np.signbit(greatest[3, 2:]).any()
    with np.errstate(invalid="ignore"):
        want = np.logaddexp.accumulate(x.astype(np.float64), 1)
    assert_close(total, want, ulps=8, floor=1)
    assert_close(total[4], want[4], ulps=8)


Segment = collections.namedtuple("Segment", "starts totals")


def test_a_nest_of_mixed_dtypes_and_values_from_outside(device):
    starts, x, whole, modulus = integers(2, 300) > 6, normal(2, 300, dtype=bfloat16), integers(2, 300, low=0), 1009

    def function(starts, x, whole, limit):
        def combine(left, right):
            totals = {
                "count": fw.minimum(left.totals["count"] + right.totals["count"], limit),
                "sum": fw.where(right.starts, 0, left.totals["sum"]) + right.totals["sum"],
                "product": left.totals["product"] * right.totals["product"] % modulus,
            }
            return Segment(left.starts | right.starts, totals)

        return fw.associative_scan(combine, Segment(starts, {"sum": x, "product": whole + 1, "count": whole}), axis=-1)

    got = run(device, function, starts, x, whole, np.array(500))
    sums, products = x.astype(np.float64), whole + 1
    for at in range(1, 300):
        sums[:, at] += np.where(starts[:, at], 0, sums[:, at - 1])
        products[:, at] = products[:, at] * products[:, at - 1] % modulus
    assert_same(got.starts, np.logical_or.accumulate(starts, 1))
    assert_same(got.totals["count"], np.minimum(whole.cumsum(1), 500))
    assert_same(got.totals["product"], products)
    assert_close(got.totals["sum"], sums, ulps=1, floor=1e-3)


def test_it_runs_by_itself_and_sees_numbers_change():
    x, limits = integers(40, low=0), [50]

    def saturating(a, b):
        return fw.minimum(a + b, limits[0])

    assert_same(fw.associative_scan(fw.add, x, reverse=True), x[::-1].cumsum()[::-1])
    for limits[0] in (50, 60, 70):
        assert_same(fw.associative_scan(saturating, x), np.minimum(x.cumsum(), limits[0]))


@pytest.mark.parametrize(
    ("combine", "error", "words"),
    [
        (lambda a, b: a @ b, fw.TracingError, "single elements"),
        (lambda a, b: a - fw.max(b, axis=-1), fw.TracingError, "single elements"),
        (lambda a, b: a[..., 0] + b, fw.TracingError, "single elements"),
        (lambda a, b: a + b * fw.arange(12), fw.TracingError, "shape"),
        (lambda a, b: fw.sum(fw.stack([a, b])), fw.TracingError, "elementwise"),
        (lambda a, b: a // b, fw.TracingError, "cannot fail"),
        (lambda a, b: (a, b), fw.ArgumentError, "form"),
        (None, fw.ArgumentError, "takes a function"),
    ],
)
def test_a_function_that_is_not_elementwise_is_refused(combine, error, words):
    with pytest.raises(error, match=words):
        fw.associative_scan(combine, integers(12, 12))


def test_members_have_one_shape():
    with pytest.raises(fw.ShapeError, match="broadcast_arrays"):
        fw.associative_scan(affine, (normal(9, 1), normal(9, 4)))


def test_a_short_axis_fuses_with_reductions(device):
    def function(x):
        return fw.sum(fw.cumulative_sum(fw.softmax(x), 1), axis=1)

    assert len(plan(device, function, normal(50, 8)).kernels) == 1
    check(device, function, normal(50, 8))


def test_only_a_short_axis_can_be_scheduled_by_hand(device):
    def compiled(length):
        fusion = fw.Fusion()
        fusion.output(out := fw.cumulative_sum(fusion.input((None, length), fw.int64), 1) * 2)
        schedule = fw.Schedule(fusion)
        schedule[out].parallelize(0, "block.x")
        return schedule.compile(device)

    x = integers(7, 8)
    assert_same(to_host(compiled(8)(to_device(x, device))), x.cumsum(1) * 2)
    with pytest.raises(fw.ScheduleError, match="scan"):
        compiled(9)


def test_random_bits_are_philox(device):
    def function(seed, like):
        return random_bits(seed, like.extents)

    published = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's answer for a key and counter of zeros
    assert run(device, function, np.array(0), normal(4)).tolist() == published
    for shape in [(3, 7), (64, 32)]:
        check(device, function, np.array(2**62 + 12345), normal(*shape))
