"""`pygraph`: the steps from validating a graph to executing it."""

from __future__ import annotations

import copy
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusewright.cudnn import checks, enums, handles, saving, tensors
from fusewright.cudnn.arguments import integer, integers, list_of
from fusewright.cudnn.building import Builder
from fusewright.cudnn.caches import device_properties
from fusewright.cudnn.caches import kernel_cache as KernelCache
from fusewright.cudnn.datatypes import _declared_type
from fusewright.cudnn.description import Defaults, Description
from fusewright.cudnn.engines import KNOB, Config, Engines, knob
from fusewright.cudnn.enums import behavior_note, build_plan_policy, heur_mode, knob_type, numerical_note
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.execution import Execution
from fusewright.cudnn.instances import Instance, PlanRequest
from fusewright.cudnn.packs import Keys
from fusewright.ir.target import Target
from fusewright.runtime.memory import HOST, Device, find_device, is_mapped
from fusewright.system.bounded import BoundedCache

_NOT_SET = enums.data_type.NOT_SET
#: The uid, dim and stride of each tensor that a call overrides.
_Overrides = tuple[tuple[int, tuple[int, ...], tuple[int, ...]], ...]


def _overrides(*lists: Any) -> _Overrides:
    uids, shapes, strides = (() if given is None else given for given in lists)
    if not all(isinstance(x, list | tuple) and len(x) == len(uids) for x in (uids, shapes, strides)):
        raise GraphError("override_uids, override_shapes and override_strides must be lists that are equally long.")
    forms = ([integers(x, "an override", are_axes=True) for x in items] for items in (shapes, strides))
    return tuple(zip(integers(uids, "override_uids"), *forms, strict=True))


