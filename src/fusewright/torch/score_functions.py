"""FlexAttention's `score_mod` and `mask_mod` as a list of ATen calls, in a form that an op can take as a string.

Values are numbered. The inputs come first: the score, the cotangent of the new score, b, h, i and j, the captured
tensors, and the captured integers. Each step's result follows.
"""

import functools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.ir import dtypes as dt
from fusewright.ops import views
from fusewright.ops.array import Array
from fusewright.ops.creation import asarray
from fusewright.torch.eager_validation import real_execution
from fusewright.torch.lowering import registry
from fusewright.torch.lowering.registry import Op, Unsupported
from fusewright.torch.metadata import leaves, mapped

aten = torch.ops.aten
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "pow", "eq", "ne", "lt", "le", "gt", "ge")
#: The calls that are not lowered: those on Python numbers and tuples, and those that only PyTorch's tracing needs.
_PYTHON: dict[Any, Callable[..., Any]] = {
    **{function: function for function in (getattr(operator, name) for name in (*_ARITHMETIC, "getitem"))},
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_float: lambda x: x * 1.0,
    aten.sym_size.int: lambda x, axis: x.shape[axis],
    aten.lift_fresh_copy.default: lambda x: x,
}


def _name(target: Any) -> str:
    return str(target if isinstance(target, torch._ops.OpOverload) else target.__name__)


_PYTHON_BY_NAME = {_name(target): function for target, function in _PYTHON.items()}
_CONSTANT = "constant"


class ScoreFunctions(NamedTuple):
    """A step is a name, the arguments, the keyword arguments as pairs, and the results' dtypes."""

    steps: Sequence[Sequence[Any]]
    new_score: int  # this and the other fields are the numbers of values
    mask: int
    of_score: int | None  # the score's cotangent
    reads: Sequence[Sequence[int]]  # each element of a captured tensor that has a gradient, and its cotangent

    @classmethod
    def of(cls, module: fx.GraphModule) -> "ScoreFunctions":
        """From a traced function that returns the last four fields. Raises Unsupported for an op that we lack."""
        *nodes, output = module.graph.nodes
        positions = {node: position for position, node in enumerate(nodes)}
        steps = [_step(module, node, positions) for node in nodes if node.op != "placeholder"]
        new_score, mask, of_score, *reads = mapped(positions.__getitem__, output.args[0], fx.Node)
        return cls(steps, new_score, mask, of_score, list(zip(reads[::2], reads[1::2], strict=True)))

    def encoded(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decoded(cls, text: str) -> "ScoreFunctions":
        return cls(*json.loads(text))

    def value(self, position: int, inputs: Sequence[Any], on_gpu: bool) -> Array:
        """Lowers the steps that one value needs."""
        needed = {position}
        for at in range(position, len(inputs) - 1, -1):
            if at in needed:
                needed.update(x["value"] for x in leaves(self.steps[at - len(inputs)], dict) if "value" in x)
        values = dict(enumerate(inputs))
        for at in sorted(needed - values.keys()):
            name, args, kwargs, dtypes = self.steps[at - len(inputs)]
            op = Op(tuple(map(dt.as_dtype, dtypes)), on_gpu)
            values[at] = _lowered(name, op, _decoded(args, values), dict(_decoded(kwargs, values)))
        result: Array = values[position]
        return views.reshape(result, ()) if result.size == 1 else result


def _encoded(item: Any, positions: Mapping[fx.Node, int]) -> Any:
    if isinstance(item, fx.Node):
        return {"value": positions[item]}
    if isinstance(item, torch.dtype):
        return {"dtype": dt.dtype_name(item)}
    if isinstance(item, list | tuple):
        return [_encoded(part, positions) for part in item]
    if isinstance(item, torch.device | torch.layout | torch.memory_format):  # no lowering looks at these
        return None
    if item is None or isinstance(item, int | float | str):
        return item
    raise Unsupported(f"its score_mod or mask_mod passes {item!r} to an op.")


def _decoded(item: Any, values: Mapping[int, Any]) -> Any:
    if isinstance(item, dict):
        return values[item["value"]] if "value" in item else getattr(torch, item["dtype"])
    return [_decoded(part, values) for part in item] if isinstance(item, list) else item


def _step(module: fx.GraphModule, node: fx.Node, positions: Mapping[fx.Node, int]) -> list[Any]:
    if node.op == "get_attr":
        tensor = operator.attrgetter(node.target)(module)
        with real_execution():
            return [_CONSTANT, [tensor.tolist()], [], [dt.dtype_name(tensor.dtype)]]
    if node.target not in _PYTHON and not (registry.find(node.target) and node.target.namespace in ("aten", "prims")):
        raise Unsupported(f"its score_mod or mask_mod calls {node.target}, for which fusewright has no kernel.")
    dtypes = [dt.dtype_name(x.dtype) for x in leaves(node.meta.get("val"), torch.Tensor)]
    return [_name(node.target), *_encoded((node.args, list(node.kwargs.items())), positions), dtypes]


def _lowered(name: str, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name == _CONSTANT:
        return asarray(args[0], dtype=op.dtype)
    if name in _PYTHON_BY_NAME:
        return _PYTHON_BY_NAME[name](*args)
    results = registry.lower(functools.reduce(getattr, name.split("."), torch.ops), op, args, kwargs)
    return results[0] if len(results) == 1 else results
