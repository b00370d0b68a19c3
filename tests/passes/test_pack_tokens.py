import functools

import numpy as np
import onnx
import pytest

import gearline
from gearline.cli import main
from gearline.compiler.options import Options
from gearline.compiler.stages import read
from gearline.diagnostics import compare, missed_fusions
from gearline.fallback.interpreter import interpret
from gearline.ops.packed_tokens import NumberTokens
from gearline.passes.pack_tokens import pack_tokens
from gearline.passes.pipeline import optimise
from tests.support import assert_same, onnxruntime_outputs, with_weights

RANDOM = np.random.default_rng(0)
LONGEST, WIDTH = 300, 32


def normal(*shape):
    return (RANDOM.standard_normal(shape) / 4).astype(np.float32)


WEIGHTS = {f"{name}{layer}": normal(WIDTH, WIDTH) for name in ("wq", "wk", "wv", "wo") for layer in (1, 2)}
WEIGHTS |= {"words": normal(50, WIDTH), "places": normal(LONGEST + 1, WIDTH), "distances": normal(LONGEST, 2)}
WEIGHTS |= {"gamma": 1 + normal(WIDTH), "filters": normal(WIDTH, WIDTH, 3), "qkv": normal(WIDTH, 3 * WIDTH)}
WEIGHTS |= {"qkv_bias": normal(3 * WIDTH), "i0": 0, "i1": 1, "a0": [0], "a1": [1], "a2": [2], "a12": [1, 2]}
WEIGHTS |= {"a123": [1, 2, 3], "heads": [0, 0, 2, 16], "joined": [0, 0, -1], "flat": [-1], "matrix": [-1, WIDTH]}
WEIGHTS |= {name: np.float32(x) for name, x in {"f0": 0, "f1": 1, "f4": 4, "mild": -1e4, "weak": -3}.items()}
WEIGHTS |= {"lowest": np.finfo(np.float32).min, "never": np.float32(-np.inf)}

START = """shape = Shape(ids)  batch = Gather(shape, i0)  length = Gather(shape, i1)  steps = Range(i0, length, i1)
    rows = Range(i0, batch, i1)  down = Unsqueeze(steps, a1)  real = Cast<to = 1>(mask)  is_real = Cast<to = 9>(mask)
    by_key = Unsqueeze(real, a12)  is_key = Unsqueeze(is_real, a12)  off = Sub(f1, by_key)
    weights = Unsqueeze(real, a2)  w = Gather(words, ids)"""
ABSOLUTE = "p = Gather(places, steps)  x0 = Add(w, p)"
COUNTED = "c = CumSum(mask, i1)  n = Mul(c, mask)  p = Gather(places, n)  x0 = Add(w, p)"  # as RoBERTa's
SQUARE = "n1 = Unsqueeze(length, a0)  square = Concat<axis = 0>(a1, a1, n1, n1)"
TABLE = """gap = Sub(steps, down)  far = Abs(gap)  t = Gather(distances, far)  by_head = Transpose<perm = [2, 0, 1]>(t)
    table = Unsqueeze(by_head, a0)"""
ADD = "masked@ = Add(scaled@, bias)"

