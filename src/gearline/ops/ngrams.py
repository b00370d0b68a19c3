"""Cutting UTF-8 texts into tokens, and counting the n-grams of those tokens.

Both walk a *trie*, whose nodes are numbers and whose root is 0. Its edges are the rows of a hash table with linear
probing: a key, `node << 32 | symbol`, and the node that it leads to. A free row has -1 for both.

The kernels check nothing. Whoever makes the inputs sees to it that `ends` ascend and lie within the text.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gearline.graph.core import Type, Value
from gearline.graph.dtypes import F32, I32, I64, Array
from gearline.ops.base import Access, Anchor

MIX = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio. A key's first row is the top bits of its product with this.


class Byte(IntEnum):
    """What a byte means to `Tokenise`."""

    BREAK = 0  # it lies between tokens
    MEMBER = 1
    SPOILER = 2  # it continues a run of members, which then is no token


def trie(paths: Iterable[Iterable[int]]) -> tuple[Array, list[int]]:
    """The table of edges for these sequences of symbols, and the node at which each ends."""
    edges: dict[int, int] = {}
    ends = []
    for path in paths:
        node = 0
        for symbol in path:
            node = edges.setdefault(node << 32 | symbol, len(edges) + 1)
        ends.append(node)
    bits = (2 * len(edges) + 1).bit_length()
    table, waiting = np.full((1 << bits, 2), -1, I64), np.array(list(edges.items()), I64).reshape(-1, 2)
    rows = (waiting[:, 0].astype(np.uint64) * np.uint64(MIX) >> np.uint64(64 - bits)).astype(I64)
    while len(waiting):
        free = table[rows, 0] < 0
        table[rows[free]] = waiting[free]  # of those that want one row, one gets it
        left = table[rows, 0] != waiting[:, 0]
        waiting, rows = waiting[left], (rows[left] + 1) % len(table)
    return table, ends


def _walk(edges: dict[int, int], node: int, symbol: int) -> int:
    return edges.get(node << 32 | symbol, -1) if min(node, symbol) >= 0 else -1


@dataclass(frozen=True)
class Tokenise(Anchor):
    """Cuts the texts in `text` that end at `ends`, and gives the tokens and how many each text has.

    A token is a run of member bytes with `least` characters or more, or with `singly` each character. It is given as
    the node at which its bytes end in `edges`, or -1. A text's tokens start where its bytes do, and -1 fills the rest.
    """

    takes_epilogue = False

    least: int
    singly: bool

    def infer(self, text: Value, ends: Value, meanings: Value, edges: Value) -> Sequence[Type]:
        return [Type(I32, text.shape), Type(I64, ends.shape)]

    def evaluate(self, text: Array, ends: Array, meanings: Array, edges: Array) -> Sequence[Array]:
        tokens, counts, table = np.full(text.shape, -1, I32), np.zeros(ends.shape, I64), dict(edges.tolist())
        for row, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            node, characters, spoilt = 0, 0, False
            for byte in [*text[start:end].tolist(), None]:
                meaning = Byte.BREAK if byte is None else meanings[byte]
                starts_character = byte is not None and byte & 0xC0 != 0x80
                if meaning == Byte.BREAK or (self.singly and starts_character):
                    if characters >= self.least and not spoilt:
                        tokens[start + counts[row]] = node
                        counts[row] += 1
                    node, characters, spoilt = 0, 0, False
                if byte is not None and meaning != Byte.BREAK:
                    node, characters = _walk(table, node, byte), characters + starts_character
                    spoilt |= meaning == Byte.SPOILER
        return [tokens, counts]

    def access(self, position: int) -> Access:
        return Access.DENSE


@dataclass(frozen=True)
class CountNgrams(Anchor):
    """For each text, a row of `width` with the n-grams of the tokens that `Tokenise` has given.

    A text has `lengths` tokens, of which those from `counts` on are `pad`. An n-gram takes every first, second and so
    on of them, up to `skips` apart. If it ends at a node of `edges` whose column is not negative, that column gains the
    node's weight, or without `adds` is set to it.
    """

    takes_epilogue = False

    width: int
    skips: int
    pad: int
    adds: bool

    def infer(self, tokens: Value, ends: Value, *others: Value) -> Sequence[Type]:
        return [Type(F32, (*ends.shape, self.width))]

    def evaluate(
        self, tokens: Array, ends: Array, counts: Array, lengths: Array, edges: Array, columns: Array, weights: Array
    ) -> Sequence[Array]:
        result, table = np.zeros((len(ends), self.width), F32), dict(edges.tolist())
        for y, start, count, length in zip(result, [0, *ends], counts, lengths, strict=False):
            row = tokens[start : start + count].tolist() + [self.pad] * int(length - count)
            for step in range(1, min(self.skips + 1, length) + 1):
                for first in range(length):
                    node = 0
                    for place in range(first, length, step):
                        if (node := _walk(table, node, row[place])) < 0:
                            break
                        if columns[node] >= 0 and (step == 1 or place > first):
                            y[columns[node]] = y[columns[node]] + weights[node] if self.adds else weights[node]
        return [result]

    def access(self, position: int) -> Access:
        return Access.DENSE
