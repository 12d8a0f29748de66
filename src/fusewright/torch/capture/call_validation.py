"""Validates the calls in Dynamo's graph in eager, before AOTAutograd decomposes them.

Tracing loses some of eager's errors: for a write that overlaps an operand, for an `out=` of another dtype, and in ops
that tracing decomposes in its own way. So each distinct call runs once on small CPU tensors. The values are made up and
the device may differ, so a failure is only a suspicion. The first real call settles it by running in eager.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from fusewright.torch.capture.calls import call_name, writes
from fusewright.torch.eager_validation import NEEDS_REAL_SIZES, SMALL, real_execution, shrunk, small_lengths
from fusewright.torch.lowering.registry import Unsupported
from fusewright.torch.metadata import SYMBOLIC, TensorMetadata, hint, leaves
from fusewright.torch.report import FATAL_ERRORS

_MODULES = ("torch", "torch.nn.functional", "torch.functional", "torch._C._nn", "torch._ops.aten", "_operator")
#: Up to this many elements, a written tensor that overlaps another is not shrunk, since that would remove the overlap.
_LARGEST = 1 << 26


@dataclasses.dataclass(frozen=True)
class _Tensor:
    metadata: TensorMetadata
    memory: int  # identifies the storage, among the tensors of one call


def _function(node: fx.Node) -> Any:
    """The node's function if it is PyTorch's own, and so has no effects but on its tensors. Otherwise None."""
    if node.op == "call_method":
        return getattr(torch.Tensor, node.target, None)
    return node.target if node.op == "call_function" and getattr(node.target, "__module__", "") in _MODULES else None


def _arguments(node: fx.Node) -> Any:
    memories: dict[int, int] = {}

    def described(arg: fx.Node) -> Any:
        value = arg.meta.get("example_value")
        if isinstance(value, (*SYMBOLIC, int, float)):
            return hint(value)
        if type(value) is not FakeTensor or value.layout != torch.strided or value.is_nested:
            raise Unsupported("it is neither a plain tensor nor a number.")
        return _Tensor(TensorMetadata.of(value), memories.setdefault(value.untyped_storage()._cdata, len(memories)))

    return fx.node.map_arg((node.args, node.kwargs), described)


def _run(function: Callable[..., Any], arguments: Any, device: Any, integer: int) -> tuple[Any, Any]:
    """Calls the function on real tensors, with `integer` in the integer ones. Returns the arguments and the result."""
    tensors, memories = leaves(arguments, _Tensor), {}
    for x in tensors:
        if (key := (x.memory, x.metadata.dtype)) not in memories:
            size = max(other.metadata.span for other in tensors if other.memory == x.memory)
            value = x.metadata.dtype.is_floating_point or integer
            memories[key] = torch.full((size,), value, dtype=x.metadata.dtype, device=device)

    def real(x: Any) -> Any:
        if isinstance(x, _Tensor):
            return x.metadata.view_of(memories[x.memory, x.metadata.dtype])
        return torch.device(device) if isinstance(x, torch.device) or (isinstance(x, str) and "cuda" in x) else x

    args, kwargs = fx.node.map_aggregate(arguments, real)
    return args, function(*args, **kwargs)


def _small(node: fx.Node, arguments: Any) -> Any:
    tensors = leaves(arguments, _Tensor)
    overlaps = writes(node) and len({x.memory for x in tensors}) < len(tensors)
    if max(x.metadata.span for x in tensors) <= (_LARGEST if overlaps else SMALL):
        return arguments
    lengths, memories = small_lengths([x.metadata for x in tensors]), iter(range(len(tensors)))
    return fx.node.map_aggregate(
        arguments, lambda x: _Tensor(shrunk(x.metadata, lengths), next(memories)) if isinstance(x, _Tensor) else x
    )


def _shapes(node: fx.Node, arguments: Any) -> list[Any] | None:
    """The shapes of the results, or None if the call fails on meta tensors."""
    try:
        return [x.shape for x in leaves(_run(_function(node), arguments, "meta", 0)[1], torch.Tensor)]
    except FATAL_ERRORS:
        raise
    except Exception:
        return None


def _try_on_gpu(node: fx.Node, arguments: Any, integer: int) -> None:
    """Runs an integer op on the GPU, which lacks more of them. Values that passed on the CPU trip no assertion."""
    tensors = [x.metadata for x in leaves(arguments, _Tensor)]
    if all(x.device.type == "cuda" and not x.dtype.is_floating_point for x in tensors):
        with torch.random.fork_rng(devices=[tensors[0].device]):
            _run(_function(node), arguments, tensors[0].device, integer)


def _validate(node: fx.Node, arguments: Any) -> bool | None:
    """Whether the call returns its first argument, or None if eager seems to reject it."""
    small = _small(node, arguments)
    shapes = _shapes(node, small)
    if shapes is None and small is not arguments and _shapes(node, arguments) is not None:
        return False  # it was the shrinking that failed
    if any(math.prod(shape) > 16 * SMALL for shape in shapes or ()) and not writes(node):
        return False
    # Only a GPU's histc takes integers, and no value makes it assert.
    device = leaves(small, _Tensor)[0].metadata.device if call_name(node) == "histc" else "cpu"
    for integer in (0, 1):  # as an index, and as a divisor
        try:
            args, result = _run(_function(node), small, device, integer)
            _try_on_gpu(node, small, integer)
            return bool(args) and result is args[0]
        except FATAL_ERRORS:
            raise
        except Exception as error:
            if isinstance(error, IndexError) and small is not arguments and shapes is not None:
                return False  # a constant index, which only the shrunk tensor lacks
    return None


def _is_traced_as_copy(node: fx.Node) -> bool:
    """Whether tracing gave a new tensor, and the other arguments are constants, so that all calls are alike."""
    x, result = node.args[0].meta["example_value"], node.meta["example_value"]
    return len(node.all_input_nodes) == 1 and x.untyped_storage()._cdata != result.untyped_storage()._cdata


def validate_calls(graph: fx.Graph) -> list[str]:
    """Returns the names of the calls that eager seems to reject.

    It also replaces a disabled dropout with its input, which is what eager returns.
    """
    known: dict[str, bool | None] = {}
    suspects = []
    may_cast = torch._C._is_any_autocast_enabled() or "_enter_autocast" in map(call_name, graph.nodes)
    with real_execution(), torch.random.fork_rng(devices=[]):
        for node in list(graph.nodes):
            if not _function(node) or call_name(node) in ("cuda", "pin_memory", *NEEDS_REAL_SIZES):
                continue
            try:
                arguments = _arguments(node)
            except (Unsupported, RuntimeError):  # a tensor inside a torch.func transform has no storage
                continue
            dtypes = {x.metadata.dtype for x in leaves(arguments, _Tensor)}
            is_mixed = may_cast and sum(dtype.is_floating_point for dtype in dtypes) > 1
            if not dtypes or is_mixed or leaves(arguments, torch.Generator):
                continue
            if (key := repr((node.target, arguments))) not in known:
                known[key] = _validate(node, arguments)
                if known[key] is None:
                    suspects.append(call_name(node))
            if known[key] and "dropout" in call_name(node) and _is_traced_as_copy(node):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
    return suspects
