"""Conversions between `data_type` and the frameworks' dtypes. Programs written for cuDNN call the private names too."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

from fusewright.cudnn.enums import data_type
from fusewright.cudnn.errors import GraphError
from fusewright.ir.dtypes import dtype_name

__all__ = ["is_torch_available"]

_BY_NAME = {
    "float32": data_type.FLOAT,
    "float64": data_type.DOUBLE,
    "float16": data_type.HALF,
    "bfloat16": data_type.BFLOAT16,
    "float8_e4m3fn": data_type.FP8_E4M3,
    "float8_e5m2": data_type.FP8_E5M2,
    "float8_e8m0fnu": data_type.FP8_E8M0,
    "float4_e2m1fn_x2": data_type.FP4_E2M1,
    "int8": data_type.INT8,
    "uint8": data_type.UINT8,
    "int32": data_type.INT32,
    "int64": data_type.INT64,
    "bool": data_type.BOOLEAN,
}


def is_torch_available() -> bool:
    return sys.modules["torch"] is not None if "torch" in sys.modules else bool(importlib.util.find_spec("torch"))


def _torch_to_cudnn_data_type(torch_data_type: Any) -> data_type | None:
    return _BY_NAME.get(dtype_name(torch_data_type) or "")


def _cudnn_to_torch_data_type(cudnn_data_type: data_type) -> Any:
    wanted = data_type.BOOLEAN if cudnn_data_type is data_type.BYTE_BOOLEAN else cudnn_data_type
    name = next((name for name, member in _BY_NAME.items() if member is wanted), None)
    return getattr(importlib.import_module("torch"), name, None) if name and is_torch_available() else None


def _declared_type(spec: Any) -> data_type | str:
    """The `data_type` for a dtype. If the API has none, it is the dtype's name, which `validate` later refuses."""
    if isinstance(spec, data_type):
        return spec
    if (name := dtype_name(spec)) is None:
        raise GraphError(f"{spec!r} is no data type. Pass a member of cudnn.data_type, or a framework's dtype.")
    return _BY_NAME.get(name, name)
