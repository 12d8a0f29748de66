"""fw.attention against PyTorch in float64, on each path: the CPU's, Hopper's and Ampere's."""

import dataclasses
import functools
import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from tests.support import (
    HAS_NVRTC,
    assert_same,
    bfloat16,
    call,
    check,
    cuda_plan,
    normal,
    plan,
    run,
    to_device,
    to_host,
)
from tests.templates.attention_support import Case, assert_accurate, errors

CASES = {
    "causal grouped heads": Case(batch=2, heads=(4, 2, 2), causal=True, queries=200, keys=200, sizes=(64, 64)),
    "a window and sinks in float32": Case(dtype=np.float32, sizes=(20, 7), window=30, sinks=True, heads=(2, 1, 2)),
    "a bias and its gradient": Case(batch=2, heads=(2, 2, 2), bias=(1, 2, 3), causal=True, layout="column"),
    "ragged": Case(
        batch=3, queries=140, q_lengths=(0, 140, 33), kv_lengths=(5, 0, 131), ragged="qk", tokens_first=True
    ),
    "paged decoding": Case(batch=2, heads=(4, 1, 1), queries=1, keys=300, kv_lengths=(300, 17), page=16, sinks=True),
    "masks and dropout": Case(queries=300, keys=300, mask_mod="documents", block_mask="bits", dropout=0.2),
    "the widest heads": Case(sizes=(256, 256), bias=(0, 3), mask_mod="stripes", layout="row padded"),
    "learned scores": Case(heads=(2, 1, 1), score_mod="heads", alibi="given", sizes=(192, 128), dtype=np.float16),
    "capped in small pages": Case(score_mod="cap", page=7, alibi="usual", heads=(3, 1, 1), align="bottom_right"),
}


@pytest.mark.parametrize("name", CASES)
def test_features(machine, name, thorough):
    """With no GPU, each path takes a third of them."""
    if machine != "cuda" and not thorough and list(CASES).index(name) % 3 != machine.share % 3:
        pytest.skip("another path takes it")
    assert_accurate(CASES[name], machine, compiles=True)


@pytest.mark.parametrize("size", [200, 256])
def test_a_long_float32_head_is_as_accurate_as_a_short_one_on_the_cpu(size):
    """One sum over all of a head's terms has nearly twice the error of one over 64. The scores' sizes are equal."""

    def relative_error(size):
        case = Case(queries=40, keys=64, sizes=(size, 64), dtype=np.float32, backward=False, seed=size)
        ours, _, norm = errors(case, "cpu")["out"]
        return ours / norm

    assert relative_error(size) < 1.15 * relative_error(64)


def test_empty_and_uneven_sequences_ignore_the_nan_beyond_them(machine):
    """Everything beyond a length is NaN: in q, k, v and the cotangents."""
    case = Case(batch=4, q_lengths=(0, 70, 33, 1), kv_lengths=(5, 0, 131, 150), causal=True, align="bottom_right")
    assert_accurate(case, machine)
    found = case.run(machine)
    assert not found["out"][:2].any() and not found["out"][2, :, 33:].any() and (found["lse"][:2] == -np.inf).all()
    assert not found["q"][:2].any() and not found["k"][:2].any() and not found["v"][2, :, 131:].any()


def test_a_slope_s_gradient_does_not_gather_the_output_s_rounding(device):
    """Each row's error would be multiplied by its distances, which are about 400 here."""
    case = Case(heads=(2, 2, 2), queries=30, keys=500, alibi="given", sizes=(64, 64))
    ours, theirs, _ = errors(case, device)["alibi"]
    assert ours <= 2 * theirs


def tensors(*arrays):
    return [torch.tensor(x.astype(np.float64), requires_grad=True) for x in arrays]


def assert_near(got, want, relative):
    want = want.detach().numpy() if torch.is_tensor(want) else want
    assert got.shape == want.shape and np.linalg.norm(got.astype(np.float64) - want) <= relative * np.linalg.norm(want)


def with_gradients(**options):
    def both(cotangent, *args):
        out, pullback = fw.vjp(functools.partial(fw.attention, **options), *args)
        return out, *pullback(cotangent)

    return both


