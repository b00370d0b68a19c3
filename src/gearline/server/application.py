"""The ASGI application: takes each request past the guard and the limits to its protocol's handler."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import Message, Receive, Scope, Send

from gearline.errors import InvalidOption
from gearline.server import completions, kserve, metrics, openai, rerank
from gearline.server.bodies import json_response
from gearline.server.errors import Refusal, refusal_for
from gearline.server.exchange import STALL_SECONDS, Endpoint, Exchange, Service
from gearline.server.guards import Guard
from gearline.server.limits import Limits
from gearline.server.sources import Models, open_models

_ENDPOINTS = [*openai.ENDPOINTS, *completions.ENDPOINTS, *rerank.ENDPOINTS, *kserve.ENDPOINTS, *metrics.ENDPOINTS]
_ROUTES = [(Route(endpoint.path, endpoint.handler, methods=[endpoint.method]), endpoint) for endpoint in _ENDPOINTS]
_CLIENT_LEFT = 499  # the status in the metrics, as in nginx's logs
_PIECE = 1 << 18  # bytes of an answer that are handed over at a time


def app(models: Models, *, limits: Limits | None = None, no_auth: bool = False) -> Application:
    """An ASGI application that serves these models. It compiles or loads them now.

    With the variable GEARLINE_API_KEY set, requests need that as their bearer key. Otherwise only programs on this
    machine get an answer.

    Args:
        models: A dict from names to sources, or to a `Model` or a text model, or to a `Session` that has a
            graph of that name. Or a `Session`, for all its graphs, or a list of "[NAME=]SOURCE". What is passed
            open stays the caller's to close.
        limits: In place of `Limits()`.
        no_auth: Answer everybody without a key, as behind a gateway that has checked them.
    """
    if not isinstance(limits, Limits | None):
        raise InvalidOption(f"limits must be a gearline.server.Limits, not {limits!r}.", option="limits")
    guard = Guard(no_auth=no_auth)
    with ExitStack() as stack:
        served = open_models(models, stack)
        return Application(Service(served, limits or Limits(), metrics.Metrics(served)), guard, stack.pop_all())


class Application:
    """What `app` returns. It closes the models that it has opened when the ASGI server shuts down."""

    def __init__(self, service: Service, guard: Guard, opened: ExitStack) -> None:
        self.service, self._guard, self._opened = service, guard, opened
        self._others = Router(lifespan=self._lifespan)  # which also turns WebSockets away

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._others(scope, receive, send)
            return
        started, status = time.perf_counter(), _CLIENT_LEFT
        match, endpoint, scope = _routed(scope)
        with Exchange(self.service, Request(scope, receive)) as exchange, suppress(ClientDisconnect):
            response = await self._response(exchange, match, endpoint)
            status = response.status_code
            if self.service.is_draining:
                response.headers["connection"] = "close"  # so that the client's next request goes to another replica
            await response(scope, receive, _in_pieces(send))
        route = endpoint.path if endpoint else ""
        self.service.metrics.record(route, exchange.model_name, status, time.perf_counter() - started)

    async def _response(self, exchange: Exchange, match: Match, endpoint: Endpoint | None) -> Response:
        request = exchange.request
        try:
            self._guard.check(request, is_probe=endpoint is not None and endpoint.is_probe)
            if endpoint is None:
                raise Refusal(404, "not_found", "There is no such route.")
            if match is not Match.FULL:
                allowed = endpoint.method
                raise Refusal(405, "method_not_allowed", f"This route takes {allowed}.", headers={"allow": allowed})
            if endpoint.method == "GET":
                return await endpoint.handler(exchange)
            await exchange.read_body()
            return await _unless_client_leaves(exchange, endpoint)
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = refusal_for(error)
            path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
            protocol = kserve if path.startswith("/v2") else openai
            return json_response(protocol.error_body(refusal), refusal.status, refusal.headers)

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        with self._opened:
            yield


def _routed(scope: Scope) -> tuple[Match, Endpoint | None, Scope]:
    for route, endpoint in _ROUTES:
        match, found = route.matches(scope)
        if match is not Match.NONE:
            return match, endpoint, {**scope, **found}
    return Match.NONE, None, scope


async def _unless_client_leaves(exchange: Exchange, endpoint: Endpoint) -> Response:
    """Cancels the handler, and with it its queued work, if the connection closes. No other message can come now."""
    work = asyncio.ensure_future(endpoint.handler(exchange))
    leaving = asyncio.ensure_future(exchange.request.receive())
    leaving.add_done_callback(work.cancel)
    try:
        return await work
    except asyncio.CancelledError:
        if leaving.done():
            raise ClientDisconnect from None
        raise
    finally:
        leaving.cancel()
        del work  # its error's traceback holds this frame, and the cycle would keep the request's body alive


def _in_pieces(send: Send) -> Send:
    """Hands a large answer over as the client reads it, so that it counts as pending until then."""

    async def send_pieces(message: Message) -> None:
        body = message.get("body", b"")
        if len(body) <= _PIECE:
            await send(message)
            return
        try:
            for start in range(0, len(body), _PIECE):
                more = start + _PIECE < len(body) or message.get("more_body", False)
                async with asyncio.timeout(STALL_SECONDS):
                    await send({**message, "body": body[start : start + _PIECE], "more_body": more})
        except TimeoutError:
            raise ClientDisconnect from None

    return send_pieces
