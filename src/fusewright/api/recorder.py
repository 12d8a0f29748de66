"""The trace of one call: it turns real arrays and numbers into inputs, and the function's result into a graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.api import snapshots, trees
from fusewright.api.outside.proxies import SANDBOX
from fusewright.api.outside.reads import Reads
from fusewright.api.pytorch import is_grad_enabled, without_gradients
from fusewright.api.tracing import Leaf, Recording, Traced, layout_symbols, layouts_of, symbolic_strides
from fusewright.backends.interface import GPU_BACKENDS
from fusewright.ir import dtypes as dt
from fusewright.ir import host, nodes
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.errors import ArgumentError, ShapeError, TracingError
from fusewright.ir.graph import Graph
from fusewright.ir.index import Index
from fusewright.ir.limits import require_rank
from fusewright.ir.nodes import Node
from fusewright.ops import elementwise, number
from fusewright.ops.array import Array, Storage
from fusewright.ops.libraries import library_for
from fusewright.ops.trace import Trace, refused
from fusewright.runtime.adapters import TensorView, adapter_for, layout_of
from fusewright.runtime.executable import Signature
from fusewright.runtime.memory import Layout, overlap


class Input(NamedTuple):
    real: Any
    tensor_view: TensorView
    buffer: Buffer
    storage: Storage
    first: Node  # the value that it starts with

    @property
    def layout(self) -> Layout:
        return layout_of(self.tensor_view[0])

    @property
    def is_written(self) -> bool:
        return self.storage.node is not self.first


class _Captured(NamedTuple):
    """A real array that an op met. The input is a snapshot, since Python may change the array before kernels run."""

    traced: Array
    original: weakref.ref[Any]
    owner: weakref.ref[Any]  # of its memory
    fingerprint: object


def _share_memory(a: TensorView, b: TensorView) -> bool:
    if isinstance(a[2], np.ndarray) and isinstance(b[2], np.ndarray):  # a byte-swapped array's address is its copy's
        return np.shares_memory(a[2], b[2])
    first, second = layouts_of([a, b])
    return first.device == second.device and overlap((a[1], first), (b[1], second))


class Recorder(Trace):
    def __init__(self, aliases: Mapping[int, int], lifts: bool, is_users: bool) -> None:
        """`aliases` maps an input to an earlier one that is the same view of the same memory.

        With `lifts`, each number that the user's code gives to an op becomes a run-time input.
        """
        super().__init__()
        self.aliases, self._lifts, self._is_users = dict(aliases), lifts, is_users
        self.inputs: list[Input] = []
        self.reads = Reads()
        self.example_of: Callable[[Any], Any] = lambda real: real  # gives a fake tensor a layout
        self.has_float64 = False  # whether an earlier trace found such values in the program
        self._numbers: list[str] = []
        self._lifted: list[int | float] = []
        self._captured: dict[int, _Captured] = {}  # by the original's id
        self._snapshots: dict[Storage, _Captured] = {}
        self._originals: dict[Storage, Any] = {}
        self._absent: set[tuple[int, str]] = set()
        self._had_grad = is_grad_enabled()
        self._library_key: object = None
        self._choose_library("", Array)

    def _choose_library(self, name: str, array_type: type) -> None:
        if self._is_users and (name, array_type) != self._library_key:
            self._library_key = name, array_type
            self.library = library_for(name, array_type, self._had_grad)
            self.library.observe(dt.float64 if self.has_float64 else None)

    def expect(self, real: Any) -> None:
        """Until there is an input, ops follow the rules of this array's library."""
        if not self.inputs:
            key, _, array, _ = self.borrow(real)
            self._choose_library(key[0].name, type(array))
            if self.library and layout_of(key).device.kind in GPU_BACKENDS:
                self.library.device = layout_of(key).device.kind

    # Inputs

    def borrow(self, real: Any) -> TensorView:
        real = self.example_of(real)
        adapter = adapter_for(real)
        if adapter is None:
            raise ArgumentError(f"expected an array, got {type(real).__name__}. Convert lists with fw.asarray.")
        with without_gradients():
            return adapter.borrow(real)

    def shape_of(self, position: int, layout: Layout) -> tuple[Index, ...]:
        self.guards.hints |= layout_symbols(position, layout.shape, layout.strides)
        shape: list[Index] = []
        for axis, length in enumerate(layout.shape):
            symbol = ix.symbol(f"n{position}_{axis}")
            self.guards.decide(host.equal(symbol, length) if length <= 1 else host.greater_equal(symbol, 1), True)
            shape.append(length if length <= 1 else symbol)
        return tuple(shape)

    def array(self, real: Any) -> Array:
        """Adds the array as the next input."""
        tensor_view, position = self.borrow(real), len(self.inputs)
        layout = layout_of(tensor_view[0])
        require_rank(len(layout.shape))
        self.expect(real)
        if self.library:
            self.library.observe(layout.dtype)
        shape = self.shape_of(position, layout)
        strides = symbolic_strides(position, layout, shape, self.guards)
        is_dense = all(n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape), strict=True))
        with self.in_users_code(False):
            value = Array(nodes.Input((), shape, layout.dtype, position))
            first = (elementwise.negative(value) if layout.negated else value).node
        storage = Storage(first, is_dense)
        if position in self.aliases:
            *_, storage, first = self.inputs[self.aliases[position]]
        buffer = Buffer(f"in{position}", layout.dtype, shape, strides, layout.alignment)
        self.inputs.append(Input(real, tensor_view, buffer, storage, first))
        self._originals.setdefault(storage, real)
        return Array(storage)

    def _number(self, value: int | float) -> number.Number:
        name = f"v{len(self._numbers)}"
        self._numbers.append(name)
        self.guards.hints[name] = value
        self.guards.per_call.add(name)
        return number.named(name)

    def argument(self, value: Any) -> Any:
        if trees.is_constant(value):
            return value
        if (given := trees.python_number(value)) is None:
            return self.array(value)
        dtype = number.dtype_of(value) if self._is_users else None
        if dtype and not self.inputs:
            self._choose_library("NumPy", np.ndarray)
        return number.typed(self._number(given), dtype) if dtype else self._number(given)

    # What ops ask of a trace

    def capture(self, value: Any) -> Array:
        tensor_view, known = self.borrow(value), self._captured.get(id(value))
        fingerprint = snapshots.fingerprint(value)
        if known and known.original() is value and fingerprint is not None and fingerprint == known.fingerprint:
            return known.traced
        if any(x.is_written and _share_memory(x.tensor_view, tensor_view) for x in self.inputs):
            raise refused(
                "this array shares memory with one that the function has written, but it came by a way that "
                "cannot be traced, so it would have the old values. Pass it as an argument."
            )
        copy = snapshots.snapshot(value)
        self.reads.hold(copy)
        traced = self.array(copy)
        made = _Captured(traced, weakref.ref(value), weakref.ref(snapshots.owner(value)), fingerprint)
        self._captured[id(value)] = self._snapshots[traced.storage] = made
        del self._originals[traced.storage]
        return traced

    def require_writable(self, traced: Array) -> None:
        if traced.storage in self._snapshots and self._snapshots[traced.storage].owner() is not None:
            raise refused(
                "this writes into a real array that is not traced, and Python would go on seeing its old values. "
                "Make it with fw.zeros or its like, or pass it as an argument."
            )

    def original(self, traced: Array) -> Any:
        real, sandbox = None if traced.views else self._originals.get(traced.storage), SANDBOX.get()
        if sandbox and any(x.real is real for x in self.inputs[: len(self.inputs) - len(self.reads.arrays)]):
            sandbox.fail("it uses an argument's identity")
        return real

    def original_with(self, traced: Array, name: str) -> Any:
        storage = traced.storage
        positions = [at for at, x in enumerate(self.inputs) if x.storage is storage and not traced.views]
        real = next((self.inputs[at].real for at in positions if hasattr(self.inputs[at].real, name)), None)
        if real is None:
            self._absent.update((at, name) for at in positions)
        elif sandbox := SANDBOX.get():
            sandbox.fail(f"it reads an array's own attribute `{name}`")
        return real

    def lifted(self, value: int | float) -> Any:
        if not self._lifts:
            return value
        self._lifted.append(value)
        return self._number(value)

    def depends_on(self, setting: Callable[[], Any]) -> Any:
        sandbox = SANDBOX.get()
        return setting() if sandbox is None else sandbox.depend_on(setting)

    # The result

    def finish(self, returned: Any) -> Traced:
        if self.refusal:
            raise self.refusal
        outputs: dict[object, tuple[int, Node]] = {}
        reported: list[host.Value] = []
        returned = trees.map_leaves(self._as_result, returned)
        own = {x.storage: at for at, x in reversed(list(enumerate(self.inputs))) if x.storage not in self._snapshots}

        def leaf(value: Any) -> Leaf:
            if isinstance(value, number.Number):
                reported.append(value.term)
                dtype = number.dtype_of(value)
                return Leaf("number", len(reported) - 1, dtype.numpy.type if dtype else None)
            if not isinstance(value, Array):
                return Leaf("constant", value)
            if value.storage in own and not value.views:
                return Leaf("input", own[value.storage])
            return Leaf("output", outputs.setdefault((value.storage, value.views), (len(outputs), value.node))[0])

        result = trees.map_leaves(leaf, returned)
        written = {at for at in own.values() if self.inputs[at].is_written}
        lasts = [x.storage.node if at in written else None for at, x in enumerate(self.inputs)]
        writes = {
            at: elementwise.negative(Array(node)).node if self.inputs[at].layout.negated else node
            for at, node in enumerate(lasts)
            if node is not None
        }
        inputs = tuple(x.buffer for x in self.inputs)
        graph = Graph(inputs, tuple(node for _, node in outputs.values()), writes, self.labels)
        signature = Signature(tuple(self._numbers), tuple(reported))
        recording = self._recording(returned, graph, lasts)
        lifted, absent = tuple(self._lifted), tuple(sorted(self._absent))
        return Traced(graph, self.guards, signature, self.reads, result, self.aliases, lifted, recording, absent)

    def _as_result(self, value: Any) -> Any:
        if isinstance(value, Array):
            _ = value.node  # an outside array becomes an input at its first use
        if isinstance(value, Array | number.Number):
            return value
        if adapter_for(value):
            return self.capture(value)
        if not trees.is_constant(value) and trees.python_number(value) is None:
            raise TracingError(
                f"the function returned a {value.__class__.__name__}; results are arrays, numbers, strings, dtypes, "
                "None, and tuples, lists and dicts of them."
            )
        return value

    def _recording(self, returned: Any, graph: Graph, lasts: list[Node | None]) -> Recording:
        recorded = self.library.recorded_writes if self.library else None
        unrecorded = (at for at in graph.writes if recorded is not None and self.inputs[at].storage not in recorded)
        result = trees.map_leaves(lambda x: x.node if isinstance(x, Array) else x, returned)
        return Recording(self, graph.inputs, [x.first for x in self.inputs], lasts, result, frozenset(unrecorded))

    def forget_call(self) -> None:
        """A recording outlives its call, and must not keep that call's arrays alive."""
        self.inputs, self._originals, self._captured, self._snapshots, self.reads = [], {}, {}, {}, Reads()


class Continuation(Recorder):
    """A trace whose first inputs and numbers are a recording's, in any strides, so the recorded nodes hold in it."""

    def __init__(self, recording: Recording, arrays: Sequence[Any], numbers: Sequence[Any], lifts: bool) -> None:
        super().__init__({}, lifts, is_users=False)
        self._recorded, earlier = recording.inputs, recording.trace
        symbols: dict[str, Any] = {f"v{position}": value for position, value in enumerate(numbers)}
        for position, layout in enumerate(layouts_of(map(self.borrow, arrays))):
            symbols |= layout_symbols(position, layout.shape, layout.strides)
        self.guards, broken = earlier.guards.relaxed(without_strides=True).given(symbols)
        if broken:
            needed = self.guards.described(broken[0])
            raise ShapeError(f"this call differs from the one that was traced, which had {needed}.")
        self.continue_from(earlier)

    def shape_of(self, position: int, layout: Layout) -> tuple[Index, ...]:
        return self._recorded[position].shape if position < len(self._recorded) else super().shape_of(position, layout)
