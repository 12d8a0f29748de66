"""Makes Dynamo's guards on a tensor subclass, such as a quantised weight, several times cheaper.

Dynamo calls `__tensor_flatten__` twice for each such tensor on every call, which for a language model takes about as
long as a token does. But that method mostly just reads attributes. So it is traced once, and those are guarded instead.
"""

import contextlib
import copy
import functools
import inspect
import operator
import types
from typing import Any

import torch
from torch._dynamo.source import SubclassAttrListSource
from torch._guards import TracingContext
from torch.utils import _pytree as pytree

from fusewright.torch.capture.input_overlap import has_memory, is_symbolic

#: Dynamo's guard on a tensor of static sizes already covers these.
_TENSOR_METADATA = ("shape", "dtype", "device")
_MISSING, _INNER_TENSOR = object(), object()


def _recorder(x: Any, reads: dict[str, Any]) -> Any:
    """A stand-in for a tensor, which records the attributes that are read. It hides those of inner tensors."""

    class Recorder:
        def __getattribute__(self, name: str) -> Any:
            value = getattr(x, name, _MISSING)
            reads[name] = _INNER_TENSOR if torch.is_tensor(value) else value
            if value is _MISSING:
                raise AttributeError(name)
            return reads[name]

    return Recorder()


def _is_data(value: Any) -> bool:
    """Whether comparing it with a copy shows any later change."""
    parts = pytree.tree_leaves(value)
    return not any(callable(x) or torch.is_tensor(x) for x in parts) and copy.deepcopy(value) == value


def _snapshot(value: Any) -> Any:
    """A copy, unless it cannot change. A guard that finds the very same object calls no `__eq__`."""
    with contextlib.suppress(AttributeError, TypeError):
        hash(value)
        if value.__dataclass_params__.frozen:
            return value
    return copy.deepcopy(value)


def _attributes_read(x: Any) -> dict[str, Any] | None:
    """The attributes that decide what `__tensor_flatten__` gives. None if anything else might."""
    flatten = type(x).__tensor_flatten__
    if hasattr(x, "__metadata_guard__") or not inspect.isfunction(flatten):
        return None
    outside = inspect.getclosurevars(flatten)
    if outside.nonlocals or any(value is not torch for value in outside.globals.values()):
        return None
    reads: dict[str, Any] = {}
    try:
        names, metadata = flatten(_recorder(x, reads))
        # Dynamo guards the inner tensors themselves.
        guarded = {name for name in names if reads.get(name) is _INNER_TENSOR}.union(_TENSOR_METADATA)
        others = {name: value for name, value in reads.items() if name not in guarded}
        is_alike = (names, metadata) == tuple(x.__tensor_flatten__())
        return others if is_alike and all(value is _MISSING or _is_data(value) for value in others.values()) else None
    except Exception:  # it needs the real tensor
        return None


def _guard_attributes(replaced: list[Any], builder: Any, guard: Any) -> None:
    attributes = _attributes_read(builder.get(guard))
    if attributes is None:
        for original in replaced:
            original.create(builder)
        return
    manager = builder.get_guard_manager(guard)
    present = {name: _snapshot(value) for name, value in attributes.items() if value is not _MISSING}
    for name in attributes.keys() - present.keys():
        manager.add_no_hasattr_guard(name, [f"not hasattr({guard.name}, {name!r})"], guard.user_stack)
    if present:
        read = operator.attrgetter(*present)
        expected = read(types.SimpleNamespace(**present))
        manager.add_lambda_guard(lambda x: read(x) == expected, [f"{guard.name} has {present}"], guard.user_stack)


def guard_subclass_attributes() -> None:
    """Replaces the two guards of each tensor subclass of static sizes."""
    context = TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    if not shapes:
        return
    guards = context.guards_context.dynamo_guards
    on_metadata = [guard for guard in guards if guard.create_fn_name() == "TENSOR_SUBCLASS_METADATA_MATCH"]
    if not on_metadata:
        return
    on_names = {x.originating_source.base: x for x in guards if type(x.originating_source) is SubclassAttrListSource}
    tensors = (x for x in shapes.tracked_fakes or () if torch.is_tensor(x.fake))
    dynamic = {x.source for x in tensors if not has_memory(x.fake) or is_symbolic(x.fake)}
    for guard in on_metadata:
        source = guard.originating_source
        if source in on_names and source not in dynamic:
            replaced = [guard, on_names.pop(source)]
            guards.inner.difference_update(replaced)
            guards.add(source.make_guard(functools.partial(_guard_attributes, replaced)))
