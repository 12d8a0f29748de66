"""Indices that are known to be in range have no check, and lists with a closed form become views and arithmetic."""

import itertools

import numpy as np
import pytest

import fusewright as fw
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Check
from fusewright.ops.ranges import value_range
from tests.quantized import FLOAT4
from tests.support import assert_same, call, fuzz_seeds, integers, normal

DTYPES = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64]
STEPS = [
    lambda xp, x, n: x & n,
    lambda xp, x, n: x >> n % 9,
    lambda xp, x, n: x + n,
    lambda xp, x, n: n - x,
    lambda xp, x, n: x * n,
    lambda xp, x, n: xp.minimum(x, n),
    lambda xp, x, n: xp.maximum(x, n),
    lambda xp, x, n: xp.astype(x, DTYPES[n % len(DTYPES)]),
    lambda xp, x, n: xp.where(x > n, x & 3, x >> 2),
    lambda xp, x, n: xp.concat([x[:100] & n, x[100:] >> (x[100:] & 7)]),
]


def has_check(function, *args):
    return any(isinstance(node, Check) for node in toposort(fw.jit(function).plan(*args)._graph.results))


def test_random_integer_programs_stay_in_their_range(request):
    for seed in fuzz_seeds(request, 10 * request.config.getoption("examples")):
        rng = np.random.default_rng(seed)
        values = rng.integers(-(2**63), 2**63 - 1, 4000).astype(DTYPES[seed % len(DTYPES)])
        traced = fw.Fusion().input(values.shape, values.dtype)
        for step, n in zip(rng.choice(STEPS, 5), rng.integers(0, 128, 5).tolist(), strict=True):
            values, traced = step(np, values, n), step(fw, traced, n)
            low, high = value_range(traced.storage.node)
            assert low <= values.min() and values.max() <= high, seed


def test_a_lookup_is_checked_only_if_the_table_may_be_too_short():
    lookup, codes = fw.jit(lambda table, x: table[x >> 4]), integers(99, dtype=np.uint8, low=0, high=256)
    assert not has_check(lookup.__wrapped__, normal(16), codes)
    assert_same(lookup(normal(16), codes), normal(16)[codes >> 4])
    with pytest.raises(fw.OutOfRangeError):
        lookup(normal(15), codes)
    assert_same(lookup(normal(16), codes.view(np.int8)), normal(16)[codes.view(np.int8) >> 4])


def test_lists_keep_their_values(device):
    views = [np.arange(24).reshape(2, 3, 4).transpose(axes).ravel().tolist() for axes in [(2, 0, 1), (1, 0, 2)]]
    lists = [
        *views,
        *map(list, itertools.permutations(range(4))),
        [0, 8, 4, 12],
        [0, 0],
        [0, -1],
        [0, 2, 2, 4],
        [0, 1, 3],
    ]
    lists += [FLOAT4, [x or 0.0 for x in FLOAT4]]
    for got, want in zip(call(device, lambda x: [x * fw.asarray(y) for y in lists], np.ones(1)), lists, strict=True):
        assert_same(got, np.array(want, float))


def test_a_permutation_from_a_list_is_a_view(device):
    def reordered(x):
        return x[:, fw.reshape(fw.reshape(fw.arange(x.shape[1]), (-1, 8))[:, [0, 4, 1, 5, 2, 6, 3, 7]], -1)]

    x = normal(5, 48)
    assert not has_check(reordered, x)
    assert_same(call(device, reordered, x), x.reshape(5, 6, 2, 4).swapaxes(2, 3).reshape(5, 48))


def test_an_index_that_wraps_in_its_dtype_is_not_taken_for_a_view(device):
    x = normal(300)
    assert_same(call(device, lambda x: x[fw.astype(fw.arange(300), fw.uint8)], x), x[np.arange(300) % 256])
