"""Exports a PyTorch module or an `ExportedProgram` to ONNX, with the names that it has in PyTorch."""

from __future__ import annotations

import functools
import itertools
import logging
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from gearline.errors import Error, InvalidOption, Unsupported
from gearline.lazy import needs_extra
from gearline.onnx_io.files import ModelFiles
from gearline.onnx_io.order import unused_name
from gearline.onnx_io.source import Source

with needs_extra("torch"):
    import onnx_ir as ir
    import torch
    from onnxscript import opset18 as op
    from torch.utils import _pytree as pytree

from gearline.pytorch.signatures import FlatModule, named_results

_LEAST_SHARED = 16 << 10  # bytes. Smaller tensors are copied into the model, as they are when a file is read.


@dataclass(frozen=True)
class Exported:
    """The result of an export.

    Attributes:
        source: The ONNX model. Its large weights are views of the module's own, so use it before those change.
        program: What PyTorch translated, after its decompositions.
    """

    source: Source
    program: torch.export.ExportedProgram


def export_module(
    module: torch.nn.Module | torch.export.ExportedProgram,
    example_inputs: object = None,
    dynamic_shapes: object = None,
    *,
    translations: Mapping[Any, Any] | None = None,
    subject: str | None = None,
) -> Exported:
    """Exports a module in the mode that it is in, training or not.

    Inputs are named after the parameters of `forward`. Parameters and buffers keep their names, values and layouts,
    since the exporter's optimiser is off. A tied weight has the first of its names, and an unused one is left out.

    Args:
        module: A module, or a program, which has its own examples and dynamic shapes.
        example_inputs: A tuple of arguments, or a dict of keywords. Those that are not tensors become constants.
        dynamic_shapes: As for `torch.onnx.export`. A dict may leave out arguments.
        translations: ONNX Script functions for PyTorch's operators, in place of the exporter's own.
        subject: What an error calls the module. By default, its class.
    """
    subject = subject or type(module).__name__
    if isinstance(module, torch.export.ExportedProgram):
        if example_inputs is not None or dynamic_shapes is not None:
            message = "An ExportedProgram has its own example_inputs and dynamic_shapes: give them to torch.export."
            raise InvalidOption(message, option="example_inputs")
        model, program = _translated(module, subject, translations)
        inputs, outputs = [str(value.name) for value in model.graph.inputs], _output_names(program)
        weights = module.state_dict | module.constants
    else:
        flat = FlatModule(module, example_inputs, dynamic_shapes)
        shapes = (tuple(flat.axes),) if any(flat.axes) else None
        arguments = {"args": tuple(flat.examples.values()), "dynamic_shapes": shapes}
        model, program = _translated(flat, subject, translations, **arguments)
        inputs, outputs = list(flat.examples), flat.traced.output_names
        weights = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    _rename(model.graph, inputs, outputs, _weight_names(model.graph, weights))
    return Exported(_as_source(model), program)


def _translated(
    module: Any, subject: str, translations: Mapping[Any, Any] | None, **arguments: Any
) -> tuple[ir.Model, torch.export.ExportedProgram]:
    arguments["custom_translation_table"] = {
        operator.floordiv: _floor_quotient,
        operator.pow: _power,
        **(translations or {}),
    }
    try:
        with _without_noise():
            result = torch.onnx.export(module, dynamo=True, optimize=False, verbose=False, **arguments)
    except Exception as error:
        raise export_error(subject, error) from error
    assert result is not None
    assert result.exported_program is not None
    return result.model, result.exported_program


def _floor_quotient(a: ir.Value, b: ir.Value) -> ir.Value:
    """`//` on lengths. The exporter's own rounds towards 0, and so differs from a convolution's length in form."""
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _power(base: ir.Value, exponent: ir.Value) -> ir.Value:
    """`**` on lengths, as PyTorch writes the area of a square. A product stays a length, and a Pow would be data."""
    if isinstance(exponent, int) and exponent > 0:
        return functools.reduce(op.Mul, [base] * exponent)
    return op.Pow(base, exponent)


