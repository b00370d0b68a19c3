"""The two forms of a model: for training, and for inference. They differ in dropout and batch normalisation."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from gearline.errors import Unsupported
from gearline.graph import dims
from gearline.graph.core import Value
from gearline.onnx_io.converters.norms import batch_norm
from gearline.onnx_io.converters.random import dropout
from gearline.onnx_io.order import defined_in, node_name, reads, unused_name, walk
from gearline.onnx_io.registry import Context, converts
from gearline.onnx_io.source import Source
from gearline.train.protos import editable_copy, is_a, needed_by, remove, used_in

# Older opsets cannot say "training", so such nodes move to a domain that has the meaning of a newer one.
TRAINING, OPSET = "gearline.training", 15
STOP_GRADIENT = "StopGradient"  # an operator of that domain


@dataclass(frozen=True)
class Statistic:
    """A running mean or variance, which moves towards that of each batch."""

    name: str
    of_batch: str
    momentum: float
    node: str


@converts("Dropout", domain=TRAINING)
def _dropout(b: Context, x: Value, given: Value | None = None, *, ratio: float = 0.5) -> list[Value | None]:
    return dropout(b, x, given or b.constant(ratio), b.constant(True))


@converts("BatchNormalization", domain=TRAINING)
def _batch_norm(b: Context, x: Value, *parameters: Value, **attributes: float) -> list[Value]:
    """Gives the result, and the batch's mean and unbiased variance."""
    y, _, _, mean, variance = batch_norm(b, x, *parameters, **attributes, training_mode=1)  # type: ignore[arg-type]
    count = x.size // dims.maximum(mean.size, 1)
    return [y, mean, b.div(b.mul(variance, count), dims.maximum(count - 1, 1))]


@converts(STOP_GRADIENT, domain=TRAINING)
def _stop_gradient(b: Context, x: Value) -> Value:
    """Gives `x` by way of integers, which carry no gradient."""
    return b.bitcast(b.bitcast(x, np.dtype(f"u{x.dtype.itemsize}")), x.dtype)


def with_gradient(graph: onnx.GraphProto, result: str) -> set[str]:
    """The names that a gradient of `result` reaches. The graph's nodes are in order."""
    reached = {result}
    for node in reversed(graph.node):
        if not reached.isdisjoint(node.output) and (node.domain, node.op_type) != (TRAINING, STOP_GRADIENT):
            reached.update(reads(node))
    return reached


def for_inference(source: Source) -> None:
    """Turns off dropout and batch statistics, in place."""
    graph = source.model.graph
    fed = {x.name for x in graph.input}
    for node in walk(graph.node):
        if is_a(node, "Dropout") and fed.isdisjoint(node.input[2:]):  # a mode that is fed stays the user's to choose
            del node.input[2:]
    used = used_in(graph)
    for node in graph.node:
        if is_a(node, "BatchNormalization"):
            if not used.isdisjoint(node.output[1:]):
                raise Unsupported(
                    f"The model reads the statistics that node {node_name(node)!r} gives, but a trainer keeps those "
                    "itself. Export the model for inference."
                )
            del node.output[1:]
            remove(node.attribute, lambda attribute: attribute.name == "training_mode")


def with_variables(source: Source, names: Collection[str]) -> Source:
    """A copy of the model in which these initializers are inputs."""
    source = editable_copy(source)
    graph = source.model.graph
    graph.input.extend(
        helper.make_tensor_value_info(x.name, x.data_type, list(x.dims)) for x in graph.initializer if x.name in names
    )
    remove(graph.initializer, lambda x: x.name in names)
    return source


def for_training(
    source: Source, results: Sequence[str], held: Collection[str], *, drop: bool, batch_statistics: bool
) -> tuple[Source, Sequence[Statistic]]:
    """A copy of the model with only what `results` need. Its outputs are those, and then the batch's statistics.

    The loss reads the first result. Nodes that only the others need stay as they are for inference.
    """
    source = editable_copy(source)
    graph, statistics = source.model.graph, list[Statistic]()
    taken, constants = defined_in(graph), {x.name for x in graph.initializer}.difference(held)
    needed, for_loss = needed_by(graph, results), needed_by(graph, results[:1])
    remove(graph.node, lambda node: needed.isdisjoint(node.output))
    remove(graph.initializer, lambda x: x.name not in needed)
    trained = [node for node in graph.node if not for_loss.isdisjoint(node.output)]
    for node in walk(trained) if drop else ():
        if is_a(node, "Dropout") and len(node.input) < 3:
            node.domain = TRAINING
            remove(node.attribute, lambda attribute: attribute.name != "ratio")  # a seed would repeat one mask
    for node in trained if batch_statistics else ():
        if is_a(node, "BatchNormalization") and len(node.input) == 5 and constants.issuperset(node.input[3:]):
            momentum = next((attribute.f for attribute in node.attribute if attribute.name == "momentum"), 0.9)
            node.domain = TRAINING
            for name in node.input[3:]:
                statistics.append(Statistic(name, unused_name(f"{name} (batch)", taken), momentum, node_name(node)))
                node.output.append(statistics[-1].of_batch)
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*results, *(x.of_batch for x in statistics)))
    remove(source.model.opset_import, lambda opset: opset.domain == TRAINING)
    source.model.opset_import.append(helper.make_opsetid(TRAINING, OPSET))
    return source, statistics
