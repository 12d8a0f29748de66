"""Random programs that run alike on NumPy and, traced, on fusewright; and random layouts for their inputs."""

import itertools
import math

import numpy as np
from hypothesis import strategies as st

from tests.support import bfloat16

LENGTHS = [1, 2, 3, 4, 5, 7, 8, 12, 16, 31, 32, 33, 40, 64, 100, 130, 256, 600, 1031, 2048, 40000]
_MOST_ELEMENTS = 300_000


class Choices:
    """One step's random numbers. Each is reduced to what the operands at hand allow."""

    def __init__(self, numbers):
        self.numbers = itertools.cycle(numbers)

    def __call__(self, options):
        return options[next(self.numbers) % len(options)]

    def axis(self, x):
        return self(range(x.ndim))

    def key(self, x):
        parts = np.s_[:, 1:, :-1, ::2, ::-1, -3:, 0, -1, :8]
        return (*(self(parts) for _ in range(self(range(1, x.ndim + 1)))), ...)


def fits(a, b):
    return all(m == 1 or n == 1 or m == n for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))


def _partner(pick, pool, x, into=False):
    def small(y):
        lengths = [m if n == 1 else n for m, n in zip((1,) * y.ndim + x.shape, (1,) * x.ndim + y.shape, strict=True)]
        return math.prod(lengths) <= (x.size if into else _MOST_ELEMENTS) and (not into or y.ndim <= x.ndim)

    return pick([y for y in pool if y.size and fits(x, y) and small(y)] or [x])


def _arithmetic(xp, pick, pool, x):
    y = _partner(pick, pool, x)
    return pick([xp.add, xp.subtract, xp.multiply, xp.maximum, xp.minimum, lambda a, b: xp.where(a > b, a, -b)])(x, y)


def _reduce(xp, pick, pool, x):
    axis = pick([-1, -1, 0, None, pick.axis(x), tuple({pick.axis(x), pick.axis(x)})])
    keepdims = pick([True, True, False])
    if pick([True, False]):
        return xp.sum(x, axis=axis, keepdims=keepdims, dtype=x.dtype)
    return pick([xp.max, xp.min])(x, axis=axis, keepdims=keepdims)


def _centre(xp, pick, pool, x):
    return x - xp.sum(x, axis=pick([-1, -1, 0, pick.axis(x)]), keepdims=True, dtype=x.dtype)


def _view(xp, pick, pool, x):
    options = [
        lambda: xp.moveaxis(x, pick.axis(x), pick.axis(x)),
        lambda: x[pick.key(x)],
        lambda: xp.expand_dims(x, axis=pick.axis(x)) if x.ndim < 4 else x,
    ]
    return pick(options)()


def _reshape(xp, pick, pool, x):
    shapes = [
        (-1,),
        (x.shape[0], -1),
        (-1, x.shape[-1]),
        x.shape[::-1],
        *((*x.shape[:-1], -1, n) for n in (2, 4, 8) if x.shape[-1] % n == 0 and x.ndim < 4),
    ]
    return xp.reshape(x, pick(shapes), copy=True)


def _join(xp, pick, pool, x):
    axis = pick.axis(x)
    if x.size > _MOST_ELEMENTS or pick([True, False, False]):
        return xp.roll(x, pick([1, -2, 8]), axis=axis)
    others = [y for y in pool if y.ndim == x.ndim and all(y.shape[a] == x.shape[a] for a in range(x.ndim) if a != axis)]
    return xp.concat([x, pick(others)], axis=axis)


def _indices(xp, pick, length):
    return (xp.arange(pick([1, 3, 9])) ** 2 * pick([1, 5]) + pick([0, 2])) % length - length * pick([0, 1])


def _take(xp, pick, pool, x):
    axis = pick.axis(x)
    return xp.take(x, _indices(xp, pick, x.shape[axis]), axis=axis)


def _update(xp, pick, pool, x):
    x += _partner(pick, pool, x, into=True)
    return x


def _assign(xp, pick, pool, x):
    axis = pick.axis(x)
    key = pick([pick.key(x), pick.key(x), ..., (*[slice(None)] * axis, _indices(xp, pick, x.shape[axis]))])
    if x[key].size:
        value = _partner(pick, pool, x[key], into=True)
        value = pick([value, value * 2, x[key] - value])
        x[key] = value.copy() if xp is np else value  # NumPy does not always notice an overlap
    return x


def _scan(xp, pick, pool, x):
    axis, is_flipped = pick([-1, 0, pick.axis(x)]), pick([False, False, True])
    x = xp.flip(x, axis=axis) if is_flipped else x
    options = [
        lambda: xp.cumulative_sum(x, axis=axis, dtype=x.dtype),
        lambda: np.maximum.accumulate(x, axis) if xp is np else xp.cumulative_max(x, axis),
    ]
    return xp.flip(pick(options)(), axis=axis) if is_flipped else pick(options)()


def _sort(xp, pick, pool, x):
    axis = pick([-1, -1, pick.axis(x)])
    k = min(x.shape[axis], pick([1, 2, 8, 50, 700]))
    first = (*[slice(None)] * (axis % x.ndim), slice(k))
    options = [
        lambda: xp.sort(x, axis=axis),
        lambda: xp.argsort(x, axis=axis, stable=True).astype(x.dtype),
        lambda: xp.take_along_axis(-x, xp.argsort(x, axis=axis, stable=True), axis=axis),
        lambda: np.sort(x, axis=axis)[first].copy() if xp is np else xp.top_k(x, k, axis=axis, largest=False)[0],
        lambda: xp.searchsorted(xp.sort(xp.reshape(pick([y for y in pool if y.size]), (-1,))), x).astype(x.dtype),
    ]
    return pick(options)()


