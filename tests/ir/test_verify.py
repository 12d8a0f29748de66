"""The verifier accepts what tracing and the passes make, and names the rule that any other graph breaks."""

from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir import nodes as n
from fusewright.ir.attention import SCORE, VALUE, WEIGHT, ZERO, Attention, AttentionSpec, Element, Result
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.graph import Graph, constant, filled
from fusewright.ir.guards import Guards
from fusewright.ir.scatter import BinReduce, ScatterReduce, SegmentReduce
from fusewright.ir.sorting import Order, Search, Sort
from fusewright.ir.verify import InvalidGraph, verify
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.plan import build
from tests.support import normal

F16, F32, I64, BOOL, TRIPLE = dt.float16, dt.float32, dt.int64, dt.bool_, dt.TRIPLES[dt.float32]
ADD, LESS, WHERE = (PRIMITIVES[name] for name in ("add", "less", "where"))
SHAPE = (4, 6)
INPUTS = (Buffer("x", F32, SHAPE, dense_strides(SHAPE)),)
X = n.Input((), SHAPE, F32, 0)


def array(*shape, dtype=F32):
    return filled(constant(0, dtype), shape)


HALF, MASK, PLACES = (array(*SHAPE, dtype=dtype) for dtype in (F16, BOOL, I64))
SUM = n.Reduction(ADD, constant(0, F32), (1,))
BOUNDS = array(4, dtype=dt.int32)
CONV = n.Convolution("output", (1,), (0,), (1,), 1, False)
QKV = (array(1, 2, 8, 16),) * 3
WEIGHTED = Result("weighted", F32, WEIGHT, None, VALUE)
SPEC = AttentionSpec((1, 2, 8, 8), 1, (None, None), (None, None), (), (None, None), logit=SCORE, results=(WEIGHTED,))


def attention(args=QKV, dtype=F32, result=0, **fields):
    return Attention(args, (1, 2, 8, 16), dtype, SPEC._replace(**fields), result)


