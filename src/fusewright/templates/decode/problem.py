"""A decode attention's fusion, and how its keys are split.

A tile has the rows of one KV head: each of its query heads, for each query. So they share every load of K and V.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.attention import AttentionSpec, DecodeAttention
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import MOST_BLOCKS_IN_CLUSTER, Target
from fusewright.kernel.mma import WARP_ROWS
from fusewright.schedule import Fusion
from fusewright.templates.attention import problem as attention

#: With wider rows of V, a thread has the registers for the sums of only half of an MMA's rows.
_WIDE_HEAD = 128
#: This many blocks on an SM saturate its share of the memory's bandwidth. Sequences of uneven length want more.
_BLOCKS_AN_SM, _UNEVEN_BLOCKS_AN_SM = 2, 8
#: A second kernel combines at most this many splits.
_MOST_SPLITS = 32
#: Up to this many keys, one cluster reads a head in less time than that kernel would take.
_SHORT_CACHE = 2048
#: The CPU aims at this many blocks for any number of threads, so that the result does not depend on that number.
_CPU_BLOCKS = 16


class Problem(attention.Problem):
    @functools.cached_property
    def hoisted(self) -> dict[str, list[Node]]:
        """Nothing is hoisted, since a row or a column has too few scores to repay it."""
        return {}

    @property
    def rows(self) -> int:
        return tile_rows(self.spec, self.head_size(3))


class Split(NamedTuple):
    """A tile's keys go to `kernel` splits, which a second kernel combines, and each split to a `cluster` of blocks."""

    kernel: int
    cluster: int


def tile_rows(spec: AttentionSpec, value_size: int) -> int:
    most = WARP_ROWS // 2 if value_size > _WIDE_HEAD else WARP_ROWS
    return min(spec.group, most) if spec.grid[2] == 1 else most


def tile_count(spec: AttentionSpec, rows: int) -> Index:
    batch, heads, queries, _ = spec.grid
    return batch * (heads // spec.group) * ix.ceil_div(queries * spec.group, rows)


def split_of(spec: AttentionSpec, rows: int, guards: Guards, target: Target) -> Split:
    """Both numbers are powers of two. Clusters come first, since they combine their results inside the kernel."""
    tiles = tile_count(spec, rows)

    def doubled(blocks: Index, wanted: int, most: int) -> int:
        factor = 1
        while factor < most and guards.at_most(blocks * factor * 2, wanted):
            factor *= 2
        return factor

    if not target.is_gpu:
        return Split(doubled(tiles, _CPU_BLOCKS, _MOST_SPLITS), 1)
    is_uneven = bool(spec.lengths[1]) and spec.grid[0] != 1
    wanted = target.sm_count * (_UNEVEN_BLOCKS_AN_SM if is_uneven else _BLOCKS_AN_SM)
    cluster = doubled(tiles, wanted, MOST_BLOCKS_IN_CLUSTER if target.has_clusters else 1)
    # Nearly half of the SMs can draw all of the bandwidth.
    if cluster > 1 and (guards.at_most(2 * target.sm_count, 5 * tiles * cluster) or is_short(spec, guards)):
        return Split(1, cluster)
    return Split(doubled(tiles * cluster, wanted, _MOST_SPLITS), cluster)


def is_short(spec: AttentionSpec, guards: Guards) -> bool:
    """Only a static cache counts, which has a mask or lengths. One that grows keeps its kernels at any length."""
    return bool(spec.mask or spec.lengths[1]) and guards.at_most(spec.grid[3], _SHORT_CACHE)


def matches(fusion: Fusion) -> bool:
    return any(isinstance(node, DecodeAttention) for node in fusion.computed)


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    found = attention.problem_of(fusion, guards)
    return Problem(*(getattr(found, field.name) for field in dataclasses.fields(found)))
