"""Random NumPy programs with scalars, indexing, in-place operators and outside state, over several calls.

Each is Python source, so that it reads its globals, cells and objects as a user's program does. NumPy is the oracle.
"""

import random
import re

import numpy as np
import pytest

import fusewright as fw
from tests.support import fuzz_seeds

PRELUDE = """
import numpy as np

class Model:
    gain = 0.5

    def __init__(self):
        self.steps, self.weight, self.last = 0, np.arange(4.0).astype(FLOAT), np.ones(4, FLOAT)

    @property
    def scale(self):
        return self.gain * 2

    def __getitem__(self, key):
        return settings[key]

model, settings, log, total = Model(), {"rate": 0.25, "place": 1}, [np.ones(4, FLOAT)], 0
rng = np.random.default_rng(0)

def function(a, m, n, s, k):
    global total
    v, w, p, q = a * 1, model.weight, a[0], n.sum()
"""
# Every value is a small multiple of a power of two, so each op is exact or rounds once, and no sum's order matters.
VECTORS = ["a", "v", "w", "n", "m[1]", "m[:, 0]", "a[::-1]", "m[n.argmax()]", "model.last", "log[-1]", "a[n % 4]"]
SCALARS = [
    "p",
    "q",
    "s",
    "k",
    "a[2]",
    "m[1, -1]",
    "v.max()",
    "n.sum()",
    "n[k]",
    "np.int8(3)",
    "np.float32(0.5)",
    "2",
    "0.75",
]
OUTSIDE = ["model.scale", "model.steps", "model['rate']", "total", "len(log)", "a[settings['place']]"]
TARGETS = ["a", "v", "w", "m[1]", "m[:, 2]", "a[::-1]", "m[n.argmin()]", "model.weight"]
EFFECTS = [
    "model.steps += 1",
    "total = total + {scalar}",
    "log.append({vector})",
    "model.last = {vector} * 1.0",
    "settings['rate'] = -settings['rate']",
    "v = v + rng.integers(0, 4, 4)",
    "p = rng.integers(0, 4)",
]
STATEMENTS = [
    "v = {vector} * 1.0",
    "w = {target}",
    "p = {scalar}",
    "q = p",
    "p {sign}= {scalar}",
    "q {sign}= {scalar}",
    "{target} {sign}= {any}",
    "{target} {sign}= {any}",
    "{target}[{index}] = {scalar}",
    "{target}[{index}] {sign}= {scalar}",
    "a[0], v[{index}] = v[{index}], a[0]",
    "v[1:] = ({vector})[:-1] * 1",
    "v[n > 1] = 2",
    "n[k] = n[0] + 1",
    "v = v * (2 if isinstance(p, np.floating) else 1)",
]


def source(rng):
    has_effects = rng.random() < 0.5

    def expression(leaves, depth=0):
        if depth > 1 or rng.random() < 0.5:
            return rng.choice(leaves)
        if rng.random() < 0.2:
            return f"({expression(leaves, depth + 1)} / 2)"
        return f"({expression(leaves, depth + 1)} {rng.choice('+-*')} {expression(SCALARS + OUTSIDE, 2)})"

    def statement():
        return rng.choice(EFFECTS if has_effects and rng.random() < 0.3 else STATEMENTS).format(
            vector=expression(VECTORS),
            scalar=expression(SCALARS + OUTSIDE),
            any=expression(rng.choice([VECTORS, SCALARS])),
            target=rng.choice(TARGETS),
            index=rng.choice(["0", "-1", "k", "settings['place']", "n.argmax()"]),
            sign=rng.choice("+-*"),
        )

    lines = [statement() for _ in range(rng.randint(3, 8))] + ["return v * 1, w * 1, p, q"]
    return PRELUDE + "".join(f"    {line}\n" for line in lines)


def observe(text, seed, jit):
    """What each of four calls returned and left behind. The outside changes between them."""
    rng, scope = random.Random(seed), {"__name__": "program"}
    data, scope["FLOAT"] = np.random.default_rng(seed), rng.choice([np.float32, np.float64])
    exec(text, scope)
    function, model, seen = jit(scope["function"]), scope["model"], []
    integer, scalar = rng.choice([np.int8, np.int32, np.int64]), rng.choice([float, np.float32, np.float64, np.int16])
    for _ in range(4):
        a, m = (data.integers(-3, 4, shape).astype(scope["FLOAT"]) for shape in [4, (4, 4)])
        n = data.integers(0, 4, 4).astype(integer)
        results = function(a, m, n, scalar(rng.randint(1, 3)), rng.randrange(4))
        state = model.steps, model.weight, model.last, scope["total"], *scope["log"], *scope["settings"].values()
        seen.append([np.array(x) for x in (*results, a, m, n, *state)])
        match rng.randrange(5):
            case 0:
                rng.choice([model, type(model)]).gain = rng.randint(1, 4) / 4
            case 1:
                scope["settings"].update(rate=rng.randint(1, 4) / 2, place=rng.randrange(4))
            case 2:
                model.weight = data.integers(-3, 4, 4).astype(scope["FLOAT"])
            case 3:
                scope["log"][-1] = scope["log"][-1] + 1
    return seen


def compare(seed):
    """False if NumPy rejects the program, or if we refuse it."""
    text = source(random.Random(seed))
    with np.errstate(all="ignore"):
        try:
            want = observe(text, seed, lambda function: function)
        except (TypeError, OverflowError):
            return False
        try:
            got = observe(text, seed, fw.jit)
        except fw.FusewrightError as refusal:
            assert re.search("overlap in memory|does not fit|Store a copy", str(refusal)), f"{refusal}\n{text}"
            return False
    for call, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        for position, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            note = f"seed {seed}, call {call}, value {position}\n{text.removeprefix(PRELUDE)}"
            assert (x.dtype, x.shape) == (y.dtype, y.shape), note
            np.testing.assert_array_equal(x, y, err_msg=note)
    return True


@pytest.mark.usefixtures("no_compiler")
def test_random_programs_mean_what_numpy_says(request):
    compared = list(map(compare, fuzz_seeds(request, request.config.getoption("examples") * 3)))
    assert sum(compared) > 0.8 * len(compared)


def test_random_programs_mean_the_same_in_kernels(request):
    count = max(2, request.config.getoption("examples") // 5)
    assert sum(compare(seed + 50_000) for seed in fuzz_seeds(request, count))
