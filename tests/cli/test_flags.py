"""Gearline's own flags for compiling, and atc's."""

import inspect
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest

import gearline
from gearline.cli import main
from gearline.cli.atc import AtcFlags
from gearline.system.cpus import host_architecture
from tests.support import parse

AIPP = "aipp_op { aipp_mode: static  input_format: RGB888_U8  mean_chn_0: 100 }"
SHAPES = "--input_shape='in:0:-1,3,8,8'"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("""g (float[n, 3, h, w] "in:0") => (y) {
        [conv] c = Conv("in:0", k)  ["relu #1"] "r:0" = Relu(c)
        [split] y, z = Split <axis = 1, num_outputs = 2> ("r:0")
    }""")
    weights = np.random.default_rng(0).standard_normal((32, 3, 3, 3), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "k"))
    onnx.save(model, "m.onnx")


def atc(**flags):
    return AtcFlags(**flags).options("m.onnx", None)


def test_every_option_of_compile_has_a_flag(monkeypatch):
    given = {}

    def compile(source, **options):
        given.update(options)
        raise gearline.Error

    names = set(inspect.signature(gearline.compile).parameters)
    monkeypatch.setattr(gearline, "compile", compile)
    Path("samples").mkdir()
    for name in "ba":
        np.savez(f"samples/{name}.npz", **{name: np.zeros(1)})
    line = """compile m.onnx --dim n=1 --shape x=1 --outputs y --engines native --freeze --gear h=1,w=2 --gear h=3,w=4
        --target aarch64 --keep-source --disable gelu --state a=b --seed 0 --tune --cache c --streams 2 --weight-pool 3M
        --mark conv=stream=7,stage=1 --precision f16 --weights int4 --keep-precision Conv --calibration samples
        --tolerance 0.1 --image x={"mean":[1,2,3]} --input-type x=f16 --output-type y=u8 --input-layout x=NHWC
        --output-layout y=NCHW,NHWC --padding mask"""
    with pytest.raises(SystemExit):
        main(line.split())
    assert names - set(given) == {"source", "example_inputs", "dynamic_shapes"}  # a file is no module
    assert given["gears"] == [{"h": 1, "w": 2}, {"h": 3, "w": 4}]
    assert (given["weight_pool"], given["marks"]) == (3 << 20, {"conv": {"stream": "7", "stage": 1}})
    assert [list(sample) for sample in given["calibration"]] == [["a"], ["b"]]
    assert given["preprocess"] == {"x": gearline.Image(mean=(1, 2, 3))}
    assert (given["input_layouts"], given["output_layouts"]) == ({"x": "NHWC"}, {"y": ("NCHW", "NHWC")})


def test_an_atc_command_line(cli, capsys):
    Path("aipp.cfg").write_text(AIPP)
    Path("keep.cfg").write_text("conv")
    line = f"""compile --model=m.onnx --framework=5 --output=net.v1 {SHAPES} --dynamic_batch_size=2,4
        --input_format=NCHW --out_nodes='split:1;r:0' --output_type=split:1:FP16 --insert_op_conf=aipp.cfg
        --precision_mode=force_fp16 --keep_dtype=keep.cfg --enable_single_stream=true --disable_reuse_memory=1
        --disable gelu --keep-source"""
    cli(line)
    report = cli("inspect net.v1.gear --json")
    assert report["gears"] == [{"batch": 2}, {"batch": 4}]
    assert report["inputs"][0]["shape"] == ["batch", 8, 8, 3]
    assert [(y["name"], y["type"]) for y in report["outputs"]] == [("z", "float16"), ("r:0", "float32")]
    assert report["precision"] == {"products": "f16", "weights": None, "kept": ["conv"]}
    assert report["arena_bytes"] > 0
    assert gearline.load("net.v1.gear").program.options.disable == ("gelu", "reuse_memory")
    shown = cli("inspect net.v1.gear")
    for text in "batch=2; batch=4", "f16, except conv", "1; events: 0", "in:0: RGB,", "mean=[100.0", "other processors":
        assert text in shown
    assert cli("run net.v1.gear --random --json")["outputs"][0]["shape"] == [2, 16, 6, 6]
    assert "The gears are: batch=2; batch=4" in cli("run net.v1.gear --length batch=3", 1)
    assert "--input-type, " in cli("run net.v1.gear --input-type x=f16 --output-layout y=NHWC", 1)


def test_shapes_ranges_and_gears():
    assert atc(input_shape=" a : -1 , 3 ; b:-1;c: ;", dynamic_dims="1,20; 2,40;") == {
        "shapes": {"a": ["a[0]", 3], "b": ["b[0]"], "c": []},
        "gears": [{"a[0]": 1, "b[0]": 20}, {"a[0]": 2, "b[0]": 40}],
    }
    assert atc(input_shape="a:1,-1,-1,3;b:-1,3,-1,-1", dynamic_image_size="4,5;6,7") == {
        "shapes": {"a": [1, "height", "width", 3], "b": [-1, 3, "height", "width"]},
        "gears": [{"height": 4, "width": 5}, {"height": 6, "width": 7}],
    }
    assert atc(input_shape_range="a:0:[8~20,3,-1]") == {
        "shapes": {"a:0": ["a:0[0]", 3, "a:0[2]"]},
        "dims": {"a:0[0]": (8, 20), "a:0[2]": (0, 1 << 48)},
    }
    assert atc(input_shape="a:-1,3", input_shape_range="a:[1~9,3]", dynamic_batch_size="4")["dims"] == {"batch": (1, 9)}


