"""Draws single layers over the operator families, with the attributes, types and sizes of real networks."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import onnx
import onnx.parser

Arrays = dict[str, np.ndarray]
Choice = TypeVar("Choice")
_MOST_ELEMENTS = 3_000_000
_MOST_PRODUCTS = 1_000_000_000


@dataclass
class Layer:
    """`body`, in ONNX's text syntax, computes `y`."""

    body: str
    feeds: Arrays
    constants: Arrays = field(default_factory=dict)

    def model(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g () => (y) {{ {self.body} }}')
        for name, x in self.feeds.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, x.shape))
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in self.constants.items()
        )
        return onnx.shape_inference.infer_shapes(model)

    def __str__(self) -> str:
        arrays = (self.feeds | self.constants).items()
        shown = (f"{n}={x.tolist()}" if x.size <= 8 else f"{n}:{x.dtype.str[1:]}{list(x.shape)}" for n, x in arrays)
        return f"{self.body} {' '.join(shown)}".replace(", ", ",")


class Draw(random.Random):
    def one(self, *choices: Choice) -> Choice:
        return self.choice(choices)

    @property
    def arrays(self) -> np.random.Generator:
        return np.random.default_rng(self.getrandbits(32))

    def normal(self, *shape: int, dtype: str = "f4", scale: float = 1) -> np.ndarray:
        return (self.arrays.standard_normal(shape, np.float32) * (scale if dtype[0] == "f" else 20)).astype(dtype)

    def image(self, rank: int = 2, channels: int | None = None) -> tuple[int, ...]:
        sides = {1: (100, 500, 3000, 16000), 2: (7, 14, 20, 28, 40, 56, 80, 128, 224), 3: (8, 16, 24, 48)}[rank]
        while True:
            shape = (
                self.one(1, 1, 1, 4),
                channels or self.one(3, 16, 24, 32, 64, 96, 256, 512),
                *[self.one(*sides)] * rank,
            )
            if math.prod(shape) <= _MOST_ELEMENTS or shape[2] == sides[0]:
                return shape

    def tokens(self) -> tuple[int, ...]:
        while True:
            shape = self.one(1, 1, 8), self.one(16, 77, 128, 197, 512, 1500), self.one(64, 80, 384, 768, 1000, 3072)
            if math.prod(shape) <= _MOST_ELEMENTS:
                return shape

    def tensor(self) -> tuple[int, ...]:
        return self.one(self.image, self.tokens)()


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def convolution(d: Draw) -> Layer:
    while True:
        rank, transposed = d.one(1, 2, 2, 2, 3), d.random() < 0.25
        x = d.image(rank)
        groups = d.one(1, 1, 1, x[1], x[1], *(x[1] // n for n in (4, 16) if x[1] % n == 0))
        outputs = d.one(1, 3, 16, 32, 64, 128, 256) if groups == 1 else x[1] * d.one(1, 1, 2)
        size, stride = d.one(1, 3, 3, 3, 4, 5, 7, *([15, 31] if rank == 1 else [])), d.one(1, 1, 2)
        dilation = d.one(1, 1, 1, 2, 4) if stride == 1 and size > 1 else 1
        w = (x[1], outputs // groups) if transposed else (outputs, x[1] // groups)
        if math.prod((*w, x[0], *x[2:])) * size**rank < _MOST_PRODUCTS and (size - 1) * dilation < x[2]:
            break
    attributes = f"group={groups}, strides={[stride] * rank}, dilations={[dilation] * rank}"
    pads = [(size - 1) * dilation // 2] * 2 * rank
    body = f"y = Conv{'Transpose' * transposed}<{attributes}, pads={pads}>(x, w, b)"
    return Layer(body, {"x": d.normal(*x)}, {"w": d.normal(*w, *[size] * rank), "b": d.normal(outputs)})


def product(d: Draw) -> Layer:
    while True:
        rows, depth, columns = d.one(1, 4, 32, 197, 1000), d.one(32, 256, 768, 3072), d.one(2, 10, 64, 768, 4000)
        if rows * depth * columns < _MOST_PRODUCTS:
            break
    kind = d.one("MatMul", "Gemm", "batched", "MatMulInteger")
    if kind == "MatMulInteger":  # weights of 7 bits, with which ONNX Runtime's sums do not saturate
        x, w = d.arrays.integers(0, 256, (rows, depth), np.uint8), d.arrays.integers(-64, 64, (depth, columns), np.int8)
        return Layer("y = MatMulInteger(x, w)", {"x": x}, {"w": w})
    if kind == "batched":
        heads, rows, depth, columns = d.one(4, 12, 96), d.one(16, 49, 128), d.one(32, 64), d.one(16, 49, 128)
        return Layer("y = MatMul(x, w)", {"x": d.normal(heads, rows, depth), "w": d.normal(heads, depth, columns)})
    dtype, flip = d.one("f4", "f4", "f4", "f8"), kind == "Gemm"
    x, w = d.normal(rows, depth, dtype=dtype), d.normal(*(depth, columns)[:: -1 if flip else 1], dtype=dtype)
    body = f"y = {'Gemm<transB=1>' if flip else 'MatMul'}(x, w)"
    return Layer(body, {"x": x, "w": w}) if d.random() < 0.4 else Layer(body, {"x": x}, {"w": w})


def attention(d: Draw) -> Layer:
    heads, keys, depth = d.one(3, 8, 12), d.one(49, 128, 512, 1024), d.one(32, 64, 128)
    queries = d.one(1, 16, keys)
    feeds = {
        name: d.normal(1, heads, n, depth, scale=0.4) for name, n in zip("qkv", (queries, keys, keys), strict=True)
    }
    mask = np.triu(np.full((queries, keys), -np.inf, np.float32), 1 + keys - queries * d.one(0, 1))
    body = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) a = Add(s, m) p = Softmax(a) y = MatMul(p, v)"
    return Layer(body, feeds, {"m": mask})


def pool(d: Draw) -> Layer:
    x = d.normal(*d.image(rank := d.one(1, 2, 2, 2, 3)))
    if d.random() < 0.2:
        return Layer(f"y = Global{d.one('Average', 'Max')}Pool(x)", {"x": x})
    size, stride = d.one((2, 2), (3, 2), (3, 1), (5, 1), (7, 1), (4, 4))
    attributes = f"kernel_shape={[size] * rank}, strides={[stride] * rank}, pads={[size % 2 * (size // 2)] * 2 * rank}"
    return Layer(f"y = {d.one('Average', 'Max')}Pool<{attributes}>(x)", {"x": x})


def normalisation(d: Draw) -> Layer:
    kind = d.one("Layer", "Instance", "Group", "Batch", "Softmax", "LogSoftmax", "LpNormalization", "LRN")
    if kind in ("Softmax", "LogSoftmax", "LpNormalization"):
        return Layer(f"y = {kind}<axis={d.one(1, -1)}>(x)", {"x": d.normal(*d.tensor())})
    x = d.tokens() if kind == "Layer" else d.image(2, d.one(32, 64, 256))
    if kind == "LRN":
        return Layer("y = LRN<size=5>(x)", {"x": d.normal(*x)})
    scale = np.abs(d.normal(x[-1 if kind == "Layer" else 1])) + 1
    body = f"y = {kind}Normalization{'<num_groups=8>' * (kind == 'Group')}(x, g, g{', g, g' * (kind == 'Batch')})"
    return Layer(body, {"x": d.normal(*x)}, {"g": scale})


def elementwise(d: Draw) -> Layer:
    shape = d.tensor()
    if d.random() < 0.5:
        name = d.one("Sigmoid", "Tanh", "Gelu", "Erf", "Exp", "Softplus", "Mish", "HardSwish", "Elu", "Sin", "Round")
        return Layer(f"y = {name}(x)", {"x": d.normal(*shape)})
    name, other = d.one("Add", "Mul", "Div", "Max", "Pow", "Less", "PRelu"), [d.one(1, n) for n in shape]
    dtype = d.one("f4", "f4", "f8", "i4", "i8") if name in ("Add", "Mul", "Max", "Less") else "f4"
    return Layer(f"y = {name}(x, z)", {"x": abs(d.normal(*shape, dtype=dtype)), "z": d.normal(*other, dtype=dtype)})


def reduction(d: Draw) -> Layer:
    x = d.normal(*d.tensor())
    name = d.one("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp", "ArgMax", "CumSum", "TopK")
    axis = d.randrange(1, x.ndim)
    if name == "ArgMax":
        return Layer(f"y = ArgMax<axis={axis}>(x)", {"x": x})
    if name == "CumSum":
        return Layer("y = CumSum(x, a)", {"x": x}, {"a": np.int64(axis)})
    if name == "TopK":
        return Layer(f"y, i = TopK<axis={axis}>(x, k)", {"x": x}, {"k": ints(min(d.one(1, 5, 50), x.shape[axis]))})
    return Layer(f"y = {name}(x, a)", {"x": x}, {"a": ints(*range(axis, d.one(axis + 1, x.ndim)))})


def movement(d: Draw) -> Layer:
    kind = d.one("Transpose", "Transpose", "Concat", "Slice", "Pad", "Tile", "DepthToSpace", "SpaceToDepth")
    if kind in ("DepthToSpace", "SpaceToDepth"):
        n, channels, side, _ = d.image(2, d.one(12, 64, 256))
        mode = f', mode="{d.one("DCR", "CRD")}"' * (kind == "DepthToSpace")
        return Layer(f"y = {kind}<blocksize=2{mode}>(x)", {"x": d.normal(n, channels, *[side // 2 * 2] * 2)})
    x = d.normal(*d.tensor(), dtype=d.one("f4", "f4", "f4", "f2", "u1", "i8"))
    axis = d.randrange(1, x.ndim)
    if kind == "Transpose":
        return Layer(f"y = Transpose<perm={[0, *d.sample(range(1, x.ndim), x.ndim - 1)]}>(x)", {"x": x})
    if kind == "Concat":
        return Layer(f"y = Concat<axis={axis}>(x, z)", {"x": x, "z": x.copy()})
    if kind == "Slice":
        bounds = {"s": ints(1), "e": ints(1 << 30), "a": ints(axis), "t": ints(d.one(1, 2))}
        return Layer("y = Slice(x, s, e, a, t)", {"x": x}, bounds)
    if kind == "Tile":
        return Layer("y = Tile(x, r)", {"x": x}, {"r": ints(*(1 + (a == axis) for a in range(x.ndim)))})
    pads = ints(*[0, 0, *[d.one(1, 3)] * (x.ndim - 2)] * 2)
    return Layer(f'y = Pad<mode="{d.one("constant", "reflect", "edge")}">(x, p)', {"x": x.astype("f4")}, {"p": pads})


def indexing(d: Draw) -> Layer:
    kind, x = (
        d.one("Gather", "GatherElements", "ScatterElements", "ScatterND", "NonZero", "Where"),
        d.normal(*d.tokens()),
    )
    axis = d.one(1, 2)
    if kind == "Gather":
        return Layer(
            f"y = Gather<axis={axis}>(x, i)", {"x": x, "i": d.arrays.integers(0, x.shape[axis], d.one(64, 500))}
        )
    if kind == "NonZero":
        return Layer("y = NonZero(x)", {"x": x > d.one(0, 2.5)})
    if kind == "Where":
        return Layer("y = Where(c, x, z)", {"c": x > 0, "x": x}, {"z": np.float32(0)})
    if kind == "ScatterND":
        rows = d.arrays.permutation(x.shape[1])[: x.shape[1] // 2, None]
        return Layer("y = ScatterND(x, i, u)", {"x": x[0], "i": rows, "u": x[0, : len(rows)].copy()})
    order = np.argsort(x, axis)
    return Layer(f"y = {kind}<axis={axis}>(x, i{', x' * (kind == 'ScatterElements')})", {"x": x, "i": order})


def resampling(d: Draw) -> Layer:
    while math.prod(shape := d.image()) > _MOST_ELEMENTS // 4:
        pass
    if d.random() < 0.25:
        grid = d.normal(shape[0], *shape[2:], 2, scale=0.5)
        return Layer(f'y = GridSample<mode="{d.one("linear", "nearest")}">(x, g)', {"x": d.normal(*shape), "g": grid})
    scale, mode = d.one(0.5, 1.5, 2, 2), d.one("nearest", "linear", "linear", "cubic")
    return Layer(f'y = Resize<mode="{mode}">(x, , s)', {"x": d.normal(*shape)}, {"s": np.float32([1, 1, scale, scale])})


def recurrence(d: Draw) -> Layer:
    (name, gates), hidden, inputs = d.one(("LSTM", 4), ("GRU", 3), ("RNN", 1)), d.one(64, 128, 256), d.one(40, 256)
    directions, x = d.one(1, 2), d.normal(d.one(20, 100), d.one(1, 1, 16), inputs)
    weights = {n: d.normal(directions, gates * hidden, size, scale=0.04) for n, size in (("w", inputs), ("r", hidden))}
    attributes = f'hidden_size={hidden}, direction="{("forward", "bidirectional")[directions - 1]}"'
    return Layer(f"y = {name}<{attributes}>(x, w, r)", {"x": x}, weights)


def signal(d: Draw) -> Layer:
    length = d.one(256, 400, 512, 1000, 1024)
    if d.random() < 0.5:
        return Layer("y = DFT<onesided=1>(x)", {"x": d.normal(d.one(8, 100), length, 1)})
    constants = {"s": np.int64(length // 4), "w": np.hanning(length).astype("f4")}
    return Layer("y = STFT(x, s, w)", {"x": d.normal(1, 16000, 1)}, constants)


FAMILIES: dict[Callable[[Draw], Layer], int] = {
    convolution: 8, product: 4, attention: 1, pool: 2, normalisation: 3, elementwise: 3, reduction: 3, movement: 3,
    indexing: 2, resampling: 2, recurrence: 1, signal: 1,
}  # fmt: skip


def drawn(seed: int, number: int) -> tuple[str, Layer]:
    """A layer and the name of its family."""
    d = Draw(f"{seed} {number}")
    (family,) = d.choices(list(FAMILIES), list(FAMILIES.values()))
    return family.__name__, family(d)
