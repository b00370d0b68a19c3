"""Random layers of the kinds that have kernels of their own, at sizes that reach those kernels' every path.

Each generator writes a `Case`. A length is a number, or a list with one number for each run.
"""

import itertools

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from tests.support import OPSET

RUNS = 3


class Case:
    def __init__(self, random):
        self.random, self.numpy = random, np.random.default_rng(random.getrandbits(32))
        self.feeds, self.options, self.bound = [{} for _ in range(RUNS)], {}, 2e-5
        self._nodes, self._inputs, self._constants, self._numbers = [], [], [], itertools.count()
        self._dims = {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def length(self, *choices):
        return [self.pick(*choices) for _ in range(RUNS)] if self.chance(0.6) else self.pick(*choices)

    def data(self, shape, dtype=np.float32):
        if np.dtype(dtype).kind in "iu":
            return self.numpy.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)
        return np.asarray(self.numpy.standard_normal(shape), dtype)

    def scales(self, shape, dtype=np.float32):
        return np.asarray(self.numpy.uniform(0.002, 0.02, shape), dtype)

    def input(self, shape, dtype=np.float32, make=None):
        name = f"x{next(self._numbers)}"
        for run, feeds in enumerate(self.feeds):
            feeds[name] = (make or self.data)([n[run] if isinstance(n, list) else n for n in shape], dtype)
        declared = ["n" + "_".join(map(str, n)) if isinstance(n, list) else n for n in shape]
        self._dims |= {dim: n for dim, n in zip(declared, shape, strict=True) if isinstance(n, list)}
        self._inputs.append(helper.make_tensor_value_info(name, code(dtype), declared))
        return name

    def constant(self, array, dtype=None):
        self._constants.append(numpy_helper.from_array(np.asarray(array, dtype), f"c{next(self._numbers)}"))
        return self._constants[-1].name

    def either(self, shape, dtype=np.float32, make=None):
        """Mostly a constant."""
        if self.chance(0.25) or any(isinstance(n, list) for n in shape):
            return self.input(shape, dtype, make)
        return self.constant((make or self.data)(shape, dtype))

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{next(self._numbers)}" for _ in range(outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, names, names[0], **attributes))
        return names if outputs > 1 else names[0]

    def spoil(self, name):
        """Puts a number that is not finite into the last run."""
        if (x := self.feeds[-1][name]).size and self.chance(0.4):
            x.flat[self.random.randrange(x.size)] = self.pick(np.nan, np.inf, -np.inf)

    def gears(self):
        """One for the lengths of each run."""
        runs = dict.fromkeys(zip(*self._dims.values(), strict=True))
        return [dict(zip(self._dims, lengths, strict=True)) for lengths in runs] or None

    def model(self, outputs):
        declared = [ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self._nodes, "g", self._inputs, declared, self._constants)
        imports = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _float_type(c):
    dtype = c.pick(np.float32, np.float32, np.float32, np.float16)
    c.bound = 4e-3 if dtype == np.float16 else c.bound
    return dtype


def _rows(c):
    return [*[c.length(0, 1, 1, 2, 3)] * c.chance(0.4), c.length(0, 1, 2, 3, 7, 33, 70, 450)]


def _matrix(c):
    return c.pick(1, 3, 16, 31, 64, 130, 257, 700, 1100), c.pick(1, 5, 16, 48, 64, 70, 300)


