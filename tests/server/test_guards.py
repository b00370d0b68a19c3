"""The application is called directly, as any ASGI server would call it, so that a test can name any peer."""

import asyncio

import pytest

import gearline
from gearline.server import app

ELSEWHERE = "192.0.2.1"


def status(application, peer="127.0.0.1", path="/v1/models", **headers):
    named = [(name.replace("_", "-"), value) for name, value in ({"host": "localhost:8000"} | headers).items()]
    scope = {"type": "http", "method": "GET", "path": path, "client": peer and (peer, 1)}
    scope["headers"], sent = [(name.encode(), value.encode()) for name, value in named if value is not None], []

    async def send(message):
        sent.append(message)

    asyncio.run(application(scope, None, send))
    return sent[0]["status"]


@pytest.mark.parametrize(
    "request_",
    [
        {},
        {"peer": "::1", "host": "[::1]:8000"},
        {"peer": "::ffff:127.0.0.1", "host": "127.0.0.2"},
        {"origin": "http://LOCALHOST:3000", "x_forwarded_for": "127.0.0.1"},
    ],
)
def test_without_a_key_this_machines_programs_are_answered(text_models, request_):
    assert status(app(text_models), **request_) == 200


@pytest.mark.parametrize(
    "request_",
    [
        {"peer": ELSEWHERE},
        {"peer": ELSEWHERE, "path": "/v2/health/live"},
        {"peer": ELSEWHERE, "path": "/absent", "x_forwarded_for": "127.0.0.1"},
        {"peer": None},
        {"x_forwarded_for": f"127.0.0.1, {ELSEWHERE}"},
        *({"host": host} for host in (None, "", "example.com", "localhost.example.com", "127.0.0.1.example.com")),
        *({"host": host} for host in ("example.com@localhost", "localhost:1@example.com", "0.0.0.0")),
        *({"origin": origin} for origin in ("null", "", "https://example.com", "http://example.com/localhost")),
    ],
)
def test_and_nobody_else(text_models, request_):
    assert status(app(text_models), **request_) == 403
    assert status(app(text_models, no_auth=True), **request_) in (200, 404)


def test_a_key_is_needed_for_all_but_the_probes(text_models, monkeypatch):
    monkeypatch.setenv("GEARLINE_API_KEY", "sécret")
    application = app(text_models)
    assert status(application, ELSEWHERE, host="example.com", authorization="bearer sécret") == 200
    for given in None, "Bearer", "Bearer sécre", "Basic sécret", "sécret":
        assert status(application, authorization=given) == 401
    paths = "/metrics", "/v2", "/v2/models/reranker/ready", "/absent", "/v2/health/live", "/v2/health/ready"
    assert [status(application, ELSEWHERE, path) for path in paths] == [401, 401, 401, 401, 200, 200]
    with pytest.raises(gearline.InvalidOption, match="Choose one"):
        app(text_models, no_auth=True)


def test_an_empty_key_is_no_key(text_models, monkeypatch):
    monkeypatch.setenv("GEARLINE_API_KEY", " ")
    assert status(app(text_models), ELSEWHERE, authorization="Bearer ") == 403
