"""A small integer algebra: polynomials over symbols, floor quotients and remainders.

An `Index` is a plain int or an `Expr` in canonical form, so equal polynomials compare equal.
A symbol with a `bound` is a loop or axis variable in [0, bound); one without is fixed for a whole call.
Divisors are positive monomials. Where a quotient's dividend holds a loop variable it is never
negative at an element that is used, so generated code may truncate.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

Index: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Term: TypeAlias = "tuple[Monomial, int]"


class Atom:
    """A factor of a monomial: a symbol, or `args[0] op args[1]` with op "//" or "%"."""

    __slots__ = ("args", "bound", "key", "least", "name", "names", "op", "varies")

    def __init__(self, op: str, name: str, args: tuple[Index, ...], bound: Index | None, least: int | None) -> None:
        self.op, self.name, self.args, self.bound, self.least = op, name, args, bound, least
        self.varies: bool = bound is not None or any(map(varies, args))
        self.names: frozenset[str] = names(*args) if args else frozenset((name,))
        self.key: str = f"~({_key(args[0])}{op}{_key(args[1])})" if args else f"{name}[{least}:{_key(bound)}]"

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        operands = (text if text.isidentifier() or text.isdigit() else f"({text})" for text in map(str, self.args))
        return f"({f' {self.op} '.join(operands)})" if self.args else self.name


class Expr:
    """A polynomial that is not a constant. Its `repr` is Python that computes it."""

    __slots__ = ("key", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self.key: str = "+".join(f"{c}*{'*'.join([atom.key for atom in m])}" for m, c in terms)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __repr__(self) -> str:
        return render(self, repr)

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Index) -> Index:
        return self if other == 1 else _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return divide(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return divide(other, self)[1]


@functools.lru_cache(maxsize=8192, typed=True)
def _sum(a: Expr, b: Index) -> Index:
    return polynomial((*a.terms, *terms(b)))


@functools.lru_cache(maxsize=8192, typed=True)
def _product(a: Expr, b: Index) -> Index:
    return polynomial((tuple(sorted(m + n)), c * d) for m, c in a.terms for n, d in terms(b))


def _key(x: Index | None) -> str:
    return x.key if isinstance(x, Expr) else str(x)


def of_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def symbol(name: str, least: int | None = 1) -> Expr:
    """A value fixed for one call, no less than `least`; None allows any sign."""
    return of_atom(Atom("", name, (), None, least))


@functools.lru_cache(maxsize=1024)
def variable(name: str, extent: Index) -> Index:
    """A variable that runs over [0, extent)."""
    return 0 if extent == 1 else of_atom(Atom("", name, (), extent, 0))


def open_variable(name: str) -> Index:
    """A variable of which nothing is assumed but that it is not negative."""
    return variable(name, 2**63)


def signed_variable(name: str) -> Index:
    """A variable of which nothing is assumed."""
    return of_atom(Atom("", name, (), 2**63, None))


def terms(x: Index) -> tuple[Term, ...]:
    if isinstance(x, Expr):
        return x.terms
    return (((), x),) if x else ()


def polynomial(parts: Iterable[Term]) -> Index:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        total[monomial] = total.get(monomial, 0) + coefficient
    constant = total.pop((), 0)
    kept = sorted(term for term in total.items() if term[1])
    return Expr((*kept, *terms(constant))) if kept else constant


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors)


def dot(left: Iterable[Index], right: Iterable[Index]) -> Index:
    return recombine(polynomial(term for a, b in zip(left, right, strict=True) for term in terms(a * b)))


def ceil_div(x: Index, divisor: Index) -> Index:
    exact = exact_quotient(x, divisor)
    return (x + divisor - 1) // divisor if exact is None else exact


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def atoms(x: Index) -> Iterator[Atom]:
    """The factors of the terms, without those nested in quotients."""
    return (atom for monomial, _ in terms(x) for atom in monomial)


@functools.lru_cache(maxsize=8192)
def names(*xs: Index) -> frozenset[str]:
    return frozenset().union(*(atom.names for x in xs for atom in atoms(x)))


def varies(x: Index) -> bool:
    return any(atom.varies for atom in atoms(x))


def variables(x: Index) -> set[str]:
    """The names that are not fixed for a call."""
    nested = (variables(atom.args[0]) if atom.args else {atom.name} for atom in atoms(x) if atom.varies)
    return set().union(*nested)


@functools.lru_cache(maxsize=8192)
def length(x: Index) -> int:
    """How many symbols, quotients and remainders it is written with."""
    return sum(1 + sum(map(length, atom.args)) for atom in atoms(x))


@functools.lru_cache(maxsize=8192)
def depth(x: Index) -> int:
    """How many quotients and remainders lie inside each other. The algebra recurses so deep."""
    return max((1 + depth(atom.args[0]) for atom in atoms(x) if atom.args), default=0)


def lone_symbol(x: Index) -> str | None:
    """The name of the symbol, if `x` is nothing but one."""
    match terms(x):
        case [((atom,), 1)] if not atom.args:
            return atom.name
    return None


def slope(x: Index, name: str) -> Index | None:
    """How much `x` grows with each step of a variable; None if that is not one fixed amount."""
    if any(atom.args and name in atom.names for atom in atoms(x)):
        return None
    return polynomial(
        (tuple(atom for atom in monomial if atom.name != name), coefficient)
        for monomial, coefficient in terms(x)
        if any(atom.name == name for atom in monomial)
    )


def content(x: Index) -> int:
    """The greatest integer known to divide `x`; 0 for 0."""
    return math.gcd(*(coefficient for _, coefficient in terms(x)))


def render(x: Index, spell: Callable[[Atom], str]) -> str:
    """Infix text, valid in Python and C, with each atom as `spell` writes it."""
    text = ""
    for monomial, coefficient in sorted(terms(x), key=lambda term: term[1] < 0):
        scale = [] if monomial and abs(coefficient) == 1 else [str(abs(coefficient))]
        sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
        text += sign + " * ".join([*map(spell, monomial), *scale])
    return text or "0"


def evaluate(x: Index, values: Mapping[str, Any]) -> int:
    def value(atom: Atom) -> int:
        if not atom.args:
            return int(values[atom.name])
        return divmod(evaluate(atom.args[0], values), evaluate(atom.args[1], values))[atom.op == "%"]

    return sum(coefficient * math.prod(map(value, monomial)) for monomial, coefficient in terms(x))


def substitute(x: Index, mapping: Mapping[str, Index]) -> Index:
    """Replace symbols by name, all at once, and simplify."""
    if isinstance(x, int) or not mapping:
        return x
    relevant = tuple((name, mapping[name]) for name in _mentions(x) if name in mapping)
    return _substitute(x, relevant) if relevant else x


@functools.lru_cache(maxsize=8192)
def _mentions(x: Index) -> frozenset[str]:
    """The names in `x` and in its variables' bounds."""
    nested = (part for atom in atoms(x) for part in (*atom.args, atom.bound or 0))
    return names(x).union(*map(_mentions, nested))


