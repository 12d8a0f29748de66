"""Kernel caches, which make graphs quicker to build, and device properties, which build them for another machine."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.backends.interface import backend, default_backend
from fusewright.cudnn import saving
from fusewright.cudnn.arguments import integer
from fusewright.cudnn.description import Description
from fusewright.cudnn.engines import Config
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.execution import Execution
from fusewright.cudnn.instances import Instance, PlanRequest
from fusewright.cudnn.packs import Keys
from fusewright.ir.target import CPU, Target
from fusewright.plan import Plan
from fusewright.runtime.memory import HOST, find_device


class _Entry(NamedTuple):
    description: Description
    config: Config
    on_gpu: bool


class kernel_cache:
    """A record of the graphs that were built with this cache, one for each plan.

    All graphs in a process share their plans in any case. `deserialize` builds these again, from the kernels on disk.
    """

    def __init__(self) -> None:
        self._built: dict[Plan, _Entry] = {}
        self._unbuilt: list[_Entry] | None = None  # after `deserialize`, the entries for a GPU that this machine lacks

    def _record(self, execution: Execution, config: Config) -> None:
        self._built.setdefault(execution.plan, _Entry(execution.instance.description, config, execution.target.is_gpu))

    def serialize(self) -> str:
        graphs = [
            saving.to_data(entry.description) | {"plan": entry.config._asdict(), "on_gpu": entry.on_gpu}
            for entry in (*self._built.values(), *(self._unbuilt or ()))
        ]
        return saving.bounded("kernel_cache", saving.document("kernel_cache", graphs=graphs))

    def deserialize(self, text: str, /) -> None:
        if self._built or self._unbuilt is not None:
            raise GraphError("this kernel cache is in use. Deserialize into a new one.")
        with saving.reading("kernel_cache", text) as content:
            entries = [
                _Entry(saving.from_data(x), Config.checked(**x["plan"]), saving.typed(x["on_gpu"], bool))
                for x in saving.typed(content["graphs"], list)
            ]
        built, unbuilt = {}, []
        for entry in entries:
            description, config, on_gpu = entry
            device = find_device() if on_gpu else HOST
            if device.target.is_gpu == on_gpu:
                instance = Instance(description, tf32=config.engine == 0)
                request = PlanRequest(device.target, config.kernel_cfg, is_dynamic=True)
                execution = Execution(instance, Keys({}, description.tensors), request, device)
                execution.build()
                built[execution.plan] = entry
            else:
                unbuilt.append(entry)
        self._built, self._unbuilt = built, unbuilt


class device_properties:
    """A description of a device. A graph can be built for it even if this machine lacks the device."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def serialize(self) -> str:
        target = self._target
        return saving.document(
            "device_properties", arch=target.arch, processors=target.sm_count, shared_bytes=target.shared_bytes
        )

    def deserialize(self, text: str, /) -> None:
        with saving.reading("device_properties", text) as content:
            arch, *sizes = (integer(content[name], name) for name in ("arch", "processors", "shared_bytes"))
            self._target = backend("cuda" if arch else "cpu").make_target(arch, *sizes)


def create_kernel_cache() -> kernel_cache:
    return kernel_cache()


def create_device_properties(device: int | str, /) -> device_properties:
    """The properties of the GPU with this number, or those that `serialize` gave. With no GPU, 0 is the CPU."""
    made = device_properties(CPU)
    if isinstance(device, str):
        made.deserialize(device)
    elif integer(device, "a device") or default_backend() != "cpu":
        made._target = find_device(f"cuda:{device}").target
    return made
