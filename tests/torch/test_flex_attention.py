"""`flex_attention` under torch.compile, against attention that is written out in float64."""

import math

import pytest
import torch
import torch.nn.attention.flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from tests.torch.support import compiled, left, python_scan

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore:flex_attention called")]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def training_on_the_cpu(monkeypatch):
    """PyTorch refuses q, k and v that need gradients on the CPU, before any back end sees them."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def qkv(device, dtype=torch.float32, batch=(2, 2), heads=(2, 2), lengths=(150, 200), sizes=(16, 16), trained=True):
    shapes = [(batch[at > 0], lengths[at > 0], heads[at > 0], sizes[at > 1]) for at in range(3)]
    return [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2).requires_grad_(trained) for shape in shapes]


def written_out(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """The output, the log-sum-exp and the greatest score. The functions get indices that broadcast."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[3] ** -0.5)
    at = [torch.arange(n, device=q.device).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(scores.shape)]
    scores = (score_mod(scores, *at) if score_mod else scores).double().expand(scores.shape)
    scores = scores.where(mask_mod(*at), -math.inf) if mask_mod else scores
    is_empty = scores.isneginf().all(-1, keepdim=True)
    safe = scores.where(~is_empty, 0)
    return (
        safe.softmax(-1).where(~is_empty, 0) @ v,
        safe.logsumexp(-1).where(~is_empty[..., 0], -math.inf),
        scores.amax(-1),
    )


def assert_close(got, want, tolerance):
    assert got.shape == want.shape and torch.equal(got.isfinite(), want.isfinite())
    got, want = (x.double().nan_to_num(0, 0, 0) for x in (got, want))
    assert (got - want).norm() <= tolerance * want.norm()


def assert_same_with_gradients(got, want, leaves, dtype):
    """`got` and `want` are lists of results. Each gets a random cotangent."""
    for mine, theirs in zip(got, want, strict=True):
        assert_close(mine, theirs, TOLERANCE[dtype])
    if leaves := [x for x in leaves if x.requires_grad]:
        cotangents = [torch.randn_like(x) for x in got]
        exact = torch.autograd.grad(want, leaves, [x.double() for x in cotangents], materialize_grads=True)
        for mine, theirs in zip(torch.autograd.grad(got, leaves, cotangents), exact, strict=True):
            assert_close(mine, theirs, max(TOLERANCE[dtype], TOLERANCE[mine.dtype]))


def check(args, score_mod=None, mask_mod=None, captured=(), blocks=None, block_size=128, scale=None, **settings):
    """The oracle's `mask_mod` also makes the block mask, unless one is given."""
    q, k, _ = args
    if mask_mod and not blocks:
        blocks = create_block_mask(mask_mod, *q.shape[:3], k.shape[2], q.device, block_size)

    def attend(*args):
        options = {"scale": scale, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        out, aux = flex_attention(*args, score_mod, blocks, **options)
        return out, aux.lse

    ours, explanation = compiled(attend, fullgraph=True, **settings)
    got = ours(*args)
    assert not left(explanation), explanation
    assert got[0].dtype == q.dtype and got[0].transpose(1, 2).is_contiguous() and got[1].dtype == torch.float32
    assert_same_with_gradients(got, written_out(*args, score_mod, mask_mod, scale)[:2], [*args, *captured], q.dtype)
    return explanation


def causal(b, h, i, j):
    return j <= i


def variants(device):
    slopes, cap = torch.rand(2, device=device) / 8, 2 + 3 * torch.rand(()).item()
    documents = (torch.rand(2, 300, device=device) < 0.01).cumsum(1)
    return {
        "soft-capping": (lambda s, b, h, i, j: cap * torch.tanh(s / cap), causal),
        "alibi": (lambda s, b, h, i, j: s + slopes[h] * (j - i), causal),
        "sliding window": (None, lambda b, h, i, j: (j <= i) & (i - j < 70)),
        "documents": (None, lambda b, h, i, j: (j <= i) & (documents[b, i] == documents[b, j])),
    }


@pytest.mark.parametrize("name", variants("cpu"))
def test_the_usual_masks_and_score_functions(hardware, name):
    dtype = torch.float32 if hardware == "cpu" else torch.bfloat16
    check(qkv(hardware, dtype, lengths=(300, 300)), *variants(hardware)[name])


@pytest.mark.parametrize("name", ["alibi", "documents"])
def test_a_gpu_s_plans(emulated_torch, name):
    check(qkv("cpu", torch.float16, lengths=(260, 260)), *variants("cpu")[name])


def test_a_call_without_a_block_mask_is_one_kernel(hardware):
    args = qkv(hardware, trained=False)
    ours, explanation = compiled(flex_attention)
    assert_close(ours(*args), written_out(*args)[0], 2e-5)
    assert len(explanation.kernels) == 1 and not left(explanation)


@pytest.mark.parametrize("block_size", [(64, 192), 48])
def test_grouped_heads_shared_keys_and_rows_with_no_keys(hardware, block_size):
    args = qkv(hardware, batch=(3, 1), heads=(4, 2), sizes=(24, 40))
    check(args, None, lambda b, h, i, j: (j + 20 * b + 7 * h < i) & (i % 50 != 3), block_size=block_size, scale=0.4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_captured_tensors_get_gradients(hardware, dtype):
    shapes = (2, 150, 200), (350,), (2,), (2, 200), ()
    captured = [torch.randn(shape, device=hardware, dtype=dtype, requires_grad=True) for shape in shapes]
    bias, by_distance, by_head, by_key, gain = captured

    def score_mod(s, b, h, i, j):
        chosen = torch.where(i > j, by_key[b, j], by_head[h])
        return s * gain + bias[h, i, j] + by_distance[i - j] * s.sigmoid() + chosen + s * by_head[1] * 0.1

    check(qkv(hardware, dtype), score_mod, lambda b, h, i, j: j < i + 90, captured)


def test_a_bucket_s_gradient_does_not_gather_the_output_s_rounding(hardware):
    q, k, v = qkv(hardware, torch.bfloat16, trained=False)
    table, cotangent = torch.randn(9, device=hardware, requires_grad=True), torch.randn_like(q)

    def score_mod(s, b, h, i, j):
        return s + table[(i - j).clamp(-4, 4)]

    got, want = compiled(flex_attention)[0](q, k, v, score_mod), written_out(q, k, v, score_mod)[0]
    assert_close(*(torch.autograd.grad(out, table, cotangent.to(out.dtype))[0] for out in (got, want)), 1e-4)


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(*_):
        pass

    @staticmethod
    def backward(_, grad):
        return -2 * grad


def updating(s, b, h, i, j):
    s = s * 2
    s += (i - j).abs().sqrt() / 8
    return s


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, *_: s.clamp(min=0) + s.abs() + s.relu(),
        lambda s, *_: s * s.detach().cos(),
        lambda s, *_: Reversed.apply(s),
        updating,
    ],
    ids=["ties", "detach", "custom", "in place"],
)
def test_the_derivative_is_pytorch_s(hardware, score_mod):
    q, k, v = qkv(hardware, lengths=(40, 50))
    q.data[:, :, ::3] = 0  # so that scores tie with 0
    check([q, k, v], score_mod)


