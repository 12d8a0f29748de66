"""`fw.tune`: time the variants of a schedule, and keep the fastest that is right."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fusewright import reference
from fusewright.api.checking import PrivateCall
from fusewright.api.function import Function
from fusewright.api.fusion import Fusion
from fusewright.api.jit import jit
from fusewright.api.outside.wrappers import Wrapper
from fusewright.api.replay import microseconds
from fusewright.api.scheduling import Compiled, Schedule
from fusewright.ir.errors import ArgumentError, MismatchError, ScheduleError
from fusewright.plan.checking import compare
from fusewright.runtime.adapters import adapter_for, layout_of


@dataclass(frozen=True)
class Trial:
    """One variant: its time, or why it was refused or found wrong."""

    parameters: Mapping[str, Any]
    microseconds: float | None = None
    problem: str | None = None

    def __str__(self) -> str:
        outcome = self.problem or f"{self.microseconds:.1f} us"
        return f"{', '.join(f'{name}={value!r}' for name, value in self.parameters.items())}: {outcome}"


@dataclass(frozen=True)
class Tuned(Wrapper):
    """Call it as the function or the compiled fusion that it holds. Print it to see every trial."""

    function: Function
    parameters: Mapping[str, Any]
    trials: tuple[Trial, ...]  # from the fastest

    _parts = ("function",)

    def _around(self, *parts: Any) -> Any:
        return parts[0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _unwrapped(self, args: tuple[Any, ...]) -> tuple[Function, tuple[Any, ...]]:
        return self.function, args

    def __str__(self) -> str:
        return "\n".join(map(str, self.trials))


def _variant(
    target: Fusion | Callable[..., Any], schedule: Callable[[Schedule], object], args: tuple[Any, ...]
) -> Function:
    if isinstance(target, Function):
        return jit(target.__wrapped__, static=target._static_names, schedule=schedule)
    if not isinstance(target, Fusion):
        return jit(target, schedule=schedule)
    devices = (layout_of(adapter.borrow(x)[0]).device for x in args if (adapter := adapter_for(x)))
    schedule(draft := Schedule(target))
    return draft.compile(str(next(devices, "cpu")))


def tune(
    target: Fusion | Callable[..., Any],
    schedule: Callable[..., object],
    space: Mapping[str, Iterable[Any]],
    /,
    *args: Any,
    progress: bool = True,
) -> Tuned:
    """Try `schedule(s, **parameters)` on a fusion or a function, for every combination of the values in `space`.

    Each variant runs on `args`, is checked against the reference, and is timed. Writes go to private copies.
    """
    from rich.console import Console
    from rich.progress import track

    if isinstance(target, Compiled) or not callable(schedule):
        raise ArgumentError("fw.tune takes a fusion or a function, then a function that takes steps on its schedule.")
    if not isinstance(space, Mapping) or any(isinstance(x, str) or not isinstance(x, Iterable) for x in space.values()):
        raise ArgumentError(f"fw.tune needs a dict from each parameter's name to a list of its values, got {space!r}.")
    choices = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
    if not choices:
        raise ArgumentError("a parameter has no values, so there is nothing to try.")
    expected: list[reference.Bounds] | None = None
    timed: list[tuple[Trial, Function]] = []
    failed: list[Trial] = []
    for parameters in track(choices, "Tuning", console=Console(stderr=True), disable=not progress):
        try:
            function = _variant(target, functools.partial(schedule, **parameters), args)
            private = PrivateCall(function, args, {})
            expected = expected or private.expected()
            compare(private.graph, private.run(), expected)
            timed.append((Trial(parameters, microseconds(private.bound)), function))
        except (ScheduleError, MismatchError) as error:
            failed.append(Trial(parameters, problem=str(error)))
    if not timed:
        raise ScheduleError("no variant of the schedule can be used:\n" + "\n".join(map(str, failed)))
    trials, functions = zip(*sorted(timed, key=lambda pair: pair[0].microseconds or 0), strict=True)
    return Tuned(functions[0], trials[0].parameters, (*trials, *failed))
