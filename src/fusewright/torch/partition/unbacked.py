"""Finds the ops that our kernels cannot take because of a size or a number that depends on a tensor's values.

The support check sees one estimate of such a value. These checks cover what other values could change.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.errors import FusewrightError
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Check, Input
from fusewright.ops import number
from fusewright.ops.array import Array
from fusewright.ops.trace import Trace
from fusewright.torch.eager_validation import validate_op
from fusewright.torch.estimates import is_unbacked
from fusewright.torch.fx_utils import named_arguments, packet
from fusewright.torch.lowering import registry
from fusewright.torch.lowering.registry import Op, Unsupported
from fusewright.torch.metadata import SYMBOLIC, TensorMetadata, leaves, mapped
from fusewright.torch.partition.fusibility import Fusibility

aten = torch.ops.aten
#: A lowering may have a plan for each size up to this.
_FEW_VALUES = 16


def _numbers(node: fx.Node) -> list[Any]:
    """The node's symbolic numbers, or the lengths of its tensors."""
    value = node.meta.get("val")
    return [*leaves(value, SYMBOLIC), *(n for x in leaves(value, torch.Tensor) if not x.is_nested for n in x.shape)]


def is_involved(node: fx.Node) -> bool:
    """Whether an operand or a result has an unbacked length, or is an unbacked number."""
    return any(is_unbacked(n) for x in (node, *node.all_input_nodes) for n in _numbers(x))


def defines_symbol(node: fx.Node) -> bool:
    """Whether only running the op tells its result's size, offset or value, as for `nonzero` and `item`."""
    return bool(node.meta.get("unbacked_bindings")) or node.target is aten.nonzero.default


class _Symbolic(Guards):
    """Refuses to specialise a plan to a symbol's value, unless the lowering has found that to be one of a few."""

    def __init__(self) -> None:
        super().__init__()
        self._small: set[host.Value] = set()

    def at_most(self, a: ix.Index, b: ix.Index, for_speed: bool = False) -> bool:
        outcome = super().at_most(a, b, for_speed)
        if outcome and isinstance(b, int) and b <= _FEW_VALUES:
            self._small.add(self.resolve(a))
        return outcome

    def require_known(self, x: host.Value) -> None:
        if host.symbols(x) and x not in self._small:
            raise Unsupported("the lowering needs its value")


def _needs_value(node: fx.Node, op: Op, metadata: Callable[[fx.Node], Any]) -> bool:
    """Lowers the node with symbols, as its region will."""
    trace, count = Trace(), itertools.count()
    trace.guards = _Symbolic()

    def symbol(prefix: str, hint: Any) -> str:
        name = f"{prefix}{next(count)}"
        trace.guards.hints[name] = hint
        return name

    def operand(arg: fx.Node) -> Any:
        value, given = arg.meta["val"], metadata(arg)
        if isinstance(given, TensorMetadata):
            lengths = zip(value.shape, given.shape, strict=True)
            shape = tuple(ix.symbol(symbol("n", n)) if is_unbacked(traced) and n > 1 else n for traced, n in lengths)
            return Array(Input((), shape, dt.as_dtype(given.dtype), next(count)))
        if not is_unbacked(value) or isinstance(given, bool):
            return given
        trace.guards.per_call.add(name := symbol("v", given))
        return number.named(name)

    with trace.active():
        try:
            registry.lower(node.target, op, *mapped(operand, (node.args, node.kwargs), fx.Node))
        except (FusewrightError, TypeError):
            return True
    return False


def _may_change_rank(node: fx.Node) -> bool:
    """Tracing assumes that `squeeze` keeps an unbacked axis. Eager removes it when its length is 1."""
    if packet(node) not in (aten.squeeze, aten.squeeze_copy):
        return False
    shape, axes = node.args[0].meta["val"].shape, leaves(named_arguments(node).get("dim"), int)
    return any(map(is_unbacked, [shape[axis] for axis in axes] if axes and shape else shape))


def _validate_numbers(node: fx.Node, fusibility: Fusibility) -> None:
    """Eager rejects some numbers, such as a negative power of integers. Our kernels must then refuse them too."""
    numbers = {x for x in node.all_input_nodes if is_unbacked(x.meta["val"])}
    traced = leaves(fusibility.metadata(node), TensorMetadata)
    for other in (0, -1) if numbers and torch.Tag.pointwise in node.target.tags else ():
        values = {x: fusibility.metadata(x) for x in node.all_input_nodes}
        values |= {x: type(values[x])(other) for x in numbers}
        args, kwargs = mapped(values.__getitem__, (node.args, node.kwargs), fx.Node)
        is_refused = True
        with contextlib.suppress(Unsupported):
            is_refused = any(isinstance(x, Check) for x in fusibility.lower(node.target, args, kwargs, traced)[1])
        if not is_refused:
            validate_op(node.target, args, kwargs, traced)


def require_any_value(node: fx.Node, op: Op, fusibility: Fusibility) -> None:
    """Raises Unsupported unless a few plans serve all values, for an op that is supported at their estimates."""
    if _may_change_rank(node):
        raise Unsupported("the number of its axes depends on a tensor's values.")
    if _needs_value(node, op, fusibility.metadata):
        raise Unsupported("it would need a plan for each value of a size or number that depends on a tensor's values.")
    _validate_numbers(node, fusibility)
