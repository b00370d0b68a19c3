"""Mixtures of experts, of com.microsoft.

A loop visits the experts that some token chose, and each multiplies only its own tokens. Each has a branch of its own,
so every product has one constant matrix, which is packed or kept in blocks like any other. All branches have the same
symbol for their number of rows, and so share their kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from gearline.graph import dims
from gearline.graph.core import Graph, ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, U8
from gearline.onnx_io.converters.block_weights import check_bytes, dequantised_blocks
from gearline.onnx_io.converters.elementwise import gelu
from gearline.onnx_io.converters.indexing import along_axis
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_positive,
    check_rank,
    merge_axes,
    part,
    quotient,
    repeat,
    shaped,
    split_axis,
    swap_last,
    wide_floats,
)
from gearline.onnx_io.converters.packing import unpack_bits
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.converters.selection import nonzero
from gearline.onnx_io.converters.selection import top_k as largest
from gearline.onnx_io.registry import Context, NeedsValue, NotNative, converts, passes_on
from gearline.onnx_io.subgraphs import Round, branch, loop
from gearline.ops.movement import reversed_along
from gearline.ops.reduce import Softmax
from gearline.ops.scatter import Scatter

_LEAST_SHARE = 1e-8  # QMoE leaves out an expert whose share is no larger
_LEAST_SCORE = 1e-20  # of which MoEGroupRouter takes the logarithm


@dataclass(frozen=True)
class _Layer:
    """One dense layer of all experts. The weights are `[experts, outputs, inputs]`; with scales, as packed codes.

    Older files declare the last two lengths the other way round, but store the same bytes.
    """

    name: str
    weights: Value
    bias: Value | None
    scales: Value | None = None
    zeros: Value | None = None
    bits: int = 0
    block_size: int = 0

    def inputs(self, b: Context, outputs: Dim) -> Dim:
        check_rank(f"the weights of {self.name}", self.weights, 3)
        stored = quotient(b, dims.product(self.weights.shape[1:]), outputs, f"the size of an expert's {self.name}")
        return stored if self.scales is None else 8 * stored // self.bits

    def apply(self, b: Context, expert: int, x: Value, outputs: Dim) -> Value:
        y = b.matmul(x, swap_last(b, self._matrix(b, expert, x.shape[1], outputs)))
        if self.bias is None:
            return y
        bias = shaped(b, f"the bias of {self.name}", self.bias, (self.weights.shape[0], outputs))
        return b.add(y, wide_floats(b, part(b, bias, 0, expert)))

    def _matrix(self, b: Context, expert: int, inputs: Dim, outputs: Dim) -> Value:
        weights = part(b, self.weights, 0, expert)
        if self.scales is None:
            return wide_floats(b, b.reshape(weights, (outputs, inputs)))
        check_bytes(f"the weights of {self.name}", weights)
        check_rank(f"the scales of {self.name}", self.scales, 2, 3)
        in_blocks, experts = self.scales.rank == 3 and self.block_size > 0, self.weights.shape[0]
        blocks = quotient(b, inputs, self.block_size, f"the number of inputs of {self.name}") if in_blocks else 1
        codes = unpack_bits(b, b.reshape(weights, (outputs, dims.ceildiv(inputs * self.bits, 8))), self.bits, inputs)
        scales = part(b, b.reshape(self.scales, (experts, outputs, blocks, 1)), 0, expert)
        zeros = b.constant(1 << (self.bits - 1), U8)
        if self.zeros is not None:
            check_bytes(f"the zero points of {self.name}", self.zeros)
            rows, count = (outputs, blocks) if in_blocks else (1, outputs)
            packed = b.reshape(self.zeros, (experts, rows, dims.ceildiv(count * self.bits, 8)))
            zeros = b.reshape(unpack_bits(b, part(b, packed, 0, expert), self.bits, count), scales.shape)
        return dequantised_blocks(b, split_axis(b, codes, 1, blocks, inputs // blocks), zeros, scales)


def _activation(
    b: Context,
    *,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    activation_type: Literal["relu", "gelu", "silu", "identity", "swiglu"] = "relu",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Literal[0] = 0,  # as in ONNX Runtime on CPUs
    use_sparse_mixer: int = 0,  # ONNX Runtime ignores it on CPUs
) -> tuple[int, Callable[[Context, Value], Value]]:
    """The function between the two layers, and how many inputs it takes for each result."""
    if activation_type == "swiglu" and swiglu_fusion != 1:
        raise NotNative(f"swiglu_fusion = {swiglu_fusion} is not supported, as in ONNX Runtime on CPUs")

    def swiglu(b: Context, x: Value) -> Value:
        gate, linear = (b.slice(x, 1, start, x.shape[1] // 2, 2) for start in (0, 1))
        gate, linear = b.map("min", gate, swiglu_limit), b.clip(linear, -swiglu_limit, swiglu_limit)
        return b.mul(b.mul(gate, b.map("sigmoid", b.mul(gate, activation_alpha))), b.add(linear, activation_beta))

    functions: dict[str, Callable[[Context, Value], Value]] = {
        "relu": lambda b, x: b.map("max", x, 0),
        "gelu": lambda b, x: gelu(b, x, approximate="tanh"),
        "silu": lambda b, x: b.mul(x, b.map("sigmoid", x)),
        "identity": lambda b, x: x,
        "swiglu": swiglu,
    }
    return 2 if activation_type == "swiglu" else 1, functions[activation_type]


def _scores(b: Context, name: str, scores: Value, x: Value, weights: Value) -> Value:
    """`[tokens, experts]` in float32."""
    check_rank("the input", x, 2, 3)
    check_rank("the weights of fc1", weights, 3)
    return wide_floats(b, shaped(b, name, scores, (dims.product(x.shape[:-1]), weights.shape[0])))


def _best(b: Context, scores: Value, k: int) -> list[Value]:
    """Each token's `k` highest scores, and their experts. Of equal scores, the later expert's wins."""
    check_positive(k=k)
    highest, places = largest(b, reversed_along(b, scores, 1), k)
    return [highest, b.sub(scores.shape[1] - 1, places)]


def _normalised(b: Context, shares: Value) -> Value:
    total = b.reduce("add", shares, [1])
    return b.where(b.equal(total, 0), 0, b.div(shares, total))


def _places(b: Context, mask: Value) -> Value:
    return b.squeeze(nonzero(b, mask), 0)


def _switch(b: Context, number: Dim, cases: range, build: Callable[[Context, int], Value]) -> Value:
    """What `build` gives for the one of the `cases` that `number` is, by a binary search at run time."""
    if len(cases) == 1:
        return build(b, cases[0])
    middle, upper, lower = len(cases) // 2, Graph([]), Graph([])
    for graph, half in ((upper, cases[middle:]), (lower, cases[:middle])):
        graph.outputs = [_switch(b.child(graph), number, half, build)]
    return branch(b, number - cases[middle], upper, lower)[0]


def _mixture(
    b: Context, x: Value, chosen: Value, shares: Value, first: _Layer, second: _Layer, attributes: dict[str, Any]
) -> Value:
    """For each token, the sum of its `chosen` experts' results times their `shares`. Both are `[tokens, k]`."""
    if not isinstance(experts := first.weights.shape[0], int):
        raise NeedsValue(first.weights)
    b.same(experts, second.weights.shape[0], "the numbers of experts in fc1 and in fc2")
    fan_in, activate = _activation(b, **attributes)
    (tokens, k), width = chosen.shape, x.shape[-1]
    inner = fan_in * second.inputs(b, width)

    rows, shares = wide_floats(b, b.reshape(x, (tokens, width))), b.reshape(shares, [shares.size])
    routes = b.where(b.equal(shares, 0), -1, b.reshape(chosen, shares.shape))
    busy = _places(b, b.reduce("max", b.equal(b.unsqueeze(routes, 1), b.iota(experts)), [0], keep=False))

    def add_expert(b: Context, index: Dim, totals: list[Value]) -> Round:
        (expert,) = b.dims(number := part(b, busy, 0, index), 0, experts - 1)
        own_routes = _places(b, b.equal(routes, number))
        own_tokens = b.div(own_routes, k)
        own = b.gather(rows, own_tokens, 0)

        def answer(b: Context, n: int) -> Value:
            return second.apply(b, n, activate(b, first.apply(b, n, own, inner)), width)

        weighted = b.mul(_switch(b, expert, range(experts), answer), b.unsqueeze(b.gather(shares, own_routes, 0), 1))
        return Round([b.emit(Scatter("add"), totals[0], weighted, own_tokens)])

    (y,), _ = loop(b, busy.size, [b.full(rows.shape, 0, rows.dtype)], add_expert)
    return b.cast(b.reshape(y, x.shape), x.dtype)


