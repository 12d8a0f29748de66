"""The kernel IR: the statements that each thread runs, over the scalars of `ir.scalars`.

A `Read` has one flat address here. A read of another block's shared memory has that block's rank as a second index.
Schedules are lowered to these statements, and templates build them with `kernel.builder`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import rewrite, rewritten, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read, Shuffle
from fusewright.ir.target import Target
from fusewright.schedule.inline import map_indices, own_indices

Block: TypeAlias = "tuple[Statement, ...]"
#: An element of a buffer, as a value, as the destination of a store, or as an address.
Element: TypeAlias = Read[Buffer]
#: The name of the argument that says whether a launch may load before its wait for earlier kernels.
STARTS_EARLY = "starts_early"


@dataclass(frozen=True)
class Statement:
    """A statement of a kernel. The functions below find its scalars and blocks by its fields' annotations."""


@dataclass(frozen=True)
class For(Statement):
    """A counted loop, whose binding is "serial", "unroll", "vector" or "simd".

    It stops early unless each of `until` holds. With `resumes`, it goes on from where the loop before it stopped. A
    `shared` loop holds several stages, and every thread takes all of its steps. A serial loop is unrolled by `factor`.
    """

    name: str
    extent: Index
    binding: str
    body: Block
    until: tuple[Index, ...] = ()
    resumes: bool = False
    shared: bool = False
    factor: int = 1


@dataclass(frozen=True)
class If(Statement):
    """A mask, which passes may move or remove. With no conditions, it is only a scope."""

    conditions: tuple[Index, ...]  # each must be below 0
    body: Block
    orelse: Block = ()


@dataclass(frozen=True)
class Branch(Statement):
    """Control flow on a boolean scalar. Unlike a mask, passes leave it where it is."""

    test: Node
    body: Block
    orelse: Block = ()


@dataclass(frozen=True)
class While(Statement):
    test: Node
    body: Block


@dataclass(frozen=True)
class Break(Statement):
    """Leaves the innermost loop."""


@dataclass(frozen=True)
class Outlined(Statement):
    """A block that the compiler must not inline, since the unrolled loops around it would multiply its size."""

    body: Block


@dataclass(frozen=True)
class Let(Statement):
    """Defines an integer variable for the rest of the block, which indices may then use."""

    name: str
    value: Node
    is_mutable: bool = False


@dataclass(frozen=True)
class Assign(Statement):
    name: str
    value: Node


@dataclass(frozen=True)
class Evaluate(Statement):
    """Computes several scalars together, so that what they share is computed once. `Variable` nodes then read them."""

    names: tuple[str, ...]
    values: tuple[Node, ...]


@dataclass(frozen=True)
class Declare(Statement):
    """Gives a private buffer the scope of this block. One that is not declared lasts for the whole kernel."""

    buffer: Buffer


@dataclass(frozen=True)
class Store(Statement):
    dest: Element
    value: Node
    predicate: Node | None = None
    atomic: str = ""  # "max" or "add", to combine with what is there


@dataclass(frozen=True)
class Move(Statement):
    """One vectorised access of `count` elements. It may round float32 registers to a narrow float.

    A move from global to shared memory is asynchronous, and is complete only after the next barrier.
    """

    dest: Element
    source: Element
    count: int


@dataclass(frozen=True)
class Prefetch(Statement):
    """Starts to bring an element into the cache."""

    source: Element


@dataclass(frozen=True)
class Barrier(Statement):
    """Waits for the block's threads, or the cluster's. Unless it `publishes`, it need not wait for their stores."""

    cluster: bool = False
    publishes: bool = True


@dataclass(frozen=True)
class WaitForEarlier(Statement):
    """With PDL, waits until the stream's earlier kernels have ended and their stores can be seen."""


@dataclass(frozen=True)
class LaunchDependents(Statement):
    """With PDL, the next kernel may start once every block has come here or has ended."""


@dataclass(frozen=True)
class Program:
    """What each thread of each block runs.

    A template places its own barriers, masks and prefetches, so the passes that would do so leave it alone. Its
    `parameters` are symbols whose values the host computes. With a `failure_flag`, a failed check is stored there for
    a second kernel to report. An SM must have the registers for `resident` of its blocks, and None means that each
    block is persistent, and has an SM to itself.
    """

    body: Block
    parallel: Mapping[str, Index]
    target: Target
    wide_index: bool
    contended: Mapping[str, str] = field(default_factory=dict)
    usual_blocks: int | None = None
    is_template: bool = False
    parameters: Mapping[str, Index] = field(default_factory=dict)
    failure_flag: Element | None = None
    resident: int | None = None
    scratch: Buffer | None = None  # global memory that the host zeroes before the launch
    launches_next: bool = False  # with PDL, whether a scheduled kernel lets the next one start at once
    early_loads: tuple[Buffer, ...] | None = None  # as in `KernelCode`


