"""Weights in blocks: products with rounded rows, and tables."""

import re
from dataclasses import replace

import numpy as np
import pytest

import gearline
from gearline import target
from gearline.codegen.llvm import assembly
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import Blocks, Operands
from gearline.cpu.kernels.rounded_gemm import TILE_ROWS, rounded_routine
from gearline.graph.dtypes import F32
from gearline.measure.calibration import relative_error
from tests.support import interpreted, one_node, with_weights

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def kinds(compiled):
    return {task.kind for task in compiled.info.tasks}


@pytest.fixture(params=["host", "x86-64", "x86-64-v2", "x86-64-v4", "znver4", "neoverse-n1"])
def processor(request, monkeypatch):
    """Vectors and dot products as on another processor, in instructions that both have."""
    host, other = target.find_target("host"), target.find_target(request.param)
    shaped = replace(host, lanes=other.lanes, tile_vectors=other.tile_vectors, dots=other.dots, l2_bytes=8 << 10)
    runs = other.architecture == host.architecture and other.features <= host.features
    monkeypatch.setattr(target, "_host_target", lambda: other if runs else shaped)


def n_bits(codes, scales, bits, depth=None, **attributes):
    """MatMulNBits for codes `[columns, blocks, length]`."""
    columns, blocks, length = codes.shape
    packed, depth = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4, depth or blocks * length
    return one_node(
        "MatMulNBits", floats(1, depth), packed, scales, constants=(1, 2), domain="com.microsoft", symbolic=True,
        K=depth, N=columns, bits=bits, block_size=length, **attributes,
    )[0]  # fmt: skip


