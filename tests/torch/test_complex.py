"""Complex multiplication as RoPE uses it, against eager."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.torch.support import agrees

pytestmark = pytest.mark.usefixtures("fresh_torch")


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


def from_a_table(x, table):
    return rotated(x, table[2 : 2 + x.shape[1]].view(1, x.shape[1], 1, -1))


def by_position(x, table):
    return rotated(x, table[torch.arange(x.shape[1], device=x.device).flip(0)].unsqueeze(-2).conj())


def from_angles(x, table):
    angles = table.real[: x.shape[1]].mT.contiguous().mT
    return rotated(x, (torch.polar(torch.ones_like(angles), angles) * 1.5)[:, None])


def by_axes(x, table):
    first, second = table.to(torch.complex128).split([1, 3], dim=-1)
    rows = x.shape[1]
    return rotated(x, torch.cat([first[:1].expand(rows, -1), second[-rows:].flip(0)], -1)[:, None])


def checkpointed(x, table):
    return checkpoint(lambda x: from_a_table(x, table).sin(), x, use_reentrant=False)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float32, True)], ids=str)
@pytest.mark.parametrize("rope", [from_a_table, by_position, from_angles, by_axes, checkpointed])
@pytest.mark.sampled(4)
def test_rope_is_one_kernel_in_each_pass(rope, dtype, dynamic, hardware):
    x = torch.randn(2, 5, 3, 8, device=hardware, dtype=dtype, requires_grad=True)
    explanation = agrees(rope, x, torch.randn(9, 4, dtype=torch.complex64, device=hardware), dynamic=dynamic)
    assert rope is not from_a_table or len(explanation.kernels) == 2, explanation


def test_both_factors_get_gradients(hardware):
    def function(a, b):
        a, b = map(torch.view_as_complex, (a, b))
        product = a * b.conj() * (2 - 1j) - torch.complex(b.imag, b.real)
        return product.real * 2, product.imag.sum(0)

    agrees(function, *(torch.randn(*shape, 2, device=hardware, requires_grad=True) for shape in [(4, 3), (3,)]))


@pytest.mark.sampled(0)
def test_a_matmul_of_rotated_inputs_is_ours(hardware):
    x, turns = torch.randn(5, 8, device=hardware), torch.randn(5, 4, dtype=torch.complex64, device=hardware)
    agrees(lambda x, turns: x @ rotated(x, turns).mT, x, turns, options={"library_calls": False})


@pytest.mark.sampled(0)
def test_a_cpu_leaves_a_large_multiplication_to_pytorch():
    x, table = torch.randn(2, 300, 4, 64, requires_grad=True), torch.randn(400, 32, dtype=torch.complex64)
    agrees(from_a_table, x, table, theirs={"fusewright.complex_multiply"})
    agrees(from_a_table, x, table, options={"library_calls": False})


def between_transforms(x, w):
    spectrum = torch.fft.rfft(x)
    return spectrum.real.sin(), torch.fft.irfft(spectrum.mT.mul(w[:, None]).mT)


def complex_results(x, w):
    product = torch.view_as_complex(x.view(4, 4, 2)) * w[1:]
    return product, product[1].conj(), w[1:], product.abs()


def written(x, w):
    before = torch.view_as_real(w * w)
    w.mul_(torch.view_as_complex(x[:, :2])[0])
    return before, torch.view_as_real(w * 2)


@pytest.mark.parametrize("function", [between_transforms, complex_results, written])
@pytest.mark.parametrize("kind", ["plain", "conjugated", "trained"])
@pytest.mark.sampled(4)
def test_other_complex_ops_still_run_in_pytorch(function, kind, hardware):
    x, w = torch.randn(4, 8, device=hardware), torch.randn(5, dtype=torch.complex64, device=hardware)
    x.requires_grad_(kind == "trained"), w.requires_grad_(kind == "trained" and function is not written)
    agrees(lambda x, w: function(x, w.conj() if kind == "conjugated" else w), x, w, theirs=None)
