import numpy as np
import pytest

import gearline
from gearline.ops.attention import Attention
from gearline.passes.attention import attention
from gearline.passes.pipeline import SIMPLIFY, optimise
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.cpu.kernels.comparing import RNG, assert_same_bits, compare, floats
from tests.support import assert_same, imported, interpreted, parse, with_weights

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(("depth", "width"), [(32, 64), (13, 5)])
@pytest.mark.parametrize(
    "guard", ["n = IsNaN(p)  z = Constant <value_float = 0.0> ()  u = Where(n, z, p)", "u = Identity(p)"]
)
def test_attention_with_masks_and_any_lengths(tiles, depth, width, guard):
    model = parse(f"""
        g (float[b, 3, q, {depth}] x, float[b, 3, k, {depth}] key, float[b, 1, k, {width}] v, float[b, 1, q, k] mask)
            => (float[b, 3, q, {width}] y) {{
            t = Transpose <perm = [0, 1, 3, 2]> (key)  s = MatMul(x, t)  c = Constant <value_float = 0.2> ()
            a = Mul(s, c)  m = Add(a, mask)  p = Softmax(m)  {guard}  y = MatMul(u, v) }}""")

    def feeds(b, q, k):
        mask = np.where(RNG.random((b, 1, q, k)) < 0.3, -np.inf, 0).astype(np.float32)
        mask[:, :, 1:2] = mask[:, :, 2:3, :300] = mask[:, :, 3:4, 10:] = -np.inf
        mask[:, :, 4:5, -1:] = np.nan
        return {"x": floats(b, 3, q, depth), "key": floats(b, 3, k, depth), "v": floats(b, 1, k, width), "mask": mask}

    sizes = [
        (1, 1, 1),
        (1, 2, 37),
        (2, 2, 700),
        (1, 7, 513),
        (2, 7, 16),
        (1, 300, 67),
        (1, 5, 0),
        (1, 0, 5),
        (1, 31, 600),
    ]
    compare(model, *(feeds(*size) for size in sizes), kinds={"attention"})


def cached(heads, shared, depth):
    """Causal attention over a cache and new tokens."""
    past, new = f"float[b, {shared}, p, {depth}]", f"float[b, {shared}, n, {depth}]"
    inputs = f"float[b, {heads}, n, {depth}] q, {new} k, {new} v, {past} pk, {past} pv"
    return parse(f"g ({inputs}) => (y) {{ y, k2, v2 = Attention<is_causal = 1>(q, k, v, , pk, pv) }}", 23)


def piece(q, k, v, start, stop):
    new, past = slice(start, stop), slice(start)
    return {"q": q[:, :, new], "k": k[:, :, new], "v": v[:, :, new], "pk": k[:, :, past], "pv": v[:, :, past]}


@pytest.mark.parametrize(("heads", "shared", "depth"), [(2, 2, 20), (6, 2, 64), (7, 1, 40)])
def test_a_query_has_the_same_bits_however_its_prompt_is_cut(tiles, heads, shared, depth):
    rng, model, length = np.random.default_rng(heads), cached(heads, shared, depth), 600
    q, k, v = (rng.standard_normal((2, n, length, depth), np.float32) for n in (heads, shared, shared))
    with gearline.compile(model) as compiled:
        assert {"visible_keys", "attention", "join_attention"} <= {task.kind for task in compiled.program.tasks}
        whole = compiled.run(feeds := piece(q, k, v, 0, length))["y"]
        assert_same(whole, interpreted(model, feeds)[0], atol=3e-6)
        for count in 1, 1, 1, 2, 3, 9, 16, 17, *rng.integers(18, 300, 3):
            for start in 0, 255, rng.integers(length - count), length - count:
                got = compiled.run(piece(q[1:], k[1:], v[1:], start, start + count))["y"]
                assert_same_bits(got, whole[1:, :, start : start + count])


