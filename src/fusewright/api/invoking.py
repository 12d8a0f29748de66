"""The two ways to run a function on traced arrays: in the sandbox, and on the real objects around it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.api import snapshots, trees
from fusewright.api.outside import purity
from fusewright.api.outside.proxies import SANDBOX
from fusewright.api.outside.sandbox import Sandbox, Unguardable
from fusewright.api.outside.state import State
from fusewright.api.outside.wrappers import Wrapper
from fusewright.api.pytorch import with_gradients
from fusewright.api.recorder import Recorder
from fusewright.api.tracing import Call, Traced, view_key
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError, Deferred, FusewrightError, TracingError
from fusewright.ir.nodes import Broadcast, Copy, Node, Permute, Reshape, Slice
from fusewright.ops import number
from fusewright.ops.array import Array, Storage
from fusewright.ops.trace import current, guards, is_library
from fusewright.runtime.adapters import TensorView, layout_of


def is_users(function: Callable[..., Any]) -> bool:
    """Whether it follows the rules of its caller's array library. The public ops do too, but our front ends do not."""
    return isinstance(function, Wrapper) or hasattr(function, "is_operation") or not purity.is_ours(function)


def _parameter_names(function: Callable[..., Any], call: Call) -> dict[int | str, str]:
    code = getattr(function, "__code__", None) if inspect.isfunction(function) else None
    names = code.co_varnames[: code.co_argcount] if code else ()
    return {at: at if isinstance(at, str) else names[at] if at < len(names) else f"args[{at}]" for at in call.by_place}


def _root_name(function: Callable[..., Any]) -> str:
    return function.__name__ if inspect.isfunction(function) else "self"


