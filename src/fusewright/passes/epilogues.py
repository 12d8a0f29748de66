"""Each matmul claims the nodes that its epilogue can compute, and stores as few bytes as later kernels need."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusewright.fusion.cost import typical_bytes
from fusewright.fusion.ordering import inverted, reached, walk
from fusewright.ir import index as ix
from fusewright.ir.graph import Graph, tag_of, toposort, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import (
    Anchor,
    Broadcast,
    Check,
    Elementwise,
    Gemv,
    InOrder,
    Matmul,
    Node,
    PartialReduce,
    PartialSpec,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Slice,
)
from fusewright.ops import reductions
from fusewright.ops.array import Array
from fusewright.ops.online import MOMENTS
from fusewright.passes.rewriting import Context, Rewriter, resolve_extents
from fusewright.templates.gemv.placements import EPILOGUE_NODES
from fusewright.templates.matmul.halves import follow_halves, has_halves
from fusewright.templates.matmul.problem import can_halve, can_pair, origin
from fusewright.templates.scalars import PARTIAL_LENGTHS, Placement, follow

#: A kernel that normalises longer columns than this cannot keep them on chip between its two passes.
_MOST_ROWS_ON_CHIP = 2048


@dataclass(eq=False)
class Claim:
    matmuls: list[Matmul]
    bits: int  # one for each of the matmuls
    nodes: dict[Node, Placement] = field(default_factory=dict)  # in an order that can run

    @property
    def has_halves(self) -> bool:
        return any(map(has_halves, self.nodes.values()))


def transposed(matmul: Matmul) -> Matmul:
    """The matmul whose result is this one's transpose."""

    def flipped(x: Node) -> Node:
        axes = (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2)
        return Permute((x,), tuple(x.shape[axis] for axis in axes), x.dtype, axes)

    a, b, *others = matmul.args
    others = list(map(flipped, reversed(matmul.scales))) or others
    return Matmul((flipped(b), flipped(a), *others), flipped(matmul).shape, matmul.dtype, matmul.spec)


def _are_a_pair(first: Claim, second: Claim, below: dict[Node, int]) -> bool:
    """Whether two matmuls share an operand, and the later one does not wait for the earlier."""
    both = (*first.matmuls, *second.matmuls)
    if any(has_halves(claim.nodes[claim.matmuls[0]]) for claim in (first, second)):
        return False
    if len(both) > 2 or type(both[0]) is not type(both[1]):
        return False
    if not (can_pair(*both) or (both[0].spec.grouped != "rows" and can_pair(*map(transposed, both)))):
        return False
    return not any(below[node] & first.bits for node in reversed(second.nodes))


def _keeps_columns(node: Node) -> bool:
    return isinstance(node, Elementwise) or (isinstance(node, Reshape) and node.shape[-1:] == node.args[0].shape[-1:])


def _joined_lengths(matmul: Matmul, users: Mapping[Node, Sequence[Node]]) -> list[Index]:
    """The columns of each two slices of the result that pointwise ops combine."""

    def pointwise(node: Node) -> Iterator[Node]:
        return walk([node], lambda x: [user for user in users[x] if _keeps_columns(user)])

    readers = dict.fromkeys(user for node in pointwise(matmul) for user in users[node])
    slices = {x: set(pointwise(x)) for x in readers if isinstance(x, Slice) and set(x.steps) == {1}}
    return [first.shape[-1] for first, second in itertools.combinations(slices, 2) if slices[first] & slices[second]]


def assume_halves(graph: Graph, context: Context) -> Graph:
    """Where this call's matmul is cut into two halves that meet again, guards that every call's is."""
    guards, order = context.guards, toposort(graph.results)
    users = inverted({node: node.args for node in order})
    for matmul in (node for node in order if type(node) is Matmul and node.spec.grouped != "terms"):
        columns = matmul.shape[-1]
        for length in _joined_lengths(matmul, users):
            if not guards.is_unknown(columns) and guards.value(columns) == 2 * guards.value(length):
                guards.assume_multiple(columns, 2)
                guards.equal(columns, 2 * length)
    return resolve_extents(graph, guards)


def _anywhere(node: Node, _: object = None) -> Placement | None:
    """A GEMV claims every kind of node that its epilogue may hold, since only its template can pair the columns."""
    axes = tuple(ix.variable(f"axis{axis}", length) for axis, length in enumerate(node.shape))
    return Placement(axes) if isinstance(node, (Gemv, *EPILOGUE_NODES)) else None


