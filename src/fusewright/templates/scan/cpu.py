"""A CPU's scan. One thread walks each sequence, so a long one widens float32 to float64, as any serial sum does.

If neighbouring sequences are neighbours in memory, they are the SIMD lanes. Otherwise a sequence passes through a
small buffer, so that costly producers and consumers are still SIMD loops.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.code import KernelCode
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import cost, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Map, Node
from fusewright.ir.scan import ScanSpec, bound, evaluated, operands
from fusewright.ir.target import Target
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program, reads_in, scalars_at
from fusewright.kernel.logic import less
from fusewright.ops.casts import cast
from fusewright.ops.pointwise import mapped
from fusewright.templates.epilogue import store_element
from fusewright.templates.interface import Configured
from fusewright.templates.matmul.config import sized
from fusewright.templates.scalars import LONGEST, with_host_addresses, with_scalars
from fusewright.templates.scan.problem import Problem, Tuples, accumulators, combined

#: The elements in the buffer, which stays in the L1 cache, and those that a thread takes at a time.
_BUFFERED, _BLOCK = 1024, 16384
#: Sequences are not worth a SIMD loop unless more than this many lie side by side.
_FEW_LANES = 7
#: The serial loop takes runs of this many elements, if the function has at most this many instructions.
_RUN, _UNROLLED = 4, 8
#: One float instruction would wait for its own latency. So each run is scanned by itself, and then joins the carry.
_CHEAP = 1
#: Producers and consumers of up to this many instructions hide in that latency, and gain nothing from SIMD.
_LIGHT = 4
#: Up to this length, float32 is accurate enough, and the processor overlaps one sequence's latency with the next one's.
_SHORT = 32
#: Scalar code keeps few cache misses in flight, so each run prefetches its arrays this many bytes ahead.
_AHEAD_BYTES = 1024


@dataclass(frozen=True)
class CpuScan(Configured):
    problem: Problem
    side_by_side: Index  # how many sequences do, or 1 if they are scanned one at a time

    @property
    def pattern(self) -> str:
        return "serial scan" if self.side_by_side == 1 else "SIMD scan"

    def build(self, name: str) -> KernelCode:
        return code_generator(self.target).generate(_Kernel(self).program(), name)


def _in_rows(problem: Problem, length: Index) -> list[Node]:
    """The scalars, with the sequences in rows of a length. They have the variables `row` and `column`."""
    sequence = ix.variable("row", problem.sequences // length) * length + ix.variable("column", length)
    return scalars_at(problem.scalars, {"sequence": sequence})


def configurations(problem: Problem, target: Target) -> list[CpuScan]:
    """The lanes run through as many of the inner axes as have one stride in each array."""
    length: Index = 1
    if problem.lies_across and not problem.spec.batch_invariant and problem.guards.at_most(problem.length, LONGEST):
        for extent in reversed(problem.others):
            reads = reads_in(_in_rows(problem, length * extent))
            if length != 1 and any(ix.slope(read.at[0], "column") is None for read in reads):
                break
            length *= extent
    return [CpuScan(problem, target, 1 if problem.guards.prefers(length, _FEW_LANES) else length)]


def _wide(dtype: DType) -> DType:
    return dt.float64 if dtype is dt.float32 else dtype


def _widened(spec: ScanSpec) -> ScanSpec:
    def step(node: Node, args: list[Node]) -> Node:
        if isinstance(node, Map):
            return mapped(node.primitive.name, *args)
        as_declared = node.with_args([cast(arg, old.dtype) for arg, old in zip(args, node.args, strict=True)])
        return cast(as_declared, _wide(node.dtype))

    known = bound(spec, *operands([_wide(dtype) for dtype in spec.dtypes]))
    return spec._replace(combine=tuple(evaluated(spec.combine, known, step)))


class _Kernel:
    def __init__(self, scan: CpuScan) -> None:
        problem, self.side_by_side = scan.problem, scan.side_by_side
        kb = self.kb = Builder(scan.target, True)
        self.problem, self.is_short = problem, problem.guards.at_most(problem.length, _SHORT)
        self.spec = _widened(problem.spec) if problem.spec.rounds and not self.is_short else problem.spec
        scalars = with_host_addresses(kb, _in_rows(problem, scan.side_by_side))
        self.members = list(map(cast, scalars[: len(problem.members)], self.spec.dtypes))
        self.outputs = with_scalars(problem.outputs, scalars[len(problem.members) :])
        self.buffer = Tuples(kb, "buffer", self.spec.dtypes, _BUFFERED)

    def program(self) -> Program:
        """A block takes some rows, and of each a strip of the columns."""
        kb, problem, guards = self.kb, self.problem, self.problem.guards
        rows, strips = problem.sequences // self.side_by_side, ix.ceil_div(self.side_by_side, _BUFFERED)
        row_size = sized(problem.length, guards) * min(guards.value(self.side_by_side), _BUFFERED)
        each = max(1, _BLOCK // row_size)
        group, strip = ix.divide(kb.block, strips)
        first = group * kb.parameter("block_rows", each)
        for row in kb.serial("row_in_block", self._size(group, rows, each)):
            kb.define("row", kb.offset(first + row))
            if self.side_by_side == 1:
                self._serially()
            else:
                self._side_by_side(strip)
        return kb.program(strips * ix.ceil_div(rows, each))

    def _size(self, piece: Index, extent: Index, size: int) -> Index:
        """The length of one of the pieces of an axis. Unlike the axis's, it fits a 32-bit variable."""
        kb, count = self.kb, ix.ceil_div(extent, size)
        if count == 1:
            return extent
        whole, last = kb.parameter("whole_size", size), kb.parameter("last_size", extent - (count - 1) * size)
        return kb.let("size", kb.select(less(piece + 1, kb.parameter("pieces", count)), whole, last))

    def _each_buffered(self, name: str, piece: Index, size: Index) -> Iterator[Index]:
        for lane in self.kb.vector(size):
            self.kb.define(name, self.kb.offset(piece * _BUFFERED + lane))
            yield lane

    def _store(self, results: Sequence[Node]) -> None:
        store_element(self.kb, self.outputs, accumulators(map(cast, results, self.problem.spec.dtypes)))

    def _side_by_side(self, strip: Index) -> None:
        kb, buffer = self.kb, self.buffer
        size = self._size(strip, self.side_by_side, _BUFFERED)
        for step in kb.serial("step", self.problem.length):
            kb.define("position", step)
            for is_later in kb.either(less(0, step)):
                for lane in self._each_buffered("column", strip, size):
                    buffer[lane] = combined(self.spec, buffer[lane], self.members) if is_later else self.members
            for lane in self._each_buffered("column", strip, size):
                self._store(buffer[lane])

    def _prefetch(self) -> None:
        for read in reads_in([*self.members, *(output.dest for output in self.outputs)]):
            if (direction := ix.slope(read.at[0], "position")) in (1, -1):
                ahead = read.source[read.at[0] + direction * _AHEAD_BYTES // read.dtype.itemsize]
                self.kb.call(intrinsics.PREFETCH, ahead.with_args(read.args))

    def _serially(self) -> None:
        kb, spec, buffer, length = self.kb, self.spec, self.buffer, self.problem.length
        is_buffered = sum(map(cost, toposort(self.problem.scalars))) > _LIGHT
        run = _RUN if spec.cost <= _UNROLLED and self.problem.guards.at_most(_RUN, length) else 1
        has_latency = spec.cost <= _CHEAP and spec.dtypes[0].kind == "f" and not self.is_short
        carry, in_run, result = (Tuples(kb, name, spec.dtypes, 1).zeroed() for name in ("carry", "in_run", "result"))

        def elements(piece: Index, first: Index, count: int) -> Iterator[Sequence[Node]]:
            """Gives each element of a run. The caller sets `result` for it."""
            for at in (first + i for i in range(count)):
                with kb.scope():
                    kb.define("position", kb.offset(piece * _BUFFERED + at))
                    if at == first and not is_buffered and count > 1:
                        self._prefetch()
                    yield buffer[at] if is_buffered else self.members
                    if is_buffered:
                        buffer[at] = result[0]
                    else:
                        self._store(result[0])
            carry[0] = result[0]

        for piece in kb.serial("piece", ix.ceil_div(length, _BUFFERED)):
            size = self._size(piece, length, _BUFFERED)
            for lane in self._each_buffered("position", piece, size) if is_buffered else ():
                buffer[lane] = self.members
            with kb.when(less(piece, 1)):
                for i, element in enumerate(elements(0, 0, run)):
                    result[0] = combined(spec, result[0], element) if i else element
            first = kb.let("first", kb.select(less(piece, 1), run, 0))
            for count in dict.fromkeys((run, 1)):
                runs = kb.let("runs", (size - first) // count)
                for number in kb.serial("run", runs, unrolled_by=_RUN // count if run > 1 else 1):
                    for i, element in enumerate(elements(piece, first + number * count, count)):
                        in_run[0] = combined(spec, in_run[0], element) if i and has_latency else element
                        result[0] = combined(spec, carry[0] if has_latency else result[0], in_run[0])
                first += runs * count
            for lane in self._each_buffered("position", piece, size) if is_buffered else ():
                self._store(buffer[lane])
