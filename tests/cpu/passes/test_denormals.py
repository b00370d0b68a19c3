"""Only the terms of a product's sum may be flushed. All other arithmetic on denormal numbers follows IEEE."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import gearline
from gearline.codegen.llvm import assembly
from gearline.cpu.kernels.microkernel import Tile, microkernel_routine
from gearline.cpu.passes.denormals import has_denormals
from gearline.system.cpus import host_architecture
from gearline.target import find_target
from tests.support import interpreted, one_node, run, with_weights

F32 = np.float32
TINY, LEAST = np.finfo(F32).tiny, np.finfo(F32).smallest_subnormal
X86 = host_architecture() == "x86_64"
TARGETS = ["host", "x86-64-v2"] if X86 else ["host"]


def denormals(rng, *shape):
    """Of every magnitude and both signs."""
    bits = (2 ** rng.uniform(0, 23, shape)).astype(np.uint32) | rng.integers(0, 2, shape, np.uint32) << 31
    return bits.view(F32)


def assert_close(got, want, rtol=1e-6):
    np.testing.assert_allclose(got, want, rtol, LEAST)


@pytest.mark.parametrize("target", TARGETS)
def test_functions_of_denormals_follow_ieee(target):
    steps = [
        "Add(x, z)", "Sub(x, z)", "Mul(x, c)", "Div(x, z)", "Max(x, z)", "Less(x, z)", "Equal(x, z)", "Sign(x)",
        "Relu(x)", "Ceil(x)", "Log(a)", "Sqrt(a)", "Pow(a, c)", "Tanh(x)", "Erf(x)", "Sin(x)", "Gelu(x)", "Elu(x)",
        "Cast<to = 9>(x)", "Cast<to = 11>(x)", "Cast<to = 16>(x)", "ReduceSum(x)", "CumSum(x, axis)", "ArgMax(x)",
    ]  # fmt: skip
    names, nodes = ", ".join(f"y{i}" for i in range(len(steps))), [f"y{i} = {step}" for i, step in enumerate(steps)]
    text = f"g (float[n] x, float[n] z) => ({names}) {{ a = Abs(x) {' '.join(nodes)} }}"
    model = with_weights(text, c=F32(0.75), axis=np.int64(0))
    with gearline.compile(model, target=target) as compiled:
        for rng in map(np.random.default_rng, range(5)):
            feeds = dict(zip("xz", denormals(rng, 2, rng.integers(1, 40)), strict=True))
            for step, got, want in zip(steps, compiled.run(feeds).values(), interpreted(model, feeds), strict=True):
                slack = 0 if step in steps[:10] else LEAST
                np.testing.assert_allclose(got.astype(float), want.astype(float), 1e-6, slack, err_msg=step)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op_type", ["Exp", "Sigmoid", "Softplus", "Softmax", "LogSoftmax"])
def test_tails_fade_through_the_denormals(op_type, target):
    x = np.append(np.random.default_rng(0).uniform(-115, -80, 2000), [-1e4, -np.inf]).astype(F32)
    tail = np.exp(x.astype(float))
    if "max" in op_type:
        (y,) = run(*one_node(op_type, np.stack([np.zeros_like(x), x], 1)), target=target)
        got = y[:, 1] if op_type == "Softmax" else -y[:, 0]
    else:
        (got,) = run(*one_node(op_type, x), target=target)
    assert_close(got, tail)
    assert not got[-2:].any()


# Each has a product `p`, the shapes of its input and of its weights, and the kind of its kernel.
PRODUCTS = {
    "one row": ("p = MatMul(x, w)", (1, 300), {"w": (300, 40)}, "matmul"),
    "long sums": ("p = MatMul(x, w)", (200, 300), {"w": (300, 70)}, "matmul"),
    "short sums": ("p = MatMul(x, w)", (1001, 16), {"w": (16, 64)}, "matmul"),
    "convolution": ("p = Conv<strides = [2, 2]>(x, w)", (1, 32, 21, 21), {"w": (24, 32, 3, 3)}, "conv"),
    "winograd": ("p = Conv(x, w)", (1, 64, 58, 58), {"w": (64, 64, 3, 3)}, "winograd"),
    "planar": ("p = Conv<group = 20>(x, w)", (1, 20, 30, 30), {"w": (20, 1, 3, 3)}, "planar"),
    "depthwise": ("p = Conv<group = 20>(x, w)", (1, 20, 60, 9), {"w": (20, 1, 3, 3)}, "depthwise"),
    "expanded": (
        "e = Conv(x, u)  r = Relu(e)  p = Conv<group = 96>(r, w)",
        (1, 16, 56, 56),
        {"u": (96, 16, 1, 1), "w": (96, 1, 3, 3)},
        "expand_depthwise",
    ),
    "attention": ("k = Transpose(x)  s = MatMul(x, k)  a = Softmax(s)  p = MatMul(a, x)", (50, 16), {}, "attention"),
}


def product_model(name, rng, after="y = Identity(p)", scale=1.0, **more):
    body, shape, shapes, kind = PRODUCTS[name]
    weights = {key: rng.standard_normal(each, F32) for key, each in shapes.items()}
    if "w" in weights:
        weights["w"] = (weights["w"].astype(float) * scale).astype(F32)
    return with_weights(f"g (float{list(shape)} x) => (y) {{ {body}  {after} }}", **weights, **more), shape, kind


@pytest.mark.parametrize("name", PRODUCTS)
def test_what_follows_a_product_is_not_flushed(name):
    rng, faint, small = np.random.default_rng(0), F32(2.0**-135), F32(1e-42)
    model, shape, kind = product_model(name, rng, "t = Mul(p, faint)  y = Add(t, small)", faint=faint, small=small)
    plain, *_ = product_model(name, np.random.default_rng(0))
    feeds = {"x": rng.standard_normal(shape, F32)}
    want = run(plain, feeds)[0] * faint + small
    assert np.count_nonzero(np.abs(want) < TINY) > want.size / 2
    for threads in 1, 2:
        with gearline.compile(model, threads=threads) as compiled:
            assert kind in {task.kind for task in compiled.program.tasks}
            for _ in range(3):
                np.testing.assert_array_equal(compiled.run(feeds)["y"], want)


@pytest.mark.parametrize("name", [name for name in PRODUCTS if name != "attention"])
def test_denormal_weights_count_as_zero_unless_that_is_disabled(name):
    rng = np.random.default_rng(0)
    model, shape, _ = product_model(name, rng, scale=1e-40)
    feeds = {"x": rng.standard_normal(shape, F32) * F32(1e10)}
    (want,) = interpreted(model, feeds)
    assert np.abs(want).max() > 1e-31
    np.testing.assert_allclose(run(model, feeds, disable=["flush_denormals"])[0], want, 0, 1e-5 * np.abs(want).max())
    if X86:  # no multiplication has met one, so none was slow
        assert not run(model, feeds)[0].any()


def test_denormal_weights_that_are_fed_count_as_zero():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1000, 16), F32) * F32(1e10), denormals(rng, 16, 64)
    w[0] = 1e-20
    assert_close(run(*one_node("MatMul", x, w))[0], x[:, :1] * w[:1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_denormals_are_told_from_their_neighbours(dtype):
    limits = ml_dtypes.finfo(dtype)
    others = [0.0, -0.0, limits.tiny, -limits.tiny, np.inf, np.nan]
    assert not has_denormals(np.array(others, dtype))
    for number in limits.smallest_subnormal, limits.smallest_subnormal - limits.tiny:
        assert has_denormals(np.array([*others, number], dtype))


def test_a_tile_switches_to_flushing_only_where_that_gains_time():
    def switches(target):
        return len(
            re.findall(
                "ldmxcsr|fpcr", assembly(microkernel_routine(target, Tile.choose(target, 64)).text, target), re.I
            )
        )

    assert switches(find_target("x86-64-v3")) > 1
    assert switches(replace(find_target("x86-64-v3"), flush_denormals=False)) == 0
    assert switches(find_target("aarch64")) == 0
