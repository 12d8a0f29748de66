"""The instruction set levels that a saved binary can be built for. Finding this machine's needs no compiler."""

from __future__ import annotations

import contextlib
import functools
import platform
from pathlib import Path

#: What each level of the x86-64 ABI adds to the one before, as Linux names it.
X86_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


@functools.cache
def levels() -> tuple[str, ...]:
    """The levels that this CPU runs, lowest first."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return (platform.machine(),)
    flags: set[str] = set()
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    lacking = (at for at, needed in enumerate(X86_LEVELS.values()) if not flags.issuperset(needed.split()))
    return tuple(X86_LEVELS)[: next(lacking, None)]


def own_level() -> str:
    return levels()[-1]


def buildable() -> tuple[str, ...]:
    """The levels that this machine's compiler can build for."""
    return tuple(X86_LEVELS) if own_level() in X86_LEVELS else levels()