def test_a_score_is_float32_whatever_the_queries_are(hardware):
    args = qkv(hardware, torch.float16, lengths=(40, 50), trained=False)
    check(args, lambda s, b, h, i, j: torch.where(j > i + 9, -1e9, torch.where(j % 2 == 0, s + 300.1, 300.1)))


@pytest.mark.parametrize("block_size", [64, 32])
def test_lists_of_blocks_decide_before_mask_mod_does(hardware, block_size):
    """Blocks that are not listed are skipped, and full ones ignore mask_mod. Entries past a count are junk."""
    args, count = qkv(hardware, lengths=(250, 250)), -(-250 // block_size)
    order = torch.rand(2, 1, count, count, device=hardware).argsort(-1).int()
    partial, full = (torch.randint(3, (2, 1, count), device=hardware, dtype=torch.int32) for _ in range(2))
    rank = order.argsort(-1)

    def even(b, h, i, j):
        return (i + j) % 2 == 0

    def kept(b, h, i, j):
        place, row = rank[b, 0, i // block_size, j // block_size], i // block_size
        return ((place < partial[b, 0, row]) & even(b, h, i, j)) | (count - 1 - place < full[b, 0, row])

    blocks = BlockMask.from_kv_blocks(partial, order, full, order.flip(-1), block_size, even, seq_lengths=(250, 250))
    blocks.kv_indices[..., 2:] = torch.randint(-(10**6), 10**6, (count - 2,), device=hardware)
    check(args, None, kept, blocks=blocks)


def test_lengths_offsets_and_captured_values_change_between_calls(hardware):
    gains = torch.rand(2, device=hardware)

    def attend(q, k, v, blocks, shift, cap):
        return flex_attention(q, k, v, lambda s, b, h, i, j: (s * gains[h]).clamp(max=cap) + (j > i + shift), blocks)

    ours, explanation = compiled(attend, dynamic=True, fullgraph=True)

    def step(length, shift, cap):
        gains.uniform_(0.5, 2)
        args = qkv(hardware, lengths=(length, length + 130), trained=False)

        def mask_mod(b, h, i, j):
            return j <= i + 4 * shift

        def score_mod(s, b, h, i, j):
            return (s * gains[h]).clamp(max=cap) + (j > i + shift)

        blocks = create_block_mask(mask_mod, None, None, length, length + 130, hardware)
        assert_close(ours(*args, blocks, shift, cap), written_out(*args, score_mod, mask_mod)[0], 2e-5)

    step(300, 11, 1.5)
    step(420, 17, 1.5)
    step(390, 5, 0.5)
    assert not left(explanation) and len(explanation._graphs) == 2  # only the float is specialised


def test_layers_under_autocast_and_a_checkpoint(hardware):
    args = qkv(hardware, lengths=(150, 150))
    blocks = create_block_mask(causal, None, None, 150, 150, hardware)

    def model(q, k, v):
        with torch.autocast(hardware, torch.bfloat16):
            x = flex_attention(q, k, v, block_mask=blocks)
            x = flex_attention(x.float(), k, v, block_mask=blocks)
            return checkpoint(flex_attention, x.float(), k, v, block_mask=blocks, use_reentrant=False)

    ours, explanation = compiled(model, {"library_calls": False}, fullgraph=True)
    got, want = ours(*args), args[0]
    for _ in range(3):
        want = written_out(want, *args[1:], mask_mod=causal)[0]
    assert got.dtype == torch.bfloat16 and not left(explanation)
    assert_same_with_gradients([got], [want], args, torch.bfloat16)


def test_layers_share_one_table_of_blocks():
    blocks = create_block_mask(causal, None, None, 150, 150, "cpu")

    def model(layers, x, k, v):
        for _ in range(layers):
            x = flex_attention(x, k, v, block_mask=blocks)
        return x

    args = qkv("cpu", lengths=(150, 150), trained=False)
    one, three = (len(fw.torch.explain(model, layers, *args).kernels) for layers in (1, 3))
    assert three == one + 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch's scan gives such a carry no gradient, in eager too")
def test_a_loop_s_carry_gets_its_gradient(hardware):
    """The first carry needs no gradient, so Dynamo traces the body as if none did."""
    q, k, v = qkv(hardware, lengths=(20, 30), trained=False)
    steps = torch.randn(3, 30, device=hardware, requires_grad=True)

    def run(attend, loop):
        def step(bias, x):
            return bias + x, attend(q, k, v, lambda s, b, h, i, j: s + bias[j]).contiguous()

        return loop(step, torch.zeros(30, device=hardware), steps)[1]

    got = compiled(run, fullgraph=True)[0](flex_attention, torch._higher_order_ops.scan)
    assert_same_with_gradients([got], [run(lambda *args: written_out(*args)[0], python_scan)], [steps], torch.float32)


def test_decoding_with_an_offset_in_a_tensor(hardware):
    offset = torch.tensor(0, device=hardware)

    def mask_mod(b, h, i, j):
        return j <= i + offset

    ours, explanation = compiled(lambda *args, blocks: flex_attention(*args, block_mask=blocks, enable_gqa=True))
    for position in (5, 290):
        args = qkv(hardware, heads=(8, 2), lengths=(1, 400), sizes=(64, 64), trained=False)
        offset.fill_(position)
        blocks = create_block_mask(mask_mod, None, None, 1, 400, hardware)
        assert_close(ours(*args, blocks=blocks), written_out(*args, mask_mod=mask_mod)[0], 2e-5)
    assert any("decode" in kernel._pattern for kernel in explanation.kernels)


@pytest.mark.gpu
def test_the_greatest_scores_and_float8_keys():
    q, k, v = qkv("cuda", torch.bfloat16, trained=False)
    k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))

    def mask_mod(b, h, i, j):
        return j < i

    blocks = create_block_mask(mask_mod, None, None, 150, 200, "cuda")
    ours, explanation = compiled(flex_attention)
    for score_mod in (None, lambda s, *_: s.sin()):
        out, aux = ours(q, k, v, score_mod, blocks, return_aux=AuxRequest(lse=True, max_scores=True))
        for got, want in zip((out, *aux), written_out(q, k, v, score_mod, mask_mod), strict=True):
            assert_close(got, want, TOLERANCE[got.dtype])
    assert not left(explanation)