def claims(graph: Graph) -> list[Claim]:
    """A node can belong only to the last matmul that it depends on, so that the kernels have an order."""
    below: dict[Node, int] = {}
    owners: dict[Node, Claim] = {}
    numbers, order = itertools.count(), toposort(graph.results)
    users = inverted({node: node.args for node in order})
    laid_out = {node for node in graph.stored if isinstance(tag_of(node), InOrder)}  # a later kernel reads these
    for node in order:
        below[node] = 0
        for arg in node.args:
            below[node] |= below[arg]
        if isinstance(node, Matmul):
            is_halved = can_halve(node) and node.shape[-1] // 2 in _joined_lengths(node, users)
            owners[node] = Claim([node], 1 << next(numbers), {node: _anywhere(node) or origin(node, is_halved)})
            below[node] |= owners[node].bits
            continue
        found = sorted({owners[arg] for arg in node.args if arg in owners}, key=lambda claim: claim.bits)
        if not found or isinstance(node, Scatter) or not laid_out.isdisjoint(arg for arg in node.args if arg in owners):
            continue
        claim = found[-1]
        both = ChainMap(claim.nodes, found[0].nodes)
        if len(found) == 2 and follow(node, both) and _are_a_pair(found[0], claim, below):
            claim.matmuls, claim.bits = found[0].matmuls + claim.matmuls, found[0].bits | claim.bits
            claim.nodes = found[0].nodes | claim.nodes
            owners |= dict.fromkeys(claim.nodes, claim)
        is_last = below[node].bit_length() == claim.bits.bit_length()
        waits = any(below[arg] & claim.bits for arg in node.args if arg not in claim.nodes)
        step = _anywhere if isinstance(claim.matmuls[0], Gemv) else follow_halves
        if is_last and not waits and (placement := step(node, claim.nodes)):
            owners[node], claim.nodes[node] = claim, placement
    return list(dict.fromkeys(owners.values()))


def _direction(node: Node, placement: Placement, is_halved: bool) -> str | None:
    """The matmul's axis that a reduction takes all of, if any."""
    if not isinstance(node, Reduce) or placement.when:
        return None
    is_moments = node.reduction.combine is MOMENTS
    if node.dtype.kind == "t" and not is_moments:
        return None
    for name in ("row",) if is_moments or is_halved else ("column", "row"):
        moving = {axis: ix.variables(i) for axis, i in enumerate(placement.at) if name in ix.variables(i)}
        if moving and all(axis in node.reduction.axes and names == {name} for axis, names in moving.items()):
            return name
    return None


def narrowest_cut(
    results: Collection[Node],
    nodes: dict[Node, Placement],
    wanted: Collection[Node],
    free: Collection[Node],
    guards: Guards,
) -> list[Node]:
    """The smallest cut of an epilogue's nodes from which the `wanted` nodes can be computed. The latest wins a tie."""
    needed = set(wanted)
    for node in reversed(nodes):
        needed.update(node.args if node in needed and node not in free else ())
    order = [node for node in nodes if node in needed and node not in results]
    last_use = {arg: at for at, node in enumerate(order) if node not in free for arg in node.args}
    last_use |= dict.fromkeys(wanted, len(order))

    def size(node: Node) -> int:
        return 0 if node in free else typical_bytes(node, guards)

    # Cut number k comes after the first k nodes of the order, and has those that were made and are still needed.
    spans: dict[Node, range] = {node: range(max(1, last_use.get(node, 0) + 1)) for node in results if node in needed}
    spans |= {node: range(at + 1, max(at, last_use.get(node, at)) + 1) for at, node in enumerate(order)}
    changes = [0] * (len(order) + 2)
    for node, span in spans.items():
        changes[span.start] += size(node)
        changes[span.stop] -= size(node)
    sizes = list(itertools.accumulate(changes))
    best = min(reversed(range(len(order) + 1)), key=sizes.__getitem__)
    return [node for node in nodes if best in spans.get(node, ()) or (node in free and node in needed)]


