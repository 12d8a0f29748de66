"""A traced call as a pure function of lists, which is the form that derivatives and PyTorch's custom ops need.

These functions continue the call's recording. So the user's Python does not run again, and a gradient is that of
what the forward pass computed, whatever has changed outside since.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from fusewright.api import trees
from fusewright.api.custom import UNDECLARED, declared_gradients
from fusewright.api.residuals import to_save, with_forward_bits
from fusewright.api.specializations import Specialization
from fusewright.api.traceable import Traceable
from fusewright.api.tracing import Call, Traced
from fusewright.api.trees import Slot
from fusewright.ir.errors import ArgumentError
from fusewright.ir.graph import replaced
from fusewright.ir.nodes import Input, Node
from fusewright.ops import views
from fusewright.ops.array import Array, as_array
from fusewright.ops.gradients import between, pull_back
from fusewright.ops.trace import current


class Flat:
    """The arrays and numbers are the arguments', then those from outside, as in the trace of the call.

    `saving(arrays, numbers, wanted, shares)` gives the function's result, for each array its new value or None, and
    the residuals that the `wanted` arrays' gradients need. With `shares`, a result that an op asks to have saved, such
    as attention's, is also that residual. `row_major` is the same with row-major results.
    """

    def __init__(self, function: Traceable, call: Call, traced: Traced) -> None:
        """`call` has slots for its leaves."""
        assert traced.recording
        self._settings, self.call, self.recording = function._settings, call, traced.recording
        self._stores = traced.retraced is not None  # then the result is a pair, with the arrays stored outside
        self.residuals = functools.cache(self._residuals)
        self.differentiable = functools.cache(self._differentiable)
        self.saving = function._continued(self._saving, self.recording)
        self.row_major = function._continued(self._saving, self.recording, is_row_major=True)
        self._derived = function._continued(self._pulled, self.recording)
        self.is_declared = function._settings.backward is not None
        # The result's arrays, then the new values.
        self.made = [x for x in trees.leaves((self.recording.result, self.recording.lasts)) if isinstance(x, Node)]

    def _arrays(self, nodes: Any, arrays: Sequence[Array]) -> Any:
        """A tree of recorded nodes as arrays. A copy of a lazily negated tensor is not negated, and so needs a fix."""
        pairs = zip(self.recording.firsts, arrays, strict=True)
        fixes = {first: x.node for first, x in pairs if isinstance(first, Input) != isinstance(x.node, Input)}
        new = replaced([x for x in trees.leaves(nodes) if isinstance(x, Node)], fixes) if fixes else {}
        return trees.map_leaves(lambda x: Array(new.get(x, x)) if isinstance(x, Node) else x, nodes)

    def _residuals(self, wanted: tuple[bool, ...]) -> list[Node]:
        """The values to save. A hand-written schedule covers only the results, so with one the sums are recomputed."""
        trace, sources = self.recording.trace, list(itertools.compress(self.recording.firsts, wanted))
        nodes = [] if self.is_declared else to_save(trace, self.made, sources)
        return [x for x in nodes if not self._settings.by_hand or x in trace.residuals]

    def _saving(self, arrays: Sequence[Array], _: Sequence[Any], wanted: tuple[bool, ...], shares: bool) -> Any:
        saved = self.residuals(tuple(wanted))
        nodes = [*self.made, *saved]
        new = dict(zip(nodes, with_forward_bits(self.made, nodes, {}) if saved else nodes, strict=True))
        recorded = self.recording.result, self.recording.lasts, saved
        renewed = trees.map_leaves(lambda x: new[x] if isinstance(x, Node) else x, recorded)
        result, news, residuals = self._arrays(renewed, arrays)
        asked = {new[node] for node in saved if shares and node in self.recording.trace.residuals}
        made = {x.node: x for x in trees.leaves(result) if isinstance(x, Array) and x.node in asked}
        return result, news, [made.get(x.node, x) for x in residuals]

    def _pulled(
        self,
        arrays: Sequence[Array],
        _: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Sequence[bool],
        saved: Sequence[Array],
        fills: bool,
    ) -> Any:
        """An array that no cotangent reaches gets None, or with `fills` zeros."""
        pairs = [(node, as_array(g)) for node, g in zip(self.made, cotangents, strict=False) if g is not None]
        results, firsts = [node for node, _ in pairs], self.recording.firsts
        sources = {node: at for at, node in reversed(list(enumerate(firsts))) if wanted[at]}  # an alias gets none
        reached = between(current(), results, list(sources))
        sources = {node: at for node, at in sources.items() if fills or self._has_empty or node in reached}
        residuals = zip(self.residuals(tuple(wanted)) if saved else (), saved, strict=True)
        known = {node: x.node for node, x in residuals if views.same_extents(Array(node).extents, x.extents)}
        gradients = [x.node for x in pull_back(results, [g for _, g in pairs], list(sources))]
        found = dict(zip(sources.values(), with_forward_bits(self.made, gradients, known), strict=True))
        return self._arrays([found.get(position) for position in range(len(firsts))], arrays)

    def _differentiable(self, wanted: tuple[bool, ...]) -> list[bool]:
        """For each array that the call makes, whether a gradient leads from it to one of the wanted inputs."""
        reached = between(self.recording.trace, self.made, list(itertools.compress(self.recording.firsts, wanted)))
        return [
            self.is_declared or node in reached or (self._has_empty and node.dtype.kind == "f") for node in self.made
        ]

    @functools.cached_property
    def _has_empty(self) -> bool:
        """An op on an empty array is traced as a constant. So any float result may depend on any input, by zeros."""
        return any(0 in first.shape for first in self.recording.firsts)

    @functools.cached_property
    def depends_on_numbers(self) -> bool:
        """Whether the recording holds only for some values of the call's Python numbers."""
        guards = self.recording.trace.guards
        return any(guards.is_per_call(step.value) for step in guards.steps)

    def require_gradients(self, wanted: Sequence[bool]) -> None:
        positional = sum(leaf is Slot.ARRAY for leaf in self.call._replace(kwargs={}).leaves)
        if self.is_declared and any(wanted[positional:]):
            raise ArgumentError(UNDECLARED)

    def gradients(
        self,
        arrays: Sequence[Any],
        numbers: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Sequence[bool],
        residuals: Sequence[Any],
        fills: bool = False,
    ) -> list[Any]:
        """For each array, its gradient or None. There is a cotangent or None for each array that the call makes."""
        backward = self._settings.backward
        if backward is None:
            given = (arrays, numbers, cotangents, wanted, residuals)
            gradients: list[Any] = self._derived(*map(list, given), fills)
            return gradients
        result, rest = self.recording.result[0] if self._stores else self.recording.result, iter(cotangents)
        shaped = trees.map_leaves(lambda leaf: next(rest) if isinstance(leaf, Node) else None, result)
        values = {Slot.ARRAY: iter(arrays), Slot.NUMBER: iter(numbers)}
        call = self.call.mapped(lambda leaf: next(values[leaf]) if isinstance(leaf, Slot) else leaf)
        found = declared_gradients(backward, shaped, call)
        return [*found, *[None] * (len(arrays) - len(found))]


def flat_of(function: Traceable, specialization: Specialization) -> Flat:
    if specialization.flat is None:
        if specialization.traced.recording is None:
            function.__wrapped__()  # a loaded plan or a compiled schedule, which says that it has no gradient
        specialization.flat = Flat(function, specialization.call, specialization.traced)
    flat: Flat = specialization.flat
    return flat
