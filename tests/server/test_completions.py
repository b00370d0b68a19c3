import json

import openai
import pydantic
import pytest

from gearline.server import Limits
from gearline.text import Generator
from tests.server.clients import answer, wait_until
from tests.text import exports

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
LETTER = exports.tokenizer().token_to_id("a")
COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    with Generator(exports.saved("optimum-llama", tmp_path_factory), threads=1, max_waiting=8) as opened:
        yield opened


@pytest.fixture(scope="module")
def client(serve, generator):
    return serve({"tiny": generator}, limits=Limits(tokens=1000))


@pytest.fixture(scope="module")
def sdk(client):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{client.port}/v1", api_key="unused", max_retries=0) as opened:
        yield opened


def test_the_real_client_holds_a_streamed_chat(sdk, generator):
    messages, keywords = list(CHAT), {"max_tokens": 30, "temperature": 0.8, "seed": 3}
    for turn in range(2):
        with sdk.chat.completions.create(
            model="tiny", messages=messages, stream=True, stream_options={"include_usage": True}, **keywords
        ) as stream:
            *chunks, last = stream
        want, choices = generator.chat(messages, **keywords), [chunk.choices[0] for chunk in chunks]
        assert (choices[0].delta.role, "".join(each.delta.content for each in choices)) == ("assistant", want.text)
        assert [each.finish_reason for each in choices] == [None] * (len(choices) - 1) + [want.finish_reason]
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (want.prompt_tokens, len(want.tokens))
        assert bool(last.usage.prompt_tokens_details.cached_tokens) == bool(turn)
        messages += [{"role": "assistant", "content": want.text}, {"role": "user", "content": "Go on"}]


def test_a_whole_chat_has_choices_and_log_probabilities(sdk, generator):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, CHAT[1]]
    response = sdk.chat.completions.create(
        model="tiny", messages=parts, n=2, seed=7, max_completion_tokens=9, logprobs=True, top_logprobs=2, user="u"
    )
    for choice in response.choices:
        want, entries = generator.chat(CHAT, seed=7 + choice.index, max_tokens=9, logprobs=2), choice.logprobs.content
        assert (choice.message.content, [each.logprob for each in entries]) == (want.text, want.logprobs)
        assert [each.logprob for each in entries[0].top_logprobs] == [*want.top_logprobs[0].values()]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (want.prompt_tokens, 18)
    again = [*CHAT, response.choices[0].message, CHAT[1]]  # as programs pass an answer back
    assert sdk.chat.completions.create(model="tiny", messages=again, max_tokens=1).choices[0].finish_reason


def test_completions_take_texts_and_ids_and_stream(sdk, generator):
    ids, extra = exports.prompt(5), {"extra_body": {"ignore_eos": True}}
    for given, prompts in ("the", ["the"]), (ids, [ids]), (["in", "a"], ["in", "a"]), ([ids, ids[1:]], [ids, ids[1:]]):
        want = [generator.generate(each, max_tokens=16, ignore_eos=True).text for each in prompts]
        assert [each.text for each in sdk.completions.create(model="tiny", prompt=given, **extra).choices] == want
        choices = [
            chunk.choices[0] for chunk in sdk.completions.create(model="tiny", prompt=given, stream=True, **extra)
        ]
        assert ["".join(each.text for each in choices if each.index == n) for n in range(len(want))] == want
    forced = sdk.completions.create(model="tiny", prompt="x", max_tokens=3, logprobs=1, logit_bias={str(LETTER): 100})
    assert (forced.choices[0].logprobs.tokens, forced.choices[0].logprobs.text_offset) == (["a"] * 3, [0, 1, 2])


def test_the_real_client_parses_an_answer_of_its_own_class(sdk):
    class Verdict(pydantic.BaseModel):
        is_good: bool

    response = sdk.chat.completions.parse(model="tiny", messages=CHAT, response_format=Verdict, seed=1)
    assert isinstance(response.choices[0].message.parsed.is_good, bool)
    loose = sdk.chat.completions.create(
        model="tiny", messages=CHAT, response_format={"type": "json_object"}, max_tokens=1
    )
    assert loose.choices[0].message.content == "{"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages"),
        ({"messages": []}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 10**400}, "top_p"),
        ({"seed": "1", "n": 2}, "seed"),
        ({"n": 0}, "n"),
        ({"n": 100}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}, "response_format"),
        ({"echo": True}, "echo"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_not_supported_is_refused_by_name(client, fields, param):
    reply = client.ask(CHATS, {"messages": CHAT, "stream": True} | fields)
    assert (reply.status, reply.body["error"]["param"]) == (400, param)


def test_a_prompt_past_the_context_has_openais_code(sdk):
    with pytest.raises(openai.BadRequestError) as raised:
        sdk.completions.create(model="tiny", prompt="x" * exports.CONTEXT)
    assert raised.value.code == "context_length_exceeded"


def test_a_full_queue_gives_429_and_keeps_nothing_of_the_request(client, generator):
    pages = generator.engine.scheduler.pages
    with exports.held(generator):
        generator.submit("x", max_tokens=1)
        wait_until(lambda: pages.available < pages.count)
        assert client.ask(COMPLETIONS, {"prompt": "x", "n": 9}).status == 429
        connection = client.send(COMPLETIONS, {"prompt": "x", "n": 8, "stream": True})
        response = connection.getresponse()
    assert (response.status, response.read().endswith(b"data: [DONE]\n\n")) == (200, True)
    connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_cache(client, generator, stream):
    scheduler = generator.engine.scheduler
    with exports.held(generator):
        runs, body = scheduler.runs, {"messages": CHAT, "stream": stream, "ignore_eos": True}
        connection = client.send(CHATS, body)
        wait_until(lambda: scheduler.pages.available < scheduler.pages.count)
        connection.close()
        wait_until(lambda: not client.service.models["tiny"].pending)
    wait_until(lambda: scheduler.pages.available == scheduler.pages.count)
    assert (scheduler.runs, client.service.pending_bytes) == (runs + 1, 0)


def test_a_failure_within_a_stream_reaches_the_client(sdk, generator, monkeypatch):
    run = (stepper := generator.engine.scheduler.stepper).run
    monkeypatch.setattr(stepper, "run", lambda *arguments: run(*arguments) * float("nan"))
    with pytest.raises(openai.APIError, match="largest logit is nan"):
        list(sdk.chat.completions.create(model="tiny", messages=CHAT, stream=True))


def test_a_folder_is_served_as_a_generator_also_under_v2(serve, generator, tmp_path):
    client, tensor = serve([f"raw={exports.folder('optimum-llama', tmp_path)}"]), {"datatype": "BYTES", "shape": [1]}
    body = json.dumps({"inputs": [{"name": "text_input", "data": ["the"], **tensor}]})
    assert answer(client.send("/v2/models/raw/infer", body)).body["outputs"][0]["data"] == [
        generator.generate("the").text
    ]
    assert client.ask("/v1/embeddings", {"model": "raw", "input": "x"}).status == 400
