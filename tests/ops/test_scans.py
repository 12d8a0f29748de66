"""Running totals, and the random bits of dropout."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.ops.random import random_bits
from tests.support import assert_close, assert_same, bfloat16, check, integers, normal, run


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


def test_random_bits_are_philox(device):
    def function(seed, like):
        return random_bits(seed, like.extents)

    published = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's answer for a key and counter of zeros
    assert run(device, function, np.array(0), normal(4)).tolist() == published
    for shape in [(3, 7), (64, 32)]:
        check(device, function, np.array(2**62 + 12345), normal(*shape))
