"""Resizing, `grid_sample`, `unfold` and `fold` against eager, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusewright.torch.lowering.registry import Op
from fusewright.torch.partition import fusibility
from tests.torch.support import agrees, assert_alike, compiled, left, observe

pytestmark = pytest.mark.usefixtures("fresh_torch")


def randn(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


FILTERS = [{"mode": "nearest"}, {"mode": "nearest-exact"}]
FILTERS += [
    {"mode": mode, "align_corners": corners, "antialias": smooth}
    for smooth in (False, True)
    for mode in ("bilinear", "bicubic")
    for corners in (False, True)
]
RESIZES = {
    "doubled": ((5, 8), {"scale_factor": 2}),
    "up and down": ((7, 23), {"size": (17, 9)}),
    "by factors": ((9, 10), {"scale_factor": (0.6, 1.7)}),
    "far": ((3, 61), {"size": (40, 4)}),
    "from and to one": ((1, 6), {"size": (5, 1)}),
    "one axis": ((4, 3), {"size": (4, 48)}),
}


@pytest.mark.parametrize("case", RESIZES)
@pytest.mark.parametrize("options", FILTERS, ids=lambda options: "-".join(map(str, options.values())))
@pytest.mark.sampled(21)
def test_resizing(options, case, hardware):
    lengths, size = RESIZES[case]
    x = randn(2, 5, *lengths, device=hardware)
    if len(case) % 2:
        x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    agrees(lambda x: F.interpolate(x * 2, **size, **options).sin(), x)


@pytest.mark.parametrize("options", FILTERS[2:], ids=lambda options: "-".join(map(str, options.values())))
@pytest.mark.sampled(0)
def test_a_long_axis_is_as_exact_as_in_eager(options, hardware):
    """Positions near 1000 lose four of float32's digits, so float64 is the judge."""

    def function(x):
        return F.interpolate(x, size=(3, 1777), **options).sin()

    x = randn(2, 5, 2, 1001, device=hardware)
    ours, explanation = compiled(function, fullgraph=True)
    got, want = observe(ours, [x]), observe(function, [x])
    for name, truth in observe(function, [x.detach().double().requires_grad_()]).items():
        assert (got[name] - truth).norm() <= 1.5 * (want[name] - truth).norm(), name
    assert not left(explanation)


@pytest.mark.parametrize("options", FILTERS[::2], ids=lambda options: "-".join(map(str, options.values())))
@pytest.mark.parametrize("case", ["doubled", "far"])
@pytest.mark.sampled(10)
def test_resizing_with_a_gpu_s_plans(options, case, emulated_torch, monkeypatch):
    monkeypatch.setattr(fusibility, "Op", lambda dtypes, _, tf32: Op(dtypes, on_gpu=True))
    lengths, size = RESIZES[case]
    explanation = agrees(lambda x: F.interpolate(x, **size, **options), randn(2, 3, *lengths))
    assert not any("sort" in kernel.source for kernel in explanation.kernels)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.sampled(0)
def test_nearest_takes_eager_s_elements_at_every_size(mode, hardware):
    def function(x, like):
        return F.interpolate(x, size=like.shape, mode=mode)

    ours, explanation = compiled(function, dynamic=True, fullgraph=True)
    for old, new in torch.randint(4, 400, (150, 2)).tolist():
        args = randn(1, 1, old, device=hardware), torch.empty(new + (new == old))
        assert_alike(observe(ours, args), observe(function, args))
    assert not left(explanation)


@pytest.mark.parametrize("options", FILTERS[2::2], ids=lambda options: "-".join(map(str, options.values())))
@pytest.mark.sampled(0)
def test_a_dynamic_resize_follows_its_ratio(options, hardware):
    def function(x):
        return F.interpolate(x, size=(12, 10), **options)

    ours, explanation = compiled(function, dynamic=True, fullgraph=True)
    for lengths in [(7, 9), (8, 13), (6, 5), (50, 4), (12, 31)]:
        args = [randn(2, 3, *lengths, device=hardware)]
        assert_alike(observe(ours, args), observe(function, args))
    assert not left(explanation)


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"), reason="this PyTorch has no such mode")
@pytest.mark.sampled(0)
def test_lanczos():
    agrees(lambda x: F.interpolate(x, size=(17, 6), mode="lanczos", antialias=True), randn(2, 3, 7, 23))


@pytest.mark.sampled(0)
def test_nearest_takes_bytes(hardware):
    x = torch.randint(256, (2, 3, 7, 23), dtype=torch.uint8, device=hardware)
    agrees(lambda x: F.interpolate(x, size=(17, 6)), x)


@pytest.mark.sampled(0)
def test_integers_are_averaged_towards_zero():
    x = torch.randint(-50, 50, (2, 3, 7, 9))
    agrees(lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), x)


