"""`fw.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from fusewright.api.function import Function
from fusewright.api.specializations import Settings
from fusewright.ir.errors import ArgumentError

if TYPE_CHECKING:
    from fusewright.api.scheduling import ByHand


class _Options(TypedDict, total=False):
    static: str | Iterable[str]
    schedule: ByHand | None
    backward: Callable[..., Any] | None
    tune: bool
    batch_invariant: bool


@overload
def jit(function: Callable[..., Any], /, **options: Unpack[_Options]) -> Function: ...
@overload
def jit(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Function]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    static: str | Iterable[str] = (),
    schedule: ByHand | None = None,
    backward: Callable[..., Any] | None = None,
    tune: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Compile a function of arrays into fused kernels.

    Python ints and floats among the arguments are run-time values. The parameters that `static` names
    reach the function as they are, and each value of theirs gets its own plan.

    `schedule` replaces the automatic one. It is a function that takes steps on the `fw.Schedule` of the
    whole function, or a dict of such functions for some kernels of the automatic plan, by number.

    `backward(cotangents, *args, **kwargs)` replaces the derived gradient. It returns a gradient or None for
    each positional argument.

    With `tune`, each plan's first call times a few versions of its schedules, and the quickest is remembered.
    With `batch_invariant`, a row's bits do not depend on the batch around it.
    """
    names = (static,) if isinstance(static, str) else tuple(static)
    if backward is not None and not callable(backward):
        raise ArgumentError(f"backward must be a function, got {type(backward).__name__}.")
    for name, value in (("tune", tune), ("batch_invariant", batch_invariant)):
        if not isinstance(value, bool):
            raise ArgumentError(f"{name} must be True or False, got {value!r}.")
        if value and schedule is not None:
            raise ArgumentError(f"{name} is for the automatic schedules. Leave out either it or `schedule`.")
    by_hand = None
    if schedule is not None:
        from fusewright.api.scheduling import schedulers  # which loads the planner

        by_hand = schedulers(schedule)
    settings = Settings(tune, batch_invariant, by_hand=by_hand, backward=backward)
    compiled = functools.partial(Function, static=names, _settings=settings)
    return compiled if function is None else compiled(function)
