"""A stable merge sort that keeps only the rows that can be among the first `count`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.codegen.values import Pointer, Val, Variable
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, I32, I64, highest, lowest
from gearline.ops.sort import Argsort

_Less = Callable[[Val, Val], Val]
_Skip = Callable[[Variable, Val], None]
_SPARE = 16  # candidates beyond twice the count, so that a tiny count does not sort at every other row


def argsort(op: Argsort, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Sink]) -> None:
    (keys,), (y,) = inputs, outputs
    n = keys.shape[-2]
    capacity = dims.minimum(n, 2 * op.count + _SPARE)
    groups = dims.round_up(2 * dims.maximum(op.count, 1), k.target.lanes)
    room, minima = k.scratch(I64, 2 * capacity), k.scratch(keys.dtype, dims.minimum(groups, n))
    for outer in k.grid(keys.shape[:-2], 4 * n + 64 * capacity):
        for _ in k.where(k.less(0, op.count)):
            skip = _skipping(k, keys, outer, _bound(k, keys, outer, op.count, groups, minima))
            order = _least(k, room, n, op.count, capacity, _comparison(k, keys, outer), skip)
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


def _bound(k: Builder, keys: Stored, outer: dims.Shape, count: Dim, groups: Dim, minima: Pointer) -> Val:
    """A first column that `count` rows do not exceed, and few more. Bisection finds it among the minima of groups."""
    (n, width), lanes = keys.shape[-2:], k.target.lanes
    low, high = (k.variable(k.constant(end(keys.dtype), keys.dtype)) for end in (lowest, highest))
    for _ in k.where(k.all_of(k.less(0, width), k.less(2 * groups, n))):
        for group in k.loop(0, groups, lanes):
            least = k.variable(k.spread(high.get()))
            for i in k.loop(n // groups):
                least.set(k.smaller(least.get(), keys.load((*outer, i * groups + group + k.lane, 0))))
            minima[group + k.lane] = least.get()
        with k.forever() as stop:
            a, b, tally = low.get(), high.get(), k.variable(k.constant(0, I32, lanes))
            middle = (a & b) + ((a ^ b) >> 1)  # their mean, without overflow
            for group in k.loop(0, groups, lanes):
                tally += (minima[group + k.lane] <= middle).to(I32)
            found = k.across(tally.get(), Val.__add__).to(I64)
            enough = found >= k.integer(count)
            low.set(k.select(enough, a, middle + 1))
            high.set(k.select(enough, middle, b))
            with k.when(found.eq(k.integer(count)) | (low.get() >= high.get())):
                stop()
    return high.get()


def _skipping(k: Builder, keys: Stored, outer: dims.Shape, bound: Val) -> _Skip:
    """Moves a position on, a vector at a time, past rows whose first column shows that they cannot win.

    That is to exceed the `bound`, or not to beat a rival. There is none while its position is negative.
    """
    lanes, (n, width) = k.target.lanes, keys.shape[-2:]

    def skip(position: Variable, rival: Val) -> None:
        for _ in k.where(k.less(0, width)):
            bar = k.select(rival < 0, bound, keys.load((*outer, k.index(k.larger(rival, 0), 0), 0)))
            with k.forever() as stop:
                with k.when(position.get() + lanes > k.integer(n)):
                    stop()
                firsts = keys.load((*outer, k.index(position.get(), 0) + k.lane, 0))
                hopeful = (firsts < bar) | (firsts.eq(bar) & k.spread(rival < 0)) if width == 1 else firsts <= bar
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
    seen, held, half, bar = (k.variable(k.constant(start, I64)) for start in (0, 0, 0, -1))
    total, limit = k.integer(n), k.integer(capacity)
    with k.forever() as done:
        candidates, rival = room + k.index(half.get(), 0), bar.get()
        with k.forever() as full:
            for _ in k.where(k.less(capacity, n)):
                skip(seen, rival)
            row = seen.get()
            with k.when((row >= total) | (held.get() >= limit)):
                full()
            with k.when((rival < 0) | less(row, k.larger(rival, 0))):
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
