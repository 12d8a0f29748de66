"""On a GPU, depthwise convolutions and those with narrow groups become direct convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.fusion.layouts import in_order
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.direct_conv import DirectConv, DirectSpec, FilterAxis, Fused
from fusewright.ir.graph import Graph, is_zero, toposort, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import CONV_ARGUMENTS, Conv, InOrder, Node, Pad
from fusewright.ir.target import Target
from fusewright.ops import reductions, views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import equal, where
from fusewright.passes.direct_epilogues import moving_axes, prologue_of, stored_for, with_direct_epilogues
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.templates.convolution.gpu import parts_for
from fusewright.templates.convolution.problem import Shape
from fusewright.templates.scalars import LONGEST

_DTYPES = ("float16", "bfloat16", "float32")
#: Groups that are not whole vectors are packed together up to this many channels.
_WIDEST_PACK = 24
#: Each phase of a data gradient's stride has its own code.
_MOST_PHASES = 16
_CHANNELS_LAST = (0, 2, 3, 1)


def has_direct_kernel(groups: int, rank: int, dtype: str | None, target: Target) -> bool:
    """Whether there are direct kernels for this kind of convolution. `dtype` is the name of its operands' dtype."""
    return target.is_gpu and groups > 1 and rank <= 4 and dtype in _DTYPES


def has_narrow_groups(terms: Index, filters: Index, guards: Guards, target: Target) -> bool:
    """An implicit GEMM is faster for groups of more channels. With TMA it loads its windows far faster."""
    widest = 48 if target.has_tma else 64
    return guards.equal(terms, 1) or all(guards.at_most(width, widest) for width in (terms, filters))


def _packing(groups: int, terms: int, filters: int, width: int) -> int | None:
    """The fewest groups that together have whole vectors of channels, unless that is too many."""
    count = width // math.gcd(width, terms, filters)
    return count if count == 1 or (groups % count == 0 and count * max(terms, filters) <= _WIDEST_PACK) else None


