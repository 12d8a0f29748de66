"""A sweep's CPU kernel: panels.h, with its maths filled in."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.codegen.cpu import CpuPrinter
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import Node
from fusewright.ir.index import Index
from fusewright.ir.kernel import KernelCode
from fusewright.ir.sweep import KEPT, SQUARE
from fusewright.ir.target import CPU
from fusewright.ops import casts
from fusewright.products import printer
from fusewright.sweeps.printer import HERE, SweepPrinter
from fusewright.sweeps.problem import Problem


@dataclass(frozen=True)
class CpuTemplate:
    problem: Problem

    @property
    def rows(self) -> int:
        """A tile's factors and sums take 256 kB of a worker's stack at most."""
        return 128 if max(self.problem.size(0), self.problem.size(1)) <= 128 else 64

    @property
    def pattern(self) -> str:
        return f"{self.rows}x{SQUARE} attention"

    def code(self, name: str) -> KernelCode:
        return _KernelPrinter(self.problem, CPU, self.rows).kernel(name)


class _KernelPrinter(SweepPrinter, CpuPrinter):
    headers = (printer.HERE / "tiles.h", printer.HERE / "panels.h", HERE / "walk.h", HERE / "panels.h")
    sharing = "dynamic"

    @property
    def blocks(self) -> Index:
        return self.tiles

    def print_access(self, slot: int, factor: Node) -> None:
        value = casts.cast(self.factor_element(factor, ix.open_variable("at.at")), dt.float32)
        self.emit(f"at.score = {self.compute([value])[value]};")

    def preamble(self) -> list[str]:
        return ["#define METHOD", *self.config({"STEP": SQUARE, "TESTS": KEPT in self.problem.inner})]

    def source(self, name: str) -> str:
        self.print_layers()
        self.print_maths()
        self.print_choice("arrays", "auto", {4 + at: self.array(pair[1]) for at, pair in self.problem.weighted.items()})
        self.emit("fw_sweep_tile<C>(layers, number, maths, arrays);")
        return super().source(name)
