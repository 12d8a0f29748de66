"""A `fw.jit` function as a node of PyTorch's autograd. The backward recomputes, from the arguments and residuals."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fusewright.api import snapshots, trees
from fusewright.api.flat import Flat, flat_of
from fusewright.api.specializations import MISS, Bound
from fusewright.api.traceable import Traceable
from fusewright.ir.errors import ArgumentError


def remember(context: Any, flat: Flat, arrays: Sequence[Any], numbers: Sequence[Any], residuals: Sequence[Any]) -> None:
    """Saves the call for the backward pass. Autograd notices a write to a saved tensor, and other arrays are copied."""
    context.save_for_backward(*(x if torch.is_tensor(x) else None for x in arrays), *residuals)
    context.call = flat, [None if torch.is_tensor(x) else snapshots.snapshot(x) for x in arrays], numbers


def gradients(context: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    flat, others, numbers = context.call
    saved = context.saved_tensors
    arrays = [other if x is None else x for x, other in zip(saved, others, strict=False)]
    residuals = [x.detach() if x.requires_grad else x for x in saved[len(others) :]]
    found = flat.gradients(arrays, numbers, cotangents[: len(flat.made)], wanted, residuals)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(found, wanted, strict=True)]


def mark_constants(context: Any, flat: Flat, wanted: tuple[bool, ...], made: Sequence[Any]) -> None:
    """A result that no gradient leads through, such as a running mean, must not keep autograd's graph alive."""
    pairs = itertools.zip_longest(made, flat.differentiable(wanted))  # no gradient leads through a residual either
    context.mark_non_differentiable(*(x for x, moves in pairs if not moves))


def write(arrays: Sequence[Any], news: Sequence[Any], unrecorded: Collection[int]) -> None:
    for position, (array, new) in enumerate(zip(arrays, news, strict=True)):
        if new is not None and position in unrecorded:
            with torch.no_grad():
                array.copy_(new)
        elif new is not None:
            array.copy_(new)


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    """Attaches results that are already computed."""

    @staticmethod
    def forward(context: Any, call: Any, *arrays: Any) -> Any:
        flat, numbers, made, residuals = call
        remember(context, flat, arrays, numbers, residuals)
        context.set_materialize_grads(flat.is_declared)
        mark_constants(context, flat, tuple(context.needs_input_grad[1:]), made)
        return made

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        return None, *gradients(context, cotangents, context.needs_input_grad[1:])


def run(function: Traceable, call: Bound, is_checked: bool = True) -> Any:
    """A function that writes runs as a pure one, and PyTorch copies the new values in, by its own rules.

    With `is_checked=False`, nobody has checked the call's aliases and Python numbers. If they matter, this gives MISS.
    """
    flat = flat_of(function, call.specialization)
    wanted = tuple(getattr(x, "requires_grad", False) for x in call.arrays)
    flat.require_gradients(wanted)
    with torch.no_grad():
        result = MISS if call.binding.written or flat.residuals(wanted) else call.run()
        if result is MISS and not is_checked and (call.binding.written or flat.depends_on_numbers):
            return MISS
        news, residuals = [None] * len(wanted), []
        if result is MISS:
            result, news, residuals = flat.saving(call.arrays, call.numbers, wanted, True)
    return _attached(flat, call, result, news, residuals)


def _attached(flat: Flat, call: Bound, result: Any, news: Sequence[Any], residuals: Sequence[Any]) -> Any:
    arrays, leaves = call.arrays, trees.arrays((result, news))
    if not all(map(torch.is_tensor, leaves)):
        raise ArgumentError(
            "a tensor requires grad, but the results are of the first array's kind. Pass a tensor first."
        )
    given = {id(x) for x in arrays}
    made = tuple(x.detach() if id(x) in given else x for x in leaves)
    changing = {position for position, new in enumerate(news) if new is not None}.union(call.specialization.aliases)
    olds = [x.clone() if position in changing else x for position, x in enumerate(arrays)]
    attached = iter(_Fused.apply((flat, call.numbers, made, residuals), *olds))
    result, news = trees.map_leaves(lambda x: next(attached) if trees.is_array(x) else x, (result, news))
    write(arrays, news, flat.recording.unrecorded)
    # A result that is an input is that very tensor.
    returned = iter(trees.leaves(call.specialization.traced.result))
    return trees.map_leaves(lambda x: arrays[leaf.which] if (leaf := next(returned)).source == "input" else x, result)
