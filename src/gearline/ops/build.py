"""`GraphBuilder`: adds nodes to a graph, infers their types, and folds what shapes may depend on.

Its methods take care of what the core operators leave out: Python numbers as operands, negative axes, lengths that are
equal only at run time, and the guards that keep every access in range.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from gearline.casting import astype
from gearline.errors import InvalidInput, Unsupported
from gearline.graph import dims
from gearline.graph.core import MAX_RANK, Graph, Node, Op, Opaque, ShapeError, Type, Value, constant
from gearline.graph.dims import Dim, Expr, Monomial, Shape, Symbol
from gearline.graph.dtypes import BF16, BOOL, F16, F32, I32, I64, Array, DType
from gearline.ops import halves
from gearline.ops.base import Indexed
from gearline.ops.check import Checked
from gearline.ops.elementwise import FUNCTIONS, Map
from gearline.ops.gather import Gather, Pick
from gearline.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose, replaced
from gearline.ops.products import MatMul
from gearline.ops.reduce import Combiner, Reduce
from gearline.ops.symbols import Bind, Iota, Require, Sizes, contents

Operand: TypeAlias = "Value | Expr | float"

SMALL = 256  # elements: a result up to this size may be part of a shape, so it is folded at once
_MOST_DIMS = 2 * MAX_RANK  # in a result that is folded though not constant: each may become a kernel's argument
_DEEPEST = 64  # functions of functions, in one length
_MOST_TERMS = 32  # in the start of a split's part


class GraphBuilder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.origin: tuple[str, ...] = ()  # given to the nodes that are added
        self._required: set[Dim] = set()
        self._bound: dict[Value, list[Dim]] = {}

    # Nodes

    def emit_all(self, op: Op, *inputs: Value) -> list[Value]:
        types = op.infer(*inputs)
        if any(isinstance(type_, Type) and len(type_.shape) > MAX_RANK for type_ in types):
            raise Unsupported(f"a tensor may have at most {MAX_RANK} axes")
        small = all(
            isinstance(t, Type) and dims.is_static(*t.shape) and dims.at_most(dims.product(t.shape), SMALL)
            for t in types
        )
        if small and types and op.pure and op.is_static and not isinstance(op, Sizes):
            try:
                if (folded := self._fold(op, inputs, types)) is not None:
                    return folded
            except InvalidInput as error:
                raise ShapeError(str(error)) from None
        node = Node(op, list(inputs), [], self.origin)
        node.outputs = [Value(type_, producer=node) for type_ in types]
        self.graph.nodes.append(node)
        return node.outputs

    def emit(self, op: Op, *inputs: Value) -> Value:
        (output,) = self.emit_all(op, *inputs)
        return output

    def _fold(self, op: Op, inputs: Sequence[Value], types: Sequence[Type | Opaque]) -> list[Value] | None:
        if all(x.data is not None for x in inputs):
            return halves.fold(op, inputs, types)
        result = types[0]
        assert isinstance(result, Type)
        if dims.static(dims.product(result.shape)) > _MOST_DIMS:
            return None
        known = [contents(x) for x in inputs]
        if not isinstance(op, Indexed | Reduce) or any(data is None for data in known):
            return None
        if not all(dtype in (I64, I32, BOOL) for dtype in (result.dtype, *(x.dtype for x in inputs))):
            return None
        arrays = [
            data if data.dtype == object else data.astype(I64).astype(object) for data in known if data is not None
        ]
        items = op.evaluate_dims(*arrays)
        return None if items is None else [self.sizes(items, result.dtype)]

    def constant(self, data: object, dtype: DType | None = None) -> Value:
        with np.errstate(over="ignore"):
            return constant(astype(data, dtype) if dtype == BF16 else np.asarray(data, dtype))

    def value(self, operand: Operand, dtype: DType) -> Value:
        """Makes a scalar of this type from a number or a dim. A value stays as it is."""
        if isinstance(operand, Expr):
            return self.cast(self.sizes(operand), dtype)
        if isinstance(operand, Value):
            return operand
        return self.cast(self.constant(operand, F32 if dtype in (F16, BF16) else dtype), dtype)

    # Dims

    def sizes(self, items: Dim | Sequence[Dim] | Array, dtype: DType = I64) -> Value:
        """A tensor of dims."""
        array = np.asarray(items, object)
        if dims.is_static(*array.flat):
            wrapped = [(int(item) + (1 << 63)) % (1 << 64) - (1 << 63) for item in array.flat]
            return constant(astype(np.array(wrapped, I64), dtype).reshape(array.shape))
        for item in array.flat if dtype == I32 else ():
            self.require(dims.minimum((1 << 31) - 1 - item, item + (1 << 31)), "the size ", item, " must fit int32")
        return self.emit(Sizes(tuple(array.flat), array.shape, dtype))

    def dims(self, x: Value, low: int = -dims.LONGEST, high: int = dims.LONGEST) -> list[Dim]:
        """The elements of a small integer tensor, which become new symbols if they depend on data.

        `low` and `high` are a promise about such elements: unless it holds, kernels may leave their buffers.
        """
        if (known := contents(x)) is not None:
            return [item if isinstance(item, Expr) else int(item) for item in known.flat]
        if x not in self._bound:
            name = self.origin[0] if self.origin else "size"
            count = dims.static(x.size)
            symbols = tuple(Symbol(name if count == 1 else f"{name}[{i}]", low, high) for i in range(count))
            self.emit_all(Bind(symbols), self.cast(x, I64))
            self._bound[x] = [symbol.dim for symbol in symbols]
        return list(self._bound[x])

    def shallow(self, x: Value) -> Value:
        """`x` with a new symbol for each length that is nested so deeply that work on it could exhaust the stack."""
        if not (deep := [length for length in dict.fromkeys(x.shape) if dims.depth(length) > _DEEPEST]):
            return x
        symbols = {n: Symbol("size", 0, min(dims.bounds(n)[1], dims.LONGEST), typical=dims.typical(n)) for n in deep}
        self.emit_all(Bind(tuple(symbols.values())), self.sizes(deep))
        shape = tuple(symbols[length].dim if length in symbols else length for length in x.shape)
        return self.emit(Slice((0,) * x.rank, (1,) * x.rank, shape), x)

    def require(self, test: Dim, *message: str | Dim, code: str = Require.code) -> None:
        """Guards what follows by `test >= 0`. Raises `ShapeError` if that can never hold."""
        test = test // (math.gcd(*(c for term, c in dims.terms_of(test).items() if term)) or 1)
        if dims.at_most(0, test) or test in self._required:
            return
        if dims.at_most(test, -1):
            raise ShapeError("".join(map(str, message)))
        self._required.add(test)
        self.emit_all(Require(test, message, code))

    def checked(self, x: Value, holds: Value, *message: str | Dim | None) -> Value:
        """Gives `x`, whose reader fails where `holds` is false. None in `message` shows that element."""
        if holds.data is not None and holds.data.all():
            return x
        return self.emit(Checked(message), x, self.expand(holds, x.shape))

    def length(self, dim: Dim, what: str = "a length") -> Dim:
        """Guards that `dim` is not negative, and gives it in a form that shows so."""
        self.require(dim, f"{what} must not be negative, but is ", dim)
        return dims.maximum(dim, 0)

    def same(self, a: Dim, b: Dim, what: str = "two lengths") -> Dim:
        """Guards that two dims are equal, and gives the simpler one."""
        if a == b:
            return a
        self.require(dims.equality(a, b), f"{what} must be equal, but are ", a, " and ", b)
        return min(a, b, key=_complexity)

    def fit(self, x: Value, shape: Sequence[Dim], what: str = "two lengths") -> Value:
        """Gives `x` the lengths of `shape`, under guards that they equal its own."""
        if x.rank != len(shape):
            raise ShapeError(f"the shape must be {list(shape)}, but is {list(x.shape)}")
        for have, want in zip(x.shape, shape, strict=True):
            self.same(have, want, what)
        return x if x.shape == tuple(shape) else self.emit(Slice((0,) * x.rank, (1,) * x.rank, tuple(shape)), x)

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise ShapeError(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    # Broadcasting

    def broadcast_shape(self, *shapes: Sequence[Dim]) -> Shape:
        rank = max(map(len, shapes))
        axes = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
        try:
            return tuple(functools.reduce(self._broadcast_length, lengths) for lengths in axes)
        except ShapeError:
            raise ShapeError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast") from None

    def _broadcast_length(self, a: Dim, b: Dim) -> Dim:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        if not _may_stretch(a, b) and not _may_stretch(b, a):
            return self.same(a, b, "lengths that broadcast")
        either = dims.maximum(dims.equality(a, b), dims.equality(a, 1), dims.equality(b, 1))
        self.require(either, "lengths that broadcast must be equal or 1, but are ", a, " and ", b)
        return a if not _may_stretch(a, b) else b if not _may_stretch(b, a) else dims.broadcast(a, b)

    def broadcastable(self, x: Value, shape: Sequence[Dim]) -> Value:
        """`x` with each length either the number 1 or as in `shape`, to which it is guarded to broadcast."""
        if x.rank > len(shape):
            raise ShapeError(f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
        pairs = list(zip(x.shape, shape[len(shape) - x.rank :], strict=True))
        stretches = [have != want and _may_stretch(have, want) for have, want in pairs]
        for (have, want), stretch in zip(pairs, stretches, strict=True):
            if stretch:
                test = dims.maximum(dims.equality(have, want), dims.equality(have, 1))
                self.require(test, "a length that broadcasts to ", want, " must be that or 1, but is ", have)
        kept = [have if stretch else want for (have, want), stretch in zip(pairs, stretches, strict=True)]
        x = self.fit(x, kept, "lengths that broadcast")
        wanted = tuple(1 if have == 1 else want for have, want in pairs)
        return x if x.shape == wanted else self.emit(Expand(wanted), x)

    def aligned(self, *operands: Value) -> list[Value]:
        """The operands, made to broadcast as core operators demand."""
        if len({x.shape for x in operands} - {()}) < 2:
            return list(operands)
        shape = self.broadcast_shape(*(x.shape for x in operands))
        return [self.broadcastable(x, shape) for x in operands]

    def expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        """`numpy.broadcast_to`."""
        x = self.broadcastable(x, shape)
        return x if x.shape == tuple(shape) else self.emit(Expand(tuple(shape)), x)

    def full(self, shape: Sequence[Dim], fill: Operand, dtype: DType) -> Value:
        return self.expand(self.value(fill, dtype), shape)

    # Elementwise

    def map(self, function: str, *operands: Operand) -> Value:
        """One of `elementwise.FUNCTIONS`. Numbers and dims take the type of the values among the operands."""
        dtype = next((x.dtype for x in operands if isinstance(x, Value)), I64)
        values = self.aligned(*(self.value(x, dtype) for x in operands))
        return self.emit(Map(function, BOOL if FUNCTIONS[function].test else dtype), *values)

    def add(self, a: Operand, b: Operand) -> Value:
        return self.map("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.map("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.map("mul", a, b)

    def div(self, a: Operand, b: Operand) -> Value:
        return self.map("div", a, b)

    def less(self, a: Operand, b: Operand) -> Value:
        return self.map("less", a, b)

    def equal(self, a: Operand, b: Operand) -> Value:
        return self.map("equal", a, b)

    def clip(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.map("min", self.map("max", x, low), high)

    def where(self, test: Value, a: Operand, b: Operand) -> Value:
        dtype = next((x.dtype for x in (a, b) if isinstance(x, Value)), I64)
        return self.emit(Map("where", dtype), *self.aligned(test, self.value(a, dtype), self.value(b, dtype)))

    def cast(self, x: Value, dtype: DType) -> Value:
        """Converts between types that are `is_arithmetic`."""
        return x if x.dtype == dtype else self.emit(Map("cast", dtype), x)

    def explicit_cast(self, x: Value, dtype: DType) -> Value:
        """A cast that the model asks for. To 16 bits it rounds even where intermediates are kept in float32."""
        return self.emit(Map("cast", dtype, explicit=True), x) if dtype in (F16, BF16) else self.cast(x, dtype)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(Map("bitcast", dtype), x)

    # Movement

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Reshapes, under a guard that the sizes agree. The lengths must not be negative."""
        if (size := dims.product(shape)) != x.size:
            old, new = (_listed(lengths) for lengths in (x.shape, shape))
            self.require(dims.equality(x.size, size), "the shape ", *old, " cannot be reshaped to ", *new)
        return x if x.shape == tuple(shape) else self.emit(Reshape(tuple(shape)), x)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        rank, lengths = x.rank + len(axes), iter(x.shape)
        if len(new := {self.axis(axis, rank) for axis in axes}) < len(axes):
            raise ShapeError(f"the axes {list(axes)} are not distinct")
        return self.reshape(x, [1 if axis in new else next(lengths) for axis in range(rank)])

    def squeeze(self, x: Value, *axes: int) -> Value:
        gone = {self.axis(axis, x.rank) for axis in axes}
        x = self.fit(x, [1 if axis in gone else n for axis, n in enumerate(x.shape)], "a squeezed length and 1")
        return self.reshape(x, [length for axis, length in enumerate(x.shape) if axis not in gone])

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == list(range(x.rank)) else self.emit(Transpose(tuple(order)), x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(self.axis(destination, x.rank), order.pop(self.axis(source, x.rank)))
        return self.transpose(x, order)

    def slice(self, x: Value, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Value:
        """`count` elements along an axis. The caller has proved, or guarded, that they are all there."""
        axis = self.axis(axis, x.rank)
        if (start, count, step) == (0, x.shape[axis], 1):
            return x
        starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
        return self.emit(Slice(starts, steps, replaced(x.shape, axis, count)), x)

    def split(self, x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
        """Splits along an axis, under a guard that the lengths add up. They must not be negative."""
        terms = Counter[Monomial]()
        for length in lengths:
            terms.update(dims.terms_of(length))
        self.same(dims.from_terms(terms), x.shape[self.axis(axis, x.rank)], "the sum of the parts and the whole")
        parts: list[Value] = []
        start: Dim = 0
        for length in lengths:
            if len(dims.terms_of(start)) > _MOST_TERMS:  # or the starts together would grow with the square
                symbol = Symbol("start", 0, dims.LONGEST, typical=dims.typical(start))
                self.emit_all(Bind((symbol,)), self.sizes([start]))
                start = symbol.dim
            parts.append(self.slice(x, axis, start, length))
            start += length
        return parts

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len({x.rank for x in parts}) > 1:
            raise ShapeError(f"the inputs must have one rank, but are {', '.join(str(x.type) for x in parts)}")
        axis, what = self.axis(axis, parts[0].rank), "the lengths of the axes that are not joined"
        shape = [min(lengths, key=_complexity) for lengths in zip(*(x.shape for x in parts), strict=True)]
        parts = [self.fit(x, replaced(shape, axis, x.shape[axis]), what) for x in parts]
        return parts[0] if len(parts) == 1 else self.emit(Concat(axis), *parts)

    def pad(self, x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Operand = 0) -> Value:
        if all(amount == 0 for amount in (*before, *after)):
            return x
        for a, n, b in zip(before, x.shape, after, strict=True):
            self.length(a + n + b, "a padded length")
        return self.emit(Pad(tuple(before), tuple(after)), x, self.value(fill, x.dtype))

    def iota(self, length: Dim, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, ... as int64, along one axis of a tensor whose other lengths are 1."""
        return self.reshape(self.emit(Iota(length)), replaced((1,) * rank, self.axis(axis, rank), length))

    def gather(self, x: Value, indices: Value, axis: int) -> Value:
        return self.emit(Gather(self.axis(axis, x.rank)), x, indices)

    def pick(self, x: Value, *indices: Value) -> Value:
        return self.emit(Pick(), x, *self.aligned(*indices))

    # Sums

    def reduce(self, function: Combiner, x: Value, axes: Sequence[int], *, keep: bool = True) -> Value:
        chosen = tuple(sorted({self.axis(axis, x.rank) for axis in axes}))
        result = self.emit(Reduce(function, chosen), x) if chosen else x
        return result if keep else self.squeeze(result, *chosen)

    def mean(self, x: Value, axes: Sequence[int], *, keep: bool = True) -> Value:
        count = dims.product(x.shape[axis] for axis in {self.axis(axis, x.rank) for axis in axes})
        return self.div(self.reduce("add", x, axes, keep=keep), count)

    def matmul(self, a: Value, b: Value) -> Value:
        """`numpy.matmul`."""
        if not a.rank or not b.rank:
            raise ShapeError(f"a matrix product takes no scalars, but got {a.type} and {b.type}")
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, 1)), -1)
        if a.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, 0), b), -2)
        depth = self.same(a.shape[-1], b.shape[-2], f"the inner lengths of {list(a.shape)} and {list(b.shape)}")
        batch = self.broadcast_shape(a.shape[:-2], b.shape[:-2])
        a, b = self.fit(a, (*a.shape[:-1], depth)), self.fit(b, (*b.shape[:-2], depth, b.shape[-1]))
        return self.emit(MatMul(), *(self.broadcastable(x, (*batch, *x.shape[-2:])) for x in (a, b)))


def _complexity(dim: Dim) -> tuple[int, int]:
    """A sort key for equal dims: fewer functions first, then older symbols. So every use picks the same one."""
    atoms = [atom for monomial in dims.terms_of(dim) for atom in monomial]
    return sum(1 if isinstance(atom, Symbol) else 4 for atom in atoms), max((atom.serial for atom in atoms), default=0)


def _listed(shape: Sequence[Dim]) -> list[str | Dim]:
    return ["[", *[part for length in shape for part in (", ", length)][1:], "]"]


@functools.lru_cache(maxsize=4096)
def _may_stretch(a: Dim, b: Dim) -> bool:
    """Whether `a` may be 1 while `b` is not. False is a proof."""
    low, high = dims.bounds(a)
    if not low <= 1 <= high or b == 1:
        return False
    if len(symbols := dims.symbols_of(a, b)) != 1 or (symbol := next(iter(symbols))).low < 0:
        return True
    tried = 16
    large = Symbol(symbol.name, tried, symbol.high)
    return not dims.at_most(2, dims.substitute(a, {symbol: large.dim})) or any(
        dims.substitute(a, {symbol: n}) == 1 and dims.substitute(b, {symbol: n}) != 1
        for n in range(int(symbol.low), tried)
    )
