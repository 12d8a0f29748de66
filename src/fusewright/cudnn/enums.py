"""The frontend's enums, with its names and values."""

from __future__ import annotations

import enum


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
    BYTE_BOOLEAN = 19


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


class attention_implementation(_Enum):
    AUTO = 0
    COMPOSITE = 1
    UNIFIED = 2


class behavior_note(_Enum):
    RUNTIME_COMPILATION = 1
    REQUIRES_FILTER_INT8x32_REORDER = 2
    REQUIRES_BIAS_INT8x32_REORDER = 3
    SUPPORTS_CUDA_GRAPH_NATIVE_API = 4
    CUBLASLT_DEPENDENCY = 5


class diagonal_alignment(_Enum):
    TOP_LEFT = 0
    BOTTOM_RIGHT = 1


class knob_type(_Enum):
    NOT_SET = 0
    SWIZZLE = 1
    TILE_SIZE = 2
    EDGE = 3
    MULTIPLY = 4
    SPLIT_K_BUF = 5
    TILEK = 6
    STAGES = 7
    REDUCTION_MODE = 8
    SPLIT_K_SLC = 9
    IDX_MODE = 10
    SPECFILT = 11
    KERNEL_CFG = 12
    WORKSPACE = 13
    TILE_CGA_M = 14
    TILE_CGA_N = 15
    BLOCK_SIZE = 16
    OCCUPANCY = 17
    ARRAY_SIZE_PER_THREAD = 18
    SPLIT_COLS = 19
    TILE_ROWS = 20
    TILE_COLS = 21
    LOAD_SIZE = 22
    CTA_COUNT = 23
    STREAM_K = 24
    SPLIT_P_SLC = 25
    TILE_M = 26
    TILE_N = 27
    WARP_SPEC_CFG = 28
    SWAP_AB = 29
    INPUT_TMA_ENABLE = 30
    OUTPUT_TMA_ENABLE = 31


class moe_grouped_matmul_mode(_Enum):
    NONE = 1
    GATHER = 2
    SCATTER = 3


class numerical_note(_Enum):
    TENSOR_CORE = 1
    DOWN_CONVERT_INPUTS = 2
    REDUCED_PRECISION_REDUCTION = 3
    FFT = 4
    NONDETERMINISTIC = 5
    WINOGRAD = 6
    WINOGRAD_TILE_4x4 = 7
    WINOGRAD_TILE_6x6 = 8
    WINOGRAD_TILE_13x13 = 9
    STRICT_NAN_PROP = 10


class reduction_mode(_Enum):
    NOT_SET = 0
    ADD = 1
    MUL = 2
    MIN = 3
    MAX = 4
    AMAX = 5
    AVG = 6
    NORM1 = 7
    NORM2 = 8
    MUL_NO_ZEROS = 9


class reshape_mode(_Enum):
    VIEW_ONLY = 1
    LOGICAL = 2


class scalar_type(_Enum):
    RUNTIME_PARAM = 0
    COMPILE_TIME_CONST = 1


# The frontend exports none of the others to Python.


class convolution_mode(_Enum):
    CONVOLUTION = 1
    CROSS_CORRELATION = 2


class comparison_mode(_Enum):
    CMP_EQ = 1
    CMP_NEQ = 2
    CMP_GT = 3
    CMP_GE = 4
    CMP_LT = 5
    CMP_LE = 6


class rng_distribution(_Enum):
    BERNOULLI = 1
    UNIFORM = 2
    NORMAL = 3


class resample_mode(_Enum):
    AVGPOOL_EXCLUDE_PADDING = 1
    AVGPOOL_INCLUDE_PADDING = 2
    BILINEAR = 3
    NEAREST = 4
    MAXPOOL = 5


class padding_mode(_Enum):
    EDGE_VAL_PAD = 1
    NEG_INF_PAD = 2
    ZERO_PAD = 3
