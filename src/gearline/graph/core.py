"""Values, nodes and graphs.

A graph is a list of nodes in an order in which they can run. Passes keep that order, because it also says which
guards have passed and which symbols are bound when a node runs.
"""

from __future__ import annotations

import builtins
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from gearline.errors import InvalidModel
from gearline.graph.dims import Dim, Expr, Shape, Symbol, product, substitute
from gearline.graph.dtypes import Array, DType

MAX_RANK = 32


class ShapeError(InvalidModel):
    """A shape or type rule is broken. The importer adds the node's name."""


@dataclass(frozen=True, slots=True)
class Type:
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


@dataclass(frozen=True, slots=True)
class Opaque:
    """The type of a value that only Python can hold: a sequence, map or optional, strings, or an unknown rank."""

    onnx_type: bytes  # a serialised TypeProto
    text: str
    dtype: DType | None = None  # for tensors
    shape: Shape | None = None

    def __str__(self) -> str:
        return self.text


class SourceNode(NamedTuple):
    """A node of the ONNX model, with the names of its tensors."""

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Alias(NamedTuple):
    """Says that a value holds a tensor of the ONNX model, once `moves` are applied. An input has no `layer`."""

    name: str
    layer: SourceNode | None
    moves: tuple[Op, ...] = ()


@dataclass(eq=False, slots=True)
class Value:
    """An edge of the graph: a constant if it has `data`, the result of its `producer`, or else an input."""

    type: Type | Opaque
    name: str = ""
    data: Array | None = None
    producer: Node | None = None
    holds: list[Alias] = field(default_factory=list)  # for diagnostics; see `passes/lineage.py`
    unrounded: Array | None = None  # the float32 result that a 16-bit constant stands for; see `ops/halves.py`

    @property
    def opaque(self) -> bool:
        return isinstance(self.type, Opaque)

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def tensor(self) -> Type:
        assert isinstance(self.type, Type), f"{self!r} is not a plain tensor"
        return self.type

    def made_by(self, kind: builtins.type[OpT]) -> tuple[OpT, list[Value]] | None:
        """The operator and the inputs of the producer, if its operator is of this kind."""
        node = self.producer
        return (node.op, node.inputs) if node is not None and isinstance(node.op, kind) else None

    def __repr__(self) -> str:
        return f"{self.name or '?'}: {self.type}"


def constant(data: Array, name: str = "") -> Value:
    return Value(Type(data.dtype, data.shape), name, data)


@dataclass(frozen=True)
class Op:
    """A core operator with its attributes. Equal operators on equal inputs give equal results."""

    # An operator that is not pure is never folded or merged with its twin. One with effects stays even when unused.
    pure: ClassVar[bool] = True
    effects: ClassVar[bool] = False

    def infer(self, *inputs: Any) -> Sequence[Type | Opaque]:
        """The outputs' types for these input values, or a `ShapeError`."""
        raise NotImplementedError

    def evaluate(self, *inputs: Any) -> Sequence[Array]:
        """Computes the outputs with NumPy. The operator must have no symbols left in it."""
        raise NotImplementedError

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return ()

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def at(self, values: Mapping[Symbol, Dim]) -> Self:
        """This operator with the symbols in its attributes replaced."""

        def resolve(attribute: Any) -> Any:
            if isinstance(attribute, Expr):
                return substitute(attribute, values)
            if isinstance(attribute, Op):
                return attribute.at(values)
            return tuple(map(resolve, attribute)) if isinstance(attribute, tuple) else attribute

        return dataclasses.replace(self, **{name: resolve(value) for name, value in vars(self).items()})

    def expressions(self) -> Iterator[Expr]:
        """The symbolic dims among its attributes."""
        pending = list(vars(self).values())
        while pending:
            if isinstance(attribute := pending.pop(), Expr):
                yield attribute
            elif isinstance(attribute, Op | tuple):
                pending += vars(attribute).values() if isinstance(attribute, Op) else attribute

    @property
    def is_static(self) -> bool:
        return next(self.expressions(), None) is None


OpT = TypeVar("OpT", bound=Op)


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: list[Value]
    outputs: list[Value]
    origin: tuple[str, ...]  # the names of the ONNX nodes it stands for

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. A subgraph reads only its inputs, constants and bound symbols."""

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def uses(self) -> Counter[Value]:
        """How often each value is read, counting the graph's outputs."""
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs])

    def readers(self) -> defaultdict[Value, list[Node]]:
        """The nodes that read each value, in order, and once for each time that they do."""
        readers = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                readers[value].append(node)
        return readers

    def replace(self, values: Mapping[Value, Value]) -> None:
        """Makes all nodes and outputs that read a key of `values` read its value."""
        for node in self.nodes:
            node.inputs = [values.get(x, x) for x in node.inputs]
        self.outputs = [values.get(x, x) for x in self.outputs]

    def walk(self) -> Iterator[Graph]:
        """All subgraphs, inner ones first, and then this graph."""
        for node in self.nodes:
            for subgraph in node.op.subgraphs:
                yield from subgraph.walk()
        yield self


@contextmanager
def hastened(graph: Graph) -> Iterator[None]:
    """Moves each node that the block adds to just after the last node that it reads. None may need a guard."""
    start = len(graph.nodes)
    yield
    times = {node: time for time, node in enumerate(graph.nodes[:start])}
    for node in graph.nodes[start:]:
        times[node] = max((times[x.producer] for x in node.inputs if x.producer), default=start)
    graph.nodes.sort(key=times.__getitem__)
