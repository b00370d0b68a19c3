"""The ways in which a random graph grows. Each takes a draft, and gives the values that it made."""

import math

import numpy as np
from onnx import helper

from tests.fuzz.drafts import SIZES, Draft, Tensor, need

DTYPES = [np.float32] * 8 + [np.float64, np.float16, np.int32, np.int64, np.int8, np.bool_]


def _number(x):
    return x.dtype != np.bool_


def _real(x):
    return x.dtype in (np.float32, np.float64)


def _axis(d, x):
    need(x.rank)
    return d.random.randrange(-x.rank, x.rank)


def _broadcasts(x, y):
    try:
        shapes = [np.broadcast_shapes(a.shape, b.shape) for a, b in zip(x.arrays, y.arrays, strict=True)]
    except ValueError:
        return False
    return all(math.prod(shape) < 100_000 for shape in shapes)


def _partner(d, x):
    """A value or a constant that broadcasts with `x`."""
    if d.chance(0.7):
        return d.pick(lambda y: y.dtype == x.dtype and _broadcasts(x, y) and (y is not x or d.chance(0.2)))
    shape = [min(x.lengths(axis)) if len(set(x.lengths(axis))) == 1 and d.chance(0.6) else 1 for axis in range(x.rank)]
    return d.constant(d.integers(shape[d.random.randint(0, x.rank) :], x.dtype), x.dtype)


def _shape(d, x, **part):
    return d.op("Shape", x, **part)


def unary(d):
    x = d.pick(_number)
    if _real(x) and d.chance(0.3):
        return d.op(d.random.choice(["Tanh", "Sigmoid", "Gelu"]), x, exact=False)
    return d.op(d.random.choice(["Neg", "Abs", "Relu", "Identity"]), x)


def binary(d):
    x = d.pick()
    names = ["Add", "Add", "Sub", "Mul", "Max", "Min"] if _number(x) else ["And", "Or", "Xor"]
    return d.op(d.random.choice(names), *d.random.sample([x, _partner(d, x)], 2))


def where(d):
    x = d.pick(lambda x: x.exact and _number(x))
    y, z = _partner(d, x), _partner(d, x)
    need(y.exact and _broadcasts(y, z))
    test = d.op(d.random.choice(["Less", "Equal"]), x, y)
    return [test, d.op("Where", test, x, z)]


def cast(d):
    x, dtype = d.pick(lambda x: x.exact), np.dtype(d.random.choice(DTYPES))
    need(dtype != np.int8 or not d.in_loop)
    need(dtype != np.int8 or all((abs(a.astype(float)) < 100).all() for a in x.arrays))
    return d.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def transpose(d):
    x = d.pick(lambda x: x.rank > 1)
    return d.op("Transpose", x, perm=d.random.sample(range(x.rank), x.rank))


def reshape(d):
    x, choice = d.pick(), d.random.randrange(5)
    axis = d.random.randint(0, x.rank)
    if choice == 0:
        return d.op("Unsqueeze", x, d.constant([axis]))
    if choice == 1:
        return d.op("Flatten", x, axis=axis)
    if choice == 2:
        axis = _axis(d, x)
        need(x.fixed(axis) == 1)
        return d.op("Squeeze", x, d.constant([axis]))
    if choice == 3:  # the same lengths in another order
        need(x.rank > 1)
        shape = d.op("Gather", _shape(d, x), d.constant(d.random.sample(range(x.rank), x.rank)))
    else:
        axis, parts = _axis(d, x) % x.rank, d.random.choice([2, 2, 3, 4, 16])
        need(all(length % parts == 0 for length in x.lengths(axis)))
        pair = [d.constant([parts]), d.op("Div", _shape(d, x, start=axis, end=axis + 1), d.constant([parts]))]
        d.random.shuffle(pair)
        shape = d.op("Concat", _shape(d, x, end=axis), *pair, _shape(d, x, start=axis + 1), axis=0)
    return d.op("Reshape", x, shape, allowzero=1)


def expand(d):
    x = d.pick()
    y = d.pick(lambda y: y is not x and y.rank and _broadcasts(x, y))
    # ONNX Runtime does not stretch a length of 1 to 0.
    need(all(a.size for a in y.arrays))
    return d.op("Expand", x, _shape(d, y))


def tile(d):
    x = d.pick(lambda x: x.rank)
    return d.op("Tile", x, d.constant([d.random.choice([1, 1, 2]) for _ in range(x.rank)]))


def cut(d):
    x, step = d.pick(), d.random.choice([1, 1, 1, 2, 3, -1, -2])
    axis = _axis(d, x)
    start, stop = d.random.choice([0, 0, 1, 2, -3, -17]), d.random.choice([-1, -2, 1, 3, 16, 1 << 40, 1 << 40])
    if step < 0:
        start, stop = d.random.choice([-1, -1, 2, 1 << 40]), d.random.choice([0, -(1 << 40), -(1 << 40)])
    return d.op("Slice", x, *(d.constant([n]) for n in (start, stop, axis, step)))


