"""A block or a warp that lies within one piece of a concatenation runs a version of the kernel for just that piece.

Otherwise every thread would compute all the pieces, and then choose one.
"""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import constant, cost, is_map, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Check, Node
from fusewright.ir.scalars import Holds, Read
from fusewright.kernel import ir
from fusewright.kernel.ir import Block, If, Program
from fusewright.schedule.nest import BLOCKS, THREADS

#: A choice between pieces is worth a second version if they take this many instructions.
_LEAST_COST = 16
_MOST_SWITCHES = 2


def _is_uniform(condition: Index, program: Program) -> bool:
    """Whether it is the same for a whole block or, where no threads wait for each other, for a whole warp."""
    names, warp_size = ix.variables(condition), program.target.warp_size
    warps, rest = divmod(ix.content(program.parallel.get("thread.x", 1)), warp_size)
    if names <= {*BLOCKS.values()}:
        return bool(names)
    if rest or not names <= {*BLOCKS.values(), *THREADS.values()} or ir.exchanges(program.body):
        return False
    thread = ix.variable("warp", warps) * warp_size + ix.variable("lane", warp_size)
    return "lane" not in ix.names(*ix.conditions([ix.substitute(condition, {THREADS["thread.x"]: thread})]))


def _switch(block: Block, program: Program) -> Index | None:
    """A uniform condition that chooses between expensive values."""
    for node in ir.scalars_in(block):
        if is_map(node, "where") and isinstance(test := node.args[0], Holds) and not test.args:
            uniform = [x for x in test.conditions if _is_uniform(x, program)]
            below = toposort(node.args[1:]) if uniform else ()
            if sum(map(cost, below)) >= _LEAST_COST and not any(isinstance(x, Check) for x in below):
                return uniform[0]
    return None


def _given(block: Block, fact: Index) -> Block:
    """The block, simplified for the case that `fact` is below 0."""
    true, false = constant(True, dt.bool_), constant(False, dt.bool_)

    def undecided(conditions: tuple[Index, ...]) -> tuple[Index, ...] | None:
        """None if one of them fails."""
        if any(ix.nonnegative(x + fact + 1) for x in conditions):
            return None
        return tuple(x for x in conditions if not ix.nonnegative(fact - x))

    def rule(node: Node) -> Node:
        if isinstance(node, Holds):
            left = undecided(node.conditions)
            return false if left is None else Holds(node.args, (), node.dtype, left) if left else true
        if isinstance(node, Read) and node.when and (left := undecided(node.when)) is not None:
            return Read(node.args, (), node.dtype, node.source, node.at, left)
        if is_map(node, "where") and node.args[0] in (true, false):
            return node.args[1 if node.args[0] is true else 2]
        return node

    return ir.rewrite_scalars(block, rule)


def _unswitched(block: Block, program: Program, switches: int) -> Block:
    condition = _switch(block, program) if switches else None
    if condition is None:
        return block
    sides = (_unswitched(_given(block, fact), program, switches - 1) for fact in (condition, -1 - condition))
    return (If((condition,), *sides),)


def unswitch_blocks(program: Program) -> Program:
    return replace(program, body=_unswitched(program.body, program, _MOST_SWITCHES))