def test_an_infinite_gradient_reaches_only_the_inputs_that_were_read(hardware):
    def function(x):
        return F.interpolate(x, size=23, mode="linear")

    x, g = randn(1, 1, 10, device=hardware), torch.ones(1, 1, 23, device=hardware)
    g[..., 9] = math.inf
    got, want = (torch.autograd.grad(f(x), x, g) for f in (compiled(function)[0], function))
    torch.testing.assert_close(got, want)


def test_a_resize_that_eager_s_kernels_disagree_on_is_left_to_them(hardware):
    theirs = {"upsample_linear1d", "upsample_linear1d_backward"}
    agrees(lambda x: F.interpolate(x, scale_factor=1.1, mode="linear"), randn(2, 3, 6, device=hardware), theirs=theirs)


SAMPLINGS = [(2, mode) for mode in ("bilinear", "nearest", "bicubic")] + [(3, "bilinear"), (3, "nearest")]


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("rank", "mode"), SAMPLINGS)
@pytest.mark.sampled(16)
def test_grid_sample(rank, mode, padding, corners, hardware):
    def function(x, grid):
        return F.grid_sample(x, grid * 1.5, mode, padding, corners)

    x, grid = randn(2, 3, *(5, 7, 1)[:rank], device=hardware), randn(2, *(6, 4, 2)[:rank], rank, device=hardware)
    near(function, x, grid)


def near(function, *args):
    """As `agrees`, but a zero may have either sign, since eager's own kernels differ in that."""
    ours, explanation = compiled(function, {"library_calls": False}, fullgraph=True)
    torch.testing.assert_close(observe(ours, args), observe(function, args), rtol=2e-5, atol=2e-5, equal_nan=True)
    assert not left(explanation), explanation


@pytest.mark.sampled(0)
def test_grid_sample_with_a_gpu_s_plans(emulated_torch):
    near(lambda x, grid: F.grid_sample(x, grid, align_corners=False), randn(2, 8, 30, 40), randn(2, 9, 20, 2))


def test_a_gpu_leaves_grid_sample_s_gradient_to_pytorch(emulated_torch):
    def function(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    agrees(function, randn(1, 2, 4, 5), randn(1, 3, 3, 2).data / 9, theirs={"grid_sampler_2d_backward"})


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.sampled(3)
def test_points_that_are_not_finite(padding, hardware):
    grid = torch.tensor([[[[math.nan, 0.3], [0.1, math.inf], [-math.inf, 0.2], [0.4, -0.7]]]], device=hardware)
    near(lambda x, at: F.grid_sample(x, at, "bilinear", padding, False), randn(1, 2, 4, 5, device=hardware).data, grid)


@pytest.mark.parametrize(("size", "corners"), [((2, 3, 5, 6), False), ((2, 3, 4, 2, 3), True)])
@pytest.mark.sampled(0)
def test_a_spatial_transformer(size, corners, hardware):
    def function(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, x.shape, corners), align_corners=corners)

    theta = randn(2, len(size) - 2, len(size) - 1, device=hardware)
    near(function, randn(*size, device=hardware), theta)


WINDOWS = [
    {"kernel_size": 3, "padding": 1, "stride": 2},
    {"kernel_size": (2, 3), "stride": (2, 3), "padding": (1, 0)},
    {"kernel_size": (3, 2), "dilation": (2, 3), "stride": (2, 1), "padding": (0, 2)},
    {"kernel_size": (10, 1), "stride": (1, 3)},
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("options", WINDOWS, ids=str)
@pytest.mark.sampled(8)
def test_unfold_and_fold(options, dynamic, hardware):
    def function(x):
        columns = F.unfold(x, **options)
        return columns, F.fold(columns.sin(), x.shape[-2:], **options)

    for shape in [(2, 3, 13, 8), (3, 12, 11)]:
        agrees(function, randn(*shape, device=hardware), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("size", "step"), [(3, 2), (4, 4), (2, 5), (12, 1)])
@pytest.mark.sampled(8)
def test_a_tensor_s_unfold(size, step, dynamic, hardware):
    agrees(lambda x: x.unfold(1, size, step).sin(), randn(2, 15, 3, device=hardware), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(2)
def test_global_pooling_of_a_channels_last_tensor(dynamic, hardware):
    x = randn(2, 4, 3, 5, device=hardware)
    agrees(lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2) * 2, 1).sin(), x, dynamic=dynamic)


@pytest.mark.parametrize("strides", [(1, 2, 6), (4, 8, 1), (1, 1, 2), (2, 4, 1)], ids=str)
@pytest.mark.sampled(4)
def test_the_gradient_of_as_strided(strides, hardware):
    agrees(
        lambda x: (x * 2).as_strided((2, 3, 4), strides).sin(),
        randn(6, 4, device=hardware).mT.data.requires_grad_(),
        theirs=None,
    )
