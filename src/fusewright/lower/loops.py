"""The loop IR: statements over the scalars of `schedule.inline`, whose reads now have one flat address.

A read of another block's shared memory has that block's place in the cluster as a second index.
Lowering adds two scalars: "shuffle" (its argument in the lane whose number differs in bit `attr`) and
"round" (its float32 argument rounded to the dtype `attr`, as a float32).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Node, rewrite
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.schedule.inline import Access

Block: TypeAlias = "tuple[Statement, ...]"


@dataclass(frozen=True)
class For:
    """Runs while each of `until` is below 0. With `resumes`, it goes on from where the last loop stopped.

    A `shared` loop holds several stages, and every thread takes all its steps.
    """

    name: str
    extent: Index
    binding: str
    body: Block
    until: tuple[Index, ...] = ()
    resumes: bool = False
    shared: bool = False


@dataclass(frozen=True)
class If:
    conditions: tuple[Index, ...]  # each must be below 0
    body: Block
    orelse: Block = ()


@dataclass(frozen=True)
class Let:
    """Computes scalars here, once, for the rest of the block."""

    values: tuple[Node, ...]


@dataclass(frozen=True)
class Store:
    dest: Node  # a read of the element to write
    value: Node
    predicate: Node | None = None
    atomic: str = ""  # "max" or "add", to combine with what is there


@dataclass(frozen=True)
class Move:
    """One wide access: `count` elements between memory and registers."""

    dest: Node
    source: Node
    count: int


@dataclass(frozen=True)
class Barrier:
    """Waits for the block's threads, or the cluster's."""

    cluster: bool = False


Statement: TypeAlias = For | If | Let | Store | Move | Barrier


@dataclass(frozen=True)
class Program:
    """What each thread of each block runs."""

    body: Block
    parallel: Mapping[str, Index]
    target: Target
    wide_index: bool
    contended: Mapping[str, str]


def element(buffer: Buffer, address: Index, when: tuple[Index, ...] = ()) -> Node:
    return Node("read", (), (), buffer.dtype, Access(buffer, (address,), when))


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, at any depth."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body + (statement.orelse if isinstance(statement, If) else ()))


def scalars(statement: Statement) -> tuple[Node, ...]:
    match statement:
        case Let(values):
            return values
        case Store(dest, value, predicate):
            return (dest, value) if predicate is None else (dest, value, predicate)
        case Move(dest, source):
            return dest, source
    return ()


def transform(block: Block, rule: Callable[[Statement], Sequence[Statement]]) -> Block:
    """Rebuild from the inside out; `rule` gives the statements that replace each one."""
    rebuilt: list[Statement] = []
    for statement in block:
        if isinstance(statement, For | If):
            statement = replace(statement, body=transform(statement.body, rule))
        if isinstance(statement, If):
            statement = replace(statement, orelse=transform(statement.orelse, rule))
        rebuilt.extend(rule(statement))
    return tuple(rebuilt)


def rewrite_scalars(block: Block, rule: Callable[[Node], Node]) -> Block:
    new = rewrite([node for statement in statements(block) for node in scalars(statement)], rule)

    def rebuilt(statement: Statement) -> Sequence[Statement]:
        match statement:
            case Let(values):
                return [Let(tuple(new[value] for value in values))]
            case Store(dest, value, predicate, atomic):
                return [Store(new[dest], new[value], predicate and new[predicate], atomic)]
            case Move(dest, source, count):
                return [Move(new[dest], new[source], count)]
        return [statement]

    return transform(block, rebuilt)
