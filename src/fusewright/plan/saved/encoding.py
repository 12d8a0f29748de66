"""Graphs, guards and plain data as JSON, and back. Saved files depend on every tag and key here, and on no class name.

A tuple is an array, and any other value that JSON lacks is an object with one key, its tag. What may occur twice is in
a table, and appears as {"at": row}. A row refers only to earlier rows, so a deep graph needs no deep recursion.
"""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.ir import attention, host, nodes, scatter, sorting
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Cost, Transfer
from fusewright.ir.graph import Graph, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Node, Primitive
from fusewright.ir.scan import Scan, ScanSpec
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.ops.quick import VARIANTS
from fusewright.plan.saved.bounds import identifier
from fusewright.plan.saved.tables import ERROR_CODES
from fusewright.runtime.executable import Signature

#: For each tag, the class and the keys of its fields, in the class's order. These are the nodes that a trace can make.
NODES: dict[str, tuple[Any, str]] = {
    "input": (nodes.Input, "position"), "scalar": (nodes.Scalar, "symbol"), "constant": (nodes.Constant, "data"),
    "iota": (nodes.Iota, "axis"), "map": (nodes.Map, "primitive"), "cast": (nodes.Cast, ""),
    "bitcast": (nodes.Bitcast, ""), "check": (nodes.Check, "failure"), "pack": (nodes.Pack, ""),
    "field": (nodes.Field, "position"), "broadcast": (nodes.Broadcast, ""), "permute": (nodes.Permute, "axes"),
    "reshape": (nodes.Reshape, ""), "slice": (nodes.Slice, "starts steps"), "copy": (nodes.Copy, "tag"),
    "pad": (nodes.Pad, "starts"), "gather": (nodes.Gather, ""), "scatter": (nodes.Scatter, "mode"),
    "reduce": (nodes.Reduce, "reduction"), "matmul": (nodes.Matmul, "spec"), "conv": (nodes.Conv, "spec"),
    "attention": (attention.Attention, "spec result"), "given": (attention.Given, "name"),
    "element": (attention.Element, "array"),
    "sort": (sorting.Sort, "order result"), "search": (sorting.Search, "right"),
    "scan": (Scan, "spec result"),
    "scatter_reduce": (scatter.ScatterReduce, "mode"), "segment_reduce": (scatter.SegmentReduce, "mode chunk serial"),
}  # fmt: skip
RECORDS: dict[str, tuple[Any, str]] = {
    **{tag: (kind, f"args shape dtype {keys}") for tag, (kind, keys) in NODES.items()},
    "graph": (Graph, "inputs outputs writes labels orders stored"),
    "buffer": (Buffer, "name dtype shape strides alignment space spare"),
    "reduction": (nodes.Reduction, "combine identity axes"),
    "failure": (nodes.Failure, "error message"),
    "matmul_spec": (nodes.MatmulSpec, "tf32 grouped split_k block_scaled fast_accumulation"),
    "conv_spec": (nodes.Convolution, "computes strides padding dilations groups tf32"),
    "attention_spec": (
        attention.AttentionSpec,
        "grid group lengths starts pages window mask block_mask side logit gain results joined split_kv",
    ),
    "scan_spec": (ScanSpec, "combine axis reverse batch_invariant"),
    "attention_result": (attention.Result, "kind dtype value finish operand"),
    "order": (sorting.Order, "descending bits"),
    "signature": (Signature, "numbers reported"),
    "define": (host.Define, "name value"),
    "guard": (host.Check, "condition"),
    "float_symbol": (host.FloatSymbol, "name"),
    "cost": (Cost, "transfers multiply_adds counts_masked"),
    "transfer": (Transfer, "accessed size itemsize"),
}
_TAGS = {kind: tag for tag, (kind, _) in RECORDS.items()}
_DTYPES = {dtype.name: dtype for dtype in (*dt.DTYPES.values(), *dt.CODES.values(), *dt.TRIPLES.values())}
_VARIANT_NAMES = {primitive: name for name, primitive in VARIANTS.items()}
_LONG_TEXT = 64


