"""A plain HTTP client for the servers that the tests start."""

import http.client
import json
import time
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

WAIT = 60


class Answer(NamedTuple):
    status: int
    body: Any
    headers: Any


class Client(NamedTuple):
    port: int
    service: Any = None

    def send(self, path, body=None, **headers):
        """Starts a request, and gives its connection. A body that is a dict goes as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=WAIT)
        data = json.dumps(body) if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, named)
        return connection

    def ask(self, path, body=None, **headers):
        return answer(self.send(path, body, **headers))


def answer(connection):
    with closing(connection):
        response = connection.getresponse()
        data, is_json = response.read(), response.headers["content-type"] == "application/json"
        return Answer(response.status, json.loads(data) if is_json else data, response.headers)


def floats(**arrays):
    """The body of a v2 request."""
    tensors = [(name, np.array(values, np.float32)) for name, values in arrays.items()]
    return {"inputs": [{"name": n, "datatype": "FP32", "shape": x.shape, "data": x.tolist()} for n, x in tensors]}


def wait_until(condition):
    end = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.002)
