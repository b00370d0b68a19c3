import json
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.server.clients import WAIT, Client, answer, wait_until
from tests.text import models


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("GEARLINE_API_KEY", raising=False)
    return models.write(tmp_path / "bare", models.bare_files())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host 0.0.0.0", "not a loopback address"),
        ("--host ''", "not a loopback address"),
        ("", "Set `pooling`"),
        ("--pooling mean --max-queue 0", "positive integer"),
        ("--pooling mean --max-body lots", "number of bytes"),
    ],
)
def test_it_does_not_start(cli, folder, flags, message):
    assert message in cli(f"serve {folder} --port 0 {flags}", status=1)


def test_a_flag_that_no_model_takes_is_refused(cli, folder):
    assert "takes --pooling" in cli(f"serve {folder}/onnx/model.onnx --port 0 --pooling mean", status=1)


def test_it_bounds_headers_and_on_sigterm_finishes_what_was_accepted(folder):
    flags = f"m={folder} --port 0 --pooling mean --normalize --drain 0.5 --json"
    command = [sys.executable, "-m", "gearline", "serve", *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            host, _, port = json.loads(server.stdout.readline())["url"].rpartition(":")
            client, body = Client(int(port)), b'{"model": "m", "input": "w1 w2"}'
            unfinished = client.send("/v1/embeddings", body[:9], content_length=len(body))
            assert (host, client.ask("/v2/health/ready").status) == ("http://127.0.0.1", 200)
            with socket.create_connection(("127.0.0.1", client.port), WAIT) as endless:
                endless.sendall(b"GET /v2 HTTP/1.1\r\nHost: ".ljust(65537, b"a"))
                assert endless.recv(12) == b"HTTP/1.1 400"
            server.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(client))
            unfinished.send(body[9:])
            reply = answer(unfinished)
            assert (server.wait(WAIT), server.stderr.read(), reply.headers["connection"]) == (0, b"", "close")
        finally:
            server.kill()
    np.testing.assert_allclose([reply.body["data"][0]["embedding"]], models.vectors(["w1 w2"]), atol=1e-5)


def is_listening(client):
    try:
        return client.ask("/v2/health/live").status == 200
    except ConnectionError:
        return False
