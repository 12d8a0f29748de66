"""The few ops that AOTAutograd decomposes for us. All others arrive whole, as eager would run them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusewright.ir import dtypes as dt
from fusewright.torch import custom_ops
from fusewright.torch.metadata import leaves

aten = torch.ops.aten

_SAME_NAME = (
    "abs", "acos", "add", "asin", "atan", "ceil", "clamp_max", "clamp_min", "copy", "cos", "cosh", "div", "erf", "erfc",
    "exp", "expm1", "floor", "frac", "lerp", "log", "log10", "log1p", "log2", "max", "mul", "neg", "pow",
    "reciprocal", "round", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "sub", "tan", "tanh", "trunc", "zero",
)  # fmt: skip
#: What each `_foreach_` op does to one tensor.
_FOREACH: dict[str, Callable[..., Any]] = {name: getattr(aten, name) for name in _SAME_NAME} | {
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": lambda x, order=2, dtype=None: aten.linalg_vector_norm(x, order, dtype=dtype),
    "addcmul": lambda x, a, b, value=1: aten.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: aten.addcdiv(x, a, b, value=value),
}


def _each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    (count, *others) = {len(arg) for arg in args if isinstance(arg, list | tuple)}
    if others or not count or any(x.dtype == torch.bool for x in leaves(args, torch.Tensor)):
        return NotImplemented  # eager has rules of its own for these
    return [
        function(*(arg[i] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs) for i in range(count)
    ]


def _dropout(x: Any, p: float, train: bool | None) -> Any:
    ours = dt.DTYPES.get(dt.dtype_name(x.dtype) or "")
    if train is False or not 0 < p < 1 or not ours or ours.kind != "f" or ours.bits < 16 or x.layout != torch.strided:
        return NotImplemented
    mask = custom_ops.DROPOUT_MASK(x, custom_ops.new_seeds([], x.device), p)
    return aten.native_dropout_backward(x, mask, 1 / (1 - p)), mask


def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """On a GPU, eager adds the bias in a separate kernel. As a separate op, it can fuse with what follows."""
    if bias is None or x.device.type != "cuda" or options[-1] != 1 or bias.dtype != x.dtype or bias.ndim != 1:
        return NotImplemented
    result = aten.convolution.default(x, weight, None, *options)
    return result + bias.view(-1, *[1] * (result.ndim - 2)) if bias.shape[0] == result.shape[1] else NotImplemented


def _convolution_backward(grad: Any, x: Any, weight: Any, sizes: Any, *rest: Any) -> Any:
    """On a GPU, eager sums the bias's gradient separately. As a separate op, it can fuse with other readers."""
    *options, wanted = rest
    if not wanted[2] or not any(wanted[:2]) or x.device.type != "cuda":
        return NotImplemented
    of_x, of_weight, _ = aten.convolution_backward.default(grad, x, weight, sizes, *options, [*wanted[:2], False])
    return of_x, of_weight, grad.sum([0, *range(2, grad.ndim)])


def _assertion(condition: Any, message: str) -> Any:
    """Fuses the two assertions of `one_hot`. Any other may protect a later op, so PyTorch runs it in its place."""
    if not message.startswith("one_hot") or condition.dtype != torch.bool:
        return NotImplemented
    return custom_ops.DISCARD(custom_ops.CHECK(condition, message))


def decompositions(eager_random: bool) -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {} if eager_random else {aten.native_dropout.default: _dropout}
    table[aten.convolution.default] = _convolution
    table[aten.convolution_backward.default] = _convolution_backward
    table[aten._assert_async.msg] = _assertion
    for name, function in _FOREACH.items():
        forms = getattr(aten, f"_foreach_{name}")
        for form in (getattr(forms, overload) for overload in forms.overloads()):
            takes_table = name.startswith("addc") and form is forms.Tensor  # a tensor with one scalar for each entry
            if not form._schema.is_mutable and not takes_table:
                table[form] = functools.partial(_each, function)
    return table
