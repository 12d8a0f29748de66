"""The frontend's enums, with its names and values."""

from __future__ import annotations

import enum
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import DTypeError


class _Enum(enum.Enum):
    def __index__(self) -> int:
        return int(self.value)


class data_type(_Enum):
    NOT_SET = 0
    FLOAT = 1
    DOUBLE = 2
    HALF = 3
    INT8 = 4
    INT32 = 5
    INT8x4 = 6
    UINT8 = 7
    UINT8x4 = 8
    INT8x32 = 9
    BFLOAT16 = 10
    INT64 = 11
    BOOLEAN = 12
    FP8_E4M3 = 13
    FP8_E5M2 = 14
    FAST_FLOAT_FOR_FP8 = 15
    FP8_E8M0 = 16
    FP4_E2M1 = 17
    INT4 = 18


class heur_mode(_Enum):
    A = 0
    B = 1
    FALLBACK = 2
    OPENSOURCE = 3


class build_plan_policy(_Enum):
    HEURISTICS_CHOICE = 0
    ALL = 1


class norm_forward_phase(_Enum):
    NOT_SET = 0
    INFERENCE = 1
    TRAINING = 2


class tensor_reordering(_Enum):
    NONE = 0
    INT8x32 = 1
    F16x16 = 2
    F8_128x4 = 3


#: The data types that can be computed with.
DTYPES = {
    data_type.FLOAT: dt.float32,
    data_type.DOUBLE: dt.float64,
    data_type.HALF: dt.float16,
    data_type.BFLOAT16: dt.bfloat16,
    data_type.FP8_E4M3: dt.float8_e4m3fn,
    data_type.FP8_E5M2: dt.float8_e5m2,
    data_type.INT8: dt.int8,
    data_type.UINT8: dt.uint8,
    data_type.INT32: dt.int32,
    data_type.INT64: dt.int64,
    data_type.BOOLEAN: dt.bool_,
}


def as_data_type(spec: Any) -> data_type:
    """Also takes the dtypes of PyTorch and the other frameworks."""
    if isinstance(spec, data_type):
        return spec
    dtype = dt.as_dtype(spec)
    for member, known in DTYPES.items():
        if known is dtype:
            return member
    raise DTypeError(f"the cuDNN API has no data type for {dtype}. Use one of: {', '.join(map(str, DTYPES.values()))}.")
