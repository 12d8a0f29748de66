"""A call as it is traced, and what a trace gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from fusewright.api import trees
from fusewright.api.outside.reads import Reads
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Graph
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ops.trace import Trace
from fusewright.plan import Plan
from fusewright.runtime.adapters import Adapter, TensorView, adapter_for, layout_of
from fusewright.runtime.executable import Signature
from fusewright.runtime.memory import Layout

#: What a scan finds in a call's arguments: the key that decides the plan, the arrays and the numbers.
Scan = tuple[tuple[Any, ...], list[TensorView], list[Any]]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static: Sequence[int | str]  # positions and keywords

    @property
    def by_place(self) -> dict[Any, Any]:
        return dict(enumerate(self.args)) | self.kwargs

    @property
    def leaves(self) -> list[Any]:
        """The leaves of the arguments that are not static."""
        return trees.leaves([value for place, value in self.by_place.items() if place not in self.static])

    @property
    def statics(self) -> list[Any]:
        return [self.by_place[place] for place in self.static]

    def updated(self, changes: Mapping[Any, Any]) -> Call:
        given = self.by_place | dict(changes)
        return Call(tuple(given[i] for i in range(len(self.args))), {k: given[k] for k in self.kwargs}, self.static)

    def mapped(self, function: Callable[[Any], Any]) -> Call:
        given = {place: value for place, value in self.by_place.items() if place not in self.static}
        return self.updated(trees.map_leaves(function, given))


class ScannedCall(NamedTuple):
    call: Call
    key: tuple[Any, ...]
    tensor_views: list[TensorView]
    numbers: list[Any]

    @property
    def structure(self) -> tuple[Any, ...]:
        """The key without its arrays' lengths and strides."""
        return tuple(_outline(x) if isinstance(x, tuple) and isinstance(x[0], Adapter) else x for x in self.key)


class Recording(NamedTuple):
    """A finished trace that another one can continue, as a backward pass does, without running the function again."""

    trace: Trace
    inputs: Sequence[Buffer]
    firsts: Sequence[Node]  # each input's value before the call
    lasts: Sequence[Node | None]  # and after it, if it was written
    result: Any  # with a Node for each array
    unrecorded: frozenset[int]  # the inputs that were written only under `torch.no_grad()`


@dataclass(frozen=True)
class Traced:
    """The inputs are the arguments' arrays, then those of `reads`. The numbers are the arguments', then `lifted`."""

    graph: Graph
    guards: Guards
    signature: Signature
    reads: Reads
    result: Any  # the function's result, with a Leaf for each leaf
    aliases: Mapping[int, int] = field(default_factory=dict)  # each input that was traced as an earlier one
    lifted: tuple[int | float, ...] = ()  # numbers that the function computed, and that are run-time inputs
    recording: Recording | None = None
    absent: tuple[tuple[int, str], ...] = ()  # each input that lacked an attribute that the function looked for
    is_order_read: bool = False  # whether the graph depends on the order of a dict among the arguments
    retraced: str | None = None  # why the function is traced on every call, if it is
    is_repeatable: bool = True  # whether all that it does outside can be undone
    plan: Plan | None = None  # if a file had one for the call
    binaries: Mapping[str, bytes] = field(default_factory=dict)  # the file's binaries, by source

    def finds_attribute(self, tensor_views: Sequence[TensorView]) -> bool:
        return any(hasattr(tensor_views[position][2], name) for position, name in self.absent)

    def laid_out(self, orders: Iterable[Sequence[int]]) -> Traced:
        """The same trace, with the first outputs' axes in these orders in memory."""
        return replace(self, graph=replace(self.graph, orders=dict(enumerate(orders))))


@dataclass(frozen=True)
class Leaf:
    """Where one leaf of the result comes from: a position among the outputs, numbers or inputs, or a constant."""

    source: Literal["output", "number", "input", "constant"]
    which: Any
    scalar_type: type | None = None  # of a number that is a NumPy scalar


