"""One self-contained page about a compiled model. `page/` has its markup, style and script."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gearline.api.model import Model
from gearline.errors import InvalidFile, InvalidOption
from gearline.observe.profile import Profile
from gearline.observe.stepper import Step, steps_of
from gearline.program.debug_info import DebugInfo
from gearline.system.writing import saving

if TYPE_CHECKING:
    from gearline.diagnostics.fusions import MissedFusion


def save_report(
    model: Model,
    path: str | os.PathLike[str],
    *,
    profile: Profile | str | os.PathLike[str] | None = None,
    missed: Iterable[MissedFusion] = (),
) -> None:
    """Writes an HTML page with the fused graph, the memory plan, and the streams and their events.

    Args:
        model: It need not be able to run on this processor.
        path: Where the page goes.
        profile: Adds each task's time: what `Model.profile` gave, or the path of a trace that it saved.
        missed: Adds what `missed_fusions` gave.
    """
    data = _facts(model, profile) | {"missed": [vars(each) for each in missed]}
    folder = resources.files(__package__) / "page"
    parts = {"style": (folder / "page.css").read_text("utf-8"), "script": (folder / "page.js").read_text("utf-8")}
    parts["hash"] = base64.b64encode(hashlib.sha256(parts["script"].encode()).digest()).decode()
    parts["data"] = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")  # so that no name ends the element
    page = re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], (folder / "page.html").read_text("utf-8"))
    with saving(path) as file:
        file.write(page.encode())


def _facts(model: Model, profile: object) -> dict[str, Any]:
    program = model.program
    debug_info = DebugInfo.unpack(program.contents)
    steps = sorted(steps_of(program, debug_info), key=lambda step: step.work.position)
    shown = [step for step in steps if step.number < len(program.tasks) + len(program.host_calls)]
    rows = {step.number: row for row, step in enumerate(shown)}
    seconds = None if profile is None else _seconds(profile, {step.number: step for step in shown})

    def value(number: int) -> tuple[str, str]:
        stored = debug_info.values[number]
        whole = next((held.name for held in stored.holds if all(move[0] != "slice" for move in held.moves)), "")
        return "constant" if stored.buffer < 0 else whole, debug_info.type_text(stored)

    tasks = []
    for step, sources in zip(shown, _sources(debug_info, shown), strict=True):
        task = program.tasks[step.number] if step.number < len(program.tasks) else None
        facts = {"kind": task.kind if task else "host", "nodes": step.nodes, "sources": sources, "gear": step.work.gear}
        facts |= {"stream": task.stream if task else 0, "stage": task.stage if task else 0}
        facts |= {"waits": [rows[other] for other in task.waits] if task else [], "kernel": task.kernel if task else ""}
        facts |= {"reads": list(map(value, step.work.reads)), "writes": list(map(value, step.work.writes))}
        tasks.append(facts | {"seconds": seconds.get(step.number, 0) if seconds is not None else None})

    users: defaultdict[int, list[int]] = defaultdict(list)
    for row, step in enumerate(shown):
        for number in (*step.work.reads, *step.work.writes):
            users[debug_info.values[number].buffer].append(row)
    blocks = [(x.offset, x.size, users[x.buffer][0], users[x.buffer][-1]) for x in debug_info.blocks if users[x.buffer]]
    return {
        "title": program.about.get("graph_name") or "Model",
        "target": program.target,
        "weights": program.weights.nbytes,
        "code": len(program.image.code),
        "gears": len(debug_info.ends),
        "typical": debug_info.typical,
        "opTypes": [(layer.name, layer.op_type) for layer in debug_info.layers],
        "profiled": seconds is not None,
        "tasks": tasks,
        "blocks": blocks,
    }


def _sources(debug_info: DebugInfo, steps: Sequence[Step]) -> Iterable[list[int]]:
    """For each step, the earlier ones whose results it reads. A subgraph's inputs are known only by their names."""
    by_buffer: defaultdict[int, list[int]] = defaultdict(list)
    by_name: dict[tuple[int, str], int] = {}
    for row, step in enumerate(steps):
        found: set[int] = set()
        for value in (debug_info.values[number] for number in step.work.reads):
            keys = ((step.work.gear, held.name) for held in value.holds)
            found.update(by_buffer.get(value.buffer) or (by_name[key] for key in keys if key in by_name))
        yield sorted(found)
        for value in (debug_info.values[number] for number in step.work.writes):
            by_buffer[value.buffer].append(row)
            by_name.update({(step.work.gear, held.name): row for held in value.holds})


def _seconds(profile: object, steps: dict[int, Step]) -> dict[int, float]:
    """The mean time of each task in a run."""
    if isinstance(profile, Profile):
        subject, text = "The profile", json.dumps({"traceEvents": profile._trace_events()})
    elif not isinstance(profile, str | os.PathLike):
        raise InvalidOption(f"profile must be what Model.profile gave, or the path of a trace, not {profile!r}.")
    else:
        try:
            subject, text = str(profile), Path(profile).read_text("utf-8", "replace")
        except OSError as error:
            raise InvalidFile(f"{profile} cannot be read: {error.strerror}.") from error
    try:
        events = [event for event in json.loads(text)["traceEvents"] if event["ph"] == "X"]
        runs = sum(event["cat"] == "run" for event in events)
        totals: defaultdict[int, float] = defaultdict(float)
        covered: dict[tuple[int, int], float] = {}  # threads share a task, so its events overlap
        for event in sorted((event for event in events if event["cat"] != "run"), key=lambda event: event["ts"]):
            task, start, end = event["args"]["task"], float(event["ts"]), float(event["ts"] + event["dur"])
            if task not in steps or list(steps[task].nodes) != event["args"]["nodes"]:
                raise InvalidFile(f"{subject} is of another model, or of one compiled with other options.")
            start = max(start, covered.get((event["pid"], task), start))
            covered[event["pid"], task] = max(start, end)
            totals[task] += max(end - start, 0)
        if not (runs and sum(totals.values()) < float("inf")):
            raise InvalidFile(f"{subject} has no run.")
        return {task: total / runs / 1e6 for task, total in totals.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidFile(f"{subject} is not a trace that Gearline has written.") from error