def _window(c, rank, kernels=(1, 1, 2, 3, 3)):
    kernel = [c.pick(*kernels) for _ in range(rank)]
    pads = [c.pick(0, 1, n // 2) for n in kernel * 2] if c.chance(0.7) else [0] * 2 * rank
    strides, dilations = ([c.pick(1, 1, 1, 2) for _ in kernel] for _ in range(2))
    return kernel, {"pads": pads, "strides": strides, "dilations": dilations}


def _convolution(c):
    """The shapes of an image and of its weights, and the attributes."""
    rank, groups = c.pick(1, 2, 2), c.pick(1, 1, 1, 2, 3, 17)
    channels, outputs = (1, 1) if groups == 17 else (c.pick(1, 3, 5, 16, 18, 70, 200), c.pick(1, 4, 16, 35, 80))
    kernel, attributes = _window(c, rank)
    image = [c.length(0, 1, 1, 2), channels * groups, *(c.length(5, 6, 9, 20) for _ in kernel)]
    return image, [outputs * groups, channels, *kernel], attributes | {"group": groups}


def float_product(c):
    dtype, (depth, columns) = _float_type(c), _matrix(c)
    depth = c.length(0, 1, 130, 700) if c.chance(0.25) else depth

    def halves(shape, dtype):  # which `narrow_weights` can store in 16 bits
        return c.data(shape, np.float16).astype(dtype)

    c.spoil(x := c.input([*_rows(c), depth], dtype))
    return [c.op("Relu", c.op("MatMul", x, c.either([depth, columns], dtype, c.pick(None, halves))))]


def float_convolution(c):
    dtype, (image, weights, attributes) = _float_type(c), _convolution(c)
    c.spoil(x := c.input(image, dtype))
    return [c.op("Conv", x, c.either(weights, dtype), c.either(weights[:1], dtype), **attributes)]


def _byte_type(c):
    return c.pick(np.uint8, np.int8)


def integer_product(c):
    (depth, columns), rows, left, right = _matrix(c), _rows(c), _byte_type(c), _byte_type(c)
    x, w = c.input([*rows, depth], left), c.either([depth, columns], right)
    x_zero = c.either(c.pick([], [1], rows if len(rows) == 1 else [*rows, 1]), left) if c.chance(0.8) else ""
    return [c.op("MatMulInteger", x, w, x_zero, c.either(c.pick([], [columns]), right) if c.chance(0.4) else "")]


def integer_convolution(c):
    (image, weights, attributes), left, right = _convolution(c), _byte_type(c), _byte_type(c)
    x_zero = c.either([], left) if c.chance(0.8) else ""
    w_zero = c.either(c.pick([], weights[:1]), right) if c.chance(0.3) else ""
    return [c.op("ConvInteger", c.input(image, left), c.either(weights, right), x_zero, w_zero, **attributes)]


def _dequantised(c, shape, dtype, make, axis=0, parameters=(), **more):
    codes = _byte_type(c)
    zero = [c.either(parameters, codes)] if c.chance(0.6) else []
    return c.op("DequantizeLinear", make(shape, codes), c.either(parameters, dtype, c.scales), *zero, axis=axis, **more)


def dequantised_product(c):
    dtype, (depth, columns), block = _float_type(c), _matrix(c), c.pick(16, 32, 48, 128)
    shape = [*_rows(c), depth]
    x = _dequantised(c, shape, dtype, c.input, -1, c.pick([], [], [depth])) if c.chance(0.6) else c.input(shape, dtype)
    axis, parameters = c.pick((0, []), (1, [columns]), (0, [depth]), (0, [-(-depth // block), columns]))
    more = {"block_size": block} if len(parameters) == 2 else {}
    return [c.op("MatMul", x, _dequantised(c, [depth, columns], dtype, c.either, axis, parameters, **more))]


def dequantised_convolution(c):
    dtype, (image, weights, attributes) = _float_type(c), _convolution(c)
    w = _dequantised(c, weights, dtype, c.either, *c.pick((0, []), (0, weights[:1]), (1, weights[1:2])))
    return [c.op("Conv", _dequantised(c, image, dtype, c.input), w, **attributes)]


def weights_in_blocks(c):
    dtype, (depth, columns), bits, block = _float_type(c), _matrix(c), c.pick(4, 4, 8), c.pick(16, 32, 64, 128, 256)
    blocks = -(-depth // block)
    inputs = [
        c.input([*_rows(c), depth], dtype),
        c.constant(c.data([columns, blocks, block * bits // 8], np.uint8)),
        c.constant(c.scales([columns * blocks], dtype) * c.pick(1, -1)),
        *[c.constant(c.data([columns * -(-blocks * bits // 8)], np.uint8))] * c.chance(0.5),
    ]
    return [c.op("MatMulNBits", *inputs, domain="com.microsoft", K=depth, N=columns, bits=bits, block_size=block)]


def lowered_precision(c):
    c.options, c.bound = c.pick(
        ({"precision": "int8"}, 0.05), ({"precision": "bf16"}, 0.02), ({"precision": "f16"}, 0.004),
        ({"weights": "int8"}, 0.03), ({"weights": "int4"}, 0.3),
    )  # fmt: skip

    def positive(shape, dtype):  # so that no sum cancels, and the bound can be relative to the results
        return abs(c.data(shape, dtype)) + np.float32(0.5)

    if c.chance(0.5):
        depth, columns = _matrix(c)
        x, w = c.input([*_rows(c), depth], make=positive), positive([depth, columns], np.float32)
        return [c.op("MatMul", x, c.constant(w))]
    image, weights, attributes = _convolution(c)
    return [c.op("Conv", c.input(image, make=positive), c.constant(positive(weights, np.float32)), **attributes)]


def depthwise_block(c):
    channels, wide = c.pick(3, 8, 16, 24), c.pick(16, 24, 70, 96, 144)
    c.spoil(x := c.input([c.length(0, 1, 1, 1, 2, 3), channels, c.length(13, 25, 50, 64), c.length(13, 14, 30)]))
    kernel, attributes = _window(c, 2) if channels == 3 else ([1, 1], {})
    y = c.op("Conv", x, c.constant(c.data([wide, channels, *kernel])), c.either([wide]), **attributes)
    kernel, attributes = _window(c, 2, (2, 3, 3))
    y = c.op("Conv", c.op("Relu", y), c.either([wide, 1, *kernel]), c.either([wide]), group=wide, **attributes)
    if c.chance(0.7):
        y = c.op("Conv", c.op("Relu", y), c.constant(c.data([c.pick(3, 16, 40, 80), wide, 1, 1])))
    return [y]


def attention(c):
    dtype, batch, heads = _float_type(c), c.length(0, 1, 1, 1, 2), c.pick(1, 3)
    depth, width = c.length(1, 8, 20, 64), c.length(1, 16, 24, 64, 130)
    keys = c.length(0, 1, 17, 255, 256, 257, 600)
    queries, shared = keys if c.chance(0.2) else c.length(0, 1, 2, 3, 25, 140), c.pick(1, heads)
    q, k = c.input([batch, heads, queries, depth], dtype), c.input([batch, shared, depth, keys], dtype)
    v = c.input([batch, shared, keys, width], dtype)
    c.spoil(c.pick(q, k))

    def mask(shape, dtype):  # of whole blocks of keys, and of whole rows
        hidden = np.arange(shape[-1]) < c.numpy.choice([0, 5, 256, 512, 600], (*shape[:-1], 1))
        return np.where(hidden[..., :: c.pick(1, -1)], -np.inf, 0).astype(dtype)

    scores = c.op("Mul", c.op("MatMul", q, k), c.constant(0.125, dtype))
    if c.chance(0.7):
        scores = c.op("Add", scores, c.input(c.pick([queries, keys], [batch, 1, 1, keys]), dtype, mask))
    weights = c.op("Softmax", scores)
    if c.chance(0.5):
        weights = c.op("Where", c.op("IsNaN", weights), c.constant(0, dtype), weights)
    return [c.op("MatMul", weights, v)]


def suppression(c):
    def few(shape, dtype):  # so that scores tie with each other and with the threshold, and overlaps with theirs
        return (c.numpy.integers(-1, 5, shape) / 4).astype(dtype)

    images, boxes = c.length(1, 2), c.length(0, 1, 5, 16, 17, 100)
    inputs = [c.input([images, boxes, 4], make=few), c.input([images, c.length(1, 3), boxes], make=few)]
    most = c.either([1], np.int64, lambda shape, dtype: np.full(shape, c.pick(0, 1, 4, 1000), dtype))
    limits = [c.constant([c.pick(0, 0.25, 0.5, 1)], np.float32), c.either([1], make=few)][: c.pick(0, 1, 2, 2)]
    return [c.op("NonMaxSuppression", *inputs, most, *limits, center_point_box=c.pick(0, 1))]


def group_norm(c):
    dtype, groups, size = _float_type(c), c.pick(1, 2, 5), c.pick(1, 3, 16)
    x = c.input([c.length(1, 2), groups * size, *(c.length(3, 9, 40) for _ in range(c.pick(1, 2)))], dtype)
    if c.chance(0.5):
        parameters = (c.either([groups * size], dtype) for _ in range(2))
        return [c.op("GroupNormalization", x, *parameters, num_groups=groups)]
    rows = c.op("Reshape", x, c.constant([0, groups, -1]))
    y = c.op("InstanceNormalization", rows, *(c.either([groups], dtype) for _ in range(2)))
    return [c.op("Reshape", y, c.op("Shape", x))]


def branches(c):
    """Independent chains that meet now and then, on labelled or on chosen streams."""
    width, marks = c.pick(16, 40, 128), {}
    values = [c.input([c.length(0, 1, 4, 30), width])]
    for _ in range(c.pick(4, 9, 16)):
        y = c.op("MatMul", c.pick(*values[-5:]), c.constant(c.data([width, width]) / np.float32(width**0.5)))
        marks[y] = {"stream": c.pick(*"abc")}
        values.append(c.op("Add", c.op("Tanh", y), c.pick(*values)))
    c.options = {"streams": c.pick(None, 2, 5), "marks": c.pick(None, marks), "disable": ["merge_products"]}
    return values[-3:]


LAYERS = [
    float_product, float_convolution, integer_product, integer_convolution, dequantised_product,
    dequantised_convolution, weights_in_blocks, lowered_precision, depthwise_block, attention, suppression,
    group_norm, branches,
]  # fmt: skip
