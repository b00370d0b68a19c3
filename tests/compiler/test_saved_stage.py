"""A compile that stops and goes on gives what one that never stopped gives."""

import json
import sys
import zlib

import numpy as np
import onnx
import pytest

import gearline
from gearline.cli import main
from gearline.onnx_io import custom
from tests.support import assert_same, parse, with_weights

RANDOM = np.random.default_rng(0)
NET = with_weights(
    """g (float[n, 16, h, 8] x) => (y) {
        c = Conv <pads = [1, 1, 1, 1], strides = [2, 1]> (x, w)  r = Relu(c)
        [head] m = MatMul(r, v)  y = Softmax(m) }""",
    w=RANDOM.standard_normal((32, 16, 3, 3), np.float32),
    v=RANDOM.standard_normal((8, 48), np.float32),
)
FEEDS = {"x": RANDOM.standard_normal((2, 16, 6, 8), np.float32)}
LOOP = parse("""g (float[n] x, float[t] past, string[2] words) => (y, present, text, noise) <int64 trips = {3}> {
    y = Loop(trips, "", x) <body = b (int64 i, bool go, float[k] v) => (bool on, float[k2] u) {
        on = Identity(go)  u = Concat <axis = 0> (v, x) }>
    present = Concat <axis = 0> (past, x)  text = StringConcat(words, words)  noise = RandomUniformLike(x) }""")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.stage"


def contents(model):
    program = model.program
    return program.image, program.plan, program.context, bytes(program.weights), program.tasks, model.outputs


@pytest.mark.parametrize("after", ["import", "layout", "optimise"])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (NET, {"output_types": {"y": np.float16}}),
        (NET, {"gears": [{"n": 1}, {"n": 2}], "dims": {"h": (1, 9)}, "precision": "int8", "keep_precision": ["head"]}),
        (LOOP, {"state": {"past": "present"}, "seed": 1}),
    ],
    ids=["plain", "gears", "loop"],
)
def test_the_result_is_the_same_program(source, options, after, path):
    gearline.save_stage(source, path, after=after, **options)
    assert contents(gearline.compile(path)) == contents(gearline.compile(source, **options))


def test_later_options_apply_until_a_stage_has_settled_them(path, tmp_path):
    gearline.save_stage(NET, path, after="import", dims={"h": 6})
    later = {"precision": "int8", "calibration": [FEEDS], "keep_precision": ["Conv"]}
    want = gearline.compile(NET, dims={"h": 6}, **later).run(FEEDS)["y"]
    np.testing.assert_array_equal(gearline.compile(path.read_bytes(), cache=tmp_path, **later).run(FEEDS)["y"], want)
    with pytest.raises(gearline.InvalidOption, match="after import, which has settled dims"):
        gearline.compile(path, dims={"n": 1})

    gearline.save_stage(path, path, target="aarch64")
    assert gearline.compile(path, streams=1, engines=["native", "host"]).info.target == "aarch64"
    for name, value in {"target": "x86-64", "precision": "f16", "tune": True}.items():
        with pytest.raises(gearline.InvalidOption, match=f"after optimise, which has settled {name}"):
            gearline.compile(path, **{name: value})
    for wrong in {"after": "import"}, {"after": "link"}, {"keep_source": True}, {"colour": 1}:
        with pytest.raises(gearline.InvalidOption):
            gearline.save_stage(path, path, **wrong)
    with pytest.raises(gearline.InvalidModel, match="needs the ONNX model itself"):
        gearline.check(path)


def test_another_release_and_damage_are_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gearline, "__version__", "9.9")
        gearline.save_stage(NET, path)
    with pytest.raises(gearline.InvalidFile, match=r"saved by Gearline 9\.9"):
        gearline.compile(path)
    gearline.save_stage(NET, path)
    data = path.read_bytes()
    flipped = [
        data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :] for place in (50, 73, 79, 300, len(data) - 1)
    ]
    for wrong in data[:20], data[:-1], *flipped:
        with pytest.raises(gearline.InvalidFile) as caught:
            gearline.compile(wrong)
        assert caught.value.stage == "load"


@pytest.mark.parametrize(
    "entry",
    [
        ["record", "subprocess", "Popen", "true"],
        ["record", "this", "anything"],
        ["record", "gearline.system.disk_cache", "DiskCache", ".", None, 0],
        ["record", "gearline.compiler.stages", "build"],
        ["array", [1], "object", 0],
        ["array", [1 << 40], "uint8", 0],
    ],
)
def test_a_stage_can_make_nothing_but_the_compilers_records(entry, path):
    gearline.save_stage(NET, path, after="import")
    data = path.read_bytes()
    end = 84 + int.from_bytes(data[72:80], "little")
    document = json.loads(data[84:end])
    text = json.dumps(document | {"table": [*document["table"], entry]}).encode()
    body = text + data[end:]
    with pytest.raises(gearline.InvalidFile, match="not well formed"):
        gearline.compile(data[:72] + len(text).to_bytes(8, "little") + zlib.crc32(body).to_bytes(4, "little") + body)
    assert "this" not in sys.modules


def double(k, x, y):
    for i in k.vectors(x.shape[0]):
        y.store((i,), x.load((i,)) * 2.0)


@pytest.mark.parametrize("how", [{"kernel": double}, {"function": lambda x: 2 * x}], ids=["kernel", "function"])
def test_a_registered_operator_is_needed_again(how, path, monkeypatch):
    gearline.register_op("Double", domain="staged", shapes=lambda x: (x.dtype, x.shape), **how)
    gearline.save_stage(parse("g (float[n] x) => (y) { y = staged.Double(x) }", staged=1), path)
    assert_same(gearline.compile(path).run({"x": [1, 2]})["y"], np.float32([2, 4]))
    monkeypatch.delitem(custom._registered, ("staged", "Double"))
    with pytest.raises(gearline.Unsupported, match="not registered: staged::Double"):
        gearline.compile(path)


def test_the_command_stops_and_goes_on_without_the_model(tmp_path, monkeypatch):
    def command(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        assert stopped.value.code == 0

    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load_from_string(NET.SerializeToString()), "net.onnx", save_as_external_data=True, location="data")
    command("compile net.onnx --stop-after import --dim n=2")
    for name in "net.onnx", "data":
        (tmp_path / name).unlink()
    command("compile net.stage")
    assert_same(gearline.load("net.gear").run(FEEDS)["y"], gearline.compile(NET, dims={"n": 2}).run(FEEDS)["y"])
