"""Guards the sign of each constant zero. Dynamo guards constants with `==`, for which -0.0 equals 0.0."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext

_COMPARING = ("CONSTANT_MATCH", "EQUALS_MATCH")


def _has_zero(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_zero, value))
    if isinstance(value, complex):
        return not (value.real and value.imag)
    return isinstance(value, float) and not value


def _check_of(value: Any) -> Any:
    """A guard for the value's signs. It runs after Dynamo's own guard, and so sees only equal values."""
    if isinstance(value, float):
        sign, copysign = math.copysign(1, value), math.copysign
        return lambda other: isinstance(other, float) and copysign(1, other) == sign
    text = repr(value)
    return lambda other: repr(other) == text


def _is_negative_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def _add_guards(constants: Sequence[Any], builder: Any, _: Any) -> None:
    for guard in constants:
        value = builder.get(guard)
        if _has_zero(value):
            description = [f"{guard.name} has the signs of {value!r}"]
            builder.get_guard_manager(guard).add_lambda_guard(_check_of(value), description, guard.user_stack)


def _forbid_negative_zero(builder: Any, guard: Any) -> None:
    def check(value: Any) -> bool:
        return not (isinstance(value, float) and _is_negative_zero(value))

    builder.get_guard_manager(guard).add_lambda_guard(check, [f"{guard.name} is not -0.0"], guard.user_stack)


def _trace_again_with_constant_floats() -> NoReturn:
    patch = contextlib.ExitStack()
    patch.enter_context(torch._dynamo.config.patch(specialize_float=True))

    @torch._dynamo.on_compile_end  # type: ignore[untyped-decorator]
    def undo(_: Any) -> None:
        patch.close()
        torch._dynamo.callback_handler.remove_end_callback(undo)

    raise TensorifyScalarRestartAnalysis


def guard_signs() -> None:
    """Adds the guards. A float that has varied is a SymPy symbol, and SymPy has no -0.0, so that stays a constant."""
    context = TracingContext.try_get()
    if context is None:
        return
    guards = context.guards_context.dynamo_guards
    constants = [guard for guard in guards if guard.create_fn_name() in _COMPARING]
    if constants:  # only Dynamo's guard builder can read them, so one guard of ours asks it for all
        guards.add(GlobalStateSource().make_guard(functools.partial(_add_guards, constants)))
    shapes = context.fake_mode and context.fake_mode.shape_env
    for tracked in (shapes and shapes.tracked_fakes) or ():
        if isinstance(tracked.fake, torch.SymFloat) and tracked.fake.node.hint == 0:
            if _is_negative_zero(tracked.fake.node.hint) and not torch._dynamo.config.specialize_float:
                _trace_again_with_constant_floats()
            guards.add(tracked.source.make_guard(_forbid_negative_zero))
