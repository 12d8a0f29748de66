"""Loop nests as values.

A nest keeps the map between its loops and its tensor's axes in both directions: `index` gives each
axis from the loop variables, and each loop's `coordinate` gives its variable from the axes.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fusewright.ir import index as ix
from fusewright.ir.index import Index

#: The bindings that the hardware runs side by side, from the fastest-changing, with the variable of each.
THREADS = {"thread.x": "tx", "thread.y": "ty", "thread.z": "tz"}
BLOCKS = {"block.x": "bx", "block.y": "by", "block.z": "bz"}
PARALLEL = THREADS | {"cluster": "cx"} | BLOCKS
#: The bindings whose iterations follow one another, so that stages can share them.
SEQUENTIAL = ("serial", "unroll")
BINDINGS = (*BLOCKS, "cluster", *THREADS, *SEQUENTIAL, "vector")
#: Joins a consumer's name to one of its axes, in the coordinates of a stage that lacks the axis.
FOREIGN = ":"
Kind = Literal["iteration", "reduction", "broadcast"]


@dataclass(frozen=True)
class Loop:
    name: str
    extent: Index
    kind: Kind
    coordinate: Index
    binding: str = "serial"
    masked: bool = False  # whether the nest's masks already fail for any value past the extent

    @property
    def variable(self) -> Index:
        """Its range is left open while the nest can change, since a later split may run past the extent."""
        return 0 if self.kind == "broadcast" else ix.open_variable(self.name)

    @property
    def counter(self) -> Index:
        """The variable of a finished loop."""
        return ix.variable(self.name, self.extent)

    @property
    def is_foreign(self) -> bool:
        """Whether the loop came by compute_at, and moves along an axis that only the consumer has."""
        return any(FOREIGN in name for name in ix.names(self.coordinate))

    def __str__(self) -> str:
        return f"{self.binding}{'' if self.kind == 'iteration' else ' ' + self.kind}({self.extent})"


@dataclass(frozen=True)
class Nest:
    """A loop nest. Each mask m stands for m < 0, which holds where the loops are inside the tensor."""

    loops: tuple[Loop, ...]
    index: Mapping[str, Index]
    masks: tuple[Index, ...] = ()

    @staticmethod
    def over(axes: Mapping[str, Index], reduced: Collection[str] = ()) -> Nest:
        index = {name: 0 if extent == 1 else ix.open_variable(name) for name, extent in axes.items()}
        loops = []
        for name, extent in axes.items():
            kind: Kind = "broadcast" if extent == 1 else "reduction" if name in reduced else "iteration"
            loops.append(Loop(name, extent, kind, index[name]))
        return Nest(tuple(loops), index)

    @property
    def leading(self) -> tuple[Loop, ...]:
        """The loops outside every one that reduces."""
        return tuple(itertools.takewhile(lambda loop: loop.kind != "reduction", self.loops))

    def axes_of(self, loop: Loop) -> set[str]:
        """The axes that a loop moves along. There are none for a broadcast, or for a consumer's extra loop."""
        return {axis for axis, value in self.index.items() if loop.name in ix.names(value)}

    def _replaced(self, old: slice, new: Sequence[Loop], values: Mapping[str, Index], *masks: Index) -> Nest:
        loops = list(self.loops)
        loops[old] = new
        return Nest(
            tuple(loops),
            {name: ix.substitute(value, values) for name, value in self.index.items()},
            (*(ix.substitute(mask, values) for mask in self.masks), *masks),
        )

    def split(self, position: int, factor: int, inner: bool = True) -> Nest:
        """`factor` is the extent of the inner loop, or else of the outer one."""
        loop = self.loops[position]
        rest = ix.ceil_div(loop.extent, factor)
        count, size = (rest, factor) if inner else (factor, rest)
        ragged = loop.kind != "broadcast" and count * size != loop.extent
        slow = Loop(f"{loop.name}o", count, loop.kind, loop.coordinate // size, masked=loop.masked or ragged)
        fast = Loop(f"{loop.name}i", size, loop.kind, loop.coordinate % size)
        value = slow.variable * size + fast.variable
        masks = (value - loop.extent,) if ragged and not loop.masked else ()
        return self._replaced(slice(position, position + 1), (slow, fast), {loop.name: value}, *masks)

    def stretch(self, position: int, extent: int) -> Nest:
        loop = self.loops[position]
        longer = replace(loop, name=f"{loop.name}s", extent=extent, masked=True)
        masks = () if loop.kind == "broadcast" or loop.masked else (longer.variable - loop.extent,)
        return self._replaced(slice(position, position + 1), (longer,), {loop.name: longer.variable}, *masks)

    def align(self, position: int, factor: int, strides: Mapping[str, Index]) -> Nest:
        """Starts a loop early, by the distance from the row's first element back to a multiple of `factor`."""
        loop = self.loops[position]
        others = {axis: stride for axis, stride in strides.items() if axis not in self.axes_of(loop)}
        start = ix.dot((self.index[axis] for axis in others), others.values())
        place = ix.dot(map(ix.open_variable, others), others.values())
        extent, coordinate = loop.extent + factor - 1, loop.coordinate + place % factor
        longer = Loop(f"{loop.name}a", extent, loop.kind, coordinate, masked=True)
        # The quotient lets the algebra prove that addresses are aligned, and the remainder that most masks hold.
        value, early = longer.variable - start + start // factor * factor, longer.variable - start % factor
        masks = -1 - early, early - loop.extent
        return self._replaced(slice(position, position + 1), (longer,), {loop.name: value}, *masks)

    def merge(self, position: int) -> Nest:
        both = slice(position, position + 2)
        outer, inner = self.loops[both]
        if "broadcast" in (outer.kind, inner.kind):
            return self._replaced(both, (inner if outer.kind == "broadcast" else outer,), {})
        coordinate = ix.recombine(outer.coordinate * inner.extent + inner.coordinate)
        merged = Loop(f"{outer.name}m", outer.extent * inner.extent, outer.kind, coordinate, masked=outer.masked)
        quotient, remainder = ix.divide(merged.variable, inner.extent)
        return self._replaced(both, (merged,), {outer.name: quotient, inner.name: remainder})

    def reorder(self, order: Iterable[int]) -> Nest:
        return replace(self, loops=tuple(self.loops[position] for position in order))

    def bind(self, position: int, binding: str) -> Nest:
        return self._replaced(slice(position, position + 1), (replace(self.loops[position], binding=binding),), {})

    def part(self, axes: Collection[str], also: Collection[Loop] = ()) -> Nest:
        """The nest of these axes alone, with their loops and masks. No loop may also move along another axis."""
        index = {axis: value for axis, value in self.index.items() if axis in axes}
        used = ix.names(*index.values())
        others = {loop.name for loop in self.loops} - used
        masks = tuple(mask for mask in self.masks if others.isdisjoint(ix.names(mask)) and used & ix.names(mask))
        return Nest(tuple(loop for loop in self.loops if loop.name in used or loop in also), index, masks)

    def renamed(self, prefix: str) -> Nest:
        """The same nest, with its loops numbered in order."""
        loops = tuple(replace(loop, name=f"{prefix}{position}_") for position, loop in enumerate(self.loops))
        values = {old.name: new.variable for old, new in zip(self.loops, loops, strict=True)}
        return self._replaced(slice(None), loops, values)

    def factor(self, positions: Collection[int], results: Collection[str], prefix: str) -> tuple[Nest, Nest, Nest]:
        """For rfactor, makes each reduction loop a new axis, named with `prefix`; `results` are the axes that stay.

        Gives the nest from the new axes to the old, one that reduces just the loops at `positions`, and
        one that reduces its results over the others.
        """
        reducing = {at: loop for at, loop in enumerate(self.loops) if loop.kind == "reduction"}
        axes = {at: replace(loop, name=f"{prefix}{at}") for at, loop in reducing.items()}
        values = {reducing[at].name: axis.variable for at, axis in axes.items()}
        base = self.part(self.index.keys() - set(results))._replaced(slice(None), list(axes.values()), values)
        outer = self.part(results)

        def over(places: Sequence[int], reduced: Collection[int]) -> Nest:
            loops, index = list(self.loops), {axis: outer.index[axis] for axis in results}
            for at in (at for at in places if at in axes):
                loops[at] = replace(loops[at], coordinate=axes[at].variable, masked=False)
                loops[at] = loops[at] if at in reduced else replace(loops[at], kind="iteration")
                index[axes[at].name] = loops[at].variable
            return Nest(tuple(loops[at] for at in places), index, outer.masks)

        every = range(len(self.loops))
        return base, over(every, positions), over([at for at in every if at not in positions], every)

    def then(self, inner: Nest) -> Nest:
        """Composes two nests, where loops of this one are axes of `inner`. Other loops and axes are kept."""
        coordinates = {loop.name: loop.coordinate for loop in self.loops}
        loops = tuple(replace(loop, coordinate=ix.substitute(loop.coordinate, coordinates)) for loop in inner.loops)
        others = (loop for loop in self.loops if loop.name not in inner.index)
        whole = self._replaced(slice(None), (*others, *loops), inner.index, *inner.masks)
        kept = {axis: value for axis, value in inner.index.items() if axis not in coordinates}
        return replace(whole, index=kept | dict(whole.index))