@converts("MoE", domain=MICROSOFT)
@passes_on(_activation)
def mixture_of_experts(
    b: Context,
    x: Value,
    logits: Value,
    first: Value,
    first_bias: Value | None,
    second: Value,
    second_bias: Value | None = None,
    third: None = None,  # ONNX Runtime has a third layer only for GPUs
    third_bias: None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **attributes: Any,
) -> Value:
    shares, chosen = _best(b, b.emit(Softmax(), _scores(b, "router_probs", logits, x, first)), k)
    shares = _normalised(b, shares) if normalize_routing_weights else shares
    layers = _Layer("fc1", first, first_bias), _Layer("fc2", second, second_bias)
    return _mixture(b, x, chosen, shares, *layers, attributes)


@converts("QMoE", domain=MICROSOFT)
@passes_on(_activation)
def quantised_mixture_of_experts(
    b: Context,
    x: Value,
    logits: Value,
    first: Value,
    first_scales: Value | None,
    first_bias: Value | None,
    second: Value,
    second_scales: Value | None = None,
    second_bias: Value | None = None,
    third: None = None,  # ONNX Runtime has a third layer only for GPUs
    third_scales: None = None,
    third_bias: None = None,
    first_zeros: Value | None = None,
    second_zeros: Value | None = None,
    third_zeros: None = None,
    router_weights: Value | None = None,
    *scales_of_float_codes: Value | None,
    accuracy_level: int = 0,  # allows less precision, and so may be ignored
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,  # 1 is the layout of ONNX Runtime's GPU kernels
    **attributes: Any,
) -> Value:
    """Without `router_weights`, the shares are a softmax over the chosen experts alone, so always normalised."""
    if first_scales is None or second_scales is None:
        raise ShapeError("fc1 and fc2 must have scales")
    widths = [bits or expert_weight_bits for bits in (fc1_expert_weight_bits, fc2_expert_weight_bits)]
    for bits in widths:
        b.choice("expert_weight_bits", bits, 2, 3, 4, 8)
    layers = (
        _Layer("fc1", first, first_bias, first_scales, first_zeros, widths[0], block_size),
        _Layer("fc2", second, second_bias, second_scales, second_zeros, widths[1], block_size),
    )
    highest, chosen = _best(b, _scores(b, "router_probs", logits, x, first), k)
    if router_weights is None:
        shares = b.emit(Softmax(), highest)
    else:
        given = _scores(b, "router_weights", router_weights, x, first)
        shares = b.pick(given, *along_axis(b, given, chosen, 1))
        shares = _normalised(b, shares) if normalize_routing_weights else shares
    return _mixture(b, x, chosen, b.where(b.less(_LEAST_SHARE, shares), shares, 0), *layers, attributes)


