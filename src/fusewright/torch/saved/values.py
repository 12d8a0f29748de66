"""PyTorch's values in the encoding of the disk cache: ops, constants, fake tensors, FX graphs, and our host code.

Ops and functions are saved by name, and only those whose names mean the same in every process.
"""

import dataclasses
import functools
import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from fusewright.plan.saved import cached
from fusewright.plan.saved.bounds import identifier, require
from fusewright.plan.saved.cached import Unstorable
from fusewright.torch import formulas
from fusewright.torch.eager_validation import real_execution
from fusewright.torch.metadata import SYMBOLIC
from fusewright.torch.runtime.host_code import HostCode
from fusewright.torch.saved import symbols

#: The higher-order ops that refer to nothing but their arguments. Those for Triton kernels index a process's table.
HIGHER_ORDER_OPS = frozenset({
    "associative_scan", "auto_functionalized", "auto_functionalized_v2", "autograd_function_apply", "cond",
    "flex_attention", "flex_attention_backward", "invoke_subgraph", "map_impl", "out_dtype", "run_and_save_rng_state",
    "run_with_rng_state", "scan", "tag_activation_checkpoint", "while_loop", "while_loop_stack_output",
})  # fmt: skip
#: The modules whose functions an ATen graph may call, beside those of `fusewright.torch`.
_MODULES = ("_operator", "math", "torch", "torch._prims_common", "torch.fx.experimental.symbolic_shapes")
_BUILTINS = ("abs", "max", "min", "pow", "round")
#: A larger constant would make an entry slow to write and to read.
_MOST_CONSTANT_BYTES = 1 << 22
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_PLAIN_META = (bool, int, str)


@dataclasses.dataclass(frozen=True)
class _Position:
    """A node among the arguments of a later one."""

    index: int


def _is_allowed(module: str, name: str) -> bool:
    if module == "builtins":
        return name in _BUILTINS
    if module == "torch":
        return name.lstrip("_").startswith("sym_")
    return module in _MODULES or module.startswith("fusewright.torch.")


def _function(parts: Sequence[str]) -> Any:
    module, name = parts
    require(_is_allowed(module, name), f"{module}.{name} is not a function that graphs call")
    return getattr(importlib.import_module(module), name)


def _meta(node: fx.Node) -> dict[str, Any]:
    """What our passes may read. A line of the user's source is left out, since it may have moved by then."""
    kept = {
        key: value
        for key, value in node.meta.items()
        if key == "val" or key.startswith("fusewright") or (type(value) in _PLAIN_META and "stack" not in key)
    }
    if node.meta.get("unbacked_bindings"):
        kept["unbacked_bindings"] = True  # passes ask only whether there are any
    if stack := node.meta.get("source_fn_stack"):
        _, source = stack[-1]
        name = str(getattr(source, "__name__", source))
        if name.partition(".")[0].endswith("_"):  # passes ask only whether the call was in place
            kept["source_fn_stack"] = ((None, name),)
    return kept


def attributes_of(module: torch.nn.Module, graph: fx.Graph) -> dict[str, Any]:
    """The constants and subgraphs that the graph takes from its module."""
    return {node.target: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}