# What comes before the layers, and how each of them masks its scores.
MASKS = {
    "added": (f"{ABSOLUTE}  bias = Mul(off, lowest)", ADD),
    "mild": (f"{COUNTED}  bias = Mul(off, mild)", ADD),
    "infinite": (f"{ABSOLUTE}  bias = Where(is_key, f0, never)", ADD),
    "filled": (f"{ABSOLUTE}  s = Identity(is_key)", "masked@ = Where(is_key, scaled@, lowest)"),
    "spread": (
        f"""{ABSOLUTE}  {SQUARE}  e = Expand(by_key, square)  inverted = Sub(f1, e)  hide = Cast<to = 9>(inverted)
        bias = Where(hide, lowest, inverted)""",
        ADD,
    ),
    "looked up": (
        f"""{ABSOLUTE}  line = Reshape(is_real, flat)  r = Unsqueeze(rows, a123)  first = Mul(r, length)
        at = Add(first, steps)  keys = Gather(line, at)  all = GreaterOrEqual(down, i0)  both = And(all, keys)
        bias = Where(both, f0, lowest)""",
        ADD,
    ),
    "with a table": (f"x0 = Identity(w)  {TABLE}  m = Mul(off, lowest)  bias = Add(table, m)", ADD),
    "after a table": (
        f"""{COUNTED}  {TABLE}  b1 = Unsqueeze(batch, a0)  each = Concat<axis = 0>(b1, a1, a1, a1)
        spread = Expand(table, each)  bias = Mul(off, lowest)""",
        "biased@ = Add(scaled@, spread)  masked@ = Add(biased@, bias)",
    ),
    "causal": (
        f"{ABSOLUTE}  past = LessOrEqual(steps, down)  both = And(past, is_key)  bias = Where(both, f0, lowest)",
        ADD,
    ),
}
LAYER = """
    q@ = MatMul(x#, wq@)  k@ = MatMul(x#, wk@)  v@ = MatMul(x#, wv@)
    qs@ = Reshape(q@, heads)  ks@ = Reshape(k@, heads)  vs@ = Reshape(v@, heads)
    qt@ = Transpose<perm = [0, 2, 1, 3]>(qs@)  kt@ = Transpose<perm = [0, 2, 3, 1]>(ks@)
    vt@ = Transpose<perm = [0, 2, 1, 3]>(vs@)  scores@ = MatMul(qt@, kt@)  scaled@ = Div(scores@, f4)
    MASK  soft@ = Softmax(masked@)  mixed@ = MatMul(soft@, vt@)
    back@ = Transpose<perm = [0, 2, 1, 3]>(mixed@)  whole@ = Reshape(back@, joined)  [out@] o@ = MatMul(whole@, wo@)
    sum@ = Add(o@, x#)  [norm@] x@ = LayerNormalization(sum@, gamma)"""

TOKENS = "y = Identity(x2)"
MEAN = "gated = Mul(x2, weights)  y = ReduceSum<keepdims = 0>(gated, a1)"
FIRST = "f = Gather<axis = 1>(x2, i0)  y = MatMul(f, wq1)"
LAST = "counts = ReduceSum(mask, a1)  last = Sub(counts, i1)"
POOLINGS = {
    "mean": MEAN,
    "first": FIRST,
    "sliced": "y = Slice(x2, a0, a1, a1)",
    "largest": "on = Unsqueeze(is_real, a2)  g = Where(on, x2, lowest)  y = ReduceMax(g, a1)",
    "by a product": "row = Unsqueeze(real, a1)  y = MatMul(row, x2)",
    "last": f"{LAST}  y = GatherND<batch_dims = 1>(x2, last)",
    "last elements": f"""{LAST}  at2 = Unsqueeze(last, a2)  wide = Expand(at2, a12)
        y = GatherElements<axis = 1>(x2, wide)""",
    "last of all rows": f"""{LAST}  r1 = Unsqueeze(rows, a1)  starts = Mul(r1, length)  at2 = Add(starts, last)
        lines = Reshape(x2, matrix)  y = Gather(lines, at2)""",
    "cleared": "gated = Mul(x2, weights)  y = Transpose<perm = [0, 2, 1]>(gated)",
}


def encoder(head=TOKENS, masks=MASKS["added"], inputs="int64[b, s] ids, int64[b, s] mask", outputs="y", layer=LAYER):
    before, masking = masks
    layers = [layer.replace("MASK", masking).replace("@", str(n)).replace("#", str(n - 1)) for n in (1, 2)]
    return with_weights(f"g ({inputs}) => ({outputs}) {{ {START} {before} {' '.join(layers)} {head} }}", **WEIGHTS)


def batch_of(*rows):
    """Feeds whose mask has these rows, in which a digit is its value."""
    mask = np.array([[int(digit) for digit in row] for row in rows])
    return {"ids": np.random.default_rng(1).integers(0, 50, mask.shape), "mask": mask}


RIGHT = batch_of("111111111111", "111000000000", "100000000000")
ODD = batch_of("111111111111", "111000000000", "000000001111", "101001100010", "000000000000", "120100000000")


def zeroed(y, feeds):
    return np.where(feeds["mask"][..., None] != 0, y, 0)


def by_numpy(model, feeds, **options):
    """The outputs and the count of kept tokens, by the NumPy meaning of the packed graph. None if it is not packed."""
    checked = Options(**options)
    unit, passes, counts = read(model, checked), list(checked.backend.passes), []
    optimise(graph := unit.imported.graph, unit.settings, passes[: passes.index(pack_tokens) + 1])

    def see(value, array):
        if value.made_by(NumberTokens) and value is value.producer.outputs[0]:
            counts.append(array[0])

    return interpret(graph, [feeds[x.name] for x in graph.inputs], see=see), next(iter(counts), None)