def factors(queries=40, keys=50, size=16, dtype=np.float32, heads=2, scale=1.0):
    """After a cotangent."""
    lengths = queries, queries, keys, keys
    return [
        normal(1, heads, n, size, dtype=dtype, seed=at, scale=scale if at in (1, 2) else 1)
        for at, n in enumerate(lengths)
    ]


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(device, queries, keys):
    g, q, k, v = factors(queries, keys)
    for got, like in zip(run(device, with_gradients(causal=True), g, q, k, v), (g, q, k, v), strict=True):
        assert_same(got, np.zeros_like(like))
    _, lse = run(device, functools.partial(fw.attention, sinks=0.5, return_lse=True), q, k, v)
    assert_same(lse, np.full((1, 2, queries), 0.5, np.float32))


@pytest.mark.shared
@pytest.mark.parametrize("filler", [-np.inf, -1e9, "least"])
def test_a_bias_that_hides_a_whole_row(device, filler):
    """A finite one leaves equal weights, which a log-sum-exp alone could not give back."""
    g, q, k, v = factors(dtype=bfloat16)
    bias = np.where(normal(40, 50) < 0, float(fw.finfo(bfloat16).min if filler == "least" else filler), 0).astype(
        np.float32
    )
    bias[3], bias[:, 49] = bias.min(), np.nan

    def function(g, q, k, v, bias):
        return with_gradients(bias=bias, kv_lengths=fw.asarray([49]))(g, q, k, v)

    got, (tq, tk, tv) = call(device, function, g, q, k, v, bias), tensors(q, k, v)
    scores = ((tq @ tk.mT / 4).float() + torch.tensor(bias))[..., :49].double()
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    want = torch.where(is_empty, 0, torch.where(is_empty, 0, scores).softmax(-1)) @ tv[:, :, :49]
    for mine, theirs in zip(got, (want, *torch.autograd.grad(want, (tq, tk, tv), tensors(g)[0])), strict=True):
        assert_near(mine, theirs, 2**-7)


@pytest.mark.parametrize("queries", [40, 2])
def test_huge_scores_pick_one_key(device, queries):
    g, q, k, v = factors(queries, dtype=bfloat16, scale=1e5)
    out, _, _, of_v = call(device, with_gradients(), g, q, k, v)
    chosen = np.eye(50)[(q.astype(np.float64) @ k.astype(np.float64).mT).argmax(-1)]
    assert_same(out, (chosen @ v.astype(np.float64)).astype(bfloat16))
    assert_near(of_v, chosen.mT @ g.astype(np.float64), 2**-8)


def test_nan_reaches_the_rows_that_see_it(device):
    _, q, k, v = factors()
    q[0, 0, 3, 0] = k[0, 1, 20, 0] = np.nan
    spoiled = np.isnan(call(device, functools.partial(fw.attention, causal=True), q, k, v))
    assert spoiled[0, 0, 3].all() and spoiled[0, 1, 20:].all() and spoiled.sum() == 21 * 16


@pytest.mark.shared
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_aligned_arrays_of_scores_come_with_each_step(device, dtype):
    """A bias for each head and a shared mask, with grouped heads and with edges that are no whole tile."""
    g, q, k, v = factors(150, 208, dtype=bfloat16, heads=16)
    k, v, bias, mask = k[:, :8], v[:, :8], normal(16, 150, 208, dtype=dtype), normal(160, 224) < 1

    def function(bias, mask, *args):
        return with_gradients(bias=bias, mask_mod=lambda b, h, i, j: mask[i, j])(*args)

    if device != "cpu":
        kernels = plan(device, function, bias, mask, g, q, k, v).kernels
        sources = [x.source for x in kernels[3:] if "attention" in x._pattern]
        assert sources and all("staged_tiles2" in source for source in sources)
    exact = tensors(q, k, v)
    want = F.scaled_dot_product_attention(*exact, *tensors(np.where(mask[:150, :208], bias, -np.inf)), enable_gqa=True)
    got = call(device, function, bias, mask, g, q, k, v)
    for mine, theirs in zip(got, (want, *torch.autograd.grad(want, exact, tensors(g)[0])), strict=True):
        assert_near(mine, theirs, 2**-8)


