"""Works out what must be known before a node can be compiled."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dims import Expr, Symbol
from gearline.graph.dtypes import is_integer
from gearline.onnx_io.boundary import lacks_rank
from gearline.ops.symbols import contents


@dataclass
class Demand:
    """What a deferred part is compiled for, besides the ranks of its inputs."""

    values: set[Value] = field(default_factory=set)
    shapes: set[Value] = field(default_factory=set)

    def __str__(self) -> str:
        parts = [f"the value of {name!r}" for name in sorted(x.name for x in self.values)]
        parts += [f"the shape of {name!r}" for name in sorted(x.name for x in self.shapes - self.values)]
        return " and ".join(parts) or "the ranks of its inputs"


def demand_for(needed: Value, given: Collection[Value], *, has_subgraphs: bool) -> Demand | None:
    """Traces a value that a converter needs back to those that its node is `given`. None if knowing them cannot help.

    A demand is never for what is known already, so a node is deferred only a few times before it is settled.
    """
    unknown = [x for x in given if x.data is None]
    if any(map(lacks_rank, unknown)):
        return Demand()
    demand, symbols = Demand(), set[Symbol]()
    pending, seen = [needed], {needed}
    while pending:
        if (x := pending.pop()).data is not None:
            continue
        if x.opaque or (x.producer is None and x not in given):  # the second: carried round a loop
            return None
        if x in given:
            demand.values.add(x)
        elif x.producer is not None:
            known = contents(x)
            symbols |= dims.symbols_of(*x.shape, *(() if known is None else known.flat))
            pending += [source for source in x.producer.inputs if source not in seen]
            seen.update(x.producer.inputs)

    tensors, found = [x for x in unknown if not x.opaque], set[Symbol]()
    for x in tensors:
        known = contents(x)
        if used := symbols & dims.symbols_of(*x.shape):
            demand.shapes.add(x)
        elif known is not None and (used := symbols & dims.symbols_of(*(n for n in known.flat if isinstance(n, Expr)))):
            demand.values.add(x)
        found |= used
    if symbols - found:  # they were bound to elements of integer inputs, unless they count the rounds of a loop
        if has_subgraphs:
            return None
        demand.values.update(x for x in tensors if is_integer(x.dtype))
    return demand if demand.values or demand.shapes else None
