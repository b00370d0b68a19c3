"""Gives the collectives of each parallel group a *lane*: a queue whose work may overlap that of other lanes."""

from __future__ import annotations

from dataclasses import replace

import onnx

from gearline.graph.core import Graph
from gearline.graph.marks import Marks
from gearline.ops.control import Host

LANES = 9  # the first is for those in no group


def assign_lanes(graph: Graph, marks: Marks) -> None:
    """Adds the attribute `lane` to the first call of each host operator that overlaps and is in a group.

    Lanes follow the labels' alphabetical order, on which ranks agree whatever the order of their nodes.
    """
    calls = [(node, node.op) for part in graph.walk() for node in part.nodes if isinstance(node.op, Host)]
    awaited = {node.origin for node, op in calls if op.waits}
    starts = [
        (node, op, label)
        for node, op in calls
        if node.origin in awaited and not node.outputs and (label := marks.of(node).group) is not None
    ]
    labels = sorted({label for *_, label in starts})
    for node, op, label in starts:
        model = onnx.ModelProto.FromString(op.model)
        model.graph.node[-1].attribute.append(onnx.helper.make_attribute("lane", 1 + labels.index(label) % (LANES - 1)))
        node.op = replace(op, model=model.SerializeToString())
