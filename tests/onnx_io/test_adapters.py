import subprocess
import sys

import numpy as np
import onnx
import pytest

import gearline
from gearline import Image
from gearline.layouts import convert
from tests.pixels import YUV_TO_RGB, expected, passing, random_pixels
from tests.support import assert_same, parse, run

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("own", "layout"),
    [
        ("NCHW", "NHWC"), ("NCHW", "NC1HWC0"), ("NCHW", "FRACTAL_Z"), ("NCHW", "C1HWNCoC0"), ("NCHW", "FRACTAL_NZ"),
        ("NCDHW", "NDC1HWC0"), ("NCDHW", "FRACTAL_Z_3D"), ("NCHW", "FRACTAL_ZZ"),
    ],
)  # fmt: skip
def test_layouts_at_both_ends(own, layout):
    x = RNG.standard_normal((2, 19, 2, 3, 5)[: len(own)], np.float32)
    shape = ", ".join(map(str, x.shape))
    model = parse(f"g (float[{shape}] x) => (same, negated) {{ same = Identity(x) negated = Neg(x) }}")
    got = run(model, {"x": convert(x, own, layout)}, input_layouts={"x": layout}, output_layouts={"negated": layout})
    assert_same(got, [x, convert(-x, own, layout)], 0, 0)


@pytest.mark.parametrize("engines", [["native"], ["host"]])
def test_types_and_layouts_together_with_open_dims(engines):
    model, x = parse("g (float[n, h, w, 5] x) => (y) { y = Add(x, x) }"), RNG.integers(0, 99, (2, 5, 3, 4), np.uint8)
    (got,) = run(
        model, {"x": x}, engines=engines, input_types={"x": "u8"}, input_layouts={"x": ("NCHW", "NHWC")},
        output_types={"y": np.int8}, output_layouts={"y": ("NC1HWC0", "NHWC")},
    )  # fmt: skip
    assert_same(got, convert((x * 2).astype(np.int8), "NCHW", "NC1HWC0"))


def test_a_default_is_converted_with_its_input():
    model, x = passing("1, 2, 3, 4"), np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    model.graph.initializer.append(onnx.numpy_helper.from_array(x, "x"))
    assert_same(run(model, {}, input_types={"x": "f16"}, input_layouts={"x": "NHWC"}), [x])


def test_pixels_go_straight_into_a_convolution():
    model = parse("g (float[n, 3, 16, 16] x) => (y) { y = Conv<strides = [2, 2]>(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(RNG.standard_normal((8, 3, 4, 4), np.float32), "w"))
    image, x = Image(format="NV12", size=(30, 40), scale=1 / 255, mean=0.5, std=0.25), random_pixels("NV12", 2, 30, 40)
    floats = np.array([expected(p, "NV12", matrix=YUV_TO_RGB, resize=(16, 16), mean=127.5, std=63.75) for p in x])
    compiled = gearline.compile(model, preprocess={"x": image}, output_layouts={"y": "NHWC"}, threads=1)
    assert [task.kind for task in compiled.info.tasks] == ["preprocess", "conv"]
    assert_same(compiled.run({"x": x})["y"], run(model, {"x": floats})[0].transpose(0, 2, 3, 1), atol=1e-4)


@pytest.mark.parametrize("engines", [["native"], ["host"]])
def test_a_model_of_any_size_takes_the_size_of_the_image(engines):
    x, image = random_pixels("NV12", 1, 6, 10), Image(format="NV12", pad=(1, 0, 0, 2))
    (got,) = run(passing("n, 3, h, w", "uint8"), {"x": x}, preprocess={"x": image}, engines=engines)
    assert_same(got[0], expected(x[0], "NV12", matrix=YUV_TO_RGB, pad=image.pad).astype(np.uint8))


def test_grey_fills_three_channels_at_the_size_that_resize_gives():
    x = random_pixels("GREY", 1, 6, 10)
    (got,) = run(passing("n, 3, h, w"), {"x": x}, preprocess={"x": Image(format="GREY", resize=(4, 7))})
    assert_same(got[0], expected(x[0], "GREY", resize=(4, 7)).repeat(3, 0), atol=1e-4)


def test_the_rows_of_nv12_are_bounded_by_the_even_heights_in_range():
    image = Image(format="NV12", size=("h", 8))
    model = gearline.compile(passing("1, 3, 4, 4"), preprocess={"x": image}, dims={"h": (3, 99)})
    assert model.program.ranges == {"h*3/2": (6, 147)}
    assert model.info.arena_bytes() >= 0


def test_a_loaded_model_tells_its_settings_without_the_compiler(tmp_path):
    image = Image(size=("h", -1), mean=np.float32([1, 2, 3]), per_run=["crop"], layout="NCHW")
    model = gearline.compile(passing("2, 3, 4, 4"), preprocess={"x": image}, dims={"h": (1, 99)})
    assert [(x.name, x.dtype, x.shape) for x in model.inputs] == [
        ("x", np.uint8, (2, "h", "x[2]", 3)),
        ("x.crop", np.int32, ("x.crop[0]", 4)),
    ]
    assert model.preprocess == {"x": image}
    model.save(tmp_path / "m.gear")
    code = "import sys, gearline; print(gearline.load(sys.argv[1]).preprocess, {'onnx', 'llvmlite'} & {*sys.modules})"
    shown = subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.gear"], text=True)
    assert shown == f"{model.preprocess} set()\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input_types": {"z": "f16"}}, "input_types names 'z'"),
        ({"output_layouts": {"x": "NHWC"}}, "output_layouts names 'x'"),
        ({"output_types": {"y": "half"}}, r"output_types\['y'\]: 'half' is not a type"),
        ({"input_types": ["x"]}, "must be a dict"),
        ({"input_layouts": {"x": "NHW"}}, "'NHW' is not a layout"),
        ({"input_layouts": {"x": "NDHWC"}}, "has 5 axes"),
        ({"input_layouts": {"x": "FRACTAL_Z"}}, "Fix it with the option dims"),
        ({"preprocess": {"z": Image()}}, "preprocess names 'z'"),
        ({"preprocess": {"x": {"mean": 1}}}, "must map input names to gearline.Image"),
        ({"preprocess": {"x": Image()}, "input_types": {"x": "u8"}}, "preprocess decides"),
        ({"preprocess": {"x": Image(layout="NHWC")}}, "NHWC with 1 or 3 channels"),
        ({"preprocess": {"x": Image(crop=(0, 2, 8, 7))}}, r"left \+ width in crop is 9.*width of 8"),
        ({"preprocess": {"x": Image(format="NV12", size=(8, 9))}}, "width in size must be even"),
        ({"preprocess": {"x": Image(size=(9, 8), resize=False)}}, "height in size is 9.*the model's is 8"),
        ({"preprocess": {"x": Image(pad=(4, 4, 0, 0))}}, "pad is 8, which leaves nothing"),
        ({"preprocess": {"x": Image(mean=(1, 2, 3))}, "shapes": {"x": [1, 1, 8, 8]}}, "mean has 3 numbers"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(gearline.InvalidOption, match=words):
        gearline.compile(passing("n, 3, 8, 8"), **options)
