"""What the GPU's and the CPU's printers share: the routines that a template calls, each on one `Spot`."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import ANY_KEPT, KEY, LONGEST, PLACES, SCORE, VALUE, Given
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import Target
from fusewright.ops import casts
from fusewright.templates.attention.problem import Problem, field
from fusewright.templates.printer import TemplatePrinter

HERE = Path(__file__).parent
#: Where a row lies in a factor or a result.
IN_MEMORY = tuple(map(ix.open_variable, ("at.batch", "at.head", "at.line")))
#: The heads whose streamed factors take so many bytes run together, so that those stay in the cache.
_CACHED_BYTES = 1 << 24


class SweepPrinter(TemplatePrinter, abc.ABC):
    def __init__(self, problem: Problem, target: Target, rows: int) -> None:
        super().__init__(target, problem.wide_index, problem.outputs)
        self.problem, self.sweep, self.rows = problem, problem.sweep, rows

    def index(self, x: Index) -> str:
        """The host works out each variable's whole factor, so that the text does not depend on how that came about."""
        factors: dict[ix.Monomial, Index] = {}
        for monomial, coefficient in ix.terms(self.problem.guards.resolve(x)):
            fixed = ix.polynomial([(tuple(atom for atom in monomial if not atom.varies), coefficient)])
            varying = tuple(atom for atom in monomial if atom.varies)
            factors[varying] = factors.get(varying, 0) + fixed

        def term(varying: ix.Monomial, factor: Index) -> str:
            scale = f"(idx){factor}" if isinstance(factor, int) else self.offset(factor)
            return " * ".join([scale, *map(self.atom, varying)])

        return " + ".join(term(*item) for item in sorted(factors.items())) or "0"

    def expression(self, node: Node, args: Sequence[str]) -> str:
        return f"at.{node.attr}" if isinstance(node, Given) else super().expression(node, args)

    def names_of(self, roots: Sequence[Node], per_score: bool = False) -> list[str]:
        """Emits the scalars, once in a scope."""
        inlined = self.problem.inlined(roots, per_score)
        return list(map(self.compute(inlined).__getitem__, inlined))

    @contextlib.contextmanager
    def routine(self, name: str, slot: int | None = None) -> Iterator[None]:
        with self.braces(f"if constexpr (WHAT == {name}{'' if slot is None else f' + {slot}'})"):
            yield

    def assign(self, fields: Mapping[str, Node], per_score: bool = False) -> None:
        for name, value in zip(fields, self.names_of(list(fields.values()), per_score), strict=True):
            self.emit(f"at.{name} = {value};")

    def _sequence(self) -> None:
        sweep, side, (least, greatest) = self.sweep, self.sweep.side, self.problem.band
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

    def _row_of(self, which: int, *last: Index) -> str:
        """The offset of a result's row."""
        at = (*[ix.open_variable("at.part")] * (self.sweep.split_kv > 1), *IN_MEMORY, *last)
        return self.index(self.problem.outputs[which].address(at))

    def _values(self) -> None:
        problem, results = self.problem, self.sweep.results
        values = {
            at: casts.cast(x.value, x.dtype if x.kind == "each" else dt.float32)
            for at, x in enumerate(results)
            if x.value
        }
        names = dict(zip(values, self.names_of(list(values.values()), per_score=True), strict=True))
        for stream, which in problem.weighted.items():
            self.emit(f"at.values[{stream}] = {names.pop(which)};")
        for fold, which in enumerate(problem.folds):
            self.emit(f"at.folds[{fold}] = C::fold({fold}, at.folds[{fold}], {names.pop(which)});")
        for which, name in names.items():
            buffer = problem.outputs[which]
            offset = self.index(buffer.address([ix.open_variable(f"at.{place.attr}") for place in PLACES]))
            inside = f"at.i < {self.number(buffer.shape[2])} && at.j < {self.number(buffer.shape[3])}"
            self.emit(f"if ({inside}) {self.array(buffer)}[{offset}] = {name};")

    def _finish(self) -> None:
        """Stores a row's single numbers, and says where its weighted sums go."""
        problem, results = self.problem, self.sweep.results
        values = {which: field(f"folds[{fold}]", dt.float32) for fold, which in enumerate(problem.folds)}
        values |= {which: constant(1, dt.float32) for which in problem.weighted.values()}
        values |= {at: result.finish for at, result in enumerate(results) if result.finish}
        names = dict(zip(values, self.names_of(list(values.values())), strict=True))
        for stream, which in problem.weighted.items():
            self.emit(f"at.values[{stream}] = {names.pop(which)}, at.offsets[{stream}] = {self._row_of(which, 0)};")
            self.emit(f"at.strides[{stream}] = {self.index(problem.outputs[which].strides[-1])};")
        for which, name in names.items():
            self.emit(f"if (at.stores) {self.array(problem.outputs[which])}[{self._row_of(which)}] = {name};")

    @abc.abstractmethod
    def print_access(self, slot: int, factor: Node) -> None:
        """The routine that reaches a factor's elements, once its row is located."""

    def print_staging(self) -> None:
        """The routine that starts a step's other arrays on their way, if it has any."""

    def print_maths(self) -> None:
        sweep, hoisted = self.sweep, self.problem.hoisted.items()
        routines = {scope.upper(): {self.problem.fields[node].attr: node for node in nodes} for scope, nodes in hoisted}
        routines["SQUARE"] = {"square": sweep.block_mask or constant(ANY_KEPT, dt.int32)}
        routines["GAIN"] = {"gain": sweep.gain or constant(1, dt.float32)}
        routines["MASK"] = {"kept": sweep.mask or constant(True, dt.bool_)}
        routines["LOGIT"] = {"score": sweep.logit or SCORE}
        with self.braces("const auto maths = [&](auto what, C::Spot& at) INLINED", ";"):
            self.emit("constexpr int WHAT = decltype(what)::NUMBER;")
            for name, fields in routines.items():
                with self.routine(name):
                    self.assign(fields, per_score=name in ("MASK", "LOGIT"))
            writers = {"SEQUENCE": self._sequence, "VALUES": self._values, "FINISH": self._finish}
            for name, write in (writers | {"STAGE": self.print_staging}).items():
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
        sweep, rows = self.sweep, self.sweep.grid[2 + self.sweep.side] * self.problem.packed
        return rows // self.rows + sweep.grid[0] if sweep.starts[sweep.side] else ix.ceil_div(rows, self.rows)

    @property
    def _heads(self) -> Index:
        return self.sweep.grid[1] // (self.problem.packed * self.problem.chained)

    @property
    def tiles(self) -> Index:
        batch = 1 if self.sweep.starts[self.sweep.side] else self.sweep.grid[0]
        return batch * self._heads * self.sweep.split_kv * self._down

    def print_layers(self) -> None:
        problem, (batch, _, *extents), side = self.problem, self.sweep.grid, self.sweep.side
        streamed = extents[1 - side] * (problem.size(0) + problem.size(1)) * problem.dtype.itemsize * problem.chained
        sharing = self.sweep.group // (problem.packed * problem.chained) if not side else 1
        layers = f"({self.tiles}) // ({self._down})"
        together = f"min({layers}, ({_CACHED_BYTES} // ({streamed}) or 1) * {sharing * self.sweep.split_kv})"
        counts = [
            f"(u32){self.number(x)}"
            for x in (self.tiles, layers, together, self._down, self._heads, self.sweep.split_kv)
        ]
        lengths = map(self.number, (batch, extents[side], extents[1 - side]))
        self.emit(f"const fw_layers layers = {{{', '.join([*counts, *lengths])}}};")
