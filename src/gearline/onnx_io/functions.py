"""Puts nodes in the place of others: the bodies of functions, and the branch of an `If` that is known to run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableSequence, Sequence

import onnx
from onnx import helper
from onnx.defs import OpSchema

from gearline.errors import Unsupported
from gearline.onnx_io.order import MAX_NESTING, defined_in, domain_of, needed_nodes, node_name, reads, subgraphs, walk
from gearline.onnx_io.schemas import BadNode

_Key = tuple[str, str, str]

GRADIENT = "ai.onnx.preview.training", "Gradient"


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def without_functions(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The graph's nodes, with each call of a local function replaced by its body, in subgraphs too."""
    functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}

    def expand(nodes: Iterable[onnx.NodeProto], active: tuple[_Key, ...], depth: int) -> list[onnx.NodeProto]:
        flat = []
        for node in nodes:
            key = domain_of(node), node.op_type, node.overload
            if key in active:
                raise BadNode(
                    node, f"functions may not be recursive, but {[name for _, name, _ in (*active, key)]} are"
                )
            if depth > MAX_NESTING:
                raise Unsupported(
                    f"Node {node_name(node)!r} nests functions and subgraphs over {MAX_NESTING} deep.",
                    node=node_name(node),
                    limit=MAX_NESTING,
                )
            if key in functions:
                flat += expand(instantiate(functions[key], node, strict=True), (*active, key), depth + 1)
                continue
            flat.append(copied(node) if any(subgraphs(node)) else node)
            for graph in subgraphs(flat[-1]):
                inner = [copied(each) for each in expand(graph.node, active, depth + 1)]
                del graph.node[:]
                graph.node.extend(inner)
        return flat

    nodes = expand(model.graph.node, (), 0) if functions else list(model.graph.node)
    for position, node in enumerate(nodes):
        if node.op_type == GRADIENT[1] and node.domain == GRADIENT[0] and not any(subgraphs(node)):
            nodes[position] = _with_subgraph(node, nodes)
    return nodes


def _with_subgraph(gradient: onnx.NodeProto, nodes: Sequence[onnx.NodeProto]) -> onnx.NodeProto:
    """A Gradient only names the part of the graph that it differentiates. With a copy of it, it can stand alone."""

    def text(name: bytes) -> str:
        return name.decode(errors="replace")

    given = {attribute.name: attribute for attribute in gradient.attribute}
    if "y" not in given or not given["y"].s:  # its schema will refuse it
        return gradient
    y, inputs = text(given["y"].s), [text(name) for key in ("xs", "zs") if key in given for name in given[key].strings]
    others = [node for node in nodes if node is not gradient]
    for position, node in enumerate(others):
        if not set(node.output).isdisjoint(inputs):  # the path ends here, but the node's other outputs may be on it
            others[position] = copied(node)
            others[position].name = node_name(node)
            _rename_all(others[position].output, lambda name: f"{name}::replaced" if name in inputs else name)
    body = needed_nodes(others, [y], {y, *(name for node in others for name in reads(node))})
    takes, gives = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, [y]))
    result = copied(gradient)
    result.attribute.append(helper.make_attribute("__function", helper.make_graph(body, "function", takes, gives)))
    return result


def standard_body(
    schema: OpSchema, opset: int, node: onnx.NodeProto, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto | None:
    """ONNX's own definition of the node in terms of other operators, if it has one for inputs of these types."""
    dependent = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions = sorted({*schema.function_opset_versions, *dependent})  # type: ignore[attr-defined]
    if not versions:
        return None
    version = max((version for version in versions if version <= opset), default=versions[0])
    if version in dependent:
        serialised = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), [type_.SerializeToString() for type_ in types]
        )
    else:
        serialised = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    body = onnx.FunctionProto.FromString(serialised)
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return body if body.node else None


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto, *, strict: bool = False) -> list[onnx.NodeProto]:
    """The function's nodes on the call's values, with its attributes and its name. `strict` checks the call."""
    given = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
    if strict:
        for what, have, most in (("inputs", call.input, function.input), ("outputs", call.output, function.output)):
            if len(have) > len(most):
                raise BadNode(call, f"the function has {len(most)} {what}, but the node has {len(have)}")
        if unknown := set(given) - {*function.attribute, *(a.name for a in function.attribute_proto)}:
            raise BadNode(call, f"the function has no attribute {min(unknown)!r}")
    names = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    nodes = _in_place_of(call, [copied(node) for node in function.node], function.output, names, None)
    for node in list(walk(nodes)):  # listed first: a graph that the caller passes is not the function's to change
        node.name = node_name(call)
        for position, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                del node.attribute[position]
    return nodes


def splice(graph: onnx.GraphProto, owner: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Nodes that give `owner`'s outputs the values of a subgraph without inputs."""
    name = node_name(owner)
    nodes = [helper.make_node("Constant", [], [t.name], name, value=t) for t in graph.initializer]
    nodes += [helper.make_node("Constant", [], [t.values.name], name, sparse_value=t) for t in graph.sparse_initializer]
    nodes += map(copied, graph.node)
    for node in walk(nodes):
        node.name = node_name(node)  # that of a node without one comes from its output, which is about to change
    return _in_place_of(owner, nodes, [value.name for value in graph.output], {}, defined_in(graph))


def copied(node: onnx.NodeProto) -> onnx.NodeProto:
    twin = onnx.NodeProto()
    twin.CopyFrom(node)
    return twin


def _in_place_of(
    owner: onnx.NodeProto,
    nodes: list[onnx.NodeProto],
    outputs: Sequence[str],
    inputs: Mapping[str, str],
    local: set[str] | None,
) -> list[onnx.NodeProto]:
    """Renames the values in `local`, or all, so that they clash with none around `owner` and end in its outputs."""
    prefix = f"{next(filter(None, owner.output), node_name(owner))}::"  # unique, since each value is written once
    written = {name for node in nodes for name in node.output}
    names = {"": "", **inputs}
    for inner, outer in zip(outputs, owner.output, strict=False):
        if outer and inner in written:
            names.setdefault(inner, outer)

    def rename(name: str) -> str:
        return names.get(name, prefix + name if local is None or name in local else name)

    for node in walk(nodes):
        _rename_all(node.input, rename)
        _rename_all(node.output, rename)
        for graph in subgraphs(node):
            sparse = (tensor.values for tensor in graph.sparse_initializer)
            for value in (*graph.input, *graph.output, *graph.initializer, *sparse):
                value.name = rename(value.name)
    pairs = [(rename(inner), outer) for inner, outer in zip(outputs, owner.output, strict=False)]
    return nodes + [helper.make_node("Identity", [x], [y], node_name(owner)) for x, y in pairs if y and x != y]


def _rename_all(names: MutableSequence[str], rename: Callable[[str], str]) -> None:
    names[:] = [rename(name) for name in names]
