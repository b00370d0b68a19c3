"""The recorded models, and small ones in ONNX's text syntax."""

from pathlib import Path

import numpy as np
from onnx import numpy_helper

from gearline.train import SGD, Adam, AdamW, Trainer
from tests.support import parse

FOLDER = Path(__file__).parent / "recorded"
RECIPES = {
    "mlp": {"optimizer": SGD(0.1, 0.9, weight_decay=0.01, nesterov=True)},
    "cnn": {"optimizer": Adam(0.01, weight_decay=0.01)},
    "transformer": {"optimizer": AdamW(0.01, weight_decay=0.1), "clip_norm": 0.5},
}


def trainer_of(name, **options):
    return Trainer(FOLDER / f"{name}.onnx", **{"loss": "cross_entropy", "threads": 1, **RECIPES[name], **options})


def recorded(name):
    return dict(np.load(FOLDER / f"{name}.npz"))


def batches_of(name, count=20):
    data = recorded(name)
    return [{"x": data["x"][i % 4], "labels": data["labels"][i % 4]} for i in range(count)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def model_of(text, opset=21, **initializers):
    model = parse(text, opset)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    return model


def bits(trainer):
    return {name: x.tobytes() for name, x in trainer.variables.items()}
