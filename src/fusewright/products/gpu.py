"""A matmul's CUDA kernel: pipeline.h, with its sizes, its loads and its epilogue filled in."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace

from fusewright.autoschedule import Choices
from fusewright.codegen.helpers import with_helpers
from fusewright.codegen.printer import c_type
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Node
from fusewright.ir.index import Index
from fusewright.ir.kernel import KernelCode, TensorMap
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.lower.loops import Program
from fusewright.ops.products import accumulator
from fusewright.products import instructions, tiles
from fusewright.products.epilogue import Epilogue, EpiloguePrinter, epilogue_of
from fusewright.products.loaders import Loader, loaders_for
from fusewright.products.printer import HERE
from fusewright.products.problem import Problem
from fusewright.products.tiles import Tile, Work
from fusewright.products.vectors import VectorPrinter, loads_in

_GROUP = 128  # threads
#: For the loading warpgroup and for each of two consumers, by whether all of its threads load.
_REGISTERS = {False: (40, 232), True: (88, 208)}
_EVEN_REGISTERS = 168
#: What an engine and an epilogue need beside the totals and the early loads.
_WORKING_REGISTERS = {"warpgroups": 56, "warps": 88, "threads": 88}
#: A thread loads for so many vectors before it computes on any.
_IN_FLIGHT = 8
#: The rows of the tiles that run together, so that their columns are about as many.
_BAND_ROWS = 2048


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
    guards, dtype = problem.guards, problem.left.dtype
    loaders = loaders_for([problem.left], 0, (problem.rows, problem.terms), problem.how, guards, target)
    loaders += loaders_for(problem.rights, 1, (problem.terms, problem.columns), problem.how, guards, target)
    epilogue = epilogue_of(problem)
    work = tiles.work_of(
        problem.how, dtype, (ix.product(problem.batch), problem.rows, problem.columns, problem.terms), guards, target
    )
    work = work._replace(
        products=len(problem.rights),
        right_turned=loaders[1].turned,
        can_share=work.can_share and all(loader.kind == "boxes" for loader in loaders[1:]),
        epilogue=epilogue.instructions,
        moved=epilogue.moved,
    )
    ranked = tiles.ranked(work, target)
    return GpuTemplate(problem, target, work, ranked[choices.tile % len(ranked)], loaders, epilogue)


class _KernelPrinter(VectorPrinter):
    headers = (HERE / "tiles.h", HERE / "pipeline.h", HERE / "engines.h")

    def __init__(self, template: GpuTemplate) -> None:
        super().__init__(Program((), {}, template.target, template.problem.wide_index, {}))
        self.template, self.problem, self.tile = template, template.problem, template.tile
        self.written = {output.dest.attr.source for output in self.problem.outputs}
        self.maps: list[TensorMap] = []
        self.dtype, self.products = template.work.dtype, template.work.products
        self.step, self.columns = LINE_BYTES // self.dtype.itemsize, self.tile.columns // self.products
        self.kinds = {loader.kind for loader in template.loaders}
        shifts = template.target.has_warpgroups and self.tile.consumers > 1
        self.budgets = _REGISTERS[self.kinds != {"boxes"}] if shifts else (0, 0)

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
        self.maps.append(TensorMap(buffer, offset, shape, strides, (self.step, height), self.problem.how.tf32))
        for box, at in enumerate(range(0, count, height), (number - 1) * count // height):
            given = {"place": f"{first} + {at}", "term": "first"}
            operands = [f"stage + {start + at * LINE_BYTES}", f"map{len(self.maps) - 1}", "barrier"]
            operands += (given.get(name, name) for name in loader.strides)
            guard = f"if (blockIdx.x % {sharing} == {box % sharing}) " * (sharing > 1)
            self.emit(f"{guard}copy_box<{len(shape)}, {sharing}>({', '.join(operands)});")

    def _coordinates(self, loader: Loader, start: int, first: str, places: Index, turn: str) -> None:
        """Defines a vector's variables, which stay inside the factor, its place `to`, and how many lanes are `live`."""
        width, step, in_line = loader.width, self.step, self.step // loader.width
        lines, own = f"({turn}) * {_GROUP // in_line}", f"threadIdx.x / {in_line}"
        along = f"threadIdx.x % {in_line} * {width}"
        place, term = f"{first} + {lines} + {own}", f"first + {along}"
        if loader.turned:
            place, term = f"{first} + {lines} / {step} * {step} + {along}", f"first + {lines} % {step} + {own}"
        extent = self.problem.guards.resolve(places if loader.turned else self.problem.terms)
        left = f"{self.number(places)} - vector * {width}" if loader.turned else "terms_left"
        count = width if ix.content(extent) % width == 0 else f"fw_least({left}, {width})"
        self.lines_of(
            f"const u32 to = stage + {start} + fw_swizzled(({lines} + {own}) * 128 + {along} * {self.dtype.itemsize});",
            f"const idx place = fw_least({place}, {self.number(places - 1)}), term = fw_least({term}, grid.terms - 1);",
            f"const idx vector = (uidx){'place' if loader.turned else 'term'} / {width};",
            f"const i32 terms_left = tile.last - (i32)({term}), live = terms_left > 0 ? {count} : 0;",
        )

    def _copies(self, loader: Loader, start: int, first: str, count: int, places: Index) -> None:
        turns, size = count * self.step // (_GROUP * loader.width), self.dtype.itemsize
        with self.unrolled("turn", turns, None if turns <= 32 else _IN_FLIGHT):
            self._coordinates(loader, start, first, places, "turn")
            address, test = self.first_lane(loader.value), self.condition(loader.value.attr.when)
            self.emit(f"copy_bytes<{loader.width * size}>(to, {address}, {test} ? live * {size} : 0);")

    def _values(self, loader: Loader, start: int, first: str, count: int, places: Index) -> None:
        width, turns = loader.width, count * self.step // (_GROUP * loader.width)
        together = math.gcd(turns, _IN_FLIGHT)
        with self.unrolled("run", turns // together, 1):
            held = {load: self.held(load) for load in loads_in([loader.value], width, together, "")}
            with self.unrolled("turn", together):
                self._coordinates(loader, start, first, places, f"run * {together} + turn")
                for load, registers in held.items():
                    self.fill(load, registers)
            value = self.from_registers([loader.value], {load.read: x for load, x in held.items()})[loader.value]
            with self.unrolled("turn", together):
                self._coordinates(loader, start, first, places, f"run * {together} + turn")
                lanes, unrounded = self.lanes_for(value, width)
                with self.unrolled("lane", width):
                    self.emit(self.assignment(lanes, self.compute([unrounded])[unrounded]))
                words: Buffer = self.as_words(lanes, value.dtype, width).attr.source
                with self.unrolled("word", words.static_bytes // 4):
                    self.emit(f"{words.name}[word] = live ? {words.name}[word] : 0;")
                self.emit(f"fw_put<{width * self.dtype.itemsize}>(to, {words.name});")

    def _load(self) -> None:
        tile, problem = self.tile, self.problem
        sides = [(0, "tile.row", tile.rows, problem.rows)]
        sides += [
            ((tile.rows + i * self.columns) * LINE_BYTES, "tile.column", self.columns, problem.columns)
            for i in range(self.products)
        ]
        every = list(enumerate(zip(self.template.loaders, sides, strict=True)))
        with self.braces("const auto load = [&](const fw_tile& tile, i32 first, u32 stage, u32 barrier)", ";"):
            self.batch()
            if boxed := [(number, loader, side) for number, (loader, side) in every if loader.kind == "boxes"]:
                with self.braces("if (threadIdx.x == 0)"):
                    self.emit(f"barrier_expect(barrier, {sum(side[2] for *_, side in boxed) * LINE_BYTES});")
                    for number, loader, side in boxed:
                        self._boxes(loader, number, *side)
            for kind, write in (("copies", self._copies), ("values", self._values)):
                for _, (loader, side) in every:
                    write(loader, *side) if loader.kind == kind else None
            self.lines_of(*["barrier_arrive_after_copies(barrier);"] * ("copies" in self.kinds))
            self.lines_of(*["publish_to_engines();", "barrier_arrive(barrier);"] * ("values" in self.kinds))

    def _config(self, chunk: int) -> list[str]:
        tile, (left, right, *_), engine = self.tile, self.template.loaders, self.template.work.engine
        facts = {
            "ROWS": tile.rows, "COLUMNS": self.columns, "STEP": self.step, "BYTES": self.dtype.itemsize,
            "PRODUCTS": self.products, "BLOCKS": tile.blocks, "WIDTH": tile.width // self.products,
            "CHUNK_WIDTH": chunk, "CONSUMERS": tile.consumers, "ACROSS": tile.columns // tile.width,
            "TURNS": tile.second == "turns", "CLUSTER": tile.cluster, "STAGES": tile.stages(self.template.target),
            "STAGE_BYTES": tile.stage_bytes, "ARRIVALS": sum(1 if kind == "boxes" else _GROUP for kind in self.kinds),
            "LEFT_TURNED": left.turned, "RIGHT_TURNED": right.turned,
            "LAG": engine == "warpgroups" and not self._is_float8,
            "LOADER_REGISTERS": self.budgets[0], "CONSUMER_REGISTERS": self.budgets[1],
        }  # fmt: skip
        dtypes = left.value.dtype, right.value.dtype
        if engine == "warpgroups":
            instruction = instructions.for_warpgroups(*dtypes, tile.width, (left.turned, right.turned))
        else:
            instruction = instructions.for_warps(*dtypes, self.template.target.arch) if engine == "warps" else []
        lines = [f"static constexpr int {name} = {value:d};" for name, value in facts.items()]
        lines.append(f'static constexpr const char *LEFT = "{dtypes[0]}", *RIGHT = "{dtypes[1]}";')
        lines += [
            f"typedef {c_type(accumulator(self.dtype))} Total;",
            "typedef Total Totals[BLOCKS][PRODUCTS * WIDTH / 2];",
        ]
        return [
            "struct Config {",
            *(f"  {line}" for line in (*lines, "#ifdef __CUDA_ARCH__", *instruction, "#endif")),
            "};",
        ]

    @property
    def _is_float8(self) -> bool:
        return self.dtype.kind == "f" and self.dtype.bits == 8

    @property
    def threads(self) -> tuple[int, int]:
        return _GROUP * (1 + self.tile.consumers), 1

    @property
    def blocks(self) -> int:
        """As many as the processors, unless no call within the guards has so many tiles."""
        work, cluster = self.template.work, self.tile.cluster
        most = tiles.tile_count(
            work._replace(
                **{name: 1 << (getattr(work, name) - 1).bit_length() for name in ("batch", "rows", "columns")}
            ),
            self.tile,
        )
        processors = self.template.target.processors // cluster * cluster
        return processors if self.problem.ends else min(processors, most)

    def source(self, name: str) -> str:
        tile, total = self.tile, Node("total", (), (), accumulator(self.dtype), 0)
        self.emit("u32 failure = 0;")
        height = tile.rows * tile.cluster
        count = self.grid(height, self.columns, self.step, max(1, _BAND_ROWS // height))
        with self.braces("const auto locate = [&](const u32 number)", ";"):
            self.lines_of(
                *[
                    "fw_tile tile = located(number);",
                    f"tile.row += blockIdx.x % {tile.cluster} * {tile.rows};",
                    "return tile;",
                ]
            )
        self._load()
        registers = self.budgets[1] or (_EVEN_REGISTERS if tile.consumers > 1 else _REGISTERS[False][1])
        in_totals = tile.blocks * tile.width // 2 * total.dtype.itemsize // 4 * (1 + self._is_float8)
        spare = registers - in_totals - _WORKING_REGISTERS[self.template.work.engine]
        epilogue = EpiloguePrinter(
            self, self.template.epilogue, total, self.products, tile.width // self.products, spare
        )
        epilogue.print()
        self.lines_of(*[f"if (threadIdx.x == {32 + i}) fetch_map(map{i});" for i in range(len(self.maps))])
        sizes = f"{self.number(count)}, {self.number(self.blocks)}"
        self.emit(
            f"fw_product<Config, fw_by_{self.template.work.engine}<Config>>({sizes}, locate, load, ahead, finish);"
        )
        self.lines_of(
            *[f"if (failure == {n}) fw_fail({json.dumps(f.message)});" for n, f in enumerate(self.failures, 1)]
        )
        parameters = [f"{kind} {parameter}" for kind, parameter in self.parameters()]
        parameters += (f"const __grid_constant__ Map map{i}" for i in range(len(self.maps)))
        attributes = f"__launch_bounds__({self.threads[0]}, 1)" + f" __cluster_dims__({tile.cluster})" * (
            tile.cluster > 1
        )
        head = f'extern "C" __global__ void {attributes} {name}({", ".join(parameters)}) {{'
        text = [self.index_types, *self._config(epilogue.chunk), head, *(f"  {line}" for line in self.lines), "}"]
        return with_helpers("cuda", "\n".join(text), self.headers)

    def kernel(self, name: str) -> KernelCode:
        tile = self.tile
        shared = (
            tile.stages(self.template.target) * tile.stage_bytes
            + 4 * tile.consumers * tiles.PARKING_BYTES
            + tiles.SPARE_BYTES
        )
        return replace(super().kernel(name), cluster=tile.cluster, shared_bytes=shared, maps=tuple(self.maps))
