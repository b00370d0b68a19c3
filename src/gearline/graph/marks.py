"""The stream, group and stage that users give to nodes. docs/streams.md says what they mean."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gearline.graph.core import Graph, Node, Value


@dataclass(frozen=True)
class Mark:
    stream: str | None = None
    group: str | None = None
    stage: int | None = None


UNMARKED = Mark()


@dataclass(frozen=True)
class Marks:
    """The marks of a model. They belong to ONNX nodes' names, so they follow a node's `origin` through every pass."""

    by_name: Mapping[str, Mark] = field(default_factory=dict)

    def of(self, *nodes: Node) -> Mark:
        """The mark of nodes that run as one task: the first stream and group among them, and the latest stage."""
        marks = [self.by_name[name] for node in nodes for name in node.origin if name in self.by_name]
        if not marks:
            return UNMARKED
        stage = max((mark.stage for mark in marks if mark.stage is not None), default=None)
        return Mark(_first(mark.stream for mark in marks), _first(mark.group for mark in marks), stage)

    def borders(self, graph: Graph) -> list[Value]:
        """The values that leave a marked node for one that is marked otherwise. Fusion must stop at them."""
        return [
            value
            for node in (graph.nodes if self.by_name else ())
            for value in node.inputs
            if value.producer and self.of(value.producer) not in (UNMARKED, self.of(node))
        ]


def _first(labels: Iterable[str | None]) -> str | None:
    return next((label for label in labels if label is not None), None)