def test_types_and_switches():
    assert atc(output_type="UINT8", input_fp16_nodes="a; b") == {
        "input_types": {"a": "f16", "b": "f16"},
        "output_types": {"y": "u8"},
    }
    assert atc(output_type="FP16", out_nodes="conv:0")["output_types"] == {"c": "f16"}
    assert atc(enable_single_stream="false", disable_reuse_memory="0") == {}
    assert atc(precision_mode="allow_mix_precision_bf16") == {"precision": "bf16"}


def test_flags_for_ascend_get_a_notice(capsys):
    assert atc(soc_version="Ascend310") == {}
    assert "--soc_version concerns only Ascend" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_untidy_list_of_nodes_reads_like_a_clean_one(encoding):
    Path("keep.cfg").write_bytes("  OpType:: Conv  # why\r\n# café\r\n\r\n\trelu #1 \r\nconv".encode(encoding))
    assert atc(keep_dtype="keep.cfg") == {"keep_precision": ["conv", "relu #1"]}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--framework=3", "must be 5"),
        ("--input_shape=a", "takes a value such as"),
        ("--input_shape=a:1x3", "takes a value such as"),
        ("--input_shape='a:1;a:2'", "twice"),
        ("--input_shape=nobody:1", "'nobody', which this model does not have"),
        ("--input_shape=a:1,2 --input_shape_range=a:[1,3]", "disagree"),
        ("--dynamic_batch_size=1,2", "needs a -1 on axis 0"),
        (f"{SHAPES} --dynamic_batch_size=1,x", "a length for each"),
        (f"{SHAPES} --dynamic_batch_size=1,1", "distinct"),
        (f"{SHAPES} --dynamic_dims=1,2", "a length for each"),
        (f"{SHAPES} --dynamic_dims=1 --dynamic_batch_size=1", "exclude each other"),
        ("--input_shape=a:1,-1,-1,3 --input_format=NCHW --dynamic_image_size=2,2", "on axes [1, 2]"),
        ("--input_format=NC", "one of NCHW"),
        ("--out_nodes=split:2", "last output is 1"),
        ("--out_nodes=cnv:0", "The nearest are: ['conv:0'"),
        ("--output_type=INT3", "one of FP32"),
        ("--precision_mode=fast", "force_fp16"),
        ("--precision_mode=force_fp16 --precision int8", "given by both"),
        ("--keep_dtype=missing.cfg", "cannot be read"),
        ("--keep_dtype=keep.cfg", "Line 2 of keep.cfg names 'Conv'"),
        ("--enable_single_stream=maybe", "one of true"),
        ("--gear 4", "such as batch=8"),
        ("--weight-pool lots", "number of bytes"),
        ("--mark conv=side", "such as conv1="),
        ("--image x=[1]", "--image takes"),
        ("""--image 'x={"meen": 1}'""", "did you mean 'mean'"),
        ("--calibration .", "no .npz file"),
    ],
)
def test_mistakes(cli, flags, complaint):
    Path("keep.cfg").write_text("conv\nConv\n")
    assert complaint in cli(f"compile m.onnx {flags}", 1)
    assert not Path("m.gear").exists()


def test_the_model_is_named_once(cli):
    for line in "compile --framework=5", "compile m.onnx --model=m.onnx":
        assert "Name the model once" in cli(line, 2)


@pytest.mark.filterwarnings("default")
def test_a_photo_runs_on_a_file_for_another_processor(cli, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path / "cache"))
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
    PIL.Image.fromarray(pixels).save("photo.png")
    foreign = "x86-64-v2" if host_architecture() == "aarch64" else "aarch64"
    cli(f"compile m.onnx --image in:0={{}} --target {foreign} --keep-source")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["run", "m.gear", "-i", "in:0=photo.png", "-o", "out.npz"])
    assert capsys.readouterr().err.startswith(f"note: The model is compiled for {foreign.split('-')[0]}")
    want = gearline.compile("m.onnx").run({"in:0": pixels.transpose(2, 0, 1)[None].astype(np.float32)})["y"]
    np.testing.assert_allclose(np.load("out.npz")["y"], want, atol=1e-2)
    Path("broken.jpg").write_text("no")
    assert "cannot be read as an image" in cli("run m.gear -i in:0=broken.jpg", 1)


@pytest.mark.linux
def test_export(cli):
    cli("compile m.onnx -o my-net.gear --target aarch64")
    report = cli("export my-net.gear -o a/b --json")
    assert (report["target"], list(report["files"])) == ("aarch64", [f"a/b/my_net.{x}" for x in ("h", "o", "weights")])
    assert "int net_run(" in (cli("export m.onnx --name net") and Path("net.h").read_text())
    assert "will not do" in cli("export m.onnx --name ../net", 1)
    assert "cannot be written" in cli("export my-net.gear -o m.onnx", 1)
