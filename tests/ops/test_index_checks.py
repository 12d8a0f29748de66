"""An index out of range is an error even where the address that it leads to does not depend on it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.support import assert_same, call, integers, normal
from tests.torch.support import agrees


class NumPy:
    """The ops that fusewright spells in another way."""

    def __getattr__(self, name):
        return getattr(np, name)

    @staticmethod
    def put(x, indices, values, axis):
        np.moveaxis(x, axis, 0)[indices] = values
        return x

    @staticmethod
    def gradient_of_rows(x, indices):
        total = np.zeros_like(x)
        np.add.at(total, indices, 1)
        return total


class Fusewright:
    def __getattr__(self, name):
        return getattr(fw, name)

    @staticmethod
    def gradient_of_rows(x, indices):
        rows, pullback = fw.vjp(lambda v: v[indices], x)
        return pullback(fw.ones_like(rows))[0]


def assigned(x, key, value):
    x[key] = value
    return x


#: Each takes x, of shape (rows, 16), and five indices into its rows. The number is that of the rows.
PROGRAMS = {
    "one row": (1, lambda xp, x, i: x[i]),
    "one column": (1, lambda xp, x, i: x.T[:, i] * 2),
    "one of two indices": (1, lambda xp, x, i: x[i, xp.arange(5)]),
    "a 0-d index": (1, lambda xp, x, i: x[xp.max(i)] + x[xp.min(i)]),
    "a slice of one row": (1, lambda xp, x, i: xp.concat([x, x * 2])[1:][i]),
    "take_along_axis": (1, lambda xp, x, i: xp.take_along_axis(x[:, :5], i[None], axis=0)),
    "a broadcast": (3, lambda xp, x, i: xp.broadcast_to(x[0], (3, 16))[i]),
    "a constant": (3, lambda xp, x, i: xp.ones_like(x)[i] + x[0]),
    "an iota along another axis": (3, lambda xp, x, i: (xp.zeros_like(x, dtype=i.dtype) + xp.arange(16))[i]),
    "an index that is itself gathered": (1, lambda xp, x, i: x[xp.zeros_like(i)[:1][i]]),
    "an index that is a reduction": (1, lambda xp, x, i: x[xp.sum(xp.zeros_like(i)[:1][i])]),
    "a sum": (1, lambda xp, x, i: xp.sum(x[i], axis=1)),
    "a row that is used twice": (1, lambda xp, x, i: x[i] - xp.max(x[i], axis=1, keepdims=True)),
    "a reduction's one result": (1, lambda xp, x, i: xp.sum(x, axis=1)[i]),
    "a piece of a join": (1, lambda xp, x, i: xp.concat([x, x[i], x])),
    "a matmul's operand": (1, lambda xp, x, i: xp.tile(x[i], (8, 1)) @ xp.tile(x.T, (1, 40))),
    "a matmul's bias": (1, lambda xp, x, i: xp.tile(x, (40, 1)) @ xp.tile(x.T, (1, 40)) + xp.tile(x[i, 0], (8,))),
    "an assignment": (1, lambda xp, x, i: assigned(x, i, 7)),
    "an assignment through a view": (1, lambda xp, x, i: assigned(x[:, 3:9], i, 7)),
    "an assigned value": (1, lambda xp, x, i: assigned(x, (0, slice(5)), x[i, 7])),
    "put": (1, lambda xp, x, i: xp.put(x, i, 7, axis=0)),
    "a gradient": (1, lambda xp, x, i: xp.gradient_of_rows(x, i)),
}


@pytest.mark.shared
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_index_that_no_address_depends_on_is_checked(device, name):
    rows, program = PROGRAMS[name]
    function, x = fw.jit(lambda x, i: program(Fusewright(), x, i)), integers(rows, 16).astype(np.float32)
    indices = integers(5, low=-rows, high=rows)
    assert_same(call(device, function, x.copy(), indices), program(NumPy(), x.copy(), indices), signed_zeros=False)
    if device == "cuda":  # a failed assertion ends the use of a GPU; the emulator runs the same source
        return
    for position, bad in ((0, rows), (4, -rows - 1), (2, 2**40)):
        wrong, written = assigned(indices.copy(), position, bad), x.copy()
        with pytest.raises(IndexError):
            program(NumPy(), x.copy(), wrong)
        with pytest.raises(fw.OutOfRangeError):
            call(device, function, written, wrong)
        if device == "cpu":
            assert_same(written, x)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_an_index_along_a_stride_of_0_is_checked(device):
    function, x = fw.jit(lambda x, i: x[i]), np.broadcast_to(normal(16), (3, 16))
    assert_same(call(device, function, x, np.array([2, -3])), x[:2])
    with pytest.raises(fw.OutOfRangeError):
        call(device, function, x, np.array([2, 3]))


@pytest.mark.parametrize("index", [lambda n: n, fw.asarray], ids=["as a number", "as an array"])
def test_a_python_number_beyond_one_row_is_checked(index):
    function, x = fw.jit(lambda x, n: x[index(n)] * 2), normal(1, 16)
    for n in (0, -1):
        assert_same(function(x, n), x[0] * 2)
    for n in (1, -2):
        with pytest.raises(fw.OutOfRangeError):
            function(x, n)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_a_target_beyond_the_only_class_is_checked(device):
    function, x, weight = fw.jit(fw.linear_cross_entropy), normal(5, 16), normal(1, 16)
    assert call(device, function, x, weight, np.array([0, 0, -100, 0, 0])) == 0
    with pytest.raises(fw.OutOfRangeError):
        call(device, function, x, weight, np.array([0, 0, 1, 0, 0]))


#: Each takes a table of one number and an index for each of two heads, and gives attention's options.
SCORE_FUNCTIONS = {
    "by head": lambda table, ids: {"score_mod": lambda score, b, h, i, j: score * table[ids[h]]},
    "by key": lambda table, ids: {"score_mod": lambda score, b, h, i, j: score * table[ids[j % 2]]},
    "in a mask": lambda table, ids: {"scale": table[0] / 4, "mask_mod": lambda b, h, i, j: table[ids[h]] > 0},
}


@pytest.mark.shared
@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
def test_an_index_in_a_score_function_is_checked(device, name):
    def attend(q, table, ids):
        return fw.attention(q, q, q, **SCORE_FUNCTIONS[name](table, ids))

    @fw.jit
    def function(q, table, ids):
        out, pullback = fw.vjp(lambda table: attend(q, table, ids), table)
        return out, pullback(fw.ones_like(out))[0]

    q, table = normal(1, 2, 20, 16), np.array([0.7], np.float32)
    wide, leaf = torch.tensor(q).double(), torch.tensor(table, requires_grad=True)
    want = (wide @ wide.mT / 4 * leaf).softmax(3) @ wide
    want.sum().backward()
    out, gradient = call(device, function, q, table, np.array([0, -1]))
    np.testing.assert_allclose(out, want.detach(), atol=1e-5)
    np.testing.assert_allclose(gradient, leaf.grad, atol=1e-3)  # a float32 sum of 800 terms
    if device != "cuda":
        with pytest.raises(fw.OutOfRangeError):
            call(device, function, q, table, np.array([0, 1]))


#: Each takes x, of shape (1, 4), and four indices into its one row.
TORCH_PROGRAMS = {
    "embedding": lambda x, i: F.embedding(i, x) + 1,
    "index": lambda x, i: x[i] + 1,
    "index_select": lambda x, i: x.index_select(0, i) + 1,
    "gather": lambda x, i: x.gather(0, i[None]) + 1,
    "an expanded row": lambda x, i: x.expand(3, 4)[i * 3] + 1,
    "a constant": lambda x, i: torch.ones(3)[i * 3] + x,
    "scatter": lambda x, i: x.scatter(0, i[None], x * 2),
    "scatter of a number": lambda x, i: x.scatter(0, i[None], 2.0),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "index_put": lambda x, i: x.index_put((i,), x[0] * 2),
    "cross_entropy": lambda x, i: F.cross_entropy(x.T, i),
    "nll_loss": lambda x, i: F.nll_loss(x.T, i, x[0, :1].detach(), reduction="none"),
}


@pytest.mark.parametrize("name", TORCH_PROGRAMS)
def test_torch_compile_raises_where_eager_does(fresh_torch, name):
    x, bad = torch.randn(1, 4), torch.tensor([0, 0, 1, 0])
    with pytest.raises((IndexError, RuntimeError)):
        TORCH_PROGRAMS[name](x, bad)
    for indices in (torch.zeros_like(bad), bad):
        agrees(TORCH_PROGRAMS[name], x, indices)
