"""Whether the arrays that a call writes share memory with its others."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from fusewright.ir.errors import ArgumentError
from fusewright.runtime.memory import Layout, overlap

_BASE = 1 << 48  # any address from which both arrays can be described


@functools.lru_cache(maxsize=1024)
def _overlap_at(distance: int, a: Layout, b: Layout) -> bool:
    return overlap((_BASE, a), (_BASE + distance, b))


class Overlaps:
    """Checks the addresses of arrays with these layouts. `names` are for messages."""

    def __init__(
        self, layouts: Sequence[Layout], written: Collection[int], used: Collection[int], names: Sequence[str]
    ) -> None:
        self._layouts, self._names = layouts, names
        for position in written:
            if not layouts[position].writable or layouts[position].overlaps_itself:
                reason = "has elements that share memory" if layouts[position].writable else "is read-only"
                raise ArgumentError(f"{names[position]} is written, but it {reason}. Pass a writable copy.")
        pairs = {(min(a, b), max(a, b)) for a in written for b in used if a != b}
        # Two spans meet when the second array starts within these distances of the first.
        self._pairs = [
            (a, b, layouts[a].span[0] - layouts[b].span[1], layouts[a].span[1] - layouts[b].span[0])
            for a, b in sorted(pairs)
            if 0 not in layouts[a].shape + layouts[b].shape
        ]

    def aliases(self, pointers: Sequence[int]) -> dict[int, int]:
        """Maps each array to an earlier one that is the very same view; refuses any other overlap."""
        found: dict[int, int] = {}
        for a, b, least, most in self._pairs:
            distance = pointers[b] - pointers[a]
            if not least < distance < most:
                continue
            first, second = self._layouts[a], self._layouts[b]
            if distance == 0 and all(
                getattr(first, part) == getattr(second, part) for part in ("dtype", "shape", "walk", "negated")
            ):
                found.setdefault(b, found.get(a, a))
            elif _overlap_at(distance, first, second):
                raise ArgumentError(
                    f"{self._names[a]} and {self._names[b]} overlap in memory, and one of them is written. "
                    "Pass a copy of the one that is only read."
                )
        return found
