"""`gearline inspect`."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gearline.cli.flags import AnyModel, CompileFlags, Json, with_groups
from gearline.cli.models import is_compiled, open_program
from gearline.cli.output import say, shape_text, show_json, show_table, size_text
from gearline.cli.reports import ReportFlags
from gearline.errors import InvalidFile, InvalidInput, InvalidOption, OutOfMemory

if TYPE_CHECKING:
    from gearline.api.info import ValueInfo
    from gearline.api.model import Model
    from gearline.images import Image


@with_groups
def inspect(
    source: AnyModel,
    flags: CompileFlags,
    reports: ReportFlags,
    verify: Annotated[bool, typer.Option("--verify", help="Check a .gear file's weights against their sum.")] = False,
    tasks: Annotated[bool, typer.Option("--tasks", help="List each task with its nodes.")] = False,
    as_json: Json = False,
) -> None:
    """Describe a compiled model, also one for another processor. An ONNX model is compiled first.

    Example: gearline inspect model.gear --verify
    """
    from gearline.api.model import Model
    from gearline.program import file

    with reports.listening(source, flags) as missed:
        if verify:
            if not is_compiled(source):
                raise InvalidOption(f"--verify checks a .gear file, and {source} is not one.")
            file.verify(source, flags.key)
        model = Model(open_program(source, flags, mmap=True))
    reports.write(model, missed)
    report = _describe(model) | {"verified": verify}
    if reports.why:
        report["missed_fusions"] = [vars(each) for each in missed]
    if as_json:
        show_json(report)
    else:
        _show(report, tasks)
        if reports.why:
            say()
            for line in [*map(str, missed)] or ["No fusion was missed."]:
                say(line)


def _describe(model: Model) -> dict[str, Any]:
    from gearline.program.abi import LONGEST_AXIS
    from gearline.runtime.image import check_processor

    program, info, gears = model.program, model.info, model.program.gears
    obstacle = arena = None
    try:
        check_processor(program)
    except InvalidFile as error:
        obstacle = str(error)
    # A file's code is needed for this sum. It has no answer while a dim is unbounded.
    with suppress(InvalidFile, InvalidInput, OutOfMemory):
        arena = info.arena_bytes()

    shapes = [x.shape or () for x in model.inputs] + [x.shape for x in program.state.variables]

    def size(x: ValueInfo) -> dict[str, Any]:
        return {"shape": x.shape, "bytes": x.nbytes}

    def value(x: ValueInfo) -> dict[str, Any]:
        kind = x.onnx_type if x.dtype is None else x.dtype.name
        return {"name": x.name, "type": kind, "layout": x.layout, **size(x), "gears": list(map(size, x.gears))}

    return {
        "target": program.target,
        "system": program.system,
        "features": program.features,
        "cannot_run_here": obstacle,
        "inputs": [value(x) | {"has_default": x.name in program.defaults} for x in model.inputs],
        "outputs": list(map(value, model.outputs)),
        "variables": [{"name": x.name, "type": x.dtype, "shape": x.shape} for x in program.state.variables],
        "dims": {
            dim: [low, high if high < LONGEST_AXIS else None]
            for dim, (low, high) in (program.ranges | dict(gears.general)).items()
            if any(dim in shape for shape in shapes) and (dim in gears.general or dim not in dict(*info.gears[:1]))
        },
        "gears": info.gears,
        "precision": {"products": info.precision, "weights": info.weights, "kept": info.kept},
        "streams": {"count": info.streams, "events": info.events, "stages": info.stages},
        "preprocess": {name: _image_fields(image) for name, image in model.preprocess.items()},
        "source_bytes": program.origin.source_size,
        "engines": info.engines,
        "host_nodes": info.host_nodes,
        "registered": [{"operator": name, "plugin": program.plugins.get(name)} for name in program.registered],
        "deferred_nodes": [node for call in program.host_calls if call.mode == "specialise" for node in call.nodes],
        "weight_bytes": info.weight_bytes,
        "code_bytes": len(program.image.code),
        "arena_bytes": arena,
        "metadata": model.metadata,
        "tasks": [{"kind": task.kind, "kernel": task.kernel, "nodes": task.nodes} for task in info.tasks],
    }


def _image_fields(image: Image) -> dict[str, Any]:
    """An `Image`'s fields for JSON, which has no infinity: a `std` that is infinite becomes text."""
    fields: dict[str, Any] = json.loads(json.dumps(vars(image)), parse_constant=str)
    return fields


