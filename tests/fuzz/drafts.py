"""A graph in the making, with the arrays that each of its values has at several sizes.

ONNX Runtime, with its optimisations off, computes each node as it is added. So the generator needs no shape rules of
its own, and shares no code with what it tests. Inputs are small integers, which keeps most arithmetic exact: only
exact values may go into a comparison, a cast to integers or anything else that would magnify a rounding error.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as state

from tests.support import OPSET

SIZES = 4  # runs of each graph
_LARGEST = 1000  # float16 holds these integers exactly
_MOST_ELEMENTS = 40_000
_HIGHEST_RANK = 5


class Unsuitable(Exception):
    """This move cannot be made here; try another."""


def need(condition):
    if not condition:
        raise Unsuitable


@dataclass(eq=False)
class Tensor:
    name: str
    arrays: list
    exact: bool = True

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    def lengths(self, axis):
        return [array.shape[axis] for array in self.arrays]

    def fixed(self, axis):
        """The length of an axis that is the same at all sizes."""
        need(len(set(self.lengths(axis))) == 1)
        return self.lengths(axis)[0]

    def declared(self, shape=None):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


def make_model(graph):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)


class Draft:
    """`pool` holds the values that moves may read. A subgraph's draft starts with its parent's."""

    def __init__(self, random, parent=None):
        self.random, self.nodes = random, []
        self.depth = parent.depth + 1 if parent else 0
        self.in_loop = bool(parent and parent.in_loop)
        self.pool = list(parent.pool) if parent else []
        self._numbers = parent._numbers if parent else itertools.count()

    def name(self):
        return f"v{next(self._numbers)}"

    def chance(self, probability):
        return self.random.random() < probability

    def integers(self, shape, dtype):
        data = np.random.default_rng(self.random.getrandbits(32)).integers(-3, 4, shape)
        return np.asarray(data > 0 if dtype == np.bool_ else data).astype(dtype)

    def constant(self, data, dtype=np.int64):
        array = np.asarray(data, dtype)
        tensor = Tensor(self.name(), [array] * SIZES)
        self.nodes.append(helper.make_node("Constant", [], [tensor.name], value=numpy_helper.from_array(array)))
        return tensor

    def pick(self, suits=lambda x: True):
        """Mostly a recent value, so that chains grow long."""
        choices = [x for x in self.pool if suits(x)]
        need(choices)
        return choices[-1] if self.chance(0.5) else self.random.choice(choices[-4:] if self.chance(0.5) else choices)

    def op(self, op_type, *inputs, exact=True, **attributes):
        return self.ops(op_type, inputs, 1, exact=exact, **attributes)[0]

    def ops(self, op_type, inputs, count, *, exact=True, captured=(), **attributes):
        """Adds a node. `captured` are the outer values that its subgraphs may read."""
        names = [self.name() for _ in range(count)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, names[0], **attributes)
        read = list(dict.fromkeys([*filter(None, inputs), *captured]))
        results = _evaluate(node, read)
        for arrays in results:
            need(all(y.ndim == arrays[0].ndim <= _HIGHEST_RANK and y.size <= _MOST_ELEMENTS for y in arrays))
            need(all((abs(y.astype(np.float64)) <= _LARGEST).all() for y in arrays))
        self.nodes.append(node)
        exact = exact and all(x.exact for x in filter(None, inputs))
        return [Tensor(name, list(arrays), exact) for name, arrays in zip(names, results, strict=True)]

    def grow(self, moves, count):
        """Makes `count` moves, each of which adds values to the pool."""
        for _ in range(20 * count):
            kept = len(self.nodes)
            try:
                made = self.random.choice(moves)(self)
            except Unsuitable:
                del self.nodes[kept:]
                continue
            self.pool += made if isinstance(made, list) else [made]
            if not (count := count - 1):
                return


def _evaluate(node, read):
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    model = make_model(helper.make_graph([node], "step", [x.declared([None] * x.rank) for x in read], outputs))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
        runs = [session.run(None, {x.name: x.arrays[size] for x in read}) for size in range(SIZES)]
    except (state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented, state.RuntimeException):
        raise Unsuitable from None
    return list(zip(*runs, strict=True))
