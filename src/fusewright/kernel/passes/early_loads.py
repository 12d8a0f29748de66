"""With PDL, a kernel may start while earlier ones run. This pass places its wait for them.

A kernel that loads or launches its dependents before its wait takes a flag. The planner sets it where it has proved
that safe. Without it the kernel only prefetches those loads, which is always safe, and waits before anything else.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read, Variable
from fusewright.kernel import ir, logic
from fusewright.kernel.intrinsics import PREFETCH_ANYWHERE, Call
from fusewright.kernel.ir import STARTS_EARLY, Block, Element, LaunchDependents, Program, Statement, WaitForEarlier
from fusewright.kernel.tma import TensorCopy
from fusewright.schedule.inline import own_indices
from fusewright.schedule.nest import PARALLEL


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


def _accesses(statement: Statement) -> list[Element]:
    """The elements of global memory that the statement itself loads or stores."""
    roots = ir.scalars(statement)
    if isinstance(statement, Call) and statement.intrinsic is PREFETCH_ANYWHERE:
        roots = list(roots[0].args)
    return [read for read in ir.reads_in(roots) if read.source.space == "global"]


def _buffers(block: Block) -> Iterator[Buffer]:
    for statement in ir.statements(block):
        yield from (read.source for read in _accesses(statement))
        if isinstance(statement, TensorCopy):
            yield from (tensor_map.buffer for tensor_map in statement.tensor_maps)


def _is_known(root: Node, unknown: set[str]) -> bool:
    """Whether a scalar depends on no memory, and on none of these variables."""
    return not any(
        isinstance(node, Read)
        or (isinstance(node, Variable) and node.name in unknown)
        or not unknown.isdisjoint(ix.names(*own_indices(node)))
        for node in toposort([root])
    )


def _prefetches(block: Block, unknown: set[str]) -> Iterator[Statement]:
    """The block's integer arithmetic, branches and unrolled loops, with a prefetch for each load that they locate.

    `unknown` gains the variables that are left out.
    """
    for statement in block:
        is_known = all(_is_known(scalar, unknown) for scalar in ir.scalars(statement))
        match statement:
            case ir.Let(name) | ir.Assign(name) if is_known and name not in unknown:
                yield statement
            case ir.Evaluate() if is_known:
                yield statement
            case ir.For(extent=int(), binding="unroll" | "vector", until=(), resumes=False):
                if body := tuple(_prefetches(statement.body, unknown)):
                    yield replace(statement, body=body)
            case ir.Branch() | ir.If() if is_known and unknown.isdisjoint(ix.names(*_masks(statement))):
                body, orelse = (tuple(_prefetches(side, unknown)) for side in (statement.body, statement.orelse))
                if body or orelse:
                    yield replace(statement, body=body, orelse=orelse)
            case Call(intrinsic, (Read() as read,)) if intrinsic is PREFETCH_ANYWHERE:
                yield from _prefetch(read, unknown)
            case _:
                dest = statement.dest if isinstance(statement, ir.Store | ir.Move) else None
                for read in (read for read in _accesses(statement) if read is not dest):
                    yield from _prefetch(read, unknown)
                if isinstance(statement, ir.Let | ir.Assign):
                    unknown.add(statement.name)
                elif isinstance(statement, ir.Evaluate):
                    unknown.update(statement.names)


def _masks(statement: ir.Branch | ir.If) -> tuple[Index, ...]:
    return statement.conditions if isinstance(statement, ir.If) else ()


def _prefetch(read: Element, unknown: set[str]) -> Iterator[Statement]:
    if not read.args and unknown.isdisjoint(ix.names(*read.at, *read.when)):
        request = Call(PREFETCH_ANYWHERE, (read.source[read.at[0]],))
        yield ir.If(read.when, (request,)) if read.when else request


def _without_waits(statement: Statement) -> Block:
    return () if isinstance(statement, WaitForEarlier) else (statement,)


def _is_in_first_wave(program: Program) -> Node:
    """Whether the block can start before earlier kernels end. For later blocks, a prefetch only delays the load."""
    clusters = program.target.sm_count * (program.resident or 1) // ix.content(program.parallel.get("cluster", 1))
    return logic.less(ix.open_variable(PARALLEL["block.x"]), clusters)


def with_wait(program: Program) -> Program:
    """Starts the kernel with its wait. If it launches the next, whose loads delay its own, it prefetches first."""
    if not program.target.has_pdl:
        return program
    prefetches = (ir.If((), tuple(_prefetches(program.body, set()))),) if program.launches_next else ()
    return replace(program, body=(*prefetches, WaitForEarlier(), *program.body))


def place_wait(program: Program) -> Program:
    """A kernel that has no wait afterwards is launched without PDL."""
    body = program.body
    has_wait = any(isinstance(statement, WaitForEarlier) for statement in ir.statements(body))
    is_persistent = program.is_template and program.resident is None
    # A kernel with a scratch buffer follows a memset, which PDL cannot overlap.
    if not program.target.has_pdl or program.scratch or (is_persistent and not has_wait):
        return replace(program, body=ir.transform(body, _without_waits) if has_wait else body)
    if not has_wait:
        body = with_wait(program).body
        body = (LaunchDependents(), *body) if program.launches_next else body
    early, always_waits = _before_wait(body)
    assert always_waits, "a path through the kernel has no wait for earlier kernels"
    buffers = tuple(dict.fromkeys(_buffers(early)))
    if not buffers and not any(isinstance(statement, LaunchDependents) for statement in ir.statements(early)):
        return replace(program, body=body)
    waits_first = logic.negated(Variable((), (), dt.bool_, STARTS_EARLY))
    prefetches = [ir.Branch(_is_in_first_wave(program), tuple(_prefetches(early, set())))] if buffers else []
    first = ir.Branch(waits_first, (*prefetches, WaitForEarlier()))
    return replace(program, body=(first, *body), early_loads=buffers)
