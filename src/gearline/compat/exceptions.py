"""The exception classes that ONNX Runtime keeps in `onnxruntime.capi.onnxruntime_pybind11_state`."""

from __future__ import annotations

from gearline import errors


class Fail(Exception):
    """A failure of no more particular kind."""


class InvalidArgument(Exception):
    """An input, an output's name or an option does not fit the model."""


class InvalidGraph(Exception):
    """The model breaks a rule of ONNX."""


class InvalidProtobuf(Exception):
    """The source cannot be read as an ONNX model."""


class NoSuchFile(Exception):
    """The model's path names no file."""


class NotImplemented(Exception):
    """The model or the caller asks for something that Gearline cannot do."""


class RuntimeException(Exception):
    """A run or a compile needs more memory than there is."""


class EPFail(Exception):
    """Never raised, like those below. Programs name them in `except` clauses."""


class EngineError(Exception): ...


class ModelLoaded(Exception): ...


class NoModel(Exception): ...


class NotFound(Exception): ...


_KINDS: dict[type[errors.Error], type[Exception]] = {
    errors.InvalidInput: InvalidArgument,
    errors.InvalidOption: InvalidArgument,
    errors.InvalidModel: InvalidGraph,
    errors.Unsupported: NotImplemented,
    errors.OutOfMemory: RuntimeException,
}


def translate(error: errors.Error) -> Exception:
    return next((theirs for ours, theirs in _KINDS.items() if isinstance(error, ours)), Fail)(str(error))
