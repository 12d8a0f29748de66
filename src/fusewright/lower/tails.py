"""Give the full tiles a version without masks, and leave the masks to the ragged end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusewright.ir import index as ix
from fusewright.ir.graph import toposort
from fusewright.ir.index import Index
from fusewright.lower.loops import Barrier, Block, For, If, Program, Statement, scalars, statements, transform


def _grows_with(mask: Index, name: str) -> bool:
    slope = ix.slope(mask, name)
    return slope is not None and ix.nonnegative(slope)


def _masks(block: Block, last: Mapping[str, Index]) -> dict[Index, tuple[Index, Index]]:
    """Each mask that is monotonic in the loops around it, with its first and its last value."""
    found: dict[Index, tuple[Index, Index]] = {}
    for statement in block:
        if isinstance(statement, For) and statement.binding != "serial":
            found |= _masks(statement.body, {**last, statement.name: statement.extent - 1})
        elif isinstance(statement, If):
            for mask in statement.conditions:
                if all(_grows_with(mask, name) for name in last):
                    found[mask] = ix.substitute(mask, dict.fromkeys(last, 0)), ix.substitute(mask, last)
            found |= _masks(statement.body, last)
    return found


def _without(block: Block, masks: Mapping[Index, object]) -> Block:
    def rule(statement: Statement) -> Sequence[Statement]:
        if not isinstance(statement, If) or not statement.conditions:
            return [statement]
        left = tuple(mask for mask in statement.conditions if mask not in masks)
        return [replace(statement, conditions=left)] if left else statement.body

    return transform(block, rule)


def _exchanges(statement: Statement) -> bool:
    return isinstance(statement, Barrier) or any(node.op == "shuffle" for node in toposort(scalars(statement)))


def _peel_loop(statement: Statement) -> Sequence[Statement]:
    if (
        not isinstance(statement, For)
        or statement.binding != "serial"
        or any(map(_exchanges, statements(statement.body)))
    ):
        return [statement]
    masks = {mask: ends for mask, ends in _masks(statement.body, {}).items() if _grows_with(mask, statement.name)}
    if not masks:
        return [statement]
    some, full = (ix.conditions(ends) for ends in zip(*masks.values(), strict=True))
    fast = replace(statement, body=_without(statement.body, masks), until=full)
    if any(isinstance(inner, For) and inner.shared for inner in statements((statement,))):
        return [fast, replace(statement, resumes=True)]  # one stage's mask does not end the others' work
    return [fast] if some == full else [fast, replace(statement, until=some, resumes=True)]


def _splits_vectors(block: Block) -> bool:
    return any(isinstance(s, For) and s.binding == "vector" and isinstance(s.body[0], If) for s in statements(block))


def _forbids_choice(statement: Statement) -> bool:
    """Threads that exchange values must take one path, and serial loops are peeled instead."""
    return _exchanges(statement) or (isinstance(statement, For) and statement.binding == "serial")


def peel_tails(program: Program) -> Program:
    """A serial loop runs unmasked for as long as it can. A thread with no such loop chooses as a whole."""
    body = program.body
    if any(map(_forbids_choice, statements(body))):
        return replace(program, body=transform(body, _peel_loop))
    if not _splits_vectors(body) or not (masks := _masks(body, {})):
        return program
    full = ix.conditions(last for _, last in masks.values())
    return replace(program, body=(If(full, _without(body, masks), body),))
