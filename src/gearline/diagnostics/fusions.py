"""Says which fusions a compile did not make, and why."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gearline.cpu.ops.packed import Depthwise
from gearline.graph.core import Graph, Node
from gearline.graph.listeners import IMPORT, Listener, listening
from gearline.ops.elementwise import Map
from gearline.ops.reduce import Reduce, Softmax

_EPILOGUE = "epilogue"
_NEAR = 4  # elementwise steps between a norm's sum and its root
# For a node that its pass never came to consider.
_UNMATCHED = {
    "attention": "its result does not go straight into a matrix product, as the left operand",
    "norms": "nothing is divided by this root",
    "gelu": "it is not part of x * 0.5 * (1 + erf(x / sqrt(2)))",
    "expand_depthwise": "no 1 x 1 convolution comes before it",
}


@dataclass(frozen=True)
class MissedFusion:
    fusion: str  # "attention", "norms", "gelu", "expand_depthwise", "pack_tokens" or "epilogue"
    node: str
    reason: str

    def __str__(self) -> str:
        return f"No {self.fusion} at {self.node!r}: {self.reason}."


@contextmanager
def missed_fusions() -> Iterator[list[MissedFusion]]:
    """Gives a list that, once the block has ended, holds the fusions that its last compile missed."""
    missed: list[MissedFusion] = []
    with listening(notes := _Notes()):
        yield missed
    missed += dict.fromkeys(notes.missed())


class _Notes(Listener):
    def __init__(self) -> None:
        self._graph = Graph([])
        self._passes: set[str] = set()
        self._reasons: dict[tuple[str, tuple[str, ...]], str] = {}  # by origin, since later passes make new nodes
        self._bare: dict[Node, str] = {}  # anchors without an epilogue

    def passed(self, name: str, graph: Graph) -> None:
        if name == IMPORT:
            self._passes, self._reasons = set(), {}
        self._graph = graph
        self._passes.add(name)

    def declined(self, fusion: str, node: Node, reason: str) -> None:
        if fusion == _EPILOGUE:
            self._bare[node] = reason
        else:
            self._reasons[fusion, node.origin] = reason

    def missed(self) -> Iterator[MissedFusion]:
        for (step, origin), reason in self._reasons.items():
            if step == "pack_tokens":  # which concerns the whole graph
                yield MissedFusion(step, origin[-1] if origin else "", reason)
        for graph in self._graph.walk():
            mapped = {x.producer for node in graph.nodes if isinstance(node.op, Map) for x in node.inputs}
            for node in graph.nodes:
                name = node.origin[0] if node.origin else ""
                if fusion := _expected(node):
                    default = _UNMATCHED[fusion] if fusion in self._passes else "the pass is switched off"
                    yield MissedFusion(fusion, name, self._reasons.get((fusion, node.origin), default))
                if node in self._bare and node in mapped:
                    yield MissedFusion(_EPILOGUE, name, self._bare[node])


def _expected(node: Node) -> str | None:
    """The fusion that would have taken this node away."""
    op = node.op
    if isinstance(op, Softmax) and not op.log:
        return "attention"
    if isinstance(op, Depthwise):
        return "expand_depthwise"
    if isinstance(op, Map) and op.function == "erf":
        return "gelu"
    return "norms" if isinstance(op, Map) and op.function == "sqrt" and _follows_sum(node, _NEAR) else None


def _follows_sum(node: Node, room: int) -> bool:
    if isinstance(node.op, Reduce):
        return node.op.function == "add"
    return room > 0 and any(x.producer and _follows_sum(x.producer, room - 1) for x in node.inputs)
