"""Random packings of weights against NumPy, and random prologues and epilogues around them against the reference."""

import math
import random

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cpu import codegen, compiler, levels
from tests.support import assert_same, bfloat16, call, e4m3, e5m2, integers, normal, plan, to_device
from tests.templates import test_gemv as gemv
from tests.templates.matmul_support import assert_matmul, laid_out

#: These lie about the edges of vectors, tiles, groups, chunks and blocks.
ROWS = [1, 1, 1, 2, 3, 4, 5, 8, 9, 16]
MANY_ROWS = [17, 32, 33, 65, 128]
COLUMNS = [16, 17, 24, 31, 33, 48, 63, 64, 65, 96, 127, 130, 160, 257]
DEPTHS = [128, 144, 160, 192, 256, 272, 384, 528, 1040]
LAYOUTS = ["row", "row", "row", "column", "column", "row padded", "column padded", "row shifted", "row gapped"]
WORDS = [(np.uint8, 4), (np.uint8, 4), (np.int8, 4), (np.uint8, 2), (np.int8, 8), (np.uint8, 8), (np.uint8, 1)]
WORDS += [(np.int32, 4), (np.int32, 4), (np.uint32, 8), (np.int32, 2), (np.int16, 4), (np.uint16, 8), (np.int64, 8)]


