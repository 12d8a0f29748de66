"""Convolutions and their gradients against PyTorch's in float64, on each path."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.support import bfloat16, call, check, cuda_plan, e4m3, integers, normal
from tests.templates.matmul_support import assert_product, multiplied, operand, wide

half = np.float16
#: The input's shape, the weight's, the dtype, whether channels lie last in memory, and the options.
CASES = {
    "3x3": ((2, 16, 9, 10), (24, 16, 3, 3), half, True, {"padding": 1}),
    "strided and asymmetric": (
        (2, 8, 11, 9),
        (16, 8, 3, 2),
        half,
        True,
        {"stride": (2, 3), "padding": ((0, 2), (1, 0))},
    ),
    "channels first": ((2, 5, 8, 7), (6, 5, 3, 3), np.float32, False, {"padding": 2, "dilation": (2, 1)}),
    "grouped int8": ((2, 32, 19), (12, 16, 3), np.int8, True, {"groups": 2, "stride": 2, "dilation": 2, "padding": 3}),
    "depthwise": ((2, 8, 9, 8), (16, 1, 3, 3), bfloat16, True, {"groups": 8, "stride": 2, "padding": 1}),
    "3d": ((1, 3, 5, 6, 7), (8, 3, 2, 3, 2), bfloat16, False, {"stride": (1, 2, 1), "padding": (1, 0, 1)}),
    "1x1": ((3, 24, 4, 6), (40, 24, 1, 1), half, False, {}),
    "strided 1x1": ((2, 16, 7, 7), (8, 16, 1, 1), half, True, {"stride": 2}),
    "patches": ((2, 3, 9, 8), (8, 3, 4, 4), half, False, {"stride": 4}),
    "depthwise 7x7": ((2, 4, 9, 9), (4, 1, 7, 7), np.float32, False, {"groups": 4, "padding": 3}),
    "wide padding": ((1, 1, 5), (3, 1, 2), np.float64, False, {"padding": 4, "stride": 3}),
    "float8": ((2, 16, 6, 5), (16, 16, 2, 2), e4m3, True, {"padding": 1}),
    "many tiles": ((5, 72, 14, 13), (136, 72, 3, 3), half, True, {"padding": 1}),
}


def expected(x, w, g=None, padding=0, **options):
    """The output; or with its gradient `g`, those of the input and the weight."""
    x, w = (torch.tensor(wide(item), dtype=torch.float64, requires_grad=True) for item in (x, w))
    sides = padding if isinstance(padding, tuple) else [padding] * (x.ndim - 2)
    framed = F.pad(
        x, [side for item in reversed(sides) for side in (item if isinstance(item, tuple) else (item, item))]
    )
    y = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](framed, w, **options)
    return [
        item.detach().numpy()
        for item in ([y] if g is None else torch.autograd.grad(y, (x, w), torch.tensor(wide(g) * 1.0)))
    ]


def stored(x, channels_last):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1) if channels_last else x


@pytest.mark.parametrize("case", CASES)
def test_all_three(machine, case, thorough):
    (x_shape, w_shape, dtype, last, options), number = CASES[case], list(CASES).index(case)
    if not (thorough or machine == "cuda" or (number < 6 and number % 3 == machine.share % 3)):
        pytest.skip("another path takes this case, unless the run is thorough")
    x, w = stored(operand(*x_shape, dtype=dtype), last), stored(operand(*w_shape, dtype=dtype), last)
    want = expected(x, w, **options)
    g = stored(operand(*want[0].shape, dtype=dtype, seed=1), last)
    want += expected(x, w, g, **options)
    sizes = [
        *expected(abs(wide(x)), abs(wide(w)), **options),
        *expected(abs(wide(x)), abs(wide(w)), abs(wide(g)), **options),
    ]

    def function(x, w, g):
        gradients = fw.conv_data_gradient(g, w, x.shape, **options), fw.conv_weight_gradient(g, x, w.shape, **options)
        return fw.conv(x, w, **options), *gradients

    got = multiplied(machine, function, x, w, g, compiles=number < 2)
    for found, *both in zip(got, want, sizes, strict=True):
        assert_product(found, *both, coarse=dtype is e4m3)
    assert machine == "cuda" or got[0].strides == stored(np.ascontiguousarray(got[0]), last).strides


def test_the_reference_agrees_with_pytorch():
    from fusewright.reference import interpret

    for x_shape, w_shape, _, _, options in CASES.values():
        x, w = normal(*x_shape, dtype=np.float64), normal(*w_shape, dtype=np.float64)
        (y,) = expected(x, w, **options)
        function = fw.jit(
            lambda x, w, g, options=options: (
                (*fw.vjp(lambda x, w: fw.conv(x, w, **options), x, w)[1](g), fw.conv(x, w, **options))
            )
        )
        binding, _, _ = function._locate((x, w, y), {})
        got = interpret(binding.specialization.plan._graph, [x, w, y], binding.symbols)
        for found, want in zip(got, [*expected(x, w, y, **options), y], strict=True):
            np.testing.assert_allclose(found, want, atol=1e-10)


def test_epilogues_fuse(machine):
    """The CPU pads its input first."""
    x, w, bias = (integers(*shape, dtype=half, low=-2, high=3) for shape in ((2, 7, 9, 8), (16, 3, 3, 8), (16,)))
    options = {"stride": 2, "padding": "same", "channels_last": True}
    y = multiplied(
        machine, lambda x, w, bias: fw.relu(fw.conv(x, w, **options) + bias), x, w, bias, kernels=1 + (machine == "cpu")
    )
    first = [np.moveaxis(item, -1, 1) for item in (x, w, y)]
    np.testing.assert_array_equal(
        y, np.maximum(np.moveaxis(expected(*first[:2], stride=2, padding=1)[0], 1, -1) + bias, 0)
    )
    masked = lambda g, w, x: fw.where(x > 0, fw.conv_data_gradient(g, w, x.shape, **options), 0)  # noqa: E731
    want = np.moveaxis(expected(*first, stride=2, padding=1)[0], 1, -1).astype(half)
    np.testing.assert_array_equal(
        multiplied(machine, masked, y, w, x, kernels=1 + (machine == "cpu")), np.where(x > 0, want, 0)
    )


def test_an_infinite_gradient_reaches_only_the_inputs_that_made_its_output(machine):
    g, w = normal(1, 8, 4, 4, dtype=half), normal(8, 8, 3, 3, dtype=half)
    g[0, 0, 1, 2] = np.inf
    got = call(machine, lambda g, w: fw.conv_data_gradient(g, w, (1, 8, 8, 8), stride=2, padding=1), g, w)
    assert np.isinf(got[:, :, 1:4, 3:6]).all() and np.isfinite(got).sum() == got.size - 8 * 9


def test_second_derivatives():
    def function(x, w, g):
        return fw.vjp(lambda x, w: fw.conv_data_gradient(x, w, (2, 3, 7), stride=2), x, w)[1](g)

    x, w, g = normal(2, 4, 3), normal(4, 3, 3), normal(2, 3, 7)
    tensors = [torch.tensor(item, requires_grad=True) for item in (x, w)]
    want = torch.autograd.grad(F.conv_transpose1d(*tensors, stride=2), tensors, torch.tensor(g))
    for found, wanted in zip(call("cpu", function, x, w, g), want, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert check("cpu", function, x, w, g).error < 1e-6


def test_tf32_windows_are_rounded_and_not_cut_short(machine):
    x, w = stored(np.abs(normal(2, 32, 9, 9)), True), stored(np.abs(normal(8, 32, 3, 3)), True)
    x[0, 0, 0, 0] = np.uint32(0x7F800001).view(np.float32)  # a NaN whose upper bits are infinity's
    got, (want,) = multiplied(machine, lambda x, w: fw.conv(x, w, tf32=True), x, w), expected(x[1:], w)
    assert abs(np.mean(got[1:] / want) - 1) < 5e-5  # cutting them short gives 3.5e-4
    assert not np.isfinite(got[0, :, 0, 0]).any()


def test_windows_are_never_stored():
    x, w = np.empty((32, 64, 56, 56), np.float32), np.empty((64, 64, 3, 3), np.float32)
    for plan in (fw.jit(fw.conv).plan(x, w), cuda_plan(fw.conv, x, w)):
        executable = plan._executable
        assert all(executable.guards.value(buffer.size) <= x.size for buffer in executable.temporaries)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x, w: fw.conv(x[0, 0], w[0, 0]), fw.ShapeError, "1 to 3 more"),
        (lambda x, w: fw.conv(x, w[:, :2]), fw.ShapeError, "the input has 4 channels, and each filter 2"),
        (lambda x, w: fw.conv(x, w[:3, :2], groups=2), fw.ShapeError, "divide the weight's 3 filters"),
        (lambda x, w: fw.conv(x, w[:, :1]), fw.ShapeError, "number of groups, which is 1"),
        (lambda x, w: fw.conv(x, w, dilation=3), fw.ShapeError, r"spans \(7, 7\)"),
        (lambda x, w: fw.conv(x, w, stride=0), fw.ArgumentError, "stride must be at least 1"),
        (lambda x, w: fw.conv(x, w, padding=(1, 1, 1)), fw.ArgumentError, "3 items for 2"),
        (lambda x, w: fw.conv(x, w, padding="full"), fw.ArgumentError, "'valid', 'same'"),
        (lambda x, w: fw.conv_data_gradient(x, w, x.shape), fw.ShapeError, "its gradient has"),
    ],
)
def test_refusals(function, error, words):
    with pytest.raises(error, match=words):
        fw.jit(function)(normal(2, 4, 5, 5), normal(4, 4, 3, 3))
