"""Printing a GPU thread's vectors: it loads for several turns at once, and computes on one turn's lanes at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusewright.codegen.printer import c_type
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import rewrite
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Node
from fusewright.kernel.ir import element, varying
from fusewright.templates.matmul.lanes import is_uniform, piece
from fusewright.templates.matmul.printer import ProductPrinter
from fusewright.templates.matmul.problem import reads_in
from fusewright.templates.printer import CudaTemplatePrinter


class Load(NamedTuple):
    """A read that registers hold for all `lanes` of `turns` turns. Each access serves `piece` lanes."""

    read: Node
    lanes: int
    piece: int
    turns: int

    @property
    def words(self) -> int:
        return self.turns * max(1, self.lanes * self.read.dtype.itemsize // 4)


def loads_in(roots: Sequence[Node], width: int, turns: int, turning: str) -> list[Load]:
    """The reads that are worth making early. Those that depend on the variable `turning` differ between turns."""
    found = []
    for read in (read for read in reads_in(roots) if not read.args):
        own = turns if not turning or varying([read], turning) else 1
        if is_uniform(read):
            found.append(Load(read, 1, 1, own))
        elif count := piece(read, width):
            found.append(Load(read, width, count, own))
    return found


class VectorPrinter(ProductPrinter, CudaTemplatePrinter):
    @contextlib.contextmanager
    def unrolled(self, name: str, count: int, together: int | None = None) -> Iterator[None]:
        self.emit(f"#pragma unroll {together or count}")
        with self.braces(f"for (int {name} = 0; {name} < {count}; ++{name})"):
            yield

    def registers(self, dtype: DType, count: int, packed: bool) -> Buffer:
        buffer = Buffer(f"r{next(self.temporaries)}", dtype, (count,), (1,), space="local")
        if packed:
            self.packed.add(buffer)
            self.set_by_lane.add(buffer)
        self.emit(self.declaration(buffer))
        return buffer

    def held(self, load: Load, turn: str = "turn") -> Node:
        """Declares the load's registers, and gives their element for the variables `turn` and "lane"."""
        buffer = self.registers(load.read.dtype, load.lanes * load.turns, packed=load.lanes > 1)
        return element(buffer, ix.variable(turn, load.turns) * load.lanes + ix.variable("lane", load.lanes))

    def first_lane(self, read: Node) -> str:
        """The address of its element."""
        self.compute(read.args)
        return f"{self.array(read.attr.source)} + ({self.index(ix.substitute(read.attr.at[0], {'lane': 0}))})"

    def _words(self, held: Node, lane: int) -> str:
        position: Index = ix.substitute(held.attr.at[0], {"lane": lane}) * held.dtype.itemsize // 4
        return f"{held.attr.source.name}, {self.index(position)}"

    def fill(self, load: Load, held: Node) -> None:
        if load.lanes == 1:
            self.emit(self.assignment(held, self.compute([load.read])[load.read]))
            return
        guard = f"if ({self.condition(load.read.attr.when)}) " * bool(load.read.attr.when)
        for lane in range(0, load.lanes, load.piece):
            size, address = load.piece * held.dtype.itemsize, self.first_lane(load.read)
            self.emit(f"{guard}fw_load<{size}>({address} + {lane}, {self._words(held, lane)});")

    def from_registers(self, roots: Sequence[Node], held: dict[Node, Node]) -> dict[Node, Node]:
        return rewrite(roots, lambda node: held.get(node, node))

    def lanes_for(self, value: Node, width: int) -> tuple[Node, Node]:
        """Registers for a vector that will be stored whole, and what goes into them. Two floats are rounded at once."""
        rounds = isinstance(value, Cast) and value.dtype.kind == "f" and value.dtype.bits < 32
        value = value.args[0] if rounds and width * value.dtype.itemsize >= 4 else value
        buffer = self.registers(value.dtype, width, packed=True)
        return element(buffer, ix.variable("lane", width)), value

    def as_words(self, lanes: Node, dtype: DType, width: int) -> Node:
        """Such registers, holding the dtype that is stored."""
        if lanes.dtype is dtype:
            return lanes
        rounded, pair = self.registers(dtype, width, packed=True), f"u{2 * dtype.bits}"
        with self.unrolled("pair", width // 2):
            both = (f"fw_get<{c_type(lanes.dtype)}>({lanes.attr.source.name}, 2 * pair + {i})" for i in range(2))
            self.emit(f"fw_set<{pair}>({rounded.name}, pair, fw_pair_of_{dtype}({', '.join(both)}));")
        return element(rounded, ix.variable("lane", width))

    def computed(self, value: Node, width: int) -> Node:
        """Registers that hold the value of each lane."""
        lanes, unrounded = self.lanes_for(value, width)
        with self.unrolled("lane", width):
            self.emit(self.assignment(lanes, self.compute([unrounded])[unrounded]))
        return self.as_words(lanes, value.dtype, width)

    def store(self, dest: Node, lanes: Node, width: int, test: str) -> None:
        count, lanes = piece(dest, width), self.as_words(lanes, dest.dtype, width)
        with self.braces(f"if ({test})"):
            address = self.first_lane(dest)
            for lane in range(0, width, count):
                self.emit(f"fw_store<{count * dest.dtype.itemsize}>({address} + {lane}, {self._words(lanes, lane)});")
