"""A stable merge sort that keeps only the rows that can be among the first `count`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.codegen.values import Pointer, Val, Variable
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, I32, I64
from gearline.ops.sort import Argsort

_Less = Callable[[Val, Val], Val]
_Skip = Callable[[Variable, Val], None]
_SPARE = 16  # candidates beyond twice the count, so that a tiny count does not sort at every other row


def argsort(op: Argsort, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Sink]) -> None:
    (keys,), (y,) = inputs, outputs
    n = keys.shape[-2]
    capacity = dims.minimum(n, 2 * op.count + _SPARE)
    room = k.scratch(I64, 2 * capacity)
    for outer in k.grid(keys.shape[:-2], 4 * n + 64 * capacity):
        for _ in k.where(k.less(0, op.count)):
            order = _least(k, room, n, op.count, capacity, _comparison(k, keys, outer), _skipping(k, keys, outer))
            for i in k.vectors(op.count):
                y.store((*outer, i), order[i])


def _comparison(k: Builder, keys: Stored, outer: dims.Shape) -> _Less:
    """A test of whether the row at one position is less than the row at another."""

    def less(a: Val, b: Val) -> Val:
        rows = [k.index(position, 0, below=keys.shape[-2]) for position in (a, b)]
        if keys.shape[-1] == 1:
            return keys.load((*outer, rows[0], 0)) < keys.load((*outer, rows[1], 0))
        result, column = k.variable(k.constant(False, BOOL)), k.variable(k.constant(0, I64))
        with k.forever() as stop:
            with k.when(column.get() >= k.integer(keys.shape[-1])):
                stop()
            left, right = (keys.load((*outer, row, k.index(column.get(), 0))) for row in rows)
            result.set(left < right)
            with k.when(left.ne(right)):
                stop()
            column += 1
        return result.get()

    return less


def _skipping(k: Builder, keys: Stored, outer: dims.Shape) -> _Skip:
    """Moves a position on, a vector at a time, past rows whose first column shows that they cannot beat a rival."""
    lanes, (n, width) = k.target.lanes, keys.shape[-2:]

    def skip(position: Variable, rival: Val) -> None:
        for _ in k.where(k.less(0, width)):
            bar = keys.load((*outer, k.index(rival, 0), 0))
            with k.forever() as stop:
                with k.when(position.get() + lanes > k.integer(n)):
                    stop()
                firsts = keys.load((*outer, k.index(position.get(), 0) + k.lane, 0))
                hopeful = firsts < bar if width == 1 else firsts <= bar
                with k.when(k.any(hopeful)):
                    position += k.across(k.select(hopeful, k.vector(range(lanes), I32), lanes), k.smaller).to(I64)
                    stop()
                position += lanes

    return skip


def _least(k: Builder, room: Pointer, n: Dim, count: Dim, capacity: Dim, less: _Less, skip: _Skip) -> Pointer:
    """The first `count` of `range(n)` in sorted order, in one of the two halves of `room`.

    Candidates collect until a half is full, and are then sorted and cut down to `count`. The last of those is the bar
    that later ones must beat, so for a small `count` most rows are skipped.
    """
    seen, held, half, bar = (k.variable(k.constant(0, I64)) for _ in range(4))
    total, limit = k.integer(n), k.integer(capacity)
    with k.forever() as done:
        candidates, opening, rival = room + k.index(half.get(), 0), seen.get().eq(0), bar.get()
        with k.forever() as full:
            with k.when(~opening):
                skip(seen, rival)
            row = seen.get()
            with k.when((row >= total) | (held.get() >= limit)):
                full()
            with k.when(opening | less(row, rival)):
                candidates[k.index(held.get(), 0)] = row
                held += 1
            seen += 1
        _merge_sort(k, room, half, limit, held.get(), less)
        held.set(k.integer(count))
        bar.set(room[k.index(half.get(), 0) + count - 1])
        with k.when(seen.get() >= total):
            done()
    return room + k.index(half.get(), 0)


def _merge_sort(k: Builder, room: Pointer, half: Variable, capacity: Val, total: Val, less: _Less) -> None:
    """Sorts `total` positions from the bottom up. They move between the offsets 0 and `capacity`, as `half` says."""
    width = k.variable(k.constant(1, I64))
    with k.forever() as stop:
        run, offset = width.get(), half.get()
        with k.when(run >= total):
            stop()
        source, target = room + k.index(offset, 0), room + k.index(capacity - offset, 0)
        with k.count((total + 2 * run - 1) / (2 * run)) as pair:
            start = pair * 2 * run
            middle, end = k.smaller(start + run, total), k.smaller(start + 2 * run, total)
            left, right = k.variable(start), k.variable(middle)
            with k.count(end - start) as step:
                # No branch depends on the keys. For a run that is used up, an element is read and ignored.
                at_left, at_right = left.get(), right.get()
                a = source[k.index(k.select(at_left < middle, at_left, start), 0)]
                b = source[k.index(k.select(at_right < end, at_right, start), 0)]
                take_right = (at_left >= middle) | (at_right < end) & less(b, a)
                target[k.index(start + step, 0)] = k.select(take_right, b, a)
                left += (~take_right).to(I64)
                right += take_right.to(I64)
        width.set(2 * run)
        half.set(capacity - offset)
