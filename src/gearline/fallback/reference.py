"""Runs the nodes that have no native form. Those that only move strings or complex numbers use `onnx.reference`."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gearline.errors import Error
from gearline.fallback.labels import LABEL_OPERATORS, Coder
from gearline.fallback.loops import HostLoop, HostScan
from gearline.fallback.specialise import Compiler
from gearline.fallback.steps import Step
from gearline.graph.core import ShapeError
from gearline.onnx_io.constants import attributes
from gearline.onnx_io.custom import HOST_OPERATORS, as_results
from gearline.onnx_io.fallback import prepared
from gearline.onnx_io.functions import opsets_of
from gearline.onnx_io.host_operators.table import ML
from gearline.onnx_io.order import domain_of, reads
from gearline.onnx_io.source import Source, read_model
from gearline.string_codes import MARK

_Run = Callable[..., Any]  # from a node's inputs to its output, or to a tuple of several

# Their results share no memory with anything else.
_MAKE_NEW = {(ML, op_type) for op_type in ("ArrayFeatureExtractor", "CategoryMapper", "LabelEncoder", "ZipMap")}


class Evaluator:
    """Runs a model node by node. `compiler` is for the bodies of loops, which are models of their own.

    Attributes:
        codes: The tables by which its nodes give strings their codes.
        tables: The same, if that is all it does: one for each input, which gives the output at that position.
        new: The positions of the outputs that share no memory with anything else.
    """

    def __init__(self, model: onnx.ModelProto, compiler: Compiler) -> None:
        source, graph = read_model(model), model.graph
        inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
        constants = {"": None} | {tensor.name: source.array(tensor) for tensor in graph.initializer}
        steps = [_step(source, node, compiler) for node in graph.node]
        written = [name for step in steps for name in step.outputs if name]
        # All values lie in one list. Its last place takes the outputs that have no name.
        places = {name: place for place, name in enumerate((*inputs, *constants, *written))}
        self._rest: list[Any] = [*constants.values(), *[None] * (len(written) + 1)]
        self._steps = [
            (step, step.run, _picker([places[x] for x in step.inputs]), [places[y] if y else -1 for y in step.outputs])
            for step in steps
        ]
        self._outputs = _picker([places[name] for name in outputs])

        self.codes = [step.run.table for step in steps if isinstance(step.run, Coder)]
        ports = [(list(step.inputs), list(step.outputs)) for step in steps if isinstance(step.run, Coder)]
        only_codes = len(ports) == len(steps) and ports == [
            ([x], [y]) for x, y in itertools.zip_longest(inputs, outputs)
        ]
        self.tables = self.codes if only_codes else []
        uses, new = Counter([*outputs, *(name for step in steps for name in step.inputs)]), set[str]()
        for node in graph.node:
            if (node.domain, node.op_type) in _MAKE_NEW or (node.op_type == "Reshape" and node.input[0] in new):
                new.update(name for name in node.output if uses[name] == 1)
        self.new = [position for position, name in enumerate(outputs) if name in new]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = arguments + self._rest
        for step, run, pick, targets in self._steps:
            try:
                results = run(*pick(values))
                if type(results) is not tuple and len(targets) == 1:
                    values[targets[0]] = results
                    continue
                results = results if type(results) is tuple else (results,)
                if any(step.outputs[len(results) :]):
                    raise ValueError(f"it gave {len(results)} results for {len(targets)} outputs")
            except (Error, MemoryError):
                raise
            except Exception as error:
                raise step.failure(error, pick(values)) from error
            for target, result in zip(targets, results, strict=False):
                values[target] = result
        return list(self._outputs(values))


def _picker(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """A function that picks these items of a list, without any Python in between."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _step(source: Source, node: onnx.NodeProto, compiler: Compiler) -> Step:
    key, inputs, outputs = (domain_of(node), node.op_type), tuple(node.input), tuple(node.output)
    if key in HOST_OPERATORS:
        function = _quiet(functools.partial(HOST_OPERATORS[key].function, **attributes(source, node)))
        return Step(node, lambda *xs: tuple(_normal(list(as_results(function(*xs))))), inputs, outputs)
    if key == ("", "Loop"):
        return _by_name(node, HostLoop(source, node, compiler))
    if key == ("", "Scan") and opsets_of(source.model)[""] >= 9:
        return _by_name(node, HostScan(source, node, compiler))
    if own := prepared(source, node, source.model.graph):
        return Step(node, own.run, inputs, outputs)
    if key[0] == ML and node.op_type in LABEL_OPERATORS:
        is_coder = any(attribute.name == MARK for attribute in node.attribute)
        make = functools.partial(Coder if is_coder else LABEL_OPERATORS[node.op_type], **attributes(source, node))
        try:
            return Step(node, make(), inputs, outputs)
        except (TypeError, ValueError, ShapeError):  # then each run fails, with the node's name
            return Step(node, lambda *xs: make()(*xs), inputs, outputs)

    @functools.cache
    def reference() -> Any:
        from onnx.reference import ReferenceEvaluator  # slow to import

        inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in each] for each in (read, written))
        return ReferenceEvaluator(helper.make_graph([node], "node", inputs, outputs), opsets=opsets_of(source.model))

    def run(values: Mapping[str, Any]) -> list[Any]:
        results = dict(zip(written, reference().run(None, {name: values[name] for name in read}), strict=True))
        return [_normal(results.get(name)) for name in node.output]

    read, written = reads(node), [name for name in node.output if name]
    return _by_name(node, run)


def _by_name(node: onnx.NodeProto, run: Callable[[Mapping[str, Any]], Sequence[Any]]) -> Step:
    """The step for a function that takes the values by their names, those that subgraphs read included."""
    names = tuple(dict.fromkeys(["", *reads(node)]))

    @_quiet
    def named(*values: Any) -> tuple[Any, ...]:
        return tuple(run(dict(zip(names, values, strict=True))))

    return Step(node, named, names, tuple(node.output))


def _quiet(run: _Run) -> _Run:
    return np.errstate(all="ignore")(run)


def _normal(x: Any) -> Any:
    """Tensors are arrays, never NumPy's scalars, and strings are Python's."""
    if isinstance(x, list | tuple):
        return x if x and isinstance(x, list) and isinstance(x[0], dict) else [_normal(item) for item in x]
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x, object if x.dtype.kind in "US" else None)
    return x
