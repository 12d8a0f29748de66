"""Makes a cross-entropy save its logits, row max and log row sum, in place of the log-probabilities."""

import operator

import torch
from torch import fx

from fusewright.torch import custom_ops
from fusewright.torch.fx_utils import insert_call, real_users, unaliased

aten = torch.ops.aten
_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
_LOSS_BACKWARDS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
_ROW_MAJOR = torch.contiguous_format


def _before_widening(logits: fx.Node, before: fx.Node) -> fx.Node:
    """The logits before they were cast from 16 bits to float32, if they were."""
    if logits.target in (aten.view.default, aten._unsafe_view.default):
        whole = logits.all_input_nodes[0]
        source = _before_widening(whole, before)
        is_alike = source is not whole and source.meta["val"].is_contiguous()
        return insert_call(before, aten.view.default, source, logits.args[1]) if is_alike else logits
    if logits.target is not aten._to_copy.default:
        return logits
    new, old = logits.meta["val"], logits.all_input_nodes[0].meta["val"]
    widens = old.dtype in (torch.float16, torch.bfloat16) and new.dtype == torch.float32 and old.device == new.device
    return logits.all_input_nodes[0] if widens else logits


def _uncast(node: fx.Node) -> fx.Node:
    """Skips a cast. Autocast widens a 16-bit log-softmax for its loss, and narrows the gradient again."""
    is_cast = node.target is aten._to_copy.default and node.meta["val"].device == node.args[0].meta["val"].device
    return node.args[0] if is_cast else node


def recompute_probabilities(joint: fx.Graph) -> None:
    """Rewrites each log-softmax whose only user in the forward pass is a negative log-likelihood."""
    for node in joint.find_nodes(op="call_function", target=aten._log_softmax_backward_data.default):
        loss_grad, y = _uncast(node.args[0]), unaliased(node.args[1])
        between = list(dict.fromkeys([node.args[0], loss_grad]))
        if loss_grad.target not in _LOSS_BACKWARDS or y.target is not aten._log_softmax.default:
            continue
        value, (x, dim, widens), given = y.meta["val"], y.args, unaliased(loss_grad.args[1])
        users = {*real_users(y), *real_users(given)}
        others = [user.target for user in users if user not in (node, loss_grad, given)]
        is_loss = y in (given, _uncast(given)) and len(others) == 1 and others[0] in _LOSSES
        is_alone = all(len(step.users) == 1 for step in between) and "recompute" not in y.meta
        if widens or value.ndim < 2 or dim % value.ndim != 1 or not (is_loss and is_alone):
            continue
        logits = _before_widening(x, y)
        parts = insert_call(y, custom_ops.LOG_SOFTMAX_PARTS, logits)
        row_max, log_sum = (insert_call(y, operator.getitem, parts, position) for position in range(2))
        wide = insert_call(y, aten.sub.Tensor, insert_call(y, aten.sub.Tensor, logits, row_max), log_sum)
        y.replace_all_uses_with(
            insert_call(y, aten._to_copy.default, wide, dtype=value.dtype, memory_format=_ROW_MAJOR)
        )
        grad, _, *rest = loss_grad.args
        backward = insert_call(
            node, custom_ops.CROSS_ENTROPY_BACKWARD, grad, logits, row_max, log_sum, value.dtype, *rest
        )
        node.replace_all_uses_with(backward)
        for old in (node, *between, y):
            joint.erase_node(old)
