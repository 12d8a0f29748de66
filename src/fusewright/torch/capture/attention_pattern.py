"""Finds softmax(q @ k.mT, scaled and masked) @ v in Dynamo's graph, and replaces it with one attention op."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.ir.attention import MAX_HEAD_SIZE
from fusewright.torch import custom_ops
from fusewright.torch.capture.calls import writes

_CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16", "contiguous"})
_ARITHMETIC = {"add": "+", "iadd": "+", "mul": "*", "imul": "*", "div": "/", "truediv": "/", "itruediv": "/"}


class _ScoreMod(NamedTuple):
    """One step of `custom_ops.ATTENTION`. With "?" or "m", a score is kept where the first operand equals `keeps`."""

    kind: str
    operands: tuple[Any, ...]
    keeps: bool = True


class _Match(NamedTuple):
    chain: list[fx.Node]  # from the second matmul back to the first
    steps: list[_ScoreMod]
    dropout: float


def _name(node: Any) -> str:
    """The name of a tensor method, or of a function of PyTorch or `operator`. It is empty for any other node."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    home = getattr(node.target, "__module__", None) or "torch"
    is_known = home.partition(".")[0] in ("torch", "_operator")
    return str(getattr(node.target, "__name__", node.target)) if is_known else ""


def _value(node: Any) -> Any:
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return value if isinstance(value, torch.Tensor) else None


def _option(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _is_matmul(node: Any) -> bool:
    return _name(node) in ("matmul", "bmm") and len(node.args) == 2 and not node.kwargs


def _steps_back(node: fx.Node) -> Iterator[tuple[Any, list[_ScoreMod]]]:
    """Yields each argument that may be the scores, with what the node does to them."""
    name, args = _name(node).removesuffix("_"), node.args
    if name in _CASTS and args:
        yield args[0], []
    elif name == "tanh" and len(args) == 1 and not node.kwargs:
        yield args[0], [_ScoreMod("t", ())]
    elif name in _ARITHMETIC and len(args) == 2 and not node.kwargs:
        yield args[0], [_ScoreMod(_ARITHMETIC[name], args[1:])]
        if name in ("add", "mul") and name == _name(node):
            yield args[1], [_ScoreMod(_ARITHMETIC[name], args[:1])]
    elif name == "masked_fill" and len(args) == 3:
        yield args[0], [_ScoreMod("?", args[1:], keeps=False)]
    elif name == "where" and len(args) == 3 and node.op == "call_function":
        yield args[1], [_ScoreMod("?", (args[0], args[2]))]
        yield args[2], [_ScoreMod("?", (args[0], args[1]), keeps=False)]


def _is_scores(node: Any, like: Any) -> bool:
    """Whether the node has the shape and device of the scores, and a single user."""
    value = _value(node)
    is_alike = value is not None and value.dtype in custom_ops.ATTENTION_DTYPES and value.device == like.device
    return is_alike and len(node.users) == 1 and tuple(map(str, value.shape)) == tuple(map(str, like.shape))


def _is_operand(x: Any, like: Any) -> bool:
    """Whether this is a real tensor on the scores' device, or a number. Dynamo makes a number symbolic if it varies."""
    value = x.meta.get("example_value") if isinstance(x, fx.Node) else x
    if isinstance(value, torch.Tensor):
        return value.device == like.device and not value.is_complex()
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat)


def _scores(node: Any, like: Any) -> _Match | None:
    if not _is_scores(node, like):
        return None
    if _is_matmul(node):
        return _Match([node], [], 0.0)
    for source, steps in _steps_back(node):
        if all(_is_operand(x, like) for step in steps for x in step.operands) and (found := _scores(source, like)):
            return _Match([node, *found.chain], found.steps + steps, 0.0)
    return None


def _is_along_keys(node: Any, name: str, like: Any) -> bool:
    return _name(node) == name and bool(node.args) and _option(node, 1, "dim") in (-1, like.ndim - 1)


def _softmax(node: fx.Node, like: Any) -> _Match | None:
    found = _is_along_keys(node, "softmax", like) and _scores(node.args[0], like)
    return found._replace(chain=[node, *found.chain]) if found else None


def _row_max_subtraction(node: Any, like: Any) -> list[fx.Node]:
    """The nodes of `x - x.max(-1, keepdim=True).values`, last first, if that is what the node computes."""
    if _name(node) != "sub" or len(node.args) != 2 or node.kwargs or len(node.users) != 1:
        return []
    x, row_max = node.args
    takes_values = _name(row_max) in ("getitem", "getattr") and row_max.args[1] in (0, "values")
    reduction = row_max.args[0] if takes_values else row_max
    if not _is_along_keys(reduction, "max" if takes_values else "amax", like) or reduction.args[0] is not x:
        return []
    items = [*reduction.users] if takes_values else []
    is_private = list(row_max.users) == [node] and not any(item.users for item in items if item is not row_max)
    return [node, *items, reduction] if is_private and _option(reduction, 2, "keepdim") is True else []