def _outline(key: tuple[Any, ...]) -> tuple[object, ...]:
    """The part of an array's key that a specialization fixes. Its lengths and strides are left to the guards."""
    layout = layout_of(key)
    return key[0], layout.dtype, len(layout.shape), layout.device, layout.alignment, layout.negated


def outlines_of(tensor_views: Iterable[TensorView]) -> list[tuple[object, ...]]:
    return [_outline(tensor_view[0]) for tensor_view in tensor_views]


def layouts_of(tensor_views: Iterable[TensorView]) -> list[Layout]:
    return [layout_of(tensor_view[0]) for tensor_view in tensor_views]


def pointers_of(tensor_views: Iterable[TensorView]) -> list[int]:
    return [tensor_view[1] for tensor_view in tensor_views]


def view_key(tensor_view: TensorView) -> tuple[object, ...]:
    """Equal for the same view of the same memory. Keep the tensor view with it, since that may own the memory."""
    layout = layout_of(tensor_view[0])
    return tensor_view[1], layout.dtype, layout.shape, tuple(layout.walk), layout.device, layout.negated


def borrowed(arrays: Sequence[Any]) -> list[TensorView]:
    return [adapter_for(x).borrow(x) for x in arrays]  # type: ignore[union-attr]


def layout_symbols(position: int, shape: Sequence[Any], strides: Sequence[Any]) -> dict[str, Any]:
    """An input's lengths and strides by their symbols' names, such as `n0_1` and `s0_1` for input 0's axis 1."""
    lengths = {f"n{position}_{axis}": length for axis, length in enumerate(shape)}
    return lengths | {f"s{position}_{axis}": stride for axis, stride in enumerate(strides)}


def call_symbols(signature: Signature, layouts: Sequence[Layout], numbers: Sequence[Any]) -> dict[str, Any]:
    given = dict(zip(signature.numbers, numbers, strict=True))
    for position, layout in enumerate(layouts):
        given |= layout_symbols(position, layout.shape, layout.strides)
    return given


def symbolic_strides(position: int, layout: Layout, shape: Sequence[Index], guards: Guards) -> tuple[Index, ...]:
    return packed_strides([ix.symbol(f"s{position}_{axis}", None) for axis in range(len(shape))], layout, shape, guards)


def packed_strides(given: Sequence[Index], layout: Layout, shape: Sequence[Index], guards: Guards) -> tuple[Index, ...]:
    """Each stride as the product of the lengths inside it if it equals that, and otherwise as a symbol of its own.

    `given` are the expressions for a call's strides, and the layout has their size hints.
    """
    strides: list[Index] = [0] * len(shape)
    packed: Index = 1
    steps = [*map(abs, layout.strides), 1]
    for axis in reversed(range(len(shape))):  # an axis of one element has any stride, so it gets a row-major place
        steps[axis] = steps[axis] if layout.shape[axis] != 1 else steps[axis + 1] * (*layout.shape, 1)[axis + 1]
    for axis in sorted(range(len(shape)), key=lambda axis: (steps[axis], -axis)):
        if shape[axis] == 1 or 0 in shape:
            continue
        symbol = given[axis]
        stride = layout.strides[axis] if layout.shape[axis] != 1 else guards.value(packed)
        sign = -1 if stride < 0 else 1
        if stride == 0 or abs(stride) == guards.value(packed):
            strides[axis] = packed * sign if stride else 0
            guards.decide(host.logical_or(host.equal(symbol, strides[axis]), host.equal(shape[axis], 1)), True)
        else:
            step = host.multiply(symbol, sign)
            guards.decide(host.logical_and(host.greater_equal(step, 1), host.not_equal(step, packed)), True)
            strides[axis] = ix.symbol(guards.define(step, abs(stride))) * sign
        packed = strides[axis] * sign * shape[axis] if stride else packed
    return tuple(strides)
