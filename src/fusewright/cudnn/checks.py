"""The checks that need only a graph's description. They run before it is translated."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.cudnn.arguments import shown
from fusewright.cudnn.description import Declared, Description, Link, TensorAttributes
from fusewright.cudnn.enums import data_type, tensor_reordering
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.ir.limits import MOST_AXES, MOST_OPS

#: Far above real use, and low enough that no address overflows.
_MOST_ELEMENTS = 2**48
_MOST_TENSORS = 4 * MOST_OPS


def data_type_of(description: Description, tensor: int) -> Declared:
    attrs, defaults = description.tensors[tensor], description.defaults
    if attrs.data_type is not data_type.NOT_SET:
        return attrs.data_type
    return defaults.intermediate if attrs.is_virtual else defaults.io


def _unsupported(description: Description, tensor: int, may_be_scales: bool) -> str | None:
    attrs = description.tensors[tensor]
    if isinstance(declared := data_type_of(description, tensor), str):
        return f"{attrs} has dtype {declared}, which is no cudnn.data_type. Convert it to one."
    if attrs.ragged_offset is not None and description.tensors[attrs.ragged_offset].ragged_offset is not None:
        return f"{attrs} has ragged offsets that are ragged themselves. Give it plain ones."
    is_tiled_scale = may_be_scales and attrs.reordering is tensor_reordering.F8_128x4
    if attrs.reordering is not tensor_reordering.NONE and not is_tiled_scale:
        return f"{attrs} has reordering {attrs.reordering.name}. Only F8_128x4 is known, for the scales of blocks."
    return None


def _refuse_unsupported(description: Description) -> None:
    for op in description.nodes:
        compute = op.computes_in(description.defaults)
        if isinstance(compute, str):
            raise cudnnGraphNotSupportedError(f"{op}: its compute type {compute} is no cudnn.data_type. Choose one.")
        used = [(ref.index, isinstance(ref, Link)) for ref in op.operands]
        used += ((tensor, op.kind == "block_scale_quantize") for tensor in op.outputs if tensor is not None)
        used += [(at, False) for tensor, _ in used if (at := description.tensors[tensor].ragged_offset) is not None]
        for tensor, may_be_scales in used:
            if reason := _unsupported(description, tensor, may_be_scales):
                raise cudnnGraphNotSupportedError(f"{op}: {reason}")


def _require_consistent(attrs: TensorAttributes) -> None:
    dim, stride = attrs.dim or (), attrs.stride or ()
    if (attrs.dim is not None and attrs.stride is not None and len(dim) != len(stride)) or min(dim, default=0) < 0:
        raise GraphError(
            f"{attrs} has dim {list(dim)} and stride {list(stride)}; it needs a length and a stride for each axis."
        )
    if attrs.is_virtual and attrs.is_pass_by_value:
        raise GraphError(f"{attrs} is both virtual and passed by value. Choose one.")
    multiplier = attrs.ragged_offset_multiplier
    if not 1 <= multiplier <= _MOST_ELEMENTS:
        raise GraphError(f"{attrs} has ragged offset multiplier {multiplier}. Give it one in [1, {_MOST_ELEMENTS}].")
    if multiplier != 1 and attrs.ragged_offset is None:
        raise GraphError(
            f"{attrs} has ragged offset multiplier {multiplier}, and no offsets. Call set_ragged_offset()."
        )
    require_bounded(attrs, dim, stride)


def require_bounded(attrs: TensorAttributes, dim: Sequence[int], stride: Sequence[int]) -> None:
    if (rank := max(len(dim), len(stride))) > MOST_AXES:
        raise cudnnGraphNotSupportedError(f"{attrs} needs {rank} axes, which exceeds {MOST_AXES}. Merge some.")
    size = math.prod(max(length, 1) for length in dim)
    reach = sum(abs(step) * max(length - 1, 1) for length, step in zip(dim, stride, strict=False))
    if max(size, reach) > _MOST_ELEMENTS:
        raise cudnnGraphNotSupportedError(
            f"{attrs} has dim {shown(list(dim))} and stride {shown(list(stride))}, which exceeds {_MOST_ELEMENTS} "
            "elements. Work on it in parts."
        )


def require_counts(nodes: int = 0, tensors: int = 0) -> None:
    for count, most, what in ((nodes, MOST_OPS, "nodes"), (tensors, _MOST_TENSORS, "tensors")):
        if count > most:
            raise cudnnGraphNotSupportedError(
                f"the graph would have {count} {what}, which exceeds {most}. Split it into several graphs."
            )


def check(description: Description) -> None:
    """Reports unsupported nodes first, since the tensors that they produce may be incomplete."""
    _refuse_unsupported(description)
    for attrs in description.tensors:
        _require_consistent(attrs)


def require_unique_uids(description: Description) -> None:
    owners: dict[int, TensorAttributes] = {}
    for attrs in description.tensors:
        if attrs.uid in owners:
            raise GraphError(f"{owners[attrs.uid]} and {attrs} have the same uid. Give each its own.")
        if attrs.uid is not None:
            owners[attrs.uid] = attrs
