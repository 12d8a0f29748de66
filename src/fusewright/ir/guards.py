"""What a plan assumes about a call. Decisions follow the typical values and leave a guard behind."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir import index as ix
from fusewright.ir.dtypes import DTYPES
from fusewright.ir.errors import TracingError
from fusewright.ir.index import Index

_NAME = re.compile(r"[a-z_]\w*")
#: Finds the symbols of the inputs' strides.
STRIDES = r"\bs\d+_\d+\b"
#: The slack of a plan for sizes that vary.
_LOOSE = 3


def _rounded(value: float, dtype: str) -> float:
    with np.errstate(over="ignore"):
        return float(DTYPES[dtype].numpy.type(value))


#: The names that a step's source may use besides symbols.
BUILTINS: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "rounded": _rounded}


class Step(NamedTuple):
    """Python that defines the symbol `name`, or, with no name, a condition that must hold."""

    name: str | None
    source: str


class Assumptions(NamedTuple):
    """Guards as plain data. Each step is a name or None, a source, and whether results depend on it."""

    steps: tuple[tuple[str | None, str, bool], ...]
    typical: dict[str, Any]
    per_call: tuple[str, ...]
    equal: dict[str, Index]


class Guards:
    """Typical values, the steps that check a call, and the equalities that those steps establish."""

    def __init__(self) -> None:
        self.typical: dict[str, Any] = {}
        self.steps: dict[Step, bool] = {}  # False for a condition that only speed depends on
        self.per_call: set[str] = set()  # symbols that follow Python numbers, not array layouts
        self.unknown: set[str] = set()  # symbols that no call has given yet, whose typical values are made up
        self.slack = 1  # the factor by which a size may miss those that tiles were chosen for
        self.varying: dict[str, int] = {}  # symbols that differ from call to call, with the factor that all share
        self._defined: dict[str, str] = {}
        self._equal: dict[str, Index] = {}  # a value may mention symbols that were replaced later

    @property
    def assumptions(self) -> Assumptions:
        steps = tuple((*step, is_needed) for step, is_needed in self.steps.items())
        return Assumptions(steps, self.typical, tuple(sorted(self.per_call)), self._equal)

    @classmethod
    def assuming(cls, assumptions: Assumptions) -> Guards:
        guards = cls()
        guards.steps = {Step(name, source): is_needed for name, source, is_needed in assumptions.steps}
        guards.typical, guards.per_call = dict(assumptions.typical), set(assumptions.per_call)
        guards._defined = {source: name for name, source in guards.steps if name}
        guards._equal = dict(assumptions.equal)
        return guards

    def fork(self) -> Guards:
        twin = self.trial()
        twin.steps = dict(self.steps)
        return twin

    def trial(self) -> Guards:
        """A copy whose guards count only if it is adopted. It has only its own steps, since a deep graph has many."""
        twin = Guards()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items() if name != "steps"})
        return twin

    def adopt(self, fork: Guards) -> None:
        self.typical |= fork.typical
        self.steps |= {step: is_needed or self.steps.get(step, False) for step, is_needed in fork.steps.items()}
        self.per_call |= fork.per_call

    def relaxed(self, forgotten: str = "$^") -> Guards:
        """A fork without the conditions that only speed depends on, nor any step in which the pattern is found."""
        twin, is_forgotten = self.trial(), re.compile(forgotten).search
        twin.steps = {
            step: True for step, is_needed in self.steps.items() if is_needed and not is_forgotten(step.source)
        }
        # The names stay taken.
        twin._defined = {f"#{name}" if is_forgotten(source) else source: name for source, name in self._defined.items()}
        return twin

    def given(self, symbols: dict[str, Any]) -> tuple[Guards, list[str]]:
        """A fork whose typical values are a real call's, and the conditions that the call fails."""
        twin = self.fork()
        twin.typical, twin.unknown = dict(symbols), set()
        meanings: dict[str, str] = {}
        broken: list[str] = []
        for name, source in self.steps:
            meaning = _NAME.sub(lambda found: meanings.get(found[0], found[0]), source)
            try:
                value = eval(source, BUILTINS | twin.typical)
            except ZeroDivisionError:
                return twin, [*broken, f"a nonzero divisor in {meaning}"]
            if name:
                twin.typical[name], meanings[name] = value, f"({meaning})"
            elif not value:
                broken.append(meaning)
        return twin, broken

    def is_per_call(self, source: str) -> bool:
        return not self.per_call.isdisjoint(_NAME.findall(source))

    def is_unknown(self, x: object) -> bool:
        return bool(self.unknown) and not self.unknown.isdisjoint(_NAME.findall(str(x)))

    def is_varying(self, x: object) -> bool:
        return bool(self.varying) and not self.varying.keys().isdisjoint(_NAME.findall(str(x)))

    def loosen(self, varying: Mapping[str, int]) -> None:
        """From here on, choices serve a wide range of these symbols' values, at some cost in speed for each."""
        self.varying, self.slack = dict(varying), _LOOSE
        for name, source in self.steps:
            if name and self.is_varying(source):
                self.varying[name] = 1

    def require_known(self, x: object) -> None:
        if self.is_unknown(x):
            raise TracingError(
                f"the value of {x} is needed now, but only a call will give it. Declare that length as an int."
            )

    def define(self, source: str, value: Any, name: str | None = None) -> str:
        """Name a value that the host computes from other symbols."""
        if source not in self._defined:
            name = self._defined[source] = name or f"d{len(self._defined)}"
            self.typical[name] = value
            self.steps[Step(name, source)] = True
            if self.is_per_call(source):
                self.per_call.add(name)
            if self.is_unknown(source):
                self.unknown.add(name)
            if self.is_varying(source):
                self.varying[name] = 1
        return self._defined[source]

    def decide(self, source: str, outcome: bool, for_speed: bool = False) -> bool:
        step = Step(None, source if outcome else f"not ({source})")
        self.steps[step] = not for_speed or self.steps.get(step, False)
        return outcome

    def value(self, x: Index) -> int:
        """The typical value. Choices made with it alone may affect speed, never results."""
        return ix.evaluate(x, self.typical)

    def shown(self, x: Index) -> Index:
        """For messages."""
        return self.resolve(x) if self.is_unknown(self.resolve(x)) else self.value(self.resolve(x))

    def resolve(self, x: Index) -> Index:
        path = []
        while (simpler := ix.substitute(x, self._equal)) is not x:
            path.append(x)
            x = simpler
        for name in filter(None, map(ix.lone_symbol, path[:-1])):  # a deep graph makes long chains of them
            self._equal[name] = x
        return x

    def at_most(self, a: Index, b: Index, for_speed: bool = False) -> bool:
        a, b = self.resolve(a), self.resolve(b)
        if ix.nonnegative(b - a):
            return True
        if ix.nonnegative(a - b - 1):
            return False
        return self.decide(f"{a} <= {b}", self.value(a) <= self.value(b), for_speed)

    def prefers(self, a: Index, b: Index) -> bool:
        """As `at_most`, for a choice that only speed depends on.

        Sizes that vary may grow past the line by the slack. They may shrink further, as little time is then at stake.
        The limit on growth is never relaxed, since far past it a serial sum would lose accuracy.
        """
        a, b = self.resolve(a), self.resolve(b)
        outcome = self.value(a) <= self.value(b)
        if not self.is_varying((a, b)):
            return self.at_most(a, b, for_speed=not outcome)
        self.at_most(*((a, b * self.slack) if outcome else (a * self.slack**2, b)), for_speed=not outcome)
        return outcome

    def room(self, x: Index) -> int:
        """The typical value, for the size of a tile that must hold it. For one that varies, the next power of two."""
        value = self.value(x)
        return 1 << (value - 1).bit_length() if self.is_varying(self.resolve(x)) else value

    def allows(self, x: Index, limit: int) -> bool:
        """As `at_most`, but what is still unknown is given the benefit of the doubt."""
        return self.is_unknown(self.resolve(x)) or self.at_most(x, limit)

    def equal(self, a: Index, b: Index, needed: bool = True) -> bool:
        """Where the caller would otherwise fail, an unknown length is taken to be equal to anything."""
        a, b = self.resolve(a), self.resolve(b)
        if isinstance(a - b, int):
            return a == b
        if _is_extent(a) and _is_extent(b):  # m * n == m * 80 says what n is
            a, b = (x // ix.common_factor(a, b) for x in (a, b))
        if not self.decide(f"{a} == {b}", self.value(a) == self.value(b) or (needed and self.is_unknown(a - b))):
            return False
        if self.is_unknown(a - b):  # users see these names, so the earlier input's stays
            a, b = sorted((a, b), key=str)
        for old, new in sorted([(b, a), (a, b)], key=lambda pair: not self.is_per_call(str(pair[0]))):
            name = ix.lone_symbol(old)
            if name and name not in ix.names(new) and (isinstance(new, int) or _is_extent(new)):
                self._equal[name] = new
                break
        return True

    def fix(self, x: Index) -> int:
        """Specialise the plan to the typical value."""
        self.require_known(self.resolve(x))
        value = self.value(self.resolve(x))
        self.equal(x, value)
        return value

    def extent(self, x: Index) -> Index:
        """`x` as the length of an axis: a constant, or a product of positive symbols."""
        x = self.resolve(x)
        if isinstance(x, int) or self.value(x) <= 1:
            self.equal(x, value := self.value(x))
            return value
        if _is_extent(x):
            return x
        self.at_most(1, x)
        return self.resolve(ix.symbol(self.define(str(x), self.value(x))))

    def offset(self, x: Index) -> Index:
        """`x`, which earlier guards keep from being negative, in a form that shows it."""
        x = self.resolve(x)
        if isinstance(x, int) or not self.is_per_call(str(x)):
            return x
        return ix.symbol(self.define(f"+({x})", self.value(x)), least=0)

    def assume_multiple(self, x: Index, factor: int) -> int:
        """Make visible in `resolve(x)` as much of `factor` as the typical values allow, and return it."""
        for term in ix.terms(x):
            part = ix.polynomial([term])
            fixed = [atom for atom in ix.atoms(self.resolve(part)) if not atom.args and not atom.varies]
            fixed.reverse()  # later names tend to be inner axes, which change least between calls
            for atom in sorted(fixed, key=lambda a: (a.name in self.per_call, self.typical[a.name] % factor > 0)):
                missing = factor // math.gcd(factor, ix.content(self.resolve(part)))
                if missing > 1 and atom.name not in self._equal:
                    self._factor_out(atom, missing)
        return math.gcd(factor, ix.content(self.resolve(x)))

    def _factor_out(self, atom: ix.Atom, wanted: int) -> None:
        name, value = atom.name, self.typical[atom.name]
        factor = math.gcd(value, wanted, self.varying.get(name, 0))
        if factor < wanted and name not in self.varying:  # a call that divides further deserves its own plan
            self.decide(f"{name} % {wanted} == 0", False, for_speed=True)
        if factor > 1:
            self.decide(f"{name} % {factor} == 0", True)
            part = self.define(f"{name} // {factor}", value // factor, f"{name}_by{factor}")
            if name in self.varying:
                self.varying[part] = self.varying[name] // factor
            self._equal[name] = ix.symbol(part, atom.least) * factor

    def quotient(self, x: Index, divisor: Index) -> Index:
        """x // divisor for a positive divisor, exact in the algebra where the typical values divide."""
        x, divisor = self.resolve(x), self.extent(divisor)
        if _is_extent(x) and self.value(x) % self.value(divisor) == 0:
            shared = ix.common_factor(x, divisor)
            x, divisor = x // shared, divisor // shared
            if isinstance(divisor, int) and not self.is_unknown(x):
                self.assume_multiple(x, divisor)
        return self.resolve(x) // divisor


def _is_extent(x: Index) -> bool:
    parts = ix.terms(x)
    return len(parts) == 1 and parts[0][1] > 0 and all(atom.least for atom in parts[0][0])
