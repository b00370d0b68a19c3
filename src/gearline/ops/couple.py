"""The probabilities of classes from those of pairs, by the second method of Wu, Lin and Weng, as in LIBSVM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dtypes import F32, Array
from gearline.ops.base import Access, Anchor

# The iteration stops early, and trained models' results depend on where. So these are part of the meaning.
ROUNDS = 100
TOLERANCE = 0.005  # over the number of classes


@dataclass(frozen=True)
class Couple(Anchor):
    """For symmetric matrices `q` of shape `[rows, n, n]`: the `p` with sum 1 that about minimises `p q p`.

    Each step moves one `p[i]` so that `(q p)[i]` equals `p q p`, as all do at the minimum, and scales `p` to sum 1.
    """

    def infer(self, q: Value) -> Sequence[Type]:
        if q.dtype != F32 or q.rank != 3 or q.shape[1] != q.shape[2]:
            raise ShapeError(f"the input must be square matrices of float32, but is {q.type}")
        return [Type(F32, q.shape[:2])]

    def evaluate(self, q: Array) -> Sequence[Array]:
        n = q.shape[1]
        p = np.full(q.shape[:2], 1 / n, F32)
        with np.errstate(all="ignore"):
            for _ in range(ROUNDS):
                qp = np.einsum("rij,rj->ri", q, p)
                pqp = (p * qp).sum(1)
                unsettled = (np.abs(qp - pqp[:, None]) >= TOLERANCE / n).any(1)
                if not unsettled.any():
                    break
                for i in range(n):
                    step = np.where(unsettled, (pqp - qp[:, i]) / q[:, i, i], 0)
                    p[:, i] += step
                    pqp = (pqp + step * (step * q[:, i, i] + 2 * qp[:, i])) / (1 + step) ** 2
                    qp = (qp + step[:, None] * q[:, i]) / (1 + step[:, None])
                    p /= 1 + step[:, None]
        return [p]

    def access(self, position: int) -> Access:
        return Access.DENSE
