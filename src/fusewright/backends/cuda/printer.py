"""The CUDA dialect: header-free C++ for NVRTC. The emulator compiles the same text."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from fusewright.codegen.helpers import Header, with_helpers
from fusewright.codegen.printer import Printer, c_type
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Argument, KernelCode, TensorMap
from fusewright.ir.index import Index
from fusewright.ir.target import BUSY_THREADS, LINE_BYTES
from fusewright.kernel.ir import (
    STARTS_EARLY,
    Barrier,
    Element,
    For,
    LaunchDependents,
    Move,
    Program,
    Statement,
    Store,
    WaitForEarlier,
    While,
)
from fusewright.kernel.layout import Fragment, SharedTile
from fusewright.kernel.mma import Mma
from fusewright.kernel.tma import TensorCopy
from fusewright.schedule.nest import BLOCKS

_HERE = Path(__file__).parent
HEADERS = (
    Header(_HERE / "intrinsics.h"),
    Header(_HERE / "ptx.h", "__CUDA_ARCH__"),
    Header(_HERE / "pipeline.h", "__CUDA_ARCH__"),
    Header(_HERE / "float8.h", "__CUDA_ARCH__ >= 890"),
)
WAIT = "if (!fw_wait_for_earlier_kernels()) return;"


def _string(text: str) -> str:
    """A literal in C. Each byte that could end or change it is an octal escape."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data) + '"'