def test_masked_tiles_are_never_read(machine):
    _, q, k, v = factors(128, 512, dtype=np.float16, heads=1)
    want = F.scaled_dot_product_attention(*tensors(q, k[:, :, 256:384], v[:, :, 256:384]))
    v[:, :, :256] = v[:, :, 384:] = np.nan
    got = call(machine, functools.partial(fw.attention, mask_mod=lambda b, h, i, j: j // 128 == 2), q, k, v)
    assert_near(got, want, 2**-10)


def test_dropout_is_fair_and_the_backward_pass_repeats_it(machine):
    """With the identity for v, the output is the weights."""
    g, q, k, _ = factors(100, 64, 64, np.float16)
    v = np.broadcast_to(np.eye(64, dtype=np.float16), k.shape).copy()
    function = fw.jit(lambda seed, *args: with_gradients(dropout=0.3, seed=seed)(*args))
    got, other = (call(machine, function, np.array(seed), g, q, k, v) for seed in (2**40 + 1, 1))
    survives = got[0] != 0
    assert_same(survives, philox_survivors(2**40 + 1, 2, 100, 64, 0.3))
    pairs = [(survives, other[0] != 0), (survives[:, 0], survives[:, 1])]
    pairs += ((survives, np.roll(survives, step, axis)) for step in (1, 8) for axis in (2, 3))
    assert abs(survives.mean() - 0.7) < 0.015 and all(abs((a & b).mean() - 0.49) < 0.025 for a, b in pairs)
    tq, tk, tv = tensors(q, k, v)
    want = (tq @ tk.mT / 8).softmax(-1) * torch.tensor(survives) / 0.7 @ tv
    for mine, theirs in zip(got, (want, *torch.autograd.grad(want, (tq, tk, tv), tensors(g)[0])), strict=True):
        assert_near(mine, theirs, 2**-10)


def philox_survivors(seed, heads, queries, keys, chance):
    """As docs/attention.md defines them, in Python's integers."""
    low = 2**32 - 1

    def pair(key, a, b):
        for turn in range(10):
            a, b = (a * 0xD256D193) >> 32 ^ b ^ (key + turn * 0x9E3779B9) & low, a * 0xD256D193 & low
        return a, b

    def key_of(head):
        a, b, c, d = head, 0, 0, 0
        for turn in range(10):
            keys = (seed + turn * 0x9E3779B9) & low, ((seed >> 32) + turn * 0xBB67AE85) & low
            a, b, c, d = (
                c * 0xCD9E8D57 >> 32 ^ b ^ keys[0],
                c * 0xCD9E8D57 & low,
                a * 0xD2511F53 >> 32 ^ d ^ keys[1],
                a * 0xD2511F53 & low,
            )
        return a

    assert pair(0, 0, 0) == (0xFF1DAE59, 0x6CD10DF2)  # the authors' known answer
    draws = [
        pair(key, j | 8, i | 8)[i >> 3 & 1] >> 16 * (j >> 3 & 1) & 0xFFFF
        for key in map(key_of, range(heads))
        for i in range(queries)
        for j in range(keys)
    ]
    return np.reshape(draws, (1, heads, queries, keys)) >= round(chance * 2**16)


def test_the_backward_pass_can_be_called_for_some_of_the_keys(device):
    g, q, k, v = factors(keys=90)

    def function(g, q, k, v):
        out, lse = fw.attention(q, k, v, return_lse=True, alibi=fw.asarray([0.1, 0.0]))
        return fw.attention_backward(q, k[:, :, :50], v[:, :, :50], out, lse, g, alibi=fw.asarray([0.1, 0.0]))

    _, of_k, of_v = call(device, function, g, q, k, v)
    exact, bias = (
        tensors(q, k, v),
        torch.tensor([0.1, 0])[:, None, None] * (torch.arange(90) - torch.arange(40)[:, None]),
    )
    want = torch.autograd.grad(F.scaled_dot_product_attention(*exact, bias.double()), exact, tensors(g)[0])
    assert_near(of_k, want[1][:, :, :50], 1e-5)
    assert_near(of_v, want[2][:, :, :50], 1e-5)


def test_autograd_reaches_what_a_score_function_reads(hardware):
    """Its backward pass starts from the saved output, and does not run the forward one again."""
    g, q, k, v = (torch.tensor(x, device=hardware, requires_grad=at > 0) for at, x in enumerate(factors()))
    table = torch.randn(2, 89, device=hardware, requires_grad=True)
    warmth = torch.tensor(0.3, device=hardware, requires_grad=True)
    got = fw.attention(q, k, v, scale=warmth, score_mod=lambda score, b, h, i, j: score + table[h][i - j + 49])
    distances = torch.arange(40, device=hardware)[:, None] - torch.arange(50, device=hardware) + 49
    want = (q.double() @ k.double().mT * warmth + table[:, distances]).softmax(-1) @ v.double()
    assert any(x is not None and x.data_ptr() == got.data_ptr() for x in got.grad_fn.saved_tensors)
    pulls = (torch.autograd.grad(out, (q, k, v, table, warmth), g.to(out.dtype)) for out in (got, want))
    torch.testing.assert_close(*pulls, rtol=1e-4, atol=2e-5)


def test_a_16_bit_bias_has_a_gradient_through_a_select(hardware):
    g, q, k, v = (torch.tensor(x, device=hardware) for x in factors())
    bias = torch.randn(50, device=hardware, dtype=torch.float16, requires_grad=True)
    got = fw.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * bias[j] + fw.where(i > j, bias[j], 0))
    scores = q.double() @ k.double().mT / q.shape[3] ** 0.5
    want = (scores * bias.double() + bias.double().expand(40, 50).tril(-1)).softmax(-1) @ v.double()
    mine, exact = (torch.autograd.grad(out, bias, g.to(out.dtype))[0].double() for out in (got, want))
    assert (mine - exact).norm() < 2e-3 * exact.norm()


def test_a_score_function_may_index_in_steps_and_use_any_dtype(device):
    g, q, k, v = factors()
    table, order = normal(2, 43, 100, dtype=np.float64), np.array([1, 0])

    def function(g, q, k, v, table, order):
        def attend(table):
            return fw.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + fw.silu(table[order[h]][3:, ::-2][i][j]))

        out, pullback = fw.vjp(attend, table)
        return out, *pullback(g)

    *exact, learned = tensors(q, k, v, table)
    want = F.scaled_dot_product_attention(*exact, F.silu(learned[order, 3:].flip(2)[..., ::2]))
    got = call(device, function, g, q, k, v, table, order)
    assert_near(got[0], want, 1e-6)
    assert_near(got[1], torch.autograd.grad(want, learned, tensors(g)[0])[0], 1e-6)


