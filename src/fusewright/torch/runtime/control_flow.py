"""Runs PyTorch's higher-order ops on compiled bodies. Each function takes the arguments of the op of its name.

A body takes a list of its inputs, and empties it. PyTorch has checked the bodies' results while it traced them.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

_Body: TypeAlias = Callable[[list[Any]], Any]
#: A scan stacks its results each time that about this many bytes of them have gathered, so that few exist twice.
_STACKED_BYTES = 1 << 24


def invoke_subgraph(body: _Body, _name: str | None, *operands: Any) -> Any:
    return body(list(operands))


def cond(predicate: Any, if_true: _Body, if_false: _Body, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(list(operands))


def _iterations(goes_on: _Body, body: _Body, carried: Sequence[Any], others: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """The carried values after each iteration. With no iteration, it gives copies of the initial ones."""
    if not goes_on([*carried, *others]):
        yield [x.clone() if torch.is_tensor(x) else x for x in carried]
        return
    while True:
        carried = body([*carried, *others])
        yield carried
        if not goes_on([*carried, *others]):
            return


def while_loop(goes_on: _Body, body: _Body, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    return collections.deque(_iterations(goes_on, body, carried, others), maxlen=1).pop()


def while_loop_stack_output(goes_on: _Body, body: _Body, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    """The forward pass of a loop, whose backward pass needs every iteration's values."""
    return [torch.stack(values) for values in zip(*_iterations(goes_on, body, carried, others), strict=True)]


def scan(body: _Body, init: Sequence[Any], xs: Sequence[Any], others: Sequence[Any]) -> Any:
    count, length = len(init), xs[0].shape[0]
    # An empty scan still needs the shapes of one step's results.
    rows = zip(*(x.unbind() if length else [x.new_zeros(x.shape[1:])] for x in xs), strict=True)
    results = body([*init, *next(rows), *others])
    stacked = [None if y is None else y.new_empty((length, *y.shape)) for y in results[count:]]
    if not length:
        return *(x.clone() for x in init), *stacked
    step_bytes = sum(y.nbytes for y in results[count:] if y is not None)
    chunk = max(_STACKED_BYTES // max(step_bytes, 1), 1)
    waiting = [results[count:]]
    for start in range(0, length, chunk):
        for row in itertools.islice(rows, chunk - len(waiting)):
            results = body([*results[:count], *row, *others])
            waiting.append(results[count:])
        for whole, ys in zip(stacked, zip(*waiting, strict=True), strict=True):
            if whole is not None:
                torch.stack(ys, out=whole[start : start + chunk])
        waiting.clear()
    return *results[:count], *stacked


def map_impl(body: _Body, xs: Sequence[Any], others: Sequence[Any]) -> Any:
    return scan(body, (), xs, others)