def test_a_bad_index_in_a_score_function_is_an_error():
    table = torch.randn(30)
    ours, _ = compiled(lambda *args: flex_attention(*args, lambda s, b, h, i, j: s + table[j]))
    with pytest.raises(IndexError):
        ours(*qkv("cpu", lengths=(20, 40), trained=False))


@torch.library.custom_op("flex_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
doubled.register_vmap(lambda _, axes, x: (x * 2, axes[0]))


@pytest.mark.parametrize(
    ("dtype", "size", "score_mod", "reason"),
    [
        (torch.float64, 16, None, "torch.float64"),
        (torch.float32, 272, None, "head sizes up to 256"),
        (torch.float32, 16, lambda s, *_: doubled(s), "flex_test.doubled"),
    ],
)
def test_a_call_that_we_refuse_runs_in_pytorch_and_says_why(fresh_torch, dtype, size, score_mod, reason):
    args = qkv("cpu", dtype, lengths=(20, 30), sizes=(size, size), trained=False)
    ours, explanation = compiled(flex_attention)
    assert_close(ours(*args, score_mod), written_out(*args, score_mod)[0], 2e-5)
    assert any(reason in fallback.reason for fallback in explanation.fallbacks), explanation
    assert "it writes out all of its scores" in fresh_torch.pop()
