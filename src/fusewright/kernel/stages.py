"""The loops of each stage. Masks guard loads, stores and accumulation, never a barrier."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant, replaced, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Check, Elementwise, Field, Map, Node, Pack, Scatter
from fusewright.ir.scalars import Bind, Read
from fusewright.kernel.allreduce import all_reduce, combined, each_element
from fusewright.kernel.ir import Block, Element, For, If, Program, Statement, Store, exchanges, reads_in
from fusewright.kernel.passes.tails import without_masks
from fusewright.kernel.passes.vectorize import WORD_BYTES, is_copied_into
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.schedule import Verified
from fusewright.schedule.allreduce import AllReduce
from fusewright.schedule.inline import own_indices
from fusewright.schedule.nest import BLOCKS, Loop
from fusewright.schedule.placed import Placed, in_order

#: The bytes of a thread's loads that are worth registers of their own.
_MOST_LOADED = 256


def _is_private(node: Node) -> bool:
    return isinstance(node, Read) and node.source.space == "local" and all(isinstance(x, int) for x in node.at)


def _invariants(value: Node, loops: Sequence[Loop]) -> list[Node]:
    """The largest scalars that are the same in every step, and take some work."""
    variables = {loop.name for loop in loops}
    fixed: set[Node] = set()
    found: dict[Node, None] = {}
    for node in toposort([value]):
        if fixed.issuperset(node.args) and variables.isdisjoint(ix.names(*own_indices(node))):
            fixed.add(node)
        else:
            found |= dict.fromkeys(arg.args[0] if isinstance(arg, Bind) else arg for arg in node.args if arg in fixed)
    return [
        node
        for node in found
        if isinstance(node, Elementwise) or (isinstance(node, Read) and node.source.space != "local")
    ]


def _at_first_step(placed: Placed, loops: Sequence[Loop]) -> tuple[Index, ...] | None:
    """The masks in the loops' first step, if no later step can run unless that one does."""

    def grows(mask: Index) -> bool:
        return all((slope := ix.slope(mask, loop.name)) is not None and ix.nonnegative(slope) for loop in loops)

    masks = list(filter(grows, placed.masks))
    if len(masks) < len(placed.masks) - (placed.stage.is_aligned and len(placed.masks) == 2):  # no row is all skew
        return None
    return ix.conditions(ix.substitute(mask, {loop.name: 0 for loop in loops}) for mask in masks)


def _nest(loops: Sequence[Loop], masks: Sequence[Index], body: Block) -> Block:
    """Each mask goes as far out as its variables allow."""
    for loop in reversed(loops):
        inner = tuple(mask for mask in masks if loop.name in ix.names(mask))
        masks = [mask for mask in masks if mask not in inner]
        body = (For(loop.name, loop.extent, loop.binding, (If(inner, body),) if inner else body),)
    return (If(tuple(masks), body),) if masks else body


def _converted(value: Node, dtype: DType) -> Node:
    if value.dtype is dtype:
        return value
    field, own = dt.field_of(dtype), dt.field_of(value.dtype)
    if not (field and own):
        return Cast((value,), (), dtype)
    return Pack(tuple(_converted(Field((value,), (), own, at), field) for at in range(3)), (), dtype)


def _streamed(placed: Placed, tile: Sequence[Loop], walks: Sequence[Loop]) -> list[Element]:
    """The loads that a tile should issue together, before the first waits for its use. Weights are in the cache."""
    value, steps, indices = placed.value, {loop.name for loop in tile}, dict[Node, frozenset[str]]()
    far = {*BLOCKS.values(), *(loop.name for loop in walks)}
    for node in toposort([value]):
        own = node.at if isinstance(node, Read) else own_indices(node)
        indices[node] = ix.names(*own).union(*(indices[arg] for arg in node.args))
    loads = {read for read in reads_in([value]) if read.source.space == "global"}
    last: list[Element] = [node for node in toposort([value], loads) if isinstance(node, Read) and node in loads]
    found = [node for node in last if steps <= indices[node] and (node.args or not far.isdisjoint(indices[node]))]
    lanes = [loop.name for loop in tile if loop.binding == "vector"]
    packed = [node for node in found if lanes and ix.slope(node.at[0], lanes[0]) == 1]
    each = sum(node.dtype.itemsize if node in packed else max(4, node.dtype.itemsize) for node in found)
    size = each * math.prod(ix.content(loop.extent) for loop in tile)
    dest = placed.dest.source
    is_copy = is_copied_into(dest) and (bool(lanes) or value.dtype.itemsize >= WORD_BYTES)
    is_direct = found == [value] and not placed.reduces and (dest.space == "local" or is_copy)
    return found if any(loop.binding == "unroll" for loop in tile) and size <= _MOST_LOADED and not is_direct else []


