"""Caches of plans: in memory, where guards say which calls a plan serves, and on disk, for other processes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from fusewright.ir.graph import Graph
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.plan.plan import Plan
from fusewright.runtime.executable import Signature
from fusewright.system import cache
from fusewright.system.bounded import BoundedCache

T = TypeVar("T")

_MOST_KEYS, _MOST_VERSIONS = 256, 128


class Versions(Generic[T]):
    """Versions of one thing, newest first, each of which serves the calls that pass its guards.

    `match` takes a version and a call's symbols, and returns None if a guard fails.
    """

    def __init__(self, match: Callable[[T, dict[str, Any]], object]) -> None:
        self._match, self._versions = match, list[T]()

    def find(self, given: dict[str, Any]) -> T | None:
        return next((version for version in self._versions if self._match(version, given) is not None), None)

    def add(self, version: T) -> T:
        if version not in self._versions:
            self._versions = [version, *self._versions[: _MOST_VERSIONS - 1]]
        return version


def plan_versions() -> Versions[Plan]:
    return Versions(lambda plan, given: plan._executable.match(given))


class PlanCache:
    """The plans for the most recently used keys. A key must fix everything about a plan that its guards do not."""

    def __init__(self) -> None:
        self._plans = BoundedCache[object, Versions[Plan]](_MOST_KEYS)

    def of(self, key: tuple[object, ...]) -> Versions[Plan]:
        return self._plans.store(key, self._plans.get(key) or plan_versions())


def graph_key(graph: Graph, guards: Guards, signature: Signature) -> tuple[object, ...]:
    """A key for a traced graph's structure. Nodes are interned, so equal graphs have equal keys."""
    orders = tuple((position, tuple(order)) for position, order in graph.orders.items())
    number_types = tuple(type(guards.hints[name]) for name in signature.numbers)
    writes = tuple(graph.writes.items())
    return graph.inputs, graph.outputs, writes, orders, tuple(guards.steps), signature, number_types


@functools.cache
def _package_digest() -> str:
    """A hash of the package's files, since any change to them may change a plan."""
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.*")):
        if "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def source_digest() -> str:
    """What every key of a cache must hold of this version of fusewright."""
    return _package_digest()


def remembered(name: str, graph: Graph, guards: Guards, target: Target, build: Callable[[], Plan]) -> Plan:
    """A plan from the disk cache. `name`, with the inputs' layouts and numbers, must fix the graph and the choices.

    The plan can run and be printed, but lacks its schedules, and the record of which kernel computes which node.
    """
    from fusewright.plan.saved import cached  # on first use, to keep the package's import short

    call = graph.inputs, guards.hints, guards.varying, list(guards.steps)
    recipe = repr((source_digest(), name, target, os.cpu_count(), *call))
    try:
        kernels, executable = cached.loads(cache.find(recipe, "plan") or b"")
    except cached.Unreadable:
        built = build()
        kernels = tuple(replace(kernel, _schedule=None, _computed=()) for kernel in built.kernels)
        executable = built._executable
        with contextlib.suppress(cached.Unstorable):
            cache.store(recipe, "plan", cached.dumps((kernels, executable)))
    plan = Plan(kernels, graph, target, executable)
    plan._recipe = recipe
    return plan
