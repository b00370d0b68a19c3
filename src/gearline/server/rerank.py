"""Reranking, in the form that Cohere, Jina and vLLM share. Its errors have OpenAI's form."""

from __future__ import annotations

import uuid
from typing import Any, NamedTuple

import numpy as np
from starlette.responses import Response

from gearline.server.bodies import Fields, json_response
from gearline.server.errors import invalid
from gearline.server.exchange import Endpoint, Exchange
from gearline.server.models import RerankingModel, check_count
from gearline.text.base import checked_texts
from gearline.text.tokenising import check_text

_FIELDS = ("model", "query", "documents", "top_n", "return_documents", "truncate", "user")


class _Reranking(NamedTuple):
    model: RerankingModel
    query: str
    documents: list[str]
    top_n: int | None
    return_documents: bool
    truncate: bool | None


async def _rerank(exchange: Exchange) -> Response:
    asked = _read(exchange)
    logits, tokens = await asked.model.score(exchange, asked.query, asked.documents, asked.truncate)
    scores = np.exp(-np.logaddexp(0, -logits.astype(np.float64))).tolist()  # the logistic function, without overflow
    results = []
    for index in np.argsort(-logits, kind="stable")[: asked.top_n].tolist():
        result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
        results.append(result | {"document": {"text": asked.documents[index]}} if asked.return_documents else result)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"id": str(uuid.uuid4()), "model": asked.model.name, "results": results, "usage": usage})


def _read(exchange: Exchange) -> _Reranking:
    request = Fields.parse(exchange.body).only(_FIELDS)
    model = exchange.model(request.optional("model", str), RerankingModel)
    exchange.join_queue(model)
    check_text(query := request.required("query", str), "The query")
    if not (given := request.required("documents", list)):
        raise invalid("`documents` must not be empty.", "documents")
    check_count(exchange, len(given), "documents")
    texts: list[Any] = [document.get("text") if isinstance(document, dict) else document for document in given]
    if (top_n := request.optional("top_n", int) or 0) < 0:  # vLLM takes 0 for all
        raise invalid("`top_n` must not be negative.", "top_n")
    return _Reranking(
        model,
        query,
        checked_texts(texts, "Document"),
        min(top_n, len(texts)) or None,
        request.optional("return_documents", bool) is not False,
        request.optional("truncate", bool),
    )


ENDPOINTS = [Endpoint("POST", "/v1/rerank", _rerank)]
