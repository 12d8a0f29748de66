"""Matmuls of few rows: weights in many packings, prologues and epilogues, against NumPy in float64."""

import numpy as np
import pytest

import fusewright as fw
from tests.support import assert_close, assert_same, bfloat16, call, compile_for_cuda, e4m3, integers, normal, plan
from tests.templates.matmul_support import assert_matmul, wide

HALVES = [bfloat16, np.float16]


def as_one_gemv(device, function, *args):
    function = fw.jit(function)
    planned = plan(device, function, *args)
    *checks, last = planned.kernels  # the CPU checks indices in kernels of their own, before it writes to an input
    assert "GEMV" in last._pattern and all(device == "cpu" and x._code.failures for x in checks), str(planned)
    return call(device, function, *args)


def words(*shape, dtype):
    limits = np.iinfo(dtype)
    return integers(*shape, dtype=dtype, low=limits.min, high=limits.max + 1)


def scales(*shape, dtype):
    return normal(*shape, dtype=dtype, scale=0.1, seed=3)


# Each packing gives its arrays, and a function of them that NumPy and fusewright both run. That gives [N, K] weights.


def plain(n, k, dtype):
    return [normal(n, k, dtype=dtype)], lambda xp, w: w


def transposed(n, k, dtype):
    return [normal(k, n, dtype=dtype)], lambda xp, w: w.T


def unaligned(n, k, dtype):
    return [normal(n, k + 3, dtype=dtype)[:, 1:-2]], lambda xp, w: w


def int8(n, k, dtype):
    return [words(n, k, dtype=np.int8)], lambda xp, q: q.astype(dtype)


def uint8_with_zero_points(n, k, dtype):
    def weights(xp, q, zeros, scale):
        return (q.astype(dtype) - zeros.astype(dtype)) * scale

    return [words(n, k, dtype=np.uint8), words(n, 1, dtype=np.uint8), scales(n, 1, dtype=dtype)], weights


def wrapping_difference(n, k, dtype):
    return [words(n, k, dtype=np.int8), words(n, 1, dtype=np.int8)], lambda xp, q, zeros: (q - zeros).astype(dtype)


