"""Arranges a segment's jobs: by stage, with prefetches for the weight pool between them, and on streams."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gearline.errors import InvalidOption
from gearline.graph import dims
from gearline.graph.core import Node
from gearline.graph.marks import Mark, Marks
from gearline.plan.costs import tables
from gearline.plan.streams import Cost, Needs, Order, choose_streams, dependencies, order_of
from gearline.plan.weight_pool import Fetch, ring, slot_contents
from gearline.program.opcodes import MOST_STREAMS
from gearline.schedule.jobs import Job
from gearline.schedule.uses import Buffer, Use

_MOST_CHOSEN = 4  # streams that the compiler takes unasked; each has work memory of its own
_POOL = "pool", ""


@dataclass(frozen=True)
class Overlap:
    """What the user has said about streams, stages and the pool."""

    marks: Marks = field(default_factory=Marks)
    streams: int | None = None
    weight_pool: int | None = None


@dataclass(frozen=True)
class Entry:
    """A task before its steps are written: a job, or with `fetch` the copy of the job's weights into the pool."""

    job: Job
    use: Use
    mark: Mark
    stage: int
    commits: bool  # it belongs to the last phase of a run, which must not start while anything else can fail
    fetch: Fetch | None = None
    pooled: Mapping[Buffer, int] = field(default_factory=dict)  # where in the pool the job finds these constants


@dataclass(frozen=True)
class Arrangement:
    entries: tuple[Entry, ...]
    order: Order


def nodes_of(job: Job) -> list[Node]:
    """A job's nodes for reports, anchor first. A plain copy counts as the node that made its value."""
    nodes = [job.anchor, *job.nodes] if job.anchor else job.nodes or [value.producer for value, _ in job.results]
    return [node for node in nodes if node]


def phases(count: int, joins: frozenset[int]) -> Iterator[range]:
    """Splits `range(count)` at the joins, which are the steps where all streams meet."""
    return itertools.starmap(range, itertools.pairwise(sorted({0, *joins, count})))


