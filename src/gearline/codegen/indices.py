"""Indices as symbolic dims, and the loops that bind them.

Kernels compute indices with the same algebra as shapes, so index arithmetic is simplified before any code exists.
The symbol `lane` stands for the position within a vector: an index that involves it is varying.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gearline.codegen.function import Function
from gearline.codegen.values import Operand, Val
from gearline.graph import dims
from gearline.graph.dims import Atom, Derived, Dim, Expr, Monomial, Symbol
from gearline.graph.dtypes import BOOL, I32, I64
from gearline.target import Target

_LANES_AND_DEPTH = operator.attrgetter("lanes", "depth")


class Indices(Function):
    """The loops and conditions of the kernel builder."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._lane = Symbol("lane", below=target.lanes)
        self.lane: Dim = self._lane.dim
        self.mask: Val | None = None  # the active lanes, when not all are; at least one always is
        self._atoms: dict[Atom, Val] = {self._lane: self.vector(range(target.lanes), I64)}
        self._prefixes: dict[Val, int] = {}  # masks that are known to hold for just so many first lanes
        self._terms: dict[tuple[Monomial, int], Val] = {}
        self._own: set[Symbol] = {self._lane}
        self._varying: set[Symbol] = {self._lane}

    @property
    def active_lanes(self) -> int | None:
        """How many of the first lanes are the active ones, if that is known."""
        return self.target.lanes if self.mask is None else self._prefixes.get(self.mask)

    def outer(self, atom: Atom) -> Val:
        """Gives the value of an atom that comes from outside: one without any of this function's loop symbols."""
        raise NotImplementedError(f"{atom} is not bound here")

    def index(self, value: Val, low: float = -(1 << 63), *, below: Dim | None = None) -> Dim:
        """A run-time integer as an index. The bounds are a promise, for the active lanes."""
        symbol = Symbol(value.ref, low, 1 << 63, below=below)
        self._atoms[symbol] = value.to(I64)
        self._own.add(symbol)
        if value.lanes > 1:
            self._varying.add(symbol)
        return symbol.dim

    def varies(self, dim: Dim) -> bool:
        return any(not atom.symbols.isdisjoint(self._varying) for term in dims.terms_of(dim) for atom in term)

    def integer(self, dim: Dim) -> Val:
        """An index as a run-time value."""
        return functools.reduce(Val.__add__, self.summands(dim) or [self.constant(0, I64)])

    def summands(self, dim: Dim) -> list[Val]:
        """The run-time values of a dim's terms, sorted so that loop-invariant ones are added first."""
        terms = []
        for term in dims.ordered_terms(dim):
            # A term's code lies at the level of its innermost atom, so it is in scope for as long as they all are.
            if (value := self._terms.get(term)) is None:
                monomial, coefficient = term
                factors = [self.constant(coefficient, I64)] * (coefficient != 1 or not monomial)
                factors += sorted(map(self._atom, monomial), key=lambda factor: (factor.depth, factor.lanes))
                value = self._terms[term] = functools.reduce(Val.__mul__, factors)
            terms.append(value)
        return sorted(terms, key=_LANES_AND_DEPTH)

    def _atom(self, atom: Atom) -> Val:
        if atom not in self._atoms:
            own = not atom.symbols.isdisjoint(self._own)
            self._atoms[atom] = self._derived(atom) if own and isinstance(atom, Derived) else self.outer(atom)
        return self._atoms[atom]

    def _derived(self, atom: Derived) -> Val:
        return dims.compute(atom, self.integer, {
            "floordiv": lambda x, n: self.floordiv(x, n, signed=not dims.at_most(0, atom.args[0])),
            "min": self.smaller, "max": self.larger, "select": lambda test, a, b: self.select(test >= 0, a, b),
        })  # fmt: skip

    def floordiv(self, x: Val, n: Val, *, signed: bool = True) -> Val:
        """Divides as `dims.floordiv` does: it rounds down, and never traps."""
        if n.number is not None and int(n.number).bit_count() == 1:
            return x >> (int(n.number).bit_length() - 1)
        sign = x >> 63  # a negative x is divided as its complement
        a, b = self.alike(x ^ sign if signed else x, self.larger(n, 1) if n.number is None else n)
        quotient = self.emit(f"udiv {a}, {b.ref}", I64, a.lanes, (a, b))
        return quotient ^ sign if signed else quotient

    def less(self, a: Dim, b: Dim) -> Val:
        """`a < b`: a constant if it can be proved, and uniform if the lanes must agree."""
        if dims.at_most(a + 1, b) or dims.at_most(b, a):
            return self.constant(not dims.at_most(b, a), BOOL)
        gap, lanes = a - b, self.target.lanes
        factor, rest = dims.split(gap, self._lane)
        if factor == 0 or self.varies(rest):
            return self.integer(gap) < 0
        if not self.varies(whole_vectors := gap // lanes):
            return self.integer(whole_vectors) < 0
        if factor in (1, -1):  # compared in 32 bits, which is twice as fast
            limit = self.integer(dims.minimum(dims.maximum(-rest, -lanes), lanes)).to(I32)
            return self.vector([lane * dims.static(factor) for lane in range(lanes)], I32) < limit
        return self.integer(gap) < 0

    def within(self, index: Dim, length: Dim) -> Val:
        """`0 <= index < length`."""
        return self.all_of(self.less(-1, index), self.less(index, length))

    def negated(self, test: Val) -> Val:
        return ~test if test.number is None else self.constant(not test.number, BOOL)

    def all_of(self, *tests: Val) -> Val:
        open_tests = [test for test in tests if test.number is None]
        if not open_tests or any(test.number == 0 for test in tests):
            return self.constant(all(test.number for test in tests), BOOL)
        return functools.reduce(Val.__and__, open_tests)

    def loop(self, start: Dim, stop: Dim | None = None, step: int = 1) -> Iterator[Dim]:
        """Like `range`, but the loop is in the machine code. A loop over Python's `range` is unrolled."""
        start, stop = (0, start) if stop is None else (start, stop)
        trips = dims.ceildiv(stop - start, step)
        if isinstance(trips, Expr) or trips > 1:
            with self.count(self.integer(trips)) as counter:
                yield start + step * self.index(counter, 0, below=trips)
        elif trips == 1:
            yield start

    def vectors(self, start: Dim, stop: Dim | None = None, *, unroll: int = 1, abreast: int = 1) -> Iterator[Dim]:
        """A loop whose index is varying. The body is built again, under a mask, for a last part vector.

        A loop that is known to have no more than `unroll` whole vectors is unrolled. Where the vectors do not depend
        on each other, `abreast` of them may be `interleaved`.
        """
        for group in self.vector_groups(*((0, start) if stop is None else (start, stop)), abreast, unroll):
            yield from self.interleaved(group) if len(group) > 1 else group

    def vector_groups(self, start: Dim, stop: Dim, most: int, unroll: int = 1) -> Iterator[list[Dim]]:
        """Like `vectors`, but gives up to `most` neighbouring vectors at a time."""
        lanes = self.target.lanes
        whole = (stop - start) // lanes
        done: Dim = 0
        if (size := int(min(most, dims.bounds(whole)[1]))) > 1:
            done = whole // size * size
            for group in self.loop(whole // size):
                yield [start + lanes * (group * size + i) + self.lane for i in range(size)]
        rest = whole - done
        for i in range(rest) if isinstance(rest, int) and rest <= unroll else self.loop(rest):
            yield [start + lanes * (done + i) + self.lane]
        left = stop - start - lanes * whole
        for _ in self.where(self.less(0, left)):
            test = self.less(self.lane, left)
            if isinstance(left, int):
                self._prefixes[test] = left
            with self.masked(test):
                yield [start + lanes * whole + self.lane]

    @contextmanager
    def masked(self, test: Val) -> Iterator[None]:
        """Restricts the active lanes to those where `test` holds. The caller ensures that one stays active."""
        outer = self.mask
        if test.lanes > 1:
            self.mask = test if outer is None else outer & test
        yield
        self.mask = outer

    @contextmanager
    def unmasked(self) -> Iterator[None]:
        """Makes all lanes active, for memory that is padded to whole vectors."""
        outer, self.mask = self.mask, None
        yield
        self.mask = outer

    def where(self, test: Val) -> Iterator[None]:
        """`for _ in k.where(test)` runs its body if the test holds: for a varying one, in the lanes where it does."""
        if test.number is None:
            with self.when(self.any(self.active(test) if test.lanes > 1 else test)), self.masked(test):
                yield
        elif test.number:
            yield

    def active(self, test: Val) -> Val:
        return test if self.mask is None else test & self.mask

    def or_else(self, value: Val, neutral: Operand) -> Val:
        """`value` in the active lanes and `neutral` in the others."""
        return value if self.mask is None else self.select(self.mask, value, neutral)

    def choose(self, test: Val, if_true: Callable[[], Val], if_false: Callable[[], Val]) -> Val:
        """A selection that computes, and reads memory for, only the side that is chosen."""
        if test.number is not None:
            return if_true() if test.number else if_false()
        sides: list[Operand] = []
        for side, compute in ((test, if_true), (~test, if_false)):
            for _ in self.where(side):
                value = compute()
                sides.append(value if value.number is not None else self.variable(value))
        return self.select(test, *sides)
