"""The rules for gradients, against finite differences in float64 on the host engine."""

import importlib
import pkgutil

import numpy as np
import pytest

import gearline.ops
from gearline.errors import Unsupported
from gearline.fallback.interpreter import interpret
from gearline.graph.checks import verify
from gearline.graph.core import Graph, Op, ShapeError, Type, Value
from gearline.graph.dims import Symbol
from gearline.graph.dtypes import F32, F64, I64
from gearline.ops.attention import Attention
from gearline.ops.base import Differentiable
from gearline.ops.block_transpose import BlockTranspose
from gearline.ops.build import GraphBuilder
from gearline.ops.cross_entropy import CrossEntropy
from gearline.ops.cumulate import Cumulate
from gearline.ops.differentiate import BACKWARD, gradients, independent
from gearline.ops.elementwise import FUNCTIONS, Map
from gearline.ops.movement import Expand, Slice, Windows
from gearline.ops.packed_tokens import PackedAttention, Unpack
from gearline.ops.products import Conv, KernelGradient
from gearline.ops.reduce import Norm, NormGradient, Softmax, SoftmaxGradient
from gearline.ops.scatter import Scatter
from gearline.ops.sort import TopK
from gearline.ops.warp import Warp

# The operators without a rule, or their base classes, by the reason.
NO_GRADIENT = {
    "no result is floats": "Argsort Bind Compact Iota QuantiseRows RandomBits Require Sizes NonMaxSuppression",
    "it reads a constant": "Unfoldable",
    "they find positions": "NumberTokens VisibleKeys",
    "only a trainer makes them, and differentiates once": "AttentionGradient PackedAttentionGradient",
    "caches in pages are for inference": "PagedAttention StorePages",
    "kernel forms come later": "KernelForm",
    "as do look-ups in packed blocks": "LookUp",
    "so do work in place and the end of a training step": "Checked Overwrite Strided MultiOutput Write",
    "it reads pixels, which are fed": "Preprocess",
    "classical models are not trained by gradients": "CountNgrams Couple Forest Tokenise",
    "they are in no graph": "Decode Pool Repad",
    "what it computes is not known": "Custom Host",
    "their rules are apart, and so are their tests": "If Loop",
}


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).normal(size=shape)


def between(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape)


def with_zeros(*shape):
    return np.where(between(0, 1, *shape) < 0.3, 0, normal(*shape))


def emitting(op):
    return lambda b, *inputs: b.emit(op, *inputs)


def mapping(name):
    return lambda b, *inputs: b.map(name, *inputs)


def pool(function, size, stride, dilation=1):
    def build(b, x):
        for axis in (1, 3):
            count = (x.shape[axis] - (size - 1) * dilation - 1) // stride + 1
            x = b.emit(Windows(axis, count, size, stride, dilation), x)
        return b.reduce(function, x, [2, 4])

    return build


def warp(zeros):
    def build(b, x, points):
        points = b.fit(points, (2, x.shape[0], points.shape[2]))
        return b.emit(Warp(zeros), x, *(b.squeeze(each, 0) for each in b.split(points, 0, [1, 1])))

    return build


def conv(x, w, strides=(1, 1), dilations=(1, 1), before=(0, 0), after=(0, 0), groups=1):
    op = Conv(strides, dilations, before, after, groups)
    return lambda b, p, q: b.emit(op, b.fit(p, (*p.shape[:-1], x[-1])), b.fit(q, w)), normal(*x), normal(*w)


def kernel_gradient(b, x, dy):
    op = KernelGradient(Conv((2,), (1,), (1,), (1,), 2), (3,))
    return b.emit(op, b.fit(x, (2, 7, 4)), b.fit(dy, (2, 4, 6)))


def scatter(function, batch, x, updates, *indices):
    def build(b, p, q):
        q = b.fit(q, (*p.shape[:batch], *updates.shape[batch:]))
        p = b.fit(p, (*p.shape[: batch + len(indices)], *x.shape[batch + len(indices) :]))
        return b.emit(Scatter(function, batch), p, q, *map(b.constant, indices))

    return build, x, updates


def alike(op):
    return lambda b, x, g: b.emit(op, x, b.fit(g, x.shape))


