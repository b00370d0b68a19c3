"""Losses, and the gradient and the optimisers of `ai.onnx.preview.training`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from gearline.errors import Unsupported
from gearline.graph.core import Node, ShapeError, Value
from gearline.graph.dims import Shape
from gearline.graph.dtypes import F64, I64
from gearline.onnx_io.converters.casts import widened
from gearline.onnx_io.converters.indexing import along_axis, require_nonnegative
from gearline.onnx_io.converters.reductions import softmax_along
from gearline.onnx_io.functions import GRADIENT
from gearline.onnx_io.registry import Context, converts
from gearline.ops.differentiate import gradients, independent
from gearline.ops.movement import replaced
from gearline.ops.random import RandomBits

_TRAINING = GRADIENT[0]
_EPSILON = 9.999999974752427e-07  # 1e-6 as float32, which is the type of ONNX's attributes


@converts("NegativeLogLikelihoodLoss")
def likelihood_loss(
    b: Context,
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    b.choice("reduction", reduction, "none", "sum", "mean")
    if x.rank < 2:
        raise ShapeError(f"the input must have a batch axis and a class axis, but is {x.type}")
    wide, classes = widened(b, x), x.shape[1]
    labels = b.fit(b.cast(labels, I64), replaced(x.shape, 1), "the lengths of the labels and the input")
    ignored = b.constant(False) if ignore_index is None else b.equal(labels, ignore_index)
    labels = b.where(ignored, 0, labels)
    require_nonnegative(b, labels, "a label")
    if weights is None:
        weight = b.full(labels.shape, 1, wide.dtype)
    else:
        weight = b.gather(b.fit(widened(b, weights), [classes], "the number of weights and of classes"), labels, 0)
    chosen = b.squeeze(b.pick(wide, *along_axis(b, x, b.unsqueeze(labels, 1), 1)), 1)
    loss = b.where(ignored, 0, b.mul(b.map("neg", chosen), weight))
    if reduction != "none":
        loss = b.reduce("add", loss, range(labels.rank), keep=False)
    if reduction == "mean":
        loss = b.div(loss, b.reduce("add", b.where(ignored, 0, weight), range(labels.rank), keep=False))
    return b.cast(loss, x.dtype)


@converts("SoftmaxCrossEntropyLoss")
def cross_entropy_loss(
    b: Context,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Value]:
    logs = softmax_along(b, widened(b, scores), 1, log=True)
    loss = likelihood_loss(b, logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return [b.cast(loss, scores.dtype), b.cast(logs, scores.dtype)]


@converts("Gradient", domain=_TRAINING)
def gradient(
    b: Context,
    function: Callable[[Sequence[Value]], list[Value]] | None,
    *inputs: Value,
    xs: Sequence[str],
    y: str,
    zs: Sequence[str] = (),
) -> list[Value | None]:
    """`function` converts the nodes from `xs` and `zs` to `y` again, on the inputs. A pass merges what is repeated.

    If `y` has several elements, their sum is differentiated.
    """
    if function is None:
        raise Unsupported("it must stand in the model's own graph, after any other Gradient that its `y` depends on")
    if len({*xs, *zs}) != len(xs) + len(zs) or len(inputs) != len(xs) + len(zs) or len(b.wanted) > len(xs):
        raise ShapeError(
            f"xs = {list(xs)} and zs = {list(zs)} must be distinct names, one for each of the {len(inputs)} inputs,"
            f" and xs must have one for each of the {len(b.wanted)} outputs"
        )
    start, wanted = len(b.graph.nodes), [i for i in range(len(xs)) if b.wants(i)]
    arguments = [independent(b, x) if i in wanted else x for i, x in enumerate(inputs)]
    (result,) = function(arguments)
    _draw_alike(b.graph.nodes[:start], b.graph.nodes[start:])
    found = dict(zip(wanted, gradients(b, [(result, b.constant(1.0))], [arguments[i] for i in wanted]), strict=True))
    return [found.get(i) for i in range(len(xs))]


def _draw_alike(earlier: Sequence[Node], repeated: Sequence[Node]) -> None:
    """Gives random nodes the keys of those that they repeat, so that a gradient has the dropout of its loss."""
    keys: dict[tuple[str, ...], deque[Shape]] = {}
    for node in earlier:
        if isinstance(node.op, RandomBits):
            keys.setdefault(node.origin, deque()).append(node.op.key)
    for node in repeated:
        if isinstance(node.op, RandomBits) and (own := keys.get(node.origin)):
            node.op = replace(node.op, key=own[0])
            own.rotate(-1)  # a node may draw several tensors


def _optimise(
    b: Context, tensors: Sequence[Value], states: int, decay: float, step: Callable[..., Sequence[Value]]
) -> list[Value]:
    """Applies `step(x, gradient, *state)` to each variable. Inputs and outputs are grouped by role."""
    count, extra = divmod(len(tensors), states + 2)
    if extra or not count:
        raise ShapeError(f"each variable needs {states + 2} tensors, but there are {len(tensors)} in all")
    variables = [tensors[i::count] for i in range(count)]
    results = [step(x, b.add(b.mul(x, decay), gradient), *state) for x, gradient, *state in variables]
    return [value for role in zip(*results, strict=True) for value in role]


@converts("Momentum", domain=_TRAINING)
def momentum(
    b: Context, rate: Value, time: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    b.choice("mode", mode, "standard", "nesterov")

    def step(x: Value, gradient: Value, velocity: Value) -> list[Value]:
        share = b.where(b.less(0, b.scalar(time)), b.constant(beta, x.dtype), 1)
        velocity = b.add(b.mul(velocity, alpha), b.mul(gradient, share))
        direction = velocity if mode == "standard" else b.add(gradient, b.mul(velocity, alpha))
        return [b.sub(x, b.mul(direction, b.cast(b.scalar(rate), x.dtype))), velocity]

    return _optimise(b, tensors, 1, norm_coefficient, step)


def _descend(b: Context, x: Value, rate: Value, direction: Value, squares: Value, epsilon: float) -> Value:
    return b.sub(x, b.div(b.mul(direction, b.cast(rate, x.dtype)), b.add(b.map("sqrt", squares), epsilon)))


@converts("Adagrad", domain=_TRAINING)
def adagrad(
    b: Context,
    rate: Value,
    time: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = _EPSILON,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    rate, time = (b.cast(b.scalar(x), F64) for x in (rate, time))
    decayed = b.div(rate, b.add(b.mul(time, decay_factor), 1))

    def step(x: Value, gradient: Value, squares: Value) -> list[Value]:
        squares = b.add(squares, b.mul(gradient, gradient))
        return [_descend(b, x, decayed, gradient, squares, epsilon), squares]

    return _optimise(b, tensors, 1, norm_coefficient, step)


@converts("Adam", domain=_TRAINING)
def adam(
    b: Context,
    rate: Value,
    time: Value,
    *tensors: Value,
    alpha: float = 0.8999999761581421,
    beta: float = 0.9990000128746033,
    epsilon: float = _EPSILON,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    rate, time = (b.cast(b.scalar(x), F64) for x in (rate, time))
    first, second = (b.sub(1, b.map("pow", decay, time)) for decay in (alpha, beta))
    corrected = b.where(b.less(0, time), b.div(b.mul(rate, b.map("sqrt", second)), first), rate)

    def step(x: Value, gradient: Value, mean: Value, squares: Value) -> list[Value]:
        mean = b.add(b.mul(mean, alpha), b.mul(gradient, 1 - alpha))
        squares = b.add(b.mul(squares, beta), b.mul(b.mul(gradient, gradient), 1 - beta))
        return [b.mul(_descend(b, x, corrected, mean, squares, epsilon), 1 - norm_coefficient_post), mean, squares]

    return _optimise(b, tensors, 2, norm_coefficient, step)
