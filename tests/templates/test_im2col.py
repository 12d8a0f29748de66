"""Convolutions whose operands TMA loads, against PyTorch's in float64."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.passes import implicit_gemm
from fusewright.templates.matmul import cost
from tests.support import bfloat16, cuda_plan, e4m3, to_device
from tests.templates.matmul_support import WITH_TMA, assert_product, multiplied, operand, wide
from tests.templates.test_conv import expected, stored

pytestmark = pytest.mark.parametrize("machine", WITH_TMA, indirect=True)
half = np.float16
#: The input's shape, the weight's, the dtype, whether channels lie last in memory, and the options.
CASES = {
    "3x3": ((3, 64, 7, 9), (64, 64, 3, 3), half, True, {"padding": 1}),
    "strided, padded channels": ((2, 40, 9, 8), (72, 40, 3, 3), bfloat16, True, {"stride": 2, "padding": 1}),
    "strided 1x1": ((2, 64, 7, 6), (64, 64, 1, 1), half, True, {"stride": 2}),
    "no padding": ((2, 64, 8, 7), (64, 64, 3, 2), half, True, {"dilation": (2, 1)}),
    "one image": ((1, 64, 9, 12), (64, 64, 2, 3), half, False, {"stride": (1, 3), "padding": ((0, 2), (1, 0))}),
    "1-D": ((2, 128, 37), (64, 128, 4), half, True, {"stride": 2, "dilation": 3, "padding": 5}),
    "3-D": ((2, 64, 4, 5, 4), (64, 64, 2, 3, 2), bfloat16, True, {"stride": (1, 2, 1), "padding": (1, 0, 1)}),
    "groups": ((2, 256, 3, 4), (256, 128, 3, 3), half, True, {"groups": 2, "padding": 1}),
    "tf32": ((2, 32, 6, 7), (32, 32, 3, 3), np.float32, True, {"padding": 1, "tf32": True}),
    "float8": ((2, 128, 4, 5), (128, 128, 2, 2), e4m3, True, {"padding": 1}),
}


@pytest.fixture
def always_pads(monkeypatch):
    """Small convolutions would otherwise be loaded by threads, if their channels are not whole lines."""
    timed = implicit_gemm._microseconds
    monkeypatch.setattr(implicit_gemm, "_microseconds", lambda *args: timed(*args) * (1 if args[2] else 1e9))


def check_all_three(device, x_shape, w_shape, dtype, last, options):
    plain = {name: value for name, value in options.items() if name != "tf32"}
    x, w = stored(operand(*x_shape, dtype=dtype), last), stored(operand(*w_shape, dtype=dtype, seed=1), last)
    want = expected(x, w, **plain)
    g = stored(operand(*want[0].shape, dtype=dtype, seed=2), last)

    def all_three(x, w, g):
        given = {**options, "dtype": np.float32}
        of_x, of_w = fw.conv_data_gradient(g, w, x.shape, **given), fw.conv_weight_gradient(g, x, w.shape, **given)
        return fw.conv(x, w, **given), of_x, of_w

    sizes = [np.abs(wide(item)) for item in (x, w, g)]
    bounds = expected(*sizes[:2], **plain) + expected(*sizes, **plain)
    results = multiplied(device, all_three, x, w, g)
    for got, exact, size in zip(results, want + expected(x, w, g, **plain), bounds, strict=True):
        assert_product(got, exact, size * (2 if "tf32" in options else 1), coarse=x.itemsize != 2)
    return all_three, x, w, g


@pytest.mark.parametrize("case", CASES)
def test_the_convolution_and_both_gradients_with_im2col_loads(machine, case, always_pads):
    function, *arrays = check_all_three(machine, *CASES[case])
    maps = [x for kernel in cuda_plan(function, *arrays).kernels for x in kernel._code.maps]
    assert any(x.is_im2col for x in maps)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_taps_are_the_inner_loop_unless_the_plan_is_batch_invariant(machine, stride, always_pads, monkeypatch):
    """With a stride, the data gradient also skips taps."""
    monkeypatch.setattr(cost, "split_k_for", lambda *_: 1)
    options = {"stride": stride, "padding": 1}
    function, *arrays = check_all_three(machine, (2, 192, 5, 6), (104, 192, 3, 3), half, True, options)
    for is_invariant, count in ((False, 2), (True, 0)):
        kernels = fw.jit(function, batch_invariant=is_invariant).plan(*(to_device(x, machine) for x in arrays)).kernels
        assert sum("first_channel" in kernel.source for kernel in kernels) == count
