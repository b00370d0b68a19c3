"""Serves models over HTTP, as an ASGI application. Needs the extra "serve"."""

from __future__ import annotations

from gearline.lazy import needs_extra

with needs_extra("serve"):
    from gearline.server.application import app
    from gearline.server.limits import Limits

__all__ = ["Limits", "app"]
