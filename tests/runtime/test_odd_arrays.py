"""Arrays as users really have them, read and written: the right result, or a refusal that leaves them as they were."""

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.runtime.adapters.torch import Torch
from tests.support import assert_same, call, integers, to_device


def misaligned(x):
    twin = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    twin[...] = x
    return twin


def read_only(x):
    x.flags.writeable = False
    return x


class Tagged(np.ndarray):
    pass


def mapped(x, path):
    np.save(path, x)
    return np.load(path, mmap_mode="r+")


KINDS = {
    "reversed": lambda x: x[::-1, ::-1],
    "every other, backwards": lambda x: np.repeat(x, 2, 1)[:, ::-2],
    "column-major": np.asfortranarray,
    "off a vector's alignment": lambda x: np.append(x[0, 0], x)[1:].reshape(x.shape),
    "misaligned": misaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder())[::-1],
    "a subclass": lambda x: x.view(Tagged),
    "a record's field": lambda x: np.rec.fromarrays([x.astype(np.int8), x])["f1"],
}
UNWRITABLE = {
    "read-only": read_only,
    "zero strides": lambda x: np.lib.stride_tricks.as_strided(x, strides=(0, 4)),
    "windows": lambda x: np.lib.stride_tricks.as_strided(x, strides=(4, 4)),
    "byte-swapped, with zero strides": lambda x: np.lib.stride_tricks.as_strided(x.astype(">i4"), strides=(0, 4)),
    "misaligned and read-only": lambda x: read_only(misaligned(x)),
}


@fw.jit
def update(x, y):
    x += y
    return fw.sum(x * y, axis=1)


@pytest.mark.shared
@pytest.mark.parametrize("kind", KINDS | UNWRITABLE)
def test_read_and_written(kind, device):
    odd, plain = (KINDS | UNWRITABLE)[kind](integers(9, 40, dtype=np.int32)), integers(9, 40, dtype=np.int32, seed=1)
    old, want = np.array(odd, np.int32), plain + np.array(odd, np.int32)
    assert_same(call(device, update, plain, odd), (want * old).sum(1))
    assert_same(plain, want)
    if kind in KINDS:
        assert_same(call(device, update, odd, plain), ((old + plain) * plain).sum(1))
        old += plain
    elif device != "cuda" or "byte-swapped" not in kind:  # that one's copy on the GPU has no zero strides
        with pytest.raises(fw.ArgumentError, match="Pass a"):
            call(device, update, odd, plain)
    assert_same(np.array(odd, np.int32), old)


def test_an_axis_of_one_element_may_have_any_stride():
    x, y = torch.tensor(integers(40)).as_strided((1, 40), (2**62, 1)), torch.tensor(integers(1, 40, seed=1))
    fw.check(update, x, y)
    assert torch.equal(((x + y) * y).sum(1), update(x, y))


def test_a_file_mapped_into_memory(tmp_path):
    x, y = mapped(integers(9, 40), tmp_path / "x.npy"), integers(9, 40, seed=1)
    update(x, y)
    x.flush()
    assert_same(np.load(tmp_path / "x.npy"), integers(9, 40) + y)


@pytest.mark.parametrize("kind", ["reversed", "misaligned", "byte-swapped"])
def test_an_operand_that_overlaps_what_is_written(kind):
    x = KINDS[kind](integers(10, 40, dtype=np.int32))
    old, bytes_in_order = x.copy(), x.view(x.dtype.newbyteorder("="))
    for written, read in ((x[1:], x[:-1]), (x, x[::-1]), (bytes_in_order[1:], x[:-1])):
        with pytest.raises(fw.ArgumentError, match="Pass a copy"):
            update(written, read)
    np.testing.assert_array_equal(x, old)
    update(x[:5], x[5:])
    np.testing.assert_array_equal(x[:5], old[:5] + old[5:])


def test_a_byte_swapped_array_passed_twice_is_not_taken_for_two():
    x = integers(9, 40).astype(">i8")
    with pytest.raises(fw.ArgumentError, match="byte-swapped"):
        update(x, x)
    np.testing.assert_array_equal(x, integers(9, 40))


