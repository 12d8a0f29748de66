"""Depthwise convolutions and those with narrow groups, against PyTorch's in float64."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.schedule import Fusion
from fusewright.templates.convolution import grouped_config, sliding_config
from tests.support import HAS_NVRTC, bfloat16, call, compile_for_cuda, fuzz_seeds, integers, normal, plan
from tests.templates.matmul_support import assert_product, laid_out, operand, wide
from tests.templates.test_conv import expected, stored
from tests.torch.support import compiled

half, single = np.float16, np.float32
#: The input's shape, the weight's, the dtype, whether channels lie last in memory, and the options besides `groups`.
CASES = {
    "3x3": ((2, 20, 9, 14), (20, 1, 3, 3), bfloat16, True, {"padding": 1}),
    "groups of 24": ((3, 48, 7, 7), (48, 24, 3, 3), half, True, {"padding": 1}),
    "strided": ((2, 12, 11, 9), (12, 1, 3, 5), half, True, {"stride": (2, 3), "padding": ((0, 2), (1, 0))}),
    "packed and strided": ((2, 24, 9, 10), (24, 4, 3, 3), bfloat16, True, {"stride": 2, "padding": 1}),
    "causal": ((3, 5, 48), (5, 1, 4), bfloat16, False, {"padding": ((3, 0),)}),
    "channels first": ((2, 16, 6, 8), (32, 8, 3, 2), single, False, {"padding": 2, "dilation": (2, 1)}),
    "7x7": ((2, 6, 9, 9), (6, 1, 7, 7), single, True, {"padding": 3}),
    "multiplier": ((2, 3, 8, 16), (6, 1, 3, 3), half, False, {"padding": 1}),
    "dilated": ((1, 8, 15, 17), (8, 1, 3, 3), half, True, {"padding": 4, "dilation": 4}),
    "dilated along time": ((2, 3, 64), (3, 1, 3), half, False, {"padding": 16, "dilation": 16}),
    "strided and dilated": ((2, 4, 19, 9), (4, 1, 3, 3), half, True, {"stride": 2, "dilation": (2, 3)}),
    "lengths that differ": ((2, 12, 9), (12, 1, 3), bfloat16, True, {"padding": 5, "dilation": 2}),
    "31 taps": ((3, 6, 40), (6, 1, 31), bfloat16, True, {"padding": 15}),
    "row by row": ((1, 4, 12, 11), (4, 1, 17, 15), half, True, {"padding": 8, "stride": (2, 1)}),
    "padded groups": ((2, 9, 6, 5), (15, 3, 2, 3), half, True, {"padding": 1}),
    "stride beyond the taps": ((2, 16, 9), (16, 8, 2), half, True, {"stride": 3}),
}


@pytest.fixture(autouse=True)
def few_blocks(monkeypatch):
    """Small arrays would give each thread one step of one strip, and each block one tile. Large ones give them many."""
    sliding, grouped = sliding_config.sliding_tiles, grouped_config.grouped_tiles

    def with_few(tile):
        return tile._replace(parts=min(tile.parts, 2))

    def with_long_strips(*args):
        return [
            with_few(x)._replace(chunks=min(x.chunks, 2), strip_threads=min(x.strip_threads, 3)) for x in sliding(*args)
        ]

    def with_short_tiles(*args):
        return [
            with_few(tile)._replace(rows=min(tile.rows, 3), columns=min(tile.columns, 6)) for tile in grouped(*args)
        ]

    monkeypatch.setattr(sliding_config, "sliding_tiles", with_long_strips)
    monkeypatch.setattr(grouped_config, "grouped_tiles", with_short_tiles)


@pytest.fixture
def gpu(machine):
    if machine == "cpu":
        pytest.skip("the CPU has no direct convolution")
    return machine


def share_out(gpu, number, thorough, paths=2):
    if not (thorough or gpu == "cuda" or number % paths == gpu.share % paths):
        pytest.skip("another path takes this case, unless the run is thorough")


def direct_kernels(device, function, *args):
    kernels = plan(device, function, *args).kernels
    return [kernel for kernel in kernels if kernel._pattern.startswith(("depthwise", "grouped"))]


def all_three(**options):
    def function(x, w, g):
        gradients = fw.conv_data_gradient(g, w, x.shape, **options), fw.conv_weight_gradient(g, x, w.shape, **options)
        return fw.conv(x, w, **options), *gradients

    return fw.jit(function)


def assert_all_three(device, function, x, w, g, options):
    def results(*arrays):
        x, w, g = (item.copy() for item in arrays)  # PyTorch's own gradients fail on some strides
        return [*expected(x, w, **options), *expected(x, w, g, **options)]

    sizes = results(*(abs(wide(item)) for item in (x, w, g)))
    for found, want, size in zip(call(device, function, x, w, g), results(x, w, g), sizes, strict=True):
        assert_product(found, want, size)


def operands(x_shape, w_shape, dtype, last, options):
    options = {**options, "groups": x_shape[1] // w_shape[1]}
    x, w = stored(operand(*x_shape, dtype=dtype), last), stored(operand(*w_shape, dtype=dtype), last)
    return x, w, stored(operand(*expected(x, w, **options)[0].shape, dtype=dtype, seed=1), last), options


@pytest.mark.parametrize("case", CASES)
def test_the_convolution_and_both_gradients_are_direct(gpu, case, thorough):
    share_out(gpu, list(CASES).index(case) // 2 + 1, thorough, paths=3)
    *arrays, options = operands(*CASES[case])
    function = all_three(**options)
    assert len(direct_kernels(gpu, function, *arrays)) == 3
    assert_all_three(gpu, function, *arrays, options)


def random_case(seed):
    rng = random.Random(seed)
    terms, filters = rng.choice(
        [*[(1, 1)] * 6, (1, 2), (1, 3), (2, 1), (2, 2), (4, 4), (3, 5), (12, 12), (16, 8), (32, 32)]
    )
    groups, axes = rng.choice([2, 3, 4, 8, 12, 37] if terms == 1 else [2, 3, 4, 8]), range(rng.choice([1, 2, 2, 2]))
    taps = [rng.choice([1, 2, 3, 3, 3, 4, 5, 7]) for _ in axes]
    strides, dilations = ([rng.choice([1, 1, 1, 2, 3, last]) for _ in axes] for last in (2, 9))
    reaches = [(count - 1) * gap for count, gap in zip(taps, dilations, strict=True)]
    padding = [rng.choice([(n // 2, n // 2), (n, 0), (rng.randrange(4), rng.randrange(4))]) for n in reaches]
    lengths = [
        max(rng.choice([8, 14, rng.randrange(1, 24)]), n + 1 - sum(p)) for n, p in zip(reaches, padding, strict=True)
    ]
    options = {"stride": tuple(strides), "dilation": tuple(dilations), "padding": tuple(padding)}
    shapes = (rng.randrange(1, 4), groups * terms, *lengths), (groups * filters, terms, *taps)
    return *shapes, rng.choice([half, bfloat16, single]), rng.random() < 0.6, options


def test_random_convolutions(gpu, request, thorough):
    for seed in fuzz_seeds(request, 60 if thorough else 1):
        *arrays, options = operands(*random_case(seed * 8 + gpu.share))
        assert_all_three(gpu, all_three(**options), *arrays, options)


@pytest.mark.parametrize("width", [1, pytest.param(8, marks=pytest.mark.sampled(4))])
def test_sizes_may_change_between_calls(width):
    function = all_three(padding=1, groups=2)
    for images, rows, columns in ((2, 8, 8), (3, 14, 7), (4, 9, 12)):
        *arrays, options = operands(
            (images, 2 * width, rows, columns), (2 * width, width, 3, 3), half, True, {"padding": 1}
        )
        assert_all_three("emulator", function, *arrays, options)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("width", "layout"), [(1, "row shifted"), (8, "row shifted"), (1, "row padded")])
def test_operands_with_gaps(width, layout):
    *arrays, options = operands((2, 16, 5, 8), (16, width, 3, 3), half, True, {"padding": 1})
    arrays = [np.moveaxis(laid_out(np.moveaxis(x, 1, -1), layout), -1, 1) for x in arrays]
    function = all_three(**options)
    assert len(direct_kernels("emulator", function, *arrays)) == 3
    assert_all_three("emulator", function, *arrays, options)


@pytest.mark.parametrize(("width", "stride"), [(1, 1), (2, 2), (8, 1)])
def test_an_infinity_reaches_only_the_sums_that_it_is_in(gpu, width, stride, thorough):
    """Tiles reach past the image, terms are padded to whole MMAs, and narrow groups are packed with zeros."""
    share_out(gpu, stride, thorough)
    x, w, g, options = operands((1, 16, 11, 17), (16, width, 3, 3), half, True, {"stride": stride})
    x[0, 1, -1, -1], x[0, 6, 3, 3], g[0, 9, -1, -1], g[0, 12, 1, 2] = np.inf, np.nan, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        want = [*expected(x, w, **options), *expected(x, w, g, **options)]
    for found, wanted in zip(call(gpu, all_three(**options), x, w, g), want, strict=True):
        np.testing.assert_allclose(wide(found), wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("width", "last"), [(1, True), (1, False), (8, True), (4, False)])
def test_a_prologue_an_epilogue_and_statistics_are_one_kernel(gpu, width, last, thorough):
    share_out(gpu, last, thorough)
    x, residual = (stored(integers(5, 16, 29, 32, dtype=half, seed=seed, low=-3, high=4), last) for seed in (0, 1))
    w, options = integers(16, width, 3, 3, dtype=half, low=-2, high=3), {"padding": 1, "groups": 16 // width}
    scale, shift = (integers(16, 1, 1, dtype=half, seed=seed, low=1, high=3) for seed in (2, 3))

    def function(x, w, scale, shift, residual):
        y = fw.conv(fw.clip(x * scale + shift, 0, 6), w, **options) + residual + 1000
        wide_y = y.astype(single)
        return y, wide_y.mean((0, 2, 3)), wide_y.var((0, 2, 3)), (wide_y * residual).max((0, 2, 3))

    function, args = fw.jit(function), (x, w, scale, shift, residual)
    y, mean, variance, most = call(gpu, function, *args)
    want = expected(np.clip(x * scale + shift, 0, 6), w, **options)[0] + residual + 1000
    np.testing.assert_array_equal(y, want)
    np.testing.assert_allclose(mean, want.mean((0, 2, 3)), rtol=1e-6)
    np.testing.assert_allclose(variance, want.var((0, 2, 3)), rtol=1e-5)
    np.testing.assert_array_equal(most, (want * residual).max((0, 2, 3)))
    planned = plan(gpu, function, *args)
    sizes = [[planned._executable.guards.value(x.size) for x in kernel._code.buffers] for kernel in planned.kernels]
    # A channels-first variance of this size takes two passes on chip, in a kernel of its own.
    assert sum(x.size in found for found in sizes) == (1 if last else 2), str(planned)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("width", [1, 8])
def test_the_cotangent_may_be_a_broadcast_constant(width):
    x, w, g, options = operands((2, 16, 5, 6), (16, width, 3, 3), single, True, {"padding": 1})

    def gradients(x, w):
        total, pullback = fw.vjp(lambda x, w: fw.conv(x, w, **options).sum(), x, w)
        return pullback(fw.ones_like(total))

    assert len(direct_kernels("emulator", fw.jit(gradients), x, w)) == 2
    got = call("emulator", gradients, x, w)
    for found, want in zip(got, expected(x, w, np.ones_like(g), **options), strict=True):
        np.testing.assert_allclose(found, want, atol=1e-4)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", ["strided", "packed and strided"])
def test_64_bit_addresses(case, monkeypatch):
    monkeypatch.setattr(Fusion, "index_bounds", lambda *_: [2**32])
    *arrays, options = operands(*CASES[case])
    function = all_three(**options)
    assert sum("typedef i64 idx" in kernel.source for kernel in direct_kernels("emulator", function, *arrays)) == 3
    assert_all_three("emulator", function, *arrays, options)


def test_an_expensive_prologue_is_computed_once():
    x, w, _, options = operands((2, 8, 6, 6), (8, 1, 7, 7), single, True, {"padding": 3})
    function = fw.jit(lambda x, w: fw.conv(fw.softmax(x, axis=1), w, **options))
    (kernel,) = direct_kernels("emulator", function, x, w)
    assert len(kernel._code.buffers) == 3 and "softmax" not in kernel.name
    want = expected(torch.tensor(x).double().softmax(1).numpy(), w, **options)[0]
    np.testing.assert_allclose(call("emulator", function, x, w), want, atol=1e-5)


def test_a_residual_in_another_layout_is_added_by_a_transposing_kernel():
    x, w, g, options = operands((2, 40, 9, 8), (40, 1, 3, 3), half, True, {"padding": 1})
    function, residual = fw.jit(lambda x, w, r: r + fw.relu(fw.conv(x, w, **options))), np.ascontiguousarray(g)
    (kernel,) = direct_kernels("emulator", function, x, w, residual)
    assert len(kernel._code.buffers) == 3 and "relu" in kernel.name
    want = np.maximum(expected(x, w, **options)[0], 0) + g
    np.testing.assert_allclose(call("emulator", function, x, w, residual), want, atol=2e-2)


def test_an_input_is_not_overwritten_while_its_halo_is_read():
    x, w, _, options = operands((2, 8, 20, 20), (8, 1, 3, 3), single, True, {"padding": 1})

    def function(x, w):
        x += fw.conv(x, w, **options)

    want = x + expected(x, w, **options)[0]
    call("emulator", function, x, w)
    np.testing.assert_allclose(x, want, atol=1e-5)


@pytest.mark.skipif(not HAS_NVRTC, reason="it needs NVRTC")
@pytest.mark.sampled(2)
@pytest.mark.parametrize(("width", "taps"), [(1, 7), (24, 3)])
def test_kernels_of_real_sizes_do_not_spill(width, taps, monkeypatch):
    monkeypatch.undo()  # of `few_blocks`
    x, w = (stored(np.zeros(shape, bfloat16), True) for shape in ((32, 96, 28, 28), (96, width, taps, taps)))
    assert compile_for_cuda(all_three(padding=taps // 2, groups=96 // width), x, w, x.copy("K"), both=False)


def assert_trains_alike(module, x):
    function, explanation = compiled(module)
    found = []
    for run in (module, function):
        y = run(x)
        found.append((y, *torch.autograd.grad(y, [x, *module.parameters()], torch.tensor(normal(*y.shape)))))
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-3)
    return list(explanation.kernels)


def test_an_inverted_residual_trains(emulated_torch):
    nn = torch.nn
    layers = nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 8, 3, 2, 1, groups=8, bias=False), nn.BatchNorm2d(8), nn.SiLU()
    x = torch.randn(3, 8, 12, 12).contiguous(memory_format=torch.channels_last).requires_grad_()
    kernels = assert_trains_alike(nn.Sequential(*layers), x)
    assert sum("depthwise" in kernel._pattern for kernel in kernels) == 3
    # Neither pass stores the convolution's input.
    assert ["depthwise" in kernel._pattern for kernel in kernels if "hardtanh" in kernel.ops] == [True, True]


def test_a_causal_convolution_trains(emulated_torch):
    class Causal(torch.nn.Conv1d):
        def forward(self, x):
            return F.silu(super().forward(x)[..., : x.shape[-1]])

    x = torch.randn(2, 6, 24, requires_grad=True)
    kernels = assert_trains_alike(Causal(6, 6, 4, padding=3, groups=6), x)
    assert sum("depthwise" in kernel._pattern for kernel in kernels) == 3
