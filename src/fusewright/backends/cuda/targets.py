"""The capabilities of each NVIDIA architecture."""

from __future__ import annotations

from fusewright.ir.target import MOST_THREADS, Target


def cuda_target(arch: int, sm_count: int = 132, shared_bytes: int = 227 * 1024) -> Target:
    """The target for a compute capability, such as 90. The defaults are an H100's."""
    return Target(
        "cuda",
        arch,
        sm_count,
        warp_size=32,
        max_threads=MOST_THREADS,
        shared_bytes=shared_bytes,
        local_bytes=1024,
        has_clusters=arch >= 90,
        has_pdl=arch >= 90,
        has_tma=arch >= 90,
        has_async_mma=arch == 90,  # no later GPU has wgmma
        has_fp8_mma=arch >= 89,
        has_fast_float64_mma=arch == 90,
        label=f"cuda sm_{arch}",
    )


#: What a plan can be saved for with no GPU at hand: an A100, an A40, an L40, an H100, a B200 and an RTX 5090.
NAMED_GPUS = {
    f"sm_{arch}": cuda_target(arch, sm_count, kilobytes * 1024)
    for arch, sm_count, kilobytes in (
        (80, 108, 163), (86, 84, 99), (89, 142, 99), (90, 132, 227), (100, 148, 227), (120, 170, 99),
    )
}  # fmt: skip
