"""What a plan assumes about a call. Each decision follows the size hints, and leaves a guard that calls must pass."""

from __future__ import annotations

import copy
import hashlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.errors import TracingError
from fusewright.ir.host import Check, Define, Value
from fusewright.ir.index import Index

#: The name of the symbol for an input's length ("n") or stride ("s"), with the input's position and the axis.
LAYOUT_SYMBOL = re.compile(r"([ns])(\d+)_(\d+)")
#: The slack of a plan for sizes that vary.
_LOOSE = 3


class Guards:
    """Size hints, the steps that check a call and define its symbols, and the equalities that those steps establish.

    A symbol's size hint is its value in the call that is being planned.
    """

    def __init__(
        self,
        steps: Mapping[Define | Check, bool] | None = None,
        hints: Mapping[str, Any] | None = None,
        per_call: Iterable[str] = (),
        equalities: Mapping[str, Index] | None = None,
    ) -> None:
        self.steps = dict(steps or {})  # False for a check that only speed depends on
        self.hints = dict(hints or {})
        self.per_call = set(per_call)  # symbols that depend on Python numbers, and not only on array layouts
        self.equalities = dict(equalities or {})  # a value may mention symbols that were replaced later
        self.unknown: set[str] = set()  # symbols that no call has given yet, whose hints are placeholders
        self.slack = 1  # the factor by which a size may differ from the one that tiles were chosen for
        self.varying: dict[str, int] = {}  # symbols that differ between calls, each with a factor of all its values
        self.keeps_sizes = False  # whether the plan must serve other sizes, even if fixing one would be faster
        self.changed: set[str] = set()  # symbols that have differed between calls, even if the plan is not loosened
        self._names = {value: name for name, value in reversed(self.definitions.items())}  # a symbol for each value
        self._name_count = len(self.definitions)  # those of dropped definitions stay taken

    @property
    def definitions(self) -> dict[str, Value]:
        """The value of each symbol that a step defines, in order."""
        return {step.name: step.value for step in self.steps if isinstance(step, Define)}

    def with_constants(self, constants: Mapping[str, Any]) -> Guards:
        """A copy that starts by defining these symbols, so that no call needs to give them."""
        steps: dict[Define | Check, bool] = {Define(name, value): True for name, value in constants.items()}
        return Guards(steps | self.steps, self.hints, self.per_call, self.equalities)

    def fork(self) -> Guards:
        twin = self.trial()
        twin.steps = dict(self.steps)
        return twin

    def trial(self) -> Guards:
        """A copy whose guards count only if it is adopted. It starts with no steps, since a deep graph has many."""
        twin = Guards()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items() if name != "steps"})
        return twin

    def adopt(self, fork: Guards) -> None:
        self.hints |= fork.hints
        self.steps |= {step: is_needed or self.steps.get(step, False) for step, is_needed in fork.steps.items()}
        self.per_call |= fork.per_call

    def relaxed(self, without_strides: bool = False) -> Guards:
        """A fork without the checks that only speed depends on, and optionally without the steps that use a stride."""
        strides = {name for name in self.hints if name[0] == "s" and without_strides and LAYOUT_SYMBOL.fullmatch(name)}
        twin = self.trial()
        needed = (step for step, is_needed in self.steps.items() if is_needed)
        twin.steps = {step: True for step in needed if strides.isdisjoint(host.symbols(step.value))}
        twin._names = {value: name for value, name in self._names.items() if strides.isdisjoint(host.symbols(value))}
        return twin

    def given(self, symbols: dict[str, Any]) -> tuple[Guards, list[Value]]:
        """A fork whose hints are a real call's values, and the conditions that the call fails.

        The list ends early, with the expression at fault, if one divides by zero.
        """
        twin = self.fork()
        twin.hints, twin.unknown = dict(symbols), set()
        broken: list[Value] = []
        for step in self.steps:
            try:
                value = host.evaluate(step.value, twin.hints)
            except ZeroDivisionError:
                return twin, [*broken, step.value]
            if isinstance(step, Define):
                twin.hints[step.name] = value
            elif not value:
                broken.append(step.value)
        return twin, broken

    def described(self, broken: Value, spell: Callable[[str], str] = str) -> str:
        """One of the failures from `given` for a message, in terms of the symbols that the call gives."""
        definitions = self.definitions

        def expanded(name: str) -> str:
            return f"({host.python(definitions[name], expanded)})" if name in definitions else spell(name)

        text = host.python(broken, expanded)
        return text if host.kind(broken) is bool else f"a nonzero divisor in {text}"

    def is_per_call(self, *xs: Value) -> bool:
        return bool(self.per_call) and not self.per_call.isdisjoint(host.symbols(*xs))

    def is_unknown(self, x: Value) -> bool:
        return bool(self.unknown) and not self.unknown.isdisjoint(host.symbols(x))

    def is_varying(self, *xs: Value) -> bool:
        return bool(self.varying) and not self.varying.keys().isdisjoint(host.symbols(*xs))

    def must_keep(self, *xs: Value) -> bool:
        """Whether one of these sizes must stay symbolic, since the plan may not be specialised to it."""
        return self.keeps_sizes and bool(host.symbols(*xs))

    def has_changed(self, *xs: Value) -> bool:
        return self.must_keep(*xs) or self.is_varying(*xs) or not self.changed.isdisjoint(host.symbols(*xs))

    def loosen(self, varying: Mapping[str, int]) -> None:
        """From here on, choices serve a wide range of these symbols' values, at some cost in speed for each."""
        self.varying, self.slack = dict(varying), _LOOSE
        for name, value in self.definitions.items():
            if self.is_varying(value):
                self.varying[name] = 1

    def require_known(self, x: Value) -> None:
        if self.is_unknown(x):
            raise TracingError(
                f"the value of {x} is needed now, but only a call will give it. Declare that length as an int."
            )

    def define(self, value: Value, hint: Any, name: str | None = None) -> str:
        """The name of a symbol for a value that the host computes from other symbols."""
        if value not in self._names:
            self._names[value] = name or f"d{self._name_count}"
            self._name_count += 1
            self._add_definition(self._names[value], value, hint)
        return self._names[value]

    def _add_definition(self, name: str, value: Value, hint: Any) -> None:
        self.hints[name] = hint
        self.steps[Define(name, value)] = True
        if self.is_per_call(value):
            self.per_call.add(name)
        if self.is_unknown(value):
            self.unknown.add(name)
        if self.is_varying(value):
            self.varying.setdefault(name, 1)

    def decide(self, condition: Value, outcome: bool, for_speed: bool = False) -> bool:
        """Guards the plan on the condition having this outcome, and returns the outcome."""
        step = Check(condition if outcome else host.logical_not(condition))
        self.steps[step] = not for_speed or self.steps.get(step, False)
        return outcome

    def holds(self, condition: Value) -> bool:
        """Whether the hints meet the condition. The plan is guarded on the answer, and no proof is tried."""
        return self.decide(condition, host.evaluate(condition, self.hints))

    def minimum(self, a: Index, b: Index) -> Index:
        """The smaller of two values that are fixed for a call. It leaves no check, so either may be smaller."""
        return self._extremum(host.minimum, self.resolve(a), self.resolve(b))

    def maximum(self, a: Index, b: Index) -> Index:
        """The larger of two values that are fixed for a call. It leaves no check, so either may be larger."""
        return self._extremum(host.maximum, self.resolve(a), self.resolve(b))

    def _extremum(self, choose: host.Operator, a: Index, b: Index) -> Index:
        for low, high in ((a, b), (b, a)):
            if _lower_bound(high - low) >= 0:
                return low if choose is host.minimum else high
        value = choose(a, b)
        # The name depends only on the expression, so trials that know nothing of each other agree on its meaning.
        name = f"{choose.name}_{hashlib.sha256(repr(value).encode()).hexdigest()[:12]}"
        self._add_definition(name, value, host.evaluate(value, self.hints))
        least = choose.function(_lower_bound(a), _lower_bound(b))
        return ix.symbol(name, min(least, 1) if least >= 0 else None)

    def value(self, x: Index) -> int:
        """The size hint. Choices made with it alone may affect speed, never results."""
        return ix.evaluate(x, self.hints)

    def shown(self, x: Index) -> Index:
        """What a message shows for `x`: its size hint, or the expression if no call has given it yet."""
        return self.resolve(x) if self.is_unknown(self.resolve(x)) else self.value(self.resolve(x))

    def resolve(self, x: Index) -> Index:
        if isinstance(x, int):
            return x
        path: list[Index] = []
        while (simpler := ix.substitute(x, self.equalities)) is not x:
            path.append(x)
            x = simpler
        for name in filter(None, map(ix.lone_symbol, path[:-1])):  # a deep graph makes long chains of them
            self.equalities[name] = x
        return x

    def at_most(self, a: Index, b: Index, for_speed: bool = False) -> bool:
        a, b = self.resolve(a), self.resolve(b)
        if ix.nonnegative(b - a):
            return True
        if ix.nonnegative(a - b - 1):
            return False
        return self.decide(host.less_equal(a, b), self.value(a) <= self.value(b), for_speed)

    def prefers(self, a: Index, b: Index) -> bool:
        """As `at_most`, for a choice that only speed depends on.

        Sizes that vary may exceed the threshold by the slack. They may fall further below it, as small calls are cheap.
        The limit on growth is never relaxed, since far past it a serial sum would lose accuracy.
        """
        a, b = self.resolve(a), self.resolve(b)
        outcome = self.value(a) <= self.value(b)
        if not self.is_varying(a, b):
            return self.at_most(a, b, for_speed=not outcome)
        self.at_most(*((a, b * self.slack) if outcome else (a * self.slack**2, b)), for_speed=not outcome)
        return outcome

    def room(self, x: Index) -> int:
        """The size of a tile that must hold `x`: its size hint, or the next power of two if it varies."""
        value = self.value(x)
        return 1 << (value - 1).bit_length() if self.is_varying(self.resolve(x)) else value

    def allows(self, x: Index, limit: int) -> bool:
        """As `at_most`, but true for a value that no call has given yet."""
        return self.is_unknown(self.resolve(x)) or self.at_most(x, limit)

    def equal(self, a: Index, b: Index, needed: bool = True) -> bool:
        """Where the caller would otherwise fail, an unknown length is taken to be equal to anything."""
        a, b = self.resolve(a), self.resolve(b)
        if isinstance(a - b, int):
            return a == b
        if _is_extent(a) and _is_extent(b):  # m * n == m * 80 says what n is
            a, b = (x // ix.common_factor(a, b) for x in (a, b))
        outcome = self.value(a) == self.value(b) or (needed and self.is_unknown(a - b))
        if not self.decide(host.equal(a, b), outcome):
            return False
        if self.is_unknown(a - b):  # users see these names, so the earlier input's stays
            a, b = sorted((a, b), key=str)
        for old, new in sorted([(b, a), (a, b)], key=lambda pair: not self.is_per_call(pair[0])):
            name = ix.lone_symbol(old)
            if name and name not in ix.names(new) and (isinstance(new, int) or _is_extent(new)):
                self.equalities[name] = new
                break
        return True

    def fix(self, x: Index) -> int:
        """Specialises the plan to the size hint, and returns it."""
        self.require_known(self.resolve(x))
        value = self.value(self.resolve(x))
        self.equal(x, value)
        return value

    def extent(self, x: Index) -> Index:
        """`x` as the length of an axis: a constant, or a product of positive symbols."""
        x = self.resolve(x)
        if isinstance(x, int) or self.value(x) <= 1:
            self.equal(x, self.value(x))
            return self.value(x)
        if _is_extent(x):
            return x
        self.at_most(1, x)
        return self.resolve(ix.symbol(self.define(x, self.value(x))))

    def offset(self, x: Index) -> Index:
        """`x`, which earlier guards keep from being negative, in a form from which the algebra can prove that."""
        x = self.resolve(x)
        if isinstance(x, int) or not self.is_per_call(x):
            return x
        return ix.symbol(self.define(x, self.value(x)), least=0)

    def assume_multiple(self, x: Index, factor: int) -> int:
        """The largest divisor of `factor` that the hints let `x` be a multiple of. `resolve(x)` then shows it."""
        for term in ix.terms(x):
            part = ix.polynomial([term])
            fixed = [atom for atom in ix.atoms(self.resolve(part)) if not atom.args and not atom.varies]
            fixed.reverse()  # later names tend to be inner axes, which change least between calls
            for atom in sorted(fixed, key=lambda a: (a.name in self.per_call, self.hints[a.name] % factor > 0)):
                missing = factor // math.gcd(factor, ix.content(self.resolve(part)))
                if missing > 1 and atom.name not in self.equalities:
                    self._factor_out(atom, missing)
        return math.gcd(factor, ix.content(self.resolve(x)))

    def _factor_out(self, atom: ix.Atom, wanted: int) -> None:
        name, value, symbol = atom.name, self.hints[atom.name], ix.of_atom(atom)
        factor = math.gcd(value, wanted, self.varying.get(name, 0))
        if factor < wanted and name not in self.varying:  # a call that divides further deserves its own plan
            self.decide(host.equal(host.remainder(symbol, wanted), 0), False, for_speed=True)
        if factor > 1:
            self.decide(host.equal(host.remainder(symbol, factor), 0), True)
            part = self.define(host.floor_divide(symbol, factor), value // factor, f"{name}_by{factor}")
            if name in self.varying:
                self.varying[part] = self.varying[name] // factor
            self.equalities[name] = ix.symbol(part, atom.least) * factor

    def quotient(self, x: Index, divisor: Index) -> Index:
        """x // divisor for a positive divisor, exact in the algebra where the size hints divide."""
        x, divisor = self.resolve(x), self.extent(divisor)
        if _is_extent(x) and self.value(x) % self.value(divisor) == 0:
            shared = ix.common_factor(x, divisor)
            x, divisor = x // shared, divisor // shared
            if isinstance(divisor, int) and not self.is_unknown(x):
                self.assume_multiple(x, divisor)
        return self.resolve(x) // divisor


def _lower_bound(x: Index) -> float:
    """A constant that `x` is never below, or -inf. Unlike `ix.nonnegative`, it knows that ceil(n / 128) is positive."""

    def of_atom(atom: ix.Atom) -> float:
        own = -math.inf if atom.least is None else atom.least
        if atom.op == "//" and isinstance(atom.args[1], int) and own >= 0:
            return max(own, max(_lower_bound(atom.args[0]), 0) // atom.args[1])
        return own

    total: float = 0
    for monomial, coefficient in ix.terms(x):
        factors = list(map(of_atom, monomial))
        if factors and min(coefficient, *factors) < 0:
            return 0 if ix.nonnegative(x) else -math.inf
        total += coefficient * math.prod(factors)
    return total


def _is_extent(x: Index) -> bool:
    parts = ix.terms(x)
    return len(parts) == 1 and parts[0][1] > 0 and all(atom.least for atom in parts[0][0])
