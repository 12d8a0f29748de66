"""A function's plans by the structure of their graphs, so that a new trace that is like an old one plans nothing."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fusewright.api.tracing import Traced
from fusewright.plan import Plan
from fusewright.runtime.memory import Device
from fusewright.system import forks

_MOST_GRAPHS = 256


class PlanCache:
    def __init__(self) -> None:
        self._plans: dict[Hashable, list[Plan]] = {}  # the most recently used last
        self._lock = forks.lock()

    def of(self, arguments: Hashable, traced: Traced, device: Device, row_major: bool) -> list[Plan]:
        """The list to which this graph's plans belong. Equal nodes are one object, so equal graphs have equal keys."""
        graph, guards = traced.graph, traced.guards
        orders = tuple((position, tuple(order)) for position, order in graph.orders.items())
        number_types = tuple(type(guards.typical[name]) for name in traced.signature.numbers)
        structure = graph.inputs, graph.outputs, tuple(graph.writes.items()), orders, tuple(guards.steps)
        key: Any = arguments, structure, traced.signature, number_types, device, row_major
        with self._lock:
            self._plans[key] = plans = self._plans.pop(key, [])
            if len(self._plans) > _MOST_GRAPHS:
                del self._plans[next(iter(self._plans))]
        return plans
