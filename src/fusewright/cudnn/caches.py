"""Kernel caches and device properties: what lets a graph be built sooner, or elsewhere."""

from __future__ import annotations

from typing import Any

from fusewright.cudnn import saving
from fusewright.cudnn.arguments import integer
from fusewright.cudnn.engines import Config, Engines
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.execution import Execution
from fusewright.cudnn.instances import Instance, Wanted
from fusewright.cudnn.packs import Keys
from fusewright.ir.target import CPU, Target, cuda_target
from fusewright.runtime import cuda
from fusewright.runtime.memory import HOST, find_device


class kernel_cache:
    """The graphs that were built with it, one for each plan.

    All graphs in a process share their plans in any case. `deserialize` builds these again, from the kernels on disk.
    """

    def __init__(self) -> None:
        self._built: dict[object, tuple[Execution, Config]] = {}
        self._loaded: list[Any] | None = None

    def _note(self, execution: Execution, config: Config) -> None:
        self._built.setdefault(execution.plan, (execution, config))

    def serialize(self) -> str:
        entries = [
            saving.to_data(execution.instance.description)
            | {"plan": config._asdict(), "on_gpu": execution.target.is_gpu}
            for execution, config in self._built.values()
        ]
        return saving.document("kernel_cache", graphs=entries + (self._loaded or []))

    def deserialize(self, text: str, /) -> None:
        if self._built or self._loaded is not None:
            raise GraphError("this kernel cache is in use. Deserialize into a new one.")
        with saving.reading("kernel_cache", text) as content:
            entries = [
                (entry, saving.from_data(entry), Config(**entry["plan"]), entry["on_gpu"])
                for entry in content["graphs"]
            ]
        idle = []
        for entry, description, config, on_gpu in entries:
            device = find_device() if on_gpu else HOST
            if device.target.is_gpu == on_gpu:
                instance = Instance(description, tf32=config.engine == 0)
                config = Engines(instance.translation, device.target).restored(config)
                execution = Execution(
                    instance, Keys({}, description.tensors), Wanted(device.target, config.kernel_cfg, True), device
                )
                execution.build()
                self._note(execution, config)
            else:
                idle.append(entry)  # kept for a machine that has a GPU
        self._loaded = idle


class device_properties:
    """With these, a graph is built for a device that need not be here."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def serialize(self) -> str:
        arch, processors, shared_bytes = self._target.arch, self._target.processors, self._target.shared_bytes
        return saving.document("device_properties", arch=arch, processors=processors, shared_bytes=shared_bytes)

    def deserialize(self, text: str, /) -> None:
        with saving.reading("device_properties", text) as content:
            arch, processors, shared_bytes = (
                integer(content[name], name) for name in ("arch", "processors", "shared_bytes")
            )
            if arch and (arch < cuda.OLDEST_ARCH or processors < 1 or shared_bytes < 1):
                raise ValueError("no such GPU is supported")
        self._target = cuda_target(arch, processors, shared_bytes) if arch else CPU


def create_kernel_cache() -> kernel_cache:
    return kernel_cache()


def create_device_properties(device: int | str, /) -> device_properties:
    """Of the GPU with this number, or from what `serialize` gave. With no GPU, 0 is the CPU."""
    made = device_properties(CPU)
    if isinstance(device, str):
        made.deserialize(device)
    elif integer(device, "a device") or cuda.device_count():
        made._target = find_device(f"cuda:{device}").target
    return made
