"""Grows a loop's carried value in place if each round only appends to it, so that a round costs only what it adds."""

from __future__ import annotations

from dataclasses import replace

from gearline.graph import dims
from gearline.graph.core import Graph
from gearline.ops.build import GraphBuilder
from gearline.ops.control import Loop
from gearline.ops.movement import Concat, joined_parts
from gearline.passes.rewrite import Settings, dead_code


def loop_appends(graph: Graph, settings: Settings) -> None:
    for node in graph.nodes:
        if not isinstance(loop := node.op, Loop):
            continue
        body, appended = loop.body, []
        for position, (old, new) in enumerate(zip(body.inputs[: loop.carried], body.outputs, strict=False)):
            if new.producer is None or not isinstance(join := new.producer.op, Concat):
                continue
            first, *rest = joined_parts(new, join.axis)
            if first is old and rest and dims.product(old.shape[: join.axis]) == 1:
                b = GraphBuilder(body)
                b.origin = new.producer.origin
                body.outputs[position] = b.concat(rest, join.axis)
                appended.append((position, join.axis))
        if appended:
            node.op = replace(loop, appended=tuple(appended))
            dead_code(body)
