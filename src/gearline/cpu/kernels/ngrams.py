"""Cuts texts into tokens and counts their n-grams, a text at a time. `ops/ngrams.py` describes the tables."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Stored
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, I32, I64
from gearline.ops.ngrams import MIX, Byte, CountNgrams, Tokenise

_TEXT_COST = 1024  # in instructions, of a short text. Lengths are data, so chunks cannot follow them.


def tokenise(op: Tokenise, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Stored]) -> None:
    (text, ends, meanings, edges), (tokens, counts) = inputs, outputs
    for (row,) in k.grid(ends.shape, _TEXT_COST):
        start, end = _start(k, ends, row), k.index(ends.pointer[row], 0)
        stop = k.select(k.less(row + 1, ends.shape[0]), k.integer(end), k.integer(text.shape[0]))
        for i in k.vectors(start, k.index(stop, 0)):
            tokens.pointer[i] = -1
        count, node, characters = (k.variable(k.constant(0, I64)) for _ in range(3))
        spoilt = k.variable(k.constant(False, BOOL))
        for i in k.loop(start, end + 1):  # the end of the text breaks a token too
            byte, meaning = k.variable(k.constant(0, I64)), k.variable(k.constant(Byte.BREAK, I64))
            with k.when(k.less(i, end)):
                byte.set(text.pointer[i].to(I64))
                meaning.set(meanings.pointer[k.index(byte.get(), 0)].to(I64))
            breaks, starts_character = meaning.get().eq(Byte.BREAK), (byte.get() & 0xC0).ne(0x80)
            with k.when(breaks | starts_character if op.singly else breaks):
                with k.when((characters.get() >= op.least) & ~spoilt.get()):
                    tokens.pointer[start + k.index(count.get(), 0)] = node.get().to(I32)
                    count += 1
                for variable in node, characters, spoilt:
                    variable.set(0)
            with k.when(~breaks):
                node.set(_walk(k, edges, node.get(), byte.get()))
                characters += starts_character.to(I64)
                spoilt.set(spoilt.get() | meaning.get().eq(Byte.SPOILER))
        counts.pointer[row] = count.get()


def count_ngrams(op: CountNgrams, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Stored]) -> None:
    (tokens, ends, counts, lengths, edges, columns, weights), (result,) = inputs, outputs
    for (row,) in k.grid(ends.shape, _TEXT_COST + op.width // k.target.lanes):
        y, start = result.pointer + row * op.width, _start(k, ends, row)
        count, length = counts.pointer[row], lengths.pointer[row]
        for i in k.vectors(op.width):
            y[i] = 0
        with k.count(k.smaller(length, min(op.skips + 1, dims.LONGEST))) as skipped, k.count(length) as first:
            node, place = k.variable(k.constant(0, I64)), k.variable(first)
            with k.forever() as stop:
                token = k.variable(k.constant(op.pad, I64))
                with k.when(place.get() < count):
                    token.set(tokens.pointer[start + k.index(place.get(), 0)].to(I64))
                node.set(_walk(k, edges, node.get(), token.get()))
                with k.when(node.get() < 0):
                    stop()
                at = k.index(node.get(), 0)
                column, weight = columns.pointer[at], weights.pointer[at]
                with k.when((column >= 0) & (skipped.eq(0) | (place.get() > first))):
                    cell = k.index(column, 0)
                    y[cell] = y[cell] + weight if op.adds else weight
                place += skipped + 1
                with k.when(place.get() >= length):
                    stop()


def _start(k: Builder, ends: Stored, row: Dim) -> Dim:
    before = ends.pointer[dims.maximum(row - 1, 0)]
    return k.index(k.select(k.less(0, row), before, 0), 0)


def _walk(k: Builder, edges: Stored, node: Val, symbol: Val) -> Val:
    """The node that an edge leads to, or -1: also from -1, or by it."""
    rows, child = dims.static(edges.shape[0]), k.variable(k.constant(-1, I64))
    with k.when((node | symbol) >= 0):
        key = node << 32 | symbol
        row = k.variable(key * MIX >> (65 - rows.bit_length()))
        with k.forever() as stop:
            at = 2 * k.index(row.get() & (rows - 1), 0)
            found = edges.pointer[at]
            with k.when(found.eq(key) | (found < 0)):
                child.set(edges.pointer[at + 1])
                stop()
            row += 1
    return child.get()
