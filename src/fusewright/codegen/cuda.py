"""The CUDA dialect: header-free C++ for NVRTC. The emulator compiles the same text."""

from __future__ import annotations

import json
from collections.abc import Sequence

from fusewright.codegen.printer import Printer, c_type
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Failure, Node
from fusewright.lower.loops import Barrier, For, Move, Program, Statement, Store, statements
from fusewright.schedule.nest import BLOCKS


class CudaPrinter(Printer):
    dialect, maths_prefix = "cuda", ""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        every = list(statements(program.body))
        moved = (side.attr.source for s in every if isinstance(s, Move) for side in (s.dest, s.source))
        self.packed = {buffer for buffer in moved if buffer.space == "local"}
        self.set_by_lane = {s.dest.attr.source for s in every if isinstance(s, Store)}

    def function(self, name: str, body: Sequence[str]) -> str:
        bits, cluster = 64 if self.program.wide_index else 32, self.extent("cluster")
        # The grid is flat, so that only its whole size has a limit.
        spread = {
            "threadIdx.x": ["thread.x"],
            "threadIdx.y": ["thread.y", "thread.z"],
            "blockIdx.x": ["cluster", *BLOCKS],
        }
        indices = [line for flat, bindings in spread.items() for line in self.unflattened(flat, bindings)]
        parameters = ", ".join(f"{kind} {parameter}" for kind, parameter in self.parameters())
        attributes = f"__launch_bounds__({ix.product(self.threads)} BLOCKS)" + f" __cluster_dims__({cluster})" * (
            cluster > 1
        )
        return "\n".join(
            [
                f"typedef i{bits} idx; typedef u{bits} uidx;",
                f'extern "C" __global__ void {attributes} {name}({parameters}) {{',
                *(f"  {line}" for line in (*indices, *body)),
                "}",
            ]
        )

    def pointer(self, qualifier: str, buffer: Buffer) -> str:
        return f"Global<{qualifier}{c_type(buffer.dtype)}>"

    def pragma(self, loop: For) -> str:
        return "#pragma unroll 1" if loop.binding == "serial" else "#pragma unroll"

    def check(self, ok: str, failure: Failure) -> str:
        return f"fw_check({ok}, {json.dumps(failure.message)})"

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

    def statement(self, statement: Statement) -> None:
        match statement:
            case Barrier(cluster):
                self.emit("fw_cluster_barrier();" if cluster else "__syncthreads();")
            case Move(dest, source, count):
                loads = dest.attr.source in self.packed
                registers, memory = (dest, source) if loads else (source, dest)
                size = memory.dtype.itemsize
                self.compute(memory.args, self.known)
                words = f"{registers.attr.source.name}, {self.index(registers.attr.at[0] * size // 4)}"
                address = f"{self.array(memory.attr.source)} + ({self.index(memory.attr.at[0])})"
                line = f"fw_{'load' if loads else 'store'}<{count * size}>({address}, {words});"
                self.emit(f"if ({self.condition(memory.attr.when)}) {line}" if memory.attr.when else line)
            case _:
                super().statement(statement)
