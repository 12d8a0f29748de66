"""Builds what an attention computes from its spec's scalars: for a sequence, for a row, and for each score."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import KEPT, PLACES, ROW_MAX, ROW_SUM
from fusewright.ir.graph import constant, constant_value, is_map, rewritten, toposort, with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Constant, Map, Node
from fusewright.ir.scalars import Accumulator, NarrowIndex
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element
from fusewright.kernel.logic import TRUE, all_of, less, where
from fusewright.ops import casts, quick
from fusewright.ops.pointwise import mapped
from fusewright.schedule.inline import map_indices
from fusewright.templates.attention.outputs import AXES
from fusewright.templates.attention.problem import COORDINATES, Problem
from fusewright.templates.epilogue import store_element
from fusewright.templates.scalars import outputs_for, with_host_addresses

MINUS_INFINITY, ZERO, ONE = (constant(x, dt.float32) for x in (-math.inf, 0, 1))


def exp2(x: Node) -> Node:
    """It flushes results to zero that are too small to change a row's sum."""
    return Map((x,), (), x.dtype, quick.VARIANTS["exp2 weight"])


def finite_max(row_max: Node) -> Node:
    """What the online softmax subtracts. A row with no key yet subtracts 0, so that it gives no NaN."""
    return where(mapped("equal", row_max, MINUS_INFINITY), ZERO, row_max)


def scaled_exp2(x: Node, base: Node, scale: Node) -> Node:
    return exp2(mapped("multiply", mapped("subtract", x, base), scale))


