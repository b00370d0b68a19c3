import numpy as np
import pytest

from gearline.train import SGD, Trainer
from tests.train.support import model_of, normal


@pytest.mark.parametrize(("precision", "transposed", "error"), [("f32", 1, 1e-5), ("bf16", 1, 2e-2), ("bf16", 0, 2e-2)])
def test_a_frozen_matrix_is_stored_once_and_serves_both_passes(precision, transposed, error):
    text = f"g (float[n, 250] x) => (y) {{ h = Mul(x, scale)  z = Gemm<transB = {transposed}>(h, w)  y = Mul(z, z) }}"
    w, x = normal(250, 300), normal(20, 250)
    model = model_of(text, w=w.T.copy() if transposed else w, scale=np.ones(250, np.float32))
    options = {"trainable": ["scale"], "summaries": ["scale.grad"], "precision": precision}
    trainer = Trainer(model, loss="y", optimizer=SGD(0.1), **options)
    trainer.step({"x": x})
    wanted = (2 * x @ w @ w.T * x).sum(0) / (20 * 300)
    np.testing.assert_allclose(trainer.summaries["scale.grad"], wanted, rtol=0, atol=error * np.abs(wanted).max())
    assert len(trainer._executor.program.weights) < 1.1 * w.size * {"f32": 4, "bf16": 2}[precision]
