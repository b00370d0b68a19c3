"""Sums values over all ranks while the backward pass goes on.

Values lie side by side in buckets, in the order in which they become ready. One host call hands a bucket to the
communication thread as soon as it is full, and another, after the backward pass, waits for its sum.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import Array, DType
from gearline.ops.build import GraphBuilder
from gearline.ops.control import Host
from gearline.program.record import HostCall
from gearline.runtime.host_calls import HostFunction

ALL_REDUCE = " (all-reduce)"  # ends the origin of the nodes that take part
BUCKET_BYTES = 4 << 20  # a bucket is sent once it has this much


@contextmanager
def hastened(graph: Graph) -> Iterator[None]:
    """Moves each node that the block adds to just after the last one that it reads from. None may need a guard."""
    start = len(graph.nodes)
    yield
    times = {node: time for time, node in enumerate(graph.nodes[:start])}
    for node in graph.nodes[start:]:
        times[node] = max((times[x.producer] for x in node.inputs if x.producer), default=start)
    graph.nodes.sort(key=times.__getitem__)


def summed_over_ranks(b: GraphBuilder, values: Sequence[Value]) -> list[Value]:
    """The values have fixed shapes."""
    buckets, caller, sums = _buckets(b.graph.nodes, values), b.origin, dict[Value, Value]()
    sent: dict[Node, list[Value]] = {}
    with hastened(b.graph):
        for number, members in enumerate(buckets):
            b.origin = (f"bucket {number}{ALL_REDUCE}",)
            bucket = b.concat([b.reshape(x, [x.size]) for x in members], 0)
            b.emit_all(Host((), (), "collective", b""), bucket)
            sent[b.graph.nodes[-1]] = members
    for node in [node for node in b.graph.nodes if node in sent]:  # the sums come back in the order of leaving
        b.origin = node.origin
        total = b.emit(Host((node.inputs[0].type,), (), "collective", b""))
        for x, part in zip(sent[node], b.split(total, 0, [x.size for x in sent[node]]), strict=True):
            sums[x] = b.reshape(part, x.shape)
    b.origin = caller
    return [sums[x] for x in values]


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
    """Answers those host calls. `start` begins to sum an array, which it may change."""

    def __init__(self, start: Callable[[Array], Future[Array]]) -> None:
        self._start = start
        self.in_flight: deque[Future[Array]] = deque()

    def answer(self, call: HostCall) -> HostFunction:
        return self._send if call.inputs else self._receive

    def _send(self, inputs: list[Any]) -> list[object]:
        self.in_flight.append(self._start(inputs[0]))
        return []

    def _receive(self, inputs: list[Any]) -> list[object]:
        return [self.in_flight.popleft().result()]
