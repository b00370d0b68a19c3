"""Folds a constant scale and shift for each channel, as batch normalisation leaves them, into the convolution."""

from __future__ import annotations

import numpy as np

from gearline.graph.core import Node, Value, constant
from gearline.graph.dtypes import F32, Array
from gearline.ops.products import Conv
from gearline.passes.rewrite import Rewriter, either_way, rule_pass

_FAINT = 2.0**-64  # a smaller scale could make denormal numbers of the product's terms, which may be flushed


def _by_channel(b: Rewriter, value: Value, function: str) -> tuple[Value, Array] | None:
    """`x` and `c`, if the value is `function(x, c)` with a finite `c` for each channel, and `x` has no other use."""
    for x, c in either_way(value, function):
        fits = x.type == value.type and b.uses[x] == 1 and all(length == 1 for length in c.shape[:-1])
        if fits and c.data is not None and c.dtype == F32 and np.isfinite(c.data).all():
            return x, c.data.reshape(-1)
    return None


@rule_pass
def batch_norm(b: Rewriter, node: Node) -> Value | None:
    if len(node.outputs) != 1:
        return None
    shifted, scaled = (_by_channel(b, node.output, function) for function in ("add", "mul"))
    if (outer := shifted or scaled) is None:
        return None
    y, bias = _by_channel(b, outer[0], "add") or (outer[0], None)
    if not (made := y.made_by(Conv)):
        return None
    op, (x, w) = made
    if scaled and w.data is not None and w.dtype == F32 and (np.abs(scaled[1]) >= _FAINT).all():
        b.absorb(y, outer[0])
        result = b.emit(op, x, constant(w.data * scaled[1]))
        return result if bias is None else b.add(result, constant(bias * scaled[1]))
    return b.add(y, constant(bias + shifted[1])) if shifted and bias is not None else None
