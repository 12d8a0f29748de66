"""`pygraph`: its tensors, and its life from validation to execution."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.cudnn import enums, handles, tensors
from fusewright.cudnn.enums import build_plan_policy, heur_mode, tensor_reordering
from fusewright.cudnn.errors import cudnnGraphNotSupportedError
from fusewright.cudnn.execution import Execution, borrow
from fusewright.cudnn.nodes import Nodes
from fusewright.cudnn.translate import Defaults, Translated, translate
from fusewright.runtime.adapters import layout_of
from fusewright.runtime.memory import HOST, Device, find_device

_NOT_SET = enums.data_type.NOT_SET


class pygraph(Nodes):
    """A graph of nodes, run as the fewest kernels that fusewright can make of it.

    The arguments from `sm_count` on tune cuDNN's own engines; they are accepted and change nothing.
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
        kernel_cache: Any = None,
        device_property: Any = None,
        is_dynamic_shape_enabled: bool = False,
        is_override_shape_enabled: bool = False,
    ) -> None:
        super().__init__()
        self._name, self._handle = name, handle
        self._defaults = Defaults(*map(enums.as_data_type, (io_data_type, intermediate_data_type, compute_data_type)))
        self._device = find_device() if handle is None else handles.place_of(handle).device
        self._translated: Translated | None = None
        self._has_plans = False
        self._executions: dict[Device, Execution] = {}

    def tensor(
        self,
        dim: Sequence[int],
        stride: Sequence[int],
        data_type: Any = _NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: tensors.tensor | None = None,
        reordering_type: tensor_reordering = tensor_reordering.NONE,
        name: str = "",
        uid: int = -1,
    ) -> tensors.tensor:
        made = tensors.tensor().set_dim(dim).set_stride(stride).set_data_type(data_type).set_name(name)
        made.set_is_virtual(is_virtual).set_is_pass_by_value(is_pass_by_value)
        made.set_ragged_offset(ragged_offset).set_reordering_type(reordering_type)
        self._tensors[made if uid == -1 else made.set_uid(uid)] = None
        return made

    def tensor_like(self, input: Any, name: str = "") -> tensors.tensor:
        """A tensor like another, or like an array. One element on the host is passed by value."""
        if isinstance(input, tensors.tensor):
            dim, stride = input.get_dim(), input.get_stride()
            return self.tensor(dim, stride, input._data_type, input._is_virtual, input._is_pass_by_value, name=name)
        layout = layout_of(borrow(input, "tensor_like")[0])
        by_value = layout.device == HOST and (self._device != HOST or not layout.walk)
        return self.tensor(layout.shape, layout.strides, layout.dtype, is_pass_by_value=by_value, name=name)

    def validate(self) -> None:
        """Check the graph, and fill in each tensor's unset attributes. What passes here will run."""
        translated = translate(self._nodes, self._defaults)
        owners: dict[int, tensors.tensor] = {}
        for item in self._tensors:
            if item._uid is not None and owners.setdefault(item._uid, item) is not item:
                raise RuntimeError(f"{owners[item._uid]} and {item} have the same uid. Give each its own.")
        self._translated, self._has_plans, self._executions = translated, False, {}

    def build_operation_graph(self) -> None:
        """Give a free uid to each tensor that has none."""
        self.validate()
        taken = {item._uid for item in self._tensors}
        free = (uid for uid in itertools.count(1) if uid not in taken)
        for item in self._tensors:
            if item._uid is None:
                item.set_uid(next(free))

    def create_execution_plans(self, modes: Sequence[heur_mode], /) -> None:
        """Every heuristic gives the same one plan."""
        if self._translated is None:
            raise RuntimeError("call build_operation_graph() before create_execution_plans().")
        if not [heur_mode(mode) for mode in modes]:
            raise cudnnGraphNotSupportedError("no heuristic was given, so there is no plan. Pass [heur_mode.A].")
        self._has_plans = True

    def get_execution_plan_count(self) -> int:
        return int(self._has_plans)

    def check_support(self) -> None:
        if not self._has_plans:
            raise cudnnGraphNotSupportedError("the graph has no plans. Call create_execution_plans() first.")
        self._execution(self._device)

    def build_plans(self, policy: build_plan_policy = build_plan_policy.HEURISTICS_CHOICE) -> None:
        self.check_support()

    def build(self, modes: Sequence[heur_mode] | None = None, /) -> None:
        """With `modes`, every step up to build_plans; without, up to build_operation_graph."""
        self.build_operation_graph()
        if modes is not None:
            self.create_execution_plans(modes)
            self.build_plans()

    def _execution(self, device: Device) -> Execution:
        if device not in self._executions and self._translated:
            self._executions[device] = Execution(self._translated, device)
        return self._executions[device]

    def _built(self, handle: int | None, *overrides: object) -> tuple[Execution, int]:
        if not self._executions:
            raise RuntimeError("the graph is not built. Call build_plans() first.")
        if any(overrides):
            raise cudnnGraphNotSupportedError("shape overrides are not supported. Build a graph for each shape.")
        handle = self._handle if handle is None else handle
        place = handles.Place(self._device) if handle is None else handles.place_of(handle)
        return self._execution(place.device), place.stream

    def get_workspace_size(
        self,
        handle: int | None = None,
        override_uids: Any = None,
        override_shapes: Any = None,
        override_strides: Any = None,
    ) -> int:
        return self._built(handle, override_uids, override_shapes, override_strides)[0].workspace_size

    def execute(
        self,
        tensor_to_device_buffer: Mapping[Any, Any],
        workspace: Any,
        handle: int | None = None,
        override_uids: Any = None,
        override_shapes: Any = None,
        override_strides: Any = None,
    ) -> None:
        """Run on the handle's stream. The pack maps tensors or uids to arrays or addresses."""
        execution, stream = self._built(handle, override_uids, override_shapes, override_strides)
        execution.run(tensor_to_device_buffer, workspace, stream)
