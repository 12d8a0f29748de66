"""Users' own Triton kernels run between our kernels."""

import pytest
import torch

from tests.torch.support import agrees, assert_alike, compiled, left, observe

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore")]
KERNEL, BLOCK = {"triton_kernel_wrapper_functional"}, 128


@triton.jit
def multiply_kernel(x, y, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    tl.store(out + places, tl.load(x + places, mask=inside) * tl.load(y + places, mask=inside), mask=inside)


@triton.autotune(configs=[triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256}, num_warps=8)], key=["count"])
@triton.jit
def square_kernel(x, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    value = tl.load(x + places, mask=inside)
    tl.store(out + places, value * value, mask=inside)


@triton.jit
def accumulate_kernel(total, x, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    tl.store(total + places, tl.load(total + places, mask=inside) + tl.load(x + places, mask=inside), mask=inside)


@triton.jit
def row_sum_kernel(x, out, columns, row_stride, column_stride, BLOCK: tl.constexpr):
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + places * column_stride, mask=places < columns, other=0.0)
    tl.store(out + row, tl.sum(values, axis=0))


def grid(x):
    return ((x.numel() + BLOCK - 1) // BLOCK,)


def multiply(x, y):
    out = torch.empty_like(x)
    multiply_kernel[grid(x)](x, y, out, x.numel(), BLOCK=BLOCK)
    return out


def square(x):
    out, count = torch.empty_like(x), x.numel()
    square_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, count)
    return out


def accumulate(total, x):
    accumulate_kernel[grid(x)](total, x, x.numel(), BLOCK=BLOCK)


@torch.library.triton_op("fusewright_tests::multiply", mutates_args=())
def multiply_op(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x, y = x.contiguous(), y.contiguous()
    out = torch.empty_like(x)
    torch.library.wrap_triton(multiply_kernel)[grid(x)](x, y, out, x.numel(), BLOCK=BLOCK)
    return out


def save_operands(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


multiply_op.register_autograd(
    lambda ctx, grad: tuple(multiply_op(grad, x) for x in reversed(ctx.saved_tensors)), setup_context=save_operands
)


def randn(*shape, grad=False):
    return torch.randn(shape, device="cuda", requires_grad=grad)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kernel", [lambda x: multiply(x, x), square], ids=["plain", "autotuned"])
def test_a_kernel_between_fused_ops(kernel, dynamic):
    ours, explanation = compiled(lambda x: kernel(x.sin() + 1).cos() * 2, fullgraph=True, dynamic=dynamic)
    for rows in (7, 300) if dynamic else (7, 7):
        x = randn(rows, 33)
        torch.testing.assert_close(ours(x), (x.sin() + 1).square().cos() * 2)
    assert left(explanation) == KERNEL and len(explanation.kernels) == 2
    assert all("Triton" in fallback.reason for fallback in explanation.fallbacks)


def test_a_kernel_gets_the_strides_that_the_program_gave_it():
    def function(x):
        y = (x.T * 2)[1:]
        out = y.new_empty(len(y))
        row_sum_kernel[(len(y),)](y, out, y.shape[1], y.stride(0), y.stride(1), BLOCK=BLOCK)
        return out + 1

    agrees(function, randn(50, 9), theirs=KERNEL)


def test_a_kernel_writes_an_input_and_an_intermediate():
    def function(total, x):
        before, own = total * 2, x.cos()
        accumulate(total, x.sin())
        accumulate(own, total)
        return before + total, own.exp(), x.cos()

    agrees(function, randn(5, 70), randn(5, 70), theirs=KERNEL)


def test_a_triton_op_has_its_own_backward_pass():
    ours, explanation = compiled(lambda x, y: multiply_op(x.sin(), y + 1).tanh(), fullgraph=True)
    args = randn(9, 40, grad=True), randn(9, 40, grad=True)
    assert_alike(observe(ours, args), observe(lambda x, y: (x.sin() * (y + 1)).tanh(), args))
    assert left(explanation) == KERNEL and len(explanation.fallbacks) == 3


def test_kernels_are_replayed_in_a_cuda_graph(monkeypatch):
    def function(total, x):
        accumulate(total, square(x.sin()))
        return multiply(total, x + 1).cos()

    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(None), replay(graph))[1])
    ours = torch.compile(function, backend="fusewright", mode="reduce-overhead", fullgraph=True)
    total, x = randn(6, 50), randn(6, 50)
    want = total.clone()
    for _ in range(6):
        want += x.normal_().sin().square()
        torch.testing.assert_close((ours(total, x), total), ((want * (x + 1)).cos(), want), rtol=1e-4, atol=1e-4)
    assert replays
