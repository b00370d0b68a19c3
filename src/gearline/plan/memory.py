"""The static memory plan: decides which buffers share bytes.

Sizes are symbolic, so the plan is an order and not a list of offsets. Buffers are packed once, at typical sizes, and
each remembers those that lie directly beneath it while it lives. At any other sizes, a buffer starts where the highest
of those ends, which can never overlap. On several streams, two buffers share bytes only if events put all uses of one
before all uses of the other.

Packing compares each buffer with all others. So of very many buffers only the largest are packed, and the others go on
*shelves* above them. A shelf holds buffers of about one size, one after another in time.
"""

from __future__ import annotations

import functools
import heapq
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import Array
from gearline.plan.streams import Order
from gearline.schedule.uses import Buffer, Use

Number = TypeVar("Number")

_HUGE = 1 << 44  # larger buffers are packed as if they had this size, so that sums stay within 64 bits
_CLOSE_ENOUGH = 1.02
_MOST_RETRIES, _MOST_PLACINGS = 30, 5000  # so that a search takes about a tenth of a second at most
_MOST_PACKED = 4096


@dataclass(frozen=True)
class Layout:
    beneath: dict[Buffer, tuple[Buffer, ...]]  # from the bottom up
    in_place: dict[Buffer, Buffer]  # buffers that take over the place of another
    shelves: Sequence[Sequence[Buffer]] = ()  # from the bottom up

    def offsets(
        self,
        size: Callable[[Dim], Number],
        add: Callable[[Number, Number], Number],
        largest: Callable[[Iterable[Number]], Number],
    ) -> tuple[dict[Buffer, Number], Number]:
        """Each buffer's offset and the bytes they need together, in any arithmetic: numbers, or a plan's registers."""
        starts: dict[Buffer, Number] = {}
        ends: dict[Buffer, Number] = {}
        for buffer, beneath in self.beneath.items():
            starts[buffer] = largest(ends[other] for other in beneath)
            ends[buffer] = add(starts[buffer], size(buffer.padded))
        top = largest(ends.values())
        for shelf in self.shelves:
            starts |= dict.fromkeys(shelf, top)
            top = add(top, largest(size(buffer.padded) for buffer in shelf))
        return starts | {new: starts[first] for new, first in self.in_place.items()}, top


def lay_out(uses: Sequence[Use], buffers: Collection[Buffer], order: Order | None = None) -> Layout:
    """Plans `buffers`, which must be dead before the first use and after the last.

    Without `order` the uses follow each other. With it, those that it does not cover come after all that it does.
    """
    lives, in_place = _lifetimes(uses, buffers, order or Order((), ()))
    if not lives.buffers:
        return Layout({}, in_place)
    typical = functools.cache(dims.typical)
    sizes = np.array([min(max(typical(buffer.padded), 1), _HUGE) for buffer in lives.buffers])
    large, small = map(np.sort, np.split(np.argsort(-sizes, kind="stable"), [_MOST_PACKED]))
    packed = lives.reordered(large)
    beneath = _beneath(packed.reordered(np.argsort(_best_packing(packed, sizes[large]), kind="stable")))
    return Layout(beneath, in_place, _shelves(lives.reordered(small), sizes[small]))


@dataclass(frozen=True)
class _Lifetimes:
    """When buffers are live. The arrays have a row for each stream, and a column for each buffer."""

    buffers: list[Buffer]
    born: Array  # only one row: the first step that uses the buffer
    last: Array  # the stream's last step that uses the buffer, or -1
    ended: Array  # its last step that is known to end before any use of the buffer, or -1

    def reordered(self, numbers: Array) -> _Lifetimes:
        buffers = [self.buffers[n] for n in numbers]
        return _Lifetimes(buffers, self.born[numbers], self.last[:, numbers], self.ended[:, numbers])

    def conflicts(self, n: int) -> Array:
        """Which of the buffers before the nth may be in use while it is."""
        not_before = (self.last[:, :n] > self.ended[:, n, None]).any(axis=0)
        return np.asarray(not_before & (self.last[:, n, None] > self.ended[:, :n]).any(axis=0))


