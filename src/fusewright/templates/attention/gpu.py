"""A sweep's CUDA kernel: feeding.h and attending.h, with their sizes and their maths filled in."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fusewright.codegen.helpers import with_helpers
from fusewright.codegen.printer import c_type
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import KEY, VALUE
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.choices import Choices
from fusewright.ir.code import KernelCode
from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.templates.attention import tiles
from fusewright.templates.attention.boxes import Strided, staged, strided
from fusewright.templates.attention.config import config, method
from fusewright.templates.attention.printer import HERE, IN_MEMORY, SweepPrinter
from fusewright.templates.attention.problem import Problem
from fusewright.templates.attention.tiles import Tile
from fusewright.templates.matmul import instructions, printer
from fusewright.templates.printer import CudaTemplatePrinter

#: A box starts where the swizzle does.
_LEAST_BOX = 8
#: The elements of a result that one store takes.
_VECTOR = 8


@dataclass(frozen=True)
class GpuTemplate:
    problem: Problem
    target: Target
    tile: Tile
    factors: dict[int, Strided]  # by slot
    staged: dict[Node, Strided]  # by read

    @property
    def pattern(self) -> str:
        parts = f" {self.problem.sweep.split_kv}-part" * (self.problem.sweep.split_kv > 1)
        return f"{self.tile.rows}x{self.tile.step}{parts} attention"

    def code(self, name: str) -> KernelCode:
        return _KernelPrinter(self).kernel(name)


def template_for(problem: Problem, target: Target, choices: Choices) -> GpuTemplate:
    factors = {}
    for slot, factor in problem.factors.items():
        found = strided(problem.args[factor], problem.reads, problem.guards)
        if found is None:
            raise ScheduleError("an attention's factors must be in memory, with their rows aligned.")
        factors[slot] = found
    for buffer in (buffer for buffer in problem.outputs if len(buffer.shape) == 4 and buffer.strides[3] == 1):
        for stride in buffer.strides[:3]:  # a caller's array may have gaps
            problem.guards.assume_multiple(stride, _VECTOR)
    arrays = staged(problem) if tiles.by_warpgroups(problem, target) and not problem.is_decoding else {}
    for chosen in (arrays, {}):
        problem = replace(problem, staged=tuple(read.dtype for read in chosen))
        if ranked := tiles.ranked(problem, target):
            return GpuTemplate(problem, target, ranked[choices.tile % len(ranked)], factors, chosen)
    raise ScheduleError(f"attention's tiles do not fit {target}'s shared memory. Use smaller heads, or 16 bits.")


class _KernelPrinter(SweepPrinter, CudaTemplatePrinter):
    headers = (
        *(printer.HERE / name for name in ("tiles.h", "pipeline.h", "engines.h")),
        *(HERE / name for name in ("walk.h", "engines.h", "feeding.h", "attending.h")),
    )

    def __init__(self, template: GpuTemplate) -> None:
        super().__init__(template.problem, template.target, template.tile.rows)
        self.tile, self.factors = template.tile, template.factors
        self.staged, self.staged_bytes = template.staged, tiles.staged_bytes(self.problem, self.tile)
        self.registers = tiles.registers(self.problem, self.tile)
        *self.starts, self.shared_bytes = itertools.accumulate(tiles.parts_of(self.problem, self.tile))
        sweep = self.sweep
        self.draws = any((*sweep.lengths, *sweep.window, sweep.mask)) and self.problem.skips and sweep.split_kv == 1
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
        source, guards = f"min({self.tiles}, {self.target.sm_count})", self.problem.guards
        typical = min(guards.value(self.tiles), self.target.sm_count)
        return ix.symbol(guards.define(source, typical, f"{self.problem.outputs[0].name}_blocks"))

    def _is_paged(self, slot: int) -> bool:
        return bool(self.sweep.pages) and self.problem.factors.get(slot) in (KEY, VALUE)

    def _height(self, slot: int) -> int:
        """Of the copy engine's boxes; 0 if threads copy every row."""
        lines = self.tile.step if slot // 2 else self.tile.rows
        if slot not in self.factors or not self.target.has_async_mma or (slot < 2 and self.problem.packed > 1):
            return 0
        if self._is_paged(slot):
            lines = math.gcd(lines, self.problem.guards.value(self.problem.args[self.problem.factors[slot]].shape[2]))
        return lines if lines >= _LEAST_BOX else 0

    def _is_trimmed(self, slot: int) -> bool:
        """Whether the rows beyond a length must not be read."""
        return self._is_paged(slot) or (slot >= 2 and bool(self.sweep.lengths[1 - self.sweep.side]))

    def _map(self, array: Strided, height: int) -> str:
        self.array(array.buffer)
        self.maps.append(array.tensor_map(height))
        return f"map{len(self.maps) - 1}"

    def expression(self, node: Node, args: Sequence[str]) -> str:
        if node not in self.staged:
            return super().expression(node, args)
        start = sum(self.staged_bytes[: list(self.staged).index(node)])
        value = f"fw_staged<C, {c_type(node.dtype)}>(at.stage + {start}, at.line, at.term)"
        return value + " != 0" * (node.dtype is dt.bool_)

    def print_staging(self) -> None:
        """A line is a query's, and a block has 128 bytes of its keys."""
        lines = self.tile.step if self.sweep.side else self.tile.rows
        for number, array in enumerate(self.staged.values()):
            first, source = sum(self.staged_bytes[:number]), self._map(array, lines)
            h, b = (name if array.strides[axis] != 0 else "0" for name, axis in (("at.h", 1), ("at.b", 0)))
            for block, start in enumerate(range(first, first + self.staged_bytes[number], lines * LINE_BYTES)):
                j = f"at.j + {block * LINE_BYTES // array.buffer.dtype.itemsize}"
                self.emit(f"copy_box<4, 1>(at.stage + {start}, {source}, at.barrier, {j}, at.i, {h}, {b});")

    def print_access(self, slot: int, factor: Node) -> None:
        _, offset, _, strides = self.factors[slot]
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
        is_whole = self.problem.size(stream) % _VECTOR == 0 and buffer.alignment >= VECTOR_BYTES and steps[-1] == 1
        return is_whole and all(ix.content(guards.resolve(step)) % _VECTOR == 0 for step in steps[:-1])

    def _config(self) -> list[str]:
        problem, tile, dtype = self.problem, self.tile, self.problem.dtype
        is_quick, (streamed, arrays, columns, record) = tiles.by_warpgroups(problem, self.target), self.starts
        facts = {
            "ROWS": tile.rows, "STEP": tile.step, "BYTES": dtype.itemsize, "WARPS": tile.warps, "WARPGROUPS": is_quick,
            "LAG": tile.lag, "TURNS": tile.turns, "STAGES": tile.stages, "OWNED_STAGES": tile.owned_stages,
            "DRAWS": self.draws, "RANDOM": any(node.attr is PRIMITIVES["philox_pair"] for node in problem.inner),
            "REGISTERS": self.registers[0], "FEEDER_REGISTERS": self.registers[1], "STREAMED": streamed,
            "COLUMNS": columns, "RECORD": record, "NOTES": record + 256, "BARRIERS": record + 320,
            "ARRAYS": arrays, "ARRAY_BYTES": sum(self.staged_bytes),
        }  # fmt: skip
        copied = {slot for slot in self.factors if not self._height(slot) or self._is_trimmed(slot)}
        facts |= {"CP_ASYNC_OWNED": bool(copied & {0, 1}), "CP_ASYNC_STREAMS": bool(copied & {2, 3})}
        for at in (0, 1):
            facts |= {f"DEPTHS{at}": tiles.depth(problem, at), f"BLOCKS{at}": tiles.blocks(problem, at)}
            facts[f"VECTORS{at}"] = self._in_vectors(at)
        lines = [f'static constexpr const char* DTYPE = "{dtype}";', "typedef float Total;"]
        stored = {stream: self.sweep.results[at].dtype for stream, at in problem.weighted.items()}
        for at, own in (stored | {2: dtype}).items():  # the last is for the weights
            if own.bits == 16:
                lines.append(method(f"u32 paired(fw_number<{at}>, float a, float b)", f"fw_pair_of_{own}(a, b)"))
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
        maps = {slot: self._map(x, self._height(slot)) for slot, x in self.factors.items() if self._height(slot)}
        self.print_choice("maps", "decltype(auto)", {slot: f"({name})" for slot, name in maps.items()})
        self.fetch_maps()
        counter = self.array(self.scratch) if self.draws else "0"
        self.emit(f"fw_sweep<C>(layers, {self.number(self.blocks)}, {counter}, maths, arrays, maps);")
        if self.reports_later:
            self.emit(f"if (failure) fw_atomic_max(&{self.array(self.scratch)}[1], failure);")
        else:
            self.lines += self.reports()
        return self.with_headers(["#define METHOD __device__", *self._config(), *self.function(name)])

    @contextlib.contextmanager
    def routine(self, name: str, slot: int | None = None) -> Iterator[None]:
        is_called = name in ("MASK", "LOGIT", "VALUES") and tiles.is_called(self.problem)
        apart = self.braces("[&]() __attribute__((noinline))", "();") if is_called else contextlib.nullcontext()
        with super().routine(name, slot), apart:
            yield

    def _reporter(self) -> KernelCode:
        head = 'extern "C" __global__ void report(Global<const i64> scratch) {'
        source = with_helpers("cuda", "\n".join([head, "const i64 failure = scratch[1];", *self.reports(), "}"]))
        return KernelCode("report", source, self.target, (self.scratch,), (), (), 1, 1, (1, 1), 0, tuple(self.failures))

    def kernel(self, name: str) -> KernelCode:
        code = super().kernel(name)
        scratch = self.scratch if self.scratch in code.buffers else None
        reporter = self._reporter() if self.reports_later else None
        if_used = "True" if reporter else f"{self.tiles} > {self.blocks}"
        return replace(code, scratch=scratch, uses_scratch=if_used, reporter=reporter)
