"""Serves MiniLM's sentence embeddings over HTTP, on this machine only.

    python examples/serve.py
    curl http://127.0.0.1:8000 --data '["A cat sleeps.", "A kitten naps."]'

Needs the extra "examples". The first run downloads the model, 90 MB, from the Hugging Face Hub.
"""

import argparse
import contextlib
import json
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from embed import REPOSITORY, embed, tokenise

import gearline

MOST_BYTES, MOST_SENTENCES = 1 << 20, 64


class Handler(BaseHTTPRequestHandler):
    """Each request has a thread. They share one model with no lock, and Gearline shares the CPUs among them."""

    def __init__(self, model: gearline.Model, *arguments: Any) -> None:
        self.model = model
        super().__init__(*arguments)

    def do_POST(self) -> None:
        try:
            self.reply(HTTPStatus.OK, embed(self.model, tokenise(self.sentences())).tolist())
        except (ValueError, RecursionError, gearline.InvalidInput) as error:
            self.reply(HTTPStatus.BAD_REQUEST, {"error": str(error)})

    def sentences(self) -> list[str]:
        length = int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(length)) if 0 < length <= MOST_BYTES else None
        if not (isinstance(body, list) and 0 < len(body) <= MOST_SENTENCES and all(isinstance(x, str) for x in body)):
            raise ValueError(f"Send a JSON list of 1 to {MOST_SENTENCES} strings, in at most {MOST_BYTES} bytes.")
        return [text.encode(errors="replace").decode() for text in body]  # JSON can hold half a surrogate pair

    def reply(self, status: HTTPStatus, body: Any) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() + b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    port = parser.parse_args().port
    with (
        contextlib.suppress(KeyboardInterrupt),
        gearline.compile(f"hf://{REPOSITORY}/onnx/model.onnx") as model,
        ThreadingHTTPServer(("127.0.0.1", port), partial(Handler, model)) as server,
    ):
        embed(model, tokenise(["The first request should not wait for the tokenizer."]))
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
