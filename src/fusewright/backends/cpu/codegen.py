"""From kernel IR to C++ for the CPU."""

from __future__ import annotations

from fusewright.backends.cpu import compiler
from fusewright.backends.cpu.passes.interleaved import split_interleaved
from fusewright.backends.cpu.passes.loop_fusion import fuse_loops
from fusewright.backends.cpu.passes.partial_sums import add_partial_sums
from fusewright.backends.cpu.passes.pieces import split_at_pieces
from fusewright.backends.cpu.passes.prefetch import prefetch_next_block
from fusewright.backends.cpu.passes.roundings import simplify_roundings
from fusewright.backends.cpu.passes.simd import stage_lanes
from fusewright.backends.cpu.passes.transpose import transpose_tiles
from fusewright.backends.cpu.printer import CpuPrinter
from fusewright.ir.code import KernelCode
from fusewright.kernel.ir import Program
from fusewright.kernel.lower import lower
from fusewright.kernel.passes.roundings import fuse_roundings
from fusewright.kernel.passes.tails import peel_tails

# Tails go before the SIMD pass, which treats a vector loop differently once it has lost its mask.
# Splitting at pieces removes selections, after which more casts turn out to be roundings.
PASSES = (
    fuse_roundings,
    fuse_loops,
    prefetch_next_block,
    transpose_tiles,
    add_partial_sums,
    peel_tails,
    split_at_pieces,
    split_interleaved,
    simplify_roundings,
    stage_lanes,
)


def generate(program: Program, name: str) -> KernelCode:
    return CpuPrinter(lower(program, (fuse_roundings,) if program.is_template else PASSES)).kernel(name)


def simd_lanes() -> int:
    macros = getattr(compiler.compiler(), "macros", "")
    return 16 if "__AVX512F__" in macros else 8 if "__AVX2__" in macros else 4


def has_bfloat16_dot_products() -> bool:
    return compiler.multiplies_bfloat16() and compiler.is_amd()
