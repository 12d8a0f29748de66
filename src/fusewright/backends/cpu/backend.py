"""The CPU's implementation of the back-end interface. A named target is an instruction set level."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence

from fusewright.backends.cpu import compiler, levels
from fusewright.backends.interface import Backend, Launcher
from fusewright.ir.code import KernelCode
from fusewright.ir.errors import ToolchainError
from fusewright.ir.target import CPU, Target


def _describe_compiler() -> str:
    found = compiler.compiler()
    if found is None:
        return f"none: CPU arrays run on the slow reference. {compiler.INSTALL}"
    return f"{found.command[0]} {found.version}, " + ("with OpenMP" if found.threads else "without OpenMP (one thread)")


class CpuBackend(Backend):
    def device_name(self, device: int) -> str:
        return "the CPU"

    def tuning_key(self, device: int) -> Hashable | None:
        found = compiler.compiler()
        return found and (found, os.cpu_count())

    def target(self, device: int) -> Target:
        return CPU

    def named_targets(self) -> Mapping[str, Target]:
        return dict.fromkeys(levels.buildable(), CPU)

    def target_name(self, target: Target) -> str:
        return levels.own_level()

    def make_target(self, arch: int, sm_count: int, shared_bytes: int) -> Target:
        return CPU

    def can_run(self, device: int, name: str, target: Target, binaries: Sequence[bytes]) -> bool:
        if name not in levels.levels():
            return False
        try:
            return all(map(compiler.library, binaries))
        except ToolchainError as error:
            warnings.warn(f"fusewright cannot use the saved kernels here: {error}", RuntimeWarning, stacklevel=2)
            return False

    def has_compiler(self) -> bool:
        return compiler.compiler() is not None

    def build(self, code: KernelCode, name: str | None = None) -> bytes:
        return compiler.compile_library(code.source, level=name) if name else compiler.build(code)

    def launcher(self, code: KernelCode, binary: bytes, device: int) -> Launcher:
        return compiler.launcher(code, binary)

    def report(self) -> Mapping[str, Callable[[], str]]:
        return {"CPU": lambda: f"{levels.own_level()}, {os.cpu_count()} cores", "C++ compiler": _describe_compiler}


BACKEND = CpuBackend()
