"""Random programs that move elements about. Each runs on NumPy's arrays, on traced ones and on PyTorch's tensors.

Every step is linear, with integer coefficients, so wrapping integers give exact results at any depth.
"""

import itertools
import math
import random

import numpy as np
import torch

import fusewright as fw


class NumPy:
    concat, stack, flip, roll, repeat, tile = map(
        staticmethod, (np.concatenate, np.stack, np.flip, np.roll, np.repeat, np.tile)
    )
    zeros_like, copy = staticmethod(np.zeros_like), staticmethod(np.copy)


class Fusewright:
    concat, stack, flip, roll, repeat, tile = map(
        staticmethod, (fw.concat, fw.stack, fw.flip, fw.roll, fw.repeat, fw.tile)
    )
    zeros_like, copy = staticmethod(fw.zeros_like), staticmethod(fw.Array.copy)


class Torch:
    concat, stack, tile, zeros_like, copy = map(
        staticmethod, (torch.cat, torch.stack, torch.tile, torch.zeros_like, torch.clone)
    )
    flip = staticmethod(lambda x, axis: torch.flip(x, [axis]))
    roll = staticmethod(lambda x, shift, axis: torch.roll(x, shift, axis))
    repeat = staticmethod(lambda x, count, axis: torch.repeat_interleave(x, count, axis))


def along(x, axis, start=None, stop=None, step=None):
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


# A step takes a namespace, a matrix and a random number generator. It returns a matrix, and how many ops it called.
# Lengths stay as they are, or are regrouped.


def rolls(xp, x, draw):
    axis, shift = draw.choice([None, 0, 1]), draw.randint(1, 3)
    return xp.roll(x, shift, axis=axis) - xp.roll(x, -shift, axis=axis) * 2, 4


def roll_of_both_axes(xp, x, draw):
    return xp.roll(x, (draw.randint(-3, 3), draw.randint(1, 3)), axis=(0, 1)), 2


def periodic_stencil(xp, x, draw):
    return sum((xp.roll(x, shift, axis=axis) for axis in (0, 1) for shift in (1, -1)), x * -3), 9


def scan_step(xp, x, draw):
    axis, gap = draw.randrange(2), draw.randint(1, 3)
    sums = along(x, axis, gap) + along(x, axis, None, -gap)
    return xp.concat([along(x, axis, None, gap), sums], axis=axis), 5


def shift(xp, x, draw):
    axis = draw.randrange(2)
    return x + xp.concat([xp.zeros_like(along(x, axis, None, 1)), along(x, axis, None, -1)], axis=axis), 5


def padded_stencil(xp, x, draw):
    for axis in (0, 1):
        x = xp.concat([along(x, axis, None, 1), x, along(x, axis, -1)], axis=axis)
    return x[2:, 1:-1] + x[:-2, 1:-1] - x[1:-1, 2:] + x[1:-1, :-2], 13


def jacobi(xp, x, draw):
    new = xp.copy(x)
    new[1:-1, 1:-1] = x[2:, 1:-1] + x[:-2, 1:-1] - x[1:-1, 2:] + x[1:-1, :-2]
    return new, 9


def boundary(xp, x, draw):
    x = x * 3
    x[draw.randrange(2)] = x[-2]
    x[:, -1] = x[:, draw.randrange(2)]
    return x, 5


def mirror(xp, x, draw):
    return x * 2 - xp.flip(x, axis=draw.randrange(2)), 3


def tiling(xp, x, draw):
    rows, columns = x.shape
    return xp.tile(x, (2, 2))[1 : rows + 1, 2 : columns + 2] + x, 3


def repetition(xp, x, draw):
    axis = draw.randrange(2)
    return along(xp.repeat(x, 2, axis=axis), axis, 1, x.shape[axis] + 1) - x, 3


def shuffle(xp, x, draw):
    axis = draw.randrange(2)
    cuts = [0, *sorted(draw.sample(range(1, x.shape[axis]), min(x.shape[axis] - 1, draw.randint(2, 9)))), None]
    pieces = [along(x, axis, start, stop) for start, stop in itertools.pairwise(cuts)]
    draw.shuffle(pieces)
    return xp.concat(pieces, axis=axis), len(pieces) + 1


def stacked_rows(xp, x, draw):
    return xp.stack([x[row] - x[row - 1] * 2 for row in range(x.shape[0])], axis=0), 4 * x.shape[0] + 1


def regrouping(xp, x, draw):
    size = math.prod(x.shape)
    rows = draw.choice([n for n in range(4, 21) if size % n == 0 and size // n >= 4])
    return x.T.reshape(rows, size // rows), 2


def butterfly(xp, x, draw):
    pairs = x.reshape(-1, 2, draw.choice([1, 2, 4, 8]))
    return xp.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1).reshape(x.shape), 9


STEPS = (
    rolls, roll_of_both_axes, periodic_stencil, scan_step, shift, padded_stencil, jacobi, boundary, mirror, tiling,
    repetition, shuffle, stacked_rows, regrouping, butterfly,
)  # fmt: skip
SHAPE = (12, 20)


def program(xp, steps, seed):
    """The function of a matrix that takes these steps in turn."""

    def function(x):
        for number, step in enumerate(steps):
            x, _ = step(xp, x, random.Random(seed * 1000 + number))
        return x

    return function


def count_ops(steps, seed):
    x, total = np.zeros(SHAPE), 0
    for number, step in enumerate(steps):
        x, ops = step(NumPy, x, random.Random(seed * 1000 + number))
        total += ops
    return total


def random_steps(seed, most):
    """Few kinds of step, so that each meets itself and the others many times."""
    draw = random.Random(seed)
    return draw.choices(draw.sample(STEPS, draw.randint(1, 3)), k=draw.randint(2, most))
