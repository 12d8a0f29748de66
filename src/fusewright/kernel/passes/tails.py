"""Give the full tiles a version without masks, and leave the masks to the ragged end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.kernel.ir import Block, For, If, Program, Statement, exchanges, statements, substituted, transform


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


def without_masks(block: Block, masks: Mapping[Index, object]) -> Block:
    def rule(statement: Statement) -> Sequence[Statement]:
        if not isinstance(statement, If) or not statement.conditions:
            return [statement]
        left = tuple(mask for mask in statement.conditions if mask not in masks)
        return [replace(statement, conditions=left)] if left else statement.body

    return transform(block, rule)


def _is_serial(statement: Statement) -> TypeGuard[For]:
    return isinstance(statement, For) and statement.binding == "serial"


def _starts_late(loop: Statement) -> bool:
    """Whether it is a vector loop whose first lanes may be masked, and so in any step of the loops around it."""
    match loop:
        case For(name, binding="vector", body=(If(masks, _, ()),)):
            slopes = [ix.slope(mask, name) for mask in masks]
            return -1 in slopes and set(slopes) <= {-1, 1}
    return False


def _at_an_end(masks: Sequence[Index], loop: For, is_worst: bool) -> tuple[Index, ...]:
    """Each mask in the step of the loop in which it is the least likely to hold, or else the most likely."""
    steps = (loop.extent - 1 if _grows_with(mask, loop.name) == is_worst else 0 for mask in masks)
    return ix.conditions(ix.substitute(mask, {loop.name: step}) for mask, step in zip(masks, steps, strict=True))


def _by_vector(loop: Statement) -> Sequence[Statement]:
    if not isinstance(loop, For) or not isinstance(lanes := loop.body[0], If) or not _starts_late(loop):
        return [loop]
    every, some = (_at_an_end(lanes.conditions, loop, is_worst) for is_worst in (True, False))
    return [If(every, (replace(loop, body=lanes.body),), (If(some, (loop,)),))]


def _by_step(loop: Statement) -> Sequence[Statement]:
    """Unrolled vectors that are all whole take one branch together, so that none waits for the one before it."""
    match loop:
        case For(name, binding="unroll", body=(If(masks, whole, (_,)),)) if masks:
            if all(isinstance(ix.slope(mask, name), int) for mask in masks):
                return [If(_at_an_end(masks, loop, is_worst=True), (replace(loop, body=whole),), (loop,))]
    return [loop]


def _peel_loop(statement: Statement) -> Sequence[Statement]:
    if not _is_serial(statement) or exchanges(statement.body):
        return [statement]
    if statement.shared and any(map(_is_serial, statements(statement.body))):
        return [statement]  # a mask around whole loops costs nothing
    masks = {mask: ends for mask, ends in _masks(statement.body, {}).items() if _grows_with(mask, statement.name)}
    if not masks:
        return [statement]
    some, full = (ix.conditions(ends) for ends in zip(*masks.values(), strict=True))
    fast = replace(statement, body=without_masks(statement.body, masks), until=full)
    last = statement.extent - 1
    if isinstance(last, int) and not ix.conditions(ix.substitute(mask, {statement.name: last - 1}) for mask in full):
        # The last step stays a loop, or the loops around it would take its masks for those of every step.
        end = replace(statement, extent=1, body=substituted(statement.body, {statement.name: last}))
        return [replace(fast, extent=last, until=()), end]
    if any(isinstance(inner, For) and inner.shared for inner in statements((statement,))):
        return [fast, replace(statement, resumes=True)]  # one stage's mask does not end the others' work
    return [fast] if some == full else [fast, replace(statement, until=some, resumes=True)]


def _step_masks(block: Block, *bindings: str) -> set[Index]:
    lanes = (loop.body[0] for loop in statements(block) if isinstance(loop, For) and loop.binding in bindings)
    return {mask for first in lanes if isinstance(first, If) for mask in first.conditions}


def _chosen(block: Block, every: bool) -> Block:
    """Two versions, if masks split its vectors. The one lacks those masks.

    With `every`, it lacks them all, so that unrolled steps can share their work too.
    """
    lanes = _step_masks(block, "vector", *["unroll"] * every)
    masks = {mask: last for mask, (_, last) in _masks(block, {}).items() if every or mask in lanes} if lanes else {}
    return (If(ix.conditions(masks.values()), without_masks(block, masks), block),) if masks else block


def _may_choose(block: Block) -> bool:
    """Threads that exchange values must take one path, and serial loops are peeled instead."""
    return not exchanges(block) and not any(map(_is_serial, statements(block)))


def peel_tails(program: Program) -> Program:
    """A serial loop runs unmasked for as long as it can. Elsewhere a thread chooses, as a whole or for each stage.

    Where rows start inside a vector, it chooses for each vector.
    """
    if any(map(_starts_late, statements(program.body))):
        return replace(program, body=transform(transform(program.body, _by_vector), _by_step))
    if _may_choose(program.body):
        return replace(program, body=_chosen(program.body, every=True))
    parts = (_chosen((s,), every=False) if _may_choose((s,)) else transform((s,), _peel_loop) for s in program.body)
    return replace(program, body=tuple(statement for part in parts for statement in part))