def test_a_table_that_is_made_of_one_constant_has_a_gradient():
    def function(g, q, k, v, table=None):
        def attend(table):
            return fw.attention(q, k, v, score_mod=lambda score, b, h, i, j: score + table[j])

        return fw.vjp(attend, fw.zeros(50) if table is None else table)[1](g)[0]

    got, want = (fw.jit(function)(*factors(), *table) for table in ([], [np.zeros(50, np.float32)]))
    assert np.abs(want).max() > 1 and np.allclose(got, want, atol=1e-5)


def test_it_fits_between_other_ops_and_agrees_with_the_reference(device):
    def layer(x, w, cache, lengths):
        q, k, v = (fw.permute_dims(part, (0, 2, 1, 3)) for part in fw.unstack((x @ w).reshape(2, -1, 3, 2, 16), axis=2))
        cache[:, :, : k.shape[2]] = k
        out = fw.attention(
            fw.rms_norm(q), cache[:, :, : k.shape[2]], v, kv_lengths=lengths, causal=True, dtype=fw.float32
        )
        return fw.permute_dims(out, (0, 2, 1, 3)).reshape(x.shape) + x

    x, w = normal(2, 37, 32, dtype=np.float16), normal(32, 96, dtype=np.float16, scale=0.2)
    check(device, layer, x, w, normal(2, 2, 64, 16, dtype=np.float16), np.array([37, 9]))