def _lifetimes(
    uses: Sequence[Use], buffers: Collection[Buffer], order: Order
) -> tuple[_Lifetimes, dict[Buffer, Buffer]]:
    """Also finds the buffers that are computed in place. Each prolongs the life of the buffer it overwrites."""
    streams = [*order.streams, *[0] * (len(uses) - len(order.streams))]
    clocks = order.clocks()
    clocks += [clocks[-1] | {0: time} for time in range(len(order.streams), len(uses))]
    times: defaultdict[Buffer, list[int]] = defaultdict(list)
    for time, use in enumerate(uses):
        for buffer in (*use.reads, *use.writes):
            if buffer in buffers:
                times[buffer].append(time)

    in_place: dict[Buffer, Buffer] = {}
    last = {buffer: {streams[time]: time for time in each} for buffer, each in times.items()}
    for time, use in enumerate(uses):
        for old in use.replaces:
            new, first = use.writes[0], in_place.get(old, old)
            is_dead = first in last and all(t == time or t <= clocks[time].get(n, -1) for n, t in last[first].items())
            if is_dead and new in last and times[new][0] == time:
                in_place[new] = first
                last[first] |= last.pop(new)

    rows = sorted(set(streams))
    ended = [[min(clocks[time].get(stream, -1) for time in times[buffer]) for buffer in last] for stream in rows]
    latest = [[each.get(stream, -1) for each in last.values()] for stream in rows]
    return _Lifetimes(
        list(last), np.array([times[buffer][0] for buffer in last]), np.array(latest), np.array(ended)
    ), in_place


def _best_packing(lives: _Lifetimes, sizes: Array) -> Array:
    """Searches for tight offsets. Large buffers are placed first; those that end too high move up in turn."""
    changes = np.zeros(lives.last.max() + 2, np.int64)
    np.add.at(changes, lives.born, sizes)
    np.subtract.at(changes, lives.last.max(axis=0) + 1, sizes)
    enough, urgency = changes.cumsum().max() * _CLOSE_ENOUGH, sizes.astype(float)
    packings = []
    # The bound is for one stream. Several can seldom reach it.
    for _ in range(1 + min(_MOST_RETRIES, _MOST_PLACINGS // len(sizes)) * (len(lives.last) == 1)):
        packings.append(_pack(lives, sizes, np.argsort(-urgency, kind="stable")))
        if not (too_high := packings[-1] + sizes > enough).any():
            break
        urgency[too_high] *= 1.5
    return min(packings, key=lambda starts: int((starts + sizes).max()))


def _pack(lives: _Lifetimes, sizes: Array, sequence: Array) -> Array:
    """Puts one buffer after another into the lowest gap that its conflicts leave, and gives the offsets."""
    lives, sizes, starts = lives.reordered(sequence), sizes[sequence], np.zeros_like(sizes)
    for n in range(1, len(sizes)):
        conflicts = np.flatnonzero(lives.conflicts(n))
        conflicts = conflicts[starts[conflicts].argsort()]
        floors = np.maximum.accumulate(np.concatenate([[0], starts[conflicts] + sizes[conflicts]]))
        gaps = np.flatnonzero(floors[:-1] + sizes[n] <= starts[conflicts])
        starts[n] = floors[gaps[0] if gaps.size else -1]
    return starts[np.argsort(sequence)]


def _shelves(lives: _Lifetimes, sizes: Array) -> list[list[Buffer]]:
    """Puts each buffer, in the order of first uses, on the shelf of a dead one of about its size, or on a new one."""
    shelves: list[list[Buffer]] = []
    last, ended = lives.last.T.tolist(), lives.ended.T.tolist()
    # For each magnitude, and each stream that a shelf's latest buffer is last used on: a heap of (step, buffer, shelf).
    waiting: defaultdict[int, dict[int, list[tuple[int, int, int]]]] = defaultdict(dict)
    for n in np.argsort(lives.born, kind="stable").tolist():
        heaps = waiting[int(sizes[n]).bit_length()]
        free = (heap for heap in heaps.values() if heap and all(map(operator.le, last[heap[0][1]], ended[n])))
        if heap := next(free, None):
            shelf = heapq.heappop(heap)[2]
        else:
            shelf = len(shelves)
            shelves.append([])
        shelves[shelf].append(lives.buffers[n])
        step = max(last[n])
        heapq.heappush(heaps.setdefault(last[n].index(step), []), (step, n, shelf))
    return shelves


def _beneath(lives: _Lifetimes) -> dict[Buffer, tuple[Buffer, ...]]:
    """For buffers from the bottom up: the conflicts below each, but for those that are below another of them."""
    beneath = {}
    below: list[int] = []  # sets of buffers, as bits
    for n, buffer in enumerate(lives.buffers):
        left = int.from_bytes(np.packbits(lives.conflicts(n), bitorder="little").tobytes(), "little")
        direct, covered = [], 1 << n
        while left:
            highest = left.bit_length() - 1
            direct.append(lives.buffers[highest])
            covered |= below[highest]
            left &= ~covered
        beneath[buffer] = tuple(direct)
        below.append(covered)
    return beneath
