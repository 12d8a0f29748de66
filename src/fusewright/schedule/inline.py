"""A stage's body: the graph under the stage, reduced to the scalar work for one element.

The scalars are nodes of shape (): constants, run-time scalars, the elementwise primitives, and those of ir/scalars.py.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Generator, Sequence
from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir import nodes
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import constant, is_map, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Check, Node, Pad, Reshape, Scatter
from fusewright.ir.scalars import Bind, Holds, IndexValue, Read, Source
from fusewright.ops.pointwise import depending_on, mapped
from fusewright.schedule.stage import Stage

#: Views can make inlining exponential, so a body may evaluate each node only this often on average.
_REPEATS = 24
#: Each reshape can deepen an index and multiply its length. The planner materialises a value whose index exceeds these
#: limits, and a body is refused at `_SLACK` times as much. A strided 3-D convolution's gradient reaches 1,800 and 9.
_LONGEST_INDEX, _DEEPEST_INDEX, _SLACK = 2500, 16, 4


class Use(NamedTuple):
    """A node's element, wanted only where each of `when` is below 0."""

    node: Node
    at: tuple[Index, ...]
    when: tuple[Index, ...] = ()


class Body(NamedTuple):
    """The scalars that a stage computes for one element."""

    value: Node
    dest: Read[Buffer] | None  # a read of the element that a store overwrites
    predicate: Node | None  # whether a scatter stores
    masks: tuple[Index, ...]  # where a reduction has anything to accumulate
    uses: Sequence[Use]

    @property
    def roots(self) -> list[Node]:
        return [node for node in (self.dest, self.value, self.predicate) if node is not None]

    @property
    def reads(self) -> list[Read[Buffer | Stage]]:
        return [node for node in toposort(self.roots) if isinstance(node, Read)]

    @property
    def producers(self) -> list[Stage]:
        """The stages whose results the body reads."""
        return [read.source for read in self.reads if isinstance(read.source, Stage)]


def map_conditions(
    conditions: Sequence[Index], change: Callable[[Index], Index], known: Sequence[Index] = ()
) -> tuple[Index, ...]:
    """Applies `change` to each condition, and drops those that always hold or are among the `known` ones."""
    return tuple(condition for condition in ix.conditions(map(change, conditions)) if condition not in known)


def map_indices(node: Node, change: Callable[[Index], Index], known: Sequence[Index] = ()) -> Node:
    """The scalar with `change` applied to its own indices, and without the conditions that are `known` to hold."""
    match node:
        case Read():
            when = map_conditions(node.when, change, known)
            return Read(node.args, (), node.dtype, node.source, tuple(map(change, node.at)), when)
        case IndexValue():
            return IndexValue(node.args, (), node.dtype, change(node.index))
        case Holds():
            return Holds(node.args, (), node.dtype, map_conditions(node.conditions, change, known))
    return node


def own_indices(node: Node) -> tuple[Index, ...]:
    if isinstance(node, Read):
        return (*node.at, *node.when)
    return (node.index,) if isinstance(node, IndexValue) else node.conditions if isinstance(node, Holds) else ()


def regroups(reshape: Node) -> bool:
    """Whether a reshape does more than add or drop axes of length 1."""
    return [n for n in reshape.shape if n != 1] != [n for n in reshape.args[0].shape if n != 1]


def is_tangled(node: Node, at: Sequence[Index], slack: int = 1) -> bool:
    """Whether the node is a reshape that would lengthen an index that is already too long."""
    if not isinstance(node, Reshape) or not regroups(node):
        return False
    return sum(map(ix.length, at)) > slack * _LONGEST_INDEX or any(ix.depth(i) > slack * _DEEPEST_INDEX for i in at)


def padded_index(pad: Pad, at: Sequence[Index]) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
    """Where a pad's element lies in the inner value, and the conditions under which it does."""
    index = tuple(i - start for i, start in zip(at, pad.starts, strict=True))
    return index, inside(index, pad.args[0].shape, pad.shape)


def inside(index: Sequence[Index], part: Sequence[Index], whole: Sequence[Index]) -> tuple[Index, ...]:
    """The conditions for an index to lie in a part of some whole shape."""
    axes = zip(index, part, whole, strict=True)
    return ix.conditions(edge for i, n, outer in axes if n != outer for edge in (-1 - i, i - n))


