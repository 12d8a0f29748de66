"""Which reads TMA can load a tile at a time, and the statement that does so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.code import TensorMap
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, Statement
from fusewright.kernel.logic import FALSE

_MOST_AXES, _LONGEST_STRIDE = 5, 2**40 - 1
#: A box starts where the swizzle repeats, so its height is a multiple of this, unless it is a tile's last.
LEAST_BOX_LINES = 8


@dataclass(frozen=True)
class TensorCopy(Statement):
    """Copies one box to shared memory, with zeros for what lies outside the array, and counts its bytes on an mbarrier.

    With a `multicast` above 1, the box goes to the same place in that many of the cluster's blocks. The copy takes
    the last of its tensor maps where it `is_at_edge`, and otherwise the first. In im2col mode, the filter's offsets
    follow the coordinates.
    """

    dest: Element
    tensor_maps: tuple[TensorMap, ...]
    is_at_edge: Node
    coordinates: tuple[Node, ...]
    barrier: Element
    multicast: int


class StridedArray(NamedTuple):
    """An array whose first axis is contiguous, and whose other strides and first element are 16-byte aligned.

    Each axis has the name of its variable. An axis along which the array only repeats is left out.
    """

    buffer: Buffer
    offset: Index
    shape: dict[str, Index]
    strides: tuple[Index, ...]
    im2col: tuple[Index, ...] = ()  # in that mode, each spatial axis's two corners and traversal stride

    def tensor_map(self, lines: Index, tf32: bool = False) -> TensorMap:
        """The descriptor for boxes that are 128 bytes wide and `lines` high."""
        box = (LINE_BYTES // self.buffer.dtype.itemsize, lines, *self.im2col)
        return TensorMap(self.buffer, self.offset, tuple(self.shape.values()), self.strides, box, tf32)


def legal_array(
    buffer: Buffer, offset: Index, shape: dict[str, Index], strides: Sequence[Index], guards: Guards
) -> StridedArray | None:
    """The array, if its alignment and its strides let TMA load it."""
    (inner, *others), vector = strides, VECTOR_BYTES // buffer.dtype.itemsize
    if buffer.alignment < VECTOR_BYTES or len(strides) > _MOST_AXES:
        return None
    if inner != 1 or not all(ix.nonnegative(stride - 1) for stride in others):
        return None
    if not all(guards.assume_multiple(x, vector) == vector for x in (*others, offset)):
        return None
    if not guards.allows(sum(others) * buffer.dtype.itemsize, _LONGEST_STRIDE):
        return None
    return StridedArray(buffer, guards.resolve(offset), shape, tuple(map(guards.resolve, strides)))


def strided_array(read: Element, extents: Mapping[str, Index], guards: Guards) -> StridedArray | None:
    """The array that a read walks, if TMA can load it. Its masks are ignored.

    `extents` has every variable of the address. The first two are the axes of a tile, with the contiguous one first.
    """
    (address,), (inner, outer, *_), vector = read.at, extents, VECTOR_BYTES // read.dtype.itemsize
    slopes = {name: ix.slope(address, name) for name in extents}
    slopes |= {name: stride for name, stride in ((inner, 1), (outer, vector)) if extents[name] == 1}
    strides = {name: slope for name, slope in slopes.items() if slope is not None and slope != 0}
    if read.args or None in slopes.values() or inner not in strides or outer not in strides:
        return None
    offset = ix.substitute(address, dict.fromkeys(extents, 0))
    return legal_array(read.source, offset, {name: extents[name] for name in strides}, list(strides.values()), guards)


def copy_box(
    kb: Builder,
    dest: Element,
    array: StridedArray,
    tensor_map: TensorMap,
    origin: Mapping[str, Index | Node],
    barrier: Element,
    multicast: int = 1,
    edge: tuple[Node, TensorMap] | None = None,
    offsets: Sequence[Index] = (),
) -> None:
    """`edge` is a test, and the tensor map to use where it holds. `offsets` are the filter's, in im2col mode."""
    is_at_edge, maps = (edge[0], (tensor_map, edge[1])) if edge else (FALSE, (tensor_map,))
    coordinates = tuple(map(kb.scalar, (*(origin[name] for name in array.shape), *offsets)))
    kb.emit(TensorCopy(dest, maps, is_at_edge, coordinates, barrier, multicast))