def rounded_up(length, multiple):
    return -(-length // multiple) * multiple


class Packing:
    """Random arrays, and a function of them that NumPy and fusewright both run. That gives [n, k] weights."""

    def __init__(self, rng, n, k, dtype):
        self.rng, self.arrays, self.dtype = rng, [], dtype
        self.is_packed = rng.random() < 0.8
        self.n, self.k = n, k
        if not self.is_packed:
            self.weights = self.argument(normal(n, k, dtype=dtype))
        elif rng.random() < 0.12 and dtype is not np.float16:
            self.weights = self.scaled(self.argument(normal(n, k, dtype=rng.choice([e4m3, e5m2]))))
        else:
            self.weights = self.scaled(self.decoded(*self.codes()))

    def argument(self, array):
        position = len(self.arrays)
        self.arrays.append(laid_out(array, self.rng.choice(LAYOUTS)) if array.ndim > 1 else array)
        return lambda xp, arrays: arrays[position]

    def codes(self):
        """A word's fields lie `run` apart along N or K. The words may be stored in blocks of a few columns."""
        rng, (word, bits) = self.rng, self.rng.choice(WORDS)
        count, run, axis = 8 * np.dtype(word).itemsize // bits, rng.choice([1, 1, 1, 2, 16]), rng.randrange(2)
        block = rng.choice([1, 1, 1, 8, 16])
        if axis == 1:
            self.k = rounded_up(self.k, count * run)
        padded = rounded_up(self.n, block * (count * run if axis == 0 else 1))
        self.n = n = padded if rng.random() < 0.7 else self.n
        shape = [padded, self.k]
        shape[axis] //= count
        shifts = list(range(0, count * bits, bits))[:: rng.choice([1, 1, -1])]
        style = rng.choice(["stack", "concat", "arange", "argument"] if count <= 4 else ["arange", "argument"])
        given = self.argument(np.array(shifts, word)) if style == "argument" else None
        stored = gemv.words(*((shape[0] // block, shape[1], block) if block > 1 else shape), dtype=word)
        words, mask = self.argument(stored), 2**bits - 1

        def unpacked(xp, arrays):
            x = words(xp, arrays).mT.reshape(shape) if block > 1 else words(xp, arrays)
            if count == 1:
                return x[:n]
            x = x.T if axis == 0 else x
            x = x.reshape(x.shape[0], -1, 1, run)
            if style == "stack":
                x = xp.stack([(x[:, :, 0] >> shift) & mask for shift in shifts], axis=2)
            elif style == "concat":
                x = xp.concat([(x[:, :, 0] >> shift) & mask for shift in shifts], axis=2)
            else:
                x = (
                    x >> (given(xp, arrays) if given else xp.arange(0, count * bits, bits, dtype=word))[:, None]
                ) & mask
            x = x.reshape(x.shape[0], -1)
            return (x.T if axis == 0 else x)[:n]

        return unpacked, bits

    def spread(self, make):
        """An array with an element for each group of weights, as one with an element for each weight."""
        rng, n, k = self.rng, self.n, self.k
        height, depth = rng.choice([1, 1, 1, 16, n]), math.gcd(k, rng.choice([16, 32, 48, 64, 128, k]))
        small = self.argument(make(-(-n // height), k // depth))
        if rng.random() < 0.15 and height == 1:
            groups = self.argument(integers(k, dtype=np.int32, low=0, high=k // depth))
            return lambda xp, arrays: small(xp, arrays)[:, groups(xp, arrays)]
        return lambda xp, arrays: xp.repeat(xp.repeat(small(xp, arrays), depth, axis=1), height, axis=0)[:n]

    def decoded(self, codes, bits):
        rng, half = self.rng, 2 ** (min(bits, 7) - 1)
        narrow, kind = rng.choice([np.int8, np.int8, np.int16, np.int32, np.uint8]), rng.randrange(5)
        if kind == 0 and bits < 8:
            table = self.argument(normal(2**bits, dtype=rng.choice([self.dtype, np.float32])))
            return lambda xp, arrays: table(xp, arrays)[codes(xp, arrays)]
        if kind == 1:
            zeros = self.spread(lambda *shape: gemv.words(*shape, dtype=np.int8).astype(narrow))
            return lambda xp, arrays: codes(xp, arrays).astype(narrow) - zeros(xp, arrays)

        def signed(xp, arrays):
            x = codes(xp, arrays).astype(narrow)
            if kind == 2:
                return xp.where(x >= half, x - half - half, x)
            spare = 8 * np.dtype(narrow).itemsize - bits
            return (x << spare) >> spare if kind == 3 else x - half

        return signed

    def scaled(self, values):
        rng, dtype = self.rng, self.dtype
        working = rng.choice([dtype, np.float32])
        scales, zeros = (
            self.spread(lambda *shape, seed=seed: normal(*shape, dtype=working, scale=0.01, seed=seed))
            if rng.random() < chance
            else None
            for seed, chance in enumerate([0.85, 0.25])
        )

        def weights(xp, arrays):
            x = values(xp, arrays).astype(np.float32).astype(working)
            x = x * scales(xp, arrays) if scales else x
            return (x + zeros(xp, arrays) if zeros else x).astype(dtype)

        return weights


def is_gemv(device, function, *args):
    return any("GEMV" in kernel._pattern for kernel in plan(device, function, *args).kernels)


def try_packing(device, rng, packing, rows):
    """Some rows of x pick single weights, which must come out with NumPy's own bits."""
    x = normal(rows, packing.k, dtype=packing.dtype, seed=2)  # the weights, which may have its shape, take other seeds
    picked = integers(rows // 2, low=0, high=packing.k)
    x[: rows // 2] = np.eye(packing.k, dtype=packing.dtype)[picked]
    x, weights = laid_out(x, rng.choice(LAYOUTS)), packing.weights
    function = fw.jit(lambda x, *arrays: x @ weights(fw, arrays).T)
    got, want = call(device, function, x, *packing.arrays), weights(np, packing.arrays).T
    assert_same(got[: rows // 2], want[picked], signed_zeros=False)
    assert_matmul(got, x, want)
    return is_gemv(device, function, x, *packing.arrays)


def prologue(rng, x, gain):
    return rng.choice(
        [
            lambda: x,
            lambda: x * gain,
            lambda: fw.silu(x) * gain,
            lambda: fw.rms_norm(x, gain),
            lambda: fw.layer_norm(x, gain, gain),
            lambda: x / fw.max(abs(x), axis=-1, keepdims=True),
            lambda: fw.concat([fw.rms_norm(x[:, 16:], gain[16:]), fw.zeros_like(x[:, :16])], axis=1),
        ]
    )()


def epilogue(rng, y, other, bias):
    """`other` gives a second product of the same shape."""
    rows, n = y.shape
    head = math.gcd(n, rng.choice([2, 8, 32, 64]))
    heads, half = y.reshape(rows, -1, head), head // 2
    return rng.choice(
        [
            lambda: y,
            lambda: y + bias[:n],
            lambda: fw.tanh(y) * other(),
            lambda: y[:, n // 3 :] * 2,
            lambda: fw.tanh(y[:, : n // 2]) * y[:, n // 2 : n // 2 * 2],
            lambda: heads + fw.concat([-heads[..., half:], heads[..., :half]], axis=-1) * bias[:head],
            lambda: y[:, : n - 1 : 2] - y[:, 1::2],
            lambda: y.astype(fw.float32).T,
        ]
    )()


def try_program(device, rng, packings, rows):
    seed, counts, weights = rng.random(), [len(x.arrays) for x in packings], [x.weights for x in packings]

    @fw.jit
    def function(x, gain, bias, residual, cache, at, *arrays):
        own = random.Random(seed)
        h = x + prologue(own, x, gain) if own.random() < 0.3 else x
        x = prologue(own, h, gain)
        first, second = (x @ w(fw, part).T for w, part in zip(weights, (arrays, arrays[counts[0] :]), strict=True))
        n = min(first.shape[1], second.shape[1])
        results = [epilogue(own, first, lambda: second if second.shape == first.shape else first, bias)]
        results += own.sample([h, x], own.choice([0, 0, 1, 2]))
        way = own.randrange(4)
        if way == 0:
            results.append(epilogue(own, second, lambda: second, bias))
        elif way == 1:
            residual[:, :n] += second[:, :n]
        elif way == 2:
            cache[at, : second.shape[1]] = second
        return results

    dtype, k, n = packings[0].dtype, packings[0].k, max(packing.n for packing in packings)
    inputs = [laid_out(normal(rows, k, dtype=dtype), rng.choice(LAYOUTS)), normal(k, dtype=dtype)]
    inputs += [normal(n, dtype=dtype), normal(rows, n, dtype=dtype), normal(rows + 3, n, dtype=dtype)]
    inputs += [np.arange(rows)[::-1] + 2, *(array for packing in packings for array in packing.arrays)]
    fw.check(function, *(to_device(x, device) for x in inputs))
    return is_gemv(device, function, *inputs)


def try_case(device, seed):
    """Gives whether the case ran as a GEMV."""
    rng = random.Random(seed)
    n, k, dtype = rng.choice(COLUMNS), rng.choice(DEPTHS), rng.choice([bfloat16, np.float16, np.float32])
    if rng.random() < 0.05:
        n, k = (2100, 128) if rng.random() < 0.5 else (24, 4112)
    first = Packing(rng, n, k, dtype)
    rows = rng.choice(ROWS + MANY_ROWS * first.is_packed)
    second = Packing(rng, rng.choice([first.n, n, rng.choice(COLUMNS)]), first.k, dtype)
    if second.k != first.k or rng.random() < 0.5:
        return try_packing(device, rng, first, min(rows, first.n))
    return try_program(device, rng, [first, second], min(rows, first.n, second.n))


def try_cases(device, request, first, count):
    seeds = [request.config.getoption("fuzz_seed") * 1_000_000 + first + number for number in range(count)]
    gemvs = 0
    for seed in seeds:
        try:
            gemvs += try_case(device, seed)
        except Exception as error:
            error.add_note(f"in try_case({device!r}, {seed})")
            raise
    assert gemvs >= count // 2 - 1


def test_random_gemvs(machine, request):
    count = request.config.getoption("examples")
    try_cases(machine, request, machine.share * 100_000, count // (4 if machine in ("cpu", "cuda") else 8))


def test_random_packings_with_many_rows(machine, request):
    first = request.config.getoption("fuzz_seed") * 1_000_000 + machine.share * 100_000
    for seed in range(first, first + request.config.getoption("examples") // 8):
        rng = random.Random(seed)
        n, k = rng.choice(COLUMNS), rng.choice([64, 128, 192, 256, 272, 576])
        packing = Packing(rng, n, k, rng.choice([bfloat16, bfloat16, np.float16, np.float32]))
        try:
            try_packing(machine, rng, packing, rng.choice([129, 200, 257, 530]))
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("lanes", "level"), [(4, 0), (16, 0), (4, -1), (16, -1)])
def test_a_cpu_kernel_may_be_built_for_other_registers(lanes, level, request, monkeypatch):
    """It must compile for the oldest and the newest instruction set, even if this CPU can run only its own."""
    wanted = levels.buildable()[level]

    def build(code):
        binary = compiler.compile_library(code.source, level=wanted)
        return binary if wanted in levels.levels() else compiler.compile_library(code.source)

    monkeypatch.setattr(codegen, "simd_lanes", lambda: lanes)
    monkeypatch.setattr(compiler, "build", build)
    try_cases("cpu", request, 60_000 + 1000 * lanes + 500 * level, request.config.getoption("examples") // 16)
