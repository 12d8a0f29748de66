"""Replaces the fused kernel that PyTorch chose for `scaled_dot_product_attention` with ours, where ours is faster."""

import contextlib
import math
import operator
from typing import NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.ir.attention import FEW_QUERIES, MAX_HEAD_SIZE
from fusewright.torch import custom_ops
from fusewright.torch.fx_utils import insert_call, named_arguments, real_users
from fusewright.torch.lowering.registry import Unsupported
from fusewright.torch.metadata import TensorMetadata, device_of, metadata_of
from fusewright.torch.options import Options
from fusewright.torch.partition.grouped_heads import original, read_grouped_heads, train_grouped_heads
from fusewright.torch.partition.matmul_ops import is_decode_attention

aten = torch.ops.aten
#: Each of PyTorch's kernels, by its forward op.
_KERNELS = {
    getattr(aten, f"_scaled_dot_product_{name}").default: name
    for name in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
}
#: These read grouped heads in place for any mask.
_TAKE_GROUPED_HEADS = ("flash_attention", "flash_attention_for_cpu")
#: What PyTorch adds to the scores that a boolean mask leaves out. The finite one is for cuDNN.
_FILLS = (-math.inf, -65504.0)
#: With larger heads in float32, PyTorch's memory-efficient kernel trains faster.
_MOST_FLOAT32_HEAD_SIZE = 64


class _Call(NamedTuple):
    qkv: list[fx.Node]
    bias: fx.Node | None
    causal: bool
    scale: float | None
    dropout: float


def _call_of(node: fx.Node) -> _Call:
    given = named_arguments(node)
    qkv, bias = [given[name] for name in ("query", "key", "value")], given.get("attn_bias", given.get("attn_mask"))
    return _Call(qkv, bias, given["is_causal"], given["scale"], given["dropout_p"])


def _boolean_mask(call: _Call) -> tuple[fx.Node, float] | None:
    """The boolean mask and the fill value from which PyTorch made the bias, if it did. A mask lets us skip tiles."""
    if (bias := call.bias) is None or call.causal:
        return None
    while bias.target is aten.expand.default:
        bias = bias.args[0]
    if bias.target is not aten.where.self:
        return None
    kept, fill = (x.args[0] if x.target is aten.scalar_tensor.default else None for x in bias.args[1:])
    return (bias.args[0], fill) if kept == 0 and fill in _FILLS else None


def _is_faster(q: TensorMetadata, is_trained: bool) -> bool:
    """Whether our kernel beats PyTorch's, by the measurements in docs/performance.md."""
    if q.shape[2] <= FEW_QUERIES and not is_trained:
        return True
    if q.device.type == "cpu":  # PyTorch's backward pass is very slow where it must emulate bfloat16
        return is_trained and q.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    is_slower = is_trained and q.dtype == torch.float32 and q.shape[3] > _MOST_FLOAT32_HEAD_SIZE
    return device_of(q.device).target.has_async_mma and not is_slower


def _items(node: fx.Node) -> dict[int, fx.Node]:
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}


def _backwards(node: fx.Node) -> list[fx.Node] | None:
    """The users of the op's saved results, or None unless they are all its backward op."""
    name = f"_scaled_dot_product_{_KERNELS[node.target]}_backward"
    users = {user: None for at, item in _items(node).items() if at for user in real_users(item)}
    is_plain = len(_items(node)) == len(node.users) and 0 in _items(node)
    return list(users) if is_plain and all(user.target is getattr(aten, name).default for user in users) else None


def _why_not(node: fx.Node, call: _Call, backwards: list[fx.Node] | None, options: Options) -> str | None:
    q, k, v = (metadata_of(x.meta["val"]) for x in call.qkv)
    if backwards is None:
        return "the graph reads results that PyTorch's kernel saves for its backward pass."
    if call.dropout and (options.eager_random or call.dropout >= 1):
        return "it draws PyTorch's own random numbers."
    fits = len(q.shape) == 4 and q.shape[0] == k.shape[0] == v.shape[0] and max(q.shape[3], v.shape[3]) <= MAX_HEAD_SIZE
    queries, keys = (x.meta["val"].shape[2] for x in call.qkv[:2])  # symbolic, so that comparing them adds a guard
    is_flash_causal = _KERNELS[node.target] == "flash_attention" and call.causal
    is_bottom_right_causal = is_flash_causal and not guard_or_false(queries == keys)
    if not fits or is_bottom_right_causal or q.dtype not in custom_ops.ATTENTION_DTYPES or 0 in (*q.shape, *v.shape):
        return "fusewright's attention does not take these shapes or this dtype."
    if options.calls_libraries and not _is_faster(q, bool(backwards)):
        return "its library call is faster for this kind of attention on this device."
    return None


def _attention_mask(mask: fx.Node, fill: float, before: fx.Node) -> fx.Node:
    """The mask for our kernel. With a finite fill value, a fully masked query attends to every key."""
    if fill == -math.inf:
        return mask
    is_empty = insert_call(before, aten.logical_not.default, insert_call(before, aten.any.dim, mask, -1, True))
    kept = insert_call(before, aten.logical_or.default, mask, is_empty)
    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return kept


