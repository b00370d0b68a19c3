"""Tells the weights from a model's other constants, which ONNX does not, by the way in which each is used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx

from gearline.errors import InvalidOption, Unsupported
from gearline.graph.dtypes import F32, F64, Array, is_float
from gearline.onnx_io.order import domain_of, node_name, subgraphs, walk
from gearline.onnx_io.source import Source
from gearline.train.protos import STATISTICS, is_a
from gearline.validation import unknown_in_option

# Operators that hand on the elements of their first input. The others only say where they go.
_MOVES = {"Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"}
_MOVES |= {"Transpose", "Unsqueeze"}
_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_LAYERS = _PRODUCTS | {"BatchNormalization", "Concat", "GRU", "Gather", "GroupNormalization", "InstanceNormalization"}
_LAYERS |= {"LSTM", "LayerNormalization", "PRelu", "RMSNormalization", "RNN"}
_MASKED = -1e4  # what masks add, at most

Readers = Mapping[str, Sequence[str]]


def choose_weights(source: Source, trainable: Sequence[str] | None, frozen: Sequence[str]) -> tuple[set[str], set[str]]:
    """The initializers to train, and those that the user has frozen."""
    graph = source.model.graph
    arrays = {x.name: array for x in graph.initializer if is_float((array := source.array(x)).dtype) and array.size}
    readers: defaultdict[str, list[str]] = defaultdict(list)
    found, statistics = set[str](), set[str]()
    for name, node, is_weight in _uses(graph, arrays):
        readers[name].append(node_name(node))
        if is_weight:
            found.add(name)
    for node in walk(graph.node):
        if is_a(node, "BatchNormalization"):
            statistics.update(name for position, name in enumerate(node.input) if position in STATISTICS)
    held = matching("frozen", frozen, arrays, readers)
    if trainable is not None:
        wanted = matching("trainable", trainable, arrays, readers)
        found = (found & wanted) | (wanted & set(trainable))  # only its exact name makes a weight of another constant
        held |= statistics - wanted
    found -= held | statistics
    if narrow := [name for name, x in arrays.items() if name in found and x.dtype not in (F32, F64)]:
        raise Unsupported(
            f"Only float32 and float64 weights can be trained, since narrower ones lose small updates. The model has "
            f"{narrow[0]!r}, which is {arrays[narrow[0]].dtype}. Use a float32 file, or freeze such weights."
        )
    return found, held


def matching(option: str, patterns: object, names: Collection[str], readers: Readers) -> set[str]:
    """The constants that these patterns match, by their own names or those of the nodes that use them."""
    if not isinstance(patterns, list | tuple | set | frozenset) or not all(isinstance(x, str) for x in patterns):
        raise InvalidOption(f"{option} must be a list of names or patterns, not {patterns!r}.")
    chosen = set()
    for pattern in patterns:
        matches = {
            name
            for name in names
            if any(text == pattern or fnmatchcase(text, pattern) for text in (name, *readers.get(name, ())))
        }
        if not matches:
            raise unknown_in_option(option, pattern, names)
        chosen |= matches
    return chosen


def _uses(graph: onnx.GraphProto, arrays: Mapping[str, Array]) -> Iterator[tuple[str, onnx.NodeProto, bool]]:
    """Each place where a constant, or something made of constants, meets data, and whether it does so as a weight."""
    made_of: dict[str, Sequence[str]] = {x.name: [x.name] * (x.name in arrays) for x in graph.initializer}
    raw = {x.name for x in graph.input}  # data that has at most been moved, shifted and scaled
    products = set[str]()
    for node in walk(graph.node):
        op = node.op_type if domain_of(node) == "" else None
        operands = [name for name in node.input[: 1 if op in _MOVES else None] if name]
        data = [name for name in operands if name not in made_of]
        constants = list(dict.fromkeys(name for operand in operands for name in made_of.get(operand, ())))
        if not data and not any(subgraphs(node)):
            made_of.update(dict.fromkeys(node.output, constants))
            continue
        on_raw = raw.issuperset(data)
        for name in constants:
            yield name, node, _acts_as_weight(op, arrays[name], on_raw, not products.isdisjoint(data))
        if on_raw and (op in _MOVES or op in ("Add", "Div", "Mul", "Sub")):
            raw.update(node.output)
        if op in _PRODUCTS:
            products.update(node.output)


def _acts_as_weight(op: str | None, x: Array, on_raw: bool, on_product: bool) -> bool:
    """Whether an operator uses a constant as a weight. `op` is None for another domain's, likely a fused layer."""
    if not x.ndim or (op not in _PRODUCTS and op != "Gather" and _is_mask(x)):
        return False
    if op not in ("Add", "Mul"):
        return op is None or op in _LAYERS
    if x.size == 1:  # a scale or an epsilon, unless it is the bias of a layer with one output
        return op == "Add" and on_product
    if x.size in x.shape:  # a bias or a norm's scale, unless it standardises the input
        return not on_raw
    return op == "Add"  # positions are added; tables of factors, such as rotations, are fixed


def _is_mask(x: Array) -> bool:
    return bool(not np.isfinite(x).all() or x.min() <= _MASKED or (x.ndim > 1 and np.array_equal(np.unique(x), [0, 1])))
