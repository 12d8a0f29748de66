"""Quantities as text."""

from collections.abc import Sequence


def _scaled(amount: float, units: Sequence[str], digits: int) -> str:
    for unit in units:
        rounded = float(f"{amount:.{digits}g}")
        if rounded < 1000 or unit == units[-1]:
            break
        amount /= 1000
    return f"{rounded:g} {unit}"


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB"), 4)


def duration(microseconds: float) -> str:
    return _scaled(microseconds, ("us", "ms", "s"), 3)


def rate(per_microsecond: float, unit: str) -> str:
    return _scaled(per_microsecond, [f"{prefix}{unit}/s" for prefix in "MGT"], 3)


def share(fraction: float) -> str:
    return "<1%" if 0 < fraction < 0.01 else f"{fraction:.0%}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
