"""Eager's own verdict on an op, from running it once on small real tensors.

Fake tensors accept many calls that eager rejects, and some of their dtypes and strides are not eager's.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.torch.facts import Facts, facts_of, leaves, mapped, packed
from fusewright.torch.lowering.registry import Unsupported
from fusewright.torch.report import FAILURES, first_line

#: A call whose tensors are no larger is tried as it is, which settles its shapes too.
SMALL = 1 << 16
_SHAPE_PARAMETERS = frozenset({"size", "normalized_shape", "input_sizes"})
_IGNORE_ALL = ("ignore", None, Warning, None, 0)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Threads that overlap in `warnings.catch_warnings` restore each other's filters, and so silence the process."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # someone has reset them
            filters.remove(_IGNORE_ALL)


@contextlib.contextmanager
def really() -> Iterator[None]:
    """Ops run as they do in plain eager, whatever tracing is under way."""
    with (
        unset_fake_temporarily(),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
        _without_warnings(),
    ):
        yield


def _run(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Facts | None]:
    """Every element is 1, which divides; but 0 where an integer may be an index."""
    divides = torch.Tag.pointwise in target.tags or target.overloadpacket is torch.ops.aten.floor_divide

    def example(facts: Facts) -> Any:
        value = int(divides or facts.dtype.is_floating_point)
        memory = torch.full((facts.span,), value, dtype=facts.dtype, device=facts.device)
        return memory.as_strided(facts.shape, facts.strides, facts.offset)

    with really():
        found = target(*mapped(example, args, Facts), **mapped(example, kwargs, Facts))
    return [None if x is None else facts_of(x) for x in (found if isinstance(found, list | tuple) else [found])]


def shrinking(tensors: Sequence[Facts]) -> dict[int, int]:
    """A small length for each of the tensors', so that any two compare as they did."""
    lengths = sorted({0, 1, *(length for facts in tensors for length in facts.shape)})
    return {length: place for place, length in enumerate(lengths)}


def shrunk(facts: Facts, lengths: Mapping[int, int]) -> Facts:
    shape = tuple(lengths[length] for length in facts.shape)
    strides = (dense * bool(own) for dense, own in zip(packed(shape, facts.order), facts.strides, strict=True))
    return Facts(facts.dtype, shape, tuple(strides), facts.device)


def _small_arguments(target: Any, args: Sequence[Any], lengths: Mapping[int, int]) -> list[Any]:
    args = mapped(lambda facts: shrunk(facts, lengths), args, Facts)
    return [
        mapped(lambda n: lengths.get(n, n), value, int) if parameter.name in _SHAPE_PARAMETERS else value
        for parameter, value in zip(target._schema.arguments, args, strict=False)
    ]


def probe(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Sequence[Facts | None]) -> list[Any]:
    """Eager's results for those that were `traced`. Raises Unsupported if eager rejects the call.

    Large tensors are shrunk. A failure may then be the shrinking's fault, so the call is tried again as it is.
    """
    tensors = leaves((args, kwargs, traced), Facts)
    if any(max(math.prod(facts.shape), facts.span) > SMALL for facts in tensors):
        try:
            found = _run(target, _small_arguments(target, args, shrinking(tensors)), kwargs)
            return [
                want and got and got._replace(shape=want.shape, strides=_alike(want, got))
                for want, got in zip(traced, found, strict=True)
            ]
        except FAILURES:
            raise
        except Exception:
            pass
    try:
        return [want and got for want, got in zip(traced, _run(target, args, kwargs), strict=True)]
    except FAILURES:
        raise
    except Exception as error:
        raise Unsupported(f"eager rejects it: {first_line(error)}") from None


def _alike(large: Facts, small: Facts) -> tuple[int, ...]:
    return packed(large.shape, small.order) if large.is_dense else large.strides
