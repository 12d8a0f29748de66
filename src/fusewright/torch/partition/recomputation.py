"""Prepares a joint graph, so that what its backward pass recomputes is cheap and has the forward pass's bits.

The order of a sum depends on the kernel that it is fused into, so sums are saved and not recomputed. A norm or a
softmax is recomputed from its saved statistics by elementwise ops, which round alike in any kernel. `recomputed.py`
handles whatever the partitioner then puts in both passes.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.torch import custom_ops
from fusewright.torch.eager_validation import real_execution
from fusewright.torch.estimates import is_unbacked
from fusewright.torch.fx_utils import insert_call, packet, real_users, unaliased
from fusewright.torch.lowering import registry
from fusewright.torch.lowering.registry import Unsupported
from fusewright.torch.metadata import TensorMetadata, device_of, leaves, metadata_of
from fusewright.torch.options import Options
from fusewright.torch.partition.direct_convs import normed_input
from fusewright.torch.partition.matmul_ops import gather_chain, is_grouped, operands, uses_template
from fusewright.torch.partition.operator_support import OperatorSupport, Role

aten = torch.ops.aten
_BATCH_NORM, _GROUP_NORM = aten._native_batch_norm_legit_functional, aten.native_group_norm
_NORMS = (_BATCH_NORM, _GROUP_NORM, aten._native_batch_norm_legit, aten.native_layer_norm, aten._fused_rms_norm)
_SOFTMAXES = (aten._softmax, aten._safe_softmax, aten._log_softmax)
_SUMS = (
    aten.sum, aten.nansum, aten.mean, aten.prod, aten.var, aten.std, aten.var_mean, aten.std_mean, aten.logsumexp,
    aten.linalg_vector_norm, aten.mv, aten.addmv, aten.dot,
)  # fmt: skip
#: On a GPU, the order of these sums depends on what fuses with them, and in PyTorch's kernels it changes with each run.
_SCATTERED_SUMS = (aten.index_add, aten.index_reduce, aten.scatter_add, aten.scatter_reduce, aten.put)
#: A checkpoint saves a sum's result if its operand is at least this many times larger.
_SHRINKAGE = 8
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}

#: Adds an op to the graph, from its target and its arguments.
_Add = Callable[..., fx.Node]


def _is_forward(node: fx.Node) -> bool:
    return bool(node.op == "call_function" and node.meta.get("partitioner_tag") == "is_forward")


def is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def has_budget(node: fx.Node) -> bool:
    """Whether the partitioner may recompute the node, whatever its op. A region's own budget is in its nodes' meta."""
    is_annotated = any("memory_budget" in str(key) for key in (*node.meta, *node.meta.get("custom", ())))
    is_aggressive = config.aggressive_recomputation or not config.ban_recompute_not_in_allowlist
    return bool(is_annotated or is_aggressive or config.activation_memory_budget < 1)


def _save(node: fx.Node) -> fx.Node:
    """Tags the node so that the partitioner does not recompute it."""
    is_tuple = not torch.is_tensor(node.meta["val"])
    if is_tuple:
        for part in (node, *node.users):
            part.meta.pop("recompute", None)
    # Of the ops with several results, the partitioner recomputes only var_mean unasked. Under a budget it would
    # answer the tag by saving the tuple itself, which fails.
    if not is_tuple or (packet(node) is aten.var_mean and not has_budget(node)):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return node


def _eager_metadata(node: fx.Node) -> Any:
    """The metadata of eager's results, which may differ from the traced. None unless our kernels can run the node."""
    graph = fx.Graph()

    def operand(arg: fx.Node) -> fx.Node:
        given = graph.placeholder(arg.name)
        given.meta["val"] = arg.meta["val"]
        return given

    alone = graph.node_copy(node, functools.cache(operand))
    for position, value in enumerate(alone.meta["val"] if packet(node) in _NORMS else ()):
        graph.call_function(operator.getitem, (alone, position)).meta["val"] = value
    with real_execution():
        support = OperatorSupport(graph, {}, library_calls=False)
    return support.metadata(alone) if support.roles[alone] is Role.KERNEL else None


