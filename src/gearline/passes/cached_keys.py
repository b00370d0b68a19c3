"""Finds, in a decoder's graph for one token, what each attention's cache gains.

The cache keeps keys and values as the attention reads them: after any scale, and once for each group of heads. So it
does not matter how the model joins the new row to the past, or what it does to all rows afterwards.
"""

from __future__ import annotations

from collections.abc import Iterable

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.graph.dtypes import BOOL, I32, I64
from gearline.ops.attention import Attention
from gearline.ops.build import GraphBuilder
from gearline.ops.check import Checked
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather, Pick
from gearline.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from gearline.ops.reduce import Reduce
from gearline.ops.symbols import Iota, contents
from gearline.passes.rewrite import Rewriter, number, rule_pass
from gearline.passes.vectorise import keeps_order, refusal

_NO_CACHE = "does not keep the keys and values of earlier tokens as they are"


@rule_pass
def known_lengths(b: Rewriter, node: Node) -> Value | None:
    """Turns into dims the lengths that a model counts in a mask of ones, and all that it works out from them."""
    op, known = node.op, [contents(x) for x in node.inputs]
    if isinstance(op, Reduce) and op.function == "add" and node.output.size == 1 and _is_ones(node.inputs[0]):
        return b.reshape(b.value(node.inputs[0].size, node.output.dtype), node.output.shape)
    if isinstance(op, Checked) and node.inputs[1].data is not None and node.inputs[1].data.all():
        return node.inputs[0]
    if isinstance(op, Gather) and node.inputs[0].made_by(Iota) and known[1] is not None:
        if all(dims.at_most(0, i) and dims.at_most(i + 1, node.inputs[0].size) for i in known[1].flat):
            return b.cast(node.inputs[1], I64)
    elif known and op.pure and len(node.outputs) == 1 and all(x is not None for x in known):
        return b.emit(op, *node.inputs) if node.output.type.dtype in (I64, I32, BOOL) else None
    return None


def _is_ones(x: Value) -> bool:
    while x.producer and (isinstance(x.producer.op, Expand | Reshape) or x.producer.op == Map("cast", x.dtype)):
        (x,) = x.producer.inputs
    return number(x) == 1