class Arranger:
    """Orders segments' jobs and assigns streams. One serves a whole plan, so a label always means one stream."""

    def __init__(
        self, overlap: Overlap, cost: Callable[[Job], Cost], offset_in_weights: Callable[[Buffer], int | None]
    ) -> None:
        self._overlap, self._cost, self._offset = overlap, cost, offset_in_weights
        self._most = min(overlap.streams or MOST_STREAMS, MOST_STREAMS)
        self._labels: dict[tuple[str, str], int] = {}

    def arrange(self, jobs: Sequence[Job], commit: int, stage: int, *, staged: bool) -> Arrangement:
        """Arranges one segment. Jobs from `commit` on end the run. All run in `stage`, or later if `staged`."""
        entries = []
        for number, job in enumerate(jobs):
            use = replace(job.use, in_part=not any(view.is_whole for _, view in job.results))
            entries.append(Entry(job, use, self._overlap.marks.of(*nodes_of(job)), stage, number >= commit))
        if staged and any(entry.mark.stage for entry in entries):
            entries = _by_stage(entries)
        overwritten: Needs = [()] * len(entries)
        if self._overlap.weight_pool:
            entries, overwritten = self._with_fetches(entries, self._overlap.weight_pool)
        needs = [own.union(more) for own, more in zip(_needs(entries), overwritten, strict=True)]
        keys = [(entry.stage, entry.commits) for entry in entries]
        joins = frozenset(n for n in range(1, len(keys)) if keys[n] != keys[n - 1])
        streams = [stream for phase in phases(len(entries), joins) for stream in self._streams(entries, needs, phase)]
        return Arrangement(tuple(entries), order_of(streams, needs, joins))

    def _streams(self, entries: Sequence[Entry], needs: Needs, phase: range) -> list[int]:
        if self._most == 1 or entries[phase.start].commits:
            return [0] * len(phase)
        labels = [_label(entries[n]) for n in phase]
        if any(labels):  # stream 0 is for the rest, and labels share streams only when they must
            return [self._labels.setdefault(x, len(self._labels) + 1) % self._most if x else 0 for x in labels]
        within = [[other - phase.start for other in needs[n] if other in phase] for n in phase]
        most = self._most if self._overlap.streams else _MOST_CHOSEN
        return choose_streams([self._cost(entries[n].job) for n in phase], within, most)

    def _with_fetches(self, entries: Sequence[Entry], capacity: int) -> tuple[list[Entry], Needs]:
        """Inserts the copies into the weight pool. Also gives the readers of the slots that each overwrites."""
        weights = [self._weights_of(entry.job, capacity) for entry in entries]
        sizes = [sum(dims.static(buffer.padded) for buffer in each) for each in weights]
        slots = iter(ring([size for size in sizes if size], capacity))
        result: list[Entry] = []
        overwritten: list[Sequence[int]] = []
        consumers: list[int] = []
        for entry, offsets in zip(entries, weights, strict=True):
            if offsets:
                slot = next(slots)
                pooled, fetches = slot_contents(offsets, slot.place.start)
                result += [replace(entry, use=Use((), (fetch.buffer,)), fetch=fetch) for fetch in fetches]
                overwritten += [[consumers[n] for n in slot.overwrites]] * len(fetches)
                consumers.append(len(result))
                reads = (*entry.use.reads, *(fetch.buffer for fetch in fetches))
                entry = replace(entry, use=replace(entry.use, reads=reads), pooled=pooled)
            result.append(entry)
            overwritten.append(())
        return result, overwritten

    def _weights_of(self, job: Job, capacity: int) -> dict[Buffer, int]:
        """The offsets of the constants that pass through the pool for this job."""
        lookups = tables(job)
        offsets = {
            view.buffer: offset
            for value, view in job.operands.items()
            if value not in lookups and view.buffer.size != 0 and (offset := self._offset(view.buffer)) is not None
        }
        if (size := sum(dims.static(buffer.padded) for buffer in offsets)) > capacity:
            names = list(dict.fromkeys(name for node in nodes_of(job) for name in node.origin))
            consumer = f"Node {names[0]!r}" if names else "The copy of a constant"
            if len(names) > 1:
                consumer += f", which runs together with {names[1:]},"
            raise InvalidOption(
                f"{consumer} needs {size:,} bytes of weights at once, but weight_pool is {capacity:,}. "
                "Make the pool at least that large.",
                node=next(iter(names), None),
                option="weight_pool",
                needed=size,
                available=capacity,
            )
        return offsets


def _label(entry: Entry) -> tuple[str, str] | None:
    if entry.fetch:
        return _POOL
    if entry.mark.stream is not None:
        return "stream", entry.mark.stream
    return None if entry.mark.group is None else ("group", entry.mark.group)


def _needs(entries: Sequence[Entry]) -> list[set[int]]:
    """Each entry's dependencies: those of its data, and its predecessor in its group, even on another stream."""
    needs = dependencies([entry.use for entry in entries])
    latest: dict[str, int] = {}
    for number, entry in enumerate(entries):
        if entry.mark.group is not None and not entry.fetch:
            if entry.mark.group in latest:
                needs[number].add(latest[entry.mark.group])
            latest[entry.mark.group] = number
    return needs


def _by_stage(entries: Sequence[Entry]) -> list[Entry]:
    """Sorts entries by stage. None gets an earlier stage than one it needs, so the order stays valid."""
    stages: list[int] = []
    for entry, needs in zip(entries, _needs(entries), strict=True):
        earlier = stages if entry.commits else [stages[other] for other in needs]
        stages.append(max(entry.stage, entry.mark.stage or 0, *earlier))
    staged = [replace(entry, stage=stage) for entry, stage in zip(entries, stages, strict=True)]
    return sorted(staged, key=lambda entry: entry.stage)
