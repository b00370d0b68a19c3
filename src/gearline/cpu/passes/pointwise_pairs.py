"""Fuses two 1 x 1 convolutions with a wide image between them, as where one residual block ends and the next begins."""

from __future__ import annotations

from gearline.cpu.kernels.blocking import Slices
from gearline.cpu.kernels.operands import FLOATS
from gearline.cpu.ops.packed import PackedConv, is_pointwise
from gearline.cpu.ops.pointwise_pair import PointwisePair
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.ops.chain import Activation
from gearline.ops.elementwise import Map
from gearline.passes.chains import Found, activation_from
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_MOST_VALUES = 16


def pointwise_pairs(graph: Graph, settings: Settings) -> None:
    readers, results, cache = graph.readers(), dict[Node, Value](), settings.target.l2_bytes

    def with_its_steps(b: Rewriter, conv: Node) -> Found[Activation] | None:
        """The convolution, and the steps after it that read nothing else but constants."""
        values = [conv.output]
        for reader in (reader for y in values for reader in readers[y]):
            known = isinstance(reader.op, Map) and all(x in values or x.data is not None for x in reader.inputs)
            if known and reader.output not in values and len(values) < _MOST_VALUES:
                values.append(reader.output)
        return next(filter(None, (activation_from(b, PackedConv, y, shared=True) for y in reversed(values))), None)

    def rule(b: Rewriter, node: Node) -> Value | None:
        if node in results or not isinstance(node.op, Map):
            return results.get(node)
        wide = node.output
        convs = [reader for reader in readers[wide] if _suits(reader, cache)]
        if not convs or dims.typical(wide.size) * F32.itemsize < cache:
            return None
        first, second = activation_from(b, PackedConv, wide, shared=True), with_its_steps(b, convs[0])
        if not (first and second and _suits(first.start, cache)):
            return None
        (one, (x, u)), (other, (_, w)) = ((each.start.op, each.start.inputs) for each in (first, second))
        assert isinstance(one, PackedConv)
        assert isinstance(other, PackedConv)
        if one.tile != other.tile or u.data is None or w.data is None or u.data.nbytes + w.data.nbytes > cache * 3 // 4:
            return None
        b.absorb(*first.values, *second.values)
        op, end = PointwisePair(one, first.chain, other, second.chain), second.values[-1].producer
        assert end
        wide, results[end] = b.emit_all(op, x, u, w, *first.extras, *second.extras)
        return wide

    rewrite(graph, rule)


def _suits(node: Node, cache_bytes: int) -> bool:
    """Its sums must be one slice, so that they have the same bits as in a kernel of its own."""
    if not isinstance(op := node.op, PackedConv) or not is_pointwise(op) or op.tile.operands != FLOATS:
        return False
    return Slices.of(op.tile, 1, node.inputs[0].shape[-1], cache_bytes).count == 1
