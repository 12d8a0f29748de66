"""From a cuDNN graph to ours. On the way, each tensor gets the attributes that were left unset."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.cudnn import enums
from fusewright.cudnn.enums import data_type
from fusewright.cudnn.errors import cudnnGraphNotSupportedError
from fusewright.cudnn.nodes import GraphNode
from fusewright.cudnn.tensors import tensor
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer, dense_strides
from fusewright.ir.errors import ArgumentError, DTypeError, ShapeError
from fusewright.ir.graph import Graph, Node
from fusewright.ir.guards import Guards
from fusewright.ops import casts, views
from fusewright.ops.array import Array
from fusewright.ops.trace import Trace
from fusewright.runtime.memory import HOST, Layout


class Defaults(NamedTuple):
    io: data_type
    intermediate: data_type
    compute: data_type


class Declared(NamedTuple):
    """A tensor that the pack must hold, as it was when the graph was validated."""

    tensor: tensor
    layout: Layout


@dataclass(frozen=True)
class Translated:
    graph: Graph
    guards: Guards
    in_memory: tuple[Declared, ...]  # the graph's inputs; its outputs are among them, and are written
    by_value: tuple[Declared, ...]  # the graph's run-time numbers v0, v1, ...


def _dtype(given: data_type, what: str, default_name: str) -> dt.DType:
    if given is data_type.NOT_SET:
        raise ArgumentError(f"{what} has no data type. Set one on it, or give pygraph a {default_name}.")
    if given not in enums.DTYPES:
        known = ", ".join(member.name for member in enums.DTYPES)
        raise cudnnGraphNotSupportedError(f"{what} has data type {given.name}. These are supported: {known}.")
    return enums.DTYPES[given]


class _Translator(Trace):
    def __init__(self, defaults: Defaults) -> None:
        super().__init__()
        self.defaults = defaults
        self.values: dict[tensor, Array] = {}
        self.in_memory: list[Declared] = []
        self.by_value: list[Declared] = []
        self.writes: dict[int, Node] = {}

    def dtype(self, item: tensor) -> dt.DType:
        if item._ragged_offset is not None or item._reordering is not enums.tensor_reordering.NONE:
            raise cudnnGraphNotSupportedError(
                f"{item} is ragged or reordered; only plain strided tensors are supported."
            )
        if item._data_type is data_type.NOT_SET:
            item._data_type = self.defaults.intermediate if item._is_virtual else self.defaults.io
        return _dtype(item._data_type, str(item), f"{'intermediate' if item._is_virtual else 'io'}_data_type")

    def declare(self, item: tensor) -> Declared:
        dtype, dim, stride = self.dtype(item), item._dim, item._stride
        if dim is None or stride is None or len(dim) != len(stride) or min(dim, default=0) < 0:
            raise ShapeError(f"{item} has dim {dim} and stride {stride}; it needs a length and a stride for each axis.")
        alignment = max(math.gcd(item._alignment, VECTOR_BYTES), dtype.itemsize)
        return Declared(item, Layout(dtype, tuple(dim), tuple(stride), HOST, alignment))

    def read(self, item: tensor) -> Array:
        if item in self.values:
            return self.values[item]
        if item._is_virtual:
            raise ArgumentError(f"{item} is virtual, but no node computes it. Make it real, with is_virtual=False.")
        declared = self.declare(item)
        dtype, shape = declared.layout[:2]
        if item._is_pass_by_value:
            if math.prod(shape) != 1:
                raise cudnnGraphNotSupportedError(
                    f"{item} is passed by value, so it must have one element, not {list(shape)}."
                )
            name = f"v{len(self.by_value)}"
            self.guards.typical[name] = 0
            self.guards.per_call.add(name)
            self.by_value.append(declared)
            number = Array(Node("scalar", (), (), dt.float64 if dtype.kind == "f" else dt.int64, name))
            self.values[item] = views.reshaped(casts.convert(number, dtype), shape)
        else:
            self.values[item] = Array(Node("input", (), shape, dtype, len(self.in_memory)))
            self.in_memory.append(declared)
        return self.values[item]

    def compute(self, node: GraphNode) -> Sequence[Array]:
        what = f"node {node.name!r} ({node.kind})"
        given = self.defaults.compute if node.compute_type is data_type.NOT_SET else node.compute_type
        dtype = _dtype(data_type.FLOAT if given is data_type.FAST_FLOAT_FOR_FP8 else given, what, "compute_data_type")
        operands = {name: self.read(item) for name, item in node.inputs.items()}
        # A comparison may be given BOOLEAN for its compute type, and must still see its operands' values.
        if dtype is not dt.bool_:
            operands = {name: casts.convert(x, dtype) for name, x in operands.items()}
        try:
            return tuple(node.compute(**operands))
        except ShapeError as error:
            raise ShapeError(f"{what}: {error}") from None
        except DTypeError as error:
            raise cudnnGraphNotSupportedError(f"{what}: {error}") from None

    def finish(self, node: GraphNode, item: tensor, result: Array) -> Array:
        dim = [ix.evaluate(length, {}) for length in result.extents]
        if item._dim not in (None, dim) or item._is_pass_by_value:
            raise ShapeError(
                f"{item} comes out of node {node.name!r} in memory, with dim {dim}; leave it so, or unset."
            )
        item._dim = dim
        if item._stride is None:
            # Outputs are dense, with their axes ordered as those of the input that is most like them.
            model = min(node.inputs.values(), key=lambda other: (other._dim != dim, -math.prod(other.get_dim())))
            stride = [math.inf] * (len(dim) - len(model.get_stride())) + [abs(step) for step in model.get_stride()]
            order = sorted(range(len(dim)), key=lambda axis: (-stride[axis], dim[axis] == 1))
            item._stride = [ix.evaluate(step, {}) for step in dense_strides(dim, order)]
        value = self.values[item] = casts.convert(result, self.dtype(item))
        if not item._is_virtual:
            declared = self.declare(item)
            if declared.layout.overlaps_itself:
                raise ShapeError(
                    f"{item} is an output, but with dim {dim} and stride {item._stride} its elements overlap."
                )
            if 0 not in dim:
                self.writes[len(self.in_memory)] = value.node
            self.in_memory.append(declared)
        return value

    def add(self, node: GraphNode) -> tuple[Array, ...]:
        return tuple(self.finish(node, *pair) for pair in zip(node.outputs, self.compute(node), strict=False))


def translate(nodes: Sequence[GraphNode], defaults: Defaults) -> Translated:
    translator = _Translator(defaults)
    with translator.active():
        for node in nodes:
            translator.labelled(node.kind, lambda: translator.add(node))  # noqa: B023 (called at once)
    if all(item._is_virtual for node in nodes for item in node.outputs):
        raise ArgumentError("the graph has no output. Mark one with set_output(True).")
    layouts = [declared.layout for declared in translator.in_memory]
    buffers = tuple(Buffer(f"in{i}", at.dtype, at.shape, at.strides, at.alignment) for i, at in enumerate(layouts))
    graph = Graph(buffers, (), translator.writes, translator.labels)
    return Translated(graph, translator.guards, tuple(translator.in_memory), tuple(translator.by_value))
