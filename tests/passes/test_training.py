"""Training with fused attention and packed tokens, against the same model trained without either."""

import numpy as np
import onnx
import pytest

from gearline.fallback.interpreter import interpret
from gearline.ops.build import GraphBuilder
from gearline.ops.differentiate import gradients
from gearline.passes.pipeline import SIMPLIFY, optimise
from gearline.passes.rewrite import Settings
from gearline.passes.training import fused_for_gradients
from gearline.target import find_target
from gearline.train import SGD, Trainer
from tests.support import imported
from tests.train.support import model_of, normal

WIDTH = 40  # two heads, each of more than one vector and less than two
MASKS = {
    "keys": "open = Unsqueeze(real, middle)",
    "causal": """keys = Unsqueeze(real, middle)  count = Gather(lengths, one)  at = Range(zero, count, one)
                 down = Unsqueeze(at, last)  before = LessOrEqual(at, down)  open = And(keys, before)""",
}
STEPS = {
    "plain": "masked = Where(open, scores, never)  weights = Softmax(masked)",
    "guarded": """bias = Where(open, nothing, never)  masked = Add(scores, bias)  p = Softmax(masked)  lost = IsNaN(p)
                  weights = Where(lost, nothing, p)""",
    "capped": "capped = Tanh(scores)  masked = Where(open, capped, never)  weights = Softmax(masked)",
    "dropout": "masked = Where(open, scores, never)  p = Softmax(masked)  weights = Dropout(p)",
    "biased": "moved = Add(scores, slopes)  masked = Where(open, moved, never)  weights = Softmax(masked)",
}
HEADS = {"first": "first = Gather<axis = 1>(h, zero)  y = MatMul(first, out)", "each": "y = MatMul(h, out)"}


def encoder(mask, steps, head):
    def heads(name, order):
        return f"""{name}0 = MatMul(x, w{name})  {name}1 = Reshape({name}0, split)
                   {name} = Transpose<perm = {order}>({name}1)"""

    text = f"""g (int64[n, t] ids, int64[n, t] mask) => (y)
        <int64[4] split = {{0, 0, 2, {WIDTH // 2}}}, int64[3] join = {{0, 0, {WIDTH}}}, int64[2] middle = {{1, 2}},
         int64[1] last = {{1}}, int64 zero = {{0}}, int64 one = {{1}}, float nothing = {{0}}, float scale = {{0.2}}> {{
        x = Gather(table, ids)  real = Cast<to = 9>(mask)  lengths = Shape(ids)  {MASKS[mask]}
        {heads("q", [0, 2, 1, 3])}  {heads("k", [0, 2, 3, 1])}  {heads("v", [0, 2, 1, 3])}
        products = MatMul(q, k)  scores = Mul(products, scale)  {STEPS[steps]}
        mixed = MatMul(weights, v)  turned = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(turned, join)
        h = Add(joined, x)  {HEADS[head]}
    }}"""
    weights = {f"w{name}": normal(WIDTH, WIDTH, seed=i) / 4 for i, name in enumerate("qkv")}
    weights |= {"slopes": normal(2, 1, 1)} if steps == "biased" else {}
    return model_of(text, table=normal(11, WIDTH), out=normal(WIDTH, 3) / 4, never=np.float32(-np.inf), **weights)


def batch(head, *spans, length):
    rng, positions = np.random.default_rng(length), np.arange(length)
    mask = np.array([(start <= positions) & (positions < stop) for start, stop in spans], np.int64)
    labels = (
        rng.integers(3, size=len(mask)) if head == "first" else np.where(mask, rng.integers(3, size=mask.shape), -100)
    )
    return {"ids": rng.integers(11, size=mask.shape), "mask": mask, "labels": labels}


def trained(model, batches, **options):
    """The kinds of the tasks, and each step's loss and gradients."""
    options = {"summaries": ["*.grad"], "seed": 0, "threads": 2, **options}
    with Trainer(model, loss="cross_entropy", optimizer=SGD(0.0), **options) as trainer, trainer.profile() as profile:
        steps = [{"loss": trainer.step(feeds)["loss"], **trainer.summaries} for feeds in batches]
    return {row.kind for row in profile.rows}, steps


@pytest.mark.parametrize(
    ("mask", "steps", "head", "packs"),
    [
        ("keys", "plain", "first", True),
        ("causal", "guarded", "each", True),
        ("keys", "dropout", "each", True),
        ("causal", "dropout", "each", False),
        ("keys", "capped", "first", False),
    ],
)
def test_gradients_are_those_of_the_plain_graph(mask, steps, head, packs, monkeypatch):
    model, options = encoder(mask, steps, head), {} if packs else {"summaries": ["*.grad", "h"]}
    start = 70 if steps == "guarded" else 0  # the queries before it see no key
    batches = [batch(head, (0, 150), (start, 131), (0, 1), length=150), batch(head, (0, 3), (0, 2), length=3)]
    kinds, got = trained(model, batches, **options)
    assert {"attention", "attention_gradient"} <= kinds
    assert ("number_tokens" in kinds) == packs
    monkeypatch.setattr("gearline.train.step.fused_for_gradients", lambda graph, settings, results, by: results)
    kinds, wanted = trained(model, batches, **options)
    assert "attention" not in kinds
    for have, want in zip(got, wanted, strict=True):
        for name, x in want.items():
            np.testing.assert_allclose(have[name], x, rtol=1e-4, atol=1e-5 * np.abs(x).max(), err_msg=name)


def test_a_trained_term_of_the_scores_keeps_its_gradient():
    options = {"trainable": ["slopes", "wq"]}
    kinds, (step,) = trained(encoder("keys", "biased", "first"), [batch("first", (0, 3), length=4)], **options)
    assert "attention" not in kinds
    assert step["slopes.grad"].shape == (2, 1, 1)


@pytest.mark.parametrize(("steps", "head"), [("capped", "first"), ("plain", "each")])
def test_the_numpy_meaning_agrees(steps, head):
    def gradient(*, fused):
        model, feeds = encoder("causal", steps, head), batch(head, (0, 5), (0, 3), length=5)
        model.graph.input.add(name="wk").type.CopyFrom(onnx.helper.make_tensor_type_proto(1, [WIDTH, WIDTH]))
        b, settings = GraphBuilder(graph := imported(model)), Settings(find_target("host"))
        optimise(graph, settings, SIMPLIFY)
        (y,), by = graph.outputs, graph.inputs[2:]
        (y,) = fused_for_gradients(graph, settings, [y], by) if fused else [y]
        graph.outputs = gradients(b, [(y, y)], by)
        assert any(node.op.kind == "attention_gradient" for node in graph.nodes) == fused
        return interpret(graph, [feeds["ids"], feeds["mask"], normal(WIDTH, WIDTH) / 4])[0]

    np.testing.assert_allclose(gradient(fused=True), gradient(fused=False), rtol=1e-4, atol=1e-4)
