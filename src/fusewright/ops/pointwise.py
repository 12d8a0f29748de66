"""How elementwise ops are declared: a dtype rule, and either C templates or a body made of other ops."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError, DTypeError
from fusewright.ir.nodes import Check, CTemplates, Failure, Map, Node, Primitive
from fusewright.ops import casts, number, views
from fusewright.ops.array import Array
from fusewright.ops.trace import differentiated, operation

Op = Callable[..., Array]
CTemplate = str | Mapping[str, str]
#: From the result's cotangent g, the result y and the operands, each operand's cotangent. None stands for zero.
Cotangents = Callable[..., Sequence[Any]]

#: Every primitive by name, for reductions and for the passes that build nodes.
PRIMITIVES: dict[str, Primitive] = {}
#: The derivatives of the primitives on floats, by name, so that the variants in quick.py share them.
DERIVATIVES: dict[str, Cotangents] = {}

#: The error that glibc, the GPUs' maths libraries and our own CPU functions all stay within.
LIBRARY_ULPS = 4

_KINDS = {"b": "bool", "i": "signed integers", "u": "unsigned integers", "f": "floats"}


class Rule(NamedTuple):
    """Operands promote to one dtype, which must be of `kinds`; other kinds become `otherwise`, if given."""

    kinds: str
    otherwise: DType | None = None
    predicate: bool = False  # the result is bool


ANY = Rule("biuf")
NUMERIC = Rule("iuf")
BITWISE = Rule("biu")
INTEGER = Rule("iu")
FLOATING = Rule("f", otherwise=dt.float32)
COMPARISON = Rule("biuf", predicate=True)
LOGICAL = Rule("b", otherwise=dt.bool_, predicate=True)


def _promoted(name: str, rule: Rule, operands: Sequence[Any]) -> tuple[list[Array], DType]:
    """The operands in the dtype that the op computes in, and the dtype of its result."""
    dtype = dt.bool_ if rule is LOGICAL else casts.result_type(*operands)
    if dtype.kind not in rule.kinds:
        if rule.otherwise is None:
            accepted = ", ".join(_KINDS[kind] for kind in rule.kinds)
            raise DTypeError(f"{name} does not take {dtype}; it takes {accepted}. Convert with fw.astype first.")
        dtype = rule.otherwise
    wide = dt.compute_dtype(dtype)
    # As in PyTorch, arithmetic sees a Python number unrounded, while `x == 0.1` rounds it as x was.
    first = wide if not rule.predicate or dtype.bits == 8 else dtype
    arrays = [casts.widen(casts.convert(x, first if number.is_number(x) else dtype)) for x in operands]
    return arrays, dt.bool_ if rule.predicate else dtype


def apply(primitive: Primitive, operands: Sequence[Array], dtype: DType) -> Array:
    operands = views.broadcast_together(operands, primitive.name)
    return Array(Map(tuple(x.node for x in operands), operands[0].extents, dtype, primitive))


def mapped(name: str, *args: Node) -> Node:
    """A primitive on nodes of one shape, for the passes that rewrite a traced graph."""
    primitive = PRIMITIVES[name]
    return Map(args, args[0].shape, primitive.result or args[-1].dtype, primitive)


def depending_on(value: Node, other: Node) -> Node:
    """The same value, as a node that also uses the integer `other`, so that the checks of `other` are not dead code."""
    return mapped("where", mapped("equal", other, other), value, value)


def _by_dtype(backend: str, template: CTemplate) -> dict[tuple[str, str], str]:
    options = {"biuftc": template} if isinstance(template, str) else template
    return {
        (backend, dtype.name): text
        for dtype in (*dt.DTYPES.values(), *dt.CODES.values(), *dt.TRIPLES.values())
        for key, text in options.items()
        if text and (key == dtype.name or (key not in dt.DTYPES and dtype.kind in key))
    }


def variant(primitive: Primitive, **options: Any) -> Primitive:
    """A copy with the same name. Each option is a field of `Primitive`, or a back end's C template as in `declare`."""
    fields = {field.name: options.pop(field.name) for field in dataclasses.fields(Primitive) if field.name in options}
    templates = CTemplates(primitive.spellings)
    for backend, template in options.items():
        if not isinstance(template, str | Mapping):
            raise ArgumentError(f"{primitive} got {backend}={template!r}, which is neither an option nor a C template.")
        templates |= _by_dtype(backend, template)
    return dataclasses.replace(primitive, spellings=templates, **fields)


