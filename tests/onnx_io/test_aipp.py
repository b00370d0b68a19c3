import numpy as np
import pytest

import gearline
from tests.pixels import RGB_TO_YUV, YUV_TO_RGB, expected, passing, random_pixels
from tests.support import parse

CAMERA = """\
aipp_op {
  aipp_mode: static
  input_format: YUV420SP_U8
  src_image_size_w: 32
  src_image_size_h: 20
  csc_switch: true
  rbuv_swap_switch: true
  crop: true
  load_start_pos_w: 6
  load_start_pos_h: 2
  crop_size_w: 24
  crop_size_h: 16
  resize: true
  resize_output_w: 9
  resize_output_h: 7
  padding: true
  left_padding_size: 1
  bottom_padding_size: 3
  padding_value: 0.5
  mean_chn_0: 104
  mean_chn_2: 123
  min_chn_1: 0.25
  var_reci_chn_0: 0.125
}
"""


@pytest.fixture
def compiled(tmp_path):
    def compile_with(text, model=None, **options):
        path = tmp_path / "aipp.cfg"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return gearline.compile(model or passing("1, 3, 10, 10"), preprocess=path, threads=1, **options)

    return compile_with


def test_every_step(compiled):
    x = random_pixels("NV12", 1, 20, 32)
    want = expected(
        x[0], "NV12", swap=True, crop=(2, 6, 16, 24), matrix=YUV_TO_RGB[::-1], resize=(7, 9), mean=(104, 0.25, 123),
        std=(8, 1, 1), pad=(0, 3, 1, 0), pad_value=0.5,
    )  # fmt: skip
    np.testing.assert_allclose(compiled(CAMERA).run({"x": x})["y"][0], want, atol=1e-4)


def test_untidy_files_read_as_clean_ones(compiled):
    untidy = "# für die Kamera\n\n" + CAMERA.replace(": ", " \t:  ").replace("\n", "  # note: {\r\n")
    want = compiled(CAMERA).preprocess
    for encoding in ("utf-8-sig", "utf-16", "latin-1"):
        assert compiled(untidy.encode(encoding)).preprocess == want


def test_blocks_choose_inputs_and_switches_gate_their_fields(compiled):
    model = parse("g (float[1,3,4,4] a, float[1,3,4,4] b, float[1,1,4,4] c) => (a, b, c) {}")
    text = """
        aipp_op { aipp_mode: static input_format: YUV400_U8 related_input_name: "c" crop_size_w: 99 var_reci_chn_0: 0 }
        aipp_op { aipp_mode: static input_format: XRGB8888_U8 related_input_rank: 1 matrix_r0c0: 5 top_padding_size: 1 }
        aipp_op {
          aipp_mode: static input_format: RGB888_U8 csc_switch: true matrix_r2c1: 7 output_bias_1: 3 input_bias_0: 99
          src_image_size_h: 6 crop: true load_start_pos_h: 1 single_line_mode: false
        }"""
    a, b, c = random_pixels("RGB", 1, 6, 4), random_pixels("XRGB", 1, 4, 4), random_pixels("GREY", 1, 4, 4)
    got = compiled(text, model).run({"a": a, "b": b, "c": c})
    matrix = [*RGB_TO_YUV[:2], [112, 7, -18]]
    np.testing.assert_array_equal(
        got["a"][0], expected(a[0], "RGB", crop=(1, 0, 4, 4), matrix=matrix, bias=(16, 3, 128))
    )
    np.testing.assert_array_equal(got["b"][0], expected(b[0], "XRGB", alpha_first=False))
    np.testing.assert_array_equal(got["c"], np.zeros((1, 1, 4, 4)))


def test_dynamic_mode(compiled):
    model = compiled("aipp_op { aipp_mode: dynamic input_format: RGB888_U8 max_src_image_size: 900 }")
    x = random_pixels("RGB", 1, 15, 20)
    got = model.run({"x": x, "x.crop": [[1, 2, 10, 10]], "x.mean": [[1, 2, 3]], "x.swap": [True]})["y"]
    np.testing.assert_array_equal(got[0], expected(x[0], "RGB", crop=(1, 2, 10, 10), mean=(1, 2, 3), swap=True))
    with pytest.raises(gearline.InvalidInput, match="max_src_image_size is 900"):
        model.run({"x": random_pixels("RGB", 1, 16, 20)})


def test_the_cache_follows_the_contents_of_the_file(compiled, tmp_path):
    for mean in (104, 7, 104):
        assert compiled(CAMERA.replace("104", str(mean)), cache=tmp_path / "cache").preprocess["x"].mean[0] == mean
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("crop_size_w", "crop_sise_w", "11:3.*crop_sise_w.*did you mean 'crop_size_w'"),
        ("crop_size_w: 24", "crop_size_w: 27", r"load_start_pos_w \+ crop_size_w\) is 33.*width of 32"),
        ("pos_h: 2", "pos_h: -2", "load_start_pos_h must be from 0"),
        ("size_h: 20", "size_h: 21", "src_image_size_h must be even"),
        ("output_w: 9", "output_w: 8", "resize_output_w is 8.*the model's is 10"),
        ("resize: true", "", "crop_size_h is 16.*the model's is 10"),
        ("104", "104.5", "mean_chn_0"),
        ("0.125", "nan", "var_reci_chn_0 must be finite"),
        ("YUV420SP_U8", "YUYV_U8", "input_format.*YUYV_U8.*RGB888_U8"),
        ("aipp_mode: static", "", "aipp_mode is missing"),
        ("static", "dynamic", "max_src_image_size is missing"),
        ("crop: true", "crop: true crop: true", "multiple.*crop"),
        ("crop: true", "related_input_rank: 1", "related_input_rank is 1"),
        ("crop: true", "related_input_name: 'z'", "related_input_name is 'z'"),
        ("crop: true", "support_rotation: true", "support_rotation is not supported"),
        ("}", "", "aipp.cfg"),
        (CAMERA, "# nothing", "no aipp_op block"),
        (CAMERA, CAMERA * 2, "two aipp_op blocks"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_name_the_field(compiled, old, new, words):
    with pytest.raises(gearline.InvalidOption, match=words):
        compiled(CAMERA.replace(old, new))


def test_a_missing_file(tmp_path):
    with pytest.raises(gearline.InvalidOption, match=r"absent\.cfg cannot be read"):
        gearline.compile(passing("1, 3, 4, 4"), preprocess=str(tmp_path / "absent.cfg"))
