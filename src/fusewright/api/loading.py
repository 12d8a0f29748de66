"""`fw.load`: a function from a saved plan. Where the file has no kernels for a call, they are made from its graph."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.api import forms
from fusewright.api.declared import Declared
from fusewright.api.function import Function, Standalone
from fusewright.api.saving import Form
from fusewright.api.specializations import Settings
from fusewright.api.tracing import Call, Scan, ScannedCall, Traced, borrowed, call_symbols, layouts_of
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, dense_strides
from fusewright.ir.errors import ArgumentError, DTypeError, FusewrightError
from fusewright.plan import Plan
from fusewright.plan.saved import files
from fusewright.plan.saved.entries import Build, Entry
from fusewright.runtime.adapters.device import placed
from fusewright.runtime.executable import Executable
from fusewright.runtime.memory import EMULATOR, HOST, Device, Layout, concrete

_WAY_OUT = "If the function takes such a call, save a plan for it too, with plan.save(path, also=[other_plan])."


def _serves(executable: Executable, fit: _Fit, row_major: bool) -> bool:
    symbols = executable.match(fit.given)
    is_aligned = all(fit.layouts[at].alignment >= executable.inputs[at].alignment for at in fit.traced.graph.used)
    if symbols is None or not is_aligned:
        return False
    made = (concrete(buffer, symbols, HOST) for buffer in executable.outputs if row_major)
    return all(x.walk == x._replace(strides=dense_strides(x.shape)).walk for x in made)  # type: ignore[arg-type]


class _SavedCall:
    """One trace of the function, with its kernels for each target."""

    def __init__(self, entry: Entry) -> None:
        saved = entry.details
        self.parameters: tuple[forms.Parameter, ...] = saved["parameters"]
        guards, result = saved["guards"].relaxed(without_strides=True), forms.rebuilt_result(saved["result"])
        name = f"the saved {entry.name}"
        self.declared = Declared(saved["graph"], guards, result, name, _WAY_OUT, saved["signature"])
        self.weights = [
            (Layout(dtype, shape, strides, HOST, VECTOR_BYTES), None if image is None else bytes(image))
            for dtype, shape, strides, image in entry.weights
        ]
        self.builds = sorted(entry.builds, key=lambda build: build.name, reverse=True)  # the highest CPU level first


class _Fit(NamedTuple):
    """A saved call whose graph holds for the present one."""

    traced: Traced
    layouts: list[Layout]
    given: dict[str, Any]
    builds: list[Build]


class Loaded(Standalone):
    def __init__(self, entries: Sequence[Entry]) -> None:
        super().__init__("loaded plan", Settings(batch_invariant=entries[0].details["batch_invariant"]))
        self.__name__ = self.__qualname__ = entries[0].name
        self._calls = list(map(_SavedCall, entries))
        self._forms = list(dict.fromkeys(call.parameters for call in self._calls))
        self._placed: dict[tuple[Layout, bytes | None], Any] = {}

    def _weight(self, layout: Layout, image: bytes | None, device: Device) -> Any:
        """The weight as an array on the device. One that is never read stays on the host, in untouched pages."""
        key = layout if image is None else layout._replace(device=device), image
        if key not in self._placed:
            self._placed[key] = placed(image, key[0])
        return self._placed[key]

    def __repr__(self) -> str:
        targets = dict.fromkeys(build.name for call in self._calls for build in call.builds)
        return f"{self._described()}, saved for {', '.join(targets)}"

    def _described(self) -> str:
        return " or ".join(self.__name__ + forms.described(form) for form in self._forms)

    def _scan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scan:
        """The key starts with the number of the saved form that the call has."""
        for number, form in enumerate(self._forms):
            if (leaves := forms.flattened(form, args, kwargs)) is not None:
                key, tensor_views, numbers = super()._scan(tuple(leaves), {})
                return (number, *key), tensor_views, numbers
        raise ArgumentError(f"the plan was saved as {self._described()}, and this call differs. {_WAY_OUT}")

    def _form(self, scanned: ScannedCall) -> Form:
        return Form(self._identity, self.__name__, self.__wrapped__, Call((), {}, ()), 0, self._forms[scanned.key[0]])

    def _trace(self, scanned: ScannedCall, aliases: Mapping[int, int]) -> Traced:
        _, key, tensor_views, numbers = scanned
        arrays = layouts_of(tensor_views)
        device, row_major = (arrays[0].device, tensor_views[0][0][0].row_major_only) if tensor_views else (HOST, False)
        fits, refusals = list[_Fit](), list[FusewrightError]()
        for call in (call for call in self._calls if call.parameters == self._forms[key[0]]):
            weights = [self._weight(*weight, device) for weight in call.weights]
            layouts = arrays + layouts_of(borrowed(weights))
            try:
                traced = call.declared.traced(layouts, numbers, aliases)
            except FusewrightError as refusal:
                refusals.append(refusal)
                continue
            for weight in weights:
                traced.reads.hold(weight)
            can_run = functools.partial(device.backend.can_run, device.number)
            builds = [x for x in call.builds if can_run(x.name, x.target, list(x.binaries.values()))]
            fits.append(_Fit(traced, layouts, call_symbols(traced.signature, layouts, numbers), builds))
        if not fits:
            raise min(refusals, key=lambda refusal: isinstance(refusal, DTypeError))
        return _with_kernels(fits, device, row_major)


def _with_kernels(fits: Sequence[_Fit], device: Device, row_major: bool) -> Traced:
    """Prefers kernels that were planned for such a call and device. With no compiler, any that are correct will do."""
    choices = [(fit, build) for fit in fits for build in fit.builds]
    binaries = {} if device == EMULATOR else {k: v for _, build in reversed(choices) for k, v in build.binaries.items()}
    for is_relaxed in (False, True):
        if is_relaxed and device.backend.has_compiler():
            break
        for fit, build in choices:
            executable = build.executable
            if is_relaxed:
                guards = executable.guards.relaxed()
                for name in fit.given.keys() - executable.signature.numbers if len(choices) > 1 else ():
                    # Other sizes may have better kernels.
                    guards.decide(host.equal(ix.symbol(name), fit.given[name]), True)
                executable = replace(executable, guards=guards)
            if (is_relaxed or build.target == device.target) and _serves(executable, fit, row_major):
                graph = replace(fit.traced.graph, inputs=executable.inputs)
                plan = Plan(build.kernels, graph, build.target, executable)
                return replace(fit.traced, plan=plan, binaries=binaries)
    return replace(fits[0].traced, binaries=binaries)


def load(path: str | os.PathLike[str]) -> Function:
    """The function whose plan was saved in this file. It takes the same arguments, in any sizes that its graph allows.

    The file holds native code, which this runs. Load only what you would trust as a program.
    """
    with files.reading(path, "plan") as entries:
        return Loaded(entries)
