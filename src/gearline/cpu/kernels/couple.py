"""Pairwise coupling of class probabilities, with one row in each lane."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I64
from gearline.ops.couple import ROUNDS, TOLERANCE, Couple


def couple(op: Couple, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Sink]) -> None:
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
            unsettled = real & (error.get() >= TOLERANCE / n)
            with k.when(~k.any(unsettled) | (rounds.get() >= ROUNDS)):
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
