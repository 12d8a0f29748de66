"""A plan's diagram as SVG."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fusewright.explain.page.diagram import Box, boxes_of
from fusewright.explain.page.layout import ROW, Spot, lay_out
from fusewright.explain.page.markup import Markup, tag
from fusewright.explain.summary import PlanSummary

#: In pixels. The style sheet's fonts are monospaced, so the widths of texts are known here.
_HEIGHT, _MARGIN, _PADDING, _LETTER, _SMALL_LETTER = 30, 6, 10, 7.3, 6.1
_LONGEST_LABEL = 36
#: A narrow screen shrinks a drawing this far, and then scrolls it.
_LEAST_SCALE = 0.65


def _label(box: Box) -> str:
    return box.label if len(box.label) <= _LONGEST_LABEL else f"{box.label[: _LONGEST_LABEL - 1]}…"


def _badge_width(box: Box) -> float:
    return len(str(box.kernel)) * _LETTER + 12 if box.kind == "op" else 0


def _width(box: Box) -> float:
    return max(len(_label(box)) * _LETTER, len(box.note) * _SMALL_LETTER) + 2 * _PADDING + _badge_width(box)


def _top(spot: Spot) -> int:
    return spot.row * ROW


def _box(spot: Spot, box: Box) -> Markup:
    """An op's box has its kernel's number too, so that colour is not the only sign."""
    badge, width = _badge_width(box), round(spot.width)
    middle = round((width + badge) / 2)
    parts = [tag("title", box.label), tag("rect", width=width, height=_HEIGHT, rx=7)]
    if badge:
        parts.append(tag("rect", class_="badge", x=4, y=5, width=round(badge - 2), height=_HEIGHT - 10, rx=5))
        parts.append(tag("text", str(box.kernel), class_="number", x=round(badge / 2 + 3), y=19))
    parts.append(tag("text", _label(box), class_="label", x=middle, y=13 if box.note else 19))
    if box.note:
        parts.append(tag("text", box.note, class_="note", x=middle, y=25))
    return tag("g", parts, class_=box.kind, transform=f"translate({spot.x - width / 2:.0f} {_top(spot)})")


def _port(spot: Spot, neighbour: Spot, neighbours: Sequence[Spot]) -> float:
    """Arrows meet a box apart from each other, in the order of their other ends."""
    place = sum(other.x < neighbour.x for other in neighbours) - (len(neighbours) - 1) / 2
    return spot.x + place * min(12, (spot.width - _PADDING) / len(neighbours))


def _arrow(route: Sequence[Spot]) -> tuple[Markup, int | None]:
    """An arrow, with the number of the kernel that it stays inside, if it does."""
    start, *between, end = route
    assert start.box and end.box
    points = [(_port(start, route[1], start.below), _top(start) + _HEIGHT)]
    points += ((spot.x, _top(spot) + y) for spot in between for y in (0, _HEIGHT))
    points.append((_port(end, route[-2], end.above), _top(end) - 6))
    line = f"M{points[0][0]:.0f} {points[0][1]}"
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        line += f"C{x0:.0f} {(y0 + y1) // 2} {x1:.0f} {(y0 + y1) // 2} {x1:.0f} {y1}"
    head = tag("path", class_="head", d=f"M{points[-1][0]:.0f} {_top(end)}l-3.5 -6h7z")
    kernel = end.box.kernel if start.box.kernel == end.box.kernel else None
    return tag("g", tag("path", d=line), head, class_="stored" if kernel is None else "fused"), kernel


def drawing(plan: PlanSummary, controls: Sequence[Mapping[str, object]]) -> Markup:
    """`controls` has the attributes of each kernel's group."""
    layout = lay_out(boxes_of(plan), _width)
    shapes: dict[int | None, list[Markup]] = defaultdict(list)
    for arrow, kernel in map(_arrow, layout.arrows):
        shapes[kernel].append(arrow)
    for spot in layout.spots:
        if spot.box:
            shapes[spot.box.kernel].append(_box(spot, spot.box))
    groups = (
        tag("g", shapes[number], class_="kernel", tabindex=0, role="button", aria_label=kernel.name, **controls[number])
        for number, kernel in enumerate(plan.kernels)
    )
    width, height = round(layout.width) + 2 * _MARGIN, (layout.rows - 1) * ROW + _HEIGHT + 2 * _MARGIN
    picture = tag(
        "svg",
        shapes[None],
        groups,
        viewBox=f"{-_MARGIN} {-_MARGIN} {width} {height}",
        width=width,
        style=f"min-width:{width * _LEAST_SCALE:.0f}px",
        role="group",
        aria_label="The graph of ops, coloured by kernel",
    )
    return tag("div", picture, class_="drawing")
