"""One kernel's share of an attention: the results that are wanted, their epilogues, and the operands that they need.

As in FlashAttention, a block keeps a tile of Q and loops over K and V. The dK/dV kernel does the reverse. So one side
is "stationary", and gives the rows of a tile of scores, and the other is "streamed", and gives its columns.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusewright.ir import attention
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import (
    COTANGENT,
    DP,
    KEPT,
    KEY,
    PLACES,
    QUERY,
    SCORE,
    VALUE,
    Attention,
    AttentionSpec,
    Element,
    Result,
)
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import constant, cost, is_map, rewritten, toposort, with_replacements
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Check, Node
from fusewright.ir.scalars import Variable
from fusewright.kernel.ir import varying
from fusewright.kernel.passes.roundings import fused_rounding
from fusewright.ops.pointwise import mapped
from fusewright.schedule import Fusion
from fusewright.schedule.inline import Use
from fusewright.templates.attention.outputs import AXES, outputs_of
from fusewright.templates.interface import Work
from fusewright.templates.scalars import (
    LONGEST,
    Output,
    Scalars,
)

#: For each stationary side, the operand in each slot: the stationary ones of S and of dP, then the streamed ones.
_SLOTS = (QUERY, COTANGENT, KEY, VALUE), (KEY, VALUE, QUERY, COTANGENT)
#: The variable that stands for each of a score's coordinates in an address.
COORDINATES = dict(zip(PLACES, "bhij", strict=True))
#: A value that takes more instructions is worth hoisting, even if it reads no memory.
_CHEAP = 12


@dataclass(frozen=True)
class Problem:
    """The spec has only the wanted results. `outputs[i]` are the stores that result i leads to."""

    spec: AttentionSpec
    args: tuple[Node, ...]
    outputs: tuple[tuple[Output, ...], ...]
    reads: Mapping[Node, Buffer]
    guards: Guards
    wide_index: bool

    @property
    def dtype(self) -> dt.DType:
        return self.args[0].dtype

    @functools.cached_property
    def weighted(self) -> dict[int, int]:
        """The results that are matmuls, such as P V, by the slot of their streamed operand."""
        slots, results = _SLOTS[self.spec.side], enumerate(self.spec.results)
        return {slots.index(x.factor): at for at, x in results if x.kind == "weighted" and at != self.shared}

    @functools.cached_property
    def shared(self) -> int | None:
        """In a single-pass backward kernel, the result that is dQ."""
        return next((at for at, result in enumerate(self.spec.results) if self.spec.is_shared(result)), None)

    @property
    def reductions(self) -> list[int]:
        """The results that are a row's sum or maximum."""
        return [at for at, result in enumerate(self.spec.results) if result.kind in ("sum", "max")]

    @property
    def window(self) -> tuple[Node | None, ...]:
        """The least and the greatest of the streamed position minus the stationary one."""
        window = self.spec.window
        return tuple(x and mapped("negative", x) for x in window[::-1]) if self.spec.side else window

    @functools.cached_property
    def per_score(self) -> list[Node]:
        """The scalars that are computed for each score."""
        found = self.spec.logit, self.spec.mask, *(result.value for result in self.spec.results)
        return [node for node in found if node]

    @functools.cached_property
    def operands(self) -> dict[int, int]:
        """Each slot that is used, with its operand's position among the arguments."""
        has_dp = DP in attention.givens_in(self.per_score)
        used = True, has_dp, True, has_dp or 3 in self.weighted
        return {slot: operand for slot, operand in enumerate(_SLOTS[self.spec.side]) if used[slot]}

    @property
    def score_matmuls(self) -> range:
        """The stationary slot of each matmul that gives a tile of scores: S, and perhaps dP."""
        return range(2 if 1 in self.operands else 1)

    def head_size(self, slot: int) -> int:
        return self.guards.value(self.args[VALUE if slot % 2 else QUERY].shape[3])

    def is_paged(self, slot: int) -> bool:
        return bool(self.spec.pages) and self.operands[slot] in (KEY, VALUE)

    def page_size(self, slot: int) -> int:
        return self.guards.value(self.args[self.operands[slot]].shape[2])

    @property
    def is_decoding(self) -> bool:
        return self.spec.joined and not self.spec.side

    @property
    def packed_heads(self) -> int:
        """The number of heads whose rows are interleaved in a tile."""
        return self.spec.group if self.is_decoding else 1

    @property
    def chained_heads(self) -> int:
        """The number of heads that stream past a tile, one after the other."""
        return self.spec.group if self.spec.joined and self.spec.side else 1

    @property
    def skips(self) -> bool:
        """Whether it may leave out the scores that are masked."""
        return all(result.kind != "each" for result in self.spec.results)

    @functools.cached_property
    def _per_block(self) -> set[Node]:
        """What the mask shares with the block mask. The compiler computes that once for each block's scores."""
        return set(toposort(attention.scalars_in(self.spec.block_mask)))

    @functools.cached_property
    def hoisted(self) -> dict[str, list[Node]]:
        """What is computed once for the whole "tile", or for each "row", or for each "column"."""
        spec, uses, costs = self.spec, dict[Node, set[Node]](), dict[Node, int]()
        batch, head = PLACES[:2]
        scopes = {"tile": {batch, head}, "row": {batch, head, spec.own}, "column": {batch, head, spec.streamed}}
        for name in ("tile", "row") if self.chained_heads > 1 else ("tile", "column") if self.packed_heads > 1 else ():
            scopes[name].remove(head)
        for node in toposort(self.per_score):
            uses[node] = {node} if isinstance(node, attention.Given) else set().union(*(uses[x] for x in node.args))
            saturates = isinstance(node, Cast) and node.args[0].dtype.kind == "f" and node.dtype.kind in "iu"
            own = _CHEAP + 1 if isinstance(node, Element | Check) or saturates else cost(node)
            costs[node] = min(_CHEAP + 1, own + sum(costs[arg] for arg in node.args))
        worthwhile = [node for node in uses if costs[node] > _CHEAP and node not in self._per_block]
        scope_of = {
            node: name for name, scope in reversed(scopes.items()) for node in worthwhile if uses[node] <= scope
        }
        outermost = [node for node in toposort(self.per_score, scope_of) if node in scope_of]
        return {name: [node for node in outermost if scope_of[node] == name] for name in scopes}

    @functools.cached_property
    def placeholders(self) -> dict[Node, Node]:
        """What stands for each hoisted scalar in the scalars of a score."""
        nodes = (node for own in self.hoisted.values() for node in own)
        return {node: Variable((), (), node.dtype, f"hoisted{number}") for number, node in enumerate(nodes)}

    @property
    def inner(self) -> list[Node]:
        """All that is left to compute for each score."""
        shared = {*self.placeholders, *self._per_block}
        return [node for node in toposort(self.per_score, shared) if node not in shared]

    @functools.cached_property
    def scalars(self) -> Scalars:
        return Scalars(self.reads, self.args, self.guards)

    def inlined(self, roots: Sequence[Node], per_score: bool) -> list[Node]:
        """The roots with reads in place of elements. A score may lie beyond its sequence, so its reads are masked."""
        inliner = self.scalars.inliner

        def coordinate(node: Node, extent: Index) -> Index:
            if node in COORDINATES:
                return ix.open_variable(COORDINATES[node])
            return 0 if node is attention.ZERO else inliner.as_index(node, extent)

        def rule(node: Node) -> Node:
            if not isinstance(node, Element):
                return node
            at = tuple(map(coordinate, node.args, node.source.shape))
            edges = (x - n for x, n, place in zip(at, node.source.shape, node.args, strict=True) if place in PLACES[2:])
            return inliner.value(Use(node.source, at, tuple(edges) if per_score else ()))

        roots = rewritten(with_replacements(roots, self.placeholders) if per_score else roots, rule)
        return rewritten([self.scalars.flat(root) for root in roots], fused_rounding)

    @property
    def work(self) -> Work:
        slots = (*self.score_matmuls, *self.weighted, *([] if self.shared is None else [0]))  # dQ has Q's head size
        spec, depth = self.spec, sum(map(self.head_size, slots))
        return Work(ix.product((*spec.grid, depth)), any((spec.mask, *spec.window, *spec.lengths)))