def _memory_format(value: Any) -> Any:
    """The memory format that gives a copy the value's strides, or None."""
    for memory_format in filter(lambda x: x is not None, (torch.contiguous_format, _FORMATS.get(value.ndim))):
        copy = torch.empty_like(value, memory_format=memory_format)
        if statically_known_true(sym_eq(copy.stride(), value.stride())):
            return memory_format
    return None


def _affine(add: _Add, x: fx.Node, scale: fx.Node | None, shift: fx.Node | None) -> fx.Node:
    if scale is None:
        return x if shift is None else add(aten.add.Tensor, x, shift)
    return add(aten.mul.Tensor, x, scale) if shift is None else add(custom_ops.FMA, x, scale, shift)


def _has_wide_statistics(norm: fx.Node) -> bool:
    """Whether the norm returns exactly the statistics that it used. Eager rounds some to 16 bits, and so do we."""
    kind, x = packet(norm), norm.args[0].meta["val"]
    if kind in (_BATCH_NORM, aten._native_batch_norm_legit) and not norm.args[-3]:  # it is not training
        return False
    if kind not in (aten.native_layer_norm, aten._fused_rms_norm) and not is_concrete_int(x.shape[1]):
        return False
    results = _eager_metadata(norm)
    return bool(results) and 0 not in results[0].shape and results[1].dtype.itemsize >= 4


