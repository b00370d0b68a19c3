"""Takes denormal numbers out of the weights of products whose kernels do not flush them.

Kernels follow IEEE, and on many x86 processors a multiplication that meets a denormal number takes a hundred times as
long. The shared microkernel therefore switches to flushing while it sums. Short sums run in line with their
epilogues, where a switch would cost more than the sum, so their weights are flushed beforehand.
"""

from __future__ import annotations

import numpy as np

from gearline.graph.core import Value, constant
from gearline.graph.dtypes import BF16, F32, F64, Array
from gearline.passes.rewrite import Rewriter, Settings

_SMALLEST_NORMAL = {BF16: 2.0**-126, F32: 2.0**-126, F64: 2.0**-1022}  # float16's denormals are normal in float32


def has_denormals(w: Array) -> bool:
    if w.dtype not in _SMALLEST_NORMAL:
        return False
    bits = np.dtype(f"u{w.itemsize}")
    # Doubling drops the sign, and the subtraction makes zeros the largest.
    sizes = w.view(bits) * bits.type(2)
    sizes -= bits.type(1)
    return bool(w.size) and int(sizes.min()) < 2 * int(np.array(_SMALLEST_NORMAL[w.dtype], w.dtype).view(bits)) - 1


def flushed(b: Rewriter, w: Value, settings: Settings) -> Value:
    """`w` with zeros for its denormal numbers, unless `flush_denormals` is disabled."""
    if "flush_denormals" in settings.disabled or w.dtype not in _SMALLEST_NORMAL:
        return w
    if w.data is None:
        return b.where(b.less(b.map("abs", w), _SMALLEST_NORMAL[w.dtype]), 0, w)
    if not has_denormals(w.data):
        return w
    return constant(np.where(np.abs(w.data) < _SMALLEST_NORMAL[w.dtype], np.zeros((), w.dtype), w.data), w.name)
