"""The function that `torch.compile(...).aot_compile` gets from the back end, and that it saves and loads."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import Any

from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

from fusewright.ir.errors import ArgumentError
from fusewright.plan.saved.cached import Unreadable, Unstorable
from fusewright.system import cache
from fusewright.torch import contexts
from fusewright.torch.aot import Compiled, Compilers
from fusewright.torch.compiled_graph import CompiledGraph, loading_for
from fusewright.torch.metadata import device_of
from fusewright.torch.report import log_parts
from fusewright.torch.runtime.interface import Diversions
from fusewright.torch.runtime.region import Region
from fusewright.torch.saved import values

#: The entries that came with loaded functions, by their portable names. A program may need one in any later call.
_ENTRIES: dict[str, bytes] = {}
cache.sources.append(_ENTRIES.get)


def _read_again(region: Region) -> None:
    device = device_of(region.spec.device)
    for plan in region.plans():
        cache.find(plan._recipe or "", "plan")
        if device.gpu is not None or device.backend.has_compiler():
            plan._executable.binaries(device)  # waits for those that are being built
            for kernel in plan.kernels:
                device.backend.build(kernel._code)


def _entries(graphs: Iterable[CompiledGraph]) -> dict[str, bytes]:
    """The entries of our cache that the graphs have used so far: programs, plans and binaries."""
    reads: dict[str, Callable[[], bytes | None]] = {}
    cache.listeners.append(listen := reads.__setitem__)
    try:
        for graph in graphs:
            for recipe in graph.recipes:
                cache.find(recipe, "program")
            for region in {region for code in graph.codes for region in code.regions()}:
                _read_again(region)
    finally:
        cache.listeners.remove(listen)
    return {name: content for name, read in reads.items() if (content := read()) is not None}


def _refuse(what: str) -> Callable[..., Any]:
    def refuse(*_: Any) -> None:
        raise ArgumentError(f"{what} A function that was loaded from a file cannot run such a call in eager.")

    return refuse


_REFUSALS = Diversions(
    _refuse("this call writes an inference tensor outside inference mode. Clone the tensor first."),
    _refuse("an input that this call writes shares memory with another input. Pass separate tensors."),
)


class Precompiled(SerializableCallable):  # type: ignore[misc]
    """`why_not_saved` may give a reason at the time of saving. `compiled` is None if it always does."""

    def __init__(
        self, function: Callable[..., Any], compiled: Compiled | None, why_not_saved: Callable[[], str | None]
    ) -> None:
        self._function, self._compiled, self._why_not_saved = function, compiled, why_not_saved

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def _saved(self) -> bytes:
        if reason := self._why_not_saved():
            raise Unstorable(reason)
        assert self._compiled
        _, entry, compilers, traced = self._compiled
        if entry is None:
            raise Unstorable("AOTAutograd's cache is turned off, or the graph holds a module's tensors.")
        ours = compilers.options, compilers.settings, traced, _entries(compilers.graphs.values())
        return pickle.dumps((entry(), values.dumps(ours)))  # AOTAutograd's entry has no other form

    @classmethod
    def serialize_compile_artifacts(cls, function: Precompiled) -> bytes:
        try:
            return function._saved()
        except Unstorable as reason:
            raise ArgumentError(f"this function cannot be saved, since {reason} Use torch.compile for it.") from None

    @classmethod
    @contexts.compiling()
    def deserialize_compile_artifacts(cls, data: bytes) -> Precompiled:
        try:
            entry, ours = pickle.loads(data)
            options, settings, traced, entries = values.loads(ours)
            _ENTRIES.update(entries)
            compilers = Compilers(options, settings, log_parts, is_cached=True, builds_backward_early=True)
            with loading_for(compilers):
                function = deserialize_bundled_cache_entry(entry)
        except Unreadable as reason:
            raise ArgumentError(f"{reason} Import any custom ops that it calls, or compile it again.") from None
        whole = compilers.around(function, traced, (), _REFUSALS)
        return cls(whole, Compiled(whole, function.serialize, compilers, traced), lambda: None)
