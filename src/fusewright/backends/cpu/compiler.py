"""Building and loading CPU kernels with the system's C++ compiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fusewright.backends.cpu import levels
from fusewright.ir.code import KernelCode
from fusewright.ir.errors import ToolchainError
from fusewright.system import cache

# Never fast-math. Without errno and traps the compiler may vectorise more, and no value changes.
_FLAGS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-w", "-fno-exceptions")
_FLAGS_FOR_FLOATS = ("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
# Only a schedule's vector loops become SIMD loops. Left to itself, g++ 12.2 vectorises across several
# integer accumulators and gets their sums wrong. Its ivopts pass addresses a masked load of a private array
# from another array's pointer, and then the stores to it are dropped as dead. With ter, it crashes on a masked
# maximum or minimum of narrow integers that takes an operand from memory.
_FLAGS_FOR_SIMD = ("-fno-tree-vectorize", "-ftree-slp-vectorize", "-fno-ivopts", "-fno-tree-ter")
_L3_SIZE_FILE = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")
#: The share of the L3 cache above which non-temporal stores gain: on AMD's cores, and on Intel's from Ice Lake on.
#: With Intel's 48 MB cache, they had 0.87 times the speed of plain stores on 24 MB of arrays, and 1.47 times on 32 MB.
_NON_TEMPORAL_SHARES = {"__SSE4A__": 3 / 4, "__AVX512VBMI2__": 5 / 8}

INSTALL = "Install g++ or clang++, or name one in $CXX."
_NATIVE = ("-march=native", "-mcpu=native")
#: The flags and the libraries that give kernels threads, best first. PyTorch's runtime is GNU's.
_THREADING = (
    (("-fopenmp-simd", "-DTHREADS"), ("-l:libgomp.so.1",)),
    (("-fopenmp", "-DTHREADS"), ()),
    (("-fopenmp-simd",), ()),
)


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str
    macros: str  # the compiler's version and this CPU's features, as generated code sees them
    libraries: tuple[str, ...]


def _candidates() -> Iterator[Compiler]:
    """Each command for $CXX, or else for the usual compilers on the PATH, whose flags are accepted. Best first."""
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    native = ["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"]
    chosen = shlex.split(os.environ.get("CXX", ""))
    ways = [*(([*native, *flags], libraries) for flags, libraries in _THREADING), ([], ())]
    for program in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        for extra, libraries in ways if shutil.which(program[0]) else ():
            command = (*program, *_FLAGS, *_FLAGS_FOR_FLOATS, *_FLAGS_FOR_SIMD, *extra)
            probe = subprocess.run([*command, "-x", "c++", "-dM", "-E", os.devnull], capture_output=True, text=True)
            if probe.returncode == 0:
                macros = sorted(probe.stdout.splitlines())
                version = next((line.split('"')[1] for line in macros if "__VERSION__" in line), "")
                linked = (*libraries, *_standard_libraries(probe.stdout, extra))
                yield Compiler((*command, *_non_temporal_flags(probe.stdout)), version, "\n".join(macros), linked)


def _link(command: Sequence[str], libraries: Sequence[str], source: str, file_name: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, file_name)
        whole = [*command, "-x", "c++", "-", "-o", str(built), *libraries]
        subprocess.run(whole, input=source, capture_output=True, text=True, errors="replace", check=True)
        return built.read_bytes()


def _links(found: Compiler) -> bool:
    """Whether it links a library: OpenMP's flags are accepted even with no runtime. Only a success is cached."""
    try:
        cache.fetch(repr(found), "probe", lambda: _link(found.command, found.libraries, "", "probe.so"))
    except subprocess.CalledProcessError as failed:
        return _was_stopped(failed)
    except OSError:
        return False
    return True


@functools.cache
def compiler() -> Compiler | None:
    """The first candidate that links. If none does, the first that runs, whose errors then say what is wrong."""
    first = None
    for found in _candidates():
        if _links(found):
            return found
        first = first or found
    return first


def is_amd() -> bool:
    return "__SSE4A__" in getattr(compiler(), "macros", "")


def multiplies_bfloat16() -> bool:
    """Whether the CPU has dot products of bfloat16, which PyTorch uses. Our microkernel uses only AMD's."""
    return any(macro in getattr(compiler(), "macros", "") for macro in ("__AVX512BF16__", "__ARM_FEATURE_BF16 "))


