"""The IR as JSON, and back. Saved files depend on every name here, and on the fields of the records.

A tuple is an array, and any other value that JSON lacks is an object with one key, its tag. What may be met twice is
in a table, as {"at": row}. A row refers only to earlier ones, so a deep graph needs no deep recursion.
"""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.backends.cuda.targets import cuda_target
from fusewright.ir import attention, code, errors, host, host_text, nodes
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Cost, Transfer
from fusewright.ir.graph import Graph, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Node, Primitive, untyped_node
from fusewright.ir.target import Target
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.ops.quick import VARIANTS
from fusewright.plan.plan import Kernel
from fusewright.runtime.executable import Executable, Launch, Signature

#: Each record's tag in a file. A class can be renamed, and its tag cannot.
RECORDS: dict[str, Any] = {
    "Graph": Graph, "Buffer": Buffer, "Define": host.Define, "Check": host.Check, "FloatSymbol": host.FloatSymbol,
    "Signature": Signature, "Reduction": nodes.Reduction,
    "Product": nodes.MatmulSpec, "Convolution": nodes.Convolution, "Failure": nodes.Failure, "InOrder": nodes.InOrder,
    "Sweep": attention.AttentionSpec, "Result": attention.Result, "Executable": Executable, "Launch": Launch,
    "KernelCode": code.KernelCode, "Argument": code.Argument, "TensorMap": code.TensorMap, "Target": Target,
    "Kernel": Kernel, "Cost": Cost, "Transfer": Transfer,
}  # fmt: skip
_TAGS = {kind: tag for tag, kind in RECORDS.items()}
#: The fields whose keys in a file differ from their names.
_KEYS = {"split_k": "parts", "split_kv": "parts", "window": "band", "block_mask": "squares"}
_KEYS |= {"sm_count": "processors", "warp_size": "warp"}
#: A kernel is saved without its schedule, its part of the graph, and its times.
_UNSAVED = dict.fromkeys(("_schedule", "_number", "microseconds", "share_of_ceiling")) | {"_computed": ()}
_DTYPES = {dtype.name: dtype for dtype in (*dt.DTYPES.values(), *dt.TRIPLES.values())}
_ERRORS = {kind.__name__: kind for kind in errors.FusewrightError.__subclasses__()}
_VARIANT_NAMES = {primitive: name for name, primitive in VARIANTS.items()}
_LONG_TEXT = 64


def fields(kind: Any) -> dict[str, str]:
    """A record's attributes, by their names in a file."""
    names = kind._fields if issubclass(kind, tuple) else [field.name for field in dataclasses.fields(kind)]
    saved = (x for x in names if (kind is not Kernel or x not in _UNSAVED) and not x.startswith("has_"))
    return {_KEYS.get(name, name.lstrip("_")): name for name in saved}


class Encoder:
    def __init__(self) -> None:
        self.table: list[Any] = []
        self._rows: dict[Any, int] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Node) and value not in self._rows:
            for node in toposort([value], self._rows):
                self._shared(node)
        if isinstance(value, Node | ix.Expr | Buffer | code.KernelCode | Target):
            return self._shared(value)
        return self._shared(value) if isinstance(value, str) and len(value) > _LONG_TEXT else self._spelled(value)

    def _shared(self, value: Any) -> Any:
        if value not in self._rows:
            self.table.append(self._spelled(value))
            self._rows[value] = len(self.table) - 1
        return {"at": self._rows[value]}

    def _spelled(self, value: Any) -> Any:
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
            case type() if value in _ERRORS.values():
                return {"error": value.__name__}
            case Node():
                return {"node": self((value.op, value.args, value.shape, value.dtype, value.attr))}
            case ix.Expr():
                return {"polynomial": self(value.terms)}
            case ix.Atom():
                return {"atom": self((value.op, value.name, value.args, value.bound, value.least))}
            case Guards():
                return {"guards": self((value.steps, value.hints, sorted(value.per_call), value.equalities))}
            case host.Apply():
                return {"apply": self((value.operator.code, value.args))}
            case dict():
                return {"dict": self(tuple(value.items()))}
        kind = type(value)
        if kind in (tuple, list, range):
            return list(map(self, value))
        if kind not in _TAGS:
            raise AssertionError(f"a {kind.__name__} has no form in a file")
        if kind is Graph:  # whose labels include those of dead nodes
            value = value.rewritten(lambda node: node)
        return {_TAGS[kind]: {key: self(getattr(value, name)) for key, name in fields(kind).items()}}


def _primitive(name: str) -> Primitive:
    if (found := PRIMITIVES.get(name) or VARIANTS.get(name)) is None:
        raise ValueError(f"this version has no op {name!r}")
    return found


_READERS: dict[str, Callable[[Any], Any]] = {
    "float": float.fromhex,
    "bytes": bytes.fromhex,
    "dtype": _DTYPES.__getitem__,
    "primitive": _primitive,
    "error": _ERRORS.__getitem__,
    "node": lambda parts: untyped_node(*parts),
    "polynomial": ix.Expr,
    "atom": lambda parts: ix.Atom(*parts),
    "guards": lambda parts: Guards.restored(*parts),
    "apply": lambda parts: host.OPERATORS[parts[0]](*parts[1]),
    "dict": dict,
}


class Decoder:
    def __init__(self, table: Sequence[Any]) -> None:
        self._rows: list[Any] = []
        for row in table:
            self._rows.append(self(row))

    def __call__(self, item: Any) -> Any:
        if not isinstance(item, dict):
            return tuple(map(self, item)) if isinstance(item, list) else item
        ((tag, content),) = item.items()
        if tag == "at":
            return self._rows[content]
        if tag in _READERS:
            return _READERS[tag](self(content))
        if tag == "Assumptions":
            hints = self(content["typical"])
            steps = {}
            for name, text, is_needed in self(content["steps"]):
                value = host_text.parse(text, lambda name: isinstance(hints.get(name), float))
                steps[host.Define(name, value) if name else host.Check(value)] = is_needed
            return steps, hints, self(content["per_call"]), self(content["equal"])
        if tag == "Argument" and "source" in content:
            return code.Argument(self(content["source"]), content["code"])
        if tag == "Signature":
            reported = (
                host_text.parse(x, lambda _: False) if isinstance(x, str) else x for x in self(content["reported"])
            )
            return Signature(self(content["numbers"]), tuple(reported))
        kind = RECORDS[tag]
        given = {name: self(content[key]) for key, name in fields(kind).items()}
        if kind is Target and given["kind"] == "cuda":
            return cuda_target(given["arch"], given["sm_count"], given["shared_bytes"])
        return kind(**given, **(_UNSAVED if kind is Kernel else {}))
