"""The gemm microkernel: the innermost loop of every matrix product, convolution and attention.

It keeps a *tile* of sums in registers: a few rows times one *panel*, which is a few vectors' width of packed weights.
The rows come through a table of addresses, with one entry for each row and *tap* (a position in a convolution's
window). So they may have any strides, and a convolution needs no copy of its input. `operands.py` defines *steps*.

Each sum is one chain of multiply-adds in the order of its steps, so a row's bits do not depend on its tile. A low tile
has too few such chains to hide their latency, and therefore takes a *pair* of panels at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gearline.codegen.builder import CACHE_LINE, Builder, Routine, routine
from gearline.codegen.memory import Memory
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.amx import TileRegisters
from gearline.cpu.kernels.codes import code, header
from gearline.cpu.kernels.dot import dot, two_by_two
from gearline.cpu.kernels.operands import FLOATS, Blocks, Operands
from gearline.cpu.primitives import set_flushing
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, F64, I8, I16, I32, I64, U8
from gearline.target import Target

UNROLL = 4
FEW_ROWS = 2  # with more, the registers cannot hold the scales of blocks too
_MANY_COLUMNS = 192
_MOST_ROWS = 8  # each takes a general register for its address
_BUSY = 8  # sums in flight that it takes to hide the latency of a multiply-add
_FEWEST_TILES = 4  # that fetch the whole of the next panel between them


@dataclass(frozen=True)
class Tile:
    """The shape of a microkernel: `rows` by `vectors` of sums, and the types that it multiplies."""

    rows: int
    vectors: int
    lanes: int
    operands: Operands = FLOATS
    block: int = 0  # the tiles that share a pass over the weights; 0 leaves that to the cache's size
    in_matrices: bool = False  # then its rows must be equally far apart, and have one tap of whole `unit`s

    @classmethod
    def for_matrices(cls, target: Target, operands: Operands) -> Tile | None:
        """The tile of two by two AMX registers, if the target has them for these operands."""
        fits = target.matrices and operands.group > 1 and operands.rows.name in target.dots
        return cls(2 * target.lanes, 2, target.lanes, operands, in_matrices=True) if fits else None

    @classmethod
    def choose(cls, target: Target, columns: Dim, operands: Operands = FLOATS) -> Tile:
        """The shape that wastes least on a product with this many columns."""

        def time(vectors: int) -> float:
            penalty = 1.3 if vectors == 1 else 1 if vectors == target.tile_vectors else 1.15 - vectors / 50
            if vectors > target.tile_vectors and dims.at_most(_MANY_COLUMNS, columns):
                penalty = 0.975  # a wider panel reads the rows less often
            return dims.typical(dims.round_up(columns, vectors * target.lanes)) * penalty

        if operands.sums == F64:  # each vector takes two registers
            vectors = 1 if dims.at_most(columns, target.lanes) else max(target.tile_vectors // 2, 1)
            return cls(target.tile_rows, vectors, target.lanes, operands)
        spare_registers = operands == FLOATS and "fma" in target.features
        choices = range(1, max(target.tile_vectors, 3 * spare_registers) + 1)
        vectors = min(choices, key=time) if dims.is_static(columns) else target.tile_vectors
        return cls(_rows(target, operands, vectors), vectors, target.lanes, operands)

    def variants(self, target: Target) -> list[Tile]:
        """This tile, and others that may be faster on some processor."""
        if self.operands.sums == F64:
            return [self]
        widest = 3 * (self.operands == FLOATS)
        shapes = [v for v in (2, 3, 4) if v != self.vectors and v <= max(target.tile_vectors, widest)]
        reshaped = [replace(self, rows=_rows(target, self.operands, v), vectors=v) for v in shapes]
        return [self, *reshaped, *(replace(self, block=block) for block in (8, 20, 64))]

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    @property
    def unit(self) -> int:
        """The number of elements to whose multiple a row must be padded."""
        return self.operands.group * (self.lanes if self.in_matrices else 1)

    @property
    def paired_rows(self) -> int:
        """The most rows for which the microkernel can take a pair of panels."""
        busy = _BUSY // 2 if isinstance(self.operands.weights, Blocks) or self.operands.sums == F64 else _BUSY
        return 0 if self.in_matrices or self.operands.long_steps else min(busy // (2 * self.vectors), FEW_ROWS)

    @property
    def widened(self) -> Tile:
        return replace(self, operands=self.operands.widened)

    def words(self, steps: Dim) -> Dim:
        """The length of a panel, in `operands.word`."""
        return self.operands.words(steps) * self.panel

    def bytes(self, steps: Dim) -> Dim:
        return self.words(steps) * self.operands.word.itemsize

    @property
    def fetches(self) -> int:
        """The lines that one round of the unrolled loop may prefetch."""
        return dims.static(dims.ceildiv(self.widened.bytes(UNROLL), _FEWEST_TILES * CACHE_LINE))


def _rows(target: Target, operands: Operands, vectors: int) -> int:
    """The height of a tile that fills the registers. Long steps take twice as many for weights, and rows in twos."""
    sums = target.tile_rows * target.tile_vectors
    return min(
        (sums - 2 * target.tile_vectors) // vectors // 2 * 2 if operands.long_steps else sums // vectors, _MOST_ROWS
    )


class Rows(NamedTuple):
    """The left operand. Tap `t` of row `r` has `depth` steps, from `start` steps after `table[r * stride + t]`.

    A tap whose address in the first row is 0 is skipped for all rows.
    """

    height: Dim
    table: Pointer
    depth: Dim
    taps: Dim = 1
    stride: Dim = 1
    start: Dim = 0


class Prefetch(NamedTuple):
    """Memory to prefetch during one call of the microkernel: its start, and the bytes to move on in each step."""

    start: Pointer
    pace: Dim

    @classmethod
    def share(cls, k: Memory, tile: Tile, panel: Pointer, steps: Dim, number: Dim, tiles: Dim) -> Prefetch:
        """Splits the next panel among `tiles` successive tiles, and gives the part of the tile `number`."""
        step_bytes = math.ceil(dims.static(tile.bytes(1024)) / 1024)
        pace = dims.minimum(dims.ceildiv(step_bytes, dims.maximum(tiles, 1)), tile.fetches * CACHE_LINE // UNROLL)
        pace = k.index(k.integer(pace), 0)
        return cls(panel.view(U8) + number * pace * steps, pace)


def _steps(k: Memory, tile: Tile, panels: Sequence[Pointer], depth: Dim) -> Iterator[tuple[Dim, int | None, list[Val]]]:
    """Loops over panels. Gives each step's number, its place in the unrolled loop if any, and widened weights."""

    def vectors(word: Dim) -> list[Val]:
        return [panel[word * tile.panel + v * tile.lanes + k.lane] for panel in panels for v in range(tile.vectors)]

    def widened(step: Dim) -> list[Val]:
        return [w.view(I8).to(I16).view(I32) if w.dtype == I16 else w for w in vectors(step)]

    blocks = tile.operands.weights
    if not isinstance(blocks, Blocks):
        for i in k.loop(depth // UNROLL):
            for u in range(UNROLL):
                yield UNROLL * i + u, u, widened(UNROLL * i + u)
        for i in k.loop(depth // UNROLL * UNROLL, depth):
            yield i, None, widened(i)
        return
    for block in k.loop(depth // blocks.length):
        parts = zip(vectors(blocks.header(block)), vectors(blocks.header(block) + 1), strict=True)
        lines = [(scale, -(zero * scale)) for zero, scale in (header(k, blocks, block, *words) for words in parts)]
        for i in k.loop(blocks.length // blocks.codes_in_word):
            words = vectors(blocks.codes(block) + i)
            for u in range(blocks.codes_in_word):
                codes = [code(k, blocks, word, u) for word in words]
                weights = [k.fma(code, *line) for code, line in zip(codes, lines, strict=True)]
                yield block * blocks.length + i * blocks.codes_in_word + u, u % UNROLL, weights


def _issue_prefetches(k: Memory, tile: Tile, prefetch: Prefetch | None, step: Dim, place: int | None) -> None:
    if prefetch and place == 0:
        for line in range(tile.fetches):
            k.prefetch(prefetch.start + step * prefetch.pace + line * CACHE_LINE, level=2)


def _live_taps(k: Memory, rows: Rows) -> Iterator[Dim]:
    for tap in k.loop(rows.taps):
        for _ in k.where(rows.table[tap].ne(0)):
            yield tap


def microkernel(
    k: Memory, tile: Tile, rows: Rows, panels: Sequence[Pointer], prefetch: Prefetch | None
) -> list[list[Val]]:
    """Writes the multiply-add loop in line, for a height that is a number, and gives each row's sums for all panels."""
    height, operands = dims.static(rows.height), tile.operands
    sums = (_Squares if operands.long_steps else _Sums)(k, operands, height, len(panels) * tile.vectors)
    for tap in _live_taps(k, rows):
        starts = [k.pointer(rows.table[r * rows.stride + tap], operands.step) + rows.start for r in range(height)]
        own = [panel + tap * tile.words(rows.depth) for panel in panels]
        for i, place, weights in _steps(k, tile, own, rows.depth):
            _issue_prefetches(k, tile, prefetch, tap * rows.depth + i, place)
            sums.add([start + i for start in starts], weights)
    return sums.by_row()


class _Sums:
    """A tile's sums in registers, a vector of one row in each."""

    def __init__(self, k: Memory, operands: Operands, height: int, vectors: int) -> None:
        self._k, self._element, zero = k, operands.rows, k.spread(k.constant(0, operands.sums))
        self._sums = [[k.variable(zero) for _ in range(vectors)] for _ in range(height)]

    def add(self, steps: Sequence[Pointer], weights: Sequence[Val]) -> None:
        for step, totals in zip(steps, self._sums, strict=True):
            x = step[0]
            for total, w in zip(totals, weights, strict=True):
                total.set(self._k.pin(dot(total.get(), x, w, self._element)))

    def by_row(self) -> list[list[Val]]:
        return [[total.get() for total in totals] for totals in self._sums]


class _Squares:
    """A tile's sums of long steps in registers, two rows by two columns in each. An odd last row is taken twice."""

    def __init__(self, k: Memory, operands: Operands, height: int, vectors: int) -> None:
        self._k, self._height, zero = k, height, k.constant(0, operands.sums, 4)
        self._sums = [[k.variable(zero) for _ in range(vectors * k.target.lanes // 2)] for _ in range(0, height, 2)]

    def add(self, steps: Sequence[Pointer], weights: Sequence[Val]) -> None:
        k = self._k
        columns = [k.shuffle(w, w, [c, c + 1]) for w in weights for c in range(0, w.lanes, 2)]
        for top, totals in zip(range(0, self._height, 2), self._sums, strict=True):
            rows = k.gather_lanes([steps[min(r, self._height - 1)][0] for r in (top, top + 1)])
            for total, pair in zip(totals, columns, strict=True):
                total.set(k.pin(two_by_two(total.get(), rows, pair)))

    def by_row(self) -> list[list[Val]]:
        k, result = self._k, []
        for r in range(self._height):
            parts = [k.shuffle(x := total.get(), x, [r % 2 * 2, r % 2 * 2 + 1]) for total in self._sums[r // 2]]
            while parts[0].lanes < k.target.lanes:
                parts = [k.shuffle(a, c, range(2 * a.lanes)) for a, c in zip(parts[::2], parts[1::2], strict=True)]
            result.append(parts)
        return result


def _amx_microkernel(k: Memory, tile: Tile, rows: Rows, panel: Pointer, out: Pointer, stride: Dim, onto: Dim) -> None:
    """The microkernel on AMX. The rows go in two equal halves, which share the middle one of an odd number."""
    half, lanes = dims.ceildiv(rows.height, 2), tile.lanes
    first, second = rows.table[0], rows.table[dims.minimum(rows.height - 1, 1) * rows.stride]
    apart, x = k.index((second - first) >> 2), k.pointer(first, I32) + rows.start
    tops, registers = (0, rows.height - half), TileRegisters(k, [half] * 6 + [lanes] * 2)
    corners = [out + (top * stride + v * lanes) for top in tops for v in range(2)]
    for sums, corner in enumerate(corners):
        registers.zero(sums)
        with k.when(k.integer(onto).ne(0)):
            registers.load(sums, corner, stride)
    for step in k.loop(0, rows.depth, lanes):
        for n, top in enumerate(tops):
            registers.load(4 + n, x + (top * apart + step), apart)
            registers.load(6 + n, panel + (step * tile.panel + n * lanes), tile.panel)
        for sums in range(4):
            registers.multiply(sums, 4 + sums // 2, 6 + sums % 2, tile.operands.rows)
    for sums, corner in enumerate(corners):
        registers.store(sums, corner, stride)


def call_microkernel(
    k: Builder, tile: Tile, rows: Rows, panel: Pointer, out: Pointer, stride: Dim, *,
    prefetch: Prefetch | None = None, onto: Dim = 0, pair: Dim = 0, flush: bool = True,
) -> None:  # fmt: skip
    """Calls the shared microkernel. It writes rows `stride` elements apart, or if `onto` adds to them.

    Unless `pair` is 0, the panel that lies so many words further on is multiplied too, and its results go `tile.rows`
    rows further down. That takes a height of at most `tile.paired_rows`. With `flush`, denormals may count as zero.
    """
    start, pace = prefetch or Prefetch(panel.view(U8), 0)
    k.run(microkernel_routine(k.target, tile), *rows, panel, out, stride, onto, start, pace, pair, int(flush))


@functools.cache
def microkernel_routine(target: Target, tile: Tile) -> Routine:
    def body(
        k: Memory, height: Dim, table: Pointer, depth: Dim, taps: Dim, row_stride: Dim, start: Dim, panel: Pointer,
        out: Pointer, stride: Dim, onto: Dim, prefetch: Pointer, pace: Dim, pair: Dim, flush: Dim,
    ) -> None:  # fmt: skip
        if tile.in_matrices:
            _amx_microkernel(k, tile, Rows(height, table, depth, taps, row_stride, start), panel, out, stride, onto)
            return

        def switch_mode(*, flushing: bool) -> None:
            if tile.operands.sums == F32:
                with k.when(k.integer(flush).ne(0)):
                    set_flushing(k, on=flushing)

        def multiply(n: int, panels: Sequence[Pointer]) -> None:
            rows = Rows(n, table, depth, taps, row_stride, start)
            results = {
                (v // tile.vectors * tile.rows + r) * stride + v % tile.vectors * tile.lanes + k.lane: total
                for r, totals in enumerate(microkernel(k, tile, rows, panels, Prefetch(prefetch, pace)))
                for v, total in enumerate(totals)
            }
            with k.when(k.integer(onto).ne(0)):
                for place, total in results.items():
                    out[place] = out[place] + total
                done()
            for place, total in results.items():
                out[place] = total
            done()

        switch_mode(flushing=True)
        with k.forever() as done:
            for n in range(FEW_ROWS if isinstance(tile.operands.weights, Blocks) else tile.rows, 0, -1):
                with k.when(k.integer(height).eq(n)):
                    if n <= tile.paired_rows:
                        with k.when(k.integer(pair).ne(0)):
                            multiply(n, [panel, panel + pair])
                    multiply(n, [panel])
            done()
        switch_mode(flushing=False)

    operands = tile.operands
    parameters = (None, I64, None, None, None, None, operands.word, operands.sums, None, None, U8, None, None, None)
    kind = "matrices" if tile.in_matrices else "tile"
    return routine(f"{kind}_{tile.rows}x{tile.panel}_{operands}", target, parameters, body)


@functools.cache
def widening_routine(target: Target, tile: Tile) -> Routine:
    """A routine that converts some steps of a narrow panel into a panel for `tile.widened`."""

    def body(k: Memory, panel: Pointer, steps: Dim, wide: Pointer) -> None:
        for i, _, weights in _steps(k, tile, [panel], steps):
            for v, w in enumerate(weights):
                wide[i * tile.panel + v * tile.lanes + k.lane] = w

    parameters = (tile.operands.word, None, tile.widened.operands.word)
    return routine(f"widen_{tile.panel}_{tile.operands}", target, parameters, body)


@dataclass(frozen=True)
class RowTiles:
    """Rows cut into tiles of nearly equal height, so that no tile is left too low to keep the processor busy."""

    rows: Dim
    most: int

    @functools.cached_property
    def count(self) -> Dim:
        return dims.ceildiv(self.rows, self.most)

    @functools.cached_property
    def _lowest(self) -> Dim:
        return self.rows // dims.maximum(self.count, 1)

    def start(self, number: Dim) -> Dim:
        return number * self._lowest + dims.minimum(number, self.rows - self._lowest * self.count)

    def height(self, number: Dim) -> Dim:
        return dims.select(self.rows - self._lowest * self.count - number - 1, self._lowest + 1, self._lowest)