class _Encoder(cached.Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, int] = {}
        self._declared: set[Any] = set()
        self._equal: dict[Any, Any] = {}  # the rows of values that are equal and not identical

    def _other(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Position:
            return {"node": value.index}
        if kind is FakeTensor:
            return self._row(value, "fake", self._fake(value))
        if kind is torch.device:
            if value not in self._equal:
                self._equal[value] = self._row(value, "device", str(value))
            return self._equal[value]
        if kind in SYMBOLIC:
            if (key := (kind, value.node.expr)) not in self._equal:
                self._equal[key] = self._row(value, "symbolic", self._symbolic(value))
            return self._equal[key]
        if kind in (str, float) or isinstance(value, list):
            return super()._other(value)
        if isinstance(value, dict):
            return {"dict": [[self(key), self(item)] for key, item in value.items()]}
        tagged = self._tagged_object(value)
        return super()._other(value) if tagged is None else self._row(value, *tagged)

    def _tagged_object(self, value: Any) -> tuple[str, Any] | None:
        match value:
            case torch.dtype() | torch.layout() | torch.memory_format():
                return "enum", str(value).removeprefix("torch.")
            case torch.Size():
                return "size", self._items(value)
            case complex():
                return "complex", self._items((value.real, value.imag))
            case slice():
                return "slice", self._items((value.start, value.stop, value.step))
            case torch._ops.OpOverload():
                if value.name() == "fusewright::call":
                    raise Unstorable("it calls a fw.jit function, which only this process has.")
                return "op", str(value).split(".")
            case torch._ops.HigherOrderOperator():
                if value.name() not in HIGHER_ORDER_OPS:
                    raise Unstorable(f"it calls {value.name()}, which may refer to objects of this process.")
                return "higher_order_op", value.name()
            case sympy.Basic():
                return self._expression(value)
            case torch.Tensor():
                return "tensor", self._constant(value)
            case fx.Graph():
                return "fx_graph", self._graph(value)
            case fx.GraphModule():
                held = {**dict(value.named_children()), **dict(value.named_buffers(recurse=False))}
                return "fx_module", self((held | attributes_of(value, value.graph), value.graph))
            case HostCode():
                return "host_code", self((value.num_inputs, value.steps, value.results))
        if hasattr(value, "formula"):
            return "formula", self(value.formula)
        if callable(value) and not isinstance(value, type):
            module, name = (str(getattr(value, key, "")) for key in ("__module__", "__name__"))
            if not _is_allowed(module, name) or getattr(importlib.import_module(module), name, None) is not value:
                raise Unstorable(f"it calls {name or type(value).__name__}, which has no name in other processes.")
            return "function", [module, name]
        return None

    def _expression(self, value: Any) -> tuple[str, Any]:
        if value.is_Symbol:
            return "symbol", self((value.name, value.assumptions0))
        kind, args = type(value), value.args
        if value.is_Rational:
            kind, args = sympy.Rational, (value.p, value.q)
        elif value.is_Float:
            args = (float(value),)
        return "expression", [kind.__module__, kind.__name__, *self._items(args)]

    def _declare(self, symbol: Any, shapes: Any) -> None:
        if symbol not in self._declared:
            bounds = shapes.var_to_range[symbol]
            hint = shapes.backed_var_to_val.get(symbol)
            if hint is not None:
                hint = int(hint) if symbol.is_integer else float(hint)
            self._declared.add(symbol)
            self.table.append({"declare": self((symbol, hint, bounds.lower, bounds.upper))})
            for assertion in shapes.deferred_runtime_asserts.get(symbol, ()):
                for other in sorted(assertion.expr.free_symbols, key=str):
                    self._declare(other, shapes)
                self.table.append({"assertion": self((symbol, assertion.expr))})

    def _symbolic(self, value: Any) -> Any:
        expression = value.node.expr
        for symbol in sorted(expression.free_symbols, key=str):
            self._declare(symbol, value.node.shape_env)
        return self((value.node.pytype.__name__, expression))

    def _fake(self, x: Any) -> Any:
        if x.layout is not torch.strided or x.is_nested:
            raise Unstorable("a tensor is not plain strided memory.")
        storage = self._storages.setdefault(x.untyped_storage()._cdata, len(self._storages))
        layout = tuple(x.shape), x.stride(), x.storage_offset()
        return self._items((x.dtype, x.device, *layout, storage, x.is_conj(), x.is_neg()))

    def _constant(self, x: Any) -> Any:
        is_plain = type(x) is torch.Tensor and x.layout is torch.strided and not (x.is_nested or x.is_quantized)
        if not is_plain or x.is_meta or x.is_conj() or x.is_neg() or x.requires_grad:
            raise Unstorable("a constant is not a plain tensor.")
        if x.untyped_storage().nbytes() > _MOST_CONSTANT_BYTES:
            raise Unstorable("it has a large constant.")
        data = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).cpu().numpy().tobytes()
        return self._items((data, x.dtype, x.device, x.storage_offset(), tuple(x.shape), x.stride()))

    def _graph(self, graph: fx.Graph) -> Any:
        positions = {node: _Position(index) for index, node in enumerate(graph.nodes)}
        rows = []
        for node in positions:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), positions.__getitem__)
            rows.append(self._items((node.op, node.name, node.target, args, kwargs, _meta(node))))
        return rows


def _enum(name: str) -> Any:
    value = getattr(torch, name)
    require(isinstance(value, _ENUMS), f"{name} is not a dtype, a layout or a memory format")
    return value


def _op(parts: Sequence[str]) -> Any:
    op = functools.reduce(getattr, parts, torch.ops)
    require(isinstance(op, torch._ops.OpOverload), f"{parts} is not an op")
    return op


def _higher_order_op(name: str) -> Any:
    require(name in HIGHER_ORDER_OPS, f"{name} is not an op that is saved")
    return getattr(torch.ops.higher_order, name)


def _constant(parts: Sequence[Any]) -> Any:
    data, dtype, device, *layout = parts
    with torch.inference_mode(False):
        memory = torch.frombuffer(bytearray(data or b"\0"), dtype=torch.uint8).to(device, copy=True)
        return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), *layout)


def _graph(rows: Sequence[Any]) -> fx.Graph:
    graph, nodes = fx.Graph(), list[fx.Node]()
    for op, name, target, *arguments, meta in rows:
        require(op in ("placeholder", "get_attr", "call_function", "output"), f"an ATen graph has no {op}")
        if isinstance(target, str):
            identifier(target)
        args, kwargs = fx.node.map_aggregate(arguments, lambda x: nodes[x.index] if type(x) is _Position else x)
        nodes.append(graph.create_node(op, target, args, kwargs, identifier(name)))
        nodes[-1].meta = meta
    return graph


def module_of(attributes: Mapping[str, Any], graph: fx.Graph | None = None) -> fx.GraphModule:
    module = fx.GraphModule(dict(attributes), graph or fx.Graph())
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


_READERS: dict[str, Callable[[Any], Any]] = {
    **cached.READERS,
    "node": _Position,
    "device": torch.device,
    "enum": _enum,
    "size": torch.Size,
    "complex": lambda parts: complex(*parts),
    "slice": lambda parts: slice(*parts),
    "op": _op,
    "higher_order_op": _higher_order_op,
    "function": _function,
    "formula": lambda parts: formulas.function_of(*parts),
    "symbol": symbols.symbol,
    "expression": symbols.expression,
    "tensor": _constant,
    "fx_graph": _graph,
    "fx_module": lambda parts: module_of(*parts),
    "host_code": lambda parts: HostCode.of(*parts),
}


def dumps(value: Any) -> bytes:
    """Raises Unstorable if another process could not make the value again."""
    with real_execution():
        return cached.dumps(value, _Encoder)


def loads(data: bytes, hints: Mapping[str, int] | None = None) -> Any:
    """Raises Unreadable for a damaged entry. `hints` replace the saved values of symbols, by name."""
    fakes = symbols.Fakes(hints or {})
    readers: dict[str, Callable[[Any], Any]] = {
        "declare": fakes.declare,
        "symbolic": fakes.number,
        "fake": fakes.tensor,
        "assertion": fakes.assertion,
    }
    with real_execution():
        return cached.loads(data, _READERS | readers)
