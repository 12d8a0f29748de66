"""Specialization packs: finding each tensor's array, and whether that is memory which the tensor can have."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.cudnn.datatypes import _declared_type
from fusewright.cudnn.description import Facts
from fusewright.cudnn.enums import data_type
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.formats import FORMATS
from fusewright.cudnn.tensors import tensor
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import FusewrightError
from fusewright.runtime.adapters import TensorView, adapter_for, layout_of
from fusewright.runtime.adapters.base import Recogniser, recognise_none
from fusewright.runtime.memory import Device, Layout
from fusewright.system.bounded import BoundedCache

#: The first part of the key of a bare address.
ADDRESS = "address"
#: By exact type, for the types seen so far.
LENDERS = BoundedCache[type, Callable[[Any], TensorView]]()
#: The frameworks' dtypes that the API has and our arrays lack. They are bytes to us.
_CODED = data_type.FP8_E8M0, data_type.FP4_E2M1


def _address(value: Any) -> TensorView:
    address = operator.index(value)
    return (ADDRESS, address % VECTOR_BYTES), address, value, None


def _lender(value: Any, what: object) -> Callable[[Any], TensorView]:
    """Graphs see only memory, so a tensor that requires grad is welcome."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return _address
    if (adapter := adapter_for(value)) is None:
        raise GraphError(f"{what} needs an array or an address, got {type(value).__name__}.")
    borrow = adapter.borrow
    return (lambda x: borrow(x.detach() if x.requires_grad else x)) if hasattr(value, "requires_grad") else borrow


def lend(value: Any, what: object) -> TensorView:
    lender = LENDERS.get(type(value)) or LENDERS.store(type(value), _lender(value, what))
    try:
        return lender(value)
    except FusewrightError as error:
        raise GraphError(f"the array for {what} cannot be used: {error}") from None


def recogniser(values: Sequence[Any]) -> Recogniser:
    adapter = adapter_for(values[0]) if values and all(type(value) in LENDERS for value in values) else None
    return adapter.recogniser(values) if adapter else recognise_none


def described(value: Any, what: object) -> tuple[Layout, data_type | str]:
    """An array's layout, and its data type. For a dtype that our arrays lack, the layout's elements are bytes."""
    key, name = lend(value, what)[0], dt.dtype_name(getattr(value, "dtype", None))
    if key[0] == ADDRESS:
        raise GraphError(f"{what} needs an array, got {type(value).__name__}.")
    try:
        if name is None or name in dt.DTYPES:
            return (layout := layout_of(key)), _declared_type(layout.dtype)
        return key[0].in_bytes(key), _declared_type(value.dtype)
    except FusewrightError as error:
        raise GraphError(f"the array for {what} cannot be used: {error}") from None


def is_dense(layout: Layout) -> bool:
    return layout.span == (0, math.prod(layout.shape) * layout.dtype.itemsize) and not layout.overlaps_itself


def adaptation(facts: Facts, declared: data_type, want: Layout, got: Layout, written: bool) -> dict[str, Any]:
    """The facts about a tensor that only its array can tell."""
    if facts.ragged_offset is not None:
        row = want._replace(shape=(1, *want.shape[1:])).span[1]
        return {"tokens": max(1, (got.span[1] - row) // (want.strides[0] * want.dtype.itemsize) + 1)}
    if (
        declared is data_type.BOOLEAN
        and not facts.is_pass_by_value
        and (got.dtype is dt.bool_) != (want.dtype is dt.bool_)
    ):
        return {"in_bits": got.dtype is not dt.bool_ and got.span[1] < want.span[1]}
    if (want.dtype, got.dtype, math.prod(want.shape), written) == (dt.int64, dt.int32, 1, False):
        return {"data_type": data_type.INT32}  # as Lightning Thunder passes its seeds
    return {}


def misfit(
    facts: Facts, declared: data_type, want: Layout, got: Layout, held: data_type | str, device: Device, written: bool
) -> str | None:
    """Only an array's address is used, so it must be the declared view or plain memory that holds it."""
    if got.device != device:
        return f"is on {got.device}, and must be on {device}"
    is_bytes = want.dtype.bits == 8 and (held is data_type.UINT8 or (held is data_type.INT8 and FORMATS[declared].code))
    is_plain = isinstance(held, data_type) and FORMATS[held][:2] == FORMATS[declared][:2]
    if not is_plain and not is_bytes:
        return (
            f"holds {held if held in _CODED or isinstance(held, str) else got.dtype}, and was declared {declared.name}"
        )
    if got.negated or (written and not got.writable):
        return "is lazily negated" if got.negated else "is read-only"
    if got.walk == want.walk or 0 in want.shape:
        return None
    is_ragged = facts.ragged_offset is not None
    is_view = is_ragged and {step for _, step in got.walk} <= {*want.strides, *(facts.stride or ())}
    if not is_view and ((got.shape == want.shape and not is_ragged) or not is_dense(got)):
        return f"has shape {got.shape} and strides {got.strides}, and was declared {want.shape} and {want.strides}"
    return (
        None
        if want.span[0] >= 0 and want.span[1] <= got.span[1]
        else f"has {got.span[1]} bytes, and needs {want.span[1]}"
    )


class Keys:
    """A pack's keys are tensors, uids or names. Another graph's tensor stands for its uid."""

    def __init__(self, positions: Mapping[tensor, int], tensors: Sequence[Facts]) -> None:
        self._positions, self.tensors = dict(positions), tensors

    @functools.cached_property
    def by_uid(self) -> dict[int | None, int]:
        return {facts.uid: position for position, facts in enumerate(self.tensors)}

    def find(self, key: Any, wanted: Mapping[int, Any]) -> int | None:
        if isinstance(key, tensor):
            return self._positions.get(key, None if key._facts.uid is None else self.by_uid.get(key.get_uid()))
        if isinstance(key, str):
            named = [position for position in wanted if self.tensors[position].name == key]
            if len(named) > 1:
                raise GraphError(
                    f"several tensors are named {key!r}. Use the tensors or their uids as the pack's keys."
                )
            return next(iter(named), None)
        if key is not None and not hasattr(key, "__index__"):
            raise GraphError(f"a pack's keys are tensors, uids or names; got {key!r}.")
        return None if key is None else self.by_uid.get(operator.index(key))
