"""The CPU patterns. Threads share the blocks, and SIMD lanes run along a contiguous axis."""

from __future__ import annotations

from fusewright.autoschedule.caches import Caches
from fusewright.autoschedule.domain import Domain
from fusewright.ir import index as ix
from fusewright.schedule import Stage

#: Several registers' worth, so that a reduction has independent chains to hide its latency.
_LANES = 32
#: Computing a value again beats storing and loading it, up to about this many instructions.
_WORTH_KEEPING = 6
#: The vectors in the longest row whose kept values still sit in the nearest caches.
_KEPT_STEPS = 256
#: In a long row, a lane starts a new total after this many elements, which keeps rounding errors small.
_RUN = 128


def _lanes(domain: Domain, run: tuple[str, ...]) -> int:
    length, lanes = domain.extent(domain.leader, run), _LANES
    while lanes > 2 and domain.guards.at_most(length, lanes - 1):
        lanes //= 2
    return lanes


def _common_run(domain: Domain) -> dict[Stage, tuple[str, ...]]:
    """For each stage, the last outer axes, chosen to span the same elements in all of them."""
    shortest = min((domain.extent(stage, domain.contiguous(stage)) for stage in domain.axes), key=domain.guards.value)
    runs = {}
    for stage, (outer, _) in domain.axes.items():
        matching = (outer[start:] for start in range(len(outer)) if domain.extent(stage, outer[start:]) == shortest)
        runs[stage] = next(matching, outer)
    same = len({domain.extent(stage, run) for stage, run in runs.items()}) == 1
    return runs if same else {stage: axes.outer for stage, axes in domain.axes.items()}


def columns(domain: Domain) -> None:
    """Lanes run along the outer axes. With nothing to reduce, this is the pointwise pattern.

    for block.x: [for serial (the inner axes):] for serial: for vector
    """
    if domain.pattern == "pointwise":
        caches = Caches(domain)
        # Two stores that overwrite each other's operands need those loaded first.
        overwritten = sum(map(domain.schedule.fusion.overwrites, domain.schedule.fusion.writes))
        caches.keep([operand.node for operand in caches.operands() if overwritten > 1] + caches.shared(_WORTH_KEEPING))
    runs = _common_run(domain)
    lanes = _lanes(domain, runs[domain.leader])
    for stage, (outer, inner) in domain.axes.items():
        run = runs[stage]
        rest = outer[: len(outer) - len(run)]
        domain.loops(stage, inner, rest, run)
        if run:
            stage.split(-1, lanes).split(-2, 1024 // lanes).parallelize(-1, "vector")
            (stage.merge(-4) if rest else stage).parallelize(-3, "block.x")


def rows(domain: Domain) -> None:
    """A block is a row. Each lane has its own accumulator, and they are combined at the end.

    for block.x: [for serial:] for serial: for vector
    """
    caches = Caches(domain)
    shared = caches.shared(_WORTH_KEEPING)
    whole = all(domain.contiguous(stage) == axes.inner for stage, axes in domain.axes.items())
    lanes = _lanes(domain, domain.contiguous(domain.leader))
    kept_row = _KEPT_STEPS * lanes
    keeps = (
        shared
        and whole
        and all(domain.guards.at_most(domain.extent(s, a.inner), kept_row) for s, a in domain.axes.items())
    )
    caches.keep(shared if keeps else [])
    for stage, (outer, inner) in domain.axes.items():
        run = domain.contiguous(stage)
        rest = inner[: len(inner) - len(run)]
        domain.loops(stage, outer, rest, run)
        if outer:
            stage.parallelize(-1 - bool(rest) - bool(run), "block.x")
        if not run:
            continue
        (stage.bound(-1, kept_row) if keeps else stage).split(-1, lanes)
        steps = domain.extent(stage, rest) * ix.ceil_div(domain.extent(stage, run), lanes)
        nested = not keeps and not domain.guards.at_most(steps, 2 * _RUN)
        if nested:
            (stage.merge(-3) if rest else stage).bound(-2, 1 << (domain.guards.value(steps) - 1).bit_length())
            stage.split(-2, _RUN)
        if stage.role != "reduce":
            stage.parallelize(-1, "vector")
            continue
        stage.rfactor([-3, -2] if rest and not nested else [-2]).parallelize(-1, "vector")
        if nested:
            stage.rfactor([-2]).parallelize(-1, "vector")
        if lanes > 8:
            stage.split(-1, 8).rfactor([-2]).parallelize(-1, "vector")
