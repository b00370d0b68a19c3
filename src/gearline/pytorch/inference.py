"""Exports a module for `compile`, and refuses one whose ONNX model would not behave as it does."""

from __future__ import annotations

import warnings

import torch

from gearline.errors import Unsupported
from gearline.onnx_io.order import walk
from gearline.onnx_io.source import Source
from gearline.pytorch.conditions import add_conditions
from gearline.pytorch.exporting import export_module


def for_inference(
    module: torch.nn.Module | torch.export.ExportedProgram,
    example_inputs: object,
    dynamic_shapes: object,
    subject: str | None = None,
) -> Source:
    name = subject or type(module).__name__
    with torch.inference_mode(False), torch.no_grad():
        exported = export_module(module, example_inputs, dynamic_shapes, subject=name)
    model, signature = exported.source.model, exported.program.graph_signature
    written = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    written = [target.removeprefix("module.") for target in written]
    if written:
        raise Unsupported(
            f"{name} writes to its own {written[0]!r}, which an export would lose. If it is in training mode, call "
            "its eval() first. Otherwise make that an input and an output, and name them in `state`.",
            value=written[0],
        )
    if any(node.op_type == "Dropout" for node in walk(model.graph.node)):
        message = f"{name} has dropout in training mode. For inference, call its eval() first."
        warnings.warn(message, RuntimeWarning, stacklevel=5)
    add_conditions(model, exported.program)
    return exported.source