def _image_text(fields: dict[str, Any]) -> str:
    """The format, and the fields that differ from their defaults."""
    from gearline.images import Image

    usual = _image_fields(Image(format=fields["format"]))
    return ", ".join([fields["format"], *(f"{name}={x}" for name, x in fields.items() if x != usual[name])])


def _size_cells(value: dict[str, Any]) -> dict[str, str]:
    size = value.get("bytes")
    return {"shape": shape_text(value["shape"]), "bytes": "" if size is None else f"{size:,}"}


def _show(report: dict[str, Any], list_tasks: bool) -> None:
    from gearline.program.gears import binding_text

    precision = report["precision"]
    kinds = Counter(task["kind"] for task in report["tasks"])
    bounds = [
        f"{dim} from {low}" + ("" if high is None else f" to {high}") for dim, (low, high) in report["dims"].items()
    ]
    unknown = "unknown on this processor" if report["cannot_run_here"] else "depends on the dims"
    facts = {
        "target": report["target"] + (f". {report['cannot_run_here']}" if report["cannot_run_here"] else ""),
        "system": report["system"],
        "instructions": ", ".join(report["features"]),
        "engines": ", ".join(report["engines"]),
        "tasks": ", ".join([f"{kinds.total()} in all", *(f"{count} {kind}" for kind, count in kinds.most_common())]),
        "code": f"{size_text(report['code_bytes'])}, {len({task['kernel'] for task in report['tasks']})} kernels",
        "weights": size_text(report["weight_bytes"]) + (", verified" if report["verified"] else ""),
        "work memory": unknown if report["arena_bytes"] is None else size_text(report["arena_bytes"]),
        "dims": ", ".join(bounds),
        "gears": "; ".join(map(binding_text, report["gears"])),
        "precision": precision["products"]
        + (f", weights in {precision['weights']}" if precision["weights"] else "")
        + (f", except {', '.join(precision['kept'])}" if precision["kept"] else ""),
        "streams": "{count}; events: {events}; stages: {stages}".format(**report["streams"]),
        "preprocessing": "; ".join(f"{name}: {_image_text(fields)}" for name, fields in report["preprocess"].items()),
        "source": report["source_bytes"] and f"{size_text(report['source_bytes'])}, for other processors",
        "run in Python": ", ".join(report["host_nodes"]) or "no nodes",
        "must register": ", ".join(
            x["operator"] + (f" (plug-in {x['plugin']})" if x["plugin"] else "") for x in report["registered"]
        ),
        "compiled later": ", ".join(report["deferred_nodes"]),
        "metadata": ", ".join(report["metadata"]),
    }
    for label, text in facts.items():
        if text:
            say(f"{label:<16}{text}")
    say()
    values = [
        {
            "role": role + (" with a default" if value.get("has_default") else ""),
            "name": value["name"],
            "type": value["type"],
            "layout": value.get("layout") or "",
            **_size_cells(value),
        }
        for role in ("input", "output", "variable")
        for value in report[f"{role}s"]
    ]
    show_table(values, left=["role", "name", "type", "layout", "shape"])
    if report["gears"]:
        say()
        geared = [
            {"gear": binding_text(gear), "name": value["name"], **_size_cells(value["gears"][number])}
            for number, gear in enumerate(report["gears"])
            for value in report["inputs"] + report["outputs"]
        ]
        show_table(geared, left=["gear", "name", "shape"])
    if list_tasks:
        say()
        rows = [{"task": n, "kind": t["kind"], "nodes": ", ".join(t["nodes"])} for n, t in enumerate(report["tasks"])]
        show_table(rows, left=["kind", "nodes"])
