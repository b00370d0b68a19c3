"""Takes a port for a server."""

from __future__ import annotations

import socket
import sys


def bind(listener: socket.socket, host: str, port: int) -> None:
    """A server that has just ended does not keep the next from its port, and none can take that of one that runs."""
    if sys.platform == "win32":  # where the first is the default, and SO_REUSEADDR would give up the second
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
    else:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((host, port))
