"""The run-time interface of a back end, and the registry of back ends. `generate.py` has the code generator's.

A back end is a package here whose module `backend` defines `BACKEND`, an instance of `Backend`. Its devices are
numbered from 0. Addresses, streams and graphs are the driver's own handles, as ints.
"""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, TypeAlias

from fusewright.backends.commands import Blank, Command, Parameters

# Imported before the back end that uses it, since it must see every fork from now on.
from fusewright.backends.cpu import openmp  # noqa: F401
from fusewright.ir.code import KernelCode, MapLayout
from fusewright.ir.errors import ToolchainError
from fusewright.ir.target import Target

#: The back ends whose devices are real GPUs. The first that finds one provides the default device.
GPU_BACKENDS = ("cuda",)
#: The back ends that plans can be saved for. The only other one is "emulator".
HARDWARE_BACKENDS = ("cpu", *GPU_BACKENDS)

#: Starts a kernel: (stream, size, *buffers, *arguments, *tensor maps). The size is a GPU's number of blocks, or on the
#: CPU the number of elements visited. Warm calls go straight to it, so it does no work that could be done at loading.
Launcher: TypeAlias = Callable[..., None]
#: Calls a function that puts work on a stream, and returns the microseconds that the work took.
Timer: TypeAlias = Callable[[Callable[[], object]], float]


class Gpu(Protocol):
    """One device that has memory and streams of its own. No method depends on which device is current."""

    def allocate(self, size: int) -> int:
        """Returns the address of `size` new bytes, or raises MemoryError."""

    def free(self, address: int) -> None:
        """Frees what `allocate` returned, after the work that may still use it. It never raises."""

    def scratch(self, size: int, stream: int) -> contextlib.AbstractContextManager[int]:
        """Allocates memory in stream order, for the work that is put on the stream inside the `with` block."""

    def copy(self, dest: int, source: int, size: int) -> None:
        """Waits for the device, copies bytes to, from or within it, and waits for the copy."""

    def synchronize(self) -> None:
        """Waits for the work on all of the device's streams."""

    def wait_for(self, stream: int, waiting: int) -> None:
        """Makes later work on the stream `waiting` wait for the work that is on `stream` now."""

    def keep_alive(self, objects: object, stream: int) -> None:
        """Holds a reference to `objects` at least until the work that is on the stream now has finished."""

    def timer(self, stream: int) -> contextlib.AbstractContextManager[Timer]:
        """Times work with events. Each measurement starts with a cold L2 cache, and leaves out the host's time."""

    def is_capturing(self, stream: int) -> bool:
        """Whether the stream's work is being captured into a graph instead of being run."""

    def has_nodes(self, graph: int) -> bool:
        """Whether a graph holds any work."""

    def capture(self, graph: int) -> contextlib.AbstractContextManager[int]:
        """Provides a stream. The work that is put on it inside the `with` block replaces the graph's nodes."""


