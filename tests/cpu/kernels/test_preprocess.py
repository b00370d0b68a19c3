import numpy as np
import PIL.Image
import pytest

import gearline
from gearline import Image
from gearline.fallback.interpreter import interpret
from gearline.onnx_io.adapters import Boundary
from gearline.target import find_target, host_features
from tests.fuzz.guards import guarded_like
from tests.pixels import NARROW, RGB_TO_YUV, YUV_TO_RGB, expected, passing, random_pixels
from tests.support import imported

FORMATS = ["RGB", "XRGB", "GREY", "NV12"]
TARGETS = [name for name in ("x86-64", "x86-64-v3") if find_target(name).features <= host_features() >= {"sse2"}]


def compiled(image, shape, **options):
    return gearline.compile(passing(shape), preprocess={"x": image}, **{"threads": 1, "engines": ["native"], **options})


def channels_of(format_):
    return 1 if format_ == "GREY" else 3


@pytest.mark.parametrize("left", [4, 5])
@pytest.mark.parametrize("format_", FORMATS)
def test_the_integer_steps_are_exact(format_, left):
    matrix = {"NV12": YUV_TO_RGB, "GREY": None}.get(format_, RGB_TO_YUV)
    steps = {"swap": left == 5, "alpha_first": left == 5, "crop": (3, left, 19, 37), "pad": (1, 2, 3, 0)}
    image = Image(format=format_, size=(24, 42), matrix=matrix, resize=False, pad_value=-7, **steps)
    x, shape = random_pixels(format_, 2, 24, 42), f"n, {channels_of(format_)}, 22, 40"
    want = [expected(one, format_, matrix=matrix, pad_value=-7, **steps) for one in x]
    np.testing.assert_array_equal(compiled(image, shape).run({"x": x})["y"], want)
    graph = imported(passing(shape), boundary=Boundary(preprocess={"x": image}))
    np.testing.assert_array_equal(interpret(graph, [x])[0], want)


