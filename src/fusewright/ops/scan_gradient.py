"""The derivative of any scan.

With y[t] = f(y[t - 1], x[t]), the adjoint of y[t] is its cotangent, plus the adjoint of y[t + 1] times the Jacobian
of f in its left operand. That is a linear recurrence, and so a scan of affine maps in the other direction. Only those
entries of the Jacobians that can be nonzero are members of it.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Node
from fusewright.ir.scan import Scan, ScanSpec, bound, operands
from fusewright.ops import casts, scans, views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota, ones_like, zeros_like
from fusewright.ops.elementwise import add, where
from fusewright.ops.pointwise import mapped

#: From results, their cotangents and sources, the sources' cotangents.
PullBack: TypeAlias = Callable[[Sequence[Node], Sequence[Array], Sequence[Node]], list[Array]]
#: The entries (i, j) of a Jacobian, of a result's member i in an operand's member j.
Entries: TypeAlias = list[tuple[int, int]]


def _entries(spec: ScanSpec, operand: Sequence[Node]) -> Entries:
    floats = [at for at, dtype in enumerate(spec.dtypes) if dtype.kind == "f"]
    return [(i, j) for i in floats for j in floats if operand[j] in toposort([spec.combine[i]])]


def _closure(entries: Entries) -> Entries:
    """The entries that a product of such Jacobians can have."""
    products = {(i, k) for (i, j), (other, k) in itertools.product(entries, entries) if j == other}
    return entries if products <= set(entries) else _closure(sorted(products.union(entries)))


def _shifted(x: Array, axis: int, forward: bool) -> Array:
    """Each element is replaced by the one before it, or after it. The gap holds 1, which is never used."""
    kept = views.sliced(x, axis, 0 if forward else 1, x.extents[axis] - 1)
    return views.padded(kept, views.with_item([0] * x.ndim, axis, int(forward)), ones_like(x))


def _adjoints(spec: ScanSpec, jacobian: dict[tuple[int, int], Array], own: dict[int, Array]) -> dict[int, Array]:
    """Solves adjoint[t] = own[t] + adjoint[t + 1] @ jacobian[t]."""
    keys = [*jacobian, *own]

    def compose(*sides: Sequence[Array]) -> list[Array]:
        one, other = (dict(zip(keys, side, strict=True)) for side in sides)
        products = (
            [one[i, j] * other[j, k] for j in own if (i, j) in one and (j, k) in other] or [zeros_like(one[i, k])]
            for i, k in jacobian
        )
        sums = ([*(one[j] * other[j, k] for j in own if (j, k) in other), other[k]] for k in own)
        return [functools.reduce(add, terms) for terms in (*products, *sums)]

    results = scans.scan(compose, [*jacobian.values(), *own.values()], spec.axis, not spec.reverse)
    return dict(zip(own, results[len(jacobian) :], strict=True))


def pulled(node: Scan, cotangents: Mapping[int, Array], pull_back: PullBack) -> list[Array | None]:
    """The cotangent of each member, from those of some of the results of the node's kernel."""
    spec, axis, members = node.spec, node.spec.axis, list(map(Array, node.args))
    left, right = operands(spec.dtypes)
    if spec.combine == (mapped("add", left[0], right[0]),):
        return list(scans.results_of(spec._replace(reverse=not spec.reverse), [cotangents[0]]))
    results = scans.results_of(spec, members)

    def slope(i: int, source: Node, known: dict[Node, Array]) -> Array:
        (found,) = pull_back([spec.combine[i]], [casts.convert(1, spec.dtypes[i])], [source])
        return scans.on_arrays(scans.as_scalars([found.node])[0], known)[0]

    entries = _closure(_entries(spec, left))
    reached = sorted({*cotangents, *(j for i, j in entries if i in cotangents)})
    at_next = bound(spec, results, [_shifted(x, axis, spec.reverse) for x in members])
    jacobian = {(i, j): slope(i, left[j], at_next) for i, j in entries if i in reached}
    adjoints = _adjoints(spec, jacobian, {i: cotangents.get(i, zeros_like(members[i])) for i in reached})

    here = bound(spec, [_shifted(y, axis, not spec.reverse) for y in results], members)
    places = iota(members[0].extents, axis)
    is_first = (views.flip(places, axis=axis) if spec.reverse else places) == 0
    found: list[Array | None] = []
    for j in range(len(members)):
        terms = [adjoints[i] * slope(i, right[j], here) for i in reached if (i, j) in _entries(spec, right)]
        later = functools.reduce(add, terms) if terms else zeros_like(members[j])
        found.append(where(is_first, adjoints.get(j, 0), later) if terms or j in adjoints else None)
    return found
