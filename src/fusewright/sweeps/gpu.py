"""A sweep's CUDA kernel: feeding.h and attending.h, with their sizes and their maths filled in."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusewright.autoschedule import Choices
from fusewright.codegen.cuda import CudaPrinter
from fusewright.codegen.helpers import with_helpers
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import Node
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.kernel import KernelCode, TensorMap
from fusewright.ir.sweep import KEY, VALUE
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.products import instructions, printer
from fusewright.products.problem import Scalars
from fusewright.sweeps import tiles
from fusewright.sweeps.config import config, method
from fusewright.sweeps.printer import HERE, IN_MEMORY, SweepPrinter
from fusewright.sweeps.problem import Problem
from fusewright.sweeps.tiles import Tile

#: A box starts where the swizzle does.
_LEAST_BOX = 8


class Strided(NamedTuple):
    """A factor whose rows are consecutive and aligned. A stride is 0 where an axis repeats."""

    buffer: Buffer
    offset: Index
    strides: tuple[Index, ...]  # of the batch, the heads and the rows


def strided(factor: Node, reads: dict[Node, Buffer], guards: Guards) -> Strided | None:
    """None unless it can be loaded as it lies."""
    names, whole = ("batch", "head", "line", "column"), VECTOR_BYTES // factor.dtype.itemsize
    read = Scalars(reads, [factor], guards).of(factor, list(map(ix.variable, names, factor.shape)))
    if read.op != "read" or read.args or read.attr.when or read.attr.source.alignment < VECTOR_BYTES:
        return None
    buffer, (address,), _ = read.attr
    *strides, last = (ix.slope(address, name) for name in names)
    steps = [stride for stride in strides if stride is not None and ix.nonnegative(stride)]
    offset, size = ix.substitute(address, dict.fromkeys(names, 0)), guards.value(factor.shape[3])
    is_consecutive = (last == 1 or size == 1) and len(steps) == 3 and (steps[2] != 0 or factor.shape[2] == 1)
    if not is_consecutive or (size % whole and buffer.spare == 0):  # or its last vector might leave its memory
        return None
    is_aligned = all(guards.assume_multiple(x, whole) == whole for x in (*steps, offset))
    return Strided(buffer, guards.resolve(offset), tuple(map(guards.resolve, steps))) if is_aligned else None


@dataclass(frozen=True)
class GpuTemplate:
    problem: Problem
    target: Target
    tile: Tile
    factors: dict[int, Strided]  # by slot

    @property
    def pattern(self) -> str:
        parts = f" {self.problem.sweep.parts}-part" * (self.problem.sweep.parts > 1)
        return f"{self.tile.rows}x{self.tile.step}{parts} attention"

    def code(self, name: str) -> KernelCode:
        return _KernelPrinter(self).kernel(name)


def template_for(problem: Problem, target: Target, choices: Choices) -> GpuTemplate:
    factors = {}
    for slot, factor in problem.factors.items():
        found = strided(problem.args[factor], dict(problem.reads), problem.guards)
        if found is None:
            raise ScheduleError("an attention's factors must be in memory, with their rows aligned.")
        factors[slot] = found
    if not (ranked := tiles.ranked(problem, target)):
        raise ScheduleError(f"attention's tiles do not fit {target}'s shared memory. Use smaller heads, or 16 bits.")
    return GpuTemplate(problem, target, ranked[choices.tile % len(ranked)], factors)


class _KernelPrinter(SweepPrinter, CudaPrinter):
    headers = (
        *(printer.HERE / name for name in ("tiles.h", "pipeline.h", "engines.h")),
        *(HERE / name for name in ("walk.h", "engines.h", "feeding.h", "attending.h")),
    )

    def __init__(self, template: GpuTemplate) -> None:
        super().__init__(template.problem, template.target, template.tile.rows)
        self.target, self.tile, self.factors = template.target, template.tile, template.factors
        self.registers = tiles.registers(self.problem, self.tile)
        *self.starts, self.shared_bytes = itertools.accumulate(tiles.parts_of(self.problem, self.tile))
        sweep, self.maps = self.sweep, list[TensorMap]()
        self.draws = any((*sweep.lengths, *sweep.band, sweep.mask)) and self.problem.skips and sweep.parts == 1
        self.scratch = Buffer(f"{self.problem.outputs[0].name}_scratch", dt.int64, (2,), (1,))  # a ticket and a failure
        self.written.add(self.scratch)

    @property
    def reports_later(self) -> bool:
        """With an assertion anywhere in a kernel, each wgmma waits for the last. Only decoding can afford that."""
        return bool(self.failures) and tiles.by_warpgroups(self.problem, self.target) and self.tile.warps > 4

    @property
    def threads(self) -> tuple[int, int]:
        return 32 * (self.tile.warps + (4 if self.registers[0] else 1)), 1

    @property
    def blocks(self) -> Index:
        """The tiles or the processors, whichever are fewer."""
        source, guards = f"min({self.tiles}, {self.target.processors})", self.problem.guards
        typical = min(guards.value(self.tiles), self.target.processors)
        return ix.symbol(guards.define(source, typical, f"{self.problem.outputs[0].name}_blocks"))

    def _is_paged(self, slot: int) -> bool:
        return bool(self.sweep.pages) and self.problem.factors.get(slot) in (KEY, VALUE)

    def _height(self, slot: int) -> int:
        """Of the copy engine's boxes; 0 if threads copy every row."""
        lines = self.tile.step if slot // 2 else self.tile.rows
        if slot not in self.factors or not self.target.has_warpgroups or (slot < 2 and self.problem.packed > 1):
            return 0
        if self._is_paged(slot):
            lines = math.gcd(lines, self.problem.guards.value(self.problem.args[self.problem.factors[slot]].shape[2]))
        return lines if lines >= _LEAST_BOX else 0

    def _is_trimmed(self, slot: int) -> bool:
        """Whether the rows beyond a length must not be read."""
        return self._is_paged(slot) or (slot >= 2 and bool(self.sweep.lengths[1 - self.sweep.side]))

    def _map(self, slot: int) -> str:
        (buffer, offset, strides), shape = self.factors[slot], self.problem.args[self.problem.factors[slot]].shape
        whole = VECTOR_BYTES // buffer.dtype.itemsize
        lengths = [shape[3], *(1 if stride == 0 else n for n, stride in zip(shape[2::-1], strides[::-1], strict=True))]
        steps = (1, *(stride or whole for stride in strides[::-1]))
        box = LINE_BYTES // buffer.dtype.itemsize, self._height(slot)
        self.maps.append(TensorMap(buffer, offset, tuple(lengths), steps, box, False))
        return f"map{len(self.maps) - 1}"

    def print_access(self, slot: int, factor: Node) -> None:
        _, offset, strides = self.factors[slot]
        terms = (f"{self.offset(stride)} * {at}" for stride, at in zip(strides, IN_MEMORY, strict=True))
        self.emit(f"at.offsets[0] = {' + '.join([self.offset(offset), *terms])};")
        for name, stride, length in zip(IN_MEMORY[:2], strides, factor.shape, strict=False):
            if stride == 0 and length != 1:
                self.emit(f"{name} = 0;")

    def _in_vectors(self, stream: int) -> bool:
        if stream not in self.problem.weighted:
            return False
        buffer, guards = self.problem.outputs[self.problem.weighted[stream]], self.problem.guards
        steps = [stride for stride, length in zip(buffer.strides, buffer.shape, strict=True) if length != 1]
        is_whole = self.problem.size(stream) % 8 == 0 and buffer.alignment >= VECTOR_BYTES and steps[-1] == 1
        return is_whole and all(ix.content(guards.resolve(step)) % 8 == 0 for step in steps[:-1])

    def _config(self) -> list[str]:
        problem, tile, dtype = self.problem, self.tile, self.problem.dtype
        is_quick, (streamed, columns, record) = tiles.by_warpgroups(problem, self.target), self.starts
        facts = {
            "ROWS": tile.rows, "STEP": tile.step, "BYTES": dtype.itemsize, "WARPS": tile.warps, "WARPGROUPS": is_quick,
            "LAG": tile.lag, "TURNS": tile.turns, "STAGES": tile.stages, "OWNED_STAGES": tile.owned_stages,
            "DRAWS": self.draws, "RANDOM": any(node.attr is PRIMITIVES["philox_pair"] for node in problem.inner),
            "REGISTERS": self.registers[0], "FEEDER_REGISTERS": self.registers[1], "STREAMED": streamed,
            "COLUMNS": columns, "RECORD": record, "NOTES": record + 256, "BARRIERS": record + 320,
        }  # fmt: skip
        for at in (0, 1):
            facts |= {f"DEPTHS{at}": tiles.depth(problem, at), f"BLOCKS{at}": tiles.blocks(problem, at)}
            facts[f"VECTORS{at}"] = self._in_vectors(at)
        lines = [f'static constexpr const char* DTYPE = "{dtype}";', "typedef float Total;"]
        stored = {stream: self.sweep.results[at].dtype for stream, at in problem.weighted.items()}
        for at, own in (stored | {2: dtype}).items():  # the last is for the weights
            lines += [method(f"u32 paired(fw_number<{at}>, float a, float b)", f"fw_pair_of_{own}(a, b)")] * (
                own.bits == 16
            )
        for name, fact in (("height", self._height), ("is_trimmed", self._is_trimmed)):
            cases = "".join(f"slot == {slot} ? {fact(slot):d} : " for slot in self.factors)
            lines.append(method(f"constexpr int {name}(int slot)", f"{cases}0"))
        lines.append("#ifdef __CUDA_ARCH__")
        if is_quick:
            lines += instructions.for_warpgroups(dtype, dtype, tile.step, (False, False))
            for stream in problem.weighted:
                lines += instructions.from_registers(f"weigh(fw_number<{stream}>", dtype, tiles.depth(problem, stream))
        else:
            lines += instructions.for_warps(dtype, dtype, self.target.arch)
        return config(problem, facts, [*lines, "#endif"])

    def source(self, name: str) -> str:
        self.emit("u32 failure = 0;")
        self.print_layers()
        self.print_maths()
        arrays = {slot: factor.buffer for slot, factor in self.factors.items()}
        arrays |= {4 + stream: self.problem.outputs[at] for stream, at in self.problem.weighted.items()}
        self.print_choice("arrays", "auto", {slot: self.array(buffer) for slot, buffer in arrays.items()})
        self.print_choice(
            "maps", "decltype(auto)", {slot: f"({self._map(slot)})" for slot in self.factors if self._height(slot)}
        )
        for number in range(len(self.maps)):
            self.emit(f"if (threadIdx.x == {32 + number}) fetch_map(map{number});")
        counter = self.array(self.scratch) if self.draws else "0"
        self.emit(f"fw_sweep<C>(layers, {self.number(self.blocks)}, {counter}, maths, arrays, maps);")
        if self.reports_later:
            self.emit(f"if (failure) fw_atomic_max(&{self.array(self.scratch)}[1], failure);")
        else:
            self.lines += self.reports()
        parameters = [f"{kind} {parameter}" for kind, parameter in self.parameters()]
        parameters += (f"const __grid_constant__ Map map{i}" for i in range(len(self.maps)))
        head = f'extern "C" __global__ void __launch_bounds__({self.threads[0]}, 1) {name}({", ".join(parameters)}) {{'
        lines = [
            self.index_types,
            "#define METHOD __device__",
            *self._config(),
            head,
            *(f"  {x}" for x in self.lines),
            "}",
        ]
        return with_helpers("cuda", "\n".join(lines), self.headers)

    def _reporter(self) -> KernelCode:
        head = 'extern "C" __global__ void report(Global<const i64> scratch) {'
        source = with_helpers("cuda", "\n".join([head, "const i64 failure = scratch[1];", *self.reports(), "}"]))
        return KernelCode("report", source, self.target, (self.scratch,), (), (), 1, 1, (1, 1), 0, tuple(self.failures))

    def kernel(self, name: str) -> KernelCode:
        code = super().kernel(name)
        scratch = self.scratch if self.scratch in code.buffers else None
        return replace(
            code, maps=tuple(self.maps), scratch=scratch, reporter=self._reporter() if self.reports_later else None
        )
