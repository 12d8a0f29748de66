"""Random products, in random layouts and with random epilogues, against the reference. Each runs at several sizes."""

import random

import numpy as np

import fusewright as fw
from tests.support import bfloat16, e4m3, to_device
from tests.templates.matmul_support import laid_out, operand

LAYOUTS = ["row", "row", "column", "column", "row padded", "column padded", "row shifted", "column gapped"]
LENGTHS = [1, 2, 7, 8, 16, 24, 33, 40, 64, 72, 130, 144]


def step(rng, y, others):
    """One more piece of epilogue. `others` gives an argument that broadcasts against the result."""
    axis = rng.randrange(y.ndim)
    return rng.choice(
        [
            lambda: y + others(y.shape),
            lambda: y * others(y.shape[-1:]),
            lambda: fw.maximum(y, others((*y.shape[:-1], 1))),
            lambda: fw.where(y > 0, y, others(())),
            lambda: y.astype(rng.choice([fw.float16, fw.bfloat16, fw.float32])),
            lambda: fw.tanh(y),
            lambda: y + fw.arange(y.shape[-1]).astype(fw.int8),
            lambda: fw.moveaxis(y, axis, -1),
            lambda: y.reshape(-1, y.shape[-1]),
            lambda: y[(slice(None),) * axis + (slice(y.shape[axis] // 2, None),)],
            lambda: fw.flip(y, axis=axis),
            lambda: y - y.max(axis, keepdims=True),
            lambda: fw.concat([y, -y], axis=axis),
        ]
    )()


def program(seed, product):
    def function(a, b, c, pool, target):
        rng = random.Random(seed)

        def others(shape):
            size = 1
            for length in shape:
                size = size * length
            start = rng.choice([0, 0, 1, 8])
            return pool[start : start + size].reshape(shape).astype(rng.choice([fw.float16, fw.float32]))

        y = product(a, b)
        y = y * product(a, c) if rng.random() < 0.25 else y
        found = [y]
        for _ in range(rng.randrange(5)):
            found.append(step(rng, found[-1], others))
        results = [found[-1], *rng.sample(found, rng.randrange(2))]
        for _ in range(rng.choice([0, 0, 1, 2])):
            x = rng.choice(found)
            axes = tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))
            results.append(rng.choice([fw.sum, fw.max])(x.astype(fw.float32), axes))
        if rng.random() < 0.25:
            target[8 : 8 + found[-1].size] += found[-1].reshape(-1).astype(fw.float32)
        return results[1:] if len(results) > 1 and rng.random() < 0.3 else results

    return fw.jit(function, batch_invariant=seed % 7 == 0)


def matmul_case(rng):
    batches = rng.choice([((), ()), ((), ()), ((3,), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (3,))])

    def both():
        m, n, k = (rng.choice(LENGTHS) for _ in range(3))
        k *= rng.choice([1, 1, 1, 9])
        return (*batches[0], m, k), (*batches[1], k, n)

    return fw.matmul, both, laid_out


def conv_case(rng):
    count, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 1, 2, 4])
    taps, strides, gaps = (
        [rng.choice(choices) for _ in range(count)] for choices in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = [(rng.randrange(3), rng.randrange(3)) for _ in taps]
    options, kind = {"stride": strides, "padding": padding, "dilation": gaps, "groups": groups}, rng.randrange(3)
    spans = [(tap - 1) * gap + 1 for tap, gap in zip(taps, gaps, strict=True)]
    axes = list(zip(spans, strides, padding, strict=True))

    def both():
        n, c, k = rng.choice([1, 2, 3]), rng.choice([1, 3, 8, 16]), rng.choice([1, 5, 8, 16])
        lengths = [span + rng.randrange(14 // count) for span in spans]
        places = [
            (size + sum(sides) - span) // stride + 1 for size, (span, stride, sides) in zip(lengths, axes, strict=True)
        ]
        x, w, y = (n, c * groups, *lengths), (k * groups, c, *taps), (n, k * groups, *places)
        return [(x, w), (y, w), (y, x)][kind]

    def product(a, b):
        if kind == 0:
            return fw.conv(a, b, **options)
        if kind == 2:
            return fw.conv_weight_gradient(a, b, (a.shape[1], b.shape[1] // groups, *taps), **options)
        lengths = [
            max(1, n * stride + span - 1 - sum(sides))
            for n, (span, stride, sides) in zip(a.shape[2:], axes, strict=True)
        ]
        return fw.conv_data_gradient(a, b, (a.shape[0], b.shape[1] * groups, *lengths), **options)

    def placed(x, layout):
        return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if "column" in layout else laid_out(x, layout)

    return product, both, placed


def try_program(device, seed):
    rng = random.Random(seed)
    product, shapes, placed = rng.choice([matmul_case, matmul_case, conv_case])(rng)
    dtype = rng.choice([np.float16, np.float16, bfloat16, np.float32, np.float64, np.int8, e4m3])
    function, layouts = program(seed, product), [rng.choice(LAYOUTS) for _ in range(2)]
    pool, target = operand(400_000, dtype=np.float16), operand(400_000, dtype=np.float32)
    for _ in range(2):
        a, b = shapes()
        factors = (placed(operand(*shape, dtype=dtype, seed=i), layouts[i > 0]) for i, shape in enumerate((a, b, b)))
        fw.check(function, *(to_device(x, device) for x in (*factors, pool, target)))


def test_random_products(machine, request):
    count, seed = (request.config.getoption(name) for name in ("examples", "fuzz_seed"))
    for number in range(count // (2 if machine == "cuda" else 12)):
        own = seed * 1_000_000 + machine.share * 100_000 + number
        try:
            try_program(machine, own)
        except Exception as error:
            error.add_note(f"in try_program({machine!r}, {own})")
            raise
