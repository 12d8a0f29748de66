"""Reads format 1: one JSON document, whose guards and kernel arguments are Python text that is parsed, never run."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.backends.interface import backend
from fusewright.explain.summary import Kernel
from fusewright.ir import attention, host, nodes
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import SLOT_FORMATS, Argument, Cost, KernelCode, TensorMap, Transfer
from fusewright.ir.graph import Graph
from fusewright.ir.guards import Guards
from fusewright.plan.saved import encoding
from fusewright.plan.saved.bounds import identifier
from fusewright.plan.saved.entries import Build, Entry, Weight
from fusewright.plan.saved.tables import ERROR_CODES
from fusewright.runtime.executable import Executable, Launch, Signature
from fusewright.runtime.host_program import launch_steps

_CODE_KEYS = "source target buffers written arguments blocks cluster threads shared_bytes failures maps scratch"
_OPERATORS: dict[type, host.Operator] = {
    ast.Add: host.add, ast.Sub: host.subtract, ast.Mult: host.multiply, ast.Div: host.divide,
    ast.FloorDiv: host.floor_divide, ast.Mod: host.remainder, ast.Pow: host.power, ast.Lt: host.less,
    ast.LtE: host.less_equal, ast.Gt: host.greater, ast.GtE: host.greater_equal, ast.Eq: host.equal,
    ast.NotEq: host.not_equal, ast.And: host.logical_and, ast.Or: host.logical_or,
}  # fmt: skip


def _parsed(text: str, is_float: Callable[[str], bool]) -> host.Value:
    """Nothing is evaluated, and any other syntax is refused. `is_float` gives the type of a symbol."""

    def value(node: ast.expr) -> host.Value:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name("inf" | "nan" as name):
                return float(name)
            case ast.Name(name):
                return host.symbol(name, is_float(name))
            case ast.UnaryOp(ast.Not(), operand):
                return host.logical_not(value(operand))
            case ast.UnaryOp(ast.UAdd(), operand):
                return host.multiply(value(operand), 1)
            case ast.UnaryOp(ast.USub(), operand):
                x = value(operand)
                return -x if isinstance(x, int | float) else host.folded(host.multiply, (x, -1))
            case ast.BinOp(ast.Constant(1), ast.LShift(), shift):
                return host.power(2, value(shift))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return host.folded(_OPERATORS[type(op)], (value(left), value(right)))
            case ast.BoolOp(ast.Or(), [ast.BinOp(op=ast.FloorDiv()) as count, ast.Constant(1)]):  # it is not negative
                return host.maximum(value(count), 1)
            case ast.BoolOp(op, operands):
                return functools.reduce(_OPERATORS[type(op)], map(value, operands))
            case ast.Compare(ast.Call(ast.Attribute(x, "hex"), [], []), [ast.Eq()], [ast.Constant(str(digits))]):
                return host.is_exactly(value(x), float.fromhex(digits))
            case ast.Compare(ast.Call(ast.Name("repr"), [x], []), [ast.Eq()], [ast.Constant(str(digits))]):
                return host.is_exactly(value(x), host.kind(value(x))(digits))
            case ast.Compare(first, ops, others) if all(type(op) in _OPERATORS for op in ops):
                sides = list(map(value, [first, *others]))
                links: list[host.Value] = [_OPERATORS[type(op)](*sides[at : at + 2]) for at, op in enumerate(ops)]
                return functools.reduce(host.logical_and, links)
            case ast.Call(ast.Name("min"), [a, b], []):
                return host.minimum(value(a), value(b))
            case ast.Call(ast.Name("abs"), [x], []):
                return host.absolute(value(x))
            case ast.Call(ast.Name("rounded"), [x, ast.Constant(str(name))], []) if name in dt.DTYPES:
                return host.ROUND_TO[dt.DTYPES[name]](value(x))
            case ast.Call(ast.Attribute(x, "bit_length"), [], []):
                return host.bit_length(value(x))
        raise ValueError(f"{ast.unparse(node)!r} is not an expression that format 1 allows")

    return value(ast.parse(text, mode="eval").body)


def _node(parts: Any) -> Any:
    op, args, shape, dtype, attr = parts
    kind, keys = encoding.NODES[{"tuple": "pack", "sweep": "attention"}.get(op, op)]
    count = len(keys.split())
    return kind(args, shape, dtype, *(attr if count > 1 else [attr] * count))


def _expression(text: str, hints: Mapping[str, Any]) -> host.Value:
    return _parsed(text, lambda name: isinstance(hints.get(name), float))


def _guards(texts: Any, hints: Mapping[str, Any], per_call: Sequence[str], equalities: Any) -> Guards:
    steps: dict[host.Define | host.Check, bool] = {}
    for name, text, is_needed in texts:
        value = _expression(text, hints)
        if name and isinstance(value, host.Apply) and value.operator is host.power and type(hints[name]) is float:
            value = host.power(host.multiply(value.args[0], 1.0), value.args[1])  # as in 2 ** -1
        step = host.Define(identifier(name), value) if name else host.Check(value)
        steps[step] = is_needed or steps.get(step, False)
    return Guards(steps, hints, per_call, equalities)


def _signature(texts: tuple[Any, Any], guards: Guards) -> Signature:
    numbers, reported = texts
    return Signature(numbers, tuple(_expression(text, guards.hints) for text in reported))


def _executable(guards: Guards, texts: Any, inputs: Any, outputs: Any, temporaries: Any, launches: Any) -> Executable:
    steps = tuple(launch_steps(inputs, outputs, temporaries, launches))
    return Executable(guards, _signature(texts, guards), inputs, outputs, temporaries, steps)


def _argument(text: str, slot: str) -> Argument:
    dtype = {code: dtype for dtype, code in SLOT_FORMATS.items()}[slot]
    return Argument(_parsed(text, lambda _: dtype.kind == "f"), dtype)


def _code(uses_scratch: str, waits: bool, name: str, *others: Any) -> KernelCode:
    given = dict(zip(_CODE_KEYS.split(), others, strict=True))
    return KernelCode(identifier(name), **given, uses_scratch=_parsed(uses_scratch, lambda _: False), waits=waits)


_READERS: dict[str, Callable[[Any], Any]] = encoding.READERS | {
    "node": _node,
    "guards": lambda guards: guards,
    "error": {error.__name__: error for error in ERROR_CODES}.__getitem__,
}
_RECORDS: dict[str, tuple[Any, str]] = {
    "Graph": (Graph, "inputs outputs writes labels orders stored"),
    "Buffer": (Buffer, "name dtype shape strides alignment space spare"),
    "Assumptions": (_guards, "steps typical per_call equal"),
    "Signature": (lambda *texts: texts, "numbers reported"),
    "Reduction": (nodes.Reduction, "combine identity axes"),
    "Product": (nodes.MatmulSpec, "tf32 grouped parts"),
    "Convolution": (nodes.Convolution, "makes strides padding dilations groups tf32"),
    "Failure": (nodes.Failure, "error message"),
    "Sweep": (
        attention.AttentionSpec,
        "grid group lengths starts pages band mask squares side logit gain results joined parts",
    ),
    "Result": (attention.Result, "kind dtype value finish factor"),
    "Executable": (_executable, "guards signature inputs outputs temporaries launches"),
    "Launch": (Launch, "code work"),
    "KernelCode": (_code, f"uses_scratch waits name {_CODE_KEYS}"),
    "Argument": (_argument, "source code"),
    "TensorMap": (TensorMap, "buffer offset shape strides box tf32"),
    "Target": (lambda kind, *sizes: backend(kind).make_target(*sizes), "kind arch processors shared_bytes"),
    "Kernel": (Kernel, "name source ops bytes_moved pattern boundaries code cost"),
    "Cost": (Cost, "transfers products counts_masked"),
    "Transfer": (Transfer, "wanted size itemsize"),
}


def migrated(document: Mapping[str, Any], member: Callable[[str], bytes]) -> list[Entry]:
    """`member` reads a member of the zip."""
    content, entries = encoding.decoded(document, _READERS, _RECORDS), []
    for call in content["calls"]:
        details = {key: call[key] for key in ("parameters", "result", "graph", "guards")}
        details |= {"signature": _signature(call["signature"], call["guards"])}
        details |= {"batch_invariant": content["batch_invariant"]}
        weights = [Weight(dtype, shape, steps, name and member(name)) for dtype, shape, steps, name in call["weights"]]
        builds = [
            Build(**build | {"binaries": {source: member(name) for source, name in build["binaries"].items()}})
            for build in call["builds"]
        ]
        entries.append(Entry(content["name"], details, weights, builds))
    return entries
