"""Boolean scalars for templates. They fold when their operands are known, so a template needs no Python branch."""

from __future__ import annotations

import functools

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import NarrowHolds
from fusewright.ops.pointwise import mapped

TRUE: Node = constant(True, dt.bool_)
FALSE: Node = constant(False, dt.bool_)


def holds(*conditions: Index) -> Node:
    """Whether each of the indices is below 0."""
    left = ix.conditions(conditions)
    if any(map(ix.nonnegative, left)):
        return FALSE
    return NarrowHolds((), (), dt.bool_, left) if left else TRUE


def less(a: Index, b: Index) -> Node:
    return holds(a - b)


def at_most(a: Index, b: Index) -> Node:
    return holds(a - b - 1)


def equal(a: Index, b: Index) -> Node:
    return holds(a - b - 1, b - a - 1)


def _joined(name: str, neutral: Node, absorbing: Node, tests: tuple[Node | bool, ...]) -> Node:
    nodes = [constant(test, dt.bool_) if isinstance(test, bool) else test for test in tests]
    left = [node for node in nodes if node is not neutral]
    if absorbing in left:
        return absorbing
    return functools.reduce(functools.partial(mapped, name), left) if left else neutral


def all_of(*tests: Node | bool) -> Node:
    return _joined("bitwise_and", TRUE, FALSE, tests)


def any_of(*tests: Node | bool) -> Node:
    return _joined("bitwise_or", FALSE, TRUE, tests)


def negated(test: Node) -> Node:
    if isinstance(test, NarrowHolds) and len(test.conditions) == 1:
        return holds(-1 - test.conditions[0])
    return FALSE if test is TRUE else TRUE if test is FALSE else mapped("bitwise_invert", test)


def where(test: Node, a: Node, b: Node) -> Node:
    return a if test is TRUE else b if test is FALSE else mapped("where", test, a, b)
