"""Times a compiled graph's kernels and fallbacks while it runs, on the tensors that reach them."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from fusewright.api.profiling import measure
from fusewright.ir.errors import FusewrightError
from fusewright.plan import Plan
from fusewright.runtime import stopwatch
from fusewright.torch.aliasing import written_parameters
from fusewright.torch.metadata import device_of, leaves, mapped
from fusewright.torch.report import FATAL_ERRORS, Fallback, Parts, first_line, log
from fusewright.torch.runtime.host_code import WATCHER, Call
from fusewright.torch.runtime.region import Region, observers

#: The higher-order ops that write nothing and have no other effect.
_PURE = ("flex_attention", "associative_scan", "auto_functionalized", "triton_kernel_wrapper_functional", "run_")
#: Beside those of c10d, the namespaces of collectives, and of ops that free memory or switch streams.
_WITH_EFFECTS = ("_dtensor", "symm_mem", "fsdp", "inductor", "streams")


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


def with_backward(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The function of one of Dynamo's graphs, whose first call also runs its backward pass, if it has one."""
    has_run = False

    def run(*args: Any) -> Any:
        nonlocal has_run
        earlier = {x.grad_fn for x in leaves(args, torch.Tensor)}
        results = compiled(*args)
        if not has_run:
            has_run = True
            _run_backward(results, earlier)
        return results

    return run


def _can_repeat(op: Any) -> bool:
    """Whether the op has no effect but on its tensors' values. One that returns and writes nothing has another."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        return bool(op.name().startswith(_PURE))
    if not isinstance(op, torch._ops.OpOverload):
        return True
    if "c10d" in op.namespace or op.namespace in _WITH_EFFECTS or torch.Tag.inplace_view in op.tags:
        return False
    return bool(op._schema.returns or op._schema.is_mutable)


def _written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    if not isinstance(op, torch._ops.OpOverload):
        return []
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | dict(kwargs)
    names = [*written_parameters(op._schema), "running_mean", "running_var"]  # a batch norm's schema may not mark those
    return leaves([given.get(name) for name in names], torch.Tensor)


def _outline(x: Any) -> Any:
    return (x.dtype, x.device, x.shape, x.stride()) if x.layout is torch.strided and not x.is_nested else id(x)


def _gpu_of(values: Any) -> Any:
    devices = [x.device for x in leaves(values, torch.Tensor)] + leaves(values, torch.device)
    return next((device for device in devices if device.type == "cuda"), None)


def _repeated(run: Callable[[], Any], written: Sequence[Any], gpu: Any) -> float:
    """The median time of several runs. The written tensors and the random state end as they began."""
    saved = [(x.data, x.clone()) for x in written]

    def reset() -> None:
        for x, old in saved:
            x.copy_(old)

    device, stream = device_of(gpu or torch.device("cpu")), torch.cuda.current_stream(gpu).cuda_stream if gpu else 0
    with torch.random.fork_rng(devices=[gpu] if gpu else []):
        try:
            run()  # a first call may load or compile something
            return stopwatch.microseconds(stopwatch.Replay(run, reset, device, stream))
        finally:
            reset()


def _once(run: Callable[[], Any], gpu: Any) -> tuple[Any, float]:
    """The results and the time of one run, with the host's time in it."""
    wait = functools.partial(torch.cuda.synchronize, gpu) if gpu else lambda: None
    wait()
    start = time.perf_counter()
    results = run()
    wait()
    return results, (time.perf_counter() - start) * 1e6


class Timer:
    """Times each step of the host code that is made while it is watching, when that step first runs.

    Steps that do the same work on the same layouts, as those of identical layers do, share one measurement.
    """

    def __init__(self) -> None:
        self._plans: dict[int, Plan] = {}  # the timed plan for each step, by the identity of its part
        self._known: dict[Any, Any] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = WATCHER.set(self)
        try:
            yield
        finally:
            WATCHER.reset(token)

    def timed(self, parts: Parts) -> Parts:
        return [self._plans.get(id(part), part) for part in parts]

    def call(self, call: Call, part: Fallback, function: Callable[..., Any]) -> Callable[..., Any]:
        def timing(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(function, *args, **kwargs)
            if part.microseconds is not None:
                return run()
            gpu = _gpu_of((args, kwargs))
            if not _can_repeat(call.function):
                results, part.microseconds = _once(run, gpu)
                return results
            key = call.function, repr(mapped(_outline, (args, kwargs), torch.Tensor))
            if key not in self._known:
                self._known[key] = _repeated(run, _written(call.function, args, kwargs), gpu)
            part.microseconds = self._known[key]
            return run()

        return timing

    def region(self, part: Plan, locate: Callable[[Plan], Plan], function: Callable[..., Any]) -> Callable[..., Any]:
        def observe(region: Region, args: tuple[Any, ...]) -> None:
            measured = self._measured(region, args)
            self._plans[id(part)] = locate(measured) if measured else part

        def timing(*args: Any) -> Any:
            if id(part) in self._plans:
                return function(*args)
            observers.append(observe)
            try:
                return function(*args)
            finally:
                observers.remove(observe)

        return timing

    def _measured(self, region: Region, args: tuple[Any, ...]) -> Plan | None:
        """None if the region refuses the call and falls back to eager."""
        try:
            call = region._locate(args, {})
            key = region, *(view[0] for view in call.tensor_views), *(n for n in call.numbers if isinstance(n, int))
            if key not in self._known:
                self._known[key] = measure(call)
        except FATAL_ERRORS:
            raise
        except FusewrightError:
            return None
        measured: Plan = self._known[key]
        return measured
