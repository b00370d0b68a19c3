import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gearline
from gearline.layouts import convert
from tests.support import one_node

FOUR, FIVE = (["".join(order) for order in itertools.permutations(axes)] for axes in ("NCHW", "NCDHW"))
SOURCES = {
    "NC1HWC0": FOUR, "FRACTAL_Z": FOUR, "C1HWNCoC0": FOUR, "NDC1HWC0": FIVE, "FRACTAL_Z_3D": FIVE,
    "FRACTAL_NZ": ["ND", "NCHW"], "FRACTAL_ZZ": ["ND", "NCHW"], "NHWC": FOUR, "HWCN": FOUR, "DHWCN": FIVE,
    "FRACTAL_Z_3D_TRANSPOSE": FIVE, "FRACTAL_Z_C04": FOUR,
}  # fmt: skip


def numbered(shape, dtype=np.float32):
    """No element is 0, so padding shows."""
    return (np.arange(np.prod(shape, dtype=int)) % 113 + 1).astype(dtype).reshape(shape)


@pytest.mark.parametrize("layout", SOURCES)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_every_conversion_makes_a_round_trip(layout, data):
    source = data.draw(st.sampled_from(SOURCES[layout]))
    rank = data.draw(st.integers(0, 4)) if source == "ND" else len(source)
    long = [axis >= rank - 2 if "_NZ" in layout or "_ZZ" in layout else source[axis] in "NC" for axis in range(rank)]
    shape = [data.draw(st.sampled_from([1, 0, 3, 16, 17, 33] if is_long else [1, 2, 3])) for is_long in long]
    if layout == "FRACTAL_Z_C04":
        shape[source.index("C")] %= 5
    x = numbered(shape, data.draw(st.sampled_from([np.float32, np.int8, np.float16, ml_dtypes.bfloat16, np.int64])))
    there = convert(x, source, layout)
    back = convert(there, layout, source, shape=x.shape)
    assert np.count_nonzero(there) == x.size
    assert (back.dtype, back.shape, back.tobytes()) == (x.dtype, x.shape, x.tobytes())
    assert (there.flags.c_contiguous, back.flags.c_contiguous) == (True, True)
    assert not np.shares_memory(x, there)


@pytest.mark.parametrize(("dtype", "c0"), [(np.float32, 16), (np.uint8, 32)])
def test_each_element_lands_where_the_layout_says(dtype, c0):
    x, c1 = numbered((18, 35, 2, 3), dtype), -(-35 // c0)
    n, c, h, w = np.indices(x.shape)
    volume = numbered((18, 35, 4, 2, 3), dtype)
    vn, vc, vd, vh, vw = np.indices(volume.shape)
    matrices = numbered((2, 37, 35), dtype)
    b, row, column = np.indices(matrices.shape)
    stem = numbered((35, 3, 5, 2), dtype)
    sn, sc, sh, sw = np.indices(stem.shape)
    k = (sh * 2 + sw) * 4 + sc
    for array, source, layout, shape, place in [
        (stem, "NCHW", "FRACTAL_Z_C04", (-(-40 // c0), c1, c0, c0), (k // c0, sn // c0, sn % c0, k % c0)),
        (volume, "NCDHW", "FRACTAL_Z_3D_TRANSPOSE", (4 * -(-18 // c0) * 6, 3, 16, c0),
         ((vd * -(-18 // c0) + vn // c0) * 6 + vh * 3 + vw, vc // 16, vc % 16, vn % c0)),
        (x, "NCHW", "NC1HWC0", (18, c1, 2, 3, c0), (n, c // c0, h, w, c % c0)),
        (x, "NCHW", "FRACTAL_Z", (c1 * 6, 2, 16, c0), (c // c0 * 6 + h * 3 + w, n // 16, n % 16, c % c0)),
        (x, "NCHW", "C1HWNCoC0", (c1, 2, 3, 18, c0, c0), (c // c0, h, w, n, c % c0, c % c0)),
        (x, "NCHW", "CHWN", (35, 2, 3, 18), (c, h, w, n)),
        (volume, "NCDHW", "NDC1HWC0", (18, 4, c1, 2, 3, c0), (vn, vd, vc // c0, vh, vw, vc % c0)),
        (volume, "NCDHW", "FRACTAL_Z_3D", (4 * c1 * 6, 2, 16, c0),
         ((vd * c1 + vc // c0) * 6 + vh * 3 + vw, vn // 16, vn % 16, vc % c0)),
        (matrices, "ND", "FRACTAL_NZ", (2, c1, 3, 16, c0), (b, column // c0, row // 16, row % 16, column % c0)),
        (matrices, "ND", "FRACTAL_ZZ", (2, -(-37 // c0), c1, c0, c0),
         (b, row // c0, column // c0, row % c0, column % c0)),
    ]:  # fmt: skip
        want = np.zeros(shape, dtype)
        want[place] = array
        np.testing.assert_array_equal(convert(array, source, layout), want, layout, strict=True)


def test_one_blocked_layout_becomes_another():
    x = numbered((5, 20, 2, 3))
    got = convert(convert(x, "NCHW", "NC1HWC0"), "NC1HWC0", "FRACTAL_Z", shape=x.shape)
    np.testing.assert_array_equal(got, convert(x, "NCHW", "FRACTAL_Z"))


@pytest.mark.parametrize(
    ("shape", "arguments", "given_shape", "error", "words"),
    [
        ((1, 2, 3, 4), ("NCHW", "nhwc"), None, gearline.InvalidOption, "'nhwc' is not a layout"),
        ((1, 2, 3, 4), ("NCHW", "NDC1HWC0"), None, gearline.InvalidOption, "made from the axes NCDHW"),
        ((1, 5, 3, 3), ("NCHW", "FRACTAL_Z_C04"), None, gearline.InvalidInput, "at most 4 channels"),
        ((2, 3, 4), ("NCHW", "NHWC"), None, gearline.InvalidInput, "has 4 axes"),
        ((1, 1, 2, 2, 16), ("NC1HWC0", "NCHW"), None, gearline.InvalidOption, "needs shape="),
        ((1, 1, 2, 2, 16), ("NC1HWC0", "NCHW"), (1, 17, 2, 2), gearline.InvalidInput, r"\[1, 2, 2, 2, 16\]"),
        ((1, 1, 2, 2, 16), ("NC1HWC0", "NCHW"), (1, -1, 2, 2), gearline.InvalidOption, "must list lengths"),
    ],
)
def test_mistakes_are_named(shape, arguments, given_shape, error, words):
    with pytest.raises(error, match=words):
        convert(numbered(shape), *arguments, shape=given_shape)


@pytest.mark.parametrize(
    ("own", "layout", "shape"),
    [("NCHW", "FRACTAL_Z_C04", (18, 3, 3, 2)), ("NCDHW", "FRACTAL_Z_3D_TRANSPOSE", (3, 18, 2, 1, 2))],
)
def test_a_model_takes_and_gives_the_layouts_of_filters(own, layout, shape):
    x = numbered(shape)
    source, _ = one_node("Neg", x)
    model = gearline.compile(source, input_layouts={"x0": layout}, output_layouts={"y0": layout})
    np.testing.assert_array_equal(model.run({"x0": convert(x, own, layout)})["y0"], convert(-x, own, layout))
