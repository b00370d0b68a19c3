"""An answer as server-sent events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gearline.server.exchange import STALL_SECONDS


class EventStream(Response):
    """Raises `ClientDisconnect` as soon as the client leaves, even between events, or if it stops reading."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        """Each event is one line of data."""
        self._events, self.status_code = events, 200
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})  # the second is for nginx

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work, leaving = asyncio.ensure_future(self._write(send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            work.result()
        except OSError:  # which `TimeoutError` is, too
            raise ClientDisconnect from None
        finally:
            work.cancel()
            leaving.cancel()

    async def _write(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        await send_in_time({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async with aclosing(self._events):
            async for data in self._events:
                await send_in_time({"type": "http.response.body", "body": b"data: %s\n\n" % data, "more_body": True})
        await send_in_time({"type": "http.response.body", "body": b""})
