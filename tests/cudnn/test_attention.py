"""The sdpa nodes, against attention that is written out in float64."""

import math

import pytest
import torch

from fusewright import cudnn
from tests.cudnn.support import E4M3, Host, Raw, T, close, gradients, ints, poison, randn, run, swizzled

pytestmark = pytest.mark.shared
HALF, BOTTOM_RIGHT = torch.float16, cudnn.diagonal_alignment.BOTTOM_RIGHT
ROUGH = 4e-3  # the weights are rounded to float16 too


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def factors(b=2, heads=(4, 2, 2), queries=37, keys=50, sizes=(32, 24), dtype=HALF):
    shapes = zip(heads, (queries, keys, keys), (sizes[0], *sizes), strict=True)
    return [randn(b, n, h, d, dtype=dtype).transpose(1, 2) for h, n, d in shapes]


def places(q, k):
    return torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])


def attended(q, k, v, change=lambda s: s, kept=None, sink=None, weigh=lambda p: p, scale=0.25):
    """The output and the log-sum-exp."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    s = change(q @ k.mT * scale)
    s = s if kept is None else s.masked_fill(~kept, -math.inf)
    s = s if sink is None else torch.cat([s, sink.expand(*s.shape[:3], 1)], 3)
    is_empty = s.isneginf().all(3, keepdim=True)
    weights = s.masked_fill(is_empty, 0).softmax(3).masked_fill(is_empty, 0)
    return weigh(weights[..., : k.shape[2]]) @ v, s.logsumexp(3, keepdim=True)


def both_passes(g, q, k, v, grad, forward=None, backward=None, **options):
    o, stats = g.sdpa(q, k, v, generate_stats=True, attn_scale=0.25, **options, **(forward or {}))
    pulled = g.sdpa_backward(
        q, k, v, o, grad, stats.set_data_type(T.FLOAT), attn_scale=0.25, **options, **(backward or {})
    )
    return o, stats, *pulled


def wanted(grad, q, k, v, *others, **options):
    """`options` may be a function of the others."""
    make = options.pop("make", lambda: options)
    pulled = gradients(lambda q, k, v, *x: attended(q, k, v, **make(*x))[0], grad, q, k, v, *others)
    return [*attended(q, k, v, **make(*(x.double() for x in others))), *pulled]


def like_output(q, v):
    return randn(*q.shape[:3], v.shape[3], dtype=q.dtype)


@pytest.mark.parametrize(
    ("options", "keeps"),
    [
        ({"use_causal_mask": True, "sliding_window_length": 9}, lambda i, j: (j <= i) & (j > i - 9)),
        ({"use_causal_mask_bottom_right": True}, lambda i, j: j <= i + 13),
        (
            {"diagonal_alignment": BOTTOM_RIGHT, "diagonal_band_left_bound": 3, "diagonal_band_right_bound": 2},
            lambda i, j: (j > i + 10) & (j <= i + 15),
        ),
    ],
)
@pytest.mark.sampled(2)
def test_bands(device, options, keeps):
    q, k, v = factors(heads=(4, 2, 1))
    grad = like_output(q, v)
    got = run(device, lambda g, *x: both_passes(g, *x, **options), q, k, v, grad, io=T.HALF)
    close(got, wanted(grad, q, k, v, kept=keeps(*places(q, k))), ROUGH)


def test_an_attention_stores_straight_into_padded_outputs(device):
    q, k, v = factors(queries=150)
    wide, odd = (torch.full((2, 4, 150, n), 7.0, dtype=HALF) for n in (32, 25))

    for whole in (wide, odd):

        def describe(g, q, k, v, scale, whole=whole):
            o, stats = g.scaled_dot_product_flash_attention(q, k, v, is_inference=False, attn_scale=scale)
            return o.set_stride(whole.stride()), stats.set_data_type(T.FLOAT)

        launches = None if device == "cpu" else 1
        got = run(device, describe, q, k, v, Host(0.25), io=T.HALF, into={0: whole[..., :24]}, launches=launches)
        close(got, attended(q, k, v), ROUGH)
        assert (whole[..., 24:] == 7).all()


def test_bias_alibi_sinks_and_padding_with_nan_beyond(device):
    q, k, v = factors(b=3)
    grad, bias, sink = like_output(q, v), randn(1, 4, 37, 50, dtype=HALF), randn(1, 4, 1, 1)
    (i, j), of_q, of_k = places(q, k), ints(37, 20, 5), ints(50, 0, 33)
    slopes = 2.0 ** (-2 * torch.arange(1, 5)).view(4, 1, 1)

    def describe(g, q, k, v, grad, bias, sink, of_q, of_k):
        rows = [g.tensor([3, 4, 37, 1], [148, 37, 1, 1], T.FLOAT) for _ in range(2)]
        pulled = {"dBias": g.tensor_like(bias), "dSink_token": g.tensor_like(sink)}
        options = {"bias": bias, "sink_token": sink, "use_alibi_mask": True, "use_padding_mask": True}
        forward = dict(zip(("score_max", "score_sum_exp"), rows, strict=True))
        return (
            *both_passes(g, q, k, v, grad, forward, pulled, seq_len_q=of_q, seq_len_kv=of_k, **options),
            *pulled.values(),
            *rows,
        )

    def make(bias, sink):
        return {
            "change": lambda s: s + bias + slopes * (j - i),
            "kept": (i < of_q) & (j < of_k),
            "sink": sink.where(i < of_q, -math.inf),
        }

    spoiled = [
        x.masked_fill(torch.arange(x.shape[2])[:, None] >= n, math.nan) for x, n in ((q, of_q), (k, of_k), (v, of_k))
    ]
    *got, peak, total = run(device, describe, *spoiled, grad, bias, sink, of_q, of_k, io=T.HALF)
    close(got, wanted(grad, q, k, v, bias, sink, make=make), ROUGH)
    options = make(bias.double(), sink.double())
    scores = options["change"](q.double() @ k.double().repeat_interleave(2, 1).mT / 4).masked_fill(
        ~options["kept"], -math.inf
    )
    close([peak, total.log() + peak], [scores.amax(3, keepdim=True).maximum(options["sink"]), got[1]])


def test_dropout_repeats_in_the_backward_pass_and_in_its_dump(device):
    q, k, v = factors()
    grad = like_output(q, v)

    def describe(g, q, k, v, grad, seed, offset):
        dumps = [g.tensor([2, 4, 37, 50], [7400, 1850, 50, 1], T.FLOAT) for _ in range(2)]
        g.sdpa(q, k, v, generate_stats=False, dropout=(0.25, offset, seed), rng_dump=dumps[1])
        return *both_passes(g, q, k, v, grad, {"rng_dump": dumps[0]}, dropout=(0.25, seed, offset)), *dumps

    seed = Raw(ints(11), {"dim": [1] * 4, "stride": [1] * 4, "data_type": T.INT64})  # an int32, as Thunder passes it
    *got, mask, other = run(device, describe, q, k, v, grad, seed, ints(3, dtype=torch.int64), io=T.HALF)
    assert abs(mask.mean() - 0.75) < 0.02 and abs((mask * other).mean() - 0.75**2) < 0.02
    close(got, wanted(grad, q, k, v, weigh=lambda p: p * mask / 0.75), ROUGH)


def test_a_dropout_mask_multiplies(device):
    q, k, v = factors()
    grad, mask = like_output(q, v), torch.rand(2, 1, 37, 50).half()

    def describe(g, q, k, v, grad, mask, scale, inverse):
        return both_passes(g, q, k, v, grad, {"dropout": (mask, scale)}, {"dropout": (mask, scale, inverse)})

    got = run(device, describe, q, k, v, grad, mask, Host(2.0), Host(0.5), io=T.HALF)
    close(got, wanted(grad, q, k, v, weigh=lambda p: p * mask * 2), ROUGH)


@pytest.mark.parametrize("derivative", [None, "right", "halved"])
@pytest.mark.sampled(2)
def test_functions_of_the_scores(device, derivative):
    q, k, v = factors()
    grad, bias, documents = (
        like_output(q, v),
        randn(1, 1, 37, 50, dtype=HALF),
        torch.randint(3, (2, 1, 1, 50), dtype=torch.int32),
    )

    def describe(g, q, k, v, grad, bias, documents, cap):
        seen, number = [], lambda x: g.tensor_scalar(x, cudnn.scalar_type.COMPILE_TIME_CONST)

        def capped(g, s):
            assert s.get_dim() == [2, 4, 37, 50]
            seen.append(g.tanh(g.div(s, cap)))
            own = g.mod(g.gen_index(s, 2, T.INT32).set_data_type(T.INT32), number(3), T.INT32)
            kept = g.cmp_neq(own, documents, T.BOOLEAN).set_data_type(T.BOOLEAN)
            return g.diagonal_band_mask(
                g.binary_select(g.mul(seen[-1], cap), number(-1e9), kept), -1e9, shift_right_bound=20
            )

        def slope(g, ds):
            ds = g.mul(ds, g.sub(number(1.0), g.mul(seen[-1], seen[-1])))
            return ds if derivative == "right" else g.mul(ds, number(0.5))

        return both_passes(
            g, q, k, v, grad, None, {"score_mod_bprop": derivative and slope}, score_mod=capped, bias=bias
        )

    i, j = places(q, k)
    want = wanted(grad, q, k, v, change=lambda s: (s / 2).tanh() * 2 + bias, kept=(i % 3 != documents) & (i + 20 > j))
    want[2:4] = (x / (2 if derivative == "halved" else 1) for x in want[2:4])
    close(run(device, describe, q, k, v, grad, bias, documents, Host(2.0), io=T.HALF), want, ROUGH)


def test_a_block_mask(device):
    q, k, v = factors(b=1, heads=(2, 2, 2), queries=200, keys=300)
    bits = torch.tensor([[[[0b101], [0b010]], [[0b000], [0b111]]]], dtype=torch.uint8)
    i, j = places(q, k)
    got = run(
        device,
        lambda g, *x: g.sdpa(*x[:3], generate_stats=False, attn_scale=0.25, block_mask=x[3])[0],
        q,
        k,
        v,
        bits,
        io=T.HALF,
    )
    close(got, attended(q, k, v, kept=(bits[:, :, i // 128, 0] >> j // 128 & 1).bool())[0], ROUGH)


def end_to_end(x, lengths, starts, tokens):
    rows = torch.full((tokens, x.shape[1], x.shape[3]), math.nan, dtype=x.dtype)
    for one, length, start in zip(x, lengths, starts, strict=False):
        rows[start : start + length] = one[:, :length].transpose(0, 1)
    return rows


@pytest.mark.parametrize("same_starts", [True, False])
@pytest.mark.sampled(2)
def test_ragged_tensors_with_gaps_and_no_spare_room(device, same_starts):
    q, k, v = factors(b=3)
    grad, bias = like_output(q, v), randn(1, 4, 37, 50, dtype=HALF)
    of_q, of_k = (37, 0, 12), (20, 50, 9)
    for_q, for_k = (0, 37, 40, 52), (2, 22, 75, 84)
    for_o, for_v = (for_q, for_k) if same_starts else ((1, 38, 38, 50), (0, 20, 70, 79))
    # The lengths, the starts and the array of q, k, v and the cotangent, and then of the five outputs.
    layouts = [(of_q, for_q), (of_k, for_k), (of_k, for_v), (of_q, for_o), (of_q, for_o), (of_q, for_q)]
    layouts += layouts[:3]
    i, j = places(q, k)
    want = wanted(
        grad,
        q,
        k,
        v,
        bias,
        make=lambda bias: {"change": lambda s: s + bias, "kept": (i < ints(*of_q)) & (j < ints(*of_k))},
    )
    arrays = [q, k, v, grad, *want[:5]]
    forms = [{"dim": x.shape, "stride": [0, x.shape[3], x.shape[1] * x.shape[3], 1]} for x in arrays]
    rows = [end_to_end(x, lengths, starts, starts[-1]) for x, (lengths, starts) in zip(arrays, layouts, strict=True)]
    offsets = [
        ints(*starts, dtype=torch.int64) * form["stride"][2] for (_, starts), form in zip(layouts, forms, strict=True)
    ]

    def describe(g, q, k, v, grad, bias, of_q, of_k, *offsets):
        options = {"use_padding_mask": True, "seq_len_q": of_q, "seq_len_kv": of_k, "bias": bias}
        outputs = both_passes(g, q, k, v, grad, None, {"dBias": (of_bias := g.tensor_like(bias))}, **options)
        for item, offset, form in zip((q, k, v, grad, *outputs), offsets, forms, strict=True):
            item.set_ragged_offset(offset).set_stride(form["stride"])
        return *outputs, of_bias

    into = {at: poison(x.numel(), torch.float32 if at == 1 else HALF).view(x.shape) for at, x in enumerate(rows[4:])}
    inputs = map(Raw, rows[:4], forms)
    *got, of_bias = run(device, describe, *inputs, bias, ints(*of_q), ints(*of_k), *offsets, io=T.HALF, into=into)
    close(of_bias, want[5], ROUGH)
    for found, right in zip(got, rows[4:], strict=True):
        close(found[~right.isnan()], right[~right.isnan()], ROUGH)
    assert got[3][:2].isnan().all()  # before the first sequence


@pytest.mark.parametrize("paged", ["kv", "v", "packed"])
@pytest.mark.sampled(2)
def test_pages(device, paged):
    q, k, v = factors(queries=3, keys=48)
    order, lengths = torch.randperm(12), (48, 13)
    pools = [x.unflatten(2, (6, 8)).transpose(1, 2).flatten(0, 1)[order.argsort()].contiguous() for x in (k, v)]
    table = order.int().view(2, 1, 6, 1).clone()
    table[1, 0, 2:] = -5
    if paged == "packed":
        table = Raw(table.flatten()[:8].clone(), {"dim": table.shape, "stride": table.stride(), "data_type": T.INT32})

    def describe(g, q, k, v, table, of_q, of_k, offsets):
        table.set_ragged_offset(offsets if paged == "packed" else None)
        tables = {"paged_attention_k_table": None if paged == "v" else table, "paged_attention_v_table": table}
        options = {
            "use_padding_mask": True,
            "seq_len_q": of_q,
            "seq_len_kv": of_k,
            "use_causal_mask_bottom_right": True,
        }
        return g.sdpa(
            q, k, v, generate_stats=False, attn_scale=0.25, paged_attention_max_seq_len_kv=48, **tables, **options
        )[0]

    i, j = places(q, k)
    got = run(
        device,
        describe,
        q,
        k if paged == "v" else pools[0],
        pools[1],
        table,
        ints(3, 3),
        ints(*lengths),
        ints(0, 6, 8),
        io=T.HALF,
    )
    close(got, attended(q, k, v, kept=j <= i + ints(*lengths) - 3)[0], ROUGH)


def test_heads_wider_than_a_tile(device):
    q, k, v = factors(b=1, queries=9, keys=20, sizes=(264, 300))
    q, grad, (i, j) = q / 4, like_output(q, v), places(q, k)
    got = run(device, lambda g, *x: both_passes(g, *x, use_causal_mask=True), q, k, v, grad, io=T.HALF)
    close(got, wanted(grad, q, k, v, kept=j <= i), ROUGH)


def test_rope_feeds_an_attention(device):
    q, k, v = factors(keys=37)
    angles = torch.randn(37, 1, 1, 16)

    def describe(g, q, k, v, angles):
        turned = (g.rope(x, angles).set_data_type(T.HALF) for x in (q, k))
        return g.relu(g.sdpa(*turned, v, generate_stats=False, attn_scale=0.25)[0])

    pairs = (torch.complex(*x.double().chunk(2, 3)) * torch.exp(1j * angles[:, 0, 0]) for x in (q, k))
    want = attended(*(torch.cat([x.real, x.imag], 3).half() for x in pairs), v)[0].relu()
    close(run(device, describe, q, k, v, angles.repeat(1, 1, 1, 2), io=T.HALF), want, ROUGH)


def amax(x):
    return x.abs().max().view(1, 1, 1, 1)


def to_e4m3(x):
    return x.clamp(-448, 448).to(E4M3).double()


def test_fp8(device):
    q, k, v = factors(heads=(2, 2, 2), sizes=(32, 32), dtype=E4M3)
    grad, (i, j) = like_output(q, v), places(q, k)
    number = lambda x: torch.full((1, 1, 1, 1), x)  # noqa: E731
    exact = [x.double() * unit for x, unit in zip((q, k, v, grad), (0.5, 1.5, 2.0, 0.25), strict=True)]
    out, lse = attended(*exact[:3], kept=j <= i, weigh=lambda p: to_e4m3(p * 64) / 64)
    weights = (exact[0] @ exact[1].mT / 4 - lse).exp() * (j <= i)
    options = {"attn_scale": 0.25, "use_causal_mask": True}
    scales = map(number, (0.5, 1.5, 2.0, 1 / 64, 64.0, 3.0))
    got = run(device, lambda g, *x: g.sdpa_fp8(*x, generate_stats=True, **options), q, k, v, *scales)
    close(got, [out * 3, lse, amax(weights), amax(out)], 1e-2)

    o = (out * 8).to(E4M3)
    slopes = weights * (exact[3] @ exact[2].mT - (o.double() / 8 * exact[3]).sum(3, keepdim=True)) / 4
    rounded = to_e4m3(slopes * 128) / 128
    pulled = rounded @ exact[1], rounded.mT @ exact[0], (to_e4m3(weights * 64) / 64).mT @ exact[3]
    scales = map(number, (0.5, 1.5, 2.0, 1 / 8, 0.25, 1 / 64, 1 / 128, 64.0, 2.0, 3.0, 4.0, 128.0))
    arrays = q, k, v, o, grad, lse.float(), *scales
    got = run(device, lambda g, *x: g.sdpa_fp8_backward(*x, **options), *arrays)
    assert (len(arrays), len(got)) == (18, 7)
    close(got, [*(x * scale for x, scale in zip(pulled, (2, 3, 4), strict=True)), *map(amax, (*pulled, slopes))], 1e-2)


def microscaled(x, axis):
    """float8, its descales in tiles, and the values that they stand for. Blocks of 32 lie along axis 2 or 3.

    As TransformerEngine does, it quantises one matrix [B * H * S, D] in which S and D are padded to multiples of 128.
    """
    s, d = x.shape[2:]
    padded = torch.nn.functional.pad(x.double(), (0, -d % 128, 0, -s % 128))
    matrix = padded.flatten(0, 2).movedim(axis - 2, 1)
    exponents = (matrix.unflatten(1, (-1, 32)).abs().amax(2) / 448).log2().ceil().clamp(min=-100)
    descales = (2**exponents).repeat_interleave(32, 1).movedim(1, axis - 2).reshape(padded.shape)[:, :, :s, :d]
    dim = [n // 32 if at == axis else n for at, n in enumerate(padded.shape)]
    options = {"dim": dim, "stride": torch.empty(dim).stride(), "data_type": T.FP8_E8M0}
    tiles = Raw(
        swizzled((exponents + 127).to(torch.uint8)), options | {"reordering_type": cudnn.tensor_reordering.F8_128x4}
    )
    codes = (x / descales).to(E4M3)
    return codes, tiles, codes.double() * descales


def uneven(x):
    """With rows and columns of unlike sizes, so that blocks have unlike descales."""
    rows, columns = (2.0 ** torch.randint(-2, 1, shape) for shape in ((*x.shape[:3], 1), (*x.shape[:2], 1, x.shape[3])))
    return x * rows * columns


@pytest.mark.parametrize(("size", "cumulative"), [(32, False), (192, True)])
def test_mxfp8(device, size, cumulative):
    q, k, v = map(microscaled, map(uneven, factors(queries=32, keys=64, sizes=(64, size))), (3, 3, 2))
    (i, j), of_q, of_k = places(q[0], k[0]), ints(32, 7), ints(50, 64)
    out, lse = attended(q[2], k[2], v[2], kept=(i < of_q) & (j < of_k) & (j <= i + of_k - of_q))
    lengths = {"seq_len_q": of_q, "seq_len_kv": of_k}
    if cumulative:
        lengths = {"cu_seq_len_q": ints(0, 32, 39), "cu_seq_len_kv": ints(0, 50, 114)}
    options = {"attn_scale": 0.25, "use_causal_mask_bottom_right": True, "use_padding_mask": True}

    def describe(g, *x):
        return g.sdpa_mxfp8(*x[:6], generate_stats=True, **options, **dict(zip(lengths, x[6:], strict=True)))

    close(run(device, describe, q[0], k[0], v[0], q[1], k[1], v[1], *lengths.values()), [out, lse, amax(out)], 1e-2)


def test_mxfp8_backward_keeps_columns_that_underflow_in_their_rows(device):
    q, k, v = map(uneven, factors(b=1, queries=32, keys=64, sizes=(160, 32), dtype=torch.float32))
    grad, (i, j), tiny = like_output(q, v), places(q, k), 2.0**-24
    for x, column in ((q, 1), (k, 2), (grad, 3)):
        x[..., column] *= tiny
    (q, q_t), (k, k_t), (g, g_t) = ((microscaled(x, 3), microscaled(x, 2)) for x in (q, k, grad))
    v, kept = microscaled(v, 3), j <= i + 32
    out, lse = attended(q[2], k[2], v[2], kept=kept)
    # As the frontend expands the node.
    keys, keys_t, values = (x[2].repeat_interleave(2, 1) for x in (k, k_t, v))
    weights = (q[2] @ keys.mT / 4 - lse).exp() * kept
    of_scores = weights * (g[2] @ values.mT - (out.bfloat16().double() * grad.bfloat16()).sum(3, keepdim=True)) / 4
    pulled = [
        of_scores @ keys_t,
        *(x.unflatten(1, (2, 2)).sum(2) for x in (of_scores.mT @ q_t[2], weights.mT @ g_t[2])),
    ]
    arrays = q[0], q_t[0], k[0], k_t[0], v[0], out.bfloat16(), grad.bfloat16(), g[0], g_t[0], lse.float()
    arrays += q[1], q_t[1], k[1], k_t[1], v[1], g[1], g_t[1]
    options = {"attn_scale": 0.25, "use_causal_mask_bottom_right": True}
    got = run(device, lambda g, *x: g.sdpa_mxfp8_backward(*x, **options), *arrays)
    close(got, [*pulled, *map(amax, pulled)], 1e-2)
    for found, right, column in zip(got, pulled, (2, 1, 3), strict=False):
        close(found[..., column], right[..., column], 1e-2)
