"""Building CUDA kernels with NVRTC, which needs no GPU."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from fusewright.ir.errors import ToolchainError
from fusewright.ir.kernel import KernelCode
from fusewright.runtime import cache

INSTALL = (
    """Install fusewright's "cuda" extra: pip install "cuda-bindings>=13.0.3,<14" "nvidia-cuda-nvrtc>=13.0.88,<14\""""
)


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str

    @property
    def spills(self) -> bool:
        return any(int(count) for count in re.findall(r"(\d+) bytes spill", self.log))


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # the bindings raise several kinds when the library is missing
        raise ToolchainError(f"NVRTC is not available ({error}). {INSTALL}") from error
    return nvrtc


@functools.cache
def is_present() -> bool:
    try:
        return bool(_nvrtc())
    except ToolchainError:
        return False


def version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def _options(code: KernelCode) -> list[str]:
    own = "a" * code.target.has_warpgroups  # the instructions that only this architecture has
    # In version 13.0, a generic lambda counts as the host's unless it is told otherwise.
    return [
        f"-arch=sm_{code.target.arch}{own}",
        "--std=c++17",
        "-default-device",
        "--fmad=false",
        "-w",
        "--ptxas-options=-v",
    ]


def _compile(code: KernelCode, *extra_options: str) -> Compiled:
    nvrtc = _nvrtc()
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):  # from then on it has a cache, which repeats ours and hides spills
        extra_options += ("--no-cache",)
    options = [option.encode() for option in (*_options(code), *extra_options)]
    _, program = nvrtc.nvrtcCreateProgram(code.source.encode(), b"kernel.cu", 0, [], [])

    def product(kind: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        data = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = product("ProgramLog").decode(errors="replace")
        if status:
            raise ToolchainError(
                f"NVRTC {version()} failed on generated code for sm_{code.target.arch}. Unless it is too old for "
                f"this GPU, this is a bug in fusewright; please report it.\n{log}\n{code.source}"
            )
        return Compiled(product("CUBIN"), product("PTX").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_source(code: KernelCode) -> Compiled:
    """A kernel that spills gets the registers of one block more, and then all that there are."""
    compiled = _compile(code)
    for fewer in (1, 32) if re.search(r"__launch_bounds__\(\d+ ", code.source) else ():
        compiled = _compile(code, f"-DFEWER={fewer}") if compiled.spills else compiled
    return compiled


def build(code: KernelCode) -> bytes:
    """NVRTC's version is left out of the recipe, so that a cached kernel runs without loading NVRTC."""
    return cache.fetch("\n".join([*_options(code), code.source]), "cubin", lambda: compile_source(code).cubin)
