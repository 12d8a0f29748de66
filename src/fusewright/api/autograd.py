"""A `fw.jit` function as a node of PyTorch's autograd. The backward recomputes, from the arguments and residuals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.api import trees
from fusewright.api.flat import Flat, flat_of
from fusewright.api.function import Function
from fusewright.api.variants import MISS, Binding
from fusewright.ir.errors import ArgumentError


def remember(
    context: Any, flat: Flat, arrays: Sequence[Any], numbers: Sequence[Any], form: Any, residuals: Sequence[Any] = ()
) -> None:
    """`form` is that of the function's result, with a slot for each array."""
    context.save_for_backward(*(x if torch.is_tensor(x) else None for x in arrays), *residuals)
    context.call = flat, [None if torch.is_tensor(x) else x for x in arrays], numbers, form


def gradients(context: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    flat, others, numbers, form = context.call
    saved = context.saved_tensors
    arrays = [other if x is None else x for x, other in zip(saved, others, strict=False)]
    residuals = () if torch.is_grad_enabled() else saved[len(others) :]  # a second derivative needs their history
    found = flat.gradients(arrays, numbers, form, cotangents, wanted, residuals)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(found, wanted, strict=True)]


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    """Attaches results that are already computed."""

    @staticmethod
    def forward(context: Any, call: Any, *arrays: Any) -> Any:
        flat, numbers, form, made, residuals = call
        remember(context, flat, arrays, numbers, form, residuals)
        context.set_materialize_grads(flat.is_declared)
        return made

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        return None, *gradients(context, cotangents, context.needs_input_grad[1:])


def _run(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Binding, list[Any], Any, Any]:
    """The binding, its arrays and numbers, and its result; MISS for that if it would write, or has residuals."""

    def result_of(binding: Binding) -> Any:
        return MISS if binding.written or binding.variant.traced.has_residuals else binding.call(loans, numbers)

    key, loans, numbers = function._scan(args, kwargs)
    binding = function._bindings.get(key)
    result = MISS if binding is None else result_of(binding)
    if binding is None or result is MISS:
        binding, _ = function._find(key, loans, numbers, args, kwargs)
        result = result_of(binding)
    traced = binding.variant.traced
    return binding, [*(loan[2] for loan in loans), *(traced.closure.arrays() or ()), *traced.captured], numbers, result


def call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function that writes runs as a pure one, and PyTorch copies the new values in, by its own rules."""
    with torch.no_grad():
        binding, arrays, numbers, result = _run(function, args, kwargs)
        flat, news, residuals = flat_of(function, binding.variant), [None] * len(arrays), []
        if result is MISS:
            result, news, residuals = flat.saving(arrays, numbers)
    leaves = trees.arrays((result, news))
    if not all(map(torch.is_tensor, leaves)):
        raise ArgumentError(
            "a tensor requires grad, but the results are of the first array's kind. Pass a tensor first."
        )
    flat.require_gradients([getattr(x, "requires_grad", False) for x in arrays])
    given = {id(x) for x in arrays}
    made = tuple(x.detach() if id(x) in given else x for x in leaves)
    olds = [x if new is None else x.clone() for x, new in zip(arrays, news, strict=True)]
    attached = iter(_Fused.apply((flat, numbers, trees.outline(result), made, residuals), *olds))
    result, news = trees.map_leaves(lambda x: next(attached) if trees.is_array(x) else x, (result, news))
    for x, new in zip(arrays, news, strict=True):
        if new is not None:
            x.copy_(new)
    return result
