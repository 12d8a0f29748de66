"""The emulator can fail: kernels with one part taken out are caught, with no help from a reference."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import scipy.special
import torch

import fusewright as fw
from fusewright.backends.cuda import codegen
from fusewright.ir.nodes import Constant
from fusewright.ir.scalars import Read
from fusewright.kernel import ir
from fusewright.kernel.passes import vectorize
from tests.support import assert_close, fusion_of, normal


def softmax():
    """Each cluster takes rows in turn, through shared memory. The last tile of a row is ragged."""
    s = fw.Schedule(fusion_of(fw.softmax, (8, 300)))
    s["in0"].cache("shared")
    out = s["out0"].split(1, 64).split(1, 2).split(0, 4)
    for loop, binding in enumerate(["block.x", "serial", "serial", "cluster", "thread.x"]):
        out.parallelize(loop, binding)
    out.propagate()
    s["in0"].compute_at(out, 1).parallelize(4, "serial").split(4, 2).reorder([5, 4]).parallelize(5, "thread.x")
    return s.compile("emulator")


def without_barrier(statement):
    return [()] if isinstance(statement, ir.Barrier) else []


def without_mask(statement):
    field = "until" if isinstance(statement, ir.For) else "conditions"
    masks = getattr(statement, field, ())
    stores = [inner for inner in ir.statements((statement,)) if isinstance(inner, ir.Store)]
    if stores and isinstance(stores[0].value, Read) and stores[0].value.source.name.endswith("_shared"):
        return []  # it only spares threads a total that they do not need
    return [(replace(statement, **{field: tuple(mask for mask in masks if mask is not gone)}),) for gone in masks]


def without_initialisation(statement):
    return [()] if isinstance(statement, ir.Store) and isinstance(statement.value, Constant) else []


def outcomes(monkeypatch, mutations):
    """What becomes of a call after each mutation that there is, one at a time."""
    passes, x = codegen.PASSES, normal(8, 300)
    for chosen in itertools.count():
        applied = []

        def mutate(program, chosen=chosen, applied=applied):
            numbers = itertools.count()

            def rule(statement):
                applied.extend(picked := [new for new in mutations(statement) if next(numbers) == chosen])
                return picked[0] if picked else [statement]

            return replace(program, body=ir.transform(program.body, rule))

        monkeypatch.setattr(codegen, "PASSES", (*passes, mutate))
        try:
            assert_close(softmax()(x), scipy.special.softmax(x.astype(np.float64), -1), ulps=8)
        except fw.MismatchError as error:
            yield str(error)
        else:
            if not applied:
                return
            yield "unnoticed"


def test_each_missing_barrier_is_caught(monkeypatch):
    found = list(outcomes(monkeypatch, without_barrier))
    assert len(found) > 4 and all("with no barrier between" in text or "has ended" in text for text in found)


def test_each_missing_mask_is_caught(monkeypatch):
    found = list(outcomes(monkeypatch, without_mask))
    assert len(found) > 4 and "unnoticed" not in found
    assert any("in global memory that has 0 to 2399" in text for text in found)


def test_each_missing_initialisation_is_caught(monkeypatch):
    found = list(outcomes(monkeypatch, without_initialisation))
    assert len(found) == 2 and all("memory that nothing has written" in text for text in found)


def test_a_barrier_that_some_threads_skip_is_caught(monkeypatch):
    def under_a_mask(statement):
        few = (fw.ir.index.variable("tx", 64) - 40,)
        return [(ir.If(few, (statement,)),)] if isinstance(statement, ir.Barrier) else []

    assert "take different paths" in next(outcomes(monkeypatch, under_a_mask))


def test_a_misaligned_vector_is_caught(monkeypatch):
    monkeypatch.setattr(vectorize, "access_width", lambda read, *_: 4 if read.source.space == "global" else 1)
    s = fw.Schedule(fusion_of(fw.negative, (64,)))
    s["out0"].split(0, 4).parallelize(0, "thread.x").parallelize(1, "vector")
    with pytest.raises(fw.MismatchError, match="16 bytes at an address that is no multiple"):
        s.compile("emulator")(normal(65)[1:])


def test_it_takes_any_framework_and_raises_where_the_gpu_would_assert():
    fusion = fw.Fusion()
    fusion.output(fusion.input((None,), fw.float32)[fusion.input((None,), fw.int64)])
    s = fw.Schedule(fusion)
    s["out0"].split(0, 32).parallelize(0, "block.x").parallelize(1, "thread.x")
    run, table = s.compile("emulator"), torch.randn(5)
    with pytest.raises(fw.OutOfRangeError):
        run(table, torch.tensor([1, 5]))
    assert torch.equal(run(table, torch.tensor([4, -5])), table[[4, 0]])
