"""Decides who may use the server. This is part of the application, so that it holds under any ASGI server.

Without a key, a loopback peer is not enough. A web page that the machine's user has open can send requests to the
loopback address, which its `Origin` gives away, or point its own name at that address, which `Host` does.
"""

from __future__ import annotations

import hmac
import ipaddress
import os
import re

from starlette.requests import Request

from gearline.errors import InvalidOption
from gearline.server.errors import Refusal
from gearline.validation import check_flags

KEY_VARIABLE = "GEARLINE_API_KEY"
_AUTHORITY = re.compile(r"(?:\[(?P<six>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::\d*)?", re.ASCII)


class Guard:
    """Admits those who have the key, or if there is none, this machine's own programs; with `no_auth`, everybody."""

    def __init__(self, *, no_auth: bool = False) -> None:
        check_flags(no_auth=no_auth)
        self._key = os.fsencode(os.environ.get(KEY_VARIABLE, "").strip())
        if self._key and no_auth:
            raise InvalidOption(f"{KEY_VARIABLE} is set, and authentication is turned off. Choose one of the two.")
        self.is_local_only = not (self._key or no_auth)

    def check(self, request: Request, *, is_probe: bool) -> None:
        """A health probe needs no key, since load balancers send none."""
        if self.is_local_only and not _is_local(request):
            raise Refusal(
                403,
                "forbidden",
                "This server has no key, so it answers only loopback peers with a loopback Host and Origin. "
                f"To serve others, start it with {KEY_VARIABLE} set.",
            )
        if self._key and not is_probe:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if not (hmac.compare_digest(given.strip().encode("latin-1"), self._key) and scheme.lower() == "bearer"):
                message = "Send the server's key, in the header `Authorization: Bearer KEY`."
                raise Refusal(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


def is_loopback(host: str) -> bool:
    """Whether this is "localhost" or a loopback address. No name is looked up, since its owner decides the answer."""
    if host.lower() in ("127.0.0.1", "localhost", "localhost."):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(request: Request) -> bool:
    headers = request.headers
    hosts = headers.getlist("host")
    origins = [origin.partition("://")[2] for origin in headers.getlist("origin")]
    # A proxy on this machine is a loopback peer, whoever it speaks for.
    forwarded = [peer.strip() for line in headers.getlist("x-forwarded-for") for peer in line.split(",")]
    return (
        request.client is not None
        and all(map(is_loopback, [request.client.host, *forwarded]))
        and bool(hosts)
        and all(map(_is_loopback_authority, hosts + origins))
    )


def _is_loopback_authority(text: str) -> bool:
    return (match := _AUTHORITY.fullmatch(text)) is not None and is_loopback(match["six"] or match["name"])
