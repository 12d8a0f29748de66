"""Questions about the device."""

from fusewright.cutlass.backend.utils.device import device_cc

__all__ = ["device_cc"]