def private_lanes(name: str, loop: For, dtype: DType) -> Element:
    """An element for each lane of a vector loop, in a buffer of their own."""
    return Buffer(name, dtype, (loop.extent,), (1,), space="local")[ix.variable(loop.name, loop.extent)]


def read_at(read: Element, values: Mapping[str, Index]) -> Element:
    """The same read, with values in place of some of its variables."""
    at = tuple(ix.substitute(index, values) for index in read.at)
    when = ix.conditions(ix.substitute(condition, values) for condition in read.when)
    return Read(read.args, (), read.dtype, read.source, at, when)


def _substitution(values: Mapping[str, Index]) -> Callable[[Node], Node]:
    return lambda node: map_indices(node, lambda index: ix.substitute(index, values))


def scalars_at(roots: Sequence[Node], values: Mapping[str, Index]) -> list[Node]:
    """The scalars, with values in place of some of their variables."""
    return rewritten(roots, _substitution(values))


def reads_in(roots: Iterable[Node]) -> list[Element]:
    return [node for node in toposort(roots) if isinstance(node, Read)]


_FIELDS: dict[tuple[type, tuple[str, ...]], list[str]] = {}


def _fields(statement: Statement, *annotations: str) -> list[str]:
    if (key := (type(statement), annotations)) not in _FIELDS:
        _FIELDS[key] = [one.name for one in dataclasses.fields(statement) if one.type in annotations]
    return _FIELDS[key]


def _scalar_fields(statement: Statement) -> list[str]:
    return _fields(statement, "Node", "Element", "Node | None", "tuple[Node, ...]")


def blocks(statement: Statement) -> list[Block]:
    return [getattr(statement, name) for name in _fields(statement, "Block")]


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, at any depth."""
    for statement in block:
        yield statement
        for inner in blocks(statement):
            yield from statements(inner)


def scalars(statement: Statement) -> list[Node]:
    """The statement's own scalars, in the order of its fields."""
    found: list[Node] = []
    for name in _scalar_fields(statement):
        value = getattr(statement, name)
        if value is not None:
            found += value if isinstance(value, tuple) else (value,)
    return found


def scalars_in(block: Block) -> list[Node]:
    """Every scalar that the block computes, arguments first."""
    return toposort(node for statement in statements(block) for node in scalars(statement))


def is_on_chip(read: Element) -> bool:
    """Whether every step has an element there, masked or not."""
    address, *remote = read.at
    inside = ix.nonnegative(address) and ix.nonnegative(read.source.size - 1 - address)
    return read.source.space != "global" and not remote and not read.args and inside


def varying(roots: Sequence[Node], name: str) -> set[Node]:
    """The scalars on the way to the roots that depend on a variable."""
    found: set[Node] = set()
    for node in toposort(roots):
        if name in ix.names(*own_indices(node)) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def exchanges(block: Block) -> bool:
    """Whether threads wait for each other in it."""
    has_barrier = any(isinstance(statement, Barrier) for statement in statements(block))
    return has_barrier or any(isinstance(node, Shuffle) for node in scalars_in(block))


def transform(block: Block, rule: Callable[[Statement], Sequence[Statement]]) -> Block:
    """Rebuilds a block from the inside out. `rule` gives the statements that replace each one."""
    rebuilt: list[Statement] = []
    for statement in block:
        inner = {name: transform(getattr(statement, name), rule) for name in _fields(statement, "Block")}
        rebuilt.extend(rule(replace(statement, **inner) if inner else statement))
    return tuple(rebuilt)


def rewrite_scalars(block: Block, rule: Callable[[Node], Node]) -> Block:
    new = rewrite([node for statement in statements(block) for node in scalars(statement)], rule)

    if all(old is node for old, node in new.items()):
        return block

    def rebuilt(statement: Statement) -> Sequence[Statement]:
        changes = {}
        for name in _scalar_fields(statement):
            if (old := getattr(statement, name)) is not None:
                changes[name] = tuple(new[node] for node in old) if isinstance(old, tuple) else new[old]
        return [replace(statement, **changes) if changes else statement]

    return transform(block, rebuilt)


def substituted(block: Block, values: Mapping[str, Index]) -> Block:
    """The block with values in place of some of the variables from outside it."""

    def masks(old: Sequence[Index]) -> tuple[Index, ...]:
        return ix.conditions(ix.substitute(mask, values) for mask in old)

    def rule(statement: Statement) -> Sequence[Statement]:
        if isinstance(statement, If):
            left = masks(statement.conditions)
            return statement.body if statement.conditions and not left else [replace(statement, conditions=left)]
        return [replace(statement, until=masks(statement.until)) if isinstance(statement, For) else statement]

    return transform(rewrite_scalars(block, _substitution(values)), rule)
