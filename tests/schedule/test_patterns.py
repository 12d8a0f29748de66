"""Each automatic pattern, at a size that calls for it, against PyTorch in float64."""

import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from fusewright.kernel.passes import prefetch
from tests.support import HAS_GPU, HAS_NVRTC, bfloat16, call, cuda_plan, normal, plan, to_device, to_host

f32 = np.float32


class Case(NamedTuple):
    """`function` takes a namespace, ours or `Torch`. `kernels` are the GPU's patterns."""

    function: object
    shapes: list
    kernels: list
    dtype: object = f32
    axes: tuple | None = None  # in memory, of the arguments with the first one's shape


class Torch:
    softmax, log_softmax, sum, mean, rsqrt, reshape, abs = (
        torch.softmax, torch.log_softmax, torch.sum, torch.mean, torch.rsqrt, torch.reshape, torch.abs,
    )  # fmt: skip
    max, silu, gelu, concat, permute_dims = torch.amax, F.silu, F.gelu, torch.concat, torch.permute

    def var(x, axis, keepdims):
        return torch.var(x, axis, correction=0, keepdim=keepdims)

    tanh = torch.tanh

    def roll(x, shift, axis):
        return torch.roll(x, shift, axis)

    def astype(x, _):
        return x


def softmax(axis):
    return lambda xp, x: xp.softmax(x, axis)


def total(axes):
    return lambda xp, x: xp.sum(x, axes)


def norm(axes):
    def function(xp, x, w):
        wide = xp.astype(x, fw.float32)
        y = (wide - xp.mean(wide, axes, keepdims=True)) * xp.rsqrt(xp.var(wide, axes, keepdims=True) + 1e-5) * w
        return xp.astype(y, x.dtype)

    return function


