"""Validates an ATen op by running it once in eager, on small real tensors.

Fake tensors accept many calls that eager rejects, and some of their dtypes and strides are not eager's.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.torch.lowering.registry import Unsupported
from fusewright.torch.metadata import TensorMetadata, leaves, mapped, metadata_of, packed_strides
from fusewright.torch.report import FATAL_ERRORS, first_line

#: A call whose tensors have at most this many elements runs at full size, which validates its shapes too.
SMALL = 1 << 16
_SHAPE_PARAMETERS = frozenset({"size", "normalized_shape", "input_sizes"})
#: Eager does not check these ops' lengths, and crashes on shrunk ones. The same holds for the ops that resize.
NEEDS_REAL_SIZES = frozenset(
    {"_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu", "_pdist_backward", "unfold_backward"}
)
_IGNORE_ALL = ("ignore", None, Warning, None, 0)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Unlike `warnings.catch_warnings`, it is safe in threads, which would restore each other's filters."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the filters were reset meanwhile
            filters.remove(_IGNORE_ALL)


@contextlib.contextmanager
def real_execution() -> Iterator[None]:
    """A context in which ops run as they do in plain eager, whatever tracing is under way."""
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


def _run(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[TensorMetadata | None]:
    """Runs the op on tensors of ones, which are safe divisors. Integers that may be indices are zeros instead."""
    divides = torch.Tag.pointwise in target.tags or target.overloadpacket is torch.ops.aten.floor_divide

    def example(metadata: TensorMetadata) -> Any:
        value = int(divides or metadata.dtype.is_floating_point)
        return metadata.view_of(torch.full((metadata.span,), value, dtype=metadata.dtype, device=metadata.device))

    with real_execution():
        found = target(*mapped(example, args, TensorMetadata), **mapped(example, kwargs, TensorMetadata))
    return [None if x is None else metadata_of(x) for x in (found if isinstance(found, list | tuple) else [found])]


def small_lengths(tensors: Sequence[TensorMetadata]) -> dict[int, int]:
    """Maps each length of the tensors to a small one, such that any two lengths compare as they did."""
    lengths = sorted({0, 1, *(length for metadata in tensors for length in metadata.shape)})
    return {length: place for place, length in enumerate(lengths)}


def shrunk(metadata: TensorMetadata, lengths: Mapping[int, int]) -> TensorMetadata:
    shape = tuple(lengths[length] for length in metadata.shape)
    dense = zip(packed_strides(shape, metadata.order), metadata.strides, strict=True)
    return TensorMetadata(metadata.dtype, shape, tuple(new if old else 0 for new, old in dense), metadata.device)


def _small_arguments(target: Any, args: Sequence[Any], lengths: Mapping[int, int]) -> list[Any]:
    args = mapped(lambda metadata: shrunk(metadata, lengths), args, TensorMetadata)
    return [
        mapped(lambda n: lengths.get(n, n), value, int) if parameter.name in _SHAPE_PARAMETERS else value
        for parameter, value in zip(target._schema.arguments, args, strict=False)
    ]


def validate_op(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Sequence[TensorMetadata | None]
) -> list[Any]:
    """The metadata of eager's results, for those that were `traced`. Raises Unsupported if eager rejects the call.

    Large tensors are shrunk. The shrinking itself may cause a failure, so a failed call is retried at full size.
    """
    tensors = leaves((args, kwargs, traced), TensorMetadata)
    is_large = any(max(math.prod(metadata.shape), metadata.span) > SMALL for metadata in tensors)
    name = target.overloadpacket.__name__
    if is_large and name not in NEEDS_REAL_SIZES and "upsample_" not in name:
        try:
            found = _run(target, _small_arguments(target, args, small_lengths(tensors)), kwargs)
            return [
                want and got and got._replace(shape=want.shape, strides=_scaled_strides(want, got))
                for want, got in zip(traced, found, strict=True)
            ]
        except FATAL_ERRORS:
            raise
        except Exception:
            pass
    try:
        return [want and got for want, got in zip(traced, _run(target, args, kwargs), strict=True)]
    except FATAL_ERRORS:
        raise
    except Exception as error:
        raise Unsupported(f"eager rejects it: {first_line(error)}") from None


def _scaled_strides(large: TensorMetadata, small: TensorMetadata) -> tuple[int, ...]:
    return packed_strides(large.shape, small.order) if large.is_dense else large.strides
