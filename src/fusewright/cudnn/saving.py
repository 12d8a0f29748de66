"""Saves and loads a description as JSON. A document is only data, and is checked as a method's arguments are.

A document names its `format` and its `version`. A reader must open every earlier version. A tensor's attribute or
a node's argument that a document lacks has its default, so one with a default can be added within a version.
"""

from __future__ import annotations

import contextlib
import enum
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from fusewright.cudnn import checks, enums
from fusewright.cudnn.arguments import integer, integers, shown
from fusewright.cudnn.description import Declared, Defaults, Description, Link, Operation, Ref, Scores, TensorAttributes
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.nodes import KINDS
from fusewright.ir.limits import MOST_GRAPH_BYTES, MOST_OPS

VERSION = 1
#: Three bytes of JSON can take a hundred once they are parsed, so its values have a limit too. A node has about 20.
_MOST_VALUES = 40 * MOST_OPS


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return {"enum": f"{type(value).__name__}.{value.name}"}
    if isinstance(value, Ref):
        return {"tensor": value.index}
    if isinstance(value, Scores):
        return {"scores": [link.index for link in value]}
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    if isinstance(value, Fraction):
        return {"fraction": [value.numerator, value.denominator]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def _type_name(declared: Declared) -> str:
    return declared if isinstance(declared, str) else declared.name


def to_data(description: Description) -> dict[str, Any]:
    def of_tensor(attrs: TensorAttributes) -> dict[str, Any]:
        given = {name: x for name, x in attrs._asdict().items() if x != attrs._field_defaults[name]}
        return {name: x.name if isinstance(x, enum.Enum) else _plain(x) for name, x in given.items()}

    def of_node(op: Operation) -> dict[str, Any]:
        arguments = {name: _plain(value) for name, value in op.arguments.items()}
        own = {"kind": op.kind, "name": op.name, "compute_data_type": _type_name(op.compute_type)}
        return own | {"arguments": arguments, "outputs": list(op.outputs)}

    return {
        "data_types": {name: _type_name(declared) for name, declared in description.defaults._asdict().items()},
        "tensors": list(map(of_tensor, description.tensors)),
        "nodes": list(map(of_node, description.nodes)),
    }


def document(format: str, **content: Any) -> str:
    return json.dumps({"format": f"fusewright.cudnn.{format}", "version": VERSION, **content})


def _require_within(format: str, count: int, most: int, what: str) -> None:
    if count > most:
        raise cudnnGraphNotSupportedError(
            f"the saved {format} has {count} {what}, which exceeds {most}. Split it into several smaller ones."
        )


def bounded(format: str, data: str | bytes | bytearray | Sequence[int]) -> str:
    """A document's text. One that is too large to parse safely is refused."""
    _require_within(format, len(data), MOST_GRAPH_BYTES, "bytes")
    text = data if isinstance(data, str) else bytes(data).decode("utf-8-sig")
    _require_within(format, sum(map(text.count, ",[{")), _MOST_VALUES, "values")
    return text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"it has a key twice among {shown([key for key, _ in pairs])}")
    return found


@contextlib.contextmanager
def reading(format: str, data: Any) -> Iterator[dict[str, Any]]:
    """Yields a document's content. Any error that bad content causes inside the block becomes a GraphError."""
    try:
        if not isinstance(data, str | bytes | bytearray | list | tuple):
            raise TypeError(f"it is a {type(data).__name__}")
        content = typed(json.loads(bounded(format, data), object_pairs_hook=_object), dict)
        if content["format"] != f"fusewright.cudnn.{format}":
            raise ValueError(f"it is a {shown(content['format'])}")
        if typed(content["version"], int) != VERSION:
            raise ValueError(f"it has version {shown(content['version'])}, and this release reads {VERSION}")
        yield content
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else reason[-500:].rstrip(".")
        raise GraphError(
            f"this is no {format} that fusewright can read: {reason}. Pass what serialize() gave here. "
            "NVIDIA's library has a format of its own."
        ) from None