BINARY = "add sub mul div fmod mod pow max min logaddexp".split()  # noqa: SIM905
COMBINERS = "add", "mul", "max", "min"
DOMAINS = {"acosh": (1.1, 3), "log": (0.1, 3), "sqrt": (0.1, 3)}
CASES = {
    **{
        name: (mapping(name), between(0.2, 3, 2, 1, 3), between(0.3, 2, 4, 1))
        if name in BINARY
        else (mapping(name), between(*DOMAINS.get(name, (-0.9, 0.9)), 2, 3))
        for name, function in FUNCTIONS.items()
        if "f" in function.kinds and not function.test
    },
    "negative fmod": (mapping("fmod"), 3 * normal(8), normal(2, 8)),
    "negative mod": (mapping("mod"), 3 * normal(8), normal(2, 8)),
    "powers of zero": (lambda b, x: b.map("pow", x, b.constant([[0.0], [1], [2]])), np.array([0.0, -2])),
    "relu and clip": (lambda b, x: b.add(b.map("max", x, 0), b.clip(x, -0.5, 0.5)), normal(3, 4)),
    "where": (lambda b, x, y: b.where(b.less(x, 0), y, x), normal(2, 3), normal(3)),
    "identity": (independent, normal(3)),
    "cast to integers": (lambda b, x: b.mul(x, b.cast(b.cast(x, I64), F64)), 3 * normal(5)),
    "used twice": (lambda b, x: b.mul(b.add(x, x), x), normal(3)),
    "unused": (lambda b, x, y: x, normal(3), normal(2)),
    "reshape": (lambda b, x: b.reshape(x, [x.shape[1], x.shape[0]]), normal(2, 3)),
    "transpose": (lambda b, x: b.transpose(x, (1, 2, 0)), normal(2, 3, 4)),
    "mirror": (emitting(BlockTranspose()), normal(2, 3, 4)),
    "slice": (emitting(Slice((1, 6, 1), (1, -2, 3), (2, 3, 2))), normal(4, 8, 6)),
    "slice with a symbolic step": (lambda b, x: b.slice(x, 1, 6, 3, -x.shape[0]), normal(2, 8)),
    "empty slice": (lambda b, x: b.slice(x, 0, 3, 0, 2), normal(3)),
    "expand": (lambda b, x: b.expand(x, (2, x.shape[0], 4)), normal(3, 1)),
    "expand that may stretch": (lambda b, x, y: b.add(x, y), normal(1, 3), normal(4, 3)),
    "expand to nothing": (lambda b, x: b.emit(Expand((0,)), x), normal(1)),
    **{
        f"windows {count} {size} {stride} {dilation}": (
            emitting(Windows(1, count, size, stride, dilation)), normal(2, 11, 2)
        )
        for count, size, stride, dilation in [(5, 2, 2, 1), (5, 3, 2, 1), (3, 2, 4, 1), (3, 3, 3, 2), (0, 3, 1, 1)]
    },
    "symbolic windows": (lambda b, x: b.emit(Windows(1, 3, x.shape[0] + 1, x.shape[0]), x), normal(2, 8)),
    "pad": (lambda b, x, fill: b.pad(x, (1, 0), (2, 1), fill), normal(2, 3), normal()),
    "pad that crops": (lambda b, x, fill: b.pad(x, (-1, 2), (2, -1), fill), normal(3, 3), normal()),
    "concat": (lambda b, x, y: b.concat([x, y, x], 1), normal(2, 3), normal(2, 4)),
    "gather": (lambda b, x: b.gather(x, b.constant([[0, -1], [3, 0]]), 1), normal(2, 4, 3)),
    "unpack": (lambda b, x: b.emit(Unpack(), x, b.constant([[0, -1], [2, 0]])), normal(3, 2)),
    "gather one": (lambda b, x: b.gather(x, b.constant(1), 0), normal(2, 3)),
    "pick": (lambda b, x: b.pick(x, b.constant([[0], [1], [0]]), b.constant([2, -1])), normal(2, 3, 2)),
    **{f"scatter {f}": scatter(f, 0, normal(4, 2), normal(3, 2), [1, 3, 1]) for f in (None, *COMBINERS)},
    **{f"batched scatter {f}": scatter(f, 1, normal(2, 3), normal(2, 4), [1, 0, 1, 1]) for f in (None, *COMBINERS)},
    **{f"scatter {f} without indices": scatter(f, 0, normal(3), normal(2, 3)) for f in (None, *COMBINERS)},
    "scatter mul with zeros": scatter("mul", 0, with_zeros(3, 8), with_zeros(4, 8), [1, 2, 1, 1]),
    **{f"reduce {f}": (lambda b, x, f=f: b.reduce(f, x, [0, 2]), normal(2, 3, 4)) for f in COMBINERS},
    "product with zeros": (lambda b, x: b.reduce("mul", x, [1]), with_zeros(12, 3)),
    **{f"pool {f} {form}": (pool(f, *form), normal(2, 7, 6, 2)) for f in ("add", "max") for form in [(2, 2), (3, 2)]},
    **{
        f"pool min {form}": (pool("min", *form), normal(1, 12, 13, 2))
        for form in [(3, 1), (2, 3), (3, 2, 2), (2, 1, 3), (3, 4, 3), (12, 1)]
    },
    **{f"warp {zeros}": (warp(zeros), normal(2, 3, 4, 5), between(-2, 6, 2, 2, 9)) for zeros in (False, True)},
    **{f"cumulate {f}": (emitting(Cumulate(f, 1)), normal(2, 4, 2)) for f in ("add", "mul", "logaddexp")},
    "top k": (emitting(TopK(1, 2, largest=True)), normal(2, 5, 3)),
    "cumulate mul with zeros": (emitting(Cumulate("mul", 1)), with_zeros(8, 5)),
    "cross entropy": (lambda b, x: b.emit(CrossEntropy(), b.fit(x, (2, 5)), b.constant([[4], [0]])), normal(2, 5)),
    **{f"softmax {log}": (emitting(Softmax(log)), normal(2, 5)) for log in (False, True)},
    **{f"softmax gradient {log}": (alike(SoftmaxGradient(log)), normal(2, 5), normal(5, 2).T) for log in (False, True)},
    **{f"norm {c}": (emitting(Norm(0.1, c)), normal(2, 5)) for c in (False, True)},
    **{f"norm gradient {c}": (alike(NormGradient(Norm(0.1, c))), normal(2, 5), normal(5, 2).T) for c in (False, True)},
    "matmul": (GraphBuilder.matmul, normal(2, 3, 4), normal(4, 5)),
    "matmul that broadcasts": (GraphBuilder.matmul, normal(2, 1, 3, 4), normal(3, 4, 2)),
    "matmul by a transpose": (lambda b, x, w: b.matmul(x, b.transpose(w, (0, 2, 1))), normal(3, 4), normal(1, 5, 4)),
    "conv": conv((2, 5, 4, 2), (3, 2, 2, 3), before=(1, 0), after=(1, 2)),
    "conv with strides": conv((2, 8, 7, 2), (3, 2, 2, 3), (2, 3), before=(1, 0), after=(0, 1)),
    "conv with dilations": conv((1, 9, 8, 2), (3, 2, 2, 2), (2, 1), (2, 3), (1, 1), (2, 0)),
    "conv with wide padding": conv((1, 3, 3, 1), (1, 2, 1, 2), (2, 1), before=(3, 3), after=(2, 3)),
    "conv in groups": conv((2, 5, 5, 4), (2, 3, 2, 6), (2, 1), groups=2),
    "conv of a large image": conv((2, 17, 18, 2), (2, 2, 1, 4), groups=2),
    "depthwise conv": conv((2, 6, 7, 3), (3, 3, 1, 3), (2, 1), (1, 2), (1, 2), (1, 2), 3),
    "kernel gradient": (kernel_gradient, normal(2, 7, 4), normal(2, 4, 6)),
    "conv in 1-D": conv((2, 9, 2), (3, 2, 3), (2,), (1,), (1,), (1,)),
    "conv in 3-D": conv((1, 3, 4, 3, 2), (2, 2, 1, 2, 2), (1, 2, 2), (1, 1, 1), (0, 1, 0), (1, 0, 0)),
}  # fmt: skip


