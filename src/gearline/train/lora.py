"""Low-rank adaptation (arXiv 2106.09685), as a rewrite of an ONNX model.

A frozen layer's result gets the term `scale * x @ A.T @ B.T`. So no gradient is ever computed for its own weight.
A and B have PEFT's names, shapes and first values.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gearline.casting import astype
from gearline.errors import InvalidOption, Unsupported
from gearline.graph.dtypes import F32, F64, Array
from gearline.onnx_io.functions import copied, opsets_of
from gearline.onnx_io.order import defined_in, node_name, reads, unused_name
from gearline.onnx_io.source import Source
from gearline.train.protos import attribute_of, editable_copy, is_a
from gearline.validation import checked_count, checked_real, nearest

_RATIO_IS_INPUT = 12  # the opset from which Dropout takes it so

Layout = Literal["out, in", "in, out", "kernel"]  # of a layer's weight


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """Which layers get adapters, and how large those are.

    Attributes:
        targets: Names of layers: whole ones, their ends after a dot, such as "query", or shell patterns.
        rank: The length of the axis between the two factors.
        alpha: The adapter's result is multiplied by `alpha / rank`.
        dropout: The share of the adapter's inputs that training drops.
    """

    targets: Sequence[str]
    rank: int = 8
    alpha: float = 8
    dropout: float = 0.0

    def __post_init__(self) -> None:
        targets = self.targets
        if not (isinstance(targets, list | tuple | set) and targets and all(isinstance(x, str) for x in targets)):
            raise InvalidOption(f"targets must be a list of layers' names, not {targets!r}.", option="targets")
        checked_count("rank", self.rank)
        checked_real("alpha", self.alpha, positive=True)
        checked_real("dropout", self.dropout, below=1)


def targeted(lora: LoRA, layers: Collection[str]) -> list[str]:
    """Those of the layers that the targets match. A target that matches none is refused."""

    def matches(layer: str, target: str) -> bool:
        return f".{layer}".endswith(f".{target}") or fnmatchcase(layer, target)

    for target in lora.targets:
        if not any(matches(layer, target) for layer in layers):
            near = nearest(target, dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
            message = f"The LoRA target {target!r} matches no linear or convolutional layer that the model uses."
            raise InvalidOption(f"{message} The nearest are: {near}.", option="targets", given=target, nearest=near)
    return [layer for layer in layers if any(matches(layer, target) for target in lora.targets)]


def factor_names(layer: str) -> tuple[str, str]:
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


class Uses:
    """Finds the products and convolutions that apply a weight."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in reads(node):
                self._readers[name].append(node)

    def of(self, weight: str, *, turned: bool = False) -> list[tuple[onnx.NodeProto, Layout | None]]:
        """Each node that reads the weight's elements. The layout is None if it is no layer that can be adapted."""
        found: list[tuple[onnx.NodeProto, Layout | None]] = []
        for node in self._readers[weight]:
            applied = list(node.input).count(weight) == 1 and node.input[1:2] == [weight]
            if is_a(node, "Transpose") and attribute_of(node, "perm", [1, 0]) == [1, 0]:
                found += self.of(node.output[0], turned=not turned)
            elif applied and is_a(node, "MatMul", "Gemm") and not attribute_of(node, "transA", 0):
                found.append((node, "out, in" if turned != bool(attribute_of(node, "transB", 0)) else "in, out"))
            elif applied and is_a(node, "Conv") and attribute_of(node, "group", 1) == 1:
                found.append((node, "kernel"))
            elif not (is_a(node, "Shape", "Size") or (applied and is_a(node, "CastLike"))):
                found.append((node, None))
        return found


@dataclass(frozen=True)
class _Adapter:
    weight: str
    base: Array
    layout: Layout
    factors: tuple[Array, Array]


