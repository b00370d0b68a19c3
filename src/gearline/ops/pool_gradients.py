"""The gradient of a pool that takes the greatest or least of each window, in one pass over its image.

The forward pass notes which tap has won, so the image need not be kept. Each pixel then looks at the few windows that
cover it. Along an axis of stride s, pixel `q * s + p` is at the offset `m * s + p` of the window `q - m`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Node, Value, hastened
from gearline.graph.dtypes import I8, I32
from gearline.ops.movement import Windows, numbers, placed, replaced
from gearline.ops.reduce import Reduce, first_extreme

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder

_MOST_TAPS = 127


def pool_gradient(b: GraphBuilder, node: Node, dy: Value) -> tuple[Value, Value] | None:
    """The image and its gradient, if the node is such a pool, with small windows of a known size."""
    if not isinstance(op := node.op, Reduce) or op.function not in ("max", "min"):
        return None
    (x,), image, steps = node.inputs, node.inputs[0], list[tuple[Windows, Value]]()
    while (made := image.made_by(Windows)) and (not steps or made[0].axis + 1 < steps[-1][0].axis):
        steps.append((made[0], image := made[1][0]))
    taps = [w.axis + 1 for w, _ in steps]
    if (
        not steps
        or set(op.axes) != set(taps)
        or not all(dims.is_static(w.size, w.stride, w.dilation) for w, _ in steps)
    ):
        return None
    window = numbers([length if axis in taps else 1 for axis, length in enumerate(x.shape)])
    if not 0 < (count := math.prod(window)) <= _MOST_TAPS:
        return None
    table = np.arange(count).reshape(window)  # the number of the tap that each pixel is, in each window
    with hastened(b.graph):
        first = b.cast(first_extreme(b, x, node.output, b.constant(table, I32), count), I8)

    for w, _ in steps:
        size, stride, dilation = numbers((w.size, w.stride, w.dilation))
        layers = (size - 1) * dilation // stride + 1
        offsets = np.full(layers * stride, size)
        offsets[: size * dilation : dilation] = np.arange(size)
        table = np.insert(table, size, -1, w.axis + 1).take(offsets.reshape(layers, stride)[::-1], w.axis + 1)
        first, dy = _covering(b, first, w, layers, count), _covering(b, dy, w, layers, 0)
    layer_axes = [axis + i for i, axis in enumerate(reversed(taps))]
    dx = b.reduce("add", b.where(b.equal(b.cast(first, I32), b.constant(table, I32)), dy, 0), layer_axes, keep=False)
    for w, inner in steps:
        dx = b.reshape(dx, (*dx.shape[: w.axis], dx.shape[w.axis] * w.stride, *dx.shape[w.axis + 2 :]))
        dx = placed(b, dx, w.axis, 0, 1, inner.shape[w.axis])
    return image, dx


def _covering(b: GraphBuilder, y: Value, w: Windows, layers: int, fill: int) -> Value:
    """`[..., windows, 1, ...]` as `[..., blocks, layers, 1, ...]`: the windows that reach each block of a stride."""
    margin = replaced((0,) * y.rank, w.axis, layers - 1)
    return b.emit(Windows(w.axis, w.count + layers - 1, layers), b.pad(y, margin, margin, fill))