def declare(
    reference: Callable[..., Any], c: CTemplate, derivative: Cotangents | None = None, **options: Any
) -> Primitive:
    """Registers a primitive under its reference's name.

    A C template is one expression for every dtype, or a mapping from dtype names or strings of kinds to expressions.
    In it, $T is the operands' type, $U an unsigned type in which they wrap, and @name is the C maths function for them.
    The options `cpu=` and `gpu=` override `c`, and one with a GPU back end's name overrides `gpu=` for that back end.
    Any other option is a field of `Primitive`.
    """
    name = reference.__name__.lstrip("_")
    if name in PRIMITIVES:
        raise ArgumentError(f"there is already a primitive named {name!r}, and names must be unique. Choose another.")
    portable = CTemplates(_by_dtype("cpu", c) | _by_dtype("gpu", c))
    PRIMITIVES[name] = variant(Primitive(name, reference, portable), **options)
    if derivative:
        DERIVATIVES[name] = derivative
    return PRIMITIVES[name]


def composite(rule: Rule, derivative: Cotangents | None = None) -> Callable[[Op], Op]:
    """Declare an op made of others. Its positional operands arrive promoted and at least float32 if
    they are floats, and its result is rounded once.

    `derivative` takes the result's cotangent, the result, and the op's arguments. By default it is the body's.
    """

    def define(body: Op) -> Op:
        parameters = inspect.signature(body).parameters.values()
        count = sum(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters)

        @functools.wraps(body)
        def op(*args: Any, **options: Any) -> Array:
            if len(args) < count:
                raise ArgumentError(f"{body.__name__} takes {count} positional operands, got {len(args)}.")
            operands, dtype = _promoted(body.__name__, rule, args[:count])
            result = body(*operands, *args[count:], **options)
            if derivative and not any(isinstance(x, Array) for x in (*args[count:], *options.values())):
                arguments = (result, *operands, *args[count:])
                differentiated([result], operands, lambda g: derivative(g, *arguments, **options), broadcasts=True)
            return casts.convert(result, dtype)

        vars(op).update(rule=rule, operand_count=count)  # for a library that promotes by rules of its own
        return operation(op)

    return define


def pointwise(
    rule: Rule, c: CTemplate, *, derivative: Cotangents | None = None, **details: Any
) -> Callable[[Callable[..., Any]], Op]:
    """Declare a primitive op. The decorated body is its NumPy reference; see `declare` for the rest."""

    def define(reference: Callable[..., Any]) -> Op:
        if "f" in rule.kinds and not rule.predicate and derivative is None:
            raise ArgumentError(
                f"{reference.__name__} gives floats, so it needs a derivative. "
                "Pass derivative=lambda g, y, x: [...], with a cotangent or None for each operand."
            )
        primitive = declare(reference, c, derivative=derivative, result=dt.bool_ if rule.predicate else None, **details)
        arity = reference.__code__.co_argcount

        @functools.wraps(reference)
        def body(*operands: Array) -> Array:
            if len(operands) != arity:
                raise ArgumentError(f"{primitive} takes {arity} operands, got {len(operands)}.")
            return apply(primitive, operands, primitive.result or operands[0].dtype)

        return composite(rule)(body)

    return define


def checked(ok: Array, failure: Failure) -> Array:
    """Returns `ok`. A call that needs an element where it is false fails with `failure`."""
    return Array(Check((ok.node,), ok.node.shape, dt.bool_, failure))