def _scatter(xp, pick, pool, x):
    """Each slice along an axis goes to one of some targets, and perhaps most go to the same one."""
    axis, count = pick.axis(x), pick([1, 3, 40, 700])
    count = min(count, max(1, _MOST_ELEMENTS * x.shape[axis] // x.size))
    ids = xp.minimum(xp.arange(x.shape[axis]) ** 2 * pick([1, 7]) % (count * pick([1, 9])), count - 1)
    slices, is_sum = xp.moveaxis(x, axis, 0), pick([True, True, False])
    if xp is np:
        totals = np.full((count, *slices.shape[1:]), 0 if is_sum else np.iinfo(x.dtype).min, x.dtype)
        (np.add if is_sum else np.maximum).at(totals, ids, slices)
    else:
        totals = (xp.segment_sum if is_sum else xp.segment_max)(slices, ids, count)
    return xp.moveaxis(totals, 0, axis)


def _function(xp, pick, pool, x):
    options = [
        xp.tanh,
        xp.abs,
        xp.sigmoid,
        xp.gelu,
        xp.sin,
        lambda v: xp.exp(xp.tanh(v)),
        lambda v: xp.log(xp.abs(v) + 1),
        lambda v: v * 0.3,
        lambda v: v / (xp.abs(v) + 2),
    ]
    return pick(options)(x)


def _norm(xp, pick, pool, x):
    axis = pick([-1, -1, pick.axis(x)])
    options = [
        xp.layer_norm,
        xp.rms_norm,
        lambda v: xp.softmax(v, axis),
        lambda v: xp.log_softmax(v, axis),
        lambda v: v - xp.mean(v, axis, keepdims=True),
        lambda v: xp.var(v, axis),
    ]
    return pick(options)(x)


def _convert(xp, pick, pool, x):
    return xp.astype(x, pick([xp.float32, xp.bfloat16, xp.float16, xp.float64]))


EXACT_STEPS = [_arithmetic, _arithmetic, _reduce, _centre, _view, _view, _reshape, _join, _take, _update, _assign]
FLOAT_STEPS = [*EXACT_STEPS, _function, _function, _norm, _norm, _norm, _convert]
#: Mixed into either list, these meet every other kind of step as a producer and as a consumer.
IRREGULAR_STEPS = [_scan, _sort, _scatter] * 3


class Program:
    def __init__(self, steps, outputs):
        self.steps, self.outputs = steps, outputs

    def __repr__(self):
        steps = ", ".join(f"({step.__name__}, {numbers})" for step, numbers in self.steps)
        return f"Program([{steps}], {self.outputs})"

    def function(self, xp):
        steps, outputs = self.steps, self.outputs

        def program(*inputs):
            pool = list(inputs)
            for step, numbers in steps:
                pick = Choices(numbers)
                usable = [x for x in pool if x.ndim and x.size]
                pool.append(xp.asarray(step(xp, pick, pool, pick([*usable, *usable[-2:], *usable[-1:] * 4]))))
            return [pool[-1 - back % len(pool)] for back in outputs]

        return program


def _numbers(seed):
    """Hypothesis favours small numbers, which would favour each first option."""
    return np.random.default_rng(seed).integers(0, 10**4, 7).tolist()


def programs(steps):
    step = st.tuples(st.sampled_from(steps), st.integers(0, 2**30).map(_numbers))
    outputs = st.lists(st.integers(0, 5), max_size=2).map(lambda more: [0, *more])
    return st.builds(Program, st.lists(step, min_size=3, max_size=10), outputs)


@st.composite
def shapes(draw):
    """Two shapes of one rank, for a first call and a second."""
    random = np.random.default_rng(draw(st.integers(0, 2**30)))
    rank = random.choice([1, 2, 2, 2, 3, 3])
    while math.prod(first := random.choice(LENGTHS, rank).tolist()) > _MOST_ELEMENTS:
        pass
    second, axis = list(first), random.integers(rank)
    second[axis] = int(
        random.choice([1, 2, max(1, first[axis] - 1), first[axis] + 1, first[axis] + 8, 2 * first[axis]])
    )
    return first, second


def laid_out(values, layout):
    """The values in memory of another order, spacing, direction or alignment; the gaps hold NaN or -1."""
    random = np.random.default_rng(layout)
    if layout % 3 == 0:
        return values.copy()
    order = random.permutation(values.ndim)
    steps = random.choice([1, 1, 1, 2, -1], values.ndim)
    leads = random.choice([0, 0, 1, 8], values.ndim)
    lengths = [values.shape[axis] * abs(steps[axis]) + leads[axis] for axis in order]
    memory = np.full(lengths, -1 if values.dtype.kind == "i" else np.nan, values.dtype).transpose(np.argsort(order))
    view = memory[tuple(slice(lead, None) for lead in leads)][tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    return view


def inputs(shape, dtype, layouts):
    """Two arrays of the whole shape, then one for its last axis and one for the others."""
    random = np.random.default_rng(layouts)
    arrays = [
        random.integers(-9, 10, s) if np.dtype(dtype).kind == "i" else random.normal(size=s)
        for s in (shape, shape, shape[-1:], [*shape[:-1], 1])
    ]
    return [laid_out(values.astype(dtype), layout) for values, layout in zip(arrays, layouts, strict=True)]


LAYOUTS = st.one_of(st.just([0, 3, 6, 9]), st.lists(st.integers(0, 10**4), min_size=4, max_size=4))
FLOAT_DTYPES = st.sampled_from([np.float32, np.float32, bfloat16, np.float16, np.float64])
INTEGER_DTYPES = st.sampled_from([np.int32, np.int64, np.int16, np.int8])
