"""An assertion on lengths, which ONNX lacks. Gearline writes it into the models that it exports from PyTorch."""

from __future__ import annotations

from gearline.graph.core import Value
from gearline.onnx_io.registry import Context, converts

DOMAIN = "gearline.conditions"


@converts("Require", domain=DOMAIN)
def require(b: Context, x: Value, test: Value, *, message: str) -> Value:
    """Gives `x`, and fails the run if the integer `test` is negative."""
    b.require(b.lengths(test)[0], message)
    return x
