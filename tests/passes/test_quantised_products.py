import numpy as np
import pytest

import gearline
from tests.onnx_io.converters.neural import codes, floats
from tests.support import check, interpreted, one_node, run, with_weights

DEPTH, COLUMNS = 256, 128
SIZES = {"domain": "com.microsoft", "K": DEPTH, "N": COLUMNS, "block_size": 32, "constants": range(1, 6)}
FRACTIONS = 7 + floats(8, COLUMNS).T
SHUFFLED = np.random.default_rng(0).permutation(np.arange(DEPTH, dtype=np.int32) // 32)


def four_bits(zeros, groups):
    return one_node("MatMulNBits", floats(3, DEPTH), codes(COLUMNS, 8, 16), floats(COLUMNS, 8), zeros, groups, **SIZES)


def bytes_for_each_weight(model):
    return gearline.compile(model).info.weight_bytes / (DEPTH * COLUMNS)


@pytest.mark.parametrize(("zeros", "groups"), [(FRACTIONS, None), (None, SHUFFLED), (FRACTIONS, SHUFFLED)])
def test_fractional_zero_points_and_shuffled_rows_stay_in_blocks(zeros, groups):
    model, feeds = four_bits(zeros, groups)
    assert bytes_for_each_weight(model) < 1
    check(model, feeds, atol=2e-4)


def test_groups_of_uneven_sizes_are_still_right():
    check(*four_bits(None, np.int32(codes(DEPTH) % 8)), atol=2e-4)


def test_a_group_out_of_range_is_an_error():
    with pytest.raises(gearline.Error, match="8 is out of range"):
        run(*four_bits(None, SHUFFLED + 1))


def test_the_products_of_contrib_operators_keep_their_codes():
    x, w, usual = codes(3, DEPTH), codes(DEPTH, COLUMNS, dtype=np.int8), (np.float32(0.1), np.uint8(9))
    node = {"domain": "com.microsoft", "constants": range(1, 9)}
    assert bytes_for_each_weight(one_node("QGemm", x, *usual, w, usual[0], np.int8(0), **node)[0]) < 1.1
    blocks = np.concatenate(
        [floats(COLUMNS, 8, 1).view(np.uint8), codes(COLUMNS, 8, 1) % 16, codes(COLUMNS, 8, 16)], 2
    ).ravel()
    model, _ = one_node("MatMulFpQ4", floats(3, DEPTH), blocks, np.array([DEPTH, COLUMNS]), **node)
    assert bytes_for_each_weight(model) < 1


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("scales", "scale_axis"), [((), 0), ((DEPTH,), 0), ((COLUMNS,), 1)])
def test_a_dequantised_table_stays_as_bytes(axis, scales, scale_axis):
    text = f"""g (int64[a, b] ids) => (float[c, d, e] y) {{
        table = DequantizeLinear <axis = {scale_axis}> (codes, scales, zeros)
        y = Gather <axis = {axis}> (table, ids) }}"""
    model = with_weights(text, codes=codes(DEPTH, COLUMNS), scales=floats(*scales), zeros=np.full(scales, 99, np.uint8))
    assert bytes_for_each_weight(model) < 1.1
    check(model, {"ids": np.array([[0, -1, 7], [100, 7, 3]])}, rtol=0, atol=0)


def test_a_table_whose_zero_points_differ_widely_is_still_right():
    text = """g (int64[n] ids) => (float[n, 8] y) {
        table = DequantizeLinear <axis = 0> (codes, scales, zeros)  y = Gather(table, ids) }"""
    model = with_weights(text, codes=codes(DEPTH, 8), scales=floats(DEPTH), zeros=codes(DEPTH))
    check(model, {"ids": np.arange(DEPTH)}, rtol=0, atol=0)


def test_dequantised_weights_that_the_model_rounds_stay_rounded():
    text = """g (float[3, 64] x) => (float[3, 20] y) {
        w = DequantizeLinear(codes, scale)  h = Cast <to = 16> (w)  r = Cast <to = 1> (h)  y = MatMul(x, r) }"""
    model = with_weights(
        text, codes=np.random.default_rng(0).integers(-127, 128, (64, 20), np.int8), scale=np.float32(0.0123)
    )
    check(model, feeds := {"x": floats(3, 64)}, interpreted(model, feeds), atol=2e-5)


def test_weights_from_steps_that_each_read_the_last_twice_take_linear_time():
    steps = " ".join(f"w{n + 1} = Max(w{n}, w{n})" for n in range(30))
    text = f"g (float[3, 64] x) => (float[3, 20] y) {{ {steps} w = Mul(w30, scale)  y = MatMul(x, w) }}"
    model = with_weights(text, w0=floats(64, 20), scale=np.float32(0.5))
    check(model, feeds := {"x": floats(3, 64)}, interpreted(model, feeds), atol=2e-5)