def _refuse_for_library(error: Exception) -> None:
    """Raises a TracingError if a library's function failed on a traced array, as it would not have on a real one."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = str(frame.f_globals.get("__name__"))
    if not isinstance(error, TypeError | AttributeError) or not is_library(module) or module.startswith("fusewright"):
        return
    if any(issubclass(type(value), Array) for value in trees.leaves(list(frame.f_locals.values()))):
        name = f"{module}.{frame.f_code.co_qualname}"
        raise TracingError(f"{name} cannot take a traced array. Use the fw functions instead.") from error


def in_sandbox(function: Callable[..., Any], call: Call, new_recorder: Callable[[], Recorder]) -> Traced:
    """A trace that holds for every call that passes its guards. Raises Unguardable if there can be none."""
    with with_gradients():  # so that a `torch.no_grad()` in the function shows
        recorder = new_recorder()
        traced = _in_sandbox(function, call, recorder)
        if recorder.library and recorder.library.assumed_wrongly:
            recorder = new_recorder()
            recorder.has_float64 = True
            traced = _in_sandbox(function, call, recorder)
    return traced


def _in_sandbox(function: Callable[..., Any], call: Call, recorder: Recorder) -> Traced:
    sandbox, names = Sandbox(len(call.static), recorder.array), _parameter_names(function, call)
    recorder.reads = reads = sandbox.reads
    try:
        with recorder.active(), sandbox.active():
            given = call.mapped(recorder.argument).by_place
            given |= {at: sandbox.argument(value, names[at]) for at, value in given.items() if at not in call.static}
            for position, at in enumerate(call.static):
                given[at] = sandbox.proxy(given[at], reads.static(position, names[at]))
            callee = sandbox.proxy_of(function, _root_name(function)) if is_users(function) else function
            args, kwargs, _ = call.updated(given)
            with recorder.in_users_code(is_users(function)):
                returned = callee(*args, **kwargs)
            return replace(recorder.finish(returned), is_order_read=sandbox.is_order_read)
    except Exception as error:
        has_written = any(x.is_written for x in recorder.inputs) and not isinstance(error, FusewrightError)
        if (reads.is_empty and not has_written) or isinstance(error, Deferred):
            _refuse_for_library(error)
            raise
        # A proxy may be the cause. If none is, the same error comes again from the real objects.
        raise Unguardable(f"what it reads from outside cannot be guarded ({type(error).__name__}: {error})") from error
    finally:
        recorder.forget_call()


class _StandIn(Array):
    """Takes the place of a real outside array, and becomes an input only if the function uses it."""

    _real: Any
    _register: Callable[[Any], Storage]

    def __init__(self, real: Any, register: Callable[[Any], Storage]) -> None:
        vars(self).update(_real=real, _register=register)
        self.views, self._trace, self._first_view = (), current(), None
        self._first_value = None  # type: ignore[assignment]

    def __hash__(self) -> int:
        return hash(self._real)

    @functools.cached_property
    def storage(self) -> Storage:  # type: ignore[override]
        if current() is not self._trace:
            raise TracingError("another thread is tracing a function that uses this array. Wait for its call.")
        return self._register(self._real)


def _on_real_arrays(view: Node) -> Callable[[Any], Any]:
    """A function that takes the same view of a real array, with that array's library and at this call's sizes."""
    shape = tuple(map(guards().value, view.shape))
    if isinstance(view, Slice):
        starts = map(guards().value, view.starts)
        runs = [range(start, start + n * step, step) for start, step, n in zip(starts, view.steps, shape, strict=True)]
        key = tuple(slice(run.start, run.stop if run.stop >= 0 else None, run.step) for run in runs)
        return lambda x: x[key]
    if isinstance(view, Permute):
        return lambda x: x.permute(view.axes) if hasattr(x, "permute") else x.transpose(view.axes)
    if isinstance(view, Broadcast):
        return lambda x: x.expand(shape) if hasattr(x, "expand") else np.broadcast_to(x, shape)
    if isinstance(view, Reshape):
        return lambda x: x.reshape(shape)
    if isinstance(view, Copy):
        return lambda x: x.detach()
    raise TracingError(
        "the function stored a view whose place depends on an array's value, and only the kernels know that. "
        "Store a copy of it."
    )


class Escapes:
    """Traced values that a function stored outside itself. They become results of the call, and are then made real.

    A stored view stays a view of its base, so that later writes to either reach the other.
    """

    def __init__(self) -> None:
        self.bases: list[Array] = []
        self._positions: dict[Storage, int] = {}
        self._found: dict[int, tuple[Array, int, list[Callable[[Any], Any]]]] = {}

    def add(self, traced: Any) -> Any:
        """A number is real at once, since this trace is for one call."""
        if traced._trace is not current():
            return traced
        if isinstance(traced, number.Number):
            value, dtype = number.hint(traced), number.dtype_of(traced)
            return number.typed(value, dtype) if dtype else value
        if traced.storage not in self._positions:
            self._positions[traced.storage] = len(self.bases)
            self.bases.append(Array(traced.storage))
        self._found[id(traced)] = traced, self._positions[traced.storage], list(map(_on_real_arrays, traced.views))
        return traced

    def real(self, traced: Any, bases: Sequence[Any]) -> Any:
        if id(traced) not in self._found:
            return traced
        _, position, views = self._found[id(traced)]
        array = bases[position]
        for view in views:
            array = view(array)
        return array[()] if traced.is_scalar and isinstance(array, np.ndarray) else array


class OnRealState(contextlib.AbstractContextManager["OnRealState"]):
    """One call of a function that is traced every time. Unless it is `completed`, its changes are undone at the end."""

    def __init__(self, function: Callable[..., Any], call: Call, recorder: Recorder) -> None:
        self._function, self._call, self._recorder = function, call, recorder
        self.state, self._escapes = State(), Escapes()
        self._arguments: dict[int, Array] = {}  # by the real array's id
        self._views: dict[object, tuple[int, TensorView]] = {}  # the first input that is each view of memory
        self._fingerprints: list[tuple[Any, object]] = []
        self._error: Exception | None = None  # the function's own
        self._is_completed = False

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        """After the function's own error or an interrupt, only the changes that stored traced values are undone."""
        self._recorder.forget_call()
        if not self._is_completed:
            self.state.undo(only_traced=error is not None and not isinstance(error, FusewrightError))

    def _input(self, real: Any) -> Array:
        """The function cannot be traced twice, so arrays are aliases from the start, even if none is written."""
        recorder, position = self._recorder, len(self._recorder.inputs)
        tensor_view = recorder.borrow(real)
        key = view_key(tensor_view), id(real) if getattr(real, "requires_grad", False) else None
        first, _ = self._views.setdefault(key, (position, tensor_view))
        if first != position and 0 not in layout_of(tensor_view[0]).shape:
            recorder.aliases[position] = first
        self._fingerprints.append((real, snapshots.fingerprint(real)))
        return recorder.array(real)

    def _outside_input(self, real: Any) -> Storage:
        self._recorder.reads.hold(real)
        return self._input(real).storage

    def _stand_in(self, real: Any) -> Array:
        if id(real) in self._arguments:
            return self._arguments[id(real)]
        self._recorder.expect(real)
        return _StandIn(real, self._outside_input)

    def trace(self, failure: Unguardable, keeps_errors: bool) -> Traced:
        """The trace's result is a pair: the function's own, and the arrays that it stored outside.

        With `keeps_errors`, an error of the function's own waits until the writes that came before it have been run.
        """
        recorder, call, token = self._recorder, self._call, SANDBOX.set(None)
        try:
            with recorder.active():
                recorder.is_for_one_call = True
                for leaf in call.leaves:  # the function gets Python's own numbers, which its ops lift
                    if trees.is_array(leaf):
                        self._arguments.setdefault(id(leaf), self._input(leaf))
                    else:
                        recorder.argument(leaf)
                returned = self._run()
                self.state.replace_traced(self._escapes.add)
                has_work = self._escapes.bases or any(x.is_written for x in recorder.inputs)
                if self._error and not (keeps_errors and has_work):
                    raise self._error
                traced = recorder.finish((returned, self._escapes.bases))
        finally:
            SANDBOX.reset(token)
        self._require_faithful()
        aliases = {position: first for position, first in traced.aliases.items() if first in traced.graph.writes}
        return replace(traced, aliases=aliases, retraced=failure.reason, is_repeatable=failure.is_repeatable)

    def _run(self) -> Any:
        call, names = self._call, _parameter_names(self._function, self._call)
        roots = [(_root_name(self._function), self._function), *((names[at], x) for at, x in call.by_place.items())]
        with self.state.substituted(roots, self._stand_in) as (function, *values):
            args, kwargs, _ = call.updated(dict(zip(call.by_place, values, strict=True)))
            try:
                with self._recorder.in_users_code(is_users(self._function)):
                    returned = function(*args, **kwargs)
            except (FusewrightError, Deferred):
                raise
            except Exception as error:
                _refuse_for_library(error)
                self._error, returned = error, None
            return trees.map_leaves(lambda leaf: leaf, returned)  # a copy, since real containers get their arrays back

    def _require_faithful(self) -> None:
        library = self._recorder.library
        if library and library.assumed_wrongly:
            raise TracingError(
                f"the function made an array of {dt.float32} with no dtype given, and later computed in {dt.float64}. "
                "It cannot be traced a second time to widen that array, so pass dtype= where you make it."
            )
        if any(snapshots.fingerprint(real) != before for real, before in self._fingerprints):
            raise TracingError(
                "code that cannot be traced wrote into an array that the function also uses, so kernels would see "
                "its values out of order. Make that write before or after the call."
            )

    def completed(self, results: Any) -> Any:
        """Stores the real arrays where the function left traced ones, and gives its result."""
        result, bases = results
        self.state.replace_traced(lambda traced: self._escapes.real(traced, bases))
        self._is_completed = True
        if self._error:
            raise self._error
        return result


def only_trace(traced: Traced, aliases: Mapping[int, int]) -> Traced:
    """The `Tracer` of a call on the real objects, which cannot be traced again with other aliases."""
    if aliases:
        raise ArgumentError(
            f"tensors {min(aliases.values())} and {min(aliases)} are the same memory, which is written, but only "
            "one object can get its gradient. Pass the same tensor for both, or a copy."
        )
    return traced
