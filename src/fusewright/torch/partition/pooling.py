"""Makes a max pool save narrow indices for its backward pass, and not its input."""

import math

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.torch.fx_utils import insert_call, real_users, unaliased

aten = torch.ops.aten
#: Each backward op, with the number of axes that it pools. Its second argument is the input, and its last the indices.
_BACKWARDS = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
    aten.adaptive_max_pool2d_backward.default: 2,
    aten.adaptive_max_pool3d_backward.default: 3,
}


def _narrowed(indices: fx.Node, plane: int, backward: fx.Node) -> fx.Node:
    """The indices, by way of the narrowest dtype that holds each position in a plane."""
    dtypes = (torch.int16, torch.int32) if indices.meta["val"].is_cuda else (torch.int32,)  # a CPU gathers no less
    dtype = next((x for x in dtypes if plane <= torch.iinfo(x).max), None)
    if dtype is None or "recompute" in indices.meta or indices.meta.get("partitioner_tag") != "is_forward":
        return indices
    if any(user is not backward and user.op != "output" for user in real_users(indices)):
        return indices  # another op may save the wide ones, and PyTorch 2.11 then drops the narrow ones that it needs
    saved = insert_call(indices, aten._to_copy.default, indices, dtype=dtype)
    indices.append(saved)
    saved.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, "partitioner_tag": "must_be_in_forward"}
    wide = insert_call(backward, aten._to_copy.default, saved, dtype=torch.int64)
    wide.meta["partitioner_tag"] = "must_be_in_backward"
    return wide


def save_narrow_indices(joint: fx.Graph) -> None:
    """The backward op needs only its input's layout, so it gets an empty tensor, which a kernel never allocates."""
    for target, rank in _BACKWARDS.items():
        for node in joint.find_nodes(op="call_function", target=target):
            grad, x, *options, indices = node.args
            value = x.meta["val"]
            is_static = all(isinstance(n, int) for n in (*value.shape, *value.stride()))
            if not is_static or node.meta.get("partitioner_tag") != "is_backward":
                continue
            with value.fake_mode:
                layout = list(value.shape), list(value.stride())
                like = insert_call(node, aten.empty_strided.default, *layout, dtype=value.dtype, device=value.device)
            node.args = (grad, like, *options, _narrowed(unaliased(indices), math.prod(value.shape[-rank:]), node))
