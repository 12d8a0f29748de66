"""A `fw.jit` function as a custom op of PyTorch's, so that any compiler of PyTorch programs can hold it in a graph.

One op serves every function. The function is traced once, while PyTorch traces the caller, and the op's first argument
names that recording. The name is random, so that a graph that another process cached is never taken for ours. Dynamo
traces `call` itself, so what that does is kept simple.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.api import autograd, invoking, trees
from fusewright.api.flat import Flat
from fusewright.api.outside.reads import Path, Reads
from fusewright.api.outside.sandbox import Unguardable
from fusewright.api.recorder import Recorder
from fusewright.api.traceable import Traceable
from fusewright.api.tracing import borrowed, layout_symbols, layouts_of, pointers_of
from fusewright.ir import host
from fusewright.ir.dtypes import DType, as_dtype
from fusewright.ir.errors import ArgumentError
from fusewright.ir.nodes import Node
from fusewright.ops.number import Number
from fusewright.runtime.adapters.torch import StandIn
from fusewright.runtime.overlap import Overlaps

try:
    from torch._dynamo.comptime import comptime
    from torch.fx.experimental.symbolic_shapes import guard_scalar
except ImportError:  # these are private to PyTorch; without them a call breaks the graph
    comptime = guard_scalar = None

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
#: Whether Dynamo can pass any object, and not only literals, to an `assume_constant_result` function.
_PASSES_OBJECTS = torch.__version__ >= "2.13"

#: By name, each recording with what it read from outside, and its static arguments.
_ENTRIES: dict[str, tuple[Flat, Reads, Sequence[Any]]] = {}
#: The fake tensors and numbers of the call that is being traced, on their way to `_register`.
_examples = threading.local()


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusewright::call",
    mutates_args=(),
    schema="(str name, Tensor[] tensors, Scalar[] numbers, bool[] wanted) -> Tensor[]",
)
def _op(name: str, tensors: Sequence[Any], numbers: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """The arrays that the call makes, then the residuals for the gradients of the wanted tensors."""
    flat, reads, statics = _ENTRIES[name]
    if reads.check(statics, settings=False) is None:  # Dynamo guards those itself
        raise ArgumentError(
            "a value that a fw.jit function reads from outside has changed, and torch.compile did not notice. "
            "Call torch.compiler.reset(), or pass that value as an argument."
        )
    with torch.no_grad():
        return trees.arrays(flat.row_major(list(tensors), list(numbers), tuple(wanted), False))


def _hint(value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return value.node.hint if value.node.hint is not None else int(value)
    return value


def _require_apart(examples: Sequence[StandIn], written: Sequence[int]) -> None:
    """Refuses aliases of written tensors. The op is pure, so it would not see its write through another argument."""
    tensor_views = borrowed(examples)
    overlaps = Overlaps(layouts_of(tensor_views), written, [f"tensor {i}" for i in range(len(examples))])
    if overlaps.aliases(pointers_of(tensor_views)):
        raise ArgumentError("under torch.compile, a fw.jit function cannot write a tensor that it takes twice.")


class _Examples:
    """Makes plain examples of fake tensors and of symbolic numbers, without guarding on their sizes."""

    def __init__(self) -> None:
        self._memories: dict[int, int] = {}

    def __call__(self, x: Any) -> Any:
        if isinstance(x, _NUMBERS):
            return (int if isinstance(x, int | torch.SymInt) else float)(_hint(x))
        if not isinstance(x, torch.Tensor):
            return x
        shape, strides = (tuple(int(_hint(n)) for n in part) for part in (x.shape, x.stride()))
        memory = self._memories.setdefault(x.untyped_storage()._cdata, len(self._memories))
        return StandIn(memory, x.dtype, shape, strides, x.device, int(_hint(x.storage_offset())))


@_op.register_fake  # type: ignore[untyped-decorator]
def _fake(name: str, tensors: Sequence[Any], numbers: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """Evaluating our guards on PyTorch's symbolic sizes makes them PyTorch's guards too."""
    flat, device = _ENTRIES[name][0], tensors[0].device if tensors else torch.device("cpu")
    symbols = {f"v{position}": value for position, value in enumerate(numbers)}
    for position, x in enumerate(tensors):
        symbols |= layout_symbols(position, x.shape, x.stride())
    guards = flat.recording.trace.guards
    known, broken = guards.relaxed(without_strides=True).given(symbols)
    assert not broken, broken
    written = [position for position, new in enumerate(flat.recording.lasts) if new is not None]
    _require_apart(list(map(_Examples(), tensors)), written)
    nodes = [*flat.made, *flat.residuals(tuple(wanted))]
    shapes = ([host.evaluate(guards.resolve(x), known.hints) for x in node.shape] for node in nodes)
    pairs = zip(shapes, nodes, strict=True)
    return [torch.empty(shape, dtype=getattr(torch, node.dtype.name), device=device) for shape, node in pairs]


def _set_up(ctx: Any, inputs: Any, output: Any) -> None:
    name, tensors, numbers, expected = inputs
    flat, wanted = _ENTRIES[name][0], tuple(x.requires_grad for x in tensors)
    flat.require_gradients(wanted)
    olds = [x if new is None else x.clone() for x, new in zip(tensors, flat.recording.lasts, strict=True)]
    autograd.remember(ctx, flat, olds, numbers, output[len(flat.made) :] if tuple(expected) == wanted else ())
    autograd.mark_constants(ctx, flat, wanted, output)


def _backward(context: Any, cotangents: Sequence[Any]) -> Any:
    _, wanted, *others = context.needs_input_grad  # PyTorch takes an empty list for one of tensors
    return None, autograd.gradients(context, cotangents, wanted), *([] if other == [] else None for other in others)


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
    if isinstance(value, DType):  # Dynamo cannot pass on a frozen dataclass
        return "dtype", value.name, ()
    return "constant", value, ()


def _unpacked(packed: Any, tensors: Any, numbers: Any) -> Any:
    kind, detail, parts = packed
    items = [_unpacked(part, tensors, numbers) for part in parts]
    detail = getattr(_Held, detail) if kind.startswith("held ") else detail
    if kind == "dtype":
        return as_dtype(detail)
    if kind == "dict":
        return dict(zip(detail, items, strict=True))
    if kind.endswith("sequence"):
        return detail(*items) if hasattr(detail, "_fields") else list(items) if detail is list else tuple(items)
    return detail if kind.endswith("constant") else next(tensors if kind == "tensor" else numbers)


class _Held:
    """An `assume_constant_result` function can return only literals, so Dynamo reads other objects from here."""


def _hold(value: Any) -> str:
    setattr(_Held, name := f"object{id(value)}", value)
    return name


def _literal(value: Any) -> Any:
    """A recorded result, packed as arguments are."""
    children = trees.items(value)
    parts = tuple(_literal(child) for _, child in children or ())
    if isinstance(value, Node):
        return "tensor", None, ()
    if isinstance(value, Number):
        raise Unguardable("it returns a Python number that it computed")
    if isinstance(value, dict):
        return "dict", tuple(value), parts
    return ("held constant", _hold(value), parts) if children is None else ("held sequence", _hold(type(value)), parts)


def _with_root(path: Path, reads: Reads) -> Path:
    """The first step says where Dynamo finds the root: among the static arguments, or in `_Held`."""
    (_, position), *steps = path
    return ("static", position) if position < reads.statics else ("held", _hold(reads.roots[position])), *steps


def _array_paths(reads: Reads) -> tuple[Path, ...]:
    paths: list[Path] = []
    for position, source in enumerate(reads.arrays):
        if position in reads.held:
            paths.append((("held", _hold(torch.as_tensor(reads.held[position]))),))
        elif source.path:
            paths.append(_with_root(source.path, reads))
        else:
            raise Unguardable(f"Dynamo cannot follow the way to `{source.text}`")
    return tuple(paths)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(identity: str, packed: Any, *static: Any) -> Any:
    """Traces the function. Returns what `call` needs to put it in a graph, or else the reason why it cannot."""
    function, example = Traceable._by_identity[identity], _Examples()
    tensors, numbers = (map(example, values) for values in vars(_examples).pop("values"))
    given, statics = _unpacked(packed, tensors, numbers), iter(static)
    given = {place: next(statics) if place in function._static else value for place, value in given.items()}
    args = tuple(value for place, value in given.items() if isinstance(place, int))
    kwargs = {place: value for place, value in given.items() if isinstance(place, str)}
    call = function._call_of(args, kwargs)

    def recorder() -> Recorder:
        made = function._recorder(call, {}, lifts=False)
        made.example_of = example
        return made

    try:
        traced = invoking.in_sandbox(function.__wrapped__, call, recorder)
        reads, flat = traced.reads, Flat(function, call.mapped(trees.slot), traced)
        form, arrays = _literal((flat.recording.result, flat.recording.lasts)), _array_paths(reads)
    except Unguardable as failure:
        return failure.reason
    name = f"{getattr(function, '__name__', 'function')}-{uuid.uuid4().hex}"
    _ENTRIES[name] = flat, reads, static
    values = tuple((_with_root(path, reads), _hold(x) if callable(x) else x, callable(x)) for path, x in reads.values)
    return name, form, arrays, values, tuple(flat.recording.unrecorded), traced.absent


def _offer_fakes(context: Any) -> None:
    proxies = (context.get_local(name).as_proxy() for name in ("tensors", "numbers"))
    _examples.values = [[x.node.meta["example_value"] if hasattr(x, "node") else x for x in xs] for xs in proxies]


def _followed(statics: Any, path: Any) -> Any:
    value = statics[path[0][1]] if path[0][0] == "static" else getattr(_Held, path[0][1])
    for kind, key in path[1:]:
        value = getattr(value, key) if kind == "attribute" else len(value) if kind == "len" else value[key]
    return value


def _fixed(value: Any) -> Any:
    return guard_scalar(value) if guard_scalar and isinstance(value, _NUMBERS) else value


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="This fw.jit function must run its Python on every call, as print(function.plan(...)) explains; or it has "
    "a static object, such as a method's, which Dynamo passes on from torch 2.13."
)
def _outside_the_graph(function: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def call(function: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given, is_dynamo = dict(enumerate(args)) | kwargs, torch.compiler.is_dynamo_compiling()
    if comptime is None and is_dynamo:
        return _outside_the_graph(function, args, kwargs)
    static = [_fixed(value) for place, value in given.items() if place in function._static]
    are_plain = all(value is None or isinstance(value, (*_NUMBERS, str, tuple)) for value in static)
    if not (are_plain or _PASSES_OBJECTS) and is_dynamo:
        return _outside_the_graph(function, args, kwargs)
    tensors: list[Any] = []
    numbers: list[Any] = []
    packed = _packed({place: None if place in function._static else x for place, x in given.items()}, tensors, numbers)
    if is_dynamo:
        comptime(_offer_fakes)
    else:
        _examples.values = tensors, numbers
    registered = _register(function._identity, packed, *static)
    if not isinstance(registered, str):
        name, form, outside, values, unrecorded, absent = registered
        tensors += [torch.as_tensor(_followed(static, path)) for path in outside]
        for position, attribute in absent:  # fake tensors have none of the user's attributes
            if hasattr(tensors[position], attribute):
                registered = f"it reads an array's own attribute `{attribute}`"
    if isinstance(registered, str):
        if is_dynamo:
            return _outside_the_graph(function, args, kwargs)
        raise ArgumentError(f"this fw.jit function cannot be put in a PyTorch graph: {registered}.")
    for path, value, is_held in values:  # reading them makes Dynamo guard them
        found = _followed(static, path)
        if found is not getattr(_Held, value) if is_held else _fixed(found) != value:
            raise ArgumentError("a value that a fw.jit function reads from outside was changed under torch.compile.")
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in tensors]
    result, news = _unpacked(form, iter(torch.ops.fusewright.call(name, tensors, numbers, wanted)), None)
    autograd.write(tensors, news, unrecorded)
    return result