def _among_highest(b: Context, scores: Value, count: Dim) -> Value:
    """Whether each score is one of the `count` highest in its row. Of equal scores, the earlier wins."""
    places = largest(b, scores, b.sizes(count))[1]
    return b.reduce("max", b.equal(b.unsqueeze(places, 2), b.iota(scores.shape[1])), [1], keep=False)


@converts("MoEGroupRouter", domain=MICROSOFT)
def group_router(
    b: Context,
    logits: Value,
    bias: Value,
    projection: Value | None = None,
    *,
    top_k: int,
    group_topk: int = 2,
    n_group: int = 1,
    router_sentinel: float = -10000,
    topk_group: int = 1,
) -> list[Value]:
    """Chooses the best groups of experts, and the best experts in those. The bias counts only for these choices."""
    check_min_rank("the logits", logits, 2)
    check_positive(top_k=top_k, group_topk=group_topk, n_group=n_group, topk_group=topk_group)
    rows = wide_floats(b, merge_axes(b, logits, 0, logits.rank - 1))
    if projection is not None:
        check_rank("projection_weight", projection, 2)
        rows = b.matmul(rows, swap_last(b, wide_floats(b, projection)))
    scores = b.map("sigmoid", rows)
    biased = b.add(scores, b.cast(b.reshape(bias, rows.shape[1:]), F32))
    size = quotient(b, rows.shape[1], n_group, "the number of experts")
    leaders = largest(b, split_axis(b, biased, 1, n_group, size), b.sizes(dims.minimum(group_topk, size)))[0]
    eligible = repeat(b, _among_highest(b, b.reduce("add", leaders, [2], keep=False), topk_group), 1, size)
    chosen = b.map("and", eligible, _among_highest(b, b.where(eligible, biased, -math.inf), top_k))
    routed = b.where(chosen, b.map("log", b.map("max", scores, _LEAST_SCORE)), router_sentinel)
    return [b.cast(routed, logits.dtype), biased, scores]
