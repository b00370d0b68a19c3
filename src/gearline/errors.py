"""The errors Gearline raises. Each has a `code` that stays the same from release to release."""

from __future__ import annotations

import math
import numbers
import os
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

Stage = Literal["options", "import", "optimise", "generate", "save", "load", "run"]

_DEEPEST = 4  # how far lists and dicts nest in a parameter; a user's value may even hold itself


class Error(Exception):
    """The base of every Gearline error.

    Attributes:
        stage: What Gearline was doing. Outside any `during` block, it is the usual one for the class.
        node: The name of the ONNX node at fault, or None.
        parameters: What the message speaks of, such as `input`, `expected` and `given`, as values that JSON has.
    """

    code = "error"
    stage: Stage = "run"

    def __init__(self, *args: object, node: str | None = None, **parameters: object) -> None:
        super().__init__(*args)
        self.node = node
        self.parameters: dict[str, Any] = {name: _plain(value, _DEEPEST) for name, value in parameters.items()}

    def to_dict(self) -> dict[str, Any]:
        """The error as values for JSON."""
        fields = {"code": self.code, "message": str(self), "stage": self.stage, "node": self.node}
        return fields | {"parameters": self.parameters}


def reworded(error: Error, message: str, kind: type[Error] | None = None, **more: Any) -> Error:
    """An error with the node and the parameters of this one, and by default its class, but a fuller message."""
    return (kind or BY_CODE.get(error.code, Error))(message, **{"node": error.node, **error.parameters, **more})


@contextmanager
def during(stage: Stage) -> Iterator[None]:
    """Gives the errors of a block, or of a function that it decorates, their `stage`. The innermost block decides."""
    try:
        yield
    except Error as error:
        vars(error).setdefault("stage", stage)
        raise


def _plain(value: object, room: int) -> object:
    """A copy that can be pickled and written as JSON, and that keeps no array alive."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    if room and isinstance(value, Mapping):
        return {str(key): _plain(item, room - 1) for key, item in value.items()}
    if room and isinstance(value, list | tuple):
        return [_plain(item, room - 1) for item in value]
    return reprlib.repr(value)


class InvalidModel(Error):
    """The source is not a well-formed ONNX model."""

    code = "invalid_model"
    stage = "import"


class Unsupported(Error):
    """The model is well formed, but no allowed engine can run all of it."""

    code = "unsupported"
    stage = "import"


class InvalidInput(Error):
    """The values given to a run do not fit the model. The model stays usable."""

    code = "invalid_input"


class InvalidOption(Error):
    """An option has a value that makes no sense, or none for this model."""

    code = "invalid_option"
    stage = "options"


class InvalidFile(Error):
    """A `.gear` file cannot be written or read, is damaged, or does not fit this release or processor."""

    code = "invalid_file"
    stage = "load"


class Busy(Error):
    """A queue is full, or a workspace is in use. Nothing was run, and the request may be made again."""

    code = "busy"


class Timeout(Error):
    """A run was stopped at its time limit. The model stays usable."""

    code = "timeout"


class OutOfMemory(Error):
    """A run or a compile needs more memory than there is. The model stays usable."""

    code = "out_of_memory"


class Overflow(Error):
    """A computation gave an infinity or a NaN where it must not. The model stays usable."""

    code = "overflow"


class InternalError(Error):
    """A fault in Gearline itself."""

    code = "internal_error"


BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}
