"""Attention of a few queries under torch.compile: it is ours, it copies no cache, and it skips hidden keys."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.torch.support import agrees, compiled, left

pytestmark = pytest.mark.usefixtures("fresh_torch")


def repeat_kv(x, group):
    batch, heads, keys, size = x.shape
    return x[:, :, None].expand(batch, heads, group, keys, size).reshape(batch, heads * group, keys, size)


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, *(repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v)), mask)


def interleaved(q, k, v, mask):
    return F.scaled_dot_product_attention(q, *(x.repeat_interleave(2, 1) for x in (k, v)), mask)


def qkv(device, queries=1, heads=(6, 2), keys=160, dtype=None):
    dtype = dtype or (torch.float16 if device == "cuda" else torch.float32)
    shapes = (2, heads[0], queries, 32), *[(2, heads[1], keys, 32)] * 2
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def live(device, queries=1, keys=160):
    """The first sequence is padded on the left."""
    j, i = torch.arange(keys, device=device), torch.arange(queries, device=device)[:, None]
    return (j <= 70 + i) & (j >= torch.tensor([40, 0], device=device).view(2, 1, 1, 1))


def tolerance(device):
    return 5e-3 if device == "cuda" else 1e-5


def assert_reads_in_place(explanation, cache):
    """Only attention reads anything as large as the cache, and no kernel writes so much."""
    assert not left(explanation)
    decoding = [kernel for kernel in explanation.kernels if "decode attention" in kernel._pattern]
    assert len(decoding) == 1
    assert all(kernel.bytes_moved < cache.nbytes for kernel in explanation.kernels if kernel not in decoding)


@pytest.mark.parametrize(
    ("function", "heads", "queries"),
    [
        (attend, (6, 2), 1),
        (attend, (3, 1), 2),
        (interleaved, (4, 2), 1),
        (lambda *args: F.scaled_dot_product_attention(*args, enable_gqa=True), (6, 2), 2),
    ],
    ids=["repeat_kv", "one KV head", "repeat_interleave", "enable_gqa"],
)
def test_grouped_heads_are_read_in_place(hardware, function, heads, queries):
    args = *qkv(hardware, queries, heads, keys=1024), live(hardware, queries, 1024)
    assert_reads_in_place(agrees(function, *args, tolerance=tolerance(hardware)), args[1])


def test_heads_that_are_tiled_are_not_taken_for_groups(hardware):
    def tiled(q, k, v):
        return F.scaled_dot_product_attention(q, *(x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2) for x in (k, v)))

    agrees(tiled, *qkv(hardware), tolerance=tolerance(hardware))


@pytest.mark.parametrize("options", [None, {"library_calls": False}])
def test_prefill_copies_no_heads(hardware, options):
    args = *qkv(hardware, 40), live(hardware, 40)
    explanation = agrees(attend, *args, options=options, theirs=None, tolerance=tolerance(hardware))
    assert not any({"clone", "copy", "expand"} & set(kernel.ops) for kernel in explanation.kernels)


@pytest.mark.parametrize("fill", [None, -math.inf, "least"])
def test_hidden_keys_are_skipped_and_hidden_rows_are_as_in_eager(hardware, fill):
    q, k, v = qkv(hardware, 2)
    mask = live(hardware, 2)
    if fill is not None:
        hidden = torch.finfo(q.dtype).min if fill == "least" else fill
        mask = torch.randn(mask.shape, device=hardware, dtype=q.dtype).masked_fill(~mask, hidden)
    ours, explanation = compiled(attend)
    want, spoiled = attend(q, k, v, mask), v.clone()
    spoiled[:, :, 96:] = spoiled[0, :, :32] = math.nan
    ours(q, k, v, mask)
    torch.testing.assert_close(ours(q, k, spoiled, mask), want, atol=tolerance(hardware), rtol=0)
    mask[1, 0, 1] = mask[0, 0, 0, 0]
    torch.testing.assert_close(ours(q, k, v, mask), attend(q, k, v, mask), atol=2 * tolerance(hardware), rtol=0)
    assert not left(explanation)


@pytest.mark.parametrize("layout", ["tokens first", "heads first", "slots"])
def test_a_paged_cache_is_written_and_read_in_place(hardware, layout):
    def step(q, new, pools, table, lengths):
        if layout == "slots":
            slots = (table[..., None] * 16 + torch.arange(16, device=q.device)).flatten()
            k, v = (pool.flatten(0, 1).index_select(0, slots).view(2, -1, 2, 32).transpose(1, 2) for pool in pools)
        elif layout == "heads first":
            k, v = (pool.transpose(1, 2)[table].transpose(1, 2).flatten(2, 3) for pool in pools)
        else:
            for pool in pools:
                pool[table[torch.arange(2, device=q.device), lengths // 16], lengths % 16] = new
            k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in pools)
        return attend(q, k, v, torch.arange(512, device=q.device) <= lengths.view(2, 1, 1, 1))

    q = qkv(hardware)[0]
    pools, new = [q.new_empty(70, 16, 2, 32).normal_() for _ in "kv"], q.new_empty(2, 2, 32).normal_()
    table, lengths = torch.randperm(70, device=hardware)[:64].view(2, 32), torch.tensor([37, 300], device=hardware)
    explanation = agrees(step, q, new, pools, table, lengths, tolerance=tolerance(hardware))
    assert_reads_in_place(explanation, pools[0][:64])


def test_a_cache_that_grows(hardware):
    ours, explanation = compiled(attend, dynamic=True)
    for keys in (80, 81, 96, 333):
        args = *qkv(hardware, keys=keys), live(hardware, keys=keys)
        torch.testing.assert_close(ours(*args), attend(*args), atol=tolerance(hardware), rtol=0)
    assert not left(explanation)


def soft_capped(q, k, v, mask, sinks):
    scores = torch.tanh(q @ repeat_kv(k, 3).transpose(2, 3) * 0.3 / 2.0) * 2.0 + mask
    return F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype) @ repeat_kv(v, 3)


def with_sinks(q, k, v, mask, sinks):
    scores = q @ repeat_kv(k, 3).transpose(2, 3) * 0.3 + mask
    logits = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[-2], -1)], dim=-1)
    logits = logits - logits.max(dim=-1, keepdim=True).values
    weights = F.softmax(logits, dim=-1, dtype=logits.dtype)[..., :-1]
    return weights.to(v.dtype) @ repeat_kv(v, 3) + 1  # a row that the sink takes is zeros of either sign


@pytest.mark.parametrize("function", [soft_capped, with_sinks])
@pytest.mark.parametrize("trained", [False, True])
def test_written_out_attention_with_a_soft_cap_or_sinks(hardware, function, trained):
    q, k, v = (x.requires_grad_(trained) for x in qkv(hardware, 2, keys=1024, dtype=torch.float32))
    mask = torch.where(live(hardware, 2, 1024), 0, torch.finfo(torch.float32).min)
    mask[0, 0, 1] = mask.min()
    args = q, k, v, mask, torch.randn(6, device=hardware, requires_grad=trained)
    explanation = agrees(function, *args, options={"fuse_attention": True}, theirs=None, tolerance=1e-4)
    if trained:
        assert sum("attention" in kernel._pattern for kernel in explanation.kernels) >= 3
    else:
        assert_reads_in_place(explanation, k)


@pytest.mark.parametrize("dynamic", [None, True])
def test_written_out_attention_with_numbers_that_change(hardware, dynamic):
    def attend(q, k, v, scale, cap):
        scores = torch.tanh(q @ k.mT * scale / cap) * cap / q.shape[2]
        return F.softmax(scores, dim=-1) @ v

    ours, explanation = compiled(attend, {"fuse_attention": True}, dynamic=dynamic, fullgraph=True)
    for step in range(12):  # more values than Dynamo would compile for
        queries, scale, cap = 2 + step % 3, 0.37 - 0.06 * step, 2 + step
        q, k, v = (torch.randn(2, 3, length, 32, device=hardware) for length in (queries, 96, 96))
        torch.testing.assert_close(ours(q, k, v, scale, cap), attend(q, k, v, scale, cap), atol=1e-5, rtol=1e-4)
    assert not any("bmm" in x for x in [*(x.name for x in explanation.kernels), *(x.op for x in explanation.fallbacks)])
    assert any("attention" in kernel.name for kernel in explanation.kernels)
