"""RNN, GRU and LSTM. All inputs are projected in one product, and a loop for each direction does the rest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64
from gearline.onnx_io.converters.operands import check_rank, part, shaped, stack, swap_last, wide_floats
from gearline.onnx_io.converters.quantisation import MICROSOFT, dynamic_quantize_matmul
from gearline.onnx_io.registry import Context, converts, passes_on
from gearline.onnx_io.subgraphs import Round, loop
from gearline.ops.movement import reversed_along
from gearline.ops.reduce import Softmax

Unary: TypeAlias = Callable[[Context, Value], Value]

# Each function, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda b, x: b.map("max", x, 0), ()),
    "tanh": (lambda b, x: b.map("tanh", x), ()),
    "sigmoid": (lambda b, x: b.map("sigmoid", x), ()),
    "affine": (lambda b, x, alpha, beta: b.add(b.mul(x, alpha), beta), (1, 0)),
    "leakyrelu": (lambda b, x, alpha: b.where(b.less(x, 0), b.mul(x, alpha), x), (0.01,)),
    "thresholdedrelu": (lambda b, x, alpha: b.where(b.less(x, alpha), 0, x), (1,)),
    "scaledtanh": (lambda b, x, alpha, beta: b.mul(b.map("tanh", b.mul(x, beta)), alpha), (1, 1)),
    "hardsigmoid": (lambda b, x, alpha, beta: b.clip(b.add(b.mul(x, alpha), beta), 0, 1), (0.2, 0.5)),
    "elu": (lambda b, x, alpha: b.where(b.less(x, 0), b.mul(b.map("expm1", x), alpha), x), (1,)),
    "softsign": (lambda b, x: b.div(x, b.add(b.map("abs", x), 1)), ()),
    "softplus": (
        lambda b, x: b.add(b.map("max", x, 0), b.map("log1p", b.map("exp", b.map("neg", b.map("abs", x))))),
        (),
    ),
}


@dataclass(frozen=True)
class _Weights:
    """`[directions, inputs, gates * hidden]`. With a scale they are bytes, and their operand is quantised too."""

    matrices: Value
    scale: Value | None = None
    zero: Value | None = None

    def product(self, b: Context, direction: int, columns: tuple[Dim, Dim] | None = None) -> Unary:
        """Multiplies by one direction's matrix, or by the start and count of its `columns`."""
        matrix = part(b, self.matrices, 0, direction)
        if self.scale is None or self.zero is None:
            matrix = wide_floats(b, b.slice(matrix, 1, *columns) if columns else matrix)
            return lambda b, x: b.matmul(x, matrix)
        scale, zero = part(b, self.scale, 0, direction), part(b, self.zero, 0, direction)
        return lambda b, x: dynamic_quantize_matmul(b, x, matrix, scale, zero)


@dataclass(frozen=True)
class _Direction:
    index: int
    hidden: Dim
    recurrence: _Weights
    biases: tuple[Value, Value]  # of the input and of the recurrence
    unclipped: Sequence[Unary]  # the activations
    clip: float | None

    @property
    def activations(self) -> Sequence[Unary]:
        if (bound := self.clip) is None:
            return self.unclipped
        return [functools.partial(_clipped, f, bound) for f in self.unclipped]


def _clipped(activation: Unary, bound: float, b: Context, x: Value) -> Value:
    return activation(b, b.clip(x, -bound, bound))


# A cell is made outside the loop. It gives the bias of the projected input, and the step from that input and the
# states to the next states, the first of which is the output.
Step: TypeAlias = Callable[[Context, Value, list[Value]], list[Value]]
Cell: TypeAlias = Callable[[Context, _Direction], tuple[Value, Step]]


def _plain_cell(b: Context, d: _Direction) -> tuple[Value, Step]:
    recur, (f,) = d.recurrence.product(b, d.index), d.activations
    return b.add(*d.biases), lambda b, x, states: [f(b, b.add(recur(b, states[0]), x))]


def _gru_cell(b: Context, d: _Direction, *, linear_before_reset: bool) -> tuple[Value, Step]:
    n, (f, g) = d.hidden, d.activations
    recur = d.recurrence.product(b, d.index, None if linear_before_reset else (0, 2 * n))
    recur_reset = d.recurrence.product(b, d.index, (2 * n, n))

    def step(b: Context, x: Value, states: list[Value]) -> list[Value]:
        (h,) = states
        recurred = b.add(recur(b, h), d.biases[1]) if linear_before_reset else recur(b, h)
        update, reset = (f(b, b.add(b.slice(x, 1, i * n, n), b.slice(recurred, 1, i * n, n))) for i in range(2))
        kept = b.mul(reset, b.slice(recurred, 1, 2 * n, n)) if linear_before_reset else recur_reset(b, b.mul(reset, h))
        candidate = g(b, b.add(kept, b.slice(x, 1, 2 * n, n)))
        return [b.add(b.mul(b.sub(1, update), candidate), b.mul(update, h))]

    return d.biases[0] if linear_before_reset else b.add(*d.biases), step


