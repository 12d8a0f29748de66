"""Describes a node that PyTorch runs: its op's name, any copy that is made for it, and whether it is far too slow."""

import contextlib
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._prims_common import clone_preserve_strides

from fusewright.explain import units
from fusewright.torch.aliasing import alias_users, is_view, mutates, written_parameters
from fusewright.torch.fx_utils import packet
from fusewright.torch.lowering.registry import Unsupported
from fusewright.torch.metadata import stored_bytes
from fusewright.torch.partition.matmul_ops import CONVOLUTIONS, MATMULS
from fusewright.torch.partition.operator_support import OperatorSupport, Role
from fusewright.torch.report import Fallback, op_name

#: These higher-order ops call an op that is among their arguments.
_WRAPPERS = ("auto_functionalized", "with_effects", "run_and_save_rng_state", "run_with_rng_state")
_WITH_BODIES = ("associative_scan", "cond", "invoke_subgraph", "map_impl", "scan", "while_loop")
#: A result is worth a warning if it has this many bytes, and this many times as many as its operands.
_LARGE_BYTES, _GROWTH = 1 << 26, 16


def _higher_order_name(op: Any) -> str:
    return str(op.name()) if isinstance(op, torch._ops.HigherOrderOperator) else ""


def _op(node: fx.Node) -> Any:
    """The op that the user called."""
    is_wrapper = _higher_order_name(node.target).startswith(_WRAPPERS)
    return next((x for x in node.args if is_wrapper and isinstance(x, torch._ops.OperatorBase)), node.target)


def _copies(names: Any) -> str:
    return f" Its argument {' and '.join(names)} is copied first, since it cannot be written in place." if names else ""


def _reason(node: fx.Node, given: str) -> str:
    name, op = _higher_order_name(node.target), _op(node)
    if node.target is clone_preserve_strides:
        users = sorted(user for user in alias_users(node) if not is_view(user) and user.op != "output")
        if users and mutates(users[0]):
            return f"it copies an argument for {op_name(users[0].target)}, which writes it."
        return "it copies a tensor that a later op writes."
    if name.startswith("triton_kernel_wrapper"):
        kernel = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
        own = getattr(getattr(kernel, "base_fn", None) or getattr(kernel, "fn", kernel), "__name__", "")
        return f"it is the Triton kernel {own}.{_copies(node.kwargs.get('tensors_to_clone'))}"
    if op is node.target or not isinstance(op, torch._ops.OpOverload):
        return given
    reason = given if op.namespace == "aten" else "it is a custom op."
    return reason + _copies(written_parameters(op._schema) if name.startswith("auto_functionalized") else ())


def _why_slow(node: fx.Node, support: OperatorSupport) -> str | None:
    name = _higher_order_name(_op(node))
    if name.startswith("flex_attention"):
        return "it writes out all of its scores"
    if name.startswith(_WITH_BODIES):
        return "its body runs in eager, one op at a time"
    is_fused_elsewhere = node.target in decomposition_table or torch.Tag.core in getattr(node.target, "tags", ())
    if not is_fused_elsewhere or packet(node) in MATMULS or packet(node) in CONVOLUTIONS:
        return None
    with contextlib.suppress(Unsupported):
        size = stored_bytes(support.metadata(node))
        if (
            size >= _LARGE_BYTES
            and size >= _GROWTH * stored_bytes(list(map(support.metadata, node.all_input_nodes))) > 0
        ):
            readers = [user for user in alias_users(node) if not is_view(user)]
            if all(support.roles[user] is Role.KERNEL for user in readers):
                return f"it writes out {units.size(size)} that a fused kernel would never store"
    return None


def described(node: fx.Node, support: OperatorSupport) -> tuple[Fallback | None, str | None]:
    """The node as a fallback, or None if it launches nothing. Second comes why it is slow, if it is."""
    if node not in support.reasons:
        return None, None
    return Fallback(op_name(_op(node)), _reason(node, support.reasons[node])), _why_slow(node, support)
