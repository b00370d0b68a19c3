"""Writes a plan: registers for dims, and the steps that compute them."""

from __future__ import annotations

import functools
from array import array
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NewType

from gearline.errors import OutOfMemory
from gearline.graph import dims
from gearline.graph.dims import Atom, Derived, Dim, Symbol
from gearline.program.abi import WORD, Context
from gearline.program.opcodes import Opcode, StreamState
from gearline.program.record import Fault, Region

Register = NewType("Register", int)

_TOO_LARGE = "A tensor would be too large to address."
_FOLDS: dict[Opcode, Callable[[int, int], int]] = {Opcode.ADD: int.__add__, Opcode.MUL: int.__mul__, Opcode.MAX: max}
_ATOM_STEPS = {"floordiv": Opcode.FLOORDIV, "min": Opcode.MIN, "max": Opcode.MAX, "select": Opcode.SELECT}


class Assembler:
    """Collects a plan's steps and registers.

    A register from `compute` or `dim` is written by one step only, so equal computations share it.
    """

    def __init__(self) -> None:
        self.steps = array("i")
        self.context = array("q", [0] * StreamState.WORDS)
        self.regions: list[Region] = []
        self.weights = Register(Context.WEIGHTS)  # has the address at which tasks find the constants
        self.faults = [Fault(OutOfMemory.code, (_TOO_LARGE,))]
        self.symbols: dict[Symbol, Register] = {}
        self._constants: dict[int, Register] = {}
        self._numbers: dict[Register, int] = {}
        self._known: ChainMap[Hashable, Register] = ChainMap()

    def emit(self, step: Opcode, *operands: int) -> None:
        self.steps.extend((step, *operands))

    def fresh(self) -> Register:
        self.context.append(0)
        return Register(len(self.context) - 1)

    def constant(self, number: int) -> Register:
        if number not in self._constants:
            if not -(1 << 63) <= number < 1 << 63:
                raise OutOfMemory(_TOO_LARGE)
            register = self._constants[number] = self.fresh()
            self.context[register] = self._numbers[register] = number
        return self._constants[number]

    def symbol(self, symbol: Symbol) -> Register:
        if symbol not in self.symbols:
            self.symbols[symbol] = self.fresh()
        return self.symbols[symbol]

    def compute(self, step: Opcode, *operands: Register) -> Register:
        if step in _FOLDS:
            a, b = operands = tuple(sorted(operands))
            if a in self._numbers and b in self._numbers:
                return self.constant(_FOLDS[step](self._numbers[a], self._numbers[b]))
            if step == Opcode.MAX and a == b:
                return a
        if (key := (step, *operands)) not in self._known:
            self._known[key] = self.fresh()
            self.emit(step, self._known[key], *operands)
        return self._known[key]

    def add(self, a: Register, b: Register) -> Register:
        """Adds two registers that keep their values, as `compute` demands."""
        zero = self.constant(0)
        return b if a == zero else a if b == zero else self.compute(Opcode.ADD, a, b)

    def largest(self, registers: Iterable[Register]) -> Register:
        """The maximum of the registers, or 0 if there are none."""
        distinct = sorted(set(registers)) or [self.constant(0)]
        return functools.reduce(functools.partial(self.compute, Opcode.MAX), distinct)

    def set(self, result: Register, a: Register, b: Register | None = None) -> Register:
        """`result = a + b`, for registers that change."""
        self.emit(Opcode.ADD, result, a, self.constant(0) if b is None else b)
        return result

    def dim(self, dim: Dim) -> Register:
        if not isinstance(dim, dims.Expr):
            return self.constant(int(dim))
        if dim not in self._known:
            multiply = functools.partial(self.compute, Opcode.MUL)
            terms = [
                functools.reduce(multiply, [*map(self._atom, monomial), *[self.constant(c)] * (c != 1 or not monomial)])
                for monomial, c in dims.ordered_terms(dim)
            ]
            self._known[dim] = functools.reduce(self.add, terms)
        return self._known[dim]

    def _atom(self, atom: Atom) -> Register:
        if isinstance(atom, Derived):
            steps = {kind: functools.partial(self.compute, step) for kind, step in _ATOM_STEPS.items()}
            return dims.compute(atom, self.dim, steps)
        assert isinstance(atom, Symbol)
        return self.symbols[atom]

    @contextmanager
    def when(self, test: Register) -> Iterator[None]:
        """Steps that run only if `test >= 0`. What they compute is forgotten afterwards."""
        self.emit(Opcode.JUMP, test, 0)
        hole = len(self.steps) - 1
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.steps[hole] = len(self.steps)

    def require(
        self,
        test: Register,
        code: str,
        message: Sequence[str | int],
        node: str | None = None,
        about: Iterable[Symbol] = (),
    ) -> None:
        """Stops the run with an error unless `test >= 0`. The error also gives the values of the symbols `about`."""
        self.faults.append(Fault(code, tuple(message), node, {symbol.name: self.symbols[symbol] for symbol in about}))
        self.emit(Opcode.REQUIRE, test, len(self.faults) - 1)

    def copy(self, to: Register, source: Register, size: Register) -> None:
        self.emit(Opcode.COPY, to, source, size)

    def load(self, results: Sequence[Register], address: Register) -> None:
        """Reads neighbouring int64 values, which a task has written."""
        for n, result in enumerate(results):
            self.emit(Opcode.LOAD, result, self.set(self.fresh(), address, self.constant(n * WORD)))

    def region(self, *, keep: bool = False, address: Register | None = None) -> Region:
        """Declares a block of work memory, which stays empty until `reserve`."""
        return Region(self.constant(0), address or self.fresh(), self.fresh(), keep)

    def reserve(self, region: Region, size: Register) -> Register:
        """Makes a region hold at least `size` bytes, and gives the register with its address.

        Each request keeps its own size, so that after a run the runtime can see the largest.
        """
        self.regions.append(replace(region, size=size))
        self.emit(Opcode.RESERVE, size, region.capacity, len(self.regions) - 1)
        return Register(region.address)

    def room(self, words: int) -> Register:
        """The first of this many new registers, which share no pair of cache lines with earlier ones."""
        self.context.extend([0] * (-len(self.context) % 16 + words))
        return Register(len(self.context) - words)
