"""Losses. Each is a sum and the number of its terms, so that ranks with unequal batches still get the true mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx

from gearline.errors import InvalidOption
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.graph.dtypes import I64, DType
from gearline.ops.build import GraphBuilder
from gearline.ops.check import Checked
from gearline.ops.cross_entropy import CrossEntropy
from gearline.ops.reduce import Softmax
from gearline.validation import unknown_in_option

LABELS = "labels"
IGNORED = -100  # as in PyTorch

Loss = Callable[[GraphBuilder, Value], tuple[Value, Value]]


def _labels(b: GraphBuilder, dtype: DType, shape: Sequence[Dim]) -> Value:
    """Adds the labels' input. A length that is not one of another input gets a name, and is checked by a guard."""
    if any(x.name == LABELS for x in b.graph.inputs):
        raise InvalidOption(f"The model has an input {LABELS!r} of its own. Name the value that is its loss as `loss`.")
    known = {length for x in b.graph.inputs for length in x.shape}
    lengths = (n if isinstance(n, int) or n in known else Symbol(f"{LABELS}_{i}").dim for i, n in enumerate(shape))
    b.graph.inputs.append(labels := Value(Type(dtype, tuple(lengths)), LABELS))
    return b.fit(labels, shape, "the lengths of the labels and the output")


def _total(b: GraphBuilder, x: Value) -> Value:
    return b.reduce("add", x, range(x.rank), keep=False)


def cross_entropy(b: GraphBuilder, scores: Value) -> tuple[Value, Value]:
    if (made := scores.made_by(Softmax)) and not made[0].log:  # probabilities: the loss takes the softmax's place
        (scores,) = made[1]
    if not scores.rank or scores.shape[-1] == 1:
        raise InvalidOption(
            f"cross_entropy needs two or more classes on the output's last axis, but it is {scores.type}."
        )
    classes, labels = scores.shape[-1], _labels(b, I64, scores.shape[:-1])
    ignored = b.equal(labels, IGNORED)
    valid = b.map("or", ignored, b.map("and", b.less(-1, labels), b.less(labels, classes)))
    labels = b.emit(Checked(("the label ", None, " is out of range for ", classes, " classes")), labels, valid)
    terms = b.squeeze(b.emit(CrossEntropy(), scores, b.unsqueeze(b.map("max", labels, 0), -1)), -1)
    counts = b.less(-1, labels)  # choosing by this shows `pack_tokens` that ignored positions are not needed
    return _total(b, b.where(counts, terms, 0)), _total(b, b.cast(counts, scores.dtype))


def mean_squared_error(b: GraphBuilder, y: Value) -> tuple[Value, Value]:
    error = b.sub(y, _labels(b, y.dtype, y.shape))
    return _total(b, b.mul(error, error)), b.value(y.size, y.dtype)


def in_graph(b: GraphBuilder, y: Value) -> tuple[Value, Value]:
    return _total(b, y), b.value(y.size, y.dtype)


LOSSES: dict[str, Loss] = {"cross_entropy": cross_entropy, "mse": mean_squared_error}


def choose_loss(graph: onnx.GraphProto, loss: object, output: object) -> tuple[str, Loss]:
    """The value that the loss reads, and what it makes of that."""
    values = [name for node in graph.node for name in node.output if name]
    if isinstance(loss, str) and loss in LOSSES:
        name = str(output) if output is not None else next((y.name for y in graph.output), "")
        if name not in values:
            raise unknown_in_option("output", name, values)
        return name, LOSSES[loss]
    if not isinstance(loss, str) or loss not in values:
        outputs = [y.name for y in graph.output]
        raise InvalidOption(
            f"loss must be one of {list(LOSSES)}, or a value of the graph such as {outputs}, not {loss!r}."
        )
    if output is not None:
        raise InvalidOption(f"The loss {loss!r} is in the graph, so there is no `output` to compare with labels.")
    return loss, in_graph