def _as_index(node: Node) -> Node:
    """Rewrites a position's `| bit`, `& bit` and `>> count` as index arithmetic, which folds once loops are unrolled.

    Only then does the compiler see that a block's scores share one load from a block mask, and that four of dropout's
    scores share one Philox call. Otherwise dropout's backward pass can be 25% slower.
    """
    match node.args:
        case NarrowIndex(index=x), Constant() as operand if is_map(node, "bitwise_right_shift"):
            if (count := int(constant_value(operand))) in range(node.dtype.bits - 1):
                return NarrowIndex((), (), dt.int32, x // 2**count)
        case NarrowIndex(index=x), Constant() as operand if is_map(node, "bitwise_or") or is_map(node, "bitwise_and"):
            bit = int(constant_value(operand))
            if bit > 0 and bit.bit_count() == 1:
                masked = x // bit % 2 * bit
                return NarrowIndex((), (), dt.int32, x + bit - masked if is_map(node, "bitwise_or") else masked)
    return node


class Coordinates(NamedTuple):
    """A score's sequence, its query's head, and its positions. Those that do not apply stay 0."""

    b: Index
    h: Index = 0
    stationary: Index = 0
    streamed: Index = 0


class ScoreMaths:
    def __init__(self, kb: Builder, problem: Problem, is_outlined: bool = False) -> None:
        """With `is_outlined`, a score's arithmetic is a function that is called, instead of being unrolled."""
        self.kb, self.problem, self.spec, self._is_outlined = kb, problem, problem.spec, is_outlined
        self._inlined: dict[tuple[tuple[Node, ...], bool], list[Node]] = {}
        self.outputs = [outputs_for(kb, outputs) for outputs in problem.outputs]
        results = self._results = {at: x for at, x in enumerate(self.spec.results) if at != problem.shared}
        self._values = {at: casts.cast(x.value, dt.float32) for at, x in results.items() if x.value}

    def in_order(self, at: Coordinates) -> tuple[Index, ...]:
        """The coordinates as b, h, i and j."""
        return (at.b, at.h, at.streamed, at.stationary) if self.spec.side else tuple(at)

    def inlined(self, roots: Sequence[Node], per_score: bool) -> list[Node]:
        if (key := (tuple(roots), per_score)) not in self._inlined:
            self._inlined[key] = self.problem.inlined(roots, per_score)
        return self._inlined[key]

    def placed(
        self, roots: Sequence[Node], at: Coordinates, known: Mapping[Node, Node] = {}, per_score: bool = False
    ) -> list[Node]:
        """Some of the spec's scalars, at these coordinates. `known` has values for givens, placeholders and reads."""
        kb, places = self.kb, self.in_order(at)
        roots = with_host_addresses(kb, with_replacements(self.inlined(roots, per_score), known))
        variables = dict(zip(COORDINATES.values(), places, strict=True))
        scalars = dict(zip(PLACES, map(kb.scalar, places), strict=True))

        def at_these_coordinates(node: Node) -> Node:
            return scalars.get(node) or _as_index(map_indices(node, lambda x: ix.substitute(x, variables)))

        return rewritten(roots, at_these_coordinates)

    def compute(
        self,
        name: str,
        roots: Sequence[Node],
        at: Coordinates,
        known: Mapping[Node, Node] = {},
        per_score: bool = False,
    ) -> list[Node]:
        return self.kb.evaluate(name, self.placed(roots, at, known, per_score))

    def integer(self, name: str, root: Node, at: Coordinates) -> Index:
        return self.kb.let(name, self.compute(f"{name}_value", [root], at)[0])

    def log2_scale(self) -> Node:
        """What a logit is multiplied by before `exp2`."""
        (scale,) = self.compute("scale", [self.spec.gain or ONE], Coordinates(0))
        return self.kb.value("log2_scale", mapped("multiply", scale, constant(1.44269504, dt.float32)))

    def hoist(self, scope: str, at: Coordinates, dests: Sequence[Element], is_live: Node = TRUE) -> None:
        """Stores the values that are computed once for a "tile", a "row" or a "column"; or zeros, unless it is live."""
        kb, nodes = self.kb, self.problem.hoisted[scope]
        for dest in dests if is_live is not TRUE else ():
            kb.store(dest, 0)
        with kb.when(all_of(is_live, bool(nodes))):
            for dest, value in zip(dests, self.compute(f"{scope}_value", nodes, at), strict=True):
                kb.store(dest, value)

    def hoisted(self, scope: str, values: Sequence[Node]) -> dict[Node, Node]:
        return dict(zip((self.problem.placeholders[x] for x in self.problem.hoisted[scope]), values, strict=True))

    def uses(self, roots: Sequence[Node]) -> set[Node]:
        return set(toposort(self.inlined(roots, True)))

    @property
    def value_roots(self) -> list[Node]:
        return list(self._values.values())

    def per_score(self, name: str, roots: Sequence[Node], at: Coordinates, known: Mapping[Node, Node]) -> list[Node]:
        kb = self.kb
        if not self._is_outlined:
            return self.compute(name, roots, at, known, True)
        # The function takes copies, since the registers of an array that it captured would move to memory.
        used = self.uses(roots)
        inputs = [node for node in known if node in used]
        known = dict(zip(inputs, kb.evaluate("argument", [known[node] for node in inputs]), strict=True))
        at = Coordinates(*(kb.let("coordinate", x) for x in at))
        results = [kb.registers(name, root.dtype, 1)[0] for root in roots]
        with kb.outlined():
            for dest, value in zip(results, self.compute(name, roots, at, known, True), strict=True):
                kb.store(dest, value)
        return kb.evaluate(name, results)

    def mask(self, at: Coordinates, known: Mapping[Node, Node]) -> Node:
        return self.per_score("is_unmasked", [self.spec.mask], at, known)[0] if self.spec.mask else TRUE

    def weights(
        self,
        at: Coordinates,
        known: Mapping[Node, Node],
        reductions: Sequence[Element],
        roots: Sequence[Node] = (),
        held: Mapping[int, Element] = {},
    ) -> dict[int, Node]:
        """Adds a score to its row's reductions, and stores any result of its own. Gives its weight in each matmul.

        `roots` may stand in for the `value_roots`. The results that are `held` go to those registers, not to memory.
        """
        kb, problem = self.kb, self.problem
        values = dict(zip(self._values, self.per_score("weight", roots or self.value_roots, at, known), strict=True))
        for which, total in zip(problem.reductions, reductions, strict=True):
            kb.update(total, self.combiner(which), values[which])
        for which in (which for which in values if self.spec.results[which].kind == "each"):
            if which in held:
                kb.store(held[which], values[which])
                continue
            places = self.in_order(at)
            with kb.when(all_of(*map(less, places[2:], self.spec.grid[2:]))):
                self.define_axes(places)
                result = self.accumulator(which)
                store_element(kb, self.outputs[which], {result: casts.cast(values[which], result.dtype)})
        return {slot: values[which] for slot, which in problem.weighted.items()}

    def combiner(self, which: int) -> str:
        return "maximum" if self.spec.results[which].kind == "max" else "add"

    def accumulator(self, which: int) -> Node:
        return Accumulator((), (), self.spec.results[which].dtype, which)

    def define_axes(self, values: Sequence[Index]) -> None:
        for name, value in zip(AXES, values, strict=False):
            self.kb.define(name, value)

    def finish_row(
        self, at: Coordinates, kept: Node, stores: Node, row_max: Node, row_sum: Node, reductions: Sequence[Node]
    ) -> dict[int, Node]:
        """Stores a row's single numbers, and gives the factor by which each matmul's row is to be scaled."""
        problem = self.problem
        known = {KEPT: kept, ROW_MAX: where(kept, row_max, MINUS_INFINITY), ROW_SUM: where(kept, row_sum, ZERO)}
        finishes = {which: result.finish for which, result in self._results.items() if result.finish}
        values = dict(zip(problem.reductions, reductions, strict=True)) | dict.fromkeys(problem.weighted.values(), ONE)
        values |= zip(finishes, self.compute("finished", list(finishes.values()), at, known), strict=True)
        scales = {slot: values.pop(which) for slot, which in problem.weighted.items()}
        with self.kb.when(stores):
            for which, value in values.items():
                store_element(self.kb, self.outputs[which], {self.accumulator(which): value})
        return scales
