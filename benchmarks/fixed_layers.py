"""Builds the layer set: single layers, at the sizes of real networks, of kinds that engines are often slow at.

    python -m benchmarks.fixed_layers [--root build/models] [NAME ...]

Each is a folder ROOT/layers/NAME with model.onnx and inputs.npz. Needs the `bench` extra. All values are seeded.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from benchmarks.catalogue import build_all
from benchmarks.drawn import Arrays, Draw, Layer, ints

Maker = Callable[[Draw], Layer]
SAME = "pads=[1,1,1,1]"


def floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


def alone(body: str, *shape: int, **constants: np.ndarray) -> Maker:
    """A layer whose only input is `x`."""
    return lambda d: Layer(body, {"x": d.normal(*shape)}, constants)


def conv(attributes: str, x: tuple[int, ...], w: tuple[int, ...], op: str = "Conv") -> Maker:
    return lambda d: Layer(f"y = {op}<{attributes}>(x, w)", {"x": d.normal(*x)}, {"w": d.normal(*w)})


def norm(op: str) -> Maker:
    """Between two convolutions, as networks have it."""
    body = f"a = Conv(x, w)  b = {op}(a, g, h)  c = Relu(b)  y = Conv(c, w)"
    return lambda d: Layer(
        body, {"x": d.normal(1, 64, 128, 128)}, {"w": d.normal(64, 64, 1, 1), "g": d.normal(64), "h": d.normal(64)}
    )


def attention(heads: int, queries: int, keys: int) -> Maker:
    """Causal, and written out as exporters do."""
    shapes = {"q": (1, heads, queries, 64), "k": (1, heads, 64, keys), "v": (1, heads, keys, 64)}
    return lambda d: Layer(
        "s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)  y = MatMul(p, v)",
        {name: d.normal(*shape, scale=0.4) for name, shape in shapes.items()},
        {"mask": np.triu(np.full((queries, keys), -np.inf, np.float32), 1 + keys - queries)},
    )


def lstm(d: Draw) -> Layer:
    weights = {"w": d.normal(1, 2048, 128, scale=0.05), "r": d.normal(1, 2048, 512, scale=0.03)}
    return Layer("y = LSTM<hidden_size=512>(x, w, r)", {"x": d.normal(50, 1, 128)}, weights)


def suppression(d: Draw) -> Layer:
    """No score is ruled out beforehand, and no two are equal."""
    corners, sizes = d.arrays.random((2, 1, 8400, 2), np.float32)
    boxes = np.concatenate([corners * 600, corners * 600 + 20 + 60 * sizes], -1)
    scores = d.arrays.permutation(20 * 8400).astype(np.float32).reshape(1, 20, 8400)
    limits = {"most": ints(100), "overlap": floats(0.5)}
    return Layer("y = NonMaxSuppression(b, s, most, overlap)", {"b": boxes, "s": scores}, limits)


LAYERS: dict[str, Maker] = {
    "conv-groups-of-4": conv(f"{SAME}, group=32", (1, 128, 56, 56), (128, 4, 3, 3)),
    "conv-to-3-channels": conv(SAME, (1, 64, 256, 256), (3, 64, 3, 3)),
    "conv-dilated": conv("pads=[12,12,12,12], dilations=[12,12]", (1, 256, 33, 33), (256, 256, 3, 3)),
    "conv-3d": conv("pads=[1,1,1,1,1,1]", (1, 16, 48, 48, 48), (16, 16, 3, 3, 3)),
    "depthwise-9x9": conv("pads=[4,4,4,4], group=128", (1, 128, 56, 56), (128, 1, 9, 9)),
    "depthwise-multiplier": conv(f"{SAME}, group=64", (1, 64, 56, 56), (128, 1, 3, 3)),
    "depthwise-transposed": conv(f"{SAME}, strides=[2,2], group=64", (1, 64, 64, 64), (64, 1, 4, 4), "ConvTranspose"),
    "instance-norm": norm("InstanceNormalization"),
    "group-norm": norm("GroupNormalization<num_groups=8>"),
    "max-pool-13x13": alone("y = MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>(x)", 1, 512, 20, 20),
    "resize-linear": alone('y = Resize<mode="linear">(x, , s)', 1, 21, 128, 128, s=floats(1, 1, 4, 4)),
    "grid-sample": lambda d: Layer(
        "y = GridSample(x, g)", {"x": d.normal(8, 32, 80, 80), "g": d.normal(8, 300, 12, 2, scale=0.5)}
    ),
    "col2im": alone("y = Col2Im(x, size, block)", 1, 288, 62 * 62, size=ints(64, 64), block=ints(3, 3)),
    "transpose": alone("y = Transpose<perm=[0,2,3,1]>(x)", 1, 96, 112, 112),
    "argmax-channels": alone("y = ArgMax<axis=1>(x)", 1, 21, 512, 512),
    "top-k-channels": alone("y, i = TopK<axis=1>(x, k)", 1, 80, 64, 64, k=ints(5)),
    "sum-of-a-vector": lambda d: Layer("y = ReduceSum(x)", {"x": abs(d.normal(1 << 22))}),
    "softmax-of-a-vocabulary": alone("y = Softmax(x)", 1, 152_000),
    "non-zero": alone("g = Greater(x, t)  y = NonZero(g)", 8400, 80, t=floats(3)),
    "nms-many-live": suppression,
    "matmul-fed-weights": lambda d: Layer(
        "y = Gemm<transB=1>(x, w)", {"x": d.normal(1, 768), "w": d.normal(8000, 768)}
    ),
    "matmul-float64": lambda d: Layer(
        "y = MatMul(x, w)", {"x": d.normal(256, 512, dtype="f8")}, {"w": d.normal(512, 512, dtype="f8")}
    ),
    "attention-causal": attention(8, 1024, 1024),
    "attention-one-query": attention(3, 1, 8192),
    "lstm": lstm,
    "lstm-int8": lstm,
}


def write(name: str, path: Path) -> Arrays:
    layer = LAYERS[name](Draw(0))
    onnx.save(layer.model(), path)
    if name.endswith("-int8"):
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(path, path)
    return layer.feeds


if __name__ == "__main__":
    build_all(__doc__, "layers", lambda root: {name: functools.partial(write, name) for name in LAYERS})
