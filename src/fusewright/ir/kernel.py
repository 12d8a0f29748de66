"""Generated code, and how to call it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Failure
from fusewright.ir.index import Index
from fusewright.ir.target import Target


class Argument(NamedTuple):
    """One 8-byte parameter: Python that computes it from a call's symbols, and its `struct` code."""

    source: str
    code: str


@dataclass(frozen=True)
class KernelCode:
    """The parameters are the buffers' addresses, then `arguments`."""

    name: str
    source: str
    target: Target
    buffers: tuple[Buffer, ...]
    written: tuple[Buffer, ...]
    arguments: tuple[Argument, ...]
    blocks: Index
    cluster: int  # blocks
    threads: tuple[int, int]
    shared_bytes: int
    failures: tuple[Failure, ...]  # on the CPU, a kernel that returns k has met failures[k - 1]
