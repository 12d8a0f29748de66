"""What the GPU's and the CPU's matmul printers share: the tiles' places, and the batch's variables."""

from __future__ import annotations

import abc
from pathlib import Path

from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.templates.matmul.problem import Problem
from fusewright.templates.printer import TemplatePrinter

HERE = Path(__file__).parent
_COORDINATES = frozenset({"row", "column", "place", "term", "vector", "run"})


class ProductPrinter(TemplatePrinter, abc.ABC):
    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(target, problem.wide_index, (output.dest.attr.source for output in problem.outputs))
        self.problem = problem

    def index(self, x: Index) -> str:
        """The host adds up an offset too, so that the pieces of one array share a binary."""
        fixed = ix.polynomial(term for term in ix.terms(x) if not any(atom.varies for atom in term[0]))
        if fixed == 0 or _COORDINATES.isdisjoint(ix.variables(x)):
            return super().index(x)
        return f"{super().index(x - fixed)} + {self.offset(fixed)}"

    def grid(self, height: Index, width: Index, step: int, band: int) -> Index:
        """Defines `grid` and `located(number)`, and gives the number of tiles."""
        problem, parts = self.problem, self.problem.how.split_k
        groups, by_rows = ix.product(problem.batch), problem.how.grouped == "rows"
        down = problem.rows // height + groups + 1 if by_rows else ix.ceil_div(problem.rows, height)
        across, steps = ix.ceil_div(problem.columns, width), ix.ceil_div(ix.ceil_div(problem.terms, step), parts)
        counts = [f"(u32){self.number(x)}" for x in (down, across)] + [str(band)]
        counts += [f"(u32){self.number(x)}" for x in (parts, steps)] if parts > 1 else ["1", "0"]
        lengths = ", ".join(map(self.number, (problem.rows, problem.terms)))
        sizes = ", ".join(str(x) if self.target.is_gpu else f"(u32){self.number(x)}" for x in (height, width))
        self.emit(f"const fw_grid grid = {{{sizes}, {step}, {', '.join(counts)}, {lengths}}};")
        tile = "fw_locate(grid, number)"
        if problem.ends:
            with self.braces("const auto ends = [&](const idx batch0)", ";"):
                self.emit(f"return {self.compute([problem.ends])[problem.ends]};")
            tile = f"fw_in_{problem.how.grouped}(grid, {tile}, ends, {self.number(groups)})"
        self.emit(f"const auto located = [&](const u32 number) {{ return {tile}; }};")
        return down * across * parts * (1 if by_rows else groups)

    def batch(self) -> None:
        """Declares the variables that follow from `tile`."""
        rest, axes = "tile.batch", [(axis, n) for axis, n in enumerate(self.problem.batch) if n != 1]
        for axis, extent in reversed(axes[1:]):
            self.emit(f"const idx batch{axis} = {self.divided(rest, '%', extent)};")
            rest = self.divided(rest, "/", extent)
        self.lines_of(*[f"const idx batch{axis} = {rest};" for axis, _ in axes[:1]])
        self.lines_of(*["const idx part = tile.part;"] * (self.problem.how.split_k > 1))
