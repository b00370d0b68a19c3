"""What a model says of its inputs and outputs."""

import json

import numpy as np
import pytest

import gearline
from gearline.cli import main
from tests.support import parse

POOL = parse("g (float[n, 3, h, 8] x) => (y) { y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x) }")
GEARS = [{"n": 1, "h": 4}, {"n": 2, "h": 9}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("info") / "model.gear"
    layouts = {"input_layouts": {"x": "NHWC"}, "output_layouts": {"y": "NC1HWC0"}}
    gearline.compile(POOL, gears=GEARS, output_types={"y": "f16"}, **layouts).save(path)
    return path


def test_each_gear_has_the_shapes_and_bytes_of_its_runs(path):
    model = gearline.load(path)
    (x,), (y,) = model.inputs, model.outputs
    assert (x.layout, x.nbytes, y.layout, y.nbytes) == ("NHWC", None, "NC1HWC0", None)
    assert [each.shape for each in x.gears] == [(1, 4, 8, 3), (2, 9, 8, 3)]
    for fed, got in zip(x.gears, y.gears, strict=True):
        result = model.run({"x": (feed := np.ones(fed.shape, fed.dtype))})["y"]
        assert (fed.nbytes, got.shape, got.nbytes, got.layout) == (feed.nbytes, result.shape, result.nbytes, y.layout)


def test_inspect_shows_the_same_with_the_instructions(path, capsys):
    def inspect(*flags):
        with pytest.raises(SystemExit):
            main(["inspect", str(path), *flags])
        return capsys.readouterr().out

    report, features = json.loads(inspect("--json")), gearline.load(path).info.features
    assert report["outputs"][0]["layout"] == "NC1HWC0"
    assert report["outputs"][0]["gears"][1] == {"shape": [2, 1, 4, 4, 16], "bytes": 1024}
    assert tuple(report["features"]) == features
    assert all(text in inspect() for text in ("NC1HWC0", "[2, 1, 4, 4, 16]", "1,024", *features))


def test_pixels_have_a_layout_and_only_fixed_numeric_tensors_a_size():
    model = gearline.compile(POOL, dims={"n": 1, "h": 4}, preprocess={"x": gearline.Image()}, target="aarch64")
    assert [(x.layout, x.nbytes, x.gears) for x in model.inputs + model.outputs] == [("NHWC", 96, ()), (None, 96, ())]
    assert model.info.features == ("asimd",)
    assert gearline.compile(parse("g (string[2] x) => (y) { y = Identity(x) }")).inputs[0].nbytes is None
