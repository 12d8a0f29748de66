"""On a GPU, a branch around each unrolled step makes it wait for the one before. So masked steps compute too."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import dense_strides
from fusewright.ir.graph import rewrite, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Check, Node
from fusewright.ir.scalars import Holds, Read
from fusewright.kernel.ir import Block, For, If, Program, Statement, Store, is_on_chip
from fusewright.ops.pointwise import mapped


def _masked(store: Store, masks: tuple[Index, ...]) -> Store | None:
    """The store with masks on just its accesses to memory, and on what it adds to a total."""
    nodes, buffer = toposort([store.value, store.dest]), store.dest.source
    if store.predicate or store.atomic or store.dest.args or any(isinstance(node, Check) for node in nodes):
        return None

    def guarded(node: Node) -> Node:
        if not isinstance(node, Read) or is_on_chip(node):
            return node
        return Read(node.args, (), node.dtype, node.source, node.at, ix.conditions(node.when + masks))

    value, holds = rewrite([store.value], guarded)[store.value], Holds((), (), dt.bool_, masks)
    if not is_on_chip(store.dest) or buffer.strides != dense_strides(buffer.shape):
        return Store(store.dest, value, holds)
    accumulates = store.dest in toposort([store.value])
    return Store(store.dest, mapped("where", holds, value, store.dest) if accumulates else value)


def _flattened(block: Block, masks: tuple[Index, ...]) -> Block | None:
    """Unrolled loops around masked stores, if that is all there is."""
    found: list[Statement] = []
    for statement in block:
        inner: Block | None = None
        if isinstance(statement, For) and statement.binding == "unroll":
            body = _flattened(statement.body, masks)
            inner = body and (replace(statement, body=body),)
        elif isinstance(statement, If) and statement.conditions and not statement.orelse:
            inner = _flattened(statement.body, masks + statement.conditions)
        elif isinstance(statement, Store) and (store := _masked(statement, masks) if masks else statement):
            inner = (store,)
        if inner is None:
            return None
        found += inner
    return tuple(found)


def _without_branches(block: Block) -> Block:
    found: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and (flat := _flattened((statement,), ())):
            found += flat
        elif isinstance(statement, If):
            found.append(If(statement.conditions, *map(_without_branches, (statement.body, statement.orelse))))
        else:
            found.append(
                replace(statement, body=_without_branches(statement.body)) if isinstance(statement, For) else statement
            )
    return tuple(found)


def remove_branches(program: Program) -> Program:
    return replace(program, body=_without_branches(program.body))
