import json
import signal
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest

from gearline.text import Embedder
from tests.server.clients import WAIT, Client, answer, floats, wait_until
from tests.support import parse
from tests.text import exports, models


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


def test_a_generator_takes_its_own_flags(cli, tmp_path_factory):
    saved = exports.saved("optimum-llama", tmp_path_factory)
    assert "takes --cache-type, --truncate" in cli(f"serve {saved} --port 0 --truncate --cache-type f16", status=1)
    assert "cache_bytes must be at least" in cli(f"serve {saved} --port 0 --cache-bytes 1K", status=1)


@pytest.mark.linux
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


def test_it_serves_encrypted_models_with_a_plugin(folder, tmp_path, cli):
    (plugin := tmp_path / "served_ops.py").write_text(
        "import gearline\n"
        "gearline.register_op('Half', domain='served', shapes=lambda x: (x.dtype, x.shape), function=lambda x: x / 2)"
    )
    (key := tmp_path / "key").write_bytes(bytes(range(32)))
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = served.Half(x) }", served=1), tmp_path / "half.onnx")
    cli(f"compile {tmp_path}/half.onnx -o {tmp_path}/half.gear --plugin {plugin} --key-file {key}")
    with Embedder(folder, pooling="mean") as embedder:
        embedder.save(tmp_path / "text", key=key.read_bytes())
    assert "is encrypted" in cli(f"serve {tmp_path}/text --port 0", status=1)

    flags = f"half={tmp_path}/half.gear text={tmp_path}/text --plugin {plugin} --key-file {key} --port 0 --json"
    with subprocess.Popen(
        [sys.executable, "-m", "gearline", "serve", *flags.split()], stdout=subprocess.PIPE
    ) as server:
        try:
            client = Client(int(json.loads(server.stdout.readline())["url"].rpartition(":")[2]))
            assert client.ask("/v2/models/half/infer", floats(x=[2, 6])).body["outputs"][0]["data"] == [1, 3]
            assert client.ask("/v1/embeddings", {"model": "text", "input": "w1 w2"}).status == 200
        finally:
            server.kill()
