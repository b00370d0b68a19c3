import functools

import ml_dtypes
import numpy as np
import pytest

import gearline
from gearline.onnx_io.converters.gguf import FORMATS
from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import codes, floats, ints
from tests.support import assert_same, one_node, onnxruntime_outputs

MICROSOFT = {"domain": "com.microsoft"}
agrees = functools.partial(neural.agrees, **MICROSOFT)
refused = functools.partial(neural.refused, **MICROSOFT)
SIZES = {"K": 40, "N": 5, "block_size": 16}
IDS = ints([0, 5, -1], [-6, 6, -7])


@pytest.mark.parametrize(
    ("bits", "zeros", "groups"),
    [
        (4, None, None),
        (4, codes(5, 2), None),
        (4, codes(10), None),
        (4, floats(5, 3), None),
        (4, None, np.int32(codes(40) % 3)),
        (4, floats(15), np.int32(codes(48) % 3)),
        (8, None, None),
        (8, codes(5, 3), None),
        (2, None, None),
        (2, codes(5, 1), None),
    ],
)
@pytest.mark.parametrize("constants", [(5,), range(1, 6)])
def test_matmul_n_bits(bits, zeros, groups, constants):
    inputs = floats(2, 3, 40), codes(5, 3, 2 * bits), floats(5, 3, scale=0.02), zeros, groups, floats(5)
    agrees("MatMulNBits", *inputs, constants=constants, bits=bits, tolerance=1e-4, **SIZES)


def test_packed_zero_points_count_beside_g_idx():
    """ONNX Runtime 1.32 drops them, so it gets them as floats."""
    inputs, zeros, groups = (floats(3, 40), codes(5, 3, 8), floats(5, 3)), codes(5, 2), np.int32(codes(40) % 3)
    unpacked = np.float32(np.stack([zeros & 15, zeros >> 4], 2).reshape(5, 4)[:, :3])
    expected = onnxruntime_outputs(*one_node("MatMulNBits", *inputs, unpacked, groups, **SIZES, **MICROSOFT))
    agrees("MatMulNBits", *inputs, zeros, groups, expected=expected, tolerance=1e-4, **SIZES)


@pytest.mark.parametrize("shape", [(40,), (0, 40), (3, 40)])
def test_matmul_n_bits_in_float16(shape):
    inputs = np.float16(floats(*shape)), codes(5, 3, 8), np.float16(floats(15, scale=0.02))
    agrees("MatMulNBits", *inputs, constants=[1, 2], tolerance=2e-3, **SIZES)


def test_a_projection_may_be_left_out_in_some_runs():
    x, bias = floats(3, 40), floats(5)
    model, given = one_node(
        "MatMulNBits",
        x,
        codes(5, 3, 8),
        floats(5, 3),
        None,
        None,
        bias,
        constants=[5],
        symbolic=True,
        **SIZES,
        **MICROSOFT,
    )
    with gearline.compile(model, engines=["native"]) as compiled:
        for feeds in (given, given | {"x1": codes(0, 3, 8), "x2": floats(0, 3)}):
            assert_same(list(compiled.run(feeds).values()), onnxruntime_outputs(model, feeds), 1e-4, 1e-4)
    agrees("MatMulNBits", x, codes(5, 0, 8), floats(0), constants=[1, 2], **SIZES)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("depth", "columns", "block"), [(64, 8, 32), (21, 7, 16), (40, 40, 64)])
