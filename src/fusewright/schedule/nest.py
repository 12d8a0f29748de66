"""Loop nests as values.

A nest keeps the map between its loops and its tensor's axes in both directions: `index` gives each
axis from the loop variables, and each loop's `coordinate` gives its variable from the axes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fusewright.ir import index as ix
from fusewright.ir.index import Index

#: The bindings that the hardware runs side by side, with the variable that each provides.
PARALLEL = {"block.x": "bx", "thread.x": "tx", "thread.y": "ty"}
BINDINGS = (*PARALLEL, "serial", "unroll", "vector")


@dataclass(frozen=True)
class Loop:
    name: str
    extent: Index
    kind: Literal["iteration", "reduction", "broadcast"]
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

    def __str__(self) -> str:
        return f"{self.binding}{'' if self.kind == 'iteration' else ' ' + self.kind}({self.extent})"


@dataclass(frozen=True)
class Nest:
    """Each mask m stands for m < 0, which holds where the loops are inside the tensor."""

    loops: tuple[Loop, ...]
    index: Mapping[str, Index]
    masks: tuple[Index, ...] = ()

    @staticmethod
    def over(axes: Mapping[str, Index], reduced: Collection[str] = ()) -> Nest:
        index = {name: 0 if extent == 1 else ix.open_variable(name) for name, extent in axes.items()}
        loops = (
            Loop(
                name,
                extent,
                "broadcast" if extent == 1 else "reduction" if name in reduced else "iteration",
                index[name],
            )
            for name, extent in axes.items()
        )
        return Nest(tuple(loops), index)

    def _replaced(self, old: slice, new: Sequence[Loop], values: Mapping[str, Index], *masks: Index) -> Nest:
        loops = list(self.loops)
        loops[old] = new
        return Nest(
            tuple(loops),
            {name: ix.substitute(value, values) for name, value in self.index.items()},
            (*(ix.substitute(mask, values) for mask in self.masks), *masks),
        )

    def split(self, position: int, factor: int) -> Nest:
        loop = self.loops[position]
        count = ix.ceil_div(loop.extent, factor)
        ragged = loop.kind != "broadcast" and count * factor != loop.extent
        outer = Loop(f"{loop.name}o", count, loop.kind, loop.coordinate // factor, masked=loop.masked or ragged)
        inner = Loop(f"{loop.name}i", factor, loop.kind, loop.coordinate % factor)
        value = outer.variable * factor + inner.variable
        masks = (value - loop.extent,) if ragged and not loop.masked else ()
        return self._replaced(slice(position, position + 1), (outer, inner), {loop.name: value}, *masks)

    def stretch(self, position: int, extent: int) -> Nest:
        loop = self.loops[position]
        longer = replace(loop, name=f"{loop.name}s", extent=extent, masked=True)
        masks = () if loop.kind == "broadcast" or loop.masked else (longer.variable - loop.extent,)
        return self._replaced(slice(position, position + 1), (longer,), {loop.name: longer.variable}, *masks)

    def merge(self, position: int) -> Nest:
        both = slice(position, position + 2)
        outer, inner = self.loops[both]
        if "broadcast" in (outer.kind, inner.kind):
            return self._replaced(both, (inner if outer.kind == "broadcast" else outer,), {})
        coordinate = ix.recombine(outer.coordinate * inner.extent + inner.coordinate)
        merged = Loop(f"{outer.name}m", outer.extent * inner.extent, outer.kind, coordinate, masked=outer.masked)
        quotient, remainder = ix.divide(merged.variable, inner.extent)
        return self._replaced(both, (merged,), {outer.name: quotient, inner.name: remainder})

    def factor(self, positions: Collection[int]) -> tuple[Nest, Nest]:
        """A nest that reduces over just these loops, and one that reduces its results over the others."""
        kept = [loop for position, loop in enumerate(self.loops) if position not in positions]
        partial = (
            replace(loop, kind="iteration", coordinate=loop.variable)
            if loop in kept and loop.kind != "broadcast"
            else loop
            for loop in self.loops
        )
        gone = {self.loops[position].name for position in positions}
        masks = tuple(mask for mask in self.masks if gone.isdisjoint(ix.names(mask)))
        unmasked = tuple(replace(loop, masked=False) for loop in kept)  # the mask may have gone with the other loops
        final = Nest(unmasked, {loop.name: loop.variable for loop in kept}, masks)
        return replace(self, loops=tuple(partial)), final