class Adapters:
    """The adapters of one model. `layers` has the name of each target's weight."""

    def __init__(self, lora: LoRA, source: Source, layers: Mapping[str, str], seed: int) -> None:
        self.lora, self._scale = lora, lora.alpha / lora.rank
        graph, rng = source.model.graph, np.random.default_rng(seed)
        uses, tensors = Uses(graph), {x.name: x for x in graph.initializer}
        self._adapters: dict[str, _Adapter] = {}
        for layer, weight in layers.items():
            base, layout = source.array(tensors[weight]), _layout(layer, uses.of(weight))
            outputs, *inputs = base.shape[::-1] if layout == "in, out" else base.shape
            dtype, bound = F64 if base.dtype == F64 else F32, 1 / math.sqrt(math.prod(inputs))
            down = rng.uniform(-bound, bound, (lora.rank, *inputs)).astype(dtype)
            up = np.zeros((outputs, lora.rank, *[1] * (len(inputs) - 1)), dtype)
            self._adapters[layer] = _Adapter(weight, base, layout, (down, up))

    @property
    def layers(self) -> list[str]:
        return list(self._adapters)

    @property
    def names(self) -> set[str]:
        """Those of all factors."""
        return {name for layer in self._adapters for name in factor_names(layer)}

    def added_to(self, source: Source) -> Source:
        """A copy of a form of the model, in which the targets have their adapters."""
        source = editable_copy(source)
        graph, opset = source.model.graph, opsets_of(source.model)[""]
        uses, taken, replacements = Uses(graph), defined_in(graph), dict[str, list[onnx.NodeProto]]()
        for layer, adapter in self._adapters.items():
            names = (*factor_names(layer), f"{layer}.lora_scale")
            if not taken.isdisjoint(names):
                raise Unsupported(f"The layer {layer!r} has an adapter already.", option="targets")
            values = (*adapter.factors, np.array(self._scale, adapter.factors[0].dtype))
            graph.initializer.extend(map(numpy_helper.from_array, values, names))
            if found := uses.of(adapter.weight):
                _layout(layer, found)
            for node, _ in found:
                replacements[node.output[0]] = self._adapted(node, adapter, names, taken, opset)
        nodes = [new for node in graph.node for new in replacements.get(node.output[0]) or [copied(node)]]
        del graph.node[:]
        graph.node.extend(nodes)
        return source

    def _adapted(
        self, node: onnx.NodeProto, adapter: _Adapter, names: Sequence[str], taken: set[str], opset: int
    ) -> list[onnx.NodeProto]:
        """The nodes that compute a layer with its adapter."""
        (down, up, scale), nodes, dtype = names, [base := copied(node)], adapter.factors[0].dtype

        def add(op_type: str, *inputs: str, **attributes: Any) -> str:
            name = unused_name(f"{node_name(node)}/lora/{op_type}", taken)
            nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
            return name

        def cast(x: str, to: np.dtype[Any]) -> str:
            return x if adapter.base.dtype == dtype else add("Cast", x, to=helper.np_dtype_to_tensor_dtype(to))

        x = cast(node.input[0], dtype)
        if (ratio := float(self.lora.dropout)) and opset < _RATIO_IS_INPUT:
            x = add("Dropout", x, ratio=ratio)
        elif ratio:
            x = add("Dropout", x, add("Constant", value_float=ratio))
        if adapter.layout == "kernel":
            x = add("Conv", x, down)
            nodes[-1].attribute.extend(node.attribute)
            x = add("Conv", add("Mul", x, scale), up)
        else:
            x = add("Mul", add("MatMul", x, add("Transpose", down, perm=[1, 0])), scale)
            x = add("MatMul", x, add("Transpose", up, perm=[1, 0]))
        base.name, base.output[0] = node_name(node), unused_name(f"{node.output[0]} (base)", taken)
        add("Add", base.output[0], cast(x, adapter.base.dtype))
        nodes[-1].output[0] = node.output[0]
        return nodes

    def factors(self, layer: str, variables: Mapping[str, Array]) -> list[Array]:
        """A layer's A and B. One on which the loss does not depend still has its first values."""
        firsts = self._adapters[layer].factors
        return [variables.get(name, first) for name, first in zip(factor_names(layer), firsts, strict=True)]

    def merged(self, layer: str, variables: Mapping[str, Array]) -> tuple[str, Array]:
        """The name of a layer's weight, and its original values with the adapter's added."""
        adapter, (down, up) = self._adapters[layer], self.factors(layer, variables)
        change = np.tensordot(up.reshape(up.shape[:2]) * up.dtype.type(self._scale), down, 1)
        total = astype(adapter.base, change.dtype) + (change.T if adapter.layout == "in, out" else change)
        return adapter.weight, astype(total, adapter.base.dtype)

    def is_transposed(self, layer: str) -> bool:
        return self._adapters[layer].layout == "in, out"


def _layout(layer: str, uses: Sequence[tuple[onnx.NodeProto, Layout | None]]) -> Layout:
    first = uses[0][1]
    for node, layout in uses:
        if layout is None or layout != first or attribute_of(node, "alpha", 1) != 1:
            raise Unsupported(
                f"The LoRA target {layer!r} has a weight that the {node.op_type} node {node_name(node)!r} reads in "
                "another way, as when a head is tied to an embedding. Its adapter could not be merged: leave it out.",
                option="targets",
            )
    assert first
    return first