def likely_stored(claim: Claim, users: Mapping[Node, Sequence[Node]], free: Collection[Node], guards: Guards) -> Node:
    """The last node that an epilogue will store. One of the `free` nodes, which are stored anyway, comes first."""
    wanted = [node for node in claim.nodes if node in free or any(user not in claim.nodes for user in users[node])]
    cut = narrowest_cut(claim.matmuls, claim.nodes, wanted, free, guards)
    return next((node for node in reversed(cut) if node in free), cut[-1])


def _looked_up(claim: Claim, users: Mapping[Node, Sequence[Node]], stored: Collection[Node]) -> list[Node]:
    """What an epilogue broadcasts after checking indices, such as routing weights or the rows that it scatters to.

    An earlier kernel computes these, since a check anywhere in a kernel makes each async MMA wait for the last.
    """

    def inlined(node: Node) -> Sequence[Node]:
        return () if node in stored or node in claim.nodes or isinstance(node, Anchor) else node.args

    def has_check(node: Node) -> bool:
        return any(isinstance(x, Check) for x in reached([node], inlined))

    scatters = [user for node in claim.nodes for user in users[node] if isinstance(user, Scatter)]
    operands = [arg for node in (*claim.nodes, *scatters) if not isinstance(node, Matmul) for arg in node.args]
    found = walk(operands, lambda node: () if isinstance(node, Broadcast) else inlined(node))
    return [viewed(node) for node in found if isinstance(node, Broadcast) and has_check(node)]


def may_begin_reductions(context: Context) -> bool:
    return context.is_speculative and context.target.is_gpu and not context.choices.batch_invariant


def outside_uses(nodes: Collection[Node], users: Mapping[Node, Sequence[Node]]) -> list[tuple[Node, Node]]:
    """Each pair of an epilogue's node and a user that is not in the epilogue."""
    return [(node, user) for node in nodes for user in users[node] if user not in nodes]


def from_partial_results(node: Reduce, shape: Sequence[Index], along: str) -> Array:
    """The reduction in two steps. An epilogue leaves partial results of this shape, whose first axis counts them."""
    (combine, identity, axes), (x,) = node.reduction, node.args
    partial = PartialReduce((x,), tuple(shape), x.dtype, PartialSpec(combine, identity, along))
    return reductions.reduced(Array(partial), combine, identity, (0, *(axis + 1 for axis in axes)))


def with_epilogues(graph: Graph, context: Context) -> Graph:
    """A GPU kernel may also begin the reductions of its result, unless another must read that result anyway.

    That other kernel would still have to read long columns twice, as a batch norm does. So their reductions begin.
    """
    guards, users = context.guards, inverted({node: node.args for node in toposort(graph.results)})
    free, stored = {*graph.results, *graph.stored}, list(graph.stored)
    begun: dict[Node, tuple[str, Claim]] = {}
    for claim in (claim for claim in claims(graph) if claim.matmuls[0].spec.split_k == 1):
        outside = outside_uses(claim.nodes, users)
        found = {
            user: (along, claim)
            for node, user in outside
            if (along := _direction(user, claim.nodes[node], claim.has_halves))
        }
        may_begin = may_begin_reductions(context) and not claim.matmuls[0].spec.grouped
        is_read_again = any(
            isinstance(user, Elementwise) or node not in free for node, user in outside if user not in found
        )
        if may_begin and not is_read_again:
            begun |= found
        elif may_begin and guards.value(claim.matmuls[0].shape[-2]) > _MOST_ROWS_ON_CHIP:
            begun |= found if all(along == "row" for along, _ in found.values()) else {}
        if claim.matmuls[0].spec.grouped:
            stored += _looked_up(claim, users, free)
        stored += narrowest_cut(
            claim.matmuls, claim.nodes, [node for node, user in outside if user not in begun], free, guards
        )

    def rule(node: Reduce, rewriter: Rewriter) -> Array | None:
        old = rewriter.originals[node]
        if old not in begun:
            return None
        (along, claim), (x,) = begun[old], node.args
        whole = claim.matmuls[0].shape[-2 if along == "row" else -1]
        pieces = guards.extent(ix.ceil_div(whole, PARTIAL_LENGTHS[along]))
        places = claim.nodes[old.args[0]].at
        shape = [1 if along in ix.variables(i) else length for i, length in zip(places, x.shape, strict=True)]
        return from_partial_results(node, (pieces, *shape), along)

    return Rewriter(replace(graph, stored=tuple(stored)), context).apply(Reduce, rule)
