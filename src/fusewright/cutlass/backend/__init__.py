"""The few names that programs take from upstream's back end."""

import numpy as np

from fusewright.cutlass import library
from fusewright.cutlass.backend import epilogue as epilogue
from fusewright.cutlass.backend._absent import Absent as _Absent
from fusewright.cutlass.backend.utils.device import device_cc
from fusewright.cutlass.library import DataType, LayoutType

compiler = _Absent("compiler")

__all__ = ["DataType", "LayoutType", "compiler", "device_cc", "library", "np"]
