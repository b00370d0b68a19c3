"""Products and table look-ups of com.microsoft whose weights are blocks of narrow codes, each block with a scale.

Linear codes are written as `(codes - zeros) * scales`, the form that the pass `quantised_products` keeps in blocks.
A look-up takes its rows first and decodes only those, so the table stays as codes.
"""

from __future__ import annotations

import functools
from typing import Literal

from gearline.graph import dims
from gearline.graph.core import Graph, ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, F16, F32, I32, I64, U8, U16, U32, is_float
from gearline.onnx_io.converters.casts import convert
from gearline.onnx_io.converters.gguf import FORMATS, decode_blocks
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_positive,
    check_rank,
    merge_axes,
    repeat,
    resized_axis,
    shaped,
    split_axis,
    swap_last,
    wide_floats,
)
from gearline.onnx_io.converters.packing import unpack_bits
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.registry import Context, converts
from gearline.onnx_io.subgraphs import branch
from gearline.ops.movement import replaced
from gearline.ops.products import MatMul

_INT8_LEVEL = 4
# The levels of bitsandbytes' two types: a float of 4 bits, and quantiles of the normal distribution.
_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
]  # fmt: skip
# GatherPacked's numbers for GGML's types.
_GGML_FLOATS = {0: F32, 1: F16, 30: BF16}
_GGML_BLOCKS = {
    2: "q4_0", 6: "q5_0", 8: "q8_0", 13: "q5_k", 14: "q6_k", 16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs", 20: "iq4_nl",
    22: "iq2_s", 23: "iq4_xs", 42: "q2_0",
}  # fmt: skip


def check_bytes(name: str, x: Value) -> None:
    if x.dtype != U8:
        raise ShapeError(f"{name} must be uint8, but is {x.type}")


def dequantised_blocks(b: Context, codes: Value, zeros: Value, scales: Value) -> Value:
    """Codes `[rows, blocks, length]` as floats `[rows, blocks * length]`. The zeros and scales broadcast to them."""
    scales = wide_floats(b, scales)
    return merge_axes(b, b.mul(b.sub(b.cast(codes, scales.dtype), b.cast(zeros, scales.dtype)), scales), 1)


@converts("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    b: Context,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    accuracy_level: int = 0,  # the least precision in which the rows may be multiplied
    bits: int = 4,
    weight_prepacked: Literal[0] = 0,  # others are for ONNX Runtime's GPU kernels
) -> Value:
    b.choice("bits", bits, *range(2, 9))
    check_positive(K=K, N=N, block_size=block_size)
    check_min_rank("A", x, 1)
    check_bytes("B", packed)
    blocks = dims.ceildiv(K, block_size)

    def product(b: Context) -> Value:
        codes = unpack_bits(b, b.reshape(packed, (N, blocks, dims.ceildiv(block_size * bits, 8))), bits, block_size)
        if zeros is None:
            offsets = b.full((N, blocks), 1 << (bits - 1), U8)
        elif zeros.dtype == U8:
            offsets = unpack_bits(b, b.reshape(zeros, (N, dims.ceildiv(blocks * bits, 8))), bits, blocks)
        else:
            offsets = zeros
        parameters = [b.reshape(parameter, (N, blocks)) for parameter in (offsets, scales)]
        if groups is None:
            parameters = [b.unsqueeze(parameter, 2) for parameter in parameters]
        else:
            check_rank("g_idx", groups, 1)
            chosen = b.reshape(resized_axis(b, groups, 0, blocks * block_size), (blocks, block_size))
            parameters = [b.gather(parameter, chosen, 1) for parameter in parameters]
        weights = b.slice(dequantised_blocks(b, codes, *parameters), 1, 0, K)
        rows = b.fit(x if x.rank > 1 else b.unsqueeze(x, 0), (*(x.shape[:-1] or [1]), K), "the last length of A and K")
        y = b.emit(MatMul(may_round=accuracy_level == _INT8_LEVEL), rows, swap_last(b, b.cast(weights, x.dtype)))
        return b.reshape(y, (*x.shape[:-1], N))

    def nothing(b: Context) -> Value:
        return b.full((*x.shape[:-1], N), 0, x.dtype)

    # Empty weights stand for a projection that is left out, such as an adapter that only some runs are given.
    if packed.size == 0:
        y = nothing(b)
    elif b.proves(packed.size - 1):
        y = product(b)
    else:
        given, omitted = Graph([]), Graph([])
        given.outputs, omitted.outputs = [product(b.child(given))], [nothing(b.child(omitted))]
        (y,) = branch(b, packed.size - 1, given, omitted)
    return y if bias is None else b.add(y, b.cast(shaped(b, "the bias", bias, [N]), x.dtype))


