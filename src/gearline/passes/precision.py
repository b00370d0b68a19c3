"""What the user has allowed to be computed in lower precision. `lower_precision.py` does it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gearline.graph.core import Graph
from gearline.graph.dims import Shape

PRECISIONS = ("f32", "bf16", "f16", "int8")
WEIGHT_BITS = {"int8": 8, "int4": 4}


class Layer(NamedTuple):
    """A product with constant weights, by what stays the same from one compile to the next."""

    nodes: tuple[str, ...]
    weights: Shape


@dataclass
class Probe:
    """Asks for a model that measures its layers, and is told which those are.

    For "ranges" nothing is lowered, and each layer adds an output: the least and the greatest element that it reads.
    For "switches" each layer adds a bool input, which says whether to lower it.
    """

    kind: Literal["ranges", "switches"]
    graph: Graph | None = None  # the outermost. Only its layers can be reached from outside.
    layers: dict[str, Layer] = field(default_factory=dict)  # by the name of the input or output
    nested: list[Layer] = field(default_factory=list)

    def add(self, layer: Layer) -> str:
        name = f"gearline.{self.kind}.{len(self.layers)}"
        self.layers[name] = layer
        return name


@dataclass(frozen=True)
class Precision:
    products: str = "f32"
    weight_bits: int | None = None
    kept: frozenset[str] = frozenset()  # ONNX nodes
    ranges: Mapping[Layer, tuple[float, float]] = field(default_factory=dict)
    probe: Probe | None = None

    @property
    def lowers(self) -> bool:
        return self.products != "f32" or self.weight_bits is not None