@pytest.mark.parametrize("kind", ["misaligned", "byte-swapped"])
def test_two_arrays_that_are_copied_are_not_taken_for_one(kind):
    """Each is borrowed as a temporary copy, whose address the next copy may get."""
    x, y = (KINDS[kind](integers(3, 4, dtype=np.int32, seed=seed)) for seed in (0, 1))
    calls = []

    def retraced(x, y):
        calls.append(None)
        return x - y

    assert_same(fw.jit(retraced)(x, y), x - y)
    assert fw.check(retraced, x, y).ran_plain and fw.check(update, x, y).ran_plain


@pytest.mark.parametrize("kind", ["misaligned", "byte-swapped"])
def test_an_untraced_view_of_a_copied_array_that_was_written(kind):
    x = KINDS[kind](integers(3, 4, dtype=np.int32))
    views = iter([x[::-1]])

    def reads_old_values(x):
        x += 1
        return x * next(views)

    with pytest.raises(fw.TracingError, match="old values"):
        fw.jit(reads_old_values)(x)


def test_a_check_compares_the_copy_that_the_plain_function_wrote(device):
    x, y = (to_device(integers(3, 4, dtype=np.int32, seed=seed), device) for seed in (0, 1))
    assert fw.check(update, x, y).ran_plain


class WithUnits(np.ndarray):
    def __array_ufunc__(self, *_, **__):
        return NotImplemented


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_subclasses_with_ops_of_their_own_are_refused():
    for x in (np.matrix(integers(4, 4)), integers(4, 4).view(WithUnits), np.ma.masked_less(integers(4, 4), 0)):
        with pytest.raises(fw.ArgumentError, match="would be ignored"):
            update(integers(4, 4), x)


def test_a_tensor_subclass_that_only_adds_a_name():
    class Named(torch.Tensor):
        pass

    x, y = torch.tensor(integers(9, 40)), torch.tensor(integers(9, 40, seed=1))
    assert torch.equal(update(x.clone().as_subclass(Named), y), ((x + y) * y).sum(1))


def test_a_list_is_numbers_until_it_is_converted():
    x = integers(2, 3)
    for work in (
        lambda: update(x, [1, 2, 3]),
        lambda: fw.exp([1.0, 2.0]),
        lambda: fw.sum([[1, 2]]),
        lambda: fw.softmax([1.0]),
    ):
        with pytest.raises(fw.ArgumentError, match=r"fw\.asarray"):
            work()
    assert_same(x, integers(2, 3))
    assert_same(fw.jit(lambda v, row: v + fw.asarray(row))(x, [1, 2, 3]), x + np.array([1, 2, 3]))


@pytest.mark.parametrize(
    "x", [np.array(["a"]), np.array([None]), np.ones(1, complex), np.ones(1, "M8[s]"), np.ones(1, "i4,i4")]
)
def test_dtypes_that_are_no_real_numbers(x):
    with pytest.raises(fw.DTypeError, match="not supported"):
        fw.negative(x)


def test_mixed_devices_are_refused_with_nothing_written():
    from tests.support import Pretend

    x = integers(9, 40)
    for other in (integers(9, 40).view(Pretend), torch.ones(9, 40, dtype=torch.int64, device="meta")):
        with pytest.raises(fw.ArgumentError, match="Move"):
            update(x, other)
    assert_same(x, integers(9, 40))


def test_tensors_off_the_alignment_are_recognised_only_at_their_own_offsets():
    """Weights that are mapped from a safetensors file lie so, and must not lose the fast path."""
    memory = torch.zeros(64)
    recognise = Torch().recogniser([memory[:8], memory[2:10]])
    assert recognise([memory[4:12], memory[14:22]]) == (memory[4:].data_ptr(), memory[14:].data_ptr())
    assert recognise([memory[:8], memory[4:12]]) is None and recognise([memory[2:10], memory[2:10]]) is None