@pytest.mark.parametrize(("bits", "length"), [(4, 32), (8, 64)])
def test_integer_sums_are_exact_at_the_extremes(processor, bits, length):
    top = (1 << bits) - 1
    codes = RNG.integers(0, top + 1, (37, 128 // length, length), np.uint8)
    codes[:8], codes[:8, :, 0] = top, 0
    x = RNG.integers(-127, 128, (23, 128)).astype(np.float32)
    x[:, ::32], x[0], x[1] = 127, 127, -127  # so that each piece's scale is 1
    compiled = gearline.compile(n_bits(codes, np.ones(codes.shape[:2], np.float32), bits, accuracy_level=4))
    assert "quantise" in kinds(compiled)
    wanted = x @ (codes.reshape(37, -1).T.astype(np.float32) - (1 << bits - 1))
    for rows in (1, 2, 3, 23):
        np.testing.assert_array_equal(compiled.run({"x0": x[:rows]})["y0"], wanted[:rows])


@pytest.mark.parametrize(("bits", "length", "depth"), [(4, 16, 80), (4, 128, 200), (8, 32, 96)])
def test_accuracy_level_rounds_the_rows(bits, length, depth):
    codes = RNG.integers(0, 1 << bits, (40, -(-depth // length), length), np.uint8)
    model, x = n_bits(codes, floats(*codes.shape[:2]), bits, depth, accuracy_level=4), floats(7, depth)
    pieces = np.pad(x, [(0, 0), (0, -depth % 32)]).reshape(7, -1, min(length, 32))
    peaks = np.maximum(abs(pieces).max(-1, keepdims=True), 1e-30)
    near = (np.rint(pieces * (127 / peaks)) * peaks / 127).reshape(7, -1)[:, :depth]
    assert relative_error(gearline.compile(model).run({"x0": x})["y0"], interpreted(model, {"x0": near})[0]) < 2e-6
    kept = gearline.compile(model, keep_precision=["MatMulNBits"])
    assert relative_error(kept.run({"x0": x})["y0"], interpreted(model, {"x0": x})[0]) < 2e-6


def test_a_quantised_file_has_its_rows_rounded_only_if_allowed():
    model = n_bits(RNG.integers(0, 16, (16, 2, 32), np.uint8), floats(16, 2), 4, accuracy_level=1)
    assert "quantise" not in kinds(gearline.compile(model))
    both = {"weights": "int4", "precision": "int8"}
    assert "quantise" in kinds(gearline.compile(model, **both))
    assert "quantise" not in kinds(gearline.compile(model, **both, calibration=[{"x0": floats(4, 64)}], tolerance=1e-5))


@pytest.mark.parametrize(("weights", "most"), [("int4", 0.15), ("int8", 0.02)])
def test_a_rounded_row_depends_neither_on_other_rows_nor_on_threads(weights, most):
    text = "g (float[b, n, 250] x) => (float[b, n, 700] y) { a = MatMul(x, w)  y = Add(a, bias) }"
    model, x = with_weights(text, w=floats(250, 700), bias=floats(700)), floats(3, 101, 250)
    alone, many = (gearline.compile(model, weights=weights, precision="int8", threads=n) for n in (1, 5))
    assert 1e-3 < relative_error(many.run({"x": x})["y"], interpreted(model, {"x": x})[0]) < most
    x[0, 1] *= 1e30
    x[0, 2], x[0, 3, 7], x[0, 4, 249], x[0, 5] = 0, np.nan, np.inf, 1e-42
    together = many.run({"x": x})["y"]
    for start, count in ((0, 1), (1, 2), (3, 3), (6, 95)):
        part = np.s_[:1, start : start + count]
        np.testing.assert_array_equal(alone.run({"x": x[part]})["y"], together[part])
    assert np.isnan(together[0, 3:5]).all()
    assert np.isfinite(np.delete(together, [3, 4], 1)).all()
    assert many.run({"x": floats(2, 0, 250)})["y"].shape == (2, 0, 700)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("x86-64-v3", r"vpmaddubsw.*ymm"),
        ("x86-64-v4", r"vpmaddubsw.*zmm"),
        ("alderlake", r"vpdpbusd.*ymm"),
        ("cascadelake", r"vpdpbusd.*zmm"),
        ("neoverse-n1", r"sdot\s+v\d+\.4s"),
    ],
)
def test_the_microkernel_has_its_instruction(name, instruction, bits):
    found = target.find_target(name)
    tile = replace(Tile.choose(found, 768, Operands(F32, Blocks(bits, 32, 16))), rows=TILE_ROWS)
    text = assembly(rounded_routine(found, tile).text, found)
    tallest = max(re.split(r"^\.LBB\w+:", text, flags=re.MULTILINE), key=lambda x: len(re.findall(instruction, x)))
    halves = bits // 4 if "maddubs" in instruction else 1
    assert len(re.findall(instruction, tallest)) == 8 * halves * tile.rows * tile.vectors
    spills = re.findall(r"[xyz]mm\d+, -?\d*\(%rsp\)|st[rp]\s+q\d+, .*\[sp", tallest)
    assert len(spills) <= 2 * (halves - 1) * tile.rows * tile.vectors + 2


def language_model(table, head="t = Transpose(table)", **more):
    text = f"""g (int64[b, n] ids) => (float[b, n, {table.shape[1]}] rows, float[b, n, v] y) {{
        [embed] rows = Gather(table, ids)  {head}  [head] y = MatMul(rows, t) }}"""
    return with_weights(text, table=table, **more)


@pytest.mark.parametrize("precision", ["f32", "int8"])
@pytest.mark.parametrize(("weights", "width", "bits", "most"), [("int4", 128, 4.5, 0.12), ("int8", 90, 9.6, 0.01)])
def test_a_tied_head_shares_its_compressed_table(weights, width, bits, most, precision):
    table, ids = floats(1001, width), np.array([[0, 1000, -1001], [17, -1, 512]])
    compiled = gearline.compile(language_model(table), weights=weights, precision=precision, engines=["native"])
    assert compiled.info.weight_bytes < 1.03 * table.size * bits / 8
    rounded = compiled.run({"ids": np.arange(1001)[None]})["rows"][0]
    assert 1e-3 < relative_error(rounded, table) < most
    got = compiled.run({"ids": ids})
    np.testing.assert_array_equal(got["rows"], rounded[ids])
    assert relative_error(got["y"], rounded[ids] @ rounded.T) < (1e-5 if precision == "f32" else 1e-2)
    with pytest.raises(gearline.InvalidInput, match="1001"):
        compiled.run({"ids": np.array([[1001]])})  # though the last panel has room for it


def test_an_untied_table_is_compressed_unless_it_is_exempt(processor):
    table, ids = floats(300, 96), {"ids": np.arange(300)[None]}
    model = language_model(table, "", t=floats(96, 32))
    compiled = gearline.compile(model, weights="int4")
    assert compiled.info.weight_bytes < table.nbytes / 5
    assert 1e-2 < relative_error(compiled.run(ids)["rows"][0], table) < 0.12
    kept = gearline.compile(model, weights="int4", keep_precision=["embed"])
    np.testing.assert_array_equal(kept.run(ids)["rows"][0], table)


def test_a_minor_table_has_8_bits():
    model = language_model(table := floats(32, 64), "", t=floats(64, 1000))
    rows = gearline.compile(model, weights="int4").run({"ids": np.arange(32)[None]})["rows"][0]
    assert 1e-4 < relative_error(rows, table) < 1e-2


@pytest.mark.parametrize(
    ("table", "use"),
    [(np.cos(floats(512, 64)), "Mul"), (np.rint(floats(512, 64) * 1000), "Add")],
    ids=["rotary", "map"],
)
def test_tables_that_are_no_embeddings_stay_exact(table, use):
    text = f"""g (int64[n] ids, float[1, n, 64] x) => (float[1, n, 64] y) {{
        rows = Gather(table, ids)  zero = Constant <value_ints = [0]> ()  r = Unsqueeze(rows, zero)
        y = {use}(x, r) }}"""
    model, feeds = with_weights(text, table=table), {"ids": np.arange(9), "x": floats(1, 9, 64)}
    np.testing.assert_array_equal(gearline.compile(model, weights="int4").run(feeds)["y"], interpreted(model, feeds)[0])
