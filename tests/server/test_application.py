"""Merging, limits, clients that leave, and what the logs and the metrics hold."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gearline
from gearline.server import Limits, app, exchange
from gearline.system.deadline import stop_if_abandoned
from tests.server.clients import answer, floats, wait_until
from tests.support import parse
from tests.text import models

INFER = "/v2/models/m/infer"
ROWS = "g (float[n, k] x, float[n, k] at) => (y) { i = Cast<to = 7>(at)  y = GatherElements<axis = 1>(x, i) }"
SUM = "g (float[n, k] x, float[n, k] at) => (y) { y = Add(x, at) }"
PER_TENSOR = "g (float[n, k] x) => (y) { q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }"


class Held:
    """A server whose model's runs wait for `release`, and record their rows."""

    def __init__(self, serve, graph, **limits):
        self.model, self.gate, self.rows = gearline.compile(parse(graph)), threading.Event(), []
        self.run, self.model.run = self.model.run, self._run
        self.client = serve({"m": self.model}, limits=Limits(**limits))
        self.served = self.client.service.models["m"]

    def _run(self, feeds):
        self.rows.append(len(feeds["x"]))
        while not self.gate.wait(0.002):
            stop_if_abandoned()
        return self.run(feeds)

    def send(self, body):
        pending, connection = self.served.pending, self.client.send(INFER, body)
        wait_until(lambda: self.served.pending > pending)
        return connection

    def answers(self, bodies):
        """Each lane is first filled with one more request, so that all of these wait."""
        fillers = []
        for lane in range(self.served.batcher._lanes):
            fillers.append(self.send(bodies[0]))
            wait_until(lambda lane=lane: len(self.rows) > lane)
        connections = [self.send(body) for body in bodies]
        wait_until(lambda: len(self.served.batcher._line) == len(bodies))
        self.gate.set()
        return [answer(connection) for connection in fillers + connections][len(fillers) :]


def data(reply):
    return reply.body["outputs"][0]["data"]


def test_requests_that_wait_are_merged_and_a_bad_one_fails_alone(serve):
    held = Held(serve, ROWS)
    bodies = [floats(x=[[n, -n]] * n, at=[[1, 0]] * n) for n in (1, 2, 3)]
    replies = held.answers([*bodies, floats(x=[[1, 2]], at=[[0, 9]]), floats(x=[[7, 8, 9]], at=[[2, 1, 0]])])
    assert [reply.status for reply in replies] == [200, 200, 200, 400, 200]
    assert [data(reply) for reply in replies[:3] + replies[4:]] == [[-1, 1], [-2, 2] * 2, [-3, 3] * 3, [9, 8, 7]]
    assert 7 in held.rows


def test_requests_whose_rows_disagree_are_not_mended_by_merging(serve):
    bodies = [floats(x=[[1]] * a, at=[[1]] * b) for a, b in ((1, 1), (2, 3), (3, 2))]
    assert [reply.status for reply in Held(serve, SUM).answers(bodies)] == [200, 400, 400]


def test_rows_that_affect_each_other_are_not_merged(serve):
    held, rows = Held(serve, PER_TENSOR), [[[0.1, 0.7]], [[900, 3]], [[-5, 0.2]]]
    for reply, x in zip(held.answers([floats(x=x) for x in rows]), rows, strict=True):
        np.testing.assert_array_equal(np.float32([data(reply)]), held.run({"x": x})["y"])
    assert set(held.rows) == {1}


@pytest.mark.parametrize("limit", [{"queue": 2}, {"pending_bytes": 400}])
def test_a_full_server_refuses_until_clients_leave(serve, limit):
    held, body = Held(serve, SUM, **limit), floats(x=[[1]], at=[[2]])
    connections = [held.send(body), held.send(body)]
    status, _, headers = held.client.ask(INFER, body)
    assert (status, headers["retry-after"]) == (429, "1")
    for connection in connections:
        connection.close()
    wait_until(lambda: not (held.served.pending or held.served.batcher._busy or held.client.service.pending_bytes))
    held.gate.set()
    assert (data(held.client.ask(INFER, body)), held.served.batcher.items) == ([3], 1)


