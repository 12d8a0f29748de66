"""A matmul's CPU kernel: panels.h, with its packing and its epilogue filled in."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.backends.cpu.printer import CpuPrinter
from fusewright.codegen.printer import c_type
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.graph import rewrite
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Accumulator
from fusewright.ir.target import CPU, CPU_LINE_BYTES
from fusewright.kernel.ir import element, varying
from fusewright.kernel.passes.roundings import fused_rounding
from fusewright.ops import casts
from fusewright.ops.linalg import accumulator
from fusewright.schedule.inline import map_indices
from fusewright.templates.matmul import tiles
from fusewright.templates.matmul.loaders import lies_along_places
from fusewright.templates.matmul.printer import HERE, ProductPrinter
from fusewright.templates.matmul.problem import Problem, reads_in

#: The terms that are packed at a time. A float32 sum of so many products of bytes is exact.
_STEP = 256
#: A tile's totals and its packed columns take less than a worker's stack and a core's second cache.
_HEIGHT, _ROW_BYTES = 516, 1024
#: Every processor's panels divide these.
_ROWS, _COLUMNS = 12, 32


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
    width = min(width, max(_COLUMNS, 1 << rows.bit_length()))  # few rows wait for memory, which is quicker on few pages
    while batch * math.ceil(rows / height) * math.ceil(columns / width) < 4 * cores - 3 and height > 8 * _ROWS:
        height, width = (
            (height, width // 2) if width > _COLUMNS and 2 * width > min(rows, height) else (height // 2, width)
        )
    even = math.ceil(rows / math.ceil(rows / height))
    return CpuTemplate(problem, math.ceil(even / _ROWS) * _ROWS, width)


def _period(values: Sequence[Node], name: str, guards: Guards) -> Index | None:
    """After how many steps of the variable the accesses first wrap around, as they do in a convolution."""
    waiting, periods = [x for read in reads_in(values) for x in (*read.attr.at, *read.attr.when)], []
    while waiting:
        for dividend, divisor in (atom.args for atom in ix.atoms(waiting.pop()) if atom.args):
            periods += [divisor] * (ix.lone_symbol(dividend) == name)
            waiting.append(dividend)
    return min(periods, key=guards.value, default=None)


class _KernelPrinter(ProductPrinter, CpuPrinter):
    headers = (HERE / "tiles.h", HERE / "panels.h")
    sharing = "dynamic"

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
    def _run(self, values: Sequence[Node], name: str, extent: Index, step: int = 1) -> Iterator[dict[Node, Node]]:
        """A loop in which `name` goes over `count` places from `first`. Its `lane` stays within what does not wrap."""
        lane, period = ix.open_variable("lane"), _period(values, name, self.problem.guards)
        if period is None:
            self.emit("{ const idx start = 0, end = first + count;")
        else:
            length = f"({self.index(period)})"
            self.emit(f"for (idx run = first / {length}; run * {length} < first + count; ++run) {{")
            self.emit(f"  const idx start = run * {length}, end = fw_fewer({length}, first + count - start);")
            lane = ix.variable("run", ix.ceil_div(extent, period)) * period + ix.variable("lane", period)
        self.lines_of(*["#pragma omp simd"] * (step == 1))
        with self.braces(f"for (idx lane = fw_more(0, first - start); lane < end; lane += {step})", " }"):
            self.emit("const idx at = start + lane - first;")
            yield rewrite(values, lambda node: map_indices(node, lambda x: ix.substitute(x, {name: lane})))

    def _wishes(self, memory: str, values: Sequence[Node], name: str, extent: Index) -> None:
        reads = [read for read in reads_in(values) if read.attr.source.space == "global" and not read.args]
        step = CPU_LINE_BYTES // max((read.dtype.itemsize for read in reads), default=1)
        with self.braces(f"if (!{memory})"):
            with self._run(reads, name, extent, step) as new:
                along = (new[read] for read in reads if ix.slope(new[read].attr.at[0], "lane") == 1)
                self.lines_of(*(f"wishes.add(&{self.place(read)});" for read in along))
            self.emit("return;")

    def _factors(self, function: str, values: Sequence[Node], places: Index) -> bool:
        turned = lies_along_places(values[0], self.problem.guards)
        fixed, name, extent = ("term", "place", places) if turned else ("place", "term", self.problem.terms)
        head = f"int product, idx {fixed}, idx first, idx count, {c_type(self.element)}* __restrict__ to"
        with self.braces(f"const auto {function} = [&]({head})", ";"):
            for number, value in enumerate(casts.cast(value, self.element) for value in values):
                with self.braces(f"if (product == {number})"):
                    self._wishes("to", [value], name, extent)
                    with self._run([value], name, extent) as new:
                        self.emit(f"to[at] = {self.compute([new[value]])[new[value]]};")
        return turned

    def _finish(self) -> None:
        problem, totals = self.problem, Buffer("totals", self.total, (1,), (1,), space="local")

        def in_memory(node: Node) -> Node:
            at = ix.open_variable("at") + node.attr * _widest(problem) if isinstance(node, Accumulator) else None
            return fused_rounding(node) if at is None else element(totals, at)

        held = rewrite([node for output in problem.outputs for node in output.scalars], in_memory)
        scalars = [[held[node] for node in output.scalars] for output in problem.outputs]
        roots = [node for own in scalars for node in own]
        head = f"idx row, idx first, idx count, const {c_type(self.total)}* __restrict__ totals"
        with self.braces(f"const auto finish = [&]({head})", ";"):
            self._wishes("totals", [x for x in reads_in(roots) if varying([x], "row")], "column", problem.columns)
            with self._run(roots, "column", problem.columns) as new:
                every = [[new[node] for node in own] for own in scalars]
                names = self.compute([node for dest, *others in every for node in (*dest.args, *others)])
                for dest, value, *predicate in every:
                    test = " && ".join([self.condition(dest.attr.when), *(names[node] for node in predicate)])
                    self.emit(self.assignment_if(test, dest, names[value]))

    def source(self, name: str) -> str:
        problem, template = self.problem, self.template
        self.count = self.grid(template.height, template.width, _STEP, 1)
        self.emit("const fw_tile tile = located(number); fw_wishes wishes;")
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
        self.emit(f"fw_panels<Config>(tile, grid.height, {width}, wishes, left, right, finish);")
        return super().source(name)
