"""A function that finds or builds the plan for each call."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from fusewright.api import invoking, trees
from fusewright.api.autotune import tuned
from fusewright.api.custom import with_backward
from fusewright.api.outside import state
from fusewright.api.outside.sandbox import Unguardable
from fusewright.api.outside.wrappers import Wrapper
from fusewright.api.pytorch import has_torch, needs_gradients, without_gradients
from fusewright.api.recorder import Continuation, Recorder
from fusewright.api.specializations import CHANGED_MEANWHILE, MISS, Binding, Bound, Settings, Specialization, Tracer
from fusewright.api.traceable import Traceable
from fusewright.api.tracing import Call, Recording, ScannedCall, Traced
from fusewright.ir.errors import ArgumentError, Deferred
from fusewright.ops.trace import ACTIVE, Trace, current, resuming, standing
from fusewright.plan import Plan
from fusewright.plan.cache import PlanCache
from fusewright.system import forks
from fusewright.system.bounded import BoundedCache

#: How many exact layouts, and how many specializations, one function caches.
_MOST_BINDINGS, _MOST_VARIANTS = 1024, 256
#: A new trace makes outside numbers into inputs if one of this many latest specializations differs only in those.
_RECENT = 4
_DEFAULTS = Settings()
#: While `fw.check` runs the plain function, compiled functions are plain too, and this runs each op.
PLAIN: ContextVar[Callable[..., Any] | None] = ContextVar("fusewright plain", default=None)


def _dynamo_traces() -> bool:
    import torch

    return bool(torch.compiler.is_dynamo_compiling())


def _for_framework(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], traces: bool) -> Any:
    """A call that PyTorch traces into a graph, or else records for autograd. These imports load PyTorch."""
    if traces:
        from fusewright.api import custom_op

        return custom_op.call(function, args, kwargs)
    from fusewright.api import autograd

    with without_gradients():
        key, tensor_views, numbers = function._scan(args, kwargs)
        binding = function._bindings.get(key)
        if binding and not binding.add_outside(tensor_views, numbers, function._statics(args, kwargs)):
            binding = None
    result = autograd.run(function, Bound(binding, tensor_views, numbers), is_checked=False) if binding else MISS
    return function._with_call(args, kwargs, function._execute) if result is MISS else result


class Function(Traceable):
    """A function compiled by `fw.jit`."""

    #: Whether a call may be deferred to PyTorch, which then records it for autograd or traces it into a graph.
    _defers = True
    #: Whether a call with new sizes expects more of them, and so gets a plan that serves a wide range.
    _loosens = False
    _as_method: Function | None = None
    _parts = ("__wrapped__",)

    def __init__(
        self, function: Callable[..., Any], static: Iterable[str] = (), _settings: Settings = _DEFAULTS
    ) -> None:
        super().__init__(function, static, _settings)
        self._bindings = BoundedCache[tuple[Any, ...], Binding](_MOST_BINDINGS)
        self._specializations: list[Specialization] = []
        self._plans = PlanCache() if self._defers else None
        self._lock = forks.lock()
        self._last_failure: tuple[str, bool] | None = None  # while calls change outside values, they skip the sandbox

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if has_torch() and _dynamo_traces() and self._defers:
            return _for_framework(self, args, kwargs, traces=True)
        if ACTIVE.get() is not None:
            return self._inline(self.__wrapped__, *args, **kwargs)
        if PLAIN.get() is not None:
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._run(args, kwargs)
        except Deferred as deferral:
            if not self._defers:
                raise
            traces = deferral.traces
        return _for_framework(self, args, kwargs, traces)

    def _inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A call inside a trace. `function` is the wrapped one, or its proxy."""
        trace = current()
        with trace.in_users_code(trace.is_users_code and invoking.is_users(self.__wrapped__)):
            if self._settings.backward is None:
                return function(*args, **kwargs)
            return with_backward(function, self._settings.backward, *args, **kwargs)

    def _around(self, *parts: Any) -> Callable[..., Any]:
        return functools.partial(self._inline, *parts)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            key, tensor_views, numbers = self._scan(args, kwargs)
        except RecursionError:
            raise ArgumentError("an argument is nested too deeply, or holds itself. Pass a flatter one.") from None
        except ArgumentError:
            if standing((args, kwargs)) is None:
                raise
            return resuming(self.__wrapped__)(*args, **kwargs)  # the arguments are a fw.Fusion's tensors
        binding = self._bindings.get(key)
        if binding and binding.add_outside(tensor_views, numbers, self._statics(args, kwargs) if self._static else ()):
            result = binding.launch(tensor_views, numbers)
            if result is not MISS:
                return result
        return self._with_call(args, kwargs, self._execute)

    def _execute(self, call: Bound) -> Any:
        if self._defers and needs_gradients(call.arrays):
            from fusewright.api import autograd  # which imports PyTorch

            return autograd.run(self, call)
        result = call.run()
        if result is MISS:
            raise ArgumentError(CHANGED_MEANWHILE)
        return result

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan that this call would run. Nothing is compiled or run, and changes to outside values are undone."""
        return self._locate(args, kwargs).specialization.plan

    def _locate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        """A call that is ready to run. Its tensors may require grad."""
        call: Bound = self._with_call(args, kwargs, None)
        call.specialization.adopt_plan()
        return call

    def _with_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[Bound], Any] | None) -> Any:
        """Finds or builds the plan, and returns `execute(bound call)`. Without `execute`, it returns the bound call."""
        with without_gradients():
            scanned = ScannedCall(self._call_of(args, kwargs), *self._scan(args, kwargs))
        try:
            with self._lock, without_gradients():
                call = self._find(scanned, is_run=execute is not None)
        except Unguardable as failure:
            unguardable = failure.with_traceback(None)
        else:
            return execute(call) if execute else call
        recorder = self._recorder(scanned.call, {}, lifts=True)
        with state.LOCK, invoking.OnRealState(self.__wrapped__, scanned.call, recorder) as invocation:
            traced = invocation.trace(unguardable, keeps_errors=execute == self._execute)
            self._last_failure = (unguardable.reason, unguardable.is_repeatable) if invocation.state.changed else None
            with without_gradients():
                call = self._specialized(functools.partial(invoking.only_trace, traced), scanned)
                call = tuned(call) if execute and call.specialization.awaits_tuning else call
            return invocation.completed(execute(call)) if execute else call

    def __reduce__(self) -> Any:
        """A decorated function is pickled by name, as a plain one is. Plans are not copied."""
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Function, (self.__wrapped__, self._static_names, self._settings))

    def __set_name__(self, owner: type, name: str) -> None:
        self._bound()  # now, since Dynamo could not trace that

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self._as_method or self._bound(), instance)

    def _bound(self) -> Function:
        """The function as a method, whose object is a static argument."""
        method = self._as_method = Function(self.__wrapped__, (), self._settings)
        method._static, method._bound_arguments = self._static | {0}, 1
        return method

    def _unwrapped(self, args: tuple[Any, ...]) -> tuple[Function, tuple[Any, ...]]:
        """The compiled function that a call reaches, with its arguments. Every wrapper of one has this method too."""
        return self, args

    def _trace(self, scanned: ScannedCall, aliases: Mapping[int, int]) -> Traced:
        call, recent = scanned.call, self._alike(scanned)[-_RECENT:] if self._defers else []
        lifts = any(specialization.traced.reads.only_numbers_changed(call.statics) for specialization in recent)
        traced = invoking.in_sandbox(self.__wrapped__, call, lambda: self._recorder(call, aliases, lifts))
        return traced if self._defers else dataclasses.replace(traced, recording=None)

    def _continued(self, body: Callable[..., Any], recording: Recording, is_row_major: bool = False) -> Function:
        return _Continued(body, self, recording, is_row_major)

    def _alike(self, scanned: ScannedCall) -> list[Specialization]:
        structure = scanned.structure
        return [specialization for specialization in self._specializations if specialization.structure == structure]

    def _specialized(self, trace: Tracer, scanned: ScannedCall, earlier: Sequence[Specialization] = ()) -> Bound:
        """The call, bound to a new specialization."""
        form = self._form(scanned)
        call = Specialization(trace, form, scanned, self._settings, self._plans, earlier, self._loosens).bind(scanned)
        if call is None:
            raise ArgumentError(CHANGED_MEANWHILE)
        return call

    def _find(self, scanned: ScannedCall, is_run: bool) -> Bound:
        """Raises Unguardable for a call that must be traced every time."""
        alike = self._alike(scanned)
        call = next(filter(None, (specialization.bind(scanned) for specialization in reversed(alike))), None)
        if call is None and self._last_failure and is_run:
            raise Unguardable(*self._last_failure)
        if call is None:
            trace = functools.partial(self._trace, scanned)
            call = self._specialized(trace, scanned, alike if is_run else ())
            self._specializations = [*self._specializations[1 - _MOST_VARIANTS :], call.specialization]
        if is_run and call.specialization.awaits_tuning:
            old, call = call.specialization, tuned(call)
            self._specializations = [call.specialization if x is old else x for x in self._specializations]
        if not call.specialization.awaits_tuning:
            self._bindings.store(scanned.key, call.binding)
        return call


class _Continued(Function):
    """A function that continues a recording. Its first two arguments are the recording's arrays and numbers."""

    def __init__(self, body: Callable[..., Any], function: Function, recording: Recording, is_row_major: bool) -> None:
        super().__init__(body, _settings=function._settings._replace(by_hand=None, backward=None))
        self._recording, self._is_row_major = recording, is_row_major
        self._plans = function._plans  # a function that is traced on every call has a new Flat each time

    def _recorder(self, call: Call, aliases: Mapping[int, int], lifts: bool) -> Recorder:
        return Continuation(self._recording, call.args[0], call.args[1], lifts)

    def _trace(self, scanned: ScannedCall, aliases: Mapping[int, int]) -> Traced:
        traced = super()._trace(scanned, aliases)
        return traced.laid_out(range(len(x.shape)) for x in traced.graph.outputs) if self._is_row_major else traced

    def _inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError("a pullback from outside fw.jit cannot be called inside it. Call fw.vjp inside it too.")


