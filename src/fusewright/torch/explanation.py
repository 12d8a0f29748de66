"""`fusewright.torch.explain` and `profile`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import counters

from fusewright.api.traceable import name_of
from fusewright.explain import units
from fusewright.plan import Kernel, Plan
from fusewright.torch.compiler import compile_graph
from fusewright.torch.options import parse
from fusewright.torch.report import Fallback, Parts, describe


def _graph_breaks() -> Counter[str]:
    """How often Dynamo has given each reason in this process. The second kind makes it skip a whole frame."""
    return Counter(counters["graph_break"]) + Counter(counters["unimplemented"])


def _summary(reason: str) -> str:
    """Dynamo's title and its first line of explanation, without the hints that follow."""
    return ": ".join(line.strip().removeprefix("Explanation: ") for line in reason.splitlines()[:2])


class Explanation:
    """What a compiled call runs, forward and backward. Print it to see each graph in running order."""

    def __init__(self) -> None:
        self._graphs: list[tuple[str, Parts]] = []
        self._title = "Explanation"
        #: Why Dynamo left parts of the program out of its graphs, so that they run in eager. Each reason is here once.
        self.graph_breaks: tuple[str, ...] = ()

    def _parts(self, kind: type) -> list[Any]:
        return [part for _, parts in self._graphs for part in parts if isinstance(part, kind)]

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernels in running order, with one entry for each launch."""
        return tuple(kernel for plan in self._parts(Plan) for kernel in plan.kernels)

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """The ops left to PyTorch. Views, allocations and arithmetic on sizes launch nothing, and are not listed."""
        return tuple(self._parts(Fallback))

    def __str__(self) -> str:
        ceilings = {plan._target: units.rate(plan._ceiling, "B") for plan in self._parts(Plan) if plan._ceiling}
        lines = [describe(*graph) for graph in self._graphs]
        lines += (f"the ceiling for {target} is {rate}" for target, rate in ceilings.items())
        lines = lines or ["Dynamo found no graph to compile."]
        return "\n".join([*lines, *(f"graph break: {reason}" for reason in self.graph_breaks)])

    __repr__ = __str__

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained page: the running order, each distinct plan's graph, and the kernels' source."""
        from fusewright.explain import page  # on first use, to keep the back end's import short

        def shown(part: Plan | Fallback) -> Plan | page.LeftOp:
            return part if isinstance(part, Plan) else page.LeftOp(*part, part.location, part.microseconds)

        graphs = [(kind, list(map(shown, parts))) for kind, parts in self._graphs]
        page.write(path, page.of_graphs(self._title, graphs, self.graph_breaks))

    def _backend(self, options: Mapping[str, Any] | None) -> Callable[..., Any]:
        """A back end that reports to this explanation, and compiles each backward pass along with its forward pass."""
        parsed = parse(options)

        def backend(module: Any, inputs: Sequence[Any]) -> Any:
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                return compile_graph(module, inputs, parsed, lambda *graph: self._graphs.append(graph))

        return backend

    def _call(self, function: Any, args: Any, kwargs: Any, backend: Any, dynamic: Any) -> None:
        function = getattr(function, "_orig_mod", function)
        self._title = name_of(function)
        if getattr(function, "_compiled_call_impl", None):  # after `Module.compile`, a call would keep its own back end
            function = function._call_impl
        compiled = torch.compile(function, backend=backend, dynamic=dynamic)
        torch.compiler.reset()
        earlier = _graph_breaks()
        try:
            compiled(*args, **kwargs)
            self.graph_breaks = tuple(dict.fromkeys(map(_summary, _graph_breaks() - earlier)))
        finally:
            torch.compiler.reset()


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    **kwargs: Any,
) -> Explanation:
    """Compile and call a function or module once, and list our kernels and the ops left to PyTorch.

    `options` and `dynamic` are those of `torch.compile`. Dynamo's caches are cleared before and after.
    """
    explanation = Explanation()
    explanation._call(function, args, kwargs, explanation._backend(options), dynamic)
    return explanation


def profile(
    function: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    **kwargs: Any,
) -> Explanation:
    """As `explain`, with the time of each kernel and each fallback, and each kernel's share of the memory bandwidth.

    Backward passes are timed too, and leave no gradients. Tensors and random state end as after one call.
    """
    from fusewright.torch.runtime import profiling  # on first use, since it loads the planner

    explanation, timer = Explanation(), profiling.Timer()
    untimed = explanation._backend(options)

    def backend(module: Any, inputs: Sequence[Any]) -> Any:
        with timer.watching():
            return profiling.with_backward(untimed(module, inputs))

    explanation._call(function, args, kwargs, backend, dynamic)
    explanation._graphs = [(kind, timer.timed(parts)) for kind, parts in explanation._graphs]
    return explanation
