"""With PDL, a kernel may start while earlier ones run. This pass places its wait for them.

A kernel that loads or launches its dependents before its wait takes a flag. The planner sets it where it has proved
that safe. Without it the kernel waits before anything else.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import Buffer
from fusewright.ir.scalars import Variable
from fusewright.kernel import ir, logic
from fusewright.kernel.intrinsics import PREFETCH_ANYWHERE, Call
from fusewright.kernel.ir import STARTS_EARLY, Block, LaunchDependents, Program, Statement, WaitForEarlier
from fusewright.kernel.tma import TensorCopy


def _contains(block: Block, kind: type[Statement]) -> bool:
    return any(isinstance(statement, kind) for statement in ir.statements(block))


def _before_wait(block: Block) -> tuple[Block, bool]:
    """The statements that may run before the block's wait, and whether every path through the block has one."""
    found: list[Statement] = []
    for statement in block:
        if isinstance(statement, WaitForEarlier):
            return tuple(found), True
        if not isinstance(statement, ir.Branch | ir.If):
            found.append(statement)
            continue
        (body, body_waits), (orelse, orelse_waits) = _before_wait(statement.body), _before_wait(statement.orelse)
        found.append(replace(statement, body=body, orelse=orelse))
        is_scope = isinstance(statement, ir.If) and not statement.conditions
        if body_waits and (orelse_waits or is_scope):
            return tuple(found), True
    return tuple(found), False


def _accessed(block: Block) -> Iterator[Buffer]:
    """The arrays in global memory that the block loads or stores. A prefetch is always safe, and does not count."""
    for statement in ir.statements(block):
        roots = ir.scalars(statement)
        if isinstance(statement, Call) and statement.intrinsic is PREFETCH_ANYWHERE:
            roots = list(roots[0].args)
        yield from (read.source for read in ir.reads_in(roots) if read.source.space == "global")
        if isinstance(statement, TensorCopy):
            yield from (tensor_map.buffer for tensor_map in statement.tensor_maps)


def place_wait(program: Program) -> Program:
    """A kernel that has no wait afterwards is launched without PDL."""
    body = program.body
    is_persistent = program.is_template and program.resident is None
    if not program.target.has_pdl or (is_persistent and not _contains(body, WaitForEarlier)):
        return program
    if program.scratch:  # it follows a memset, which PDL cannot overlap
        return replace(program, body=ir.transform(body, lambda x: () if isinstance(x, WaitForEarlier) else (x,)))
    if not _contains(body, WaitForEarlier):
        body = (LaunchDependents(), WaitForEarlier(), *body) if program.launches_next else (WaitForEarlier(), *body)
    early, always_waits = _before_wait(body)
    assert always_waits, "a path through the kernel has no wait for earlier kernels"
    buffers = tuple(dict.fromkeys(_accessed(early)))
    if not buffers and not _contains(early, LaunchDependents):
        return replace(program, body=body)
    waits_first = ir.Branch(logic.negated(Variable((), (), dt.bool_, STARTS_EARLY)), (WaitForEarlier(),))
    return replace(program, body=(waits_first, *body), early_loads=buffers)
