"""MPI's collectives as operators, for graphs that run on several ranks at once.

Each starts where its node stands, on another thread, and the run waits only before the first node that needs its
result. Each lane (see `onnx_io/lanes.py`) has a thread and a communicator, and takes its own in the graph's order.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from gearline.api.operators import register_op
from gearline.graph.core import Type
from gearline.graph.dtypes import Array
from gearline.onnx_io.custom import HOST_OPERATORS, HostOperator
from gearline.onnx_io.lanes import LANES
from gearline.train.group import DEFAULT_TIMEOUT, Group, all_together

DOMAIN = "gearline.mpi"

_REDUCTIONS = ("sum", "prod", "max", "min")


class _InFlight(threading.local):
    """The collectives that this thread's run has started. What a failed run leaves here, the next replaces."""

    def __init__(self) -> None:
        self.by_ticket: dict[int | None, Future[Array]] = {}


def register_collectives(comm: Any, *, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Adds AllReduce, Broadcast, AllGather and ReduceScatter, of the domain "gearline.mpi", to this process.

    Args:
        comm: The mpi4py communicator on which they work. All its ranks must call this, and then run the same graphs.
        timeout: Seconds for which a rank waits for the others.
    """
    lanes = [Group(comm, timeout)]
    from mpi4py import MPI

    if MPI.Query_thread() == MPI.THREAD_MULTIPLE:  # or only one thread at a time may call MPI
        lanes += [Group(comm, timeout) for _ in range(LANES - 1)]
    size, in_flight = lanes[0].size, _InFlight()

    def reduced(x: Type, reduction: str = "sum") -> tuple[Any, Any]:
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}")
        if x.dtype.name not in ("float32", "float64") and x.dtype.kind not in "iu":
            raise ValueError(f"MPI cannot reduce {x.dtype.name}")
        return x.dtype, x.shape

    def sent(x: Type, root: int = 0) -> tuple[Any, Any]:
        if not 0 <= root < size:
            raise ValueError(f"root must be one of the {size} ranks, not {root}")
        return x.dtype, x.shape

    def gathered(x: Type) -> tuple[Any, Any]:
        return x.dtype, [size * (x.shape[0] if x.shape else 1), *x.shape[1:]]

    def scattered(x: Type, reduction: str = "sum") -> tuple[Any, Any]:
        if not x.shape:
            raise ValueError("a scalar cannot be scattered")
        return reduced(x, reduction)[0], [x.shape[0] // size, *x.shape[1:]]

    def all_reduce(comm: Any, x: Array, y: Array, reduction: str = "sum") -> None:
        comm.Allreduce(x, y, getattr(MPI, reduction.upper()))

    def broadcast(comm: Any, x: Array, y: Array, root: int = 0) -> None:
        y[...] = x
        comm.Bcast(as_bytes(y), root)

    def all_gather(comm: Any, x: Array, y: Array) -> None:
        comm.Allgather(as_bytes(x), as_bytes(y))

    def reduce_scatter(comm: Any, x: Array, y: Array, reduction: str = "sum") -> None:
        if len(x) % size:
            raise ValueError(f"the first axis has length {len(x)}, which {size} ranks cannot share equally")
        comm.Reduce_scatter_block(x, y, getattr(MPI, reduction.upper()))

    def register(op_type: str, rule: Callable[..., tuple[Any, Any]], collective: Callable[..., None]) -> None:
        def begin(group: Group, node: str, given: Array, **attributes: Any) -> Future[Array]:
            x = np.asarray(given, order="C")
            y = np.empty(rule(Type(x.dtype, x.shape), **attributes)[1], x.dtype)

            def run(comm: Any) -> Array:
                collective(comm, x, y, **attributes)
                return y

            # With the node's name, so that ranks which disagree on the order cannot mix up two of the same type.
            return group.start(f"runs {node!r}, {op_type}{attributes or ''} on {x.dtype}{list(x.shape)}", run)

        def function(
            *inputs: Array, node: str = "", ticket: int | None = None, lane: int = 0, **attributes: Any
        ) -> list[Array]:
            if inputs:
                in_flight.by_ticket[ticket] = begin(lanes[lane % len(lanes)], node, *inputs, **attributes)
                if ticket is not None:  # inside a node that runs wholly on the host, the call is not split
                    return []
            with all_together(lanes):
                return [in_flight.by_ticket.pop(ticket).result()]

        register_op(op_type, domain=DOMAIN, shapes=rule, function=function)
        HOST_OPERATORS[DOMAIN, op_type] = HostOperator(rule, function, overlaps=True)

    register("AllReduce", reduced, all_reduce)
    register("Broadcast", sent, broadcast)
    register("AllGather", gathered, all_gather)
    register("ReduceScatter", scattered, reduce_scatter)


def as_bytes(x: Array) -> Array:
    """A dense array's bytes, as a view."""
    return x.reshape(-1).view(np.uint8)
