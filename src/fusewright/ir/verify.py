"""The verifier of the graph IR: one rule for each class of node, on its arity, dtypes, shapes and parameters.

A failure is a bug in fusewright, never a user's mistake, so the verifier runs only in tests.
"""

import os
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir import nodes, scan, sorting
from fusewright.ir.attention import Attention, Element, operand_count, scalars_in
from fusewright.ir.direct_conv import DirectConv
from fusewright.ir.graph import Graph, is_map, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scan import Scan
from fusewright.ir.scatter import MODES, BinReduce, ScatterReduce, SegmentReduce, combined_dtype

#: Each requirement, and whether it holds. A rule stops at the first that fails, so later ones may rely on it.
Requirements: TypeAlias = Iterator[tuple[str, bool]]


class InvalidGraph(AssertionError):
    """A graph breaks a rule of the IR."""


def is_enabled() -> bool:
    """Whether the IR is verified after each pass. The tests set FUSEWRIGHT_VERIFY=1."""
    return os.environ.get("FUSEWRIGHT_VERIFY") == "1"


def verify(graph: Graph, guards: Guards, after: str) -> None:
    """Raises InvalidGraph if the graph breaks a rule. `after` names the pass that made it. No guard is added."""
    rules = _Rules(graph, guards)
    for node in (*toposort(graph.results), None):
        for requirement, holds in rules.of_node(node) if node else rules.of_graph():
            if not holds:
                subject = f"{node} of {list(node.args)}" if node else "the graph"
                raise InvalidGraph(f"after {after}, {subject} is invalid: {requirement}.")


def _is_permutation(axes: Sequence[int], rank: int) -> bool:
    return sorted(axes) == list(range(rank))


