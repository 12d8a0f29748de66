"""The CUDA dialect: header-free C++ for NVRTC."""

from __future__ import annotations

import json
from collections.abc import Sequence

from fusewright.codegen.printer import Printer, c_type
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Failure, Node
from fusewright.lower.loops import Barrier, For, Move, Program, Statement, Store, statements
from fusewright.schedule.nest import PARALLEL


class CudaPrinter(Printer):
    dialect, maths_prefix = "cuda", ""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        every = list(statements(program.body))
        moved = (side.attr.source for s in every if isinstance(s, Move) for side in (s.dest, s.source))
        self.packed = {buffer for buffer in moved if buffer.space == "local"}
        self.set_by_lane = {s.dest.attr.source for s in every if isinstance(s, Store)}

    def function(self, name: str, body: Sequence[str]) -> str:
        bits, parallel = 64 if self.program.wide_index else 32, self.program.parallel
        threads = ix.product(extent for binding, extent in parallel.items() if binding.startswith("thread"))
        indices = [f"const idx {PARALLEL[binding]} = {binding.replace('.', 'Idx.')};" for binding in sorted(parallel)]
        parameters = ", ".join(f"{kind} {parameter}" for kind, parameter in self.parameters())
        return "\n".join(
            [
                f"typedef i{bits} idx; typedef u{bits} uidx;",
                f'extern "C" __global__ void __launch_bounds__({threads} BLOCKS) {name}({parameters}) {{',
                *(f"  {line}" for line in (*indices, *body)),
                "}",
            ]
        )

    def pragma(self, loop: For) -> str:
        return "#pragma unroll 1" if loop.binding == "serial" else "#pragma unroll"

    def check(self, ok: str, failure: Failure) -> str:
        return f"fw_check({ok}, {json.dumps(failure.message)})"

    def declaration(self, buffer: Buffer) -> str:
        if buffer in self.packed:
            words = ix.ceil_div(buffer.size * buffer.dtype.itemsize, 4)
            return f"u32 {buffer.name}[{words}]{' = {}' if buffer in self.set_by_lane else ''};"
        space = "__shared__ __align__(16) " if buffer.space == "shared" else ""
        return f"{space}{c_type(buffer.dtype)} {buffer.name}[{buffer.size}];"

    def place(self, read: Node) -> str:
        buffer, (address,), _ = read.attr
        if buffer in self.packed:
            return f"fw_get<{c_type(buffer.dtype)}>({buffer.name}, {self.index(address)})"
        return super().place(read)

    def assignment(self, dest: Node, value: str) -> str:
        buffer, (address,), _ = dest.attr
        if buffer in self.packed:
            return f"fw_set<{c_type(buffer.dtype)}>({buffer.name}, {self.index(address)}, {value});"
        return super().assignment(dest, value)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Barrier():
                self.emit("__syncthreads();")
            case Move(dest, source, count):
                loads = dest.attr.source in self.packed
                registers, memory = (dest, source) if loads else (source, dest)
                size = memory.dtype.itemsize
                self.compute(memory.args, self.known)
                words = f"{registers.attr.source.name} + {self.index(registers.attr.at[0] * size // 4)}"
                operands = (words, f"&{self.place(memory)}") if loads else (f"&{self.place(memory)}", words)
                line = f"fw_{'load' if loads else 'store'}<{count * size}>({', '.join(operands)});"
                self.emit(f"if ({self.condition(memory.attr.when)}) {line}" if memory.attr.when else line)
            case _:
                super().statement(statement)
