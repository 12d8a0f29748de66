"""The facts about a device that schedules and code depend on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

#: What every GPU allows.
MOST_THREADS, MOST_BLOCKS_IN_CLUSTER = 1024, 8
#: So many threads on a processor keep its memory busy, and leave each of them 80 registers.
BUSY_THREADS = 768
#: A GPU's memory system moves no less than a sector at a time, and is quickest with whole lines of its cache.
SECTOR_BYTES, LINE_BYTES = 32, 128
CPU_LINE_BYTES = 64


@dataclass(frozen=True)
class Target:
    kind: Literal["cpu", "cuda"]
    arch: int = 0  # compute capability, as in sm_90
    processors: int = 1
    warp: int = 1
    max_threads: int = 1
    shared_bytes: int = 0
    local_bytes: int = 1024 * 1024  # for one thread; half of the smallest stack that glibc gives a worker

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def has_clusters(self) -> bool:
        return self.arch >= 90

    @property
    def starts_early(self) -> bool:
        """Whether a kernel can be launched while the one before it ends."""
        return self.arch >= 90

    @property
    def has_warpgroups(self) -> bool:
        """Hopper's tensor-core instructions, which no later GPU has."""
        return self.arch == 90

    def __str__(self) -> str:
        return f"cuda sm_{self.arch}" if self.is_gpu else "cpu"


CPU = Target("cpu")


def cuda_target(arch: int, processors: int = 132, shared_bytes: int = 227 * 1024) -> Target:
    """The defaults are an H100's."""
    return Target("cuda", arch, processors, 32, MOST_THREADS, shared_bytes, local_bytes=1024)


#: What a plan can be saved for with no GPU at hand: an A100, an A40, an L40, an H100, a B200 and an RTX 5090.
NAMED_GPUS = {
    f"sm_{arch}": cuda_target(arch, processors, kilobytes * 1024)
    for arch, processors, kilobytes in (
        (80, 108, 163), (86, 84, 99), (89, 142, 99), (90, 132, 227), (100, 148, 227), (120, 170, 99),
    )
}  # fmt: skip
