"""From kernel IR to CUDA source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusewright.backends.cuda.horizontal_fusion import fuse_horizontally
from fusewright.backends.cuda.mma import mma_atom
from fusewright.backends.cuda.printer import CudaPrinter
from fusewright.ir.code import KernelCode
from fusewright.kernel.ir import Program
from fusewright.kernel.lower import lower
from fusewright.kernel.passes.banks import spread_over_banks
from fusewright.kernel.passes.barriers import place_barriers
from fusewright.kernel.passes.branches import remove_branches
from fusewright.kernel.passes.early_loads import place_wait
from fusewright.kernel.passes.prefetch import prefetch_while_waiting
from fusewright.kernel.passes.roundings import fuse_roundings
from fusewright.kernel.passes.tails import peel_tails
from fusewright.kernel.passes.unswitch import unswitch_blocks
from fusewright.kernel.passes.vectorize import widen_accesses

# Barriers go before tails, which must not give threads different paths to one.
# Tails go before vectorisation: only a vector loop that has lost its mask can use wide accesses.
# Banks go last, since conflicts depend on each access's width.
PASSES = (
    fuse_roundings,
    place_barriers,
    prefetch_while_waiting,
    peel_tails,
    unswitch_blocks,
    widen_accesses,
    remove_branches,
    spread_over_banks,
)
TEMPLATE_PASSES = (fuse_roundings, widen_accesses)

__all__ = ["generate", "generate_fused", "mma_atom"]


def generate(program: Program, name: str) -> KernelCode:
    passes = TEMPLATE_PASSES if program.is_template else PASSES
    return CudaPrinter(lower(program, (*passes, place_wait))).kernel(name)


def generate_fused(programs: Sequence[Program], name: str) -> Iterator[tuple[KernelCode, list[int]]]:
    return fuse_horizontally([lower(program, PASSES) for program in programs], name)
