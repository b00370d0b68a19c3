"""The errors Gearline raises. Each has a `code` that stays the same from release to release."""

from __future__ import annotations


class Error(Exception):
    """The base of every Gearline error."""

    code = "error"


class InvalidModel(Error):
    """The source is not a well-formed ONNX model."""

    code = "invalid_model"


class Unsupported(Error):
    """The model is well formed, but no allowed engine can run all of it."""

    code = "unsupported"


class InvalidInput(Error):
    """The values given to a run do not fit the model. The model stays usable."""

    code = "invalid_input"


class InvalidOption(Error):
    """An option has a value that makes no sense, or none for this model."""

    code = "invalid_option"


class InvalidFile(Error):
    """A `.gear` file cannot be written or read, is damaged, or does not fit this release or processor."""

    code = "invalid_file"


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
