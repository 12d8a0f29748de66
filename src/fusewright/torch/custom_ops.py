"""The ops that the back end adds to a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusewright.api.function import Function
from fusewright.ir.errors import ArgumentError
from fusewright.torch.lowering import attention
from fusewright.torch.lowering.activations import dropout_mask

aten = torch.ops.aten
NAMESPACE = "fusewright"
#: In a node's meta, why a pass left it to PyTorch.
REASON = "fusewright_reason"
SEEDS = 2**63 - 1

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define("dropout_mask(Tensor like, Tensor seed, float p) -> Tensor")
_library.define("fma(Tensor a, Tensor b, Tensor c) -> Tensor", tags=torch.Tag.pointwise)
_library.define("log_softmax_parts(Tensor x) -> (Tensor, Tensor)")
_library.define(
    "cross_entropy_backward(Tensor grad, Tensor x, Tensor peak, Tensor log_total, ScalarType dtype, Tensor target, "
    "Tensor? weight, int reduction, SymInt ignore_index, Tensor total_weight) -> Tensor"
)
_ATTENDED = (
    "Tensor q, Tensor k, Tensor v, Tensor[] operands, str steps, bool causal, float? scale, Tensor? seed, float p"
)
_library.define(f"attention(float if_empty, {_ATTENDED}) -> (Tensor, Tensor, Tensor)")
_library.define(f"attention_backward(Tensor grad, Tensor[] saved, int[] wanted, {_ATTENDED}) -> Tensor[]")
_library.define("write(Tensor(a!) base, Tensor(a!) view, Tensor new) -> Tensor(a!)")
_library.define("discard(Tensor unused) -> ()")

#: Where dropout keeps an element. As a pure function of its seed, it can be recomputed in a backward pass.
DROPOUT_MASK = torch.ops.fusewright.dropout_mask.default
#: a * b + c, rounded once.
FMA = torch.ops.fusewright.fma.default
#: What a log-softmax along axis 1 subtracts, first and second, in float32 or wider.
LOG_SOFTMAX_PARTS = torch.ops.fusewright.log_softmax_parts.default
#: The gradients of a negative log-likelihood and of its log-softmax, whose result had that dtype.
CROSS_ENTROPY_BACKWARD = torch.ops.fusewright.cross_entropy_backward.default
#: The output, and two numbers for each query that the backward pass needs. A query with no keys gives `if_empty`
#: times 0. Each of the `steps` takes the next operand: a score gains it ("+"), is multiplied or divided by it ("*",
#: "/"), or stays where it holds and else becomes the one after it ("?"). A last "m" keeps only where it holds.
ATTENTION = torch.ops.fusewright.attention.default
#: The dtypes of its factors.
ATTENTION_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: From its three results, the gradients of q, k and v, and then of the `wanted` operands.
ATTENTION_BACKWARD = torch.ops.fusewright.attention_backward.default
#: Copies a new value into a view of an input, and returns that input.
WRITE = torch.ops.fusewright.write.default
#: Keeps an op whose result is unused in the graph, since eager may reject it all the same.
DISCARD = torch.ops.fusewright.discard.default

_mask = Function(dropout_mask, static=["p"])


def _empty_mask(like: Any, *_: Any) -> Any:
    return torch.empty_like(like, dtype=torch.bool)


def _fma(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


def _write(base: Any, view: Any, new: Any) -> Any:
    if view.untyped_storage().data_ptr() != base.untyped_storage().data_ptr():
        raise ArgumentError(
            f"a graph writes through a view that a tensor with strides {base.stride()} does not have. "
            "Pass it with the strides that the graph was traced with."
        )
    view.copy_(new)
    return base


def _log_softmax_parts(x: Any) -> tuple[Any, Any]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    row_max = x.amax(1, keepdim=True) if x.shape[1] else x.sum(1, keepdim=True)
    return row_max, (x - row_max).exp().sum(1, keepdim=True).log()


def _cross_entropy_backward(grad: Any, x: Any, row_max: Any, log_sum: Any, dtype: Any, *rest: Any) -> Any:
    y = (x - row_max - log_sum).to(dtype).contiguous()
    slope = (aten.nll_loss_backward if x.ndim == 2 else aten.nll_loss2d_backward)(grad, y.to(grad.dtype), *rest)
    return aten._log_softmax_backward_data(slope.to(dtype), y, 1, y.dtype)


def _eagerly(lowering: Callable[..., Any]) -> Callable[..., Any]:
    compiled = Function(lambda *args: lowering(None, *args))

    def run(*args: Any) -> Any:
        with torch.no_grad():
            return [x.contiguous() for x in compiled(*args)]

    return run


def _empty_attention(_: float, q: Any, k: Any, v: Any, *__: Any) -> Any:
    rows = q.shape[:3]
    return q.new_empty((*rows, v.shape[3])), *(q.new_empty(rows, dtype=torch.float32) for _ in range(2))


def _empty_gradients(_: Any, __: Any, wanted: list[int], q: Any, k: Any, v: Any, operands: Any, *___: Any) -> Any:
    return [x.new_empty(x.shape) for x in (q, k, v, *(operands[at] for at in wanted))]


def _save_attention(ctx: Any, inputs: Any, output: Any) -> None:
    _, q, k, v, operands, *ctx.options, seed, ctx.chance = inputs
    ctx.save_for_backward(*output, q, k, v, seed, *operands)
    ctx.mark_non_differentiable(*output[1:])


def _attention_gradients(ctx: Any, grad: Any, *_: Any) -> Any:
    out, row_max, log_sum, q, k, v, seed, *operands = ctx.saved_tensors
    wanted = [at for at, needs in enumerate(ctx.needs_input_grad[4]) if needs]
    found = ATTENTION_BACKWARD(grad, [out, row_max, log_sum], wanted, q, k, v, operands, *ctx.options, seed, ctx.chance)
    of_operands = dict(zip(wanted, found[3:], strict=True))
    return None, *found[:3], list(map(of_operands.get, range(len(operands)))), *[None] * 5


_library.impl(ATTENTION, _eagerly(attention.attention), "CompositeExplicitAutograd")
_library.impl(ATTENTION_BACKWARD, _eagerly(attention.attention_backward), "CompositeExplicitAutograd")
torch.library.register_fake(ATTENTION, _empty_attention, lib=_library)
torch.library.register_fake(ATTENTION_BACKWARD, _empty_gradients, lib=_library)
torch.library.register_autograd(ATTENTION, _attention_gradients, setup_context=_save_attention, lib=_library)
_library.impl(FMA, _fma, "CompositeExplicitAutograd")
torch.library.register_fake(FMA, _fma, lib=_library)
_library.impl(LOG_SOFTMAX_PARTS, _log_softmax_parts, "CompositeExplicitAutograd")
_library.impl(CROSS_ENTROPY_BACKWARD, _cross_entropy_backward, "CompositeExplicitAutograd")
torch.library.register_fake(LOG_SOFTMAX_PARTS, _log_softmax_parts, lib=_library)
torch.library.register_fake(
    CROSS_ENTROPY_BACKWARD, lambda _, x, *rest: x.new_empty(x.shape, dtype=rest[2]), lib=_library
)
_library.impl(DROPOUT_MASK, lambda x, *rest: _empty_mask(x).copy_(_mask(None, x, *rest)), "CompositeExplicitAutograd")
_library.impl(WRITE, _write, "CompositeExplicitAutograd")
_library.impl(DISCARD, lambda _: None, "CompositeExplicitAutograd")
torch.library.register_fake(DROPOUT_MASK, _empty_mask, lib=_library)
torch.library.register_fake(DISCARD, lambda _: None, lib=_library)

torch.fx.node.has_side_effect(DISCARD)


def new_seeds(shape: list[int], device: Any) -> Any:
    """From PyTorch's generator, on the device, so that `torch.manual_seed` and CUDA graphs both work."""
    return torch.randint(SEEDS, shape, dtype=torch.int64, device=device)


def draw_seeds(count: int, device: Any) -> Any:
    """Many seeds in one launch. They lie 16 bytes apart, so that one plan serves each."""
    return new_seeds([count, 2], device)[:, 0].unbind()


def runnable(target: Any) -> Any:
    """A view was legal for the traced strides, but need not be for the real ones."""
    return aten.reshape.default if target in (aten.view.default, aten._unsafe_view.default) else target


#: Python's bindings of the commonest ops, which parse their arguments more quickly.
_BINDINGS = {getattr(aten, name).default: getattr(torch, name) for name in ("mm", "addmm", "bmm", "convolution")}
_BINDINGS |= {
    getattr(aten, name).default: getattr(torch.Tensor, name)
    for name in ("reshape", "t", "permute", "unsqueeze", "detach")
}
_BINDINGS[aten.transpose.int] = torch.Tensor.transpose


def quickest(target: Any) -> Any:
    """What to call on real tensors."""
    target = runnable(target)
    return _BINDINGS.get(target, target._op) if type(target) is torch._ops.OpOverload else target
