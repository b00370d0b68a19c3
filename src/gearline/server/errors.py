"""Failures as HTTP answers. Each protocol writes them in its own form."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Mapping

from gearline.errors import Busy, Error, InvalidInput, OutOfMemory, Overflow, Timeout, Unsupported

_STATUSES = {InvalidInput: 400, Unsupported: 400, Overflow: 400, Busy: 429, OutOfMemory: 503, Timeout: 504}
_log = logging.getLogger("gearline.server")


class Refusal(Exception):
    """An answer that is not a success.

    Attributes:
        code: A word for programs to test.
        param: The field of the request that is at fault.
    """

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param and _encodable(param)
        self.message = _encodable(message)
        self.headers = {"retry-after": "1"} if status == 429 else dict(headers or {})


def invalid(message: str, param: str | None = None) -> Refusal:
    return Refusal(400, InvalidInput.code, message, param)


def refusal_for(error: Exception) -> Refusal:
    """The answer to any exception. One that is not the request's fault is logged."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, MemoryError):
        error = OutOfMemory("The request needs more memory than there is.")
    if isinstance(error, Error) and type(error) in _STATUSES:
        return Refusal(_STATUSES[type(error)], error.code, str(error))
    # An exception's message can quote a request, perhaps another client's. So only its type and place are kept.
    _log.error(
        "A request failed with %s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return Refusal(500, "internal_error", "The server has failed on this request. Its log says where.")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # JSON can bring half a surrogate pair
