"""Shows our kernels the values of tensors that the program makes from lists, where those have a closed form."""

import operator
from typing import Any

import torch
from torch import fx

from fusewright.ir import dtypes as dt
from fusewright.ops.literals import has_closed_form
from fusewright.torch import custom_ops
from fusewright.torch.eager_validation import real_execution
from fusewright.torch.fx_utils import insert_traced

aten = torch.ops.aten
#: The values become part of each region's key.
_MOST_VALUES = 256


def _indexed_device(node: fx.Node) -> torch.device:
    """A list that is used as an index becomes a CPU tensor, whatever the device of the tensor that it indexes."""
    own = node.meta["val"].device
    is_index = [user.target is aten.index.Tensor and user.args[0] is not node for user in node.users]
    devices = {user.meta["val"].device for user in node.users} if all(is_index) else {own}
    return devices.pop() if len(devices) == 1 else own


def inline_literals(module: fx.GraphModule, graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        (source,) = node.args
        tensor: Any = operator.attrgetter(source.target)(module) if source.op == "get_attr" else None
        if type(tensor) is not torch.Tensor or tensor.ndim != 1 or len(tensor) > _MOST_VALUES or tensor.is_meta:
            continue
        with real_execution():
            values, dtype = tensor.tolist(), dt.DTYPES.get(dt.dtype_name(tensor.dtype) or "")
        if dtype and has_closed_form(values, dtype):
            device = _indexed_device(node)
            with node.meta["val"].fake_mode:
                fake = torch.empty(len(values), dtype=tensor.dtype, device=device)
            node.replace_all_uses_with(insert_traced(node, fake, custom_ops.LITERAL, values, tensor.dtype, device))
            graph.erase_node(node)
