"""What schedules and kernels may assume of a device. Code above the back ends asks for a capability, never a model."""

from __future__ import annotations

from dataclasses import dataclass

#: The limits that every supported GPU has in common.
MOST_THREADS, MOST_BLOCKS_IN_CLUSTER = 1024, 8
#: This many resident threads saturate an SM's memory bandwidth, and leave each thread 80 registers.
BUSY_THREADS = 768
#: A GPU's memory system moves at least one sector at a time, and is fastest with whole cache lines.
SECTOR_BYTES, LINE_BYTES = 32, 128
CPU_LINE_BYTES = 64
#: A CPU looks up a private float32 array of this many elements by permuting registers, with no gather.
CPU_TABLE_SIZE = 16


@dataclass(frozen=True)
class Target:
    """A back end makes its targets. `kind` is that back end's name, and only that back end interprets `arch`."""

    kind: str
    arch: int = 0
    sm_count: int = 1
    warp_size: int = 1
    max_threads: int = 1
    shared_bytes: int = 0
    local_bytes: int = 1024 * 1024  # for one thread; half of the smallest stack that glibc gives a worker
    has_clusters: bool = False
    has_pdl: bool = False  # programmatic dependent launch: a kernel may start while the previous one ends
    has_tma: bool = False
    has_async_mma: bool = False  # a warpgroup's MMA reads shared memory while its threads go on
    has_fp8_mma: bool = False
    has_fast_float64_mma: bool = False  # tensor cores multiply float64 as fast as threads multiply float32
    label: str = ""  # how plans and messages name it

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    def __str__(self) -> str:
        return self.label or self.kind


CPU = Target("cpu")
