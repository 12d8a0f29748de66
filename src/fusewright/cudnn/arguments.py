"""Validation of the plain values in callers' arguments and in saved documents."""

from __future__ import annotations

import itertools
import numbers
import operator
import reprlib
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.ir.limits import MOST_AXES, MOST_OPS

T = TypeVar("T")


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 120, 120

    def repr_int(self, x: int, level: int) -> str:
        """Describes a huge int by its size, since Python refuses to print one."""
        return repr(x) if x.bit_length() <= 128 else f"a number of {x.bit_length()} bits"


#: A value's repr for a message, which stays short whatever the value's size or depth.
shown = _Brief().repr


def integer(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or not -(2**63) <= number < 2**63:
        raise GraphError(f"{what} must be an integer of 64 bits, got {shown(value)}.")
    return number


def fits_float(value: Any) -> bool:
    if isinstance(value, numbers.Rational):
        return abs(int(value.numerator)) <= int(sys.float_info.max) * int(value.denominator)
    return isinstance(value, numbers.Real)


def items_of(values: Iterable[T], what: str, are_axes: bool = False) -> list[T]:
    """The items as a list. It stops reading at the limit, so an endless iterable is refused too."""
    most, way_out = (MOST_AXES, "Merge some axes") if are_axes else (MOST_OPS, "Split it among several graphs")
    items = list(itertools.islice(values, most + 1))
    if len(items) > most:
        raise cudnnGraphNotSupportedError(f"{what} is {shown(values)}, which exceeds {most} items. {way_out}.")
    return items


def integers(values: Any, what: str, are_axes: bool = False) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise GraphError(f"{what} must be a list of integers, got {shown(values)}.")
    return tuple(integer(value, f"each item of {what}") for value in items_of(values, what, are_axes))


def list_of(kind: type[T], items: Any) -> list[T]:
    if not isinstance(items, list | tuple) or not all(isinstance(item, kind) for item in items):
        raise GraphError(f"this takes a list of {kind.__name__}, got {shown(items)}.")
    return list(items)
