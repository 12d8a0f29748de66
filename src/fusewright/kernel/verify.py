"""The invariants of the kernel IR. Tests check them after each pass."""

from __future__ import annotations

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Anchor, Elementwise, Gather, Input, Iota, Node, Pad, View
from fusewright.ir.scalars import Bind, Read, Variable
from fusewright.kernel import ir
from fusewright.kernel.intrinsics import Apply, Call
from fusewright.kernel.layout import SharedTile
from fusewright.kernel.mma import Mma
from fusewright.schedule.inline import own_indices
from fusewright.schedule.nest import PARALLEL


class BrokenKernel(AssertionError):
    pass


def _require(holds: object, complaint: str, subject: object) -> None:
    if not holds:
        raise BrokenKernel(f"{complaint}: {str(subject)[:300]}")


def _check_operands(call: Call | Apply) -> None:
    kinds = call.intrinsic.operands
    _require(len(kinds) == len(call.args), "an intrinsic has the wrong number of operands", call.intrinsic)
    for kind, arg in zip(kinds, call.args, strict=True):
        if kind == "constant":
            is_constant = own_indices(arg) and not ix.names(*own_indices(arg))
            _require(is_constant, "an intrinsic's operand is not constant", call.intrinsic)
        elif kind != "value":
            _require(isinstance(arg, Read), "an intrinsic's operand has no address", call.intrinsic)


def _check_scalar(node: Node, names: set[str]) -> None:
    is_array_op = isinstance(node, Input | Iota | View | Pad | Gather | Anchor)
    _require(node.shape == () and not is_array_op, "an array op was not lowered", node)
    _require(node.args or not isinstance(node, Elementwise), "an op has no operand", node)
    used = set[str]().union(*map(ix.variables, own_indices(node)))
    if isinstance(node, Variable):
        used.add(node.name)
    _require(used <= names, "a variable is used outside its scope", sorted(used - names))
    if isinstance(node, Read):
        _require(node.dtype is node.source.dtype, "a read has another dtype than its buffer", node.source)
    if isinstance(node, Apply):
        _check_operands(node)


def _check_statement(statement: ir.Statement, mutable: set[str], in_loop: bool) -> None:
    match statement:
        case ir.Store(dest, value, predicate):
            _require(dest.dtype is value.dtype, "a store converts its value", statement)
            _require(predicate is None or predicate.dtype is dt.bool_, "a predicate is not boolean", statement)
        case ir.Branch(test) | ir.While(test):
            _require(test.dtype is dt.bool_, "a test is not boolean", test)
        case ir.Let(name, value):
            _require(value.dtype.kind in "iub", "an index variable is not an integer", name)
            mentioned = (ix.names(*own_indices(node)) for node in toposort([value]))
            _require(all(name not in names for names in mentioned), "a variable is defined by itself", name)
        case ir.Assign(name):
            _require(name in mutable, "a constant is assigned", name)
        case ir.Break():
            _require(in_loop, "a break is outside any loop", statement)
        case Call():
            _check_operands(statement)
        case Mma(atom, accumulator, a, b):
            in_memory = [isinstance(operand.source, SharedTile) for operand in (accumulator, a, b)]
            _require(in_memory == [False, not atom.a, not atom.b], "an MMA's operand is in the wrong memory", atom.name)


def _check_block(block: ir.Block, names: set[str], mutable: set[str], scoped: set[str], in_loop: bool) -> None:
    """`names` has the variables and the declared buffers in scope. `scoped` has every buffer that is ever declared."""
    names, mutable, own = set(names), set(mutable), set[str]()
    for statement in block:
        nodes = toposort(ir.scalars(statement))
        visible = names | {node.name for node in nodes if isinstance(node, Bind)}
        for node in nodes:
            _check_scalar(node, visible)
            if isinstance(node, Read) and node.source.name in scoped:
                _require(node.source.name in names, "a buffer is used outside its scope", node.source.name)
        _check_statement(statement, mutable, in_loop)
        inner = names | {statement.name} if isinstance(statement, ir.For) else names
        if isinstance(statement, ir.For | ir.If):
            indices = (statement.extent, *statement.until) if isinstance(statement, ir.For) else statement.conditions
            used = set[str]().union(*map(ix.variables, indices))
            _require(used <= inner, "a variable is used outside its scope", sorted(used - inner))
        for body in ir.blocks(statement):
            _check_block(body, inner, mutable, scoped, in_loop or isinstance(statement, ir.For | ir.While))
        match statement:
            case ir.Let(name, _, is_mutable):
                defined = {name}
                mutable = mutable | defined if is_mutable else mutable - defined
            case ir.Evaluate():
                defined = set(statement.names)
            case ir.Declare(buffer):
                defined = {buffer.name}
            case _:
                defined = set()
        _require(own.isdisjoint(defined), "a name is defined twice in one block", defined)
        own |= defined
        names |= defined


def verify(program: ir.Program, after: str) -> None:
    scoped = {statement.buffer.name for statement in ir.statements(program.body) if isinstance(statement, ir.Declare)}
    given = {ir.STARTS_EARLY, *(PARALLEL[binding] for binding in program.parallel)}
    try:
        _check_block(program.body, given, set(), scoped, False)
    except BrokenKernel as broken:
        raise BrokenKernel(f"after {after}, {broken}") from None