def nibbles(n, k, dtype):
    def weights(xp, packed, scale):
        q = xp.stack([packed & 15, packed >> 4], axis=-1).reshape(n, k // 16, 16)
        return ((q.astype(dtype) - xp.asarray(8, dtype=dtype)) * scale).reshape(n, k)

    return [words(n, k // 2, dtype=np.uint8), scales(n, k // 16, 1, dtype=dtype)], weights


def signed_nibbles(n, k, dtype):
    def weights(xp, packed, scale):
        q = xp.stack([packed >> 4, (packed << 4) >> 4], axis=-1).reshape(n, k)
        return (q.astype(np.float32) * scale).astype(dtype)

    return [words(n, k // 2, dtype=np.int8), scales(n, 1, dtype=np.float32)], weights


def words_along_k(n, k, dtype):
    def weights(xp, packed, shifts, zeros, scale):
        q = ((packed[:, None, :] >> shifts[:, None]) & 15).reshape(k // 16, 16, n)
        return ((q - ((zeros & 15) + 1)).astype(dtype) * scale).reshape(k, n).T

    shifts, zeros = np.arange(0, 32, 4, dtype=np.int32)[::-1].copy(), words(k // 16, 1, n, dtype=np.int32)
    return [words(k // 8, n, dtype=np.int32), shifts, zeros, scales(k // 16, 1, n, dtype=dtype)], weights


def words_along_n(n, k, dtype):
    def weights(xp, packed, scale):
        q = ((packed[:, :, None] >> xp.arange(0, 32, 2, dtype=np.int32)) & 3).reshape(k, -1)[:, :n]
        return ((q - 2).astype(dtype) * scale).T

    return [words(k, -(-n // 16), dtype=np.int32), scales(n, dtype=dtype)], weights


def table(n, k, dtype):
    def weights(xp, packed, values):
        return values[xp.stack([(packed & 0xF0) >> 4, packed & 15], axis=-1).reshape(n, k)]

    return [words(n, k // 2, dtype=np.uint8), normal(16, dtype=dtype)], weights


def float8(n, k, dtype):
    def weights(xp, q, scale):
        return (q.astype(np.float32) * scale).astype(dtype)

    return [normal(n, k, dtype=e4m3), scales(n, 1, dtype=np.float32)], weights


UNPACKED = [plain, transposed, unaligned]
PACKED = [int8, uint8_with_zero_points, wrapping_difference, nibbles, signed_nibbles, words_along_k, words_along_n]
PACKED += [table, float8]


def assert_multiplies(device, packing, m, n, k, dtype):
    """The first rows of x pick single weights, which must come out with NumPy's own bits."""
    arrays, weights = packing(n, k, dtype)
    x, picked = normal(m, k, dtype=dtype), integers(m // 2, low=0, high=k)
    x[: m // 2] = np.eye(k, dtype=dtype)[picked]
    got = as_one_gemv(device, lambda x, *arrays: x @ weights(fw, *arrays).T, x, *arrays)
    want = weights(np, *arrays).T
    assert_same(got[: m // 2], want[picked], signed_zeros=False)
    assert_matmul(got, x, want)


@pytest.mark.parametrize("packing", UNPACKED + PACKED)
def test_each_packing(machine, packing):
    turn = machine.share + (UNPACKED + PACKED).index(packing)
    m, n, k = [(16, 96, 256), (2, 200, 1056), (7, 67, 400)][turn % 3]
    assert_multiplies(machine, packing, m, n, k, [bfloat16, np.float16, np.float32, bfloat16][turn % 4])


@pytest.mark.parametrize("m", [1, 3, 17, 48, 128])
def test_packed_weights_take_up_to_128_rows(machine, m, monkeypatch):
    monkeypatch.setattr("fusewright.passes.gemv._MOST_ROWS_BESIDE_DOT_PRODUCTS", 128)
    monkeypatch.setattr("fusewright.passes.gemv._MOST_ROWS_BESIDE_ASYNC_MMA", 128)
    packing = [nibbles, int8, words_along_k][(machine.share + m) % 3]
    assert_multiplies(machine, packing, m, 144, 1152, HALVES[m % 2])


def test_a_matrix_times_few_columns(machine):
    w, x = normal(100, 256, dtype=bfloat16), normal(256, 3, dtype=bfloat16)
    assert_matmul(as_one_gemv(machine, lambda w, x: w @ x, w, x), w, x)


def test_infinities_stay_in_their_rows_and_columns(machine):
    """The last block repeats a column, the last round has idle warps, and the MMA has more rows than x."""
    x, w = np.abs(normal(3, 272, dtype=bfloat16)) + bfloat16(1), normal(35, 272, dtype=bfloat16)
    x[2, -1], w[-1, -1], w[0, 0] = np.inf, np.inf, np.nan
    got = wide(as_one_gemv(machine, lambda x, w: x @ w.T, x, w))
    with np.errstate(invalid="ignore"):
        want = (wide(x)[:, None] * wide(w)).sum(-1)
    assert_same(np.where(np.isfinite(got), 0, got), np.where(np.isfinite(want), 0, want))


def rms_norm(xp, x, gain):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain


def layer_norm(xp, x, gain):
    return (x - xp.mean(x, axis=-1, keepdims=True)) / xp.sqrt(xp.var(x, axis=-1, keepdims=True) + 1e-6) * gain


def rotated_halves(xp, x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + xp.concat([-x[..., half:], x[..., :half]], axis=-1) * sin


def joined_halves(xp, x, cos, sin):
    a, b, cos, sin = x[..., :16], x[..., 16:], cos[..., :16], sin[..., :16]
    return xp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)


def interleaved(xp, x, cos, sin):
    return x * cos + xp.stack([-x[..., 1::2], x[..., ::2]], axis=-1).reshape(x.shape) * sin


def partly_rotated(xp, x, cos, sin):
    return xp.concat([rotated_halves(xp, x[..., :8], cos[..., :8], sin[..., :8]), x[..., 8:]], axis=-1)


def assert_like_numpy(device, function, *args):
    """The arguments are float32, so that only the order of the sums differs from NumPy's float64."""
    wider = [wide(x) if x.dtype.kind == "f" else x.copy() for x in args]
    got, want = as_one_gemv(device, lambda *args: function(fw, *args), *args), function(np, *wider)
    for ours, theirs in zip((*got, *args), (*want, *wider), strict=True):
        if ours.dtype.kind == "f":
            assert_close(ours, theirs, ulps=32, floor=np.abs(theirs).max())


@pytest.mark.parametrize("rope", [rotated_halves, joined_halves, interleaved, partly_rotated])
@pytest.mark.parametrize("is_one_weight", [False, True])
def test_norm_projections_rope_and_cache_write_are_one_kernel(machine, rope, is_one_weight):
    turn = machine.share + is_one_weight
    norm, m = [rms_norm, layer_norm][turn % 2], [1, 5, 2][turn % 3]

    def attention_inputs(xp, h, gain, cos, sin, at, keys, values, *weights):
        x = norm(xp, h, gain)
        if is_one_weight:
            whole = x @ weights[0].T
            q, k, v = whole[:, :96], whole[:, 96:160], whole[:, 160:]
        else:
            q, k, v = (x @ w.T for w in weights)
        positions = at if m == 1 else slice(3, 3 + m)
        keys[positions] = rope(xp, k.reshape(m, 2, 32), cos, sin)
        values[positions] = v.reshape(m, 2, 32)
        return (rope(xp, q.reshape(m, 3, 32), cos, sin),)

    weights = [normal(n, 160, seed=i) for i, n in enumerate([224] if is_one_weight else [96, 64, 64])]
    angles, caches = [normal(m, 1, 32, seed=i) for i in range(2)], [normal(9, 2, 32, seed=i) for i in range(2)]
    inputs = normal(m, 160, mean=1), normal(160), *angles, np.array([3]), *caches
    assert_like_numpy(machine, attention_inputs, *inputs, *weights)


@pytest.mark.parametrize("is_one_weight", [False, True])
def test_a_gated_mlp_s_norm_and_activation_are_in_its_kernel(machine, is_one_weight):
    def gated(xp, h, gain, *weights):
        x = rms_norm(xp, h, gain)
        results = [x @ w.T for w in weights]
        gate, up = (results[0][:, :72], results[0][:, 72:]) if is_one_weight else results
        return (xp.tanh(gate) * up,)

    weights = [normal(n, 4352, scale=0.02, seed=i) for i, n in enumerate([144] if is_one_weight else [72, 72])]
    weights = [w[:, :2176].copy() for w in weights]
    assert_like_numpy(machine, gated, normal(1 + 8 * is_one_weight, 2176), normal(2176), *weights)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 40, 2176), (5, 300, 208), (16, 24, 256)])
def test_the_prologue_stores_a_residual_that_follows_a_norm(machine, m, n, k):
    def block(xp, h, y, gain, q, v):
        h = h + rms_norm(xp, y, gain)
        x = rms_norm(xp, h, gain)
        return h, x @ q.T, x @ v.T

    weights = normal(n, k), normal(16, k, seed=1)
    assert_like_numpy(machine, block, normal(1, m, k), normal(1, m, k, seed=1), normal(k), *weights)


def test_the_prologue_overwrites_no_input_that_other_blocks_read(device):
    def block(xp, h, y, w):
        h += rms_norm(xp, y, 2.0)
        return h @ w.T

    args = normal(2, 256), normal(2, 256, seed=1), normal(600, 256)
    wider = [wide(x) for x in args]
    got, want = call(device, lambda *args: block(fw, *args), *args), block(np, *wider)
    assert_close(got, want, ulps=32, floor=np.abs(want).max())
    assert_close(args[0], wider[0], ulps=32, floor=1)


def test_a_residual_is_added_in_place(machine):
    def add(xp, h, x, w, bias):
        h += x @ w.T + bias
        return ()

    assert_like_numpy(machine, add, normal(4, 80), normal(4, 128), normal(80, 128), normal(80))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x, w: xp.flip(x @ w.T, axis=1) * (x @ w.T),
        lambda xp, x, w: (x @ w.T)[:, 1:] - (x @ w.T)[:, :-1],
        lambda xp, x, w: xp.concat([x @ w.T, x], axis=1),
        lambda xp, x, w: (x @ w.T)[::2, ::3] + 1,
        lambda xp, x, w: (x @ w.T)[:1] * (x @ w.T),
        lambda xp, x, w: rms_norm(xp, x @ w.T, 2.0),
        lambda xp, x, w: (x - xp.mean(x, axis=0)) @ w.T,
        lambda xp, x, w: rms_norm(xp, x.reshape(4, 2, 64), 2.0).reshape(4, 128) @ w.T,
        lambda xp, x, w: rms_norm(xp, x, 2.0) @ w.T + xp.mean(x * x, axis=-1, keepdims=True),
        lambda xp, x, w: (x @ w.T) @ w.T + x @ w,
    ],
)
def test_what_one_kernel_cannot_do_takes_several(device, function):
    x, w = normal(4, 128), normal(128, 128)
    want = function(np, wide(x), wide(w))
    assert_close(call(device, lambda x, w: function(fw, x, w), x, w), want, ulps=32, floor=np.abs(want).max())


def test_a_bad_cache_position_is_an_error():
    def write(x, w, cache, at):
        cache[at] = x @ w.T

    for device in ("cpu", "emulator"):
        with pytest.raises(fw.OutOfRangeError):
            call(device, write, normal(1, 128), normal(32, 128), normal(4, 32), np.array([4]))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_plain_weights_with_many_rows_are_no_gemv(device, is_transposed):
    linear = fw.jit(lambda x, w: x @ (w.T if is_transposed else w))
    x, w = normal(48, 256, dtype=bfloat16), normal(256, 256, dtype=bfloat16)
    assert "GEMV" not in str(plan(device, linear, x, w))


@pytest.mark.parametrize("m", [1, 4])
def test_a_long_narrow_weight_is_a_gemv_after_another_matmul(hardware, m):
    mlp, down_alone = fw.jit(lambda x, up, down: (h := x @ up.T, h @ down.T)), fw.jit(lambda h, down: h @ down.T)
    x, up, down = (normal(*shape, dtype=bfloat16) for shape in [(m, 128), (8256, 128), (1040, 8256)])
    h, y = call(hardware, mlp, x, up, down)
    assert_matmul(y, h, down.T)
    assert ["GEMV" in kernel._pattern for kernel in plan("emulator", mlp, x, up, down).kernels] == [True, True]
    assert "GEMV" not in str(plan("emulator", down_alone, h, down))


def test_plain_weights_of_changing_sizes_share_a_plan():
    linear, x = fw.jit(lambda x, w: x @ w.T), normal(1, 256)
    plans = []
    for w in (normal(n, 256) for n in (64, 68, 76, 84)):
        assert_matmul(call("emulator", linear, x, w), x, w.T)
        plans.append(plan("emulator", linear, x, w))
    assert "GEMV" in str(plans[0]) and "GEMV" not in str(plans[1]) and len(set(plans[1:])) == 1


@pytest.mark.parametrize("packing", [plain, transposed, *PACKED])
def test_real_sizes_do_not_spill(packing):
    arrays, weights = packing(2048, 1024, bfloat16)
    m = [1, 16, 128][len(packing.__name__) % (3 if packing in PACKED else 2)]
    x = normal(m, 1024, dtype=bfloat16)
    assert len(compile_for_cuda(lambda x, *arrays: x @ weights(fw, *arrays).T, x, *arrays, both=False)) == 1
