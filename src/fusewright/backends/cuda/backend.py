"""CUDA's implementation of the back-end interface. A named target is an architecture, such as "sm_90"."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from fusewright.backends.cuda import driver, libnvrtc, nvrtc, toolkit
from fusewright.backends.cuda.gpu import CudaGpu
from fusewright.backends.cuda.targets import NAMED_GPUS, cuda_target
from fusewright.backends.interface import Backend
from fusewright.ir.code import KernelCode
from fusewright.ir.errors import ToolchainError
from fusewright.ir.target import Target
from fusewright.system.packages import installed

#: Far above any GPU's compute capability, SM count and shared memory for a block.
_MOST_ARCH, _MOST_SMS, _MOST_SHARED_BYTES = 999, 2**12, 2**22


def _describe_nvrtc() -> str:
    nvrtc.require_usable()
    found = libnvrtc.chosen()
    libnvrtc.load(found)
    return f"{found.version}, {found.path}"


class CudaBackend(Backend):
    device_count = staticmethod(driver.device_count)
    current_device = staticmethod(driver.current_device)
    device_of = staticmethod(driver.device_of)
    device_name = staticmethod(driver.device_name)
    tuning_key = staticmethod(driver.device_name)
    gpu = staticmethod(CudaGpu)
    launcher = staticmethod(driver.launcher)
    add_launch = staticmethod(driver.add_launch)
    add_clear = staticmethod(driver.add_clear)
    is_current = staticmethod(driver.is_current)
    made_current = staticmethod(driver.on_device)
    clear = staticmethod(driver.clear)
    tensor_map = staticmethod(driver.tensor_map)

    def target(self, device: int) -> Target:
        return driver.target(device)

    def named_targets(self) -> Mapping[str, Target]:
        return NAMED_GPUS

    def target_name(self, target: Target) -> str:
        return f"sm_{target.arch}"

    def make_target(self, arch: int, sm_count: int, shared_bytes: int) -> Target:
        if not (
            driver.OLDEST_ARCH <= arch <= _MOST_ARCH
            and 1 <= sm_count <= _MOST_SMS
            and driver.DEFAULT_SHARED_BYTES <= shared_bytes <= _MOST_SHARED_BYTES
        ):
            raise ValueError(f"no GPU of sm_{arch}, {sm_count} SMs and {shared_bytes} shared bytes is supported")
        return cuda_target(arch, sm_count, shared_bytes)

    def has_compiler(self) -> bool:
        return nvrtc.is_usable()

    def build(self, code: KernelCode, name: str | None = None) -> bytes:
        return nvrtc.build(code)

    def _describe_gpus(self) -> str:
        lines = []
        for device in range(self.device_count()):
            try:
                arch = self.target_name(self.target(device))
            except ToolchainError as error:
                arch = f"none: {error}"
            lines.append(f"cuda:{device} {self.device_name(device)}, {arch}")
        return "\n".join([*lines, f"driver for CUDA {toolkit.driver_version()}"])

    def report(self) -> Mapping[str, Callable[[], str]]:
        bindings = functools.partial(installed, "cuda-bindings", "cuda-python")
        return {"GPU": self._describe_gpus, "NVRTC": _describe_nvrtc, "CUDA bindings": bindings}


BACKEND = CudaBackend()
