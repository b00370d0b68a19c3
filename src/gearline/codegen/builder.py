"""The kernel builder.

A kernel is Python that writes a function `void kernel(arguments, chunk, scratch)`. It reads like its loop nest:

    for i in k.vectors(n):
        y[i] = k.fma(a[0], x[i], y[i])

`function.py`, `indices.py` and `memory.py` hold the arithmetic, the loops and the pointers. This module adds what ties
a function to the plan: its arguments, chunks, scratch memory and checks, and the routines that kernels share.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from gearline.codegen.memory import Memory
from gearline.codegen.values import Pointer, Val
from gearline.graph import dims
from gearline.graph.dims import Atom, Dim, Shape, Symbol
from gearline.graph.dtypes import I64, U8, DType, lowest
from gearline.target import Target

CACHE_LINE = 64
CHUNK_COST = 8192  # the least work that is worth handing to another thread, in vector instructions
MOST_CHUNKS = 256
_LONG_CHAIN = 20  # instructions, as in `exp`
THREAD_COUNT = Symbol("threads", 1, 1 << 16, typical=2)  # the plan binds it, to the most that a run may use
THREADS = THREAD_COUNT.dim


class Argument(IntEnum):
    """The first words of a kernel's arguments, through which it reports a failed check."""

    CHECK = 0  # one more than the check's number
    VALUE = 1
    FIRST = 2


@dataclass(frozen=True)
class Routine:
    """A function that kernels call, so that it is compiled once however many use it."""

    name: str
    text: str


@dataclass(frozen=True)
class Check:
    """The error message of a check in a kernel. `blame` numbers the fused node; None stands for the value at fault."""

    blame: int
    message: tuple[str | Dim | None, ...]


@dataclass(frozen=True)
class Kernel:
    """A finished kernel. Each of its `arguments` is a dim, or the number of an operand whose address it takes."""

    name: str
    text: str
    routines: tuple[Routine, ...]
    arguments: tuple[Atom | int, ...]
    chunks: Dim
    scratch_bytes: Dim
    checks: tuple[Check, ...]


def routine(name: str, target: Target, parameters: Sequence[DType | None], body: Callable[..., None]) -> Routine:
    """Builds a routine from `body(k, *arguments)`. A parameter is a pointer's element type, or None for a length."""
    k = Memory(target)
    body(k, *(
        k.index(Val(k, f"%p{n}", I64), 0) if dtype is None else Pointer(k, f"%p{n}", dtype)
        for n, dtype in enumerate(parameters)
    ))  # fmt: skip
    return Routine(name, k.text(name, [f"{'i64' if t is None else 'ptr'} %p{n}" for n, t in enumerate(parameters)]))


class Builder(Memory):
    """Builds one kernel."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.blame = 0  # which of the fused nodes a check belongs to
        self.fused_cost = 0  # of the operators in the kernel's sources and sinks, in instructions for one vector
        self._words = Pointer(self, "%arguments", I64)
        self._arguments: list[Atom | int] = []
        self._chunks: Dim | None = None
        self._scratch_bytes: Dim = 0
        self._checks: list[Check] = []
        self._routines: dict[str, Routine] = {}

    @property
    def abreast(self) -> int:
        """How many vectors should go through the fused operators side by side, to hide their latency."""
        return 4 if _LONG_CHAIN <= self.fused_cost <= 4 * _LONG_CHAIN else 1

    def _argument(self, source: Atom | int) -> Val:
        self._arguments.append(source)
        return self.invariant(self._words, Argument.FIRST + len(self._arguments) - 1)

    def outer(self, atom: Atom) -> Val:
        return self._argument(atom)

    def operand(self, number: int, dtype: DType) -> Pointer:
        return self.pointer(self._argument(number), dtype)

    def scratch(self, dtype: DType, count: Dim) -> Pointer:
        """Memory that belongs to the running thread until its chunk ends."""
        start = self._scratch_bytes
        self._scratch_bytes = start + dims.round_up(count * dtype.itemsize, CACHE_LINE)
        return (Pointer(self, "%scratch", U8) + start).view(dtype)

    def chunk(self, *counts: Dim) -> Shape:
        """Cuts the kernel into a grid of chunks that threads may run in any order, and gives this chunk's place.

        The counts may depend on `THREADS` only where the order of no sum does. A kernel that never calls this is one
        chunk.
        """
        assert self._chunks is None, "a kernel is cut into chunks once"
        self._chunks = dims.product(counts)
        return dims.unravel(self.index(Val(self, "%chunk", I64), 0, below=self._chunks), counts)

    def share(self, total: Dim, cost: Dim) -> tuple[Dim, Dim]:
        """Splits `total` items, each of about `cost` instructions, into chunks, and gives this chunk's range."""
        worthwhile = dims.maximum(1, total * cost // CHUNK_COST)
        chunks = dims.minimum(total, worthwhile, MOST_CHUNKS)
        if dims.at_most(chunks, 1):
            self.chunk(chunks)
            return 0, total
        (chunk,) = self.chunk(chunks)
        return self.part(total, chunks, chunk)

    def part(self, total: Dim, parts: Dim, number: Dim) -> tuple[Dim, Dim]:
        """Splits `range(total)` into `parts` nearly equal ranges, and gives the start and stop of one."""
        if parts in (0, 1):
            return 0, total
        if (size := dims.exact_quotient(total, parts)) is not None:
            return number * size, (number + 1) * size
        start, stop = (self.integer(n * total // parts) for n in (number, number + 1))
        return self.index(start, 0, below=total + 1), self.index(stop, 0, below=total + 1)

    def grid(self, shape: Sequence[Dim], cost: Dim) -> Iterator[Shape]:
        """A parallel loop over all indices of a shape, each of which costs about `cost` instructions."""
        total = dims.product(shape)
        for position in self.loop(*self.share(total, cost)):
            yield dims.unravel(self.index(self.integer(position), 0, below=total), shape)

    def check(self, holds: Val, culprit: Val, *message: str | Dim | None) -> None:
        """Ends the chunk, and then the run with an error, unless `holds` is true in all active lanes."""
        for _ in self.where(~holds):
            self._checks.append(Check(self.blame, message))
            value = culprit.to(I64)
            self._words[Argument.VALUE] = self.across(self.or_else(value, lowest(I64)), self.larger)
            self._words[Argument.CHECK] = len(self._checks)
            self.leave()

    def run(self, shared: Routine, *args: Pointer | Dim) -> None:
        self._routines[shared.name] = shared
        self.call_void(shared.name, *(arg if isinstance(arg, Pointer) else self.integer(arg) for arg in args))

    def finish(self, kind: str) -> Kernel:
        """The kernel is named after its text, so equal kernels are compiled and stored once."""
        text = self.text("kernel.name", ["ptr %arguments", "i64 %chunk", "ptr %scratch"])
        name = f"{kind}_{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"
        return Kernel(
            name, text.replace("@kernel.name", f"@{name}"), tuple(self._routines.values()), tuple(self._arguments),
            1 if self._chunks is None else self._chunks, self._scratch_bytes, tuple(self._checks),
        )  # fmt: skip
