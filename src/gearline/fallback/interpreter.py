"""The host engine: runs a graph by the NumPy meaning of its operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.errors import InvalidInput, reworded
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.ops.control import Host, If, Loop
from gearline.ops.symbols import RUN_SEED, Bind, Require
from gearline.system.deadline import time_left

HostRunner = Callable[[Host, list[Any]], list[Any]]
Seer = Callable[[Value, Any], None]


def interpret(
    graph: Graph, inputs: Sequence[Any], *, seed: int = 0, host: HostRunner | None = None, see: Seer | None = None
) -> list[Any]:
    """The outputs of a graph. The inputs must fit its types.

    `host` runs the `Host` nodes, if there are any. `see` is shown each value, in each round of a loop.
    """
    interpreter = _Interpreter({RUN_SEED: seed}, host, see)
    interpreter.bind(graph.inputs, inputs, dims.symbols_of(*(n for x in graph.inputs if not x.opaque for n in x.shape)))
    return interpreter.run(graph, inputs)


@dataclass
class _Interpreter:
    symbols: dict[Symbol, Dim]
    host: HostRunner | None
    see: Seer | None = None

    def number(self, dim: Dim) -> int:
        return dims.static(dims.substitute(dim, self.symbols))

    def bind(
        self, values: Sequence[Value], arrays: Sequence[Any], symbols: Sequence[Symbol] | frozenset[Symbol]
    ) -> None:
        for value, array in zip(values, arrays, strict=True):
            for dim, length in () if value.opaque else zip(value.shape, array.shape, strict=True):
                if isinstance(atom := dims.as_atom(dim), Symbol) and atom in symbols:
                    self.symbols[atom] = length

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        values, uses = dict(zip(graph.inputs, inputs, strict=True)), graph.uses()
        self._show(graph.inputs, values)
        for node in graph.nodes:
            arrays = [values[x] if x.data is None else x.data for x in node.inputs]
            values.update(zip(node.outputs, self._step(node, arrays), strict=True))
            self._show(node.outputs, values)
            uses.subtract(node.inputs)
            for x in node.inputs:
                if not uses[x]:
                    values.pop(x, None)
        return [values[x] if x.data is None else x.data for x in graph.outputs]

    def _show(self, new: Sequence[Value], values: dict[Value, Any]) -> None:
        if self.see:
            for value in new:
                self.see(value, values[value])

    def _step(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        op = node.op
        if isinstance(op, If | Loop | Host):
            if isinstance(op, If):
                results = self.run(op.then if self.number(op.test) >= 0 else op.otherwise, inputs)
            elif isinstance(op, Loop):
                results = self._loop(node, op, inputs)
            else:
                assert self.host is not None
                pairs = zip(
                    node.outputs,
                    self.host(op, [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]),
                    strict=True,
                )
                results = [x if value.opaque else np.asarray(x, value.dtype) for value, x in pairs]
            self.bind(node.outputs, results, op.binds)
            return results
        try:
            if isinstance(op, Bind):
                self.symbols.update(
                    zip(op.symbols, inputs[0].clip(-dims.LONGEST, dims.LONGEST).ravel().tolist(), strict=True)
                )
            elif not isinstance(op, Require):
                return op.at(self.symbols).evaluate(*inputs)
            elif self.number(op.test) < 0:
                raise InvalidInput("".join(map(str, op.at(self.symbols).message)))
        except InvalidInput as error:
            raise reworded(error, f"Node {node.origin[0]!r}: {error}.", node=node.origin[0]) from None
        return []

    def _loop(self, node: Node, op: Loop, inputs: list[Any]) -> list[Any]:
        carried, rounds = inputs[: op.carried], []
        for index in range(self.number(op.trips)):
            time_left()
            self.symbols[op.index] = index
            self.bind(op.body.inputs[: op.carried], carried, op.binds)
            results = self.run(op.body, [*carried, *inputs[op.carried :]])
            for position, axis in op.appended:
                results[position] = np.concatenate([carried[position], results[position]], axis)
            carried = results[: op.carried]
            if results[op.carried :]:
                rounds.append(results[op.carried :])
            if rounds and [x.shape for x in rounds[-1]] != [x.shape for x in rounds[0]]:
                raise InvalidInput(
                    f"Node {node.origin[0]!r}: a stacked output must have one shape in all rounds.", node=node.origin[0]
                )
            if self.number(op.again) < 0:
                break
        stacked = [np.stack(parts) for parts in zip(*rounds, strict=True)]
        return [*carried, *(stacked or [self._empty(op, value.tensor) for value in node.outputs[op.carried :]])]

    def _empty(self, op: Loop, type_: Type) -> Any:
        shape = [0 if dims.as_atom(dim) in op.binds else self.number(dim) for dim in type_.shape[1:]]
        return np.zeros((0, *shape), type_.dtype)
