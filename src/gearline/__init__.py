"""Gearline compiles ONNX models to machine code, and runs them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from gearline.errors import (
    Busy,
    Error,
    InternalError,
    InvalidFile,
    InvalidInput,
    InvalidModel,
    InvalidOption,
    OutOfMemory,
    Overflow,
    Timeout,
    Unsupported,
)

__version__ = "0.1.0"

__all__ = [
    "Busy",
    "Error",
    "Image",
    "InternalError",
    "InvalidFile",
    "InvalidInput",
    "InvalidModel",
    "InvalidOption",
    "Model",
    "ModelInfo",
    "OutOfMemory",
    "Overflow",
    "Session",
    "State",
    "Timeout",
    "Unsupported",
    "ValueInfo",
    "backend",
    "check",
    "compile",
    "layouts",
    "load",
    "op",
    "register_op",
    "workspace_bytes",
]

# These need NumPy, so they are imported on first use: `import gearline` and `gearline --help` stay instant.
_HOMES = {
    "Image": "gearline.images",
    "Model": "gearline.api.model",
    "ModelInfo": "gearline.api.info",
    "Session": "gearline.api.session",
    "State": "gearline.runtime.state",
    "ValueInfo": "gearline.api.info",
    "backend": "gearline.api.backend",
    "check": "gearline.api.check",
    "compile": "gearline.api.create",
    "load": "gearline.api.create",
    "op": "gearline.api.operators",
    "register_op": "gearline.api.operators",
    "workspace_bytes": "gearline.api.footprint",
}

if TYPE_CHECKING:
    from gearline import layouts
    from gearline.api.backend import backend
    from gearline.api.check import check
    from gearline.api.create import compile, load
    from gearline.api.footprint import workspace_bytes
    from gearline.api.info import ModelInfo, ValueInfo
    from gearline.api.model import Model
    from gearline.api.operators import op, register_op
    from gearline.api.session import Session
    from gearline.images import Image
    from gearline.runtime.state import State
else:

    def __getattr__(name: str) -> object:
        if name in ("compat", "diagnostics", "layouts", "train"):
            return importlib.import_module(f"gearline.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'gearline' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
