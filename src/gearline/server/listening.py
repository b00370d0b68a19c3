"""Runs the application on uvicorn, until a signal stops it."""

from __future__ import annotations

import asyncio
import signal
import socket
from collections.abc import Callable

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gearline.errors import InvalidOption
from gearline.server.application import Application
from gearline.server.guards import KEY_VARIABLE, Guard, is_loopback
from gearline.system.sockets import bind

_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep a connection, or one could be closed just as it is reused
_BACKLOG = 4096
_HEAD_BYTES = 1 << 16


class _BoundedHeads(HttpToolsProtocol):
    """uvicorn's fast parser, which on its own would gather headers without end, before the application sees any."""

    _gathered = 0  # bytes since the parser last handed anything on

    def data_received(self, data: bytes) -> None:
        self._gathered += len(data)
        super().data_received(data)
        if self._gathered > _HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._gathered = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._gathered = 0
        super().on_body(body)


def bound_socket(host: str, port: int, *, no_auth: bool) -> socket.socket:
    """Takes the address before any model is compiled, so that a mistake shows at once. Nobody can connect yet."""
    if Guard(no_auth=no_auth).is_local_only and not is_loopback(host):
        raise InvalidOption(
            f"{host!r} is not a loopback address, so others could use the server. Set {KEY_VARIABLE} to a key that "
            "they must send, or pass --no-auth if something in front of it checks them.",
            option="--host",
            given=host,
        )
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        bind(listener, host, port)
    except (OSError, TypeError) as error:  # the second for a name that cannot be encoded
        listener.close()
        reason = getattr(error, "strerror", error)
        raise InvalidOption(f"The server cannot listen on {host} at port {port}: {reason}.") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen(application: Application, listener: socket.socket, drain: float, announce: Callable[[], None]) -> None:
    """Serves until SIGTERM or Ctrl-C, and then until all requests that were accepted are answered.

    For `drain` seconds after SIGTERM it still accepts requests but reports that it is not ready, so that a load
    balancer can turn away from it first. On Windows, Ctrl-Break stands for SIGTERM.
    """
    terminated = False

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            announce()

        def handle_exit(self, sig: int, frame: object) -> None:
            nonlocal terminated
            if sig != signal.SIGINT:  # uvicorn would raise it again at the end, and so exit as if killed
                terminated = self.should_exit = True
            else:
                super().handle_exit(sig, None)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            application.service.is_draining = True
            await asyncio.sleep(drain if terminated else 0)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        application,
        http=_BoundedHeads,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        access_log=False,  # a path is the client's text too
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        ws="none",
    )
    Server(config).run([listener])
