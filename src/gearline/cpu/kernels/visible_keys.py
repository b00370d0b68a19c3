"""Finds the range of keys that a mask leaves to each query. See `ops.attention.VisibleKeys`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Source
from gearline.codegen.values import Val
from gearline.cpu.kernels.rows import fold_row
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I32, I64, highest
from gearline.ops.attention import LEAST_GAP, WIDEST_MARGIN, VisibleKeys
from gearline.ops.elementwise import broadcast_shapes


def visible_keys(op: VisibleKeys, k: Builder, extras: Sequence[Source], outputs: Sequence[Sink]) -> None:
    (*rows, keys), lanes, (y,) = broadcast_shapes(*(x.shape for x in extras)), k.target.lanes, outputs
    bias, adjust = k.scratch(F32, dims.round_up(keys, lanes)), op.chain.kernel(extras)
    for row in k.grid(rows, 12 * keys // lanes + 40):

        def fetch(key: Dim) -> Val:
            value = adjust((*row, key), k.constant(0, F32, lanes))
            with k.unmasked():
                bias[key] = value
            return value

        top = fold_row(k, keys, F32, -math.inf, lambda most, new: k.larger(new, most), fetch)
        limit = top - k.larger(k.intrinsic("fabs", top) / 2, LEAST_GAP)
        # Each lane keeps the numbers of its first and last vectors with a visible key.
        first, last = (k.variable(k.constant(n, I32, lanes)) for n in (highest(I32), -1))
        runner_up = k.variable(k.constant(-math.inf, F32, lanes))
        for key in k.vectors(keys):
            value, number = bias[key], k.integer((key - k.lane) // lanes).to(I32)
            visible = k.active(~(value < limit))
            first.set(k.select(visible, k.smaller(first, number), first))
            last.set(k.select(visible, number, last))
            runner_up.set(k.select(k.active(value < limit), k.larger(runner_up, value), runner_up))
        firsts, lasts = (each.get().to(I64) * lanes + k.integer(k.lane) for each in (first, last))
        y.store((*row, 0), k.smaller(k.across(firsts, k.smaller), k.integer(keys)))
        y.store((*row, 1), k.across(lasts, k.larger) + 1)
        y.store((*row, 2), k.smaller((top - k.across(runner_up.get(), k.larger)) / 2, WIDEST_MARGIN).to(I64))
