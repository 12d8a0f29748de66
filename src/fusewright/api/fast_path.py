"""The quickest call of a plan: on flat arguments that their framework recognises, without sorting them into a key."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.api.specializations import Binding, Specialization
from fusewright.runtime.adapters.base import Recogniser, recognise_none
from fusewright.runtime.executable import Run, Settled
from fusewright.runtime.launch_table import BoundProgram

_KNOWN_ADDRESSES = 256


class Served(NamedTuple):
    """How a call is run: the specialization, the symbols that its layouts bind, and its numbers."""

    specialization: Specialization
    symbols: dict[str, Any]
    numbers: Sequence[Any]
    settled: Settled

    def program(self) -> BoundProgram | None:
        """None if the plan's kernels have not run, or if the numbers fail a guard."""
        plan, device = self.specialization.plan, self.specialization.device
        symbols = plan._executable.with_numbers(self.symbols, self.numbers)
        if symbols is None or device not in plan._built:
            return None
        symbols = plan._executable.with_settled(symbols, self.settled)
        return plan._executable.bound(symbols, device, plan._built[device])


class FastPath:
    """`call` takes the arrays and the numbers. It gives the results, or None, with nothing done, if they do not fit."""

    def __init__(
        self,
        binding: Binding,
        symbols: dict[str, Any],
        settled: Settled,
        kinds: tuple[type, ...],
        exact: Recogniser,
        alike: Recogniser,
    ) -> None:
        """`exact` knows arrays of the layouts that bind the symbols, and `alike` those that differ only in sizes."""
        self._binding, self._symbols, self._settled = binding, symbols, settled
        self._kinds, self._exact, self._alike = kinds, exact, alike
        plan = binding.specialization.plan
        run = plan._bind(plan._executable.with_settled(symbols, settled), binding.specialization.device)
        caller = self._writer() if binding.overlaps else binding.caller

        def call(arrays: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, ...] | None:
            if (pointers := exact(arrays)) is None or (numbers and tuple(map(type, numbers)) != kinds):
                return None
            return caller(run, pointers, numbers, arrays)

        self.call = call

    @classmethod
    def of(cls, binding: Binding, arrays: Sequence[Any], numbers: Sequence[Any], settled: Settled) -> FastPath | None:
        """For calls like this one, which the binding has served."""
        adapter = binding.specialization.adapter
        if not binding.is_flat or (exact := adapter.recogniser(arrays)) is recognise_none:
            return None
        alike = recognise_none if binding.overlaps else adapter.recogniser(arrays, any_size=True)
        return cls(binding, binding.symbols, settled, tuple(map(type, numbers)), exact, alike)

    def served(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> Served | None:
        """None if the layouts do not fit."""
        pointers = self._exact(arrays)
        if pointers is None or tuple(map(type, numbers)) != self._kinds or not self._binding.overlap_fits(pointers):
            return None
        return Served(self._binding.specialization, self._symbols, numbers, self._settled)

    def _writer(self) -> Callable[..., tuple[Any, ...] | None]:
        binding, adapter = self._binding, self._binding.specialization.adapter
        passes = functools.lru_cache(_KNOWN_ADDRESSES)(binding.overlap_fits)

        def write(run: Run, pointers: Sequence[int], numbers: Sequence[Any], arrays: Any) -> tuple[Any, ...] | None:
            results = binding.caller(run, pointers, numbers, ()) if passes(pointers) else None
            for position in binding.written if results is not None else ():
                adapter.written(((), pointers[position], arrays[position], None))
            return results

        return write

    def resized(self, arrays: Sequence[Any], numbers: Sequence[Any], settled: Settled) -> FastPath | None:
        """One for other sizes that the same plan serves."""
        if self._alike(arrays) is None or tuple(map(type, numbers)) != self._kinds:
            return None
        specialization = self._binding.specialization
        values = [size for x in arrays for size in (*x.shape, *x.stride())]  # only PyTorch has a recogniser
        given = dict(zip(specialization.symbol_names, (*values, *numbers), strict=True))
        symbols = specialization.plan._executable.match(given)
        if symbols is None:
            return None
        exact = specialization.adapter.recogniser(arrays)
        return FastPath(self._binding, symbols, settled, self._kinds, exact, self._alike)
