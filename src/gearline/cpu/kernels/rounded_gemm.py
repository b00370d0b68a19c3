"""Products of weights in blocks with rows that are rounded to int8, a *piece* of at most 32 elements at a time.

A rounded row holds, for each piece, its int8 codes, their scale, and their negated sum. A piece adds
`(sum(codes * weight_codes) - zero * sum(codes)) * scale * weight_scale` to a result. The integer sums are exact, and
the pieces are added in their order, so a row's bits depend neither on the other rows nor on the threads.

Without dot products of bytes, sums are kept in 16 bits for the length of a piece. With 4-bit codes they reach at most
16 * 15 * 127 = 30,480, so nothing saturates. 8-bit codes are multiplied as two such halves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from gearline.codegen import maths
from gearline.codegen.builder import CACHE_LINE, CHUNK_COST, THREADS, Builder, Routine, routine
from gearline.codegen.memory import Memory
from gearline.codegen.tensors import Sink, Source, Stored
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.codes import header
from gearline.cpu.kernels.dot import dot
from gearline.cpu.kernels.gemm import stored_results
from gearline.cpu.kernels.microkernel import RowTiles, Tile
from gearline.cpu.kernels.operands import Blocks
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I8, I16, I32, U8, U16, DType
from gearline.ops.quantise import SMALLEST_SCALE
from gearline.target import Target

TILE_ROWS = 4  # AVX2's registers hold no more, beside the weights that are being unpacked
_LONGEST_PIECE = 32
_AHEAD = 6144  # bytes, by which the weights are prefetched
_CHUNKS_A_THREAD = 8
_ROWS_SHARE = 1 / 2  # of the cache
_PAIRS = {  # vpmaddubsw and vpmaddwd, by the bytes of a vector
    16: ("ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    32: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    64: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


def piece_length(blocks: Blocks) -> int:
    return min(blocks.length, _LONGEST_PIECE)


def piece_words(length: int) -> int:
    return length // 4 + 2


def round_rows(k: Builder, x: Source, y: Stored, length: int) -> None:
    """See `cpu.ops.coded.RoundRows`."""
    lanes, depth = k.target.lanes, x.shape[-1]
    for index in k.grid(x.shape[:-1], (12 + k.fused_cost) * depth // lanes):
        for piece in k.loop(depth // length):
            starts = range(0, length, lanes)
            values = [k.spread(x.load((*index, piece * length + i + k.lane))) for i in k.interleaved(starts)]
            sizes = [value.view(I32) & 0x7FFFFFFF for value in values]  # as integers, NaN is the largest
            peak = k.across(functools.reduce(k.larger, sizes), k.larger).view(F32)
            scale = peak * (1 / 127) + (peak - peak)
            inverse = k.select(scale > SMALLEST_SCALE, 127 / peak, 0)
            codes = [(value * inverse + maths.ROUNDER).view(I32) for value in values]
            place = y.at((*index, piece * piece_words(length)))
            for i, each in zip(starts, codes, strict=True):
                place.view(I8)[i + k.lane] = each.to(I8)
            total = k.across(functools.reduce(Val.__add__, codes), Val.__add__)
            place.view(F32)[length // 4] = scale
            place.view(F32)[length // 4 + 1] = -total.to(I16).to(F32)


def _in_register(x: Val) -> Val:
    """The same vector, computed here. LLVM otherwise reorders the additions of a tile, and spills its sums."""
    if x.k.target.architecture != "x86_64" or x.lanes * x.dtype.itemsize > x.k.target.register_bytes:
        return x.k.pin(x)
    return x.k.emit(f'call {x.type} asm sideeffect "", "=v,0"({x})', x.dtype, x.lanes)


def _pair_products(codes: Val, x: Val) -> Val:
    """Multiplies unsigned bytes by signed ones, and adds each two neighbours to an int16."""
    k, (feature, name, _) = x.k, _PAIRS[4 * x.lanes]
    if feature in k.target.features:
        return k.call(f"llvm.x86.{name}", I16, codes.view(U8), x.view(I8), lanes=2 * x.lanes)
    codes, x = codes.view(I16), x.view(I16)
    return (codes & 0xFF) * (x << 8 >> 8) + (codes >> 8) * (x >> 8)


def _pair_sums(pairs: Val, factor: int) -> Val:
    """Adds each two neighbouring int16 to an int32, and multiplies that."""
    k, (feature, _, name) = pairs.k, _PAIRS[2 * pairs.lanes]
    if feature in k.target.features:
        return k.call(f"llvm.x86.{name}", I32, pairs, k.constant(factor, I16, pairs.lanes), lanes=pairs.lanes // 2)
    return ((pairs.view(I32) << 16 >> 16) + (pairs.view(I32) >> 16)) * factor


def _half_bytes(word: Val, high: int) -> Val:
    return ((word.view(U16) >> 4 * high) & 0x0F0F).view(I32)


def _byte_dots(target: Target) -> DType | None:
    return next((dtype for dtype in (U8, I8) if dtype.name in target.dots), None)


def _piece_sums(k: Memory, blocks: Blocks, rows: list[Pointer], words: Callable[[int], list[Val]]) -> list[list[Val]]:
    """The int32 sums of one piece, for each row and vector. With `sdot`, 8-bit codes count as 128 less."""
    steps, kind = range(piece_length(blocks) // 4), _byte_dots(k.target)

    def sums(weights: Callable[[int], list[Val]], add: Callable[[Val | None, Val, Val], Val]) -> list[list[Val]]:
        totals: list[dict[int, Val]] = [{} for _ in rows]
        for step in steps:
            vectors = weights(step)
            for row, held in zip(rows, totals, strict=True):
                x = k.spread(row[step])
                for v, w in enumerate(vectors):
                    held[v] = _in_register(add(held.get(v), w, x))
        return [list(held.values()) for held in totals]

    def whole(step: int) -> list[Val]:
        if blocks.bits == 4:
            return [_half_bytes(word, step % 2) for word in words(step // 2)]
        return [word ^ 0x80808080 if kind == I8 else word for word in words(step)]

    def in_pairs(total: Val | None, w: Val, x: Val) -> Val:
        return _pair_products(w, x) if total is None else total + _pair_products(w, x)

    if kind is not None:
        return sums(whole, lambda total, w, x: dot(k.constant(0, I32, w.lanes) if total is None else total, w, x, kind))
    if blocks.bits == 4:
        return [[_pair_sums(total, 1) for total in row] for row in sums(whole, in_pairs)]
    low, high = (
        [
            [_in_register(_pair_sums(total, 16**half)) for total in row]
            for row in sums(lambda step: [_half_bytes(word, half) for word in words(step)], in_pairs)
        ]
        for half in range(2)
    )
    return [list(map(Val.__add__, *pair)) for pair in zip(low, high, strict=True)]


def _microkernel(k: Memory, tile: Tile, rows: list[Pointer], panel: Pointer, depth: Dim, out: Pointer) -> None:
    """Multiplies rows by a panel. The float sums stay in `out`, which leaves the registers to the integer ones."""
    blocks = tile.operands.weights
    assert isinstance(blocks, Blocks)
    length = piece_length(blocks)
    pieces, words = blocks.length // length, length // blocks.codes_in_word
    offset = 128 * (blocks.bits == 8 and _byte_dots(k.target) == I8)

    def vectors(first: Pointer, word: int) -> list[Val]:
        return [first[word * tile.panel + v * tile.lanes + k.lane] for v in range(tile.vectors)]

    for i in range(len(rows) * tile.vectors):
        out[i * tile.lanes + k.lane] = 0
    for block in k.loop(depth // blocks.length):
        for piece in k.loop(pieces):
            first = panel + (blocks.codes(block) + piece * words) * tile.panel
            for line in range(0, (words + 1) * tile.panel * 4, CACHE_LINE):
                k.prefetch(first.view(U8) + (_AHEAD + line))
            places = [row + (block * pieces + piece) * piece_words(length) for row in rows]
            sums, head = _piece_sums(k, blocks, places, functools.partial(vectors, first)), blocks.header(block)
            for v, parts in enumerate(zip(*(vectors(panel + head * tile.panel, i) for i in range(2)), strict=True)):
                zero, scale = header(k, blocks, block, *parts)
                for r, place in enumerate(places):
                    own_scale, negated_sum = (place.view(F32)[length // 4 + i] for i in range(2))
                    centred = k.fma(zero - offset if offset else zero, negated_sum, sums[r][v].to(F32))
                    at = r * tile.panel + v * tile.lanes + k.lane
                    out[at] = k.fma(centred, scale * own_scale, out[at])


@functools.cache
def rounded_routine(target: Target, tile: Tile) -> Routine:
    def body(k: Memory, height: Dim, x: Pointer, stride: Dim, panel: Pointer, depth: Dim, out: Pointer) -> None:
        for n in range(1, tile.rows + 1):
            with k.when(k.integer(height).eq(n)):
                _microkernel(k, tile, [x + r * stride for r in range(n)], panel, depth, out)

    name = f"rounded_{tile.rows}x{tile.panel}_{tile.operands.weights}"
    return routine(name, target, (None, I32, None, I32, None, F32), body)


def rounded_gemm(k: Builder, tile: Tile, x: Stored, w: Stored, depth: int, y: Sink) -> None:
    """The loops around the microkernel. A block of rows stays in the L2 cache while the panels pass by."""
    *leading, columns = y.shape
    stride, panels, tiles = x.shape[-1], dims.ceildiv(columns, tile.panel), RowTiles(dims.product(leading), tile.rows)
    fitting = max(int(k.target.l2_bytes * _ROWS_SHARE) // max(dims.static(stride) * 4 * tile.rows, 1), TILE_ROWS)
    worthwhile = dims.maximum(tiles.count * panels * depth * tile.vectors // CHUNK_COST, 1)
    chunks = dims.minimum(THREADS * _CHUNKS_A_THREAD, worthwhile)
    blocks = dims.maximum(dims.ceildiv(tiles.count, fitting), dims.minimum(chunks // panels, tiles.count))
    runs = dims.minimum(dims.ceildiv(chunks, dims.maximum(blocks, 1)), panels)
    block, run = k.chunk(blocks, runs)
    own_tiles, sums = k.part(tiles.count, blocks, block), k.local(F32, tile.rows * tile.panel)
    for number in k.loop(*k.part(panels, runs, run)):
        for t in k.loop(*own_tiles):
            start, height = k.index(k.integer(tiles.start(t)), 0), tiles.height(t)
            rows, panel = x.pointer + start * stride, w.at((number, 0, 0, 0))
            k.run(rounded_routine(k.target, tile), height, rows, stride, panel, depth, sums)
            for r, c, value in stored_results(k, tile, height, sums, number, columns):
                y.store((*dims.unravel(start + r, leading), number * tile.panel + c), value)
