"""Symbolic integers: the lengths of axes, and the indices that kernels compute.

A `Dim` is an `int` or an `Expr`, which is a polynomial over *atoms*: symbols, and the few functions that a polynomial
cannot express. Polynomials are kept in a normal form, so `==` says "provably equal". There is no remainder atom:
`x % n` is `x - n * (x // n)`, which makes an index that is taken apart and put together again cancel by itself.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Kind = Literal["floordiv", "min", "max", "select", "broadcast"]
T = TypeVar("T")

LONGEST = 1 << 48  # no axis is longer
_PROOF_DEPTH = 4
_SHOWN_DEPTH = 8
_serials = itertools.count()
_SERIAL = operator.attrgetter("serial")


class Atom:
    """A factor of a polynomial's terms, with the least and greatest value it can have."""

    __slots__ = ("__weakref__", "high", "low", "serial", "symbols")

    def __init__(self, low: float, high: float, symbols: frozenset[Symbol]) -> None:
        self.low, self.high, self.symbols = low, high, symbols
        self.serial = next(_serials)

    @property
    def dim(self) -> Expr:
        return Expr({(self,): 1})


class Symbol(Atom):
    """An unknown. `typical` guides choices that never affect results; `below` is a symbolic strict upper bound."""

    __slots__ = ("below", "name", "typical")

    def __init__(
        self, name: str, low: float = 0, high: float = LONGEST, *, typical: int = 128, below: Dim | None = None
    ) -> None:
        if below is not None:
            high = bounds(below)[1] - 1
        super().__init__(low, max(low, high), frozenset([self]))
        self.name, self.below = name, below
        self.typical = int(min(max(typical, self.low), self.high))

    def __repr__(self) -> str:
        return self.name


class Derived(Atom):
    """A function of dims. There is one object for each distinct application."""

    __slots__ = ("args", "depth", "kind")

    def __init__(self, kind: Kind, args: tuple[Dim, ...], low: float, high: float) -> None:
        super().__init__(low, high, symbols_of(*args))
        self.kind, self.args = kind, args
        self.depth: int = 1 + max(map(depth, args))

    def __repr__(self) -> str:
        if self.depth > _SHOWN_DEPTH:  # the text may double in length with each level
            return f"{self.kind}(...)"
        if self.kind == "floordiv":
            return "({} // {})".format(*(f"({text})" if " " in text else text for text in map(str, self.args)))
        return f"{self.kind}({', '.join(map(str, self.args))})"


