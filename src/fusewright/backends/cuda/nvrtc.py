"""Building CUDA kernels with NVRTC, which needs no GPU."""

from __future__ import annotations

import ctypes
import re
from typing import NamedTuple

from fusewright.backends.cuda import libnvrtc, toolkit
from fusewright.ir.code import KernelCode
from fusewright.ir.errors import ToolchainError
from fusewright.system import cache


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str

    @property
    def spills(self) -> bool:
        return any(int(count) for count in re.findall(r"(\d+) bytes spill", self.log))


def is_usable() -> bool:
    """Whether there is an NVRTC whose kernels this machine's driver runs."""
    try:
        return toolkit.driver_runs(libnvrtc.chosen().version)
    except ToolchainError:
        return False


def require_usable() -> None:
    found, driver = libnvrtc.chosen(), toolkit.driver_version()
    if not toolkit.driver_runs(found.version):
        newer = toolkit.DRIVERS.get(found.version.major, "for that CUDA")
        raise ToolchainError(
            f"NVRTC {found.version} ({found.path}) makes kernels that this driver, for CUDA {driver}, cannot run. "
            f"Upgrade to driver {newer} or later, or use NVRTC {driver and driver.major}. {toolkit.how_to_install()}"
        )


def _options(code: KernelCode) -> list[str]:
    suffix = "a" if code.target.has_async_mma else ""  # sm_90a adds wgmma, which no other architecture has
    arch = f"-arch=sm_{code.target.arch}{suffix}"
    # In version 13.0, a generic lambda counts as the host's unless it is told otherwise.
    return [arch, "--std=c++17", "-default-device", "--fmad=false", "-w", "--ptxas-options=-v"]


def _compile(code: KernelCode, *extra_options: str) -> Compiled:
    found = libnvrtc.chosen()
    if found.version >= (12, 9):  # from then on it has a cache, which repeats ours and hides spills
        extra_options += ("--no-cache",)
    options = [option.encode() for option in (*_options(code), *extra_options)]
    nvrtc, program = libnvrtc.load(found), ctypes.c_void_p()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.source.encode(), b"kernel.cu", 0, None, None):
        raise MemoryError("NVRTC could not create a program.")

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return data.raw

    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        log = output("ProgramLog").decode(errors="replace")
        if status and "invalid value for --gpu-architecture" in log:
            raise ToolchainError(
                f"NVRTC {found.version} ({found.path}) is too old to compile for sm_{code.target.arch}. "
                "Upgrade nvidia-cuda-nvrtc-cu12 for CUDA 12, or nvidia-cuda-nvrtc for CUDA 13."
            )
        if status:
            raise ToolchainError(
                f"NVRTC {found.version} failed on generated code for sm_{code.target.arch}. Unless its installation "
                f"is broken, this is a bug in fusewright; please report it.\n{log}\n{code.source}"
            )
        return Compiled(output("CUBIN"), output("PTX").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def compile_source(code: KernelCode) -> Compiled:
    """Compiles a kernel. If it spills, it is compiled again for one block fewer on an SM, and then for one block."""
    compiled = _compile(code)
    has_block_count = re.search(r"__launch_bounds__\(\d+ ", code.source)  # a macro follows, which FEWER changes
    for fewer in (1, 32):
        if has_block_count and compiled.spills:
            compiled = _compile(code, f"-DFEWER={fewer}")
    return compiled


def build(code: KernelCode) -> bytes:
    found = libnvrtc.chosen()
    recipe = [f"NVRTC {found.version}, {found.size} bytes", *_options(code), code.source]
    return cache.fetch("\n".join(recipe), "cubin", lambda: compile_source(code).cubin)


def for_this_driver(code: KernelCode, binary: bytes) -> bytes:
    """A binary that this driver runs. A saved kernel from a later CUDA is compiled again from its source."""
    made_by = toolkit.built_with(binary)
    if made_by is None or toolkit.driver_runs(made_by):
        return binary
    try:
        libnvrtc.chosen()
    except ToolchainError as error:
        raise ToolchainError(
            f"a kernel that was saved with CUDA {made_by} does not run on this driver, for CUDA "
            f"{toolkit.driver_version()}. Save the plan with CUDA 12's NVRTC, or let it be built again here: {error}"
        ) from None
    require_usable()
    return build(code)