class _Rules:
    """Lengths that a guard made equal may be written differently, so they are compared at their size hints.

    The hints satisfy every guard. A length that no call has given yet has a made-up hint, and passes any comparison.
    """

    def __init__(self, graph: Graph, guards: Guards) -> None:
        self.graph, self.guards = graph, guards

    def at_most(self, a: Index, b: Index) -> bool:
        return self.guards.is_unknown(b - a) or self.guards.value(b - a) >= 0

    def same(self, a: Sequence[Index], b: Sequence[Index]) -> bool:
        return a == b or (len(a) == len(b) and all(map(self.at_most, a, b)) and all(map(self.at_most, b, a)))

    def has_shape(self, node: Node, shape: Sequence[Index]) -> tuple[str, bool]:
        return f"its shape must be {list(shape)}", self.same(node.shape, shape)

    def inside(self, place: Index, length: Index) -> bool:
        return self.at_most(0, place) and self.at_most(place + 1, length)

    def of_graph(self) -> Requirements:
        graph = self.graph
        for position, value in graph.writes.items():
            yield "it must write only its own inputs", 0 <= position < len(graph.inputs)
            buffer = graph.inputs[position]
            fits = value.dtype is buffer.dtype and self.same(value.shape, buffer.shape)
            yield f"the new value of input {position} must have that input's dtype and shape", fits
        for position, order in graph.orders.items():
            fits = position < len(graph.outputs) and _is_permutation(order, len(graph.outputs[position].shape))
            yield f"the memory order of output {position} must name each of its axes once", fits

    def of_node(self, node: Node) -> Requirements:
        yield "no length may be negative", all(self.at_most(0, length) for length in node.shape)
        match node:
            case nodes.Input() | nodes.Scalar() | nodes.Constant() | nodes.Iota():
                yield "it takes no arguments", not node.args
                yield from self.of_leaf(node)
            case nodes.Elementwise():
                arity = 3 if isinstance(node, nodes.Pack) else 1
                arity = node.primitive.arity if isinstance(node, nodes.Map) else arity
                yield f"it takes {arity} arguments", len(node.args) == arity
                yield "its arguments must have its shape", all(self.same(x.shape, node.shape) for x in node.args)
                yield from self.of_elementwise(node, [x.dtype for x in node.args])
            case nodes.View():
                yield "it takes one argument, of its own dtype", [x.dtype for x in node.args] == [node.dtype]
                yield from self.of_view(node, node.args[0].shape)
            case nodes.Pad():
                yield "it takes two arguments, of its own dtype", [x.dtype for x in node.args] == [node.dtype] * 2
                inner, other = node.args
                yield self.has_shape(node, other.shape)
                yield "it needs a start for each axis", len(node.starts) == len(inner.shape) == len(node.shape)
                for start, length, room in zip(node.starts, inner.shape, node.shape, strict=True):
                    yield "the inner value must fit", self.at_most(0, start) and self.at_most(start + length, room)
            case nodes.Gather():
                yield "its first argument must have its dtype", [x.dtype for x in node.args[:1]] == [node.dtype]
                yield from self.of_coordinates(node.args[1:], node.args[0], node.shape)
            case nodes.Scatter():
                reduces = isinstance(node, ScatterReduce)
                dtypes = [node.dtype, combined_dtype(node.dtype) if reduces else node.dtype, dt.bool_]
                yield (
                    f"it takes an array, values of {dtypes[1]} and a bool mask",
                    [x.dtype for x in node.args[:3]] == dtypes,
                )
                base, value, mask, *coordinates = node.args
                yield self.has_shape(node, base.shape)
                yield "its mask must have its value's shape", self.same(mask.shape, value.shape)
                modes = MODES if reduces else ("set", "max", "add") if node.dtype is dt.int64 else ("set",)
                yield f"its mode must be one of {modes}", node.mode in modes
                yield from self.of_coordinates(coordinates, base, value.shape)
            case SegmentReduce() | BinReduce():
                yield from self.of_grouped(node)
            case nodes.Reduce():
                yield from self.of_reduction(node, node.reduction)
                shape, axes = node.args[0].shape, node.reduction.axes
                yield "it must name some axes, each once", 0 < len(axes) == len({*axes} & {*range(len(shape))})
                yield self.has_shape(node, [length for axis, length in enumerate(shape) if axis not in axes])
            case nodes.PartialReduce():
                yield from self.of_reduction(node, node.spec)
                yield "it must run along a row or a column", node.spec.along in ("row", "column")
                yield "it must add one axis", len(node.shape) == len(node.args[0].shape) + 1
            case nodes.Matmul():
                yield from self.of_operands(node, 3 if node.spec.grouped else 4 if node.scales else 2)
                yield from self.of_matmul(node)
            case nodes.Conv():
                yield from self.of_operands(node, 2)
                yield from self.of_conv(node)
            case DirectConv():
                yield from self.of_operands(node, 2)
                ranks = [len(x.shape) for x in (*node.args, node)]
                yield "it must have two spatial axes", ranks == [4, 4, 5 if node.spec.is_weight_gradient else 4]
            case sorting.Ordering() | sorting.DigitCounts() | sorting.Select() | sorting.Search():
                yield from self.of_sorting(node)
            case Scan():
                yield from self.of_scan(node)
            case Attention():
                yield from self.of_attention(node)
            case _:
                yield "it may only occur inside a kernel or an attention's spec", False

    def of_leaf(self, node: Node) -> Requirements:
        match node:
            case nodes.Input():
                yield "it must be one of the graph's inputs", 0 <= node.position < len(self.graph.inputs)
                buffer = self.graph.inputs[node.position]
                yield f"its dtype must be {buffer.dtype}", node.dtype is buffer.dtype
                yield self.has_shape(node, buffer.shape)
            case nodes.Iota():
                yield "it must be int64, along one of its axes", node.dtype is dt.int64 and node.axis < len(node.shape)
            case nodes.Constant():
                yield "it must hold one element", not node.shape and len(node.data) == node.dtype.itemsize
            case _:
                yield self.has_shape(node, ())

    def of_elementwise(self, node: Node, dtypes: list[dt.DType]) -> Requirements:
        last = dtypes[-1]
        match node:
            case nodes.Map():
                selects = is_map(node, "where")
                wanted = [dt.bool_, last, last] if selects else [last] * len(dtypes)
                yield f"its arguments must be {wanted}", dtypes == wanted
                yield "narrow floats are only stored, selected and cast", selects or not dt.is_narrow(last)
                yield f"its primitive needs a C template for {last}", ("cpu", last.name) in node.primitive.spellings
                result = node.primitive.result or last
                yield f"its dtype must be {result}", node.dtype is result
            case nodes.Cast():
                fits = dt.float32 in (last, node.dtype) or not (dt.is_narrow(last) or dt.is_narrow(node.dtype))
                yield "a narrow float converts only to or from float32", fits
            case nodes.Bitcast():
                yield "it must keep the number of bits", last.bits == node.dtype.bits
            case nodes.Check():
                yield "it takes and gives a bool", last is node.dtype is dt.bool_
            case nodes.Pack():
                yield "its arguments must have its fields' dtype", dtypes == [dt.field_of(node.dtype)] * 3
            case nodes.Field():
                yield "it must be a field of a triple", dt.field_of(last) is node.dtype and 0 <= node.position < 3

    def of_view(self, node: Node, source: Sequence[Index]) -> Requirements:
        if isinstance(node, nodes.Reshape):
            yield "it must keep the number of elements", self.same([ix.product(source)], [ix.product(node.shape)])
            return
        yield "it must keep the number of axes", len(source) == len(node.shape)
        match node:
            case nodes.Broadcast():
                yield self.has_shape(node, [own if n == 1 else n for n, own in zip(source, node.shape, strict=True)])
            case nodes.Permute():
                yield "it must name each axis once", _is_permutation(node.axes, len(source))
                yield self.has_shape(node, [source[axis] for axis in node.axes])
            case nodes.Slice():
                yield "it needs a start and a step for each axis", len(node.starts) == len(node.steps) == len(source)
                for start, step, count, length in zip(node.starts, node.steps, node.shape, source, strict=True):
                    fits = self.inside(start, length) and self.inside(start + (count - 1) * step, length)
                    yield "it must lie inside its argument", fits or count == 0
            case nodes.Window():
                axis = node.axis
                yield "its argument needs length 1 after the windows' axis", source[axis + 1 : axis + 2] == (1,)
                count, size = node.shape[axis : axis + 2]
                yield self.has_shape(node, [*source[:axis], count, size, *source[axis + 2 :]])
                last = (count - 1) * node.step + (size - 1) * node.dilation
                yield "it must lie inside its argument", self.inside(last, source[axis])
            case _:
                yield self.has_shape(node, source)

    def of_coordinates(self, coordinates: Sequence[Node], array: Node, shape: Sequence[Index]) -> Requirements:
        yield "it needs a coordinate for each axis of its first argument", len(coordinates) == len(array.shape)
        fits = all(x.dtype.kind in "iu" and self.same(x.shape, shape) for x in coordinates)
        yield f"its coordinates must be integers of shape {list(shape)}", fits

    def of_reduction(self, node: Node, spec: nodes.Reduction | nodes.PartialSpec) -> Requirements:
        yield "it takes one argument, of its own dtype", [x.dtype for x in node.args] == [node.dtype]
        yield "narrow floats are only stored, selected and cast", not dt.is_narrow(node.dtype)
        yield "it must combine two elements at a time", spec.combine.arity == 2
        yield "its identity must have its dtype", spec.identity.dtype is node.dtype

    def of_grouped(self, node: SegmentReduce | BinReduce) -> Requirements:
        yield f"its mode must be one of {MODES}", node.mode in MODES
        count = 1 if isinstance(node, BinReduce) else 2
        places, levels = node.args[1 : 1 + count], (*node.args[:1], *node.args[1 + count :])
        yield "its keys or bounds must be int32", [x.dtype for x in places] == [dt.int32] * count
        dtypes = {x.dtype for x in (node, *levels)}
        yield "its values must have its dtype, of 32 bits or more", dtypes == {combined_dtype(node.dtype)}
        yield f"it must have {count + 1} axes", len(node.shape) == count + 1
        for x in levels:
            yield self.has_shape(node, (*x.shape[:1], node.shape[1], *x.shape[2:]))
        shape = levels[0].shape if isinstance(node, BinReduce) else node.shape[1:2]
        yield f"its keys or bounds must have shape {list(shape)}", all(self.same(x.shape, shape) for x in places)

    def of_operands(self, node: Node, arity: int) -> Requirements:
        yield f"it takes {arity} arguments", len(node.args) == arity
        a, b = (x.dtype for x in node.args[:2])
        are_bytes = a.bits == b.bits == 8 and (a.kind == "f") == (b.kind == "f")
        yield "its operands must have one dtype, or be 8-bit dtypes of one kind", a is b or are_bytes
        yield f"its dtype must be {dt.accumulator_dtype(a)}", node.dtype is dt.accumulator_dtype(a)

    def of_matmul(self, node: nodes.Matmul) -> Requirements:
        (a, b), ends = node.args[:2], [node.ends] if node.ends else []
        scaled = zip(node.scales, (a, b), strict=False)
        yield "its scales must have their operands' shapes", all(self.same(x.shape, y.shape) for x, y in scaled)
        yield "its operands must be matrices", min(len(a.shape), len(b.shape)) >= 2
        yield "its groups' ends must be a vector of int32", all(x.dtype is dt.int32 and len(x.shape) == 1 for x in ends)
        batch, groups = a.shape[:-2], ends[0].shape if ends else ()
        wanted = (*(groups if node.spec.grouped == "rows" else batch), a.shape[-1], b.shape[-1])
        yield f"its second operand must have shape {list(wanted)}", self.same(b.shape, wanted)
        splits = (node.spec.split_k,) if node.spec.split_k > 1 else ()
        batch = groups if node.spec.grouped == "terms" else batch
        yield self.has_shape(node, (*splits, *batch, a.shape[-2], b.shape[-1]))

    def of_conv(self, node: nodes.Conv) -> Requirements:
        spec = node.spec
        arrays = dict(zip((*nodes.CONV_ARGUMENTS[spec.makes], spec.makes), (*node.args, node), strict=True))
        x, w, y = (arrays[name].shape for name in ("input", "weight", "output"))
        counts = {len(spec.strides), len(spec.padding), len(spec.dilations), len(x) - 2, len(w) - 2, len(y) - 2}
        yield "its arrays and its spec must agree on the number of spatial axes", len(counts) == 1
        fits = self.same((x[0], x[1], w[0]), (y[0], w[1] * spec.groups, y[1]))
        yield "its arrays must agree on the batch and the channels", fits

    def of_sorting(
        self, node: sorting.Ordering | sorting.DigitCounts | sorting.Select | sorting.Search
    ) -> Requirements:
        yield "it needs an argument, and an axis", bool(node.args and node.shape)
        x = node.args[0]
        yield "its arguments must have its rows", all(self.same(y.shape[:-1], node.shape[:-1]) for y in node.args)
        dtype = x.dtype if isinstance(node, sorting.Ordering) and node.result == "values" else dt.int32
        yield f"its dtype must be {dtype}", node.dtype is dtype
        if isinstance(node, sorting.Search):
            yield "it takes two arguments of one dtype", [y.dtype for y in node.args] == [x.dtype] * 2
            yield self.has_shape(node, node.args[1].shape)
            return
        least = x.dtype.bits if x.dtype.kind == "f" else 1
        yield "only an integer's key may have fewer bits than its dtype", least <= node.order.bits <= x.dtype.bits
        if not isinstance(node, sorting.DigitCounts):
            yield "it must be no longer than its argument", self.at_most(node.shape[-1], x.shape[-1])

    def of_scan(self, node: Scan) -> Requirements:
        spec, dtypes = node.spec, [x.dtype for x in node.args]
        yield "its arguments must have its shape", all(self.same(x.shape, node.shape) for x in node.args)
        yield "it must name one of its axes", 0 <= spec.axis < len(node.shape)
        yield "its function must give its arguments' dtypes", spec.dtypes == dtypes
        yield "narrow floats are only stored, selected and cast", not any(map(dt.is_narrow, dtypes))
        yield "it must be one of its members", dtypes[node.result : node.result + 1] == [node.dtype]
        left, right = scan.operands(dtypes)
        for scalar in (x for x in toposort(spec.combine) if x not in left + right):
            is_plain = isinstance(scalar, nodes.Map | nodes.Cast | nodes.Bitcast | nodes.Constant | nodes.Scalar)
            yield "its function must be made of elementwise scalars", is_plain and not scalar.shape
            yield from self.of_node(scalar)

    def of_attention(self, node: Attention) -> Requirements:
        spec, count = node.spec, operand_count(node.spec)
        operands = node.args[:count]
        fits = len(operands) == count and all(len(x.shape) == 4 and x.dtype is operands[0].dtype for x in operands)
        yield f"its first {count} arguments must have four axes and one dtype", fits
        yield "q and k must have one head size", self.same(operands[0].shape[3:], operands[1].shape[3:])
        yield "it must be one of its spec's results", 0 <= node.result < len(spec.results)
        yield "it must have its result's dtype", node.dtype is spec.results[node.result].dtype
        for element in (x for x in toposort(scalars_in(spec)) if isinstance(x, Element)):
            yield "its spec may only read its arguments", element.array in range(len(node.args))
            array = node.args[element.position]
            yield f"an element must have the dtype of {array}", element.dtype is array.dtype
            yield from self.of_coordinates(element.args, array, ())
