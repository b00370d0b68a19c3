"""Where `keep_source` puts the ONNX model: after the weights, in their blob."""

from __future__ import annotations

from gearline.program.record import Program


def weights_only(program: Program) -> memoryview:
    """The part of the blob that runs read."""
    return program.weights[: program.source.offset] if program.source else program.weights
