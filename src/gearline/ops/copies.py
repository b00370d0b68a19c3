"""Copies of subgraphs, for computing them a second time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Op, Opaque, Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.ops.control import Control, If, Loop
from gearline.ops.symbols import Bind


def copied(graph: Graph, values: Mapping[Symbol, Dim]) -> Graph:
    """A copy with these values for some symbols, and with new symbols for those that the graph binds itself."""
    return _Copier(dict(values)).graph(graph)


class _Copier:
    def __init__(self, values: dict[Symbol, Dim]) -> None:
        self._values = values

    def graph(self, graph: Graph) -> Graph:
        twins = {x: Value(self._type(x.type), x.name) for x in graph.inputs}
        copy = Graph(list(twins.values()))
        for node in graph.nodes:
            twin = Node(self._op(node.op), [twins.get(x, x) for x in node.inputs], [], node.origin)
            twin.outputs = [Value(self._type(y.type), y.name, producer=twin) for y in node.outputs]
            twins.update(zip(node.outputs, twin.outputs, strict=True))
            copy.nodes.append(twin)
        copy.outputs = [twins.get(y, y) for y in graph.outputs]
        return copy

    def _op(self, op: Op) -> Op:
        if isinstance(op, Bind):
            op = replace(op, symbols=self._renewed(op.symbols))
        if isinstance(op, Control):
            op = replace(op, binds=self._renewed(op.binds), types=tuple(map(self._type, op.types)))
        if isinstance(op, If):
            op = replace(op, then=self.graph(op.then), otherwise=self.graph(op.otherwise))
        if isinstance(op, Loop):
            op = replace(op, index=self._renewed([op.index])[0], body=self.graph(op.body))
        return op.at(self._values)

    def _renewed(self, symbols: Sequence[Symbol]) -> tuple[Symbol, ...]:
        def twin(old: Symbol) -> Symbol:
            below = None if old.below is None else dims.substitute(old.below, self._values)
            new = Symbol(old.name, old.low, old.high, typical=old.typical, below=below)
            self._values[old] = new.dim
            return new

        return tuple(map(twin, symbols))

    def _type(self, type_: Type | Opaque) -> Type | Opaque:
        if type_.shape is None:
            return type_
        return replace(type_, shape=tuple(dims.substitute(length, self._values) for length in type_.shape))
