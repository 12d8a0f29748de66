"""What callers use because `backend_version()` allows it. Each graph is saved and opened again before it runs."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright import cudnn
from tests.cudnn.support import (
    E4M3,
    INFERENCE,
    A,
    Host,
    NotSupported,
    Raw,
    T,
    close,
    gradients,
    ints,
    moved,
    new_graph,
    poison,
    randn,
    swizzled,
)
from tests.cudnn.support import run as run_as_described
from tests.cudnn.test_attention import HALF, ROUGH, attended, end_to_end, factors, like_output, places, to_e4m3, wanted

MODES = cudnn.reduction_mode


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(*args, **options):
    return run_as_described(*args, reopened=True, **options)


def sums(lengths, first=0, **options):
    return ints(*torch.tensor([first, *lengths]).cumsum(0).tolist(), **options)


def packed(x, lengths):
    starts = sums(lengths).flatten().tolist()
    return end_to_end(x, lengths, starts, starts[-1])


def token_major(x):
    return {"dim": x.shape, "stride": [0, x.shape[3], x.shape[1] * x.shape[3], 1]}


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.shared
def test_prefix_sums_give_the_lengths_of_padded_tensors(device, mixed):
    q, k, v = factors(b=3)
    (i, j), of_q, of_k = places(q, k), (37, 0, 12), (41, 50, 19)
    lengths = {"cu_seq_len_q": sums(of_q, first=5, rank=1)}
    lengths |= {"seq_len_kv": ints(*of_k)} if mixed else {"cu_seq_len_kv": sums(of_k, dtype=torch.int64)}

    def describe(g, q, k, v, *given):
        options = {"use_padding_mask": True, "use_causal_mask_bottom_right": True, "stats_use_log2": mixed}
        o, stats = g.sdpa(
            q, k, v, attn_scale=0.25, generate_stats=True, **options, **dict(zip(lengths, given, strict=True))
        )
        return o, stats.set_data_type(T.FLOAT)

    of_q, of_k = ints(*of_q), ints(*of_k)
    out, lse = attended(q, k, v, kept=(i < of_q) & (j < of_k) & (j <= i + of_k - of_q))
    got = run(device, describe, q, k, v, *lengths.values(), io=T.HALF)
    close(got, [out, lse / math.log(2) if mixed else lse], ROUGH)


@pytest.mark.parametrize(
    ("of_q", "head_major"), [((37, 0, 12), False), ((37, 0, 12), True), ((1, 0, 1), False), ((1, 0, 1), True)]
)
@pytest.mark.sampled(2)
@pytest.mark.shared
def test_one_array_of_token_offsets_serves_every_ragged_tensor_and_both_passes(device, of_q, head_major):
    of_k = 20, 50, 9
    q, k, v = factors(b=3, queries=max(of_q))
    grad, (i, j) = like_output(q, v), places(q, k)
    want = wanted(grad, q, k, v, kept=(i < ints(*of_q)) & (j < ints(*of_k)))
    arrays, sides = [q, k, v, grad, *want], (0, 1, 1, 0, 0, 0, 0, 1, 1)
    rows = [packed(x, (of_q, of_k)[side]) for x, side in zip(arrays, sides, strict=True)]
    forms = list(map(token_major, arrays))
    into = {at: poison(x.numel(), torch.float32 if at == 1 else HALF).view(x.shape) for at, x in enumerate(rows[4:])}
    if head_major:
        forms[5]["stride"] = [0, sum(of_q), 1, 1]
        into[1] = into[1].view(4, -1, 1).transpose(0, 1)

    def describe(g, q, k, v, grad, seq_len_q, seq_len_kv, *offsets):
        options = {"attn_scale": 0.25, "use_padding_mask": True, "max_total_seq_len_q": sum(of_q)}
        o, stats = g.sdpa(q, k, v, generate_stats=True, cu_seq_len_q=offsets[0], cu_seq_len_kv=offsets[1], **options)
        pulled = g.sdpa_backward(q, k, v, o, grad, stats, seq_len_q=seq_len_q, seq_len_kv=seq_len_kv, **options)
        outputs = o, stats.set_data_type(T.FLOAT), *pulled
        for item, side, form in zip((q, k, v, grad, *outputs), sides, forms, strict=True):
            item.set_stride(form["stride"]).set_ragged_offset(offsets[side])
            assert item.set_ragged_offset_multiplier(form["stride"][2]).get_ragged_offset_multiplier() >= 1
        return outputs

    inputs = *map(Raw, rows[:4], forms), ints(*of_q), ints(*of_k), sums(of_q), sums(of_k)
    close(run(device, describe, *inputs, io=T.HALF, into=into), rows[4:], ROUGH)


@pytest.mark.shared
def test_fp8_with_prefix_sums_and_a_multiplier(device):
    q, k, v = factors(heads=(2, 2, 2), sizes=(32, 32), dtype=E4M3)
    (i, j), of_q, of_k = places(q, k), (37, 5), (11, 50)
    out, _ = attended(q, k, v, kept=(i < ints(*of_q)) & (j < ints(*of_k)), weigh=lambda p: to_e4m3(p * 64) / 64)

    def describe(g, q, k, v, for_q, for_k, *scales):
        for item in (k, v):
            item.set_ragged_offset(for_k).set_ragged_offset_multiplier(64)
        options = {"cu_seq_len_q": for_q, "cu_seq_len_kv": for_k, "use_padding_mask": True, "generate_stats": False}
        unified = cudnn.attention_implementation.UNIFIED
        return g.sdpa_fp8(q, k, v, *scales, attn_scale=0.25, implementation=unified, **options)[0]

    ragged = (Raw(packed(x.float(), of_k).to(E4M3), token_major(x) | {"data_type": E4M3}) for x in (k, v))
    scales = (torch.full((1, 1, 1, 1), x) for x in (1.0, 1.0, 1.0, 1 / 64, 64.0, 1.0))
    close(run(device, describe, q, *ragged, sums(of_q), sums(of_k), *scales), out, 1e-2)


@pytest.mark.shared
def test_a_band_mask_takes_prefix_sums_alone_and_in_a_score_mod(device):
    q, k, v = factors()
    (i, j), of_q, of_k, scores = places(q, k), (30, 4), (50, 9), randn(2, 4, 37, 50, dtype=HALF)

    def describe(g, q, k, v, scores, for_q, for_k):
        def masked(g, s):
            return g.diagonal_band_mask(s, -math.inf, cu_seq_len_q=for_q, cu_seq_len_kv=for_k)

        return masked(g, scores), g.sdpa(q, k, v, generate_stats=False, attn_scale=0.25, score_mod=masked)[0]

    kept = j < i + ints(*of_k) - ints(*of_q)
    got = run(device, describe, q, k, v, scores, sums(of_q), sums(of_k), io=T.HALF)
    close(got, [scores.masked_fill(~kept, -math.inf), attended(q, k, v, kept=kept)[0]], ROUGH)


def test_bad_prefix_sums_and_multipliers_are_refused(hardware):
    q, k, v = factors()

    def attend(for_q, **others):
        def describe(g, q, k, v, for_q, for_k):
            lengths = {"cu_seq_len_q": for_q, "seq_len_kv": for_k} | dict.fromkeys(others, for_k)
            return g.sdpa(q, k, v, generate_stats=False, use_padding_mask=True, **lengths)[0]

        run(hardware, describe, q, k, v, for_q, ints(5, 5), io=T.HALF)

    with pytest.raises(ValueError, match="seq_len_q and cu_seq_len_q"):
        attend(ints(0, 1, 2), seq_len_q=True)
    with pytest.raises(ValueError, match="one more prefix sum"):
        attend(ints(0, 1))
    with pytest.raises(ValueError, match="must be integers"):
        attend(ints(0, 1, 2).float())
    for multiplier, offsets, message in ((0, True, "Give it one in"), (8, False, "no offsets")):
        g = new_graph()
        offset = g.tensor([2], [1], T.INT32) if offsets else None
        x = g.tensor([1, 1, 4, 8], [32, 8, 8, 1], ragged_offset=offset, ragged_offset_multiplier=multiplier)
        g.relu(x).set_output(True)
        with pytest.raises(ValueError, match=message):
            g.validate()


def test_values_out_of_range_are_errors_even_where_a_product_would_wrap():
    x = Raw(randn(4, 1, 8), {"dim": [1, 1, 4, 8], "stride": [32, 8, 8, 1], "ragged_offset_multiplier": 8})
    with pytest.raises(fw.FusewrightError, match="ragged offsets must"):
        run("cpu", lambda g, x, at: g.relu(x.set_ragged_offset(at)), x, ints(2**61, 2**61 + 4, dtype=torch.int64))

    def describe(g, q, k, v, cu):
        return g.sdpa(q, k, v, generate_stats=False, use_padding_mask=True, cu_seq_len_q=cu, cu_seq_len_kv=cu)[0]

    with pytest.raises(fw.FusewrightError, match="lengths must lie"):
        run("cpu", describe, *factors(), ints(0, 9, 5), io=T.HALF)


def test_a_saved_graph_may_lack_the_later_arguments():
    g = new_graph()
    q = g.tensor([1, 1, 4, 8], [32, 32, 8, 1], name="q")
    g.sdpa(q, q, q, generate_stats=False)[0].set_output(True).set_name("o")
    g.build(A)
    saved = json.loads(bytes(g.serialize()))
    for name in ("cu_seq_len_q", "cu_seq_len_kv", "max_total_seq_len_q", "max_total_seq_len_kv", "stats_use_log2"):
        del saved["nodes"][0]["arguments"][name]
    g.deserialize(json.dumps(saved))
    x, o = randn(1, 1, 4, 8), torch.full((1, 1, 4, 8), math.nan)
    g.execute({"q": x, "o": o}, None)
    close(o, attended(x, x, x, scale=1)[0])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
@pytest.mark.shared
def test_a_byte_boolean_takes_a_byte_even_beside_a_norm(device, dtype):
    x, scale, mask = randn(6, 40, 1, 1), randn(1, 40, 1, 1), torch.randint(3, (6, 40, 1, 1)).mul(100).to(dtype)

    def describe(g, x, scale, mask, epsilon):
        y = g.rmsnorm(INFERENCE, x, scale, epsilon=epsilon)[0]
        kept = g.binary_select(y, x, mask), g.identity(mask), g.logical_not(mask)
        return *kept, g.cmp_gt(x, scale).set_data_type(T.BYTE_BOOLEAN)

    declared = Raw(mask, {"dim": mask.shape, "stride": mask.stride(), "data_type": T.BYTE_BOOLEAN})
    into = {3: poison(x.numel(), dtype).view(x.shape)}
    y = x.double() * (x.double().square().mean(1, keepdim=True) + 0.5).rsqrt() * scale
    got = run(device, describe, x, scale, declared, Host(0.5), into=into)
    close(got, [y.where(mask != 0, x), mask != 0, mask == 0, x > scale])
    assert cudnn.datatypes._cudnn_to_torch_data_type(T.BYTE_BOOLEAN) is torch.bool


#: Each mode on a flat array, and its result for an empty one.
REDUCTIONS = {
    MODES.ADD: (torch.sum, 0),
    MODES.MUL: (torch.prod, 1),
    MODES.MIN: (torch.min, math.inf),
    MODES.MAX: (torch.max, -math.inf),
    MODES.AMAX: (lambda x: x.abs().max(), 0),
    MODES.AVG: (torch.mean, 0),
    MODES.NORM1: (lambda x: x.abs().sum(), 0),
    MODES.NORM2: (torch.norm, 0),
    MODES.MUL_NO_ZEROS: (lambda x: x[x != 0].prod(), 1),
}


@pytest.mark.parametrize("dim", [(4, 1, 1), (4, 1, 6), (4, 20, 1)])
@pytest.mark.sampled(2)
@pytest.mark.shared
def test_a_reduction_of_each_expert_s_tokens(device, dim):
    token, weight, bounds = randn(1, 20, 8), randn(4, 8, 6), (2, 7, 7, 15, 20)
    token[0, 9] = 0

    def describe(g, token, weight, offsets):
        y = g.sub(g.moe_grouped_matmul(token, weight, offsets), g.slice(token, [slice(None), slice(None), slice(6)]))
        return [g.reduction(y, mode, group_offset=offsets).set_dim(dim) for mode in REDUCTIONS]

    got = run(device, describe, token, weight, ints(*bounds[:-1], rank=3))
    for found, (mode, (reduce, if_empty)) in zip(got, REDUCTIONS.items(), strict=True):
        want = torch.empty(dim, dtype=torch.float64)
        for group, row, column in torch.ones(dim).nonzero().tolist():
            rows = [at for at in range(*bounds[group : group + 2]) if dim[1] == 1 or at == row]
            y = token[0, rows].double() @ weight[group].double() - token[0, rows, :6]
            y = y if dim[2] == 1 else y[:, column]
            want[group, row, column] = reduce(y.flatten()) if rows else if_empty
        close(found, want, 1e-4, mode.name)


def test_a_grouped_reduction_needs_an_output_for_each_group():
    with pytest.raises(ValueError, match="With 2 group offsets"):
        run(
            "cpu",
            lambda g, x, at: g.reduction(x, MODES.ADD, group_offset=at).set_dim([1, 1, 4]),
            randn(1, 5, 4),
            ints(0, 2),
        )


@pytest.mark.shared
def test_each_expert_s_token_scales_start_on_a_new_tile(device):
    sizes, token, weight = (130, 0, 128, 5), randn(1, 263, 64, dtype=E4M3), randn(4, 64, 8)
    exponents = torch.randint(-3, 3, (263, 2))
    tiles = torch.cat([swizzled((part + 127).to(torch.uint8)) for part in exponents.split(sizes)])

    def multiplied(rows):
        form = {"dim": [1, rows, 4], "stride": [rows * 4, 4, 1], "data_type": T.FP8_E8M0}
        scales = Raw(tiles, form | {"reordering_type": cudnn.tensor_reordering.F8_128x4})

        def describe(g, token, scales, weight, offsets):
            return g.moe_grouped_matmul(g.block_scale_dequantize(token, scales, [1, 32]), weight, offsets)

        return run(device, describe, token, scales, weight, sums(sizes[:-1], rank=3))

    exact = token[0].double() * 2.0 ** exponents.repeat_interleave(32, 1)
    close(multiplied(512), torch.cat([x @ w for x, w in zip(exact.split(sizes), weight.double(), strict=True)])[None])
    if device == "cpu":
        with pytest.raises(fw.FusewrightError, match="starts on a new tile"):
            multiplied(384)


def test_mxfp8_with_pages_or_ragged_tensors_is_not_supported():
    for is_paged in (True, False):
        g = new_graph()
        x, scales = g.tensor([1, 1, 32, 32], [1024, 1024, 32, 1], E4M3), g.tensor([1] * 4, [1] * 4)
        numbers = g.tensor([2, 1, 1, 1], [1] * 4, T.INT32)
        x.set_ragged_offset(None if is_paged else numbers)
        table = numbers if is_paged else None
        g.sdpa_mxfp8(x, x, x, *[scales] * 3, generate_stats=False, paged_attention_k_table=table)[0].set_output(True)
        with pytest.raises(NotSupported, match="MXFP8 attention takes"):
            g.validate()


def test_a_plan_s_engine_and_knobs_make_it_again():
    g = new_graph("emulator")
    x = g.tensor([1, 64, 64], [4096, 64, 1])
    g.matmul(x, x).set_output(True)
    g.build_operation_graph()
    g.create_execution_plans(A)
    count = g.get_execution_plan_count()
    for index in range(count):
        g.create_execution_plan(*g.get_engine_and_knobs_at_index(index))
    names = [g.get_plan_name_at_index(index) for index in range(2 * count)]
    assert names[:count] == names[count:] and len(set(names)) == count > 1


def causal(x, w):
    return F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w[:, None], groups=len(w))


def addresses(*arrays):
    return [x.data_ptr() for x in arrays]


@pytest.mark.parametrize(("dtype", "code", "tolerance"), [(torch.float64, 1, 1e-13), (HALF, 2, None)])
def test_causal_conv1d_with_channels_last(hardware, dtype, code, tolerance):
    def oracle(x, w, bias):
        return F.silu(causal(x.mT, w.T).mT + bias)

    shapes = (2, 40, 6), (4, 6), (6,), (2, 40, 6)
    *inputs, grad = (moved(torch.randn(shape, dtype=dtype), hardware) for shape in shapes)
    y, *pulled = (torch.full_like(like, math.nan) for like in (grad, *inputs))
    cudnn.causal_conv1d_nwh_forward(0, *addresses(*inputs, y), 2, 6, 40, 4, code, 1)
    cudnn.causal_conv1d_nwh_backward(0, *addresses(*inputs, grad, *pulled), 2, 6, 40, 4, code, code, 1)
    want = [oracle(*(x.double() for x in inputs)), *gradients(oracle, grad, *inputs)]
    close([y, *pulled], want, tolerance)
    y = cudnn.ops.causal_conv1d_nwh(*(x.requires_grad_() for x in inputs), activation="silu")
    close([y.detach(), *torch.autograd.grad(y, inputs, grad)], want, tolerance)
    assert y.is_contiguous()


def test_causal_convolutions_back_to_back(hardware):
    def oracle(x, proj, mixer, skip):
        v, q, k = causal(x, proj).unflatten(1, (-1, 3)).unbind(2)
        y = causal(q * k, mixer) + skip[:, None] * q * k
        return y, y * v

    *inputs, grad = (moved(randn(*shape), hardware) for shape in ((2, 15, 40), (15, 3), (5, 7), (5,), (2, 5, 40)))
    y, gated, *pulled = (torch.full_like(like, math.nan) for like in (grad, grad, *inputs))
    cudnn.b2b_causal_conv1d_forward(0, *addresses(*inputs, y, gated), 2, 5, 40, 3, 7, 0)
    cudnn.b2b_causal_conv1d_backward(0, *addresses(*inputs, y, grad, *pulled), 2, 5, 40, 3, 7, 0, 0)
    want = [*oracle(*(x.double() for x in inputs)), *gradients(lambda *x: oracle(*x)[1], grad, *inputs)]
    close([y, gated, *pulled], want)
    gated = cudnn.ops.b2b_causal_conv1d(*(x.requires_grad_() for x in inputs))
    close([gated.detach(), *torch.autograd.grad(gated, inputs, grad)], want[1:])
    with pytest.raises(ValueError, match="takes shapes"):
        cudnn.ops.b2b_causal_conv1d(*inputs[:3], inputs[3][:4])
