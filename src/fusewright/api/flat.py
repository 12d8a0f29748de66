"""A call as a pure function of lists, which is the form that derivatives and PyTorch's custom ops need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.api import trees
from fusewright.api.closure import Closure
from fusewright.api.custom import UNDECLARED, declared_gradients, with_identity
from fusewright.api.function import Function
from fusewright.api.tracing import Call, Traced, invoke
from fusewright.api.trees import Slot
from fusewright.api.variants import Variant
from fusewright.ir.errors import ArgumentError, TracingError
from fusewright.ir.graph import replaced
from fusewright.ops import views
from fusewright.ops.array import Array, Storage, as_array
from fusewright.ops.gradients import pull_back
from fusewright.ops.trace import current
from fusewright.runtime.adapters import Loan


class _Opaque:
    """Keeps `fw.jit` from searching a function for arrays, when all of them are its arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


class _RowMajor(Function):
    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], loans: Sequence[Loan], aliases: Mapping[int, int]
    ) -> Traced:
        traced = super()._trace(args, kwargs, loans, aliases)
        return traced.laid_out(range(len(node.shape)) for node in traced.graph.outputs)


class Flat:
    """The arrays are the arguments', then the closure's, then those `captured`, as in a trace of the call.

    `forward(arrays, numbers)` gives the function's result, and for each array its new value or None. `saving` also
    gives the residuals.
    """

    def __init__(
        self, function: Function, call: Call, closure: Closure, captured: Sequence[Any], aliases: Mapping[int, int]
    ) -> None:
        self._function, self._backward, self.call = function.__wrapped__, function._backward, call
        self.closure, self._captured, self._aliases = closure, captured, aliases
        self.forward = Function(_Opaque(self._forward), _settings=function._settings)
        self.saving = Function(_Opaque(self._saving), _settings=function._settings)
        self.row_major = _RowMajor(_Opaque(self._forward), _settings=function._settings)
        self._derived = Function(_Opaque(self._pulled), _settings=function._settings)

    def filled(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> Call:
        values = {Slot.ARRAY: iter(arrays), Slot.NUMBER: iter(numbers)}
        return self.call.mapped(lambda leaf: next(values[leaf]) if isinstance(leaf, Slot) else leaf)

    @functools.cached_property
    def given(self) -> int:
        """How many of the arrays are arguments."""
        return sum(leaf is Slot.ARRAY for leaf in self.call.leaves)

    def _forward(self, arrays: Sequence[Array], numbers: Sequence[Any]) -> tuple[Any, list[Array | None]]:
        if self.closure.arrays() is None:
            raise TracingError(
                "a value that the function reads from outside has changed since its forward pass, so its gradient "
                "is unknown. Pass that value as an argument."
            )
        cells = [Array(Storage(x.node, x.storage.is_row_major)) for x in arrays]
        cells = [cells[self._aliases.get(position, position)] for position in range(len(cells))]
        current().stand_for(zip(self._captured, cells[len(cells) - len(self._captured) :], strict=True))
        outside, before = iter(cells[self.given :]), [cell.node for cell in cells]
        result, _ = invoke(self._function, self.filled(cells, numbers), lambda _: next(outside))
        news = [None if x.node is before[i] or i in self._aliases else x.copy() for i, x in enumerate(cells)]
        return trees.map_leaves(lambda x: as_array(x).copy() if trees.is_array(x) else x, result), news

    def _saving(self, arrays: Sequence[Array], numbers: Sequence[Any]) -> tuple[Any, list[Array | None], list[Array]]:
        result, news = self._forward(arrays, numbers)
        made = {x.node: x for x in trees.leaves(result) if isinstance(x, Array)}  # these need no second buffer
        return result, news, [made.setdefault(node, Array(node)) for node in current().residuals]

    def _pulled(
        self,
        arrays: Sequence[Array],
        numbers: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Sequence[bool],
        saved: Sequence[Array],
    ) -> list[Array | None]:
        arrays = list(map(with_identity, arrays))
        made = [x for x in trees.leaves(self._forward(arrays, numbers)) if isinstance(x, Array)]
        pairs = [(x.node, as_array(g)) for x, g in zip(made, cotangents, strict=False) if g is not None]
        sources = [x.node for x, is_wanted in zip(arrays, wanted, strict=True) if is_wanted]
        residuals = zip(list(current().residuals), saved, strict=False)
        known = {node: x.node for node, x in residuals if views.same_extents(Array(node).extents, x.extents)}
        gradients = [x.node for x in pull_back([node for node, _ in pairs], [g for _, g in pairs], sources)]
        found = map(replaced(gradients, known).__getitem__, gradients)
        return [Array(next(found)) if is_wanted else None for is_wanted in wanted]

    @property
    def is_declared(self) -> bool:
        return self._backward is not None

    def require_gradients(self, wanted: Sequence[bool]) -> None:
        positional = sum(leaf is Slot.ARRAY for leaf in self.call._replace(kwargs={}).leaves)
        if self.is_declared and any(wanted[positional:]):
            raise ArgumentError(UNDECLARED)

    def gradients(
        self,
        arrays: Sequence[Any],
        numbers: Sequence[Any],
        form: Any,
        cotangents: Sequence[Any],
        wanted: Sequence[bool],
        residuals: Sequence[Any] = (),
    ) -> list[Any]:
        """For each array, its gradient or None.

        There is a cotangent or None for each array that `forward` gives. `form` is the result's outline.
        """
        if self._backward is None:
            gradients: list[Any] = self._derived(
                list(arrays), list(numbers), list(cotangents), list(wanted), list(residuals)
            )
            return gradients
        given = iter(cotangents)
        shaped = trees.map_leaves(lambda leaf: next(given) if leaf is Slot.ARRAY else None, form)
        found = declared_gradients(self._backward, shaped, self.filled(arrays, numbers))
        return [*found, *[None] * (len(arrays) - len(found))]


def flat_of(function: Function, variant: Variant) -> Flat:
    if variant.flat is None:
        traced = variant.traced
        variant.flat = Flat(function, variant.call, traced.closure, traced.captured, variant.aliases)
    flat: Flat = variant.flat
    return flat
