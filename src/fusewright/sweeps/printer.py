"""What the GPU's and the CPU's printers share: the routines that a template calls, each on one `Spot`."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fusewright.codegen.printer import Printer, c_type
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Node, constant, replaced, rewrite
from fusewright.ir.index import Index
from fusewright.ir.sweep import KEY, LONGEST, PLACES, SOME, VALUE, I, J
from fusewright.ir.target import Target
from fusewright.lower.loops import Program
from fusewright.lower.roundings import fused_rounding
from fusewright.ops import casts
from fusewright.ops.pointwise import mapped
from fusewright.products.problem import Scalars
from fusewright.schedule.inline import Use
from fusewright.sweeps.problem import Problem

HERE = Path(__file__).parent
#: Where a row lies in a factor or a result.
BATCH, HEAD, LINE = IN_MEMORY = tuple(map(ix.open_variable, ("at.batch", "at.head", "at.line")))
#: The heads whose streamed factors take so many bytes run together, so that those stay in the cache.
_CACHED_BYTES = 1 << 24


def field(name: str, dtype: dt.DType) -> Node:
    return Node("given", (), (), dtype, name)


def struct_bytes(nodes: Sequence[Node]) -> int:
    """With the widest fields first."""
    grain = max([4, *(node.dtype.itemsize for node in nodes)])
    return -(-sum(node.dtype.itemsize for node in nodes) // grain) * grain


class SweepPrinter(Printer, abc.ABC):
    def __init__(self, problem: Problem, target: Target, rows: int) -> None:
        super().__init__(Program((), {}, target, problem.wide_index or not target.is_gpu, {}))
        self.problem, self.sweep, self.rows, self.written = problem, problem.sweep, rows, set(problem.outputs)
        self.scalars = Scalars(problem.reads, problem.args, problem.guards)
        self.kept = {
            node: field(f"{scope}.of{number}", node.dtype)
            for scope, nodes in problem.hoisted.items()
            for number, node in enumerate(nodes)
        }
        self.folds = [result for result in self.sweep.results if result.kind in ("sum", "max")]

    def number(self, x: object) -> str:
        """An argument even if it is constant, so that all lengths share a binary."""
        return self.argument(f"+({x})", "i4x", "i32")

    def index(self, x: Index) -> str:
        """The host works out each variable's whole factor, so that the text does not depend on how that came about."""
        factors: dict[ix.Monomial, Index] = {}
        for monomial, coefficient in ix.terms(x):
            fixed = ix.polynomial([(tuple(atom for atom in monomial if not atom.varies), coefficient)])
            varying = tuple(atom for atom in monomial if atom.varies)
            factors[varying] = factors.get(varying, 0) + fixed
        terms = (
            [f"(idx){factor}" if isinstance(factor, int) else self.argument(f"+({factor})", self.index_code, "idx")]
            + list(map(self.atom, varying))
            for varying, factor in sorted(factors.items())
        )
        return " + ".join(" * ".join(term) for term in terms) or "0"

    def expression(self, node: Node, args: Sequence[str]) -> str:
        return f"at.{node.attr}" if node.op == "given" else super().expression(node, args)

    def _inlined(self, roots: Sequence[Node], anywhere: bool) -> list[Node]:
        """With reads for elements. If it may be `anywhere` in a tile, they test their bounds."""
        inliner = self.scalars.inliner

        def coordinate(node: Node, extent: Index) -> Index:
            if node in PLACES:
                return ix.open_variable(f"at.{node.attr}")
            return 0 if extent == 1 else inliner.as_index(node, extent)

        def rule(node: Node) -> Node:
            if node.op != "element":
                return node
            at = tuple(map(coordinate, node.args, node.attr.shape))
            edges = (x - n for x, n, place in zip(at, node.attr.shape, node.args, strict=True) if place in (I, J))
            return inliner.value(Use(node.attr, at, tuple(edges) * anywhere))

        flat = [self.scalars.flat(node) for node in map(rewrite(roots, rule).__getitem__, roots)]
        return list(map(rewrite(flat, fused_rounding).__getitem__, flat))

    def names_of(self, roots: Sequence[Node], per_score: bool = False) -> list[str]:
        """Emits the scalars, once in a scope."""
        roots = list(map(replaced(roots, self.kept).__getitem__, roots)) if per_score else roots
        inlined = self._inlined(roots, per_score)
        return list(map(self.compute(inlined).__getitem__, inlined))

    @contextlib.contextmanager
    def routine(self, name: str, slot: int | None = None) -> Iterator[None]:
        with self.braces(f"if constexpr (WHAT == {name}{'' if slot is None else f' + {slot}'})"):
            yield

    def assign(self, fields: Mapping[str, Node], per_score: bool = False) -> None:
        for name, value in zip(fields, self.names_of(list(fields.values()), per_score), strict=True):
            self.emit(f"at.{name} = {value};")

    def _sequence(self) -> None:
        """In the owned side's terms: the band is of the streamed place less the owned one."""
        sweep, side = self.sweep, self.sweep.side
        least, greatest = (x and mapped("negative", x) for x in sweep.band[::-1]) if side else sweep.band
        fields = {"start": sweep.starts[side] or constant(0, dt.int32)}
        fields |= {"low": least or constant(-LONGEST, dt.int32), "high": greatest or constant(LONGEST, dt.int32)}
        for name, which in (("length", side), ("other", 1 - side)):
            if length := sweep.lengths[which]:
                fields[name] = length
            else:
                self.emit(f"at.sequence.{name} = {self.number(sweep.grid[2 + which])};")
        self.assign({f"sequence.{name}": value for name, value in fields.items()})

    def _whereabouts(self, factor: int) -> None:
        """Of the row for a place that lies within its length."""
        sweep, side = self.sweep, int(factor in (KEY, VALUE))
        place, start = f"at.{'ij'[side]}", sweep.starts[side]
        if side and sweep.pages:
            size = self.problem.guards.value(self.problem.args[factor].shape[2])
            batch, line = *self.names_of([sweep.pages[factor - KEY]]), f"(u32){place} % {size}"
        else:
            batch, line = ("0", f"{self.names_of([start])[0]} + {place}") if start else ("at.b", place)
        self.emit(f"at.batch = {batch}, at.head = (u32)at.h / {sweep.group if side else 1}, at.line = {line};")

    def address(self, buffer: Buffer, *last: Index) -> str:  # type: ignore[override]
        """Of a result's row."""
        at = (*[ix.open_variable("at.part")] * (self.sweep.parts > 1), *IN_MEMORY, *last)
        return self.index(self.problem.guards.resolve(buffer.address(at)))

    def _values(self) -> None:
        results = [(result, buffer) for result, buffer in zip(self.sweep.results, self.problem.outputs, strict=True) if result.value]
        values = [casts.cast(x.value, x.dtype) if x.kind == "each" else x.value for x, _ in results if x.value]
        folds = iter(range(len(self.folds)))
        for (result, buffer), name in zip(results, self.names_of(values, per_score=True), strict=True):
            if result.kind == "weighted":
                stream = next(stream for stream, pair in self.problem.weighted.items() if pair[1] is buffer)
                self.emit(f"at.values[{stream}] = {name};")
            elif result.kind == "each":
                address = buffer.address([ix.open_variable(f"at.{place.attr}") for place in PLACES])
                inside = f"at.i < {self.number(buffer.shape[2])} && at.j < {self.number(buffer.shape[3])}"
                self.emit(f"if ({inside}) {self.array(buffer)}[{self.index(self.problem.guards.resolve(address))}] = {name};")
            else:
                number = next(folds)
                self.emit(f"at.folds[{number}] = C::fold({number}, at.folds[{number}], {name});")

    def _finish(self) -> None:
        """Stores a row's single numbers, and says where its weighted sums go."""
        folds, values = (field(f"folds[{number}]", dt.float32) for number in range(len(self.folds))), []
        for result in self.sweep.results:
            value = next(folds) if result in self.folds else result.finish or constant(1, dt.float32)
            values.append(value if result.kind in ("weighted", "each") else casts.cast(value, result.dtype))
        for result, buffer, name in zip(self.sweep.results, self.problem.outputs, self.names_of(values), strict=True):
            if result.kind == "weighted":
                stream = next(stream for stream, pair in self.problem.weighted.items() if pair[1] is buffer)
                self.emit(f"at.values[{stream}] = {name}, at.offsets[{stream}] = {self.address(buffer, 0)};")
                self.emit(f"at.strides[{stream}] = {self.index(self.problem.guards.resolve(buffer.strides[-1]))};")
            elif result.kind != "each":
                self.emit(f"if (at.stores) {self.array(buffer)}[{self.address(buffer)}] = {name};")

    @abc.abstractmethod
    def print_access(self, slot: int, factor: Node) -> None:
        """The routine that reaches a factor's elements, once its row is located."""

    def factor_element(self, factor: Node, column: Index) -> Node:
        return self.scalars.of(factor, [x * (n != 1) for x, n in zip((*IN_MEMORY, column), factor.shape, strict=True)])

    def print_maths(self) -> None:
        sweep, true = self.sweep, constant(True, dt.bool_)
        routines = {scope.upper(): {self.kept[node].attr: node for node in nodes} for scope, nodes in self.problem.hoisted.items()}
        routines["SQUARE"] = {"square": sweep.squares or constant(SOME, dt.int32)}
        routines["GAIN"] = {"gain": sweep.gain or constant(1, dt.float32)}
        with self.braces("const auto maths = [&](auto what, C::Spot& at) INLINED", ";"):
            self.emit("constexpr int WHAT = decltype(what)::NUMBER;")
            for name, fields in routines.items():
                with self.routine(name):
                    self.assign(fields)
            for name, fields in {"MASK": {"kept": sweep.mask or true}, "LOGIT": {"score": sweep.logit} if sweep.logit else {}}.items():
                with self.routine(name):
                    self.assign(fields, per_score=True)
            for name, write in {"SEQUENCE": self._sequence, "VALUES": self._values, "FINISH": self._finish}.items():
                with self.routine(name):
                    write()
            for slot, factor in self.problem.factors.items():
                with self.routine("LOCATE", slot):
                    self._whereabouts(factor)
                with self.routine("ACCESS", slot):
                    self.print_access(slot, self.problem.args[factor])

    def print_choice(self, name: str, kind: str, choices: Mapping[int, str]) -> None:
        """A function from a slot to a parameter."""
        with self.braces(f"const auto {name} = [&](auto slot) INLINED -> {kind}", ";"):
            for slot, text in choices.items():
                self.emit(f"if constexpr (decltype(slot)::NUMBER == {slot}) return {text};")

    @property
    def _down(self) -> Index:
        """The tiles of one head. Sequences that lie end to end may each need one more."""
        rows = self.sweep.grid[2 + self.sweep.side] * self.problem.packed
        return rows // self.rows + self.sweep.grid[0] if self.sweep.starts[self.sweep.side] else ix.ceil_div(rows, self.rows)

    @property
    def _heads(self) -> Index:
        return self.sweep.grid[1] // (self.problem.packed * self.problem.chained)

    @property
    def tiles(self) -> Index:
        batch = 1 if self.sweep.starts[self.sweep.side] else self.sweep.grid[0]
        return batch * self._heads * self.sweep.parts * self._down

    def print_layers(self) -> None:
        problem, (batch, _, *extents), side = self.problem, self.sweep.grid, self.sweep.side
        streamed = extents[1 - side] * (problem.size(0) + problem.size(1)) * problem.dtype.itemsize * problem.chained
        sharing = self.sweep.group // (problem.packed * problem.chained) if not side else 1
        layers = f"({self.tiles}) // ({self._down})"
        together = f"min({layers}, ({_CACHED_BYTES} // ({streamed}) or 1) * {sharing * self.sweep.parts})"
        counts = [f"(u32){self.number(x)}" for x in (self.tiles, layers, together, self._down, self._heads, self.sweep.parts)]
        lengths = map(self.number, (batch, extents[side], extents[1 - side]))
        self.emit(f"const fw_layers layers = {{{', '.join([*counts, *lengths])}}};")

    def config(self, facts: Mapping[str, int], more: Sequence[str] = ()) -> list[str]:
        problem, sweep, side = self.problem, self.sweep, self.sweep.side
        least, greatest = sweep.band[::-1] if side else sweep.band
        shared = {
            "SIDE": side, "ROWS": self.rows, "PACKED": problem.packed, "CHAINED": problem.chained,
            "RAGGED": bool(sweep.starts[side]), "SPLIT": sweep.parts > 1, "SKIPS": problem.skips,
            "HAS_LOW": bool(least), "REVERSED": bool(greatest), "MASKED": bool(sweep.mask), "SOFTMAX": bool(sweep.logit),
            "PRODUCTS": 1 + (1 in problem.factors), "STREAMS": 1 + (3 in problem.factors), "FOLDS": len(self.folds),
            "HAS_COLUMNS": bool(problem.hoisted["column"]),
        }  # fmt: skip
        lists = {"SIZES": [problem.size(0), problem.size(1)], "WEIGHS": [stream in problem.weighted for stream in (0, 1)]}
        lines = [f"static constexpr int {name} = {value:d};" for name, value in (shared | dict(facts)).items()]
        lines += (f"static constexpr int {name}0 = {a:d}, {name}1 = {b:d};" for name, (a, b) in lists.items())
        for scope, nodes in problem.hoisted.items():
            ordered = sorted(enumerate(nodes), key=lambda pair: -pair[1].dtype.itemsize)
            fields = " ".join(f"{c_type(node.dtype)} of{number};" for number, node in ordered)
            lines.append(f"struct alignas({max([4, *(node.dtype.itemsize for node in nodes)])}) {scope.title()} {{ {fields} }};")
        sums = sum(1 << number for number, result in enumerate(self.folds) if result.kind == "sum")
        lines += [
            f"typedef fw_spot<Whole, Row, Column, {max(1, len(self.folds))}, idx> Spot;",
            f"static METHOD float fold(int number, float a, float b) {{ return {sums}ull >> number & 1 ? a + b : fw_max(a, b); }}",
            *(
                f"static METHOD auto rounded(fw_number<{stream}>, float x) {{ return {self.expression(casts.cast(field('x', dt.float32), result.dtype), ['x']) if result.dtype is not dt.float32 else 'x'}; }}"
                for stream, (result, _) in problem.weighted.items()
            ),
            *more,
        ]
        return ["struct C {", *(f"  {line}" for line in lines), "};"]