class Expr:
    """A polynomial that is not a constant: a coefficient for each product of atoms."""

    __slots__ = ("_bounds", "_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._bounds: tuple[float, float] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known at compile time")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr) and not other:
            return self
        total = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            if summed := total.get(monomial, 0) + coefficient:
                total[monomial] = summed
            else:
                del total[monomial]
        return Expr(total) if any(total) else total.get((), 0)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            if (factor := int(other)) in (0, 1):
                return self if factor else 0
            return Expr({monomial: c * factor for monomial, c in self.terms.items()})
        total: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(left + right, key=_SERIAL)) if left and right else left or right
            total[monomial] = total.get(monomial, 0) + a * b
        return from_terms(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * floordiv(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * floordiv(other, self)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in ordered_terms(self):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + [*map(repr, monomial)]
            text += f" {'-' if coefficient < 0 else '+'} {'*'.join(factors)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


def terms_of(dim: Dim) -> dict[Monomial, int]:
    if isinstance(dim, Expr):
        return dim.terms
    return {(): int(dim)} if dim else {}


def ordered_terms(dim: Dim) -> list[tuple[Monomial, int]]:
    """The terms in an order that does not depend on how the dim was computed, with the constant last."""
    if len(terms := list(terms_of(dim).items())) > 1:
        terms.sort(key=lambda term: (not term[0], *map(_SERIAL, term[0])))
    return terms


def from_terms(terms: dict[Monomial, int]) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` is, if it is nothing more."""
    if isinstance(dim, Expr) and len(dim.terms) == 1:
        ((monomial, coefficient),) = dim.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def symbols_of(*dims: Dim) -> frozenset[Symbol]:
    return frozenset().union(*[atom.symbols for dim in dims for monomial in terms_of(dim) for atom in monomial])


def depth(dim: Dim) -> int:
    """How many functions are nested in it."""
    atoms = (atom for monomial in terms_of(dim) for atom in monomial)
    return max((atom.depth for atom in atoms if isinstance(atom, Derived)), default=0)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def bounds(dim: Dim) -> tuple[float, float]:
    """Numbers that `dim` never lies outside of."""
    if not isinstance(dim, Expr):
        return dim, dim
    if dim._bounds is None:
        low: float = 0
        high: float = 0
        for monomial, coefficient in dim.terms.items():
            least: float = coefficient
            most = least
            for atom in monomial:
                if atom.low >= 0 and atom.high and least > 0:  # the usual cases need no search
                    least, most = least * atom.low, most * atom.high
                elif atom.low >= 0 and atom.high and most < 0:
                    least, most = least * atom.high, most * atom.low
                else:
                    corners = [x * y if x and y else 0 for x in (least, most) for y in (atom.low, atom.high)]
                    least, most = min(corners), max(corners)
            low, high = low + least, high + most
        dim._bounds = low, high
    return dim._bounds


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be proved. False means "not known"."""
    if not isinstance(a, Expr) or not isinstance(b, Expr):  # then intervals settle most cases, without arithmetic
        (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
        if a_high <= b_low or a_low > b_high:
            return a_high <= b_low
    gap = b - a
    return _nonnegative(gap, _PROOF_DEPTH) if isinstance(gap, Expr) else gap >= 0


@functools.lru_cache(maxsize=4096)
def _nonnegative(dim: Dim, room: int) -> bool:
    """Tries to prove `dim >= 0`: by intervals, and then by replacing the newest atom with a bound on it."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or room == 0:
        return low >= 0
    for atom in sorted({atom for monomial in terms_of(dim) for atom in monomial}, key=lambda atom: -atom.serial):
        if isinstance(atom, Symbol) and atom.below is None:
            continue
        factor, rest = split(dim, atom)
        least, most = bounds(factor)
        if least < 0 < most or any(atom in monomial for monomial in terms_of(factor)):
            continue
        rising = least >= 0
        if isinstance(atom, Symbol):
            assert atom.below is not None
            if not rising:
                return _nonnegative(rest + factor * (atom.below - 1), room)
        elif isinstance(atom, Derived) and atom.kind == "floordiv":
            x, n = atom.args
            if isinstance(n, int):
                return _nonnegative(rest * n + factor * (x - n + 1 if rising else x) + n - 1, room - 1)
        elif isinstance(atom, Derived):
            cases = atom.args[1:] if atom.kind == "select" else atom.args
            one_is_enough = atom.kind == ("max" if rising else "min")
            return (any if one_is_enough else all)(_nonnegative(rest + factor * case, room - 1) for case in cases)
    return False


def split(dim: Dim, atom: Atom) -> tuple[Dim, Dim]:
    """Factors out an atom: gives `factor` and `rest` with `dim == factor * atom + rest`, and no `atom` in `rest`."""
    return _divide(dim, (atom,), 1)


def _divide(dim: Dim, monomial: Monomial, coefficient: int) -> tuple[Dim, Dim]:
    """The quotient of the terms that one term divides exactly, and the other terms."""
    quotient, rest = {}, {}
    for term, c in terms_of(dim).items():
        if c % coefficient or (monomial and monomial[0] not in term):
            rest[term] = c
            continue
        left = list(term)
        for atom in monomial:
            if atom in left:
                left.remove(atom)
        if len(left) == len(term) - len(monomial):
            quotient[tuple(left)] = c // coefficient
        else:
            rest[term] = c
    return from_terms(quotient), from_terms(rest)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """The polynomial `q` with `a == q * b`, if long division finds one."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(terms_of(dim).items(), key=lambda term: (len(term[0]), [atom.serial for atom in term[0][::-1]]))

    quotient: Dim = 0
    while a != 0 and b != 0:
        step, rest = _divide(from_terms(dict([leading(a)])), *leading(b))
        if rest != 0:
            return None
        quotient, a = quotient + step, a - step * b
    return quotient if b != 0 else None


_derived: weakref.WeakValueDictionary[tuple[Kind, object], Derived] = weakref.WeakValueDictionary()


def derive(kind: Kind, args: tuple[Dim, ...], low: float, high: float) -> Dim:
    """The atom for a function of these dims, as it is: nothing is simplified."""
    if low == high:
        return int(low)
    key = kind, args if kind in ("floordiv", "select") else frozenset(args)
    return (_derived.get(key) or _derived.setdefault(key, Derived(kind, args, low, high))).dim


def floordiv(a: Dim, n: Dim) -> Dim:
    """`a / n` rounded down, for a positive `n`. Where `n` is not, the result is some number, and nothing traps."""
    if isinstance(n, int):
        return _floordiv_by_number(a, max(n, 1))
    if (exact := exact_quotient(a, n)) is not None:
        return exact
    quotient, rest = _divide(a, *next(iter(n.terms.items()))) if len(n.terms) == 1 else (0, a)
    low, high = bounds(rest)
    if low >= 0 and at_most(rest, n - 1):
        return quotient
    return quotient + derive("floordiv", (rest, n), min(low, 0), max(high, 0))


@functools.lru_cache(maxsize=4096)
def _floordiv_by_number(a: Dim, n: int) -> Dim:
    if not isinstance(a, Expr) or n == 1:
        return a if n == 1 else a // n
    carry = a.terms.get((), 0) // n
    quotient, rest = _divide(a - carry * n, (), n)
    quotient = quotient + carry
    # (g*x + y) // n is x // (n/g) when 0 <= y < g. This is what keeps the lanes of a vector together.
    for g in sorted({n, *(math.gcd(n, c) for monomial, c in terms_of(rest).items() if monomial)} - {1}, reverse=True):
        coarse, fine = _divide(rest, (), g)
        low, high = bounds(fine)
        if low // g == high // g:
            return quotient + _floordiv_by_number(coarse + int(low // g), n // g)
    constant = terms_of(rest).get((), 0)
    inner = as_atom(rest - constant)
    m = inner.args[1] if isinstance(inner, Derived) and inner.kind == "floordiv" else None
    if isinstance(inner, Derived) and isinstance(m, int) and m * n <= LONGEST:  # a divisor must fit a register
        return quotient + _floordiv_by_number(inner.args[0] + constant * m, m * n)
    low, high = (end if abs(end) == math.inf else end // n for end in bounds(rest))
    return quotient + derive("floordiv", (rest, n), low, high)


def ceildiv(a: Dim, n: Dim) -> Dim:
    return floordiv(a + n - 1, n)


def round_up(a: Dim, n: int) -> Dim:
    return ceildiv(a, n) * n


def _operands(kind: Kind, dims: Iterable[Dim]) -> list[Dim]:
    """The distinct operands of a function that may be nested in itself."""
    return list(dict.fromkeys(operand for dim in dims for operand in _opened(kind, dim)))


def _opened(kind: Kind, dim: Dim) -> Sequence[Dim]:
    """Rewrites `dim` as operands of `kind`, as `n - min(n, 1)` is `max(0, n - 1)`. So slices do not nest."""
    if isinstance(atom := as_atom(dim), Derived) and atom.kind == kind:
        return atom.args
    terms = terms_of(dim)
    for monomial, sign in terms.items() if kind != "broadcast" and len(terms) <= 3 else ():
        wanted = {1: kind, -1: "min" if kind == "max" else "max"}.get(sign)
        if len(monomial) == 1 and isinstance(atom := monomial[0], Derived) and atom.kind == wanted:
            cases = [dim + (arg - atom.dim) * sign for arg in atom.args]
            if all(sum(map(bool, terms_of(case))) <= 1 for case in cases):
                return _operands(kind, cases)
    return [dim]


def _extreme(kind: Kind, pick: Callable[[Iterable[float]], float], dims: Sequence[Dim]) -> Dim:
    def beats(a: Dim, b: Dim) -> bool:
        return at_most(a, b) if kind == "min" else at_most(b, a)

    kept: list[Dim] = []
    for dim in _operands(kind, dims):
        if not any(beats(other, dim) for other in kept):
            kept = [*(other for other in kept if not beats(dim, other)), dim]
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    return derive(kind, tuple(kept), pick(lows), pick(highs))


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", min, dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", max, dims)


def select(test: Dim, a: Dim, b: Dim) -> Dim:
    """`a` where `test >= 0`, else `b`."""
    if a == b or at_most(0, test):
        return a
    if at_most(test, -1):
        return b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return derive("select", (test, a, b), min(a_low, b_low), max(a_high, b_high))


def equality(a: Dim, b: Dim) -> Dim:
    """A test for `select` and for guards, which is `>= 0` just when `a == b`."""
    return minimum(a - b, b - a)


def broadcast(*dims: Dim) -> Dim:
    """The first of these lengths that is not 1, or 1. A guard must see to it that the others are 1 or equal to it."""
    kept = [dim for dim in _operands("broadcast", dims) if dim != 1]
    if len(kept) <= 1 or any(isinstance(dim, int) for dim in kept):
        return next((dim for dim in kept if isinstance(dim, int)), kept[0] if kept else 1)
    lows, highs = zip(*map(bounds, kept), strict=True)
    return derive("broadcast", tuple(kept), min(lows), max(highs))


_FUNCTIONS: dict[Kind, Callable[..., Dim]] = {
    "floordiv": floordiv, "min": minimum, "max": maximum, "select": select, "broadcast": broadcast,
}  # fmt: skip


def compute(atom: Derived, value: Callable[[Dim], T], functions: Mapping[str, Callable[..., T]]) -> T:
    """Computes an atom in another arithmetic, such as a plan's registers, in which `value` gives a dim.

    `functions` has "floordiv", "min" and "max" of two operands, and "select" of three. All else is made of those.
    """
    if atom.kind == "broadcast":
        first, *rest = atom.args
        return value(select(equality(first, 1), broadcast(*rest), first))
    function, args = functions[atom.kind], [value(arg) for arg in atom.args]
    return function(*args) if atom.kind == "select" else functools.reduce(function, args)


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """`dim` with some of its symbols replaced."""
    done: dict[Atom, Dim] = {}

    def atom_value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.dim)
        assert isinstance(atom, Derived)
        if atom not in done:
            changed = any(symbol in values for symbol in atom.symbols)
            done[atom] = _FUNCTIONS[atom.kind](*map(value, atom.args)) if changed else atom.dim
        return done[atom]

    def value(dim: Dim) -> Dim:
        if not isinstance(dim, Expr):
            return dim
        return sum((product(map(atom_value, monomial)) * c for monomial, c in dim.terms.items()), 0)

    return value(dim)


def typical_length(axis: int) -> int:
    """What an input's axis is taken to be, if nothing is known: a batch of one, or else a medium length."""
    return 128 if axis else 1


def typical(dim: Dim) -> int:
    """The value of `dim` when all its symbols have their typical values."""
    return static(substitute(dim, {symbol: symbol.typical for symbol in symbols_of(dim)}))


def static(dim: Dim) -> int:
    """Gives a dim as an int. The caller knows that it has no symbols."""
    assert not isinstance(dim, Expr), f"{dim} is not known at compile time"
    return dim


def is_static(*dims: Dim) -> bool:
    return Expr not in map(type, dims)


def dense_strides(shape: Sequence[Dim]) -> Shape:
    """The strides, in elements, of a row-major tensor."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def dot(index: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    return sum((i * stride for i, stride in zip(index, strides, strict=True)), 0)


def unravel(position: Dim, shape: Sequence[Dim]) -> Shape:
    """The index of the element at a row-major position."""
    index: list[Dim] = []
    for axis in reversed(range(len(shape))):
        outer = 0 if all(length == 1 for length in shape[:axis]) else floordiv(position, shape[axis])
        index.append(0 if shape[axis] == 1 else position - outer * shape[axis])
        position = outer
    return tuple(reversed(index))


def reshape_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    new_cuts = {product(new[axis:]): axis for axis in range(len(new) - 1, 0, -1)}
    cuts = [(0, 0)]
    for axis in range(1, len(old)):
        if new_cuts.get(product(old[axis:]), 0) > cuts[-1][1]:
            cuts.append((axis, new_cuts[product(old[axis:])]))
    ends = [*cuts[1:], (len(old), len(new))]
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in zip(cuts, ends, strict=True)]