def _lstm_cell(b: Context, d: _Direction, *, peepholes: Value | None, coupled: bool) -> tuple[Value, Step]:
    recur, (f, g, _) = d.recurrence.product(b, d.index), d.activations
    squash = d.unclipped[2]  # as in ONNX Runtime, `clip` bounds the gates' sums but not the cell
    peeps = []
    if peepholes is not None:
        peepholes = wide_floats(b, shaped(b, "P", peepholes, (d.recurrence.matrices.shape[0], 3 * d.hidden)))
        peeps = b.split(part(b, peepholes, 0, d.index), 0, [d.hidden] * 3)

    def step(b: Context, x: Value, states: list[Value]) -> list[Value]:
        h, c = states
        sums = b.split(b.add(recur(b, h), x), 1, [d.hidden] * 4)  # input, output, forget, cell

        def gate(i: int, cell: Value) -> Value:
            return f(b, b.add(sums[i], b.mul(peeps[i], cell)) if peeps else sums[i])

        admit = gate(0, c)
        c = b.add(b.mul(b.sub(1, admit) if coupled else gate(2, c), c), b.mul(admit, g(b, sums[3])))
        return [b.mul(gate(1, c), squash(b, c)), c]

    return b.add(*d.biases), step


def _activations(b: Context, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Unary]:
    supplies = iter(alphas), iter(betas)

    def activation(name: str) -> Unary:
        b.choice("an activation", name.lower(), *_ACTIVATIONS)
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        return lambda b, x: function(b, x, *numbers)

    return [activation(name) for name in names]


