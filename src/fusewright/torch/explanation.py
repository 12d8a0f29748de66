"""`fusewright.torch.explain`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusewright.plan import Kernel, Plan
from fusewright.torch.compiler import compile_graph, parse
from fusewright.torch.report import Fallback, describe


class Explanation:
    """What a compiled call runs, forward and backward. Print it to see each graph in running order."""

    def __init__(self) -> None:
        self._graphs: list[tuple[str, Sequence[Plan | Fallback]]] = []

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One for each launch."""
        plans = (part for _, parts in self._graphs for part in parts if isinstance(part, Plan))
        return tuple(kernel for plan in plans for kernel in plan.kernels)

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """Each op left to PyTorch. Views, allocations and arithmetic on sizes are no work, and are not listed."""
        return tuple(part for _, parts in self._graphs for part in parts if isinstance(part, Fallback))

    def __str__(self) -> str:
        return "\n".join(describe(*graph) for graph in self._graphs) or "Dynamo found no graph to compile."

    __repr__ = __str__

    def _backend(self, options: Mapping[str, Any] | None) -> Callable[..., Any]:
        """A back end that reports here, and compiles a backward pass without waiting for it to run."""
        parsed = parse(options)

        def backend(module: Any, inputs: Sequence[Any]) -> Any:
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                return compile_graph(module, inputs, parsed, lambda *graph: self._graphs.append(graph))

        return backend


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
    compiled = torch.compile(
        getattr(function, "_orig_mod", function), backend=explanation._backend(options), dynamic=dynamic
    )
    torch.compiler.reset()
    try:
        compiled(*args, **kwargs)
    finally:
        torch.compiler.reset()
    return explanation
