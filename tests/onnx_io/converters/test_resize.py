import numpy as np
import pytest

import gearline
from gearline.ops.gather import Gather
from gearline.ops.symbols import Bind
from tests.onnx_io.converters.neural import agrees, floats, ints, refused
from tests.support import imported, one_node, run

IMAGE = floats(2, 3, 5, 7)


def scales(*image):
    return np.float32([1, 1, *image])


@pytest.mark.parametrize(
    ("mode", "coordinates", "attributes"),
    [
        ("nearest", "half_pixel", {"nearest_mode": "floor"}),  # the first source is negative
        ("nearest", "tf_half_pixel_for_nn", {"nearest_mode": "floor", "opset": 11}),
        ("linear", "pytorch_half_pixel", {}),
        ("linear", "half_pixel_symmetric", {"antialias": 1}),
        ("cubic", "align_corners", {"exclude_outside": 1}),
    ],
)
def test_modes(mode, coordinates, attributes):
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "constants": [1, 2], **attributes}
    agrees("Resize", IMAGE, np.float32([]), scales(2.5, 0.6), **attributes)


def test_old_opsets():
    agrees("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7)
    agrees("Upsample", IMAGE, scales(3, 1.5), constants=[1], opset=9)
    agrees("Resize", IMAGE, scales(0.6, 1.7), constants=[1], opset=10)


def test_scales_and_sizes_from_data():
    agrees("Resize", IMAGE, None, np.float32([1.5, 0.5]), axes=[2, 3], mode="linear")
    policy = {"axes": [3, 2], "keep_aspect_ratio_policy": "not_larger"}
    agrees("Resize", IMAGE, None, None, ints(9, 9), symbolic=False, **policy)


@pytest.mark.parametrize(("factor", "gathers"), [(2, False), (0.3, True)])
def test_constant_scales_keep_the_shape_symbolic(factor, gathers):
    model, _ = one_node("Resize", IMAGE, None, scales(factor, 3), constants=[2], symbolic=True)
    kinds = {type(node.op) for node in imported(model).nodes}
    assert Bind not in kinds
    assert (Gather in kinds) == gathers


def test_a_third_picks_every_third_pixel():
    x = np.arange(9, dtype=np.float32)
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    agrees("Resize", x, None, np.float32([1 / 3]), constants=[2], expected=[x[::3]], **attributes)


def test_integers_are_rounded_and_saturate():
    x, expected = np.uint8([0, 0, 255, 255]), np.uint8([0, 0, 0, 58, 197, 255, 255, 255])
    agrees("Resize", x, None, None, ints(8), mode="cubic", constants=[3], expected=[expected])


def test_an_empty_axis_cannot_grow():
    with pytest.raises(gearline.InvalidInput, match="empty axis"):
        run(*one_node("Resize", floats(0), None, None, ints(2), symbolic=True))


def test_bad_resizes():
    refused("exactly one", "Resize", IMAGE, None, scales(2, 2), ints(1, 1, 2, 2))
    refused("must be positive", "Resize", IMAGE, None, scales(0, 2), constants=[2])
    refused("a length of scales", "Resize", IMAGE, None, scales(2))
    refused("not distinct", "Resize", IMAGE, None, np.float32([2, 2]), axes=[3, -1])


@pytest.mark.parametrize(("symbolic", "constants"), [(False, [2]), (True, [2]), (False, [])])
@pytest.mark.parametrize(("scale", "image"), [(0.7, (21, 42)), (0.9, (27, 54)), (1.3, (39, 78)), (1 / 3, (10, 20))])
def test_a_scale_that_float32_cannot_hold_loses_no_pixel(scale, image, symbolic, constants):
    inputs = floats(1, 1, 30, 60), None, scales(scale, scale)
    (y,) = agrees("Resize", *inputs, mode="linear", constants=constants, symbolic=symbolic, tolerance=1e-4)
    assert y.shape[2:] == image


@pytest.mark.parametrize("scale", [0.1, 0.7, 1.3, 1.5, 2.3])
def test_lengths_are_those_of_onnxruntime(scale):
    model, _ = one_node("Resize", floats(1), None, np.float32([scale]), constants=[2], symbolic=True)
    with gearline.compile(model) as compiled:
        lengths = [len(compiled.run({"x0": np.zeros(n, np.float32)})["y0"]) for n in range(500)]
    assert lengths == (np.arange(500, dtype=np.float32) * np.float32(scale)).astype(int).tolist()


def test_repeating_an_inputs_pixels_changes_no_layout():
    x = floats(1, 24, 16, 20)
    model, feeds = one_node("Resize", x, None, scales(2, 3), constants=[2], symbolic=False)
    compiled = gearline.compile(model)
    np.testing.assert_array_equal(*compiled.run(feeds).values(), x.repeat(2, 2).repeat(3, 3))
    assert {task.kind for task in compiled.program.tasks} == {"loop"}
