"""A sweep's CPU kernel: panels.h, with its maths filled in."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.backends.cpu.printer import CpuPrinter
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import MASK_BLOCK
from fusewright.ir.code import KernelCode
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import CPU
from fusewright.ops import casts
from fusewright.templates.attention.config import config
from fusewright.templates.attention.printer import HERE, IN_MEMORY, SweepPrinter
from fusewright.templates.attention.problem import Problem
from fusewright.templates.matmul import printer


@dataclass(frozen=True)
class CpuTemplate:
    problem: Problem

    @property
    def rows(self) -> int:
        """A tile's factors and sums take 256 kB of a worker's stack at most."""
        return 128 if max(self.problem.size(0), self.problem.size(1)) <= 128 else 64

    @property
    def pattern(self) -> str:
        return f"{self.rows}x{MASK_BLOCK} attention"

    def code(self, name: str) -> KernelCode:
        return _KernelPrinter(self.problem, CPU, self.rows).kernel(name)


class _KernelPrinter(SweepPrinter, CpuPrinter):
    headers = (printer.HERE / "tiles.h", printer.HERE / "panels.h", HERE / "walk.h", HERE / "panels.h")
    sharing = "dynamic"

    @property
    def blocks(self) -> Index:
        return self.tiles

    def print_access(self, slot: int, factor: Node) -> None:
        at = [x * (n != 1) for x, n in zip((*IN_MEMORY, ix.open_variable("at.term")), factor.shape, strict=True)]
        value = casts.cast(self.problem.scalars.of(factor, at), dt.float32)
        self.emit(f"at.score = {self.compute([value])[value]};")

    def preamble(self) -> list[str]:
        return ["#define METHOD", *config(self.problem, {"ROWS": self.rows, "STEP": MASK_BLOCK})]

    def source(self, name: str) -> str:
        self.print_layers()
        self.print_maths()
        arrays = {4 + stream: self.array(self.problem.outputs[at]) for stream, at in self.problem.weighted.items()}
        self.print_choice("arrays", "auto", arrays)
        self.emit("fw_sweep_tile<C>(layers, number, maths, arrays);")
        return super().source(name)