def test_bodies_are_limited_however_they_come(serve, text_models, monkeypatch):
    client, path = serve(text_models, limits=Limits(body_bytes=1000)), "/v1/embeddings"
    fitting = b'{"input": "w1"}'.ljust(1000)
    assert client.ask(path, fitting).status == 200
    assert client.ask(path, gzip.compress(fitting), content_encoding="gzip").status == 200
    assert client.ask(path, b"", content_length=10**12).status == 413  # without waiting for it
    assert client.ask(path, bytes(5_000_000)).status == 413  # and the client is not cut off while it sends
    assert client.ask(path, iter([fitting, b" "])).status == 413
    assert client.ask(path, gzip.compress(bytes(500_000)), content_encoding="gzip").status == 413
    assert client.ask(path, gzip.compress(fitting)[:-9], content_encoding="gzip").status == 400
    assert client.ask(path, fitting, content_encoding="br").status == 415
    monkeypatch.setattr(exchange, "STALL_SECONDS", 0.01)
    assert client.ask(path, b"{", content_length=5).status == 408
    wait_until(lambda: not client.service.pending_bytes)


def test_many_clients_get_their_own_answers(serve, text_models):
    client, texts = serve(text_models), models.texts(200, seed=2)
    with ThreadPoolExecutor(64) as pool:
        replies = list(pool.map(lambda text: client.ask("/v1/embeddings", {"input": text}), texts))
    got = np.float32([reply.body["data"][0]["embedding"] for reply in replies])
    np.testing.assert_array_equal(got, text_models["some/embedder"].embed(texts))
    many = client.ask("/v1/embeddings", {"input": texts * 10}).body["data"]  # which is sent in pieces
    np.testing.assert_array_equal(np.float32([item["embedding"] for item in many[-200:]]), got)


def test_logs_and_metrics_hold_no_text_of_the_clients(serve, text_models, caplog):
    secret, broken = "hunter2", gearline.compile(parse(SUM))
    broken.run = lambda feeds: {}[secret]
    client = serve(text_models | {"m": broken})
    replies = [
        client.ask("/v1/embeddings", {"input": f"w1 {secret}"}),
        client.ask("/v1/embeddings", {"input": "w1", "model": secret}),
        client.ask(f"/v2/models/{secret}"),
        client.ask(f"/{secret}"),
        client.ask(INFER, floats(x=[[1]], at=[[2]])),
    ]
    assert [reply.status for reply in replies] == [200, 404, 404, 404, 500]
    metrics = client.ask("/metrics").body.decode()
    assert 'gearline_requests_total{model="some/embedder",route="/v1/embeddings",status="200"} 1.0' in metrics
    assert 'gearline_tokens_total{model="some/embedder"} 4.0' in metrics
    assert "KeyError" in caplog.text
    assert secret not in metrics + caplog.text + replies[-1].body["error"]


def test_what_can_be_served(tmp_path):
    gearline.compile(parse(SUM)).save(tmp_path / "sum.gear")
    folders = models.embedder_folder(tmp_path / "small.v2"), models.reranker_folder(tmp_path / "other")
    served = app([tmp_path / "sum.gear", folders[0], f"best={folders[1]}"]).service.models
    kinds = {"sum": "TensorModel", "small.v2": "EmbeddingModel", "best": "RerankingModel"}
    assert {name: type(model).__name__ for name, model in served.items()} == kinds
    with gearline.Session() as session:
        session.add("sum", tmp_path / "sum.gear")
        assert list(app(session).service.models) == ["sum"]
    for bad in {}, [parse(SUM)], ["a/m.onnx", "b/m.onnx"], {"a/ready": parse(SUM)}, {"": parse(SUM)}:
        with pytest.raises(gearline.InvalidOption):
            app(bad)
