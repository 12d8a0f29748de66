"""Translations and plans are shared by all graphs of one structure, for as long as their guards hold."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.cudnn import checks
from fusewright.cudnn.description import Description
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.packs import Declaration
from fusewright.cudnn.strides import Form
from fusewright.cudnn.translate import Slot, Translation, translate
from fusewright.ir import index as ix
from fusewright.ir.choices import CANDIDATES, Choices
from fusewright.ir.errors import ScheduleError
from fusewright.ir.nodes import Input, Node
from fusewright.ir.target import Target
from fusewright.plan import Plan, build_plan
from fusewright.plan.cache import Versions
from fusewright.runtime.executable import Signature
from fusewright.runtime.memory import HOST, Layout
from fusewright.system import forks

_MOST_STRUCTURES = 512
#: With dynamic shapes, a matmul keeps its tile sizes until a length changes by this factor.
_DYNAMIC_SLACK = 16
_lock = forks.lock()


class PlanRequest(NamedTuple):
    """Selects one of a graph's plans. `candidate` indexes the tuner's `CANDIDATES`."""

    target: Target
    candidate: int
    is_dynamic: bool


@functools.lru_cache(_MOST_STRUCTURES)
def _translations(structure: str, tf32: bool) -> Versions[Translation]:
    return Versions(lambda translation, given: translation.match(given))


class Instance:
    """A description that has passed every check, with its translation."""

    def __init__(self, description: Description, tf32: bool = True) -> None:
        checks.check(description)
        self.description, self.tf32, self._given = description, tf32, description.symbols()
        with _lock:
            known = _translations(description.structure(), tf32)
            self.translation = known.find(self._given) or known.add(translate(description, tf32))
        self._symbols = self.translation.match(self._given) or {}
        self._forms = {tensor: self._concrete(form) for tensor, form in self.translation.forms.items()}
        for tensor, form in self._forms.items():
            checks.require_bounded(description.tensors[tensor], *form)
        slots = *self.translation.in_memory, *self.translation.by_value
        #: What is expected of each array of a pack: first those in memory, then those that are passed by value.
        self.declarations = [self._declared(x, at in self.translation.graph.writes) for at, x in enumerate(slots)]

    def _concrete(self, form: Form) -> tuple[tuple[int, ...], tuple[int, ...]]:
        dim, stride = (tuple(ix.evaluate(x, self._symbols) for x in part) for part in form)
        return dim, stride

    def _declared(self, slot: Slot, is_written: bool) -> Declaration:
        attrs = self.description.tensors[slot.tensor]
        layout = Layout(slot.dtype, *self._concrete(slot.form), HOST, attrs.alignment_for(slot.dtype.itemsize))
        checks.require_bounded(attrs, layout.shape, layout.strides)
        if is_written and layout.overlaps_itself:
            raise GraphError(f"{attrs} is an output, but with strides {layout.strides} its elements overlap.")
        return Declaration(slot.tensor, attrs, self.translation.types[slot.tensor], layout, is_written)

    def inferred(self, tensor: int) -> dict[str, Any]:
        """The attributes that translation inferred for a tensor."""
        found: dict[str, Any] = {}
        if tensor in self.translation.types:
            found["data_type"] = self.translation.types[tensor]
        if tensor in self._forms:
            found["dim"], found["stride"] = self._forms[tensor]
        return found

    def plan(
        self, request: PlanRequest, alignments: tuple[int, ...], aliases: Mapping[int, int]
    ) -> tuple[Plan, dict[str, Any]]:
        """A plan and its symbols' values. `aliases` maps an array to an earlier one that is the same view of memory."""
        with _lock:
            plans = self.translation.plans.of((request, alignments, tuple(aliases.items())))
            plan = plans.find(self._given) or plans.add(self._planned(request, alignments, aliases))
        return plan, plan._executable.match(self._given) or {}

    def _planned(self, request: PlanRequest, alignments: tuple[int, ...], aliases: Mapping[int, int]) -> Plan:
        target, choices = request.target, Choices()._replace(**CANDIDATES[request.candidate])
        graph = self.translation.graph
        writes = {aliases.get(position, position): position for position in graph.writes}
        if len(writes) < len(graph.writes):
            shared = (at for at in graph.writes if at in (*aliases, *aliases.values()))
            names = ", ".join(str(self.declarations[at].attrs) for at in shared)
            raise GraphError(f"some of the outputs {names} have the same array. Give each its own.")
        guards, _ = self.translation.guards.given(self._given)
        guards.slack = _DYNAMIC_SLACK if request.is_dynamic else 1
        guards.keeps_sizes = True  # graphs of one structure share their plans, whatever their sizes
        for alias, first in aliases.items():
            for a, b in zip(graph.inputs[alias].shape, graph.inputs[first].shape, strict=True):
                guards.equal(a, b)

        def merged(node: Node) -> Node:
            if isinstance(node, Input) and node.position in aliases:
                return Input((), node.shape, node.dtype, aliases[node.position])
            return node

        graph = graph.rewritten(merged)
        inputs = (replace(buffer, alignment=known) for buffer, known in zip(graph.inputs, alignments, strict=True))
        graph = replace(graph, inputs=tuple(inputs), writes={first: graph.writes[at] for first, at in writes.items()})
        signature = Signature(tuple(f"v{slot.tensor}" for slot in self.translation.by_value))
        try:
            return build_plan(graph, guards, target, signature, choices=choices)
        except ScheduleError as error:
            raise cudnnGraphNotSupportedError(f"the graph has no plan for {target}: {error}") from None