def _non_temporal_flags(macros: str) -> list[str]:
    """Outputs that overflow the last-level cache use non-temporal stores, on the cores that are known to gain."""
    share = next((share for macro, share in _NON_TEMPORAL_SHARES.items() if macro in macros), None)
    with contextlib.suppress(OSError, ValueError):
        if share and "__AVX__" in macros:
            return [f"-DSTREAM_BYTES={int(int(_L3_SIZE_FILE.read_text().strip().removesuffix('K')) * 1024 * share)}"]
    return []


def _standard_libraries(macros: str, flags: Sequence[str]) -> list[str]:
    """Leaves out libstdc++. Kernels do not use it, and GNU's linker spends a quarter of a small build reading it."""
    is_gnu = "__GNUC__" in macros and "__linux__" in macros and "__clang__" not in macros
    return ["-nodefaultlibs", "-lm", "-lgcc", "-lc"] if is_gnu and "-fopenmp" not in flags else []


def _portable(command: Sequence[str], level: str) -> list[str]:
    """The command for an instruction set level. It keeps this machine's tuning only for this machine's level."""
    is_own = level == levels.own_level()
    kept = (x for x in command if x not in _NATIVE and (is_own or not x.startswith("-DSTREAM_BYTES")))
    arch = [f"-march={level}"] if level in levels.X86_LEVELS else []
    return [*kept, *arch, *(["-mtune=native"] if is_own and set(_NATIVE) & set(command) else [])]


def _was_stopped(failed: subprocess.CalledProcessError) -> bool:
    """Whether a build failed for a passing reason: a signal, a full disk or a lack of memory."""
    return failed.returncode < 0 or bool(re.search("No space left|quota exceeded|signal|out of memory", failed.stderr))


def compile_library(source: str, *flags: str, level: str | None = None) -> bytes:
    """Compiles a shared library through the disk cache, for this CPU or for every CPU of a `level`."""
    found = compiler()
    if found is None:
        raise ToolchainError(f"no C++ compiler was found. {INSTALL}")
    command = [*(_portable(found.command, level) if level else found.command), *flags]
    recipe = "\n".join([*command, *found.libraries, found.macros, *platform.libc_ver(), source])
    try:
        return cache.fetch(recipe, "so", lambda: _link(command, found.libraries, source, "kernel.so"))
    except subprocess.CalledProcessError as failed:
        if _was_stopped(failed):
            raise ToolchainError(
                f"{command[0]} was stopped, or ran out of memory or of room in {tempfile.gettempdir()}. "
                f"Free some, or set TMPDIR to another folder, and call again.\n{failed.stderr}"
            ) from None
        raise ToolchainError(
            f"{command[0]} failed on generated code. Unless its installation is broken, this is a "
            f"bug in fusewright; please report it.\n{failed.stderr}\n{source}"
        ) from None
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]}: {error}. It needs a writable folder in TMPDIR.") from error


def build(code: KernelCode) -> bytes:
    return compile_library(code.source)


def _from_folder(parent: Path | None, binary: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        Path(folder, "kernel.so").write_bytes(binary)
        return ctypes.CDLL(str(Path(folder, "kernel.so")))


def _from_memory(binary: bytes) -> ctypes.CDLL:
    """Loads from a memfd. It stays open, or the loader would mistake a later file of that number for this library."""
    with contextlib.ExitStack() as unless_loaded:
        file = unless_loaded.enter_context(open(os.memfd_create("kernel.so"), "wb"))  # type: ignore[attr-defined, unused-ignore]
        file.write(binary)
        file.flush()
        loaded = ctypes.CDLL(f"/proc/self/fd/{file.fileno()}")
        vars(loaded)["file"] = unless_loaded.pop_all()
    return loaded


@functools.cache
def library(binary: bytes) -> ctypes.CDLL:
    """Loads a binary from a private copy, which no other process can change after the cache has checked it."""
    failure: OSError | None = None
    # A folder may be full, read-only or mounted noexec.
    ways = [functools.partial(_from_folder, parent) for parent in (None, cache.directory())]
    if hasattr(os, "memfd_create"):
        ways.append(functools.partial(_from_memory))
    for load in ways:
        try:
            return load(binary)
        except OSError as error:
            failure = failure or error
    way_out = "Install libgomp." if "libgomp" in str(failure) else "Set TMPDIR to a folder that allows execution."
    raise ToolchainError(f"cannot load a compiled kernel: {failure}. {way_out}")