#: For each class, a valid node, and then invalid ones by the words of their errors.
CASES = {
    X: {
        "one of the graph's inputs": n.Input((), SHAPE, F32, 1),
        "dtype must be float32": n.Input((), SHAPE, F16, 0),
        "shape must be": n.Input((), (6, 4), F32, 0),
        "no arguments": n.Input((X,), SHAPE, F32, 0),
    },
    n.Scalar((), (), I64, "p"): {"shape must be": n.Scalar((), (2,), I64, "p")},
    constant(1, F32): {"one element": n.Constant((), (), F32, b"\0")},
    n.Iota((), SHAPE, I64, 1): {"one of its axes": n.Iota((), SHAPE, I64, 2), "negative": n.Iota((), (-1,), I64, 0)},
    n.Map((X, X), SHAPE, F32, ADD): {
        "takes 2 arguments": n.Map((X,), SHAPE, F32, ADD),
        "must have its shape": n.Map((X, array(4, 1)), SHAPE, F32, ADD),
        "arguments must be": n.Map((PLACES, X), SHAPE, F32, ADD),
        "narrow floats": n.Map((HALF, HALF), SHAPE, F16, ADD),
        "dtype must be bool": n.Map((X, X), SHAPE, F32, LESS),
        "C template": n.Map((MASK, MASK), SHAPE, BOOL, PRIMITIVES["subtract"]),
    },
    n.Map((MASK, HALF, HALF), SHAPE, F16, WHERE): {"arguments must be": n.Map((X, X, X), SHAPE, F32, WHERE)},
    n.Cast((HALF,), SHAPE, F32): {"only to or from float32": n.Cast((HALF,), SHAPE, I64)},
    n.Bitcast((X,), SHAPE, dt.int32): {"number of bits": n.Bitcast((X,), SHAPE, I64)},
    n.Check((MASK,), SHAPE, BOOL, None): {"a bool": n.Check((X,), SHAPE, BOOL, None)},
    n.Pack((X, X, X), SHAPE, TRIPLE): {"fields' dtype": n.Pack((X, X, PLACES), SHAPE, TRIPLE)},
    n.Field((n.Pack((X, X, X), SHAPE, TRIPLE),), SHAPE, F32, 2): {"of a triple": n.Field((X,), SHAPE, F32, 0)},
    n.Broadcast((array(4, 1),), SHAPE, F32): {
        "shape must be": n.Broadcast((X,), (8, 6), F32),
        "number of axes": n.Broadcast((X,), (1, 4, 6), F32),
    },
    n.Permute((X,), (6, 4), F32, (1, 0)): {
        "each axis once": n.Permute((X,), (4, 4), F32, (0, 0)),
        "shape must be": n.Permute((X,), SHAPE, F32, (1, 0)),
    },
    n.Reshape((X,), (24,), F32): {"of elements": n.Reshape((X,), (25,), F32), "own dtype": n.Reshape((X,), (24,), F16)},
    n.Slice((X,), (4, 3), F32, (0, 5), (1, -2)): {
        "inside its argument": n.Slice((X,), (4, 4), F32, (0, 5), (1, -2)),
        "a start and a step": n.Slice((X,), SHAPE, F32, (0,), (1,)),
    },
    n.Window((array(7, 1),), (3, 3), F32, 0, 2, 1): {
        "inside its argument": n.Window((array(6, 1),), (3, 3), F32, 0, 2, 1),
        "length 1": n.Window((X,), (2, 2), F32, 0, 1, 1),
    },
    n.Copy((X,), SHAPE, F32, "tag"): {"shape must be": n.Copy((X,), (6, 4), F32, "tag")},
    n.Pad((X, array(4, 8)), (4, 8), F32, (0, 2)): {"must fit": n.Pad((X, array(4, 8)), (4, 8), F32, (0, 3))},
    n.Gather((X, PLACES, PLACES), SHAPE, F32): {
        "a coordinate for each": n.Gather((X, PLACES), SHAPE, F32),
        "must be integers": n.Gather((X, PLACES, X), SHAPE, F32),
    },
    n.Scatter((X, X, MASK, PLACES, PLACES), SHAPE, F32, "set"): {
        "its mode": n.Scatter((X, X, MASK, PLACES, PLACES), SHAPE, F32, "add"),
        "a bool mask": n.Scatter((X, X, X, PLACES, PLACES), SHAPE, F32, "set"),
    },
    ScatterReduce((HALF, X, MASK, PLACES, PLACES), SHAPE, F16, "add"): {
        "its mode": ScatterReduce((X, X, MASK, PLACES, PLACES), SHAPE, F32, "set"),
        "values of float32": ScatterReduce((HALF, HALF, MASK, PLACES, PLACES), SHAPE, F16, "add"),
    },
    SegmentReduce((array(1, 9, 6), BOUNDS, BOUNDS), (1, 4, 6), F32, "add", 0, False): {
        "must be int32": SegmentReduce((array(1, 9, 6), array(4), BOUNDS), (1, 4, 6), F32, "add", 0, False),
        "shape must be": SegmentReduce((array(1, 9, 5), BOUNDS, BOUNDS), (1, 4, 6), F32, "add", 0, False),
    },
    BinReduce((X, array(4, 6, dtype=dt.int32)), (4, 9), F32, "maximum"): {
        "must have shape": BinReduce((X, BOUNDS), (4, 9), F32, "maximum"),
        "32 bits or more": BinReduce((HALF, array(4, 6, dtype=dt.int32)), (4, 9), F16, "maximum"),
    },
    n.Reduce((X,), (4,), F32, SUM): {
        "shape must be": n.Reduce((X,), (6,), F32, SUM),
        "some axes": n.Reduce((X,), SHAPE, F32, SUM._replace(axes=(2,))),
        "its identity": n.Reduce((X,), (4,), F32, SUM._replace(identity=constant(0, I64))),
        "two elements": n.Reduce((X,), (4,), F32, SUM._replace(combine=PRIMITIVES["exp"])),
    },
    n.PartialReduce((X,), (1, 4, 1), F32, n.PartialSpec(ADD, SUM.identity, "column")): {
        "one axis": n.PartialReduce((X,), (4, 1), F32, n.PartialSpec(ADD, SUM.identity, "column")),
    },
    n.Matmul((X, array(6, 5)), (2, 4, 5), F32, n.MatmulSpec(split_k=2)): {
        "second operand": n.Matmul((X, X), SHAPE, F32, n.MatmulSpec()),
        "shape must be": n.Matmul((X, array(6, 5)), (4, 5), F32, n.MatmulSpec(split_k=2)),
        "one dtype": n.Matmul((HALF, array(6, 5)), (4, 5), F32, n.MatmulSpec()),
        "dtype must be float32": n.Matmul((HALF, array(6, 5, dtype=F16)), (4, 5), F16, n.MatmulSpec()),
        "takes 3 arguments": n.Matmul((X, array(2, 6, 5)), (4, 5), F32, n.MatmulSpec(grouped="rows")),
    },
    n.Conv((array(2, 3, 8), array(5, 3, 3)), (2, 5, 6), F32, CONV): {
        "the channels": n.Conv((array(2, 4, 8), array(5, 3, 3)), (2, 5, 6), F32, CONV),
        "spatial axes": n.Conv((array(2, 3, 8), array(5, 3, 3)), (2, 5, 6), F32, CONV._replace(strides=(1, 1))),
    },
    Sort((X,), (4, 2), F32, Order(True, 32), "values"): {
        "its rows": Sort((X,), (3, 2), F32, Order(True, 32), "values"),
        "dtype must be int32": Sort((X,), (4, 2), F32, Order(True, 32), "indices"),
        "fewer bits": Sort((X,), (4, 2), F32, Order(True, 9), "values"),
        "no longer": Sort((X,), (4, 7), F32, Order(True, 32), "values"),
    },
    Search((array(4, 9), X), SHAPE, dt.int32, False): {
        "one dtype": Search((PLACES, X), SHAPE, dt.int32, False),
        "shape must be": Search((X, array(4, 9)), SHAPE, dt.int32, False),
    },
    attention((*QKV, X), logit=Element((ZERO, ZERO), (), F32, 3)): {
        "four axes": attention((X, X, X)),
        "head size": attention((array(1, 2, 8, 32), *QKV[1:])),
        "spec's results": attention(result=1),
        "result's dtype": attention(dtype=F16),
        "only read its arguments": attention(logit=Element((ZERO, ZERO), (), F32, 3)),
        "only occur inside": SCORE,
    },
}