def operand_element(scalars: Scalars, operand: Node) -> Node:
    return scalars.of(operand, list(map(ix.variable, AXES, operand.shape)))


def _without_repeated_axes(spec: AttentionSpec, scalars: Scalars) -> AttentionSpec:
    """An element does not depend on an axis along which its array only repeats, as an expanded mask does."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Element):
            return node
        names = [f"axis{axis}" for axis in range(len(node.args))]
        value = scalars.of(node.source, list(map(ix.variable, names, node.source.shape)))
        axes = zip(node.args, names, strict=True)
        return node.with_args([x if x not in PLACES or varying([value], name) else attention.ZERO for x, name in axes])

    return spec.mapped(rule)


def _without_needless_tests(spec: AttentionSpec) -> AttentionSpec:
    """If nothing masks scores, a result for each score is stored only where that is kept."""
    if any((spec.mask, *spec.window, *spec.lengths)):
        return spec

    def untested(result: Result) -> Result:
        value = result.value
        is_tested = result.kind == "each" and value and is_map(value, "where") and value.args[0] is KEPT
        return result._replace(value=value.args[1]) if value and is_tested else result

    return spec._replace(results=tuple(map(untested, spec.results)))


def _with_fast_maths(spec: AttentionSpec) -> AttentionSpec:
    """What depends on a score is inside the composite op, so a division may multiply, and a product need not round."""
    moving = {SCORE, DP}

    def rule(node: Node) -> Node:
        if moving.isdisjoint(node.args):
            return node
        if node.dtype is dt.float32 and is_map(node, "divide") and node.args[1] not in moving:
            node = mapped("multiply", node.args[0], mapped("divide", constant(1, dt.float32), node.args[1]))
        elif node.dtype is dt.float32 and is_map(node, "add"):
            for product, other in (node.args, node.args[::-1]):
                node = mapped("fma", *product.args, other) if is_map(product, "multiply") else node
        moving.add(node)
        return node

    return spec.mapped(rule)


def results_in(fusion: Fusion) -> list[Attention]:
    found = (node for node in fusion.computed if isinstance(node, Attention))
    return sorted(found, key=lambda node: node.result)


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    first, *_ = results = results_in(fusion)
    outputs, spec = outputs_of(fusion, results, guards), attention.opened(first, guards.resolve)
    spec = _without_needless_tests(spec._replace(results=tuple(spec.results[node.result] for node in results)))
    spec = _with_fast_maths(_without_repeated_axes(spec, Scalars(fusion.reads, first.args, guards)))
    sizes = [ix.product(node.shape) for node in first.args]
    for buffer in (*fusion.reads.values(), *fusion.writes.values()):
        sizes.append(ix.dot(buffer.shape, [step if guards.value(step) >= 0 else -step for step in buffer.strides]))
    wide = not all(guards.allows(size, LONGEST) for size in sizes)
    return Problem(spec, first.args, outputs, fusion.reads, guards, wide)
