"""How a factor gets from a GPU's memory into a stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Constant, MatmulSpec, Node
from fusewright.ir.scalars import Holds, Read
from fusewright.ir.target import Target
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.schedule.auto.dims import step
from fusewright.templates.matmul.lanes import in_vectors, piece
from fusewright.templates.matmul.problem import reads_in
from fusewright.templates.matmul.tiles import can_turn, engine_for

#: What the copy engine allows.
_MOST_AXES, _LONGEST_STRIDE = 5, 2**40 - 1


class Loader(NamedTuple):
    """The copy engine takes "boxes" of a strided array. Threads start "copies" of vectors from any address, with
    zeros where a condition fails. Or they load, compute and store "values".

    A `turned` factor is consecutive along `place`, not `term`. Except for boxes, that variable is cut into vectors.
    """

    kind: Literal["boxes", "copies", "values"]
    turned: bool
    width: int
    value: Node
    strides: dict[str, Index] = {}  # noqa: RUF012 (of boxes, by variable, the consecutive one first)

    @property
    def copied_bytes(self) -> int:
        return self.width * self.value.dtype.itemsize if self.kind == "copies" else VECTOR_BYTES

    @property
    def is_quick(self) -> bool:
        return self.kind != "values" and self.copied_bytes >= 8


def _masked_read(value: Node) -> Node | None:
    """The one read that the value is, if it is zero wherever that read is skipped."""
    conditions: list[Index] = []
    while value.attr is PRIMITIVES["where"] and isinstance(value.args[0], Holds):
        test, value, other = value.args
        if not isinstance(other, Constant) or any(other.attr):
            return None
        conditions += test.attr
    return value if isinstance(value, Read) and set(conditions) <= set(value.attr.when) else None


def lies_along_places(value: Node, guards: Guards) -> bool:
    addresses = [read.attr.at[0] for read in reads_in([value])]
    steps = [[step(address, name, guards) for name in ("place", "term")] for address in addresses]
    across, along = max(steps, key=lambda both: sum(map(bool, both)), default=(0, 0))
    return 0 < across < along or along == 0 < across


def _box_strides(read: Node, extents: dict[str, Index], guards: Guards) -> dict[str, Index] | None:
    """`extents` are those of the two matrix axes, the consecutive one first."""
    (buffer, (address,), when), (inner, outer) = read.attr, extents
    names, whole = (*extents, *sorted(ix.variables(address) - extents.keys())), VECTOR_BYTES // read.dtype.itemsize
    strides = {name: stride for name in names if (stride := ix.slope(address, name)) is not None}
    if when or read.args or buffer.alignment < VECTOR_BYTES or len(strides) < len(names) or len(names) > _MOST_AXES:
        return None
    strides[outer] = whole if extents[outer] == 1 else strides[outer]
    others = [strides[name] for name in names[1:]]
    if strides[inner] != 1 or not all(ix.nonnegative(stride - 1) for stride in others):
        return None
    start = ix.substitute(address, dict.fromkeys(names, 0))
    fits = (guards.assume_multiple(x, whole) == whole for x in (*others, start))
    return strides if all(fits) and guards.allows(sum(others) * read.dtype.itemsize, _LONGEST_STRIDE) else None


def _ends_whole(buffer: Buffer, width: int, guards: Guards) -> bool:
    """Then a vector that is only partly a factor's still lies in its buffer."""
    end = buffer.size + buffer.spare if buffer.spare != 0 else buffer.address([n - 1 for n in buffer.shape]) + 1
    return ix.content(guards.resolve(end)) % width == 0


def _loader(value: Node, places: Index, terms: Index, turned: bool, ragged: str, boxes: bool, guards: Guards) -> Loader:
    """A tile may start anywhere along the `ragged` variable. `boxes` says whether there is a copy engine."""
    extents = {"place": places, "term": terms} if turned else {"term": terms, "place": places}
    (name, extent), _ = extents.items()
    widest, read = 1 if name == ragged else VECTOR_BYTES // value.dtype.itemsize, _masked_read(value)
    if read and boxes and ragged not in (name, "term") and (strides := _box_strides(read, extents, guards)):
        return Loader("boxes", turned, widest, read, strides)
    for width in (widest >> halvings for halvings in range(widest.bit_length())) if read else ():
        assert read
        is_inside = guards.assume_multiple(extent, width) == width or _ends_whole(read.attr.source, width, guards)
        cut = in_vectors([read], name, extent, width, guards)[read]
        if is_inside and piece(cut, width) == width:
            return Loader("copies", turned, width, cut)
    width = 1 if read else guards.assume_multiple(extent, widest)
    return Loader("values", turned, width, in_vectors([value], name, extent, width, guards)[value])


def loaders_for(
    values: Sequence[Node], side: int, shape: Sequence[Index], how: MatmulSpec, guards: Guards, target: Target
) -> tuple[Loader, ...]:
    """For the left factor, whose side is 0, or for the right ones. Those lie alike in a stage."""
    dtype, (places, terms) = values[0].dtype, shape[:-3:-1] if side else shape[-2:]
    turned = can_turn(dtype, engine_for(dtype, how.tf32, target)) and lies_along_places(values[0], guards)
    ragged = "term" if how.grouped == "terms" else "place" if how.grouped and not side else ""
    return tuple(_loader(value, places, terms, turned, ragged, target.has_tma, guards) for value in values)
