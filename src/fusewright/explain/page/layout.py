"""A layered layout: arrows point down, few of them cross, and unconnected parts sit side by side."""

from __future__ import annotations

import graphlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusewright.explain.page.diagram import Box

ROW = 58
_GAP, _LANE, _PAGE_WIDTH = 14, 4, 860
#: The longest arrow, in rows. Longer ones would run beside each other down the whole of a deep graph.
_LONGEST = 8
_SWEEPS = 4
#: In each pass, a row moves this fraction of the way to the middle, or a deep graph would drift to one side.
_GRAVITY = 0.15


@dataclass(eq=False)
class Spot:
    """The middle of a box, or, if `box` is None, a point that an arrow passes through."""

    box: Box | None
    row: int
    width: float
    x: float = 0
    above: list[Spot] = field(default_factory=list)
    below: list[Spot] = field(default_factory=list)


class Layout(NamedTuple):
    spots: list[Spot]
    arrows: list[list[Spot]]  # each from box to box
    width: float
    rows: int


def _rows(boxes: Sequence[Box]) -> dict[Box, int]:
    """Each box's row: the earliest possible, or a later one if that shortens more arrows than it lengthens."""
    order = list(graphlib.TopologicalSorter({box: box.sources for box in boxes}).static_order())
    rows: dict[Box, int] = {}
    readers = defaultdict(list)
    for box in order:
        rows[box] = max((rows[source] + 1 for source in box.sources), default=0)
        for source in box.sources:
            readers[source].append(box)
    for box in reversed(order):
        if readers[box] and len(readers[box]) >= sum(source.kind != "input" for source in box.sources):
            rows[box] = min(rows[reader] for reader in readers[box]) - 1
    return rows


def _echo(box: Box) -> Box:
    return Box("echo", box.label, box.note if box.kernel is None else f"from kernel {box.kernel}", box.kernel)


def _parts(spots: Sequence[Spot]) -> Iterator[list[Spot]]:
    """The connected components, each in the order of a walk, so that neighbours start near each other."""
    seen: set[Spot] = set()
    for start in spots:
        part, waiting = [], [start]
        while waiting:
            if (spot := waiting.pop()) not in seen:
                seen.add(spot)
                part.append(spot)
                waiting += reversed([*spot.above, *spot.below])
        if part:
            yield part


def _distance(a: Spot, b: Spot) -> float:
    """The least distance between the middles of two neighbours."""
    return (a.width + b.width) / 2 + (_GAP if a.box or b.box else _LANE)


def _spread(row: Sequence[Spot], wanted: Mapping[Spot, float]) -> None:
    """Moves spots as near their wanted places as their order and widths allow. Runs that would overlap move as one."""
    offsets = [0.0, *itertools.accumulate(itertools.starmap(_distance, itertools.pairwise(row)))]
    runs: list[tuple[float, int]] = []  # the sum of the wanted starts, and how many there are
    for spot, offset in zip(row, offsets, strict=True):
        total, count = wanted[spot] - offset, 1
        while runs and runs[-1][0] / runs[-1][1] > total / count:
            total, count = total + runs[-1][0], count + runs.pop()[1]
        runs.append((total, count))
    starts = (total / count for total, count in runs for _ in range(count))
    for spot, offset, start in zip(row, offsets, starts, strict=True):
        spot.x = start + offset


def _straighten(row: Sequence[Spot]) -> None:
    """An arrow goes on straight down where there is room."""
    for before, spot, after in zip([None, *row], row, [*row[1:], None], strict=False):
        if not spot.box and not (upper := spot.above[0]).box:
            least = before.x + _distance(before, spot) if before else upper.x
            most = after.x - _distance(spot, after) if after else max(least, upper.x)
            spot.x = min(max(upper.x, least), most)


def _arrange(part: Sequence[Spot]) -> None:
    by_row = defaultdict(list)
    for spot in part:
        by_row[spot.row].append(spot)
    rows = [by_row[number] for number in sorted(by_row)]

    def settle(row: list[Spot], neighbours: Callable[[Spot], list[Spot]], reorders: bool) -> None:
        wanted = {spot: statistics.fmean(other.x for other in neighbours(spot) or [spot]) for spot in row}
        if reorders:
            row.sort(key=wanted.__getitem__)
        drift = _GRAVITY * statistics.fmean(wanted.values())
        _spread(row, {spot: x - drift for spot, x in wanted.items()})

    for row in rows:
        _spread(row, dict.fromkeys(row, 0.0))
    for _ in range(_SWEEPS):
        for row in rows:
            settle(row, lambda spot: spot.above, reorders=True)
        for row in reversed(rows):
            settle(row, lambda spot: spot.below, reorders=True)
    for row in [*rows, *reversed(rows)] * _SWEEPS:
        settle(row, lambda spot: spot.above + spot.below, reorders=False)
    for row in rows:
        _straighten(row)


def lay_out(boxes: Sequence[Box], width_of: Callable[[Box], float]) -> Layout:
    rows = _rows(boxes)
    homes = {box: Spot(box, rows[box], width_of(box)) for box in boxes}
    arrows = []
    for box, end in homes.items():
        for source in box.sources:
            start = homes[source]
            if end.row - start.row > _LONGEST:
                start = Spot(echo := _echo(source), end.row - 1, width_of(echo))
            arrows.append([start, *(Spot(None, row, _LANE) for row in range(start.row + 1, end.row)), end])
            for upper, lower in itertools.pairwise(arrows[-1]):
                upper.below.append(lower)
                lower.above.append(upper)
    spots: list[Spot] = []
    x, top, width, bottom = 0.0, 0, 0.0, 0
    for part in _parts(list(homes.values())):
        _arrange(part)
        left, first = min(spot.x - spot.width / 2 for spot in part), min(spot.row for spot in part)
        extent = max(spot.x + spot.width / 2 for spot in part) - left
        if x and x + extent > _PAGE_WIDTH:
            x, top = 0, bottom
        for spot in part:
            spot.x, spot.row = spot.x - left + x, spot.row - first + top
        spots += part
        width, bottom = max(width, x + extent), max(bottom, *(spot.row + 1 for spot in part))
        x += extent + 2 * _GAP
    return Layout(spots, arrows, width, bottom)
