"""The device's compute capability."""

from __future__ import annotations

from fusewright.runtime.memory import HOST, find_device

__all__ = ["device_cc"]

#: Programs exit unless they see an architecture that they know, and this one has the fewest rules.
_WITHOUT_A_GPU = 80


def device_cc(device: int = -1) -> int:
    """A GPU's compute capability, such as 90; by default the current GPU's. With no GPU, it is 80."""
    found = find_device(None if device == -1 else f"cuda:{device}")
    return _WITHOUT_A_GPU if found == HOST else found.target.arch
