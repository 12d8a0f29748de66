"""One kernel's share of a sweep: the results that are wanted, and the factors that those need."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import (
    COTANGENT,
    DP,
    KEY,
    PLACES,
    QUERY,
    SCORE,
    VALUE,
    ZERO,
    AttentionSpec,
    B,
    Element,
    Given,
    H,
    I,
    J,
    givens_in,
    opened,
)
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import constant, cost, replaced, rewrite, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Check, Node
from fusewright.kernel.ir import varying
from fusewright.kernel.passes.roundings import fused_rounding
from fusewright.ops.pointwise import PRIMITIVES, mapped
from fusewright.schedule import Fusion
from fusewright.schedule.inline import Use
from fusewright.templates.matmul.problem import LONGEST, Scalars

#: For each side, the factors in a kernel's order: the owned ones of the score and the slope, then the streamed ones.
_SLOTS = (QUERY, COTANGENT, KEY, VALUE), (KEY, VALUE, QUERY, COTANGENT)
#: What takes more instructions is worth keeping, even if it reads no memory.
_CHEAP = 12


def field(name: str, dtype: dt.DType) -> Node:
    """Of the `Spot` that a routine works on."""
    return Given((), (), dtype, name)


@dataclass(frozen=True)
class Problem:
    """The sweep has only the wanted results, each with its buffer in `outputs`."""

    sweep: AttentionSpec
    args: tuple[Node, ...]
    outputs: tuple[Buffer, ...]
    reads: Mapping[Node, Buffer]
    guards: Guards
    wide_index: bool
    staged: tuple[dt.DType, ...] = ()  # of the arrays with an element for each score that come with each step

    @property
    def dtype(self) -> dt.DType:
        return self.args[0].dtype

    @property
    def products(self) -> Index:
        """Of two numbers, roughly."""
        return ix.product((*self.sweep.grid, self.size(0)))

    @functools.cached_property
    def weighted(self) -> dict[int, int]:
        """For the stream that it weighs, each such result's number. The score's streamed factor is stream 0."""
        streams = _SLOTS[self.sweep.side][2:]
        return {streams.index(x.factor): at for at, x in enumerate(self.sweep.results) if x.kind == "weighted"}

    @property
    def folds(self) -> list[int]:
        """The numbers of the sums and maxima."""
        return [at for at, result in enumerate(self.sweep.results) if result.kind in ("sum", "max")]

    @property
    def band(self) -> tuple[Node | None, ...]:
        """The least and the greatest of the streamed place less the owned one."""
        band = self.sweep.window
        return tuple(x and mapped("negative", x) for x in band[::-1]) if self.sweep.side else band

    @functools.cached_property
    def per_score(self) -> list[Node]:
        """The scalars that are computed for each score."""
        found = self.sweep.logit, self.sweep.mask, *(result.value for result in self.sweep.results)
        return [node for node in found if node]

    @functools.cached_property
    def factors(self) -> dict[int, int]:
        """Each slot that is used, with its factor."""
        has_slope = DP in givens_in(self.per_score)
        used = True, has_slope, True, has_slope or 1 in self.weighted
        return {slot: factor for slot, factor in enumerate(_SLOTS[self.sweep.side]) if used[slot]}

    def size(self, slot: int) -> int:
        """Of a head."""
        return self.guards.value(self.args[VALUE if slot % 2 else QUERY].shape[3])

    @property
    def is_decoding(self) -> bool:
        return self.sweep.joined and not self.sweep.side

    @property
    def packed(self) -> int:
        """The heads whose rows take turns in a tile."""
        return self.sweep.group if self.is_decoding else 1

    @property
    def chained(self) -> int:
        """The heads that stream past a tile, one after the other."""
        return self.sweep.group if self.sweep.joined and self.sweep.side else 1

    @property
    def skips(self) -> bool:
        """Whether it may leave out the scores that are not kept."""
        return all(result.kind != "each" for result in self.sweep.results)

    @functools.cached_property
    def hoisted(self) -> dict[str, list[Node]]:
        """What is computed once for the "whole" tile, or for each owned "row", or for each streamed "column"."""
        sweep, uses, dear = self.sweep, dict[Node, frozenset[Node]](), dict[Node, int]()
        scopes = {"whole": {B, H} if self.packed == self.chained == 1 else {B}}
        scopes["row"] = {B, sweep.own, *[H] * (self.chained == 1)}
        scopes["column"] = {B, sweep.streamed, *[H] * (self.packed == 1)}
        for node in toposort(self.per_score):
            uses[node] = frozenset([node] * (isinstance(node, Given))).union(*map(uses.__getitem__, node.args))
            own = _CHEAP + 1 if isinstance(node, Element | Check) else cost(node)
            dear[node] = min(_CHEAP + 1, own + sum(map(dear.__getitem__, node.args)))
        scope_of = {
            node: name
            for name, scope in reversed(scopes.items())
            for node in uses
            if uses[node] <= scope and dear[node] > _CHEAP
        }
        outermost = [node for node in toposort(self.per_score, scope_of) if node in scope_of]
        return {name: [node for node in outermost if scope_of[node] == name] for name in scopes}

    @functools.cached_property
    def fields(self) -> dict[Node, Node]:
        """Where each hoisted scalar is kept."""
        places = ((node, f"{scope}.of{at}") for scope, nodes in self.hoisted.items() for at, node in enumerate(nodes))
        return {node: field(name, node.dtype) for node, name in places}

    @property
    def inner(self) -> list[Node]:
        """All that is left to do for each score."""
        return [node for node in toposort(self.per_score, self.fields) if node not in self.fields]

    @functools.cached_property
    def scalars(self) -> Scalars:
        return Scalars(self.reads, self.args, self.guards)

    def inlined(self, roots: Sequence[Node], per_score: bool) -> list[Node]:
        """With reads for elements. What is done for each score may be anywhere in a tile, so it tests its bounds."""
        inliner = self.scalars.inliner

        def coordinate(node: Node, extent: Index) -> Index:
            if node in PLACES:
                return ix.open_variable(f"at.{node.attr}")
            return 0 if node is ZERO else inliner.as_index(node, extent)

        def rule(node: Node) -> Node:
            if not isinstance(node, Element):
                return node
            at = tuple(map(coordinate, node.args, node.attr.shape))
            edges = (x - n for x, n, place in zip(at, node.attr.shape, node.args, strict=True) if place in (I, J))
            return inliner.value(Use(node.attr, at, tuple(edges) * per_score))

        roots = list(map(replaced(roots, self.fields if per_score else {}).__getitem__, roots))
        flat = list(map(self.scalars.flat, map(rewrite(roots, rule).__getitem__, roots)))
        return list(map(rewrite(flat, fused_rounding).__getitem__, flat))


def _narrowed(sweep: AttentionSpec, scalars: Scalars) -> AttentionSpec:
    """An element does not depend on an axis along which its array only repeats, as an expanded mask does."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Element):
            return node
        names = [f"axis{axis}" for axis in range(len(node.args))]
        value = scalars.of(node.attr, list(map(ix.variable, names, node.attr.shape)))
        return node.with_args(
            [x if x not in PLACES or varying([value], name) else ZERO for x, name in zip(node.args, names, strict=True)]
        )

    return sweep.mapped(rule)


