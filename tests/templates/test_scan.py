"""The scan template: each kind of tile, what fuses with it, and a fuzzer."""

import numpy as np
import pytest

import fusewright as fw
from tests.support import (
    HAS_NVRTC,
    assert_close,
    assert_same,
    bfloat16,
    call,
    check,
    compile_for_cuda,
    cuda_plan,
    fuzz_seeds,
    integers,
    normal,
    plan,
    to_device,
    to_host,
)


def affine(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def hashed(a, b, axis, reverse=False):
    """h = a * h + b, in integers that wrap. With odd factors, each result depends on every term and on their order."""
    a, b = (np.moveaxis(x, axis, 0)[:: -1 if reverse else 1] for x in (a, b))
    products = inverses = np.multiply.accumulate(a, 0, a.dtype)
    for _ in range(5):  # Newton's method doubles the correct bits
        inverses = inverses * (2 - products * inverses)
    states = np.add.accumulate(b * inverses, 0, a.dtype) * products
    return np.moveaxis(states[:: -1 if reverse else 1], 0, axis)


@pytest.mark.parametrize(
    ("shape", "axis", "pattern"),
    [
        ((70, 64), 1, "scan"),
        ((5, 37), 1, "scan"),
        ((3, 9000), 1, "scan"),
        ((2, 17_001), 1, "look-back scan"),
        ((150_000,), 0, "look-back scan"),
        ((3, 64, 40), 1, "scan"),
        ((12, 300), 0, "scan"),
        ((3, 40_000), 0, "scan"),
        ((20_000, 2, 17), 1, "scan"),
        ((8400, 36), 0, "look-back scan"),
        ((9000, 3), 0, "look-back scan"),
    ],
)
@pytest.mark.sampled(2)
def test_each_kind_of_tile_keeps_the_order(shape, axis, pattern, machine):
    a, b = (integers(*shape, dtype=np.uint32, seed=seed, low=0, high=2**32) for seed in range(2))
    function = fw.jit(lambda a, b: fw.linear_recurrence(a | 1, b, axis))
    assert_same(call(machine, function, a, b), hashed(a | 1, b, axis))
    (kernel,) = plan(machine, function, a, b).kernels
    assert machine == "cpu" or kernel._pattern.partition(" ")[2] == pattern


def nucleus(p):
    return p * (fw.cumulative_sum(p, 1) - p < 0.9)


def backward(x):
    return fw.flip(fw.cumulative_sum(fw.flip(x * 2, axis=1), 1), axis=1) * x


def segment_sums(x):
    lower = fw.arange(64)[:, None] > fw.arange(64)
    return fw.exp(fw.where(lower, fw.cumulative_sum(fw.where(lower, x[..., None], 0), -2), -fw.inf))


FUSED = {
    "consumer": (nucleus, (2, 20_000)),
    "flips": (backward, (3, 512)),
    "one flip": (lambda x: fw.cumulative_sum(fw.flip(x, axis=1), 1), (3, 512)),
    "masks": (segment_sums, (3, 64)),
    "narrow": (lambda x: fw.cumulative_max(fw.astype(x, fw.bfloat16) * 3, 0), (600, 64)),
    "logsumexp": (lambda x: fw.cumulative_logsumexp(x, 1), (4, 1000)),
    "product": (lambda x: fw.cumulative_prod(x * 0.1 + 1, 1).T, (4, 1000)),
}


@pytest.mark.shared
@pytest.mark.parametrize("name", FUSED)
def test_producers_and_consumers_fuse(name, device):
    function, shape = FUSED[name]
    x = abs(normal(*shape, scale=1e-4)) if name == "consumer" else normal(*shape)
    assert len(plan(device, function, x).kernels) == 1
    check(device, function, x)


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
@pytest.mark.parametrize(
    ("function", "shape"),
    [(backward, (4096, 4096)), (nucleus, (64, 128256)), (lambda x: fw.cumulative_sum(x, 0), (16384, 4096))],
)
def test_accesses_are_16_bytes_wide(function, shape):
    (built,) = compile_for_cuda(function, np.empty(shape, np.float32), both=False)
    accesses = [word for word in built.ptx.split() if word.startswith(("ld.global", "st.global"))]
    assert accesses and all(".v4." in access for access in accesses)


def test_gathers_and_scatters_fuse_and_are_checked(device):
    def function(x, places, out):
        out[:, ::2] = fw.cumulative_sum(x[:, places], 1) + x[:, places[::-1]]

    x, places, out = integers(3, 50), integers(700, low=0, high=50), np.zeros((3, 1400), np.int64)
    call(device, function, x, places, out)
    assert_same(out[:, ::2], x[:, places].cumsum(1) + x[:, places[::-1]])
    assert not out[:, 1::2].any()
    if device != "cuda":
        with pytest.raises(fw.OutOfRangeError):
            call(device, function, x, places + (np.arange(700) == 699) * 50, out)


def test_an_operand_may_be_overwritten(device):
    def function(x, y):
        y += fw.cumulative_sum(x, 0)
        x[...] = fw.cumulative_sum(x[::-1], 0)

    x, y = integers(20_000), integers(20_000, seed=1)
    wanted = x[::-1].cumsum(), y + x.cumsum()
    call(device, function, x, y)
    assert_same(np.stack([x, y]), np.stack(wanted))


def test_a_long_sum_is_accurate_and_repeatable(hardware):
    x = np.random.default_rng(0).random(2**24 + 4, np.float32)
    function, given = fw.jit(fw.cumulative_sum), to_device(x, hardware)
    first = to_host(function(given))
    assert_close(first, x.cumsum(dtype=np.float64), ulps=4)
    assert all((to_host(function(given)) == first).all() for _ in range(5))


@pytest.mark.shared
@pytest.mark.parametrize("length", [40, 1000, 9000])
def test_a_batch_invariant_row_has_the_same_bits_anywhere(length, device):
    function, x = fw.jit(lambda x: fw.cumulative_sum(x, 1), batch_invariant=True), normal(9, length, dtype=np.float64)
    whole = call(device, function, x)
    assert_same(call(device, function, x[7:8]), whole[7:8])
    assert_same(np.ascontiguousarray(call(device, function, np.asfortranarray(x))), whole)


def test_one_function_serves_lengths_that_vary(device):
    function = fw.jit(lambda x: fw.cumulative_sum(x, 1))
    for rows, length in [(2, 3), (3, 7), (4, 100), (5, 108), (3, 300), (7, 33), (2, 5000), (3, 40_000), (2, 5)]:
        x = integers(rows, length)
        assert_same(call(device, function, x), x.cumsum(1))


def test_a_plan_that_walks_is_not_kept_for_a_far_longer_axis():
    function = fw.jit(fw.cumulative_sum)
    patterns = [plan("emulator", function, np.empty(n, np.float32)).kernels[0]._pattern for n in (20_000, 10**7)]
    assert ["look-back" in pattern for pattern in patterns] == [False, True]


def test_an_axis_may_be_longer_than_32_bits_count():
    x = np.broadcast_to(np.int8(1), 2**32 + 8)
    (kernel,) = cuda_plan(lambda x: fw.cumulative_sum(x, dtype=fw.int8), x).kernels
    assert "typedef i64 idx" in kernel.source


def test_a_saved_plan_keeps_the_function(tmp_path):
    a, b = (integers(4, 50, dtype=np.uint32, seed=seed, low=0, high=2**32) | 1 for seed in range(2))
    function = fw.jit(lambda a, b: fw.associative_scan(affine, (a, b), True, 1)[1])
    function.plan(a, b).save(tmp_path / "scan.fw")
    for rows in (a, b), (a.T, b.T):
        assert_same(fw.load(tmp_path / "scan.fw")(*rows), hashed(*rows, 1, reverse=True))


def random_layout(random, x):
    """The same elements with their axes in any order in memory, perhaps flipped, spaced or misaligned."""
    order = random.permutation(x.ndim) if random.random() < 0.4 else np.arange(x.ndim)
    steps, start = random.choice([1, 1, 1, 1, 1, -1, 2], x.ndim), random.choice([0, 0, 0, 1])
    room = np.array(x.shape)[order] * abs(steps)
    memory = np.empty(start + room.prod(), x.dtype)[start:].reshape(room)
    view = memory[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = x
    return view


def random_shape(random):
    """Lengths lie about the powers of two and their small multiples, where tiles end."""

    def near_an_edge(bits):
        return int(
            max(0, random.choice([1, 1, 3, 5]) * 2 ** random.integers(bits + 1) + random.choice([-4, -1, 0, 0, 1, 4]))
        )

    length = near_an_edge(15)
    others = [near_an_edge(max(0, 14 - length.bit_length()) // count) for count in [2, 2][: random.integers(3)]]
    if len(others) == 1 and random.random() < 0.5:
        others = [near_an_edge(max(1, 15 - length.bit_length()))]
    axis = int(random.integers(len(others) + 1))
    return (*others[:axis], length, *others[axis:]), axis


def test_random_scans(machine, request):
    for seed in fuzz_seeds(request, max(1, request.config.getoption("examples") // 8)):
        random = np.random.default_rng([seed, machine.share])
        (shape, axis), reverse = random_shape(random), bool(random.integers(2))
        kind, note = random.choice(["hash", "sum", "max"]), f"seed {seed}, shape {shape}, axis {axis}"
        if kind == "hash":
            dtype = random.choice([np.uint8, np.uint16, np.uint32, np.uint64])
            members = [random.integers(2**63, size=shape).astype(dtype) | odd for odd in (1, 0)]
            combine, want = affine, hashed(*members, axis, reverse)
        else:  # small whole numbers tie, and their sums are exact in any order
            dtype = random.choice([np.float16, bfloat16, np.float32, np.float64])
            x = random.integers(-3, 4, shape).astype(np.float64)
            for special in (np.nan, np.inf, -np.inf):
                x[random.random(shape) * shape[axis] < 0.2] = special
            members, op = [x.astype(dtype)], {"sum": "add", "max": "maximum"}[kind]
            flipped = (axis,) if reverse else ()
            with np.errstate(invalid="ignore"):
                want = np.flip(getattr(np, op).accumulate(np.flip(x, flipped), axis), flipped).astype(dtype)

            def combine(left, right, op=getattr(fw, op)):  # noqa: B008
                return (op(left[0], right[0]),)

        function = fw.jit(lambda *x: fw.associative_scan(combine, x, reverse, axis)[-1])  # noqa: B023
        assert_same(call(machine, function, *(random_layout(random, x) for x in members)), want, note=note)
