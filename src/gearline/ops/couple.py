"""The probabilities of classes from those of pairs, by the second method of Wu, Lin and Weng, as in LIBSVM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.codegen.builder import Builder
from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I64, Array
from gearline.kernels.tensors import Sink, Stored
from gearline.ops.base import Access, Anchor

# The iteration stops early, and trained models' results depend on where. So these are part of the meaning.
_ROUNDS = 100
_TOLERANCE = 0.005  # over the number of classes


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
            for _ in range(_ROUNDS):
                qp = np.einsum("rij,rj->ri", q, p)
                pqp = (p * qp).sum(1)
                unsettled = (np.abs(qp - pqp[:, None]) >= _TOLERANCE / n).any(1)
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

    def lower(self, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Sink]) -> None:
        (given,), (y,), lanes = inputs, outputs, k.target.lanes
        rows, n = y.shape[0], dims.static(y.shape[1])
        q, p, qp = (k.scratch(F32, count * lanes) for count in (n * n, n, n))

        def at(i: Dim) -> Dim:
            return i * lanes + k.lane  # each lane has a row

        for (block,) in k.grid([dims.ceildiv(rows, lanes)], 64 * n * n):
            row = block * lanes + k.lane
            real = k.less(row, rows)
            for i in k.loop(n):
                p[at(i)] = 1 / n
                for j in k.loop(n):
                    with k.masked(real):
                        element = given.load((row, i, j))
                    q[at(i * n + j)] = element
            rounds = k.variable(k.constant(0, I64))
            with k.forever() as stop:
                pqp, error = (k.variable(k.constant(0, F32, lanes)) for _ in range(2))
                for i in k.loop(n):
                    total = k.variable(k.constant(0, F32, lanes))
                    for j in k.loop(n):
                        total += q[at(i * n + j)] * p[at(j)]
                    qp[at(i)] = total
                    pqp += p[at(i)] * total.get()
                for i in k.loop(n):
                    error.set(k.larger(k.intrinsic("fabs", qp[at(i)] - pqp.get()), error))
                unsettled = real & (error.get() >= _TOLERANCE / n)
                with k.when(~k.any(unsettled) | (rounds.get() >= _ROUNDS)):
                    stop()
                rounds += 1
                for i in k.loop(n):
                    own, diagonal = qp[at(i)], q[at(i * n + i)]
                    step = k.select(unsettled, (pqp.get() - own) / diagonal, 0)
                    scale = 1 / (1 + step)
                    p[at(i)] = p[at(i)] + step
                    pqp.set((pqp.get() + step * (step * diagonal + 2 * own)) * scale * scale)
                    for j in k.loop(n):
                        qp[at(j)] = (qp[at(j)] + step * q[at(i * n + j)]) * scale
                        p[at(j)] = p[at(j)] * scale
            for i in k.loop(n):
                result = p[at(i)]
                with k.masked(real):
                    y.store((row, i), result)