@pytest.mark.parametrize(
    "options",
    [{"dims": {"n": 1}}, {"disable": ["split_keys"]}, {"disable": ["fusion"]}, {"threads": 7}],
    ids=str,
)
def test_a_step_of_decoding_has_the_same_bits_however_it_is_compiled(monkeypatch, options):
    monkeypatch.setattr("gearline.runtime.executor.usable_cpus", lambda: 8)
    model, (q, k, v) = cached(4, 2, 24), (floats(1, n, 530, 24) for n in (4, 2, 2))
    want = gearline.compile(model, threads=1).run(piece(q, k, v, 0, 530))["y"][:, :, -1:]
    assert_same_bits(gearline.compile(model, **options).run(piece(q, k, v, 529, 530))["y"], want)


def test_heads_that_share_keys_share_a_chunk():
    def group(model):
        graph = imported(model)
        optimise(graph, Settings(find_target("host")), [*SIMPLIFY, attention])
        return next(node.op.group for node in graph.nodes if isinstance(node.op, Attention))

    assert [group(cached(6, shared, 8)) for shared in (1, 2, 3, 6)] == [6, 3, 2, 1]
    tiled = """g (float[4, n, 8] q, float[2, 8, m] k, float[2, m, 8] v) => (y) {
        k2 = Tile(k, twice)  v2 = Tile(v, twice)  s = MatMul(q, k2)  p = Softmax(s)  y = MatMul(p, v2) }"""
    assert group(with_weights(tiled, twice=[2, 1, 1])) == 1  # equal heads, but no neighbours


def masked(steps="m = Add(a, mask)", mask="float", keys="b, 2, 24, k", rows="q"):
    turn = "Identity" if keys.endswith("k") else "Transpose<perm = [0, 1, 3, 2]>"
    text = f"""g (float[b, 2, q, 24] x, float[{keys}] key, float[b, 2, k, 24] v, {mask}[b, 1, {rows}, k] mask) => (y) {{
        t = {turn}(key)  s = MatMul(x, t)  a = Div(s, five)  {steps}  p = Softmax(m)  y = MatMul(p, v) }}"""
    return with_weights(text, five=np.float32(5), lowest=LOWEST)


def masked_feeds(mask):
    queries, keys = mask.shape
    shapes = {"x": (queries, 24), "key": (24, keys), "v": (keys, 24)}
    return {name: floats(1, 2, *shape) for name, shape in shapes.items()} | {"mask": mask[None, None]}


def window(length, width):
    gap = np.arange(length)[:, None] - np.arange(length)
    return (gap >= 0) & (gap < width)


@pytest.mark.parametrize(
    ("keys", "disable"), [("b, 2, 24, k", []), ("b, 2, k, 24", []), ("b, 2, k, 24", ["attention"])]
)
def test_masked_keys_at_the_end_change_no_bit(keys, disable):
    rng = np.random.default_rng(0)
    with gearline.compile(masked(keys=keys, rows=1), disable=disable) as compiled:
        assert ("attention" in {task.kind for task in compiled.program.tasks}) != bool(disable)

        def run(queries, length, real, fill):
            key = k[..., :length] if keys.endswith("k") else k[..., :length].swapaxes(2, 3)
            mask = np.where(np.arange(length) < real, 0, fill).astype(np.float32).reshape(1, 1, 1, -1)
            return compiled.run({"x": q[:, :, :queries], "key": key, "v": v[:, :, :length], "mask": mask})["y"]

        q, k, v = floats(1, 2, 40, 24), floats(1, 2, 24, 900), floats(1, 2, 900, 24)
        for real in 1, 13, 256, 300:
            want = run(40, real, real, 0)
            for fill in -np.inf, LOWEST, -1e4, -300:
                for queries, extra in zip((1, 5, 40, 40), rng.integers(1, (600, 600, 12, 600)), strict=True):
                    assert_same_bits(run(queries, real + extra, real, fill), want[:, :, :queries])


