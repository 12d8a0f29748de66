"""What the back end stores between its kernels, where no caller can see it."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.torch.support import agrees, compiled, trained

pytestmark = pytest.mark.usefixtures("fresh_torch")

POOLS = {
    "overlapping": lambda x: F.max_pool2d(x, 3, 2, 1),
    "dilated": lambda x: F.max_pool2d(x, 2, 1, 1, dilation=2),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, (4, 5)),
    "with indices": lambda x: F.max_pool2d(x, 2, ceil_mode=True, return_indices=True),
    "3d": lambda x: F.max_pool3d(x, 2, 1),
}


def saved_by(function, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(function)[0](*args)
    return saved


@pytest.mark.parametrize(
    ("name", "channels_last"),
    [("overlapping", True), ("dilated", True), ("adaptive", False), ("with indices", False), ("3d", False)],
)
@pytest.mark.sampled(2)
def test_a_max_pool_breaks_ties_as_eager_does(name, channels_last, hardware):
    x = torch.randint(-2, 3, (2, 8, 9, 10), device=hardware).float()
    x[0, :, 3:5, 4] = math.nan
    if channels_last:  # with this layout, eager's GPU kernel gives a window of -inf an index outside it
        x = x.contiguous(memory_format=torch.channels_last)
    else:
        x[x == -2] = -math.inf
    agrees(POOLS[name], x.requires_grad_())


@pytest.mark.parametrize(("side", "dtype"), [(181, torch.int16), (182, torch.int32)])
def test_a_max_pool_saves_only_narrow_indices(side, dtype, hardware):
    x = torch.randn(1, 2, side, side, device=hardware, requires_grad=True)
    assert [x.dtype for x in saved_by(POOLS["overlapping"], x)] == [dtype if hardware == "cuda" else torch.int32]
    agrees(POOLS["overlapping"], x)


def test_a_relu_between_a_norm_and_a_pool_is_not_saved(hardware):
    norm = trained(torch.nn.BatchNorm2d(8, device=hardware))

    def stem(x):
        return F.max_pool2d(F.relu(norm(x), inplace=True), 3, 2, 1)

    x = torch.randn(4, 8, 10, 10, device=hardware).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert [kept.data_ptr() for kept in saved_by(stem, x) if kept.shape == x.shape] == [x.data_ptr()]
    agrees(stem, x)


@pytest.mark.parametrize("returns_stream", [False, True])
@pytest.mark.usefixtures("emulated_torch")
def test_a_transposed_residual_stream_gets_rows_unless_it_is_returned(returns_stream):
    def layers(x, positions, w):
        x = x.mT + positions
        for _ in range(2):
            x = x + F.layer_norm(x, (136,)) @ w
        return F.layer_norm(x, (136,)), x if returns_stream else None

    args = torch.randn(2, 136, 72), torch.randn(72, 136), torch.randn(136, 136) / 12
    explanation = agrees(layers, *(x.half() for x in args), options={"library_calls": False}, tolerance=1e-2)
    patterns = [kernel._pattern for kernel in explanation.kernels if "matmul" not in kernel._pattern]
    assert any("columns" in pattern for pattern in patterns[1:]) is returns_stream, patterns


@pytest.mark.usefixtures("emulated_torch")
def test_a_matmul_stores_its_piece_in_the_order_of_the_concatenation():
    def joined(a, b, other):
        return torch.stack([(a @ b).mT, other], 2)

    args = torch.randn(6, 32, 49), torch.randn(6, 49, 49), torch.randn(6, 49, 32)
    explanation = agrees(joined, *args, options={"library_calls": False}, tolerance=1e-4)
    assert {buffer.strides[-1] for buffer in explanation.kernels[-1]._code.buffers} == {1}


def test_a_norm_saves_its_input_before_it_is_widened(hardware):
    def layer(x, w):
        h = x @ w + x @ w.T + x.flip(0) @ w
        return h + F.layer_norm(h.float(), (32,)).to(x.dtype) @ w

    x, w = (torch.randn(*n, 32, device=hardware).div(6).bfloat16().requires_grad_() for n in [(4, 60), (32,)])
    assert {kept.dtype for kept in saved_by(layer, x, w) if kept.shape == x.shape} == {torch.bfloat16}
    agrees(layer, x, w, theirs=None, tolerance=5e-2)