def _with(placed: Placed, kept: Mapping[Node, Node]) -> Placed:
    """The stage, reading these scalars from where they are kept."""
    if not kept:
        return placed
    new = replaced([placed.value, *placed.dest.args, *filter(None, [placed.predicate])], kept)
    dest = placed.dest.with_args([new[arg] for arg in placed.dest.args])
    return replace(placed, dest=dest, value=new[placed.value], predicate=placed.predicate and new[placed.predicate])


class _Parts(NamedTuple):
    """A reduction's start and finish, which go outside the `spans` innermost loops around it."""

    before: Block
    after: Block
    spans: int


class _Builder:
    def __init__(self, schedule: Verified) -> None:
        self.target, self.numbers = schedule.target, itertools.count()

    def private(self, name: str, dtype: DType, loops: Sequence[Loop]) -> Element:
        """A new buffer's element for each step of the loops."""
        shape = tuple(loop.extent for loop in loops)
        buffer = Buffer(f"{name}{next(self.numbers)}", dtype, shape, dense_strides(shape), space="local")
        return buffer[tuple(loop.counter for loop in loops)]

    def accumulation(self, placed: Placed, value: Node, tile: Sequence[Loop], masks: Sequence[Index]) -> Block:
        reduction = placed.stage.reduction
        accumulator = placed.running[placed.dest.at[0]] if placed.running else placed.dest

        def added(term: Node) -> Block:
            return (Store(accumulator, combined(reduction, accumulator, _converted(term, accumulator.dtype))),)

        apart = [loop for loop in tile if loop.kind != "reduction"]
        passes, start = reduction.combine.passes if isinstance(value, Pack) else (), reduction.identity
        is_sum = reduction.combine is PRIMITIVES["add"] and value.dtype is accumulator.dtype and value.dtype.kind == "f"
        if is_sum and self.target.is_gpu:
            # The error grows with the number of terms, so each step's are summed first. Adding to -0.0 is free.
            passes, start = (reduction.combine,), constant(-0.0, value.dtype)
        if not passes or len(apart) == len(tile):
            return _nest(tile, masks, added(value))
        batch = self.private("batch", value.dtype, apart)
        steps = _nest(apart, (), (Store(batch, start),))
        for primitive in passes:
            steps += _nest(tile, masks, (Store(batch, Map((batch, value), (), value.dtype, primitive)),))
        return steps + _nest(apart, (), added(batch))

    def work(self, placed: Placed, loops: Sequence[Loop]) -> Block:
        """The stage's own loops. The tile is the innermost ones, which are unrolled."""
        tile = list(itertools.takewhile(lambda loop: loop.binding != "serial", reversed(loops)))[::-1]
        walks, first = loops[: len(loops) - len(tile)], _at_first_step(placed, loops)
        once = {node: self.private("once", node.dtype, ()) for node in _invariants(placed.value, loops) if loops}
        if first is None:  # nothing says whether any step runs, so nothing may go before the loops
            once = {}
        placed = _with(placed, once)
        inner = [mask for mask in placed.masks if any(loop.name in ix.names(mask) for loop in tile)]
        streamed = _streamed(placed, tile, walks) if self.target.is_gpu else []
        loaded: dict[Node, Element] = {read: self.private("loaded", read.dtype, tile) for read in streamed}
        steps = tuple(step for read, dest in loaded.items() for step in _nest(tile, inner, (Store(dest, read),)))
        placed, node = _with(placed, loaded), placed.stage.node
        if placed.reduces:
            steps += self.accumulation(placed, placed.value, tile, inner)
        else:
            mode = node.mode if isinstance(node, Scatter) and placed.stage.role == "store" else "set"
            atomic = "" if mode == "set" else mode
            steps += _nest(tile, inner, (Store(placed.dest, placed.value, placed.predicate, atomic),))
        may_fail = any(isinstance(node, Read | Check) and not _is_private(node) for node in toposort(once))
        hoisted = tuple(Store(dest, node) for node, dest in once.items())
        early = _nest((), first, hoisted) if first and may_fail else hoisted
        late = _nest(walks, [mask for mask in placed.masks if mask not in inner], steps)
        return (If((), (*early, *late)),)  # a scope for the stage's names

    def ends(self, placed: Placed, plan: AllReduce) -> tuple[Block, Block]:
        reduction, accumulators, running = placed.stage.reduction, placed.dest.source, placed.running

        def fill(buffer: Buffer, value: Callable[[Index], Node]) -> Block:
            """On a CPU, elements that were stored one by one would stall the vector that loads them."""
            block = each_element(buffer, lambda x, at: (Store(x, _converted(value(at), x.dtype)),))
            is_plain = self.target.is_gpu or buffer.size == 1
            return block if is_plain else tuple(replace(s, binding="vector") for s in block if isinstance(s, For))

        start = fill(running or accumulators, lambda _: reduction.identity)
        finish = all_reduce(reduction, accumulators, plan)
        if running:
            finish = fill(accumulators, lambda at: running[at]) + finish
        return start, finish

    def shared_loop(self, owner: Placed, depth: int, body: Block) -> For:
        """A mask that ends every stage's work for the whole block ends the loop instead.

        A loop with barriers is not peeled, and a branch around each stage would keep them from sharing their work.
        """
        loop, inside = owner.loops[depth - 1], in_order([inner for at, inner in owner.attached if at >= depth])
        others = [placed for placed in inside if placed.reduces or not placed.spans]

        def ends_the_loop(mask: Index) -> bool:
            slope, is_uniform = ix.slope(mask, loop.name), ix.variables(mask) <= {loop.name, *BLOCKS.values()}
            return bool(slope and ix.nonnegative(slope)) and is_uniform and all(mask in x.masks for x in others)

        is_walk = self.target.is_gpu and loop.binding == "serial" and exchanges(body)
        until = tuple(filter(ends_the_loop, owner.masks)) if is_walk else ()
        return For(loop.name, loop.extent, loop.binding, without_masks(body, dict.fromkeys(until)), until, shared=True)

    def in_turn(self, stages: Sequence[Placed]) -> tuple[Block, list[_Parts]]:
        """The statements of consecutive stages. Independent reductions finish together, and so share their barriers."""
        body: list[Statement] = []
        waiting: list[_Parts] = []
        unfinished: dict[Buffer, Block] = {}

        def finish() -> None:
            body.extend(filter(None, itertools.chain(*itertools.zip_longest(*unfinished.values()))))
            unfinished.clear()

        for placed in stages:
            work, after, outside = self.stage(placed)
            joins = self.target.is_gpu and placed.reduces and not placed.attached
            if not joins or any(read.source in unfinished for read in placed.reads):
                finish()
            body += work
            waiting += outside
            unfinished[placed.dest.source] = after
        finish()
        return tuple(body), waiting

    def stage(self, placed: Placed) -> tuple[Block, Block, list[_Parts]]:
        """Its work, what finishes it if it is a reduction, and the parts that belong outside the loops around it."""
        deepest = max((depth for depth, _ in placed.attached), default=0)
        body = self.work(placed, placed.loops[deepest:])
        waiting: list[_Parts] = []
        before, after = self.ends(placed, placed.reduces) if placed.reduces else ((), ())
        if placed.spans and not placed.reduces:  # it copies the results of its producer
            body, after = (), body
        for depth in reversed(range(deepest + 1)):
            producers, outside = self.in_turn([inner for at, inner in placed.attached if at == depth])
            body, waiting = (*producers, *body), outside + waiting
            if depth:
                due = [parts for parts in waiting if parts.spans == 1]
                waiting = [parts._replace(spans=parts.spans - 1) for parts in waiting if parts.spans > 1]
                body = (
                    *(statement for parts in due for statement in parts.before),
                    self.shared_loop(placed, depth, body),
                    *(statement for parts in due for statement in parts.after),
                )
        if placed.spans:
            return body, (), [*waiting, _Parts(before, after, placed.spans)]
        return (*before, *body), after, waiting


def build_loops(schedule: Verified) -> Program:
    body, _ = _Builder(schedule).in_turn(schedule.stages)
    return Program(
        body, schedule.parallel, schedule.target, schedule.wide_index, schedule.contended, schedule.usual_blocks
    )
