"""Sums values over all ranks while the backward pass goes on.

Values lie side by side in buckets, in the order in which they become ready. One host call hands a bucket to the
communication thread as soon as it is full, and another, after the backward pass, waits for its sum.

A bucket is an input of the graph, so MPI reads the memory that the kernels wrote. The sum goes elsewhere, since the
backward pass may still be reading a member from there, such as the mean of a batch norm.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Node, Op, Type, Value, hastened
from gearline.graph.dtypes import Array, DType
from gearline.ops.build import GraphBuilder
from gearline.ops.control import Host
from gearline.ops.in_place import Strided, Write
from gearline.ops.movement import Reshape, Transpose
from gearline.program.record import HostCall, Program
from gearline.runtime.host_calls import HostFunction

ALL_REDUCE = " (all-reduce)"  # ends the origin of the nodes that take part
BUCKET_BYTES = 4 << 20  # a bucket is sent once it has this much


def as_stored(x: Value) -> tuple[Value, list[Op]]:
    """The value that lies in memory, and the moves that make `x` of it."""
    moves: list[Op] = []
    while x.producer and isinstance(x.producer.op, Transpose | Reshape):
        moves.insert(0, x.producer.op)
        (x,) = x.producer.inputs
    return x, moves


def summed_over_ranks(b: GraphBuilder, values: Sequence[Value]) -> list[Value]:
    """Adds the nodes that sum these values, which have fixed shapes, over all ranks."""
    stored = [as_stored(x) for x in values]
    buckets, caller, sums = _buckets(b.graph.nodes, [x for x, _ in stored]), b.origin, dict[Value, Value]()
    inputs: list[Value] = []
    with hastened(b.graph):
        for number, members in enumerate(buckets):
            b.origin = (f"bucket {number}{ALL_REDUCE}",)
            *starts, size = itertools.accumulate((x.size for x in members), initial=0)
            inputs.append(full := Value(Type(members[0].dtype, (size,)), name := f"gearline/bucket {number}"))
            for x, start in zip(members, starts, strict=True):
                full = b.emit(Write(Strided(start, dims.dense_strides(x.shape), x.shape)), full, x)
            # A host call copies what it is given. One element is enough to make it follow the writing.
            first = b.slice(full, 0, 0, dims.minimum(full.size, 1))
            b.emit_all(Host((), (), "collective", b"", (name,)), first)
    b.graph.inputs += inputs
    for number, (members, bucket) in enumerate(zip(buckets, inputs, strict=True)):
        b.origin = (f"bucket {number}{ALL_REDUCE}",)
        total = b.emit(Host((bucket.type,), (), "collective", b"", (bucket.name,)))
        for x, part in zip(members, b.split(total, 0, [x.size for x in members]), strict=True):
            sums[x] = b.reshape(part, x.shape)
    b.origin = caller
    return [functools.reduce(lambda y, move: b.emit(move, y), moves, sums[x]) for x, moves in stored]


def _buckets(nodes: Sequence[Node], values: Sequence[Value]) -> list[list[Value]]:
    times = {y: time for time, node in enumerate(nodes) for y in node.outputs}
    buckets: list[list[Value]] = []
    filling: dict[DType, list[Value]] = {}
    sizes: defaultdict[DType, int] = defaultdict(int)
    for x in sorted(dict.fromkeys(values), key=lambda x: times.get(x, -1)):
        if x.dtype not in filling or sizes[x.dtype] >= BUCKET_BYTES:
            filling[x.dtype], sizes[x.dtype] = [], 0
            buckets.append(filling[x.dtype])
        filling[x.dtype].append(x)
        sizes[x.dtype] += dims.static(x.size) * x.dtype.itemsize
    return buckets


class Exchange:
    """Owns a program's buckets, and answers those host calls. `start` begins to sum one array into another."""

    def __init__(self, program: Program, start: Callable[[Array, Array], Future[Array]]) -> None:
        self._start, self._in_flight = start, dict[str, Future[Array]]()
        names = {name for call in program.host_calls if call.mode == "collective" for name in call.constants}
        slots = (x for x in program.inputs if x.name in names)
        self.buckets = {x.name: np.zeros([*map(int, x.shape or ())], x.dtype) for x in slots}
        self._sums = {name: np.zeros_like(x) for name, x in self.buckets.items()}

    def answer(self, call: HostCall) -> HostFunction:
        return functools.partial(self._send if call.inputs else self._receive, call.constants[0])

    def _send(self, name: str, inputs: list[Any]) -> list[object]:
        self._in_flight[name] = self._start(self.buckets[name], self._sums[name])
        return []

    def _receive(self, name: str, inputs: list[Any]) -> list[object]:
        return [self._in_flight.pop(name).result()]
