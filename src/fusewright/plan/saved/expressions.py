"""A program's guards and host expressions as one table, which a runtime evaluates in order before the first step.

A record is four int64s: an op, the type of its value, and the operands `a` and `b`. The op is an `Op`, or the code of
an operator in `ir.host`, whose operands are the positions of earlier records.
"""

import enum
import functools
import struct
from collections.abc import Iterable, Sequence

from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.guards import LAYOUT_SYMBOL, Guards
from fusewright.ir.host import Check, Define, Value
from fusewright.ir.limits import MOST_OPS
from fusewright.plan.saved.bounds import at, identifier, require

#: A type's code is its position here.
TYPES = (int, float, bool)


class Op(enum.IntEnum):
    CONSTANT = 0  # `a` is the value, or the bits of a float64
    LENGTH = 1  # of input `a` along axis `b`
    STRIDE = 2  # likewise, in elements
    NUMBER = 3  # the call's Python number `a`
    DEFINE = 4  # the value of record `a`, which the graph knows as the document's symbol `b`
    CHECK = 5  # rejects the call unless record `a` is true; `b` is 0 if only speed depends on it


class Writer:
    """The table starts with the call's numbers and the guards. `position` adds any other expression after them."""

    def __init__(self, guards: Guards, numbers: Sequence[str]) -> None:
        self.records: dict[tuple[int, int, int, int], int] = {}
        self.defined: list[str] = []
        self._symbols = {x: self._add(Op.NUMBER, host.kind(guards.hints[x]), a) for a, x in enumerate(numbers)}
        for step, is_needed in guards.steps.items():
            value = self.position(step.value)
            if isinstance(step, Define):
                self._symbols[step.name] = self._add(Op.DEFINE, host.kind(step.value), value, len(self.defined))
                self.defined.append(step.name)
            else:
                self._add(Op.CHECK, bool, value, is_needed)

    def _add(self, op: int, kind: type, a: int, b: int = 0) -> int:
        return self.records.setdefault((op, TYPES.index(kind), a, b), len(self.records))

    def _atom(self, atom: ix.Atom) -> int:
        if atom.args:
            return self.position((host.remainder if atom.op == "%" else host.floor_divide)(*atom.args))
        if atom.name in self._symbols:
            return self._symbols[atom.name]
        found = LAYOUT_SYMBOL.fullmatch(atom.name)
        assert found, f"nothing defines {atom.name}"
        return self._add(Op.LENGTH if found[1] == "n" else Op.STRIDE, int, int(found[2]), int(found[3]))

    def _term(self, term: ix.Term) -> int:
        monomial, coefficient = term
        factors = list(map(self._atom, monomial))
        if coefficient != 1 or not factors:
            factors.append(self.position(coefficient))
        return functools.reduce(functools.partial(self._add, host.multiply.code, int), factors)

    def position(self, x: Value) -> int:
        match x:
            case host.FloatSymbol():
                return self._symbols[x.name]
            case host.Apply():
                return self._add(x.operator.code, x.kind, *map(self.position, x.args))
            case ix.Expr():
                return functools.reduce(functools.partial(self._add, host.add.code, int), map(self._term, x.terms))
            case float():
                return self._add(Op.CONSTANT, float, *struct.unpack("q", struct.pack("d", x)))
        if -(2**63) <= x < 2**63:
            return self._add(Op.CONSTANT, host.kind(x), x)
        high, low = divmod(x, 2**62)
        return self.position(host.add(host.multiply(high, 2**62), low))


class Reader:
    """Decodes the table, and checks each record's operands and type. `defined` has the document's symbols."""

    def __init__(self, records: Iterable[Sequence[int]], defined: Sequence[str]) -> None:
        self.values: list[Value] = []
        self.steps: dict[Define | Check, bool] = {}
        self.numbers: list[str] = []
        self.axes: list[tuple[int, int]] = []  # the input and the axis of each length and stride
        self._defined = defined
        sizes: list[int] = []  # a shared record counts once for each use, since that is how it is printed
        for op, code, a, b in records:
            kind, operator = at(TYPES, code), host.OPERATORS.get(op)
            operands = (a, b)[: len(operator.takes)] if operator else ()
            sizes.append(1 + sum(at(sizes, x) for x in operands))
            require(sizes[-1] <= MOST_OPS, "an expression is too long")
            args = [self.values[x] for x in operands]
            self.values.append(host.folded(operator, args) if operator else self._value(Op(op), kind, a, b))
            require(host.kind(self.values[-1]) is kind, "an expression has the wrong type")

    def _value(self, op: Op, kind: type, a: int, b: int) -> Value:
        match op:
            case Op.CONSTANT:
                constant: Value = struct.unpack("d", struct.pack("q", a))[0] if kind is float else kind(a)
                return constant
            case Op.LENGTH | Op.STRIDE:
                self.axes.append((a, b))
                return ix.symbol(f"{'n' if op == Op.LENGTH else 's'}{a}_{b}", None)
            case Op.NUMBER:
                require(a == len(self.numbers), "the call's numbers are out of order")
                self.numbers.append(f"v{a}")
                return host.symbol(f"v{a}", kind is float)
            case Op.DEFINE:
                name, value = identifier(at(self._defined, b)), at(self.values, a)
                self.steps[Define(name, value)] = True
                return host.symbol(name, host.kind(value) is float)
            case Op.CHECK:
                check = Check(at(self.values, a))
                require(host.kind(check.value) is bool, "a check has no condition")
                self.steps[check] = bool(b) or self.steps.get(check, False)
                return True
