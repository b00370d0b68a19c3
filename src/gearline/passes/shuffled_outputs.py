"""Puts the outputs of a convolution in the order in which a pixel shuffle takes them, so that it moves whole rows."""

from __future__ import annotations

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Node, Value, constant
from gearline.ops.elementwise import Map
from gearline.ops.movement import Reshape, Transpose, numbers
from gearline.ops.products import Conv
from gearline.passes.chains import activation_from
from gearline.passes.lineage import hand_over
from gearline.passes.rewrite import Rewriter, rule_pass


@rule_pass
def shuffled_outputs(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(op := node.op, Transpose) or not (made := (split := node.inputs[0]).made_by(Reshape)):
        return None
    (y,), kept = made[1], made[1][0].rank - 1
    if b.uses[split] != 1 or (*split.shape[:kept], dims.product(split.shape[kept:])) != y.shape:
        return None
    parts = [axis for axis in op.order if axis >= kept]  # of the channels
    if parts == sorted(parts) or op.order[-1] < kept or not (found := activation_from(b, Conv, y)):
        return None
    conv, (x, w) = found.start.op, found.start.inputs
    assert isinstance(conv, Conv)
    if conv.groups != 1 or w.data is None or any(v.data is None for v in found.extras):
        return None
    order = (*range(kept), *parts)
    channels = np.arange(w.data.shape[-1]).reshape(numbers(split.shape[kept:]))
    channels = channels.transpose([axis - kept for axis in parts]).ravel()

    def reordered(v: Value) -> Value:
        assert v.data is not None
        return constant(v.data[..., channels]) if v.shape[-1:] == y.shape[-1:] else v

    def step(function: Map, inputs: list[Value]) -> Value:
        results.append(b.emit(function, *inputs))
        return results[-1]

    b.absorb(*found.values)
    results = [b.emit(conv, x, reordered(w))]
    found.chain.apply(results[0], [*map(reordered, found.extras)], step)
    shape, back = [split.shape[axis] for axis in order], Transpose(order).inverse
    for old, new in zip(found.values, results, strict=True):  # for dumps
        hand_over(old, b.reshape(b.transpose(b.reshape(new, shape), back), y.shape))
    return b.transpose(b.reshape(results[-1], shape), [back[axis] for axis in op.order])
