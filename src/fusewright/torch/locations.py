"""Finds the line of the user's source that each op and kernel comes from, as "file:line"."""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Sequence

import torch
from torch import fx

from fusewright.explain.summary import Kernel
from fusewright.ir.nodes import View
from fusewright.plan import Plan

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))


class Label(str):
    """An op's name, as the label of a traced region's nodes. It also says which of the region's steps made them."""

    step: int

    @classmethod
    def of(cls, name: str, step: int) -> "Label":
        label = cls(name)
        label.step = step
        return label


@functools.lru_cache(maxsize=1024)
def _innermost(stack_trace: str) -> str | None:
    """The innermost frame outside PyTorch, or the innermost of all if the model is PyTorch's own."""
    frames = _FRAME.findall(stack_trace)
    outside = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    return ":".join((outside or frames)[-1]) if frames else None


def of_node(node: fx.Node) -> str | None:
    """A backward op has its forward op's line. One that a pass has made without a line takes a neighbour's."""
    for near in itertools.chain([node], node.all_input_nodes, node.users):
        if (near is node or near.op == "call_function") and (found := _innermost(near.meta.get("stack_trace") or "")):
            return found
    return None


def _steps_of(kernel: Kernel, names: Sequence[str]) -> list[int]:
    """A plan from the disk cache does not say which nodes a kernel computes, and only its ops' names can tell."""
    steps: set[int] = set()
    for fusion, nodes in kernel._computed:
        labels = [fusion.labels.get(x) for x in nodes if x not in fusion.reads and x.args and not isinstance(x, View)]
        steps.update(label.step for label in labels if isinstance(label, Label))
    return sorted(steps) or [at for at, name in enumerate(names) if name in kernel.ops] or list(range(len(names)))


class LocatedPlan(Plan):
    """A region's plan at one place in a model, whose kernels have their locations. It equals the plan at any other."""

    def __init__(self, plan: Plan, names: Sequence[str], locations: Sequence[str | None]) -> None:
        """Each of the region's steps has a name and a location."""
        vars(self).update(vars(plan))
        self._shared, kernels = plan, []
        for kernel in plan.kernels:
            own = filter(None, (locations[step] for step in _steps_of(kernel, names)))
            kernels.append(dataclasses.replace(kernel, locations=tuple(dict.fromkeys(own))))
        self.kernels = tuple(kernels)

    def __eq__(self, other: object) -> bool:
        return self._shared is getattr(other, "_shared", other)

    def __hash__(self) -> int:
        return hash(self._shared)