def graph_of(build, arrays, *, symbolic=False):
    """A builder, the inputs, and the result. With `symbolic`, each axis gets a dim of its own."""
    inputs = [
        Value(Type(x.dtype, tuple(Symbol(f"n{i}_{a}").dim if symbolic else n for a, n in enumerate(x.shape))), f"x{i}")
        for i, x in enumerate(arrays)
    ]
    b = GraphBuilder(Graph(inputs))
    b.origin = ("node",)
    return b, inputs, build(b, *inputs)


def evaluate(b, outputs, arrays):
    b.graph.outputs = list(outputs)
    verify(b.graph, "differentiation")
    return interpret(b.graph, arrays)


def gradients_of_sum(build, *arrays):
    b, inputs, y = graph_of(build, arrays)
    return evaluate(b, gradients(b, [(y, b.constant(1.0))], inputs), arrays)


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", CASES)
def test_gradients_agree_with_finite_differences(name, symbolic):
    build, *arrays = CASES[name]
    b, inputs, y = graph_of(build, arrays, symbolic=symbolic)
    forward, rng = Graph(inputs, list(b.graph.nodes), [y]), np.random.default_rng(0)
    weights = rng.normal(size=interpret(forward, arrays)[0].shape)
    got = evaluate(b, gradients(b, [(y, b.fit(b.constant(weights), y.shape))], inputs), arrays)
    for position, (x, dx) in enumerate(zip(arrays, got, strict=True)):
        assert (dx.shape, dx.dtype) == (x.shape, x.dtype)
        for _ in range(2):  # a wrong element shows along any direction but a few
            direction, step = rng.normal(size=x.shape), 1e-6
            moved = ([*arrays[:position], x + h * direction, *arrays[position + 1 :]] for h in (step, -step))
            above, below = (np.sum(interpret(forward, each)[0] * weights) for each in moved)
            assert np.sum(dx * direction) == pytest.approx((above - below) / (2 * step), rel=1e-6, abs=1e-7)