def _softmax_with_sinks(node: fx.Node, like: Any) -> _Match | None:
    """Matches `softmax(cat([scores, sinks], -1), -1)[..., :-1]`, where all of a head's queries have one sink."""
    if _name(node) != "getitem" or node.args[1] != (..., slice(None, -1)) or like.ndim != 4:
        return None
    softmax = node.args[0]
    if not _is_along_keys(softmax, "softmax", like) or len(softmax.users) != 1:
        return None
    chain = [node, softmax, *_row_max_subtraction(softmax.args[0], like)]
    joined = chain[-1].args[0]
    if not _is_along_keys(joined, "cat", like) or len(joined.args[0]) != 2 or not set(chain).issuperset(joined.users):
        return None
    scores, sinks = joined.args[0]
    rows = _value(sinks.args[0] if _name(sinks) == "expand" else sinks).shape[-2:]
    found = all(str(length) == "1" for length in rows) and _value(sinks).is_floating_point() and _scores(scores, like)
    return _Match([*chain, joined, *found.chain], [*found.steps, _ScoreMod("s", (sinks,))], 0.0) if found else None


def _matched(last: fx.Node, eager_random: bool) -> _Match | None:
    chain, node, dropout = [last], last.args[0], 0.0
    like = _value(node)
    while like is not None and _is_scores(node, like) and node.args and _name(node) in (*_CASTS, "dropout"):
        if _name(node) == "dropout" and _option(node, 2, "training", node.kwargs.get("train", True)) is not False:
            p = _option(node, 1, "p", 0.5)
            if not isinstance(p, int | float) or dropout or not 0 <= p < 1 or (p and eager_random):
                return None
            dropout = float(p)
        chain, node = [*chain, node], node.args[0]
    if like is None or not _is_scores(node, like):
        return None
    found = _softmax(node, like) or _softmax_with_sinks(node, like)
    return _Match([*chain, *found.chain], found.steps, dropout) if found else None


def _fits(chain: list[fx.Node]) -> bool:
    """Whether q, k and v suit our attention, and no op can change them before the second matmul."""
    last, first = chain[0], chain[-1]
    q, k, v = values = [_value(x) for x in (*first.args, last.args[1])]
    if any(x is None or x.ndim != _value(last).ndim for x in values) or q.ndim not in (3, 4):
        return False
    between = (node for node in first.graph.nodes if first < node < last and node not in chain)
    return (
        _value(first).dtype == _value(last).dtype
        and len({tuple(map(str, x.shape[:-2])) for x in values}) == 1
        and all(1 <= size <= MAX_HEAD_SIZE for size in (k.shape[-2], v.shape[-1]))
        and not any(_may_write(node) for node in between)
    )


def _may_write(node: fx.Node) -> bool:
    """Whether the call may write to a tensor, or change a mode, as a call with no result does."""
    is_known = bool(_name(node)) and "example_value" in node.meta
    return node.op.startswith("call") and (not is_known or writes(node))


def _as_tensor(x: Any, device: torch.device) -> Any:
    """`torch.full` would make Dynamo compile again for each value of a symbolic float. A product does not."""
    if isinstance(x, torch.SymFloat):
        return torch.ones((), dtype=torch.float32, device=device) * x
    return x if torch.is_tensor(x) else torch.full((), x, dtype=torch.float32, device=device)


def _attend(dtype: Any, scale: float, p: float, q: Any, k: Any, v: Any, *steps: Any) -> Any:
    """The call that replaces a match. Each step has the fields of a `_ScoreMod`."""
    kinds, operands = "", []
    for kind, given, keeps in steps:
        kinds += kind
        if kind == "s":
            given = [given[0][:, :, 0, 0]]
        for x in given if keeps else (~given[0], *given[1:]):
            operands.append(_as_tensor(x, q.device))
    qkv = (x.to(dtype) if q.ndim == 4 else x.to(dtype)[None] for x in (q, k.mT, v))
    seed = custom_ops.new_seeds([], q.device) if p else None
    if_empty = 0.0 if "s" in kinds else math.nan  # a sink takes all of the weight of a row with no keys
    out = custom_ops.ATTENTION(if_empty, *qkv, operands, kinds, False, scale, seed, p)[0]
    return out if q.ndim == 4 else out[0]


def _replace(found: _Match) -> None:
    (last, *_, first), steps, scale = found.chain, list(found.steps), 1.0
    while steps and steps[0].kind in "*/" and isinstance(number := steps[0].operands[0], int | float) and number:
        scale = scale * number if steps.pop(0).kind == "*" else scale / number
    if steps and steps[-1].kind == "?" and steps[-1].operands[1] == -math.inf:  # a mask, which lets us skip tiles
        steps[-1] = steps[-1]._replace(kind="m", operands=steps[-1].operands[:1])
    last.op, last.target = "call_function", _attend
    last.args = (_value(last).dtype, scale, found.dropout, *first.args, last.args[1], *map(tuple, steps))
    for node in found.chain[1:]:
        node.graph.erase_node(node)


def fuse_attention(graph: fx.Graph, eager_random: bool) -> None:
    for node in list(graph.nodes):
        if _is_matmul(node) and (found := _matched(node, eager_random)) and _fits(found.chain):
            _replace(found)
