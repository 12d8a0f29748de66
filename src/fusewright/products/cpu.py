"""A matmul's CPU kernel: panels.h, with its packing and its epilogue filled in."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.codegen.cpu import CpuPrinter
from fusewright.codegen.printer import c_type
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Node, rewrite
from fusewright.ir.index import Index
from fusewright.ir.kernel import KernelCode
from fusewright.ir.target import CPU
from fusewright.lower.loops import element
from fusewright.lower.roundings import fused_rounding
from fusewright.ops import casts
from fusewright.ops.products import accumulator
from fusewright.products import tiles
from fusewright.products.loaders import lies_along_places
from fusewright.products.printer import HERE, ProductPrinter
from fusewright.products.problem import Problem, reads_in
from fusewright.schedule.inline import map_indices

#: The terms that are packed at a time. A float32 sum of so many products of bytes is exact.
_STEP = 256
#: A tile's totals and its packed columns take less than a worker's stack and a core's second cache.
_HEIGHT, _ROW_BYTES = 516, 1024
#: Every processor's panels divide these.
_ROWS, _COLUMNS = 6, 64


@dataclass(frozen=True)
class CpuTemplate:
    problem: Problem
    height: int
    width: int

    @property
    def pattern(self) -> str:
        return f"{self.height}x{self.width} matmul"

    def code(self, name: str) -> KernelCode:
        return _KernelPrinter(self).kernel(name)


def _widest(problem: Problem) -> int:
    return _ROW_BYTES // (len(problem.rights) * accumulator(problem.left.dtype).itemsize)


def template_for(problem: Problem) -> CpuTemplate:
    """The largest tiles of which each core gets a few. No result depends on them."""
    lengths = (ix.product(problem.batch), problem.rows, problem.columns)
    batch, rows, columns = (tiles.sized(length, problem.guards) for length in lengths)
    height, width, cores = _HEIGHT, _widest(problem), os.cpu_count() or 1
    while batch * math.ceil(rows / height) * math.ceil(columns / width) < 4 * cores - 3 and height > 16 * _ROWS:
        height, width = (
            (height, width // 2) if width > _COLUMNS and 2 * width > min(rows, height) else (height // 2, width)
        )
    even = math.ceil(rows / math.ceil(rows / height))
    return CpuTemplate(problem, math.ceil(even / _ROWS) * _ROWS, width)


def _period(values: Sequence[Node], name: str) -> Index | None:
    """After how many steps of the variable the accesses first wrap around, as they do in a convolution."""
    indices = (x for read in reads_in(values) for x in (*read.attr.at, *read.attr.when))
    remainders = (atom for x in indices for atom in ix.atoms(x) if atom.op == "%")
    return next((atom.args[1] for atom in remainders if ix.lone_symbol(atom.args[0]) == name), None)


class _KernelPrinter(ProductPrinter, CpuPrinter):
    headers = (HERE / "tiles.h", HERE / "panels.h")

    def __init__(self, template: CpuTemplate) -> None:
        super().__init__(template.problem, CPU)
        self.template = template
        self.total = accumulator(self.problem.left.dtype)
        self.element = dt.float32 if self.total is dt.int32 else self.total
        self.count: Index = 0

    @property
    def blocks(self) -> Index:
        return self.count

    @contextlib.contextmanager
    def _lanes(self, values: Sequence[Node], name: str, extent: Index, simd: bool = True) -> Iterator[dict[Node, Node]]:
        """A loop in which `name` runs over `count` steps from `first`, in runs that do not wrap around."""
        if (period := _period(values, name)) is None:
            self.lines_of(*["#pragma omp simd"] * simd)
            with self.braces(f"for (idx {name} = first; {name} < first + count; ++{name})"):
                yield {value: value for value in values}
            return
        cut = {name: ix.variable("run", ix.ceil_div(extent, period)) * period + ix.variable("lane", period)}
        length = self.index(period)
        with self.braces(f"for (idx run = first / ({length}); run * ({length}) < first + count; ++run)"):
            self.emit(f"const idx start = run * ({length}), end = fw_fewer({length}, first + count - start);")
            self.lines_of(*["#pragma omp simd"] * simd)
            with self.braces("for (idx lane = fw_more(0, first - start); lane < end; ++lane)"):
                self.emit(f"const idx {name} = start + lane;")
                yield rewrite(values, lambda node: map_indices(node, lambda x: ix.substitute(x, cut)))

    def _factors(self, function: str, values: Sequence[Node], places: Index) -> bool:
        turned = lies_along_places(values[0], self.problem.guards)
        (fixed, name), extent = (
            ("term", "place") if turned else ("place", "term"),
            places if turned else self.problem.terms,
        )
        head = f"int product, idx {fixed}, idx first, idx count, {c_type(self.element)}* __restrict__ to"
        with self.braces(f"const auto {function} = [&]({head})", ";"):
            for number, value in enumerate(casts.cast(value, self.element) for value in values):
                with self.braces(f"if (product == {number})"), self._lanes([value], name, extent) as new:
                    self.emit(f"to[{name} - first] = {self.compute([new[value]])[new[value]]};")
        return turned

    def _finish(self) -> None:
        outputs, totals = self.problem.outputs, Buffer("totals", self.total, (1,), (1,), space="local")
        at = ix.open_variable("at")
        scalars = [node for output in outputs for node in output.scalars]
        held = rewrite(
            scalars,
            lambda node: (
                element(totals, at + node.attr * _widest(self.problem)) if node.op == "total" else fused_rounding(node)
            ),
        )
        head = f"idx row, idx first, idx count, const {c_type(self.total)}* __restrict__ totals"
        with (
            self.braces(f"const auto finish = [&]({head})", ";"),
            self._lanes([held[x] for x in scalars], "column", self.problem.columns) as new,
        ):
            self.emit("const idx at = column - first;")
            every = [[new[held[node]] for node in output.scalars] for output in outputs]
            names = self.compute([node for dest, *others in every for node in (*dest.args, *others)])
            for dest, value, *predicate in every:
                test = " && ".join([self.condition(dest.attr.when), *(names[node] for node in predicate)])
                self.emit(self.assignment_if(test, dest, names[value]))

    def source(self, name: str) -> str:
        problem, template = self.problem, self.template
        self.count = self.grid(template.height, template.width, _STEP, 1)
        self.emit("const fw_tile tile = located(number);")
        self.batch()
        turned = (
            self._factors("left", [problem.left], problem.rows),
            self._factors("right", problem.rights, problem.columns),
        )
        self._finish()
        facts = {"STEP": _STEP, "HEIGHT": _HEIGHT, "WIDTH": _widest(problem), "PRODUCTS": len(problem.rights)}
        facts |= {"LEFT_TURNED": turned[0], "RIGHT_TURNED": turned[1]}
        with self.braces("struct Config", ";"):
            self.emit(f"enum {{ {', '.join(f'{fact} = {value:d}' for fact, value in facts.items())} }};")
            self.emit(f"typedef {c_type(self.element)} Element; typedef {c_type(self.total)} Total;")
        width = f"fw_fewer(grid.width, {self.number(problem.columns)} - tile.column)"
        self.emit(f"fw_panels<Config>(tile, grid.height, {width}, left, right, finish);")
        return super().source(name)
