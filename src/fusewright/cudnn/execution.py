"""Running one plan of a graph on variant packs. Everything in a pack is checked before anything is launched."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusewright.cudnn import packs
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.instances import Instance, PlanRequest
from fusewright.cudnn.packs import ADDRESS, VIEW_GETTERS, Keys
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ArgumentError, FusewrightError
from fusewright.ops import casts
from fusewright.plan import Plan
from fusewright.runtime.adapters import TensorView
from fusewright.runtime.adapters.base import Recogniser, alignment, recognise_none
from fusewright.runtime.adapters.numpy import empty as host_empty
from fusewright.runtime.executable import Empty, Run
from fusewright.runtime.memory import HOST, Device, Layout, is_mapped, view
from fusewright.runtime.overlap import Overlaps
from fusewright.system.bounded import BoundedCache

#: Each temporary starts on a multiple of this in the workspace.
_WORKSPACE_ALIGNMENT = 256


def _workspace_size(plan: Plan, symbols: dict[str, Any]) -> int:
    """The bytes that a plan's temporaries need. It is 0 for a CPU plan, which allocates them itself."""
    temporaries = plan._executable.temporaries if plan._target.is_gpu else ()
    return sum(ix.evaluate(x.size + x.spare, symbols) * x.dtype.itemsize + _WORKSPACE_ALIGNMENT for x in temporaries)


def _reader(layout: Layout) -> Callable[[int], Any]:
    """A function that reads one number of this dtype from a host address."""
    if dt.is_narrow(layout.dtype):
        return lambda address: float(view(address, layout).item())
    at = np.ctypeslib.as_ctypes_type(layout.dtype.numpy).from_address
    return lambda address: at(address).value


def _scalar_array(value: float | None, dtype: dt.DType) -> Any:
    """A `tensor_scalar`'s value as an array of its dtype, rounded and saturated as a node's result is."""
    if value is None:
        return None
    if dtype.kind in "iu":
        least, greatest = dt.limits(dtype)
        value = 0 if math.isnan(value) else round(min(max(value, least), greatest))
    elif dt.is_float8(dtype):
        value = np.clip(float(value), -casts.finfo(dtype).max, casts.finfo(dtype).max)
    with np.errstate(over="ignore"):
        return np.array(value, dtype.numpy)


