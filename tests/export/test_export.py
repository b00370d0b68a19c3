"""Exported models in C programs: on this processor, and on others under emulation."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import gearline
from gearline import target
from gearline.export import default_name, export
from gearline.export.processor import KNOWN_FEATURES
from tests.api.models import with_host_node
from tests.support import interpreted, one_node, parse

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_model.c"
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings", "-Wl,-z,text"]
ARM = {"cc": "aarch64-linux-gnu-gcc", "emulator": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]}

NETWORK = """g (float[n, 3, 40, 40] x) => (float[n, 400, 20] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, first)  b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1]> (b, square)
    d = Conv(c, wide)  e = Sigmoid(d)  f = Conv <group = 96, pads = [1, 1, 1, 1]> (e, deep)
    p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)
    shape = Constant <value_ints = [0, 96, 400]> ()  r = Reshape(p, shape)  t = Transpose <perm = [0, 2, 1]> (r)
    l = LayerNormalization(t, scale)  k = Transpose <perm = [0, 2, 1]> (l)
    s = MatMul(l, k)  w = Softmax(s)  o = MatMul(w, l)  m = MatMul(o, last)  y = Gelu(m)
}"""
WEIGHTS = {
    "first": (32, 3, 3, 3), "square": (32, 32, 3, 3), "wide": (96, 32, 1, 1), "deep": (96, 1, 3, 3), "scale": (96,),
    "last": (96, 20),
}  # fmt: skip


def needs(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"needs {' and '.join(tools)}")


pytestmark = needs("cc")
needs_arm = needs("qemu-aarch64", "aarch64-linux-gnu-gcc")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_weights(text, shapes):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(normal(*shape) / 8, n) for n, shape in shapes.items())
    return model


class Example:
    """The C example, built for a model."""

    def __init__(self, source, cc="cc", emulator=(), **options):
        self.model, self.emulator = gearline.compile(source, engines=["native"], threads=1, **options), list(emulator)
        export(self.model.program, Path(), "model")
        subprocess.run([cc, "-std=c11", *STRICT, "-I.", EXAMPLE, "model.o", "-lm", "-pthread", "-o", "run"], check=True)

    def call(self, *inputs, threads=1):
        arguments = []
        for number, x in enumerate(inputs):
            x.tofile(f"{number}.bin")
            arguments += [f"{number}.bin", ",".join(map(str, x.shape))]
        command = [*self.emulator, "./run", "model.weights", str(threads), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    def __call__(self, *inputs, threads=1):
        result = self.call(*inputs, threads=threads)
        assert result.returncode == 0, result.stderr
        lines = zip(map(str.split, result.stdout.splitlines()), self.model.outputs, strict=True)
        return [np.fromfile(path, y.dtype).reshape(list(map(int, shape))) for (path, *shape), y in lines]

    def agrees(self, *inputs, threads=1):
        wanted = self.model.run({value.name: x for value, x in zip(self.model.inputs, inputs, strict=True)})
        for got, want in zip(self(*inputs, threads=threads), wanted.values(), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    "machine", [{}, pytest.param(ARM | {"target": "aarch64"}, marks=needs_arm)], ids=["here", "arm"]
)
def test_a_network_with_every_heavy_kernel_gives_the_right_answer(machine):
    source, x = with_weights(NETWORK, WEIGHTS), normal(1, 3, 40, 40)
    example = Example(source, **machine)
    kinds = {task.kind for task in example.model.info.tasks}
    assert {"conv", "winograd", "expand_depthwise", "norm", "attention", "matmul"} <= kinds
    (got,), (want,) = example(x, threads=2), interpreted(source, {"x": x})
    np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max())


@needs_arm
def test_int8_on_arm_uses_dot_products_and_refuses_a_processor_without_them():
    text = """g (float[1, 16, 9, 9] x) => (y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w)  r = Relu(c)  t = Transpose <perm = [0, 2, 3, 1]> (r)  y = MatMul(t, v)
    }"""
    source, x = with_weights(text, {"w": (64, 16, 3, 3), "v": (64, 40)}), normal(1, 16, 9, 9)
    example = Example(source, **ARM, target="neoverse-n1", precision="int8")
    code = example.model.program.image.code
    words = np.frombuffer(code, np.uint32, len(code) // 4)
    assert (words & 0xBFE0FC00 == 0x0E809400).any() or (words & 0xBFC0F400 == 0x0F80E000).any()  # sdot's two forms
    (got,), (exact,) = example(x, threads=2), interpreted(source, {"x": x})
    np.testing.assert_allclose(got, exact, atol=0.03 * abs(exact).max())
    here = gearline.compile(source, precision="int8", threads=1).run({"x": x})["y"]
    np.testing.assert_allclose(got, here, atol=0.003 * abs(exact).max())  # a code may round the other way
    example.emulator += ["-cpu", "cortex-a53"]
    assert example.call(x).stderr.startswith("error 4:")


@needs_arm
def test_int8_on_arm_uses_matrix_instructions_and_refuses_a_processor_without_them():
    text = """g (uint8[n, 24, 3, 5] x) => (y) {
        c = ConvInteger <pads = [1, 1, 1, 1]> (x, w, zero, middle)  q = Cast <to = 3> (c)
        t = Transpose <perm = [0, 2, 3, 1]> (q)  y = MatMulInteger(t, v)
    }"""
    source, rng = parse(text), np.random.default_rng(0)
    w, v = rng.integers(0, 256, (40, 24, 3, 3), np.uint8), rng.choice(np.array([-128, 127], np.int8), (40, 19))
    weights = {"w": w, "v": v, "zero": np.array(7, np.uint8), "middle": np.array(100, np.uint8)}
    source.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    example = Example(source, **ARM, target="neoverse-v2")
    code = example.model.program.image.code
    assert (np.frombuffer(code, np.uint32, len(code) // 4) & 0xFFE0FC00 == 0x4E80A400).any()  # smmla
    for count in 1, 2:
        x = rng.integers(0, 256, (count, 24, 3, 5), np.uint8)
        np.testing.assert_array_equal(example(x, threads=2), interpreted(source, {"x": x}))
    example.emulator += ["-cpu", "neoverse-n1"]
    assert example.call(x).stderr.startswith("error 4:")


@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a C compiler for x86-64")
def test_an_older_x86_processor_is_refused():
    example = Example(parse("g (float[3] x) => (y) { y = Neg(x) }"), target="x86-64-v3")
    for cpu, status in ("Nehalem", 1), ("SandyBridge", 1), ("Haswell", 0):
        example.emulator = ["qemu-x86_64", "-cpu", cpu]
        result = example.call(normal(3))
        assert (result.returncode, "error 4:" in result.stderr) == (status, status == 1)


def test_every_feature_that_a_target_may_need_has_a_test():
    needed = {feature for level in target._LEVELS.values() for feature in level.features} | set(target._EXTENSIONS)
    assert needed <= KNOWN_FEATURES


def test_loops_branches_and_sizes_that_depend_on_data():
    source = parse("""g (float[n] x, int64 trips, bool go) => (stack, where, chosen) {
        last, stack = Loop(trips, go, x) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w, float[n] s) {
            d = Identity(c)  w = Sin(v)  s = Neg(w)
        }>
        r = Relu(last)  where = NonZero(r)
        chosen = If(go) <then_branch = t () => (a) { a = Abs(x) },
                         else_branch = e () => (a) { a = Concat <axis = 0> (x, x) }>
    }""")
    example = Example(source)
    for n, trips, go in (50, 40, True), (3, 2, False), (0, 1, True):
        example.agrees(normal(n), np.array(trips), np.array(go))
    assert "only the bytes 0 and 1" in example.call(normal(1), np.array(1), np.array(2, np.uint8)).stderr


def test_gears_preprocessing_streams_and_a_pool():
    text = "g (float[n, 3, 8, 8] x) => (y) { a = Conv(x, w)  b = Conv(x, v)  y = Concat <axis = 1> (a, b) }"
    source = with_weights(text, {"w": (8, 3, 3, 3), "v": (4, 3, 3, 3)})
    image = gearline.Image(size=("h", "w"), mean=128, std=64)
    options = {"weight_pool": 1 << 16, "marks": {"Conv:b": {"stream": "side", "stage": 1}}, "keep_source": True}
    example = Example(source, gears=[{"n": 1}, {"n": 2}], preprocess={"x": image}, **options)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 11, 13, 3), np.uint8)
    example.agrees(pixels[:1])
    example.agrees(pixels[1:], threads=2)
    assert example.call(pixels).stderr == "error 2: No gear fits the inputs, which have n=3. The gears are: n=1; n=2.\n"
    assert Path("model.weights").stat().st_size == example.model.info.weight_bytes + 32


def test_two_models_with_awkward_names_in_one_program():
    names = ['x */ "%s%n" ??/', "x\\", "X\n#error", "x\0\u00e9"]
    source, _ = one_node("Sum", *[normal(2)] * 4)
    for number, name in enumerate(names):
        source.graph.input[number].name = source.graph.node[0].input[number] = name
    export(gearline.compile(source, keep_source=True).program, Path(), "sum")
    text = """g (float[n] table, int64[m] at, float[m] bias) => (y) <float[2] bias = {10, 20}> {
        picked = Gather(table, at)  soft = Softmax(picked)  more = Add(soft, bias)  y = CumSum(more, zero)
    }"""
    lookup = parse(text)
    lookup.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "zero"))
    export(gearline.compile(lookup, dims={"n": (1, 100)}).program, Path(), "lookup")
    for compiler in ["cc", "-std=c11"], *[["c++", "-x", "c++"]] * bool(shutil.which("c++")):
        subprocess.run([*compiler, *STRICT, "-fsyntax-only", "-include", "sum.h", "lookup.h"], check=True)
    program = Path(__file__).with_name("two_models.c")
    subprocess.run(["cc", "-std=c11", "-I.", program, "sum.o", "lookup.o", "-lm", "-pthread", "-o", "run"], check=True)
    subprocess.run(["./run"], check=True, timeout=60)
    subprocess.run(["cc", "-shared", *STRICT, "sum.o", "lookup.o", "-lm", "-o", "both.so"], check=True)


def test_what_needs_python_is_refused_with_the_reason():
    cases = {
        "runs on the host engine": gearline.compile(with_host_node()),
        "compiled on first use": gearline.compile(
            parse("g (float[2, 3] x, int64[k] a) => (y) { y = ReduceSum <keepdims = 0> (x, a) }")
        ),
    }
    for reason, model in cases.items():
        with pytest.raises(gearline.Unsupported, match=reason):
            export(model.program, Path("out"), "model")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("stem", "name"), [("resnet-50.v2", "resnet_50_v2"), ("3d", "model_3d"), ("模型", "model"), ("sem", "model_sem")]
)
def test_default_names(stem, name):
    assert default_name(stem) == name


def test_a_seed_repeats_random_operators():
    source, x = parse("g (float[8] x) => (y) { y = RandomNormalLike(x) }"), normal(8)
    seeded = Example(source, seed=1)
    np.testing.assert_array_equal(seeded(x), seeded(x))
    unseeded = Example(source)
    assert not np.array_equal(unseeded(x), unseeded(x))
