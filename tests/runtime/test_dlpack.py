"""Arrays that come through DLPack alone: its versions, its flags, and pinned and managed memory."""

import numpy as np
import pytest

import fusewright as fw
from tests.runtime.dlpack_support import Array, Library
from tests.support import assert_same, normal

READ_ONLY, COPIED, PINNED = 1, 2, 3


@fw.jit
def accumulate(total, x):
    total += x
    return total * 2


@pytest.mark.parametrize("fields", [{"minor": 99}, {"device_type": PINNED}], ids=["a later minor version", "pinned"])
def test_what_is_read_and_written(fields):
    total, x, library = normal(5, 8), normal(5, 8, seed=1), Library(**fields)
    want = total + x
    assert_same(accumulate(Array(total, library), Array(x, library)).inner, want * 2)
    assert_same(total, want)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"major": 2, "minor": 1}, r"DLPack 2\.1"),
        ({"major": 0}, r"DLPack 0\."),
        ({"device_type": 10}, "NVIDIA GPU"),
        ({"flags": READ_ONLY}, "read-only"),
        ({"flags": COPIED}, "read-only"),
    ],
)
def test_what_is_refused_before_a_write_though_the_plan_is_warm(fields, words):
    total, x = normal(5, 8), Array(normal(5, 8, seed=1), Library())
    accumulate(Array(total.copy(), Library()), x)
    with pytest.raises(fw.ArgumentError, match=words):
        accumulate(Array(total, Library(**fields)), x)
    assert_same(total, normal(5, 8))


def test_packed_booleans_are_refused():
    with pytest.raises(fw.ArgumentError, match="1 bits"):
        fw.logical_not(Array(np.ones(8, bool), Library(bits=1)))


def test_an_export_that_fails_or_gives_no_capsule_is_refused(monkeypatch):
    with pytest.raises(fw.ArgumentError, match="cannot lend"):
        fw.negative(Array(np.ones(8, ">f4"), Library()))
    monkeypatch.setattr(Array, "__dlpack__", lambda *_, **__: None)
    with pytest.raises(fw.ArgumentError, match="must give a new DLPack capsule"):
        fw.negative(Array(normal(8), Library()))


@pytest.mark.parametrize(
    "library",
    [Library(flags=COPIED), Library(allocate=lambda shape, dtype: np.empty(shape, dtype, order="F"))],
    ids=["exported as a copy", "column-major"],
)
def test_a_result_that_kernels_could_not_write_is_refused(library):
    with pytest.raises(fw.ArgumentError, match="cannot hold results"):
        fw.jit(lambda x: x * 3)(Array(normal(5, 8), library))


@pytest.mark.gpu
def test_managed_memory_on_a_stream_that_does_not_block():
    cupy = pytest.importorskip("cupy")
    total, x, library = normal(500, 400), normal(500, 400, seed=1), Library(cupy)
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed), cupy.cuda.Stream(non_blocking=True):
        managed = [cupy.asarray(total), cupy.asarray(x)]
        assert managed[0].__dlpack_device__()[0] == 13
        assert_same(accumulate(*managed).get(), (total + x) * 2)
        assert_same(accumulate(*(Array(one, library) for one in managed)).inner.get(), (total + x + x) * 2)
        assert_same(managed[0].get(), total + x + x)
