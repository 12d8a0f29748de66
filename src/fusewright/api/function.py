"""A function that finds or builds the plan for each call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from fusewright.api import trees
from fusewright.api.autotune import tuned
from fusewright.api.closure import Wrapper
from fusewright.api.custom import with_backward
from fusewright.api.tracing import Call, Traced, trace
from fusewright.api.variants import MISS, Binding, Form, Settings, Variant, outline
from fusewright.ir.errors import ArgumentError, Deferred
from fusewright.ops.trace import ACTIVE, Trace, resuming, standing
from fusewright.plan import Plan
from fusewright.runtime import forks
from fusewright.runtime.adapters import Adapter, Loan

if TYPE_CHECKING:
    from fusewright.plan.byhand import Scheduler

#: How many exact signatures, and how many plans, one function remembers.
_MOST_BINDINGS, _MOST_VARIANTS = 1024, 256
_IDENTITIES = itertools.count()


def _has_torch() -> bool:
    return sys.modules.get("torch") is not None


# As torch.compiler.assume_constant_result marks it. Tracing it would walk sys.modules while that grows.
vars(_has_torch)["_dynamo_marked_constant"] = True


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

    #: Whether a framework may record or trace a call.
    _defers = True
    #: Whether a call with new sizes expects more of them, and so gets a plan that serves a wide range.
    _loosens = False
    _as_method: Function | None = None
    _bound_arguments = 0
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
        self._inlined = function if _backward is None else functools.partial(with_backward, function, _backward)
        self._static = _static_places(function, set(self._static_names))
        self._bindings: dict[tuple[Any, ...], Binding] = {}
        self._variants: list[tuple[tuple[Any, ...], Variant]] = []
        self._lock = forks.lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _has_torch() and _dynamo_traces() and self._defers:
            return _for_framework(self, args, kwargs, traces=True)
        if ACTIVE.get() is not None:
            return self._inlined(*args, **kwargs)
        try:
            return self._run(args, kwargs)
        except Deferred as deferral:
            if not self._defers:
                raise
            traces = deferral.traces
        return _for_framework(self, args, kwargs, traces)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            key, loans, numbers = self._scan(args, kwargs)
        except RecursionError:
            raise ArgumentError("an argument is nested too deeply, or holds itself. Pass a flatter one.") from None
        except ArgumentError:
            if standing((args, kwargs)) is None:
                raise
            return resuming(self.__wrapped__)(*args, **kwargs)  # the arguments are a fw.Fusion's tensors
        binding = self._bindings.get(key)
        result = MISS if binding is None else binding.call(loans, numbers)
        if result is MISS:
            with self._lock:
                binding, every = self._find(key, loans, numbers, args, kwargs, self._loosens)
                if binding.variant.awaits_tuning:
                    old, new = binding.variant, tuned(binding, loans, every, numbers)
                    self._variants = [(known, new if variant is old else variant) for known, variant in self._variants]
                    binding, _ = self._find(key, loans, numbers, args, kwargs)
            result = binding.call(loans, numbers)
        if result is MISS:
            raise ArgumentError(
                "what the function reads from outside changed while it was being called. Call it again."
            )
        return result

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan that this call would run. Nothing is compiled or run."""
        return self._locate(args, kwargs)[0].variant.plan

    def _locate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Binding, list[Loan], list[Any]]:
        """A call's binding, with all its arrays and its numbers. Its tensors may require grad."""
        with sys.modules["torch"].no_grad() if _has_torch() else contextlib.nullcontext():
            key, loans, numbers = self._scan(args, kwargs)
            return *self._find(key, loans, numbers, args, kwargs), numbers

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
        self, args: tuple[Any, ...], kwargs: dict[str, Any], loans: Sequence[Loan], aliases: Mapping[int, int]
    ) -> Traced:
        return trace(self.__wrapped__, self._call_of(args, kwargs), aliases)

    def _call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, [place for place in (*range(len(args)), *kwargs) if place in self._static])

    def _form(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form:
        call = self._call_of(args, kwargs).mapped(trees.slot)
        return Form(self._identity, name_of(self), self.__wrapped__, call, self._bound_arguments)

    def _scan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Loan], list[Any]]:
        key: list[Any] = []
        loans: list[Loan] = []
        numbers: list[Any] = []
        if not kwargs and not self._static:
            trees.scan(args, key, loans, numbers)
            return tuple(key), loans, numbers
        for place, value in (*enumerate(args), *kwargs.items()):
            key.append(place)
            if place in self._static:
                key.append(trees.static_key(value))
            else:
                trees.scan((value,), key, loans, numbers)
        return tuple(key), loans, numbers

    def _find(
        self,
        key: tuple[Any, ...],
        loans: list[Loan],
        numbers: list[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loosens: bool = False,
    ) -> tuple[Binding, list[Loan]]:
        structure = tuple(
            outline(part) if isinstance(part, tuple) and isinstance(part[0], Adapter) else part for part in key
        )
        with self._lock:
            alike = [variant for known, variant in self._variants if known == structure]
            found = next(filter(None, (variant.bind(loans, numbers) for variant in reversed(alike))), None)
            if found is None:
                trace = functools.partial(self._trace, args, kwargs, loans)
                form = self._form(args, kwargs)
                variant = Variant(trace, form, loans, self._by_hand, self._settings, alike if loosens else ())
                self._variants = [*self._variants[1 - _MOST_VARIANTS :], (structure, variant)]
                found = variant.bind(loans, numbers)
            if found is None:
                raise ArgumentError(
                    "the function changes the arrays that it reads from outside. Pass them as arguments."
                )
            if len(self._bindings) >= _MOST_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            if not found[0].variant.awaits_tuning:
                self._bindings[key] = found[0]
            return found


class _Method(Wrapper):
    """A compiled method, bound to its object."""

    def __init__(self, function: Function, instance: Any) -> None:
        self.function, self.instance = function, instance

    @property
    def _inlined(self) -> Callable[..., Any]:  # type: ignore[override]
        """So that a closure's search reaches the object."""
        return types.MethodType(self.function, self.instance)

    __wrapped__ = _inlined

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
    static = tuple(name for name, value in kwargs.items() if callable(value) and not trees.is_constant(value))
    return _compiled_op(op, static)(*args, **kwargs)


Trace.run_alone = _run_alone