def _recur(
    b: Context,
    cell: Cell,
    gates: int,
    usual: Sequence[str],
    x: Value,
    w: _Weights,
    r: _Weights,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    """Y, and then the last states. `usual` are the default activations."""
    b.choice("direction", direction, "forward", "reverse", "bidirectional")
    b.choice("layout", layout, 0, 1)
    if clip is not None and clip <= 0:
        raise ShapeError(f"clip must be positive, but is {clip}")
    for name, given in (("X", x), ("W", w.matrices), ("R", r.matrices)):
        check_rank(name, given, 3)
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    count, hidden = len(backwards), r.matrices.shape[1] if hidden_size is None else hidden_size
    # The default of RNN's attribute names two functions whatever the direction, and files copy it.
    if activations and len(activations) not in (count * len(usual), 2 * len(usual)):
        raise ShapeError(f"activations must name {count * len(usual)} functions, but is {list(activations)}")
    functions = _activations(b, activations or [*usual] * count, activation_alpha, activation_beta)
    inputs = wide_floats(b, b.move_axis(x, layout, 0))
    _, batch, width = inputs.shape
    w, r = (
        _Weights(shaped(b, name, given.matrices, (count, rows, gates * hidden)), given.scale, given.zero)
        for name, given, rows in (("the transposed W", w, width), ("the transposed R", r, hidden))
    )

    def or_zeros(name: str, given: Value | None, *shape: Dim) -> Value:
        return b.full(shape, 0, inputs.dtype) if given is None else wide_floats(b, shaped(b, name, given, shape))

    bias = or_zeros("B", bias, count, 2 * gates * hidden)
    state_shape = (batch, count, hidden) if layout else (count, batch, hidden)
    states = [or_zeros("an initial state", state, *state_shape) for state in initial]
    if lengths is not None:
        # Looking the lengths up checks that none exceeds the sequence.
        lengths = b.map("max", shaped(b, "sequence_lens", lengths, [batch]), 0)
        lengths = b.unsqueeze(b.gather(b.iota(inputs.shape[0] + 1), b.cast(lengths, I64), 0), 1)
    results = []
    for i, backward in enumerate(backwards):
        first, second = b.split(part(b, bias, 0, i), 0, [gates * hidden] * 2)
        own = functions[i * len(usual) :][: len(usual)]
        offset, step = cell(b, _Direction(i, hidden, r, (first, second), own, clip))
        projected = b.add(w.product(b, i)(b, inputs), offset)
        start = [part(b, state, layout, i) for state in states]
        results.append(_sweep(b, step, projected, start, lengths, backward=backward))
    y, *last = zip(*results, strict=True)
    outputs = b.move_axis(stack(b, y, 1), 2, 0 if layout else 2), *(stack(b, state, layout) for state in last)
    return [b.cast(output, x.dtype) for output in outputs]


def _sweep(
    b: Context, step: Step, projected: Value, start: list[Value], lengths: Value | None, *, backward: bool
) -> list[Value]:
    """All outputs of one direction, and its last states."""
    steps = projected.shape[0]

    def advance(b: Context, index: Dim, states: list[Value]) -> Round:
        time = steps - 1 - index if backward else index
        following = step(b, part(b, projected, 0, time), states)
        output = following[0]
        if lengths is not None:
            # Beyond its end a sequence keeps its state. So going backwards it starts at its own end.
            running = b.less(time, lengths)
            output = b.where(running, output, 0)
            following = [b.where(running, new, old) for new, old in zip(following, states, strict=True)]
        return Round([b.fit(new, old.shape) for new, old in zip(following, states, strict=True)], [output])

    last, (outputs,) = loop(b, steps, start, advance)
    return [reversed_along(b, outputs, 0) if backward else outputs, *last]


def _plain(b: Context, *weights: Value) -> list[_Weights]:
    for name, given in zip("WR", weights, strict=True):
        check_rank(name, given, 3)
    return [_Weights(swap_last(b, given)) for given in weights]


@converts("RNN", "GRU")
def rnn_or_gru(
    b: Context,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    inward, onward = _plain(b, w, r)
    if b.op_type == "RNN":
        return _recur(b, _plain_cell, 1, ["Tanh"], x, inward, onward, bias, lengths, [h], **attributes)
    cell = functools.partial(_gru_cell, linear_before_reset=bool(linear_before_reset))
    return _recur(b, cell, 3, ["Sigmoid", "Tanh"], x, inward, onward, bias, lengths, [h], **attributes)


@converts("LSTM")
@converts("DynamicQuantizeLSTM", domain=MICROSOFT)
@passes_on(_recur)
def lstm(
    b: Context,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *quantisation: Value,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    if b.op_type == "LSTM":
        inward, onward = _plain(b, w, r)
    elif len(quantisation) != 4 or None in quantisation:
        raise ShapeError("W and R must each have a scale and a zero point")
    else:
        for given in quantisation:
            check_rank("a scale or zero point", given, 1, 2)
        directions = 2 if attributes.get("direction") == "bidirectional" else 1
        fitted = [b.fit(given, (directions, *given.shape[1:]), "the directions") for given in quantisation]
        inward, onward = _Weights(w, *fitted[:2]), _Weights(r, *fitted[2:])
    cell = functools.partial(_lstm_cell, peepholes=peepholes, coupled=bool(input_forget))
    return _recur(b, cell, 4, ["Sigmoid", "Tanh", "Tanh"], x, inward, onward, bias, lengths, [h, c], **attributes)


@converts("AttnLSTM", domain=MICROSOFT)
@passes_on(_recur)
def attention_lstm(
    b: Context,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    query_weights: Value,
    memory_weights: Value,
    score_weights: Value,
    memory: Value,
    memory_lengths: Value | None = None,
    output_weights: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    """An LSTM whose input is extended by Bahdanau's attention of its last output to a memory."""
    check_rank("X", x, 3)
    check_rank("M", memory, 3)
    both, onward = _plain(b, w, r)
    (count, rows, _), width = both.matrices.shape, x.shape[2]
    inward, extension = b.split(both.matrices, 1, [width, b.length(rows - width, "the attention's part of W")])
    memory = wide_floats(b, shaped(b, "M", memory, (x.shape[1], *memory.shape[1:])))
    if memory_lengths is not None:
        memory_lengths = b.unsqueeze(b.cast(shaped(b, "memory_seq_lens", memory_lengths, x.shape[1:2]), I64), 1)
        possible = b.equal(memory_lengths, b.clip(memory_lengths, 1, memory.shape[1]))
        memory_lengths = b.checked(memory_lengths, possible, "the memory's length ", None, " is out of range")

    def cell(b: Context, d: _Direction) -> tuple[Value, Step]:
        def own(weights: Value) -> Value:
            return wide_floats(b, part(b, b.fit(weights, (count, *weights.shape[1:]), "the directions"), 0, d.index))

        offset, plain = _lstm_cell(b, d, peepholes=peepholes, coupled=bool(input_forget))
        keys, to_query, to_score = b.matmul(memory, own(memory_weights)), own(query_weights), own(score_weights)
        to_output, to_gates = output_weights and own(output_weights), own(extension)

        def step(b: Context, x: Value, states: list[Value]) -> list[Value]:
            h, c, started = states  # the first step has no last output, whatever the initial state
            scores = b.matmul(b.map("tanh", b.add(keys, b.unsqueeze(b.matmul(h, to_query), 1))), to_score)
            if memory_lengths is not None:
                scores = b.where(b.less(b.iota(memory.shape[1]), memory_lengths), scores, -math.inf)
            seen = b.squeeze(b.matmul(b.unsqueeze(b.emit(Softmax(), scores), 1), memory), 1)
            seen = seen if to_output is None else b.matmul(b.concat([h, seen], 1), to_output)
            seen = b.where(b.less(0, b.reduce("max", started, [1])), seen, 0)
            return [*plain(b, b.add(x, b.matmul(seen, to_gates)), [h, c]), b.full(started.shape, 1, started.dtype)]

        return offset, step

    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _recur(b, cell, 4, usual, x, _Weights(inward), onward, bias, lengths, [h, c, None], **attributes)[:3]
