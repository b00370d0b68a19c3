"""Where the time of a model's runs went."""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np

from gearline.errors import Error
from gearline.observe.switch import Watched, switching
from gearline.observe.trace import RunTrace, Tracer
from gearline.program.record import Program
from gearline.system.writing import saving

P = TypeVar("P", bound="Profile")

_HOST_KINDS = {"reference": "host", "interpret": "host", "specialise": "specialised"}


@dataclass(frozen=True)
class Peaks:
    """What a machine reaches at best. `gearline.diagnostics.measure_peaks` finds out."""

    flops_per_second: float
    bytes_per_second: float


@dataclass(frozen=True)
class Row:
    """A task, or several, in one run: each figure is the median over the runs in which it took part."""

    kind: str
    nodes: tuple[str, ...]
    kernel: str
    calls: int
    seconds: float
    flops: int
    bytes: int


class Profile:
    """The times of the tasks of some runs, as `Model.profile` records them."""

    def __init__(self, program: Program) -> None:
        self.runs: list[RunTrace] = []
        self._labels = [(task.kind, task.nodes, task.kernel) for task in program.tasks]
        self._labels += [(_HOST_KINDS.get(call.mode, call.mode), call.nodes, "") for call in program.host_calls]

    @property
    def seconds(self) -> float:
        """The median time of a run, with all that happens between tasks."""
        return statistics.median([run.end - run.start for run in self.runs] or [0]) / 1e9

    @property
    def dropped_events(self) -> int:
        """If not 0, a run was too long for its trace, and the rows cover only its beginning."""
        return sum(run.dropped for run in self.runs)

    @property
    def rows(self) -> list[Row]:
        """The tasks and host calls that ran, in the order in which they first did."""
        samples: dict[int, list[tuple[int, int, int, int]]] = {}
        for run in self.runs:
            for task, spans in _calls(run).items():
                flops, traffic = run.work[task].tolist() if task < len(run.work) else (0, 0)
                samples.setdefault(task, []).append((len(spans), sum(spans), flops * len(spans), traffic * len(spans)))
        medians = {task: np.median(np.array(each, float), axis=0).tolist() for task, each in samples.items()}
        return [
            Row(*self._labels[task], round(calls), nanoseconds / 1e9, round(flops), round(traffic))
            for task, (calls, nanoseconds, flops, traffic) in medians.items()
        ]

    def grouped(self, by: str = "kind") -> list[Row]:
        """The sums of the rows that have the same "kind", or the same "kernel"."""
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in self.rows:
            groups.setdefault((row.kind, getattr(row, by)), []).append(row)
        return [_total(rows) for rows in groups.values()]

    def cells(self, rows: Sequence[Row], peaks: Peaks | None = None) -> list[dict[str, str]]:
        """The text of a table's rows, by column."""
        table, whole = [], max(sum(row.seconds for row in self.rows), 1e-9)
        for row in rows:
            flops, traffic = (amount / max(row.seconds, 1e-9) for amount in (row.flops, row.bytes))
            line = {"ms": f"{row.seconds * 1e3:.3f}", "share": f"{row.seconds / whole:.1%}", "calls": str(row.calls)}
            line["GFLOP/s"], line["GB/s"] = (f"{rate / 1e9:.1f}" if rate else "" for rate in (flops, traffic))
            if peaks:
                shares = flops / peaks.flops_per_second, traffic / peaks.bytes_per_second
                line["of peak"], line["of memory"] = (f"{share:.0%}" if share else "" for share in shares)
            table.append({**line, "kind": row.kind, "nodes": _abridged(row.nodes)})
        return table

    def table(self, peaks: Peaks | None = None, *, top: int | None = 30, by: str | None = None) -> str:
        """The `top` slowest rows as text. `by` is as for `grouped`."""
        rows = sorted(self.grouped(by) if by else self.rows, key=lambda row: -row.seconds)
        cells = self.cells(rows[:top], peaks)
        lines = [{column: column for column in cells[0]}, *cells] if cells else []
        widths = {column: max(len(line[column]) for line in lines) for column in (lines[0] if lines else ())}
        text = [
            "  ".join(
                (str.ljust if column in ("kind", "nodes") else str.rjust)(cell, widths[column])
                for column, cell in line.items()
            ).rstrip()
            for line in lines
        ]
        return "\n".join([*text, self.summary()])

    def summary(self) -> str:
        if not self.runs:
            return "No run was recorded."
        rows = self.rows
        text = (
            f"A run takes {self.seconds * 1e3:.3f} ms, of which {sum(row.seconds for row in rows) * 1e3:.3f} ms "
            f"in {len(rows)} tasks (medians of {len(self.runs)} runs)."
        )
        return text + (f" The last {self.dropped_events:,} events did not fit." if self.dropped_events else "")

    def __str__(self) -> str:
        return self.table()

    def to_dict(self) -> dict[str, Any]:
        """The profile as values for JSON."""
        rows = [asdict(row) for row in self.rows]
        return {"runs": len(self.runs), "seconds": self.seconds, "dropped_events": self.dropped_events, "rows": rows}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all runs in the Chrome trace format, which Perfetto opens."""
        with saving(path) as file:
            file.write(json.dumps({"traceEvents": self._trace_events()}).encode())

    def _trace_events(self) -> list[dict[str, Any]]:
        """Events in Chrome's format, with a row for each thread. Runs that overlap get separate groups of rows."""
        origin = min((run.start for run in self.runs), default=0)

        def span(name: str, group: int, slot: int, start: int, end: int) -> dict[str, Any]:
            times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
            return {"name": name, "ph": "X", "pid": group + 1, "tid": slot + 1, **times}

        events = []
        busy_until: dict[int, int] = {}
        for number, run in enumerate(sorted(self.runs, key=lambda run: run.start)):
            group = next((group for group, end in busy_until.items() if end <= run.start), len(busy_until))
            busy_until[group] = run.end
            events.append({**span(f"run {number}", group, 0, run.start, run.end), "cat": "run"})
            for task, slot, start, end in run.events.tolist():
                kind, nodes, _ = self._labels[task]
                details = {"cat": kind, "args": {"nodes": nodes, "task": task}}
                events.append({**span(_abridged(nodes) or kind, group, slot, start, end), **details})
        for pid, tid in sorted({(event["pid"], event["tid"]) for event in events}):
            name = f"helper {tid - 1}" if tid > 1 else "caller"
            events.append({"name": "thread_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}})
        return events


@contextmanager
def profiling(watched: Watched, profile: P) -> Iterator[P]:
    """Records into `profile` the runs that start and end inside the block."""
    with switching:
        if watched.hook:
            raise Error("The model is being profiled already, or dumped or checked. End that `with` block first.")
        watched.hook = Tracer(watched.program, profile.runs)
    try:
        yield profile
    finally:
        with switching:
            watched.hook = None
        profile.runs = profile.runs.copy()  # other threads' runs may yet append to the tracer's list


def _calls(run: RunTrace) -> dict[int, list[int]]:
    """How long each call of each task took, from its first thread's start to its last thread's end.

    A thread stays until no chunk is left, so the events of one call overlap. Those of a task's next call never do.
    """
    calls: dict[int, list[int]] = {}
    spans: dict[int, tuple[int, int]] = {}  # of each task's latest call
    for task, _, start, end in run.events.tolist():
        first, last = spans.get(task, (0, -1))
        if start > last:
            first = start
            calls.setdefault(task, []).append(0)
        spans[task] = first, max(last, end)
        calls[task][-1] = max(last, end) - first
    return calls


def _total(rows: Sequence[Row]) -> Row:
    kernels = {row.kernel for row in rows}
    return Row(
        kind=rows[0].kind,
        nodes=tuple(dict.fromkeys(node for row in rows for node in row.nodes)),
        kernel=kernels.pop() if len(kernels) == 1 else "",
        calls=sum(row.calls for row in rows),
        seconds=sum(row.seconds for row in rows),
        flops=sum(row.flops for row in rows),
        bytes=sum(row.bytes for row in rows),
    )


def _abridged(nodes: Sequence[str]) -> str:
    return f"{nodes[0]} (+{len(nodes) - 1})" if len(nodes) > 1 else "".join(nodes)
