import numpy as np
import openai
import pytest

from gearline.server import Limits
from tests.text import models

NAME, TEXTS = "some/embedder", models.texts(5)


@pytest.fixture(scope="module")
def client(serve, text_models):
    return serve(text_models, limits=Limits(texts=60, tokens=200))


@pytest.fixture(scope="module")
def sdk(client):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{client.port}/v1", api_key="unused", max_retries=0) as opened:
        yield opened


def vectors(response):
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return np.float32([item.embedding for item in response.data])


def test_the_real_client_embeds_texts_and_token_arrays(sdk, text_models):
    expected, ids = text_models[NAME].embed(TEXTS), [row.ids for row in models.tokenizer().encode_batch(TEXTS)]
    for given, count in (TEXTS, 5), (TEXTS[0], 1), (ids, 5), (ids[0], 1):
        for form in {}, {"encoding_format": "float"}:  # the client asks for base64 by default
            response = sdk.embeddings.create(model=NAME, input=given, dimensions=models.WIDTH, user="u", **form)
            np.testing.assert_array_equal(vectors(response), expected[:count])
            assert (response.model, response.usage.total_tokens) == (NAME, sum(map(len, ids[:count])))


def test_the_real_client_lists_models_and_understands_errors(sdk):
    assert [model.id for model in sdk.models.list()] == [NAME, "reranker"]
    assert sdk.models.retrieve(NAME).object == "model"
    with pytest.raises(openai.NotFoundError) as raised:
        sdk.embeddings.create(model="hf://some/other", input="w1")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError, match="not for this route"):
        sdk.embeddings.create(model="reranker", input="w1")


def test_prompts_and_truncation_on_request(sdk):
    long = "w1 w2 " * 1000
    response = sdk.embeddings.create(model=NAME, input=long, extra_body={"prompt_name": "query", "truncate": True})
    np.testing.assert_allclose(vectors(response), models.vectors([f"query: {long}"]), atol=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        ({}, "`input` is missing"),
        *(({"input": given}, "`input` must be") for given in ("", [], [[]], ["w1", ""], ["w1", [1]], 5, [1.5], {})),
        ({"input": [1, "w1"]}, "token ids from 0 to 95"),
        ({"input": [[96]]}, "token ids from 0 to 95"),
        ({"input": "\ud800"}, "half a surrogate"),
        ({"input": ["w1", "w1 " * 23]}, "Text 1 has 25 tokens"),
        ({"input": ["w1"] * 61}, "61 texts"),
        ({"input": ["w1 w2"] * 51}, "limit of 200"),
        ({"input": [[1, 2, 3, 4]] * 51}, "limit of 200"),
        ({"input": "w1", "model": 3}, "`model` must be a string"),
        ({"input": "w1", "encoding_format": "hex"}, "encoding_format"),
        ({"input": "w1", "dimensions": 8}, "16 dimensions"),
        ({"input": "w1", "prompt_name": "passage"}, "no prompt"),
        ({"input": "w1", "\ud800": 1}, "is not supported"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_requests(client, body, message):
    status, answer, _ = client.ask("/v1/embeddings", body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert message in answer["error"]["message"]
