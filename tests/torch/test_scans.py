"""Scans in the torch.compile back end, against eager."""

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op

from tests.torch.support import agrees, compiled, left

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp"])
def test_values_and_gradients(name, dim, hardware):
    x = torch.randn(21, 44, dtype=torch.float64, device=hardware).round(decimals=1).requires_grad_()  # with zeros
    agrees(lambda x: getattr(x * 1.5, name)(dim), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
def test_extremes_have_eagers_indices(dtype, hardware):
    x = torch.randint(-2, 3, (12, 300), device=hardware).to(dtype)
    if dtype.is_floating_point:
        x[0, [7, 90]], x[1, 4], x[2, ::2], x[2, 1::2] = torch.nan, -torch.inf, 0.0, -0.0
    agrees(lambda x: (*x.cummax(1), *x.cummin(0), x.cummin(-1).values), x)


def test_the_gradient_of_an_extreme_goes_to_its_index(hardware):
    x = torch.randn(5, 90, device=hardware).round().requires_grad_()
    agrees(lambda x: x.cummax(1).values, x, theirs=None)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (2, 1)])
def test_tensors_with_one_step_or_none(shape, hardware):
    x = torch.randn(shape, device=hardware)
    agrees(lambda x: (x.cumsum(-1), x.cumprod(-1), x.logcumsumexp(-1), *x.cummax(-1)), x)


def test_the_backward_pass_of_a_sum_is_one_kernel(hardware):
    x = torch.randn(6, 200, device=hardware, requires_grad=True)
    explanation = agrees(lambda x: x.sin().cumsum(1), x)
    assert len(explanation.kernels) == 2


def scanned(combine, xs, dim):
    """PyTorch's function takes only a GPU's tensors, but its op takes any."""
    if xs[0].is_cuda:
        return associative_scan(combine, xs, dim, reverse=True)
    flipped = [x.movedim(dim, 0).flip(0) for x in xs]
    results = associative_scan_op(lambda *x: list(combine(x[: len(xs)], x[len(xs) :])), flipped, ())
    return [x.flip(0).movedim(0, dim) for x in results]


def segmented(left, right):
    return left[0] * right[0], torch.where(right[2], 0.0, left[1]) + right[1], left[2] | right[2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_associative_scan_is_one_kernel(dynamic, hardware):
    def function(a, b, starts):
        return scanned(segmented, (a.exp(), b, starts), 1)

    a, b = torch.randn(2, 3, 70, 8, device=hardware)
    ours, explanation = compiled(function, fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(ours(a / 9, b, a > 1), function(a / 9, b, a > 1), rtol=1e-4, atol=1e-5)
    assert not left(explanation) and len(explanation.kernels) == 1


def test_associative_scan_has_eagers_gradient(hardware):
    def function(x):
        return scanned(lambda a, b: (a[0] * b[0],), (x,), 0)[0]

    x = (torch.rand(12, 5, device=hardware) + 0.5).requires_grad_()
    ours, explanation = compiled(function, fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (ours, lambda x: x.flip(0).cumprod(0))))
    assert "associative_scan" not in left(explanation)


def test_a_function_that_we_lack_stays_in_pytorch(fresh_torch):
    def function(x):
        return associative_scan_op(lambda a, b: [a + b + 0 * torch.special.bessel_j0(b)], [x], ())[0]

    x = torch.randn(9, 2, 2)
    ours, explanation = compiled(function, fullgraph=True)
    torch.testing.assert_close(ours(x), function(x))
    assert "not one of our elementwise ops" in str(explanation)
    assert "its body runs in eager, one op at a time" in fresh_torch.pop()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradient_of_a_narrow_logcumsumexp_is_rounded_once(dtype, hardware):
    x, g = ((torch.randn(9, 40, device=hardware) * scale).to(dtype) for scale in (9, 1))
    wide = x.double().requires_grad_()
    (want,) = torch.autograd.grad(wide.logcumsumexp(1), wide, g.double())
    for function in (lambda x: x.logcumsumexp(1), lambda x: torch.logcumsumexp(input=x, dim=1)):
        y = compiled(function)[0](x.requires_grad_())
        assert y.dtype == dtype
        (got,) = torch.autograd.grad(y, x, g)
        torch.testing.assert_close(got.double(), want, rtol=torch.finfo(dtype).eps, atol=1e-4)
