"""Special functions, distances and the other less common ops under torch.compile."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from torch import special

from fusewright.ops import special as fw_special
from fusewright.ops.trace import operation
from tests.support import call, check
from tests.torch.support import agrees, assert_alike, compiled, left, observe

pytestmark = pytest.mark.usefixtures("fresh_torch")
aten = torch.ops.aten
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.0, -3.0, 1e-30, 80.0, -104.0, 1e30, -1e30, math.inf, -math.inf, math.nan]


def positive(rng):
    return np.concatenate([rng.uniform(0, 30, 500), 10 ** rng.uniform(-5, 6, 500)])


def off_the_poles(rng):
    return np.concatenate([positive(rng)[::2], rng.uniform(0.01, 0.99, 500) - rng.integers(1, 30, 500)])


def either_sign(rng):
    return np.concatenate([rng.uniform(-9, 30, 500), 10 ** rng.uniform(-20, 1.9, 500)])


def probabilities(rng):
    return np.concatenate([rng.uniform(0, 1, 400), 10 ** rng.uniform(-37, 0, 300), 1 - 10 ** rng.uniform(-7, 0, 300)])


#: Ours, SciPy's, the operands, and the size below which the error is absolute, as it must be near a root.
SPECIAL = {
    "lgamma": (fw_special.lgamma, scipy.special.gammaln, off_the_poles, 1),
    "digamma": (partial(fw_special.polygamma, 0), scipy.special.digamma, off_the_poles, 2),
    "trigamma": (partial(fw_special.polygamma, 1), partial(scipy.special.polygamma, 1), off_the_poles, 0),
    "order 2": (partial(fw_special.polygamma, 2), partial(scipy.special.polygamma, 2), off_the_poles, 1),
    "order 5": (partial(fw_special.polygamma, 5), partial(scipy.special.polygamma, 5), off_the_poles, 0),
    "erfinv": (fw_special.erfinv, scipy.special.erfinv, probabilities, 0),
    "ndtri": (fw_special.ndtri, scipy.special.ndtri, probabilities, 0),
    "erfcx": (fw_special.erfcx, scipy.special.erfcx, either_sign, 0),
    "log_ndtr": (lambda x: fw_special.log_ndtr(-x), lambda x: scipy.special.log_ndtr(-x), either_sign, 0.01),
    "i0e": (partial(fw_special.scaled_bessel_i, 0), scipy.special.i0e, either_sign, 0),
    "i1e": (partial(fw_special.scaled_bessel_i, 1), scipy.special.i1e, off_the_poles, 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.sampled(6)
def test_special_functions_are_near_scipy_s(device, name, dtype):
    function, oracle, draw, floor = SPECIAL[name]
    x = draw(np.random.default_rng(0)).astype(dtype)
    got, want = call(device, operation(lambda x: function(x)), x), oracle(x.astype(np.float64))
    error = abs(got - want) / np.maximum(abs(want), max(floor, 1e-30))
    assert error.max() < (2e-6 if dtype is np.float32 else 1e-12), x[error.argmax()]


@pytest.mark.sampled(2)
def test_the_references_of_lgamma_and_gcd_admit_the_kernels(device):
    def function(x, y, i):
        return fw_special.lgamma(x), fw_special.lgamma(y), operation(fw_special.gcd)(i, i * i + 6)

    x = np.concatenate([np.linspace(-9, 7, 4001), EDGES])
    check(device, function, x, x.astype(np.float32), np.arange(-128, 128, dtype=np.int8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.sampled(2)
def test_poles_zeros_infinities_and_nans(dtype):
    """Only on the CPU, since on a GPU eager compiles most of these kernels when they are first called."""
    names = ["gammaln", "digamma", "erfinv", "ndtri", "erfcx", "log_ndtr", "i0", "i0e", "i1", "i1e"]
    functions = [getattr(special, name) for name in (*names, "spherical_bessel_j0")]

    def function(x, tiny):
        return [f(x) for f in functions], x.abs().polygamma(1), x.polygamma(2), x.polygamma(5), x.frexp(), tiny.frexp()

    tiny = torch.randn(16, dtype=dtype) * (torch.finfo(dtype).tiny / 100)
    agrees(function, torch.tensor(EDGES, dtype=dtype), tiny, tolerance=2e-6)


def unpooled(x, y):
    return F.max_unpool2d(*F.max_pool2d(x[None], 2, return_indices=True), 2, output_size=x.shape) * y


def margin_losses(x, y):
    target, weight = y.argmax(1), y[0].detach()
    options = [(1, 1.0, None, "mean"), (2, 0.3, weight, "none"), (1, 2.0, weight, "sum")]
    return [F.multi_margin_loss(x, target, p, margin, w, reduction=how) for p, margin, w, how in options]


def with_nans(x, y):
    return x.where(y < 0.5, math.nan)


def distances_of_nans(x, y):
    x = with_nans(x, y - 1).detach()
    return [(torch.cdist(x, y.detach(), p), F.pdist(x, p)) for p in (0, 1, math.inf)]


def integers(x, dtype=torch.int64):
    return (x * 20).long().to(dtype)


#: Functions of two random matrices of one shape.
PROGRAMS = {
    "gamma": lambda x, y: (x.exp().lgamma(), (y * y + 1).digamma(), (x.abs() + 2).mvlgamma(3)),
    "inverses": lambda x, y: ((x.tanh() * 0.9).erfinv(), special.ndtri(y.sigmoid()), special.log_ndtr(x)),
    "norms": lambda x, y: (F.pairwise_distance(x, y), x.dist(y[0], 3), x.renorm(2, 0, 2.5), y.renorm(1, -1, 6)),
    "weight norm": lambda x, y: (torch._weight_norm(x, y[:, :1], 0), torch._weight_norm(x, y[:1], 1)),
    "cdist": lambda x, y: [torch.cdist(x, torch.stack([y, x])[:, 1:], p) for p in (0, 1, 1.5, 2, 3, math.inf)],
    "pdist": lambda x, y: [F.pdist(x, p) for p in (1, 2, 2.5, math.inf)],
    "NaN distances": distances_of_nans,
    "products": lambda x, y: (x[:, :3].cross(y[:1, 1:4], dim=1), x[0].vdot(y[1]), x.ldexp(y)),
    "addr": lambda x, y: [x.addr(y[:, 0].detach(), y[0].detach(), beta=beta, alpha=0.7) for beta in (0, -1.5)],
    "masked_scatter": lambda x, y: (
        x.masked_scatter(y > 0, y.T),
        x.masked_scatter((y[:, :1] > 0).expand_as(x), y),
        x[0].masked_scatter(y[0] > 0, y),
        x.masked_scatter(y[0, 0] > 0, y),
    ),
    "indices": lambda x, y: (
        [f(*x.shape, k, device=x.device) for f in (torch.tril_indices, torch.triu_indices) for k in (-30, -2, 1, 8)],
        [torch.nonzero_static(x > 0.5, size=size, fill_value=-3) for size in (4, 200)],
    ),
    "isin": lambda x, y: (
        torch.isin(integers(x), integers(y[0])),
        torch.isin(with_nans(x * 20, y).round(), with_nans(y * 20, x).round().repeat(2, 1), invert=True),
        torch.isin(integers(x), 3),
        torch.isin(x, y[:0]),
    ),
    "nanmedian": lambda x, y: (with_nans(x, y).nanmedian(), with_nans(x, y).nanmedian(0, True), x.nanmedian(1)),
    "gcd": lambda x, y: [
        f(integers(x, t), integers(y, t))
        for f in (torch.gcd, torch.lcm)
        for t in (torch.int64, torch.int16, torch.uint8)
    ],
    "assembly": lambda x, y: (
        torch.block_diag(x, y[0], x[0, 0], y[:0], y.T),
        x.detach().narrow_copy(1, -3, 2),
        torch._chunk_cat([x.detach(), y[:, 0].detach()], 0, 4),
    ),
    "spaces": lambda x, y: (
        torch.logspace(-2, 1.3, x.shape[1], base=3.0, device=x.device),
        torch.linspace(x[0, 0].detach(), y[0, 0].detach(), x.shape[0], device=x.device),
    ),
    "masked indexing": lambda x, y: aten._unsafe_masked_index(x, y[:, :1] > 0, [integers(y[:, 0]) // 3], 2.0),
    "one_hot": lambda x, y: F.one_hot(y.argmax(1), x.shape[1]) * x,
    "max_unpool": unpooled,
    "margin losses": margin_losses,
}


def assert_agrees_for_each(function, shapes, device, **settings):
    ours, explanation = compiled(function, fullgraph=True, **settings)
    for shape in shapes:
        args = [torch.randn(shape, device=device, requires_grad=True) for _ in range(2)]
        assert_alike(observe(ours, args), observe(function, args))
    assert not left(explanation), explanation


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(4)
def test_programs_and_their_gradients(hardware, name):
    assert_agrees_for_each(PROGRAMS[name], [(9, 7)] * 2, hardware)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(10)
def test_sizes_may_change(hardware, name):
    assert_agrees_for_each(PROGRAMS[name], [(9, 7), (13, 6), (10, 17)], hardware, dynamic=True)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(10)
def test_programs_on_the_emulator(emulated_torch, name):
    assert_agrees_for_each(PROGRAMS[name], [(9, 7)], "cpu")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_gcd_and_lcm_of_all_bytes(hardware, dtype):
    x = torch.arange(256, device=hardware).to(dtype)
    agrees(lambda x: (x.gcd(x[:, None]), x.lcm(x[:, None])), x)


@pytest.mark.sampled(0)
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)], ids=str)
def test_empty_tensors_and_single_elements(hardware, shape):
    def function(x, y):
        distances = torch.cdist(x, y, 1), F.pdist(x.detach()), x.dist(y), F.pairwise_distance(x, y), x.renorm(2, 0, 0.1)
        indices = torch.tril_indices(*x.shape, device=x.device), torch.nonzero_static(x, size=2), torch.isin(x, y)
        return distances, indices, x.masked_scatter(y < 9, y), torch.block_diag(x, y), x.digamma(), x.nanmedian()

    agrees(function, *(torch.rand(shape, device=hardware, requires_grad=True) for _ in range(2)), theirs=None)


BAD_VALUES = {
    "one_hot": lambda x, i: F.one_hot(i, 4) * x,
    "masked_scatter": lambda x, i: x.masked_scatter(i[:, None] > 0, x[0]),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:, :1], i[:, None], 2),
}


@pytest.mark.parametrize("name", BAD_VALUES)
@pytest.mark.sampled(2)
def test_a_bad_value_raises_eager_s_error_in_a_warm_kernel(name):
    ours, explanation = compiled(BAD_VALUES[name], fullgraph=True)
    for indices in ([0, 1, 0], [0, 1, 0], [0, 1, 9], [1, 0, 0]):
        args = [torch.randn(3, 4, requires_grad=True), torch.tensor(indices)]
        want, got = observe(BAD_VALUES[name], args), observe(ours, args)
        assert isinstance(want, Exception) == (9 in indices)
        assert_alike(got, want)
    assert not left(explanation), explanation
