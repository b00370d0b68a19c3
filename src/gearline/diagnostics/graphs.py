"""Writes the graph after each pass, as text and as ONNX."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnx import helper

from gearline.graph.core import Graph, Op, Value
from gearline.graph.listeners import Listener, listening
from gearline.ops.elementwise import Map
from gearline.system.writing import made_folder, saving

_DOMAIN = "gearline"
_SMALL = 16  # elements of a constant that is shown in full
_LONGEST_ATTRIBUTE = 300


@contextmanager
def pass_dumps(folder: str | os.PathLike[str]) -> Iterator[list[Path]]:
    """Writes `NN-pass.txt` and `NN-pass.onnx` for the compiles inside the block, and gives a list of the paths.

    The ONNX files are for viewers such as Netron. They hold Gearline's core operators and no large constants.
    """
    with listening(writer := _Writer(made_folder(folder))):
        yield writer.paths


class _Writer(Listener):
    def __init__(self, folder: Path) -> None:
        self.paths: list[Path] = []
        self._folder, self._numbers = folder, itertools.count()

    def passed(self, name: str, graph: Graph) -> None:
        stem, names = f"{next(self._numbers):02}-{name}", _Names()
        text = "".join(f"{line}\n" for line in _lines(graph, names))
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
        model = helper.make_model(_as_onnx(graph, name, names), opset_imports=opsets, ir_version=10)
        for suffix, data in (("txt", text.encode()), ("onnx", model.SerializeToString())):
            with saving(path := self._folder / f"{stem}.{suffix}") as file:
                file.write(data)
            self.paths.append(path)


class _Names:
    """Names each value after the model's tensor that it is, so that two dumps differ only where the graphs do."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        self._numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def __call__(self, value: Value, scope: Graph) -> str:
        key = value if value.data is None else (value, scope)  # graphs share constants, but ONNX's may not
        if key not in self._names:
            held = next((alias.name for alias in value.holds if not alias.moves), value.name)
            name = stem = held or (
                value.producer.origin[-1] if value.producer and value.producer.origin else "constant"
            )
            while name in self._taken:
                name = f"{stem}~{next(self._numbers[stem])}"
            self._taken.add(name)
            self._names[key] = name
        return self._names[key]


def _kind(op: Op) -> str:
    return op.function.capitalize() if isinstance(op, Map) else type(op).__name__


def _attributes(op: Op) -> dict[str, str]:
    return {
        name: str(value)[:_LONGEST_ATTRIBUTE]
        for name, value in vars(op).items()
        if not isinstance(value, Graph | bytes)
        and value is not None
        and not (isinstance(op, Map) and name == "function")
    }


def _subgraphs(op: Op) -> dict[str, Graph]:
    return {name: value for name, value in vars(op).items() if isinstance(value, Graph)}


def _is_small(value: Value) -> bool:
    return value.data is not None and value.data.size <= _SMALL and value.data.dtype.kind in "biuf"


def _lines(graph: Graph, names: _Names) -> Iterator[str]:
    def declared(values: list[Value]) -> str:
        return ", ".join(f"{names(value, graph)!r}: {value.type}" for value in values)

    def operand(value: Value) -> str:
        if value.data is None:
            return repr(names(value, graph))
        return str(value.data.tolist()) if _is_small(value) else f"constant {value.type}"

    yield f"inputs {declared(graph.inputs)}"
    for node in graph.nodes:
        arguments = [*map(operand, node.inputs), *(f"{name}={text}" for name, text in _attributes(node.op).items())]
        call = f"{_kind(node.op)}({', '.join(arguments)})  # {', '.join(map(repr, node.origin))}"
        yield f"{declared(node.outputs)} = {call}" if node.outputs else call
        for name, subgraph in _subgraphs(node.op).items():
            yield f"  {name}:"
            yield from (f"    {line}" for line in _lines(subgraph, names))
    yield f"outputs {', '.join(map(operand, graph.outputs))}"


def _as_onnx(graph: Graph, title: str, names: _Names) -> onnx.GraphProto:
    def declared(value: Value) -> onnx.ValueInfoProto:
        name = names(value, graph)
        if not value.opaque:
            shape = [length if isinstance(length, int) else str(length) for length in value.shape]
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
        return helper.make_value_info(name, onnx.TypeProto.FromString(getattr(value.type, "onnx_type", b"")))

    constants = [value for value in graph.uses() if value.data is not None]
    small = [
        onnx.numpy_helper.from_array(x.data, names(x, graph)) for x in constants if x.data is not None and _is_small(x)
    ]
    large = [value for value in constants if not _is_small(value)]
    nodes = [helper.make_node("Weights", [], [names(value, graph)], domain=_DOMAIN) for value in large]
    for node in graph.nodes:
        inputs, outputs = ([names(value, graph) for value in values] for values in (node.inputs, node.outputs))
        made = helper.make_node(
            _kind(node.op), inputs, outputs, node.origin[0] if node.origin else None, domain=_DOMAIN
        )
        inner = {name: _as_onnx(subgraph, name, names) for name, subgraph in _subgraphs(node.op).items()}
        details = {**_attributes(node.op), **inner, "nodes": ", ".join(node.origin)}
        made.attribute.extend(itertools.starmap(helper.make_attribute, details.items()))
        nodes.append(made)
    ends = set(graph.outputs)
    between = [declared(y) for y in (*large, *(y for node in graph.nodes for y in node.outputs)) if y not in ends]
    given, results = ([declared(value) for value in values] for values in (graph.inputs, graph.outputs))
    return helper.make_graph(nodes, title, given, results, small, value_info=between)
