"""Implicit GEMM: a convolution becomes a matmul of views. Its windows are never materialised."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusewright.fusion.layouts import in_order
from fusewright.fusion.ordering import inverted
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import Graph, toposort, viewed
from fusewright.ir.index import Index
from fusewright.ir.nodes import CONV_ARGUMENTS, Cast, Conv, InOrder, Input, Matmul, MatmulSpec, Node, Window
from fusewright.ir.target import LINE_BYTES
from fusewright.ops import casts, linalg, views
from fusewright.ops.array import Array
from fusewright.ops.elementwise import isnan, where
from fusewright.passes.operands import Operands
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.templates.matmul import cost


class _Sliding(NamedTuple):
    """The windows along one axis: its leading zeros, the output length, and the filter's size, stride and dilation."""

    before: int
    places: Index
    taps: int
    step: int
    dilation: int

    @property
    def span(self) -> Index:
        return (self.places - 1) * self.step + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class _Named:
    """An array with a name for each axis."""

    array: Array
    names: tuple[str, ...]

    def length(self, name: str) -> Index:
        return self.array.extents[self.names.index(name)]

    def arranged(self, names: Sequence[str]) -> Array:
        return views.permute_dims(self.array, [self.names.index(name) for name in names])

    def split(self, name: str, **parts: Index) -> _Named:
        at, shape = self.names.index(name), self.array.extents
        array = views.reshaped(self.array, (*shape[:at], *parts.values(), *shape[at + 1 :]))
        return _Named(array, (*self.names[:at], *parts, *self.names[at + 1 :]))

    def merged(self, name: str, *parts: str) -> _Named:
        """Merges the axes `parts` into one, where the first of them was."""
        at = sum(other not in parts for other in self.names[: self.names.index(parts[0])])
        others = [other for other in self.names if other not in parts]
        lengths = [*map(self.length, others[:at]), ix.product(map(self.length, parts)), *map(self.length, others[at:])]
        array = views.reshaped(self.arranged([*others[:at], *parts, *others[at:]]), lengths)
        return _Named(array, (*others[:at], name, *others[at:]))

    def framed(self, name: str, start: int, length: Index) -> _Named:
        return _Named(views.framed(self.array, self.names.index(name), start, length), self.names)

    def sliced(self, name: str, start: Index, length: Index, step: int = 1) -> _Named:
        return _Named(views.sliced(self.array, self.names.index(name), start, length, step), self.names)

    def windows(self, axis: int, sliding: _Sliding) -> _Named:
        """Turns a spatial axis, which the windows span exactly, into their positions and their taps."""
        name, (_, places, taps, step, dilation) = f"place{axis}", sliding
        wide, at = self.split(name, **{name: self.length(name), f"tap{axis}": 1}), self.names.index(name)
        if taps == 1:
            return wide.sliced(name, 0, places, step)
        shape = (*wide.array.extents[:at], places, taps, *wide.array.extents[at + 2 :])
        window = Window((wide.array.node,), shape, wide.array.dtype, at, step, dilation)
        return _Named(wide.array.viewed(window), wide.names)

    def in_phases(self, axis: int, dilation: int, phases: int, count: int) -> _Named:
        """Spaces the taps `dilation` apart with zeros, and splits them into `count` steps of this many phases."""
        name = f"tap{axis}"
        spaced = _Named(views.spaced(self.array, self.names.index(name), dilation), self.names)
        return spaced.framed(name, 0, count * phases).split(name, **{name: count, f"phase{axis}": phases})


def _channels_last(x: _Named) -> tuple[int, ...]:
    """The order in memory for x, whose axes are the images, the groups and channels, then the spatial ones."""
    return (0, *range(3, x.array.ndim), 1, 2)