@functools.lru_cache(maxsize=8192)
def _substitute(x: Expr, pairs: tuple[tuple[str, Index], ...]) -> Index:
    mapping = dict(pairs)

    def replace(atom: Atom) -> Index:
        if atom.args:
            return divide(substitute(atom.args[0], mapping), substitute(atom.args[1], mapping))[atom.op == "%"]
        if atom.name in mapping:
            return mapping[atom.name]
        if isinstance(atom.bound, Expr):
            return variable(atom.name, substitute(atom.bound, mapping))
        return of_atom(atom)

    return recombine(polynomial(t for m, c in x.terms for t in terms(product(map(replace, m)) * c)))


def _split(x: Index, divisor: Index) -> tuple[Index, Index]:
    """(whole, rest) with x == whole * divisor + rest, where whole takes every term that divides."""
    ((factors, scale),) = terms(divisor)
    whole: list[Term] = []
    rest: list[Term] = []
    for monomial, coefficient in terms(x):
        if not monomial and not factors:
            whole.append(((), coefficient // scale))
            rest.append(((), coefficient % scale))
        elif coefficient % scale == 0 and _common(monomial, factors) == factors:
            whole.append((_without(monomial, factors), coefficient // scale))
        else:
            rest.append((monomial, coefficient))
    return polynomial(whole), polynomial(rest)


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    left = list(monomial)
    for atom in factors:
        if atom in left:
            left.remove(atom)
    return tuple(left)


def _common(monomial: Monomial, factors: Monomial) -> Monomial:
    return _without(factors, _without(factors, monomial))


def common_factor(a: Index, b: Index) -> Index:
    """The greatest monomial that divides two monomials."""
    ((m, c),), ((n, d),) = terms(a), terms(b)
    return polynomial([(_common(m, n), math.gcd(c, d))])


def exact_quotient(x: Index, divisor: Index) -> Index | None:
    whole, rest = _split(x, divisor)
    return whole if rest == 0 else None


@functools.lru_cache(maxsize=8192)
def divide(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Floor quotient and remainder, simplified with what the symbols' ranges prove."""
    whole, rest = _split(x, divisor)
    if rest == 0:
        return whole, 0
    if varies(rest) and not nonnegative(rest):
        whole, rest = 0, x
    if _within(rest, divisor):
        return whole, rest
    # With 0 <= r < g: (g * q + r) // (g * d) == q // d. This is what frees a vector's lanes.
    for term in terms(rest):
        factor = common_factor(polynomial([term]), divisor)
        if factor not in (1, divisor):
            coarse, fine = _split(rest, factor)
            if _within(fine, factor):
                quotient, remainder = divide(coarse, _split(divisor, factor)[0])
                return whole + quotient, remainder * factor + fine
    remainder = of_atom(Atom("%", "", (rest, divisor), None, 0))
    for monomial, coefficient in terms(rest):  # (q + m // a) // b == (q * a + m) // (a * b)
        if coefficient == len(monomial) == 1 and monomial[0].op == "//":
            (inner, by), others = monomial[0].args, rest - of_atom(monomial[0])
            if nonnegative(others) and nonnegative(inner):
                return whole + (others * by + inner) // (by * divisor), remainder
    least = 0 if varies(rest) or nonnegative(rest) else None
    return whole + of_atom(Atom("//", "", (rest, divisor), None, least)), remainder


def recombine(x: Index) -> Index:
    """Apply (m // n) * n + m % n == m, which turns contiguous axes back into one flat address."""
    present = set(atoms(x))
    for atom in sorted(present):
        if atom.op != "%":
            continue
        dividend, divisor = atom.args
        quotient = dividend // divisor
        higher = next((other for other in present if other.op == "%" and other.args[0] == quotient), None)
        if present.isdisjoint(atoms(quotient)) and not higher:
            continue
        scale, rest = _split(x, of_atom(atom))
        if higher:  # the same, where only some more of m's digits are wanted
            dividend, quotient = dividend % (divisor * higher.args[1]), of_atom(higher)
        merged = rest + scale * (dividend - quotient * divisor)
        if set(atoms(quotient)).isdisjoint(atoms(merged)):
            return recombine(merged)
    return x


def _extreme(x: Index, greatest: bool) -> Index | None:
    """A bound on `x` over all its variables, in terms of the fixed symbols."""
    total: list[Term] = []
    for monomial, coefficient in terms(x):
        if not any(atom.varies for atom in monomial):
            total.append((monomial, coefficient))
        elif any(atom.least is None for atom in monomial):
            return None
        elif (coefficient > 0) == greatest:
            tops = [top for top in map(_top, monomial) if top is not None]
            if len(tops) < len(monomial):
                return None
            total += terms(product(tops) * coefficient)
    return polynomial(total)


def _top(atom: Atom) -> Index | None:
    if not atom.varies:
        return of_atom(atom)
    if atom.bound is not None:
        return atom.bound - 1
    if atom.op == "%":
        return atom.args[1] - 1
    top = _extreme(atom.args[0], greatest=True)
    return None if top is None else ceil_div(top + 1, atom.args[1]) - 1


@functools.lru_cache(maxsize=8192)
def nonnegative(x: Index) -> bool:
    """True only if x >= 0 is proved."""
    low = _extreme(x, greatest=False)
    if low is None or any(atom.least is None for atom in atoms(low)):
        return False
    # Write each atom as its least value plus a surplus; no coefficient may then be negative.
    shifted = polynomial(t for m, c in terms(low) for t in terms(product(of_atom(a) + (a.least or 0) for a in m) * c))
    return all(coefficient > 0 for _, coefficient in terms(shifted))


def _within(x: Index, bound: Index) -> bool:
    return nonnegative(x) and nonnegative(bound - 1 - x)


def conditions(xs: Iterable[Index]) -> tuple[Index, ...]:
    """Simplify a conjunction in which each `x` stands for x < 0, and drop what always holds."""
    return tuple(dict.fromkeys(_coarsen(x) for x in xs if not nonnegative(-1 - x)))


@functools.lru_cache(maxsize=8192, typed=True)
def _coarsen(x: Index) -> Index:
    # With 0 <= r < g: g * q + r < 0 exactly when q < 0.
    for factor in sorted({abs(c) for m, c in terms(x) if m and abs(c) > 1}, reverse=True):
        coarse, fine = _split(x, factor)
        if _within(fine, factor):
            return _coarsen(coarse)
    return x
