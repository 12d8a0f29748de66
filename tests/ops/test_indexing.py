"""Views, gathers and writes. The oracle is the same Python function, run on NumPy."""

import numpy as np
import pytest

import fusewright as fw
from tests.support import assert_same, bfloat16, integers, normal, plan, run

READS = {
    "reshape": lambda xp, x, i: (xp.reshape(x, (-1, 4)), xp.reshape(xp.permute_dims(x, (2, 0, 1)), (x.shape[1], -1))),
    "axes": lambda xp, x, i: (
        xp.moveaxis(x, (0, 1), (2, 0)),
        x.mT,
        xp.squeeze(xp.expand_dims(x, axis=(0, -1)), axis=0),
    ),
    "slices": lambda xp, x, i: (
        x[1:, ::2, -3:],
        x[::-1, 4:1:-2],
        x[..., None, 2],
        x[-1],
        x[3:3],
        x[:99, -99:],
        x[0, 1, 2],
    ),
    "broadcast": lambda xp, x, i: (xp.broadcast_to(x[:, :1], (2, *x.shape)), *xp.broadcast_arrays(x[0], x[:, :1, :1])),
    "joins": lambda xp, x, i: (
        xp.concat([x, x[:, :2] * 2, x[:, :0]], axis=1),
        xp.stack([x, -x], axis=-1),
        xp.concat([x, x[0]], axis=None),
    ),
    "rope": lambda xp, x, i: xp.concat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], axis=-1) * x,
    "repeats": lambda xp, x, i: (
        xp.repeat(x, 3, axis=1),
        xp.tile(x, (2, 1, 1, 2)),
        xp.roll(x, (2, -1), axis=(0, 2)),
        xp.roll(x, 5),
    ),
    "flip": lambda xp, x, i: (xp.flip(x), xp.flip(x, axis=1), *xp.unstack(x, axis=0), xp.tril(x), xp.triu(x, k=2)),
    "take": lambda xp, x, i: (xp.take(x, i[0], axis=0), xp.take(x, i, axis=2), xp.take(xp.reshape(x, (-1,)), i)),
    "arrays": lambda xp, x, i: (x[i], x[:, i], x[i, :, i[0]], x[1:, i, i], x[i, 2], x[[0, 2]]),
    "along": lambda xp, x, i: xp.take_along_axis(x, xp.argmax(x, axis=1, keepdims=True), axis=1),
    "creation": lambda xp, x, i: (
        xp.arange(x.shape[0]),
        xp.arange(9, 1, -3),
        xp.full((2, x.shape[1]), 7),
        xp.zeros_like(x),
        xp.ones_like(i),
        xp.full_like(x, 2.5),
        xp.ones(3, dtype=x.dtype),
    ),
}


def accumulate(xp, x, y, i):
    x += y
    x *= x


def overwrite_with_own_transpose(xp, x, y, i):
    x[...] = x.T


def read_through_broadcast(xp, x, y, i):
    x -= x[0]
    y -= xp.max(y, axis=1, keepdims=True)


def keep_old_value(xp, x, y, i):
    old = x * 2
    x[2] = y[0]
    return old + x, x[2] * 1


def swap(xp, x, y, i):
    old = x.copy()
    x[...] = y
    y[...] = old


def swap_rows(xp, x, y, i):
    old = x[1].copy()
    x[1] = y[3]
    y[3] = old


def through_views(xp, x, y, i):
    row, column = x[1], x.T[2]
    row += 5
    x[:, ::2] = y[:, 1::2]
    xp.reshape(y, (-1,))[3::7] = 1
    return column * 1, row * 1


def shifted(xp, x, y, i):
    x[1:] = x[:-1]
    y[:, :-1] += y[:, 1:]


def repeated_indices(xp, x, y, i):
    x[i] = y[: i.shape[0]]
    y[:, i] += 1
    x[i, i[::-1]] = 7


def masked(xp, x, y, i):
    x[y > 0] = 3
    y[x[:, 0] > 0] = x[1]


def on_intermediates(xp, x, y, i):
    z = x * 2
    first = z.copy()
    z[0] = 1
    second = z.copy()
    z[i] = 4
    return first, second, z


WRITES = [
    accumulate,
    overwrite_with_own_transpose,
    read_through_broadcast,
    keep_old_value,
    swap,
    swap_rows,
    through_views,
    shifted,
    repeated_indices,
    masked,
    on_intermediates,
]


def as_list(result):
    return [] if result is None else list(result) if isinstance(result, tuple) else [result]


@pytest.mark.parametrize("name", READS)
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_reads(device, name):
    x, indices, program = normal(5, 6, 16), integers(2, 3, low=-5, high=5, dtype=np.int32), READS[name]
    got = run(device, lambda *args: program(fw, *args), x, indices)
    for result, want in zip(as_list(got), as_list(program(np, x, indices)), strict=True):
        assert_same(result, want)


