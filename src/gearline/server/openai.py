"""OpenAI's protocol: the list of models, embeddings, and the form of errors."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import Any

from starlette.responses import Response

from gearline.server.bodies import Fields, json_response
from gearline.server.errors import Refusal, invalid
from gearline.server.exchange import Endpoint, Exchange
from gearline.server.models import EmbeddingModel, Served, check_count
from gearline.text.base import checked_texts
from gearline.text.tokenising import Row

_EMBEDDING_FIELDS = ("model", "input", "encoding_format", "dimensions", "user", "prompt_name", "truncate")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(refusal: Refusal) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(refusal.status, "server_error" if refusal.status >= 500 else "invalid_request_error")
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}}


async def _models(exchange: Exchange) -> Response:
    return json_response({"object": "list", "data": [_described(exchange, name) for name in exchange.service.models]})


async def _one_model(exchange: Exchange) -> Response:
    model = exchange.model(exchange.request.path_params["name"], Served)  # type: ignore[type-abstract]
    return json_response(_described(exchange, model.name))


def _described(exchange: Exchange, name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(exchange.service.started), "owned_by": "gearline"}


async def _embeddings(exchange: Exchange) -> Response:
    model, rows, count, as_base64 = _read_embeddings(exchange)
    vectors, tokens = await model.embed(exchange, rows, count)
    data = [
        {"object": "embedding", "index": index, "embedding": base64.b64encode(x.data).decode() if as_base64 else x}
        for index, x in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "data": data, "model": model.name, "usage": usage})


def _read_embeddings(exchange: Exchange) -> tuple[EmbeddingModel, Iterator[Row], int, bool]:
    request = Fields.parse(exchange.body).only(_EMBEDDING_FIELDS)
    model = exchange.model(request.optional("model", str), EmbeddingModel)
    exchange.join_queue(model)
    embedder = model.embedder
    if (form := request.optional("encoding_format", str)) not in (None, "float", "base64"):
        raise invalid('`encoding_format` must be "float" or "base64".', "encoding_format")
    if request.optional("dimensions", int) not in (None, embedder.dimensions):
        raise invalid(f"This model's vectors have {embedder.dimensions} dimensions, and cannot be cut.", "dimensions")
    prompt_name, truncate = request.optional("prompt_name", str), request.optional("truncate", bool)

    given = request.required("input", object)
    inputs: Any = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
    check_count(exchange, len(inputs), "input")
    if not all(inputs) or set(map(type, inputs)) not in ({str}, {list}):
        raise invalid(
            "`input` must be a text, an array of token ids, or an array of either. None may be empty.", "input"
        )
    if isinstance(inputs[0], str):
        rows = embedder.rows(checked_texts(inputs, "Text"), None, prompt_name, truncate)
    elif prompt_name is None:
        rows = iter(list(embedder.rows_of_ids(inputs, truncate)))  # now, since parsed numbers take much room
    else:
        raise invalid("Token ids are used as they are, so they take no prompt.", "prompt_name")
    return model, rows, len(inputs), form == "base64"


ENDPOINTS = [
    Endpoint("POST", "/v1/embeddings", _embeddings),
    Endpoint("GET", "/v1/models", _models),
    Endpoint("GET", "/v1/models/{name:path}", _one_model),
]
