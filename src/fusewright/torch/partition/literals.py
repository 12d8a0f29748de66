"""Shows our kernels the values of tensors that the program makes from lists, where those have a closed form."""

import operator
from typing import Any

import torch
from torch import fx

from fusewright.ir import dtypes as dt
from fusewright.ops.literals import has_closed_form
from fusewright.torch import custom_ops
from fusewright.torch.eager_validation import real_execution
from fusewright.torch.fx_utils import insert_call

aten = torch.ops.aten
#: The values become part of each region's key.
_MOST_VALUES = 256


def _indexed_device(node: fx.Node) -> torch.device:
    """A list that is used as an index becomes a CPU tensor, whatever the device of the tensor that it indexes."""
    own = node.meta["val"].device
    is_index = [user.target is aten.index.Tensor and user.args[0] is not node for user in node.users]
    devices = {user.meta["val"].device for user in node.users} if all(is_index) else {own}
    return devices.pop() if len(devices) == 1 else own


def _move_assigned_number(node: fx.Node, tensor: Any) -> None:
    """The number in `x[mask] = 0` becomes a CPU tensor too, which would keep a GPU's graph from being captured."""
    for user in [user for user in node.users if user.target is aten.index_put.default and user.args[2] is node]:
        with real_execution():
            value = tensor.item()
        with node.meta["val"].fake_mode:
            full = insert_call(user, aten.full.default, [], value, dtype=tensor.dtype, device=user.meta["val"].device)
        user.update_arg(2, full)


def inline_literals(module: fx.GraphModule, graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        (source,) = node.args
        tensor: Any = operator.attrgetter(source.target)(module) if source.op == "get_attr" else None
        if type(tensor) is not torch.Tensor or tensor.is_meta or dt.dtype_name(tensor.dtype) not in dt.DTYPES:
            continue
        if not tensor.ndim:
            _move_assigned_number(node, tensor)
        if tensor.ndim != 1 or len(tensor) > _MOST_VALUES:
            continue
        with real_execution():
            values, dtype = tensor.tolist(), dt.as_dtype(tensor.dtype)
        if has_closed_form(values, dtype):
            device = _indexed_device(node)
            with node.meta["val"].fake_mode:
                node.meta["val"] = torch.empty(len(values), dtype=tensor.dtype, device=device)
            node.target, node.args = custom_ops.LITERAL, (values, tensor.dtype, device)