def test_each_operator_is_tested_or_is_said_to_have_no_gradient():
    for module in pkgutil.iter_modules(gearline.ops.__path__):
        importlib.import_module(f"gearline.ops.{module.name}")

    def leaves(kind):
        own = [each for each in kind.__subclasses__() if each.__module__.startswith("gearline.")]
        return {leaf for each in own for leaf in leaves(each)} or {kind}

    excused = {name for names in NO_GRADIENT.values() for name in names.split()}
    wanted = {kind for kind in leaves(Op) if excused.isdisjoint(base.__name__ for base in kind.__mro__)}
    assert {kind.__name__ for kind in wanted ^ leaves(Differentiable)} == set(), "give it a rule, or list it above"
    graphs = [graph_of(build, arrays)[0].graph for build, *arrays in CASES.values()]
    wanted -= {Attention, PackedAttention}  # which have only float32: see `tests/passes/test_training.py`
    assert wanted <= {type(node.op) for graph in graphs for node in graph.nodes}, "add it to the cases"


def test_a_cast_between_floats_passes_the_gradient_on():
    (dx,) = gradients_of_sum(lambda b, x: b.mul(b.cast(x, F64), 3), np.ones(2, F32))
    assert (dx.dtype, dx.tolist()) == (F32, [3, 3])


@pytest.mark.parametrize(
    ("build", "x", "expected"),
    [
        (lambda b, x: b.map("max", x, 0), [-1, 0, 1, np.nan], [0, 0, 1, 1]),
        (lambda b, x: b.clip(x, 0, 6), [-1, 0, 3, 6, 7], [0, 0, 1, 0, 0]),
        (lambda b, x: b.map("abs", x), [-1, 0, 1], [-1, 0, 1]),
        (lambda b, x: b.map("min", *b.split(x, 0, [2, 2])), [1, 2, 1, 3], [0.5, 1, 0.5, 0]),
        (lambda b, x: b.reduce("max", x, [0]), [2, 1, 2], [0.5, 0, 0.5]),
        (pool("max", 2, 2), [[[[0], [5]], [[5], [5]]]], [0, 1, 0, 0]),
    ],
)
def test_subgradients_are_those_of_pytorch(build, x, expected):
    assert gradients_of_sum(build, np.array(x, F64))[0].ravel().tolist() == expected


def test_several_outputs_and_an_inner_value():
    x = np.array([1.0, 2])
    b, inputs, square = graph_of(lambda b, x: b.mul(x, x), [x])
    outputs = [(b.mul(square, 3), b.constant([1.0, 2])), (square, b.constant(1.0))]
    assert [dx.tolist() for dx in evaluate(b, gradients(b, outputs, [*inputs, square]), [x])] == [[8, 28], [4, 7]]


def test_backward_nodes_keep_the_name_and_are_marked():
    b, inputs, y = graph_of(mapping("tanh"), [normal(3)])
    gradients(b, [(y, y)], inputs)
    assert [node.origin for node in b.graph.nodes] == [("node",)] + [("node" + BACKWARD,)] * 3
    assert b.origin == ("node",)


def test_all_nodes_without_a_gradient_are_named():
    b = GraphBuilder(graph := Graph([x := Value(Type(F64, (2,)))]))

    def opaque(name, x):
        b.origin = (name,)
        return b.emit(Map("bitcast", F64), x)

    y = opaque("second", first := opaque("first", x))
    opaque("aside", first)
    before = list(graph.nodes)
    with pytest.raises(Unsupported, match=r": 'first' \(bitcast\), 'second' \(bitcast\)$"):
        gradients(b, [(y, b.constant(1.0))], [x])
    assert graph.nodes == before


def test_integers_have_no_gradient():
    with pytest.raises(ShapeError, match="'x0' is a int64"):
        gradients_of_sum(lambda b, x: b.cast(x, F64), np.arange(2))
