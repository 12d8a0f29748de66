"""Matmuls and convolutions under torch.compile: ours against eager, and the choice between them."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.backends.cuda import driver
from fusewright.backends.cuda.targets import cuda_target
from fusewright.torch.metadata import TensorMetadata
from fusewright.torch.partition import library, matmul_ops
from fusewright.torch.partition.fusibility import Fusibility
from tests.torch.support import agrees, compiled

pytestmark = pytest.mark.usefixtures("fresh_torch")
OURS = {"options": {"library_calls": False}}


def randn(*shape, device, dtype=torch.float32, grad=True):
    return torch.randn(shape, device=device, dtype=dtype).requires_grad_(grad)


def test_a_layer_trains_in_our_kernels(hardware):
    args = [randn(*shape, device=hardware) for shape in ((2, 9, 16), (24, 16), (24,))]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # with AVX2, oneDNN's GELU gives +0 for -0
        explanation = agrees(lambda x, w, b: F.gelu(F.linear(x, w, b)), *args, **OURS)
    assert {"addmm", "gelu"} <= set(explanation.kernels[0].ops)


def test_scales_and_batches(hardware):
    def function(start, a, b):
        return torch.baddbmm(start, a, b, beta=0, alpha=0.5), torch.addmv(b[0, 0], b[0].T, a[0, 0], beta=2)

    start, a, b = (randn(*shape, device=hardware, grad=False) for shape in ((1, 5), (3, 4, 6), (3, 6, 5)))
    agrees(function, start * torch.nan, a, b, **OURS)


def test_int8(hardware):
    a, b = (torch.randint(-128, 128, shape, device=hardware, dtype=torch.int8) for shape in ((24, 40), (40, 16)))
    assert len(agrees(lambda a, b: torch._int_mm(a, b) + 1, a, b, **OURS).kernels) == 1


@pytest.mark.parametrize("transposed", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_convolutions_train(hardware, transposed):
    x = randn(2, 4, 7, 6, device=hardware, grad=False).contiguous(memory_format=torch.channels_last).requires_grad_()
    w, b = randn(4, 2, 3, 2, device=hardware), randn(4, device=hardware)
    options = {"stride": 2, "padding": 1, "groups": 2} | ({"output_padding": 1} if transposed else {})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        agrees(
            lambda x, w, b: (F.conv_transpose2d if transposed else F.conv2d)(x, w, b, **options).relu(), x, w, b, **OURS
        )


def test_a_transposed_convolution():
    x, w = randn(2, 4, 5, device="cpu", grad=False), randn(4, 3, 3, device="cpu", grad=False)
    agrees(lambda x, w: F.conv_transpose1d(x, w, stride=3, padding=1, output_padding=2), x, w, **OURS)


@pytest.mark.gpu
def test_float8():
    a, b = (randn(rows, 256, device="cuda", grad=False).to(torch.float8_e4m3fn) for rows in (48, 64))
    scales = torch.rand(48, 1, device="cuda"), torch.rand(1, 64, device="cuda")

    def function(a, b, *scales):
        return torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16).relu()

    ours, explanation = compiled(function, **OURS)
    ours(a, b, *scales)  # in eager, since the CPU cannot validate it
    torch.testing.assert_close(ours(a, b, *scales), function(a, b, *scales), rtol=2e-2, atol=2e-2)
    assert [kernel.ops for kernel in explanation.kernels] == [("scaled_mm", "relu")]


@pytest.mark.gpu
def test_tf32_follows_pytorch_s_setting(monkeypatch):
    a, b = randn(64, 64, device="cuda", grad=False), randn(64, 64, device="cuda", grad=False)
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        (kernel,) = agrees(torch.mm, a, b, tolerance=5e-2 if allowed else None, **OURS).kernels
        assert (".tf32.tf32" in kernel.source) == allowed


def test_explain_says_why_the_library_runs_it():
    explanation = agrees(lambda a: (a @ a).relu(), randn(8, 8, device="cpu", grad=False), theirs=["mm"])
    assert "library call" in explanation.fallbacks[0].reason


def gated(x, gate, up):
    return F.silu(x[None] @ gate) * (x[None] @ up)


LONG, SHORT = [(16384, 768), (768, 3072)], [(100, 768), (768, 3072)]


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "reason"),
    [
        (lambda x, w: F.gelu(x @ w), LONG, torch.bfloat16, None),
        (lambda x, w: F.gelu(x @ w), LONG, torch.float32, "would save only"),
        (lambda x, w: F.gelu(x @ w), SHORT, torch.bfloat16, "would save only"),
        (lambda x, w: F.gelu(x @ w), [(16, 8192), (8192, 1024)], torch.bfloat16, None),
        (torch.mm, LONG, torch.bfloat16, "no epilogue"),
        (lambda x, w: (x @ w).softmax(-1), LONG, torch.bfloat16, "no epilogue"),
        (lambda x, w: ((x @ w) * 2).softmax(-1), LONG, torch.bfloat16, "norm or softmax"),
        (
            lambda x, w: (y := (x @ w).float()) * y.square().mean(-1, True).rsqrt(),
            LONG,
            torch.bfloat16,
            "norm or softmax",
        ),
        (lambda x, w: (x @ w).float(), [(2048, 8192), (8192, 8192)], torch.bfloat16, None),
        (lambda x, w: F.conv2d(x, w, stride=2), [(128, 3, 224, 224), (64, 3, 7, 7)], torch.bfloat16, None),
        (torch.mm, [(16384, 768), (768, 50257)], torch.bfloat16, None),
        (gated, [*SHORT, SHORT[1]], torch.bfloat16, None),
        (lambda x, q, k: ((x @ q).relu(), (x @ k).relu()), [*SHORT, SHORT[1]], torch.bfloat16, "would save only"),
        (lambda x, w: F.conv2d(x, w).relu(), [(128, 64, 56, 56), (64, 64, 3, 3)], torch.bfloat16, None),
        (lambda x, w: F.conv2d(x, w).relu(), [(128, 512, 9, 9), (512, 512, 3, 3)], torch.bfloat16, "would save only"),
    ],
)
def test_the_choice_on_hopper(function, shapes, dtype, reason, monkeypatch):
    monkeypatch.setattr(driver, "target", lambda _: cuda_target(90))
    graph = make_fx(function)(*(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)).graph
    kinds = (*matmul_ops.MATMULS, *matmul_ops.CONVOLUTIONS)
    nodes = [node for node in graph.nodes if getattr(node.target, "overloadpacket", None) in kinds]

    def metadata(node):
        value = node.meta["val"]
        return TensorMetadata(value.dtype, tuple(value.shape), value.stride(), torch.device("cuda"))

    found = [library.why_library(node, Fusibility(metadata)) for node in nodes]
    assert len(found) == len(shapes) - 1
    assert all(why is None if reason is None else reason in why for why in found)


@pytest.mark.parametrize(
    ("function", "shapes", "is_amd", "is_ours"),
    [
        (torch.mm, LONG, True, True),
        (torch.mm, LONG, False, False),
        (lambda x, w: F.gelu(x @ w), LONG, False, True),
        (lambda x, w: F.gelu(x @ w), [(16, 768), (768, 3072)], False, True),
        (lambda x, w: F.gelu(x @ w), [(24, 768), (768, 3072)], True, False),
        (lambda x, w: F.gelu(x @ w), [(1024, 3072), (3072, 768)], True, False),
    ],
)
def test_the_choice_on_the_cpu(function, shapes, is_amd, is_ours, monkeypatch):
    monkeypatch.setattr(library.compiler, "is_amd", lambda: is_amd)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    graph = make_fx(function)(*(torch.empty(shape, device="meta") for shape in shapes)).graph
    (node,) = filter(matmul_ops.uses_template, graph.nodes)

    def metadata(node):
        value = node.meta["val"]
        return TensorMetadata(value.dtype, tuple(value.shape), value.stride(), torch.device("cpu"))

    assert (library.why_library(node, Fusibility(metadata)) is None) == is_ours


@pytest.mark.parametrize("empty", range(4))
@pytest.mark.parametrize("library_calls", [False, True])
def test_reshapes_around_an_empty_matmul(hardware, empty, library_calls):
    def function(x, w, other):
        return (x @ w).unflatten(-1, (2, w.shape[-1] // 2)).sin(), (x.mT.flatten(-2).view(x.shape) @ other).relu()

    batch, m, k, n = (0 if axis == empty else length for axis, length in enumerate((3, 4, 32, 16)))
    shapes = (2, batch, m, k), (2, batch, k, n), (k, n)
    args = [torch.randn(shape, device=hardware, requires_grad=True) for shape in shapes]
    agrees(function, *args, theirs=None, options={"library_calls": library_calls})
