"""The page's sections."""

import base64
import collections
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from fusewright.explain import units
from fusewright.explain.page.drawing import drawing
from fusewright.explain.page.markup import Content, Markup, opening, tag
from fusewright.explain.summary import Kernel, PlanSummary


class LeftOp(NamedTuple):
    """An op that PyTorch runs."""

    op: str
    reason: str
    location: str | None
    microseconds: float | None


Part: TypeAlias = PlanSummary | LeftOp
#: Its kind, such as "forward", and its parts in running order.
Graph: TypeAlias = tuple[str, Sequence[Part]]

#: In degrees. However many kernels there are, those that run close together differ in hue.
_FIRST_HUE, _GOLDEN_ANGLE = 255, 137.5
_SLOWEST = 8
#: The most parts in a stretch that is shown once with its count of repeats, as a model's layers are.
_LONGEST_STRETCH = 256


class _Entry(NamedTuple):
    """A kernel on the page."""

    plan: PlanSummary
    number: int
    plan_number: int | None  # None if the page is of one plan
    runs: int
    hue: int
    locations: Sequence[str]  # wherever it runs, or in the running order at that one place

    @property
    def kernel(self) -> Kernel:
        return self.plan.kernels[self.number]

    @property
    def id(self) -> str:
        return f"kernel-{self.plan_number or 0}-{self.number}"

    @property
    def place(self) -> str:
        return f"Plan {self.plan_number}, kernel {self.number}" if self.plan_number else f"Kernel {self.number}"

    @property
    def control(self) -> dict[str, object]:
        """The attributes of whatever shows its details."""
        return {"aria_controls": self.id, "style": f"--hue:{self.hue}"}

    @property
    def time(self) -> float:
        return (self.kernel.microseconds or 0) * self.runs


def _entries(parts: Sequence[Part], numbered: bool) -> dict[PlanSummary, list[_Entry]]:
    """Equal plans are one plan at several places in a model."""
    places = collections.defaultdict(list)
    for part in parts:
        if isinstance(part, PlanSummary) and part.kernels:
            places[part].append(part.kernels)
    hues = (round(_FIRST_HUE + _GOLDEN_ANGLE * step) % 360 for step in itertools.count())
    entries = collections.defaultdict(list)
    for number, (plan, runs) in enumerate(places.items(), 1):
        for at, launches in enumerate(zip(*runs, strict=True)):
            lines = tuple(dict.fromkeys(line for kernel in launches for line in kernel.locations))
            entries[plan].append(_Entry(plan, at, number if numbered else None, len(runs), next(hues), lines))
    return dict(entries)


def _from(locations: Sequence[str]) -> Content:
    """The first of the lines that a row comes from. A kernel's details have them all."""
    more = f" and {len(locations) - 1} more" if len(locations) > 1 else ""
    return (" ", tag("span", units.places(locations[:1]), more, class_="from")) if locations else None


def _left_row(text: Content, part: LeftOp, *figures: Content) -> Content:
    what = tag("span", text, _from([part.location] if part.location else ()), class_="ops")
    return tag("span", "PyTorch", class_="chip"), what, tag("span", figures, class_="figures")


def _row(entry: _Entry, before: Content, *after: Content) -> Markup:
    name = tag("span", ", ".join(entry.kernel.ops), _from(entry.locations), class_="ops")
    return tag("button", before, name, tag("span", after, class_="figures"), class_="row", **entry.control)


def _bar(fraction: float, text: str) -> Markup:
    return tag("span", text, class_="bar", style=f"--fill:{min(fraction, 1):.0%}")


def _speed(entry: _Entry) -> Content:
    kernel = entry.kernel
    if kernel.microseconds is None or kernel.share_of_ceiling is None:
        return tag("span", units.size(kernel.bytes_moved))
    time, share = tag("span", units.duration(kernel.microseconds)), kernel.share_of_ceiling
    if rate := entry.plan._arithmetic(kernel):
        return time, tag("span", f"≤ {rate}" if kernel._cost.counts_masked else rate, class_="rate")
    return time, _bar(share, f"{units.share(share)} of ceiling")


@functools.cache
def _header_lines() -> set[str]:
    return {line for path in Path(__file__).parents[2].rglob("*.h") for line in path.read_text("utf-8").splitlines()}


def _source(kernel: Kernel) -> Content:
    """What comes from our headers, and is the same in any kernel, is folded away."""
    blocks = re.split(r"\n\n(?=\S)", kernel.source.strip())
    count = next((at for at, block in enumerate(blocks) if not _header_lines().issuperset(block.splitlines())), 0)
    helpers, own = "\n\n".join(blocks[:count]), "\n\n".join(blocks[count:])
    summary = tag("summary", f"Helpers ({units.counted(len(helpers.splitlines()), 'line')})")
    return tag("details", summary, tag("pre", helpers, tabindex=0)) if helpers else None, tag("pre", own, tabindex=0)