def typed(value: Any, kind: type) -> Any:
    """Returns the value if it has exactly this type. Call it inside `reading`, which reports the error."""
    if type(value) is not kind:
        raise TypeError(f"{shown(value)} is no {kind.__name__}")
    return value


def _declared(name: Any) -> Declared:
    return enums.data_type.__members__.get(typed(name, str), name)


class _Reader(NamedTuple):
    """Reads a document's tensors and nodes. A node's arguments go through the same checks as a method's."""

    tensor_count: int

    def position(self, value: Any) -> int:
        if not 0 <= typed(value, int) < self.tensor_count:
            raise ValueError(f"there is no tensor {shown(value)}")
        return int(value)

    def value(self, plain: Any) -> Any:
        if not isinstance(plain, dict):
            return list(map(self.value, plain)) if isinstance(plain, list) else plain
        ((tag, inside),) = plain.items()
        readers = {
            "enum": lambda: vars(enums)[inside.partition(".")[0]].__members__[inside.partition(".")[2]],
            "tensor": lambda: Ref(self.position(inside)),
            "scores": lambda: Scores(*(Link(self.position(at)) for at in inside)),
            "slice": lambda: slice(*inside),
            "fraction": lambda: Fraction(*(integer(x, "a fraction's part") for x in inside)),
            "float": lambda: float(inside),
        }
        return readers[tag]()  # type: ignore[no-untyped-call]

    def tensor(self, plain: Mapping[str, Any]) -> TensorAttributes:
        readers: dict[str, Any] = {
            "name": lambda x: typed(x, str),
            "data_type": _declared,
            "reordering": lambda x: enums.tensor_reordering[x],
            "ragged_offset": self.position,
            "value": lambda x: x if isinstance(x := self.value(x), float) else integer(x, "a value"),
            **dict.fromkeys(("dim", "stride"), lambda x: integers(x, "a dim or a stride", are_axes=True)),
            **dict.fromkeys(("is_virtual", "is_pass_by_value", "is_constant"), lambda x: typed(x, bool)),
            "ragged_offset_multiplier": lambda x: integer(x, "a ragged offset multiplier"),
            **dict.fromkeys(("uid", "alignment", "vector_count", "vector_dimension"), lambda x: integer(x, "it")),
        }
        attrs = TensorAttributes(**{name: readers[name](value) for name, value in plain.items()})
        if attrs.is_constant and attrs.value is None:
            raise ValueError(f"{attrs} is a constant with no value")
        return attrs

    def node(self, plain: Mapping[str, Any]) -> Operation:
        kind = KINDS[plain["kind"]]
        given = kind.bound(kind.signatures[-1], (), {name: self.value(x) for name, x in plain["arguments"].items()})
        arguments = kind.converted_arguments(given, lambda ref: ref.index)
        outputs = tuple(None if at is None else self.position(at) for at in plain["outputs"])
        if [at is not None for at in outputs] != kind.present(arguments):
            raise ValueError(f"a {kind.name} has other outputs")
        name, compute_type = typed(plain["name"], str), _declared(plain["compute_data_type"])
        return Operation(kind.name, name, compute_type, arguments, outputs)


def from_data(content: Mapping[str, Any]) -> Description:
    """The description in a document. Call it inside `reading`, which reports the errors."""
    checks.require_counts(*(len(typed(content[part], list)) for part in ("nodes", "tensors")))
    reader = _Reader(len(content["tensors"]))
    defaults = Defaults(**{name: _declared(declared) for name, declared in content["data_types"].items()})
    nodes = tuple(map(reader.node, content["nodes"]))
    later = [at for op in nodes for at in op.outputs if at is not None]
    if len(waiting := set(later)) < len(later):
        raise ValueError("two nodes have one output")
    for op in nodes:
        if any(ref.index in waiting for ref in op.operands):
            raise ValueError(f"{op} comes before one of its operands")
        waiting.difference_update(op.outputs)
    return Description(defaults, tuple(map(reader.tensor, content["tensors"])), nodes)
