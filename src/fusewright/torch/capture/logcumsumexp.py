"""Differentiates a 16-bit `logcumsumexp` in float32.

PyTorch's formula subtracts the exponentials of two more scans. In 16 bits, rounding those can leave no correct digit.
"""

import torch
from torch import fx

from fusewright.torch.capture.calls import call_name


def widen_logcumsumexp(graph: fx.Graph) -> None:
    """The result is as before, since our scan computes in float32 and rounds once."""
    for node in list(graph.nodes):
        if not node.op.startswith("call") or call_name(node) != "logcumsumexp" or "out" in node.kwargs:
            continue
        value = node.meta.get("example_value")
        if not torch.is_tensor(value) or not value.requires_grad or value.dtype not in (torch.float16, torch.bfloat16):
            continue
        source = node.args[0] if node.args else node.all_input_nodes[0]
        with graph.inserting_before(node):
            node.replace_input_with(source, graph.call_method("float", (source,)))
        with graph.inserting_after(node):
            rounded = graph.call_method("to", (node, value.dtype))
        rounded.meta = dict(node.meta)
        node.replace_all_uses_with(rounded, delete_user_cb=lambda user, rounded=rounded: user is not rounded)
