"""The quickest call of a plan: on flat arguments that their framework recognises, without sorting them into a key."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.api.specializations import Binding, Specialization
from fusewright.runtime.adapters.base import Recogniser, recognise_none
from fusewright.runtime.executable import Run, Settled

_KNOWN_ADDRESSES = 256


def _bound(specialization: Specialization, symbols: dict[str, Any], settled: Settled) -> Run:
    plan = specialization.plan
    return plan._bind(plan._executable.with_settled(symbols, settled), specialization.device)


class FastPath:
    """`call` takes the arrays and the numbers. It gives the results, or None, with nothing done, if they do not fit."""

    def __init__(
        self, binding: Binding, run: Run, kinds: tuple[type, ...], exact: Recogniser, alike: Recogniser
    ) -> None:
        """`exact` knows arrays of the layouts that `run` is for, and `alike` those that differ only in sizes."""
        self._binding, self._kinds, self._alike = binding, kinds, alike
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
        run = _bound(binding.specialization, binding.symbols, settled)
        return cls(binding, run, tuple(map(type, numbers)), exact, alike)

    def _writer(self) -> Callable[..., tuple[Any, ...] | None]:
        binding = self._binding
        overlaps, aliases, adapter = binding.overlaps, binding.specialization.aliases, binding.specialization.adapter
        assert overlaps
        passes = functools.lru_cache(_KNOWN_ADDRESSES)(lambda pointers: overlaps.aliases(pointers) == aliases)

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
        run = _bound(specialization, symbols, settled)
        return FastPath(self._binding, run, self._kinds, specialization.adapter.recogniser(arrays), self._alike)
