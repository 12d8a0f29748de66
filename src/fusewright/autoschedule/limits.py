"""When one block should not walk a whole reduced axis: it would leave the device idle, or round too often."""

from __future__ import annotations

from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.target import Target


def piece_length(target: Target, along_rows: bool) -> int:
    """The length of the pieces that a long reduction is cut into."""
    return (16384 if target.is_gpu else 8192) if along_rows else 256


def too_long(length: Index, rows: Index, along_rows: bool, guards: Guards, target: Target) -> bool:
    """`along_rows` says that the reduced axis is the contiguous one."""
    piece = piece_length(target, along_rows)
    if guards.at_most(length, 2 * piece):
        return False
    if not along_rows or not guards.at_most(length, 2**18 if target.is_gpu else 2**16):
        return True
    return not guards.at_most(2 * target.processors if target.is_gpu else 8, rows)
