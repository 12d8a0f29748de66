"""A made-up GPU that only the emulator runs. It shows that nothing above the back ends assumes NVIDIA's hardware.

It has 64 lanes and no TMA. Its MMA gives each lane one row, in runs of four columns.
"""

from __future__ import annotations

from fusewright.backends.cuda.codegen import generate, generate_fused
from fusewright.codegen.printer import c_type
from fusewright.ir.dtypes import accumulator_dtype
from fusewright.ir.target import Target
from fusewright.kernel.layout import Layout, Mode
from fusewright.kernel.mma import MmaAtom, MmaRequest

__all__ = ["MADE_UP_GPU", "generate", "generate_fused", "mma_atom"]

MADE_UP_GPU = Target("emulator", sm_count=4, warp_size=64, max_threads=1024, shared_bytes=160 * 1024, local_bytes=1024)
_LAYOUT = Layout((Mode(16, "row", 1), Mode(4, "column", 4)), (Mode(4, "column", 1),))


def mma_atom(request: MmaRequest, target: Target) -> MmaAtom:
    (a, b), name = request.dtypes, "mma_64_lanes"
    head = f"INLINE void {name}({c_type(accumulator_dtype(a))}* d, const u32* a, const u32* b)"
    return MmaAtom(
        name, "sync", 16, _LAYOUT, _LAYOUT, _LAYOUT, f'{head} {{ emulate_mma_sync(d, "{a}", a, "{b}", b); }}'
    )
