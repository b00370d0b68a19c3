"""The fused gates, norms and mixes of com.microsoft that recent language models use, taken apart."""

from __future__ import annotations

from typing import Literal

from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.onnx_io.converters.attention import usual_scale
from gearline.onnx_io.converters.elementwise import softplus
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_positive,
    check_rank,
    quotient,
    shaped,
    split_axis,
    swap_last,
    wide_floats,
)
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.registry import Context, converts
from gearline.ops.reduce import Norm


def silu(b: Context, x: Value) -> Value:
    return b.mul(x, b.map("sigmoid", x))


def _rms_norm(b: Context, x: Value, epsilon: float) -> Value:
    return b.emit(Norm(epsilon, centred=False), wide_floats(b, x))


def _like(b: Context, name: str, x: Value, shape: tuple[Dim, ...], wide: Value) -> Value:
    """An input of this shape, in the type of `wide`."""
    return b.cast(wide_floats(b, shaped(b, name, x, shape)), wide.dtype)


@converts("ScaledSiLU", domain=MICROSOFT)
def scaled_silu(b: Context, x: Value, scale: Value | None = None, *, alpha: float = 1) -> Value:
    wide = wide_floats(b, x)
    return b.cast(silu(b, b.mul(wide, alpha if scale is None else b.cast(b.scalar(scale), wide.dtype))), x.dtype)


@converts("GatedAdd", domain=MICROSOFT)
def gated_add(b: Context, x: Value, y: Value, gate: Value) -> Value:
    check_min_rank("X", x, 1)
    wide = wide_floats(b, x)
    gated = b.mul(_like(b, "Y", y, x.shape, wide), _like(b, "the gate", gate, (*x.shape[:-1], 1), wide))
    return b.cast(b.add(wide, gated), x.dtype)


@converts("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    b: Context,
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    check_min_rank("X", x, 1)
    check_rank("the scale", scale, 1)
    groups = split_axis(b, x, -1, quotient(b, x.shape[-1], scale.size, "the last length of X"), scale.size)
    y = _rms_norm(b, groups, epsilon)
    y = b.reshape(b.mul(y, _like(b, "the scale", scale, scale.shape, y)), x.shape)
    gate = _like(b, "the gate", gate, x.shape, y)
    return b.cast(b.mul(y, b.map("sigmoid", gate) if activation == "sigmoid" else silu(b, gate)), x.dtype)


@converts("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    b: Context, x: Value, bias: Value, scale: Value, rate: Value | None = None
) -> list[Value | None]:
    check_min_rank("a", x, 1)
    wide = wide_floats(b, x)
    decay = softplus(b, b.add(wide, _like(b, "dt_bias", bias, x.shape[-1:], wide)))
    decay = b.cast(b.mul(decay, _like(b, "decay_scale", scale, x.shape[-1:], wide)), x.dtype)
    if rate is None and b.wants(1):
        raise ShapeError("the output beta needs the input b")
    return [decay, None if rate is None else b.cast(b.map("sigmoid", _like(b, "b", rate, x.shape, wide)), x.dtype)]


@converts("EngramGate", domain=MICROSOFT)
def engram_gate(
    b: Context,
    key: Value,
    query: Value,
    value: Value,
    key_scale: Value,
    query_scale: Value,
    output_scale: Value | None = None,
    *,
    epsilon: float = 1e-5,
) -> list[Value | None]:
    check_rank("the key", key, 4)
    if output_scale is None and b.wants(1):
        raise ShapeError("the output gated_value_normed needs conv_norm_scale")

    def normalised(x: Value, scale: Value) -> Value:
        y = _rms_norm(b, shaped(b, "the query", x, key.shape), epsilon)
        return b.mul(y, _like(b, "a norm's scale", scale, key.shape[2:], y))

    dot = b.reduce("add", b.mul(normalised(key, key_scale), normalised(query, query_scale)), [3])
    dot = b.mul(dot, b.cast(usual_scale(b, key.shape[3]), dot.dtype))
    gate = b.map("sigmoid", b.mul(b.map("sign", dot), b.map("sqrt", b.map("max", b.map("abs", dot), 1e-6))))
    y = b.mul(gate, b.unsqueeze(_like(b, "the value", value, (*key.shape[:2], key.shape[3]), gate), 2))
    return [b.cast(y, key.dtype), None if output_scale is None else b.cast(normalised(y, output_scale), key.dtype)]


def _branches(b: Context, x: Value, count: int) -> Value:
    """`[..., branches, features]` as floats. With a `count`, the input has those two axes as one."""
    check_min_rank("the input", x, 1 if count else 2)
    if count:
        check_positive(num_branches=count)
        x = split_axis(b, x, -1, count, quotient(b, x.shape[-1], count, "the last length of the input"))
    return wide_floats(b, x)


def _branch_gates(b: Context, gates: Value, streams: Value) -> Value:
    """Gates for each branch, or for each feature of each, that broadcast to the streams."""
    check_rank("the gates", gates, streams.rank - 1, streams.rank)
    if gates.rank < streams.rank:
        count = streams.shape[-2]
        gates = split_axis(b, gates, -1, count, quotient(b, gates.shape[-1], count, "the last length of the gates"))
    return b.broadcastable(b.cast(wide_floats(b, gates), streams.dtype), streams.shape)


@converts("BranchwiseRMSNorm", domain=MICROSOFT)
def branchwise_rms_norm(
    b: Context, x: Value, scale: Value | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Value:
    y = _rms_norm(b, _branches(b, x, num_branches), epsilon)
    if scale is not None:
        rows = b.reshape(scale, (quotient(b, scale.size, y.shape[-1], "the size of the scale"), y.shape[-1]))
        y = b.mul(y, b.broadcastable(b.cast(wide_floats(b, rows), y.dtype), y.shape))
    return b.cast(b.reshape(y, x.shape), x.dtype)


@converts("HyperConnectionPreMix", domain=MICROSOFT)
def pre_mix(b: Context, x: Value, gates: Value, *, num_branches: int = 0, reduction_scale: float = 1) -> Value:
    streams = _branches(b, x, num_branches)
    total = b.reduce("add", b.mul(streams, _branch_gates(b, gates, streams)), [-2], keep=False)
    return b.cast(b.mul(total, reduction_scale), x.dtype)


@converts("HyperConnectionPostMix", domain=MICROSOFT)
def post_mix(
    b: Context, x: Value, block: Value, gates: Value, mix: Value | None = None, *, num_branches: int = 0
) -> Value:
    streams = _branches(b, x, num_branches)
    *leading, count, width = streams.shape
    block = b.unsqueeze(_like(b, "block_output", block, (*leading, width), streams), -2)
    injected = b.mul(_branch_gates(b, gates, streams), block)
    if mix is not None:
        streams = b.matmul(swap_last(b, _like(b, "stream_mix", mix, (*leading, count, count), streams)), streams)
    return b.cast(b.reshape(b.add(streams, injected), x.shape), x.dtype)
