"""Undoes what exporters do to weights for the sake of inference, so that each initializer is one parameter again.

No change here alters what the model computes.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx
from onnx import helper

from gearline.graph.dtypes import Array
from gearline.onnx_io.functions import copied, opsets_of, without_functions
from gearline.onnx_io.order import defined_in, needed_nodes, node_name, unused_name, walk
from gearline.onnx_io.source import Source
from gearline.train.protos import STATISTICS, editable_copy, is_a, remove, used_in


def flattened(source: Source) -> Source:
    """A copy of the model without functions, whose nodes are in order."""
    source = editable_copy(source)
    model, graph = source.model, source.model.graph
    given = {x.name for x in (*graph.input, *graph.initializer, *(x.values for x in graph.sparse_initializer))}
    nodes = [copied(node) for node in needed_nodes(without_functions(model), [y.name for y in graph.output], given)]
    known = opsets_of(model)
    inner = {domain: version for f in model.functions for domain, version in opsets_of(f).items()}
    model.opset_import.extend(helper.make_opsetid(*item) for item in inner.items() if item[0] not in known)
    del graph.node[:], model.functions[:]
    graph.node.extend(nodes)
    model.ir_version = max(model.ir_version, 4)  # older versions list each initializer as an input too
    return source


def untangled(source: Source) -> Source:
    """A flattened copy of the model, in which each initializer is one parameter, and no input."""
    source = flattened(source)
    model, graph = source.model, source.model.graph
    _constants_to_initializers(graph)
    if model.producer_name == "pytorch":
        _undo_aliases(graph)
    _give_own_copies(source, uniform=model.producer_name == "pytorch")
    _tie_transposes(source)
    constants = {x.name for x in graph.initializer}
    used = used_in(graph)
    remove(graph.input, lambda x: x.name in constants)
    remove(graph.initializer, lambda x: x.name not in used)
    return source


def _add_initializer(graph: onnx.GraphProto, tensor: onnx.TensorProto, name: str) -> None:
    graph.initializer.append(tensor)
    graph.initializer[-1].name = name


def _is_table(tensor: onnx.TensorProto) -> bool:
    """Whether a tensor may be a weight at all: it has floats, and is no scalar."""
    return bool(tensor.dims) and tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def _constants_to_initializers(graph: onnx.GraphProto) -> None:
    """Turns Constant nodes into initializers, if the exporter wrote all the weights as such nodes."""
    if any(map(_is_table, graph.initializer)):
        return

    def is_weight(node: onnx.NodeProto) -> bool:
        return is_a(node, "Constant") and len(node.attribute) == 1 and _is_table(node.attribute[0].t)

    for node in filter(is_weight, graph.node):
        _add_initializer(graph, node.attribute[0].t, node.output[0])
    remove(graph.node, is_weight)


def _embeddings(graph: onnx.GraphProto) -> set[str]:
    return {node.input[0] for node in walk(graph.node) if is_a(node, "Gather") and node.input}


def _undo_aliases(graph: onnx.GraphProto) -> None:
    """Gives each parameter its own tensor where PyTorch wrote an Identity of an equal one.

    Layers that have not been trained yet are often equal. Only an embedding is taken to be shared on purpose.
    """
    embeddings = _embeddings(graph)
    tensors = {x.name: x for x in graph.initializer if _is_table(x) and x.name not in embeddings}

    def is_alias(node: onnx.NodeProto) -> bool:
        return is_a(node, "Identity") and len(node.input) == 1 and node.input[0] in tensors

    for node in filter(is_alias, graph.node):
        _add_initializer(graph, tensors[node.input[0]], node.output[0])
    remove(graph.node, is_alias)


def _is_uniform(x: Array) -> bool:
    return bool(x.size) and x.flat[0] == x.flat[-1] and bool((x == x.flat[0]).all())


def _give_own_copies(source: Source, *, uniform: bool) -> None:
    """Unshares running statistics; with `uniform`, also the ones and zeros that fresh layers start with."""
    graph = source.model.graph
    tensors, taken = {x.name: x for x in graph.initializer if _is_table(x)}, defined_in(graph)
    readers: defaultdict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
    for node in graph.node:
        for position, name in enumerate(node.input):
            readers[name].append((node, position))
    for name, tensor in tensors.items():
        if len(readers[name]) > 1:
            apart = uniform and _is_uniform(source.array(tensor))
            wanting = [(n, i) for n, i in readers[name] if apart or (is_a(n, "BatchNormalization") and i in STATISTICS)]
            for node, position in wanting[len(wanting) == len(readers[name]) :]:
                node.input[position] = unused_name(f"{node_name(node)}.{position}", taken)
                _add_initializer(graph, tensor, node.input[position])


def _tie_transposes(source: Source) -> None:
    """Ties a language model's head to its embedding again, where the exporter stored a transposed copy."""
    graph = source.model.graph
    matrices = {x.name: x for x in graph.initializer if _is_table(x) and len(x.dims) == 2}
    embeddings = sorted(_embeddings(graph) & matrices.keys())
    heads = {name for node in graph.node if is_a(node, "MatMul") for name in node.input[1:]}
    for head in sorted(heads.intersection(matrices).difference(embeddings)):
        for table in embeddings:
            if list(matrices[head].dims) == list(matrices[table].dims)[::-1]:
                values = source.array(matrices[table])
                if not _is_uniform(values) and np.array_equal(source.array(matrices[head]), values.T):
                    graph.node.insert(0, helper.make_node("Transpose", [table], [head], f"{head} (tied)", perm=[1, 0]))
                    remove(graph.initializer, lambda x, head=head: x.name == head)
                    break
