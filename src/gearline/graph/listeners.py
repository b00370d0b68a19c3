"""Lets a caller see the graph after each pass, and hear why a fusion was declined."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gearline.graph.core import Graph, Node

IMPORT = "import"  # stands for a pass, for the graph that no pass has touched


class Listener:
    def passed(self, name: str, graph: Graph) -> None:
        """Hears of the graph as this pass left it. Later passes change it in place."""

    def declined(self, fusion: str, node: Node, reason: str) -> None:
        """Hears why a fusion was not made. `node` is the one a user would look for, such as a softmax."""


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def passed(name: str, graph: Graph) -> None:
    for listener in _listeners.get():
        listener.passed(name, graph)


def decline(fusion: str, node: Node | None, reason: str) -> None:
    for listener in _listeners.get():
        if node:
            listener.declined(fusion, node, reason)
