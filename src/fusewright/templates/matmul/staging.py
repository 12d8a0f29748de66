"""Printing the loads of a stage."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import TensorMap
from fusewright.ir.index import Index
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.templates.matmul.loaders import Loader
from fusewright.templates.matmul.problem import Problem
from fusewright.templates.matmul.tiles import WARPGROUP, Tile
from fusewright.templates.matmul.vectors import VectorPrinter, loads_in

#: A thread loads for so many vectors before it computes on any.
_IN_FLIGHT, _STEPS_AHEAD = 8, 4


class StagePrinter(VectorPrinter):
    """Each method takes a factor's loader, where it starts in a stage, its tile's first place and their count, and
    how many places it has in all."""

    def __init__(self, problem: Problem, target: Target, tile: Tile, loaders: Sequence[Loader]) -> None:
        super().__init__(problem, target)
        self.tile, self.loaders, self.kinds = tile, loaders, {loader.kind for loader in loaders}
        self.dtype, self.products = problem.left.dtype, len(problem.rights)
        self.step, self.columns = LINE_BYTES // self.dtype.itemsize, tile.columns // self.products

    @property
    def arrivals(self) -> int:
        """That complete a stage."""
        return sum(1 if kind == "boxes" else WARPGROUP for kind in self.kinds)

    def _is_trimmed(self, loader: Loader, number: int) -> bool:
        """The copy engine is slow to make zeros, so a box at the edge is only as high as what is there. The lines
        that it leaves alone reach only results that are never stored."""
        return not loader.turned and bool(number or not self.problem.ends)

    def _lines(self, loader: Loader, number: int, first: str, count: int, places: Index) -> str:
        """That boxes fill."""
        left = f"{self.number(places)} - {first}"
        return f"({left} < 0 ? 0 : fw_least({left}, {count}))" if self._is_trimmed(loader, number) else str(count)

    def _boxes(self, loader: Loader, number: int, start: int, first: str, count: int, places: Index) -> None:
        """The blocks of a cluster take the right factors' boxes in turn."""
        (buffer, (address,), _), sharing = loader.value.attr, self.tile.cluster if number else 1
        height = self.step if loader.turned else count * min(self.products, sharing) // sharing
        extents = {"place": places, "term": self.problem.terms} | {
            f"batch{i}": n for i, n in enumerate(self.problem.batch)
        }
        self.array(buffer)
        offset = ix.substitute(address, dict.fromkeys(loader.strides, 0))
        shape, strides = tuple(extents[name] for name in loader.strides), tuple(loader.strides.values())
        whole, edge, is_trimmed = f"map{len(self.maps)}", f"map{len(self.maps) + 1}", self._is_trimmed(loader, number)
        for lines in [height] + [(places - 1) % height + 1] * is_trimmed:
            self.maps.append(TensorMap(buffer, offset, shape, strides, (self.step, lines), self.problem.how.tf32))
        for box, at in enumerate(range(0, count, height), (number - 1) * count // height):
            given, left = {"place": f"{first} + {at}", "term": "first"}, f"{self.number(places)} - {first} - {at}"
            source = f"{left} > {height} ? {whole} : {edge}" if is_trimmed else whole
            operands = [f"stage + {start + at * LINE_BYTES}", source, "barrier"]
            operands += (given.get(name, name) for name in loader.strides)
            tests = [f"blockIdx.x % {sharing} == {box % sharing}"] * (sharing > 1) + [f"{left} > 0"] * is_trimmed
            guard = f"if ({' && '.join(tests)}) " * bool(tests)
            self.emit(f"{guard}copy_box<{len(shape)}, {sharing}>({', '.join(operands)});")

    def _is_whole(self, loader: Loader, places: Index) -> bool:
        """Whether the last vector is."""
        return (
            ix.content(self.problem.guards.resolve(places if loader.turned else self.problem.terms)) % loader.width == 0
        )

    def _coordinates(self, loader: Loader, start: int, first: str, places: Index, turn: str) -> None:
        """Defines a vector's variables, which stay inside the factor, its place `to`, and how many lanes are `live`."""
        width, step, in_line = loader.width, self.step, self.step // loader.width
        lines, own = f"({turn}) * {WARPGROUP // in_line}", f"threadIdx.x / {in_line}"
        along = f"threadIdx.x % {in_line} * {width}"
        place, term = f"{first} + {lines} + {own}", f"first + {along}"
        if loader.turned:
            place, term = f"{first} + {lines} / {step} * {step} + {along}", f"first + {lines} % {step} + {own}"
        left = f"{self.number(places)} - vector * {width}" if loader.turned else "terms_left"
        count = width if self._is_whole(loader, places) else f"fw_least({left}, {width})"
        self.lines_of(
            f"const u32 to = stage + {start} + fw_swizzled(({lines} + {own}) * 128 + {along} * {self.dtype.itemsize});",
            f"const idx place = fw_least({place}, {self.number(places - 1)}), term = fw_least({term}, grid.terms - 1);",
            f"const idx vector = (uidx){'place' if loader.turned else 'term'} / {width};",
            f"const i32 terms_left = tile.last - (i32)({term}), live = terms_left > 0 ? {count} : 0;",
        )

    def _apart(self, x: Index, loader: Loader) -> str:
        """What is the same in all of a tile's steps, plus the rest."""
        moving = "term" if loader.turned else "vector"
        fixed = ix.polynomial(term for term in ix.terms(x) if moving not in ix.variables(ix.polynomial([term])))
        return " + ".join(f"as_it_is((idx)({self.index(part)}))" for part in (fixed, x - fixed))

    def _test(self, conditions: Sequence[Index], loader: Loader) -> str:
        """With no branches, and one comparison for both ends of a range."""
        left, tests = list(conditions), ["(live > 0)"]
        while left:
            low = left.pop(0)
            high = next((x for x in left if not ix.varies(low + x) and ix.nonnegative(-1 - low - x)), None)
            if high is None:
                tests.append(f"({self._apart(low, loader)} < 0)")
            else:
                left.remove(high)
                tests.append(f"((uidx)({self._apart(-1 - low, loader)}) < (uidx)({self.index(-1 - low - high)}))")
        return " & ".join(tests)

    def _copies(self, loader: Loader, start: int, first: str, count: int, places: Index) -> None:
        turns, size = count * self.step // (WARPGROUP * loader.width), self.dtype.itemsize
        buffer, (address,), when = loader.value.attr
        with self.unrolled("turn", turns, None if turns <= 32 else _IN_FLIGHT):
            self._coordinates(loader, start, first, places, "turn")
            self.compute(loader.value.args)
            source = f"{self.array(buffer)} + ({self._apart(ix.substitute(address, {'lane': 0}), loader)})"
            if self._is_whole(loader, places):
                self.emit(f"copy_whole<{loader.width * size}>(to, {source}, {self._test(when, loader)});")
            else:
                self.emit(
                    f"copy_bytes<{loader.width * size}>(to, {source}, ({self._test(when, loader)}) * live * {size});"
                )

    def _values(self, loader: Loader, start: int, first: str, count: int, places: Index) -> None:
        width, turns = loader.width, count * self.step // (WARPGROUP * loader.width)
        words_a_turn = sum(load.words for load in loads_in([loader.value], width, 1, ""))
        together = math.gcd(turns, _IN_FLIGHT // (2 if words_a_turn > 4 else 1))
        with self.unrolled("run", turns // together, 1):
            held = {load: self.held(load) for load in loads_in([loader.value], width, together, "")}
            with self.unrolled("turn", together):
                self._coordinates(loader, start, first, places, f"run * {together} + turn")
                for load, registers in held.items():
                    self.fill(load, registers)
                    if load.lanes > 1 and not loader.turned:  # the stages cannot hide this loader's waits
                        self.emit(f"fetch_soon({self.first_lane(load.read)} + {_STEPS_AHEAD * self.step});")
            value = self.from_registers([loader.value], {load.read: x for load, x in held.items()})[loader.value]
            with self.unrolled("turn", together):
                self._coordinates(loader, start, first, places, f"run * {together} + turn")
                words: Buffer = self.computed(value, width).attr.source
                with self.unrolled("word", words.static_bytes // 4):
                    self.emit(f"{words.name}[word] = live ? {words.name}[word] : 0;")
                self.emit(f"fw_put<{width * self.dtype.itemsize}>(to, {words.name});")

    def print_load(self) -> None:
        tile, problem = self.tile, self.problem
        sides = [(0, "tile.row", tile.rows, problem.rows)]
        sides += [
            ((tile.rows + i * self.columns) * LINE_BYTES, "tile.column", self.columns, problem.columns)
            for i in range(self.products)
        ]
        every = list(enumerate(zip(self.loaders, sides, strict=True)))
        with self.braces("const auto load = [&](const fw_tile& tile, i32 first, u32 stage, u32 barrier)", ";"):
            self.batch()
            if boxed := [(number, loader, side) for number, (loader, side) in every if loader.kind == "boxes"]:
                lines = " + ".join(self._lines(loader, number, *side[1:]) for number, loader, side in boxed)
                with self.braces("if (threadIdx.x == 0)"):
                    self.emit(f"barrier_expect(barrier, ({lines}) * {LINE_BYTES});")
                    for number, loader, side in boxed:
                        self._boxes(loader, number, *side)
            for kind, write in (("copies", self._copies), ("values", self._values)):
                for _, (loader, side) in every:
                    if loader.kind == kind:
                        write(loader, *side)
            self.lines_of(*["barrier_arrive_after_copies(barrier);"] * ("copies" in self.kinds))
            if "values" in self.kinds:
                # wgmma reads what this thread stored. With cp.async, the consumers' own fence covers that too.
                self.emit("if constexpr (Config::WARPGROUPS && !Config::CP_ASYNC) fence_proxy_async();")
                self.emit("barrier_arrive(barrier);")
