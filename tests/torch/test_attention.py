"""Attention under torch.compile: the choice of kernel for PyTorch's op, and the fusing of a written-out one."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fusewright.backends.cuda import driver
from fusewright.backends.cuda.targets import cuda_target
from fusewright.torch.metadata import TensorMetadata
from fusewright.torch.partition import sdpa
from tests.torch.support import agrees, assert_alike, compiled, left, observe

pytestmark = pytest.mark.usefixtures("fresh_torch")
OURS, FUSED = {"library_calls": False}, {"fuse_attention": True}


def qkv(device, dtype=torch.float32, heads=(2, 2), lengths=(40, 40), size=16, trained=True):
    """Laid out as a model's projections give them."""
    shapes = [(2, lengths[at > 0], heads[at > 0], size) for at in range(3)]
    return [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2).requires_grad_(trained) for shape in shapes]


def attention_kernels(explanation):
    return sum("attention" in kernel._pattern for kernel in explanation.kernels)


def training_kernels(device):
    """The number of attention kernels in both passes, which are in 16 bits on a GPU."""
    return 2 if device == "cuda" and driver.target(0).has_async_mma else 3


def test_sdpa_is_ours_with_library_calls_off(hardware):
    def block(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3).transpose(1, 2).flatten(2).tanh()

    assert attention_kernels(agrees(block, *qkv(hardware), options=OURS, tolerance=1e-4)) == 3


def test_a_row_that_the_mask_empties_gives_zeros_as_in_eager(hardware):
    mask = torch.rand(2, 1, 40, 56, device=hardware) < 0.7
    mask[1, 0, 5] = False
    args = *qkv(hardware, lengths=(40, 56), trained=False), mask
    assert attention_kernels(agrees(F.scaled_dot_product_attention, *args, options=OURS, tolerance=1e-4)) == 1


def test_grouped_heads_and_new_lengths_under_a_checkpoint(hardware):
    def block(*args):
        return checkpoint(F.scaled_dot_product_attention, *args, enable_gqa=True, use_reentrant=False)

    ours, explanation = compiled(block, OURS, dynamic=True)
    for length in (40, 75):
        args = qkv(hardware, torch.float16, heads=(4, 2), lengths=(length, length + 9))
        exact = [x.detach().double().requires_grad_() for x in args]
        got, want = ours(*args), block(*exact)
        pulls = torch.autograd.grad(got, args, got.detach()), torch.autograd.grad(want, exact, got.detach().double())
        for mine, theirs in zip((got, *pulls[0]), (want, *pulls[1]), strict=True):
            assert (mine - theirs).norm() < 1e-3 * theirs.norm()
    assert not left(explanation) and attention_kernels(explanation) == training_kernels(hardware) + 1


@pytest.mark.parametrize("shares_keys", [False, True])
def test_training_reads_repeated_heads_in_place_and_layers_share_a_block_mask(hardware, shares_keys):
    def block(q, k, v, mask):
        k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        first = F.scaled_dot_product_attention(q, k, v, mask)
        return F.scaled_dot_product_attention(first, *((k, v) if shares_keys else (q, q)), mask)

    mask = torch.ones(2, 1, 72, 72, dtype=torch.bool, device=hardware).tril()
    args = *qkv(hardware, heads=(6, 2), lengths=(72, 72)), mask
    mask[1, 0, 70, 5:] = False
    ops = [kernel.ops for kernel in agrees(block, *args, options=OURS, tolerance=1e-4).kernels]
    assert ops.count(("block_flags",)) == 1
    assert any("sum" in own for own in ops) is shares_keys


def test_the_cpu_keeps_pytorch_s_kernel_and_says_why():
    op = "_scaled_dot_product_flash_attention_for_cpu"
    explanation = agrees(F.scaled_dot_product_attention, *qkv("cpu"), theirs=[op, f"{op}_backward"])
    assert all("faster" in fallback.reason for fallback in explanation.fallbacks)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_of_pytorch_s_gpu_kernels_can_be_replaced(backend):
    bias = torch.randn(1, 2, 72, 72, device="cuda", dtype=torch.float16, requires_grad=backend == "EFFICIENT_ATTENTION")
    args = *qkv("cuda", torch.float16, lengths=(72, 72), size=64), None if backend == "FLASH_ATTENTION" else bias
    ours, explanation = compiled(F.scaled_dot_product_attention, OURS)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        observe(ours, args)  # a CPU has no such kernel to validate it with, so this call runs in eager
        assert_alike(observe(ours, args), observe(F.scaled_dot_product_attention, args), 1e-2)
    assert attention_kernels(explanation) == training_kernels("cuda")


@pytest.mark.gpu
def test_sdpa_s_dropout_repeats_in_the_backward_pass():
    q, k, _ = qkv("cuda", torch.float16, lengths=(64, 64), size=64)
    v = torch.eye(64, device="cuda", dtype=torch.float16).repeat(2, 2, 1, 1).requires_grad_()
    ours, explanation = compiled(lambda *args: F.scaled_dot_product_attention(*args, dropout_p=0.25), OURS)
    weights, cotangent = ours(q, k, v), torch.randn_like(v)
    assert abs((weights == 0).float().mean() - 0.25) < 0.02 and not torch.equal(weights, ours(q, k, v))
    torch.testing.assert_close(torch.autograd.grad(weights, v, cotangent)[0], weights.mT @ cotangent, atol=5e-3, rtol=0)
    assert attention_kernels(explanation) >= 2


