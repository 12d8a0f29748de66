"""What can be refused from a description alone, before it is translated."""

from __future__ import annotations

import math

from fusewright.cudnn.description import Declared, Description, Facts, Ref
from fusewright.cudnn.enums import data_type, tensor_reordering
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError

#: Far above real use, and low enough that no address overflows.
_MOST_AXES, _MOST_ELEMENTS = 32, 2**48


def data_type_of(description: Description, tensor: int) -> Declared:
    facts, defaults = description.tensors[tensor], description.defaults
    if facts.data_type is not data_type.NOT_SET:
        return facts.data_type
    return defaults.intermediate if facts.is_virtual else defaults.io


def _unsupported(description: Description, tensor: int, takes_scales: bool) -> str | None:
    facts = description.tensors[tensor]
    if isinstance(declared := data_type_of(description, tensor), str):
        return f"{facts} has dtype {declared}, which is no cudnn.data_type. Convert it to one."
    if facts.reordering not in (tensor_reordering.NONE, *[tensor_reordering.F8_128x4] * takes_scales):
        return f"{facts} has reordering {facts.reordering.name}. Only F8_128x4 is known, for the scales of blocks."
    return None


def _refuse_unsupported(description: Description) -> None:
    for step in description.nodes:
        compute = step.computes_in(description.defaults)
        reasons = [f"its compute type {compute} is no cudnn.data_type. Choose one."] if isinstance(compute, str) else []
        used = [(ref.index, type(ref) is not Ref) for ref in step.operands]
        used += ((tensor, step.kind == "block_scale_quantize") for tensor in step.outputs if tensor is not None)
        used += [(at, False) for tensor, _ in used if (at := description.tensors[tensor].ragged_offset) is not None]
        for reason in filter(None, (*reasons, *(_unsupported(description, *item) for item in used))):
            raise cudnnGraphNotSupportedError(f"{step}: {reason}")


def _require_sane(facts: Facts) -> None:
    dim, stride = facts.dim or (), facts.stride or ()
    if (facts.dim is not None and facts.stride is not None and len(dim) != len(stride)) or min(dim, default=0) < 0:
        raise GraphError(
            f"{facts} has dim {list(dim)} and stride {list(stride)}; it needs a length and a stride for each axis."
        )
    if facts.is_virtual and facts.is_pass_by_value:
        raise GraphError(f"{facts} is both virtual and passed by value. Choose one.")
    require_bounded(facts, dim, stride)


def require_bounded(facts: Facts, dim: tuple[int, ...], stride: tuple[int, ...]) -> None:
    size = math.prod(max(length, 1) for length in dim)
    reach = sum(abs(step) * (length - 1) for length, step in zip(dim, stride, strict=False))
    if max(len(dim), len(stride)) > _MOST_AXES or max(size, reach) > _MOST_ELEMENTS:
        raise cudnnGraphNotSupportedError(f"{facts} exceeds {_MOST_AXES} dimensions, or {_MOST_ELEMENTS} elements.")


def check(description: Description) -> None:
    """What is not supported comes first, since the tensors that follow from it may well be incomplete."""
    _refuse_unsupported(description)
    for facts in description.tensors:
        _require_sane(facts)


def require_own_uids(description: Description) -> None:
    owners: dict[int, Facts] = {}
    for facts in description.tensors:
        if facts.uid in owners:
            raise GraphError(f"{owners[facts.uid]} and {facts} have the same uid. Give each its own.")
        if facts.uid is not None:
            owners[facts.uid] = facts