def _in_tf32(x: Array) -> Array:
    """Rounds to TF32's 10 bits of mantissa, with ties to even."""
    bits = casts.bitcast(x, dt.uint32)
    return where(isnan(x), math.nan, casts.bitcast((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000, dt.float32))


class _Expansion:
    """Builds the matmul for one `Conv` node. Its methods `output`, `input` and `weight` are the three kinds.

    With `by_tma`, the windows are meant for TMA's im2col mode. It needs whole lines of channels, for which `pads`.
    """

    def __init__(self, node: Conv, rewriter: Rewriter, by_tma: bool = False, pads: bool = False) -> None:
        self.node, self.spec, self.guards = node, node.spec, rewriter.guards
        self.by_tma, self.pads = by_tma, pads
        self.layouts, self.target, self.stored = rewriter.layouts, rewriter.target, rewriter.stored
        self.nodes: dict[str, Node] = dict(zip(CONV_ARGUMENTS[self.spec.makes], node.args, strict=True))
        self.nodes[self.spec.makes] = node
        self.axes, w = range(len(self.spec.strides)), self.nodes["weight"]
        self.taps = [self.guards.fix(length) for length in w.shape[2:]]
        self.channels, self.filters = (
            self.guards.resolve(w.shape[1]),
            self.guards.quotient(w.shape[0], self.spec.groups),
        )
        # With one channel in each group, tensor cores would have nothing to sum.
        self.is_direct = self.channels == 1 and self.spec.groups > 1

    def named(self, role: str) -> _Named:
        names = ("all", "channel", *self.each("tap")) if role == "weight" else ("image", "all", *self.each("place"))
        own = {"channel": self.channels} if role == "input" else {"filter": self.filters}
        return _Named(Array(self.nodes[role]), names).split("all", group=self.spec.groups, **own)

    def kept(self, x: _Named, order: Sequence[int]) -> _Named:
        """A materialised copy of x, with its axes in this order in memory."""
        self.stored.append(in_order(x.array.node, InOrder(tuple(order))))
        return _Named(Array(self.stored[-1]), x.names)

    def in_vectors(self, x: _Named, channels_last: bool) -> _Named:
        """A GPU loads windows by whole vectors of channels. If need be, x is first copied to that layout."""
        name, whole, last = x.names[2], VECTOR_BYTES // x.array.dtype.itemsize, _channels_last(x)
        whole //= 2 if self.guards.at_most(count := x.length(name), whole // 2) else 1
        if self.guards.equal(self.guards.quotient(count, whole) * whole, count):
            return x if channels_last else self.kept(x, last)
        return self.kept(x.framed(name, 0, self.guards.extent(ix.ceil_div(count, whole)) * whole), last)

    def windows(self, role: str, slidings: Sequence[_Sliding]) -> _Named:
        x, channels_last = self.named(role), self.layouts.innermost(self.nodes[role]) == 1
        if self.target.is_gpu and not self.is_direct and {*self.taps, *self.spec.strides} != {1}:
            # Only TMA rounds to TF32. The MMA would truncate what threads copy, and every sum would shrink.
            would_truncate = self.spec.tf32 and self.target.has_tma and x.array.dtype is dt.float32 and not self.by_tma
            x = _Named(_in_tf32(x.array), x.names) if would_truncate else x
            x = self.in_vectors(x, channels_last and not would_truncate)
        if self.pads:
            name, line = x.names[2], LINE_BYTES // x.array.dtype.itemsize
            x = x.framed(name, 0, self.guards.extent(ix.ceil_div(self.guards.resolve(x.length(name)), line)) * line)
        bare = x.array.node
        for axis, sliding in enumerate(slidings):
            x = x.framed(f"place{axis}", sliding.before, sliding.span)
        if not self.target.is_gpu and viewed(x.array.node) is not viewed(bare):  # masks would stop its vectors
            x = self.kept(x, _channels_last(x) if channels_last else range(x.array.ndim))
        for axis, sliding in enumerate(slidings):
            x = x.windows(axis, sliding)
        return x

    def input_windows(self) -> _Named:
        spec, places = self.spec, self.nodes["output"].shape[2:]
        return self.windows("input", list(map(_Sliding, spec.padding, places, self.taps, spec.strides, spec.dilations)))

    def weights(self, name: str, length: Index) -> _Named:
        """The weight, padded to `length` along an axis. A depthwise weight is channels-last if the result is."""
        w = self.named("weight")
        if self.is_direct and self.layouts.innermost(self.node) == 1:
            w = self.kept(w, (*range(2, w.array.ndim), 0, 1))
        has_phases = self.spec.makes == "input" and set(self.spec.strides) != {1}
        if self.by_tma and has_phases and self.layouts.innermost(self.nodes["weight"]) != 1:
            w = self.kept(w, (0, 1, *range(3, w.array.ndim), 2))  # a later copy would hide which taps are zero
        return w.framed(name, 0, length)

    def contracted(self, a: _Named, b: _Named, *k_axes: str) -> _Named:
        """Multiplies a and b, summing over the axes `k_axes`. Any other axes that both have are a batch."""
        batch = [name for name in a.names if name in b.names and name not in k_axes]
        rows, columns = ([name for name in x.names if name not in (*batch, *k_axes)] for x in (a, b))
        left, right = a.arranged([*batch, *rows, *k_axes]), b.arranged([*batch, *k_axes, *columns])
        shape = (*map(a.length, (*batch, *rows)), *map(b.length, columns))
        if self.is_direct:
            left = views.reshaped(left, (*left.extents, *[1] * len(columns)))
            right = views.expand_dims(right, tuple(range(len(batch), len(batch) + len(rows))))
            first = len(batch) + len(rows)
            total = linalg.summed_products(left, right, range(first, first + len(k_axes)))
        else:
            lead, depth = shape[: len(batch)], ix.product(map(a.length, k_axes))
            left = views.reshaped(left, (*lead, ix.product(map(a.length, rows)), depth))
            right = views.reshaped(right, (*lead, depth, ix.product(map(b.length, columns))))
            total = linalg.matmul_node(left, right, MatmulSpec(self.spec.tf32))
        return _Named(views.reshaped(total, shape), (*batch, *rows, *columns))

    def each(self, name: str) -> list[str]:
        return [f"{name}{axis}" for axis in self.axes]

    def result(self) -> Array:
        made: Array = getattr(self, self.spec.makes)()
        return made

    def output(self) -> Array:
        x = self.input_windows()
        w = self.weights("channel", x.length("channel"))
        y = self.contracted(x, w, *self.each("tap"), "channel").merged("all", "group", "filter")
        return y.arranged(["image", "all", *self.each("place")])

    def weight(self) -> Array:
        x, columns = self.input_windows(), ("group", "image", *self.each("place"), *self.each("tap"), "channel")
        w = self.contracted(self.named("output"), _Named(x.arranged(columns), columns), "image", *self.each("place"))
        w = w.sliced("channel", 0, self.channels).merged("all", "group", "filter")
        return w.arranged(["all", "channel", *self.each("tap")])

    def input(self) -> Array:
        """Under a stride, an input meets only the taps of its phase. So each phase has its own matmul."""
        spec, lengths, slidings = self.spec, self.node.shape[2:], []
        axes = list(zip(self.taps, spec.strides, spec.dilations, strict=True))
        for (taps, stride, dilation), before, length in zip(axes, spec.padding, lengths, strict=True):
            count, apart = (taps, dilation) if stride == 1 else (-(-((taps - 1) * dilation + 1) // stride), 1)
            places = self.guards.extent(ix.ceil_div(self.guards.resolve(length) + before % stride, stride))
            slidings.append(_Sliding((count - 1) * apart - before // stride, places, count, 1, apart))
        y = self.windows("output", slidings)
        w = self.weights("filter", y.length("filter"))
        for axis, (taps, stride, dilation) in enumerate(axes):
            tap, phase, count = f"tap{axis}", f"phase{axis}", slidings[axis].taps
            y = y.sliced(tap, count - 1, count, -1)
            if stride > 1:  # both operands are zero where a phase has no tap, since infinity times zero is not
                y = y.split(tap, **{tap: count, phase: 1})
                shape = views.with_item(y.array.extents, y.names.index(phase), stride)
                y = _Named(views.expanded(y.array, shape), y.names)
                y = y.merged(tap, tap, phase).sliced(tap, 0, taps, dilation)
                y, w = (operand.in_phases(axis, dilation, stride, count) for operand in (y, w))
        x = self.contracted(y, w, *self.each("tap"), "filter").merged("all", "group", "channel")
        for axis in (axis for axis in self.axes if spec.strides[axis] > 1):
            x = x.merged(f"place{axis}", f"place{axis}", f"phase{axis}")
        for place, before, stride, length in zip(self.each("place"), spec.padding, spec.strides, lengths, strict=True):
            x = x.sliced(place, before % stride, length)
        return x.arranged(["image", "all", *self.each("place")])


def _microseconds(node: Conv, rewriter: Rewriter, by_tma: bool, pads: bool) -> float:
    """The modelled time of an expansion, in a graph of its own. It is infinite if TMA cannot load as it should."""
    context = Context(rewriter.guards.trial(), rewriter.target, rewriter.choices)
    buffers = tuple(replace(rewriter.layouts.likely_buffer(arg), name=f"in{at}") for at, arg in enumerate(node.args))
    alone = node.with_args([Input((), arg.shape, arg.dtype, at) for at, arg in enumerate(node.args)])
    expanding = Rewriter(Graph(buffers, (alone,)), context, regrouping=True)
    graph = expanding.apply(Conv, lambda conv, own: _Expansion(conv, own, by_tma, pads).result())
    preparing = Rewriter(graph, context)
    preparing.stored += graph.stored
    for matmul in (x for x in toposort(graph.results) if isinstance(x, Matmul)):
        operands = Operands(matmul, preparing)
        operands.prepared()
        if not by_tma or operands.shape.loaders[node.spec.makes == "weight"] == "tma":
            return cost.best_microseconds(operands.shape, rewriter.target)
    return math.inf


def _way_to_load(node: Conv, rewriter: Rewriter) -> tuple[bool, bool]:
    """Whether TMA loads the windows, and whether it pads their channels. Threads are slower, but need no padding."""
    has_windows = {*node.spec.strides, *(node if node.spec.makes == "weight" else node.args[1]).shape[2:]} != {1}
    if not (rewriter.target.has_tma and has_windows):
        return False, False
    if _microseconds(node, rewriter, True, False) < math.inf:
        return True, False
    return min((False, False), (True, True), key=lambda way: _microseconds(node, rewriter, *way))


def as_matmul(node: Conv, rewriter: Rewriter, rounded: DType) -> Array:
    """The convolution's implicit GEMM, laid out in memory as the convolution would be.

    Its users see it only as `rounded`. A phase of a strided data gradient has every n-th pixel, so on a GPU it is
    stored channels-last, and then transposed.
    """
    made, order = _Expansion(node, rewriter, *_way_to_load(node, rewriter)).result(), rewriter.layouts.order(node)
    has_phases = node.spec.makes == "input" and node.spec.strides[-1] > 1 and node.args[1].shape[1] != 1
    if rewriter.target.is_gpu and has_phases and rewriter.layouts.innermost(node) != 1:
        channels_last = InOrder((0, *range(2, made.ndim), 1))
        rewriter.stored.append(in_order(casts.convert(made, rounded).node, channels_last))
        made = casts.convert(Array(rewriter.stored[-1]), node.dtype)
    return Array(in_order(made.node, InOrder(tuple(order))))


def expand_convolutions(graph: Graph, context: Context) -> Graph:
    users = inverted({node: node.args for node in toposort(graph.results)})

    def rule(node: Conv, rewriter: Rewriter) -> Array:
        old = rewriter.originals[node]
        seen = {x.dtype if isinstance(x, Cast) and old not in graph.results else old.dtype for x in users[old]}
        return as_matmul(node, rewriter, seen.pop() if len(seen) == 1 and dt.is_narrow(*seen) else node.dtype)

    return Rewriter(graph, context, regrouping=True).apply(Conv, rule)