def test_matmul_bnb4(quant_type, depth, columns, block):
    weights = codes(-(-depth * columns // 2)), abs(floats(-(-depth * columns // block)))
    sizes = {"K": depth, "N": columns, "block_size": block, "quant_type": quant_type}
    agrees("MatMulBnb4", floats(2, 3, depth), *weights, constants=[1, 2], **sizes)
    # ONNX Runtime's kernel for CPUs transposes in any case, so this form is checked against its definition.
    (matrix,) = onnxruntime_outputs(*one_node("MatMulBnb4", np.eye(depth, dtype="f"), *weights, **sizes, **MICROSOFT))
    x = floats(3, columns)
    agrees("MatMulBnb4", x, *weights, transB=0, expected=[x @ matrix.T], **sizes)


@pytest.mark.parametrize("with_zeros", [0, 1])
def test_matmul_fp_q4(with_zeros):
    """Against the layout in ONNX Runtime's source, because its kernel needs AVX-512."""
    x, steps, scales = floats(3, 50), codes(4, 2, 32) % 16, floats(4, 2, 1)
    zeros = codes(4, 2, 1) % 16 if with_zeros else 8
    fields = [scales.view(np.uint8), *[zeros] * with_zeros, steps[..., :16] | steps[..., 16:] << 4]
    expected = x @ ((np.float32(steps) - zeros) * scales).reshape(4, 64)[:, :50].T
    inputs = x, np.concatenate(fields, 2).ravel(), ints(50, 4)
    agrees("MatMulFpQ4", *inputs, constants=[1, 2], blk_quant_type=with_zeros, expected=[expected], tolerance=1e-4)


def look_up(table, scales, zeros=None, *, ids=IDS, **attributes):
    agrees("GatherBlockQuantized", table, ids, scales, zeros, constants=[0, 2, 3], tolerance=1e-3, **attributes)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (0, 2), (1, 1), (-1, -2), (1, 2)])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_gather_of_four_bit_codes(dtype, gather_axis, quantize_axis, with_zeros):
    shape, blocks = (6, 35, 18), [6, 35, 18]
    blocks[quantize_axis] = -(-shape[quantize_axis] // 16)
    zeros, axes = codes(*blocks).astype(dtype), {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    ids = ints([0, 5, -1], [17, 34, -36])
    look_up(codes(*shape).astype(dtype), floats(*blocks), *[zeros] * with_zeros, ids=ids, block_size=16, **axes)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(("dtype", "ids"), [(np.float32, IDS), (np.float16, np.int32(3))])
def test_gather_of_packed_bytes(bits, with_zeros, dtype, ids):
    zeros = codes(6, -(-3 * bits // 8)) if with_zeros else None
    look_up(codes(6, 12 * bits), floats(6, 3).astype(dtype), zeros, ids=ids, block_size=32, bits=bits)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize(("block", "scales"), [(16, (6, 3)), (0, (6, 1)), (0, (1, 1)), (16, (1, 3))])
def test_gather_of_narrow_floats(dtype, block, scales):
    look_up(floats(6, 40).astype(dtype), floats(*scales), block_size=block, opset=23)


def test_a_table_stays_as_codes():
    inputs = codes(4096, 32), IDS, floats(4096, 2)
    model, _ = one_node("GatherBlockQuantized", *inputs, constants=[0, 2], block_size=32, **MICROSOFT)
    assert gearline.compile(model).info.weight_bytes < 4096 * 41


GGML = {
    2: "q4_0", 6: "q5_0", 8: "q8_0", 13: "q5_k", 14: "q6_k", 16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs", 20: "iq4_nl",
    22: "iq2_s", 23: "iq4_xs", 42: "q2_0",
}  # fmt: skip


@pytest.mark.parametrize(("number", "name"), GGML.items())
def test_gather_of_ggml_blocks(number, name):
    elements, size, _ = FORMATS[name]
    table = codes(6, 2 * size) & 0xFB  # so that no float16 is infinite
    agrees("GatherPacked", table, IDS, constants=[0], K=2 * elements, packed_type=number, output_dtype=1)


@pytest.mark.parametrize(("number", "dtype"), [(0, np.float32), (1, np.float16), (30, ml_dtypes.bfloat16)])
def test_gather_of_floats_in_bytes(number, dtype):
    table = floats(6, 7).astype(dtype).view(np.uint8)
    agrees("GatherPacked", table, np.int32(IDS), constants=[0], K=7, packed_type=number, output_dtype=10)


def test_bad_nodes():
    refused("quant_type", "MatMulBnb4", floats(2, 40), codes(100), floats(13), quant_type=2, **SIZES)
    refused("cannot be reshaped", "MatMulBnb4", floats(2, 40), codes(99), floats(13), quant_type=1, **SIZES)
    refused("broadcast", "GatherBlockQuantized", codes(6, 32), IDS, floats(6, 3), block_size=32)
    refused("packed_type", "GatherPacked", codes(6, 36), IDS, K=64, packed_type=40)
    inputs = floats(2, 40), codes(5, 3, 8), floats(5, 3)
    with pytest.raises(gearline.Unsupported, match="weight_prepacked"):
        gearline.compile(one_node("MatMulNBits", *inputs, weight_prepacked=1, **SIZES, **MICROSOFT)[0])
