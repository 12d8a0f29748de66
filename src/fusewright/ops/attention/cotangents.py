"""The gradients of the arrays that a score function reads, from the sums that the backward kernels leave."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import KEPT, KEY, PLACES, ZERO, AttentionSpec, B, Element, H, I, J, Result, givens_in
from fusewright.ir.errors import TracingError
from fusewright.ir.nodes import Cast, Iota, Node
from fusewright.ops import casts, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.attention.nodes import place, row_givens
from fusewright.ops.attention.scalars import clamped, on_grid
from fusewright.ops.creation import asarray, iota, zeros
from fusewright.ops.elementwise import where
from fusewright.ops.scatter import scatter_add
from fusewright.ops.trace import guards


def _own_axis(x: Array) -> int | None:
    """The axis, if the array is only the coordinates along one."""
    source = x.node.args[0] if isinstance(x.node, Cast) else None
    return source.axis if isinstance(source, Iota) else None


def scattered(read: Element, terms: Array, givens: Mapping[Node, Array]) -> Array:
    """The gradient of an element's array, from a term at each of the coordinates that the givens describe."""
    x = Array(read.source)
    axes = [_own_axis(givens[at]) if at in givens else None for at in read.args if at is not ZERO]
    if 0 in terms.extents:
        return zeros(x.extents, dtype=x.dtype)
    if None not in axes and len(set(axes)) == len(axes):
        others = [axis for axis in range(terms.ndim) if axis not in axes]
        total = reductions.summed_to(terms, [1 if axis in others else n for axis, n in enumerate(terms.extents)])
        total = views.permute_dims(total, [*others, *axes])
        lengths = iter(total.extents[len(others) :])
        total = views.reshaped(total, [1 if at is ZERO else next(lengths) for at in read.args])
        if views.same_extents(total.extents, x.extents):
            return total
        return views.padded(total, [0] * x.ndim, zeros(x.extents, dtype=total.dtype))
    found = (on_grid(at, {**givens, KEPT: asarray(True)}, checks=False) for at in read.args)
    at = views.broadcast_together(list(map(clamped, found, x.extents)), "attention")
    return scatter_add(x.extents, reductions.summed_to(casts.widen(terms), at[0].extents), at)


def is_bucket(read: Element) -> bool:
    """Whether its index is computed from both positions, as a relative position's bucket is.

    Many of a row's scores may then share an element, whose gradient needs the exact D from a pass of its own.
    """
    return {I, J} <= givens_in(read.args) and J not in read.args


def _kept(value: Array) -> Node:
    return where(Array(KEPT), casts.convert(value, dt.float32), 0).node


@dataclass(frozen=True, eq=False)
class ReadGradients:
    """Assigns the gradient of each read to a backward kernel whose inner loop does not change the read's index.

    That is the kernel of the "queries" (dQ) or of the "keys" (dK and dV). If the read differs between a group's heads,
    it is a further one for the "heads".

    D, a row's weighted mean of dP, comes from the rounded output, so its error is the same for all of the row's scores.
    In a sum along the row, such as the gradient of an ALiBi slope, that error would add up. So those are corrected.
    """

    spec: AttentionSpec
    values: Mapping[Element, Array]  # each read's cotangent
    sensitivities: Mapping[Element, Array]  # how much that falls as D rises
    rough_d: Array  # from the rounded output
    d_term: Array  # a score's term of the exact D

    def _is_whole(self, read: Element) -> bool:
        return {I, J} <= givens_in(read.args)

    def _kernel_for(self, read: Element) -> str:
        places = givens_in(read.args)
        if self._is_whole(read):
            return "" if any(self.spec.starts) else "queries"
        return "queries" if J not in places else "heads" if H in places and self.spec.group > 1 else "keys"

    def _results(self, read: Element) -> list[Result]:
        value = self.values[read]
        if self._is_whole(read):
            is_final = all(name in read.args or n == 1 for name, n in zip(PLACES, self.spec.grid, strict=True))
            return [Result("each", read.dtype if is_final and read.dtype.bits == 16 else dt.float32, _kept(value))]
        corrections = [self.d_term, self.sensitivities[read]] if self._kernel_for(read) == "queries" else []
        return [Result("sum", dt.float32, _kept(term)) for term in (value, *corrections)]

    def results(self, kernel: str) -> list[Result]:
        return [result for read in self.values if self._kernel_for(read) == kernel for result in self._results(read)]

    def gradients(self, **sums: Sequence[Array]) -> list[Any]:
        """The gradient for each read, from the results of each kernel."""
        waiting = {kernel: iter(arrays) for kernel, arrays in sums.items()}
        return [self._gradient(read, waiting) for read in self.values]

    def _gradient(self, read: Element, waiting: Mapping[str, Iterator[Array]]) -> Any:
        kernel = self._kernel_for(read)
        if not kernel:
            return TracingError(
                "with offsets, an array that attention indexes by both the query and the key has no gradient. "
                "Pad the sequences, and give their lengths."
            )
        terms = next(waiting[kernel])
        if self._is_whole(read):
            givens = {name: place(self.spec.grid[axis], axis, 4) for axis, name in enumerate(PLACES)}
            return scattered(read, terms, givens)
        givens = row_givens(self.spec._replace(side=int(kernel != "queries"), joined=kernel == "keys"))
        if kernel == "queries":
            mean, sensitivity = next(waiting[kernel]), next(waiting[kernel])
            terms = where(givens[KEPT], terms - (mean - self.rough_d) * sensitivity, 0)
        return scattered(read, terms, givens)


def of_operand(spec: AttentionSpec, which: int, rows: Array, operand: Array) -> Array:
    """The gradient of k or v, from the kernel's rows for each sequence and head."""
    batch, heads, keys, size = rows.extents
    if not guards().equal(heads, own := operand.extents[1]):
        rows = reductions.sum(views.reshape(casts.widen(rows), (batch, own, -1, keys, size)), 2)
    if not spec.pages:
        return rows
    if 0 in rows.extents:
        return zeros(operand.extents, dtype=rows.dtype)
    givens = {B: place(batch, 0, 4), J: place(keys, 2, 4)}
    page = casts.convert(on_grid(spec.pages[which - KEY], givens, checks=False), dt.int64)
    at = [page, iota(rows.extents, 1), iota(rows.extents, 2) % operand.shape[2], iota(rows.extents, 3)]
    return scatter_add(operand.extents, rows, views.broadcast_together(at, "attention"))
