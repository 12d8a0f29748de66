"""The CPU's implementation of the back-end interface. A named target is an instruction set level."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from fusewright.backends.commands import STREAM, Command, Parameters
from fusewright.backends.cpu import compiler, levels, openmp, scopes
from fusewright.backends.interface import Backend, Launcher
from fusewright.ir.code import KernelCode
from fusewright.ir.errors import ToolchainError
from fusewright.ir.target import CPU, Target

#: Below this many elements, waking the other threads takes longer than the work.
_THREADED_WORK = 1 << 15


def _describe_compiler() -> str:
    found = compiler.compiler()
    if found is None:
        return f"none: CPU arrays run on the slow reference. {compiler.INSTALL}"
    threads = "with OpenMP" if "-DTHREADS" in found.command else "without OpenMP (one thread)"
    return f"{found.command[0]} {found.version}, {threads}"


def _fail(code: KernelCode, status: int) -> None:
    error, message = code.failures[status - 1]
    raise error(message)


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
        function = getattr(compiler.library(binary), code.name)
        function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_int), ctypes.c_int
        pack = struct.Struct("=" + "Q" * len(code.buffers) + "".join(argument.code for argument in code.arguments)).pack

        def launch(_stream: int, work: int, *arguments: Any) -> None:
            may_start_team = work >= _THREADED_WORK and openmp.this_thread.may_start_team
            if scope := scopes.this_thread.scope:
                with scope(code.name):
                    failed = function(pack(*arguments), may_start_team)
            else:
                failed = function(pack(*arguments), may_start_team)
            if failed:
                _fail(code, failed)

        return launch

    def add_launch(self, command: Command, code: KernelCode, binary: bytes, device: int, given: Parameters) -> None:
        numbers = struct.pack("=" + "".join(argument.code for argument in code.arguments), *given.arguments)
        may_start_team = STREAM if given.size >= _THREADED_WORK else 0
        command.call(
            getattr(compiler.library(binary), code.name), command.store(*given.buffers, numbers), may_start_team
        )
        command.fail = functools.partial(_fail, code)

    def report(self) -> Mapping[str, Callable[[], str]]:
        return {"CPU": lambda: f"{levels.own_level()}, {os.cpu_count()} cores", "C++ compiler": _describe_compiler}


BACKEND = CpuBackend()