class CudaPrinter(Printer):
    dialect, maths_prefix = "cuda", ""
    block_number = "blockIdx.x"

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        moves = [(s.dest.source, s.source.source) for s in self.statements if isinstance(s, Move)]
        self._moved = {side for a, b in moves for side in (a, b) if a.dtype is b.dtype and side.space == "local"}
        self._copies = any("local" not in (a.space, b.space) for a, b in moves)
        self._set_by_lane = {s.dest.source for s in self.statements if isinstance(s, Store)}
        copies = (s for s in self.statements if isinstance(s, TensorCopy))
        self._maps: list[TensorMap] = list(dict.fromkeys(x for copy in copies for x in copy.tensor_maps))
        self._is_persistent = program.is_template and program.resident is None
        if program.early_loads is not None:
            self.arguments[Argument(0, dt.int32), ix.symbol(STARTS_EARLY)] = STARTS_EARLY

    @property
    def index_types(self) -> str:
        bits = 64 if self.program.wide_index else 32
        return f"typedef i{bits} idx; typedef u{bits} uidx;"

    def resident_blocks(self) -> int:
        """How many blocks an SM's registers must have room for; 0 leaves that to the compiler.

        It matters where few are launched, so that none waits for a second wave, and where shared memory allows few.
        """
        target, threads = self.program.target, math.prod(self.threads)
        fitting = target.shared_bytes // max(1, self.shared_bytes)
        blocks = self.blocks if isinstance(self.blocks, int) else self.program.usual_blocks
        launched = -(-blocks // target.sm_count) if blocks else fitting
        spare = 1 if launched > 1 and self.extent("cluster") > 1 else 0  # clusters do not fill every gap
        wanted = min(fitting, launched + spare)
        most_threads = BUSY_THREADS if wanted == launched else 2 * BUSY_THREADS
        return wanted if wanted > 1 and wanted * threads <= most_threads else 0

    def entry(self, name: str) -> str:
        if self._is_persistent:
            blocks = ", 1"
        else:
            count = self.program.resident or self.resident_blocks()
            blocks = f" BLOCKS({count})" if count else " ANY_BLOCKS"
        attributes = f"__launch_bounds__({ix.product(self.threads)}{blocks})"
        if self.extent("cluster") > 1:
            attributes += f" __cluster_dims__({self.extent('cluster')})"
        return f'extern "C" __global__ void {attributes} {name}'

    def _assertions(self) -> list[str]:
        return [f"if (failure == {n}) fw_fail({_string(f.message)});" for n, f in enumerate(self.failures, 1)]

    def thread_variables(self) -> list[str]:
        lines = self.unflattened("threadIdx.x", ["thread.x"])
        lines += self.unflattened("threadIdx.y", ["thread.y", "thread.z"])
        return lines + [f"__builtin_assume(threadIdx.{x} < {n});" for x, n in zip("xy", self.threads, strict=True)]

    def body(self) -> list[str]:
        # The grid is flat, so that only its whole size has a limit.
        head = self.thread_variables() + self.unflattened(self.block_number, ["cluster", *BLOCKS])
        for number in range(len(self._maps)):
            head.append(f"if (threadIdx.x == {32 + number}) fw_prefetch_tensor_map(tensor_map{number});")
        tail = self._assertions()
        if self.failures:
            head.append("u32 failure = 0;")
            if flag := self.program.failure_flag:
                tail = [f"if (failure) fw_atomic_max(&{self.place(flag)}, failure);"]
        return [f"  {line}" for line in (*head, *self.lines, *tail)]

    def _reporter(self, flag: Element) -> KernelCode:
        """The kernel that asserts that the one before it left no failure in the flag."""
        head = 'extern "C" __global__ void report(Global<const i64> scratch) {'
        text = "\n".join([head, f"const i64 failure = scratch[{flag.at[0]}];", *self._assertions(), "}"])
        source, target = with_helpers(text, HEADERS), self.program.target
        return KernelCode("report", source, target, (flag.source,), (), (), 1, 1, (1, 1), 0, tuple(self.failures))

    def kernel(self, name: str) -> KernelCode:
        for tensor_map in self._maps:
            self.array(tensor_map.buffer)
        code, flag = super().kernel(name), self.program.failure_flag
        reporter = self._reporter(flag) if flag and self.failures else None
        waits, early_loads = any(isinstance(s, WaitForEarlier) for s in self.statements), self.program.early_loads
        return replace(code, waits=waits, early_loads=early_loads, maps=tuple(self._maps), reporter=reporter)

    def source(self, name: str) -> str:
        body = self.body()  # first, since it may add arguments
        parameters = [f"{kind} {parameter}" for kind, parameter in self.parameters()]
        parameters += (f"const __grid_constant__ TensorMap tensor_map{number}" for number in range(len(self._maps)))
        atoms = dict.fromkeys(s.atom.spelling for s in self.statements if isinstance(s, Mma))
        lines = [self.index_types, *atoms, f"{self.entry(name)}({', '.join(parameters)}) {{", *body, "}"]
        return with_helpers("\n".join(lines), HEADERS)

    def pointer(self, qualifier: str, buffer: Buffer) -> str:
        return f"Global<{qualifier}{c_type(buffer.dtype)}>"

    def pragma(self, loop: For) -> str:
        return f"#pragma unroll {loop.factor}" if loop.binding == "serial" else "#pragma unroll"

    def _is_packed(self, buffer: Buffer) -> bool:
        return isinstance(buffer, Fragment) or buffer in self._moved

    def declaration(self, buffer: Buffer) -> str:
        if isinstance(buffer, SharedTile):
            self.shared_bytes = max(self.shared_bytes, buffer.start + buffer.static_bytes)
            return f"constexpr i32 {buffer.name} = {buffer.start};"
        if buffer.space != "local":
            start = self.shared_bytes
            self.shared_bytes += buffer.static_bytes
            return f"const auto {buffer.name} = fw_shared<{c_type(buffer.dtype)}, {buffer.size}>({start});"
        if self._is_packed(buffer):
            initial = " = {}" if buffer in self._set_by_lane else ""
            return f"Private<u32, {buffer.static_bytes // 4}> {buffer.name}{initial};"
        return f"Private<{c_type(buffer.dtype)}, {buffer.size}> {buffer.name};"

    def _static_part(self, x: Index) -> Index:
        """The terms that are constant once loops are unrolled."""
        return ix.polynomial(t for t in ix.terms(x) if ix.names(ix.polynomial([t])) <= set(self.unrolled))

    def _tile_address(self, read: Element, tile: SharedTile) -> str:
        """Only the terms that the swizzle can see go through it, so that the others become immediate offsets."""
        size = read.dtype.itemsize
        inner = ix.polynomial(term for term in ix.terms(read.at[0] * size) if term[1] % tile.period)
        outer = read.at[0] * size - inner
        static, swizzled = self._static_part(outer), self.position(read, inner)
        for shift, mask in tile.swizzle:
            swizzled = f"fw_swizzle({swizzled}, {shift}, {mask:#x})"
        parts = [tile.name, self.position(read, outer - static), swizzled if inner != 0 else "0"]
        pointer = f"fw_tile<{c_type(read.dtype)}>({' + '.join(part for part in parts if part != '0')})"
        return pointer if static == 0 else f"{pointer} + ({self.position(read, static // size)})"

    def address(self, read: Element) -> str:
        if isinstance(read.source, SharedTile):
            return self._tile_address(read, read.source)
        # A constant that is added to the pointer, and not to a 32-bit index, is sure to become an immediate offset.
        match ix.terms(read.at[0]):
            case [((atom,), scale), ((), constant)] if self.program.is_template and atom.least is None:
                return f"{self.array(read.source)} + ({self.position(read, ix.of_atom(atom) * scale)}) + ({constant})"
        return super().address(read)

    def place(self, read: Element) -> str:
        buffer, (_, *rank) = read.source, read.at
        if self._is_packed(buffer):
            return f"fw_get<{c_type(buffer.dtype)}>({buffer.name}, {self.position(read)})"
        if rank and isinstance(buffer, SharedTile):
            return f"fw_remote({self.address(read)}, {self.index(rank[0])})[0]"
        if rank:
            return f"fw_remote({buffer.name}, {self.index(rank[0])})[{self.position(read)}]"
        return f"({self.address(read)})[0]" if isinstance(buffer, SharedTile) else super().place(read)

    def assignment(self, dest: Element, value: str) -> str:
        if self._is_packed(dest.source):
            return f"fw_set<{c_type(dest.dtype)}>({dest.source.name}, {self.position(dest)}, {value});"
        return super().assignment(dest, value)

    def assignment_if(self, test: str, dest: Element, value: str) -> str:
        if dest.source.space != "global" or dest.dtype.kind == "t":
            return super().assignment_if(test, dest, value)
        return f"fw_write_if<{c_type(dest.dtype)}>({test}, {self.address(dest)}, {value});"

    def _word(self, read: Element) -> str:
        return self.position(read, read.at[0] * read.dtype.itemsize // 4)

    def _move(self, dest: Element, source: Element, count: int) -> str:
        self.compute([*dest.args, *source.args])
        size, spaces = count * dest.dtype.itemsize, (dest.source.space, source.source.space)
        if "local" not in spaces:
            return f"fw_copy<{size}>({self.address(dest)}, {self.address(source)});"
        if source.dtype is not dest.dtype:
            floats, pair = f"{source.source.name}, {self.position(source)}", f"fw_pair_of_{dest.dtype}"
            if spaces[0] == "local":
                return f"fw_pack_pairs<{size}, {pair}>({dest.source.name}, {self._word(dest)}, {floats});"
            return f"fw_store_pairs<{size}, {pair}>({self.address(dest)}, {floats});"
        registers, memory = (dest, source) if spaces[0] == "local" else (source, dest)
        words = f"{registers.source.name}, {self._word(registers)}"
        line = f"fw_{'load' if spaces[0] == 'local' else 'store'}<{size}>({self.address(memory)}, {words});"
        return f"if ({self.condition(memory.when)}) {line}" if memory.when else line

    def _mma_operand(self, read: Element, transposed: bool) -> str:
        """Registers are passed by their address. A tile in shared memory is passed as a matrix descriptor."""
        if not isinstance(tile := read.source, SharedTile):
            return f"&{tile.name}[{self._word(read) if self._is_packed(tile) else self.position(read)}]"
        offset = read.at[0] * read.dtype.itemsize
        static, block_bytes = self._static_part(offset), tile.shape[2] * LINE_BYTES if transposed else 16
        descriptor = f"fw_matrix_descriptor({tile.name} + {self.position(read, offset - static)}, {block_bytes})"
        return f"{descriptor} + ({self.position(read, static // 16)})"

    def _tensor_copy(self, copy: TensorCopy) -> str:
        names = self.compute(copy.coordinates)
        tensor_map, *edge = (f"tensor_map{self._maps.index(x)}" for x in copy.tensor_maps)
        tensor_map = f"{self.test(copy.is_at_edge)} ? {edge[0]} : {tensor_map}" if edge else tensor_map
        operands = [self.address(copy.dest), tensor_map, self.address(copy.barrier), *map(names.get, copy.coordinates)]
        mode, rank = "im2col" if copy.tensor_maps[0].is_im2col else "tensor", len(copy.tensor_maps[0].shape)
        return f"fw_{mode}_copy<{rank}, {copy.multicast}>({', '.join(map(str, operands))});"

    def statement(self, statement: Statement) -> None:
        match statement:
            case Barrier(cluster, publishes):
                if self._copies and publishes:
                    self.emit("fw_finish_copies();")
                self.emit(f"fw_cluster_{'barrier' if publishes else 'meet'}();" if cluster else "__syncthreads();")
            case Move(dest, source, count):
                self.emit(self._move(dest, source, count))
            case Mma(atom, accumulator, a, b, accumulates):
                operands = [self._mma_operand(accumulator, False), *map(self._mma_operand, (a, b), atom.transposed)]
                if atom.kind == "async":
                    operands.append(self.test(accumulates))
                self.emit(f"{atom.name}({', '.join(operands)});")
            case TensorCopy():
                self.emit(self._tensor_copy(statement))
            case WaitForEarlier():
                self.emit(WAIT)
            case LaunchDependents():
                self.emit("fw_launch_dependents();")
            case While():
                self.emit("#pragma unroll 1")
                super().statement(statement)
            case _:
                super().statement(statement)
