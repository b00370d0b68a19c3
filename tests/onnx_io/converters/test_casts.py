import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import gearline
from tests.support import check, imported, one_node

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = [*FLOAT8, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]


def check_cast(x, want, opset=28, **attributes):
    """Both as an input and as a constant."""
    for constants in ((), (0,)):
        to = helper.np_dtype_to_tensor_dtype(want.dtype)
        check(*one_node("Cast", x, opset=opset, to=to, constants=constants, **attributes), [want], rtol=0, atol=0)


def all_values(name):
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(name).bits
    return np.arange(1 << bits, dtype=np.uint8).view(name)


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS, "float8_e8m0fnu"])
def test_every_code_widens(name):
    x = all_values(name)
    check_cast(x, x.astype(np.float32))


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("saturate", [0, 1])
def test_ties_and_overflow(name, saturate):
    values = all_values(name).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    limit, step = values[-1], values[-1] - values[-2]
    edges = np.concatenate([[-limit - step], values, [limit + step]])
    ties = (edges[1:] + edges[:-1]) / 2
    special = np.array([np.inf, -np.inf, 1e30, -1e-30, *[np.nan] * (name in FLOAT8)], np.float32)
    x = np.concatenate([edges, ties, np.nextafter(ties, edges[1:]), np.nextafter(ties, edges[:-1]), special])
    with np.errstate(all="ignore"):
        check_cast(x, (x.clip(-limit, limit) if saturate else x).astype(name), saturate=saturate)


def test_float64_is_rounded_once():
    check_cast(np.array([1.0625 + 1e-12, 1.0625]), np.array([1.125, 1]).astype("float8_e4m3fn"))


def test_infinity_saturates_to_unsigned_zero_types_from_opset_24():
    x = np.array([np.inf, 1e9], np.float32)
    check_cast(x, np.array([np.nan, 240]).astype("float8_e4m3fnuz"), opset=23)
    check_cast(x, np.array([240, 240]).astype("float8_e4m3fnuz"), opset=24)


@pytest.mark.parametrize(
    ("round_mode", "saturate", "codes"),
    [
        ("up", 1, [0, 0, 127, 128, 128, 254, 254, 255]),
        ("down", 1, [0, 0, 127, 127, 127, 254, 254, 255]),
        ("nearest", 0, [255, 255, 127, 127, 128, 255, 255, 255]),
    ],
)
def test_powers_of_two(round_mode, saturate, codes):
    x = np.array([0, 1e-60, 1, 1.25, 1.5, 1e60, np.inf, np.nan])
    check_cast(x, np.array(codes, np.uint8).view("float8_e8m0fnu"), round_mode=round_mode, saturate=saturate)


def test_narrow_integers_wrap():
    check_cast(np.array([7, 8, -9, 1 << 40]), np.array([7, -8, 7, 0]).astype("int4"))
    check_cast(np.float32([-8.5, -0.5, 7.9, 8, 300, 1e10, np.nan]), np.array([-8, 0, 7, -8, -4, 0, 0]).astype("int4"))


def test_bitcast_needs_equal_widths():
    with pytest.raises(gearline.InvalidModel, match="uint8 has 8 bits, but int4 has 4"):
        imported(one_node("BitCast", np.zeros(2, np.uint8), opset=26, to=22)[0])


@pytest.mark.parametrize(
    ("x", "want"),
    [
        (np.float64([1 + 2**-8 + 2**-40, -1 - 2**-8 - 2**-40, 1 + 2**-8]), [1 + 2**-7, -1 - 2**-7, 1]),
        (np.int32([2**30 + 2**22 + 1, 2**30 + 2**22]), [2**30 + 2**23, 2**30]),
        (np.int64([2**62 + 2**54 + 1, -(2**62) - 2**54 - 1, 2**62 + 2**54]), [2**62 + 2**55, -(2**62) - 2**55, 2**62]),
    ],
)
def test_a_cast_to_bfloat16_rounds_once(x, want):
    check_cast(x, np.array(want, np.float32).astype(ml_dtypes.bfloat16))