class pygraph(Builder):
    """A graph of nodes, run as the fewest kernels that fusewright can make of it.

    It is built for the handle's device, or for `device_property`. `sm_count` limits the number of SMs that its plans
    assume. With dynamic shapes or a kernel cache, a matmul's plan serves a wider range of sizes. Shapes
    can always be overridden, and `sm_version` changes nothing.
    """

    def __init__(
        self,
        name: str = "test_graph",
        io_data_type: enums.data_type = _NOT_SET,
        intermediate_data_type: enums.data_type = _NOT_SET,
        compute_data_type: enums.data_type = _NOT_SET,
        handle: int | None = None,
        sm_count: int | None = None,
        sm_version: int | None = None,
        kernel_cache: KernelCache | None = None,
        device_property: device_properties | None = None,
        is_dynamic_shape_enabled: bool = False,
        is_override_shape_enabled: bool = False,
    ) -> None:
        if not (isinstance(kernel_cache, KernelCache | None) and isinstance(device_property, device_properties | None)):
            raise GraphError(
                "make a kernel_cache with create_kernel_cache(), and a device_property with create_device_properties()."
            )
        defaults = Defaults(*map(_declared_type, (io_data_type, intermediate_data_type, compute_data_type)))
        super().__init__(defaults, find_device() if handle is None else handles.placement_of(handle).device)
        self._name, self._handle, self._cache = str(name), handle, kernel_cache
        self._properties = device_property if handle is None else None
        self._sm_count = None if sm_count is None or integer(sm_count, "sm_count") < 1 else int(sm_count)
        self._is_dynamic = bool(is_dynamic_shape_enabled) or kernel_cache is not None
        self._instance: Instance | None = None
        self._reset_plans()

    def _reset_plans(self) -> None:
        self._keys: Keys | None = None
        self._configs: list[Config] = []
        self._filters: list[Callable[[Config], bool]] = []
        self._built: list[int] = []  # the first is the default
        self._executions = BoundedCache[tuple[Any, ...], Execution]()

    def __repr__(self) -> str:
        return self._saved(None)

    def key(self) -> int:
        """A hash that is equal for graphs with the same description. With dynamic shapes, sizes do not count."""
        description = self._describe()
        text = repr(description.without_sizes() if self._is_dynamic else description)
        return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())

    def validate(self) -> None:
        """Check the graph, and fill in each tensor's unset attributes."""
        description = self._describe()
        if self._instance is not None and self._instance.description == description:
            return
        instance = Instance(description)
        checks.require_unique_uids(description)
        for item, position in self._tensors.items():
            if self._is_own(item):
                uid = {"uid": item._inferred["uid"]} if "uid" in item._inferred else {}
                item._inferred = uid | instance.inferred(position)
        self._instance = instance
        self._reset_plans()

    def build_operation_graph(self) -> None:
        """Validate, and give a free uid to each tensor that has none."""
        self.validate()
        assert self._instance
        attrs = self._instance.description.tensors
        taken = {x.uid for x in attrs}
        free = (uid for uid in itertools.count(1) if uid not in taken)
        attrs = tuple(x._replace(uid=next(free)) if x.uid is None else x for x in attrs)
        for item, position in self._tensors.items():
            if self._is_own(item) and item._given.uid is None:
                item._inferred["uid"] = attrs[position].uid
        self._keys = Keys(self._tensors, attrs)

    def query_tensor_attributes_of_uid(self, uid: int) -> tensors.tensor:
        for item in self._tensors:
            if item._attrs.uid == integer(uid, "a uid"):
                return item
        raise GraphError(f"the graph has no tensor with uid {uid}.")

    def _target(self, device: Device, properties: device_properties | None) -> Target:
        target = properties._target if properties else device.target
        return replace(target, sm_count=min(self._sm_count, target.sm_count)) if self._sm_count else target

    @property
    def _engines(self) -> Engines:
        if self._instance is None or self._keys is None:
            raise GraphError("the graph has no engines yet. Call build_operation_graph() first.")
        return Engines(self._instance.translation, self._target(self._device, self._properties))

    def create_execution_plans(self, modes: Sequence[heur_mode], /) -> None:
        """FALLBACK adds each engine's default plan. The other modes also add the candidates that tuning tries."""
        if not list_of(heur_mode, modes):
            raise cudnnGraphNotSupportedError("no heuristic was given, so there is no plan. Pass [heur_mode.A].")
        found = self._engines.configs(only_first=set(modes) == {heur_mode.FALLBACK})
        self._configs += [config for config in found if config not in self._configs]

    def get_engine_count(self) -> int:
        return self._engines.number

    def get_knobs_for_engine(self, engine: int, /) -> list[knob]:
        self._engines.config(engine, {})  # which checks the engine
        return [KNOB]

    def create_execution_plan(self, engine: int, knobs: Mapping[knob_type, int], /) -> None:
        self._configs.append(self._engines.config(engine, knobs))

    def get_execution_plan_count(self) -> int:
        return len(self._configs)

    def _config(self, index: int) -> Config:
        if not 0 <= integer(index, "a plan's index") < len(self._configs):
            raise GraphError(f"there is no plan {index}: the graph has {len(self._configs)}, counted from 0.")
        return self._configs[index]

    def get_plan_name_at_index(self, index: int) -> str:
        return str(self._config(index))

    def get_engine_and_knobs_at_index(self, index: int) -> tuple[int, dict[knob_type, int]]:
        """The arguments with which `create_execution_plan` makes that plan again."""
        config = self._config(index)
        return config.engine, {knob_type.KERNEL_CFG: config.kernel_cfg}

    def get_behavior_notes(self) -> list[behavior_note]:
        return self.get_behavior_notes_for_plan_at_index(self._default())

    def get_behavior_notes_for_plan_at_index(self, index: int, /) -> list[behavior_note]:
        self._config(index)
        return self._engines.behavior()

    def select_behavior_notes(self, notes: Sequence[behavior_note], /) -> None:
        """Keeps only the plans that have all of these notes."""
        wanted = set(list_of(behavior_note, notes))
        self._filters.append(lambda _: wanted.issubset(self._engines.behavior()))

    def deselect_behavior_notes(self, notes: Sequence[behavior_note], /) -> None:
        unwanted = set(list_of(behavior_note, notes))
        self._filters.append(lambda _: unwanted.isdisjoint(self._engines.behavior()))

    def select_numeric_notes(self, notes: Sequence[numerical_note], /) -> None:
        """Keeps only the plans that have all of these notes."""
        wanted = set(list_of(numerical_note, notes))
        self._filters.append(lambda config: wanted.issubset(self._engines.numerics(config)))

    def deselect_numeric_notes(self, notes: Sequence[numerical_note], /) -> None:
        unwanted = set(list_of(numerical_note, notes))
        self._filters.append(lambda config: unwanted.isdisjoint(self._engines.numerics(config)))

    def deselect_engines(self, names: Sequence[str], /) -> None:
        """Drops the plans whose names contain one of these strings."""
        unwanted = list_of(str, names)
        self._filters.append(lambda config: not any(name in str(config) for name in unwanted))

    def deselect_workspace_greater_than(self, size: int, /) -> None:
        most = integer(size, "a size")
        self._filters.append(lambda x: self._execution(x, self._device, self._properties).workspace_size <= most)

    def _execution(
        self, config: Config, device: Device, properties: device_properties | None = None, overrides: _Overrides = ()
    ) -> Execution:
        """The cached execution of a config. Only building passes `properties`: a run plans for the real device."""
        key = config, device, properties, overrides
        if known := self._executions.get(key):
            return known
        assert self._instance and self._keys
        instance, changes = self._instance, dict[int, Any]()
        for uid, dim, stride in overrides:
            if (position := self._keys.by_uid.get(uid)) is None:
                raise GraphError(f"the graph has no tensor with uid {uid} to override.")
            if self._keys.tensors[position].ragged_offset is not None and len(stride) == 3:
                stride = *stride[:2], *stride[::2]  # those of its array, which is [token, head, column]
            changes[position] = {"dim": dim, "stride": stride}
        if changes or config.engine:
            instance = Instance(instance.description.changed(changes), tf32=config.engine == 0)
        request = PlanRequest(self._target(device, properties), config.kernel_cfg, self._is_dynamic)
        execution = Execution(instance, self._keys, request, device if request.target.is_gpu else HOST)
        return self._executions.store(key, execution)

    def _supported(self, index: int) -> Execution:
        config = self._config(index)
        if not all(allows(config) for allows in self._filters):
            raise cudnnGraphNotSupportedError(f"plan {index} ({config}) has been deselected.")
        return self._execution(config, self._device, self._properties)

    def _each_supported(self) -> Iterator[int]:
        if not self._configs:
            raise cudnnGraphNotSupportedError("the graph has no plans. Call create_execution_plans() first.")
        reasons = []
        for index in range(len(self._configs)):
            try:
                self._supported(index)
            except cudnnGraphNotSupportedError as error:
                reasons.append(str(error))
            else:
                yield index
        if len(reasons) == len(self._configs):
            raise cudnnGraphNotSupportedError(f"none of the graph's plans can be used: {reasons[0]}")

    def check_support(self) -> None:
        """Raises cudnnGraphNotSupportedError unless a plan can be used. A graph that passes will run."""
        next(self._each_supported())

    def build_plan_at_index(self, index: int) -> None:
        execution = self._supported(index)
        execution.build()
        if self._cache is not None:
            self._cache._record(execution, self._configs[index])
        if index not in self._built:
            self._built.append(index)

    def build_plans(self, policy: build_plan_policy = build_plan_policy.HEURISTICS_CHOICE) -> None:
        """Builds the first usable plan, or all of them. That first plan becomes the default."""
        list_of(build_plan_policy, [policy])
        chosen = list(itertools.islice(self._each_supported(), None if policy is build_plan_policy.ALL else 1))
        for index in chosen:
            self.build_plan_at_index(index)
        self._built.sort(key=lambda index: index != chosen[0])

    def build(self, modes: Sequence[heur_mode] | None = None, /) -> None:
        """Runs every step up to `build_plans`, or without `modes` only up to `build_operation_graph`."""
        self.build_operation_graph()
        if modes is not None:
            self.create_execution_plans(modes)
            self.build_plans()

    def _default(self) -> int:
        if not self._built:
            raise GraphError("the graph is not built. Call build_plans() first.")
        return self._built[0]

    def _ready(
        self, index: int, handle: int | None = None, uids: Any = None, shapes: Any = None, strides: Any = None
    ) -> tuple[Execution, int, int]:
        """The execution of a built plan, the handle's stream, and the workspace size that the caller must provide."""
        if index not in self._built:
            raise GraphError(f"plan {index} ({self._config(index)}) is not built. Call build_plan_at_index() first.")
        handle = self._handle if handle is None else handle
        place = handles.Placement(self._device) if handle is None else handles.placement_of(handle)
        config = self._configs[index]
        usual = self._execution(config, place.device)
        if uids is None and shapes is None and strides is None:
            return usual, place.stream, usual.workspace_size
        execution = self._execution(config, place.device, overrides=_overrides(uids, shapes, strides))
        return execution, place.stream, min(execution.workspace_size, usual.workspace_size)

    def get_workspace_size(
        self,
        handle: int | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Sequence[Sequence[int]] | None = None,
        override_strides: Sequence[Sequence[int]] | None = None,
    ) -> int:
        return self._ready(self._default(), handle, override_uids, override_shapes, override_strides)[0].workspace_size

    def get_workspace_size_plan_at_index(
        self,
        index: int,
        handle: int | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Sequence[Sequence[int]] | None = None,
        override_strides: Sequence[Sequence[int]] | None = None,
    ) -> int:
        return self._ready(index, handle, override_uids, override_shapes, override_strides)[0].workspace_size

    def execute(
        self,
        tensor_to_device_buffer: Mapping[Any, Any],
        workspace: Any,
        handle: int | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Sequence[Sequence[int]] | None = None,
        override_strides: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Run on the handle's stream. The pack maps tensors, uids or names to arrays or addresses."""
        index = self._default()
        execution, stream, promised = self._ready(index, handle, override_uids, override_shapes, override_strides)
        execution.run(tensor_to_device_buffer, workspace, stream, promised)

    def execute_plan_at_index(
        self,
        tensor_to_device_buffer: Mapping[Any, Any],
        workspace: Any,
        index: int,
        handle: int | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Sequence[Sequence[int]] | None = None,
        override_strides: Sequence[Sequence[int]] | None = None,
    ) -> None:
        execution, stream, promised = self._ready(index, handle, override_uids, override_shapes, override_strides)
        execution.run(tensor_to_device_buffer, workspace, stream, promised)

    def _record(self, handle: int, pack: Mapping[Any, Any], workspace: Any, cuda_graph: int, replaces: bool) -> None:
        execution, _, promised = self._ready(self._default(), handle)
        gpu = execution.device.gpu
        if gpu is None:
            raise cudnnGraphNotSupportedError("a CUDA graph needs a handle on a GPU.")
        if not is_mapped(integer(cuda_graph, "a CUDA graph"), int(cuda_graph) + 1, HOST):
            raise GraphError(f"{cuda_graph} is no CUDA graph. Pass the address that cudaGraphCreate gave.")
        if gpu.has_nodes(int(cuda_graph)) != replaces and execution.plan.kernels:
            raise GraphError(
                "populate_cuda_graph takes an empty CUDA graph, and update_cuda_graph one that it has filled."
            )
        with gpu.capture(int(cuda_graph)) as stream:
            execution.run(pack, workspace, stream, promised)

    def populate_cuda_graph(self, handle: int, pack: Mapping[Any, Any], workspace: Any, cuda_graph: int, /) -> None:
        """Fill an empty CUDA graph with what `execute` would launch."""
        self._record(handle, pack, workspace, cuda_graph, replaces=False)

    def update_cuda_graph(self, handle: int, pack: Mapping[Any, Any], workspace: Any, cuda_graph: int, /) -> None:
        """Replace the contents of a CUDA graph that `populate_cuda_graph` filled, for another pack."""
        self._record(handle, pack, workspace, cuda_graph, replaces=True)

    def _saved(self, plan: Config | None) -> str:
        if plan is not None and self._instance and self._keys:
            description = self._instance.description._replace(tensors=tuple(self._keys.tensors))
        else:
            description = self._describe().changed({at: {"uid": item._attrs.uid} for item, at in self._tensors.items()})
        own = {"name": self._name, "is_dynamic": self._is_dynamic, "plan": plan and plan._asdict()}
        return saving.document("graph", **own, **saving.to_data(description))

    def serialize(self) -> list[int]:
        """The bytes of a JSON document with the graph and its default plan's name, and no code."""
        return list(saving.bounded("graph", self._saved(self._configs[self._default()])).encode())

    def deserialize(self, handle_: Any = None, pyobj: Any = None) -> None:
        """Load the graph that `serialize` or `repr` gave. One from `serialize` is built for the handle's device."""
        handle, data = (None, handle_) if pyobj is None else (handle_, pyobj)
        with saving.reading("graph", data) as content:
            description = saving.from_data(content)
            plan = None if content["plan"] is None else Config.checked(**content["plan"])
            name, is_dynamic = saving.typed(content["name"], str), saving.typed(content["is_dynamic"], bool)
        loaded = copy.copy(self)  # so that a failure leaves this graph as it was
        loaded._name, loaded._is_dynamic = name, is_dynamic
        loaded._replace_with(description, plan, self._handle if handle is None else handle)
        vars(self).update(vars(loaded))

    def _replace_with(self, description: Description, plan: Config | None, handle: int | None) -> None:
        self._handle, self._instance = handle, None
        super().__init__(description.defaults, self._device if handle is None else handles.placement_of(handle).device)
        self._reset_plans()
        made = [self._own(tensors.tensor()) for _ in description.tensors]
        for item, attrs in zip(made, description.tensors, strict=True):
            item._given = attrs._replace(ragged_offset=None)
            item._ragged_offset = None if attrs.ragged_offset is None else made[attrs.ragged_offset]
        self._nodes = list(description.nodes)
        if plan:
            self.build_operation_graph()
            self._configs = [plan]
            self.build_plans()