EPILOGUES = {
    "a gate and a residual": lambda xp, out, gate, residual: out * xp.sigmoid(gate) + residual,
    "two stores": lambda xp, out, gate, residual: (out, out - residual),
    "heads side by side": lambda xp, out, gate, residual: xp.moveaxis(out * gate, 1, 2).reshape(1, 70, -1) * 2,
    "some of the columns": lambda xp, out, gate, residual: out[..., 3:11] + residual[..., :8],
}


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize(("dtype", "size"), [(bfloat16, 64), (np.float32, 20)])
@pytest.mark.sampled(2)
def test_an_epilogue_runs_in_attention_s_kernel(machine, name, dtype, size):
    args = [normal(1, 2, n, size, dtype=dtype, seed=at) for at, n in enumerate((70, 90, 90, 70, 70))]
    function = fw.jit(lambda q, k, v, *others: EPILOGUES[name](fw, fw.attention(q, k, v, causal=True), *others))
    q, k, v, *others = tensors(*args)
    want = EPILOGUES[name](torch, F.scaled_dot_product_attention(q, k, v, is_causal=True), *others)
    for ours, theirs in zip(*map(tree_leaves, (call(machine, function, *args), want)), strict=True):
        assert_near(ours, theirs, 2**-7 if dtype is bfloat16 else 1e-6)
    assert len(plan(machine, function, *args).kernels) == 1


def test_the_reference_covers_every_kind_of_result_and_is_tight():
    case = dataclasses.replace(CASES["ragged"], score_mod="heads", heads=(2, 1, 1), sinks=True, dtype=np.float32)
    paged = Case(batch=2, page=16, kv_lengths=(150, 20), bias=(2, 3), mask_mod="documents", dtype=np.float32)
    for one in (case, paged):
        function = fw.jit(lambda *args, one=one: one.function(*args))
        fw.check(function, *one.arguments)
        found = function.plan(*one.arguments)
        arrays, symbols = fw.api.trees.arrays(one.arguments), found._executable.guards.hints
        (out, *_), want = fw.reference.bounds(found._graph, arrays, symbols), one.written_out(torch.float64)["out"]
        assert_near(out.value, want, 1e-6)
        assert np.abs(out.high - out.low).max() < 1e-3


def test_a_new_length_compiles_nothing(device):
    def sources(function, *args):
        return {kernel.source for kernel in plan(device, function, *args).kernels}

    for options, lengths in (
        ({"causal": True}, [(300, 300), (17, 17), (128, 128), (1000, 1000), (4097, 4097), (40960, 40960)]),
        ({"window": 99, "alibi": True}, [(300, 200), (64, 1000), (4096, 77)]),
        ({}, [(1, 100), (1, 2), (1, 8192), (1, 8193)]),
    ):
        function = fw.jit(with_gradients(**options))
        first, *others = (
            sources(function, *(np.empty((2, 4, n, 64), np.float16) for n in (a, a, b, b))) for a, b in lengths
        )
        assert all(other == first for other in others), options


def test_memory_grows_with_the_length_alone():
    function, peaks = fw.jit(with_gradients(window=16, mask_mod=lambda b, h, i, j: j % 5 != 0)), []
    for length in (4096, 40960):
        args = factors(length, length, heads=1)
        function(*args)
        tracemalloc.start()
        function(*args)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < 4096**2 / 8 and peaks[1] < 11 * peaks[0]


def test_batch_invariance(device):
    function = fw.jit(lambda q, k, v: fw.attention(q, k, v), batch_invariant=True)
    q, k, v = (normal(3, heads, n, 16, dtype=np.float16, seed=n + heads) for heads, n in ((4, 40), (2, 300), (2, 300)))
    assert_same(call(device, function, q[1:2, :, 7:8], k[1:2], v[1:2]), call(device, function, q, k, v)[1:2, :, 7:8])


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
def test_four_scores_share_a_philox_call_in_each_kernel():
    """A thread has 64 scores in a step, and a call has ten rounds with two xors each."""
    args = [np.empty((2, 12, 512, 64), bfloat16) for _ in range(4)]
    kernels = cuda_plan(with_gradients(dropout=0.1, seed=1), *args).kernels
    counts = [nvrtc.compile_source(x._code).ptx.count("xor.b") for x in kernels if "attention" in x._pattern]
    assert len(counts) == 2 and max(counts) < 1.5 * (64 // 4) * 10 * 2, counts


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
def test_the_usual_kernels_keep_their_registers():
    args = [np.empty((2, 8, 1024, 128), bfloat16) for _ in range(4)]
    for kernel in cuda_plan(with_gradients(causal=True), *args).kernels:
        built = nvrtc.compile_source(kernel._code)
        assert not built.spills and "Performance Loss" not in built.log, built.log


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 150])
def test_a_cache_whose_elements_lie_more_than_2_to_the_31_apart(queries):
    memory = torch.empty(2**31 + 2**20, dtype=torch.float16, device="cuda")
    k, v = (memory.as_strided((2, 2, 300, 64), (2**31, 300 * 64, 64, 1), start).normal_() for start in (0, 2**19))
    q = torch.randn(2, 2, queries, 64, device="cuda").half()
    want = F.scaled_dot_product_attention(q.double(), k[:, :, :290].double(), v[:, :, :290].double())
    got = fw.attention(q, k, v, kv_lengths=torch.tensor([290, 290], device="cuda"))
    assert (got - want).norm() < 2**-10 * want.norm()


