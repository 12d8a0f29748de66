"""A `fw.jit` function as a custom op of PyTorch's, so that any compiler of PyTorch programs can hold it in a graph.

One op serves every function. Its first argument is the name of a `Flat`, which is random, so that a graph that
another process cached is never taken for ours. Dynamo traces `call` itself, so what that does is kept simple.
"""

from __future__ import annotations

import dataclasses
import itertools
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fusewright.api import autograd, trees
from fusewright.api.closure import Closure
from fusewright.api.flat import Flat
from fusewright.api.function import Function
from fusewright.api.tracing import Call, trace
from fusewright.api.trees import Slot
from fusewright.ir.errors import ArgumentError
from fusewright.ir.guards import BUILTINS
from fusewright.runtime.adapters import KNOWN, layout_of
from fusewright.runtime.adapters.torch import StandIn
from fusewright.runtime.overlap import Overlaps

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_PASSES_OBJECTS = torch.__version__ >= "2.13"


@dataclasses.dataclass
class _Entry:
    flat: Flat
    form: Any = None  # of the result and the new values, as the latest fake call found it


_ENTRIES: dict[str, _Entry] = {}
_NAMES: dict[Any, str] = {}


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusewright::call", mutates_args=(), schema="(str name, Tensor[] tensors, Scalar[] numbers) -> Tensor[]"
)
def _op(name: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    entry = _ENTRIES[name]
    with torch.no_grad():
        found = entry.flat.row_major(list(tensors), list(numbers))
    entry.form = trees.outline(found)
    return trees.arrays(found)


def _hint(value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return value.node.hint if value.node.hint is not None else int(value)
    return value


def _require_apart(examples: Sequence[StandIn], written: Sequence[int]) -> None:
    """The op is pure, so it would not see its own write through another argument."""
    loans = [KNOWN[StandIn].borrow(x) for x in examples]
    overlaps = Overlaps([layout_of(loan[0]) for loan in loans], written, [f"tensor {i}" for i in range(len(loans))])
    if overlaps.aliases([loan[1] for loan in loans]):
        raise ArgumentError("under torch.compile, a fw.jit function cannot write a tensor that it takes twice.")


@_op.register_fake  # type: ignore[untyped-decorator]
def _fake(name: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    """Our guards are Python, so running them on PyTorch's symbols makes them PyTorch's guards."""
    entry, device = _ENTRIES[name], tensors[0].device if tensors else torch.device("cpu")
    examples, symbols = [], BUILTINS | {f"v{position}": value for position, value in enumerate(numbers)}
    memories: dict[int, int] = {}
    for position, x in enumerate(tensors):
        shape, strides, (offset,) = (
            tuple(int(_hint(n)) for n in part) for part in (x.shape, x.stride(), [x.storage_offset()])
        )
        memory = memories.setdefault(x.untyped_storage()._cdata, position)
        examples.append(StandIn(memory, x.dtype, shape, strides, x.device, offset))
        symbols |= {f"n{position}_{axis}": length for axis, length in enumerate(x.shape)}
        symbols |= {f"s{position}_{axis}": stride for axis, stride in enumerate(x.stride())}
    hints = [(int if isinstance(x, int | torch.SymInt) else float)(_hint(x)) for x in numbers]
    traced = trace(entry.flat.row_major.__wrapped__, Call((examples, hints), {}, ()), {})
    for defined, source in traced.guards.steps:
        symbols[defined or "holds"] = eval(source, symbols)
        assert defined or symbols["holds"], source
    if any(leaf.source == "number" for leaf in trees.leaves(traced.result)):
        raise ArgumentError("under torch.compile, a fw.jit function cannot return a Python number that it computed.")
    entry.form = trees.map_leaves(lambda leaf: Slot.ARRAY if leaf.source == "output" else leaf.which, traced.result)
    _require_apart(examples, [position for position, new in enumerate(entry.form[1]) if new is not None])
    return [
        torch.empty(eval(repr(node.shape), symbols), dtype=getattr(torch, node.dtype.name), device=device)
        for node in traced.graph.outputs
    ]


def _set_up(ctx: Any, inputs: Any, output: Any) -> None:
    name, tensors, numbers = inputs
    entry = _ENTRIES[name]
    entry.flat.require_gradients([x.requires_grad for x in tensors])
    olds = [x if new is None else x.clone() for x, new in zip(tensors, entry.form[1], strict=True)]
    autograd.remember(ctx, entry.flat, olds, numbers, entry.form[0])


def _backward(context: Any, cotangents: Sequence[Any]) -> Any:
    _, wanted, numbers = context.needs_input_grad  # PyTorch takes an empty list for one of tensors
    return None, autograd.gradients(context, cotangents, wanted), [] if numbers == [] else None


_op.register_autograd(_backward, setup_context=_set_up)


def _packed(value: Any, tensors: list[Any], numbers: list[Any]) -> Any:
    """Arguments as constants, which Dynamo can pass on while it traces; their tensors and numbers go to the lists."""
    if isinstance(value, dict):
        return "dict", tuple(value), tuple(_packed(item, tensors, numbers) for item in value.values())
    if isinstance(value, tuple | list):
        return "sequence", type(value), tuple(_packed(item, tensors, numbers) for item in value)
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor", None, ()
    if isinstance(value, _NUMBERS) and not isinstance(value, bool):
        numbers.append(value)
        return "number", None, ()
    return "constant", value, ()


def _unpacked(packed: Any, tensors: Any, numbers: Any) -> Any:
    kind, detail, parts = packed
    items = [_unpacked(part, tensors, numbers) for part in parts]
    detail = getattr(_Held, detail) if kind.startswith("held ") else detail
    if kind == "dict":
        return dict(zip(detail, items, strict=True))
    if kind.endswith("sequence"):
        return detail(*items) if hasattr(detail, "_fields") else list(items) if detail is list else tuple(items)
    return detail if kind.endswith("constant") else next(tensors if kind == "tensor" else numbers)


class _Held:
    """Only literals can be results of a function that Dynamo takes for constant. It finds other objects here."""


def _literal(value: Any) -> Any:
    """A result's form, packed as arguments are."""
    children = trees.items(value)
    parts = tuple(_literal(child) for _, child in children or ())
    if value is Slot.ARRAY:
        return "tensor", None, ()
    if isinstance(value, dict):
        return "dict", tuple(value), parts
    held = value if children is None else type(value)
    setattr(_Held, name := f"object{id(held)}", held)
    return "held constant" if children is None else "held sequence", name, parts


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(identity: str, packed: Any, *static: Any) -> Any:
    """The call's name, the paths to its closure's tensors, and those to its constants with their values."""
    function, key = Function._by_identity[identity], (identity, packed, *map(trees.static_key, static))
    name = _NAMES.get(key)
    if name is None or _ENTRIES[name].flat.closure.arrays() is None:
        given, values = _unpacked(packed, itertools.repeat(Slot.ARRAY), itertools.repeat(Slot.NUMBER)), iter(static)
        given = {place: next(values) if place in function._static else value for place, value in given.items()}
        args = tuple(value for place, value in given.items() if isinstance(place, int))
        call = function._call_of(args, {place: value for place, value in given.items() if isinstance(place, str)})
        closure = Closure([function.__wrapped__, *static], lambda array: array)
        name = _NAMES[key] = f"{getattr(function, '__name__', 'function')}-{uuid.uuid4().hex}"
        _ENTRIES[name] = _Entry(Flat(function, call, closure, (), {}))
    return name, *_ENTRIES[name].flat.closure.paths()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _form(name: str) -> Any:
    return _literal(_ENTRIES[name].form)


def _followed(value: Any, path: Any) -> Any:
    for kind, key in path:
        value = getattr(value, key) if kind == "attribute" else value[key]
    return value


def _fixed(value: Any) -> Any:
    return guard_scalar(value) if isinstance(value, _NUMBERS) else value


@torch.compiler.disable(reason="Dynamo passes on static objects, such as a method's, from torch 2.13 on.")  # type: ignore[untyped-decorator]
def _outside_the_graph(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(enumerate(args)) | kwargs
    static = [_fixed(value) for place, value in given.items() if place in function._static]
    are_plain = all(value is None or isinstance(value, (*_NUMBERS, str, tuple)) for value in static)
    if not (are_plain or _PASSES_OBJECTS) and torch.compiler.is_dynamo_compiling():
        return _outside_the_graph(function, args, kwargs)
    tensors: list[Any] = []
    numbers: list[Any] = []
    packed = _packed({place: None if place in function._static else x for place, x in given.items()}, tensors, numbers)
    name, outside, constants = _register(function._identity, packed, *static)
    roots = [function.__wrapped__, *static]
    tensors += [_followed(roots, path) for path in outside]
    for path, value in constants:  # reading them makes Dynamo guard them
        if _fixed(_followed(roots, path)) != value:
            raise ArgumentError("a value that a fw.jit function reads from outside was changed under torch.compile.")
    made = torch.ops.fusewright.call(name, tensors, numbers)
    result, news = _unpacked(_form(name), iter(made), None)
    for old, new in zip(tensors, news, strict=True):
        if new is not None:
            old.copy_(new)
    return result
