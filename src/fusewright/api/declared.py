"""A graph that exists before any call, as a fusion's or a saved one does, and how it is fitted to a call's arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.api.outside.reads import Reads
from fusewright.api.tracing import Traced, call_symbols, symbolic_strides
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.errors import ArgumentError, DTypeError, ShapeError
from fusewright.ir.graph import Graph, constant, filled
from fusewright.ir.guards import LAYOUT_SYMBOL, Guards
from fusewright.runtime.executable import Signature
from fusewright.runtime.memory import Layout


class Declared(NamedTuple):
    """A graph whose guards say nothing of strides. `name` and `way_out` appear in its refusals."""

    graph: Graph
    guards: Guards
    result: Any  # with a Leaf for each leaf
    name: str
    way_out: str
    signature: Signature = Signature()

    def traced(self, layouts: Sequence[Layout], numbers: Sequence[Any], aliases: Mapping[int, int]) -> Traced:
        """The graph with this call's strides and alignments. Its lengths stay symbolic, even those that are now 1."""
        self._require_kinds(layouts)
        for position, first in aliases.items():
            raise ArgumentError(f"inputs {first} and {position} are one array, and it is overwritten. Pass a copy.")
        guards, broken = self.guards.given(call_symbols(self.signature, layouts, numbers))
        if broken and (empty := self._with_nothing_to_do(layouts, guards, broken)):
            return empty
        if broken:
            needed = guards.described(broken[0], self._as_written)
            shapes = ", ".join(str(layout.shape) for layout in layouts)
            given = f"{shapes} and numbers {list(numbers)}" if numbers else shapes
            raise ShapeError(f"{self.name} needs {needed}, but got shapes {given}. {self.way_out}")
        buffers = tuple(
            replace(buffer, strides=symbolic_strides(i, layout, buffer.shape, guards), alignment=layout.alignment)
            for i, (buffer, layout) in enumerate(zip(self.graph.inputs, layouts, strict=True))
        )
        return Traced(replace(self.graph, inputs=buffers), guards, self.signature, Reads(), self.result)

    def _as_written(self, symbol: str) -> str:
        """The name of a length or a number in a message."""
        if found := LAYOUT_SYMBOL.fullmatch(symbol):
            return f"in{found[2]}.shape[{found[3]}]"
        return f"numbers[{self.signature.numbers.index(symbol)}]"

    def _require_kinds(self, layouts: Sequence[Layout]) -> None:
        inputs = self.graph.inputs
        if len(layouts) != len(inputs):
            raise ArgumentError(f"{self.name} has {len(inputs)} inputs, but got {len(layouts)} arrays.")
        for position, (buffer, layout) in enumerate(zip(inputs, layouts, strict=True)):
            declared = f"input {position} is declared as {buffer.dtype}{list(buffer.shape)}"
            if layout.dtype is not buffer.dtype:
                raise DTypeError(f"{declared}, but got {layout.dtype}. Convert it first.")
            if len(layout.shape) != len(buffer.shape):
                raise ShapeError(f"{declared}, but got shape {layout.shape}. Reshape it first.")
            if layout.negated:
                raise ArgumentError(f"input {position} has PyTorch's lazy negative bit. Pass tensor.resolve_neg().")

    def _with_nothing_to_do(
        self, layouts: Sequence[Layout], values: Guards, broken: Sequence[host.Value]
    ) -> Traced | None:
        """A graph without kernels, for a call such as an empty batch, whose only fault is that some lengths are 0."""
        not_empty = {host.greater_equal(ix.symbol(name), 1) for name in values.hints if LAYOUT_SYMBOL.fullmatch(name)}
        if self.signature.reported or not not_empty.issuperset(broken):
            return None
        shapes = {node: tuple(map(values.value, node.shape)) for node in self.graph.results}
        if not all(0 in shape for shape in shapes.values()):
            return None
        guards, inputs = Guards(), []
        for position, layout in enumerate(layouts):
            inputs.append(Buffer(f"in{position}", layout.dtype, layout.shape, layout.strides))
            for axis, length in enumerate(layout.shape):
                guards.decide(host.equal(ix.symbol(f"n{position}_{axis}"), length), True)
        for name in self.signature.numbers:  # which may have decided the results' shapes
            guards.per_call.add(name)
            value = guards.hints[name] = values.hints[name]
            guards.decide(host.is_exactly(host.symbol(name, isinstance(value, float)), value), True)
        outputs = tuple(filled(constant(0, node.dtype), shapes[node]) for node in self.graph.outputs)
        return Traced(Graph(tuple(inputs), outputs), guards, self.signature, Reads(), self.result)
