"""The fused operators of com.microsoft, taken apart. The compiler fuses them again as it sees fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import I32
from gearline.onnx_io.converters import elementwise, retired
from gearline.onnx_io.converters.convolutions import conv
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_rank,
    merge_axes,
    rows_at,
    shaped,
    swap_last,
    wide_floats,
)
from gearline.onnx_io.converters.products import gemm
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.registry import Context, converts
from gearline.ops.reduce import Norm


def _biased(b: Context, x: Value, bias: Value | None) -> Value:
    return x if bias is None else b.add(x, b.cast(shaped(b, "the bias", bias, x.shape[-1:]), x.dtype))


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def biased_gelu(b: Context, x: Value, bias: Value | None = None) -> Value:
    approximate = "tanh" if b.op_type == "FastGelu" else "none"
    return b.cast(elementwise.gelu(b, _biased(b, wide_floats(b, x), bias), approximate=approximate), x.dtype)


@converts("QuickGelu", domain=MICROSOFT)
def quick_gelu(b: Context, x: Value, *, alpha: float = 1.702) -> Value:
    wide = wide_floats(b, x)
    return b.cast(b.mul(wide, b.map("sigmoid", wide if alpha == 1 else b.mul(wide, alpha))), x.dtype)


@converts("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    b: Context,
    x: Value,
    y: Value,
    *,
    alpha: float = 1,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Value:
    def arranged(name: str, operand: Value, batch: int, last: int) -> Value:
        if batch:
            check_min_rank(name, operand, 3)
            operand = b.move_axis(operand, 0, -2)
        return swap_last(b, operand) if last and operand.rank > 1 else operand

    product = b.matmul(arranged("A", x, transBatchA, transA), arranged("B", y, transBatchB, transB))
    return product if alpha == 1 else b.mul(product, alpha)


# Each activation that a product may be fused with, and the names of the numbers that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "": (lambda b, x: x, ()),
    "Celu": (elementwise.celu, ("alpha",)),
    "Clip": (lambda b, x, low, high: b.clip(x, low, high), ("low", "high")),
    "Elu": (elementwise.elu, ("alpha",)),
    "HardSigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (lambda b, x: b.mul(x, elementwise.hard_sigmoid(b, x, alpha=1 / 6)), ()),
    "LeakyRelu": (elementwise.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (retired.parametric_softplus, ("alpha", "beta")),
    "Relu": (elementwise.relu, ()),
    "ScaledTanh": (retired.scaled_tanh, ("alpha", "beta")),
    "Selu": (elementwise.selu, ("alpha", "gamma")),
    "Sigmoid": (lambda b, x: b.map("sigmoid", x), ()),
    "Softplus": (elementwise.softplus, ()),
    "Softsign": (elementwise.softsign, ()),
    "Tanh": (lambda b, x: b.map("tanh", x), ()),
    "ThresholdedRelu": (elementwise.thresholded_relu, ("alpha",)),
}


@converts("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    b: Context,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    activation: Literal[
        "", "Celu", "Elu", "HardSigmoid", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh", "Selu", "Sigmoid",
        "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
    ] = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:  # fmt: skip
    function, names = _ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    if missing := [f"activation_{name}" for name in names if given[name] is None]:
        raise ShapeError(f"{activation} needs {' and '.join(missing)}")
    product = gemm(b, x, y, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return function(b, product, **{name: given[name] for name in names})


@converts("FusedConv", domain=MICROSOFT)
def fused_conv(
    b: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: Literal["", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"] = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    function, names = _ACTIVATIONS[activation]
    if len(activation_params) < len(names):
        raise ShapeError(f"{activation} needs {len(names)} activation_params, but they are {list(activation_params)}")
    placement = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    y = conv(b, x, w, bias, group=group, kernel_shape=kernel_shape, **placement)
    y = y if addend is None else b.add(y, shaped(b, "Z", addend, y.shape))
    return function(b, y, **dict(zip(names, activation_params, strict=False)))


def _normalised(b: Context, x: Value, gamma: Value, beta: Value | None, norm: Norm) -> Value:
    return _biased(b, b.mul(b.emit(norm, x), b.cast(shaped(b, "gamma", gamma, x.shape[-1:]), x.dtype)), beta)


def _statistics(b: Context, x: Value, norm: Norm) -> list[Value]:
    """The mean and the reciprocal of the deviation, which only training reads."""
    mean = b.mean(x, [-1]) if norm.centred else b.full((*x.shape[:-1], 1), 0, x.dtype)
    deviation = b.sub(x, mean)
    return [mean, b.div(1, b.map("sqrt", b.add(b.mean(b.mul(deviation, deviation), [-1]), norm.epsilon)))]


@converts("SimplifiedLayerNormalization")
@converts("SimplifiedLayerNormalization", domain=MICROSOFT)
def simplified_layer_norm(
    b: Context, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    axis, norm = b.axis(axis, x.rank), Norm(epsilon, centred=False)
    rows = merge_axes(b, wide_floats(b, x), axis, x.rank - axis)
    y = b.mul(b.reshape(b.emit(norm, rows), x.shape), b.broadcastable(b.cast(scale, rows.dtype), x.shape))
    if not b.wants(1):
        return [b.cast(y, scale.dtype)]
    reciprocal = b.reshape(_statistics(b, rows, norm)[1], (*x.shape[:axis], *[1] * (x.rank - axis)))
    return [b.cast(y, scale.dtype), b.cast(reciprocal, b.dtype(stash_type))]


@converts("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    b: Context,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    check_min_rank("the input", x, 1)
    norm = Norm(epsilon, centred=b.op_type == "SkipLayerNormalization")
    total = b.add(_biased(b, wide_floats(b, x), bias), b.broadcastable(wide_floats(b, skip), x.shape))
    statistics = _statistics(b, total, norm) if b.wants(1) or b.wants(2) else [None, None]
    return [b.cast(_normalised(b, total, gamma, beta, norm), x.dtype), *statistics, b.cast(total, x.dtype)]


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_norm(
    b: Context, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    return skip_layer_norm(b, x, skip, gamma, None, bias, epsilon=epsilon)


def embedding_sum(
    b: Context,
    ids: Value,
    segment_ids: Value | None,
    tables: tuple[Value, Value, Value | None],
    mask: Value | None,
    decoded: Callable[[int, Value], Value],
    position_ids: Value | None = None,
) -> tuple[Value, Value]:
    """The sum of the word, position and segment embeddings, and the count of each text's unmasked tokens.

    `decoded` makes floats of some rows, given their table's place in `tables`.
    """
    check_rank("input_ids", ids, 2)
    words, positions, segments = tables

    def embedded(place: int, table: Value, rows: Value) -> Value:
        check_rank("an embedding", table, 2)
        table = shaped(b, "an embedding", table, (table.shape[0], words.shape[-1]))
        return decoded(place, rows_at(b, table, b.broadcastable(rows, ids.shape), "the id"))

    total = b.add(embedded(0, words, ids), embedded(1, positions, position_ids or b.iota(ids.shape[1])))
    if segments is not None and segment_ids is not None:
        total = b.add(total, embedded(2, segments, segment_ids))
    if mask is None:
        return total, b.full(ids.shape[:1], 0, I32)
    unmasked = b.cast(b.equal(shaped(b, "the mask", mask, ids.shape), 1), I32)
    return total, b.reduce("add", unmasked, [1], keep=False)


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    b: Context,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    tables = words, positions, segments
    total, counts = embedding_sum(b, ids, segment_ids, tables, mask, lambda _, rows: wide_floats(b, rows), position_ids)
    return [b.cast(_normalised(b, total, gamma, beta, Norm(epsilon)), words.dtype), counts, b.cast(total, words.dtype)]