def group_norm(groups):
    """The result is row-major however x lies, as PyTorch's is on a GPU."""

    def function(xp, x, w):
        wide = xp.reshape(xp.astype(x, fw.float32), (x.shape[0], groups, x.shape[1] // groups, x.shape[2]))
        return xp.astype(xp.silu(xp.reshape(norm((2, 3))(xp, wide, 1), x.shape) * w), x.dtype)

    return function


def residual_block(xp, x, w, skip):
    return xp.silu(norm((0, 2))(xp, x, w) + skip)


def softmax_backward(xp, x, g):
    y = xp.softmax(x, -1)
    return y * (g - xp.sum(g * y, -1, keepdims=True))


def norm_backward(xp, x, g, w, scale):
    x, g = xp.astype(x, fw.float32) * scale, xp.astype(g, fw.float32)
    weighted = g * w
    dx = weighted - x * xp.mean(weighted * x, -1, keepdims=True) - xp.mean(weighted, -1, keepdims=True)
    return dx, xp.sum(g * x, 0), xp.sum(g, 0)


def batch_norm_backward(xp, x, g, inverse):
    x, g = xp.astype(x, fw.float32) * inverse, xp.astype(g, fw.float32)
    dw, db = xp.sum(g * x, (0, 2), keepdims=True), xp.sum(g, (0, 2), keepdims=True)
    return (g - (x * dw + db) / (x.shape[0] * x.shape[2])) * inverse, dw, db


def group_norm_backward(xp, x, g, w):
    """The axes are images, groups, a group's channels, and the plane."""
    x, g = xp.astype(x, fw.float32), xp.astype(g, fw.float32)
    products, sums = xp.sum(g * x, -1, keepdims=True), xp.sum(g, -1, keepdims=True)
    slope, shift = (xp.mean(part * w, 2, keepdims=True) / x.shape[-1] for part in (products, sums))
    return g * w - x * slope - shift, xp.sum(products, 0), xp.sum(sums, 0)


def instance_norm_backward(xp, x, g, inverse):
    x, g = xp.astype(x, fw.float32) * inverse, xp.astype(g, fw.float32)
    products, sums = xp.sum(g * x, -1, keepdims=True), xp.sum(g, -1, keepdims=True)
    return (g - (x * products + sums) / x.shape[-1]) * inverse, xp.sum(products, 0), xp.sum(sums, 0)


def rope(xp, x, cos, sin):
    wide, half = xp.astype(x, fw.float32), x.shape[-1] // 2
    return xp.astype(wide * cos + xp.concat([-wide[..., half:], wide[..., :half]], axis=-1) * sin, x.dtype)


def block_scales(xp, x):
    y = xp.reshape(x * xp.rsqrt(xp.mean(x * x, -1, keepdims=True)), (x.shape[0], -1, 32))
    scale = xp.max(xp.abs(y), -1, keepdims=True)
    return xp.reshape(y / scale, x.shape), scale


def by_channel_then_group(xp, x):
    channels = xp.sum(x, -1, keepdims=True)
    return x - xp.mean(channels, 1, keepdims=True), channels


def updates(xp, *arrays):
    return tuple(w - g * 0.25 for w, g in zip(arrays[::2], arrays[1::2], strict=True))


def joined(xp, a, b, w):
    return xp.gelu(xp.concat([a, b], axis=1) + w)


def gated_backward(xp, g, x):
    """Each half of the result has a formula of its own."""
    half = int(g.shape[1])
    g, x = xp.reshape(g, (70, half)), xp.reshape(x, (70, int(x.shape[1])))
    dx = xp.concat([g * xp.gelu(x[:, half:]), g * x[:, :half] * xp.silu(x[:, half:])], axis=1)
    return dx, xp.sum(dx, 0)


def shifted_windows(xp, x, g, w, scale):
    """The gradient comes as 3 x 3 windows of a rolled image, and is widened before it is put back in order."""
    assert x.shape == g.shape == (288, 96)  # and so the plan is for these lengths
    windows = xp.reshape(xp.astype(g, fw.float32), (8, 2, 2, 3, 3, 96))
    image = xp.roll(xp.reshape(xp.permute_dims(windows, (0, 1, 3, 2, 4, 5)), (8, 6, 6, 96)), (1, 2), axis=(1, 2))
    return norm_backward(xp, x, xp.reshape(image, x.shape), w, scale)


def scaled_tokens(xp, tokens, x, scale):
    return tokens + xp.permute_dims(xp.reshape(x * scale, (2, 72, -1)), (0, 2, 1))


def tokens_after_one(xp, positions, x, first):
    return positions + xp.concat([xp.concat([first] * 3, axis=0), xp.permute_dims(x, (0, 2, 1))], axis=1)


def scaled_rows_and_their_sum(xp, x, scale):
    y = xp.astype(x, fw.float32) * scale
    return xp.astype(y, x.dtype), xp.sum(y, 0)


def capped(xp, x):
    return xp.astype(xp.log_softmax(xp.tanh(xp.astype(x, fw.float32) / 30) * 30, -1), x.dtype)


def flipped(axes):
    return lambda xp, x, y: xp.permute_dims(x, axes) * 2 + y


LENGTHS = (5, 64, 1000, 1031, 4096, 3, 8200)
TWO_PASSES = ["streamed rows"] * 2 + ["pointwise"]
CASES = {
    "tiny_rows": Case(softmax(-1), [(700, 2)], ["rows"]),
    "short_odd_rows": Case(norm(-1), [(4001, 17), (17,)], ["short rows"], bfloat16),
    "rows_in_shared_memory": Case(softmax(-1), [(2, 12000)], ["long rows"], bfloat16),
    "odd_rows_in_a_cluster": Case(softmax(-1), [(3, 20011)], ["long rows"]),
    "odd_norm_in_a_cluster": Case(norm(-1), [(2, 20011), (20011,)], ["long rows"], bfloat16),
    "online_softmax": Case(softmax(-1), [(150_001,)], TWO_PASSES),
    "online_loss": Case(lambda xp, x: xp.log_softmax(x, -1)[:, 7], [(3, 9001)], ["streamed rows"]),
    "to_a_scalar": Case(lambda xp, x: (xp.sum(xp.abs(x)), xp.sum(x * x)), [(301, 997)], ["streamed rows"] * 2),
    "outer_and_inner": Case(total((0, 2)), [(90, 3, 101)], ["streamed rows"]),
    "columns_in_two_kernels": Case(total(0), [(9001, 24)], ["columns"] * 2),
    "odd_columns": Case(total(0), [(700, 131)], ["columns"], bfloat16),
    "narrow_middle": Case(total(1), [(200, 37, 11)], ["columns"]),
    "middle_softmax": Case(softmax(1), [(3, 61, 45)], ["resident columns"], bfloat16),
    "long_columns": Case(softmax(0), [(1100, 24)], ["resident columns"]),
    "batch_norm_nchw": Case(norm((0, 2)), [(24, 2, 361), (2, 1)], ["long rows"], bfloat16),
    "batch_norm_nhwc": Case(norm((0, 2)), [(50, 8, 400), (8, 1)], ["columns"] * 2 + ["pointwise"], axes=(0, 2, 1)),
    "group_norm_nchw": Case(group_norm(4), [(2, 24, 49), (24, 1)], ["rows"]),
    "odd_planes_in_registers": Case(group_norm(2), [(2, 22, 121), (22, 1)], ["rows"], bfloat16),
    "odd_groups_of_long_rows": Case(group_norm(2), [(2, 10, 14001), (10, 1)], ["streamed rows", "pointwise"], bfloat16),
    "wide_groups_nhwc": Case(group_norm(2), [(2, 256, 136), (256, 1)], ["channels-last groups"], bfloat16, (0, 2, 1)),
    "group_norm_nhwc": Case(group_norm(8), [(2, 80, 520), (80, 1)], ["channels-last groups"], bfloat16, (0, 2, 1)),
    "tiny_planes_nhwc": Case(group_norm(6), [(160, 12, 36), (12, 1)], ["channels-last groups"], axes=(0, 2, 1)),
    "odd_groups": Case(group_norm(4), [(2, 20, 1701), (20, 1)], ["columns"] * 2 + ["transposing"], axes=(0, 2, 1)),
    "norm_backward": Case(norm_backward, [(50, 264), (50, 264), (264,), (50, 1)], ["rows and columns"] * 2, bfloat16),
    "odd_norm_backward": Case(norm_backward, [(13, 8301), (13, 8301), (8301,), (13, 1)], ["rows and columns"] * 2),
    "instance_norm_nchw": Case(norm(2), [(3, 5, 361), (5, 1)], ["rows"], bfloat16),
    "instance_norm_nhwc": Case(norm(2), [(3, 24, 361), (24, 1)], ["resident columns"], axes=(0, 2, 1)),
    "batch_backward_nchw": Case(batch_norm_backward, [(24, 2, 361)] * 2 + [(2, 1)], ["long rows"], bfloat16),
    "batch_backward_nhwc": Case(batch_norm_backward, [(9001, 24, 1)] * 2 + [(24, 1)], ["columns"] * 2 + ["pointwise"]),
    "group_backward": Case(group_norm_backward, [(3, 2, 5, 361)] * 2 + [(2, 5, 1)], ["nested rows", "2-fold columns"]),
    "group_backward_nhwc": Case(
        group_norm_backward, [(3, 4, 6, 361)] * 2 + [(4, 6, 1)], ["columns"] * 2 + ["nested rows"], axes=(0, 3, 1, 2)
    ),
    "instance_backward": Case(instance_norm_backward, [(3, 5, 361)] * 2 + [(3, 5, 1)], ["nested rows"]),
    "instance_backward_nhwc": Case(
        instance_norm_backward, [(3, 8, 361)] * 2 + [(3, 8, 1)], ["resident columns", "2-fold columns"], f32, (0, 2, 1)
    ),
    "rope": Case(rope, [(2, 3, 37, 64), (37, 64), (37, 64)], ["pointwise"], bfloat16),
    "rope_of_odd_halves": Case(rope, [(2, 3, 37, 22), (37, 22), (37, 22)], ["pointwise"], axes=(0, 2, 1, 3)),
    "residual_nchw": Case(residual_block, [(24, 2, 361), (2, 1), (24, 2, 361)], ["long rows"]),
    "residual_nhwc": Case(residual_block, [(9001, 24, 1), (24, 1), (9001, 24, 1)], ["columns"] * 2 + ["pointwise"]),
    "vocabulary_backward": Case(softmax_backward, [(2, 50257)] * 2, ["long rows"]),
    "block_scales": Case(block_scales, [(5, 672)], ["nested rows"]),
    "long_nested_rows": Case(by_channel_then_group, [(2, 5, 4001)], ["nested rows"]),
    "transpose": Case(flipped((1, 0)), [(200, 136), (136, 200)], ["transposing"], bfloat16),
    "odd_transpose": Case(flipped((0, 2, 1)), [(2, 171, 163), (2, 163, 171)], ["transposing"]),
    "to_three_channels": Case(flipped((0, 2, 1)), [(3, 3, 901), (3, 901, 3)], ["transposing"], bfloat16),
    "from_odd_channels": Case(flipped((0, 2, 1)), [(3, 301, 21), (3, 21, 301)], ["transposing"]),
    "odd_concat": Case(joined, [(9, 37), (9, 54), (91,)], ["pointwise"]),
    "gated_backward": Case(gated_backward, [(70, 256), (70, 512)], ["columns"]),
    "shifted_windows": Case(shifted_windows, [(288, 96), (288, 96), (96,), (288, 1)], ["rows and columns"] * 2),
    "planes_to_tokens": Case(scaled_tokens, [(2, 96, 72), (2, 8, 9, 8, 12), (8, 9, 1, 1)], ["transposing"]),
    "tokens_after_one": Case(tokens_after_one, [(3, 50, 72), (3, 72, 49), (1, 1, 72)], ["transposing"], bfloat16),
    "odd_scaled_columns": Case(scaled_rows_and_their_sum, [(70, 2054), (70, 1)], ["columns"], bfloat16),
    "capped_long_rows": Case(capped, [(2, 12000)], ["long rows"], bfloat16),
    "odd_planes": Case(lambda xp, x, scale: x * scale, [(5, 6, 201), (5, 6, 1)], ["pointwise"]),
    "many_updates": Case(updates, [(n,) for n in LENGTHS for _ in range(2)], ["7-fold pointwise"]),
}  # fmt: skip
#: Too slow for the emulator.
LARGE = {
    "softmax": Case(softmax(-1), [(3, 2**20)], TWO_PASSES),
    "odd_softmax": Case(softmax(-1), [(3, 1_000_003)], TWO_PASSES, bfloat16),
    "norm": Case(norm(-1), [(2, 1_000_003), (1_000_003,)], TWO_PASSES),
    "sum": Case(total(-1), [(40, 1_000_003)], ["streamed rows"] * 2),
}


def arguments(case, mean=0.0):
    arrays = [normal(*shape, dtype=case.dtype, seed=at, mean=mean * (at == 0)) for at, shape in enumerate(case.shapes)]
    return [
        x.transpose(case.axes).copy().transpose(np.argsort(case.axes)) if case.axes and x.shape == case.shapes[0] else x
        for x in arrays
    ]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_is_near_float64(device, function, case):
    for mean in (0.0, 30.0):
        args = arguments(case, mean)
        wanted = case.function(Torch, *(torch.from_numpy(x.astype(np.float64)) for x in args))
        for got, want in zip(as_tuple(call(device, function, *args)), as_tuple(wanted), strict=True):
            # Far from zero, a float32 mean is uncertain by that many more roundings of a deviation.
            unit = 2**-7 if got.dtype == bfloat16 else 2**-23 * 8 * (1 + mean)
            np.testing.assert_allclose(got.astype(np.float64), want, rtol=unit, atol=unit * want.square().mean().sqrt())


def assert_accurate(device, case):
    function = fw.jit(lambda *args: case.function(fw, *args))
    assert_is_near_float64(device, function, case)
    if device != "cpu":
        assert re.findall(r"runs a (.*) schedule", str(plan(device, function, *arguments(case)))) == case.kernels


@pytest.mark.parametrize("name", CASES)
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_a_pattern_is_as_accurate_as_its_dtype_allows(device, name):
    assert_accurate(device, CASES[name])


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.sampled(2)
def test_a_row_of_a_million_is_as_accurate(hardware, name):
    assert_accurate(hardware, LARGE[name])


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_a_pattern_compiles_without_spilling(name):
    """The odd ones are for sm_80, which has no clusters."""
    case = CASES[name]
    kernels = cuda_plan(
        lambda *args: case.function(fw, *args), *arguments(case), arch=80 if "odd" in name else 90
    ).kernels
    assert kernels and not any(nvrtc.compile_source(kernel._code).spills for kernel in kernels)


def source_of(name):
    kernels = cuda_plan(lambda *args: CASES[name].function(fw, *args), *arguments(CASES[name])).kernels
    return kernels[0].source.partition('extern "C"')[2]


def test_a_shuffled_operand_is_loaded_once_and_a_step_ahead():
    before, _, step = source_of("shifted_windows").partition("fw_finish_copies")
    assert before.count("fw_copy<16>") == step.count("fw_copy<16>") == 2 and "fw_load<16>(input" not in step


def test_an_expensive_value_is_computed_once_for_all_passes_over_a_long_row():
    first_pass, _, later_passes = source_of("capped_long_rows").partition("fw_shuffle")
    assert "tanhf(" in first_pass and later_passes and "tanhf(" not in later_passes


def test_a_concatenation_of_whole_rows_moves_vectors():
    def function(first, x):
        return fw.softmax(fw.concat([first, x], axis=1))

    args = normal(3, 1, 64), normal(3, 6, 64, seed=1)
    want = torch.from_numpy(np.concatenate(args, 1)).double().softmax(-1)
    np.testing.assert_allclose(call("emulator", function, *args), want, rtol=1e-6)
    assert len(set(re.findall(r"fw_load<16>\((input\d)", cuda_plan(function, *args).kernels[0].source))) == 2


def test_a_block_computes_only_its_piece_of_a_concatenation():
    assert "holds_" in source_of("odd_concat")  # whose blocks span both pieces
    assert "holds_" not in source_of("gated_backward")


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
@pytest.mark.parametrize(
    ("name", "access"),
    [("odd_rows_in_a_cluster", "st.global.v4"), ("online_loss", "ld.global.nc.v4"), ("short_odd_rows", "st.global.v4")],
)
def test_odd_rows_move_16_bytes_at_a_time(name, access):
    (kernel,) = cuda_plan(lambda *args: CASES[name].function(fw, *args), *arguments(CASES[name])).kernels
    assert access in nvrtc.compile_source(kernel._code).ptx


@pytest.mark.parametrize(
    "name", ["odd_rows_in_a_cluster", "odd_norm_in_a_cluster", "batch_norm_nchw", "group_norm_nchw"]
)
def test_a_block_asks_only_for_data_that_exists(name, monkeypatch):
    """The emulator checks the address of each request."""
    monkeypatch.setattr(prefetch, "_AHEAD_BYTES", 1)
    case = CASES[name]
    assert_accurate("emulator", case)
    (kernel,) = plan("emulator", lambda *args: case.function(fw, *args), *arguments(case)).kernels
    assert "fw_prefetch(&" in kernel.source


@pytest.mark.parametrize("dtype", [f32, bfloat16])
def test_a_cpus_short_rows_serve_any_count_and_length(dtype):
    def function(xp, x, w):
        return norm(-1)(xp, x, w), xp.log_softmax(x, -1), xp.max(x, -1)

    compiled = fw.jit(lambda *args: function(fw, *args))
    for rows, length in [(24, 32), (21, 32), (3, 17), (1, 63), (45, 64), (9, 197), (14, 256), (14, 257)]:
        args = normal(rows, length, dtype=dtype), normal(length, dtype=dtype, seed=1)
        wanted = function(Torch, *(torch.from_numpy(x.astype(np.float64)) for x in args))
        unit = 2**-7 if dtype == bfloat16 else 2**-20
        for got, want in zip(call("cpu", compiled, *args), wanted, strict=True):
            np.testing.assert_allclose(got.astype(np.float64), want, rtol=unit, atol=unit)


@pytest.mark.parametrize(("device", "axes"), [("cpu", (0, 2, 1)), ("emulator", None)])
def test_one_group_norm_serves_other_groups_and_planes(device, axes):
    function = fw.jit(lambda *args: group_norm(2)(fw, *args))
    for shape in [(2, 22, 121), (3, 22, 119), (2, 26, 121), (3, 14, 1701), (4, 10, 1803)][: 5 if axes else 3]:
        args = arguments(Case(None, [shape, (shape[1], 1)], [], axes=axes))
        want = group_norm(2)(Torch, *(torch.from_numpy(x).double() for x in args))
        np.testing.assert_allclose(call(device, function, *args), want, rtol=2**-20, atol=2**-20)


def test_one_pipelined_backward_pass_serves_other_row_counts():
    """The emulator checks that no copy for a next step reads past the last row."""
    function = fw.jit(lambda *args: norm_backward(fw, *args))
    for rows in (64, 48, 56, 61, 1, 37):
        case = Case(norm_backward, [(rows, 264), (rows, 264), (264,), (rows, 1)], [])
        assert_is_near_float64("emulator", function, case)
    assert "fw_copy<16>" in plan("emulator", function, *arguments(case)).kernels[0].source


def test_a_cpus_lanes_do_not_divide_to_find_their_group():
    def function(x, w):
        y = norm((1, 3))(fw, fw.reshape(x, (*x.shape[:2], 8, 7)), 1)
        return fw.reshape(y, x.shape) * w

    x, w = normal(3, 500, 56), normal(56, seed=1)
    want = F.group_norm(torch.from_numpy(x).double().mT, 8, torch.from_numpy(w).double()).mT
    np.testing.assert_allclose(call("cpu", function, x, w), want, rtol=2**-20, atol=2**-20)
    assert not re.search(r"\bv0\b[^()]*\) / ", plan("cpu", function, x, w).kernels[-1].source)


def test_a_threads_long_sum_is_about_as_accurate_as_a_pairwise_one(device):
    fusion = fw.Fusion()
    total = fw.sum(fusion.input((400, 512), fw.float32), 1)
    fusion.output(total)
    s = fw.Schedule(fusion)
    s[total].split(1, 16).parallelize(0, "block.x").parallelize(2, "unroll")
    x = normal(400, 512)
    got, want = to_host(s.compile(device)(to_device(x, device))), x.sum(1, dtype=np.float64)
    assert np.linalg.norm(got - want) < 1.5 * np.linalg.norm(x.sum(1) - want)


def test_one_pass_keeps_what_is_not_finite(device):
    x = normal(6, 9001)
    x[0, 5], x[1, 8000], x[2, 77], x[3], x[4, :8990] = np.nan, np.inf, -np.inf, -np.inf, -np.inf
    x[5] += np.linspace(0, 3, 9001, dtype=f32)  # its greatest element keeps rising
    losses, spread = call(device, lambda x: (fw.log_softmax(x)[:, -1], fw.var(x * 2, axis=1)), x)
    wide = torch.from_numpy(x).double()
    np.testing.assert_allclose(losses, wide.log_softmax(1)[:, -1], rtol=3e-7)
    np.testing.assert_allclose(spread, (wide * 2).var(1, correction=0), rtol=5e-7)


def test_a_sum_of_one_chosen_term_walks_nothing(device):
    def function(place, value):
        steps = fw.broadcast_to(fw.arange(5), (4, 5))
        return fw.sum(fw.where(steps == place, value, 0), axis=1)

    place, value = np.array([[0], [4], [5], [-1]]), f32([[-0.0], [2.5], [np.nan], [1]])
    got = call(device, function, place, value)
    assert got.tolist() == [0, 2.5, 0, 0] and not np.signbit(got).any()


def test_more_writes_than_one_launch_has_room_for():
    def step(weights, gradients, rate):
        for w, g in zip(weights, gradients, strict=True):
            w -= g * rate

    weights, gradients = ([normal(n, seed=seed) for n in range(2, 122)] for seed in (0, 1))
    wanted = [w - g * f32(0.5) for w, g in zip(weights, gradients, strict=True)]
    device, function = "cuda" if HAS_GPU else "emulator", fw.jit(step)
    call(device, function, weights, gradients, 0.5)
    assert all(map(np.array_equal, weights, wanted))
    assert len(function._specializations[0].plan.kernels) == 2


def test_on_chip_buffers_are_named_after_their_ops_and_never_after_the_users_code():
    def secret_name(secret_argument):
        return fw.softmax(secret_argument)

    x = normal(70, 512)
    (kernel,) = cuda_plan(secret_name, x).kernels
    assert set(re.findall(r"\b[a-z]+_(?:acc|cache)(?=\d)", kernel.source)) == {
        "operand_cache", "max_acc", "exp_cache", "sum_acc",
    }  # fmt: skip
    (alike,) = cuda_plan(lambda _, y: fw.softmax(y[None])[0], x, x.copy()).kernels
    assert "secret" not in kernel.source and alike.source == kernel.source
