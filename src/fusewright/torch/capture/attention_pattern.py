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
    value = _value(x)
    return isinstance(x, int | float) or (value is not None and value.device == like.device and not value.is_complex())


def _scores(node: Any, like: Any) -> _Match | None:
    if not _is_scores(node, like):
        return None
    if _is_matmul(node):
        return _Match([node], [], 0.0)
    for source, steps in _steps_back(node):
        if all(_is_operand(x, like) for step in steps for x in step.operands) and (found := _scores(source, like)):
            return _Match([node, *found.chain], found.steps + steps, 0.0)
    return None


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
    if like is None or _name(node) != "softmax" or not node.args or _option(node, 1, "dim") not in (-1, like.ndim - 1):
        return None
    found = _is_scores(node, like) and _scores(node.args[0], like)
    return _Match([*chain, node, *found.chain], found.steps, dropout) if found else None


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


def _attend(dtype: Any, scale: float, p: float, q: Any, k: Any, v: Any, *steps: Any) -> Any:
    """The call that replaces a match. Each step has the fields of a `_ScoreMod`."""
    kinds, operands = "", []
    for kind, (first, *rest), keeps in steps:
        kinds += kind
        for x in (first if keeps else ~first, *rest):
            operands.append(x if torch.is_tensor(x) else torch.full((), x, dtype=torch.float32, device=q.device))
    qkv = (x.to(dtype) if q.ndim == 4 else x.to(dtype)[None] for x in (q, k.mT, v))
    seed = custom_ops.new_seeds([], q.device) if p else None
    out = custom_ops.ATTENTION(math.nan, *qkv, operands, kinds, False, scale, seed, p)[0]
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