@pytest.mark.parametrize("program", WRITES)
@pytest.mark.parametrize("size", [6, 520])
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_writes(device, program, size):
    ours, theirs = ([integers(size, size), integers(size, size, seed=1), np.array([3, -1, 3, 0, 3])] for _ in range(2))
    got, want = run(device, lambda *args: program(fw, *args), *ours), program(np, *theirs)
    for result, expected in zip(as_list(got) + ours, as_list(want) + theirs, strict=True):
        assert_same(result, expected)


def test_the_last_of_many_repeated_indices_wins(device):
    x, indices, values = normal(300, 8), integers(5000, low=0, high=290), normal(5000, 8)
    want = x.copy()
    want[indices] = values
    run(device, lambda x, i, v: x.__setitem__(i, v), x, indices, values)
    assert_same(x, want)


def test_a_cache_update_touches_only_its_slot_and_keeps_its_plan(device):
    @fw.jit
    def store(cache, slot, k):
        cache[slot] = k

    cache = normal(64, 4, 32, dtype=bfloat16)
    want, plans = cache.copy(), set()
    for slot in (5, 0, 63, -2, 1):
        k = want[slot] = normal(4, 32, dtype=bfloat16, seed=slot + 2)
        run(device, store, cache, slot, k)
        plans.add(plan(device, store, cache, slot, k))
    assert_same(cache, want)
    (only,) = plans
    assert [kernel.bytes_moved for kernel in only.kernels] == [2 * k.nbytes]
    with pytest.raises(IndexError, match="index 64 is out of range for an axis of length 64"):
        run(device, store, cache, 64, k)


def test_run_time_slice_bounds(device):
    function, x = fw.jit(lambda v, start, stop: v[:, start:stop] * 2), normal(3, 40)
    for start, stop in [(8, 24), (9, 25), (0, 40), (3, 4), (-5, 99), (30, 2), (16, 32), (-99, -1)]:
        assert_same(run(device, function, x, start, stop), x[:, start:stop] * 2)


def test_fill_and_drop(device):
    x, indices, filler = normal(4, 8), np.array([1, 9, -1, -5, 2**40]), np.full(8, -1, np.float32)
    got = run(device, lambda v, i: fw.take(v, i, axis=0, mode="fill", fill_value=-1), x, indices)
    assert_same(got, np.stack([x[1], filler, x[3], filler, filler]))
    want, values = x.copy(), normal(5, 8)
    want[[1, 3]] = values[[0, 2]]
    run(device, lambda v, i, new: fw.put(v, i, new, axis=0, mode="drop"), x, indices, values)
    assert_same(x, want)


def test_checks_ignore_elements_outside_their_part_of_a_join(device):
    x, divisors, indices = integers(40), integers(40, low=1), integers(9, low=0, high=40)
    got = run(device, lambda v, d, i: fw.concat([v // d, v[i], v % d]), x, divisors, indices)
    assert_same(got, np.concatenate([x // divisors, x[indices], x % divisors]))


def test_a_bad_index_raises_before_anything_is_written():
    @fw.jit
    def update(cache, steps, slots, k):
        steps += 1
        cache[slots] = k

    cache, steps = np.zeros((4, 3)), np.zeros(1)
    with pytest.raises(fw.OutOfRangeError):
        update(cache, steps, np.array([0, 4]), np.ones((2, 3)))
    assert not cache.any() and not steps.any()
    for bad in (np.array([-5]), np.array([2**63], np.uint64)):
        with pytest.raises(IndexError):
            fw.take(cache, bad, axis=0)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x[x > 0], fw.TracingError, "depends on values"),
        (lambda x: x[0, 0, 0, 0], IndexError, "too many indices"),
        (lambda x: x[1.5], fw.ArgumentError, "cannot index with 1.5"),
        (lambda x: x[x[0, 0]], fw.DTypeError, "indices must be integers"),
        (lambda x: x[0, :, fw.arange(2)], fw.ArgumentError, "NumPy and PyTorch order the axes differently"),
        (lambda x: fw.reshape(x, (5, -1)), fw.ShapeError, "cannot reshape"),
        (lambda x: fw.concat([x, x[0]]), fw.ShapeError, "cannot join"),
        (lambda x: x[:1].__iadd__(x), fw.ShapeError, "in-place operator cannot change shape"),
        (lambda x: x.__setitem__(..., x.mT), fw.ShapeError, "assignment cannot broadcast"),
        (lambda x: x.astype(fw.int32).__imul__(0.5), fw.DTypeError, "cannot put float64 into int32"),
        (lambda x: fw.broadcast_to(x, (2, *x.shape)).__iadd__(1), fw.TracingError, "through a broadcast"),
        (lambda x: fw.reshape(x.mT, (-1,)).__iadd__(1), fw.TracingError, "view or a copy"),
    ],
)
def test_refusals(function, error, words):
    x = normal(2, 3, 4)
    with pytest.raises(error, match=words):
        fw.jit(function)(x)
    assert_same(x, normal(2, 3, 4))
