"""An insertion sort without branches, in which each lane has a list of its own."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Source
from gearline.codegen.values import Val
from gearline.cpu.kernels.loops import strip_room, strips
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F64, I32, I64, highest, is_float, lowest, working
from gearline.ops.movement import replaced
from gearline.ops.sort import TopK

_HELD = 128  # vectors in the lists of one strip


def _flipped(bits: Val) -> Val:
    """Turns the bits of floats into integers that have their order, and back."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & highest(bits.dtype))


def top_k(op: TopK, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
    """Elements enter from last to first and win ties, so the lists can start full of the worst key."""
    (x,), (y,) = inputs, outputs
    n, lists, dtype = x.shape[op.axis], replaced(x.shape, op.axis, 1), working(x.dtype)
    integer = I64 if dtype == F64 else I32 if is_float(dtype) else dtype
    most = max(_HELD // op.count, 1)
    room = strip_room(k, lists, most) + k.target.lanes  # uneven, so that the ranks fall into different cache sets
    keys, positions = (k.scratch(kind, op.count * room) for kind in (integer, I32))
    better, worse = (k.larger, k.smaller) if op.largest else (k.smaller, k.larger)
    together = k.target.lanes // 2  # elements that pass down the ranks in registers

    def key_of(value: Val) -> Val:
        if not is_float(dtype):
            return value
        bits = (value + 0 if op.positions else value).view(integer)  # the sum makes both zeros one
        return k.select(value.ne(value), highest(integer), _flipped(bits))

    def insert(place: Dim, index: dims.Shape, entering: Sequence[Dim]) -> None:
        lanes = k.target.lanes if k.varies(place) else 1
        entries = [(key_of(x.load(replaced(index, op.axis, i))), k.integer(i).to(I32)) for i in entering]
        with k.unmasked():
            passing = [[k.variable(k.spread(value, lanes)) for value in entry] for entry in entries]
            for rank in k.loop(op.count):
                at = rank * room + place
                held, where = keys[at], positions[at]
                for key, position in passing:
                    new, origin = key.get(), position.get()
                    if op.positions:
                        stays = held > new if op.largest else held < new
                        position.set(k.select(stays, origin, where))
                        where = k.select(stays, where, origin)
                    key.set(worse(new, held))
                    held = better(new, held)
                keys[at] = held
                if op.positions:
                    positions[at] = where

    for strip in strips(k, lists, [x, y], 4 * op.count * n, most):
        for i in k.loop(0, op.count * room, k.target.lanes):
            keys[i + k.lane] = lowest(integer) if op.largest else highest(integer)
        for size, start, rounds in (together, n - 1, n // together), (1, n % together - 1, n % together):
            for i in k.loop(rounds):
                for place, index in strip:
                    insert(place, index, [start - i * size - j for j in range(size)])
        for rank in k.loop(op.count):
            for place, index in strip:
                found = positions[rank * room + place].to(I64) if op.positions else keys[rank * room + place]
                is_key = is_float(dtype) and not op.positions
                y.store(replaced(index, op.axis, rank), _flipped(found).view(dtype) if is_key else found)
