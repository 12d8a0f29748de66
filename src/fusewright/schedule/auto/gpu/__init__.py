"""The GPU patterns. Neighbouring threads touch neighbouring memory, and each has several loads in flight."""

from fusewright.schedule.auto.domain import Domain
from fusewright.schedule.auto.gpu import channels_last, columns, invariant, pointwise, rows


def schedule(domain: Domain) -> str:
    """Schedules the domain, and returns the pattern's name."""
    if domain.pattern == "pointwise":
        return pointwise.schedule(domain)
    if domain.choices.batch_invariant:
        return invariant.schedule(domain)
    if domain.channel_groups:
        channels_last.schedule(domain, domain.channel_groups)
        return "channels-last groups"
    return rows.schedule(domain) if domain.pattern == "rows" else columns.schedule(domain)
