"""MMA atoms as values, and the one loop nest that multiplies tiles with any of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel import intrinsics, logic
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, Statement
from fusewright.kernel.layout import Axis, Layout, Mode, SharedMatrix
from fusewright.ops.pointwise import mapped

#: Every atom gives each warp this many rows of the accumulator, and a warpgroup has this many warps.
WARP_ROWS, WARPGROUP_WARPS = 16, 4
WARPGROUP_ROWS = WARP_ROWS * WARPGROUP_WARPS
#: An "async" MMA belongs to a warpgroup and reads shared memory. A "sync" one belongs to a warp and reads registers.
#: "simt" is each thread's own fused multiply-adds.
MmaKind: TypeAlias = Literal["async", "sync", "simt"]


class MmaRequest(NamedTuple):
    """What a template wants of an atom."""

    kind: MmaKind
    dtypes: tuple[DType, DType]
    columns: int  # of the warp's accumulator, all of which one async MMA covers
    transposed: tuple[bool, bool] = (False, False)  # whether each operand is contiguous along M or N instead of K
    tf32: bool = False  # whether float32 operands may be rounded to TF32
    is_chained: bool = False  # whether A is an earlier MMA's accumulator, and so in registers with the same lanes
    is_widened: bool = False  # whether float32 operands are multiplied and summed in float64


@dataclass(frozen=True)
class MmaAtom:
    """One matrix multiply-accumulate. In the operands' layouts, a row is along M or N, and a column along K."""

    name: str
    kind: MmaKind
    k: int
    accumulator: Layout
    a: Layout | None  # None for an operand that it reads from shared memory
    b: Layout | None
    spelling: str = ""  # the definition of the C function that has its name
    transposed: tuple[bool, bool] = (False, False)  # of the operands that it reads from shared memory
    #: If LOAD_MATRICES can fill a fragment: the element to which each lane points, in a K-major and a transposed tile.
    load_addresses: tuple[Layout, Layout] | None = None
    #: Whether the instruction takes B's words 0 and 2, and 1 and 3, from adjacent registers.
    interleaves_b: bool = False


@dataclass(frozen=True)
class Mma(Statement):
    """Adds a * b to the accumulator. An async one overwrites it unless `accumulates`.

    Each operand is given by its first element.
    """

    atom: MmaAtom
    accumulator: Element
    a: Element
    b: Element
    accumulates: Node


