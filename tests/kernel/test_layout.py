"""Each MMA atom's layouts agree with the formulas of the PTX manual, and hold every element exactly once."""

import itertools

import pytest

from fusewright.backends.cuda.mma import mma_atom
from fusewright.backends.cuda.targets import cuda_target
from fusewright.backends.emulator import codegen as made_up
from fusewright.ir import dtypes as dt
from fusewright.kernel.mma import MmaRequest, accumulator_layout, simt_atom


def coordinates(layout, lanes):
    """The row and the column of each lane's registers."""
    held = itertools.product(range(lanes), range(layout.count("row")), range(layout.count("column")))
    return {
        (lane, layout.register(i, j)): (
            layout.origin("row", lane) + layout.offset("row", i),
            layout.origin("column", lane) + layout.offset("column", j),
        )
        for lane, i, j in held
    }


def atom_for(kind, dtype, columns=64):
    return mma_atom(MmaRequest(kind, (dtype, dtype), columns), cuda_target(90))


@pytest.mark.parametrize(("kind", "columns"), [("sync", 16), ("async", 8), ("async", 96), ("async", 256)])
def test_an_accumulator_lies_as_the_manual_says(kind, columns):
    want = {
        (lane, i): (lane // 4 + 8 * (i // 2 % 2), i // 4 * 8 + lane % 4 * 2 + i % 2)
        for lane in range(32)
        for i in range(columns // 2)
    }
    assert coordinates(atom_for(kind, dt.bfloat16, columns).accumulator, 32) == want


@pytest.mark.parametrize("dtype", [dt.float32, dt.float16, dt.int8, dt.float8_e4m3fn], ids=str)
def test_an_operand_lies_as_the_manual_says(dtype):
    n = 4 // dtype.itemsize
    want = {
        (lane, i): (lane // 4 + 8 * (i // n % 2), i // (2 * n) * 4 * n + lane % 4 * n + i % n)
        for lane in range(32)
        for i in range(4 * n)
    }
    assert coordinates(atom_for("sync", dtype).a, 32) == want


@pytest.mark.parametrize(
    ("atom", "lanes"),
    [
        (atom_for("sync", dt.float64), 32),
        (simt_atom(32), 32),
        (simt_atom(64), 64),
        (made_up.mma_atom(MmaRequest("sync", (dt.float16, dt.float16), 64), made_up.MADE_UP_GPU), 64),
    ],
    ids=["float64", "simt", "simt of 64 lanes", "made-up"],
)
def test_a_warp_holds_each_element_of_its_tile_once(atom, lanes):
    found = coordinates(accumulator_layout(atom, 2, 96), lanes)
    assert sorted(found.values()) == list(itertools.product([*range(16), *range(64, 80)], range(96)))
    assert sorted(found) == list(itertools.product(range(lanes), range(2 * 16 * 96 // lanes)))