def source_index(node: Node, index: Sequence[Index]) -> tuple[Index, ...]:
    """Where a view's element lies in its argument."""
    if isinstance(node, nodes.Permute):
        return tuple(index[node.axes.index(axis)] for axis in range(len(index)))
    if isinstance(node, nodes.Slice):
        return tuple(start + i * step for i, start, step in zip(index, node.starts, node.steps, strict=True))
    if isinstance(node, nodes.Window):
        axis, step, gap = node.axis, node.step, node.dilation
        return (*index[:axis], index[axis] * step + index[axis + 1] * gap, 0, *index[axis + 2 :])
    if not isinstance(node, Reshape):
        return tuple(index)
    shape = node.args[0].shape
    if not regroups(node):
        moved = iter(i for i, n in zip(index, node.shape, strict=True) if n != 1)
        return tuple(0 if n == 1 else next(moved) for n in shape)
    # Axes whose lengths have the same product on both sides are a group of their own. So an index that a pad takes out
    # of its range does not reach the other groups.
    inner_sizes = {ix.product(node.shape[axis:]): axis for axis in range(len(node.shape))}
    found: list[Index] = []
    end, new_end = len(shape), len(node.shape)
    for start in reversed(range(len(shape))):
        new_start = inner_sizes.get(ix.product(shape[start:])) if start else 0
        if new_start is not None and new_start <= new_end:
            flat = ix.dot(index[new_start:new_end], dense_strides(node.shape[new_start:new_end]))
            found[:0] = _unflattened(flat, shape[start:end])
            end, new_end = start, new_start
    return tuple(found)


def _unflattened(flat: Index, shape: Sequence[Index]) -> list[Index]:
    found: list[Index] = []
    for axis in reversed(range(len(shape))):
        flat, last = (0, flat) if all(n == 1 for n in shape[:axis]) else ix.divide(flat, shape[axis])
        found.insert(0, last)
    return found


def _index_under_casts(value: Node) -> Index | None:
    """The index that an integer scalar is equal to, if it is one, or a conversion of one that cannot wrap."""
    if isinstance(value, IndexValue):
        return value.index
    if not isinstance(value, nodes.Cast) or value.dtype.kind not in "iu":
        return None
    index, greatest = _index_under_casts(value.args[0]), dt.limits(value.dtype)[1]
    return index if index is not None and ix.nonnegative(index) and ix.nonnegative(greatest - index) else None


