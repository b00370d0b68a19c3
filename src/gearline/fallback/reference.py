"""Runs the nodes that have no native form. Those that only move strings or complex numbers use `onnx.reference`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gearline.errors import Error, InvalidInput, Unsupported
from gearline.fallback.labels import LABEL_OPERATORS
from gearline.fallback.loops import HostLoop, HostScan
from gearline.fallback.specialise import Compiler, Function
from gearline.onnx_io.constants import attributes
from gearline.onnx_io.custom import HOST_OPERATORS, as_results
from gearline.onnx_io.fallback import prepared
from gearline.onnx_io.functions import opsets_of
from gearline.onnx_io.order import domain_of, node_name, reads
from gearline.onnx_io.source import Source, read_model

_Step = Callable[[Mapping[str, Any]], Sequence[Any]]  # from the values so far, by name, to a node's outputs


def evaluator(model: onnx.ModelProto, compiler: Compiler) -> Function:
    """`compiler` is for the bodies of loops, which are models of their own."""
    source, graph = read_model(model), model.graph
    constants = {"": None} | {tensor.name: source.array(tensor) for tensor in graph.initializer}
    steps = [(node, _step(source, node, compiler)) for node in graph.node]
    inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))

    def run(arguments: list[Any]) -> list[Any]:
        values = constants | dict(zip(inputs, arguments, strict=True))
        for node, step in steps:
            try:
                with np.errstate(all="ignore"):
                    results = list(step(values))
                if len(results) < len(node.output) and any(node.output[len(results) :]):
                    raise ValueError(f"it gave {len(results)} results for {len(node.output)} outputs")
            except (Error, MemoryError):
                raise
            except Exception as error:
                shown = ", ".join(_describe(values[name]) for name in node.input)
                kind = Unsupported if isinstance(error, NotImplementedError | ImportError) else InvalidInput
                raise kind(
                    f"Node {node_name(node)!r} ({node.op_type}) failed on ({shown}): {error!r}",
                    node=node_name(node),
                    op_type=node.op_type,
                ) from error
            values.update((name, x) for name, x in zip(node.output, results, strict=False) if name)
        return [values[name] for name in outputs]

    return run


def _step(source: Source, node: onnx.NodeProto, compiler: Compiler) -> _Step:
    key, names = (domain_of(node), node.op_type), list(node.input)
    if key in HOST_OPERATORS:
        function = functools.partial(HOST_OPERATORS[key].function, **attributes(source, node))
        return lambda values: _normal(list(as_results(function(*(values[name] for name in names)))))
    if key == ("", "Loop"):
        return HostLoop(source, node, compiler)
    if key == ("", "Scan") and opsets_of(source.model)[""] >= 9:
        return HostScan(source, node, compiler)
    if own := prepared(source, node, source.model.graph):
        return lambda values: y if isinstance(y := own.run(*(values[name] for name in names)), tuple) else [y]
    if key[0] == "ai.onnx.ml" and node.op_type in LABEL_OPERATORS:
        labeller = functools.cache(lambda: LABEL_OPERATORS[node.op_type](**attributes(source, node)))
        return lambda values: [labeller()(*(values[name] for name in names))]

    @functools.cache
    def reference() -> Any:
        from onnx.reference import ReferenceEvaluator  # slow to import

        inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in each] for each in (read, written))
        return ReferenceEvaluator(helper.make_graph([node], "node", inputs, outputs), opsets=opsets_of(source.model))

    def run(values: Mapping[str, Any]) -> list[Any]:
        results = dict(zip(written, reference().run(None, {name: values[name] for name in read}), strict=True))
        return [_normal(results.get(name)) for name in node.output]

    read, written = reads(node), [name for name in node.output if name]
    return run


def _normal(x: Any) -> Any:
    """Tensors are arrays, never NumPy's scalars, and strings are Python's."""
    if isinstance(x, list | tuple):
        return x if x and isinstance(x, list) and isinstance(x[0], dict) else [_normal(item) for item in x]
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x, object if x.dtype.kind in "US" else None)
    return x


def _describe(x: Any) -> str:
    if isinstance(x, np.ndarray):
        return f"{x.tolist()}" if x.size == 1 else f"{x.dtype.name}{list(x.shape)}"
    return f"a sequence of {len(x)}" if isinstance(x, list) else "nothing" if x is None else type(x).__name__