def is_packed(model):
    return any(task.kind == "number_tokens" for task in model.info.tasks)


def flops(model, feeds, kind):
    with model.profile() as profile:
        model.run(feeds)
    return sum(row.flops for row in profile.rows if row.kind == kind)


@functools.cache
def compiled(head=TOKENS, masks="added", **options):
    return gearline.compile(encoder(head, MASKS[masks]), **options)


def test_work_follows_the_real_tokens():
    model, full = compiled(padding="mask"), RIGHT | {"mask": np.ones_like(RIGHT["mask"])}
    assert_same(model.run(RIGHT)["y"], zeroed(onnxruntime_outputs(encoder(), RIGHT)[0], RIGHT), atol=1e-5)
    assert flops(model, RIGHT, "matmul") * 36 == flops(model, full, "matmul") * 16
    assert flops(model, RIGHT, "attention") * 3 * 144 == flops(model, full, "attention") * (144 + 9 + 1)


@pytest.mark.parametrize("masks", MASKS)
def test_each_form_of_mask_is_packed_and_changes_no_result(masks):
    feeds = batch_of("111111111111", "111000000000", "000000001111", "101001100010", "000000000000")
    model = encoder(TOKENS, MASKS[masks])
    (y,), count = by_numpy(model, feeds, padding="mask")
    assert count == feeds["mask"].sum()
    assert_same(y, zeroed(onnxruntime_outputs(model, feeds)[0], feeds), atol=1e-5)
    pooled = encoder(MEAN, MASKS[masks])
    assert by_numpy(pooled, RIGHT)[1] == RIGHT["mask"].sum()
    assert_same(by_numpy(pooled, ODD)[0], onnxruntime_outputs(pooled, ODD), atol=1e-4)


@pytest.mark.parametrize("masks", ["with a table", "causal"])
def test_long_texts_with_holes_in_machine_code(masks):
    mask = np.zeros((5, LONGEST), int)
    mask[0], mask[1, :3], mask[2, 20:], mask[3] = 1, 1, 1, np.random.default_rng(2).random(LONGEST) < 0.9
    feeds = batch_of(*mask)
    want = zeroed(onnxruntime_outputs(encoder(TOKENS, MASKS[masks]), feeds)[0], feeds)
    assert_same(compiled(TOKENS, masks, padding="mask").run(feeds)["y"], want, atol=1e-5)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooled_outputs_are_packed_unasked(pooling):
    model = encoder(POOLINGS[pooling])
    assert by_numpy(model, RIGHT)[1] == RIGHT["mask"].sum()
    assert_same(by_numpy(model, ODD)[0], onnxruntime_outputs(model, ODD), atol=1e-4)


@pytest.mark.parametrize("head", [MEAN, FIRST])
def test_unusual_rows_give_what_the_padded_code_gives(head):
    model = compiled(head)
    assert is_packed(model)
    assert_same(model.run(ODD)["y"], onnxruntime_outputs(encoder(head), ODD)[0], atol=1e-4)
    for shape in (0, 5), (2, 1):
        feeds = {"ids": np.zeros(shape, int), "mask": np.zeros(shape, int)}
        assert_same(model.run(feeds)["y"], compiled(head, disable=("pack_tokens",)).run(feeds)["y"], atol=1e-5)


def test_a_batch_of_nothing_but_padding_gives_zeros():
    assert not compiled(padding="mask").run(batch_of("000", "000"))["y"].any()


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}, {"weights": "int4"}], ids=str)
def test_a_text_has_the_same_bits_in_any_batch(options):
    lengths = [1, 270, 2, 7, 33, 8]
    feeds, model = batch_of(*("1" * n + "0" * (280 - n) for n in lengths)), compiled(MEAN, **options)
    alone = [model.run({name: x[row : row + 1, :n] for name, x in feeds.items()}) for row, n in enumerate(lengths)]
    assert is_packed(model)
    np.testing.assert_array_equal(y := model.run(feeds)["y"], np.concatenate([each["y"] for each in alone]))
    assert_same(y, compiled(MEAN, disable=("pack_tokens",), **options).run(feeds)["y"], atol=1e-3)


