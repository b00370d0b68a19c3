"""What the user has allowed to be computed in lower precision. `lower_precision.py` does it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gearline.graph.core import Graph
from gearline.graph.dims import Shape
from gearline.graph.dtypes import Array
from gearline.passes.rounding import Coded, digest

PRECISIONS = ("f32", "bf16", "f16", "int8")
WEIGHT_BITS = {"int8": 8, "int4": 4}


class Layer(NamedTuple):
    """A product with constant weights, or a look-up in a table, by what stays the same from one compile to the next."""

    nodes: tuple[str, ...]
    weights: Shape


@dataclass
class Probe:
    """Asks for a model that measures its layers, and is told which those are.

    For "inputs" nothing is lowered, and each layer adds an output: the rows that it reads if its weights are to be
    rounded in blocks, and else their least and greatest element.
    For "switches" each layer adds a bool input, which says whether to lower it.
    """

    kind: Literal["inputs", "switches"]
    graph: Graph | None = None  # the outermost. Only its layers can be reached from outside.
    layers: dict[str, Layer] = field(default_factory=dict)  # by the name of the input or output
    nested: list[Layer] = field(default_factory=list)  # those that add nothing
    matrices: dict[str, Array] = field(default_factory=dict)  # the weights that are to be in blocks, by their digest
    digests: dict[str, str] = field(default_factory=dict)  # of those weights, by the name of the input or output

    def add(self, layer: Layer, matrix: Array | None = None) -> str:
        name = f"gearline.{self.kind}.{len(self.layers)}"
        self.layers[name] = layer
        if matrix is not None:
            self.digests[name] = digest(matrix)
            self.matrices.setdefault(self.digests[name], matrix)
        return name


@dataclass(frozen=True)
class Precision:
    products: str = "f32"
    weight_bits: int | None = None
    kept: frozenset[str] = frozenset()  # ONNX nodes
    ranges: Mapping[Layer, tuple[float, float]] = field(default_factory=dict)
    coded: Mapping[str, Coded] = field(default_factory=dict)  # weights as calibration has rounded them, by digest
    probe: Probe | None = None

    @property
    def lowers(self) -> bool:
        return self.products != "f32" or self.weight_bits is not None

    @property
    def rounds_rows(self) -> bool:
        """Whether the rows that meet weights in blocks are rounded to int8."""
        return self.products == "int8" and self.weight_bits is not None
