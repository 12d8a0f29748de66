"""Chooses how each scatter with a reduction runs. No method has float atomics, so each fixes the order of its sums.

- A few values are compared with every target, in an ordinary reduction.
- Narrow rows with few targets go to bins that are private to a warp or a thread.
- On the CPU, other values are combined in memory, one after another, unless most wide rows get none.
- The rest are sorted by target, and each target's segment is reduced.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import dense_strides
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import Graph, constant, toposort, viewed
from fusewright.ir.index import Index
from fusewright.ir.nodes import Anchor, Broadcast, Input, Node, Reshape, Scatter
from fusewright.ir.scalars import IndexValue
from fusewright.ir.scatter import BinReduce, ScatterReduce, SegmentReduce, identity, is_sparse
from fusewright.ir.target import BUSY_THREADS, SECTOR_BYTES
from fusewright.ops import casts, indexing, number, reductions, scatter, sorting, views
from fusewright.ops.array import Array
from fusewright.ops.creation import full, iota
from fusewright.ops.elementwise import where
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.passes.segments import must_be_serial, split
from fusewright.schedule.inline import own_indices
from fusewright.templates.scalars import LONGEST, Scalars
from fusewright.templates.scatter.problem import MOST_BIN_BYTES

#: On a GPU, comparing this many values with each target hides behind the stores. So does a small total of comparisons.
_FEW_VALUES, _FEW_COMPARISONS = 8, 1 << 20
#: Private bins take each column separately, so they suit rows of at most this many.
_FEW_COLUMNS = 4
#: On a GPU they also suit up to this many values in all, for which a sort's launches take longer than the work.
_FEW_BINNED = 1 << 16
#: A set of private bins gets at least this many values, on a GPU and on the CPU.
_GPU_PART, _CPU_PART = 256, 1 << 15
#: This many sets of bins are enough for all of a CPU's threads.
_CPU_PARTS = 64


class _Axes(NamedTuple):
    """The roles of a scatter's axes. `own` maps a target axis to the values' axis that is its coordinate.

    No other coordinate varies along a column axis. Those are `inner` if they follow all others in memory, and else
    `outer`. The rest of the own axes are the `batch`, and the `keyed` axes have computed coordinates.
    """

    own: dict[int, int]
    outer: list[int]
    batch: list[int]
    keyed: list[int]
    inner: list[int]


def _elements(node: ScatterReduce, rewriter: Rewriter) -> list[Node] | None:
    """The mask and the coordinates as scalars, with a variable for each axis of the values."""
    roots, guards = node.args[2:], rewriter.guards
    stored: set[Node] = {x for x in toposort(roots) if isinstance(x, Input | Anchor)}
    buffers = {x: rewriter.layouts.likely_buffer(x) for x in toposort(roots, stored) if x in stored}
    scalars = Scalars(buffers, roots, guards)
    place = [ix.variable(f"axis{axis}", length) for axis, length in enumerate(roots[0].shape)]
    try:
        return [scalars.of(root, place) for root in roots]
    except ScheduleError:  # they have too many views to inline
        return None


def _axes_of(node: ScatterReduce, rewriter: Rewriter) -> _Axes:
    lengths, own, computed = node.args[1].shape, dict[int, int](), list[Node]()
    names = {f"axis{axis}": axis for axis in range(len(lengths))}
    for axis, element in enumerate(_elements(node, rewriter) or (), -1):
        source = names.get(ix.lone_symbol(element.index) or "") if isinstance(element, IndexValue) else None
        if source is not None and source not in own.values() and lengths[source] == node.shape[axis]:
            own[axis] = source
        else:
            computed.append(element)
    used = ix.names(*(index for scalar in toposort(computed) for index in own_indices(scalar)))
    order = rewriter.layouts.order(node)
    columns = [axis for axis in order if axis in own and f"axis{own[axis]}" not in used]
    last = max((at for at, axis in enumerate(order) if axis not in columns and node.shape[axis] != 1), default=-1)
    outer, inner = ([axis for axis in columns if (order.index(axis) > last) == side] for side in (False, True))
    batch = [axis for axis in order if axis in own and axis not in columns]
    return _Axes(own, outer, batch, [axis for axis in order if axis not in own], inner)


def _regrouped(x: Array, groups: Sequence[Sequence[int]]) -> Array:
    """x with one axis for each group of its axes, and only the first element of the others.

    It looks through broadcasts and reshapes, so that scatters of different widths get the same node for their keys.
    """
    kept = [axis for group in groups for axis in group]
    shape = [length if axis in kept else 1 for axis, length in enumerate(x.extents)]
    x = Array(x.node.args[0]) if isinstance(x.node, Broadcast) else x
    for axis in (axis for axis in range(x.ndim) if axis not in kept):
        x = views.sliced(x, axis, 0, 1)
    x = views.expanded(x, shape)
    if kept != sorted(kept):
        x = views.permute_dims(x, [*kept, *(axis for axis in range(x.ndim) if axis not in kept)])
    while isinstance(x.node, Reshape):
        x = Array(x.node.args[0])
    return views.reshaped(x, [ix.product(shape[axis] for axis in group) for group in groups])


class _Scatter:
    """A scatter of values [outer, batch, count, inner] by keys [batch, count], to [outer, batch, targets, inner].

    A masked value has the key `targets`.
    """

    def __init__(self, node: ScatterReduce, axes: _Axes, rewriter: Rewriter) -> None:
        self.node, self.axes, self.mode, self.rewriter = node, axes, node.mode, rewriter
        values, mask, *coordinates = map(Array, node.args[1:])
        outer, batch, inner = ([axes.own[axis] for axis in group] for group in (axes.outer, axes.batch, axes.inner))
        listed = [axis for axis in range(values.ndim) if axis not in (*outer, *batch, *inner)]
        self._groups = outer, batch, listed, inner
        self.values = _regrouped(values, self._groups)
        self.outer, self.batch, self.count, self.inner = self.values.extents
        lengths = [node.shape[axis] for axis in axes.keyed]
        self.targets = ix.product(lengths)
        keys = None
        for axis, stride in zip(axes.keyed, dense_strides(lengths), strict=True):
            term = casts.convert(_regrouped(coordinates[axis], [batch, listed]), dt.int32)
            term = term if stride == 1 else term * number.wrap(stride)
            keys = term if keys is None else keys + term
        self.keys = full((self.batch, self.count), 0, dtype=dt.int32) if keys is None else keys
        self.is_masked = viewed(mask.node) is not constant(True, dt.bool_)
        if self.is_masked:
            self.keys = where(_regrouped(mask, [batch, listed]), self.keys, number.wrap(self.targets))

    def finished(self, totals: Array) -> Array:
        """The scatter's result, from each target's total."""
        order = [*self.axes.outer, *self.axes.batch, *self.axes.keyed, *self.axes.inner]
        totals = views.reshaped(totals, [self.node.shape[axis] for axis in order])
        totals = views.permute_dims(totals, [order.index(axis) for axis in range(len(order))])
        return scatter.combined(Array(self.node.args[0]), totals, self.mode)

    def _reduced(self, x: Array, axis: int) -> Array:
        return reductions.reduced(x, PRIMITIVES[self.mode], identity(self.mode, x.dtype), (axis,))

    def by_comparing(self) -> Array:
        targets = casts.convert(iota((self.targets, 1, 1), 0), dt.int32)
        is_own = self.keys[:, None, :, None] == targets
        nothing = Array(identity(self.mode, self.values.dtype))
        return self.finished(self._reduced(where(is_own, self.values[:, :, None], nothing), 3))

    def by_bins(self, parts: Index) -> Array:
        """Each part of each column's values gets its own bins, and a reduction then combines the parts."""
        length, columns = views.as_extents(ix.ceil_div(self.count, parts))[0], (self.outer, self.batch, self.inner)
        rows = ix.product(columns) * parts

        def in_parts(x: Array, padding: Array) -> Array:
            x = views.expanded(views.moveaxis(x, -1, -2), (*columns, self.count))
            if parts != 1:
                x = views.padded(x, [0] * x.ndim, views.expanded(padding, (*columns, parts * length)))
            return views.reshaped(x, (rows, length))

        nothing = Array(identity(self.mode, self.values.dtype))
        keys = in_parts(self.keys[..., None], casts.convert(number.wrap(self.targets), dt.int32))
        values = in_parts(self.values, nothing)
        if self.rewriter.target.is_gpu:
            bins = Array(BinReduce((values.node, keys.node), (rows, self.targets), values.dtype, self.mode))
        else:
            empty = views.expanded(nothing, (rows, *views.as_extents(self.targets + 1)))
            bins = scatter.at([iota(keys.extents, 0), keys])(empty, values, self.mode)
            bins = views.sliced(bins, 1, 0, self.targets)
        totals = self._reduced(views.reshaped(bins, (*columns, parts, self.targets)), 3)
        return self.finished(views.moveaxis(totals, 2, 3))

    def in_memory(self) -> Array:
        x, values, mask, *coordinates = map(Array, self.node.args)
        return casts.convert(scatter.at(coordinates, mask)(scatter.widened(x), values, self.mode), x.dtype)

    def _sorted(self) -> tuple[Array, Array, Array]:
        return scatter.grouped(views.reshaped(self.keys, (self.count,)), self.targets, self.targets + self.is_masked)

    def _totals(self, keys: Array, order: Array, offsets: Array) -> Array:
        values = views.reshaped(self.values, (self.outer, self.count, self.inner))
        totals = scatter.segment_reduced(values, 1, offsets[:-1], offsets[1:], self.mode, order)
        return split(totals, self.rewriter, keys)

    def by_sorting(self) -> Array:
        """There is a segment for each target. This method and the next need a batch of 1."""
        return self.finished(self._totals(*self._sorted()))

    def by_sorting_in_place(self) -> Array:
        """There is a segment for each sorted value. The last value of each target gets all of them, and stores."""
        keys, order, _ = self._sorted()
        offsets = sorting.search(keys, views.concat([keys, full((1,), number.wrap(self.targets), dtype=dt.int32)]))
        totals, is_last = self._totals(keys, order, offsets), offsets[:-1] < offsets[1:]
        outer, _, listed, inner = self._groups
        x, _, _, *coordinates = map(Array, self.node.args)
        places = [scatter.rows_at(_regrouped(place, [outer, listed, inner]), order, 1) for place in coordinates]
        new = scatter.combined(indexing.gather(x, places, totals.extents), totals, self.mode)
        return Array(indexing.scatter(x, new, is_last[:, None], places))


