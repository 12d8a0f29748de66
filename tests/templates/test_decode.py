"""The decode template: fw.attention of a few queries, against PyTorch in float64."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from tests.support import HAS_NVRTC, bfloat16, call, check, cuda_plan, normal, plan
from tests.templates.attention_support import Case, assert_accurate

CASES = {
    "grouped heads": Case(heads=(4, 1, 1), queries=1, keys=1100, sizes=(64, 64), mask_mod="stripes"),
    "uneven pages": Case(batch=2, heads=(6, 2, 2), queries=1, keys=2100, kv_lengths=(2100, 0), page=7, sinks=True),
    "several tiles": Case(
        heads=(3, 1, 1), queries=7, sizes=(20, 7), dtype=np.float32, mask_mod="documents", bias=(2, 3)
    ),
    "wide heads": Case(heads=(2, 1, 1), queries=2, sizes=(192, 256), dropout=0.2, window=(40, 0), align="bottom_right"),
    "any layout": Case(batch=9, queries=3, q_lengths=(3, 0, 1) * 3, score_mod="cap", layout="column", dtype=np.float16),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_features(machine, name):
    assert_accurate(dataclasses.replace(CASES[name], backward=False), machine)


def operands(heads=(4, 2), keys=640, size=32, dtype=np.float16):
    return [normal(1, heads[at > 0], keys if at else 1, size, dtype=dtype, seed=at) for at in range(3)]


def exact(q, k, v):
    q, k, v = (torch.tensor(x.astype(np.float64)) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).numpy()


@pytest.mark.parametrize("kind", ["array", "positions"])
def test_masked_steps_are_never_read(machine, kind):
    """The live keys lie far into the cache, beyond what a warp finds in its first scan of the mask."""
    q, k, v = operands((2, 1), keys=40_000 if kind == "array" else 1000, size=16)
    first = k.shape[2] // 32 * 32 - 96
    bounds = np.array([first, first + 64])
    want, kept = exact(q, *(x[:, :, first : first + 64] for x in (k, v))), np.zeros(k.shape[2], bool)
    kept[first : first + 64] = True
    k[:, :, ~kept] = v[:, :, ~kept] = np.nan

    def function(q, k, v, kept, bounds):
        masks = {
            "array": lambda b, h, i, j: kept[j],
            "positions": lambda b, h, i, j: (bounds[0] <= j) & (j < bounds[1]),
        }
        return fw.attention(q, k, v, mask_mod=masks[kind])

    np.testing.assert_allclose(call(machine, function, q, k, v, kept, bounds), want, atol=1e-3)


def test_infinities_and_nan_reach_only_what_they_would_in_eager(machine):
    q, k, v = operands(keys=45)
    v[0, 0, -1, 3], k[0, 1, 7, 0] = math.inf, math.nan
    np.testing.assert_allclose(call(machine, fw.attention, q, k, v), exact(q, k, v), atol=1e-3)


def test_operands_are_computed_as_they_are_loaded_and_an_epilogue_follows(device):
    def function(q, pool, scales, table, gate):
        k, v = (fw.astype(pool[at][table], fw.float16).reshape(1, 1, -1, 32) * scales[at] for at in (0, 1))
        return fw.attention(q * 0.5, k, v, mask_mod=lambda b, h, i, j: j < 40) * gate

    pool = np.random.default_rng(0).integers(-127, 128, (2, 9, 16, 32), np.int8)
    args = operands()[0], pool, np.array([0.01, 0.02], np.float16), np.array([7, 2, 5]), normal(32, dtype=np.float16)
    check(device, function, *args)
    assert len(plan(device, function, *args).kernels) == (2 if device == "cpu" else 1)


def test_a_page_that_the_pool_lacks_is_an_error(device):
    if device == "cuda":
        pytest.skip("a failed assertion ends the use of a GPU")

    def function(q, pool, table):
        return fw.attention(q, *[pool[table].reshape(1, 1, -1, 32)] * 2)

    with pytest.raises(fw.OutOfRangeError):
        call(device, function, operands()[0], normal(9, 16, 32, dtype=np.float16), np.array([7, 9, 5]))


def test_the_log_sum_exp_alone_reads_no_values(device):
    q, k, v = operands((2, 2))
    got = call(device, lambda *args: fw.attention(*args, return_lse=True)[1], q, k, v * np.nan)
    scores = torch.tensor(q.astype(np.float64) @ k.astype(np.float64).mT / math.sqrt(32))
    np.testing.assert_allclose(got, scores.logsumexp(3), rtol=1e-6)


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
@pytest.mark.parametrize(("batch", "keys", "size"), [(1, 1024, 64), (1, 32768, 64), (32, 1024, 128), (8, 4096, 256)])
def test_a_masked_cache_takes_one_launch_with_no_spills(batch, keys, size):
    q, k, mask = (
        np.empty((batch, *shape), dtype)
        for *shape, dtype in ((32, 1, size, bfloat16), (8, keys, size, bfloat16), (keys, bool))
    )
    (kernel,) = cuda_plan(
        lambda q, k, m: fw.attention(q, k, k, mask_mod=lambda b, h, i, j: m[b, j]), q, k, mask
    ).kernels
    assert kernel._code.waits and not nvrtc.compile_source(kernel._code).spills