@pytest.mark.gpu
def test_the_backward_pass_is_deterministic():
    args = [to_device(x, "cuda") for x in factors(2000, 2000, 64, bfloat16, heads=24)]
    function = fw.jit(with_gradients(causal=True))
    for first, second in zip(function(*args), function(*args), strict=True):
        assert_same(to_host(first), to_host(second))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 200])
def test_lengths_and_pages_may_change_between_replays(queries):
    q, k, v = (torch.randn(shape, device="cuda").half() for shape in ((3, 8, queries, 64), *[(300, 2, 16, 64)] * 2))
    table, lengths = (
        torch.zeros(3, 100, dtype=torch.int32, device="cuda"),
        torch.ones(3, dtype=torch.int32, device="cuda"),
    )
    fw.attention(q, k, v, page_table=table, kv_lengths=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fw.attention(q, k, v, page_table=table, kv_lengths=lengths)
    for new in ([1600, 3, 777], [5, 1599, 128]):
        lengths.copy_(torch.tensor(new)), table.copy_(torch.randperm(300).view(3, 100))
        graph.replay()
        for b, length in enumerate(new):
            whole = (x[table[b]].transpose(0, 1).flatten(1, 2)[:, :length].double() for x in (k, v))
            want = F.scaled_dot_product_attention(q[b].double(), *whole, enable_gqa=True)
            assert (out[b] - want).norm() < 2**-10 * want.norm()


def test_a_bad_index_counts_only_where_its_score_does(device):
    _, q, k, v = factors(dtype=np.float16)

    def function(q, k, v, near, window):
        return fw.attention(
            q, k, v, causal=True, window=window, score_mod=lambda score, b, h, i, j: score + near[i - j]
        )

    near, function = normal(8), fw.jit(function)
    distances = np.arange(40)[:, None] - np.arange(50)
    bias = torch.tensor(np.where((distances >= 0) & (distances < 8), near[distances % 8], -np.inf)).double()
    assert_near(
        call(device, function, q, k, v, near, 8), F.scaled_dot_product_attention(*tensors(q, k, v), bias), 2**-10
    )
    if device != "cuda":
        with pytest.raises(fw.OutOfRangeError):
            call(device, function, q, k, v, near, 9)


BAD_VALUES = {
    "kv_lengths": [51],
    "q_lengths": [-1],
    "q_offsets": [0, 41],
    "kv_offsets": [1, 5],
    "page_table": [[1]],
}


@pytest.mark.shared
@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_lengths_offsets_and_pages_are_errors(device, name):
    if device == "cuda":
        pytest.skip("a failed assertion ends the use of a GPU")
    with pytest.raises(fw.OutOfRangeError, match=name):
        call(device, lambda q, k, v, x: fw.attention(q, k, v, **{name: x}), *factors()[1:], np.array(BAD_VALUES[name]))


@pytest.mark.parametrize("name", BAD_VALUES)
def test_on_the_cpu_they_are_errors_before_a_cache_is_written(name):
    @fw.jit
    def step(q, k, v, x):
        k[:, :, -1] = 0
        return fw.attention(q, k, v, **{name: x})

    _, q, k, v = factors()
    with pytest.raises(fw.OutOfRangeError, match=name):
        step(q, k, v, np.array(BAD_VALUES[name]))
    assert_same(k, factors()[2])


@pytest.mark.gpu
def test_a_gpu_names_the_failure():
    program = (
        "import torch, fusewright as fw; q = torch.ones(1, 1, 200, 64, device='cuda').half();"
        "fw.attention(q, q, q, kv_lengths=torch.tensor([201], device='cuda')); torch.cuda.synchronize()"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode and "kv_lengths must lie" in ended.stderr + ended.stdout


Q, INTS = normal(2, 4, 9, 8), np.zeros((2, 3), np.int32)
REFUSALS = [
    (fw.DTypeError, "all float16", {"q": Q.astype(np.float64), "k": Q.astype(np.float64), "v": Q.astype(np.float64)}),
    (fw.DTypeError, "all float16", {"v": Q.astype(np.float16)}),
    (fw.DTypeError, "must be a float", {"dtype": fw.int32}),
    (fw.ShapeError, "batch, heads, length, size", {"q": Q[0]}),
    (fw.ShapeError, "one size", {"k": Q[..., :4]}),
    (fw.ShapeError, "from 1 to 256", {"v": normal(2, 4, 9, 257)}),
    (fw.ShapeError, "divide", {"k": Q[:, :3]}),
    (fw.ShapeError, "equally long", {"k": Q[:, :, :3]}),
    (fw.ShapeError, "first axis", {"k": Q[:1]}),
    (fw.ShapeError, "must broadcast", {"bias": normal(9, 8)}),
    (fw.ShapeError, "must broadcast", {"block_mask": np.ones((2, 2), bool)}),
    (fw.ShapeError, "must broadcast", {"sinks": normal(3)}),
    (fw.DTypeError, "use mask_mod", {"bias": np.ones((9, 9), bool)}),
    (fw.DTypeError, "integers", {"kv_lengths": normal(2)}),
    (fw.ShapeError, r"shape \[batch\]", {"q_lengths": INTS}),
    (fw.ShapeError, "with q_offsets", {"q_offsets": INTS[0]}),
    (fw.ArgumentError, "both", {"page_table": INTS, "kv_offsets": INTS[0]}),
    (fw.ArgumentError, "window", {"window": 0}),
    (fw.ArgumentError, "window", {"window": (1.5, 2)}),
    (fw.ArgumentError, "align", {"align": "bottom"}),
    (fw.ArgumentError, "True or False", {"causal": 1}),
    (fw.ArgumentError, "needs a seed", {"dropout": 0.1}),
    (fw.ArgumentError, r"in \[0, 1\)", {"dropout": 1.0, "seed": 0}),
    (fw.ArgumentError, "must be a function", {"score_mod": 3}),
    (fw.ArgumentError, "one value", {"score_mod": lambda score, b, h, i, j: None}),
    (fw.ShapeError, "one value", {"score_mod": lambda score, b, h, i, j: score + fw.asarray(Q)[b, h, i]}),
    (fw.TracingError, "one score at a time", {"score_mod": lambda score, b, h, i, j: fw.asarray(Q)[b, h, i].sum()}),
    (fw.TracingError, "fw.where", {"mask_mod": lambda b, h, i, j: i > 0 and j > 0}),
    (fw.DTypeError, "mask_mod", {"score_mod": lambda score, b, h, i, j: i > j}),
    (fw.DTypeError, "must return a bool", {"mask_mod": lambda b, h, i, j: i - j}),
]


@pytest.mark.parametrize(("error", "words", "changes"), REFUSALS)
def test_refusals(error, words, changes):
    with pytest.raises(error, match=words):
        fw.attention(**{"q": Q, "k": Q, "v": Q} | changes)


def test_refusals_of_the_backward_pass():
    with pytest.raises(fw.ShapeError, match="lse must have shape"):
        fw.attention_backward(Q, Q, Q, Q, Q, Q)
    with pytest.raises(fw.ArgumentError, match="no option 'casual'"):
        fw.attention_backward(Q, Q, Q, Q, Q[..., 0], Q, casual=True)
    with pytest.raises(fw.TracingError, match="second derivative"):
        fw.jit(lambda q: fw.vjp(lambda q: with_gradients()(q, q, q, q)[1], q)[1](q))(Q)
    with pytest.raises(fw.TracingError, match="Pad the sequences"):
        offsets = np.array([0, 9])
        fw.jit(lambda q, x: fw.vjp(lambda x: fw.attention(q, q, q, bias=x, q_offsets=offsets), x)[1](q))(
            Q[:1], normal(9, 9)
        )
    with pytest.raises(fw.ScheduleError, match="template"):
        fw.jit(lambda q: fw.attention(q, q, q), schedule=lambda _: None)(Q)
