"""Joins the host calls that a run can begin with, and those that it can end with, around the machine code."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx

from gearline.graph.core import Graph, Node, Value
from gearline.graph.marks import UNMARKED
from gearline.ops.control import Host
from gearline.passes.rewrite import Settings


def gather_host_calls(graph: Graph, settings: Settings) -> None:
    """The look-ups that give inputs their codes stay a call of their own, which the runtime has a quick way for."""
    free = [x for x in graph.nodes if isinstance(x.op, Host) and x.op.role and settings.marks.of(x) is UNMARKED]
    if not free:
        return
    given = {x for x in graph.inputs if x.opaque}
    coding, early, made = [], [], set(given)
    for node in free:
        if _op(node).role == "codes" and given.issuperset(node.inputs):
            coding.append(node)
        elif made.issuperset(node.inputs):
            early.append(node)
            made.update(node.outputs)

    late: list[Node] = []
    needed: set[Value] = set()
    movable = set(free).difference(coding, early)
    for node in reversed(graph.nodes):
        if node in movable and all(y.opaque and y not in needed for y in node.outputs):
            late.append(node)
        else:
            needed.update(node.inputs)
    late.reverse()

    def joined(nodes: Sequence[Node]) -> list[Node]:
        if len(nodes) < 2:
            return list(nodes)
        own = set(nodes)
        read = (x for other in graph.nodes if other not in own for x in other.inputs)
        return [_joined(nodes, {*graph.outputs, *read})]

    moved = {*coding, *early, *late}
    graph.nodes = [*joined(coding), *joined(early), *(x for x in graph.nodes if x not in moved), *joined(late)]


def _op(node: Node) -> Host:
    assert isinstance(node.op, Host)
    return node.op


def _joined(nodes: Sequence[Node], needed: Collection[Value]) -> Node:
    """One call for several. Of their opaque results it gives only those that are `needed`."""
    made = [y for node in nodes for y in node.outputs]
    inner_values = set(made)
    inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in inner_values))
    outputs = [y for y in made if y in needed or not y.opaque]
    names = {value: f"v{number}" for number, value in enumerate((*inputs, *made))}
    whole, opsets, declared = onnx.GraphProto(name="part"), {}, {}
    for number, node in enumerate(nodes):
        model = onnx.ModelProto.FromString(_op(node).model)
        part = model.graph
        opsets.update({opset.domain: opset for opset in model.opset_import})
        renamed = {"": ""} | {
            port.name: names[value]
            for port, value in zip((*part.output, *part.input), (*node.outputs, *node.inputs), strict=True)
        }
        for inner in part.node:
            inner.name = inner.name or f"{inner.op_type}:{next(filter(None, inner.output), '')}"
            for ports in inner.input, inner.output:
                ports[:] = [renamed.get(name, f"{number}/{name}") for name in ports]
        for item in (*part.input, *part.value_info, *part.initializer):
            item.name = renamed.get(item.name, f"{number}/{item.name}")
        declared.update({value.name: value for value in (*part.value_info, *part.input)})
        whole.node.extend(part.node)
        whole.initializer.extend(part.initializer)
    whole.input.extend(declared.pop(names[x]) for x in inputs)
    whole.value_info.extend(declared.values())
    whole.output.extend(onnx.ValueInfoProto(name=names[y]) for y in outputs)
    stored = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=opsets.values(), graph=whole).SerializeToString()
    binds = tuple(symbol for node in nodes for symbol in _op(node).binds)
    op = Host(tuple(y.type for y in outputs), binds, "reference", stored, role="plain")
    node = Node(op, inputs, outputs, tuple(dict.fromkeys(name for node in nodes for name in node.origin)))
    for y in outputs:
        y.producer = node
    return node
