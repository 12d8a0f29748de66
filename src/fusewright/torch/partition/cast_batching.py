"""Batches autocast's many small casts of weights and gradients, which cost the host more time than the GPU.

Casts around library calls fuse with nothing. They share one `torch._foreach_copy_`, which needs no plan for each set
of shapes.
"""

import collections
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.torch.aliasing import aliases, base_of, mutates
from fusewright.torch.partition.operator_support import OperatorSupport, Role

aten = torch.ops.aten
#: In elements: the size at which a cast takes a GPU about as long as its launch, and the most that a batch holds.
_SMALL, _BATCH = 1 << 22, 1 << 24
#: The fewest casts that make a batch, and the kind of device on which batching pays.
_FEWEST, _DEVICE = 4, "cuda"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def foreach_copy(tensors: Sequence[Any], dtype: Any) -> list[Any]:
    copies = [torch.empty_like(x, dtype=dtype) for x in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


def _kind(node: fx.Node, support: OperatorSupport) -> str | None:
    """Whether the cast is of a "weight", and can run early, or of a "gradient", and can run late. Otherwise None."""
    if support.roles[node] is not Role.KERNEL:
        return None
    source, old, new = base_of(node.args[0]), support.metadata(node.args[0]), support.metadata(node)
    is_plain = old.dtype in _DTYPES and new.dtype in _DTYPES and old._replace(dtype=new.dtype) == new and new.is_dense
    if not is_plain or new.device.type != _DEVICE or not 0 < math.prod(new.shape) <= _SMALL:
        return None
    views = aliases(node)
    users = [user for view in views for user in view.users if user not in views and user.op != "output"]
    if not users:
        whole = source.args[0] if source.target is operator.getitem else source
        return "gradient" if support.roles[whole] is Role.FALLBACK else None

    is_weight = source is node.args[0] and source.op == "placeholder" and not any(map(mutates, source.users))
    return "weight" if is_weight and all(support.roles[user] is Role.FALLBACK for user in users) else None


def _batches(graph: fx.Graph, support: OperatorSupport) -> Iterator[tuple[str, list[fx.Node]]]:
    """Yields each batch with its kind. No batch spans an in-place op that PyTorch runs."""
    waiting: dict[tuple[Any, ...], list[fx.Node]] = collections.defaultdict(list)
    sizes: collections.Counter[tuple[Any, ...]] = collections.Counter()
    writes = 0
    for node in graph.nodes:
        writes += mutates(node) and support.roles[node] is Role.FALLBACK
        if node.target is aten._to_copy.default and (kind := _kind(node, support)):
            new = support.metadata(node)
            key = kind, support.metadata(node.args[0]).dtype, new.dtype, new.device, writes
            waiting[*key, sizes[key] // _BATCH].append(node)
            sizes[key] += math.prod(new.shape)
    return ((key[0], nodes) for key, nodes in waiting.items() if len(nodes) >= _FEWEST)


def batch_casts(graph: fx.Graph, support: OperatorSupport) -> None:
    for kind, nodes in list(_batches(graph, support)):
        with graph.inserting_before(nodes[0 if kind == "weight" else -1]):
            batch = graph.call_function(foreach_copy, ([x.args[0] for x in nodes], support.metadata(nodes[0]).dtype))
        support.roles[batch] = Role.FALLBACK
        support.reasons[batch] = f"it casts {len(nodes)} small tensors in one launch."
        for position, node in enumerate(nodes):
            node.target, node.args, node.kwargs = operator.getitem, (batch, position), {}
            support.roles[node] = Role.HOST
            del support.lowerings[node]
            for moved in sorted((alias for alias in aliases(node) if alias < batch), reverse=True):
                batch.append(moved)
