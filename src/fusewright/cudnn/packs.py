"""Variant packs: finding each tensor's array, and checking that the array fits the tensor."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.cudnn.datatypes import _declared_type
from fusewright.cudnn.description import TensorAttributes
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
#: The function that gives a value's tensor view, for each exact type seen so far.
VIEW_GETTERS = BoundedCache[type, Callable[[Any], TensorView]]()
#: The frameworks' dtypes that the API has and our arrays lack. Their arrays are read as bytes.
_CODED = data_type.FP8_E8M0, data_type.FP4_E2M1


def _address(value: Any) -> TensorView:
    address = operator.index(value)
    return (ADDRESS, address % VECTOR_BYTES), address, value, None


def _view_getter(value: Any, what: object) -> Callable[[Any], TensorView]:
    """A function that gives the tensor view of values of this type. A tensor that requires grad is detached."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return _address
    if (adapter := adapter_for(value)) is None:
        raise GraphError(f"{what} needs an array or an address, got {type(value).__name__}.")
    borrow = adapter.borrow
    return (lambda x: borrow(x.detach() if x.requires_grad else x)) if hasattr(value, "requires_grad") else borrow


def view_of(value: Any, what: object) -> TensorView:
    getter = VIEW_GETTERS.get(type(value)) or VIEW_GETTERS.store(type(value), _view_getter(value, what))
    try:
        return getter(value)
    except FusewrightError as error:
        raise GraphError(f"the array for {what} cannot be used: {error}") from None


def recogniser(values: Sequence[Any]) -> Recogniser:
    adapter = adapter_for(values[0]) if values and all(type(value) in VIEW_GETTERS for value in values) else None
    return adapter.recogniser(values) if adapter else recognise_none


def described(value: Any, what: object) -> tuple[Layout, data_type | str]:
    """An array's layout, and its data type. For a dtype that our arrays lack, the layout's elements are bytes."""
    key, name = view_of(value, what)[0], dt.dtype_name(getattr(value, "dtype", None))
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


class Declaration(NamedTuple):
    """What a graph expects of one array in a pack."""

    position: int  # of its tensor in the graph
    attrs: TensorAttributes
    declared: data_type
    layout: Layout
    is_written: bool

    def attributes_from(self, got: Layout) -> dict[str, Any]:
        """The attributes of the tensor that only its array can tell."""
        _, attrs, declared, want, is_written = self
        if attrs.ragged_offset is not None:
            row = want._replace(shape=(1, *want.shape[1:])).span[1]
            return {"tokens": max(1, (got.span[1] - row) // (want.strides[0] * want.dtype.itemsize) + 1)}
        is_packed_otherwise = (got.dtype is dt.bool_) != (want.dtype is dt.bool_)
        if declared is data_type.BOOLEAN and not attrs.is_pass_by_value and is_packed_otherwise:
            return {"in_bits": got.dtype is not dt.bool_ and got.span[1] < want.span[1]}
        if (want.dtype, got.dtype, math.prod(want.shape), is_written) == (dt.int64, dt.int32, 1, False):
            return {"data_type": data_type.INT32}  # as Lightning Thunder passes its seeds
        return {}

    def mismatch(self, got: Layout, held: data_type | str, device: Device) -> str | None:
        """Why an array does not fit, or None. It must be the declared view, or dense memory that holds it."""
        _, attrs, declared, want, is_written = self
        if got.device != device:
            return f"is on {got.device}, and must be on {device}"
        holds_bytes = held is data_type.UINT8 or (held is data_type.INT8 and FORMATS[declared].code)
        is_plain = isinstance(held, data_type) and FORMATS[held][:2] == FORMATS[declared][:2]
        if not is_plain and not (holds_bytes and want.dtype.bits == 8):
            dtype = held if held in _CODED or isinstance(held, str) else got.dtype
            return f"holds {dtype}, and was declared {declared.name}"
        if got.negated or (is_written and not got.writable):
            return "is lazily negated" if got.negated else "is read-only"
        if got.walk == want.walk or 0 in want.shape:
            return None
        is_ragged = attrs.ragged_offset is not None
        is_view = is_ragged and {step for _, step in got.walk} <= {*want.strides, *(attrs.stride or ())}
        if not is_view and ((got.shape == want.shape and not is_ragged) or not is_dense(got)):
            return f"has shape {got.shape} and strides {got.strides}, and was declared {want.shape} and {want.strides}"
        fits = want.span[0] >= 0 and want.span[1] <= got.span[1]
        return None if fits else f"has {got.span[1]} bytes, and needs {want.span[1]}"


class Keys:
    """Resolves a pack's keys, which are tensors, uids or names. Another graph's tensor is looked up by its uid."""

    def __init__(self, positions: Mapping[tensor, int], tensors: Sequence[TensorAttributes]) -> None:
        self._positions, self.tensors = dict(positions), tensors

    @functools.cached_property
    def by_uid(self) -> dict[int | None, int]:
        return {attrs.uid: position for position, attrs in enumerate(self.tensors)}

    def find(self, key: Any, wanted: Mapping[int, Any]) -> int | None:
        if isinstance(key, tensor):
            return self._positions.get(key, None if key._attrs.uid is None else self.by_uid.get(key.get_uid()))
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