def test_known_colours():
    frame = np.array([[[235, 235, 100, 100], [235, 235, 100, 100], [128, 128, 110, 150]]], np.uint8)
    rgb = compiled(Image(format="NV12"), "1, 2, 4, 3").run({"x": frame})["y"]
    assert rgb[0, 0, 1:3].tolist() == [[255, 255, 255], [133, 87, 62]]
    bgr = compiled(Image(format="NV12", to="BGR"), "1, 2, 4, 3").run({"x": frame})["y"]
    np.testing.assert_array_equal(bgr, rgb[..., ::-1])
    grey = compiled(Image(), "1, 1, 2, 4").run({"x": rgb.astype(np.uint8)})["y"]
    assert grey[0, 0, 0, 1:3].tolist() == [255, (77 * 133 + 150 * 87 + 29 * 62 + 128) // 256]


@pytest.mark.parametrize(
    ("format_", "target"), [*((f, "host") for f in FORMATS), *((f, t) for f in ("RGB", "NV12") for t in TARGETS)]
)
def test_per_run_values_on_sources_of_any_size_stay_in_their_buffers(format_, target):
    colour, channels = format_ != "GREY", channels_of(format_)
    fields = ["crop", "mean", "std", "pad", "pad_value", *["swap", "alpha_first", "matrix", "bias"] * colour]
    image = Image(format=format_, size=("h", "w"), per_run=fields)
    model, rng = compiled(image, f"n, 21, 35, {channels}", target=target), np.random.default_rng(0)
    graph = imported(passing(f"n, 21, 35, {channels}"), boundary=Boundary(preprocess={"x": image}))
    smallest = 2 if format_ == "NV12" else 1
    for height, width in [(smallest, smallest), (6, 2), (2, 70), (46, 18), (64, 130)]:
        x, settings = random_pixels(format_, 3, height, width), []
        for n in range(3):
            top, left = rng.integers((height, width)) if n else (0, 0)
            lengths = rng.integers(1, (height - top + 1, width - left + 1)) if n == 1 else (height - top, width - left)
            values = {
                "crop": np.int32([top, left, *lengths]), "pad": rng.integers(0, 11, 4, np.int32),
                "mean": rng.random(channels, np.float32) * 99, "std": rng.random(channels, np.float32) + 1,
                "pad_value": np.float32(n), "swap": n == 1, "alpha_first": n == 2,
                "matrix": rng.integers(-99, 299, (3, 3), np.int32), "bias": rng.integers(0, 99, 3, np.int32),
            }  # fmt: skip
            settings.append({field: values[field] for field in fields})
        feeds = {f"x.{field}": np.array([one[field] for one in settings]) for field in fields}
        want = [
            expected(pixels, format_, resize=(21 - sum(one["pad"][:2]), 35 - sum(one["pad"][2:])), **one)
            for pixels, one in zip(x, settings, strict=True)
        ]
        for at_end in (True, False):
            feeds["x"] = guarded_like(x, at_end=at_end, copy=True)
            out = guarded_like(np.empty((3, 21, 35, channels), np.float32), at_end=at_end, copy=False)
            model.run(feeds, out={"y": out})
            np.testing.assert_allclose(out.transpose(0, 3, 1, 2), want, atol=1e-4, rtol=0)
        np.testing.assert_allclose(interpret(graph, [feeds[x.name] for x in graph.inputs])[0], out, atol=1e-4, rtol=0)


@pytest.mark.parametrize("format_", FORMATS)
def test_the_antialiased_resize_is_within_one_level_of_pillow(format_):
    image = Image(format=format_, size=(-1, -1), antialias=True, per_run=["crop"])
    model = compiled(image, f"1, {channels_of(format_)}, 20, 36")
    matrix = YUV_TO_RGB if format_ == "NV12" else None
    for height, width, top, left in [(2, 2, 0, 0), (10, 18, 0, 0), (40, 72, 0, 0), (22, 300, 1, 7), (400, 30, 9, 1)]:
        x = guarded_like(random_pixels(format_, 1, height, width), at_end=True, copy=True)
        levels = expected(x[0], format_, matrix=matrix, bias=NARROW)[:, top:, left:].astype(np.uint8)
        want = [np.array(PIL.Image.fromarray(plane).resize((36, 20), PIL.Image.BILINEAR)) for plane in levels]
        errors = model.run({"x": x, "x.crop": [[top, left, -1, -1]]})["y"][0] - want
        assert abs(errors).max() <= 1
        assert abs(errors.mean()) < 0.4


@pytest.fixture(scope="module")
def open_to_all():
    fields = ["crop", "pad", "std", "matrix", "bias"]
    return compiled(Image(format="NV12", size=("h", "w"), per_run=fields, max_bytes=600), "n, 3, 8, 8")


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("crop", [[0, 0, 13, 4]], r"crop has top \+ height = 13, which is outside the image's height of 12"),
        ("crop", [[0, 0, 4, 4], [0, 15, 4, 2]], r"crop has left \+ width = 17"),
        ("crop", [[-1, 0, 4, 4]], "crop has its top at -1"),
        ("crop", [[0, 16, -1, -1]], "crop has its left at 16"),
        ("crop", [[0, 0, 0, 4]], "crop has the height 0"),
        ("crop", [[0, 0, 4, -2]], "crop has -2"),
        ("crop", [[2**31 - 1] * 4], "crop has 2147483647"),
        ("crop", [[0, 0, 4, 4]] * 3, "x.crop must have 1 row or 2, one for each image, but has 3"),
        ("crop", np.zeros((0, 4), np.int32), "x.crop must have 1 row or 2"),
        ("pad", [[4, 4, 0, 0]], "pad takes 8, which leaves nothing of the height 8"),
        ("pad", [[0, 0, -1, 0]], "pad has -1"),
        ("std", [[1, 0, 1]], "std is 0 for channel 1"),
        ("bias", [[0, 0, 256]], "bias has 256"),
        ("matrix", np.full((1, 3, 3), 1 << 20, np.int32), "matrix has 1048576"),
        ("", np.zeros((2, 18, 15), np.uint8), "width in size must be even for NV12, but is 15"),
        ("", np.zeros((2, 16, 16), np.uint8), "height in size must be even for NV12, but 16 rows"),
        ("", np.zeros((2, 0, 16), np.uint8), "height in size must be from 1"),
        ("", np.zeros((2, 18, 40), np.uint8), "720 bytes, but max_bytes is 600"),
    ],
)
def test_bad_values_in_a_run_are_named_and_leave_the_model_usable(open_to_all, field, value, words):
    x = random_pixels("NV12", 2, 12, 16)
    with pytest.raises(gearline.InvalidInput, match=words):
        open_to_all.run({"x": x} | {f"x.{field}".rstrip("."): value})
    want = [expected(one, "NV12", matrix=YUV_TO_RGB, resize=(8, 8)) for one in x]
    np.testing.assert_allclose(open_to_all.run({"x": x})["y"], want, atol=1e-4)


def test_no_images(open_to_all):
    assert open_to_all.run({"x": np.zeros((0, 18, 16), np.uint8)})["y"].shape == (0, 3, 8, 8)


def test_a_crop_that_needs_a_resize_is_refused_without_one():
    model, x = compiled(Image(size=(9, 9), resize=False, per_run=["crop"]), "1, 3, 4, 4"), random_pixels("RGB", 1, 9, 9)
    got = model.run({"x": x, "x.crop": [[5, 5, 4, 4]]})["y"]
    np.testing.assert_array_equal(got[0], expected(x[0], "RGB", crop=(5, 5, 4, 4)))
    with pytest.raises(gearline.InvalidInput, match="crop and pad give the height 9, not the model's 4"):
        model.run({"x": x})


def test_threads_do_not_change_the_result():
    image, x = Image(format="NV12", size=(300, 400), antialias=True), random_pixels("NV12", 2, 300, 400)
    one, two = (compiled(image, "2, 3, 99, 99", threads=threads).run({"x": x})["y"] for threads in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_it_compiles_for_aarch64():
    for antialias in (False, True):
        model = compiled(Image(format="NV12", size=(-1, -1), antialias=antialias), "1, 9, 9, 3", target="aarch64")
        assert "preprocess" in [task.kind for task in model.info.tasks]