def _fields(value: Any) -> Sequence[Any]:
    if isinstance(value, Node):
        return value.args, value.shape, value.dtype, *value.parameters
    return value if isinstance(value, tuple) else [getattr(value, field.name) for field in dataclasses.fields(value)]


class Encoder:
    def __init__(self) -> None:
        self.table: list[Any] = []
        self._rows: dict[Any, int] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Node) and value not in self._rows:
            for node in toposort([value], self._rows):
                self._shared(node)
        is_shared = isinstance(value, Node | ix.Expr | Buffer) or (isinstance(value, str) and len(value) > _LONG_TEXT)
        return self._shared(value) if is_shared else self._tagged(value)

    def _shared(self, value: Any) -> Any:
        if value not in self._rows:
            self.table.append(self._tagged(value))
            self._rows[value] = len(self.table) - 1
        return {"at": self._rows[value]}

    def _tagged(self, value: Any) -> Any:
        match value:
            case None | bool() | str():
                return value
            case numbers.Integral():
                return int(value)
            case float():
                return {"float": value.hex()}
            case bytes():
                return {"bytes": value.hex()}
            case dt.DType():
                return {"dtype": value.name}
            case Primitive():
                return {"primitive": value.name if PRIMITIVES[value.name] is value else _VARIANT_NAMES[value]}
            case type():
                return {"error": ERROR_CODES[value]}
            case ix.Expr():
                return {"polynomial": self(value.terms)}
            case ix.Atom():
                return {"atom": self((value.op, value.name, value.args, value.bound, value.least))}
            case host.Apply():
                return {"apply": self((value.operator.code, *value.args))}
            case Guards():
                return {"guards": self((value.steps, value.hints, sorted(value.per_call), value.equalities))}
            case dict():
                return {"dict": self(tuple(value.items()))}
            case Graph():
                value = value.rewritten(lambda node: node)  # drops the labels of dead nodes
        if type(value) in (tuple, list, range):
            return list(map(self, value))
        assert type(value) in _TAGS, f"a {type(value).__name__} has no form in a file"
        tag = _TAGS[type(value)]
        return {tag: dict(zip(RECORDS[tag][1].split(), map(self, _fields(value)), strict=True))}


def _primitive(name: str) -> Primitive:
    if (found := PRIMITIVES.get(name) or VARIANTS.get(name)) is None:
        raise ValueError(f"this version has no op {name!r}")
    return found


def _atom(parts: Any) -> ix.Atom:
    """A saved atom is a symbol, or a quotient or remainder of two indices. It is never a loop variable."""
    op, name, args, bound, least = parts
    is_division = op in ("//", "%") and len(args) == 2 and all(isinstance(x, int | ix.Expr) for x in args)
    if bound is not None or not (is_division or (not op and not args and identifier(name))):
        raise ValueError(f"{parts} is not a size")
    return ix.Atom(op, name, args, None, least)


READERS: dict[str, Callable[[Any], Any]] = {
    "float": float.fromhex,
    "bytes": bytes.fromhex,
    "dtype": _DTYPES.__getitem__,
    "primitive": _primitive,
    "error": {code: error for error, code in ERROR_CODES.items()}.__getitem__,
    "polynomial": ix.Expr,
    "atom": _atom,
    "apply": lambda parts: host.OPERATORS[parts[0]](*parts[1:]),
    "guards": lambda parts: Guards(*parts),
    "dict": dict,
}


def decoded(
    document: Mapping[str, Any],
    readers: Mapping[str, Callable[[Any], Any]] = READERS,
    records: Mapping[str, tuple[Any, str]] = RECORDS,
) -> Any:
    """The document's content. An older format brings its own tags."""
    rows: list[Any] = []

    def decode(item: Any) -> Any:
        if not isinstance(item, dict):
            return tuple(map(decode, item)) if isinstance(item, list) else item
        ((tag, content),) = item.items()
        if tag == "at":
            return rows[content]
        if tag in readers:
            return readers[tag](decode(content))
        make, keys = records[tag]
        made = make(*(decode(content[key]) for key in keys.split()))
        if isinstance(made, Buffer):
            identifier(made.name)
        return made

    for row in document["table"]:
        rows.append(decode(row))
    return decode(document["content"])
