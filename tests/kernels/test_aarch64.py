"""The NEON kernels, the task loop and the team, cross-compiled and run under emulation."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import gearline
from gearline.program import abi
from tests.support import interpreted, parse

NETWORK = """g (float[1, 3, 40, 40] x) => (float[1, 400, 20] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, first)  b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1]> (b, square)
    d = Conv(c, wide)  e = Sigmoid(d)  f = Conv <group = 96, pads = [1, 1, 1, 1]> (e, deep)
    p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)
    shape = Constant <value_ints = [1, 96, 400]> ()  r = Reshape(p, shape)  t = Transpose <perm = [0, 2, 1]> (r)
    n = LayerNormalization(t, scale)  k = Transpose <perm = [0, 2, 1]> (n)
    s = MatMul(n, k)  w = Softmax(s)  o = MatMul(w, n)  m = MatMul(o, last)  y = Gelu(m)
}"""
WEIGHTS = {
    "first": (32, 3, 3, 3), "square": (32, 32, 3, 3), "wide": (96, 32, 1, 1), "deep": (96, 1, 3, 3), "scale": (96,),
    "last": (96, 20),
}  # fmt: skip


def header(program, output_bytes):
    kinds = abi.Status, abi.Context, abi.Seat, abi.Team, abi.Desk
    numbers = {f"{kind.__name__}_{name}": int(word) for kind in kinds for name, word in kind.__members__.items()}
    numbers |= program.image.symbols | {"OUTPUT_BYTES": output_bytes}
    numbers |= {"INPUT": program.inputs[0].address, "OUTPUT": program.outputs[0].address}
    imports = ", ".join(f'{{"{name}", {slot}}}' for name, slot in program.image.imports.items())
    regions = ", ".join(f"{{{region.address}, {region.capacity}}}" for region in program.regions)
    return (
        "".join(f"#define {name} {number}\n" for name, number in numbers.items())
        + f"static const struct {{ const char *name; int slot; }} imports[] = {{{imports}}};\n"
        + f"static const struct {{ int address, capacity; }} regions[] = {{{regions}}};\n"
    )


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)
def test_a_network_with_every_heavy_kernel_gives_the_right_answer(tmp_path):
    rng, model = np.random.default_rng(0), parse(NETWORK)
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name))
    x = rng.standard_normal((1, 3, 40, 40), np.float32)
    (want,) = interpreted(model, {"x": x})
    program = gearline.compile(model, target="aarch64", engines=["native"]).program
    assert {"conv", "winograd", "expand_depthwise", "norm", "attention", "matmul"} <= {t.kind for t in program.tasks}

    files = {"image": program.image.code, "plan": program.plan, "context": program.context, "weights": program.weights}
    for name, contents in (files | {"x": x.tobytes(), "program.h": header(program, want.nbytes).encode()}).items():
        (tmp_path / name).write_bytes(contents)
    source = Path(__file__).with_name("run_program.c")
    subprocess.run(["aarch64-linux-gnu-gcc", "-I.", source, "-o", "run"], check=True, cwd=tmp_path)
    subprocess.run(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "run"], check=True, cwd=tmp_path, timeout=120)
    got = np.fromfile(tmp_path / "y", np.float32).reshape(want.shape)
    np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max())
