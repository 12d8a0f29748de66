"""Tests of whether a call's tensors are like an earlier call's. They keep none of the earlier tensors alive.

A GPU is idle while a model's hundreds of weights are compared. So that is one loop in C++, if there is a compiler.
"""

import array
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch

from fusewright.runtime.launch_table import input_records
from fusewright.torch.runtime import native

#: Takes a call's list of inputs.
Matcher: TypeAlias = Callable[[list[Any]], bool]


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `operator.itemgetter`, but it gives a sequence for any number of positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[at] for at in positions]


def same_layouts(tensors: Sequence[Any]) -> Callable[..., bool]:
    """A test of whether its arguments have these tensors' types, devices, dtypes, sizes and strides."""
    if len(set(map(id, tensors))) < len(tensors):  # as subclasses that share a table; TensorGuards rejects a repeat
        checks = [same_layouts([x]) for x in tensors]
        return lambda *others: all(map(operator.call, checks, others))
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def _in_cpp(library: native.Library, args: Sequence[Any], positions: Sequence[int]) -> Matcher:
    records = array.array("q")
    for at in positions:
        x = args[at]
        records.extend([at, id(type(x)), x.data_ptr(), library.dtype_code(x), x.ndim, *x.shape, *x.stride()])
    start = native.address_of(records)
    match = functools.partial(library.same_memory, start, start + len(records) * records.itemsize)
    vars(match)["kept"] = records, {type(args[at]) for at in positions}  # so that no other type takes their ids
    return match


def same_memory(args: Sequence[Any], positions: Sequence[int]) -> Matcher:
    """A test of whether the tensors at these positions have the types, addresses and layouts that they have now."""
    if library := native.library():
        return _in_cpp(library, args, positions)
    pick, address = picker(positions), torch.Tensor.data_ptr
    fits, addresses = same_layouts(pick(args)), list(map(address, pick(args)))

    def match(others: list[Any]) -> bool:
        tensors = pick(others)
        return fits(*tensors) and list(map(address, tensors)) == addresses

    return match


def same_overlap(addresses: Sequence[int], sizes: Sequence[int], written: Collection[int]) -> Matcher | None:
    """A test that passes only if tensors of these sizes in bytes overlap the written ones just as at these addresses.

    None without a compiler.
    """
    if not (library := native.library()):
        return None
    ranges = dict(enumerate(zip(addresses, sizes, strict=True)))
    records = array.array("q", itertools.chain.from_iterable(input_records(ranges, written)))
    match = functools.partial(library.same_overlap, native.address_of(records), len(ranges))
    vars(match)["kept"] = records
    return match
