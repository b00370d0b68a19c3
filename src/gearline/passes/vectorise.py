"""Turns the graph of one row into that of many, as JAX's `vmap` does.

A value that differs among the rows is *mapped*: it gets a new first axis, whose length is that of the rows, or 1 if
only its lengths differ. For some symbols, such as a token's position, each row has a value of its own. An axis whose
length has such a symbol is *ragged*. It gets the length that the symbols' bounds give, and what lies beyond a row's own
length is filler, which never reaches another element.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from gearline.errors import Unsupported
from gearline.graph import dims
from gearline.graph.core import Node, Op, Value
from gearline.graph.dims import Atom, Derived, Dim, Shape, Symbol
from gearline.graph.dtypes import I64
from gearline.ops.build import GraphBuilder
from gearline.ops.check import Checked
from gearline.ops.cumulate import Cumulate
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather, Pick
from gearline.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose, Windows, replaced
from gearline.ops.products import MatMul
from gearline.ops.reduce import Norm, Reduce, Softmax, neutral
from gearline.ops.scatter import Scatter
from gearline.ops.sort import Argsort, TopK
from gearline.ops.symbols import Iota, Sizes
from gearline.passes.axes import any_index, formula, joined_part

_MIXES = "mixes the positions of earlier tokens, and is no attention that could be fused"


def refusal(node: Node, reason: str) -> Unsupported:
    name = node.origin[-1] if node.origin else None
    return Unsupported(f"The model cannot generate text: node {name!r} {reason}.", node=name)


def keeps_order(op: Op, x: Value) -> bool:
    """Whether the operator leaves the elements of `x` in their row-major order."""
    if isinstance(op, Transpose):
        long = [axis for axis in op.order if x.shape[axis] != 1]
        return long == sorted(long)
    return isinstance(op, Reshape)


class Vectoriser:
    """Writes the mapped form of each node that it is given, in their order."""

    def __init__(
        self, b: GraphBuilder, rows: Dim, lengths: Mapping[Symbol, Value], bounds: Mapping[Symbol, Dim]
    ) -> None:
        """`lengths` has each symbol's value for each row, as int64 `[rows]`. None may exceed its one of `bounds`."""
        self.mapped: dict[Value, Value] = {}
        self._b, self._rows, self._bounds = b, rows, bounds
        self._atoms: dict[Atom, Value] = {symbol: x for symbol, x in lengths.items()}  # noqa: C416

    def is_ragged(self, *lengths: Dim) -> bool:
        return not dims.symbols_of(*lengths).isdisjoint(self._bounds)

    def add(self, node: Node) -> None:
        b = self._b
        b.origin = node.origin
        if self.mapped.keys().isdisjoint(node.inputs) and not self.is_ragged(*node.op.expressions()):
            b.graph.nodes.append(node)
        elif len(node.outputs) == 1 and not any(x.opaque for x in (*node.inputs, node.output)):
            self.mapped[node.output] = y = self._rule(node, node.op, node.inputs, node.output)
            assert y.shape[1:] == self._padded(node.output.shape), f"{node.op} gave {y.type}"
        else:
            raise refusal(node, "branches, or has sizes that depend on data or on the position")

    def narrow(self, rows: Value) -> None:
        """Goes on with only these rows. What is never read again is dead code."""
        b, old, self._rows = self._b, self._rows, rows.shape[0]
        self.mapped = {x: b.gather(y, rows, 0) if y.shape[0] == old else y for x, y in self.mapped.items()}
        self._atoms = {atom: b.gather(y, rows, 0) for atom, y in self._atoms.items()}

    def lifted(self, x: Value, rank: int | None = None) -> Value:
        """Any value in mapped form, with `rank` axes after the first."""
        y = self.mapped.get(x) or self._b.unsqueeze(x, 0)
        return self._b.unsqueeze(y, *range(1, 1 + (rank or x.rank) - x.rank))

    def each(self, dim: Dim, rank: int = 0) -> Value:
        """A dim's value for each row, as a mapped tensor with `rank` axes of length 1."""
        b = self._b
        if not self.is_ragged(dim):
            return b.reshape(b.value(dim, I64), (1,) * (rank + 1))
        terms = []
        for monomial, coefficient in dims.ordered_terms(dim):
            factors = [*map(self._atom, monomial), *[b.constant(coefficient, I64)] * (coefficient != 1 or not monomial)]
            terms.append(functools.reduce(b.mul, factors))
        return b.reshape(functools.reduce(b.add, terms), (self._rows, *[1] * rank))

    def inside(self, shape: Shape, axes: Sequence[int] | None = None) -> Value:
        """Where a mapped tensor of this shape has no filler, along these axes or all."""
        b, rank = self._b, len(shape)
        ragged = [axis for axis in axes or range(rank) if self.is_ragged(shape[axis])]
        tests = [b.less(self._iota(shape[axis], axis, rank), self.each(shape[axis], rank)) for axis in ragged]
        return functools.reduce(functools.partial(b.map, "and"), tests) if tests else b.constant(True)

    def _atom(self, atom: Atom) -> Value:
        b = self._b
        if atom not in self._atoms:
            if not (isinstance(atom, Derived) and self.is_ragged(atom.dim)):
                return b.value(atom.dim, I64)
            self._atoms[atom] = dims.compute(atom, self.each, {
                "floordiv": lambda x, n: b.div(b.sub(x, b.map("mod", x, n)), n),
                "min": functools.partial(b.map, "min"), "max": functools.partial(b.map, "max"),
                "select": lambda test, x, y: b.where(b.less(test, 0), y, x),
            })  # fmt: skip
        return self._atoms[atom]

    def _padded(self, shape: Sequence[Dim]) -> Shape:
        return tuple(dims.substitute(length, self._bounds) for length in shape)

    def _iota(self, length: Dim, axis: int, rank: int) -> Value:
        return self._b.iota(dims.substitute(length, self._bounds), axis + 1, rank + 1)

    def _operand(self, x: Value, rank: int) -> Value:
        """An operand that broadcasts. Weights stay as they are, for the passes that look for them."""
        return self.lifted(x, rank) if x in self.mapped else x

    def _alike(self, values: Sequence[Value]) -> list[Value]:
        """Mapped tensors with equal first lengths."""
        rows = self._rows if any(x.shape[0] != 1 for x in values) else 1
        return [self._b.expand(x, (rows, *x.shape[1:])) for x in values]

    def _rule(self, node: Node, op: Op, inputs: Sequence[Value], y: Value) -> Value:
        b, shape = self._b, self._padded(y.shape)
        match op:
            case Map():
                return b.emit(op, *(self._operand(x, y.rank) for x in inputs))
            case Iota():
                return self._iota(op.length, 0, 1)
            case Sizes():
                items = b.concat(self._alike([self.each(item, 1) for item in op.items]), 1)
                return b.cast(b.reshape(items, (self._rows, *shape)), op.dtype)
            case MatMul():
                return self._product(node, *inputs)
            case Gather():
                return self._taken(inputs[0], op.axis, self._index(inputs[1], inputs[0].shape[op.axis]))
            case Pick():
                return self._pick(inputs[0], inputs[1:])
            case Scatter():
                return self._scatter(node, op, *inputs)
            case Concat():
                return self._concat(op, inputs, y)
            case Pad():
                return self._pad(op, inputs[0], inputs[1], y)
            case Slice():
                return self._slice(op, inputs[0])
            case Checked():
                holds = b.map("or", self.lifted(inputs[1]), b.map("not", self.inside(y.shape)))
                return b.emit(op.at(self._bounds), *self._alike([self.lifted(inputs[0]), holds]))
            case Expand():
                lengths = zip(inputs[0].shape[::-1], y.shape[::-1], strict=False)
                if any(self.is_ragged(have) and have != want for have, want in lengths):
                    raise refusal(node, "has a broadcast that depends on the position")
                x = self.lifted(inputs[0], y.rank)
                return b.emit(Expand((x.shape[0], *shape)), x)
        if len(inputs) != 1:
            raise refusal(node, "is not supported in a decoder")
        return self._unary(node, op, inputs[0], self.lifted(inputs[0]))

    def _unary(self, node: Node, op: Op, old: Value, x: Value) -> Value:
        b, y = self._b, node.output
        match op:
            case Reshape() | Transpose() if keeps_order(op, old):
                if self._ragged_axes(old.shape) != self._ragged_axes(y.shape):
                    raise refusal(node, "merges the positions with another axis")
                return b.reshape(x, (x.shape[0], *self._padded(y.shape)))
            case Transpose():
                return b.transpose(x, (0, *(axis + 1 for axis in op.order)))
            case Reduce():
                if self.is_ragged(*(old.shape[axis] for axis in op.axes)):
                    x = b.where(self.inside(old.shape, op.axes), x, b.constant(neutral(op.function, x.dtype), x.dtype))
                return b.reduce(op.function, x, [axis + 1 for axis in op.axes])
            case Cumulate() | Windows() if not self.is_ragged(*op.expressions()):
                return b.emit(dataclasses.replace(op, axis=op.axis + 1), x)
            case TopK() if not self.is_ragged(old.shape[op.axis]):
                return b.emit(dataclasses.replace(op, axis=op.axis + 1), x)
            case Norm() | Softmax() | Argsort():
                if self.is_ragged(*old.shape[-2 if isinstance(op, Argsort) else -1 :], *op.expressions()):
                    raise refusal(node, _MIXES)
                return b.emit(op, x)
        raise refusal(node, "is not supported in a decoder")

    def _ragged_axes(self, shape: Shape) -> list[tuple[Dim, Dim]]:
        return [(dims.product(shape[:axis]), n) for axis, n in enumerate(shape) if self.is_ragged(n)]

    def _product(self, node: Node, x: Value, w: Value) -> Value:
        if self.is_ragged(x.shape[-1]):
            raise refusal(node, _MIXES)
        left, right = (self._operand(each, node.output.rank) for each in (x, w))
        if x.shape[-1] == 1 and x.dtype == w.dtype == node.output.dtype:  # as for the angles of rotary embeddings
            return self._b.mul(left, right)
        return self._b.emit(MatMul(), left, right)

    def _index(self, indices: Value, length: Dim, rank: int | None = None) -> Value:
        """Mapped indices into an axis of this length. Those that are filler, or negative, are made to fit its bound."""
        b, x = self._b, self.lifted(indices, rank)
        if self.is_ragged(length):
            x = b.cast(x, I64)
            x = b.where(b.less(x, 0), b.add(x, self.each(length, x.rank - 1)), x)
        if self.is_ragged(*indices.shape):
            x = b.where(self.inside((1,) * (x.rank - 1 - indices.rank) + indices.shape), x, 0)
        return x

    def _taken(self, x: Value, axis: int, indices: Value) -> Value:
        """`numpy.take` with mapped indices."""
        b, own = self._b, self.mapped.get(x)
        if own is None or own.shape[0] == 1:
            return b.move_axis(b.gather(x if own is None else b.squeeze(own, 0), indices, axis), axis, 0)
        if indices.shape[0] == 1:
            return b.gather(own, b.squeeze(indices, 0), axis + 1)
        picked, rank = b.pick(b.move_axis(own, axis + 1, 1), b.iota(self._rows, 0, indices.rank), indices), indices.rank
        return b.transpose(picked, (0, *range(rank, rank + axis), *range(1, rank), *range(rank + axis, picked.rank)))

    def _moved(self, x: Value, axis: int, start: Dim, step: Dim, count: Dim) -> Value:
        """`x[start + i * step]` along an axis, with filler where that is outside of it."""
        b = self._b
        indices = b.add(b.mul(self._iota(count, 0, 1), self.each(step, 1)), self.each(start, 1))
        return self._taken(x, axis, b.clip(indices, 0, dims.substitute(x.shape[axis], self._bounds) - 1))

    def _stand_in(self, x: Value, shape: Shape, mapped: Value) -> Value:
        """A value of the row's graph for a step that lies within one of its nodes."""
        self.mapped[between := Value(dataclasses.replace(x.tensor, shape=shape))] = mapped
        return between

    def _pick(self, x: Value, indices: Sequence[Value]) -> Value:
        b, rank = self._b, max(each.rank for each in indices)
        places = [self._index(each, length, rank) for each, length in zip(indices, x.shape, strict=False)]
        if (own := self.mapped.get(x)) is None:
            return b.pick(x, *places)
        return b.pick(own, b.iota(own.shape[0], 0, rank + 1), *places)

    def _slice(self, op: Slice, x: Value) -> Value:
        starts, steps, shape = list(op.starts), list(op.steps), self._padded(op.shape)
        for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, op.shape, strict=True)):
            if self.is_ragged(start, step, count) and (start, step, count) != (0, 1, x.shape[axis]):
                x = self._stand_in(x, replaced(x.shape, axis, count), self._moved(x, axis, start, step, count))
                starts[axis], steps[axis] = 0, 1
        y = self.lifted(x)
        return self._b.emit(Slice((0, *starts), (1, *steps), (y.shape[0], *shape)), y)

    def _concat(self, op: Concat, parts: Sequence[Value], y: Value) -> Value:
        b, length = self._b, y.shape[op.axis]
        if not self.is_ragged(*(x.shape[op.axis] for x in parts)):
            return b.emit(Concat(op.axis + 1), *self._alike([*map(self.lifted, parts)]))
        result, place = None, self._iota(length, op.axis, y.rank)
        for x, start in zip(parts, op.starts(parts), strict=False):
            moved = self._moved(x, op.axis, -start, 1, length)
            result = b.where(b.less(place, self.each(start, y.rank)), result, moved) if result else moved
        assert result
        return result

    def _pad(self, op: Pad, x: Value, fill: Value, y: Value) -> Value:
        b = self._b
        if fill not in self.mapped and not self.is_ragged(*x.shape, *op.before, *op.after):
            return b.emit(Pad((0, *op.before), (0, *op.after)), self.lifted(x), fill)
        for axis, (before, after, length) in enumerate(zip(op.before, op.after, y.shape, strict=True)):
            if (before, after) != (0, 0):
                place = b.sub(self._iota(length, axis, y.rank), self.each(before, y.rank))
                within = b.map("and", b.less(-1, place), b.less(place, self.each(x.shape[axis], y.rank)))
                padded = b.where(within, self._moved(x, axis, -before, 1, length), self._operand(fill, y.rank))
                x = self._stand_in(x, replaced(x.shape, axis, length), padded)
        return self.lifted(x)

    def _scatter(self, node: Node, op: Scatter, x: Value, updates: Value, *indices: Value) -> Value:
        if op.function is None and updates.shape == x.shape and len(indices) + op.batch == x.rank:
            index = any_index(x.shape)  # exporters write `mask[...] = new` so
            places = (joined_part(each) or each for each in indices)
            found = [formula(each, index) if each.shape == x.shape else None for each in places]
            if found == list(index[op.batch :]):
                return self.lifted(updates)
        if self.is_ragged(*x.shape, *updates.shape):
            raise refusal(node, "scatters along the positions")
        rank = len(op.groups(x.shape, updates.shape, len(indices))[0])
        operands = self._alike([self.lifted(x), self.lifted(updates), *(self.lifted(each, rank) for each in indices)])
        return self._b.emit(Scatter(op.function, op.batch + 1), *operands)
