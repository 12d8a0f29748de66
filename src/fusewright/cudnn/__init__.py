"""The cuDNN frontend's Python API on fusewright's compiler. `fusewright run` provides it as `cudnn`."""

from fusewright.cudnn.enums import build_plan_policy, data_type, heur_mode, norm_forward_phase, tensor_reordering
from fusewright.cudnn.errors import cudnnGraphNotSupportedError
from fusewright.cudnn.graphs import pygraph
from fusewright.cudnn.handles import create_handle, destroy_handle, get_stream, set_stream
from fusewright.cudnn.tensors import tensor

#: The frontend release whose interface this follows.
__version__ = "1.24.0"

__all__ = [
    "build_plan_policy",
    "create_handle",
    "cudnnGraphNotSupportedError",
    "data_type",
    "destroy_handle",
    "get_stream",
    "heur_mode",
    "norm_forward_phase",
    "pygraph",
    "set_stream",
    "tensor",
    "tensor_reordering",
]
