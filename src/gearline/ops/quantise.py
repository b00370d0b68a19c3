"""Dynamic quantisation: rounds each row to 256 levels of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.graph.core import Type, Value
from gearline.graph.dtypes import F32, I16, Array, DType
from gearline.ops.base import Anchor

SMALLEST_SCALE = 1e-37  # of a row's codes. Its inverse is finite.


@dataclass(frozen=True)
class QuantiseRows(Anchor):
    """Gives codes, a scale and a zero, such that `x` is near `(codes - zero) * scale` and 0 stays exact.

    int16 codes have the zero taken off already. A row that is not finite gets a scale that is not.
    """

    kind = "quantise"
    takes_epilogue = False

    dtype: DType

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(self.dtype, x.shape), *(Type(dtype, (*x.shape[:-1], 1)) for dtype in (F32, self.dtype))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            low = x.min(-1, keepdims=True, initial=0)
            scale = (x.max(-1, keepdims=True, initial=0) - low) / 255
            inverse = np.where(scale > SMALLEST_SCALE, 1 / scale, 0)
            lowest = np.rint(low * inverse)
            steps = np.clip(np.rint(x * inverse), lowest, lowest + 255)
            zero = 0 * lowest if self.dtype == I16 else np.iinfo(self.dtype).min - lowest
            return [(steps + zero).astype(self.dtype), scale, zero.astype(self.dtype)]