@converts("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    b: Context,
    x: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # changes no result
    transB: int = 1,  # noqa: N803
) -> Value:
    b.choice("quant_type", quant_type, 0, 1)
    check_positive(K=K, N=N, block_size=block_size)
    check_bytes("B", packed)
    # Blocks run on from one row of the weights into the next, and a byte's high half comes first.
    blocks = dims.ceildiv(N * K, block_size)
    levels = _NF4 if quant_type else _FP4
    pairs = b.constant([(high, low) for high in levels for low in levels], F32)
    stream = merge_axes(b, b.gather(pairs, b.reshape(packed, [dims.ceildiv(N * K, 2)]), 0), 0)
    stream = b.reshape(resized_axis(b, stream, 0, blocks * block_size), (blocks, block_size))
    stream = merge_axes(b, b.mul(stream, b.cast(b.reshape(scales, (blocks, 1)), F32)), 0)
    weights = b.cast(b.reshape(b.slice(stream, 0, 0, N * K), (N, K)), x.dtype)
    return b.matmul(x, swap_last(b, weights) if transB else weights)


def _little_endian(b: Context, octets: Value) -> Value:
    """The few bytes along the last axis as one uint32."""
    each = [b.cast(b.slice(octets, -1, i, 1), U32) for i in range(dims.static(octets.shape[-1]))]
    return functools.reduce(b.add, (b.map("shift_left", x, 8 * i) for i, x in enumerate(each)))


@converts("MatMulFpQ4", domain=MICROSOFT)
def matmul_fp_q4(b: Context, x: Value, packed: Value, shape: Value, *, blk_quant_type: int = 1) -> Value:
    """A block of 32 codes is a float32 scale, a zero point unless it is 8, and bytes that hold codes i and i + 16."""
    b.choice("blk_quant_type", blk_quant_type, 0, 1)  # ONNX Runtime documents a type 2, but reads it as 1
    check_bytes("B", packed)
    depth, columns = b.ints(shaped(b, "B_shape", shape, [2]))
    check_positive(K=depth, N=columns)
    blocks = b.reshape(packed, (columns, dims.ceildiv(depth, 32), 20 + blk_quant_type))
    scales = b.bitcast(_little_endian(b, b.slice(blocks, 2, 0, 4)), F32)
    zeros = b.slice(blocks, 2, 4, 1) if blk_quant_type else b.constant(8, U8)
    halves = b.map(
        "shift_right", b.unsqueeze(b.slice(blocks, 2, 4 + blk_quant_type, 16), 2), b.constant([[0], [4]], U8)
    )
    codes = merge_axes(b, b.map("and", halves, 15), 2)
    return b.matmul(x, swap_last(b, b.slice(dequantised_blocks(b, codes, zeros, scales), 1, 0, depth)))


def _check_indices(indices: Value) -> None:
    if indices.dtype not in (I32, I64):
        raise ShapeError(f"the indices must be int32 or int64, but are {indices.type}")


