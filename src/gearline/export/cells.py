"""The memory of an exported model's variables, and the code that allocates, moves and frees it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gearline.codegen.values import Operand, Pointer, Val
from gearline.export.builder import LARGEST, Common, Runtime, symbol
from gearline.export.interface import Cell, Code
from gearline.graph.dtypes import I64
from gearline.program.abi import ALIGNMENT, WORD
from gearline.program.variables import Variable
from gearline.runtime.arrays import dtype_named


class Held:
    """Emits the code for one cell of a variable.

    Its buffer is `outer` runs of ROWS rows each. One that does not grow in place counts as a single row.
    """

    def __init__(self, k: Runtime, model: Pointer, x: Variable, cell: Pointer) -> None:
        self._k, self._model, self.x, self.cell = k, model, x, cell
        self.axis = None if x.growth is None else x.growing[0]

    @classmethod
    def all(cls, k: Runtime, model: Pointer, start: int) -> list[Held]:
        variables = k.program.state.variables
        return [cls(k, model, x, model + (start + number * Cell.WORDS)) for number, x in enumerate(variables)]

    @property
    def shape(self) -> list[Val]:
        return [self.cell[Cell.SHAPE + axis] for axis in range(len(self.x.shape))]

    @property
    def length(self) -> Val:
        """The rows in use."""
        return self._k.constant(1, I64) if self.axis is None else self.cell[Cell.SHAPE + self.axis]

    @property
    def bytes(self) -> Val:
        return product(self._k, [dtype_named(self.x.dtype).itemsize, *self.shape])

    def around(self, axis: int | None) -> tuple[Val, Val]:
        """The number of runs before an axis, and the bytes of a row after it."""
        if axis is None:
            return self._k.constant(1, I64), self.bytes
        shape, element = self.shape, dtype_named(self.x.dtype).itemsize
        return product(self._k, shape[:axis]), product(self._k, [element, *shape[axis + 1 :]])

    def move(self, rows: Operand, kept: Operand = 0) -> None:
        """Gives it a new buffer of so many rows, or returns an error. It frees the old one, unless that is `kept`."""
        k, places = self._k, map(self._k.address, (self._model, self.cell))
        k.pass_on(k.c(symbol("move"), *places, *self.around(self.axis), self.length, rows, kept))


def product(k: Runtime, factors: Iterable[Operand]) -> Val:
    """The product of lengths, or `LARGEST` if it is more."""
    total = k.constant(1, I64)
    for factor in factors:
        total, overflowed = k.overflowing("mul", total, k.value(factor, I64))
        total = k.select(overflowed, LARGEST, k.smaller(total, LARGEST))
    return total


def copy_cell(k: Runtime, target: Pointer, source: Pointer, count: int = 1) -> None:
    k.c("memcpy", k.address(target), k.address(source), count * Cell.WORDS * WORD)


def copy_rows(k: Runtime, target: Val, source: Val, runs: Val, size: Val, strides: Sequence[Val]) -> None:
    """Copies `size` bytes from the start of each run. The target may be the source, with a smaller stride."""
    with k.when(size > 0), k.count(runs) as run:
        k.c("memmove", target + run * strides[0], source + run * strides[1], size)


def free_all(k: Runtime, model: Pointer) -> None:
    for number in k.loop(len(k.program.state.variables)):
        for start in k.common.values, k.common.spares:
            cell = model + (start + number * Cell.WORDS)
            k.c("free", cell[Cell.BLOCK])
            cell[Cell.DATA] = cell[Cell.BLOCK] = cell[Cell.ROOM] = 0


def move_module(common: Common) -> str:
    """The function behind `Held.move`. A cell without data gets zeros, whose pages take no memory until written."""
    k = Runtime(common, "model", "cell", "runs", "row", "length", "rows", "kept")
    address, place, runs, row, length, rows, kept = k.parameters
    model, cell, size = k.words(address), k.words(place), product(k, [runs, rows, row])
    k.refuse_if(size >= LARGEST, model, Code.OUT_OF_MEMORY, "A variable would be too large to address.")
    block = k.c("calloc", size + ALIGNMENT, 1)
    k.refuse_if(block.eq(0), model, Code.OUT_OF_MEMORY, "The system refused ", size, " bytes of memory.")
    data = block + (ALIGNMENT - 1) & -ALIGNMENT
    with k.when(cell[Cell.DATA].ne(0)):
        copy_rows(k, data, cell[Cell.DATA], runs, length * row, [rows * row, cell[Cell.ROWS] * row])
    with k.when(cell[Cell.BLOCK].ne(kept)):
        k.c("free", cell[Cell.BLOCK])
    cell[Cell.DATA], cell[Cell.BLOCK], cell[Cell.ROOM], cell[Cell.ROWS] = data, block, size, rows
    return k.module("move")
