"""The quantised forms of com.microsoft's Attention and EmbedLayerNormalization. Both give floats."""

from __future__ import annotations

from typing import Literal

from gearline.graph.core import ShapeError, Value
from gearline.onnx_io.converters.microsoft import embedding_sum
from gearline.onnx_io.converters.microsoft_attention import attend_to_projections
from gearline.onnx_io.converters.operands import check_rank, shaped
from gearline.onnx_io.converters.qlinear import Grid
from gearline.onnx_io.converters.quantisation import MICROSOFT, matmul_integer_to_float
from gearline.onnx_io.registry import Context, converts
from gearline.ops.reduce import Norm


@converts("QAttention", domain=MICROSOFT)
def quantised_attention(
    b: Context,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value | None]:
    check_rank("the input", x, 3)
    check_rank("the weights", weights, 2)
    bias = shaped(b, "the bias", bias, weights.shape[1:])
    x_scale, x_zero = b.scalar(x_scale), x_zero and b.scalar(x_zero)
    projected = matmul_integer_to_float(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attend_to_projections(
        b, projected, mask, past, heads=num_heads, penalty=mask_filter_value, scale=scale, causal=bool(unidirectional)
    )


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def quantised_embed_layer_norm(
    b: Context,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *parameters: Value | None,
    epsilon: float = 1e-12,
) -> list[Value]:
    """The `parameters` are five scales and then five zero points, each for the inputs from `words` to `beta`."""
    if len(parameters) != 10:
        raise ShapeError(f"it must have 18 inputs, but has {8 + len(parameters)}")

    def decoded(position: int, codes: Value) -> Value:
        if (scale := parameters[position]) is None:
            raise ShapeError(f"input {2 + position} has no scale")
        return Grid.of(b, codes, scale, parameters[5 + position]).decoded(b, codes)

    total, counts = embedding_sum(b, ids, segment_ids, (words, positions, segments), mask, decoded)
    width = words.shape[-1]
    gamma, beta = decoded(3, shaped(b, "gamma", gamma, [width])), decoded(4, shaped(b, "beta", beta, [width]))
    return [b.add(b.mul(b.emit(Norm(epsilon), total), gamma), beta), counts]
