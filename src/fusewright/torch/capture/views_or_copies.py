"""Keeps eager's choice between a view and a copy, in calls such as `reshape` and `contiguous` on written tensors.

Functionalization gives a tensor's later views the strides of the out-of-place result that replaces a write. So tracing
may take a view where eager copies, or the reverse, and a further write would then reach the wrong tensors. Dynamo's
fake tensors are written in place, so they show what eager does.
"""

import torch
from torch import fx
from torch._subclasses import FakeTensor

from fusewright.torch.capture.calls import call_name

_RESHAPES = ("reshape", "reshape_as", "flatten", "ravel")


def _may_be_written(x: object) -> bool:
    """An inference tensor has no version counter that would tell."""
    return isinstance(x, FakeTensor) and x.layout == torch.strided and (x.is_inference() or x._version > 0)


def pin_views_and_copies(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        name = call_name(node) if node.op.startswith("call") else ""
        if name not in ("contiguous", *_RESHAPES) or not node.args or not isinstance(node.args[0], fx.Node):
            continue
        source, *others = node.args
        old, new = source.meta.get("example_value"), node.meta.get("example_value")
        if not _may_be_written(old) or not isinstance(new, FakeTensor):
            continue
        if not torch._C._is_alias_of(old, new):
            with graph.inserting_before(node):
                copy = graph.call_method("clone", (source,), {"memory_format": torch.contiguous_format})
            copy.meta = dict(node.meta)
            node.args = (copy, *others)
        elif name == "contiguous":
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        else:  # if tracing cannot take this view, the graph runs in eager
            with graph.inserting_after(node):
                view = graph.call_method("view_as", (source, node))
            view.meta = dict(node.meta)
            node.replace_all_uses_with(view, delete_user_cb=lambda user, view=view: user is not view)