class Inliner:
    """Turns elements of a graph's nodes into scalars."""

    def __init__(
        self, source: Callable[[Node], object], size: int, owner: object, checked: Container[Node] = ()
    ) -> None:
        """`source` gives the buffer or stage that a node is read from, or None to inline it.

        `size` counts the fusion's nodes, and `owner` is what messages name. Reading a node in `checked` runs a check.
        """
        self.source, self.size, self.owner, self.checked = source, size, owner, checked
        self.values: dict[Use, Node] = {}
        self.binds: dict[str, Node] = {}
        self.bound: dict[Node, str] = {}
        self._checks: set[Node] = set()  # the checks so far, and the reads of stages that run one
        self._coordinates: dict[Node, None] = {}  # of the gathers since the last result
        self._emitted: set[Node] = set()  # the scalars that the results so far depend on

    def _binds_in(self, *indices: Index) -> tuple[Node, ...]:
        return tuple(self.binds[name] for name in sorted(ix.names(*indices) & self.binds.keys()))

    def read(self, source: Source, dtype: dt.DType, at: Sequence[Index], when: tuple[Index, ...] = ()) -> Read[Source]:
        return Read(self._binds_in(*at, *when), (), dtype, source, tuple(at), when)

    def holds(self, conditions: tuple[Index, ...]) -> Holds:
        return Holds(self._binds_in(*conditions), (), dt.bool_, conditions)

    def as_index(self, value: Node, extent: Index) -> Index:
        if (index := _index_under_casts(value)) is not None:
            return index
        name = self.bound.setdefault(value, f"g{len(self.bound)}")
        self.binds[name] = Bind((value,), (), value.dtype, name)
        # The algebra replaces an index into an axis of length 1 by 0, so a scatter would lose the index's check.
        is_checked = extent == 1 and not self._checks.isdisjoint(toposort([value]))
        return ix.variable(name, 2 if is_checked else extent)

    def _has_dead_check(self, value: Node) -> bool:
        return not self._checks.isdisjoint(set(toposort([value])) - self._emitted)

    def value(self, root: Use) -> Node:
        return self.together([root])[0]

    def together(self, roots: Sequence[Use]) -> list[Node]:
        """The scalars for one statement's operands.

        A gathered element need not depend on its index: the axis may have length 1, or be a broadcast.
        Only what a stored value depends on is printed, so the first scalar is made to depend on such an index's check.
        """
        first, *others = map(self._inlined, roots)
        if self._checks:
            self._emitted.update(toposort([first, *others]))
            for coordinate in filter(self._has_dead_check, self._coordinates):
                first = depending_on(first, coordinate)
                self._emitted.update(toposort([coordinate]))
        self._coordinates.clear()
        return [first, *others]

    def _check(self, scalar: Node) -> Node:
        self._checks.add(scalar)
        return scalar

    def _inlined(self, root: Use) -> Node:
        """Runs `steps` on its own stack, since graphs are deeper than Python's."""
        stack = [(root, self.steps(root))]
        result: Any = None
        while stack:
            use, steps = stack[-1]
            try:
                wanted = steps.send(result)
            except StopIteration as finished:
                result = self.values[use] = finished.value
                stack.pop()
                continue
            axes = zip(wanted.at, wanted.node.shape, strict=True)
            wanted = wanted._replace(at=tuple(0 if n == 1 else i for i, n in axes))
            result = self.values.get(wanted)
            if result is None:
                stack.append((wanted, self.steps(wanted)))
            if len(self.values) > _REPEATS * self.size:
                raise ScheduleError(f"the {self.owner} would recompute its operands too often. Cache some of them.")
        return self.values[root]

    def steps(self, use: Use) -> Generator[Use, Node, Node]:
        node, index, when = use
        if (source := self.source(node)) is not None:
            read = self.read(source, node.dtype, index, when)
            return self._check(read) if node in self.checked else read
        if isinstance(node, nodes.Constant | nodes.Scalar):
            return node
        if isinstance(node, nodes.Iota):
            bind = self.binds.get(ix.lone_symbol(index[node.axis]) or "")
            if bind and bind.dtype is node.dtype:  # a gather from an iota gives its own index
                return bind.args[0]
            return IndexValue(self._binds_in(index[node.axis]), (), node.dtype, index[node.axis])
        if isinstance(node, Scatter):
            raise ScheduleError(f"the {self.owner} reads what a scatter writes, which only a later kernel can do.")
        if isinstance(node, nodes.TemplateOp):
            raise ScheduleError(f"the {self.owner} cannot also compute the {node.op}, which needs a kernel of its own.")
        if is_tangled(node, index, _SLACK):
            raise ScheduleError(f"the {self.owner} reads through too many reshapes. Cache a value between them.")
        if isinstance(node, Pad):
            return (yield from self.padded(node, index, when))
        if isinstance(node, nodes.Gather):
            found = []
            for coordinate, extent in zip(node.args[1:], node.args[0].shape, strict=True):
                scalar = yield Use(coordinate, index, when)
                self._coordinates[scalar] = None
                found.append(self.as_index(scalar, extent))
            return (yield Use(node.args[0], tuple(found), when))
        if not isinstance(node, nodes.Elementwise):
            return (yield Use(node.args[0], source_index(node, index), when))
        args = []
        for arg in node.args:
            args.append((yield Use(arg, index, when)))
        if isinstance(node, Check) and when:
            wanted = mapped("where", self.holds(when), args[0], constant(True, dt.bool_))
            return mapped("bitwise_and", self._check(Check((wanted,), (), dt.bool_, node.failure)), args[0])
        scalar = node.rebuilt(args, ())
        return self._check(scalar) if isinstance(node, Check) else scalar

    def padded(self, pad: Pad, at: tuple[Index, ...], when: tuple[Index, ...]) -> Generator[Use, Node, Node]:
        inner, other = pad.args
        index, within = padded_index(pad, at)
        if any(map(ix.nonnegative, within)):
            return (yield Use(other, at, when))
        value = yield Use(inner, index, ix.conditions(when + within))
        if not within:
            return value
        return mapped("where", self.holds(within), value, (yield Use(other, at, when)))


def inline(stage: Stage) -> Body:
    """The stage's body, in terms of its axes."""
    schedule = stage.schedule

    def source(node: Node) -> Buffer | Stage | None:
        kept = schedule.kept.get(node, stage)
        return schedule.fusion.reads.get(node) if kept is stage else kept

    inliner = Inliner(source, len(schedule.fusion.nodes), stage, schedule.fusion.checked)
    node, index = stage.node, stage.variables
    dest = predicate = None
    masks: tuple[Index, ...] = ()
    value: Node
    if stage.partial:
        value = inliner.read(stage.partial, node.dtype, index)
    elif stage.role == "reduce":
        value = inliner.value(Use(node.args[0], index))
        if is_map(value, "where") and value.args[2] is stage.reduction.identity:
            test, inner, _ = value.args
            if isinstance(test, Holds) and not test.args:  # padding with the identity is only a mask
                masks, value = test.conditions, inner
    elif stage.scatters:
        value, predicate, *coordinates = inliner.together([Use(arg, index) for arg in node.args[1:]])
        predicate = None if predicate is constant(True, dt.bool_) else predicate
        index = tuple(map(inliner.as_index, coordinates, node.shape))
    else:
        value = inliner.value(Use(node, index))
    if stage.role == "store":
        dest = inliner.read(schedule.fusion.writes[node], node.dtype, index)
    return Body(value, dest, predicate, masks, list(inliner.values))