def simt_atom(warp_size: int) -> MmaAtom:
    """Float32 without tensor cores. A thread loads four of K at a time for each of its rows and its two columns."""
    down = warp_size // 4
    rows = Mode(WARP_ROWS // down, "row", down)
    accumulator = Layout((Mode(4, "column", 2), Mode(down, "row", 1)), (Mode(2, "column", 1), rows))
    a = Layout((Mode(4, "column", 0), Mode(down, "row", 1)), (Mode(4, "column", 1), rows))
    b = Layout((Mode(4, "row", 2), Mode(down, "column", 0)), (Mode(4, "column", 1), Mode(2, "row", 1)))
    return MmaAtom("simt", "simt", 4, accumulator, a, b)


def accumulator_layout(atom: MmaAtom, blocks: int, columns: int) -> Layout:
    """The layout of a warp's accumulator that has `columns`, and its rows in each of `blocks` of 64."""
    wide = atom.accumulator.repeated("column", columns // atom.accumulator.extent("column"))
    return wide.repeated("row", blocks, WARPGROUP_ROWS)


def first_row(atom: MmaAtom, warp: Index) -> Index:
    """The first row of A that a warp's MMA reads."""
    return warp // WARPGROUP_WARPS * WARPGROUP_ROWS if atom.kind == "async" else warp * WARP_ROWS


class SharedOperand(NamedTuple):
    """An operand in one stage of shared memory. `position` maps a row or column of the warp's tile to the matrix's."""

    matrix: SharedMatrix
    stage: Index
    transposed: bool = False
    position: Callable[[Index], Index] = lambda mn: mn

    def at(self, mn: Index, k: Index) -> Element:
        return self.matrix.at(self.stage, k, mn) if self.transposed else self.matrix.at(self.stage, mn, k)


def _load_interleaved(kb: Builder, lanes: Layout, to: Buffer, operand: SharedOperand, mn: Index, k: Index) -> None:
    """Loads B's four matrices with the middle two swapped, so that no register has to be moved before the MMA."""
    matrix, row = ix.divide(kb.lane, 8)
    lane, loaded = (matrix % 2 * 2 + matrix // 2) * 8 + row, kb.fragment("b_loaded", dt.uint32, 4)
    address = operand.at(operand.position(mn) + lanes.origin("row", lane), k + lanes.origin("column", lane))
    kb.call(intrinsics.LOAD_MATRICES, int(operand.transposed), loaded, 0, address)
    for i, j in kb.unroll_nest(i=2, j=2):
        kb.store(kb.words(to)[2 * i + j], loaded[2 * j + i])


def _load(kb: Builder, atom: MmaAtom, layout: Layout, to: Element, operand: SharedOperand, mn: Index, k: Index) -> None:
    """Fills the registers of one operand of a sync MMA."""
    mn, (first,), dtype = operand.position(mn), to.at, to.dtype
    if atom.load_addresses and (dtype.bits == 16 or not operand.transposed):
        lanes = atom.load_addresses[operand.transposed]
        address = operand.at(mn + lanes.origin("row", kb.lane), k + lanes.origin("column", kb.lane))
        kb.call(intrinsics.LOAD_MATRICES, int(operand.transposed), to.source, first * dtype.itemsize // 4, address)
        return
    axis: Axis = "row" if operand.transposed else "column"
    run = layout.run(axis)
    across = layout.count("column" if operand.transposed else "row")
    for outer, piece in kb.unroll_nest(outer=across, piece=layout.count(axis) // run):
        for lane in kb.vector(run):
            i, j = (piece * run + lane, outer) if operand.transposed else (outer, piece * run + lane)
            row, column = layout.position("row", kb.lane, i), layout.position("column", kb.lane, j)
            kb.store(to.source[first + layout.register(i, j)], operand.at(mn + row, k + column))


def _multiply_in_threads(kb: Builder, atom: MmaAtom, accumulator: Buffer, start: Index, a: Buffer, b: Buffer) -> None:
    """K is the outermost loop, so that neighbouring multiply-adds are independent."""
    assert atom.a and atom.b
    blocks, rows, columns = ix.content(a.shape[0]), atom.accumulator.count("row"), atom.accumulator.count("column")
    for k, block, i, j in kb.unroll_nest(k_in_atom=atom.k, block=blocks, i=rows, j=columns):
        total = accumulator[start + block * (accumulator.size // blocks) + atom.accumulator.register(i, j)]
        kb.store(total, mapped("fma", a[block, atom.a.register(i, k)], b[atom.b.register(j, k)], total))


def multiply_tiles(
    kb: Builder,
    atom: MmaAtom,
    accumulator: Buffer,
    a: SharedOperand | Buffer,
    b: SharedOperand,
    depth: int,
    accumulates: Node = logic.TRUE,
    unrolled_by: int = 64,
) -> None:
    """Adds A times B, over `depth` of K, to an accumulator of shape (blocks of 64 rows, registers in each).

    An A in registers holds one operand of the atom after the other. Async MMAs are only issued: the caller puts
    them in a group, and waits for it.
    """
    blocks, size = map(ix.content, accumulator.shape)
    columns, each = atom.accumulator.extent("column"), atom.accumulator.size
    if atom.kind != "async" and accumulates is not logic.TRUE:
        for i in kb.unroll("i", blocks * size):
            old = accumulator[i]
            kb.store(old, logic.where(accumulates, old, constant(0, accumulator.dtype)))
    for step in kb.serial("k_step", depth // atom.k, unrolled_by):
        k, left, first = step * atom.k, a, step * (atom.a.size if atom.a else 0)
        if atom.a and isinstance(a, SharedOperand):
            left, first = kb.fragment("a_fragment", a.matrix.tile.dtype, blocks, atom.a.size), 0
            for block in kb.unroll("block", blocks):
                _load(kb, atom, atom.a, left[block, 0], a, block * WARPGROUP_ROWS, k)
        for n in kb.unroll("n", size // each):
            if atom.b:
                right = kb.fragment("b_fragment", b.matrix.tile.dtype, atom.b.size)[0]
                if atom.interleaves_b and atom.load_addresses and (right.dtype.bits == 16 or not b.transposed):
                    _load_interleaved(kb, atom.load_addresses[b.transposed], right.source, b, n * columns, k)
                else:
                    _load(kb, atom, atom.b, right, b, n * columns, k)
            else:
                right = b.at(b.position(n * columns), k)
            if atom.kind == "simt" and isinstance(left, Buffer):
                _multiply_in_threads(kb, atom, accumulator, n * each, left, right.source)
                continue
            for block in kb.unroll("block", blocks):
                if isinstance(left, Buffer):
                    origin = left[first + block * (left.size // blocks)]
                else:
                    origin = left.at(left.position(block * WARPGROUP_ROWS), k)
                adds = logic.any_of(atom.kind != "async", accumulates, logic.less(0, step))
                kb.emit(Mma(atom, accumulator[block, n * each], origin, right, adds))
