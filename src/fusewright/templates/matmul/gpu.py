"""A matmul's CUDA kernel: pipeline.h, with its sizes, its loads and its epilogue filled in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fusewright.codegen.printer import c_type
from fusewright.ir import index as ix
from fusewright.ir.choices import Choices
from fusewright.ir.code import KernelCode
from fusewright.ir.target import Target
from fusewright.templates.matmul import instructions, tiles
from fusewright.templates.matmul.epilogue import Epilogue, epilogue_of
from fusewright.templates.matmul.finishing import EpiloguePrinter, print_holding
from fusewright.templates.matmul.loaders import Loader, loaders_for
from fusewright.templates.matmul.printer import HERE
from fusewright.templates.matmul.problem import Problem
from fusewright.templates.matmul.staging import StagePrinter
from fusewright.templates.matmul.tiles import PARKING_BYTES, Tile, Work
from fusewright.templates.printer import constants

#: The rows of the tiles that run together, so that their columns are about as many.
_BAND_ROWS = 2048
#: Of a parked row, over all products.
_PARKED_BYTES = 256


@dataclass(frozen=True)
class GpuTemplate:
    problem: Problem
    target: Target
    work: Work
    tile: Tile
    loaders: tuple[Loader, ...]  # the left factor's first
    epilogue: Epilogue

    @property
    def pattern(self) -> str:
        parts = f" {self.work.parts}-part" * (self.work.parts > 1)
        return f"{self.tile.rows}x{self.tile.columns // self.work.products}{parts} matmul"

    def code(self, name: str) -> KernelCode:
        return _KernelPrinter(self).kernel(name)


def template_for(problem: Problem, target: Target, choices: Choices) -> GpuTemplate:
    guards, rows, columns, terms = problem.guards, problem.rows, problem.columns, problem.terms
    loaders = loaders_for([problem.left], 0, (rows, terms), problem.how, guards, target)
    loaders += loaders_for(problem.rights, 1, (terms, columns), problem.how, guards, target)
    epilogue = epilogue_of(problem)
    work = tiles.work_of(
        problem.how, problem.left.dtype, (ix.product(problem.batch), rows, columns, terms), guards, target
    )
    left, right = loaders[0], max(loaders[1:], key=lambda loader: loader.kind)  # the names rise with their cost
    work = work._replace(
        products=len(problem.rights),
        right_turned=loaders[1].turned,
        loaders=(left.kind, right.kind),
        vectors=(left.copied_bytes, right.copied_bytes),
        held_bytes=epilogue.held[0].itemsize,
        epilogue=epilogue.instructions,
        moved=epilogue.moved,
    )
    ranked = tiles.ranked(work, target)
    return GpuTemplate(problem, target, work, ranked[choices.tile % len(ranked)], loaders, epilogue)


class _KernelPrinter(StagePrinter):
    headers = (HERE / "tiles.h", HERE / "pipeline.h", HERE / "engines.h")

    def __init__(self, template: GpuTemplate) -> None:
        super().__init__(template.problem, template.target, template.tile, template.loaders)
        self.work, self.epilogue = template.work, template.epilogue
        self.is_deferred = tiles.is_deferred(self.work, self.tile, self.target)
        self.width = self.tile.width // self.products  # that a warp has of each product
        room = _PARKED_BYTES // (self.products * self.work.held_bytes)
        self.chunk = 32 if self.work.held_bytes == 2 else math.gcd(self.width, room, 32 * self.epilogue.width)
        self.stages = self.tile.stages(self.target)
        self.parking = self.stages * self.tile.stage_bytes
        self.barriers = self.parking + 4 * self.tile.consumers * PARKING_BYTES
        self.shared_bytes = self.barriers + tiles.BARRIER_BYTES

    @property
    def threads(self) -> tuple[int, int]:
        return tiles.WARPGROUP * (1 + self.tile.consumers), 1

    @property
    def blocks(self) -> int:
        """As many as the processors, unless no call within the guards has so many tiles."""
        work, processors = self.work, self.target.sm_count // self.tile.cluster * self.tile.cluster
        batch, rows, columns = (1 << (n - 1).bit_length() for n in (work.batch, work.rows, work.columns))
        most = tiles.tile_count(work._replace(batch=batch, rows=rows, columns=columns), self.tile)
        return processors if self.problem.ends or self.problem.guards.slack > 1 else min(processors, most)

    def _config(self) -> list[str]:
        tile, work, (left, right, *_) = self.tile, self.work, self.loaders
        dtypes, budgets = (left.value.dtype, right.value.dtype), tiles.budgets(work, tile, self.target)
        facts = {
            "ROWS": tile.rows, "COLUMNS": self.columns, "STEP": self.step, "BYTES": self.dtype.itemsize,
            "LEFT_TURNED": left.turned, "RIGHT_TURNED": right.turned, "MAY_BE_EMPTY": bool(self.problem.ends),
            "PRODUCTS": self.products, "BLOCKS": tile.blocks, "WIDTH": self.width, "CONSUMERS": tile.consumers,
            "ACROSS": tile.columns // tile.width, "TURNS": tile.second == "turns", "CLUSTER": tile.cluster,
            "LAG": work.engine == "warpgroups" and not work.is_float8, "DEFERRED": self.is_deferred,
            "WARPGROUPS": work.engine == "warpgroups", "TMA": "boxes" in self.kinds, "CP_ASYNC": "copies" in self.kinds,
            "SIGNALS": 1 if work.engine == "warpgroups" else 32,
            "HELD_BYTES": work.held_bytes, "CHUNK_WIDTH": self.chunk,
            "SLOTS": PARKING_BYTES // (1024 * self.products) if work.held_bytes == 2 else 1,
            "STAGES": self.stages, "STAGE_BYTES": tile.stage_bytes, "ARRIVALS": self.arrivals, "PARKING": self.parking,
            "FULL": self.barriers, "EMPTY": self.barriers + 8 * self.stages, "TURN": self.barriers + 16 * self.stages,
            "LOADER_REGISTERS": budgets[0], "CONSUMER_REGISTERS": budgets[1],
        }  # fmt: skip
        if work.engine == "warpgroups":
            instruction = instructions.for_warpgroups(*dtypes, tile.width, (left.turned, right.turned))
        else:
            instruction = instructions.for_warps(*dtypes, self.target.arch) if work.engine == "warps" else []
        lines = [
            *constants(facts),
            f'static constexpr const char *LEFT = "{dtypes[0]}", *RIGHT = "{dtypes[1]}";',
            f"typedef {c_type(self.epilogue.totals)} Total;",
            "typedef Total Totals[BLOCKS][PRODUCTS * WIDTH / 2];",
            "typedef fw_words<2 * HELD_BYTES> Held[BLOCKS][PRODUCTS * WIDTH / 4];",
            *("#ifdef __CUDA_ARCH__", *instruction, "#endif"),
        ]
        return ["struct Config {", *(f"  {line}" for line in lines), "};"]

    def _print_body(self) -> None:
        tile, height = self.tile, self.tile.rows * self.tile.cluster
        self.emit("u32 failure = 0;")
        count = self.grid(height, self.columns, self.step, max(1, _BAND_ROWS // height))
        with self.braces("const auto locate = [&](u32 number)", ";"):
            self.emit(
                f"fw_tile tile = located(number); tile.row += blockIdx.x % {tile.cluster} * {tile.rows}; return tile;"
            )
        self.print_load()
        spare = tiles.spare_registers(self.work, tile, self.target, False)
        print_holding(self, self.epilogue, tile.blocks, self.width, spare)
        spare = tiles.spare_registers(self.work, tile, self.target, self.is_deferred)
        EpiloguePrinter(self, self.epilogue, self.chunk, spare).print()
        sizes, parts = f"{self.number(count)}, {self.number(self.blocks)}", "locate, load, gather, hold, ahead, finish"
        self.fetch_maps()
        self.emit(f"fw_product<Config, fw_by_{self.work.engine}<Config>>({sizes}, {parts});")
        self.lines_of(*self.reports())

    def source(self, name: str) -> str:
        self._print_body()
        return self.with_headers([*self._config(), *self.function(name, self.tile.cluster)])

    def kernel(self, name: str) -> KernelCode:
        return replace(super().kernel(name), cluster=self.tile.cluster)
