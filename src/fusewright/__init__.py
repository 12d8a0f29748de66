"""fusewright fuses array operations into a few GPU or CPU kernels: the right answer or a clear refusal.

This module, `fusewright.cudnn`, `fusewright.cutlass` and `fusewright.torch` are the public interface.
Every other module is private.
"""

import importlib as _importlib
import math as _math
import typing as _typing

from fusewright.api.checking import CheckReport, check
from fusewright.api.derivatives import vjp
from fusewright.api.function import Function
from fusewright.api.jit import jit
from fusewright.api.scanning import associative_scan
from fusewright.ir.dtypes import (
    DType,
    bfloat16,
    float4_e2m1fn,
    float4_e2m1fn_x2,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int2,
    int4,
    int8,
    int16,
    int32,
    int64,
    uint2,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
)
from fusewright.ir.dtypes import bool_ as bool
from fusewright.ir.errors import (
    ArgumentError,
    DivisionError,
    DTypeError,
    FusewrightError,
    MismatchError,
    OutOfRangeError,
    ScheduleError,
    ShapeError,
    ToolchainError,
    TracingError,
)
from fusewright.ops import attention as _attention
from fusewright.ops import casts as _casts
from fusewright.ops import convolution as _convolution
from fusewright.ops import creation as _creation
from fusewright.ops import elementwise as _elementwise
from fusewright.ops import grouping as _grouping
from fusewright.ops import indexing as _indexing
from fusewright.ops import linalg as _products
from fusewright.ops import losses as _losses
from fusewright.ops import nn as _nn
from fusewright.ops import packing as _packing
from fusewright.ops import reductions as _reductions
from fusewright.ops import scans as _scans
from fusewright.ops import sorting as _sorting
from fusewright.ops import views as _views
from fusewright.ops.array import Array
from fusewright.ops.attention import *
from fusewright.ops.casts import *
from fusewright.ops.convolution import *
from fusewright.ops.creation import *
from fusewright.ops.elementwise import *
from fusewright.ops.grouping import *
from fusewright.ops.indexing import *
from fusewright.ops.linalg import *
from fusewright.ops.losses import *
from fusewright.ops.nn import *
from fusewright.ops.packing import *
from fusewright.ops.reductions import *
from fusewright.ops.scans import *
from fusewright.ops.sorting import *
from fusewright.ops.views import *
from fusewright.plan import Kernel, Plan

#: These wait for their first use, to keep the import short. Each is in that module of `api`.
_LATE = {
    "Fusion": "fusion", "Schedule": "scheduling", "Stage": "scheduling", "Compiled": "scheduling",
    "tune": "tuning", "Tuned": "tuning", "Trial": "tuning", "profile": "profiling", "load": "loading",
}  # fmt: skip
if _typing.TYPE_CHECKING:
    from fusewright.api.fusion import Fusion
    from fusewright.api.loading import load
    from fusewright.api.profiling import profile
    from fusewright.api.scheduling import Compiled, Schedule, Stage
    from fusewright.api.tuning import Trial, Tuned, tune

__version__ = "0.1.0"

e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
newaxis = None

__all__ = [
    "jit", "load", "vjp", "check", "profile", "Function", "CheckReport", "Plan", "Kernel", "Array", "DType",
    "Fusion", "Schedule", "Stage", "Compiled", "tune", "Tuned", "Trial",
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64",
    "int2", "uint2", "int4", "uint4", "float4_e2m1fn", "float4_e2m1fn_x2", "float8_e8m0fnu",
    "FusewrightError", "ArgumentError", "DivisionError", "DTypeError", "MismatchError", "OutOfRangeError",
    "ScheduleError", "ShapeError", "ToolchainError", "TracingError",
    "e", "inf", "nan", "pi", "newaxis",
]  # fmt: skip
__all__ += _attention.__all__
__all__ += _casts.__all__
__all__ += _convolution.__all__
__all__ += _creation.__all__
__all__ += _elementwise.__all__
__all__ += _grouping.__all__
__all__ += _indexing.__all__
__all__ += _losses.__all__
__all__ += _nn.__all__
__all__ += _packing.__all__
__all__ += _products.__all__
__all__ += _reductions.__all__
__all__ += _sorting.__all__
__all__ += [*_scans.__all__, "associative_scan"]
__all__ += _views.__all__


def __getattr__(name: str) -> object:
    if name == "torch":  # loaded on demand, since PyTorch is optional
        return _importlib.import_module(f"{__name__}.torch")
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(f"{__name__}.api.{_LATE[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATE})