def _interruptions(graphs: Sequence[Graph]) -> dict[PlanSummary, list[str]]:
    """Why each plan's first kernel is not fused with what runs before it."""
    found: dict[PlanSummary, dict[str, None]] = collections.defaultdict(dict)
    for before, part in (pair for _, parts in graphs for pair in itertools.pairwise(parts)):
        if isinstance(part, PlanSummary) and not isinstance(before, PlanSummary):
            found[part][f"it follows {before.op}, which is left to PyTorch: {before.reason}"] = None
    return {plan: list(reasons) for plan, reasons in found.items()}


def _details(entry: _Entry, interruptions: Sequence[str] = ()) -> Markup:
    kernel, facts = entry.kernel, entry.plan._facts(entry.kernel)
    if entry.locations:
        facts["from"] = units.places(entry.locations)
    if entry.runs > 1:
        facts["runs"] += f", {entry.runs} times"
    reasons = [tag("li", why[:1].upper() + why[1:]) for why in (kernel._boundaries if entry.number else interruptions)]
    return tag(
        "section",
        tag("p", entry.place, class_="place"),
        tag("h2", kernel.name),
        tag("dl", ((tag("dt", verb.capitalize()), tag("dd", fact)) for verb, fact in facts.items())),
        (tag("h3", "Why it is not fused"), tag("ul", reasons)) if reasons else None,
        tag("h3", "Source"),
        _source(kernel),
        id=entry.id,
        class_="details",
        style=f"--hue:{entry.hue}",
        tabindex=-1,
        hidden="",
    )


def _card(plan: PlanSummary, entries: Sequence[_Entry]) -> Markup:
    number, runs = entries[0].plan_number, entries[0].runs
    count = tag("span", f"runs {runs} times", class_="count") if runs > 1 else None
    return tag(
        "article",
        tag("h3", f"Plan {number}", count) if number else None,
        drawing(plan, [entry.control for entry in entries]),
        (_row(entry, tag("span", str(entry.number), class_="chip"), _speed(entry)) for entry in entries),
        id=f"plan-{number or 0}",
        class_="card plan",
    )


def _plans(entries: Mapping[PlanSummary, Sequence[_Entry]], heading: str) -> Content:
    key = (
        "Ops of one colour and number are one kernel. Dashed arrows go through memory. "
        "Views, casts and what depends on no array are not drawn."
    )
    cards = tag("div", itertools.starmap(_card, entries.items()), class_="cards")
    return (tag("h2", heading), tag("p", key, class_="aside"), cards) if entries else tag("p", "No kernel runs.")


def _plan_chip(entry: _Entry) -> Markup:
    return tag("span", f"{entry.plan_number}.{entry.number}", class_="chip")


def _times(count: int) -> str:
    return f"{count} \N{MULTIPLICATION SIGN} " if count > 1 else ""


def _slowest(entries: Sequence[_Entry], parts: Sequence[Part]) -> Content:
    times: dict[_Entry | LeftOp, tuple[float, int]] = {entry: (entry.time, entry.runs) for entry in entries}
    for part, runs in collections.Counter(part for part in parts if isinstance(part, LeftOp)).items():
        times[part] = (part.microseconds or 0) * runs, runs
    total, rows = sum(time for time, _ in times.values()), []
    for item, (time, runs) in sorted(times.items(), key=lambda pair: -pair[1][0])[:_SLOWEST]:
        if not time:
            break
        each = tag("span", _times(runs) + units.duration(time / runs))
        share = _bar(time / total, f"{units.share(time / total)} of time")
        if isinstance(item, LeftOp):
            rows.append(tag("div", _left_row(item.op, item, each, share), class_="fallback", style="--hue:40"))
        else:
            rows.append(_row(item, _plan_chip(item), each, share))
    if len(rows) <= 1:
        return None
    return tag("h2", "Where the time goes"), tag("div", rows, class_="card slowest")


def _steps(part: Part, count: int, entries: Mapping[PlanSummary, Sequence[_Entry]]) -> Iterator[Markup]:
    if isinstance(part, PlanSummary):
        for entry in entries.get(part, ()):
            link = tag("a", "graph", href=f"#plan-{entry.plan_number}", aria_label=f"Graph of plan {entry.plan_number}")
            here = entry._replace(locations=part.kernels[entry.number].locations)
            yield tag("li", _row(here, _plan_chip(entry), _speed(entry)), link)
    else:
        name, reason = tag("code", _times(count), part.op), tag("span", part.reason, class_="aside")
        time = tag("span", units.duration(part.microseconds)) if part.microseconds else None
        yield tag("li", _left_row((name, ": ", reason), part, time), class_="fallback")


def _are_alike(first: Part, second: Part) -> bool:
    if first != second or not (isinstance(first, PlanSummary) and isinstance(second, PlanSummary)):
        return first == second
    return [x.locations for x in first.kernels] == [x.locations for x in second.kernels]


def _repeats(items: Sequence[Part], start: int, period: int) -> int:
    end = start + period
    while end < len(items) and _are_alike(items[end], items[end - period]):
        end += 1
    return (end - start) // period