def split(d):
    x = d.pick()
    axis = _axis(d, x)
    need(min(x.lengths(axis)) >= 2)
    return d.ops("Split", [x], 2, axis=axis, num_outputs=2)


def concat(d):
    x = d.pick()
    axis = _axis(d, x) % x.rank

    def suits(y):
        others = (a for a in range(x.rank) if a != axis)
        return (y.dtype, y.rank) == (x.dtype, x.rank) and all(x.lengths(a) == y.lengths(a) for a in others)

    parts = [x, *(d.pick(suits) for _ in range(d.random.choice([1, 1, 1, 2, 3, 9])))]
    d.random.shuffle(parts)
    return d.op("Concat", *parts, axis=axis)


def pad(d):
    x, mode = d.pick(lambda x: x.rank and _number(x)), d.random.choice(["constant"] * 4 + ["edge", "reflect", "wrap"])
    need(all(a.size for a in x.arrays))  # ONNX Runtime has rules of its own for empty ones
    amounts = [0, 0, 1, 2, -1] if mode == "constant" else [0, 1]
    pads = [d.random.choice(amounts) if min(x.lengths(i % x.rank)) > 2 else 0 for i in range(2 * x.rank)]
    if mode == "constant":
        pads = [n or d.random.choice([0, 0, 1]) for n in pads]
    return d.op("Pad", x, d.constant(pads), d.constant(d.random.choice([0, 2]), x.dtype), mode=mode)


def gather(d):
    x = d.pick()
    axis = _axis(d, x)
    need(least := min(x.lengths(axis)))
    if d.chance(0.5):
        shape = d.random.choice([(), (1,), (3,), (2, 2), (20,), (0,)])
        indices = d.constant(np.clip(d.integers(shape, np.int64), -least, least - 1))
    else:
        data = d.op("Cast", d.pick(lambda y: y.exact and y.rank < 3), to=7)
        need(math.prod(max(y.size for y in z.arrays) for z in (x, data)) < 10**6)
        indices = d.op("Mod", data, _shape(d, x, start=axis % x.rank, end=axis % x.rank + 1))
    return d.op("Gather", x, indices, axis=axis)


def reduce(d):
    x = d.pick(lambda x: x.rank and _number(x) and x.dtype != np.int8)
    axes = d.random.sample(range(x.rank), d.random.choice([1, d.random.randint(1, x.rank)]))
    name = d.random.choice(["ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ArgMax", "CumSum"])
    need(name in ("ReduceSum", "CumSum") or all(min(x.lengths(axis)) for axis in axes))
    need(name != "ReduceMean" or _real(x))
    if name == "CumSum":
        return d.op(name, x, d.constant(axes[0]))
    if name == "ArgMax":
        need(x.exact)
        return d.op(name, x, axis=axes[0], keepdims=d.chance(0.5))
    return d.op(name, x, d.constant(axes), keepdims=d.chance(0.6), exact=name != "ReduceMean")


def rows(d):
    x = d.pick(lambda x: x.rank and _real(x))
    if d.chance(0.5):
        return d.op(d.random.choice(["Softmax", "LogSoftmax"]), x, axis=_axis(d, x), exact=False)
    scale = d.constant(d.integers([x.fixed(-1)], x.dtype), x.dtype)
    need(x.fixed(-1) and x.exact)
    return d.op("LayerNormalization", x, scale, scale, epsilon=0.5, exact=False)


def matmul(d):
    x = d.pick(lambda x: x.rank and _number(x))
    if d.chance(0.5):
        shapes = [(x.fixed(-1), d.random.choice([1, 3, 16, 16, 32, 50])) for _ in range(d.random.choice([1, 1, 2]))]
        return [d.op("MatMul", x, d.constant(d.integers(shape, x.dtype), x.dtype)) for shape in shapes]
    return _product(d, x, d.pick(lambda y: y.rank and y.dtype == x.dtype))


def _turned(d, x):
    return d.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _product(d, x, y):
    if y.rank > 1 and y.lengths(-2) != x.lengths(-1):
        y = _turned(d, y)
    need(x.lengths(-1) == y.lengths(-min(y.rank, 2)))
    need(max(a.size * b.size for a, b in zip(x.arrays, y.arrays, strict=True)) < 10**7)
    # ONNX Runtime leaves some sums of no terms unwritten, and does not stretch a batch of 1 to 0.
    need(y.rank == 2 <= x.rank or all(a.size for a in (*x.arrays, *y.arrays)))
    return d.op("MatMul", x, y)


def attention(d):
    q = d.pick(lambda x: x.rank > 1 and x.dtype == np.float32 and x.exact)
    k = d.pick(lambda x: x.rank > 1 and x.dtype == np.float32 and x.exact and x.lengths(-1) == q.lengths(-1))
    scores = _product(d, q, _turned(d, k))
    for _ in range(d.random.randrange(3)):
        scores = d.op(d.random.choice(["Add", "Mul", "Min"]), scores, _partner(d, scores))
    need(scores.exact)
    return _product(d, d.op("Softmax", scores, exact=False), k)


