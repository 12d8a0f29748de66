"""What goes around AOTAutograd's function, between it and Dynamo."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusewright.torch.capture.input_overlap import InputChecks
from fusewright.torch.runtime.direct import DirectCall
from fusewright.torch.runtime.early_launch import EarlyLaunch
from fusewright.torch.runtime.host_code import Run
from fusewright.torch.runtime.tangents import AbsentTangents, Tangents


class Diversions(NamedTuple):
    """The functions that run the calls which `InputChecks` diverts."""

    eager: Callable[..., Any]
    overlapping: Callable[..., Any]


class Interface(NamedTuple):
    """What AOTAutograd found out about one of Dynamo's graphs. A module's own tensors are its first inputs."""

    written: Sequence[int]
    are_merged: bool  # whether inputs that share memory became views of one
    are_guarded: bool  # whether Dynamo guards the inputs
    own_outputs: Sequence[int]
    tangents: Tangents | None
    direct: DirectCall | None

    def around(
        self,
        compiled: Callable[..., Any],
        run: Run,
        absent: AbsentTangents | None,
        traced: Sequence[Any],
        held: tuple[Any, ...],
        diversions: Diversions,
    ) -> Any:
        """A function of Dynamo's arguments. `compiled` is AOTAutograd's, and `run` is that of the graph within it.

        `traced` are the fake inputs, which are read only if the graph writes any. `held` are the module's tensors.
        """
        if self.direct:
            return torch._dynamo.disable(self.direct.of(run, traced, *diversions))
        if isinstance(run, EarlyLaunch) and self.are_guarded:
            compiled = run.before(compiled)
        if absent:
            compiled = absent.watched(compiled, self.own_outputs)
        if not self.written:
            return compiled
        checks = InputChecks(traced, self.written, self.are_guarded, self.are_merged)
        eager, overlapping = diversions
        return lambda *args: (checks.diversion(held + args, eager, overlapping) or compiled)(*args)
