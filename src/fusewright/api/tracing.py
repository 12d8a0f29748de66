"""Running the user's function once on traced arrays, to get a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from fusewright.api import trees
from fusewright.api.closure import Closure
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.errors import ArgumentError, TracingError
from fusewright.ir.graph import Graph, Node
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.limits import require_rank
from fusewright.ops import elementwise, number
from fusewright.ops.array import Array, Storage
from fusewright.ops.trace import Trace
from fusewright.plan import Plan
from fusewright.runtime.adapters import adapter_for, layout_of
from fusewright.runtime.executable import Signature
from fusewright.runtime.memory import Layout


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static: Sequence[int | str]  # positions and keywords

    @property
    def by_place(self) -> dict[Any, Any]:
        return dict(enumerate(self.args)) | self.kwargs

    @property
    def leaves(self) -> list[Any]:
        """Those of the arguments that are not static."""
        return trees.leaves([value for place, value in self.by_place.items() if place not in self.static])

    def updated(self, changes: Mapping[Any, Any]) -> Call:
        given = self.by_place | dict(changes)
        return Call(tuple(given[i] for i in range(len(self.args))), {k: given[k] for k in self.kwargs}, self.static)

    def mapped(self, function: Callable[[Any], Any]) -> Call:
        return self.updated(
            {k: trees.map_leaves(function, x) for k, x in self.by_place.items() if k not in self.static}
        )


def invoke(function: Callable[..., Any], call: Call, on_array: Callable[[Any], Array]) -> tuple[Any, Closure]:
    """Call with traced arguments, and with `on_array` of each array that is read from outside."""
    closure = Closure([function, *(call.by_place[place] for place in call.static)], on_array)
    function, *static = closure.replaced
    args, kwargs, _ = call.updated(dict(zip(call.static, static, strict=True)))
    returned = function(*args, **kwargs)
    closure.settle()
    return returned, closure


@dataclass(frozen=True)
class Traced:
    """The inputs are the arguments' arrays, then the closure's, then `captured`."""

    graph: Graph
    guards: Guards
    signature: Signature
    closure: Closure
    captured: tuple[Any, ...]  # arrays that ops met and no path leads to
    result: Any  # the function's result, with a Leaf for each leaf
    has_residuals: bool = False
    plan: Plan | None = None  # if a file had one for the call
    binaries: Mapping[str, bytes] = field(default_factory=dict)  # that the file had, by source

    def laid_out(self, orders: Iterable[Sequence[int]]) -> Traced:
        """With the first outputs' axes in these orders in memory."""
        return replace(self, graph=replace(self.graph, orders=dict(enumerate(orders))))


@dataclass(frozen=True)
class Leaf:
    """Where one leaf of the result comes from: a position among the outputs, numbers or inputs, or a constant."""

    source: Literal["output", "number", "input", "constant"]
    which: Any


def layout_symbols(position: int, layout: Layout) -> dict[str, int]:
    lengths = {f"n{position}_{axis}": length for axis, length in enumerate(layout.shape)}
    return lengths | {f"s{position}_{axis}": stride for axis, stride in enumerate(layout.strides)}


def call_symbols(signature: Signature, layouts: Sequence[Layout], numbers: Sequence[Any]) -> dict[str, Any]:
    given = dict(zip(signature.numbers, numbers, strict=True))
    for position, layout in enumerate(layouts):
        given |= layout_symbols(position, layout)
    return given


def symbolic_strides(position: int, layout: Layout, shape: Sequence[Index], guards: Guards) -> tuple[Index, ...]:
    return packed_strides([f"s{position}_{axis}" for axis in range(len(shape))], layout, shape, guards)


def packed_strides(names: Sequence[str], layout: Layout, shape: Sequence[Index], guards: Guards) -> tuple[Index, ...]:
    """Each stride as the product of the lengths inside it, where it is that, and else as a symbol of its own.

    `names` are Python for a call's strides, of which the layout has the typical ones.
    """
    strides: list[Index] = [0] * len(shape)
    packed: Index = 1
    steps = [*map(abs, layout.strides), 1]
    for axis in reversed(range(len(shape))):  # an axis of one element has any stride, so it gets a row-major place
        steps[axis] = steps[axis] if layout.shape[axis] != 1 else steps[axis + 1] * (*layout.shape, 1)[axis + 1]
    for axis in sorted(range(len(shape)), key=lambda axis: (steps[axis], -axis)):
        name, stride = names[axis], layout.strides[axis] if layout.shape[axis] != 1 else guards.value(packed)
        if shape[axis] == 1 or 0 in shape:
            continue
        sign = -1 if stride < 0 else 1
        if stride == 0 or abs(stride) == guards.value(packed):
            strides[axis] = packed * sign if stride else 0
            guards.decide(f"{name} == {strides[axis]} or {shape[axis]} == 1", True)
        else:
            guards.decide(f"{name} * {sign} >= 1 and {name} * {sign} != {packed}", True)
            strides[axis] = ix.symbol(guards.define(f"{name} * {sign}", abs(stride))) * sign
        packed = strides[axis] * sign * shape[axis] if stride else packed
    return tuple(strides)


