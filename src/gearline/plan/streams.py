"""Which stream each step runs on, and the events that order steps of different streams.

Steps keep the order in which they are given, so each stream is a part of one list that could run as it stands.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gearline.schedule.uses import Buffer, Use

Needs = Sequence[Collection[int]]  # for each step, the earlier ones that must have ended

# Nanoseconds.
_HANDOVER = 1_000  # for a result to reach another core, or for threads to meet at the end of a shared task
_LEAST_SAVING = 20_000  # a helper may have to be woken first
_LEAST_SHARE_SAVED = 0.15  # the estimates are rough
_WIDE = 8  # a task with this many chunks keeps the threads busy by itself


@dataclass(frozen=True)
class Cost:
    nanoseconds: int  # on one thread
    chunks: int

    def shared_by(self, threads: int) -> int:
        return self.nanoseconds if self.chunks < 2 else self.nanoseconds // min(self.chunks, threads) + _HANDOVER


@dataclass(frozen=True)
class Order:
    """The stream and events of each step. A step also follows its stream's earlier steps, and the last join."""

    streams: tuple[int, ...]
    waits: tuple[tuple[int, ...], ...]  # the steps of other streams that each waits for
    joins: frozenset[int] = frozenset()  # steps before which all streams meet, as they do after the last

    def clocks(self) -> list[dict[int, int]]:
        """Vector clocks: for each step and the end, the last step of each stream that is known to have ended."""
        return _synchronise(self.streams, self.waits, self.joins)[1]


def dependencies(uses: Sequence[Use]) -> list[set[int]]:
    """The earlier steps that each must follow, by its buffers. Writes to disjoint parts need no order."""
    writers: defaultdict[Buffer, list[int]] = defaultdict(list)
    whole_writers: defaultdict[Buffer, list[int]] = defaultdict(list)
    readers: defaultdict[Buffer, list[int]] = defaultdict(list)
    needs = []
    for step, use in enumerate(uses):
        earlier = {writer for buffer in use.reads for writer in writers[buffer]}
        for buffer in use.writes:
            earlier.update(readers[buffer], (whole_writers if use.in_part else writers)[buffer])
            writers[buffer].append(step)
            if not use.in_part:
                whole_writers[buffer].append(step)
        for buffer in use.reads:
            readers[buffer].append(step)
        needs.append(earlier - {step})
    return needs


def order_of(streams: Sequence[int], needs: Needs, joins: Collection[int] = ()) -> Order:
    """Orders steps on their streams, with an event only where nothing else implies the order already."""
    return Order(tuple(streams), tuple(_synchronise(streams, needs, joins)[0]), frozenset(joins))


def _synchronise(
    streams: Sequence[int], needs: Needs, joins: Collection[int]
) -> tuple[list[tuple[int, ...]], list[dict[int, int]]]:
    waits: list[tuple[int, ...]] = []
    clocks: list[dict[int, int]] = []
    latest: dict[int, int] = {}
    known = {stream: dict[int, int]() for stream in streams}
    for step, stream in enumerate(streams):
        if step in joins:
            known = {number: dict(latest) for number in known}
        clock, awaited = dict(known[stream]), []
        for other in sorted(needs[step], reverse=True):  # a later step may vouch for an earlier one
            if other > clock.get(streams[other], -1):
                awaited.append(other)
                for number, last in (clocks[other] | {streams[other]: other}).items():
                    clock[number] = max(clock.get(number, -1), last)
        waits.append(tuple(sorted(awaited)))
        clocks.append(clock)
        known[stream], latest[stream] = clock | {stream: step}, step
    return waits, [*clocks, latest]


def choose_streams(costs: Sequence[Cost], needs: Needs, most: int) -> list[int]:
    """Assigns a stream to each step: all to one, unless more clearly beat sharing each task among threads."""
    best = [0] * len(costs)
    narrow, total = (sum(cost.nanoseconds for cost in costs if cost.chunks < limit) for limit in (_WIDE, 1 << 63))
    if narrow < _LEAST_SAVING:
        return best
    for count in itertools.takewhile(lambda count: count < 2 * most, (2, 4, 8)):
        threads = min(count, most)
        durations = [cost.shared_by(threads) for cost in costs]
        wide = [0 if cost.chunks >= _WIDE else None for cost in costs]
        before = max(_play(durations, needs, best, threads)[1], total // threads)
        streams, time = _play(durations, needs, wide, threads)
        if before - max(time, total // threads) < max(_LEAST_SAVING, before * _LEAST_SHARE_SAVED):
            break
        best = streams
    return best


def _play(durations: Sequence[int], needs: Needs, fixed: Sequence[int | None], count: int) -> tuple[list[int], int]:
    """Puts each step that has no fixed stream where it would end first. Gives the streams, and the time of all."""
    streams: list[int] = []
    ends: list[int] = []
    free = [0] * count
    for duration, earlier, given in zip(durations, needs, fixed, strict=True):
        ready = max((ends[other] for other in earlier), default=0)
        end, stream = min(
            (max(free[n], ready) + duration + _HANDOVER * sum(streams[other] != n for other in earlier), n)
            for n in (range(count) if given is None else [given])
        )
        streams.append(stream)
        ends.append(end)
        free[stream] = end
    return streams, max(free)