@converts("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    b: Context,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index that is out of range gives zeros. Codes in uint8 are packed along the last axis, as are their zeros."""
    _check_indices(indices)
    axis, blocked, last = b.axis(gather_axis, table.rank), b.axis(quantize_axis, table.rank), table.rank - 1
    packed = table.dtype == U8
    if packed:
        b.choice("bits", bits, 2, 4, 8)
    if (in_byte := 8 // bits if packed else 1) > 1 and axis == last:
        raise ShapeError("gather_axis must not be the last axis, along which the codes are packed")
    shape = replaced(table.shape, last, table.shape[last] * in_byte)
    if block_size < 0:
        raise ShapeError(f"block_size must not be negative, but is {block_size}")
    length = block_size or dims.maximum(shape[blocked], 1)
    blocks = replaced(shape, blocked, dims.ceildiv(shape[blocked], length))

    count, indices = shape[axis], b.cast(indices, I64)
    inside = b.map("and", b.less(indices, count), b.map("less_equal", -count, indices))
    rows = b.where(inside, b.where(b.less(indices, 0), b.add(indices, count), indices), 0)

    def looked_up(x: Value, places: Value, unpacked: Dim) -> Value:
        x = b.gather(x, places, axis)
        return convert(b, unpack_bits(b, x, bits, unpacked) if x.dtype == U8 and in_byte > 1 else x, F32)

    def for_each_code(parameter: Value) -> Value:
        if blocked == axis:
            return looked_up(parameter, b.div(rows, length), blocks[last])
        moved = blocked if blocked < axis else blocked + indices.rank - 1
        return b.slice(repeat(b, looked_up(parameter, rows, blocks[last]), moved, length), moved, 0, shape[blocked])

    steps = looked_up(table, rows, shape[last])
    if zeros is not None:
        if zeros.dtype != table.dtype:
            raise ShapeError(f"the zero points must be {table.dtype.name} like the data, but are {zeros.type}")
        stored = replaced(blocks, last, dims.ceildiv(blocks[last], in_byte))
        steps = b.sub(steps, for_each_code(shaped(b, "the zero points", zeros, stored)))
    elif packed:
        steps = b.sub(steps, 1 << (bits - 1))
    check_rank("the scales", scales, table.rank)
    y = b.mul(steps, for_each_code(b.expand(wide_floats(b, scales), blocks)))
    return b.cast(b.where(b.reshape(inside, (*inside.shape, *[1] * (last - axis))), y, 0), scales.dtype)


@converts("GatherPacked", domain=MICROSOFT)
def gather_packed(
    b: Context,
    table: Value,
    indices: Value,
    *,
    K: int,  # noqa: N803
    packed_type: int,
    output_dtype: int = 16,
) -> Value:
    """The rows are in one of GGML's formats. An index that is negative or too large gives row 0."""
    b.choice("packed_type", packed_type, *sorted(_GGML_FLOATS | _GGML_BLOCKS))
    check_bytes("the data", table)
    check_rank("the data", table, 2)
    _check_indices(indices)
    if not is_float(dtype := b.dtype(output_dtype)):
        raise ShapeError(f"output_dtype must be a float type, but is {dtype.name}")
    plain = _GGML_FLOATS.get(packed_type)
    elements, size = FORMATS[_GGML_BLOCKS[packed_type]][:2] if plain is None else (1, plain.itemsize)
    if K < 1 or K % elements:
        raise ShapeError(f"K must be a positive multiple of {elements}, but is {K}")
    table, indices = shaped(b, "the data", table, (table.shape[0], K // elements * size)), b.cast(indices, I64)
    inside = b.map("and", b.less(indices, table.shape[0]), b.less(-1, indices))
    rows = b.gather(table, b.reshape(b.where(inside, indices, 0), [indices.size]), 0)
    blocks = merge_axes(b, split_axis(b, rows, 1, K // elements, size), 0)
    if plain is None:
        y = decode_blocks(b, _GGML_BLOCKS[packed_type], blocks)
    else:
        words = _little_endian(b, blocks)
        y = b.bitcast(words if plain == F32 else b.cast(words, U16), plain)
    return b.cast(b.reshape(y, (*indices.shape, K)), dtype)