class Backend(abc.ABC):
    """The devices, targets, compiler and launches of one back end. The defaults suit one device in host memory."""

    #: Whether a launcher takes each buffer as (address, shape, strides) to check its accesses, or as an address.
    checks_bounds = False

    # Devices

    def device_count(self) -> int:
        """The number of devices. If the driver is missing, it raises a ToolchainError that says what to install."""
        return 1

    def current_device(self) -> int:
        """The device that this thread has selected in the driver, or else 0."""
        return 0

    def device_of(self, address: int) -> int | None:
        """The GPU that an address is allocated on or mapped for, or None if there is none."""
        return None

    def gpu(self, device: int) -> Gpu | None:
        """The device's memory and streams. None means that it uses host memory, and that launches are synchronous."""
        return None

    @abc.abstractmethod
    def device_name(self, device: int) -> str:
        """The device's name for people, such as "NVIDIA H100 80GB HBM3"."""

    def tuning_key(self, device: int) -> Hashable | None:
        """Identifies the hardware in the cache of tuned choices. None means that its timings are of no use."""
        return None

    # Targets

    @abc.abstractmethod
    def target(self, device: int) -> Target:
        """What plans for this device may assume."""

    def named_targets(self) -> Mapping[str, Target]:
        """The targets that a plan can be saved for on this machine, by name, whether or not it has such a device."""
        return {}

    @abc.abstractmethod
    def target_name(self, target: Target) -> str:
        """The name under which a plan for this target is saved by default, such as "sm_90" or "x86-64-v3"."""

    @abc.abstractmethod
    def make_target(self, arch: int, sm_count: int, shared_bytes: int) -> Target:
        """The target that a file describes by these numbers. Raises ValueError if no supported device has them."""

    def can_run(self, device: int, name: str, target: Target, binaries: Sequence[bytes]) -> bool:
        """Whether the device runs binaries that were saved for this named target, which may be another back end's."""
        own = self.target(device)
        is_same_arch = (target.kind, target.arch, target.warp_size) == (own.kind, own.arch, own.warp_size)
        return is_same_arch and target.shared_bytes <= own.shared_bytes

    # Kernels

    @abc.abstractmethod
    def has_compiler(self) -> bool:
        """Whether this machine can build kernels that its own devices run."""

    @abc.abstractmethod
    def build(self, code: KernelCode, name: str | None = None) -> bytes:
        """Compiles a kernel through the disk cache, for this machine or for one of `named_targets`. Thread-safe."""

    @abc.abstractmethod
    def launcher(self, code: KernelCode, binary: bytes, device: int) -> Launcher:
        """Loads a binary on the device."""

    @abc.abstractmethod
    def add_launch(self, command: Command, code: KernelCode, binary: bytes, device: int, given: Parameters) -> None:
        """Appends the C calls that do what the `launcher` does. They need the device to be current."""

    def add_clear(self, command: Command, address: Blank, size: int) -> None:
        """Appends the C call that does what `clear` does."""
        command.call(ctypes.memset, address, 0, size, has_status=False)

    def is_current(self, device: int) -> bool:
        """Whether this thread's calls of the driver go to the device."""
        return True

    def made_current(self, device: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def clear(self, device: int, address: int, size: int, stream: int) -> None:
        """Sets `size` bytes, a multiple of 4, to zero in stream order. Warm calls use it."""
        ctypes.memset(address, 0, size)

    def is_capturing(self, device: int, stream: int) -> bool:
        """Whether launches on the stream are being captured instead of being run."""
        gpu = self.gpu(device)
        return gpu is not None and gpu.is_capturing(stream)

    def tensor_map(self, device: int, address: int, layout: MapLayout) -> bytes:
        """Encodes a TMA descriptor as a kernel parameter. Warm calls use it, for targets that have TMA."""
        raise ToolchainError(f"{self.device_name(device)} has no TMA. This is a bug in fusewright; please report it.")

    def report(self) -> Mapping[str, Callable[[], str]]:
        """The rows of `fusewright doctor`, by label. A row that raises a FusewrightError shows its message."""
        return {}


@functools.cache
def backend(name: str) -> Backend:
    """The back end that `Device.kind` or `Target.kind` names. It is imported when it is first asked for."""
    if name not in (*HARDWARE_BACKENDS, "emulator"):
        raise ValueError(f"there is no back end named {name!r}")
    found: Backend = importlib.import_module(f"fusewright.backends.{name}.backend").BACKEND
    return found


def default_backend() -> str:
    """The name of the first GPU back end that finds a device on this machine, or else "cpu"."""
    for name in GPU_BACKENDS:
        with contextlib.suppress(ToolchainError):
            if backend(name).device_count():
                return name
    return "cpu"


def named_targets() -> dict[str, Target]:
    """Every back end's targets for saving, by name."""
    return {name: target for kind in HARDWARE_BACKENDS for name, target in backend(kind).named_targets().items()}
