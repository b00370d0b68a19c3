"""Proves that the rows of a batch do not affect each other, so that requests may be merged into one run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import TypeAlias

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Op, Value
from gearline.graph.dims import Dim, Shape, Symbol
from gearline.ops.control import If, Loop
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather, Pick
from gearline.ops.movement import Expand, Reshape, Slice
from gearline.ops.random import RandomBits
from gearline.ops.scatter import Scatter
from gearline.ops.symbols import Bind, Require
from gearline.passes.axes import Place, any_index, carried, follow, formula, joined_part

_MOST_ROWS = 1 << 29  # for which the proof holds. Some exporters write the end of a whole axis as 10**9.


class _Rowless(Enum):
    SHARED = auto()  # the same whatever the batch holds, and however large it is
    MIXED = auto()  # it may depend on several rows, on the size of the batch, or on a row's number


_State: TypeAlias = Place | _Rowless  # a place says where the rows lie, each of which reads only its own inputs


class _Unproved(Exception):
    pass


def has_independent_rows(graph: Graph) -> bool:
    """Whether all inputs and outputs have the batch as their first axis, and each row of the outputs reads only that
    row of the inputs. It holds for runs whose inputs all have one number of rows. False means "not known".
    """
    values = (*graph.inputs, *graph.outputs)
    if not graph.inputs or any(x.opaque or not x.rank for x in values):
        return False
    symbols = [atom for x in graph.inputs if isinstance(atom := dims.as_atom(x.shape[0]), Symbol)]
    if len(symbols) < len(graph.inputs):
        return False
    rows = _Rows(symbols)
    if not all(rows.shape(x)[0] == rows.batch and rows.checked(x, Place(0)) == Place(0) for x in values):
        return False
    try:
        return all(state == Place(0) for state in rows.outputs(graph, [Place(0)] * len(graph.inputs)))
    except _Unproved:
        return False


def _settings(op: Op) -> Iterable[Dim]:
    """The dims among an operator's attributes, but for those that only give the shape of its result."""
    if isinstance(op, Map | Reshape | Expand):
        return ()
    return (*op.starts, *op.steps) if isinstance(op, Slice) else op.expressions()


class _Rows:
    """Follows the rows through a graph. All of `symbols` stand for the size of the batch."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._symbols = frozenset(symbols)
        self.batch: Dim = Symbol("batch", 1, _MOST_ROWS).dim
        renames = dict.fromkeys(symbols, self.batch)
        self._renamed = functools.cache(lambda shape: tuple(dims.substitute(length, renames) for length in shape))
        self._fitted: Callable[[Shape, _State], _State] = functools.cache(self._fit)
        self._counts_rows = functools.cache(lambda dim: not self._symbols.isdisjoint(dims.symbols_of(dim)))

    def shape(self, x: Value) -> Shape:
        renamed: Shape = self._renamed(x.shape)
        return renamed

    def checked(self, x: Value, state: _State) -> _State:
        """`state`, if the batch shows in the value's shape just where it says."""
        return _Rowless.MIXED if x.opaque else self._fitted(self.shape(x), state)

    def _fit(self, shape: Shape, state: _State) -> _State:
        if isinstance(state, Place):
            if (inner := dims.exact_quotient(shape[state.axis], self.batch)) is None:
                return _Rowless.MIXED
            shape = (*shape[: state.axis], inner, *shape[state.axis + 1 :])
        return state if dims.symbols_of(self.batch).isdisjoint(dims.symbols_of(*shape)) else _Rowless.MIXED

    def outputs(self, graph: Graph, inputs: Sequence[_State]) -> list[_State]:
        states = {x: self.checked(x, state) for x, state in zip(graph.inputs, inputs, strict=True)}
        for node in graph.nodes:
            if isinstance(node.op, Slice) and (part := joined_part(node.output)):
                states[node.output] = states.get(part, _Rowless.SHARED)
            elif not isinstance(node.op, Require):  # it fails a run, and changes no result
                results = self._results(node, [states.get(x, _Rowless.SHARED) for x in node.inputs])
                states.update({y: self.checked(y, state) for y, state in zip(node.outputs, results, strict=True)})
        return [states.get(y, _Rowless.SHARED) for y in graph.outputs]

    def _results(self, node: Node, inputs: list[_State]) -> Sequence[_State]:
        op = node.op
        if isinstance(op, Bind) and inputs == [_Rowless.SHARED]:
            return []
        if isinstance(op, If) and not self._counts_rows(op.test):
            if (results := self.outputs(op.then, inputs)) == self.outputs(op.otherwise, inputs):
                return self._bound(results, op.binds)
        elif isinstance(op, Loop) and not self._counts_rows(op.trips) and not self._counts_rows(op.again):
            if (results := self.outputs(op.body, inputs))[: op.carried] == inputs[: op.carried]:
                stacks = [x._replace(axis=x.axis + 1) if isinstance(x, Place) else x for x in results[op.carried :]]
                return self._bound([*results[: op.carried], *stacks], op.binds)
        elif not op.effects:
            return [self._result(node, inputs)] * len(node.outputs)
        raise _Unproved

    def _bound(self, results: list[_State], binds: Sequence[Symbol]) -> list[_State]:
        """A symbol that takes a length of a mixed value may stand for the size of the batch, unnoticed."""
        if binds and _Rowless.MIXED in results:
            raise _Unproved
        return results

    def _result(self, node: Node, inputs: list[_State]) -> _State:
        op = node.op
        if isinstance(op, RandomBits) or any(map(self._counts_rows, _settings(op))):
            return _Rowless.MIXED
        places: set[Place | None] = set()
        if (
            isinstance(op, Gather | Pick)
            and isinstance(rows := inputs[0], Place)
            and carried(node, 0, rows.axis) is None
        ):
            position = 1 if isinstance(op, Gather) else 1 + rows.axis
            if (own := self._own_rows(node.inputs[0], rows, node.inputs[position])) is None:
                return _Rowless.MIXED
            inputs[0], inputs[position] = _Rowless.SHARED, own
        for position, state in enumerate(inputs):
            if state is _Rowless.MIXED:
                return state
            if isinstance(state, Place) and isinstance(op, Scatter) and position > 1:
                lead = op.groups(node.inputs[0].shape, node.inputs[1].shape, len(inputs) - 2)[0]
                places.add(state._replace(axis=state.axis + len(lead) - node.inputs[position].rank))
            elif isinstance(state, Place):
                places.add(follow(node, position, state, self.batch, self.shape))
        if not places and isinstance(op, Expand):  # all rows are alike
            spread = (axis for axis, length in enumerate(node.output.shape) if self._counts_rows(length))
            places = set(map(Place, spread))
        if len(places) > 1:
            return _Rowless.MIXED
        return (places.pop() or _Rowless.MIXED) if places else _Rowless.SHARED

    def _own_rows(self, x: Value, rows: Place, indices: Value) -> Place | None:
        """Where the rows lie in `indices`, if each of them points into that same row of `x`."""
        index, length = any_index(indices.shape), x.shape[rows.axis]
        if (element := formula(indices, index)) is None:
            return None
        for axis, (i, count) in enumerate(zip(index, self.shape(indices), strict=True)):
            if element == i and count == self.shape(x)[rows.axis]:
                return Place(axis, rows.outer)
            inner = dims.exact_quotient(length, indices.shape[axis]) if count == self.batch else None
            if inner is not None and rows.outer == 1 and element // inner == i:
                return Place(axis)
        return None
