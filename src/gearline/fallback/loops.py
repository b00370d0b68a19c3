"""Loops and scans that machine code cannot drive, such as one that carries strings. Their bodies are compiled."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gearline.fallback.specialise import Compiler, Specialiser
from gearline.onnx_io.boundary import declared_shape, element_type, fed_inputs
from gearline.onnx_io.constants import attributes
from gearline.onnx_io.fallback import without_shapes
from gearline.onnx_io.order import reads
from gearline.onnx_io.source import Source
from gearline.system.deadline import time_left


class _Driver:
    """The body is a model of its own, whose last inputs are the values that it reads from around it."""

    def __init__(self, source: Source, node: onnx.NodeProto, compiler: Compiler) -> None:
        model, self._inputs, self._attributes = source.model, list(node.input), attributes(source, node)
        self._body = onnx.GraphProto()
        self._body.CopyFrom(self._attributes["body"])
        del self._body.input[:]
        self._body.input.extend(fed_inputs(self._attributes["body"]))
        inner = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=self._body)
        around = {value.name: value.type for value in (*model.graph.input, *model.graph.value_info)}
        for declared, name in zip(inner.graph.input, [*node.input, "", ""], strict=False):
            given = declared.type if declared.type.ByteSize() else around.get(name, declared.type)
            declared.type.CopyFrom(without_shapes(given))
        outside = reads(helper.make_node(node.op_type, [], [], body=self._body))
        constants = {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in outside}
        self._captured = [name for name in outside if name not in constants]
        inner.graph.initializer.extend(constants.values())
        inner.graph.input.extend(onnx.ValueInfoProto(name=name, type=around.get(name)) for name in self._captured)
        self._compiled = Specialiser(inner, (), compiler)

    def _round(self, arguments: Sequence[Any], values: Mapping[str, Any]) -> list[Any]:
        time_left()
        return self._compiled([*arguments, *(values[name] for name in self._captured)])

    def _stacked(self, rounds: Sequence[Sequence[Any]], first: int) -> list[Any]:
        """The body's outputs from `first` on. After no rounds, only their declarations say what they are."""
        if rounds:
            return [np.stack(parts) for parts in zip(*rounds, strict=True)]
        empty = []
        for declared in self._body.output[first:]:
            lengths = [n if isinstance(n, int) else 0 for n in declared_shape(declared.type) or ()]
            empty.append(np.zeros((0, *lengths), element_type(declared.type) or np.float32))
        return empty


class HostLoop(_Driver):
    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        most, condition, *carried = (values[name] for name in [*self._inputs, "", ""][: len(self._body.input)])
        shapes = [(1,) * len(declared_shape(declared.type) or ()) for declared in self._body.input[:2]]
        again, count, rounds = condition, len(carried), []
        for index in itertools.count() if most is None else range(most.item()):
            if condition is not None and not again.item():
                break
            counters = np.full(shapes[0], index, np.int64), np.full(shapes[1], True)
            again, *results = self._round([*counters, *carried], values)
            carried = results[:count]
            if results[count:]:
                rounds.append(results[count:])
        return [*carried, *self._stacked(rounds, 1 + count)]


class HostScan(_Driver):
    """From opset 9 on."""

    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        inputs = [values[name] for name in self._inputs]
        count = len(inputs) - self._attributes["num_scan_inputs"]
        states, rounds = inputs[:count], []
        scanned = [np.moveaxis(x, axis, 0)[::step] for x, axis, step in self._laid_out("input", inputs[count:])]
        if len(lengths := {len(x) for x in scanned}) > 1:
            raise ValueError(f"the scanned axes must have one length, but have {sorted(lengths)}")
        for index in range(lengths.pop()):
            results = self._round([*states, *(x[index, ...] for x in scanned)], values)
            states = results[:count]
            rounds.append(results[count:])
        stacked = self._laid_out("output", self._stacked(rounds, count))
        return [*states, *(np.moveaxis(y[::step], 0, axis) for y, axis, step in stacked)]

    def _laid_out(self, side: str, arrays: Sequence[Any]) -> list[tuple[Any, int, int]]:
        """Each array with its scanned axis, and the step along that."""
        axes, backwards = (
            self._attributes.get(f"scan_{side}_{n}") or [0] * len(arrays) for n in ("axes", "directions")
        )
        return [(x, axis, -1 if back else 1) for x, axis, back in zip(arrays, axes, backwards, strict=True)]
