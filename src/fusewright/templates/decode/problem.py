"""A decode attention's fusion, and how its keys are split.

A tile has the rows of one KV head: each of its query heads, for each query. So they share every load of K and V.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.attention import FEW_QUERIES, KEY, VALUE, AttentionSpec, DecodeAttention
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import MOST_BLOCKS_IN_CLUSTER, Target
from fusewright.kernel.mma import WARP_ROWS
from fusewright.schedule import Fusion
from fusewright.templates.attention import problem as attention
from fusewright.templates.interface import Work

#: A GPU's warp loads this many bytes of each key at a time. With two such slabs to a head, it has the registers for
#: only half of an MMA's rows, and with more it would spill.
SLAB_BYTES = 256
#: A second kernel combines at most this many splits.
_MOST_SPLITS = 64
#: Up to this many keys, latency counts for more than bandwidth.
_SHORT_CACHE = 2048
#: Two fifths of the SMs nearly saturate the memory. Only above this many bytes would the rest repay a second kernel.
_LARGE_CACHE_BYTES = 2**26
#: Larger clusters leave some SMs idle, if each of their blocks takes a whole one.
EVEN_CLUSTER = 2
#: Long sequences of uneven length are split into this many blocks for each SM.
_UNEVEN_BLOCKS = 2
#: The CPU aims at this many blocks for any number of threads, so that the result does not depend on that number.
_CPU_BLOCKS = 16
#: More rows fill enough of the CPU's SIMD lanes in the attention template.
_MOST_CPU_ROWS = 6


class Problem(attention.Problem):
    @functools.cached_property
    def hoisted(self) -> dict[str, list[Node]]:
        """Nothing is hoisted, since a row or a column has too few scores to repay it."""
        return {}

    @property
    def rows(self) -> int:
        return tile_rows(self.spec, self.args, self.guards)

    @property
    def work(self) -> Work:
        """Loading the keys and the values takes longer than multiplying them."""
        keys = tile_count(self.spec, self.rows) * self.spec.grid[3]
        return super().work._replace(elements=keys * (self.head_size(0) + self.head_size(3)))


class Split(NamedTuple):
    """A tile's keys go to the blocks of a `cluster`, or to splits that a second `kernel` combines."""

    kernel: int = 1
    cluster: int = 1


def line_bytes(operands: Sequence[Node], guards: Guards) -> list[int]:
    """The bytes of one key in K, and in V."""
    return [guards.value(operands[which].shape[3]) * operands[which].dtype.itemsize for which in (KEY, VALUE)]


def tile_rows(spec: AttentionSpec, operands: Sequence[Node], guards: Guards) -> int:
    most = WARP_ROWS // 2 if max(line_bytes(operands, guards)) > SLAB_BYTES else WARP_ROWS
    return min(spec.group, most) if spec.grid[2] == 1 else most


def tile_count(spec: AttentionSpec, rows: int) -> Index:
    batch, heads, queries, _ = spec.grid
    return batch * (heads // spec.group) * ix.ceil_div(queries * spec.group, rows)


def is_short(spec: AttentionSpec, guards: Guards) -> bool:
    """Only a static cache counts, which has a mask or lengths. One that grows keeps its kernels."""
    return bool(spec.mask or spec.lengths[1]) and guards.at_most(spec.grid[3], _SHORT_CACHE)


def _is_uneven(spec: AttentionSpec, guards: Guards) -> bool:
    """Whether one sequence may take much longer than the others."""
    return bool(spec.lengths[1]) and spec.grid[0] != 1 and not is_short(spec, guards)


def _doubled(count: Index, limit: int, most: int, guards: Guards) -> int:
    """The greatest power of two, up to `most`, that keeps its product with the count within the limit; or 1."""
    factor = 1
    while factor < most and guards.at_most(count * factor * 2, limit):
        factor *= 2
    return factor


def split_of(spec: AttentionSpec, operands: Sequence[Node], guards: Guards, target: Target) -> Split:
    """A GPU aims at one block for each SM, since several would not spread evenly. It prefers one launch."""
    tiles, sms = tile_count(spec, tile_rows(spec, operands, guards)), target.sm_count
    if not target.is_gpu:
        return Split(kernel=_doubled(tiles, _CPU_BLOCKS, _MOST_SPLITS, guards))
    if _is_uneven(spec, guards):
        return Split(kernel=_doubled(tiles, _UNEVEN_BLOCKS * sms, _MOST_SPLITS, guards))
    splits = _doubled(tiles, sms, _MOST_SPLITS, guards)
    if not target.has_clusters:
        return Split(kernel=splits)
    if splits <= EVEN_CLUSTER or is_short(spec, guards):
        return Split(cluster=min(splits, MOST_BLOCKS_IN_CLUSTER))
    cluster = min(splits // 2, MOST_BLOCKS_IN_CLUSTER)
    nearly_saturates = guards.at_most(2 * sms, 5 * tiles * cluster)
    cache_bytes = tiles * spec.grid[3] * sum(line_bytes(operands, guards))
    if nearly_saturates and guards.at_most(cache_bytes, _LARGE_CACHE_BYTES):
        return Split(cluster=cluster)
    return Split(kernel=splits)


def suits(spec: AttentionSpec, operands: Sequence[Node], guards: Guards, target: Target) -> bool:
    """Whether this template is faster than the attention template, whose tiles are taller."""
    is_forward = spec.logit and all(result.kind in ("weighted", "row") for result in spec.results)
    if not is_forward or spec.starts[0] or not guards.at_most(spec.grid[2], FEW_QUERIES):
        return False
    all_rows, rows = spec.grid[2] * spec.group, tile_rows(spec, operands, guards)
    if not target.is_gpu:
        return guards.at_most(all_rows, _MOST_CPU_ROWS)
    if max(line_bytes(operands, guards)) > 2 * SLAB_BYTES:
        return False
    # With more rows, several tiles read the same keys. Only a call that is bound by latency can afford that.
    if guards.at_most(all_rows, rows):
        return True
    return is_short(spec, guards) and guards.at_most(tile_count(spec, rows), 2 * target.sm_count)


def matches(fusion: Fusion) -> bool:
    return any(isinstance(node, DecodeAttention) for node in fusion.computed)


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    found = attention.problem_of(fusion, guards)
    return Problem(*(getattr(found, field.name) for field in dataclasses.fields(found)))
