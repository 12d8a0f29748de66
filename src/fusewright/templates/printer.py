"""What the printers of the matmul and attention templates share. Their loops are C++, so they have no loop IR."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fusewright.backends.cuda.printer import CudaPrinter
from fusewright.codegen.helpers import with_helpers
from fusewright.codegen.printer import Printer
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode, TensorMap
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.kernel.ir import Program


def constants(facts: Mapping[str, int]) -> list[str]:
    """The members of a struct that a template is compiled with."""
    return [f"static constexpr int {name} = {value:d};" for name, value in facts.items()]


class TemplatePrinter(Printer, abc.ABC):
    def __init__(self, target: Target, wide_index: bool, written: Iterable[Buffer]) -> None:
        super().__init__(Program((), {}, target, wide_index or not target.is_gpu, {}))
        self.target, self.written = target, set(written)

    def number(self, x: Index | str) -> str:
        """An int32 that the host computes, even if it is constant, so that many sizes share a binary."""
        return self.argument(f"+({x})", "i4x", "i32")

    def lines_of(self, *lines: str) -> None:
        for line in lines:
            self.emit(line)


class CudaTemplatePrinter(CudaPrinter):
    """For a kernel that has a processor to itself, and may use the copy engine."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.maps: list[TensorMap] = []

    def fetch_maps(self) -> None:
        for number in range(len(self.maps)):
            self.emit(f"if (threadIdx.x == {32 + number}) fetch_map(map{number});")

    def function(self, name: str, cluster: int = 1) -> list[str]:
        """The kernel around the lines so far."""
        parameters = [f"{kind} {parameter}" for kind, parameter in self.parameters()]
        parameters += (f"const __grid_constant__ Map map{number}" for number in range(len(self.maps)))
        attributes = f"__launch_bounds__({self.threads[0]}, 1)" + f" __cluster_dims__({cluster})" * (cluster > 1)
        head = f'extern "C" __global__ void {attributes} {name}({", ".join(parameters)}) {{'
        return [head, *(f"  {line}" for line in self.lines), "}"]

    def with_headers(self, lines: Sequence[str]) -> str:
        return with_helpers(self.dialect, "\n".join([self.index_types, *lines]), self.headers)

    def kernel(self, name: str) -> KernelCode:
        return replace(super().kernel(name), maps=tuple(self.maps))