def _workspace_allocator(free: int) -> Empty:
    """An allocator that takes temporaries in order from the workspace at this address."""

    def empty(shape: tuple[int, ...], _: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
        nonlocal free
        start = free + -free % _WORKSPACE_ALIGNMENT
        free = start + math.prod(shape) * dtype.itemsize
        return None, start

    return empty


class _Ready(NamedTuple):
    run: Run
    workspace_size: int


class _Binding:
    """The checks and the bound plans for all packs whose arrays have the same layouts."""

    def __init__(self, execution: Execution, values: Sequence[Any], tensor_views: Sequence[TensorView]) -> None:
        self.execution, self.instance, count = execution, execution.instance, len(execution.alignments)
        self.devices = [execution.device] * count + [HOST] * (len(values) - count)
        self.pointers = [at for at, tensor_view in enumerate(tensor_views) if tensor_view[0][0] == ADDRESS]
        arrays = {at: packs.described(x, execution.names[at]) for at, x in enumerate(values) if at not in self.pointers}
        wanted = self.instance.declarations
        changes = {wanted[at].position: wanted[at].attributes_from(got) for at, (got, _) in arrays.items()}
        if any(changes.values()):
            self.instance = Instance(self.instance.description.changed(changes), self.instance.tf32)
            wanted = self.instance.declarations
        for at, found in arrays.items():
            if problem := wanted[at].mismatch(*found, self.devices[at]):
                raise GraphError(f"the array for {execution.names[at]} {problem}. Change the array or the declaration.")
        self.layouts = [declaration.layout for declaration in wanted]
        known = [
            arrays[at][0].alignment if at in arrays else self._alignment(at, tensor_views[at][1])
            for at in range(len(values))
        ]
        self.alignments = tuple(map(min, known, execution.alignments))
        for at in self.pointers:
            if wanted[at].attrs.ragged_offset is not None:  # how far its address reaches is not known
                self.layouts[at] = self.layouts[at]._replace(shape=(1,) * len(self.layouts[at].shape))
        self.overlaps = Overlaps(self.layouts[:count], self.instance.translation.graph.writes, execution.names)
        self.readers = [(at, _reader(self.layouts[at])) for at in range(count, len(values))]
        self.copied = [at for at in self.instance.translation.graph.writes if tensor_views[at][3] is not None]
        self.by_aliases = BoundedCache[object, _Ready]()
        self.by_addresses = BoundedCache[tuple[int, ...], _Ready]()

    def _alignment(self, at: int, address: int) -> int:
        try:
            return alignment(address, self.layouts[at].dtype, self.devices[at])
        except ArgumentError as error:
            raise GraphError(f"the address for {self.execution.names[at]} cannot be used: {error}") from None

    def ready(self, addresses: tuple[int, ...]) -> _Ready:
        execution = self.execution
        for at in self.pointers:
            first, end = self.layouts[at].span
            if end and not is_mapped(addresses[at] + first, addresses[at] + end, self.devices[at]):
                raise GraphError(
                    f"the address for {execution.names[at]} is {addresses[at]:#x}, where {self.devices[at]} does not "
                    f"have its {end - first} bytes. Pass the address of its memory."
                )
        aliases = self.overlaps.aliases(addresses)
        if (ready := self.by_aliases.get(key := tuple(aliases.items()))) is None:
            plan, symbols = self.instance.plan(execution.request, self.alignments, aliases)
            ready = _Ready(plan._bind(symbols, execution.device), _workspace_size(plan, symbols))
            self.by_aliases.store(key, ready)
        return self.by_addresses.store(addresses, ready)


class _FastPath(NamedTuple):
    """Recognises packs like the latest one with the same keys. Most differ from it only in their addresses."""

    recognise: Recogniser
    order: list[int]
    binding: _Binding


class Execution:
    """One plan of a graph on one device. A pack with other alignments or aliases gets a plan of its own."""

    def __init__(self, instance: Instance, keys: Keys, request: PlanRequest, device: Device) -> None:
        self.instance, self._keys, self.request, self.device = instance, keys, request, device
        self._gpu = device.gpu
        self.target = request.target
        self.slots = [x.position for x in instance.declarations]
        in_memory = [x.layout for x in instance.declarations[: len(instance.translation.in_memory)]]
        self.alignments = tuple(x.alignment if self.target.is_gpu else x.dtype.itemsize for x in in_memory)
        self.plan, self._symbols = instance.plan(request, self.alignments, {})
        self.workspace_size = _workspace_size(self.plan, self._symbols)
        # For each slot, the array of a scalar that has a value, which an entry in the pack overrides.
        self._own_values = tuple(_scalar_array(x.attrs.value, x.layout.dtype) for x in instance.declarations)
        self._own_addresses = tuple(0 if x is None else x.ctypes.data for x in self._own_values)
        self._fast_paths = BoundedCache[tuple[Any, ...], _FastPath]()
        self._bindings = BoundedCache[tuple[Any, ...], _Binding]()
        self._workspaces = BoundedCache[tuple[Any, ...], tuple[Recogniser, int]]()
        self._latest_workspace: tuple[Recogniser, int] = recognise_none, 0

    @functools.cached_property
    def names(self) -> list[str]:
        return [str(self._keys.tensors[tensor]) for tensor in self.slots]

    def build(self) -> None:
        """Compiles the kernels, and loads them if this machine has the device that they were planned for."""
        if self.target.is_gpu and replace(self.device.target, sm_count=self.target.sm_count) != self.target:
            self.plan._executable.binaries(Device(self.target.kind))
        else:
            self.plan._bind(self._symbols, self.device)

    def _order(self, keys: tuple[Any, ...]) -> list[int]:
        """For each slot, the index of its array in the pack's values followed by `_own_values`."""
        wanted = {tensor: len(keys) + at for at, tensor in enumerate(self.slots)}
        places = wanted | {self._keys.find(key, wanted): place for place, key in enumerate(keys)}
        return [places[tensor] for tensor in self.slots]

    def _examine(self, keys: tuple[Any, ...], arrays: tuple[Any, ...]) -> tuple[_Binding, Sequence[TensorView]]:
        fast_path, given = self._fast_paths.get(keys), arrays + self._own_values
        order = fast_path.order if fast_path else self._order(keys)
        values = [given[at] for at in order]
        try:
            tensor_views = [VIEW_GETTERS[type(value)](value) for value in values]
        except (KeyError, FusewrightError):  # a new type of array, or an error that should name its tensor
            for value, name in zip(values, self.names, strict=True):
                if value is None:
                    raise GraphError(f"the variant pack has no array for {name}. Add one.") from None
            tensor_views = list(map(packs.view_of, values, self.names))
        layouts = tuple([tensor_view[0] for tensor_view in tensor_views])
        binding = self._bindings.get(layouts) or self._bindings.store(layouts, _Binding(self, values, tensor_views))
        if not fast_path or fast_path.binding is not binding:
            self._fast_paths.store(keys, _FastPath(packs.recogniser(arrays), order, binding))
        return binding, tensor_views

    def _workspace(self, workspace: Any, promised: int) -> tuple[int, int]:
        """The workspace's address and size. It must have at least `promised` bytes."""
        recognise, size = self._latest_workspace
        if workspace is None:
            address = size = 0
        elif found := recognise((workspace,)):
            (address,) = found
        else:
            key, address, *_ = packs.view_of(workspace, "the workspace")
            if key[0] == ADDRESS:
                key = ADDRESS, address, promised
            _, size = self._latest_workspace = self._workspaces.get(key) or self._workspaces.store(
                key, (packs.recogniser([workspace]), self._capacity(workspace, key, promised))
            )
        if size < promised:
            raise GraphError(f"the workspace has {size} bytes, and needs {promised}. Pass get_workspace_size() bytes.")
        return address, size

    def _capacity(self, workspace: Any, key: tuple[Any, ...], promised: int) -> int:
        if key[0] == ADDRESS:
            return promised * is_mapped(key[1], key[1] + promised, self.device)
        layout, _ = packs.described(workspace, "the workspace")
        if layout.device == self.device and layout.writable and packs.is_dense(layout):
            return layout.span[1]
        if promised:
            raise GraphError(f"the workspace must be contiguous, writable memory on {self.device}.")
        return 0

    def run(self, pack: Mapping[Any, Any], workspace: Any, stream: int, promised: int) -> None:
        """Runs the plan. The workspace has `promised` bytes or more; a larger need is allocated on the stream."""
        if type(pack) is not dict and not isinstance(pack, Mapping):
            raise GraphError(f"a variant pack is a dict from tensors to arrays, got {type(pack).__name__}.")
        keys, arrays = tuple(pack), tuple(pack.values())
        tensor_views: Sequence[TensorView] = ()
        if (fast_path := self._fast_paths.get(keys)) and (found := fast_path.recognise(arrays)):
            binding, found = fast_path.binding, found + self._own_addresses
            addresses = tuple([found[at] for at in fast_path.order])
        else:
            binding, tensor_views = self._examine(keys, arrays)
            addresses = tuple([tensor_view[1] for tensor_view in tensor_views])
        run, needed = binding.by_addresses.get(addresses) or binding.ready(addresses)
        count = len(self.alignments)
        numbers = [read(addresses[at]) for at, read in binding.readers]
        start, size = self._workspace(workspace, promised) if needed or promised else (0, 0)
        if needed <= size and self.device != HOST:
            run(addresses[:count], numbers, _workspace_allocator(start), stream)
        elif self._gpu:
            with self._gpu.scratch(needed, stream) as start:
                run(addresses[:count], numbers, _workspace_allocator(start), stream)
        else:
            run(addresses[:count], numbers, host_empty, stream)
        for at in binding.copied:
            adapter = tensor_views[at][0][0]
            adapter.written(tensor_views[at])
