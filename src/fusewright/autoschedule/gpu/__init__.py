"""The GPU patterns. Neighbouring threads touch neighbouring memory, and each has several loads in flight."""

from __future__ import annotations

from fusewright.autoschedule.domain import Domain
from fusewright.autoschedule.gpu import columns, invariant, pointwise, rows

__all__ = ["schedule"]


def schedule(domain: Domain) -> str:
    """Takes the steps, and names the pattern."""
    if domain.pattern == "pointwise":
        return pointwise.schedule(domain)
    if domain.choices.batch_invariant:
        return invariant.schedule(domain)
    return rows.schedule(domain) if domain.pattern == "rows" else columns.schedule(domain)
