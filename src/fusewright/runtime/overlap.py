"""Whether the arrays that a call writes share memory with its others."""

import functools
from collections.abc import Collection, Sequence

from fusewright.ir.errors import ArgumentError
from fusewright.runtime.memory import Layout, overlap

_BASE = 1 << 48  # any address from which both arrays can be described
_SAME_VIEW = ("dtype", "shape", "walk", "negated")


@functools.lru_cache(maxsize=1024)
def _overlap_at(distance: int, a: Layout, b: Layout) -> bool:
    return overlap((_BASE, a), (_BASE + distance, b))


class Overlaps:
    """Checks a call's addresses for overlap, given its arrays' layouts. `names` are for messages."""

    def __init__(self, layouts: Sequence[Layout], written: Collection[int], names: Sequence[str]) -> None:
        self._layouts, self._written, self._names = layouts, frozenset(written), names
        for position in written:
            if not layouts[position].writable or layouts[position].overlaps_itself:
                reason = "has elements that share memory" if layouts[position].writable else "is read-only"
                raise ArgumentError(f"{names[position]} is written, but it {reason}. Pass a writable copy.")
        self._spans = [(*layout.span, position) for position, layout in enumerate(layouts) if 0 not in layout.shape]

    def aliases(self, pointers: Sequence[int]) -> dict[int, int]:
        """Maps each array to the first that is the same view, if one of them is written. Other overlaps raise."""
        spans = sorted([(pointers[i] + first, i, pointers[i] + end) for first, end, i in self._spans])
        found: dict[int, int] = {}
        reached = 0
        for count, (start, b, end) in enumerate(spans):
            if start < reached:
                for _, a, other_end in spans[:count]:
                    if start < other_end and self._is_same_view(a, b, pointers[b] - pointers[a]):
                        group = {a, b, found.get(a, a), found.get(b, b)}
                        group |= {position for position, first in found.items() if first in group}
                        found |= dict.fromkeys(group - {min(group)}, min(group))
            if end > reached:
                reached = end
        return found

    def _is_same_view(self, a: int, b: int, distance: int) -> bool:
        first, second = self._layouts[a], self._layouts[b]
        if a not in self._written and b not in self._written:
            return False
        if distance == 0 and all(getattr(first, part) == getattr(second, part) for part in _SAME_VIEW):
            return True
        if _overlap_at(distance, first, second):
            raise ArgumentError(
                f"{self._names[a]} and {self._names[b]} overlap in memory, and one of them is written. "
                "Pass a copy of the one that is only read."
            )
        return False
