"""Loop fusion. Stages that walk the same elements take each step together, and so share their loads and conversions.

A stage's latency also hides behind the other's work, as a sum's does behind the exponentials that it adds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.scalars import Read
from fusewright.kernel.ir import Block, Element, For, If, Program, Statement, Store, scalars_in, statements, transform

#: A stage moves up past at most this many statements, which keeps the pass linear in a kernel's size.
_FURTHEST = 24
#: More vector loops than this in one step would spill their accumulators.
_MOST_STAGES = 4


class _Effects(NamedTuple):
    statement: Statement
    accesses: frozenset[Element]
    touched: frozenset[str]
    written: frozenset[str]

    def conflicts(self, other: _Effects) -> frozenset[str]:
        return self.written & other.touched | self.touched & other.written


def _effects(statement: Statement) -> _Effects:
    accesses = frozenset(node for node in scalars_in((statement,)) if isinstance(node, Read))
    written = frozenset(x.dest.source.name for x in statements((statement,)) if isinstance(x, Store))
    return _Effects(statement, accesses, frozenset(x.source.name for x in accesses), written)


def _is_vector_loop(statement: Statement) -> bool:
    return isinstance(statement, For) and statement.binding == "vector"


def _lanes(loop: Statement) -> Block:
    """A vector loop and its masks, without bodies. Fused loops need the same, as a mask may end the outer loop."""
    return tuple(replace(x, body=()) for x in statements((loop,)) if isinstance(x, For | If))


def _joined(first: Statement, second: Statement) -> For | If | None:
    """One nest that runs the vector loops of both, if their serial loops and masks are the same."""
    if not isinstance(first, For | If) or not isinstance(second, For | If) or _is_vector_loop(first):
        return None
    if replace(first, body=()) != replace(second, body=()) or (isinstance(first, If) and first.orelse):
        return None
    body = (*first.body, *second.body)
    if isinstance(first, For) and all(map(_is_vector_loop, body)):
        are_alike = len(set(map(_lanes, body))) == 1
        return replace(first, body=body) if are_alike and len(body) <= _MOST_STAGES else None
    inner = _joined(*body) if len(first.body) == len(second.body) == 1 else None
    return inner and replace(first, body=(inner,))


def _may_interleave(first: _Effects, second: _Effects) -> bool:
    """Whether each element that one of them stores and the other uses belongs to a single step."""
    loops = [x for x in statements((first.statement,)) if isinstance(x, For) and x.extent != 1]
    for name in first.conflicts(second):
        element, *others = (x for x in first.accesses | second.accesses if x.source.name == name)
        if others or element.args or not all(ix.slope(element.at[0], loop.name) for loop in loops):
            return False
    return True


def _placed(later: _Effects, earlier: Sequence[_Effects]) -> list[_Effects]:
    """Adds a statement. It fuses with the earliest nest that it can, and its dependencies move up too."""
    found, needed, passed = [*earlier, later], list[_Effects](), list[_Effects]()
    for at in reversed(range(len(earlier))):
        one = earlier[at]
        holds_needed = any(map(one.conflicts, needed))
        if not holds_needed and (both := _joined(one.statement, later.statement)) and _may_interleave(one, later):
            found = [*earlier[:at], *needed, _effects(both), *passed]
        (needed if holds_needed or one.conflicts(later) else passed).insert(0, one)
    return found


def _unscoped(block: Block) -> Iterator[Statement]:
    for statement in block:
        is_scope = isinstance(statement, If) and not statement.conditions
        yield from _unscoped(statement.body) if isinstance(statement, If) and is_scope else [statement]


def _fused(block: Block) -> Block:
    given, done = list(_unscoped(block)), list[_Effects]()
    if sum(isinstance(x, For | If) and not _is_vector_loop(x) for x in given) < 2:
        return block
    for statement in given:
        done[-_FURTHEST:] = _placed(_effects(statement), done[-_FURTHEST:])
    return tuple(x.statement for x in done) if len(done) < len(given) else block


def fuse_loops(program: Program) -> Program:
    if not all(isinstance(x, For | If | Store) for x in statements(program.body)):
        return program  # other statements define names, which `_Effects` does not follow

    def inside(loop: Statement) -> Sequence[Statement]:
        return [replace(loop, body=_fused(loop.body)) if isinstance(loop, For) and loop.shared else loop]

    return replace(program, body=_fused(transform(program.body, inside)))
