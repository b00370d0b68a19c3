"""The table of converters, and what a converter may ask about its node.

A converter takes a `Context`, the node's inputs by position (None for one left out) and its attributes by keyword.
Where a later opset made an input of an attribute, one parameter receives either, and `Context` reads both.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx

from gearline.graph import dims
from gearline.graph.core import Graph, ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import Array, DType
from gearline.onnx_io.attributes import check_choice
from gearline.ops.build import GraphBuilder
from gearline.ops.symbols import Require, contents

Ints: TypeAlias = "Value | Sequence[int]"
Converter: TypeAlias = Callable[..., "Value | Sequence[Value | None]"]
ConverterT = TypeVar("ConverterT", bound=Converter)

CONVERTERS: dict[tuple[str, str], Converter] = {}
RECEIVERS: dict[Converter, Sequence[Callable[..., Any]]] = {}


def converts(*op_types: str, domain: str = "") -> Callable[[ConverterT], ConverterT]:
    def register(converter: ConverterT) -> ConverterT:
        CONVERTERS.update({(domain, op_type): converter for op_type in op_types})
        return converter

    return register


def passes_on(*receivers: Callable[..., Any]) -> Callable[[ConverterT], ConverterT]:
    """Names the functions whose keywords are a converter's `**attributes`, for an operator without a schema in ONNX."""

    def register(converter: ConverterT) -> ConverterT:
        RECEIVERS[converter] = receivers
        return converter

    return register


@dataclass
class NeedsValue(Exception):
    """The shape of the graph itself depends on the elements of this value, which are not known yet."""

    value: Value


@dataclass
class NotNative(Exception):
    """This use of the operator cannot be written in core operators."""

    reason: str


@dataclass
class LoopMemo:
    """What earlier conversions of a loop have found out about it, and about the loops in its body."""

    changing: dict[tuple[int, int], int] = field(default_factory=dict)  # a group for each (carried value, axis)
    inner: dict[tuple[tuple[str, ...], int], LoopMemo] = field(default_factory=dict)
    met: Counter[tuple[str, ...]] = field(default_factory=Counter)  # in the present conversion, as names may repeat

    def next_inner(self, origin: tuple[str, ...]) -> LoopMemo:
        self.met[origin] += 1
        return self.inner.setdefault((origin, self.met[origin]), LoopMemo())


class Context(GraphBuilder):
    """A graph builder that knows which ONNX node it is converting."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.op_type = ""
        self.opset = 0  # the version of the node's domain
        self.wanted: tuple[bool, ...] = ()  # for each output of the node, whether it has a name
        self.rounds: tuple[Dim, ...] = ()  # the index of each loop around this graph
        self.strict_concat = False  # whether even the empty parts of a Concat must fit the others
        self.memo = LoopMemo()  # of the innermost of those
        self._random_nodes = itertools.count()

    def random_key(self) -> tuple[Dim, ...]:
        """Numbers that differ for each call, and for each round of the loops around it. Mix them with `RUN_SEED`."""
        return next(self._random_nodes), *self.rounds

    def child(self, graph: Graph) -> Context:
        """A builder for a subgraph. It may rely on the guards and symbols so far, and keeps its own to itself."""
        inner = copy.copy(self)
        inner.graph, inner._required, inner._bound = graph, set(self._required), dict(self._bound)
        return inner

    def assume(self, test: Dim) -> None:
        """Notes that `test >= 0` wherever this graph runs."""
        self._required.add(test)

    def proves(self, test: Dim) -> bool:
        """Whether `test >= 0` is known, by itself or by a guard."""
        return dims.at_most(0, test) or test in self._required

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises, takes back the nodes that it added, and forgets their guards and symbols."""
        start, bound = len(self.graph.nodes), len(self._bound)
        try:
            yield
        except Exception:
            undone = [node.op for node in self.graph.nodes[start:]]
            del self.graph.nodes[start:]
            self._required.difference_update(op.test for op in undone if isinstance(op, Require))
            while len(self._bound) > bound:
                self._bound.popitem()
            raise

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def known(self, x: Value | Sequence[float] | float) -> Array:
        """The elements of an input or attribute that must be known at compile time."""
        if isinstance(x, Value) and x.data is None:
            if x.size == 0:
                return np.zeros(0, x.dtype)
            raise NeedsValue(x)
        return np.asarray(x.data if isinstance(x, Value) else x)

    def ints(self, x: Ints) -> list[int]:
        return [int(item) for item in self.known(x).flat]

    def lengths(self, x: Ints) -> list[Dim]:
        """Integers that may be symbolic or depend on data, as long as their number is known."""
        if not isinstance(x, Value):
            return list(x)
        if contents(x) is None and not dims.is_static(*x.shape):
            raise NeedsValue(x)
        return self.dims(x)

    def scalar(self, x: Value) -> Value:
        """Files often give a scalar input the shape [1]."""
        return self.reshape(x, ())

    def dtype(self, code: int) -> DType:
        """The type for one of ONNX's type numbers."""
        try:
            return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
        except KeyError:
            raise ShapeError(f"{code} is not one of ONNX's element types") from None

    def choice(self, name: str, value: Any, *allowed: Any) -> None:
        """Checks an attribute."""
        check_choice(name, value, *allowed)
