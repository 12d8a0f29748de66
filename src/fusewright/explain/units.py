"""Quantities as text."""

import os
from collections.abc import Iterable, Sequence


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


def places(locations: Iterable[str]) -> str:
    """Lines of source, each given as "file:line". A path starts at the working directory or at its package."""
    shown, seen = [], set()
    for location in locations:
        path = location.rpartition(":")[0]
        short = location.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
        shown.append(os.path.basename(short) if path in seen else short)
        seen.add(path)
    return ", ".join(shown)
