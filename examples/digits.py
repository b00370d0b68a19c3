"""Trains a small convolutional network on scikit-learn's digits, and writes it to digits.onnx.

python examples/digits.py
mpiexec -n 2 python examples/digits.py --mpi

Needs the extra "examples", and for --mpi the extra "mpi".
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.parser
from sklearn.datasets import load_digits

from gearline.train import AdamW, Progress, Trainer, cosine_schedule

BATCH, STEPS, HELD_OUT = 64, 400, 360

NETWORK = """<ir_version: 10, opset_import: ["": 21]>
digits (float[batch, 1, 8, 8] x) => (float[batch, 10] scores) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1)
    b = BatchNormalization(a, scale1, bias1, mean1, variance1)
    c = Relu(b)
    d = Conv<pads = [1, 1, 1, 1]>(c, w2)
    e = BatchNormalization(d, scale2, bias2, mean2, variance2)
    f = Relu(e)
    g = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(f)
    h = Flatten(g)
    scores = Gemm<transB = 1>(h, w3, bias3)
}"""


def network() -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    shapes = {"w1": (16, 1, 3, 3), "w2": (32, 16, 3, 3), "w3": (10, 512)}
    values = {name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape) for name, shape in shapes.items()}
    for layer, channels in ((1, 16), (2, 32)):
        for name, first in (("scale", 1), ("bias", 0), ("mean", 0), ("variance", 1)):
            values[f"{name}{layer}"] = np.full(channels, first)
    values["bias3"] = np.zeros(10)
    model = onnx.parser.parse_model(NETWORK)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x.astype(np.float32), name) for name, x in values.items()
    )
    return model


def shuffled_digits() -> dict[str, Any]:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return {"x": (digits.images[order, None] / 16).astype(np.float32), "labels": digits.target[order].astype(np.int64)}


def batches(data: dict[str, Any], rank: int, ranks: int) -> Iterator[dict[str, Any]]:
    """All ranks draw the same batches, and each takes its share of the rows."""
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        rows = rng.choice(np.arange(HELD_OUT, len(data["x"])), BATCH, replace=False)[rank::ranks]
        yield {name: column[rows] for name, column in data.items()}


def train(comm: Any = None, threads: int | None = None) -> tuple[Trainer, float]:
    """Gives the trainer, and its accuracy on the images that it has not seen."""
    optimizer = AdamW(cosine_schedule(0.01, STEPS, warmup=20))
    trainer = Trainer(network(), loss="cross_entropy", optimizer=optimizer, comm=comm, threads=threads)
    data = shuffled_digits()
    trainer.fit(batches(data, trainer.rank, comm.size if comm else 1), callbacks=[Progress(every=100)])
    scores = trainer.evaluator().run({"x": data["x"][:HELD_OUT]})["scores"]
    return trainer, float(np.mean(scores.argmax(1) == data["labels"][:HELD_OUT]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mpi", action="store_true", help="train together with the other ranks of an MPI job")
    comm = None
    if parser.parse_args().mpi:
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
    trainer, accuracy = train(comm)
    if trainer.rank == 0:
        trainer.export("digits.onnx")
        print(f"{accuracy:.1%} of {HELD_OUT} held-out images are right. The network is in digits.onnx.")


if __name__ == "__main__":
    main()
