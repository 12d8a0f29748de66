"""The `fusewright::` custom ops that the back end adds to graphs, with their eager and fake implementations."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.api.function import Function
from fusewright.ir.attention import MASK_BLOCK
from fusewright.ir.errors import ArgumentError
from fusewright.torch.lowering import attention, flex_attention, scans
from fusewright.torch.lowering.activations import dropout_mask
from fusewright.torch.metadata import metadata_of

aten = torch.ops.aten
NAMESPACE = "fusewright"
#: The key in a node's meta for the reason why a pass left it to PyTorch.
REASON = "fusewright_reason"
SEEDS = 2**63 - 1
#: The dtypes that an attention's q, k and v may have.
ATTENTION_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_ATTENTION_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor[] operands, str steps, bool causal, float? scale, Tensor? seed, float p"
)
_FLEX_ARGUMENTS = (
    "str functions, Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] numbers, Tensor? codes, int[] block_size, "
    "float scale"
)
_mask = Function(dropout_mask, static=["p"])
_block_flags = Function(attention.block_flags)


def _define(schema: str, eager: Callable[..., Any], fake: Callable[..., Any] | None, tags: Any = ()) -> Any:
    name = _library.define(schema, tags=tags)
    _library.impl(name, eager, "CompositeExplicitAutograd")
    if fake:
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(torch.ops.fusewright, name).default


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


def _scatter_distinct(x: Any, dim: int, index: Any, values: Any) -> Any:
    return x.scatter(dim, index, values) if index.ndim == x.ndim else x.index_put((index,), values)


def _log_softmax_parts(x: Any) -> tuple[Any, Any]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    row_max = x.amax(1, keepdim=True) if x.shape[1] else x.sum(1, keepdim=True)
    return row_max, (x - row_max).exp().sum(1, keepdim=True).log()


def _cross_entropy_backward(grad: Any, x: Any, row_max: Any, log_sum: Any, dtype: Any, *rest: Any) -> Any:
    y = (x - row_max - log_sum).to(dtype).contiguous()
    loss_grad = (aten.nll_loss_backward if x.ndim == 2 else aten.nll_loss2d_backward)(grad, y.to(grad.dtype), *rest)
    return aten._log_softmax_backward_data(loss_grad.to(dtype), y, 1, y.dtype)


def _sort_index(index: Any, length: int, wraps: bool) -> tuple[Any, Any]:
    index = torch.arange(length, device=index.device)[index] if wraps else index.long()
    counts = index.new_zeros(length).scatter_add(0, index, torch.ones_like(index))
    return index.argsort(stable=True).int(), torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


def _sorted_index_reduce(x: Any, dim: int, order: Any, offsets: Any, values: Any, reduce: str, with_self: bool) -> Any:
    values = values.index_select(dim, order)
    index = torch.repeat_interleave(offsets.diff().long()).view(-1, *[1] * (x.ndim - 1 - dim)).expand_as(values)
    return x.scatter_reduce(dim, index, values, reduce, include_self=with_self)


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
    _, q, k, v, operands, *ctx.options, seed, ctx.dropout_p = inputs
    ctx.save_for_backward(*output, q, k, v, seed, *operands)
    ctx.mark_non_differentiable(*output[1:])


def _attention_gradients(ctx: Any, grad: Any, *_: Any) -> Any:
    tensors = list(ctx.saved_tensors)
    saved, (q, k, v, seed, *operands) = tensors[:3], tensors[3:]
    wanted = [at for at, needs in enumerate(ctx.needs_input_grad[4]) if needs]
    found = ATTENTION_BACKWARD(grad, saved, wanted, q, k, v, operands, *ctx.options, seed, ctx.dropout_p)
    of_operands = dict(zip(wanted, found[3:], strict=True))
    return None, *found[:3], list(map(of_operands.get, range(len(operands)))), *[None] * 5


def _in_order_of(x: Any, shape: Any) -> Any:
    """An empty tensor whose last axis is contiguous, and whose others lie in memory as those of x do."""
    order = [axis for axis in metadata_of(x).order if axis != x.ndim - 1]
    return torch.empty_permuted(shape, (*order, x.ndim - 1), dtype=x.dtype, device=x.device)


def _empty_flex_attention(_: str, q: Any, k: Any, v: Any, *__: Any) -> Any:
    rows = q.shape[:3]
    return _in_order_of(q, (*rows, v.shape[3])), *(q.new_empty(rows, dtype=torch.float32) for _ in range(4))


def _empty_flex_gradients(_: Any, __: Any, ___: str, q: Any, k: Any, v: Any, tensors: Any, *rest: Any) -> Any:
    of_tensors = (tensors[at].new_empty(tensors[at].shape) for at in rest[-1])
    return [*(_in_order_of(x, x.shape) for x in (q, k, v)), *of_tensors]


def _save_flex_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.functions, q, k, v, tensors, ctx.numbers, codes, ctx.block_size, ctx.scale = inputs
    ctx.save_for_backward(output[0], *output[3:], q, k, v, codes, *tensors)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _flex_gradients(ctx: Any, grad: Any, of_lse: Any, *_: Any) -> Any:
    saved, (q, k, v, codes, *tensors) = list(ctx.saved_tensors[:3]), ctx.saved_tensors[3:]
    grad = torch.zeros_like(saved[0]) if grad is None else grad
    wanted = [at for at, needs in enumerate(ctx.needs_input_grad[4] or ()) if needs]
    shared = ctx.functions, q, k, v, tensors, ctx.numbers, codes, ctx.block_size, ctx.scale
    found = FLEX_ATTENTION_BACKWARD(grad, saved, *shared, of_lse, wanted)
    of_tensors = dict(zip(wanted, found[3:], strict=True))
    return None, *found[:3], list(map(of_tensors.get, range(len(tensors)))), None if ctx.numbers else [], *[None] * 3


#: The mask of the elements that dropout keeps. It is a pure function of its seed, so it can be recomputed.
DROPOUT_MASK = _define(
    "dropout_mask(Tensor like, Tensor seed, float p) -> Tensor",
    lambda x, *rest: _empty_mask(x).copy_(_mask(None, x, *rest)),
    _empty_mask,
)
#: `torch.tensor` of a list that has a closed form.
LITERAL = _define(
    "literal(Scalar[] values, ScalarType dtype, Device device) -> Tensor",
    lambda values, dtype, device: torch.tensor(values, dtype=dtype, device=device),
    fake=None,
)
#: a * b + c, rounded once.
FMA = _define("fma(Tensor a, Tensor b, Tensor c) -> Tensor", _fma, _fma, tags=torch.Tag.pointwise)
#: The row max and the log of the row sum, which a log-softmax along axis 1 subtracts. They are float32 or wider.
LOG_SOFTMAX_PARTS = _define("log_softmax_parts(Tensor x) -> (Tensor, Tensor)", _log_softmax_parts, _log_softmax_parts)
#: The backward ops of a negative log-likelihood and of its log-softmax in one. `dtype` is the log-softmax's.
CROSS_ENTROPY_BACKWARD = _define(
    "cross_entropy_backward(Tensor grad, Tensor x, Tensor row_max, Tensor log_sum, ScalarType dtype, Tensor target, "
    "Tensor? weight, int reduction, SymInt ignore_index, Tensor total_weight) -> Tensor",
    _cross_entropy_backward,
    lambda _, x, *rest: x.new_empty(x.shape, dtype=rest[2]),
)
#: Returns the output, and each query's row max and log row sum. A query with no keys gives `if_empty` times 0.
#: Each character of `steps` modifies the scores with the next of the `operands`: "+", "*" and "/" are arithmetic,
#: "?" is `where(operand, score, next operand)`, and "t" is tanh, with no operand. After those may come an "s" for the
#: sinks [batch, heads], and then an "m" for a boolean mask of the keys that take part, and last a "b" for the
#: BLOCK_FLAGS of that mask.
ATTENTION = _define(
    f"attention(float if_empty, {_ATTENTION_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _eagerly(attention.attention),
    _empty_attention,
)
#: The block mask of a boolean mask [batch, heads, queries, keys].
BLOCK_FLAGS = _define(
    "block_flags(Tensor mask) -> Tensor",
    lambda mask: _block_flags(None, mask).contiguous(),
    lambda x: x.new_empty(
        (*x.shape[:2], *((n + MASK_BLOCK - 1) // MASK_BLOCK for n in x.shape[2:])), dtype=torch.int32
    ),
)
#: From the forward op's three results, returns the gradients of q, k and v, and then those of the `wanted` operands.
ATTENTION_BACKWARD = _define(
    f"attention_backward(Tensor grad, Tensor[] saved, int[] wanted, {_ATTENTION_ARGUMENTS}) -> Tensor[]",
    _eagerly(attention.attention_backward),
    _empty_gradients,
)
#: Returns the output, and each query's log-sum-exp, greatest score, row max and log row sum. `functions` is a
#: `ScoreFunctions`, which captures the tensors and the numbers. `codes` and `block_size` are a `BlockTable`.
FLEX_ATTENTION = _define(
    f"flex_attention({_FLEX_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _eagerly(flex_attention.forward),
    _empty_flex_attention,
)
#: From the forward op's first and last two results, returns the gradients of q, k, v and the `wanted` tensors.
FLEX_ATTENTION_BACKWARD = _define(
    f"flex_attention_backward(Tensor grad, Tensor[] saved, {_FLEX_ARGUMENTS}, Tensor? of_lse, int[] wanted)"
    " -> Tensor[]",
    _eagerly(flex_attention.backward),
    _empty_flex_gradients,
)
#: The forward ops and the backward ops of attention. In all of them, q, k and v are among the first six arguments.
ATTENTIONS, ATTENTION_BACKWARDS = (ATTENTION, FLEX_ATTENTION), (ATTENTION_BACKWARD, FLEX_ATTENTION_BACKWARD)
#: PyTorch's op of this name. `spec` is a `ScanSpec` in the saved plans' encoding, whose members are the tensors.
ASSOCIATIVE_SCAN = _define(
    "associative_scan(Tensor[] xs, Tensor[] others, str spec) -> Tensor[]",
    _eagerly(scans.associative_scan),
    lambda xs, *_: [x.new_empty(x.shape) for x in xs],
)
#: A scatter whose indices are distinct and in range. A vector of indices places whole slices along the first axis.
SCATTER_DISTINCT = _define(
    "scatter_distinct(Tensor x, int dim, Tensor index, Tensor values) -> Tensor", _scatter_distinct, _scatter_distinct
)
#: The order that sorts a vector of indices, and where each index up to `length` starts in it. Both are int32.
#: With `wraps`, a negative index counts from the end.
SORT_INDEX = _define(
    "sort_index(Tensor index, SymInt length, bool wraps) -> (Tensor, Tensor)",
    _sort_index,
    lambda index, length, _: tuple(index.new_empty(n, dtype=torch.int32) for n in (index.shape[0], length + 1)),
)
#: As `index_reduce`, with the results of `sort_index` in place of the index.
SORTED_INDEX_REDUCE = _define(
    "sorted_index_reduce(Tensor x, int dim, Tensor order, Tensor offsets, Tensor values, str reduce, bool include_self)"
    " -> Tensor",
    _sorted_index_reduce,
    lambda x, *_: torch.empty_like(x),
)
#: `torch._assert_async` with a result, which a kernel can compute. It returns the condition.
CHECK = _define(
    "check(Tensor condition, str message) -> Tensor",
    lambda condition, message: torch._assert_async(condition, message) or condition.clone(),
    lambda condition, _: torch.empty_like(condition),
)
#: Copies a new value into a view of an input, and returns that input.
WRITE = _define("write(Tensor(a!) base, Tensor(a!) view, Tensor new) -> Tensor(a!)", _write, fake=None)
#: Keeps an op whose result is unused in the graph, since eager may reject it all the same.
DISCARD = _define("discard(Tensor unused) -> ()", lambda _: None, lambda _: None)

torch.library.register_autograd(ATTENTION, _attention_gradients, setup_context=_save_attention, lib=_library)
torch.library.register_autograd(FLEX_ATTENTION, _flex_gradients, setup_context=_save_flex_attention, lib=_library)
torch.fx.node.has_side_effect(DISCARD)


def new_seeds(shape: list[int], device: Any) -> Any:
    """Draws seeds from PyTorch's generator on the device, so that `torch.manual_seed` and CUDA graphs both work."""
    return torch.randint(SEEDS, shape, dtype=torch.int64, device=device)


def draw_seeds(count: int, device: Any) -> Any:
    """Draws many seeds in one launch. They lie 16 bytes apart, so that they have one alignment and share plans."""
    return new_seeds([count, 2], device)[:, 0].unbind()


def runnable(target: Any) -> Any:
    """Replaces `view` with `reshape`: a view was legal for the traced strides, but need not be for the real ones."""
    return aten.reshape.default if target in (aten.view.default, aten._unsafe_view.default) else target


#: Python's bindings of the commonest ops, which parse their arguments faster than `torch.ops` does.
_BINDINGS = {getattr(aten, name).default: getattr(torch, name) for name in ("mm", "addmm", "bmm", "convolution")}
_BINDINGS |= {
    getattr(aten, name).default: getattr(torch.Tensor, name)
    for name in ("reshape", "t", "permute", "unsqueeze", "detach")
}
_BINDINGS[aten.transpose.int] = torch.Tensor.transpose


def fastest_callable(target: Any) -> Any:
    """The function with the least dispatch overhead that runs this op on real tensors."""
    target = runnable(target)
    return _BINDINGS.get(target, target._op) if type(target) is torch._ops.OpOverload else target
