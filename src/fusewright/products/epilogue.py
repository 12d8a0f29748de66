"""A GPU's epilogue. A warp takes a chunk of 16 rows in turns, with a vector of columns for each thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.codegen.printer import c_type, literal
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.graph import Node, constant_value, cost, toposort
from fusewright.lower.loops import element
from fusewright.products.lanes import in_vectors, piece
from fusewright.products.problem import PIECES, Output, Problem
from fusewright.products.vectors import Load, VectorPrinter, loads_in

_WIDEST, _PARKED_BYTES, _ROWS = 8, 256, PIECES["row"]


class Epilogue(NamedTuple):
    """The outputs, with their columns cut into vectors of `width`."""

    outputs: tuple[Output, ...]
    width: int

    @property
    def values(self) -> list[Node]:
        return [node for output in self.outputs for node in (*output.dest.args, *output.scalars[1:])]

    @property
    def instructions(self) -> float:
        """For each element, roughly."""
        work = sum(1 if node.op == "round" else cost(node) for node in toposort(self.values))
        return work / 2 + 2 + 6 * len(self.outputs) / self.width

    @property
    def moved(self) -> int:
        """Bytes for each element."""
        accesses = (node for node in toposort([*self.values, *(x.dest for x in self.outputs)]) if node.op == "read")
        full = (node for node in accesses if {"row", "vector"} <= ix.variables(node.attr.at[0]))
        return sum(node.dtype.itemsize for node in full)


def epilogue_of(problem: Problem) -> Epilogue:
    """The vectors are as wide as some store can take whole."""
    guards, stores = problem.guards, [output for output in problem.outputs if not output.partial]
    narrowest = min((output.dest.dtype.itemsize for output in stores), default=1)
    width = guards.assume_multiple(problem.columns, min(_WIDEST, VECTOR_BYTES // narrowest))
    while True:
        new = in_vectors(
            [node for x in problem.outputs for node in x.scalars], "column", problem.columns, width, guards
        )
        if width == 1 or not stores or any(piece(new[output.dest], width) == width for output in stores):
            outputs = (
                Output(new[x.dest], new[x.value], x.predicate and new[x.predicate], x.partial) for x in problem.outputs
            )
            return Epilogue(tuple(outputs), width)
        width //= 2


@dataclass
class EpiloguePrinter:
    """Defines `ahead` and `finish`. Steps beyond the ends work on the last row or vector, and store nothing."""

    out: VectorPrinter
    epilogue: Epilogue
    total: Node  # the first product's
    products: int
    columns: int  # that a warp has of each product
    spare_registers: int

    def __post_init__(self) -> None:
        self.width = self.epilogue.width
        self.chunk = math.gcd(
            self.columns, _PARKED_BYTES // (self.products * self.total.dtype.itemsize), 32 * self.width
        )
        self.in_row = self.chunk // self.width  # threads
        self.turns = _ROWS * self.in_row // 32

    def _vector(self, left: str) -> None:
        last = self.out.number(ix.ceil_div(self.out.problem.guards.resolve(self.out.problem.columns), self.width) - 1)
        self.out.emit(f"const i32 reached = {left} / {self.width} + threadIdx.x % {self.in_row};")
        self.out.emit(f"const idx vector = fw_least(reached, {last}); const bool is_wide_enough = reached <= {last};")

    def _row(self, top: str) -> None:
        self.out.emit(f"const i32 line = turn * {32 // self.in_row} + threadIdx.x % 32 / {self.in_row};")
        self.out.emit(f"const idx row = fw_least({top} + line, grid.rows - 1);")

    def _fill(self, loads: dict[Load, Node]) -> None:
        for load, held in loads.items():
            self.out.fill(load, held)

    def _early(self) -> list[Load]:
        """As many as there are registers for."""
        loads, early = loads_in(self.epilogue.values, self.width, self.turns, "row"), list[Load]()
        for load in sorted(loads, key=lambda load: load.words):
            early += [load] * (sum(other.words for other in (*early, load)) <= self.spare_registers)
        return early

    def print(self) -> None:
        out = self.out
        early = {load: out.held(load) for load in self._early()}
        once, each = (
            {load: held for load, held in early.items() if (load.turns > 1) == turning} for turning in (False, True)
        )
        with out.braces("const auto ahead = [&](const fw_tile& tile, i32 top, i32 left)", ";"):
            out.batch()
            self._vector("left")
            self._fill(once)
            with out.unrolled("turn", self.turns):
                self._row("top")
                self._fill(each)
        head = "const fw_tile& tile, i32 top, i32 left, i32 next_top, i32 next_left, u32 parking"
        with out.braces(f"const auto finish = [&]({head})", ";"):
            out.batch()
            self._vector("left")
            held = {load.read: registers for load, registers in each.items()} | self._renewed(once)
            sums = {
                x: self._started(x, self.width) for x in self.epilogue.outputs if x.partial and x.partial.along == "row"
            }
            with out.unrolled("turn", self.turns, None if each or self.turns <= 8 else 4):
                self._turn(held, sums)
                with out.braces("if (next_top >= 0)"):
                    self._vector("next_left")
                    self._row("next_top")
                    self._fill(each)
            for output, lanes in sums.items():
                out.emit("{ const idx row = top;")
                with out.unrolled("lane", self.width):
                    self._total(output, lanes, range(self.in_row.bit_length() - 1, 5), "is_wide_enough")
                out.emit("}")

    def _renewed(self, once: dict[Load, Node]) -> dict[Node, Node]:
        """Copies what all turns use, and starts to load the next chunk's."""
        out, copies = self.out, {load: self.out.held(load) for load in once}
        for load, copy in copies.items():
            with out.unrolled("word", load.words):
                out.emit(f"{copy.attr.source.name}[word] = {once[load].attr.source.name}[word];")
        with out.braces("if (next_top >= 0)"):
            self._vector("next_left")
            self._fill(once)
        return {load.read: copy for load, copy in copies.items()}

    def _started(self, output: Output, lanes: int) -> Node:
        assert output.partial
        running = element(self.out.registers(output.value.dtype, lanes, packed=False), ix.variable("lane", lanes))
        with self.out.unrolled("lane", lanes):
            self.out.emit(self.out.assignment(running, self._identity(output)))
        return running

    @staticmethod
    def _identity(output: Output) -> str:
        assert output.partial
        return literal(constant_value(output.partial.identity), output.value.dtype)

    def _combine(self, output: Output, running: Node, other: str) -> None:
        assert output.partial
        out, dtype = self.out, running.dtype
        combined = Node("map", (running, running), (), dtype, output.partial.combine)
        with out.braces(""):
            out.emit(f"const {c_type(dtype)} so_far = {out.place(running)}, other = {other};")
            out.emit(out.assignment(running, out.expression(combined, ["so_far", "other"])))

    def _total(self, output: Output, running: Node, bits: Sequence[int], test: str) -> None:
        """Over the threads whose numbers differ in these bits. The first of them stores it."""
        for bit in bits:
            self._combine(output, running, f"fw_shuffle({self.out.place(running)}, {bit})")
        mask = sum(1 << bit for bit in bits)
        self.out.emit(
            f"if ({test} && !(threadIdx.x & {mask})) {self.out.assignment(output.dest, self.out.place(running))}"
        )

    def _turn(self, held: dict[Node, Node], sums: dict[Output, Node]) -> None:
        out, width, outputs = self.out, self.width, self.epilogue.outputs
        self._row("top")
        out.emit("const bool live = is_wide_enough && top + line < tile.end; const u32 earlier = failure;")
        late = {load: out.held(load) for load in loads_in(self.epilogue.values, width, 1, "") if load.read not in held}
        self._fill(late)
        held = held | {load.read: registers for load, registers in late.items()}
        size = self.total.dtype.itemsize
        for number in range(self.products):
            words = out.registers(self.total.dtype, width, packed=True)
            start = f"({number * self.chunk} + threadIdx.x % {self.in_row} * {width}) * {size}"
            out.emit(f"fw_take<{width * size}>(parking, line, {start}, {words.name});")
            held[Node("total", (), (), words.dtype, number)] = element(words, ix.variable("lane", width))
        new = out.from_registers(self.epilogue.values, held)
        dests = {x: x.dest.with_args([new[arg] for arg in x.dest.args]) for x in outputs}
        whole = {
            x: out.lanes_for(new[x.value], width)
            for x in outputs
            if not (x.partial or x.predicate) and piece(x.dest, width)
        }
        running = sums | {x: self._started(x, 1) for x in outputs if x.partial and x not in sums}
        with out.unrolled("lane", width):
            names = out.compute([new[node] for node in self.epilogue.values])
            for output in outputs:
                value, dest = names[new[output.value]], dests[output]
                if output.partial:
                    self._combine(output, running[output], f"live ? {value} : {self._identity(output)}")
                elif output in whole:
                    out.emit(out.assignment(whole[output][0], names[whole[output][1]]))
                else:
                    wanted = f" && {names[new[output.predicate]]}" if output.predicate else ""
                    out.emit(out.assignment_if(f"live && {out.condition(dest.attr.when)}{wanted}", dest, value))
        for output, (lanes, _) in whole.items():
            out.store(dests[output], lanes, width, f"live && {out.condition(output.dest.attr.when)}")
        for output in (x for x in running if x not in sums):
            with out.unrolled("lane", 1):
                self._total(output, running[output], range((PIECES["column"] // width).bit_length() - 1), "live")
        out.emit("failure = live ? failure : earlier;")
