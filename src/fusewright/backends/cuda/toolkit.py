"""CUDA's versions. A driver runs cubins of its own major version, whatever their minor one, and of earlier ones."""

from __future__ import annotations

import ctypes
import functools
import re
from typing import NamedTuple


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


OLDEST = Version(12, 4)
#: For each major version, the first Linux driver that fusewright runs on, and the extra with its requirements.
DRIVERS = {12: 550, 13: 580}
_EXTRAS = {
    12: ("cuda12", '"cuda-bindings>=12.8,<13" "nvidia-cuda-nvrtc-cu12>=12.4.127"'),
    13: ("cuda", '"cuda-bindings>=12.8,<14" "nvidia-cuda-nvrtc>=13.0.88,<14"'),
}
#: Up to this version of its ELF ABI, a cubin's e_version is the toolkit's. Later ones name the toolkit in a note.
_LAST_NUMBERED_ABI = 7


@functools.cache
def driver_version() -> Version | None:
    """The driver's CUDA version, or None. This does not initialise CUDA, so the process can still fork."""
    number = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return None if status or not number.value else Version(number.value // 1000, number.value % 1000 // 10)


def driver_runs(toolkit: Version) -> bool:
    """Whether the driver runs this toolkit's cubins. With no driver, kernels are only saved, and any will do."""
    driver = driver_version()
    return driver is None or toolkit.major <= driver.major


def built_with(binary: bytes) -> Version | None:
    """The toolkit that made a cubin, if it says."""
    if binary.startswith(b"\x7fELF") and binary[8] <= _LAST_NUMBERED_ABI:
        return Version(*divmod(int.from_bytes(binary[20:24], "little"), 10))
    found = re.search(rb"Cuda compilation tools, release (\d+)\.(\d+)", binary)
    return Version(int(found[1]), int(found[2])) if found else None


def how_to_install() -> str:
    """A sentence on installing the bindings and the NVRTC that suit this machine's driver."""
    driver = driver_version()
    extra, requirements = _EXTRAS[12 if driver and driver.major <= 12 else 13]
    return f'Install fusewright\'s "{extra}" extra: pip install {requirements}'
