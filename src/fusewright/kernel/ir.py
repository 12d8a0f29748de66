"""The loop IR: statements over the scalars of `schedule.inline`, whose reads now have one flat address.

A read of another block's shared memory has that block's place in the cluster as a second index.
Lowering adds two scalars: "shuffle" (its argument in the lane whose number differs in bit `attr`) and
"round" (its float32 argument rounded to the dtype `attr`, as a float32).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import rewrite, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read, Shuffle
from fusewright.ir.target import Target
from fusewright.schedule.inline import map_indices, own_indices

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
class Store:
    dest: Node  # a read of the element to write
    value: Node
    predicate: Node | None = None
    atomic: str = ""  # "max" or "add", to combine with what is there


@dataclass(frozen=True)
class Move:
    """One wide access: `count` elements between memory and registers. A store may round them to a narrow float.

    One from global to shared memory is finished only by the next barrier.
    """

    dest: Node
    source: Node
    count: int


class Window(NamedTuple):
    """The lanes from the greatest of the starts, and before the least of the ends."""

    starts: tuple[Index, ...]
    ends: tuple[Index, ...]


@dataclass(frozen=True)
class Transfer(Move):
    """A CPU's move, by the helper that `how` names. With `live`, only those of its elements exist."""

    how: str
    live: Window | None = None


@dataclass(frozen=True)
class Prefetch:
    """Starts to bring an element into the cache."""

    source: Node


@dataclass(frozen=True)
class Barrier:
    """Waits for the block's threads, or the cluster's. Unless it `publishes`, it need not wait for their stores."""

    cluster: bool = False
    publishes: bool = True


Statement: TypeAlias = For | If | Store | Move | Prefetch | Barrier


@dataclass(frozen=True)
class Program:
    """What each thread of each block runs."""

    body: Block
    parallel: Mapping[str, Index]
    target: Target
    wide_index: bool
    contended: Mapping[str, str]
    usual_blocks: int | None = None


def element(buffer: Buffer, address: Index, when: tuple[Index, ...] = ()) -> Node:
    return Read((), (), buffer.dtype, buffer, (address,), when)


def private_lanes(number: int, loop: For, dtype: DType) -> Node:
    """An element for each lane of a vector loop, in a buffer of their own."""
    buffer = Buffer(f"lanes{number}", dtype, (loop.extent,), (1,), space="local")
    return element(buffer, ix.variable(loop.name, loop.extent))


def at_lane(read: Node, loop: For, lane: int) -> Node:
    return map_indices(read, lambda index: ix.substitute(index, {loop.name: lane}))


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, at any depth."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body + (statement.orelse if isinstance(statement, If) else ()))


def scalars(statement: Statement) -> tuple[Node, ...]:
    match statement:
        case Store(dest, value, predicate):
            return (dest, value) if predicate is None else (dest, value, predicate)
        case Move(dest, source):
            return dest, source
        case Prefetch(source):
            return (source,)
    return ()


def is_on_chip(read: Node) -> bool:
    """Whether every step has an element there, masked or not."""
    buffer, (address, *remote), _ = read.attr
    inside = ix.nonnegative(address) and ix.nonnegative(buffer.size - 1 - address)
    return buffer.space != "global" and not remote and not read.args and inside


def varying(roots: Sequence[Node], name: str) -> set[Node]:
    """The scalars on the way to the roots that depend on a loop's variable."""
    found: set[Node] = set()
    for node in toposort(roots):
        if name in ix.names(*own_indices(node)) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def exchanges(block: Block) -> bool:
    """Whether threads wait for each other in it."""
    every = list(statements(block))
    values = toposort(node for statement in every for node in scalars(statement))
    return any(isinstance(statement, Barrier) for statement in every) or any(
        isinstance(node, Shuffle) for node in values
    )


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
            case Store(dest, value, predicate, atomic):
                return [Store(new[dest], new[value], predicate and new[predicate], atomic)]
            case Move(dest, source):
                return [replace(statement, dest=new[dest], source=new[source])]
            case Prefetch(source):
                return [Prefetch(new[source])]
        return [statement]

    return transform(block, rebuilt)


def substituted(block: Block, values: Mapping[str, Index]) -> Block:
    """With values in place of some of the variables from outside it."""

    def masks(old: Sequence[Index]) -> tuple[Index, ...]:
        return ix.conditions(ix.substitute(mask, values) for mask in old)

    def rule(statement: Statement) -> Sequence[Statement]:
        if isinstance(statement, If):
            left = masks(statement.conditions)
            return statement.body if statement.conditions and not left else [replace(statement, conditions=left)]
        return [replace(statement, until=masks(statement.until)) if isinstance(statement, For) else statement]

    return transform(rewrite_scalars(block, lambda node: map_indices(node, lambda x: ix.substitute(x, values))), rule)
