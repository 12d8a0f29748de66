"""Loads q, K and V from global memory straight into a warp's registers, and hands them out as MMA operands.

Any order of a head's columns will do, if q and K agree on it and the result follows V's. So each thread takes the
columns of whole 16-byte vectors, and nothing passes through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel.layout import Axis, Layout
from fusewright.kernel.logic import less
from fusewright.templates.attention.outputs import AXES
from fusewright.templates.attention.problem import operand_element
from fusewright.templates.attention.scheduler import TileScheduler
from fusewright.templates.attention.scores import Coordinates
from fusewright.templates.decode.problem import SLAB_BYTES
from fusewright.templates.scalars import in_vectors, with_host_addresses

#: The coordinates of one of a tile's queries or a step's keys, and whether it is within its sequence.
Lines: TypeAlias = Callable[[Index], tuple[Coordinates, Node]]


class Operand:
    """Some `lines` of an operand, which are queries or keys. A wide head is cut into slabs that are loaded in turn.

    `layout` is that of one MMA's operand, and the head's columns lie `along` one of its axes.
    """

    def __init__(self, scheduler: TileScheduler, slot: int, layout: Layout, along: Axis, lines: int) -> None:
        kb, problem = scheduler.kb, scheduler.problem
        self.kb, self.scheduler, self.slot, self.layout, self.along = kb, scheduler, slot, layout, along
        self.across: Axis = "row" if along == "column" else "column"
        self.lines = layout.repeated(self.across, lines // layout.extent(self.across))
        self.size, self.vector = problem.head_size(slot), VECTOR_BYTES // problem.dtype.itemsize
        bits = layout.lane_bits(along)
        self._lanes = 1 << len(bits)
        self._lane = kb.lane // (1 << bits.start) % self._lanes
        self._slab_columns = SLAB_BYTES // problem.dtype.itemsize
        firsts = range(0, self.size, self._slab_columns)
        vectors = (ix.ceil_div(min(self._slab_columns, self.size - x), self._lanes * self.vector) for x in firsts)
        #: How many of each slab's columns a thread holds.
        self.counts = [ix.content(count) * self.vector for count in vectors]
        self.slabs = [kb.fragment("slab", problem.dtype, self.lines.count(self.across), n) for n in self.counts]
        self._width = math.gcd(self.size, self.vector)
        element = operand_element(problem.scalars, problem.args[problem.operands[slot]])
        cut = in_vectors([element], AXES[3], self.size, self._width, problem.guards)
        (self._element,) = with_host_addresses(kb, cut)

    def column(self, slab: int, number: Index) -> Index:
        """The head's column that is the `number`-th of the thread's in a slab."""
        vector, inside = ix.divide(number, self.vector)
        return slab * self._slab_columns + (vector * self._lanes + self._lane) * self.vector + inside

    def atoms(self, slab: int) -> int:
        """The number of MMA operands along a slab."""
        return self.counts[slab] // self.layout.count(self.along)

    def load(self, slab: int, lines: Lines) -> None:
        """Starts to load a slab. Zeros stand for the lines beyond the sequence, and the columns beyond the head."""
        kb, registers, width = self.kb, self.slabs[slab], self._width
        kb.fill(kb.words(registers), 0)
        for line in kb.unroll("line", self.lines.count(self.across)):
            place, is_live = lines(self.lines.position(self.across, kb.lane, line))
            with kb.when(is_live):
                self.scheduler.maths.define_axes([*self.scheduler.in_memory(self.slot, place).values()])
                for part in kb.unroll("part", self.counts[slab] // width):
                    column = self.column(slab, part * width)
                    with kb.when(less(column, self.size)):
                        kb.define("vector", column // width)
                        for lane in kb.vector(width):
                            kb.store(registers[line, part * width + lane], self._element)

    def fragment(self, slab: int, along: Index, across: Index) -> Buffer:
        """One MMA's operand, by its number along the slab and across the lines."""
        kb, layout, registers = self.kb, self.layout, self.slabs[slab]
        fragment = kb.fragment("operand", registers.dtype, layout.size)
        lines, columns = layout.count(self.across), layout.count(self.along)
        for line, column in kb.unroll_nest(line=lines, in_atom=columns):
            register = layout.register(line, column) if self.along == "column" else layout.register(column, line)
            kb.store(fragment[register], registers[across * lines + line, along * columns + column])
        return fragment
