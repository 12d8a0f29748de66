"""Plans in the disk cache, so that another process need not make them again."""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fusewright.ir.graph import Graph
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.plan.plan import Plan
from fusewright.system import cache


@functools.cache
def _edition() -> str:
    """Any change to the package may change a plan."""
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.*")):
        if "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def remembered(name: str, graph: Graph, guards: Guards, target: Target, build: Callable[[], Plan]) -> Plan:
    """The name, with the inputs' layouts and numbers, must fix the graph and the choices.

    The plan can run and be listed, but has lost its schedules and which kernel computes what.
    """

    def pickled() -> bytes:
        plan = build()
        kernels = tuple(replace(kernel, _schedule=None, _computed=()) for kernel in plan.kernels)
        return pickle.dumps((kernels, plan._executable))

    recipe = repr(
        (_edition(), name, target, os.cpu_count(), graph.inputs, guards.typical, guards.varying, list(guards.steps))
    )
    kernels, executable = pickle.loads(cache.fetch(recipe, "plan", pickled))
    return Plan(kernels, graph, target, executable)
