"""A function that finds or builds the plan for each call."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar

from fusewright.api import invoking, trees
from fusewright.api.autotune import tuned
from fusewright.api.custom import with_backward
from fusewright.api.outside import state
from fusewright.api.outside.sandbox import Unguardable
from fusewright.api.outside.wrappers import Wrapper
from fusewright.api.plans import PlanCache
from fusewright.api.pytorch import has_torch, needs_gradients, without_gradients
from fusewright.api.recorder import Recorder
from fusewright.api.specializations import (
    CHANGED_MEANWHILE,
    MISS,
    Binding,
    Bound,
    Form,
    Settings,
    Specialization,
    outline,
)
from fusewright.api.tracing import Call, Traced
from fusewright.ir.errors import ArgumentError, Deferred
from fusewright.ops.trace import ACTIVE, Trace, current, resuming, standing
from fusewright.plan import Plan
from fusewright.runtime.adapters import Adapter, TensorView
from fusewright.system import forks

if TYPE_CHECKING:
    from fusewright.fusion.by_hand import Scheduler

#: How many exact signatures, and how many plans, one function remembers.
_MOST_BINDINGS, _MOST_VARIANTS = 1024, 256
#: So many of the latest plans are asked whether a number outside the function has changed since.
_RECENT = 4
_IDENTITIES = itertools.count()
#: While `fw.check` runs the plain function, compiled functions are plain too, and this runs each op.
PLAIN: ContextVar[Callable[..., Any] | None] = ContextVar("fusewright plain", default=None)


def _dynamo_traces() -> bool:
    import torch

    return bool(torch.compiler.is_dynamo_compiling())


def _for_framework(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], traces: bool) -> Any:
    """These modules import PyTorch, and this one."""
    if traces:
        from fusewright.api import custom_op

        return custom_op.call(function, args, kwargs)
    from fusewright.api import autograd

    return autograd.call(function, args, kwargs)


class Function(Wrapper):
    """A function compiled by `fw.jit`."""

    __wrapped__: Callable[..., Any]
    #: Whether a framework may record or trace a call.
    _defers = True
    #: Whether a call with new sizes expects more of them, and so gets a plan that serves a wide range.
    _loosens = False
    _as_method: Function | None = None
    _bound_arguments = 0
    _parts = ("__wrapped__",)
    _by_identity: ClassVar[weakref.WeakValueDictionary[str, Function]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        function: Callable[..., Any],
        static: Iterable[str] = (),
        _by_hand: Scheduler | Mapping[int, Scheduler] | None = None,
        _backward: Callable[..., Any] | None = None,
        _settings: Settings = Settings(),  # noqa: B008
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"fw.jit needs a function, got {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._static_names, self._by_hand, self._backward = tuple(static), _by_hand, _backward
        self._settings = _settings
        self._identity = str(next(_IDENTITIES))  # Dynamo takes a string for a constant
        self._by_identity[self._identity] = self
        self._static = _static_places(function, set(self._static_names))
        self._bindings: dict[tuple[Any, ...], Binding] = {}
        self._specializations: list[tuple[tuple[Any, ...], Specialization]] = []
        self._plans = PlanCache()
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
            if self._backward is None:
                return function(*args, **kwargs)
            return with_backward(function, self._backward, *args, **kwargs)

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
        if binding is not None:
            result = binding.call(tensor_views, numbers, self._statics(args, kwargs) if self._static else ())
            if result is not MISS:
                return result
        return self._with_call(args, kwargs, self._execute)

    def _execute(self, call: Bound) -> Any:
        if self._defers and needs_gradients(call.arrays):
            from fusewright.api import autograd  # which imports PyTorch, and this module

            return autograd.run(self, call)
        result = call.run()
        if result is MISS:
            raise ArgumentError(CHANGED_MEANWHILE)
        return result

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan that this call would run. Nothing is compiled or run, and changes to outside values are undone."""
        return self._locate(args, kwargs).binding.specialization.plan

    def _locate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        """A call that is ready to run. Its tensors may require grad."""
        call: Bound = self._with_call(args, kwargs, None)
        call.binding.specialization.adopt_plan()
        return call

    def _with_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[Bound], Any] | None) -> Any:
        """Finds or builds the plan, and gives what `execute` makes of it. With none, it gives the call itself."""
        with without_gradients():
            key, tensor_views, numbers = self._scan(args, kwargs)
        try:
            with self._lock, without_gradients():
                call = self._find(key, tensor_views, numbers, args, kwargs, is_run=execute is not None)
        except Unguardable as failure:
            unguardable = failure.with_traceback(None)
        else:
            return execute(call) if execute else call
        recorder = self._recorder(args, kwargs, {}, lifts=True)
        with state.LOCK, invoking.OnRealState(self.__wrapped__, self._call_of(args, kwargs), recorder) as invocation:
            invocation.trace(unguardable, keeps_errors=execute == self._execute)
            self._last_failure = (unguardable.reason, unguardable.is_repeatable) if invocation.changed_state else None
            with without_gradients():
                specialization = self._specialization(invocation.once, key, tensor_views, numbers, args, kwargs)
                call = _fitted(specialization.bind(tensor_views, numbers, ()))
                call = tuned(call) if execute and specialization.awaits_tuning else call
            return invocation.completed(execute(call)) if execute else call

    def __reduce__(self) -> Any:
        """A decorated function is pickled by name, as a plain one is. Plans are not copied."""
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        parts = (self.__wrapped__, self._static_names, self._by_hand, self._backward, self._settings)
        return name if is_global else (Function, parts)

    def __set_name__(self, owner: type, name: str) -> None:
        self._bound()  # now, since Dynamo could not trace that

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self._as_method or self._bound(), instance)

    def _bound(self) -> Function:
        """The object that a method is called on is static."""
        method = self._as_method = Function(self.__wrapped__, (), self._by_hand, self._backward, self._settings)
        method._static, method._bound_arguments = self._static | {0}, 1
        return method

    def _unwrapped(self, args: tuple[Any, ...]) -> tuple[Function, tuple[Any, ...]]:
        """The compiled function that a call reaches, with its arguments. Whatever stands for one has this too."""
        return self, args

    def _trace(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensor_views: Sequence[TensorView],
        aliases: Mapping[int, int],
    ) -> Traced:
        call = self._call_of(args, kwargs)
        alike = self._alike(self._scan(args, kwargs)[0]) if self._specializations and self._defers else []
        lifts = any(
            specialization.traced.reads.only_numbers_changed(call.statics) for specialization in alike[-_RECENT:]
        )
        traced = invoking.in_sandbox(self.__wrapped__, call, lambda: self._recorder(args, kwargs, aliases, lifts))
        return traced if self._defers else dataclasses.replace(traced, recording=None)

    def _recorder(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], aliases: Mapping[int, int], lifts: bool
    ) -> Recorder:
        return Recorder(aliases, lifts, invoking.is_users(self.__wrapped__))

    def _statics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [value for place, value in (*enumerate(args), *kwargs.items()) if place in self._static]

    def _call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, [place for place in (*range(len(args)), *kwargs) if place in self._static])

    def _form(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form:
        call = self._call_of(args, kwargs).mapped(trees.slot)
        return Form(self._identity, name_of(self), self.__wrapped__, call, self._bound_arguments)

    def _scan(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], list[TensorView], list[Any]]:
        key: list[Any] = []
        tensor_views: list[TensorView] = []
        numbers: list[Any] = []
        if not kwargs and not self._static:
            trees.scan(args, key, tensor_views, numbers)
            return tuple(key), tensor_views, numbers
        for place, value in (*enumerate(args), *kwargs.items()):
            key.append(place)
            if place in self._static:
                key.append(trees.static_key(value))
            else:
                trees.scan((value,), key, tensor_views, numbers)
        return tuple(key), tensor_views, numbers

    def _alike(self, key: tuple[Any, ...]) -> list[Specialization]:
        structure = _structure(key)
        return [specialization for known, specialization in self._specializations if known == structure]

    def _specialization(
        self,
        trace: Callable[[Mapping[int, int]], Traced],
        key: tuple[Any, ...],
        tensor_views: list[TensorView],
        numbers: list[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        earlier: Sequence[Specialization] = (),
    ) -> Specialization:
        shelf = functools.partial(self._plans.of, _structure(key)) if self._defers else None
        return Specialization(
            trace, self._form(args, kwargs), tensor_views, numbers, self._by_hand, self._settings, shelf, earlier
        )

    def _find(
        self,
        key: tuple[Any, ...],
        tensor_views: list[TensorView],
        numbers: list[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_run: bool,
    ) -> Bound:
        """Raises Unguardable for a call that must be traced every time."""
        alike, statics = self._alike(key), self._statics(args, kwargs)
        call = next(
            filter(None, (specialization.bind(tensor_views, numbers, statics) for specialization in reversed(alike))),
            None,
        )
        if call is None and self._last_failure and is_run:
            raise Unguardable(*self._last_failure)
        if call is None:
            trace = functools.partial(self._trace, args, kwargs, tensor_views)
            specialization = self._specialization(
                trace, key, tensor_views, numbers, args, kwargs, alike if self._loosens and is_run else ()
            )
            self._specializations = [*self._specializations[1 - _MOST_VARIANTS :], (_structure(key), specialization)]
            call = _fitted(specialization.bind(tensor_views, numbers, statics))
        if is_run and call.binding.specialization.awaits_tuning:
            old, call = call.binding.specialization, tuned(call)
            self._specializations = [
                (known, call.binding.specialization if x is old else x) for known, x in self._specializations
            ]
        if len(self._bindings) >= _MOST_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        if not call.binding.specialization.awaits_tuning:
            self._bindings[key] = call.binding
        return call


def _structure(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """A call's key without its arrays' lengths and strides."""
    return tuple(outline(part) if isinstance(part, tuple) and isinstance(part[0], Adapter) else part for part in key)


def _fitted(call: Bound | None) -> Bound:
    if call is None:
        raise ArgumentError(CHANGED_MEANWHILE)
    return call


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
    """One whose graph was settled elsewhere, so that no trace or framework can take it in."""

    _defers = False

    def __init__(self, what: str, settings: Settings = Settings()) -> None:  # noqa: B008
        def untraceable(*_: Any, **__: Any) -> None:
            raise ArgumentError(f"a {what} takes real arrays, and cannot be fused further. Call it by itself.")

        super().__init__(untraceable, _settings=settings)
        self._what = what

    def __reduce__(self) -> Any:
        raise ArgumentError(f"a {self._what} cannot be pickled or copied. Make it again where it is needed.")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", None) or type(function).__name__)


def reached(
    function: Any, args: tuple[Any, ...], compiled: Callable[[Any], Function] = Function
) -> tuple[Function, tuple[Any, ...]]:
    """The compiled function that a call of any function comes to, with its arguments there."""
    return (function if hasattr(type(function), "_unwrapped") else compiled(function))._unwrapped(args)


def _static_places(function: Callable[..., Any], names: set[str]) -> set[int | str]:
    """The keywords and the positions by which the named parameters can arrive."""
    if not names:
        return set()
    parameters = list(inspect.signature(function).parameters.values())
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if names - named and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        raise ArgumentError(f"static names {sorted(names - named)}, but the function's parameters are {sorted(named)}.")
    positions = (
        i
        for i, p in enumerate(parameters)
        if p.name in names and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    )
    return {*names, *positions}


@functools.cache
def _compiled_op(op: Callable[..., Any], static: tuple[str, ...]) -> Function:
    return Function(op, static)


def _run_alone(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A function among the options, such as a score's, is part of the program."""
    if interpret := PLAIN.get():
        return interpret(op, *args, **kwargs)
    static = tuple(name for name, value in kwargs.items() if callable(value) and not trees.is_constant(value))
    return _compiled_op(op, static)(*args, **kwargs)


Trace.run_alone = _run_alone
