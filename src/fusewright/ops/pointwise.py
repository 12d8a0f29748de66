"""How elementwise ops are declared: a dtype rule, and either spellings or a body made of other ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fusewright import ops
from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError, DTypeError
from fusewright.ir.nodes import Check, Failure, Map, Node, Primitive
from fusewright.ops import casts, number, views
from fusewright.ops.array import Array
from fusewright.ops.trace import differentiated, operation

Op = Callable[..., Array]
Spelling = str | Mapping[str, str]
#: From the result's cotangent g, the result y and the operands, each operand's cotangent. None stands for zero.
Cotangents = Callable[..., Sequence[Any]]

#: Every primitive by name, for reductions and for passes that build nodes.
PRIMITIVES: dict[str, Primitive] = {}
#: Of the primitives on floats, by name. So the cheaper forms in quick.py share those of the exact ones.
DERIVATIVES: dict[str, Cotangents] = {}

#: The error that glibc, CUDA's maths library and our own CPU functions all stay within.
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
    dtype = dt.bool_ if name in ("equal", "less_equal") else args[-1].dtype
    return Map(args, args[0].shape, dtype, PRIMITIVES[name])


def depending_on(value: Node, other: Node) -> Node:
    """The same value, as a node that uses an integer too, so that its checks are not dropped as dead code."""
    return mapped("where", mapped("equal", other, other), value, value)


def declare(
    reference: Callable[..., Any],
    c: Spelling,
    cuda: Spelling = "",
    cpu: Spelling = "",
    derivative: Cotangents | None = None,
    **details: Any,
) -> Primitive:
    """Register a primitive under its reference's name. `details` are the other fields of `Primitive`.

    A spelling is C for every dtype, or a mapping from dtype names or strings of kinds to C. `cuda` and
    `cpu` override `c`. In it, $T is the operands' type, $U an unsigned type in which they wrap, and
    @name is the C maths function for them.
    """
    name = reference.__name__.lstrip("_")
    if name in PRIMITIVES:
        raise ArgumentError(f"there is already a primitive named {name!r}, and names must be unique. Choose another.")
    spellings = {}
    for target, override in (("cuda", cuda), ("cpu", cpu)):
        for dtype in (*dt.DTYPES.values(), *dt.TRIPLES.values()):
            for spelling in (c, override):
                options = {"biuft": spelling} if isinstance(spelling, str) else spelling
                for key, text in options.items():
                    if text and (key == dtype.name or (key not in dt.DTYPES and dtype.kind in key)):
                        spellings[target, dtype.name] = text
    if derivative:
        DERIVATIVES[name] = derivative
    PRIMITIVES[name] = Primitive(name, reference, spellings, **details)
    return PRIMITIVES[name]


def _declare_derivative(result: Array, operands: Sequence[Array], rule: Callable[[Array], Sequence[Any]]) -> None:
    """The rule gives cotangents of the result's shape."""

    def summed(g: Array) -> list[Any]:
        pairs = zip(rule(g), operands, strict=True)
        return [None if part is None else ops.reductions.summed_to(part, x.extents) for part, x in pairs]

    differentiated([result], operands, summed)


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
                _declare_derivative(
                    result, operands, lambda g: derivative(g, result, *operands, *args[count:], **options)
                )
            return casts.convert(result, dtype)

        vars(op).update(rule=rule, operand_count=count)  # for a library that promotes by rules of its own
        return operation(op)

    return define


def pointwise(
    rule: Rule, c: Spelling, *, derivative: Cotangents | None = None, **details: Any
) -> Callable[[Callable[..., Any]], Op]:
    """Declare a primitive op. The decorated body is its NumPy reference; see `declare` for the rest."""

    def define(reference: Callable[..., Any]) -> Op:
        if "f" in rule.kinds and not rule.predicate and derivative is None:
            raise ArgumentError(
                f"{reference.__name__} gives floats, so it needs a derivative. "
                "Pass derivative=lambda g, y, x: [...], with a cotangent or None for each operand."
            )
        primitive = declare(reference, c, derivative=derivative, **details)

        @functools.wraps(reference)
        def body(*operands: Array) -> Array:
            if len(operands) != reference.__code__.co_argcount:
                raise ArgumentError(
                    f"{primitive} takes {reference.__code__.co_argcount} operands, got {len(operands)}."
                )
            return apply(primitive, operands, dt.bool_ if rule.predicate else operands[0].dtype)

        return composite(rule)(body)

    return define


def checked(ok: Array, failure: Failure) -> Array:
    """`ok` itself; a call that needs an element where it is false fails."""
    return Array(Check((ok.node,), ok.node.shape, dt.bool_, failure))
