"""The facts about a device that schedules and code depend on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    kind: Literal["cpu", "cuda"]
    arch: int = 0  # compute capability, as in sm_90
    processors: int = 1
    warp: int = 1
    max_threads: int = 1
    shared_bytes: int = 0
    local_bytes: int = 256 * 1024  # for one thread; well inside a worker's stack

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    def __str__(self) -> str:
        return f"cuda sm_{self.arch}" if self.is_gpu else "cpu"


CPU = Target("cpu")


def cuda_target(arch: int, processors: int = 132) -> Target:
    return Target("cuda", arch, processors, warp=32, max_threads=1024, shared_bytes=48 * 1024, local_bytes=1024)
