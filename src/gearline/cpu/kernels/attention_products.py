"""Attention's two products for one block of keys: queries times keys, and weights times values.

`Packed` copies the block into panels for the microkernel. `InPlace` serves too few queries to repay that, as in
decoding. Both make each sum as one chain of multiply-adds in the same order, so their results have the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Source, broadcast_index
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.gemm import panel_columns
from gearline.cpu.kernels.microkernel import Rows, Tile, call_microkernel
from gearline.cpu.primitives import set_flushing
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I64

_MOST_ROWS_IN_PLACE = 4  # that share one pass over the keys
_MOST_SUMS = 12  # vectors in registers


@dataclass(frozen=True)
class Head:
    """The keys and values of one head."""

    k: Builder
    index: Shape
    keys: Source
    values: Source

    @property
    def length(self) -> Dim:
        return self.keys.shape[-2]

    @property
    def depth(self) -> Dim:
        return self.keys.shape[-1]

    @property
    def width(self) -> Dim:
        return self.values.shape[-1]

    @property
    def keys_are_columns(self) -> bool:
        """Whether neighbouring keys lie side by side in memory, and not the elements of one key."""
        rank = len(self.keys.shape)
        return 1 not in self.keys.shape[-2:] and self.keys.merges(rank - 1, rank - 2)

    def read(self, x: Source, key: Dim, element: Dim) -> Val:
        return self.k.spread(x.load(broadcast_index((*self.index, key, element), x.shape)))


class Matrix(NamedTuple):
    """Rows of float32 in scratch memory, each with room for whole panels if it holds a product."""

    start: Pointer
    stride: Dim

    def row(self, number: Dim) -> Pointer:
        return self.start + number * self.stride


class Span(NamedTuple):
    """A range of keys or of rows."""

    first: Dim
    length: Dim


class Packed:
    def __init__(self, head: Head, tile: Tile, most_rows: int, most_keys: Dim) -> None:
        self._head, self._tile, k = head, tile, head.k
        wide = Tile.choose(k.target, head.width)
        self._value_tile = replace(wide, rows=tile.rows) if wide.rows >= tile.rows else tile
        self.padded_width = dims.round_up(head.width, self._value_tile.panel)
        self._keys = k.scratch(F32, dims.round_up(most_keys, tile.panel) * head.depth + tile.lanes * tile.panel)
        self._values = k.scratch(F32, most_keys * self.padded_width)
        self._table = k.local(I64, most_rows)

    def pack(self, block: Span) -> None:
        head, k, tile = self._head, self._head.k, self._value_tile
        self._pack_keys(*block)
        for key in k.loop(block.length):
            for number in k.loop(dims.ceildiv(head.width, tile.panel)):
                for column in panel_columns(k, tile, number, head.width):
                    value = head.read(head.values, block.first + key, number * tile.panel + column)
                    self._values[(number * block.length + key) * tile.panel + column] = value

    def score(self, queries: Matrix, rows: Dim, block: Span, keys: Span, out: Matrix) -> None:
        """`keys` lie within the packed `block`, and start at one of its panels."""
        depth, tile = self._head.depth, self._tile
        panels = Matrix(self._keys + (keys.first - block.first) * depth, depth * tile.panel)
        self._multiply(tile, queries, rows, depth, panels, keys.length, out)

    def weigh(self, weights: Matrix, rows: Dim, block: Span, keys: Span, out: Matrix) -> None:
        tile = self._value_tile
        panels = Matrix(self._values + (keys.first - block.first) * tile.panel, block.length * tile.panel)
        self._multiply(tile, weights, rows, keys.length, panels, self._head.width, out)

    def _multiply(
        self, tile: Tile, x: Matrix, rows: Dim, depth: Dim, panels: Matrix, columns: Dim, out: Matrix
    ) -> None:
        k, table = self._head.k, self._table
        for r in k.loop(rows):
            table[r] = k.address(x.row(r))
        for number in k.loop(dims.ceildiv(columns, tile.panel)):
            for r in k.loop(0, rows, tile.rows):
                left = Rows(dims.minimum(rows - r, tile.rows), table + r, depth)
                call_microkernel(k, tile, left, panels.row(number), out.row(r) + number * tile.panel, out.stride)

    def _pack_keys(self, first: Dim, count: Dim) -> None:
        """Packs keys as panels, transposing a square of vectors at a time. Scores of the padding are not read."""
        head, tile, packed = self._head, self._tile, self._keys
        k, lanes, depth = head.k, tile.lanes, head.depth
        if head.keys_are_columns:
            for d in k.loop(depth):
                for number in k.loop(dims.ceildiv(count, tile.panel)):
                    for key in panel_columns(k, tile, number, count):
                        value = head.read(head.keys, first + number * tile.panel + key, d)
                        packed[(number * depth + d) * tile.panel + key] = value
            return
        square = k.local(F32, lanes * lanes)
        for number in k.loop(dims.ceildiv(count, tile.panel)):
            for d in k.vectors(depth):
                for v in k.loop(dims.minimum(dims.ceildiv(count, lanes) - number * tile.vectors, tile.vectors)):
                    for r in k.loop(lanes):
                        key = first + dims.minimum(number * tile.panel + v * lanes + r, count - 1)
                        value = head.read(head.keys, key, d)
                        with k.unmasked():
                            square[r * lanes + k.lane] = value
                    with k.unmasked():  # what a last part vector writes too much, the next panel overwrites
                        for r, column in enumerate(k.transpose([square[r * lanes + k.lane] for r in range(lanes)])):
                            packed[(number * depth + d - k.lane + r) * tile.panel + v * lanes + k.lane] = column


class InPlace:
    def __init__(self, head: Head, group: int) -> None:
        self._head = head
        self.height = math.ceil(group / math.ceil(group / _MOST_ROWS_IN_PLACE))  # the rows of one pass

    def score(self, queries: Matrix, rows: Dim, keys: Span, out: Matrix) -> None:
        """Each query must be padded with zeros to whole vectors."""
        head = self._head
        with self._passes(queries, rows, out) as (xs, ys):
            if head.keys_are_columns:
                self._multiply(xs, head.depth, lambda d, i: head.read(head.keys, keys.first + i, d), keys.length, ys)
            else:
                self._multiply_transposed(xs, keys, ys)

    def weigh(self, weights: Matrix, rows: Dim, keys: Span, out: Matrix) -> None:
        head = self._head
        with self._passes(weights, rows, out) as (xs, ys):
            self._multiply(xs, keys.length, lambda i, c: head.read(head.values, keys.first + i, c), head.width, ys)

    @contextmanager
    def _passes(self, x: Matrix, rows: Dim, out: Matrix) -> Iterator[tuple[list[Pointer], list[Pointer]]]:
        """A loop over the rows, `height` at a time, that treats denormals as the microkernel does."""
        k = self._head.k
        set_flushing(k, on=True)
        for first in k.loop(0, rows, self.height):
            own = [dims.minimum(first + r, rows - 1) for r in range(self.height)]
            yield [*map(x.row, own)], [*map(out.row, own)]
        set_flushing(k, on=False)

    def _multiply(
        self, xs: Sequence[Pointer], depth: Dim, read: Callable[[Dim, Dim], Val], columns: Dim, ys: Sequence[Pointer]
    ) -> None:
        """Multiplies rows by the matrix that `read(row, column)` gives."""
        k, lanes, most = self._head.k, self._head.k.target.lanes, min(_MOST_SUMS // len(xs), 8)
        whole = columns // lanes if isinstance(columns, int) else 8
        vectors = max(n for n in range(1, most + 1) if whole % n == 0)

        def multiply(places: Sequence[Dim]) -> None:
            sums = [[k.variable(k.constant(0, F32, lanes)) for _ in places] for _ in xs]
            for i in k.loop(depth):
                factors = [x[i] for x in xs]
                for column, totals in zip(places, zip(*sums, strict=True), strict=True):
                    value = read(i, column)
                    for factor, total in zip(factors, totals, strict=True):
                        total.set(k.fma(factor, value, total))
            for y, row in zip(ys, sums, strict=True):
                for column, total in zip(places, row, strict=True):
                    y[column] = total.get()

        rest = columns // (vectors * lanes) * vectors * lanes
        for start in k.loop(0, rest, vectors * lanes):
            multiply([start + v * lanes + k.lane for v in range(vectors)])
        for column in k.vectors(rest, columns):
            multiply([column])

    def _multiply_transposed(self, xs: Sequence[Pointer], keys: Span, ys: Sequence[Pointer]) -> None:
        """Multiplies rows by keys. It copies a few keys in the order of memory, and transposes squares of those."""
        head, k, lanes = self._head, self._head.k, self._head.k.target.lanes
        squares = 2 if lanes * len(xs) <= 8 else 1  # side by side, to hide the latency of their chains
        stride = dims.round_up(head.depth, lanes)
        staged = Matrix(k.scratch(F32, squares * lanes * stride), stride)
        for start in k.loop(0, keys.length, squares * lanes):
            for r in k.loop(dims.minimum(keys.length - start, squares * lanes)):
                for d in k.vectors(head.depth, unroll=8):
                    value = k.or_else(head.read(head.keys, keys.first + start + r, d), 0)
                    with k.unmasked():
                        staged.row(r)[d] = value
            sums = [[k.variable(k.constant(0, F32, lanes)) for _ in xs] for _ in range(squares)]
            for d in k.loop(0, stride, lanes):
                for n, totals in enumerate(sums):
                    square = [staged.row(n * lanes + r)[d + k.lane] for r in range(lanes)]
                    for r, column in enumerate(k.transpose(square)):
                        for x, total in zip(xs, totals, strict=True):
                            total.set(k.fma(x[d + r], column, total))
            for n, totals in enumerate(sums):
                for y, total in zip(ys, totals, strict=True):
                    y[start + n * lanes + k.lane] = total.get()
