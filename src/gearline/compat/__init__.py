"""ONNX Runtime's Python API, on Gearline. Import it in place of `onnxruntime`, or call `install`."""

from __future__ import annotations

from gearline.compat.loading import set_seed
from gearline.compat.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from gearline.compat.session import PROVIDER, InferenceSession, ModelMetadata, NodeArg
from gearline.compat.stand_in import API_VERSION, install
from gearline.compat.values import IOBinding, OrtDevice, OrtValue

__version__ = API_VERSION

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtDevice",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return API_VERSION


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: Gearline prints nothing unasked."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: Gearline prints nothing unasked."""


def disable_telemetry_events() -> None:
    """Has no effect: Gearline has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect: Gearline needs no such libraries."""