@contextmanager
def _without_noise() -> Iterator[None]:
    """Hides what each export says about PyTorch's own code: that torchvision is absent, and that a class is old."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            warnings.filterwarnings("ignore", "# The axis name")  # said of a name that two inputs share
            yield
    finally:
        logger.setLevel(level)


def export_error(subject: str, error: BaseException) -> Unsupported:
    """An error with the innermost cause that PyTorch gives, without the advice that it wraps around that."""
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    cause = str(error).strip().split("\n\n")[0]
    cause = cause if isinstance(error, Error) else f"{type(error).__name__}: {cause}"
    return Unsupported(f"{subject} cannot be exported from PyTorch. {cause}", cause=cause)


def _output_names(program: torch.export.ExportedProgram) -> list[str]:
    kind = torch.export.graph_signature.OutputKind.USER_OUTPUT
    results = [spec.arg for spec in program.graph_signature.output_specs if spec.kind == kind]
    named = named_results(pytree.tree_unflatten(results, program.call_spec.out_spec))
    return [name for name, arg in named if not isinstance(arg, torch.export.graph_signature.ConstantArgument)]


def _weight_names(graph: ir.Graph, weights: Mapping[str, object]) -> dict[ir.Value, str]:
    """Leaves one initializer for each tensor that is used, and gives the first of its names in `weights`."""
    names = {id(tensor): name for name, tensor in reversed(list(weights.items()))}
    kept: dict[str, ir.Value] = {}
    for value in list(graph.initializers.values()):
        name = names.get(id(value.const_value.raw), str(value.name).removeprefix("module."))
        if (value.uses() or value.is_graph_output()) and kept.setdefault(name, value) is value:
            continue
        if name in kept:
            value.replace_all_uses_with(kept[name], replace_graph_outputs=True)
        del graph.initializers[str(value.name)]
    return {value: name for name, value in kept.items()}


def _rename(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str], weights: Mapping[ir.Value, str]) -> None:
    """Gives inputs, weights and outputs their names. Of two that ask for one name, the later gets a "_" after it."""
    for place, value in enumerate(graph.outputs):  # an output may also be an input, a weight or another output
        graph.append(copy := ir.node("Identity", [value]))
        (result,) = copy.outputs
        result.type, result.shape, graph.outputs[place] = value.type, value.shape, result
    wanted = {**weights, **dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))}
    nodes = list(graph.all_nodes())
    inner = {value: str(value.name) for node in nodes for value in node.outputs if value not in wanted}
    graph.initializers.clear()
    taken: set[str] = set()
    for value, name in (wanted | inner).items():
        value.name = name and unused_name(name, taken)
    for value in weights:
        graph.register_initializer(value)


def _as_source(model: ir.Model) -> Source:
    """The model without PyTorch's stack traces. Its weights are never serialised, so it may be of any size."""
    graph = model.graph
    for owner in graph, *graph.all_nodes():
        owner.metadata_props.clear()
    weights = {
        name: value.const_value.numpy() for name, value in graph.initializers.items() if value.const_value is not None
    }
    graph.initializers.clear()
    return with_weights(Source(ir.to_proto(model), ModelFiles(memoryview(b""))), weights)


def with_weights(source: Source, weights: Mapping[str, NDArray[Any]]) -> Source:
    """A copy of an export with more initializers, in place of any inputs of their names. Large ones stay views."""
    model, copy = source.model, onnx.ModelProto()
    shared = {
        tensor.external_data[0].value: source.external_files([tensor])[0]
        for tensor in model.graph.initializer
        if tensor.external_data
    }
    copy.CopyFrom(model)
    del copy.graph.input[:]
    copy.graph.input.extend(value for value in model.graph.input if value.name not in weights)
    for name, array in weights.items():
        if array.nbytes < _LEAST_SHARED:
            copy.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            continue
        kind, place = onnx.helper.np_dtype_to_tensor_dtype(array.dtype), onnx.TensorProto.EXTERNAL
        tensor = copy.graph.initializer.add(name=name, data_type=kind, dims=array.shape, data_location=place)
        tensor.external_data.add(key="location", value=f"#{name}")
        shared[f"#{name}"] = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return Source(copy, ModelFiles(memoryview(b""), given=shared))