class _Expansion:
    """Builds the direct convolution for one `Conv` node."""

    def __init__(self, node: Conv, rewriter: Rewriter) -> None:
        self.node, self.rewriter, self.guards, self.target = node, rewriter, rewriter.guards, rewriter.target
        self.makes, self.groups, self.is_1d = node.spec.makes, node.spec.groups, len(node.shape) == 3
        self.nodes: dict[str, Node] = dict(zip(CONV_ARGUMENTS[self.makes], node.args, strict=True))
        self.nodes[self.makes] = node
        self.x, self.y = ("output", "input") if self.makes == "input" else ("input", "output")
        self.dtype, self.padding = node.args[0].dtype, node.spec.padding
        self._absorb_padding()

    def _absorb_padding(self) -> None:
        """Zeros around the places of x become the convolution's own padding, which leaves x's vectors aligned."""
        pad = self.nodes[self.x]
        if not isinstance(pad, Pad) or pad in self.rewriter.stored or not is_zero(pad.args[1]):
            return
        inner, starts = pad.args[0], [x for x in pad.starts[2:] if isinstance(x, int)]
        if inner.shape[:2] == pad.shape[:2] and len(starts) == len(self.padding) and 0 not in inner.shape:
            scales = [-stride if self.makes == "input" else 1 for stride in self.node.spec.strides]
            self.padding = tuple(own + x * scale for own, x, scale in zip(self.padding, starts, scales, strict=True))
            self.nodes[self.x] = inner

    def spec(self) -> DirectSpec | None:
        """None if the convolution is better as an implicit GEMM."""
        guards, conv, weight = self.guards, self.node.spec, self.nodes["weight"]
        terms, filters = weight.shape[1], guards.quotient(weight.shape[0], self.groups)
        if guards.is_unknown(guards.resolve(terms * filters)):
            return None
        if not has_narrow_groups(terms, filters, guards, self.target):
            return None
        is_depthwise = guards.equal(terms, 1)
        terms, filters = map(guards.fix, (filters, terms) if self.makes == "input" else (terms, filters))
        geometry = zip(map(guards.fix, weight.shape[2:]), conv.strides, conv.dilations, self.padding, strict=True)
        rows, columns = (FilterAxis(*x, self.makes == "input") for x in [(1, 1, 1, 0), *geometry][-2:])
        channels_last = self.rewriter.layouts.innermost(self.nodes[self.x]) == 1
        spec = DirectSpec(rows, columns, terms, filters, self.makes == "weight", channels_last)
        if is_depthwise:
            return spec
        width = VECTOR_BYTES // self.dtype.itemsize
        if packed := _packing(self.groups, terms, filters, width):
            spec = spec._replace(terms=terms * packed, filters=filters * packed, packed=packed)
        else:
            spec = spec._replace(terms=ix.rounded_up(terms, width), filters=ix.rounded_up(filters, width))
        return spec._replace(uses_mma=True, tf32=conv.tf32)

    def image(self, role: str) -> Array:
        """An input or an output with two spatial axes. A batch of sequences is one image, whose rows they are."""
        x = Array(self.nodes[role])
        return views.expand_dims(views.permute_dims(x, (1, 0, 2)), 0) if self.is_1d else x

    def kept(self, x: Array, order: Sequence[int]) -> Array:
        self.rewriter.stored.append(in_order(x.node, InOrder(tuple(order))))
        return Array(self.rewriter.stored[-1])

    def regrouped(self, x: Array, axis: int, width: Index) -> Array:
        """Pads or cuts the channels of each group to this many."""
        before, after = x.extents[:axis], x.extents[axis + 1 :]
        own = self.guards.quotient(x.extents[axis], self.groups)
        x = views.framed(views.reshaped(x, (*before, self.groups, own, *after)), axis + 1, 0, width)
        return views.reshaped(x, (*before, self.groups * width, *after))

    def is_padded(self, role: str, per_group: int) -> bool:
        return not self.guards.equal(self.nodes[role].shape[1], per_group * self.groups)

    def operand(self, role: str, spec: DirectSpec, per_group: int) -> Array:
        """An image as the kernel reads it: from memory, through a cheap prologue, or from a copy in another layout."""
        node, x = self.nodes[role], self.image(role)
        if self.is_padded(role, per_group):
            return self.kept(self.regrouped(x, 1, per_group), _CHANNELS_LAST)
        is_across = (self.rewriter.layouts.innermost(node) == 1) != spec.channels_last and len(moving_axes(node)) > 1
        if is_across and not spec.uses_mma:
            return self.kept(x, _CHANNELS_LAST if spec.channels_last else range(4))
        self.rewriter.stored += stored_for(node, self.rewriter.stored)
        return x

    def weight(self, spec: DirectSpec) -> Array:
        """The weight as [the result's channels, terms, rows, columns]."""
        w, taps = Array(self.nodes["weight"]), (spec.rows.taps, spec.columns.taps)
        w = views.reshaped(w, (self.groups, self.guards.quotient(w.extents[0], self.groups), w.extents[1], *taps))
        w = views.permute_dims(w, (0, 2, 1, 3, 4)) if self.makes == "input" else w
        packed = spec.packed
        filters, terms = spec.filters // packed, spec.terms // packed
        w = views.framed(views.framed(w, 1, 0, filters), 2, 0, terms)
        if packed > 1:
            w = views.reshaped(w, (self.groups // packed, packed, filters, 1, terms, *taps))
            w = where(_on_diagonal(packed, w.ndim, 1, 3), w, 0)
        w = views.reshaped(w, (self.groups * filters, spec.terms, *taps))
        given = self.nodes["weight"]
        is_as_given = self.makes == "output" and packed == 1 and views.same_extents(w.extents[:2], given.shape[:2])
        if spec.uses_mma and not (is_as_given and self.rewriter.layouts.innermost(given) == 1):
            return self.kept(w, _CHANNELS_LAST)
        if spec.uses_mma:  # every block loads it, so nothing is computed there
            self.rewriter.stored += [viewed(given)] if viewed(given).args else []
            return w
        self.rewriter.stored += stored_for(self.nodes["weight"], self.rewriter.stored)
        return w

    def built(self) -> Array | None:
        spec = self.spec()
        if not spec or (spec.rows.transposed and spec.rows.stride * spec.columns.stride > _MOST_PHASES):
            return None
        terms, filters = spec.terms // spec.packed, spec.filters // spec.packed
        images, _, rows, columns = self.image(self.y).extents
        shape = (images, self.groups * filters, rows, columns)
        constants = prologue_of(self.nodes[self.x], self.rewriter.stored).constants
        spec = spec._replace(fused=Fused(constants))
        parts = parts_for(Shape.of(spec, self.dtype, shape, self.image(self.x).extents, self.guards), self.target)
        pixels = images * rows * columns
        if not parts or not self.guards.allows(pixels, LONGEST // 4):
            return None
        # The number of blocks suits the size hints. With far fewer, a weight gradient's serial sums would be too long.
        most = 2 * self.guards.slack * self.guards.value(pixels)
        self.guards.at_most(pixels, most, for_speed=not spec.is_weight_gradient)
        x = self.operand(self.x, spec, terms)
        if spec.is_weight_gradient:
            return self.summed(spec, x, self.operand(self.y, spec, filters), parts)
        y = Array(DirectConv((x.node, self.weight(spec).node), shape, self.node.dtype, spec))
        y = Array(in_order(y.node, InOrder(_CHANNELS_LAST if spec.channels_last else (0, 1, 2, 3))))
        if self.is_padded(self.y, filters):
            y = self.regrouped(y, 1, self.guards.quotient(self.node.shape[1], self.groups))
        return views.permute_dims(views.squeeze(y, 0), (1, 0, 2)) if self.is_1d else y

    def summed(self, spec: DirectSpec, x: Array, gradient: Array, parts: int) -> Array:
        """The weight gradient, from the kernel's partial sums."""
        taps, packed = (spec.rows.taps, spec.columns.taps), spec.packed
        shape = (parts, *taps, spec.terms, gradient.extents[1])
        sums = Array(DirectConv((x.node, gradient.node), shape, self.node.dtype, spec))
        if spec.uses_mma and packed == 1:  # as a channels-last weight lies, so that the reduction need not transpose
            sums = self.kept(sums, (0, 4, 1, 2, 3))
        filters, terms = spec.filters // packed, spec.terms // packed
        sums = views.reshaped(sums, (parts, *taps, packed, terms, self.groups // packed, packed, filters))
        if packed > 1:
            sums = where(_on_diagonal(packed, sums.ndim, 3, 6), sums, 0)
        total = reductions.sum(sums, (0, 3), dtype=self.node.dtype)
        total = views.reshaped(total, (*taps, terms, self.groups, filters))
        own_filters, own_terms = self.guards.quotient(self.node.shape[0], self.groups), self.node.shape[1]
        total = views.sliced(views.sliced(total, 4, 0, own_filters), 2, 0, own_terms)
        return views.reshaped(views.permute_dims(total, (3, 4, 2, 0, 1)), self.node.shape)


def _on_diagonal(length: int, rank: int, first: int, second: int) -> Array:
    one, other = (iota(views.with_item([1] * rank, axis, length), axis) for axis in (first, second))
    return equal(one, other)


def _as_direct(node: Conv, rewriter: Rewriter) -> Array | None:
    if not has_direct_kernel(node.spec.groups, len(node.shape), node.args[0].dtype.name, rewriter.target):
        return None
    made = _Expansion(node, rewriter).built()
    return None if made is None else Array(in_order(made.node, InOrder(tuple(rewriter.layouts.order(node)))))


def prepare_direct_convs(graph: Graph, context: Context) -> Graph:
    is_grouped = any(isinstance(node, Conv) and node.spec.groups > 1 for node in toposort(graph.results))
    if not (is_grouped and context.target.is_gpu):
        return graph
    return with_direct_epilogues(Rewriter(graph, context, regrouping=True).apply(Conv, _as_direct), context)
