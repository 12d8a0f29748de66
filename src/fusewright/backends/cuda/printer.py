"""The CUDA dialect: header-free C++ for NVRTC. The emulator compiles the same text."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.codegen.helpers import with_helpers
from fusewright.codegen.printer import Printer, c_type
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.nodes import Node
from fusewright.ir.target import BUSY_THREADS
from fusewright.kernel.ir import Barrier, For, Move, Program, Statement, Store, statements
from fusewright.schedule.nest import BLOCKS


def _string(text: str) -> str:
    """A literal in C. Each byte that could end or change it is an octal escape."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data) + '"'


class CudaPrinter(Printer):
    dialect, maths_prefix = "cuda", ""
    block_number = "blockIdx.x"

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        every = list(statements(program.body))
        moves = [(s.dest.attr.source, s.source.attr.source) for s in every if isinstance(s, Move)]
        self.packed = {side for a, b in moves for side in (a, b) if a.dtype is b.dtype and side.space == "local"}
        self.copies = any("local" not in (a.space, b.space) for a, b in moves)
        self.waits = False
        self.set_by_lane = {s.dest.attr.source for s in every if isinstance(s, Store)}

    @property
    def index_types(self) -> str:
        bits = 64 if self.program.wide_index else 32
        return f"typedef i{bits} idx; typedef u{bits} uidx;"

    def together(self) -> int:
        """How many blocks a processor's registers must have room for; 0 leaves that to the compiler.

        It matters where few are launched, so that none waits for a second turn, and where shared memory allows few.
        """
        target, threads = self.program.target, math.prod(self.threads)
        fitting = target.shared_bytes // max(1, self.shared_bytes)
        blocks = self.blocks if isinstance(self.blocks, int) else self.program.usual_blocks
        launched = -(-blocks // target.sm_count) if blocks else fitting
        wanted = min(fitting, launched + (launched > 1 < self.extent("cluster")))  # clusters do not fill every gap
        return wanted if wanted > 1 and wanted * threads <= BUSY_THREADS * (2 if wanted != launched else 1) else 0

    def entry(self, name: str) -> str:
        cluster = self.extent("cluster")
        blocks = f"BLOCKS({count})" if (count := self.together()) else "ANY_BLOCKS"
        attributes = f"__launch_bounds__({ix.product(self.threads)} {blocks})"
        return f'extern "C" __global__ void {attributes}{f" __cluster_dims__({cluster})" * (cluster > 1)} {name}'

    def reports(self) -> list[str]:
        return [f"if (failure == {n}) fw_fail({_string(f.message)});" for n, f in enumerate(self.failures, 1)]

    def body(self) -> list[str]:
        # The grid is flat, so that only its whole size has a limit.
        spread = {
            "threadIdx.x": ["thread.x"],
            "threadIdx.y": ["thread.y", "thread.z"],
            self.block_number: ["cluster", *BLOCKS],
        }
        indices = [line for flat, bindings in spread.items() for line in self.unflattened(flat, bindings)]
        indices += (f"__builtin_assume(threadIdx.{axis} < {n});" for axis, n in zip("xy", self.threads, strict=True))
        reports, self.waits = self.reports(), self.program.target.has_pdl
        head = *["if (!fw_wait_for_earlier()) return;"] * self.waits, *indices, *["u32 failure = 0;"] * bool(reports)
        return [f"  {line}" for line in (*head, *self.lines, *reports)]

    def kernel(self, name: str) -> KernelCode:
        return replace(super().kernel(name), waits=self.waits)

    def source(self, name: str) -> str:
        body = self.body()  # first, since it may add arguments
        parameters = ", ".join(f"{kind} {parameter}" for kind, parameter in self.parameters())
        return with_helpers("cuda", "\n".join([self.index_types, f"{self.entry(name)}({parameters}) {{", *body, "}"]))

    def pointer(self, qualifier: str, buffer: Buffer) -> str:
        return f"Global<{qualifier}{c_type(buffer.dtype)}>"

    def pragma(self, loop: For) -> str:
        return "#pragma unroll 1" if loop.binding == "serial" else "#pragma unroll"

    def declaration(self, buffer: Buffer) -> str:
        if buffer.space != "local":
            start = self.shared_bytes
            self.shared_bytes += buffer.static_bytes
            return f"const auto {buffer.name} = fw_shared<{c_type(buffer.dtype)}, {buffer.size}>({start});"
        if buffer in self.packed:
            return f"Private<u32, {buffer.static_bytes // 4}> {buffer.name}{' = {}' * (buffer in self.set_by_lane)};"
        return f"Private<{c_type(buffer.dtype)}, {buffer.size}> {buffer.name};"

    def place(self, read: Node) -> str:
        buffer, (address, *rank), _ = read.attr
        if buffer in self.packed:
            return f"fw_get<{c_type(buffer.dtype)}>({buffer.name}, {self.index(address)})"
        if rank:
            return f"fw_remote({buffer.name}, {self.index(rank[0])})[{self.index(address)}]"
        return super().place(read)

    def assignment(self, dest: Node, value: str) -> str:
        buffer, (address,), _ = dest.attr
        if buffer in self.packed:
            return f"fw_set<{c_type(buffer.dtype)}>({buffer.name}, {self.index(address)}, {value});"
        return super().assignment(dest, value)

    def assignment_if(self, test: str, dest: Node, value: str) -> str:
        buffer, (address,), _ = dest.attr
        if buffer.space != "global" or dest.dtype.kind == "t":
            return super().assignment_if(test, dest, value)
        return f"fw_write_if<{c_type(dest.dtype)}>({test}, {self.array(buffer)} + ({self.index(address)}), {value});"

    def address(self, read: Node) -> str:
        self.compute(read.args)
        return f"{self.array(read.attr.source)} + ({self.index(read.attr.at[0])})"

    def move(self, dest: Node, source: Node, count: int) -> str:
        loads = dest.attr.source.space == "local"
        registers, memory = (dest, source) if loads else (source, dest)
        size, (buffer, (position,), _) = count * memory.dtype.itemsize, registers.attr
        if buffer.space != "local":
            return f"fw_copy<{size}>({self.address(dest)}, {self.address(source)});"
        if source.dtype is not dest.dtype:
            floats = f"{buffer.name}, {self.index(position)}"
            return f"fw_store_pairs<{size}, fw_pair_of_{dest.dtype}>({self.address(dest)}, {floats});"
        words = f"{buffer.name}, {self.index(position * memory.dtype.itemsize // 4)}"
        line = f"fw_{'load' if loads else 'store'}<{size}>({self.address(memory)}, {words});"
        return f"if ({self.condition(memory.attr.when)}) {line}" if memory.attr.when else line

    def statement(self, statement: Statement) -> None:
        match statement:
            case Barrier(cluster, publishes):
                if self.copies and publishes:
                    self.emit("fw_finish_copies();")
                self.emit(f"fw_cluster_{'barrier' if publishes else 'meet'}();" if cluster else "__syncthreads();")
            case Move(dest, source, count):
                self.emit(self.move(dest, source, count))
            case _:
                super().statement(statement)
