"""One request on its way through the server: its body, and its share of the limits."""

from __future__ import annotations

import asyncio
import time
import zlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from gearline.errors import Busy
from gearline.server.errors import Refusal, invalid
from gearline.server.limits import Limits

if TYPE_CHECKING:
    from gearline.server.metrics import Metrics
    from gearline.server.models import Served

S = TypeVar("S", bound="Served")

STALL_SECONDS = 60.0  # for which a client may neither send its body nor read its answer


@dataclass
class Service:
    """What all requests share. Only the event loop changes it."""

    models: Mapping[str, Served]
    limits: Limits
    metrics: Metrics
    started: float = field(default_factory=time.time)
    pending_bytes: int = 0
    is_draining: bool = False


class Endpoint(NamedTuple):
    method: str
    path: str
    handler: Callable[[Exchange], Awaitable[Response]]
    is_probe: bool = False


class Exchange(ExitStack):
    """A request, from its headers to the end of its answer. What it has taken of the limits is given back on exit."""

    def __init__(self, service: Service, request: Request) -> None:
        super().__init__()
        self.service, self.request, self.body = service, request, bytearray()
        self.model_name = ""  # for the metrics: only ever that of a model that is served
        self._reserved = 0
        self.callback(self._release)

    async def read_body(self) -> None:
        """Refuses a body that is too large before reading it if its length is declared, and else on the way."""
        headers = self.request.headers
        if (declared := headers.get("content-length", "")).isdecimal():
            self._check_size(int(declared[:20]))
        if (encoding := headers.get("content-encoding", "identity").lower()) not in ("identity", "gzip", "deflate"):
            raise Refusal(415, "unsupported", "The content encoding must be gzip, deflate or none.")
        inflater = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)  # either kind of header
        chunks, received = self.request.stream(), 0
        try:
            while True:
                async with asyncio.timeout(STALL_SECONDS):
                    if (chunk := await anext(chunks, None)) is None:
                        break
                self._check_size(received := received + len(chunk))
                if inflater:
                    chunk = inflater.decompress(chunk, self.service.limits.body_bytes - len(self.body) + 1)
                self._check_size(len(self.body) + len(chunk))
                self.reserve(len(chunk))
                self.body += chunk
        except TimeoutError:
            raise Refusal(
                408, "timeout", "The rest of the body did not come.", headers={"connection": "close"}
            ) from None
        except zlib.error:
            raise invalid(f"The body is not valid {encoding}.") from None
        if inflater and (not inflater.eof or inflater.unused_data):
            raise invalid(f"The body must be one whole {encoding} stream.")

    def reserve(self, size: int) -> None:
        """Counts memory that the request holds. One that is alone is never refused, since waiting could not help it."""
        service = self.service
        if (
            size
            and service.pending_bytes > self._reserved
            and service.pending_bytes + size > service.limits.pending_bytes
        ):
            raise Busy(f"The server holds {service.pending_bytes} bytes of requests, which is all that it takes.")
        service.pending_bytes += size
        self._reserved += size

    def model(self, name: str | None, kind: type[S]) -> S:
        """The model of this name, which must be of this kind. The only one of its kind needs no name."""
        suitable = {each: model for each, model in self.service.models.items() if isinstance(model, kind)}
        if name is None and len(suitable) == 1:
            (name,) = suitable
        if name in suitable:
            self.model_name = name
            return suitable[name]
        choice = f"The models for this route are {list(suitable)}."
        if name is None:
            raise invalid(f"The request must name its model. {choice}", "model")
        if name in self.service.models:
            raise invalid(f"The model {name!r} is not for this route. {choice}", "model")
        raise Refusal(404, "model_not_found", f"There is no model {name!r:.200}. {choice}", "model")

    def join_queue(self, model: Served) -> None:
        if model.pending >= (limit := self.service.limits.queue):
            raise Busy(f"The model {model.name!r} has {limit} requests, which is all that it takes. Try again soon.")
        model.pending += 1
        self.callback(lambda: setattr(model, "pending", model.pending - 1))

    def _check_size(self, size: int) -> None:
        if size > (limit := self.service.limits.body_bytes):
            raise Refusal(413, "request_too_large", f"The body is over the limit of {limit} bytes.")

    def _release(self) -> None:
        self.service.pending_bytes -= self._reserved