def _quickened(sweep: AttentionSpec) -> AttentionSpec:
    """What depends on a score is inside the composite, so a division may multiply, and a product need not round."""
    moving = {SCORE, DP}

    def rule(node: Node) -> Node:
        if moving.isdisjoint(node.args):
            return node
        if node.dtype is dt.float32 and node.attr is PRIMITIVES["divide"] and node.args[1] not in moving:
            node = mapped("multiply", node.args[0], mapped("divide", constant(1, dt.float32), node.args[1]))
        elif node.dtype is dt.float32 and node.attr is PRIMITIVES["add"]:
            for product, other in (node.args, node.args[::-1]):
                node = mapped("fma", *product.args, other) if product.attr is PRIMITIVES["multiply"] else node
        moving.add(node)
        return node

    return sweep.mapped(rule)


def _reaches(buffers: Sequence[Buffer], guards: Guards) -> list[Index]:
    return [ix.dot(x.shape, [step if guards.value(step) >= 0 else -step for step in x.strides]) for x in buffers]


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    first = next(iter(fusion.writes))
    sweep = opened(first, guards.resolve)
    wanted = sorted(fusion.writes, key=lambda node: node.attr[1])
    results = tuple(sweep.results[node.attr[1]] for node in wanted)
    sweep = _quickened(_narrowed(sweep._replace(results=results), Scalars(fusion.reads, first.args, guards)))
    outputs = tuple(fusion.writes[node] for node in wanted)
    sizes = [*_reaches([*fusion.reads.values(), *outputs], guards), *(ix.product(node.shape) for node in first.args)]
    wide = not all(guards.allows(size, LONGEST) for size in sizes)
    return Problem(sweep, first.args, outputs, fusion.reads, guards, wide)
