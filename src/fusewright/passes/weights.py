"""A matmul's operand that is computed from the inputs as it is loaded, as a packed weight is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.fusion.cost import typical_bytes
from fusewright.fusion.ordering import walk
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import cost, toposort, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Anchor, Conv, Gather, Input, Matmul, Node, Window
from fusewright.passes.rewriting import Rewriter
from fusewright.templates.matmul.dequantizing import holds_codes
from fusewright.templates.matmul.loaders import loaders_for
from fusewright.templates.matmul.problem import operand_element
from fusewright.templates.scalars import Scalars

#: A weight is computed as it is loaded if that takes at most this many instructions and nodes.
_MOST_INSTRUCTIONS, _MOST_NODES = 160, 400
#: A lookup in the weight is in a table, or among scales. Those have at most one element for this many weights.
_SMALLEST_GROUP = 16


class Inlined(NamedTuple):
    """All that a weight is computed from, and the lengths and strides in it."""

    nodes: list[Node]
    inputs: dict[Node, Buffer]
    sizes: list[Index]


def _is_large_lookup(node: Node, largest: int, guards: Guards) -> bool:
    """A gather whose indices need no input is a view."""
    if not isinstance(node, Gather) or guards.value(ix.product(node.args[0].shape)) <= largest:
        return False
    return any(isinstance(x, Input) for x in toposort(node.args[1:]))


def inlined(weight: Node, rewriter: Rewriter) -> Inlined:
    """It is empty unless the weight takes little work, and few of its loads gather."""
    nodes, work, guards = list[Node](), 0, rewriter.guards
    largest_table = guards.value(ix.product(weight.shape)) // _SMALLEST_GROUP
    for node in walk([weight], lambda x: x.args):
        nodes.append(node)
        work += cost(node)
        is_stored = isinstance(node, Anchor | Conv) or node in rewriter.stored
        is_costly = work > _MOST_INSTRUCTIONS or len(nodes) > _MOST_NODES
        if is_stored or is_costly or _is_large_lookup(node, largest_table, guards):
            return Inlined([], {}, [])
    inputs: dict[Node, Buffer] = {x: rewriter.graph.inputs[x.position] for x in nodes if isinstance(x, Input)}
    layouts = (*(node.shape for node in nodes), *(buffer.strides for buffer in inputs.values()))
    return Inlined(nodes, inputs, [guards.resolve(size) for layout in layouts for size in layout])


def fix_sizes(sizes: Sequence[Index], guards: Guards) -> None:
    """Specialises the plan to a weight's sizes, so that its groups and words have constant places."""
    for atom in dict.fromkeys(atom for size in sizes for atom in ix.atoms(size)):
        guards.fix(ix.of_atom(atom))


class Packed(NamedTuple):
    """An operand that the matmul template can dequantise, once these sizes are fixed."""

    sizes: list[Index]
    moved_bytes: int  # by a kernel that would write it out instead


def packed_operand(matmul: Matmul, is_b: bool, rewriter: Rewriter) -> Packed | None:
    operand, guards, target = matmul.args[is_b], rewriter.guards, rewriter.target
    if holds_codes(operand.dtype) or not (is_b or target.is_gpu):
        return None
    nodes, inputs, sizes = inlined(operand, rewriter)
    # A window would dequantise each element many times, and sizes that vary would each need a plan.
    if any(isinstance(node, Window) for node in nodes) or guards.has_changed(*sizes):
        return None
    size = functools.partial(typical_bytes, guards=guards)
    words = max(inputs, key=size, default=None)
    if not words or not holds_codes(words.dtype) or any(map(guards.is_unknown, sizes)):
        return None
    fix_sizes(sizes, trial := guards.trial())
    try:
        value = operand_element(Scalars(inputs, [operand], trial), operand, is_b)
    except ScheduleError:  # it has too many views to inline
        return None
    if target.is_gpu and not loaders_for([value], is_b, operand.shape, matmul.spec, trial, target)[0].tile:
        return None
    stored = min(size(operand), size(viewed(operand)))
    return Packed(sizes, stored + min(size(words), stored))