def _descendants(nodes: Iterable[Node], values: Iterable[Value]) -> set[Value]:
    """These values, and all that the nodes compute from them."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


class NewRows:
    """Computes the last row of keys or values without the earlier ones. `past` is the count of those."""

    def __init__(self, graph: Graph, past: Symbol) -> None:
        self._past = past
        others = (node for node in graph.nodes if not isinstance(node.op, Attention))
        self._old = _descendants(others, filter(self._is_long, graph.inputs))
        sizes = [y for node in graph.nodes if not isinstance(node.op, Iota) and not node.inputs for y in node.outputs]
        self._of_this_step = _descendants(graph.nodes, [*graph.inputs, *sizes]) - self._old

    def reads_past(self, x: Value) -> bool:
        return x in self._old

    def last(self, b: GraphBuilder, x: Value) -> Value:
        """Takes the last position along the one axis that grows, through the nodes that treat positions alike."""
        if not self._is_long(x):
            return x
        node, past = x.producer, self._past.dim
        assert node  # since it is longer than the past
        op, inputs, old = node.op, node.inputs, [each for each in node.inputs if each in self._old]
        (axis, *others) = (i for i, n in enumerate(x.shape) if not dims.is_static(n))
        if others or x.shape[axis] != past + 1:
            raise refusal(node, _NO_CACHE)
        if isinstance(op, Iota):
            return b.sizes([past])
        if isinstance(op, Concat) and op.axis == axis and old == inputs[:-1] and inputs[-1].shape[axis] == 1:
            if len(old) == 1 and self._is_past(old[0]):
                return inputs[-1]
        elif op == Map("where", x.dtype) and old == [inputs[1]] and self._is_past(old[0]):
            return b.expand(self.last(b, inputs[2]), _with(x, self._past, 0))
        elif _treats_alike(node) and (not old or self._of_this_step.isdisjoint(inputs)):
            return b.emit(op.at({self._past: 0}), *(self.last(b, each) for each in inputs))
        if old:
            raise refusal(node, _NO_CACHE)
        return b.slice(x, axis, past, 1)

    def _is_long(self, x: Value) -> bool:
        return self._past in dims.symbols_of(*x.shape)

    def _is_past(self, x: Value) -> bool:
        """Whether it is an input, at most converted or made longer."""
        while node := x.producer:
            padded = isinstance(node.op, Pad) and not any(amount != 0 for amount in node.op.before)
            if not (padded or _is_prefix(node) or node.op == Map("cast", x.dtype)):
                return False
            x = node.inputs[0]
        return True


def _with(x: Value, symbol: Symbol, length: Dim) -> tuple[Dim, ...]:
    return tuple(dims.substitute(n, {symbol: length}) for n in x.shape)


def _is_prefix(node: Node) -> bool:
    op = node.op
    return isinstance(op, Slice) and all(place == (0, 1) for place in zip(op.starts, op.steps, strict=True))


def _treats_alike(node: Node) -> bool:
    """Whether each position along the symbolic axis of the result comes from that position of the inputs."""
    op, long = node.op, [[n for n in x.shape if not dims.is_static(n)] for x in (node.output, *node.inputs)]
    if any(lengths not in ([], long[0]) for lengths in long):
        return False
    if isinstance(op, Reshape):
        old, new = (x.shape[: x.shape.index(long[0][0])] for x in (node.inputs[0], node.output))
        return dims.product(old) == dims.product(new)
    if isinstance(op, Pick | Gather):
        return not long[1]
    if isinstance(op, Slice):
        return bool(long[1]) and dims.is_static(*op.starts, *op.steps)
    return isinstance(op, Map | Transpose | Expand) or (isinstance(op, Concat) and all(long))


def resized(b: GraphBuilder, x: Value, source: Symbol, length: Dim, inputs: dict[Value, Value]) -> Value:
    """Keys or values of an encoder's tokens, for another count of those. `inputs` gains the ones to feed for that."""
    if source not in dims.symbols_of(*x.shape):
        return x
    if (node := x.producer) is None:
        return inputs.setdefault(x, Value(Type(x.dtype, _with(x, source, length)), x.name))
    if not _treats_alike(node) or any(each.data is None and dims.is_static(*each.shape) for each in node.inputs):
        raise refusal(node, "computes the keys or values of the encoder's tokens in each step")
    return b.emit(node.op.at({source: length}), *(resized(b, each, source, length, inputs) for each in node.inputs))


def distinct_heads(b: GraphBuilder, x: Value, group: int) -> Value:
    """`[..., n, d]` as `[n, heads, d]`, with only the first of each `group` of equal heads."""
    *_, count, size = x.shape
    heads = dims.static(dims.product(x.shape[:-2])) // group

    def unrepeated(y: Value) -> Value | None:
        """The elements in their order, from before they were repeated. That lets them fuse with their readers."""
        if (node := y.producer) is None:
            return None
        op, large = node.op, [each for each in node.inputs if each.size != 1]
        if len(large) != 1:
            return None
        if isinstance(op, Expand):
            shape = (1,) * (y.rank - large[0].rank) + large[0].shape
            axes = [(n, dims.product(shape[i:])) for i, n in enumerate(y.shape) if n != shape[i]]
            return large[0] if axes == [(group, count * size)] else None
        if not (isinstance(op, Map) or keeps_order(op, large[0])) or (inner := unrepeated(large[0])) is None:
            return None
        if isinstance(op, Map):
            return b.emit(op, *(inner if each is large[0] else b.reshape(each, ()) for each in node.inputs))
        return inner

    own = unrepeated(x) or b.slice(b.reshape(x, (heads * group, count, size)), 0, 0, heads, group)
    return b.move_axis(b.reshape(own, (heads, count, size)), 0, 1)
