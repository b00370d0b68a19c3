"""Gearline compiles ONNX models to machine code, and runs them."""

from __future__ import annotations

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
from gearline.lazy import export_lazily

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
    "compile_op",
    "layouts",
    "load",
    "op",
    "register_op",
    "save_stage",
    "workspace_bytes",
]

if TYPE_CHECKING:
    from gearline import layouts
    from gearline.api.backend import backend
    from gearline.api.check import check
    from gearline.api.create import compile, load, save_stage
    from gearline.api.info import ModelInfo, ValueInfo
    from gearline.api.loading import workspace_bytes
    from gearline.api.model import Model
    from gearline.api.operators import compile_op, op, register_op
    from gearline.api.session import Session
    from gearline.images import Image
    from gearline.runtime.state import State
else:
    # These need NumPy, so they are imported on first use: `import gearline` and `gearline --help` stay instant.
    _HOMES = {
        "api.backend": "backend",
        "api.check": "check",
        "api.create": "compile load save_stage",
        "api.info": "ModelInfo ValueInfo",
        "api.loading": "workspace_bytes",
        "api.model": "Model",
        "api.operators": "compile_op op register_op",
        "api.session": "Session",
        "images": "Image",
        "runtime.state": "State",
    }
    export_lazily(globals(), _HOMES | dict.fromkeys(["compat", "diagnostics", "layouts", "train"], ""))
