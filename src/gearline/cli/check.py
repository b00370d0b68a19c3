"""`gearline check`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import gearline
from gearline.cli.flags import GraphFlags, Json, OnnxModel, with_groups
from gearline.cli.models import refuse_compiled
from gearline.cli.output import notice, progress, say, show_json, show_table
from gearline.cli.overwriting import refuse_to_overwrite
from gearline.errors import InvalidFile

if TYPE_CHECKING:
    from gearline.api.check import Report
    from gearline.onnx_io.placement import Placement


@with_groups
def check(
    source: OnnxModel,
    flags: GraphFlags,
    every_node: Annotated[bool, typer.Option("--all", help="List every node, not only the exceptions.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the model with inferred shapes.")] = None,
    as_json: Json = False,
) -> None:
    """Say which engine runs each node, or why none can. The exit status is 1 if any node is blocked.

    Example: gearline check model.onnx --engines native
    """
    refuse_compiled(source, ", or use `gearline inspect`")
    refuse_to_overwrite([output], source, flags.plugin or ())
    with progress("Checking"):
        report = gearline.check(source, **flags.options())
    if output:
        _write(report, output)
    if as_json:
        show_json(report.to_dict())
    else:
        _show(report, every_node)
    if not report.ok:
        raise typer.Exit(1)


def _engine(node: Placement) -> str:
    return (node.engine or "blocked") + (", compiled on first use" if node.deferred and node.engine else "")


def _show(report: Report, every_node: bool) -> None:
    counts = Counter((node.op_type, _engine(node)) for node in report.nodes)
    totals = [{"operator": op, "nodes": count, "engine": engine} for (op, engine), count in sorted(counts.items())]
    show_table(totals, left=["operator", "engine"])
    placed = [node for node in report.nodes if node.engine and (every_node or _engine(node) != "native")]
    if listed := [*placed, *report.blockers]:
        say()
        rows = [{"node": n.name, "operator": n.op_type, "engine": _engine(n), "reason": n.reason} for n in listed]
        show_table(rows, left=rows[0].keys())
    engines = Counter(node.engine for node in report.nodes)
    say()
    say(f"Nodes: {engines['native']} native, {engines['host']} on the host, {engines[None]} blocked.")


def _write(report: Report, path: Path) -> None:
    from gearline.onnx_io.saving import data_path, save_model

    model = report.with_shapes()
    if (data := data_path(model, path)) and data.exists():  # it may belong to another model
        raise InvalidFile(f"The weights would go to {data}, which exists. Remove it, or give another path with -o.")
    save_model(model, path)
    notice(f"Wrote {path}.")