def folded(items: Sequence[Part]) -> Iterator[tuple[Sequence[Part], int]]:
    """The list as stretches, each with its count of repeats. At each place, it takes the one that folds most items."""
    start = 0
    while start < len(items):
        periods = range(1, max(1, min(_LONGEST_STRETCH, (len(items) - start) // 2)) + 1)
        counts = {period: _repeats(items, start, period) for period in periods}
        period = max(counts, key=lambda period: period * (counts[period] - 1))
        yield items[start : start + period], counts[period]
        start += period * counts[period]


def _items(parts: Sequence[Part], entries: Mapping[PlanSummary, Sequence[_Entry]]) -> Iterator[Markup]:
    for stretch, count in folded(parts):
        if len(stretch) == 1 and (count == 1 or not isinstance(stretch[0], PlanSummary)):
            yield from _steps(stretch[0], count, entries)
        else:
            inner = tag("ol", _items(stretch, entries))
            yield tag("li", tag("span", f"{count} times", class_="count"), inner, class_="repeat")


def _order(kind: str, parts: Sequence[Part], entries: Mapping[PlanSummary, Sequence[_Entry]]) -> Markup:
    figures = ", ".join(f"{figure} {name}" for name, figure in _figures(parts).items())
    summary = tag("summary", tag("strong", f"{kind.capitalize()} graph"), " ", tag("span", figures, class_="aside"))
    return tag("details", summary, tag("ol", _items(parts, entries)), class_="card order", open="")


def _figures(parts: Sequence[Part]) -> dict[str, str]:
    kernels = [kernel for part in parts if isinstance(part, PlanSummary) for kernel in part.kernels]
    left = [part.microseconds or 0 for part in parts if isinstance(part, LeftOp)]
    time = sum(kernel.microseconds or 0 for kernel in kernels)
    figures = {
        "launch" if len(kernels) == 1 else "launches": str(len(kernels)),
        "moved": units.size(sum(kernel.bytes_moved for kernel in kernels)),
        "in kernels": units.duration(time) if time else "",
        "left to PyTorch": units.counted(len(left), "op") if left else "",
        "in PyTorch": units.duration(sum(left)) if any(left) else "",
    }
    return {name: figure for name, figure in figures.items() if figure}


def _header(title: str, parts: Sequence[Part]) -> Markup:
    plans = [part for part in parts if isinstance(part, PlanSummary)]
    ceilings = {f"ceiling for {x._target}": units.rate(x._ceiling, "B") for x in plans if x._ceiling}
    tiles = (tag("div", tag("dt", name), tag("dd", figure)) for name, figure in (_figures(parts) | ceilings).items())
    note = (
        "Each kernel and op was timed by itself. The ceiling is the rate of a plain streaming kernel; "
        "a kernel that mostly reads, or whose arrays stay in a CPU's cache, can pass it."
    )
    return tag(
        "header",
        tag("p", " · ".join(["fusewright", *dict.fromkeys(str(plan._target) for plan in plans)]), class_="place"),
        tag("h1", title),
        tag("dl", tiles),
        tag("p", note, class_="aside") if ceilings else None,
    )


def _document(title: str, parts: Sequence[Part], details: Content, *sections: Content) -> str:
    style, script = (Markup(Path(__file__).with_name(name).read_text("utf-8")) for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        opening("meta", charset="utf-8"),
        opening("meta", http_equiv="Content-Security-Policy", content=policy),
        opening("meta", name="viewport", content="width=device-width, initial-scale=1"),
        opening("link", rel="icon", href="data:,"),  # or a browser would ask for one
        tag("title", f"{title} · fusewright"),
        tag("style", style),
    )
    hint = "Choose a kernel to see its ops, why it is not fused further, and its source."
    controls = tag("button", "Close", id="close"), tag("p", hint, id="hint", class_="aside")
    panel = tag("aside", controls, details, aria_label="The chosen kernel")
    body = tag("body", tag("main", _header(title, parts), sections), panel, tag("script", script))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def of_plan(plan: PlanSummary) -> str:
    entries = _entries([plan], numbered=False)
    return _document(plan._title or "Plan", [plan], map(_details, entries.get(plan, ())), _plans(entries, "Graph"))


def of_graphs(title: str, graphs: Sequence[Graph], graph_breaks: Sequence[str] = ()) -> str:
    parts = [part for _, own in graphs for part in own]
    entries = _entries(parts, numbered=True)
    every = [entry for own in entries.values() for entry in own]
    order = (tag("h2", "Running order"), [_order(kind, own, entries) for kind, own in graphs]) if graphs else None
    interruptions = _interruptions(graphs)
    details = (_details(entry, interruptions.get(entry.plan, ())) for entry in every)
    reasons = tag("ul", [tag("li", reason) for reason in graph_breaks], class_="card")
    breaks = (tag("h2", "Graph breaks"), reasons) if graph_breaks else None
    return _document(title, parts, details, _slowest(every, parts), breaks, order, _plans(entries, "Distinct plans"))


def write(path: str | os.PathLike[str], document: str) -> None:
    # A name that came from a file system may hold a lone surrogate.
    Path(path).write_text(document, "utf-8", errors="backslashreplace")