class _Method(Wrapper):
    """A compiled method, bound to its object."""

    _parts = ("function", "instance")

    def __init__(self, function: Function, instance: Any) -> None:
        self.function, self.instance = function, instance

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._around(self.function, self.instance)

    def _around(self, *parts: Any) -> Callable[..., Any]:
        return types.MethodType(*parts)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.instance, *args, **kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        return self.function.plan(self.instance, *args, **kwargs)

    def _unwrapped(self, args: tuple[Any, ...]) -> tuple[Function, tuple[Any, ...]]:
        return self.function, (self.instance, *args)


class Standalone(Function):
    """A function whose graph was fixed elsewhere, so it cannot be inlined into a trace or a framework's graph."""

    _defers = False

    def __init__(self, what: str, settings: Settings) -> None:
        def untraceable(*_: Any, **__: Any) -> None:
            raise ArgumentError(f"a {what} takes real arrays, and cannot be fused further. Call it by itself.")

        super().__init__(untraceable, _settings=settings)
        self._what = what

    def __reduce__(self) -> Any:
        raise ArgumentError(f"a {self._what} cannot be pickled or copied. Make it again where it is needed.")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self


def reached(
    function: Any, args: tuple[Any, ...], compiled: Callable[[Any], Function] = Function
) -> tuple[Function, tuple[Any, ...]]:
    """The compiled function that a call of any function reaches, with the arguments that it gets."""
    return (function if hasattr(type(function), "_unwrapped") else compiled(function))._unwrapped(args)


@functools.cache
def _compiled_op(op: Callable[..., Any], static: tuple[str, ...]) -> Function:
    return Function(op, static)


def _run_alone(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs one op outside any trace. A function among its options, such as `score_mod`, is a static argument."""
    if interpret := PLAIN.get():
        return interpret(op, *args, **kwargs)
    static = tuple(name for name, value in kwargs.items() if callable(value) and not trees.is_constant(value))
    return _compiled_op(op, static)(*args, **kwargs)


Trace.run_alone = _run_alone
