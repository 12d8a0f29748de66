"""The GPU patterns. Neighbouring threads touch neighbouring memory, and each has several loads in flight."""

from __future__ import annotations

from fusewright.schedule.auto.domain import Domain
from fusewright.schedule.auto.gpu import channels_last, columns, invariant, pointwise, rows

__all__ = ["schedule"]


def schedule(domain: Domain) -> str:
    """Takes the steps, and names the pattern."""
    if domain.pattern == "pointwise":
        return pointwise.schedule(domain)
    if domain.choices.batch_invariant:
        return invariant.schedule(domain)
    if domain.weave:
        channels_last.schedule(domain, domain.weave)
        return "woven rows"
    return rows.schedule(domain) if domain.pattern == "rows" else columns.schedule(domain)