@pytest.mark.parametrize(
    ("arch", "queries", "is_trained", "want"),
    [(90, 1024, True, True), (90, 1, True, True), (80, 1024, False, False), (80, 1, False, True), (80, 1, True, False)],
)
def test_ours_is_chosen_on_hopper_and_elsewhere_only_for_decoding(monkeypatch, arch, queries, is_trained, want):
    monkeypatch.setattr("fusewright.backends.cuda.driver.target", lambda _: cuda_target(arch))
    q = TensorMetadata(torch.bfloat16, (1, 8, queries, 128), (), torch.device("cuda"))
    assert sdpa._is_faster(q, is_trained) is want


def added_mask(q, k, v, mask, bias):
    weights = torch.softmax(q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1]) + bias, dim=-1, dtype=torch.float32)
    return torch.matmul(F.dropout(weights.to(q.dtype), 0.1, training=False), v)


def filled_mask(q, k, v, mask, bias):
    return (0.25 * torch.bmm(q[0], k[0].mT)).masked_fill(~mask, -math.inf).softmax(-1).bmm(v[0])


def chosen_then_added(q, k, v, mask, bias):
    scores = torch.where(mask, q @ k.mT * bias[0, 0, 0].abs(), torch.finfo(q.dtype).min)
    scores += bias.clamp(-1, 1)
    return F.softmax(scores, -1) @ v


@pytest.mark.parametrize("function", [added_mask, filled_mask, chosen_then_added])
def test_a_written_out_attention_is_fused_on_request(hardware, function):
    mask = torch.rand(40, 56, device=hardware) < 0.7
    mask[7] = function is not chosen_then_added  # a row that is all filled weighs its keys alike
    args = *qkv(hardware, lengths=(40, 56)), mask, torch.randn(2, 40, 56, device=hardware, requires_grad=True)
    assert attention_kernels(agrees(function, *args, options=FUSED, theirs=None, tolerance=2e-4)) == 3


@pytest.mark.parametrize("function", [added_mask, filled_mask])
def test_a_wholly_masked_row_keeps_its_nan(hardware, function):
    mask = torch.ones(40, 40, dtype=torch.bool, device=hardware).tril(-1)
    args = *qkv(hardware, trained=False), mask, torch.where(mask, 0, -math.inf)
    assert function(*args)[..., 0, :].isnan().all() and not function(*args)[..., 1:, :].isnan().any()
    assert attention_kernels(agrees(function, *args, options=FUSED, theirs=None, tolerance=1e-4)) == 1


def returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def writes_between(q, k, v):
    scores = q @ k.mT
    q.mul_(2)
    return scores.softmax(-1) @ v


def activates_between(q, k, v):
    scores = q @ k.mT
    F.leaky_relu(q, 0.1, True)  # as nn.LeakyReLU(inplace=True) calls it
    return scores.softmax(-1) @ v


def shifts_between(q, k, v):
    bias = torch.arange(k.shape[-2]) % 4
    scores = q @ k.mT + bias
    bias <<= 1
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, None),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, FUSED),
        (returns_weights, FUSED),
        (writes_between, FUSED),
        (activates_between, FUSED),
        (shifts_between, FUSED),
    ],
    ids=["not asked", "other axis", "weights wanted", "operand written", "operand activated", "bias shifted"],
)
def test_what_is_left_written_out(function, options):
    assert not attention_kernels(
        agrees(function, *qkv("cpu", trained=False), options=options, theirs=None, tolerance=1e-4)
    )


@pytest.mark.parametrize("trained", [False, True])
def test_a_boolean_mask_skips_tiles(hardware, trained):
    """On a GPU cuDNN's fill is finite, so there a query with no keys has them all."""
    dtype, places = torch.float16 if hardware == "cuda" else torch.float32, torch.arange(300, device=hardware)
    mask = (places[:, None] >= places) & (places >= torch.tensor([0, 140], device=hardware).view(2, 1, 1, 1))
    args = *qkv(hardware, dtype, lengths=(300, 300), size=64, trained=trained), mask
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION if hardware == "cuda" else SDPBackend.FLASH_ATTENTION]):
        ours, explanation = compiled(F.scaled_dot_product_attention, OURS)
        observe(ours, args)
        got, want = observe(ours, args), observe(F.scaled_dot_product_attention, args)
    for name in want:
        mine, theirs = got[name].double(), want[name].double()
        assert (mine - theirs).norm() <= 5e-3 * theirs.norm(), name
    attending = (kernel for kernel in explanation.kernels if "attention" in kernel._pattern)
    assert all(any(buffer.dtype.name == "bool" for buffer in kernel._code.buffers) for kernel in attending)


@pytest.mark.parametrize("kind", ["learned bias", "repeated mask"])
def test_what_pytorch_would_write_out_is_one_kernel(hardware, kind):
    """Its own kernels need the keys of a mask side by side. On the CPU they take no bias that is learned."""
    if hardware == "cpu" and kind == "repeated mask":
        pytest.skip("the CPU's kernel takes that")
    dtype = torch.float16 if hardware == "cuda" else torch.float32
    table = torch.randn(40, 56, 2, device=hardware, dtype=dtype, requires_grad=kind == "learned bias")

    def block(q, k, v, table):
        mask = table.permute(2, 0, 1)[None] if table.requires_grad else (table[:, :1, 0] > -1).expand(2, 1, 40, 56)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.2)

    args = *qkv(hardware, dtype, lengths=(40, 56)), table
    explanation = agrees(block, *args, options=OURS, tolerance=1e-2 if hardware == "cuda" else 1e-4)
    assert attention_kernels(explanation) == training_kernels(hardware)
    with sdpa_kernel(SDPBackend.MATH):
        assert not attention_kernels(agrees(block, *args, options=OURS, tolerance=1e-2))
