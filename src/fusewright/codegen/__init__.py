"""From loop IR to source: one C-like printer, with a CUDA and a CPU dialect."""

from fusewright.codegen.bundle import generate_bundles
from fusewright.codegen.cpu import CpuPrinter
from fusewright.codegen.cuda import CudaPrinter
from fusewright.ir.kernel import KernelCode
from fusewright.lower import Program

__all__ = ["generate", "generate_bundles"]


def generate(program: Program, name: str) -> KernelCode:
    return (CudaPrinter if program.target.is_gpu else CpuPrinter)(program).kernel(name)