@pytest.mark.parametrize(
    ("steps", "kind"),
    [("m = Add(a, mask)", "float"), ("t1 = Tanh(a)  m = Where(mask, t1, lowest)", "bool")],
)
def test_skipping_masked_keys_changes_no_result(steps, kind):
    model, seen = masked(steps, kind), window(700, 90)
    seen[300:310] = False  # queries that see nothing

    def feeds(fill, name="x", place=(0, 0), value=0):
        made = masked_feeds(seen if kind == "bool" else np.where(seen, 0, fill).astype(np.float32))
        made[name][(0, 1, *place)] = value
        return made

    cases = [feeds(-np.inf), feeds(-1e4), feeds(-np.inf, "v", (699, 3), np.inf), feeds(LOWEST, "key", (3, 0), np.nan)]
    cases += [feeds(-2000, "key", (3, 650), 1e5), feeds(-2000, "x", (5, 1), 1e5)]  # scores that make up for the mask
    with gearline.compile(model) as compiled:
        assert "visible_keys" in {task.kind for task in compiled.program.tasks}
        for case in cases:
            got, want = compiled.run(case)["y"], interpreted(model, case)[0]
            assert_same(got[:, :, :300], want[:, :, :300], atol=2e-5)
            assert_same(got[:, :, 310:], want[:, :, 310:], atol=2e-5)
            assert_same(got[:, :, 300:310], want[:, :, 300:310], atol=1e-3)  # a finite mask rounds their scores


def test_masked_keys_are_skipped(monkeypatch):
    """Without the bound on the scores, a key that would outweigh its mask shows where it has been skipped."""
    monkeypatch.setattr("gearline.cpu.kernels.attention._VANISHING", -1e30)
    feeds = masked_feeds(np.where(window(700, 90), 0, -2000).astype(np.float32))
    feeds["x"][..., 0], feeds["key"][..., 0, 350], feeds["v"][..., 350, 0] = 1, 1e5, 1000
    touched = gearline.compile(masked()).run(feeds)["y"][0, 0, :, 0] > 900
    assert touched[350:440].all()
    assert touched.sum() <= 90 + 2 * (32 + 64)  # a strip of queries and a panel of keys on each side


def test_a_constant_mask_is_searched_at_compile_time():
    text = """g (float[2, 300, 8] q, float[2, 8, 300] k, float[2, 300, 8] v) => (y) {
        s = MatMul(q, k)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, v) }"""
    model = with_weights(text, mask=np.where(window(300, 70), floats(300, 300), LOWEST))
    assert [task.kind for task in gearline.compile(model).program.tasks] == ["attention"]
    compare(model, {"q": floats(2, 300, 8), "k": floats(2, 8, 300), "v": floats(2, 300, 8)}, kinds=set())


def test_a_mask_with_dims_of_its_own_broadcasts_at_run_time():
    text = """g (float[b, 2, q, 8] x, float[b, 2, k, 8] key, float[b, 2, n, 8] v, float[1, 1, r, s] mask) => (y) {
        t = Transpose<perm = [0, 1, 3, 2]>(key)  u = MatMul(x, t)  a = Mul(u, half)  m = Add(a, mask)
        p = Softmax(m)  y = MatMul(p, v) }"""

    def feeds(b, q, k, n, *mask):
        shapes = {"x": (b, 2, q, 8), "key": (b, 2, k, 8), "v": (b, 2, n, 8), "mask": (1, 1, *mask)}
        return {name: floats(*shape) for name, shape in shapes.items()}

    cases = [(2, 30, 40, 40, 30, 40), (2, 30, 300, 300, 1, 1), (1, 1, 1, 20, 5, 20)]
    compare(with_weights(text, half=np.float32(0.5)), *(feeds(*case) for case in cases), kinds={"attention"})


def test_weights_that_are_cut_short_leave_the_other_values_out():
    text = """g (float[q, 8] x, float[8, k] key, float[n, 8] v) => (y) {
        n = Shape<end = 1>(v)  s = MatMul(x, key)  p = Softmax(s)  c = Slice(p, zero, n, one)  y = MatMul(c, v) }"""
    model = with_weights(text, zero=[0], one=[1])
    compare(model, {"x": floats(5, 8), "key": floats(8, 30), "v": floats(11, 8)}, kinds={"attention"})
