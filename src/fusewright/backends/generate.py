"""The code generator of a target's back end. It is imported by the first plan, so a saved plan never loads it."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from typing import Protocol, cast

from fusewright.ir.code import KernelCode
from fusewright.ir.target import Target
from fusewright.kernel.ir import Program
from fusewright.kernel.mma import MmaAtom, MmaRequest


class CodeGenerator(Protocol):
    """What the module `codegen` of each back end provides."""

    def generate(self, program: Program, name: str) -> KernelCode:
        """Runs the back end's passes over a kernel, and prints it."""

    def generate_fused(self, programs: Sequence[Program], name: str) -> Iterator[tuple[KernelCode, list[int]]]:
        """Horizontal fusion, on a GPU: as few launches as fit, each with the positions of its programs."""

    def mma_atom(self, request: MmaRequest, target: Target) -> MmaAtom:
        """The matrix instruction of a GPU for these operands."""

    def simd_lanes(self) -> int:
        """How many float32 elements a CPU's register holds. A kernel for another number is only slower."""

    def has_bfloat16_dot_products(self) -> bool:
        """Whether a CPU's microkernel multiplies bfloat16 twice as fast as float32."""


def code_generator(target: Target) -> CodeGenerator:
    return cast(CodeGenerator, importlib.import_module(f"fusewright.backends.{target.kind}.codegen"))