def _window(d, x, largest):
    kernel = [d.random.choice([1, 2, 3, 3]) for _ in range(x.rank - 2)]
    pads = [d.random.randint(0, n - 1) if largest else n // 2 for n in kernel * 2]
    for axis, n in enumerate(kernel):
        need(min(x.lengths(axis + 2)) >= max(n - pads[axis] - pads[axis + len(kernel)], 1))
    return {"kernel_shape": kernel, "pads": pads, "strides": [d.random.choice([1, 1, 2]) for _ in kernel]}


def conv(d):
    x = d.pick(lambda x: x.rank in (3, 4) and x.dtype == np.float32)
    need(channels := x.fixed(1))
    groups = d.random.choice([1, 1, channels, math.gcd(channels, 2)])
    outputs = groups * d.random.choice([1, 1, 2, 16, 19] if groups < 3 else [1, 1, 2])
    window = _window(d, x, d.chance(0.5))
    w = d.constant(np.sign(d.integers((outputs, channels // groups, *window["kernel_shape"]), x.dtype)), x.dtype)
    y = d.op("Conv", x, w, d.constant(d.integers([outputs], x.dtype), x.dtype), group=groups, **window)
    if d.chance(0.7):
        return y
    scale, shift, mean = (d.constant(d.integers([outputs], x.dtype), x.dtype) for _ in range(3))
    return d.op("BatchNormalization", y, scale, shift, mean, d.constant([2] * outputs, x.dtype), exact=False)


def pool(d):
    x = d.pick(lambda x: x.rank in (3, 4) and x.dtype == np.float32 and min(x.lengths(1)))
    name = d.random.choice(["MaxPool", "AveragePool"])
    return d.op(name, x, exact=name == "MaxPool", **_window(d, x, largest=False))


def nonzero(d):
    need(not d.in_loop)
    return d.op("NonZero", d.pick(lambda x: x.exact and x.rank))


def _total(d, x):
    return d.op("ReduceSum", d.op("Cast", x, to=1), keepdims=0)


def _subgraph(inner, inputs, outputs):
    outputs = [inner.op("Identity", x) for x in outputs]
    inputs = [x.declared([None] * x.rank) for x in inputs]
    return helper.make_graph(inner.nodes, inner.name(), inputs, [x.declared() for x in outputs])


def branch(d):
    need(d.depth < 2)
    test = d.op("Less", _total(d, d.pick(lambda x: x.exact)), d.constant(0, np.float32))
    need(len({bool(a) for a in test.arrays}) == 2)
    then, otherwise = Draft(d.random, d), Draft(d.random, d)
    for inner in (then, otherwise):
        inner.grow(MOVES, d.random.randint(1, 3))
    a = then.pick()
    b = otherwise.pick(lambda x: (x.dtype, x.rank) == (a.dtype, a.rank))
    need(not d.in_loop or all(x.shape == y.shape for x, y in zip(a.arrays, b.arrays, strict=True)))
    branches = {"then_branch": _subgraph(then, [], [a]), "else_branch": _subgraph(otherwise, [], [b])}
    return d.op("If", test, captured=d.pool, exact=a.exact and b.exact, **branches)


def loop(d):
    """Carries two values that swap places and one that grows, and stacks another."""
    need(d.depth < 2)
    x = d.pick(lambda x: x.exact and x.dtype == np.float32)
    body = Draft(d.random, d)
    body.in_loop = True
    index, go, grown = (Tensor(d.name(), [a] * SIZES) for a in (np.array(0), np.array(True), np.zeros(0, np.float32)))
    first, second = Tensor(d.name(), x.arrays), Tensor(d.name(), x.arrays)
    body.pool += [index, second, first]
    body.grow(MOVES, d.random.randint(1, 4))
    made = body.pick(lambda x: x.exact)
    changed = body.op("Clip", body.op("Sub", second, _total(body, made)), *(body.constant(n, x.dtype) for n in (-3, 3)))
    flat = body.op("Reshape", body.op("Cast", made, to=1), body.constant([-1]))
    results = [changed, first, body.op("Concat", grown, flat, axis=0)]
    if d.chance(0.5):
        trips, results = d.constant(d.random.randint(1, 4)), [*results, made]
    else:
        need(not d.in_loop)
        trips = d.op("Mod", d.op("Cast", _total(d, x), to=7), d.constant(4))
    again = go if d.in_loop or d.chance(0.5) else body.op("Less", _total(body, changed), body.constant(2, x.dtype))
    graph = _subgraph(body, [index, go, first, second, grown], [again, *results])
    starts = [trips, d.constant(True, np.bool_), x, d.op("Neg", x), d.constant([], np.float32)]
    return d.ops("Loop", starts, len(results), captured=d.pool, body=graph)


MOVES = [
    *[binary] * 5, *[transpose, reshape, cut, concat] * 3, *[unary, reduce, matmul, conv] * 2,
    where, cast, expand, tile, split, pad, gather, rows, attention, pool,
]  # fmt: skip
MOVES = [*MOVES * 2, nonzero, branch, loop]