def _normalised(norm: fx.Node, add: _Add) -> fx.Node:
    """A norm's result before its last rounding, by the same steps as in `lowering/norms.py`."""
    kind, x = packet(norm), norm.args[0]
    value = x.meta["val"]

    def statistic(position: int) -> fx.Node:
        found = (user for user in norm.users if user.args[1] == position)
        item = next(found, None) or insert_call(norm.next, operator.getitem, norm, position)
        if norm.next is not item:
            norm.append(item)
        return item

    def by_channel(vector: fx.Node | None) -> Any:
        if vector is None:
            return None
        channels = int(value.shape[1])
        if vector.meta["val"].ndim == 2:  # a number for each group of each sample
            spread = add(aten.unsqueeze.default, vector, 2)
            spread = add(aten.expand.default, spread, [-1, -1, channels // norm.args[6]])
            vector = add(aten.clone.default, spread, memory_format=torch.contiguous_format)
        return add(aten.view.default, vector, [-1, channels, *[1] * (value.ndim - 2)])

    if kind is aten._fused_rms_norm:
        return _affine(add, add(aten.mul.Tensor, x, statistic(1)), norm.args[2], None)
    if kind is aten.native_layer_norm:
        normed = add(aten.mul.Tensor, add(aten.sub.Tensor, x, statistic(1)), statistic(2))
        y = _affine(add, normed, *norm.args[2:4])
        return add(aten.add.Tensor, y, 0.0) if norm.args[3] is None and value.device.type == "cpu" else y
    mean, inverse, weight, bias = map(by_channel, (statistic(1), statistic(2), *norm.args[1:3]))
    centred = add(aten.sub.Tensor, x, mean)
    if kind is _GROUP_NORM:
        return _affine(add, add(aten.mul.Tensor, centred, inverse), weight, bias)
    return _affine(add, centred, _affine(add, inverse, weight, None), bias)


def _softmax(node: fx.Node, add: _Add) -> fx.Node:
    """A softmax's result before its last rounding, from a saved row max and a saved row sum."""
    x, dim = node.args[:2]
    dtype = node.meta["val"].dtype
    for step in (dtype, torch.promote_types(dtype, torch.float32)):
        x = x if x.meta["val"].dtype == step else add(aten._to_copy.default, x, dtype=step)
    row_max = _save(add(aten.amax.default, x, [dim], True))
    shifted = add(aten.sub.Tensor, x, row_max)
    weights = add(aten.exp.default, shifted)
    row_sum = _save(add(aten.sum.dim_IntList, weights, [dim], True))
    if packet(node) is aten._log_softmax:
        return add(aten.sub.Tensor, shifted, add(aten.log.default, row_sum))
    y = add(aten.mul.Tensor, weights, add(aten.reciprocal.default, row_sum))
    if packet(node) is aten._safe_softmax:
        return add(aten.masked_fill.Scalar, y, add(aten.eq.Scalar, row_max, -math.inf), 0)
    return y


def _decompose(node: fx.Node) -> None:
    """Makes both passes compute the result of a norm or a softmax from its saved statistics."""
    is_norm = packet(node) in _NORMS
    y = next((item for item in node.users if item.args[1] == 0), None) if is_norm else node
    if y is None or (is_norm and not _has_wide_statistics(node)):
        return
    value, eager = y.meta["val"], leaves(_eager_metadata(node), TensorMetadata)
    memory_format = _memory_format(value)
    if not eager or eager[0] != metadata_of(value) or 0 in eager[0].shape or memory_format is None:
        return
    if not is_norm and value.ndim and is_unbacked(value.shape[node.args[1]]):  # an empty row has no max
        return
    policy = {name: y.meta[name] for name in ("recompute", "ac_graph_id") if name in y.meta}

    def add(target: Any, *args: Any, **options: Any) -> fx.Node:
        made = insert_call(y, target, *args, **options)
        made.meta |= policy
        return made

    wide = _normalised(node, add) if is_norm else _softmax(node, add)
    y.replace_all_uses_with(add(aten._to_copy.default, wide, dtype=value.dtype, memory_format=memory_format))
    y.graph.erase_node(y)
    if is_norm:
        _save(node)


def _size(node: fx.Node) -> int:
    """The number of elements in its results, or 0 if that is not known."""
    try:
        return sum(math.prod(metadata_of(tensor).shape) for tensor in leaves(node.meta.get("val"), torch.Tensor))
    except Unsupported:
        return 0


def _shrinks(node: fx.Node) -> bool:
    return 0 < _size(node) * _SHRINKAGE <= max(map(_size, node.all_input_nodes))


def _has_one_term(node: fx.Node) -> bool:
    """Whether it sums over axes of length 1, so that its result depends on no order."""
    return packet(node) is aten.sum and statically_known_true(
        node.meta["val"].numel() == node.args[0].meta["val"].numel()
    )


def save_sums(joint: fx.Graph) -> None:
    """Keeps sums from being recomputed. Only a checkpoint or a memory budget would recompute a norm or a softmax."""
    for node in list(filter(_is_forward, joint.nodes)):
        kind = packet(node)
        if kind in (*_NORMS, *_SOFTMAXES):
            if is_checkpointed(node) or (has_budget(node) and "recompute" not in node.meta):
                _decompose(node)
        elif kind in _SUMS:
            if _shrinks(node) if is_checkpointed(node) else not _has_one_term(node):
                _save(node)
        elif kind in _SCATTERED_SUMS and node.meta["val"].is_cuda:
            _save(node)


def _backward_users(node: fx.Node) -> list[fx.Node]:
    """The node's users in the backward pass, if all of them would fuse with a copy of it. Otherwise it is saved."""
    users = [user for user in node.users if user.meta.get("partitioner_tag") == "is_backward"]
    fuse = all(registry.find(user.target) and not (user.target.is_view or uses_template(user)) for user in users)
    return users if fuse and "recompute" not in node.meta else []


def _widened(cast: fx.Node, add: _Add) -> fx.Node | None:
    old, new = cast.args[0].meta["val"], cast.meta["val"]
    is_wider = new.itemsize > old.itemsize and new.device == old.device
    if not is_wider:
        return None
    copy = add(cast.target, *cast.args, **cast.kwargs)
    # The min cut counts a pointwise result twice, and so might save the copy in place of an operand half its size.
    copy.meta["partitioner_tag"] = "must_be_in_backward"
    return copy


def _gathered_again(gather: fx.Node, add: _Add) -> fx.Node | None:
    """A gather that repeats its rows, as a graph network's messages do."""
    return add(gather.target, *gather.args) if _size(gather) > _size(gather.args[0]) > 0 else None


def _from_statistics(y: fx.Node, add: _Add) -> fx.Node | None:
    """A batch norm's or a group norm's result, from its input and its statistics, which are saved anyway."""
    norm, position = y.args
    if position or packet(norm) not in (_BATCH_NORM, _GROUP_NORM):
        return None
    if has_budget(norm) or not _has_wide_statistics(norm):  # PyTorch runs a recomputed norm
        return None
    return add(aten._to_copy.default, _normalised(norm, add), dtype=y.meta["val"].dtype)


def _rectify_again(relu: fx.Node) -> None:
    """Recomputes a ReLU of a norm, if only its own backward op would have it saved, as before a pool."""
    users = [user for user in real_users(relu) if user.meta.get("partitioner_tag") == "is_backward"]
    y = relu.args[0].args[0] if relu.args[0].target is aten.clone.default else relu.args[0]
    if [packet(user) for user in users] != [aten.threshold_backward] or y.target is not operator.getitem:
        return
    (backward,) = users
    if "recompute" in relu.meta or "recompute" in y.meta or unaliased(backward.args[1]) is not relu:
        return
    if copy := _from_statistics(y, functools.partial(insert_call, backward)):
        backward.update_arg(1, insert_call(backward, aten.relu.default, copy))


def normalise_in_loads(joint: fx.Graph, options: Options) -> None:
    """Makes a direct convolution's weight gradient compute its input from the norm's, so that no pass stores it."""
    for conv in joint.find_nodes(op="call_function", target=aten.convolution_backward.default):
        found, add = normed_input(conv), functools.partial(insert_call, conv)
        if not found or not _is_forward(found.activation) or found.normed.target is not operator.getitem:
            continue
        is_tuned = device_of(found.activation.meta["val"].device).target.has_async_mma
        if options.calls_libraries and (options.library_calls or not is_tuned):  # the library's call has no prologue
            continue
        if not any("recompute" in node.meta for node in found) and (copy := _from_statistics(found.normed, add)):
            conv.update_arg(1, add(found.activation.target, copy, *found.activation.args[1:]))


def _gather_again(matmul: fx.Node, operand: fx.Node) -> None:
    """Makes a weight gradient gather its tokens as it loads them, so that neither pass stores the gathered rows."""
    chain = gather_chain(operand)
    if chain and _is_forward(chain[0]) and "recompute" not in chain[0].meta:
        copy = chain[0].args[0]
        for node in chain:
            copy = insert_call(matmul, node.target, copy, *node.args[1:], **node.kwargs)
        matmul.replace_input_with(operand, copy)


def offer_copies(joint: fx.Graph) -> None:
    """Gives the backward pass its own copies of some values, so that the min cut need not save them."""
    for matmul in joint.find_nodes(op="call_function", target=aten._grouped_mm.default):
        for operand in operands(matmul) if is_grouped(matmul) and not _is_forward(matmul) else ():
            _gather_again(matmul, operand)
    for clone in joint.find_nodes(op="call_function", target=aten.clone.default):  # as left by in-place ops
        if clone.args[0].target is operator.getitem and not clone.kwargs:
            for user in _backward_users(clone):
                user.replace_input_with(clone, clone.args[0])
    for relu in filter(_is_forward, joint.find_nodes(op="call_function", target=aten.relu.default)):
        _rectify_again(relu)
    copies = {operator.getitem: _from_statistics, aten._to_copy.default: _widened}
    copies |= dict.fromkeys((aten.index_select.default, aten.index.Tensor), _gathered_again)
    for target, copy_of in copies.items():
        for node in joint.find_nodes(op="call_function", target=target):
            users = _backward_users(node) if _is_forward(node) else []
            if users and (copy := copy_of(node, functools.partial(insert_call, min(users)))):
                for user in users:
                    user.replace_input_with(node, copy)
