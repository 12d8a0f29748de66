"""The enums, and the tables that programs name kernels with. `fusewright run` provides it as `cutlass_library`."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from enum import auto

__all__ = [
    "ConvKind", "ConvMode", "DataType", "DataTypeNames", "DataTypeSize", "EpilogueScheduleSuffixes",
    "EpilogueScheduleType", "GemmUniversalMode", "IteratorAlgorithm", "KernelScheduleSuffixes", "KernelScheduleType",
    "LayoutType", "MathOperation", "OpcodeClass", "OpcodeClassNames", "ShortDataTypeNames", "ShortLayoutTypeNames",
    "SplitKMode", "SubstituteTemplate", "SwizzlingFunctor", "TileSchedulerType",
]  # fmt: skip


class DataType(enum.Enum):
    void = auto()
    u8 = auto()
    s8 = auto()
    s32 = auto()
    e4m3 = auto()
    e5m2 = auto()
    f16 = auto()
    bf16 = auto()
    f32 = auto()
    tf32 = auto()
    f64 = auto()


class LayoutType(enum.Enum):
    ColumnMajor = auto()
    RowMajor = auto()
    TensorNHWC = auto()


class OpcodeClass(enum.Enum):
    Simt = auto()
    TensorOp = auto()


class MathOperation(enum.Enum):
    multiply_add = auto()
    multiply_add_mixed_input_upcast = auto()
    multiply_add_fast_bf16 = auto()
    multiply_add_fast_f16 = auto()
    multiply_add_fast_f32 = auto()
    multiply_add_fast_accum = auto()


class KernelScheduleType(enum.Enum):
    ScheduleAuto = auto()
    Multistage = auto()
    TmaWarpSpecialized = auto()
    TmaWarpSpecializedPingpong = auto()
    TmaWarpSpecializedCooperative = auto()


class EpilogueScheduleType(enum.Enum):
    ScheduleAuto = auto()
    NoSmemWarpSpecialized = auto()
    TmaWarpSpecialized = auto()
    TmaWarpSpecializedCooperative = auto()


class TileSchedulerType(enum.Enum):
    Default = auto()
    Persistent = auto()
    StreamK = auto()


class SwizzlingFunctor(enum.Enum):
    Identity1 = auto()
    Identity2 = auto()
    Identity4 = auto()
    Identity8 = auto()
    Horizontal = auto()
    StreamK = auto()


class IteratorAlgorithm(enum.Enum):
    Analytic = 0
    Optimized = 1
    FixedChannels = 2
    FewChannels = 3


class GemmUniversalMode(enum.IntEnum):
    Gemm = 0
    GemmSplitKParallel = 1
    Batched = 2
    Array = 3


class ConvKind(enum.IntEnum):
    Fprop = 0
    Dgrad = 1
    Wgrad = 2


class ConvMode(enum.IntEnum):
    CrossCorrelation = 0
    Convolution = 1


class SplitKMode(enum.IntEnum):
    NoneSplitK = 0
    Serial = 1
    Parallel = 2


DataTypeNames = {element: element.name for element in DataType}
#: In bits.
DataTypeSize = dict(zip(DataType, (0, 8, 8, 32, 8, 8, 16, 16, 32, 32, 64), strict=True))
ShortDataTypeNames = {
    DataType.s32: "i",
    DataType.e4m3: "e4m3",
    DataType.e5m2: "e5m2",
    DataType.f16: "h",
    DataType.f32: "s",
    DataType.f64: "d",
}
ShortLayoutTypeNames = {LayoutType.ColumnMajor: "n", LayoutType.RowMajor: "t", LayoutType.TensorNHWC: "nhwc"}
OpcodeClassNames = {opclass: opclass.name.lower() for opclass in OpcodeClass}
KernelScheduleSuffixes = {
    KernelScheduleType.ScheduleAuto: "",
    KernelScheduleType.Multistage: "_cpasync",
    KernelScheduleType.TmaWarpSpecialized: "_warpspecialized",
    KernelScheduleType.TmaWarpSpecializedPingpong: "_warpspecialized_pingpong",
    KernelScheduleType.TmaWarpSpecializedCooperative: "_warpspecialized_cooperative",
}
EpilogueScheduleSuffixes = {
    EpilogueScheduleType.ScheduleAuto: "",
    EpilogueScheduleType.NoSmemWarpSpecialized: "_epi_nosmem",
    EpilogueScheduleType.TmaWarpSpecialized: "_epi_tma",
    EpilogueScheduleType.TmaWarpSpecializedCooperative: "_epi_tma",
}


def SubstituteTemplate(template: str, values: Mapping[str, str]) -> str:
    """Fills in each `${name}` that has a value, and those inside the value."""

    def filled(found: re.Match[str]) -> str:
        others = {name: text for name, text in values.items() if name != found[1]}
        return SubstituteTemplate(values[found[1]], others) if found[1] in values else found[0]

    return re.sub(r"\$\{(\w+)\}", filled, template)
