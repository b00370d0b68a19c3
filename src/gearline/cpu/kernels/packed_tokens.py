"""The kernels of `ops/packed_tokens.py`: numbering the tokens, and attention within each text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Sink, Source, Stored
from gearline.codegen.values import Val
from gearline.cpu.kernels.attention import Chunk, Share, store_normalised
from gearline.cpu.kernels.attention_gradient import head_gradients
from gearline.cpu.kernels.attention_products import Span
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import BOOL, I64, DType
from gearline.ops.attention import by_token
from gearline.ops.packed_tokens import NumberTokens, PackedAttention, PackedAttentionGradient


def number_tokens(op: NumberTokens, k: Builder, inputs: Sequence[Source], outputs: Sequence[Stored]) -> None:
    (keep, whole), (sizes, starts, tokens, rows, positions) = inputs, outputs
    batch, length = keep.shape
    count, longest, pairs = (k.variable(k.constant(0, I64)) for _ in range(3))
    for row in k.loop(batch):
        starts.store((row,), start := count.get())
        keeps_all = k.variable(k.constant(False, BOOL))
        for i in k.loop(length):
            keeps_all.set(keeps_all.get() | whole.load((row, i)))
        for i in k.loop(length):
            kept, token = keeps_all.get() | keep.load((row, i)), k.index(count.get(), 0)
            tokens.store((row, i), k.select(kept, count.get(), -1))
            rows.store((token,), k.integer(row))  # the next token overwrites these, unless this one is kept
            positions.store((token,), k.integer(i))
            count += kept.to(I64)
        own = count.get() - start
        longest.set(k.larger(longest, own))
        pairs += own * own
    starts.store((batch,), count.get())
    for token in k.loop(k.index(count.get(), 0), batch * length):
        rows.store((token,), k.constant(0, I64))
        positions.store((token,), k.constant(0, I64))
    for n, size in enumerate((count, longest, pairs)):
        sizes.store((n,), size.get())


@dataclass(frozen=True)
class _Mapped:
    """A source as one text sees it."""

    source: Source
    shape: Shape
    load: Callable[[Index], Val]
    prefetch: Callable[[Index], None] = lambda index: None

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    def merges(self, outer: int, inner: int) -> bool:
        return False


class _Text:
    """One row of the batch. Its indices count its own tokens from 0."""

    def __init__(self, k: Builder, row: Dim, starts: Source, positions: Source, longest: Dim) -> None:
        self._k, self._positions = k, positions
        self.start = k.index(starts.load((row,)), 0)
        self.length = k.index(starts.load((row + 1,)) - k.integer(self.start), 0, below=longest + 1)

    def tokens(self, x: Source) -> Source:
        """The text's part of a packed tensor."""
        shape = *x.shape[:-2], self.length, x.shape[-1]
        return _Mapped(x, shape, lambda index: x.load(self.place(index)), lambda index: x.prefetch(self.place(index)))

    def place(self, index: Index) -> Shape:
        return 0, *index[1:-2], self.start + index[-2], index[-1]

    def padded(self, masks: Sequence[Source], visible: Sequence[Source]) -> list[Source]:
        """Padded tensors at the text's positions. It must not be empty."""
        k, first = self._k, self._position(0)
        unbroken = k.integer(self._position(self.length - 1) - first + 1 - self.length).eq(0)

        def at(x: Source, index: Index, last: Dim) -> Val:
            return x.load((*index[:-2], 0 if x.shape[-2] == 1 else self._position(index[-2]), last))

        def mask(x: Source) -> Callable[[Index], Val]:
            if x.shape[-1] == 1:
                return lambda index: at(x, index, 0)
            return lambda index: k.choose(  # most texts have no holes, and so need no gather
                unbroken, lambda: at(x, index, first + index[-1]), lambda: at(x, index, self._position(index[-1]))
            )

        def keys(x: Source) -> Callable[[Index], Val]:
            def field(index: Index) -> Val:
                value, length = at(x, index, index[-1]), k.integer(self.length)
                own = k.smaller(k.larger(value - k.integer(first), 0), length)
                return value if index[-1] == 2 else k.select(unbroken, own, length if index[-1] == 1 else 0)

            return field

        return [_Mapped(x, x.shape, read(x)) for read, group in ((mask, masks), (keys, visible)) for x in group]

    def _position(self, token: Dim) -> Dim:
        return self._k.index(self._positions.load((self.start + token,)), 0)


def packed_attention(op: PackedAttention, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
    """Chunks are cut for the longest text, so those of a shorter one may be empty."""
    (q, keys, values, starts, positions, *extras), (y,), inner = inputs, outputs, op.attention
    share = Share.of(inner, k, (starts.shape[0] - 1, *y.shape[1:-2], op.longest), 1, keys.shape[-1] + values.shape[-1])
    text = _Text(k, share.head[0], starts, positions, op.longest)
    left = text.length * inner.group - share.rows.first
    rows = Span(share.rows.first, k.index(k.integer(dims.maximum(dims.minimum(share.rows.length, left), 0)), 0))
    for _ in k.where(k.less(0, rows.length)):
        masks = len(extras) - (inner.gain is not None)
        own = [*map(text.tokens, (q, keys, values)), *text.padded(extras[:masks], extras[masks:])]
        for row, _, sums, _, total in Chunk(inner, k, own, share._replace(rows=rows), op.longest).results():
            store_normalised(k, y, text.place((*row, 0))[:-1], sums, total, guarded=inner.guarded)


def packed_attention_gradient(
    op: PackedAttentionGradient, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]
) -> None:
    tokens, (starts, positions, *extras) = inputs[:4], inputs[4:]
    head = k.chunk(starts.shape[0] - 1, *tokens[0].shape[1:-2])
    text = _Text(k, head[0], starts, positions, op.longest)

    def store(n: int, index: Shape, value: Val) -> None:
        outputs[n].store(by_token(text.place(index)), value)

    for _ in k.where(k.less(0, text.length)):
        own = [*map(text.tokens, tokens), *text.padded(extras, ())]
        head_gradients(op.gradient.attention, k, own, head, op.longest, store)
