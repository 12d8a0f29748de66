"""Printing a GPU's epilogue. A warp takes a chunk of 16 rows in turns, with a vector of columns for each thread."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.codegen.printer import c_type, literal
from fusewright.ir import index as ix
from fusewright.ir.graph import constant_value
from fusewright.ir.nodes import Map, Node
from fusewright.kernel.ir import element, varying
from fusewright.templates.matmul.epilogue import Epilogue
from fusewright.templates.matmul.lanes import piece
from fusewright.templates.matmul.problem import PIECES, Output, total
from fusewright.templates.matmul.vectors import Load, VectorPrinter, loads_in


@dataclass
class EpiloguePrinter:
    """Defines `ahead` and `finish`. Steps beyond the ends work on the last row or vector, and store nothing."""

    out: VectorPrinter
    epilogue: Epilogue
    chunk: int  # columns
    spare_registers: int

    def __post_init__(self) -> None:
        self.width = self.epilogue.width
        self.in_row = self.chunk // self.width  # threads
        self.turns = PIECES["row"] * self.in_row // 32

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
        with out.braces("const auto finish = [&](const fw_tile& tile, const fw_chunk& chunk)", ";"):
            out.batch()
            self._vector("chunk.left")
            held = {load.read: registers for load, registers in each.items()} | self._renewed(once)
            sums = {
                x: self._started(x, self.width) for x in self.epilogue.outputs if x.partial and x.partial.along == "row"
            }
            with out.unrolled("turn", self.turns, None if each or self.turns <= 8 else 4):
                self._turn(held, sums)
                with out.braces("if (chunk.next_top >= 0)"):
                    self._vector("chunk.next_left")
                    self._row("chunk.next_top")
                    self._fill(each)
            for output, lanes in sums.items():
                out.emit("{ const idx row = chunk.top;")
                with out.unrolled("lane", self.width):
                    self._total(output, lanes, range(self.in_row.bit_length() - 1, 5), "is_wide_enough")
                out.emit("}")

    def _renewed(self, once: dict[Load, Node]) -> dict[Node, Node]:
        """Copies what all turns use, and starts to load the next chunk's."""
        out, copies = self.out, {load: self.out.held(load) for load in once}
        for load, copy in copies.items():
            with out.unrolled("word", load.words if load.lanes > 1 else 1):
                out.emit(f"{copy.attr.source.name}[word] = {once[load].attr.source.name}[word];")
        with out.braces("if (chunk.next_top >= 0)"):
            self._vector("chunk.next_left")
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
        combined = Map((running, running), (), dtype, output.partial.combine)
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
        self._row("chunk.top")
        out.emit("const bool live = is_wide_enough && chunk.top + line < tile.end; const u32 earlier = failure;")
        late = {load: out.held(load) for load in loads_in(self.epilogue.values, width, 1, "") if load.read not in held}
        self._fill(late)
        held = held | {load.read: registers for load, registers in late.items()}
        for number, dtype in enumerate(self.epilogue.held):
            words, column = out.registers(dtype, width, packed=True), f"threadIdx.x % {self.in_row} * {width}"
            out.emit(f"fw_take<Config, {width}>(chunk, {number}, line, {column}, {words.name});")
            held[total(number, dtype)] = element(words, ix.variable("lane", width))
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


def print_holding(out: VectorPrinter, epilogue: Epilogue, blocks: int, columns: int, spare_registers: int) -> None:
    """Defines `gather` and `hold`. A thread has a pair in each 8 `columns`, on two sides of each block of 16 rows."""
    roundings, last = epilogue.roundings, ix.ceil_div(out.problem.guards.resolve(out.problem.columns), 2) - 1
    sides, turns = 2 * blocks, columns // 8
    at_side = "const idx row = fw_least(top + side / 2 * 64 + side % 2 * 8 + threadIdx.x % 32 / 4, grid.rows - 1);"
    at_turn = f"const idx vector = fw_least(left / 2 + turn * 4 + threadIdx.x % 4, {out.number(last)});"
    loads = loads_in(roundings, 2, turns, "vector")
    by_side = {load._replace(turns=sides) for load in loads if varying([load.read], "row")}
    loads = [load._replace(turns=sides) if load._replace(turns=sides) in by_side else load for load in loads]
    is_early = sum(load.words for load in loads) <= spare_registers
    held = {load: out.held(load, "side" if load in by_side else "turn") for load in loads}

    def fill(names: Sequence[str]) -> None:
        for load, registers in held.items():
            if ("side" if load in by_side else "turn") in names:
                out.fill(load, registers)

    with out.braces("const auto gather = [&](const fw_tile& tile, i32 top, i32 left)", ";"):
        out.batch()
        for name, count, line in (("side", sides, at_side), ("turn", turns, at_turn))[: 1 + is_early] if loads else ():
            with out.unrolled(name, count):
                out.emit(line)
                fill([name])
    head = "const auto hold = [&](const fw_tile& tile, i32 top, i32 left, Config::Totals& totals, Config::Held& held)"
    with out.braces(head, ";"), out.unrolled("turn", turns):
        out.batch()
        out.emit(at_turn)
        fill([] if is_early else ["turn"])
        with out.unrolled("side", sides):
            for number in range(len(epilogue.held)):
                pair = f"{number * columns // 4} + turn * 2 + side % 2"
                lanes = element(out.registers(epilogue.totals, 2, packed=True), ix.variable("lane", 2))
                with out.unrolled("lane", 2):
                    out.emit(out.assignment(lanes, f"totals[side / 2][2 * ({pair}) + lane]"))
                if roundings:
                    given = {load.read: x for load, x in held.items()} | {total(number, epilogue.totals): lanes}
                    lanes = out.computed(out.from_registers(roundings, given)[roundings[number]], 2)
                with out.unrolled("word", lanes.attr.source.static_bytes // 4):
                    out.emit(f"held[side / 2][{pair}].words[word] = {lanes.attr.source.name}[word];")
