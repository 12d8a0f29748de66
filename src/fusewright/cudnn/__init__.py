"""The cuDNN frontend's Python API on fusewright's compiler. `fusewright run` provides it as `cudnn`.

The names in `__all__` are public, and so are the modules among them. Every other module is private.
"""

import sys as _sys

from fusewright.cudnn import datatypes, experimental, ops, wrapper
from fusewright.cudnn.building import node
from fusewright.cudnn.caches import create_device_properties, create_kernel_cache
from fusewright.cudnn.causal import (
    b2b_causal_conv1d_backward,
    b2b_causal_conv1d_forward,
    causal_conv1d_backward,
    causal_conv1d_forward,
    causal_conv1d_nwh_backward,
    causal_conv1d_nwh_forward,
)
from fusewright.cudnn.decorators import graph, graph_cache, jit
from fusewright.cudnn.engines import knob
from fusewright.cudnn.enums import *
from fusewright.cudnn.errors import cudnnGraphNotSupportedError, get_last_error_string
from fusewright.cudnn.graphs import pygraph
from fusewright.cudnn.handles import create_handle, destroy_handle, get_stream, set_stream
from fusewright.cudnn.tensors import tensor
from fusewright.cudnn.wrapper import Graph

#: The frontend release whose interface this follows.
__version__ = "1.24.0"
#: The oldest cuDNN that has all of that release's nodes. Programs choose their features by it.
_BACKEND = 9, 24, 0

__all__ = [
    "Graph",
    "attention_implementation",
    "b2b_causal_conv1d_backward",
    "b2b_causal_conv1d_forward",
    "backend_version",
    "backend_version_string",
    "behavior_note",
    "build_plan_policy",
    "causal_conv1d_backward",
    "causal_conv1d_forward",
    "causal_conv1d_nwh_backward",
    "causal_conv1d_nwh_forward",
    "comparison_mode",
    "convolution_mode",
    "create_device_properties",
    "create_handle",
    "create_kernel_cache",
    "cudnnGraphNotSupportedError",
    "data_type",
    "datatypes",
    "destroy_handle",
    "diagonal_alignment",
    "experimental",
    "get_last_error_string",
    "get_stream",
    "graph",
    "graph_cache",
    "heur_mode",
    "is_windows",
    "jit",
    "knob",
    "knob_type",
    "load_cudnn",
    "moe_grouped_matmul_mode",
    "node",
    "norm_forward_phase",
    "numerical_note",
    "ops",
    "padding_mode",
    "pygraph",
    "reduction_mode",
    "resample_mode",
    "reshape_mode",
    "rng_distribution",
    "scalar_type",
    "set_stream",
    "tensor",
    "tensor_reordering",
    "wrapper",
]


def backend_version() -> int:
    major, minor, patch = _BACKEND
    return major * 10000 + minor * 100 + patch


def backend_version_string() -> str:
    return ".".join(map(str, _BACKEND))


def is_windows() -> bool:
    return _sys.platform == "win32"


def load_cudnn() -> None:
    """No library of NVIDIA's is needed, so there is nothing to load."""
