"""Batches whose sequences differ in length, and follow each other along one axis. No operator is registered here."""

from __future__ import annotations

from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64
from gearline.onnx_io.converters.operands import check_rank, merge_axes, shaped
from gearline.onnx_io.registry import Context


@dataclass(frozen=True)
class Ragged:
    """All are int64 columns: the first three `[batch, 1]`, and the others `[tokens, 1]`."""

    sequences: Value  # 0, 1, ...
    starts: Value
    lengths: Value
    owners: Value  # the sequence of each token
    places: Value  # of each token in its sequence

    @property
    def batch(self) -> Dim:
        return self.starts.shape[0]

    def read(self, b: Context, past: Value, x: Value, sequences: Value, places: Value) -> Value:
        """Tokens of `x` by sequence and place. Negative places count from the end of `past[sequence]`."""
        kept = past.shape[1]
        earlier = b.add(b.mul(b.add(sequences, 1), kept), places)
        own = b.add(b.add(b.gather(b.squeeze(self.starts, 1), sequences, 0), places), past.shape[0] * kept)
        return b.gather(b.concat([merge_axes(b, past, 0), x], 0), b.where(b.less(places, 0), earlier, own), 0)

    def latest(self, b: Context, past: Value, x: Value) -> Value:
        """The `past` of the next call: each sequence's last tokens."""
        return self.read(b, past, x, self.sequences, b.add(b.sub(self.lengths, past.shape[1]), b.iota(past.shape[1])))

    def captured(self, b: Context, counts: Value | None, capacity: int) -> Value:
        """Which of each sequence's first `capacity` tokens are asked for, so that a caller can go back to them."""
        if (counts is None) != (capacity == 0) or capacity < 0:
            raise ShapeError("capture_count must be given exactly when state_update_capacity is positive")
        if counts is None:
            return b.less(b.iota(0), self.lengths)
        counts = b.unsqueeze(b.cast(shaped(b, "capture_count", counts, [self.batch]), I64), 1)
        return b.less(b.iota(capacity), b.map("min", counts, self.lengths))


def uniform(b: Context, batch: Dim, length: Dim) -> Ragged:
    """Sequences of one length."""
    sequences, grid = b.iota(batch, 0, 2), (batch, length)
    owners, places = (b.reshape(b.expand(x, grid), (batch * length, 1)) for x in (sequences, b.iota(length)))
    return Ragged(sequences, b.mul(sequences, length), b.full((batch, 1), length, I64), owners, places)


def from_offsets(b: Context, offsets: Value, tokens: Dim) -> Ragged:
    """Sequence i has the tokens from `offsets[i]` up to `offsets[i + 1]`."""
    check_rank("the offsets of the sequences", offsets, 1)
    batch, offsets = b.length(offsets.size - 1, "the number of sequences"), b.cast(offsets, I64)
    starts, ends = b.slice(offsets, 0, 0, batch), b.slice(offsets, 0, 1, batch)
    lengths = b.sub(ends, starts)
    least = b.map("min", b.reduce("min", lengths, [0]), 0)
    first, last, fall = b.dims(b.concat([b.slice(offsets, 0, 0, 1), b.slice(offsets, 0, batch, 1), least], 0))
    rises = dims.minimum(dims.equality(first, 0), dims.equality(last, tokens), fall)
    b.require(rises, "the offsets of the sequences must rise from 0 to the number of tokens, ", tokens)
    token = b.iota(tokens, 0, 2)
    owners = b.reduce("add", b.cast(b.map("less_equal", ends, token), I64), [1])
    places = b.sub(token, b.gather(starts, owners, 0))
    return Ragged(b.iota(batch, 0, 2), b.unsqueeze(starts, 1), b.unsqueeze(lengths, 1), owners, places)
