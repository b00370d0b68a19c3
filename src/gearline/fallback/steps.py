"""One step of the host engine's work: a function, and the values that it reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from gearline.errors import Error, InvalidInput, Unsupported
from gearline.onnx_io.order import node_name


@dataclass(frozen=True)
class Step:
    node: onnx.NodeProto  # the one to blame
    run: Callable[..., Any]  # from the inputs to the output, or to a tuple of several
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def failure(self, error: Exception, arguments: Sequence[Any]) -> Error:
        """What to raise for an error of `run`."""
        given, name, op_type = dict(zip(self.inputs, arguments, strict=True)), node_name(self.node), self.node.op_type
        shown = ", ".join(_describe(given[x]) for x in self.node.input)
        kind = Unsupported if isinstance(error, NotImplementedError | ImportError) else InvalidInput
        return kind(f"Node {name!r} ({op_type}) failed on ({shown}): {error!r}", node=name, op_type=op_type)


def _describe(x: Any) -> str:
    if isinstance(x, np.ndarray):
        return f"{x.tolist()}" if x.size == 1 else f"{x.dtype.name}{list(x.shape)}"
    return f"a sequence of {len(x)}" if isinstance(x, list) else "nothing" if x is None else type(x).__name__
