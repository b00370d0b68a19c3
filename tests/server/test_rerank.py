import numpy as np
import pytest

from tests.text import models

DOCUMENTS = models.texts(40, longest=12)


@pytest.fixture(scope="module")
def client(serve, text_models):
    return serve(text_models)


def test_documents_come_back_best_first(client):
    logits = models.logits("w1 w2", DOCUMENTS)
    order, request = np.argsort(-logits).tolist(), {"model": "reranker", "query": "w1 w2", "documents": DOCUMENTS}
    results = client.ask("/v1/rerank", request).body["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(i, DOCUMENTS[i]) for i in order]
    np.testing.assert_allclose([each["relevance_score"] for each in results], 1 / (1 + np.exp(-logits[order])), 1e-4)

    other_form = {"documents": [{"text": text} for text in DOCUMENTS], "top_n": 2, "return_documents": False}
    best = [{"index": each["index"], "relevance_score": each["relevance_score"]} for each in results[:2]]
    assert client.ask("/v1/rerank", request | other_form).body["results"] == best


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": None}, "`query` is missing"),
        ({"documents": []}, "must not be empty"),
        ({"documents": "w1"}, "must be an array"),
        ({"documents": ["w1", {"image": "x"}]}, "Document 1 must be a string"),
        ({"documents": ["w1 " * 30]}, "Document 0, with the query"),
        ({"documents": ["w1"] * 2049}, "limit of 2048"),
        ({"top_n": -1}, "top_n"),
        ({"top_n": True}, "must be an integer"),
        ({"rank_fields": ["title"]}, "'rank_fields' is not supported"),
    ],
)
def test_bad_requests(client, change, message):
    status, answer, _ = client.ask("/v1/rerank", {"query": "w1", "documents": ["w2"]} | change)
    assert status == 400
    assert message in answer["error"]["message"]