def test_the_weights_are_stored_once():
    assert compiled(MEAN).info.weight_bytes <= compiled(MEAN, disable=("pack_tokens",)).info.weight_bytes + 512


def test_a_workspace_holds_the_work_memory_of_a_model_packed_unasked():
    model, feeds = compiled(MEAN), batch_of(*["1" * 200] * 8)
    size, padded = (each.info.arena_bytes(b=8, s=200) for each in (model, compiled(MEAN, disable=("pack_tokens",))))
    assert 0.9 * padded < size < 1.2 * padded
    workspace = np.zeros(size, np.uint8)
    assert_same(model.run(feeds, workspace=workspace)["y"], model.run(feeds)["y"])
    assert np.count_nonzero(workspace) > size / 2


def test_an_index_out_of_range_behind_the_mask_fails_only_unasked():
    feeds = RIGHT | {"ids": np.where(RIGHT["mask"], RIGHT["ids"], -100)}
    with pytest.raises(gearline.InvalidInput, match="index -100"):
        compiled(MEAN).run(feeds)
    assert_same(compiled(padding="mask").run(feeds)["y"], compiled(padding="mask").run(RIGHT)["y"])


def test_nan_behind_the_mask_shows_unasked():
    masks = "x0 = Add(given, f1)  bias = Mul(off, lowest)", ADD
    model = encoder(MEAN, masks, f"int64[b, s] ids, int64[b, s] mask, float[b, s, {WIDTH}] given")
    feeds = RIGHT | {"given": normal(3, 12, WIDTH)}
    feeds["given"][1, 7, 5] = np.inf
    (y,), count = by_numpy(model, feeds)
    assert count == RIGHT["mask"].sum() + 1
    assert np.isnan(y).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("shape", [(1, 12), (3, 12), (2, 2), (3, WIDTH), (WIDTH, 16)], ids=str)
def test_fixed_lengths_may_equal_others(shape):
    feeds = batch_of(*np.tril(np.ones(shape, int)))
    model = encoder(f"{MEAN}  z = Identity(x2)", outputs="y, z, x0")
    y, z, x0 = onnxruntime_outputs(model, feeds)
    got, count = by_numpy(model, feeds, padding="mask", dims=dict(zip("bs", shape, strict=True)))
    assert count == feeds["mask"].sum()
    assert_same(got, [y, zeroed(z, feeds), zeroed(x0, feeds)], atol=1e-4)


def test_gears_are_packed_too():
    model = gearline.compile(encoder(), padding="mask", gears=[{"b": 3, "s": 12}, {"b": 2, "s": 1}])
    for feeds in RIGHT, batch_of("1", "0"):
        assert_same(model.run(feeds)["y"], compiled(padding="mask").run(feeds)["y"], atol=1e-5)


def test_inputs_whose_axes_have_no_names_are_taken_to_agree():
    model = encoder(inputs="int64[?, ?] ids, int64[?, ?] mask")
    (y,), count = by_numpy(model, RIGHT, padding="mask")
    assert count == RIGHT["mask"].sum()
    assert_same(y, compiled(padding="mask").run(RIGHT)["y"], atol=1e-5)
    with pytest.raises(gearline.InvalidInput, match="lengths of 'ids' and 'mask'"):
        by_numpy(model, RIGHT | {"mask": RIGHT["mask"][:, :5]}, padding="mask")


def test_tokens_may_come_before_the_batch_and_share_an_axis_with_it():
    head = """t2 = Transpose<perm = [1, 0, 2]>(x2)  s2 = Shape(t2)  lines = Reshape(t2, matrix)  g = Gemm(lines, wq1)
        y = Reshape(g, s2)"""
    (y,), count = by_numpy(encoder(head), RIGHT, padding="mask")
    assert count == RIGHT["mask"].sum()
    assert_same(y.swapaxes(0, 1), zeroed(onnxruntime_outputs(encoder(head), RIGHT)[0].swapaxes(0, 1), RIGHT), atol=1e-5)


