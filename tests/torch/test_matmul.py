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


def float8_scales(recipe, lines, is_b, is_v2):
    """Scales for `lines` rows of A or columns of B, in the layout that the op wants. K has 8 blocks, or for v2 6."""
    if recipe == "TensorWise":
        return torch.rand((), device="cuda") + 0.5
    if recipe == "RowWise":
        return torch.rand((1, lines) if is_b else (lines, 1), device="cuda")
    if recipe == "BlockWise1x128":
        scales = torch.rand(6 if is_v2 else 8, lines, device="cuda")
        return scales if is_b and not is_v2 else scales.T
    scales = torch.rand(lines // 128, 8, device="cuda")
    return scales.T if is_v2 or is_b else scales


@pytest.mark.gpu
@pytest.mark.parametrize("is_v2", [False, True])
@pytest.mark.parametrize(
    "recipes",
    [
        "TensorWise TensorWise", "RowWise RowWise", "TensorWise TensorWise fast", "BlockWise1x128 BlockWise128x128",
        "BlockWise1x128 BlockWise1x128", "BlockWise128x128 BlockWise1x128",
    ],
)  # fmt: skip
def test_float8(recipes, is_v2):
    of_a, of_b, *fast = recipes.split()
    kinds, depth = [getattr(F.ScalingType, name).value for name in (of_a, of_b)], 768 if is_v2 else 1024

    def function(a, b, first, second):
        if not is_v2:
            return torch._scaled_mm(a, b.T, first, second, out_dtype=torch.bfloat16, use_fast_accum=bool(fast)).relu()
        scales = [first], [kinds[0]], [0], [second], [kinds[1]], [0]
        return torch.ops.aten._scaled_mm_v2(a, b.T, *scales, None, torch.bfloat16, [], bool(fast)).relu()

    ours, explanation = compiled(function, **OURS)
    for _ in range(3):  # the first call runs in eager, since the CPU cannot validate it
        a, b = (randn(rows, depth, device="cuda", grad=False).to(torch.float8_e4m3fn) for rows in (256, 384))
        args = a, b, float8_scales(of_a, 256, False, is_v2), float8_scales(of_b, 384, True, is_v2)
        torch.testing.assert_close(ours(*args), function(*args), rtol=2e-2, atol=5e-2)
    assert [kernel.ops for kernel in explanation.kernels] == [("scaled_mm_v2" if is_v2 else "scaled_mm", "relu")]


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


LONG = [(16384, 768), (768, 3072)]


def conv_backward(x, w):
    geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    return torch.ops.aten.convolution_backward(x, x, w, None, *geometry, [True, True, False])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, LONG),
        (torch.bmm, [(12, 49, 32), (12, 32, 49)]),
        (lambda x, w: F.conv2d(x, w, groups=4), [(8, 64, 9, 9), (64, 16, 3, 3)]),
        (F.conv_transpose1d, [(8, 64, 90), (64, 16, 3)]),
        (conv_backward, [(8, 64, 9, 9), (64, 64, 3, 3)]),
    ],
)
def test_our_kernel_is_chosen_on_hopper_but_not_for_float64(function, shapes, monkeypatch):
    def reason(arch, dtype, is_asked_for=False):
        monkeypatch.setattr(driver, "target", lambda _: cuda_target(arch))
        graph = make_fx(function)(*(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)).graph
        (node,) = filter(matmul_ops.uses_template, graph.nodes)
        return library.why_library(node, Fusibility(metadata), is_asked_for)

    def metadata(node):
        value = node.meta["val"]
        return TensorMetadata(value.dtype, tuple(value.shape), value.stride(), torch.device("cuda"))

    assert reason(90, torch.bfloat16) is None and reason(90, torch.float32) is None
    assert "asks for" in reason(90, torch.bfloat16, is_asked_for=True)
    assert "is faster" in reason(80, torch.bfloat16) and "is faster" in reason(90, torch.float64)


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
