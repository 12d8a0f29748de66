"""Scans: running sums, products and extremes, linear recurrences, and the scan of any associative function."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import Given
from fusewright.ir.errors import ShapeError, TracingError
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Check, Constant, Elementwise, Node, Scalar, View
from fusewright.ir.scan import Scan, ScanSpec, evaluated, operands
from fusewright.ops import casts, reductions, views
from fusewright.ops.array import Array, as_array, described, normalize_axis
from fusewright.ops.creation import full
from fusewright.ops.elementwise import add, clip, exp, log1p, maximum, minimum, multiply, where
from fusewright.ops.trace import differentiated, operation

__all__ = [
    "cumulative_logsumexp", "cumulative_max", "cumulative_min", "cumulative_prod", "cumulative_sum",
    "linear_recurrence",
]  # fmt: skip

#: From two tuples of 0-d arrays, the earlier one first, their combination.
Combine: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], Sequence[Any]]


def not_elementwise(why: str) -> TracingError:
    return TracingError(
        f"a scan's function combines single elements, so it may use only elementwise ops that cannot fail, but {why} "
        "Give each entry of a vector or a matrix an array of its own in the tuple, and write out the arithmetic."
    )


def as_scalars(results: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """A function's 0-d results as scalars only, and the 0-d arrays from outside the function that they still use."""
    moving, scalars, captured = set[Node](), dict[Node, Node](), dict[Node, None]()
    for node in toposort(results):
        is_plain = isinstance(node, Elementwise | View) and not isinstance(node, Check) and set(node.shape) <= {1}
        if not moving.isdisjoint(node.args) and not is_plain:
            raise not_elementwise(f"its result needs a {node.op} of shape {described(node.shape)}.")
        if isinstance(node, Given) or not moving.isdisjoint(node.args):
            moving.add(node)
        elif not isinstance(node, Constant | Scalar) and not (is_plain and scalars.keys() >= set(node.args)):
            continue
        captured |= dict.fromkeys(arg for arg in node.args if arg not in scalars)
        args = [scalars.get(arg, arg) for arg in node.args]
        scalars[node] = args[0] if isinstance(node, View) else node.rebuilt(args, ())
    captured |= dict.fromkeys(node for node in results if node not in scalars)
    return [scalars.get(node, node) for node in results], list(captured)


def on_arrays(scalars: Sequence[Node], known: dict[Node, Array]) -> list[Array]:
    """Evaluates scalars with arrays of one shape for their operands."""
    shape = next(iter(known.values())).extents

    def step(node: Node, args: list[Array]) -> Array:
        return Array(node.rebuilt([x.node for x in args], shape)) if args else views.expanded(Array(node), shape)

    return evaluated(scalars, known, step)


def results_of(spec: ScanSpec, members: Sequence[Array]) -> list[Array]:
    """An array for each member. Those that a plan uses are computed by one kernel."""
    args, shape = tuple(x.node for x in members), members[0].extents
    if 0 in shape or shape[spec.axis] == 1:
        return list(map(Array, args))
    return [Array(Scan(args, shape, arg.dtype, spec, at)) for at, arg in enumerate(args)]


def scan(combine: Combine, members: Sequence[Array], axis: int, reverse: bool = False) -> list[Array]:
    """Scans a tuple of arrays of one shape. None of them may be a narrow float."""
    left, right = ([Array(node) for node in side] for side in operands([x.dtype for x in members]))
    results = []
    for new, old in zip(combine(left, right), members, strict=True):
        casts.require_kind(new, old.dtype, "a result of the scan's function")
        results.append(casts.convert(new, old.dtype).node)
    if shaped := next((node for node in results if node.shape), None):
        raise not_elementwise(f"it gave a result of shape {described(shaped.shape)}.")
    scalars, captured = as_scalars(results)
    # A 0-d array from outside becomes one more member, which is the same everywhere.
    every = [*members, *(views.expanded(views.reshaped(Array(node), ()), members[0].extents) for node in captured)]
    extra = operands([x.dtype for x in every])[1][len(members) :]
    scalars = evaluated(scalars, dict(zip(captured, extra, strict=True)), Node.with_args)
    return results_of(ScanSpec((*scalars, *extra), axis, reverse), every)[: len(members)]


def scan_one(combine: Callable[[Array, Array], Array], x: Array, axis: int, reverse: bool = False) -> Array:
    return scan(lambda left, right: [combine(left[0], right[0])], [x], axis, reverse)[0]