@pytest.mark.parametrize("form", ["m32", "counts"])
def test_fused_attention_keeps_the_meaning_that_it_gives_its_mask(form):
    """Counts stand for the first positions, so with left padding it attends to others than the real ones."""
    before = f"{ABSOLUTE}  m32 = Cast<to = 6>(mask)  c = ReduceSum<keepdims = 0>(mask, a1)  counts = Cast<to = 6>(c)"
    model = encoder(
        TOKENS, (before, ""), layer=f"x@ = com.microsoft.Attention<num_heads = 2>(x#, qkv, qkv_bias, {form})"
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    feeds = batch_of("111000000000", "000000001111", "000000000000")
    (y,), count = by_numpy(model, feeds, padding="mask")
    assert count == {"m32": 7, "counts": 11}[form]
    assert_same(y, zeroed(onnxruntime_outputs(model, feeds)[0], feeds), atol=1e-5)


@pytest.mark.parametrize(
    ("head", "masks", "reason"),
    [
        ("[all] y = ReduceMean(x2, a1)", MASKS["added"], "'all' reads masked positions"),
        ("t = Transpose<perm = [0, 2, 1]>(x2)  [near] y = Conv(t, filters)", MASKS["added"], "'near' reads masked"),
        ("c, scale, zero = DynamicQuantizeLinear(x2)  y = Cast<to = 1>(c)", MASKS["added"], "dynamic quantisation"),
        (MEAN, (ABSOLUTE, "masked@ = Identity(scaled@)"), "no mask from the inputs hides keys"),
        (MEAN, (ABSOLUTE, "masked@ = Mul(scaled@, by_key)"), "no mask from the inputs hides keys"),
        (MEAN, (MASKS["added"][0], "m@ = Add(scaled@, bias)  masked@ = Tanh(m@)"), "no mask from the inputs"),
        ("best = ArgMax<axis = 1>(x2)  y = GatherElements<axis = 1>(x2, best)", MASKS["added"], "reads masked"),
    ],
)
def test_a_graph_that_cannot_be_served_gets_the_reason(head, masks, reason):
    model = encoder(head, masks)
    with pytest.raises(gearline.Unsupported, match=reason):
        gearline.compile(model, padding="mask")
    assert by_numpy(model, RIGHT)[1] is None


def test_a_mask_that_is_too_weak_hides_nothing():
    model = encoder(MEAN, (f"{ABSOLUTE}  bias = Mul(off, weak)", ADD))
    assert_same(by_numpy(model, RIGHT)[0], onnxruntime_outputs(model, RIGHT), atol=1e-4)
    with pytest.raises(gearline.Unsupported, match="does not hide the keys"):
        gearline.compile(model, padding="mask")


def test_token_outputs_keep_their_padding_unasked():
    with missed_fusions() as missed:
        assert by_numpy(encoder(), RIGHT)[1] is None
    assert any(each.fusion == "pack_tokens" and "option padding" in each.reason for each in missed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "masks"}, r"nearest are: \['mask'"),
        ({"padding": True}, "name of an input"),
        ({"padding": "other"}, r"\[batch, sequence\]"),
        ({"padding": "mask", "disable": ["pack_tokens"]}, "needs the pass"),
    ],
)
def test_the_option_is_checked(options, message):
    with pytest.raises(gearline.InvalidOption, match=message):
        gearline.compile(encoder(inputs="int64[b, s] ids, int64[b, s] mask, float[b] other"), **options)


def test_dumps_and_comparisons_show_packed_layers_with_their_padding(tmp_path):
    with compiled(MEAN).dump(tmp_path, ["norm1"]) as dump:
        compiled(MEAN).run(RIGHT)
    want = onnxruntime_outputs(encoder(outputs="x1"), RIGHT)[0]
    assert_same(np.load(dump.files[0].path), zeroed(want, RIGHT), atol=1e-5)
    result = compare(encoder(), RIGHT, compiled=compiled(padding="mask"))
    assert result.first is None
    assert {"norm1", "norm2"} <= {layer.layer for layer in result.layers}


def test_calibration_measures_the_packed_tokens():
    model = gearline.compile(encoder(), padding="mask", precision="int8", calibration=[RIGHT])
    assert_same(model.run(RIGHT)["y"], compiled(padding="mask").run(RIGHT)["y"], atol=0.3)


def test_the_command_line_takes_the_option_and_makes_up_a_full_mask(tmp_path):
    onnx.save(encoder(), source := tmp_path / "model.onnx")
    with pytest.raises(SystemExit) as stopped:
        main(["run", str(source), "--padding", "mask", "--length", "s=12", "-o", str(tmp_path / "y.npz")])
    assert stopped.value.code == 0
    assert np.load(tmp_path / "y.npz")["y"].any(-1).all()
