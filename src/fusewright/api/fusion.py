"""`fw.Fusion`: a graph that is built one op at a time, for a schedule written by hand."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextvars import Token
from typing import Any

from fusewright.api.declared import Declared
from fusewright.api.tracing import Leaf
from fusewright.fusion.by_hand import whole
from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.errors import ArgumentError, DTypeError, ShapeError
from fusewright.ir.graph import Graph
from fusewright.ir.limits import require_rank
from fusewright.ir.nodes import Input, Node
from fusewright.ops.array import Array, Storage
from fusewright.ops.trace import ACTIVE, Trace
from fusewright.passes.rewriting import resolve_extents
from fusewright.schedule import text

#: Stands for a length until a call gives it. Ops take the branch for an axis that is long and divides well.
_NOMINAL_LENGTH = 2**10 * 3**2 * 5 * 7
_WAY_OUT = (
    "A length that is None is never broadcast, and is 0 only if all results are empty. "
    "Declare it as an int, or use fw.jit."
)


class _Builder(Trace):
    stands = True

    def capture(self, value: Any) -> Any:
        raise ArgumentError(
            f"an op on a fusion's tensors got a {type(value).__name__}. Declare arrays with fusion.input, "
            "and call ops that take no tensor, such as fw.arange(8), inside `with fusion:`."
        )


class Fusion:
    """Inputs, the ops that are called on them, and outputs. Print it to see the maths."""

    def __init__(self) -> None:
        self._trace = _Builder()
        self._inputs: list[tuple[Buffer, Storage, Node]] = []
        self._outputs: list[Node] = []
        self._writes: dict[int, Node] = {}
        self._results: list[Leaf] = []
        self._entered: list[Token[Trace | None]] = []

    def __enter__(self) -> Fusion:
        """Inside, ops that take no tensor add to the fusion too, instead of running."""
        self._entered.append(ACTIVE.set(self._trace))
        return self

    def __exit__(self, *_: object) -> None:
        ACTIVE.reset(self._entered.pop())

    def input(self, shape: Sequence[int | None], dtype: Any) -> Array:
        """Declare the next argument. A length that is None is given at run time."""
        position, guards, dtype = len(self._inputs), self._trace.guards, dt.as_dtype(dtype)
        try:
            lengths = [None if length is None else operator.index(length) for length in shape]
        except TypeError:
            raise ArgumentError(f"a shape is a tuple of ints and Nones, got {shape!r}.") from None
        if any(length is not None and length < 0 for length in lengths):
            raise ShapeError(f"shape {tuple(lengths)} has a negative length. Use None for one given at run time.")
        require_rank(len(lengths))
        extents: list[ix.Index] = []
        for axis, length in enumerate(lengths):
            name = f"n{position}_{axis}"
            guards.hints[name] = _NOMINAL_LENGTH if length is None else length
            symbol = ix.symbol(name)
            guards.decide(host.greater_equal(symbol, 1) if length is None else host.equal(symbol, length), True)
            guards.unknown.update([name] if length is None else [])
            extents.append(symbol if length is None else length)
        node = Input((), tuple(extents), dtype, position)
        storage = Storage(node)
        self._inputs.append((Buffer(f"in{position}", dtype, node.shape, dense_strides(node.shape)), storage, node))
        with self._trace.active():
            return Array(storage)

    def output(self, value: Array, *, into: Array | None = None) -> None:
        """Declare the next result. With `into`, it overwrites that input, whose readers all see the old value."""
        node = self._node(value)
        if into is None:
            self._results.append(Leaf("output", len(self._outputs)))
            self._outputs.append(node)
            return
        target = self._node(into)
        if not isinstance(target, Input) or into.storage is not self._inputs[target.position][1]:
            raise ArgumentError("`into` must be one of the fusion's inputs, whole and not yet assigned to.")
        if target.position in self._writes:
            raise ArgumentError(f"two outputs cannot both overwrite input {target.position}. Drop `into` from one.")
        if node.dtype is not target.dtype:
            raise DTypeError(
                f"cannot write {node.dtype} into an input of {target.dtype}. Convert with fw.astype first."
            )
        self._require_same_shape(node, target)
        self._results.append(Leaf("input", target.position))
        self._writes[target.position] = node

    def _node(self, value: Any) -> Node:
        if not isinstance(value, Array):
            raise ArgumentError(f"expected one of the fusion's tensors, got {type(value).__name__}.")
        with self._trace.active():
            return value.node

    def _require_same_shape(self, node: Node, target: Input) -> None:
        """Lengths from different inputs are taken to be equal. The target's own are not, or a transpose would pass."""
        guards = self._trace.guards
        ours, theirs = ([guards.resolve(extent) for extent in x.shape] for x in (node, target))

        def may_be_equal(a: ix.Index, b: ix.Index) -> bool:
            are_unrelated = ix.names(a).isdisjoint(ix.names(*theirs))
            return a == b or (guards.is_unknown(a - b) and 1 not in (a, b) and are_unrelated)

        may_match = len(ours) == len(theirs) and all(map(may_be_equal, ours, theirs))
        if not may_match or not all(map(guards.equal, ours, theirs)):
            raise ShapeError(
                f"cannot write an output of shape {ours} into input {target.position} of shape {theirs}: "
                "the shapes must be the same. Leave out `into` to get a new array."
            )

    def _declared(self) -> Declared:
        writes = {i: storage.node for i, (_, storage, first) in enumerate(self._inputs) if storage.node is not first}
        if both := writes.keys() & self._writes.keys():
            raise ArgumentError(f"input {min(both)} is both assigned to and overwritten by an output. Do one of them.")
        inputs, guards = tuple(buffer for buffer, *_ in self._inputs), self._trace.guards.fork()
        graph = Graph(inputs, tuple(self._outputs), writes | self._writes, dict(self._trace.labels))
        result = self._results[0] if len(self._results) == 1 else tuple(self._results) or Leaf("constant", None)
        return Declared(resolve_extents(graph, guards), guards, result, "the fusion", _WAY_OUT)

    def __repr__(self) -> str:
        graph, guards, *_ = self._declared()
        inputs = [f"{buffer.name}: {buffer.dtype}{list(buffer.shape)}" for buffer in graph.inputs]
        return text.maths(whole(graph, guards)[1], guards) or "\n".join([*inputs, "(no outputs yet)"])