def _axis(op: str, x: Array, axis: Any) -> int:
    if axis is None and x.ndim != 1:
        raise ShapeError(f"{op} got shape {described(x.extents)}, which is not one axis; choose one with axis=.")
    return normalize_axis(0 if axis is None else axis, x.ndim)


def _with_initial(x: Array, axis: int, initial: int) -> Array:
    return views.concat([full(views.with_item(x.extents, axis, 1), initial, dtype=x.dtype), x], axis=axis)


@operation
def cumulative_sum(x: Any, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False) -> Array:
    """The sum of each element and those before it, with the dtypes of `sum`."""
    x = as_array(x)
    axis, dtype = _axis("cumulative_sum", x, axis), reductions.total_dtype(x, dtype)
    terms = casts.widen(casts.convert(x, dtype))
    return casts.convert(scan_one(add, _with_initial(terms, axis, 0) if include_initial else terms, axis), dtype)


@operation
def cumulative_prod(x: Any, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False) -> Array:
    """The product of each element and those before it, with the dtypes of `sum`."""
    x = as_array(x)
    axis, dtype = _axis("cumulative_prod", x, axis), reductions.total_dtype(x, dtype)
    factors = casts.convert(x, dtype)
    if dtype.kind == "f":  # the product of a part may overflow where no running product does
        factors = casts.convert(factors, dt.float64)
    factors = _with_initial(factors, axis, 1) if include_initial else factors
    return casts.convert(scan_one(multiply, factors, axis), dtype)


@operation
def cumulative_max(x: Any, /, axis: int | None = None) -> Array:
    """The greatest of each element and those before it. The gradient goes to the latest of those that tie."""
    x = as_array(x)
    greatest = scan_one(lambda left, right: clip(right, min=left), casts.widen(x), _axis("cumulative_max", x, axis))
    return casts.convert(greatest, x.dtype)


@operation
def cumulative_min(x: Any, /, axis: int | None = None) -> Array:
    """The least of each element and those before it. The gradient goes to the latest of those that tie."""
    x = as_array(x)
    least = scan_one(lambda left, right: clip(right, max=left), casts.widen(x), _axis("cumulative_min", x, axis))
    return casts.convert(least, x.dtype)


def _exp_of_difference(a: Array, b: Array) -> Array:
    return exp(where(a == b, 0, a - b))  # equal infinities have no difference


def _exp_sums(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    """A pair is the greatest element, and the sum of exp(element - greatest) over the other elements."""
    (one, one_rest), (other, other_rest) = left, right
    greatest, leads = maximum(one, other), one > other
    trailing = (where(leads, other_rest, one_rest) + 1) * _exp_of_difference(minimum(one, other), greatest)
    return [greatest, where(leads, one_rest, other_rest) + trailing]


def _rescaled_sums(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    """A pair is a logarithm, and a sum of terms that are relative to it."""
    return [right[0], left[1] * _exp_of_difference(right[0], left[0]) + right[1]]


@operation
def cumulative_logsumexp(x: Any, /, axis: int | None = None) -> Array:
    """log(cumulative_sum(exp(x))) without overflow."""
    x = reductions.require_floats(x, "cumulative_logsumexp")
    axis, wide = _axis("cumulative_logsumexp", x, axis), casts.widen(x)
    greatest, rest = scan(_exp_sums, [wide, full(x.extents, 0, dtype=wide.dtype)], axis)
    result = greatest + log1p(rest)

    def derivative(g: Array) -> list[Array]:
        _, sums = scan(_rescaled_sums, [result, g], axis, reverse=True)
        return [where(wide == -math.inf, 0, sums * _exp_of_difference(wide, result))]

    differentiated([result], [wide], derivative)
    return casts.convert(result, x.dtype)


def _affine_maps(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    return [left[0] * right[0], right[0] * left[1] + right[1]]


@operation
def linear_recurrence(a: Any, b: Any, /, axis: int | None = None, *, reverse: bool = False) -> Array:
    """h[i] = a[i] * h[i - 1] + b[i] along an axis, from h[0] = b[0]. The operands broadcast and promote."""
    dtype = casts.result_type(a, b)
    members = views.broadcast_together([casts.widen(casts.convert(x, dtype)) for x in (a, b)], "linear_recurrence")
    _, states = scan(_affine_maps, members, _axis("linear_recurrence", members[0], axis), bool(reverse))
    return casts.convert(states, dtype)