@pytest.mark.parametrize("valid", CASES, ids=lambda node: type(node).__name__)
def test_each_class_has_its_rule(valid):
    verify(Graph(INPUTS, (valid,)), Guards(), after="nothing")
    for words, node in CASES[valid].items():
        with pytest.raises(InvalidGraph, match=f"after a pass, .*{words}"):
            verify(Graph(INPUTS, (node,)), Guards(), after="a pass")


@pytest.mark.parametrize("fields", [{"writes": {1: X}}, {"writes": {0: HALF}}, {"orders": {0: (1, 1)}}], ids=str)
def test_writes_and_orders_must_fit(fields):
    with pytest.raises(InvalidGraph, match="the graph is invalid"):
        verify(Graph(INPUTS, (X,), **fields), Guards(), after="a pass")


def test_lengths_that_a_guard_made_equal_are_equal_and_no_guard_is_added():
    guards, a, b = Guards(), ix.symbol("a"), ix.symbol("b")
    guards.hints |= {"a": 7, "b": 6}
    assert guards.equal(a, b + 1)
    before = dict(guards.steps)
    verify(Graph((), (n.Map((array(a), array(b + 1)), (a,), F32, ADD),)), guards, after="a pass")
    with pytest.raises(InvalidGraph, match="its shape"):
        verify(Graph((), (n.Map((array(a), array(b)), (a,), F32, ADD),)), guards, after="a pass")
    assert guards.steps == before


def test_the_pass_that_breaks_a_rule_is_named_only_if_verification_is_on(monkeypatch):
    def forget_the_dtype(graph, _):
        (x,) = graph.outputs
        return replace(graph, outputs=(n.Cast((n.Copy((x,), x.shape, dt.float64, "tag"),), x.shape, x.dtype),))

    monkeypatch.setattr(build, "PASSES", (*build.PASSES, forget_the_dtype))
    monkeypatch.setenv("FUSEWRIGHT_VERIFY", "1")
    with pytest.raises(InvalidGraph, match=r"after forget_the_dtype, copy float64.* of its own dtype"):
        fw.jit(lambda x: fw.exp(x) * np.float32(3)).plan(normal(7, 13))
    monkeypatch.delenv("FUSEWRIGHT_VERIFY")
    assert len(fw.jit(lambda x: fw.exp(x) * np.float32(3)).plan(normal(7, 13)).kernels) == 1
