"""Times a compiled graph's kernels while it runs, on the tensors that reach its regions."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from fusewright.api.profiling import measure
from fusewright.ir.errors import FusewrightError
from fusewright.plan import Plan
from fusewright.torch.metadata import leaves
from fusewright.torch.report import FATAL_ERRORS, Parts, first_line, log
from fusewright.torch.runtime.region import Region, observers


class _StopBackward(Exception):
    """Ends a backward pass before its gradients reach any of the user's tensors or hooks."""


def _stop(*_: Any) -> None:
    raise _StopBackward


def _backward_node(output: Any, earlier: Collection[Any]) -> Any:
    """Autograd's node for the compiled graph that made the output or its base."""
    node = output.grad_fn
    while node is not None and node not in earlier:
        if node.name() == "CompiledFunctionBackward":
            return node
        node = node.next_functions[0][0] if node.next_functions else None
    return None


def _run_backward(results: Any, earlier: Collection[Any]) -> None:
    """Runs the compiled graph's backward node alone. It retains the graph for the user's own backward pass."""
    nodes = {x: node for x in leaves(results, torch.Tensor) if (node := _backward_node(x, earlier))}
    if not nodes:
        return
    node = next(iter(nodes.values()))
    edges = [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]
    try:
        with node.register_hook(_stop), contextlib.suppress(_StopBackward):
            torch.autograd.grad(list(nodes), edges, list(map(torch.ones_like, nodes)), retain_graph=True)
    except FATAL_ERRORS:
        raise
    except RuntimeError as error:  # the user did not ask for a backward pass, so it need not work
        log.warning("a backward pass could not be timed: %s", first_line(error))


class TimedGraph:
    """One of Dynamo's graphs, whose passes are at `positions` in `graphs`. Their plans are replaced with timed ones."""

    def __init__(self, compiled: Callable[..., Any], graphs: list[tuple[str, Parts]], positions: range) -> None:
        self._compiled, self._graphs = compiled, graphs
        self._untimed = {graphs[position][0]: position for position in positions}
        self._known: dict[tuple[Any, ...], Plan] = {}

    def run(self, *args: Any) -> Any:
        earlier = {x.grad_fn for x in leaves(args, torch.Tensor)}
        with self._timing("forward" if "forward" in self._untimed else "inference"):
            results = self._compiled(*args)
        if "backward" in self._untimed:
            with self._timing("backward"):
                _run_backward(results, earlier)
        return results

    @contextlib.contextmanager
    def _timing(self, kind: str) -> Iterator[None]:
        if kind not in self._untimed:
            yield
            return
        found: list[Plan | None] = []
        observers.append(observe := lambda region, args: found.append(self._measured(region, args)))
        try:
            yield
        finally:
            observers.remove(observe)
        parts = self._graphs[self._untimed[kind]][1]
        if len(found) == sum(isinstance(part, Plan) for part in parts):  # an unvalidated graph first runs in eager
            timed = iter(found)
            parts = [(next(timed) or part) if isinstance(part, Plan) else part for part in parts]
            self._graphs[self._untimed.pop(kind)] = kind, parts

    def _measured(self, region: Region, args: tuple[Any, ...]) -> Plan | None:
        """The timed plan, which identical layers share. None if the region refuses the call and falls back to eager."""
        try:
            call = region._locate(args, {})
            key = region, *(view[0] for view in call.tensor_views), *(n for n in call.numbers if isinstance(n, int))
            if key not in self._known:
                self._known[key] = measure(call)
        except FATAL_ERRORS:
            raise
        except FusewrightError:
            return None
        return self._known[key]