def _updates_input(node: Node, graph: Graph) -> bool:
    """Whether the node is among the scatters that lead from an input to its new value."""
    for value in graph.writes.values():
        chain = [value]
        while isinstance(chain[-1], Scatter):
            chain.append(chain[-1].args[0])
        if node in chain and isinstance(chain[-1], Input):
            return True
    return False


def _parts(flat: _Scatter) -> Index:
    """Into how many parts each column's values are cut, so that there are enough of them to keep the device busy."""
    guards, target = flat.rewriter.guards, flat.rewriter.target
    bins, columns = guards.value(flat.targets), guards.value(flat.outer * flat.batch * flat.inner)
    shortest = max(_GPU_PART, bins // 4) if target.is_gpu else max(_CPU_PART, 16 * bins)
    wanted = (BUSY_THREADS // target.warp_size * target.sm_count if target.is_gpu else _CPU_PARTS) // columns
    if wanted < 2 or guards.prefers(flat.count, 2 * shortest):
        return 1
    return guards.extent(guards.minimum(ix.ceil_div(flat.count, shortest), wanted))


def _without_sorting(flat: _Scatter) -> Array | None:
    """By comparing or by bins, if either suits. Both write every target."""
    guards, is_gpu = flat.rewriter.guards, flat.rewriter.target.is_gpu
    if flat.count == 1 or flat.targets == 1:
        return flat.by_comparing()
    comparisons = ix.product(flat.node.shape) * flat.count
    if is_gpu and (guards.prefers(flat.count, _FEW_VALUES) or guards.prefers(comparisons, _FEW_COMPARISONS)):
        return flat.by_comparing()
    bin_bytes = flat.targets * flat.values.dtype.itemsize
    is_narrow = guards.prefers(flat.inner, _FEW_COLUMNS)
    is_small = is_gpu and not is_narrow and guards.prefers(flat.count * flat.inner, _FEW_BINNED)
    if (is_narrow or is_small) and guards.at_most(bin_bytes, MOST_BIN_BYTES):
        parts = _parts(flat)
        return flat.by_bins(parts) if is_gpu or parts != 1 else None
    return None


def _lowered(node: ScatterReduce, rewriter: Rewriter) -> Array:
    guards, axes = rewriter.guards, _axes_of(node, rewriter)
    flat = _Scatter(node, axes, rewriter)
    if not all(guards.allows(flat.batch * length, LONGEST) for length in (flat.count, flat.targets)):
        raise ScheduleError(f"a scatter with a reduction takes at most {LONGEST} indices and targets. Do it in pieces.")
    has_few_values = is_sparse(node, guards)
    in_place = has_few_values and _updates_input(rewriter.originals[node], rewriter.graph)
    is_serial = must_be_serial(node, rewriter)
    if not (in_place or is_serial) and (result := _without_sorting(flat)) is not None:
        return result
    # Narrow rows share their sectors, so a copy and then the few stores cost less than a segment for every target.
    is_narrow = guards.prefers(flat.inner * flat.values.dtype.itemsize, SECTOR_BYTES)
    visits_few = in_place or (has_few_values and is_narrow)
    suits_memory = is_serial or not has_few_values or (visits_few and node.dtype is flat.values.dtype)
    if suits_memory and not rewriter.target.is_gpu:
        return flat.in_memory()
    keyed = [axis for axis in rewriter.layouts.order(node) if axis in (*axes.batch, *axes.keyed)]
    flat = _Scatter(node, axes._replace(batch=[], keyed=keyed), rewriter)
    return flat.by_sorting_in_place() if visits_few else flat.by_sorting()


def _prepared(node: Node, rewriter: Rewriter) -> Array:
    return _lowered(node, rewriter) if isinstance(node, ScatterReduce) else split(Array(node), rewriter)


def prepare_scatters(graph: Graph, context: Context) -> Graph:
    if not any(isinstance(node, ScatterReduce | SegmentReduce) for node in toposort(graph.results)):
        return graph
    return Rewriter(graph, context).apply((ScatterReduce, SegmentReduce), _prepared)