class _Recorder(Trace):
    def __init__(self, aliases: Mapping[int, int]) -> None:
        super().__init__()
        self.aliases = aliases
        self.buffers: list[Buffer] = []
        self.layouts: list[Layout] = []
        self.inputs: list[tuple[Storage, Node]] = []  # with the value that each starts with
        self.captured: dict[int, tuple[Any, Array]] = {}
        self.standing_in: dict[int, Array] = {}
        self.numbers: list[str] = []

    def array(self, real: Any) -> Array:
        adapter = adapter_for(real)
        if adapter is None:
            raise ArgumentError(f"expected an array, got {type(real).__name__}. Convert lists with fw.asarray.")
        position, layout, guards = len(self.buffers), layout_of(adapter.borrow(real)[0]), self.guards
        require_rank(len(layout.shape))
        guards.typical |= layout_symbols(position, layout)
        shape = []
        for axis, length in enumerate(layout.shape):
            name = f"n{position}_{axis}"
            guards.decide(f"{name} == {length}" if length <= 1 else f"{name} >= 1", True)
            shape.append(length if length <= 1 else ix.symbol(name))
        strides = symbolic_strides(position, layout, shape, guards)
        dense = all(n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape), strict=True))
        self.buffers.append(Buffer(f"in{position}", layout.dtype, tuple(shape), strides, layout.alignment))
        self.layouts.append(layout)
        value = Array(Node("input", (), shape, layout.dtype, position))
        storage = Storage((elementwise.negative(value) if layout.negated else value).node, dense)
        self.inputs.append(self.inputs[self.aliases[position]] if position in self.aliases else (storage, storage.node))
        return Array(self.inputs[-1][0])

    def capture(self, value: Any) -> Array:
        if id(value) in self.standing_in:
            return self.standing_in[id(value)]
        if id(value) not in self.captured:
            self.captured[id(value)] = value, self.array(value)
        return self.captured[id(value)][1]

    def stand_for(self, pairs: Iterable[tuple[Any, Array]]) -> None:
        self.standing_in |= {id(real): traced for real, traced in pairs}

    def argument(self, value: Any) -> Any:
        if trees.is_constant(value):
            return value
        if (given := trees.python_number(value)) is None:
            return self.array(value)
        name = f"v{len(self.numbers)}"
        self.numbers.append(name)
        self.guards.typical[name] = given
        self.guards.per_call.add(name)
        return number.named(name)

    def writes(self) -> dict[int, Node]:
        found = {}
        for position, (storage, first) in enumerate(self.inputs):
            if storage.node is not first and position not in self.aliases:
                value = Array(storage.node)
                found[position] = (elementwise.negative(value) if self.layouts[position].negated else value).node
        return found


def trace(function: Callable[..., Any], call: Call, aliases: Mapping[int, int]) -> Traced:
    """`aliases` maps an input to an earlier one that is the same view of the same memory."""
    recorder = _Recorder(aliases)
    outputs: dict[object, Node] = {}
    reported: list[str] = []

    def leaf(value: Any) -> Leaf:
        if isinstance(value, number.Number):
            reported.append(number.source(value))
            return Leaf("number", len(reported) - 1)
        if not isinstance(value, Array) and adapter_for(value):
            value = recorder.capture(value).copy()  # made while tracing, so each call gets its own
        if not isinstance(value, Array):
            if not trees.is_constant(value) and trees.python_number(value) is None:
                raise TracingError(
                    f"the function returned a {type(value).__name__}; results are arrays, numbers, strings, dtypes, "
                    "None, and tuples, lists and dicts of them."
                )
            return Leaf("constant", value)
        own = (i for i, (storage, _) in enumerate(recorder.inputs) if storage is value.storage and not value.views)
        if (position := next(own, None)) is not None:
            return Leaf("input", position)
        key = value.storage, value.views
        outputs[key] = value.node
        return Leaf("output", list(outputs).index(key))

    with recorder.active():
        returned, closure = invoke(function, call.mapped(recorder.argument), recorder.array)
        result = trees.map_leaves(leaf, returned)
        graph = Graph(tuple(recorder.buffers), tuple(outputs.values()), recorder.writes(), recorder.labels)
    signature = Signature(tuple(recorder.numbers), tuple(reported))
    captured = tuple(real for real, _ in recorder.captured.values())
    return Traced(graph, recorder.guards, signature, closure, captured, result, bool(recorder.residuals))