def _replace(node: fx.Node, call: _Call, backwards: list[fx.Node], masks: dict[object, fx.Node]) -> None:
    out, seed = _items(node)[0], None
    if call.dropout:
        value = out.meta["val"]
        with value.fake_mode:
            seed = insert_call(node, aten.randint.default, custom_ops.SEEDS, [], dtype=torch.int64, device=value.device)
    operands, steps = [call.bias] if call.bias else [], "+" if call.bias else ""
    if found := _boolean_mask(call):
        masks[found] = masks.get(found) or _attention_mask(*found, node)
        operands, steps = [masks[found]], "m"
    shared = (*call.qkv, operands, steps, call.causal, call.scale, seed, call.dropout)
    forward = insert_call(node, custom_ops.ATTENTION, 0.0, *shared)
    saved = [out, *(insert_call(node, operator.getitem, forward, at) for at in (1, 2))]
    for new in (forward, *saved[1:]):
        new.meta |= {name: node.meta[name] for name in node.meta.keys() & {"recompute", "ac_graph_id"}}
    out.args, forward.meta["val"] = (forward, 0), [x.meta["val"] for x in saved]
    for old in backwards:
        items = {at: item for at, item in _items(old).items() if item.users}
        wanted = [0] if 3 in items else []  # the bias's gradient is the fourth result
        new = insert_call(old, custom_ops.ATTENTION_BACKWARD, old.args[0], saved, wanted, *shared)
        for at, item in items.items():  # each keeps the layout that PyTorch's kernel gives
            item.args, new.meta["val"][at] = (new, at), item.meta["val"]
    for old in (*backwards, node):
        _erase(old)


def _skip_hidden_keys(node: fx.Node, masks: dict[object, fx.Node]) -> None:
    """When decoding, adds a boolean mask of the keys that an added one hides with -inf or its dtype's least value."""
    operands, steps, causal = node.args[4:7]
    if not steps.removesuffix("s").endswith("+") or causal or not is_decode_attention(node):
        return
    bias = operands[-2 if steps.endswith("s") else -1]
    while bias.target is aten.expand.default:
        bias = bias.args[0]
    value = bias.meta["val"]
    if not value.is_floating_point() or metadata_of(value).shape[-1:] in ((), (1,)):
        return
    if bias not in masks:
        least = torch.finfo(value.dtype).min
        shown = insert_call(node, aten.logical_not.default, insert_call(node, aten.le.Scalar, bias, least))
        masks[bias] = _attention_mask(shown, least, node)
    node.args = (*node.args[:4], [*operands, masks[bias]], steps + "m", *node.args[6:])


def _share_block_masks(graph: fx.Graph) -> None:
    """Computes the block mask once for all the layers, and both passes, that have one boolean mask of all scores."""
    readers: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        if node.target in (custom_ops.ATTENTION, custom_ops.ATTENTION_BACKWARD) and node.args[-5].endswith("m"):
            q, k, _, operands = node.args[-9:-5]
            mask, sides = original(operands[-1]), (q.meta["val"].shape[2], k.meta["val"].shape[2])
            if statically_known_true(sym_eq(tuple(mask.meta["val"].shape[2:]), sides)) and not is_decode_attention(
                node
            ):
                readers.setdefault(mask, []).append(node)
    for mask, nodes in readers.items():
        if len(nodes) > 1:
            flags = insert_call(nodes[0], custom_ops.BLOCK_FLAGS, mask)
            flags.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            for node in nodes:
                node.args = (*node.args[:-6], [*node.args[-6], flags], node.args[-5] + "b", *node.args[-4:])


def _erase(node: fx.Node) -> None:
    for user in list(node.users):
        _erase(user)
    node.graph.erase_node(node)


def choose_attention(graph: fx.Graph, options: Options) -> None:
    """Replaces each forward op together with its backward op, since they must agree on what is saved."""
    masks: dict[object, fx.Node] = {}
    for node in graph.nodes:
        if reason := node.meta.get("custom", {}).get(custom_ops.REASON):  # why capture left a flex_attention alone
            node.meta[custom_ops.REASON] = reason
    for node in [node for node in graph.nodes if node.target in _KERNELS]:
        call, backwards = _call_of(node), _backwards(node)
        with contextlib.suppress(Unsupported):
            if reason := _why_not(node, call, backwards, options):
                for one in (node, *(backwards or ())):
                    one.meta[custom_ops.REASON] = reason
                if backwards == [] and _KERNELS[node.target] in _TAKE_GROUPED_HEADS:
                    read_grouped_heads(node, 1)
            else:
                _replace(node, call, backwards or [], masks)
    backwards = graph.find_nodes(op="call_function", target=custom_ops.ATTENTION_BACKWARD)
    for node in backwards:
        train_grouped_heads(node)
    _share_block_masks(graph)
    if not backwards:
        for node in graph.find_nodes(op="call_function", target=custom_ops.ATTENTION):
            read_grouped_heads(node, 2)
            _skip_hidden_keys(node, masks)
